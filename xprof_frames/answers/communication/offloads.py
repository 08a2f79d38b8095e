"""What each SparseCore execution cost, and how long the TensorCore waited for it."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.backends import offloads as matching
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core import devices
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import PerShard
from xprof_frames.core.schema import Table, integer, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum
from xprof_frames.tables.ops import ops, transfers

OFFLOADS = Table(
    "offloads",
    "SparseCore execution, or launch with none",
    "run",
    "host",
    chip=text("The chip, such as `TPU:0`."),
    core=integer("The number of the SparseCore."),
    launch_op=text("The TensorCore op that launched it."),
    status=text(
        "`matched`, `no_launch` (none was traced) or `no_execution` (that SparseCore was not traced)."
    ),
    launch_delay_ps=integer("From the start of the launch to the start of the execution."),
    sparsecore_time_ps=integer("The self time of its ops."),
    tensorcore_wait_ps=integer(
        "The duration of the matching done op, or the time that a blocking launch overlaps it."
    ),
    **shared("start_ps", "end_ps", "duration_ps", "device", "event_id"),
    launch_event_id=integer("The `event_id` of the launch."),
    launch_start_ps=integer("Its start."),
)


def _offloads(shard: Shard) -> pl.DataFrame:
    executions, launches = matching.executions(shard), matching.launches(shard).filter(~pl.col("is_wait"))
    if not executions.height and not launches.height:
        return OFFLOADS.empty()
    offloaded = ops.timed_where(shard.whole, is_helper())
    inside = intervals.containing(
        offloaded,
        executions.select(devices.keys_of(shard, executions), "start_ps", "end_ps", execution="event_id"),
        "device_key",
    )
    times = inside.group_by(event_id="execution").agg(sparsecore_time_ps=exact_sum("self_time_ps"))
    waits = transfers.async_pairs(shard.whole).select(
        launch_event_id=pl.col("event_id").cast(pl.Int64),
        wait=pl.col("done_end_ps") - pl.col("done_start_ps"),
    )
    launches = launches.select(
        "launch_event_id",
        "host_key",
        "chip",
        "launch_op",
        core="offload_core_id",
        launch_start_ps="start_ps",
        launch_end_ps="end_ps",
    )
    start, end = pl.col("start_ps"), pl.col("end_ps")
    # A launch with no done op blocks the TensorCore, if it lasts to the end of the execution.
    blocked = pl.when(pl.col("launch_end_ps") >= end).then(end - pl.max_horizontal(start, "launch_start_ps"))
    joined = (
        executions.join(times, on="event_id", how="left")
        .with_columns(pl.col("sparsecore_time_ps").fill_null(0))
        .join(launches, on="launch_event_id", how="full", coalesce=True)
        .join(waits, on="launch_event_id", how="left")
        .with_columns(
            *(pl.coalesce(name, f"{name}_right") for name in ("host_key", "chip", "launch_op")),
            core=pl.coalesce("core", "core_right").cast(pl.Int64, strict=False),
            status=pl.when(start.is_null())
            .then(pl.lit("no_execution"))
            .when(pl.col("launch_event_id").is_null())
            .then(pl.lit("no_launch"))
            .otherwise(pl.lit("matched")),
            duration_ps=end - start,
            launch_delay_ps=start - pl.col("launch_start_ps"),
            tensorcore_wait_ps=pl.col("wait").fill_null(blocked.clip(0)),
        )
        .sort("host_key", "chip", pl.coalesce("launch_start_ps", start), "core", "event_id")
    )
    return OFFLOADS.conform(shard.labelled(shard.visible(joined, "event_id", "launch_event_id")))


ANSWER = Answer(
    table=OFFLOADS,
    plan=lambda: PerShard(_offloads),
    shown="chip core launch_op status start_ps launch_delay_ps sparsecore_time_ps tensorcore_wait_ps",
    why_empty="the profile has no SparseCore executions and no launches of any",
)
