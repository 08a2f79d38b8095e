"""Each host's kind of device, with its peaks and the size of its main memory."""

import polars as pl

from xprof_frames.backends.base.memories import ON_CHIP
from xprof_frames.core import event_data, layout
from xprof_frames.core.cache import figures
from xprof_frames.core.layout import METADATA_PLANE
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import nulls
from xprof_frames.support.frames import having

# The peaks of products, by how their type's name starts. 16-bit types, and other ops, use `peak_flops_per_s`.
TYPE_PEAKS = {
    family: f"peak_{family}_flops_per_s" for family in ("tf32", "f32", "f64", "f8", "s8", "f6", "f4")
}
MEMORY_PEAKS = {"hbm": "peak_bytes_per_s", **{memory: f"peak_{memory}_bytes_per_s" for memory in ON_CHIP}}
PEAKS = ["peak_flops_per_s", *TYPE_PEAKS.values(), *MEMORY_PEAKS.values()]
ALLOCATOR_EVENTS = ("MemoryAllocation", "MemoryDeallocation")
HOST_ALLOCATOR = "(?i)host|cpu|pinned"  # in the name of one that hands out no memory of a device


@figures(hardware=pl.String, memory_bytes=pl.Int64, **dict.fromkeys(PEAKS, pl.Float64))
def hardware(shard: Shard) -> pl.DataFrame:
    """Each host's kind of device, its `PEAKS`, and its `memory_bytes`, or else an allocator's capacity."""
    of_backends = [
        each.hardware(shard)
        for each in layout.backends(shard)
        if each.side == "device" and not each.is_helper
    ]
    # A host with no device ran on a CPU, unless it holds only programs, which do not name their target.
    plane_names = shard.space.planes["name"].fill_null("").to_numpy()
    traced = shard.space.host_of_planes[plane_names != METADATA_PLANE]
    is_program = pl.col("host_key").is_in(set(shard.space.host_of_planes.tolist()) - set(traced.tolist()))
    without_devices = shard.names.select("host_key", hardware=pl.when(~is_program).then(pl.lit("CPU")))
    hosts = pl.concat([*of_backends, without_devices], how="diagonal").unique("host_key", keep="first")
    hosts = hosts if "memory_bytes" in hosts else having(hosts, memory_bytes=nulls(pl.Int64, hosts.height))
    is_unknown = pl.col("memory_bytes").is_null() & (pl.col("hardware") != "CPU")
    if hosts.filter(is_unknown).is_empty():
        return hosts
    return hosts.join(_allocator_capacities(shard), on="host_key", how="left").with_columns(
        memory_bytes=pl.when(is_unknown).then("capacity").otherwise("memory_bytes")
    )


def _allocator_capacities(shard: Shard) -> pl.DataFrame:
    """By `host_key`, the most that an allocator of a device may hand out."""
    sizes = ["bytes_allocated", "bytes_reserved", "bytes_available"]
    events = event_data.thread_events(shard, *ALLOCATOR_EVENTS)
    stats = event_data.with_stats(shard, events, allocator_name=pl.String, **dict.fromkeys(sizes, pl.Int64))
    is_on_host = pl.col("allocator_name").str.contains(HOST_ALLOCATOR).fill_null(False)
    return (
        stats.filter(~is_on_host, pl.col("bytes_available") > 0)
        .group_by("host_key")
        .agg(capacity=pl.sum_horizontal(sizes).max())
    )


def peak_flops() -> pl.Expr:
    """From a host's `PEAKS`, the one for an op's `matmul_unit`. Narrow integers run as 8-bit ones."""
    family = pl.col("matmul_unit").str.replace(r"^[su][1248]$", "s8").str.replace(r"^(f[468])e.*", "$1")
    of_type = (pl.when(family == name).then(peak) for name, peak in TYPE_PEAKS.items())
    without_tf32 = pl.when(family == "tf32").then(TYPE_PEAKS["f32"])
    return pl.coalesce(*of_type, without_tf32, "peak_flops_per_s") / pl.col("matmul_passes").fill_null(1)
