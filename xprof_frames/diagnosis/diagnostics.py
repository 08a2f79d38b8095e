"""The `diagnostics` table: what is wrong with the files, their programs and their sums."""

from dataclasses import astuple

import polars as pl

from xprof_frames.answers.idle import overhead
from xprof_frames.core import checks, lazy
from xprof_frames.core.checks import DIAGNOSTICS
from xprof_frames.core.host import by_run
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.running.runner import Combined, PerShard, Plan, run
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.formats.space import Problem
from xprof_frames.hlo import programs
from xprof_frames.support.arrays import INT64_MAX
from xprof_frames.tables.ops import totals
from xprof_frames.tables.timeline import losses

_SATURATED = Problem(
    "warning", "saturated_sum", "the run's times add up past 64 bits; such sums stop at the largest Int64"
)
_COLUMNS = {
    name: DIAGNOSTICS.schema[name] for name in ("run", "host", "file", "severity", "kind", "message", "count")
}


def _of_shard(shard: Shard, saturated: tuple[tuple[str, str], ...]) -> pl.DataFrame:
    ran = totals.totals(shard.whole, "device", ["program_id"]).select("run", "host", "program_id").unique()
    of_programs = programs.problems(shard, ran.drop_nulls().join(shard.names, on=["run", "host"]))
    for backend in BACKENDS.values():
        for key, problem in backend.problems(shard):
            of_programs[key].append(problem)
    for key, problem in overhead.problems(shard.whole):
        of_programs[key].append(problem)
    rows = []
    for key, host in enumerate(shard.hosts):
        problems = [*checks.problems(host), *of_programs[key]]
        if (host.run, host.name) in saturated:
            problems.append(_SATURATED)
        rows += [(host.run, host.name, host.file, *astuple(problem)) for problem in problems]
    return pl.concat(
        [pl.DataFrame(rows, _COLUMNS, orient="row"), losses.problems(shard).select(list(_COLUMNS))]
    )


def plan(shards: Shards) -> Plan:
    # A sum over a whole run is reported once, under the run's last host.
    runs = by_run(shards.hosts).items()
    saturated = tuple(
        (name, hosts[-1].name) for name, hosts in runs if sum(map(checks.total_duration, hosts)) > INT64_MAX
    )
    return Combined(DIAGNOSTICS.conform, PerShard(_of_shard, (saturated,)))


def table(shards: Shards, unread: pl.DataFrame) -> pl.LazyFrame:
    """The diagnostics of these hosts, and then `unread`: those of the files that were skipped."""
    of_hosts = lazy.scan(
        shards, DIAGNOSTICS.schema, lambda some, _: [lazy.part_of(run(some, plan(some)))], "run"
    )
    return pl.concat([of_hosts, unread.lazy()], how="diagonal") if unread.height else of_hosts
