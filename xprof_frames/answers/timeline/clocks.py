"""How far each device's clock is from its host's, and how well the trace tells."""

import polars as pl

from xprof_frames.core import devices, event_data
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import PerShard
from xprof_frames.core.schema import Table, integer, text
from xprof_frames.core.shard import Shard
from xprof_frames.tables.host import clocks
from xprof_frames.tables.ops import ops

CLOCKS = Table(
    "clocks",
    "device",
    "run",
    "host",
    "device",
    offset_ps=integer(
        "Added to the device's times in `events` and `module_runs`, it gives its host's. Null if unknown."
    ),
    min_offset_ps=integer("With a smaller offset, some work would start before its launch."),
    max_offset_ps=integer("With a larger offset, some work would end after its completion."),
    method=text(
        "Work was paired with the host's events by `ids` or by `order`; or the device has the `same_clock` "
        "as the host, or that of its `chip`."
    ),
    launches=integer("The number of launches that were paired."),
    completions=integer("The number of completions that were paired."),
    misfits=integer("Completions that were left out, as they come before their work's recorded end."),
    op_clock_distance_ps=integer("How far the starts in `ops` lie from those in `events`, at most."),
    note=text("Why the offset is null, or less sure than its two bounds would make it."),
)


def _note() -> pl.Expr:
    """The first of these notes that applies to a device."""
    least, most = pl.col("min_offset_ps"), pl.col("max_offset_ps")
    notes = {
        "no work was traced on this device": pl.col("method").is_null() & (pl.col("events") == 0),
        "no launch or completion pairs with its work, by id or by order": pl.col("method").is_null(),
        "all work starts long after its launch, which a queue explains as well as a clock": pl.col(
            "offset_ps"
        ).is_null(),
        "some work is recorded as ending after its completion, and was left out": pl.col("misfits") > 0,
        "only launches bound it": most.is_null(),
        "only completions bound it": least.is_null(),
    }
    return pl.coalesce(pl.when(condition).then(pl.lit(note)) for note, condition in notes.items())


def _clocks(shard: Shard) -> pl.DataFrame:
    timed = ops.timed(shard.whole)
    distance = (pl.col("start_ps") - event_data.recorded_starts(shard, timed["event_id"])).abs()
    distances = timed.select("device_key", op_clock_distance_ps=distance).group_by("device_key").max()
    offsets = clocks.offsets(shard).join(distances, on="device_key", how="left", maintain_order="left")
    if shard.is_filtered:
        offsets = offsets.join(ops.extents(shard), on="device_key", how="semi", maintain_order="left")
    offsets = devices.labelled(shard, offsets, "events").drop_nulls("device")
    return CLOCKS.conform(offsets.with_columns(note=_note()))


ANSWER = Answer(
    table=CLOCKS,
    plan=lambda: PerShard(_clocks),
    shown="device offset_ps min_offset_ps max_offset_ps method note",
    shown_rows=None,
    why_empty="the profile has no devices",
)
