"""What a rule can ask for, and what it gives. A rule's parameters name its inputs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import polars as pl

from xprof_frames.answers.communication import offloads
from xprof_frames.answers.memory import largest_program
from xprof_frames.answers.timeline import compilations, completeness
from xprof_frames.core import devices
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import claims, described, overview, waiting
from xprof_frames.diagnosis.described import LEAST_SHARE
from xprof_frames.support.frames import computed
from xprof_frames.support.units import place_text, shorten
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops
from xprof_frames.tables.timeline import losses

Row = dict[str, Any]
# In a message, these stand for what is at stake, which the replay may yet change.
SHARE, TIME = "{share}", "{time}"


class Finding(NamedTuple):
    """A row of the table `findings`, as a rule gives it."""

    run: str
    subject: str | None
    share: float | None  # of the time that `overview` describes
    message: str
    advice: str
    query: str
    time_ps: float | None = None  # by default that share of a step
    bytes_at_stake: int | None = None
    user_file: str | None = None
    user_line: int | None = None


def _spans(shard: Shard) -> pl.DataFrame:
    """When each host's ops start and end."""
    spans = devices.described(shard, ops.extents(shard.whole), "host_key").group_by("host_key").agg(SPAN)
    return shard.names.join(spans, on="host_key", how="left").drop("host_key")


def _offloads() -> Plan:
    def if_waited_for(counted: pl.DataFrame) -> Plan:
        waits = counted.filter(pl.sum("offload_wait_ps").over("run") >= LEAST_SHARE * pl.col("whole_ps"))
        return offloads.ANSWER.plan() if waits.height else Combined(offloads.OFFLOADS.empty)

    return After(described.devices(), if_waited_for, is_rare=True)


_INPUTS: dict[str, Callable[[], Plan]] = {
    # These describe the steady steps, where a run has any.
    "split": overview.time_split,
    "devices": described.devices,
    "ops": claims.plan,
    "waits": waiting.plan,
    "late": described.late,
    # These cover the whole trace.
    "offloaded": _offloads,
    "patterns": claims.patterns,
    "spans": lambda: PerShard(_spans),
    "compiled": compilations.plan,
    "memory": overview.memory_use,
    "programs": largest_program.plan,
    "phases": lambda: largest_program.parts(["kind", "phase"]),
    "lost": lambda: PerShard(losses.longest),
}


def named(name: str, unread: pl.DataFrame | None) -> Plan:
    """An input of rules. `trouble` is the diagnostics that make a trace incomplete."""
    return completeness.plan(unread) if name == "trouble" else _INPUTS[name]()


def largest(parts: pl.DataFrame, least: float = LEAST_SHARE) -> Iterator[Row]:
    """The largest part of each run whose shares add up to `least` or more, with that sum as `total`."""
    share = pl.col("share")
    notable = parts.lazy().with_columns(total=share.sum().over("run")).filter(pl.col("total") >= least)
    ordered = notable.sort(share.round(12), descending=True, maintain_order=True)
    return computed(ordered.unique("run", keep="first", maintain_order=True)).iter_rows(named=True)


def led_by(name: str | None) -> str:
    """The end of a message that names the largest part, which may be far less than half."""
    return f", led by {shorten(name, 40)}" if name else ""


def at_line(file: str | None, line: int | None) -> str:
    return f", at {place_text(file, line)}" if file else ""


def line_of(row: Row) -> Row:
    return {name: row[name] for name in ("user_file", "user_line")}


def literal(text: str) -> str:
    """Text from a profile, as a string in SQL."""
    return "'" + text.replace("'", "''") + "'"


def rows_of(table: str, row: Row, condition: str = "", columns: str = "*") -> str:
    """SQL for the run's rows of a table."""
    of_run = f"select {columns} from {table} where run = {literal(row['run'])}"
    return f"{of_run} and {condition}" if condition else of_run


def op_times(row: Row, names: list[str], side: str = "device") -> str:
    """SQL for the self time of the run's ops with these names."""
    keys = "name, family, layer, user_file, user_line"
    condition = f"side = '{side}' and name in ({', '.join(map(literal, names))})"
    chosen = rows_of("ops", row, condition, f"{keys}, sum(self_time_ps) as time_ps")
    return f"{chosen} group by {keys} order by time_ps desc"
