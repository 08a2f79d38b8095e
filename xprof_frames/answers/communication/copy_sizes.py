"""The direction, size and rate of transfers. They are slow to find, so they are added on demand."""

import polars as pl

from xprof_frames.answers.communication import arrivals
from xprof_frames.answers.costs.group_by import if_alike
from xprof_frames.core import event_data
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.hlo import moved_data
from xprof_frames.tables.ops import ops, transfers
from xprof_frames.tables.ops.rates import PS_PER_S

_IS_COPY = pl.col("activity") == "copy"
_KERNELS = {
    "to_host": "Memcpy(D2H|DToH)|CopyDeviceToHost",
    "to_device": "Memcpy(H2D|HToD)|CopyHostToDevice",
    "between_devices": "Memcpy(P2P|PToP)",
    "on_device": r"Memcpy(D2D|DToD|\d)|Memset|__amd_rocclr_fill",
    "device_to_device": "CopyDeviceToDevice",  # ROCm calls it that within a device and between two
    "on_host": "Memcpy(H2H|HToH)",
}


def _of_kernels(shard: Shard, moves: pl.DataFrame, with_fills: bool) -> pl.DataFrame:
    """The direction and size that the kernels of each GPU copy record, by the copy's `event_id`.

    Each is null unless all of the copy's kernels record it.
    """
    if "GPU" not in moves["core_type"]:
        return pl.DataFrame(
            schema={"event_id": pl.UInt32, "kernel_direction": pl.String, "kernel_bytes": pl.Int64}
        )
    ran = transfers.moving_ops(shard, with_fills).filter(_IS_COPY)
    ran = ran.filter(pl.col("device_key").is_in(moves.filter(core_type="GPU")["device_key"].implode()))
    ran = event_data.with_stats(
        shard, ran, memcpy_details=pl.String, memset_details=pl.String, Memset_details=pl.String
    )
    # The kernel of a copy in a graph records no size, but its instruction has one.
    estimates = ops.facts(shard, "estimated_written_bytes").select(estimate=pl.first().replace(0, None))
    ran = ran.hstack(estimates[ran["op"]])
    kernel = pl.lit(event_data.stored_names(shard, ran["event_id"].to_numpy()))
    size = pl.col("size")
    return (
        ran.with_columns(
            direction=pl.coalesce(
                pl.when(kernel.str.contains(f"(?i)^({pattern})")).then(pl.lit(name))
                for name, pattern in _KERNELS.items()
            ),
            size=pl.coalesce("memcpy_details", "memset_details", "Memset_details")
            .str.extract(r"\b(?:size|num_bytes):(\d{1,15})\b")
            .cast(pl.Int64)
            .fill_null(pl.when(kernel.str.contains(r"^memcpy\d")).then("estimate")),
            first=pl.when(pl.col("event_id").is_in(moves["event_id"].implode())).then("event_id"),
        )
        .sort("start_ps", "event_id")
        # A kernel belongs to the latest copy that began in its execution.
        .group_by(pl.col("first").forward_fill().over("device_key", "execution_id"))
        .agg(
            kernel_direction=if_alike(pl.col("direction")),
            kernel_bytes=pl.when(size.null_count() == 0).then(size.sum()),
        )
        .rename({"first": "event_id"})
    )


@per_filter
def sized(shard: Shard, with_fills: bool) -> pl.DataFrame:
    """`arrivals.measured` with `direction`, the `payload_bytes` of copies, and `bytes_per_s`."""
    moves = arrivals.measured(shard, with_fills)
    moved = moves.filter(_IS_COPY)
    texts = moved["long_name"].drop_nulls().unique()
    schema = pl.Schema({"long_name": pl.String, "direction": pl.String, "text_bytes": pl.Int64})
    from_text = pl.DataFrame([(text, *moved_data.from_text(text)) for text in texts], schema, orient="row")
    # A GPU's other memory spaces are parts of its main memory.
    direction = pl.when(core_type="GPU", direction="on_chip").then(pl.lit("on_device")).otherwise("direction")
    # One end of an async op lasts far less than its transfer. A GPU's kernel is the transfer itself.
    unpaired = transfers.moving_ops(shard, with_fills).join(
        transfers.async_pairs(shard), on="event_id", how="anti"
    )
    ends = unpaired.filter(pl.col("long_name").str.contains(r" ([a-z-]+-(start|done)|send|recv)\("))
    is_whole = (pl.col("core_type") == "GPU") | ~pl.col("event_id").is_in(ends["event_id"].implode())
    time = pl.col("duration_ps")
    return (
        moves.join(from_text, on="long_name", how="left", maintain_order="left")
        .join(_of_kernels(shard, moved, with_fills), on="event_id", how="left", maintain_order="left")
        .with_columns(
            direction=pl.when(_IS_COPY).then(pl.coalesce("kernel_direction", direction)),
            payload_bytes=pl.when(_IS_COPY)
            .then(pl.coalesce("kernel_bytes", "text_bytes"))
            .otherwise("payload_bytes"),
        )
        .with_columns(bytes_per_s=pl.when(time > 0, is_whole).then(pl.col("payload_bytes") * PS_PER_S / time))
    )
