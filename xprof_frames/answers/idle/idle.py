"""How long each device was idle."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core import devices, layout
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import PerShard
from xprof_frames.core.schema import Table, flag, integer, real
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import chunks, exact_sum, in_threads
from xprof_frames.tables.ops import ops, totals
from xprof_frames.tables.timeline import losses
from xprof_frames.xprof import device_totals

IDLE = Table(
    "idle",
    "device",
    "run",
    "host",
    "device",
    "core_type",
    is_traced=flag("False for a device with no ops. Its times are null."),
    total_time_ps=integer("From the start of its first op to the end of its last, without lost time."),
    busy_time_ps=integer("The union of its ops: overlapping streams count once."),
    idle_time_ps=integer("The rest."),
    idle_share=real("Idle over total."),
    xprof_total_time_ps=integer("XProf's total for this device."),
    xprof_idle_time_ps=integer("XProf's IDLE row: that total less the sum of self times."),
    xprof_busy_time_ps=integer("The busy time of XProf's duty cycle, for the whole chip. TensorCores only."),
    xprof_duty_cycle=real("That over the chip's span."),
    lost_ps=integer("Time that its trace lost, which is neither busy nor idle."),
)


def _known_devices(shard: Shard) -> pl.DataFrame:
    """The devices whose planes the filter left, in order of those planes, and then any others with ops."""
    on_planes = layout.planes(shard)[layout.visible(shard)[0]].drop_nulls("device")
    keys = pl.concat([devices.keys_of(shard, on_planes), ops.extents(shard)["device_key"]])
    cores = devices.labelled(shard, keys.unique(maintain_order=True).to_frame(), "core_type", "is_helper")
    return cores.drop_nulls("device").sort("host_key", maintain_order=True)


def untraced(shard: Shard) -> pl.DataFrame:
    """The main cores that have no ops."""
    cores = _known_devices(shard).filter(~pl.col("is_helper"))
    return cores.join(totals.totals(shard, "device", ["device"]), on=["run", "host", "device"], how="anti")


def _xprof_figures(shard: Shard) -> list[pl.DataFrame]:
    """XProf's total and op time, and its duty cycle, as two frames by `device_key`."""
    times = device_totals.device_times(shard, complete=False)
    times = times.group_by(devices.keys_of(shard, times)).agg(
        xprof_total_time_ps=exact_sum("total_time_ps"), op_time=exact_sum("op_time_ps")
    )
    duty, busy = device_totals.duty_cycles(shard).explode("plane_row").drop_nulls(), pl.col("busy_time_ps")
    planes = layout.planes(shard)[duty["plane_row"]]
    duty = duty.select(
        devices.keys_of(shard, planes),
        xprof_busy_time_ps=busy,
        xprof_duty_cycle=(busy / (busy + pl.col("idle_time_ps"))).fill_nan(None),
    )
    return [times, duty.filter(~planes.select(is_helper()).to_series()).unique("device_key", keep="first")]


def _of_timed_ops(shard: Shard) -> pl.DataFrame:
    """Per device, the `span_ps` of its ops and the `covered_ps` in which any ran, both without lost time."""

    def of_part(part: pl.DataFrame) -> pl.DataFrame:
        return intervals.union(part, "device_key")

    # A piece mostly holds one device's ops in order, and so merges with no copy and no sort.
    ran = pl.concat(in_threads(of_part, chunks(ops.timed(shard))))
    if (lost := losses.lost(shard)).height:
        ran = intervals.subtract(ran, lost, "device_key")
    extents = ops.extents(shard)
    span = pl.col("end_ps") - pl.col("start_ps") - losses.within(shard, extents)
    return intervals.covered(extents, ran, "device_key").select("device_key", "covered_ps", span_ps=span)


def _idle(shard: Shard) -> pl.DataFrame:
    lost = losses.lost(shard).group_by("device_key").agg(lost_ps=pl.col("duration_ps").sum())
    # Aggregated ops have no place in time. Their self times count as they are, within the Steps line.
    summed_up = ops.aggregated(shard).group_by("device_key").agg(aggregated=exact_sum("self_time_ps"))
    step_lines = layout.lines(shard).filter(pl.col("events") > 0, line_kind="steps")
    has_steps = pl.col("device_key").is_in(devices.keys_of(shard, step_lines).implode())
    frame = _known_devices(shard)
    for part in (_of_timed_ops(shard), lost, summed_up, *_xprof_figures(shard)):
        frame = frame.join(part, on="device_key", how="left", maintain_order="left")
    busy, total, aggregated = pl.col("busy_time_ps"), pl.col("total_time_ps"), pl.col("aggregated")
    of_steps = pl.when(aggregated.is_not_null(), has_steps).then("xprof_total_time_ps")
    span = pl.max_horizontal("span_ps", of_steps)
    return IDLE.conform(
        frame.with_columns(
            busy_time_ps=pl.coalesce(pl.col("covered_ps") + aggregated, "covered_ps", aggregated)
        )
        .with_columns(total_time_ps=pl.when(span.is_not_null()).then(pl.max_horizontal(span, busy)))
        .with_columns(
            is_traced=busy.is_not_null(),
            lost_ps=pl.col("lost_ps").fill_null(0),
            idle_time_ps=total - busy,
            idle_share=((total - busy) / total).fill_nan(None),
            xprof_idle_time_ps=pl.col("xprof_total_time_ps") - pl.col("op_time"),
        )
    )


ANSWER = Answer(
    table=IDLE,
    plan=lambda: PerShard(_idle),
    shown="device is_traced total_time_ps busy_time_ps idle_time_ps idle_share "
    "xprof_idle_time_ps xprof_duty_cycle",
    shown_rows=None,
    why_empty="the profile has no devices",
)
