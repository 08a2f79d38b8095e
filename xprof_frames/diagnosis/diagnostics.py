"""The `diagnostics` table: what is wrong with the files, their programs and their sums."""

from dataclasses import astuple

import polars as pl

from xprof_frames.answers.idle import overhead
from xprof_frames.core import checks, lazy
from xprof_frames.core.checks import DIAGNOSTICS
from xprof_frames.core.host import by_run
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, run, through
from xprof_frames.core.shard import Shard, Shards, unfiltered
from xprof_frames.diagnosis import described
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
    rows = []
    for key, host in enumerate(shard.hosts):
        problems = [*checks.problems(host), *of_programs[key]]
        if (host.run, host.name) in saturated:
            problems.append(_SATURATED)
        rows += [(host.run, host.name, host.file, *astuple(problem)) for problem in problems]
    return pl.concat(
        [pl.DataFrame(rows, _COLUMNS, orient="row"), losses.problems(shard).select(list(_COLUMNS))]
    )


def _slowed(idle: pl.DataFrame, files: pl.DataFrame) -> pl.DataFrame:
    """A diagnostic for each host whose devices the profiler held back notably."""
    once = pl.col("device").is_first_distinct()
    share = pl.sum("share") * pl.first("whole_ps") / pl.col("total_time_ps").filter(once).sum()
    of_hosts = idle.filter(cause="profiler").group_by("run", "host").agg(share=share)
    hosts = files.join(of_hosts, on=["run", "host"], maintain_order="left")
    advice = "time it by the wall clock too"
    rows = [
        (*host, "warning", "profiler_overhead", f"{overhead.slowdown(part)}; {advice}", 1)
        for *host, part in hosts.filter(pl.col("share").is_between(overhead.NOTABLE_SHARE, 1, "left")).rows()
    ]
    return pl.DataFrame(rows, _COLUMNS, orient="row")


def _files(shard: Shard) -> pl.DataFrame:
    return shard.names.select(
        "run", "host", file=pl.Series([host.file for host in shard.hosts], dtype=pl.String)
    )


def _overhead(costs: pl.DataFrame) -> Plan | None:
    if not overhead.may_be_notable(costs):
        return None
    return Combined(_slowed, described.untraced_idle(), PerShard(_files))


def _diagnostics(problems: pl.DataFrame, slowed: pl.DataFrame | None) -> pl.DataFrame:
    return DIAGNOSTICS.conform(problems if slowed is None else pl.concat([problems, slowed]))


def plan(shards: Shards) -> Plan:
    # A sum over a whole run is reported once, under the run's last host.
    runs = by_run(shards.hosts).items()
    saturated = tuple(
        (name, hosts[-1].name) for name, hosts in runs if sum(map(checks.total_duration, hosts)) > INT64_MAX
    )
    slowed = through(unfiltered, After(described.tracing_costs(), _overhead, is_rare=True))
    return Combined(_diagnostics, PerShard(_of_shard, (saturated,)), slowed)


def table(shards: Shards, unread: pl.DataFrame) -> pl.LazyFrame:
    """The diagnostics of these hosts, and then `unread`: those of the files that were skipped."""
    of_hosts = lazy.scan(
        shards, DIAGNOSTICS.schema, lambda some, _: [lazy.part_of(run(some, plan(some)))], "run"
    )
    return pl.concat([of_hosts, unread.lazy()], how="diagonal") if unread.height else of_hosts
