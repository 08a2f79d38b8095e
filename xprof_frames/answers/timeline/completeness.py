"""What a run's trace is missing."""

import polars as pl

from xprof_frames.core import checks
from xprof_frames.core.running.runner import Combined, PerShard, Plan
from xprof_frames.core.shard import Shard
from xprof_frames.formats.space import Problem
from xprof_frames.tables.timeline import losses

_COLUMNS = dict.fromkeys(["run", "host", "kind", "message"], pl.String)
_LOSSLESS = ("duplicate", "own_time_axis")


def _message(problem: Problem) -> str:
    return f"{problem.message} ({problem.count:,})" if problem.count > 1 else problem.message


def _of_shard(shard: Shard) -> pl.DataFrame:
    rows = [
        (host.run, host.name, each.kind, _message(each))
        for host in shard.hosts
        for each in checks.problems(host)
        if each.severity != "info" and each.kind not in _LOSSLESS
    ]
    return pl.concat(
        [losses.problems(shard).select(list(_COLUMNS)), pl.DataFrame(rows, _COLUMNS, orient="row")]
    )


def _with_unread(problems: pl.DataFrame, unread: pl.DataFrame | None) -> pl.DataFrame:
    problems = problems.with_columns(message=pl.col("host") + ": " + pl.col("message"))
    if unread is None:
        return problems
    files = pl.when(pl.len() == 1).then(pl.lit("1 file")).otherwise(pl.format("{} files", pl.len()))
    skipped = (
        unread.filter(severity="error")
        .group_by("run", maintain_order=True)
        .agg(pl.col("host", "kind").first(), message=files + " could not be read")
    )
    return pl.concat([problems, skipped])


def plan(unread: pl.DataFrame | None = None) -> Plan:
    """`run`, `host`, `kind` and `message` of each problem. `unread` has the diagnostics of skipped files."""
    return Combined(_with_unread, PerShard(_of_shard), unread)
