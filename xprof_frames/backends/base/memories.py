"""The bytes of ops, split by the memory that they move through."""

from functools import lru_cache

import polars as pl

HBM, _CMEM, _VMEM = 1, 2, 3
READ, WRITE = 1, 2  # of OpMetrics.MemoryAccessed
# Memories on the chip have one peak for reading and another for writing.
_ON_CHIP: dict[tuple[int, int], str] = {
    (READ, _CMEM): "cmem_read",
    (WRITE, _CMEM): "cmem_write",
    (READ, _VMEM): "vmem_read",
    (WRITE, _VMEM): "vmem_write",
}
ON_CHIP = tuple(_ON_CHIP.values())
MEMORIES = ("hbm", *ON_CHIP)
COLUMNS = ("memory_breakdown", "extra_bytes")  # what `with_bytes` needs of the totals


@lru_cache(maxsize=4096)
def accesses(breakdown: bytes) -> list[tuple[int, int, int]]:
    """The operation type, memory space and bytes of each entry of a serialized MemoryAccessBreakdown."""
    from google.protobuf.message import DecodeError

    from xprof_frames.proto.op_metrics_pb2 import MemoryAccessBreakdown

    try:
        entries = MemoryAccessBreakdown.FromString(breakdown).memory_accessed
    except DecodeError:
        return []
    return [(each.operation_type, each.memory_space, each.bytes_accessed) for each in entries]


def _split(breakdown: bytes) -> dict[str, float]:
    """The bytes of a breakdown in each of `MEMORIES`."""
    sizes = dict.fromkeys(MEMORIES, 0.0)
    for operation, space, size in accesses(breakdown):
        if memory := "hbm" if space == HBM else _ON_CHIP.get((operation, space)):
            sizes[memory] += size
    return sizes


def with_bytes(totals: pl.DataFrame) -> pl.DataFrame:
    """Add each of `MEMORIES` to totals that have `bytes_accessed`: its bytes over all occurrences.

    Bytes that no breakdown places count as HBM.
    """
    breakdowns = [each for each in totals["memory_breakdown"].unique() if each and accesses(each)]
    sizes = pl.DataFrame(list(map(_split, breakdowns)), dict.fromkeys(MEMORIES, pl.Float64))
    sizes = sizes.with_columns(memory_breakdown=pl.Series(breakdowns, dtype=pl.Binary))
    count, whole = pl.col("occurrences"), pl.col("bytes_accessed").cast(pl.Float64)
    in_hbm = ((pl.col("hbm") + pl.col("extra_bytes").fill_null(0)) * count).fill_null(whole)
    return totals.join(sizes, on="memory_breakdown", how="left", maintain_order="left").with_columns(
        pl.when(whole.is_not_null()).then(size).name.keep()
        for size in (in_hbm, pl.col(ON_CHIP).fill_null(0) * count)
    )
