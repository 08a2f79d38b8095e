"""When each device was idle, and what its host did meanwhile."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.idle import idle_stretches
from xprof_frames.core import devices, layout
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan
from xprof_frames.core.schema import Table, flag, integer, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.units import time_argument
from xprof_frames.tables.host import clocks, module_runs
from xprof_frames.tables.ops import ops
from xprof_frames.tables.raw import events
from xprof_frames.tables.timeline import losses

IDLE_GAPS = Table(
    "idle_gaps",
    "gap between ops on a device, longest first; those of SparseCores, which mostly wait, last",
    "run",
    "host",
    "device",
    **shared("start_ps", "end_ps", "duration_ps"),
    op_before=text("The op that ended last before the gap; null if the trace was lost until then."),
    op_after=text("The op that ends the gap; null if the trace was lost from then."),
    inside_module=flag(
        "True if both belong to one execution of a module, false if the gap lies between modules."
    ),
    module=text("The module of the op after."),
    host_activity=text("The innermost host event that covers the middle fifth of the gap."),
    host_line=text("Its thread."),
    host_start_ps=integer(
        "The start by the host's clock. Null where `clocks` has no offset; `host_activity` then takes the "
        "clocks as recorded."
    ),
    cause=text(
        "The cause of its largest part, as in `idle_causes`. Null on a SparseCore, and where a collective "
        "or copy is under way throughout."
    ),
    subject=text("The subject of that part."),
)


def _outside_lost(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """Cut the lost time out of the gaps.

    `lost_before` is how long after its gap's start a part begins, and `lost_after` how long before its end
    the part stops. Only where one is 0 does the part touch an op.
    """
    gaps = gaps.with_columns(lost_before=pl.lit(0, pl.Int64), lost_after=pl.lit(0, pl.Int64))
    lost = losses.lost(shard).select("device_key", "start_ps", "end_ps")
    if not lost.height:
        return gaps
    holes = intervals.overlapping(gaps, lost, "device_key")
    holes = holes.select("row_after", start_ps="start_ps_right", end_ps="end_ps_right")
    parts = intervals.subtract(gaps, holes, "row_after").join(gaps, on="row_after", suffix="_of_gap")
    return parts.with_columns(
        lost_before=pl.col("start_ps") - pl.col("start_ps_of_gap"),
        lost_after=pl.col("end_ps_of_gap") - pl.col("end_ps"),
    ).sort("device_key", "start_ps")


def _largest_parts(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """The `cause` and `subject` that take most of each gap."""
    numbered = gaps.select("device_key", "start_ps", "end_ps").with_row_index("gap")
    largest = (
        intervals.overlapping(numbered, idle_stretches.stretches(shard).drop("gap"), "device_key")
        .group_by("gap", "cause", "subject")
        .agg(pl.col("overlap_ps").sum())
        .sort("overlap_ps", "cause", "subject")
        .unique("gap", keep="last")
    )
    return numbered.join(largest, on="gap", how="left", maintain_order="left").select("cause", "subject")


def _longest_first(gaps: pl.DataFrame) -> pl.DataFrame:
    return gaps.sort("is_helper", -pl.col("duration_ps"), maintain_order=True)


def _gaps(shard: Shard, min_duration_ps: int, only_longest: bool = False) -> pl.DataFrame:
    timed, is_long = ops.timed(shard), pl.col("duration_ps") >= min_duration_ps
    gaps = intervals.gaps(timed, "device_key", neighbours=True).filter(is_long)
    gaps = _outside_lost(shard, gaps).filter(is_long)
    gaps = devices.labelled(shard, gaps, "is_helper").filter(pl.col("device").is_not_null())
    if only_longest:
        gaps = _longest_first(gaps).unique("run", keep="first")
    before, after = timed[gaps["row_before"]], timed[gaps["row_after"]]
    known = ops.facts(shard, "name", "module")
    in_one_run = module_runs.run_of(shard, before) == module_runs.run_of(shard, after)
    # Ops may have a clock of their own, so on the host's clock the gap lies between their events.
    resumed = clocks.on_host(shard, after["event_id"])
    end = resumed["start_ps"] - gaps["lost_after"]
    start = (clocks.on_host(shard, before["event_id"])["end_ps"] + gaps["lost_before"]).clip(upper_bound=end)
    fifth = (end - start) // 5
    middles = gaps.select("host_key", start_ps=end - 3 * fifth, end_ps=end - 2 * fifth)
    doing = intervals.containing(middles, events.host_work(shard), "host_key")
    return gaps.with_columns(
        *_largest_parts(shard, gaps),
        op_before=pl.when(lost_before=0).then(known["name"].gather(before["op"])),
        op_after=pl.when(lost_after=0).then(known["name"].gather(after["op"])),
        inside_module=in_one_run.fill_null(False),
        module=known["module"].gather(after["op"]),
        host_activity=shard.space.metadata["name"].gather(doing["entry"]),
        host_line=layout.lines(shard)["line"].gather(doing["line_row"]),
        host_start_ps=pl.when(resumed["offset_ps"].is_not_null()).then(start),
    ).select(*IDLE_GAPS.columns, "is_helper")


def plan(min_duration_ps: int | str = 0, only_longest: bool = False) -> Plan:
    """With `only_longest`, each shard describes only the longest gap of each run."""

    def in_order(gaps: pl.DataFrame) -> pl.DataFrame:
        return _longest_first(gaps).drop("is_helper")

    min_duration_ps = time_argument("min_duration_ps", min_duration_ps)
    return Combined(in_order, PerShard(_gaps, (min_duration_ps, only_longest)))


ANSWER = Answer(
    table=IDLE_GAPS,
    plan=plan,
    is_in_order_of_runs=False,
    flags={"min_duration_ps": Flag("such as 50us", "time", 0)},
    shown="device start_ps duration_ps op_before op_after inside_module cause subject host_activity",
    why_empty="no device has such a gap between two ops",
)
