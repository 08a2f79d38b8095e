"""For Perfetto: each op's place in the model, and tracks of steps and layers."""

import polars as pl

from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.support.arrays import Array
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host import clocks
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks

_FACTS = ["name", "layer", "phase", "shape", "user_file", "user_line"]
_MOST_DEPTH = 4
_START, _END = pl.col("start_ps"), pl.col("end_ps")


@per_filter
def _op_of_events(shard: Shard) -> pl.Series:
    ran = ops.ops_of(shard, "device").executions
    return pl.repeat(None, len(shard.space.events.metadata), dtype=pl.UInt32, eager=True).scatter(
        ran["event_id"], ran["op"]
    )


def stats(shard: Shard, rows: Array) -> list[pl.Series]:
    """Further arguments of these events, which are null unless the event is a device's op."""
    if not (numbers := _op_of_events(shard).gather(rows)).count():
        return []
    facts = ops.definitions(shard, ops.ops_of(shard, "device"), *_FACTS).select(
        "layer", "phase", "shape", instruction="name", user_line=pl.format("{}:{}", "user_file", "user_line")
    )
    steps = step_marks.step_column(shard, pl.Series(rows))
    return [*facts[numbers], steps.set(numbers.is_null(), None).alias("step")]


def spans(shard: Shard) -> pl.DataFrame:
    """Slices that nest, by the host's clock: a step, a phase in it, and each part of a layer's path.

    Each has the `event_id` of its first op, its `device_key`, its `name` and its times.
    """
    is_leaf = ops.ON_DEVICE & ~pl.col("is_container") & (pl.col("activity") == "compute")
    ran = ops.timed_where(shard, is_leaf, pl.col("phase"), pl.col("layer"))
    starts = clocks.on_host(shard, ran["event_id"])["start_ps"]
    ran = having(
        ran,
        step_marks.step_column(shard, ran["event_id"]),
        start_ps=starts,
        end_ps=starts + ran["duration_ps"],
    )
    parts = pl.col("layer").str.split("/")
    levels = {
        "step": pl.format("step {}", "step"),
        "phase": pl.col("phase").replace("other", None),
        **{f"depth {n}": parts.list.get(n, null_on_oob=True) for n in range(_MOST_DEPTH)},
    }
    # Ops on several streams overlap, and slices of one track must not.
    end = pl.min_horizontal(_END, _START.shift(-1).over("device_key"))
    ordered = computed(
        ran.lazy().sort("device_key", "start_ps").select("device_key", "event_id", "start_ps", end, **levels)
    )
    keys = ["device_key", *levels]
    slices = (
        ordered.lazy()
        .group_by(pl.struct(keys[: depth + 1]).rle_id().alias("slice"), maintain_order=True)
        .agg(pl.first("device_key", "event_id", "start_ps"), _END.last(), name=pl.first(keys[depth]))
        .drop_nulls("name")
        for depth in range(1, len(keys))
    )
    return computed(
        pl.concat(slices).filter(_END > _START).sort("device_key", _START, -_END, maintain_order=True)
    )
