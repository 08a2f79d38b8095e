"""The hardware behind a device's planes, and its peaks."""

import polars as pl

from xprof_frames.model.backend import Backend
from xprof_frames.model.hardware import MEMORY_PEAKS, NARROW_PEAKS
from xprof_frames.model.shard import Shard

# Dense FLOPs per cycle of one SM or compute unit: the best of 16 and 32 bits, then the narrower types
# that have units of their own.
_FLOPS_PER_CYCLE: dict[str, tuple[int, dict[str, int]]] = {
    "Nvidia 2.0": (64, {}),
    **dict.fromkeys(["Nvidia 3.0", "Nvidia 3.5", "Nvidia 3.7"], (384, {})),
    **dict.fromkeys(["Nvidia 5.0", "Nvidia 5.2"], (256, {})),
    "Nvidia 6.0": (256, {"s8": 512}),
    "Nvidia 6.1": (256, {"s8": 1024}),
    "Nvidia 7.0": (1024, {"s8": 512}),
    **dict.fromkeys(["Nvidia 7.2", "Nvidia 7.5", "Nvidia 8.6"], (1024, {"s8": 2048})),
    "Nvidia 8.0": (2048, {"s8": 4096}),
    "Nvidia 8.9": (1024, {"f8": 2048, "s8": 2048}),
    "Nvidia 9.0": (4096, {"f8": 8192, "s8": 8192}),
    "Nvidia 10.0": (8192, {"f8": 16384, "s8": 16384, "f6": 16384, "f4": 32768}),
    "Nvidia 10.3": (8192, {"f8": 16384, "s8": 512, "f6": 16384, "f4": 49152}),
    **dict.fromkeys(["AMD 9.0", "gfx908", "gfx90a"], (1024, {})),
    **dict.fromkeys(["AMD 9.4", "gfx940", "gfx941", "gfx942"], (2048, {"f8": 4096, "s8": 4096})),
    **dict.fromkeys(["AMD 9.5", "gfx950"], (4096, {"f8": 8192, "s8": 8192, "f6": 16384, "f4": 16384})),
}
_PER_CYCLE = pl.DataFrame(
    [{"model": model, "wide": wide, **narrow} for model, (wide, narrow) in _FLOPS_PER_CYCLE.items()],
    {"model": pl.String, **dict.fromkeys(["wide", *NARROW_PEAKS], pl.Float64)},
)
# These cards have at least 5.3 and 8 TB/s, but their traces record half. A figure below this is doubled.
_HALVED_BELOW = {"AMD 9.4": 4e12, "AMD 9.5": 6e12}
# The published HBM of one device, in GiB. On v2, v3 and v7x a device is one of a chip's two cores.
_TPU_MEMORY_GIB = {
    "tpu v2": 8,
    "tpu v3": 16,
    "tpu v4": 32,
    "tpu v4 lite": 8,
    **dict.fromkeys(["tpu v5 lite", "tpu v5e"], 16),
    **dict.fromkeys(["tpu v5", "tpu v5p"], 95),
    **dict.fromkeys(["tpu v6 lite", "tpu v6e"], 32),
    **dict.fromkeys(["tpu v7x", "tpu7x"], 96),
}
_ON_CHIP_STATS = {
    MEMORY_PEAKS[f"{memory}_{way}"]: f"peak_{memory}_{short}_bw_gigabytes_per_second"
    for memory in ("cmem", "vmem")
    for way, short in (("read", "rd"), ("write", "wr"))
}


class TpuPeaks(Backend):
    """A TPU's planes state its peaks. Its ops' `flops` are scaled to that of bf16, whatever their type."""

    def hardware(self, shard: Shard) -> pl.DataFrame:
        on_chip = self.plane_stats(shard, **dict.fromkeys(_ON_CHIP_STATS.values(), pl.Float64)).select(
            "host_key", **{peak: pl.col(stat) * 1e9 for peak, stat in _ON_CHIP_STATS.items()}
        )
        gib = (
            pl.col("hardware")
            .str.to_lowercase()
            .replace_strict(_TPU_MEMORY_GIB, default=None, return_dtype=pl.Int64)
        )
        return super().hardware(shard).join(on_chip, on="host_key").with_columns(memory_bytes=gib * 2**30)


class GpuPeaks(Backend):
    """A GPU's planes state its cores and clock rate, and its architecture gives the FLOPs per cycle."""

    def hardware(self, shard: Shard) -> pl.DataFrame:
        stats = self.plane_stats(
            shard,
            **dict.fromkeys(["device_type_string", "gpu_device_name", "device_vendor"], pl.String),
            **dict.fromkeys(["compute_cap_major", "compute_cap_minor", "memory_size"], pl.Int64),
            **dict.fromkeys(["core_count", "clock_rate", "memory_bandwidth"], pl.Float64),
        ).join(super().hardware(shard), on="host_key")
        vendor = pl.col("device_vendor").fill_null("Nvidia")
        version = pl.format("{}.{}", "compute_cap_major", pl.col("compute_cap_minor").fill_null(0))
        capability = vendor + " " + version
        generic = pl.when(pl.col("compute_cap_major") > 0).then(
            vendor + " GPU, compute capability " + version
        )
        model = pl.coalesce(pl.col("gpu_device_name").str.extract(r"^gfx[0-9a-f]{3,}", 0), capability)
        cycles_per_s = pl.col("core_count") * pl.col("clock_rate") * 1e3
        bandwidth = pl.col("memory_bandwidth")
        is_halved = bandwidth < capability.replace_strict(_HALVED_BELOW, default=None)
        return (
            stats.with_columns(model=model)
            .join(_PER_CYCLE, on="model", how="left")
            .select(
                "host_key",
                hardware=pl.coalesce("device_type_string", "gpu_device_name", generic, "hardware"),
                memory_bytes=pl.when(pl.col("memory_size") > 0).then("memory_size"),
                peak_flops_per_s=pl.coalesce("peak_flops_per_s", pl.col("wide") * cycles_per_s),
                peak_bytes_per_s=pl.coalesce(
                    "peak_bytes_per_s", pl.when(is_halved).then(2 * bandwidth), bandwidth
                ),
                **{peak: pl.col(family) * cycles_per_s for family, peak in NARROW_PEAKS.items()},
            )
        )
