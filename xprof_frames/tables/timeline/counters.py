"""The `counters` table: samples of a GPU's hardware counters, and what they add up to within spans."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices, event_data, layout
from xprof_frames.core.schema import Table, integer, real, text
from xprof_frames.core.shard import Shard, per_filter

COUNTERS = Table(
    "counters",
    "sample of a hardware counter",
    "run",
    "host",
    "device",
    counter=text("Its name, such as `dram__bytes_read.sum`."),
    time_ps=integer("The start of the interval that the sample describes."),
    value=real("What was counted in that interval."),
)
MEASURED = {
    "measured_bytes": integer("Bytes to and from the main memory, by the hardware's `counters`."),
    "tensor_core_share": real("The part of the cycles in which the tensor cores were active, by the same."),
}
_BYTES = ["dram__bytes_read.sum", "dram__bytes_write.sum"]
_TENSOR_CORES = r"^sm__pipe_tensor_cycles_active\w*\.avg\.pct_of_peak_sustained_elapsed$"


@per_filter
def samples(shard: Shard) -> pl.DataFrame:
    """The rows of `COUNTERS`, with `device_key`. A sample holds its value in a stat of its own name."""
    rows = shard.kept_of(layout.events_of(shard, "GPU", "counters"))
    sampled = event_data.spans(shard, rows).with_columns(
        counter=event_data.stored_names(shard, rows).fill_null("")
    )
    parts = [
        part.with_columns(
            value=event_data.stat(shard, part["counter"][0], part["event_id"].to_numpy(), pl.Float64)
        )
        for part in sampled.partition_by("counter")
    ]
    sampled = pl.concat([sampled.clear().with_columns(value=pl.lit(None, pl.Float64)), *parts])
    sampled = sampled.with_columns(devices.keys_of(shard, sampled), time_ps="start_ps")
    return shard.labelled(sampled.sort("device_key", "counter", "time_ps"))


def measured(shard: Shard, windows: pl.DataFrame) -> pl.DataFrame:
    """The `MEASURED` columns of each window of a device. They are null unless the samples span the window."""
    numbered = windows.select("device_key", "start_ps", "end_ps").with_row_index("window")
    counter, value = pl.col("counter"), pl.col("value")
    sampled = samples(shard.whole).with_columns(
        end_ps=pl.col("start_ps").shift(-1).over("device_key", "counter")
    )
    parts = intervals.overlapping(numbered, sampled.drop_nulls("end_ps"), "device_key")
    overlap, length = pl.col("overlap_ps"), pl.col("end_ps_right") - pl.col("start_ps_right")
    totals = (
        parts.group_by("window", "counter")
        .agg(
            total=(value * overlap / length).sum(),
            mean=(value * overlap).sum() / overlap.sum(),
            spans=overlap.sum() == (pl.col("end_ps") - pl.col("start_ps")).first(),
        )
        .filter("spans")
        .group_by("window")
        .agg(
            measured_bytes=pl.when(counter.is_in(_BYTES).sum() == len(_BYTES))
            .then(pl.col("total").filter(counter.is_in(_BYTES)).sum())
            .otherwise(pl.col("total").filter(counter == "dram__bytes.sum").first()),
            tensor_core_share=pl.col("mean").filter(counter.str.contains(_TENSOR_CORES)).first() / 100,
        )
    )
    return numbered.join(totals, on="window", how="left", maintain_order="left").select(list(MEASURED))
