"""The totals that XProf reports beside its ops: spans, duty cycle, infeed and precision."""

import numpy as np
import polars as pl
from google.protobuf.message import DecodeError

from xprof_frames import intervals
from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.shard import Shard
from xprof_frames.intervals import sweep
from xprof_frames.proto.xplane_pb2 import CoreDetails
from xprof_frames.support.arrays import Array, Rows, exact_sum, in_threads, row_count, subset
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops, totals
from xprof_frames.tables.steps import step_annotations

_OFF_DUTY = [
    "async-done",
    "infeed",
    "outfeed",
    "host send",
    "host send-done",
    "host recv",
    "host recv-done",
    "megacore fusion",
]
# An event's duty is whether it keeps the chip busy. That of a custom call with no FLOPs is unsure.
_OFF, _UNSURE, _SURE = range(3)
_STRETCH = ("duty", "line_row", "start_ps", "end_ps")
_DUTY_LINES = ("XLA Ops", "Sparse Core Ops", "XLA Modules", "Sparse Core Modules")


def device_times(shard: Shard, complete: bool) -> pl.DataFrame:
    """Per plane and device, the self time of its ops as `op_time_ps`, and XProf's `total_time_ps`."""
    place = ["plane_row", "device"]
    rows = totals.computed(
        shard, "device" if complete else "with_trials", [*place, "core_type", "is_counted"]
    )
    op_times = (
        rows.filter(pl.col("is_counted") | complete).group_by(place).agg(op_time_ps=exact_sum("self_time_ps"))
    )
    spans = (
        pl.concat(each.xprof_spans(shard, complete) for each in BACKENDS.values()).group_by(place).agg(SPAN)
    )
    joined = spans.join(op_times, on=place, how="left").with_columns(pl.col("op_time_ps").fill_null(0))
    return joined.with_columns(
        layout.planes(shard)["host_key"].gather(joined["plane_row"]),
        total_time_ps=pl.max_horizontal(pl.col("end_ps") - pl.col("start_ps"), "op_time_ps"),
    )


def thread_times(shard: Shard, complete: bool) -> pl.DataFrame:
    """Per host thread, `op_time_ps`, `total_time_ps`, and XProf's two totals of infeed enqueues."""
    times = ops.ops_of(shard, "host")
    ran = times.executions.hstack(
        ops.definitions(shard, times, "category", "is_counted")[times.executions["op"]]
    )
    ran = ran.with_columns(
        line=shard.space.line_of(ran["event_id"].to_numpy()),
        end_ps=pl.col("start_ps") + pl.col("duration_ps"),
    ).filter(pl.col("is_counted") | complete)
    is_infeed = pl.col("category").str.starts_with("InfeedEnqueue").sort_by("end_ps")
    starts = pl.col("start_ps").sort_by("end_ps").filter(is_infeed)
    durations = pl.col("duration_ps").sort_by("end_ps").filter(is_infeed)
    first_to_last = (starts.last() - starts.first()).fill_null(0).clip(0)
    return (
        ran.group_by("line")
        .agg(
            op_time_ps=exact_sum("self_time_ps"),
            span_ps=pl.col("end_ps").max() - pl.col("start_ps").min(),
            total_host_infeed_enq_duration_ps=durations.sum() - durations.last().fill_null(0),
            total_host_infeed_enq_start_timestamp_ps_diff=first_to_last,
        )
        .with_columns(total_time_ps=pl.max_horizontal("span_ps", "op_time_ps"))
    )


def _chip_id(details: bytes | None) -> int | None:
    try:
        return None if details is None else CoreDetails.FromString(details).local_chip_id
    except DecodeError:
        return None


def _chips(shard: Shard) -> pl.Series:
    """Per plane, the first plane of its host that has the same chip id in its `core_details`."""
    planes = layout.planes(shard)
    details = stat_columns.column(shard.space.plane_stats, "core_details", slice(0, planes.height), pl.Binary)
    first = pl.col("plane_row").min().over("host_key", "id")
    planes = planes.with_columns(id=pl.Series(list(map(_chip_id, details)), dtype=pl.Int64))
    return planes.select(chip=pl.when(pl.col("id").is_null()).then("plane_row").otherwise(first)).to_series()


def _entry_duties(shard: Shard) -> Array:
    """Per metadata entry, the duty that its category gives an op."""
    space = shard.space
    category = stat_columns.column(space.metadata_stats, "hlo_category", slice(0, space.metadata.height))
    duties = {"custom-call": _UNSURE, **dict.fromkeys(_OFF_DUTY, _OFF)}
    return category.replace_strict(duties, default=_SURE, return_dtype=pl.Int8).to_numpy()


def _duties(shard: Shard, line: str, rows: Rows, entry_duties: Array) -> Array:
    """The duty of each of these events, whose lines have this name."""
    if line != "XLA Ops":
        return np.full(row_count(rows), _SURE if line == "Sparse Core Ops" else _OFF, np.int8)
    duties = entry_duties.take(shard.space.events.metadata[rows])
    if len(calls := np.flatnonzero(duties == _UNSURE)):
        for name in ("flops", "model_flops"):
            flops = event_data.stat(shard, name, subset(rows, calls)).fill_null(0).to_numpy()
            duties[calls[flops > 0]] = _SURE
    return duties


def _stretches(shard: Shard, rows: Rows, duties: Array) -> Array:
    """The stretches of time that these events cover, as an array with a row per name of `_STRETCH`.

    Each line gives its whole span under the duty `_OFF`, and the union of its events under each other duty.
    """
    starts, durations = layout.own_times(shard, rows)
    ends, (cuts, lines) = starts + durations, layout.line_runs(shard.space, rows)
    spans = np.minimum.reduceat(starts, cuts), np.maximum.reduceat(ends, cuts)
    times = [np.stack([np.full(len(lines), _OFF), lines, *spans])]
    if len(lines) > 1:
        apart_starts, apart_ends = sweep.separate(shard.space.line_of(rows), starts, ends)
    else:
        apart_starts, apart_ends = starts, ends
    for duty in (_UNSURE, _SURE):
        chosen = np.flatnonzero(duties == duty)
        first, last = sweep.islands(apart_starts[chosen], apart_ends[chosen])
        first, last = chosen[first], chosen[last]
        on_lines = lines[np.searchsorted(cuts, first, "right") - 1]
        times.append(np.stack([np.full(len(first), duty), on_lines, starts[first], ends[last]]))
    return np.concatenate(times, axis=1)


def duty_cycles(shard: Shard) -> pl.DataFrame:
    """Per chip, its planes as `plane_row`, and XProf's busy and idle times, by the events' own clock."""
    lines, on_tpu = layout.lines(shard), pl.col("core_type").str.ends_with("_CORE")
    chip_of_line, entry_duties = _chips(shard).gather(lines["plane_row"]), _entry_duties(shard)

    def of_batch(line_and_rows: tuple[str, Rows]) -> Array:
        line, rows = line_and_rows
        return _stretches(shard, rows, _duties(shard, line, rows, entry_duties))

    work = [
        (line, rows)
        for line in _DUTY_LINES
        for rows in event_data.kept_batches(shard, on_tpu & (pl.col("line") == line))
    ]
    columns = np.concatenate([np.empty((len(_STRETCH), 0), np.int64), *in_threads(of_batch, work)], axis=1)
    times = pl.DataFrame(dict(zip(_STRETCH, columns, strict=True)))
    times = times.with_columns(chip_of_line.gather(times["line_row"]))
    chips = (
        lines.with_columns(chip_of_line)
        .filter(on_tpu, pl.col("events") > 0)
        .group_by("chip")
        .agg(pl.col("plane_row").unique())
        .join(times.filter(duty=_OFF).group_by("chip").agg(SPAN), on="chip", how="left")
        .with_columns(pl.col("start_ps", "end_ps").fill_null(0))
    )
    for least, suffix in ((_UNSURE, "ps"), (_SURE, "high_confidence_ps")):
        busy = intervals.covered(chips, times.filter(pl.col("duty") >= least), "chip")["covered_ps"]
        idle = pl.col("end_ps") - pl.col("start_ps") - busy
        chips = chips.with_columns(busy.alias(f"busy_time_{suffix}"), idle.alias(f"idle_time_{suffix}"))
    return chips.drop("chip", "start_ps", "end_ps")


def precision_times(shard: Shard) -> tuple[int, int]:
    """The time of 16-bit and of 32-bit GPU kernels within steps.

    Kernels of one step that overlap count once, on whichever devices, and as 16-bit if any of them is.
    """
    rows = event_data.carrying(shard, "correlation_id", layout.events_of(shard, "GPU", "ops"))
    rows = shard.kept_of(rows)
    if not len(rows):
        return 0, 0
    annotated = step_annotations.as_step_column(step_annotations.annotated_steps(shard)[rows])
    is_grouped = pl.Series(layout.is_grouped(shard)[shard.host_of(rows)])
    steps = event_data.own_stat(shard, "group_id", rows).zip_with(is_grouped, annotated)
    if not steps.count():
        return 0, 0
    # XProf gives a copy that no annotation led to the step before it.
    spans = event_data.spans(shard, rows).with_columns(step=steps)
    windows = spans.drop_nulls("step").group_by("plane_row", "step").agg(SPAN)
    following = pl.col("start_ps").shift(-1).over("plane_row", order_by="start_ps")
    windows = windows.with_columns(end_ps=pl.max_horizontal("end_ps", following))
    steps = steps.zip_with(
        is_grouped, steps.fill_null(step_annotations.steps_at(spans, windows, "plane_row"))
    )
    name = pl.lit(event_data.stored_names(shard, rows).fill_null(""))
    shapes = pl.lit(event_data.own_stat(shard, "shape", rows, pl.String).fill_null(""))
    is_half = (
        pl.when(shapes == "").then(name.str.contains("half|fp16")).otherwise(shapes.str.contains("half"))
    )
    kernels = event_data.spans(shard, rows).with_columns(
        step=steps, is_half=is_half, is_compute=~name.str.contains("(?i)^(nccl|memcpy(htod|dtoh|dtod)[^:]*$)")
    )
    kernels = kernels.filter("is_compute", pl.col("step").is_not_null())
    half, both = (
        sum(intervals.union(each, ["host_key", "step"])["duration_ps"])
        for each in (kernels.filter("is_half"), kernels)
    )
    return half, both - half
