"""What a rule is given, and what it gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from xprof_frames.answers.communication import collectives, copies, offloads, stragglers
from xprof_frames.answers.costs import op_metrics, roofline
from xprof_frames.answers.memory import largest_program
from xprof_frames.answers.timeline import compilations, completeness
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core import devices
from xprof_frames.core.running.runner import Combined, PerShard, Plan, together
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import described, overview
from xprof_frames.support.units import shorten
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops
from xprof_frames.tables.timeline import losses

LEAST_SHARE = 0.05  # of the time. Less is not worth a finding.
Row = dict[str, Any]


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


@dataclass(frozen=True)
class Evidence:
    """The answers that the rules read, each over all runs."""

    # These describe the steady steps, where a run has any.
    split: pl.DataFrame  # `overview.time_split`
    devices: pl.DataFrame
    idle: pl.DataFrame
    stragglers: pl.DataFrame
    collectives: pl.DataFrame
    copies: pl.DataFrame
    offloads: pl.DataFrame
    kinds_of_ops: pl.DataFrame  # `op_metrics` by family, category, activity, phase, layer and types
    roofline: pl.DataFrame
    # These cover the whole trace.
    hosts: pl.DataFrame
    compilations: pl.DataFrame
    trouble: pl.DataFrame  # the diagnostics that make a trace incomplete
    memory: pl.DataFrame  # `overview.memory_use`
    largest_program: pl.DataFrame
    lost: pl.DataFrame  # `losses.longest`

    def op_shares(self, groups: pl.DataFrame) -> pl.DataFrame:
        """Turn the `self_time_ps` of some groups of ops into their `share` of the run's time.

        Ops overlap on GPUs and CPUs, so their times are scaled to fit the time that was not idle.
        """
        totals = self.kinds_of_ops.group_by("run").agg(op_time=pl.col("self_time_ps").cast(pl.Float64).sum())
        whole = self.devices.group_by("run").agg(pl.col("total_time_ps", "idle_ps").sum())
        overlap = (pl.col("op_time") / (pl.col("total_time_ps") - pl.col("idle_ps"))).clip(1)
        found = groups.join(totals.join(whole, on="run"), on="run", maintain_order="left")
        return found.with_columns(
            share=(pl.col("self_time_ps") / overlap / pl.col("total_time_ps")).fill_nan(0)
        )


def _hosts(shard: Shard) -> pl.DataFrame:
    """When each host's ops start and end, and whether a filter has been at its events."""
    spans = devices.described(shard, ops.extents(shard.whole), "host_key").group_by("host_key").agg(SPAN)
    is_filtered = pl.Series("is_filtered", [host.kept is not None for host in shard.hosts], pl.Boolean)
    return shard.names.with_columns(is_filtered).join(spans, on="host_key", how="left").drop("host_key")


def _one_cause_each(idle: pl.DataFrame) -> pl.DataFrame:
    """Count the `host` time of a subject as `sync`, if a fifth of its idle time is `sync`.

    A wait leaves no event if the result is ready, so the same code can show under both causes.
    """
    time, cause = pl.col("time_ps"), pl.col("cause")
    of_sync, of_host = (time.filter(cause == each).sum().over("run", "subject") for each in ("sync", "host"))
    return idle.with_columns(
        cause=pl.when(cause == "host", 4 * of_sync >= of_host).then(pl.lit("sync")).otherwise(cause)
    )


def _evidence(found: dict[str, pl.DataFrame]) -> Evidence:
    # The time of ops that a filter removed is idle for no cause, and is no problem of the run.
    idle = found["idle"].join(
        found["hosts"].select("run", "host", "is_filtered"), on=["run", "host"], maintain_order="left"
    )
    is_made_up = pl.col("is_filtered") & pl.col("cause").is_in(["unknown", "in_program"])
    found = found | {"idle": _one_cause_each(idle.filter(~is_made_up))}
    on_main_cores = ~is_helper() & (pl.col("core_type") != "HOST")
    return Evidence(
        **found | {name: found[name].filter(on_main_cores) for name in ("kinds_of_ops", "roofline")}
    )


def plan(unread: pl.DataFrame | None) -> Plan:
    of_described_part = {
        "stragglers": stragglers.plan(),
        "collectives": collectives.plan(),
        "copies": copies.plan(),
        "offloads": offloads.ANSWER.plan(),
        "kinds_of_ops": op_metrics.plan(
            ["family", "category", "activity", "phase", "layer", "dtype", "operand_dtype"], "device"
        ),
        "roofline": roofline.plan(["family", "category", "activity"]),
    }
    return Combined(
        _evidence,
        together(
            split=overview.time_split(),
            devices=described.devices(),
            idle=described.idle_by_cause(),
            **{name: described.described(each) for name, each in of_described_part.items()},
            hosts=PerShard(_hosts),
            memory=overview.memory_use(),
            largest_program=largest_program.plan(),
            compilations=compilations.plan(),
            trouble=completeness.plan(unread),
            lost=PerShard(losses.longest),
        ),
    )


def largest(parts: pl.DataFrame, least: float | pl.Expr = LEAST_SHARE) -> Iterator[Row]:
    """The largest part of each run whose shares add up to `least` or more, with that sum as `total`."""
    found = parts.with_columns(total=pl.col("share").sum().over("run")).filter(pl.col("total") >= least)
    ordered = found.sort("share", descending=True, maintain_order=True)
    return ordered.unique("run", keep="first", maintain_order=True).iter_rows(named=True)


def led_by(name: str | None) -> str:
    """The end of a message that names the largest part, which may be far less than half."""
    return f", led by {shorten(name, 40)}" if name else ""


def literal(text: str) -> str:
    """Text from a profile, as a string in SQL."""
    return "'" + text.replace("'", "''") + "'"


def rows_of(table: str, row: Row, condition: str = "", columns: str = "*") -> str:
    """SQL for the run's rows of a table."""
    of_run = f"select {columns} from {table} where run = {literal(row['run'])}"
    return f"{of_run} and {condition}" if condition else of_run


def op_times(row: Row, keys: str, condition: str) -> str:
    """SQL for the self time of the run's device ops that meet the condition, grouped by `keys`."""
    chosen = rows_of("ops", row, f"side = 'device' and {condition}", f"{keys}, sum(self_time_ps) as time_ps")
    return f"{chosen} group by {keys} order by time_ps desc"
