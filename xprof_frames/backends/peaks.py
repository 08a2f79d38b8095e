"""The hardware behind a device's planes, and its peaks."""

import polars as pl

from xprof_frames.backends.base.backend import Backend
from xprof_frames.backends.base.hardware import MEMORY_PEAKS, TYPE_PEAKS
from xprof_frames.core.shard import Shard

# Dense FLOPs per cycle of one SM or compute unit: for 16 bits, then for the `TYPE_PEAKS` that it has.
_FLOPS_PER_CYCLE = {
    "Nvidia 2.0": (64, None, 64, 32),
    **dict.fromkeys(["Nvidia 3.0", "Nvidia 3.5", "Nvidia 3.7"], (384, None, 384, 128)),
    **dict.fromkeys(["Nvidia 5.0", "Nvidia 5.2"], (256, None, 256, 8)),
    "Nvidia 6.0": (256, None, 128, 64, None, 512),
    "Nvidia 6.1": (256, None, 256, 8, None, 1024),
    "Nvidia 7.0": (1024, None, 128, 64, None, 512),
    **dict.fromkeys(["Nvidia 7.2", "Nvidia 7.5"], (1024, None, 128, 4, None, 2048)),
    "Nvidia 8.0": (2048, 1024, 128, 128, None, 4096),
    "Nvidia 8.6": (1024, 512, 256, 4, None, 2048),
    "Nvidia 8.9": (1024, 512, 256, 4, 2048, 2048),
    "Nvidia 9.0": (4096, 2048, 256, 256, 8192, 8192),
    "Nvidia 10.0": (8192, 4096, 256, 128, 16384, 16384, 16384, 32768),
    "Nvidia 10.3": (8192, 4096, 256, 4, 16384, 512, 16384, 49152),
    "Nvidia 10.7": (8192, 4096, 256, 64, 32768, 512, 32768, 65536),
    "Nvidia 12.0": (1024, 512, 256, 4, 2048, 2048, 2048, 4096),
    "gfx908": (1024, None, 256, 64),
    **dict.fromkeys(["AMD 9.0", "gfx90a"], (1024, None, 256, 256)),
    **dict.fromkeys(["AMD 9.4", "gfx940", "gfx941", "gfx942"], (2048, 1024, 256, 256, 4096, 4096)),
    **dict.fromkeys(["AMD 9.5", "gfx950"], (4096, None, 256, 128, 8192, 8192, 16384, 16384)),
}
_TYPES = ["16 bits", *TYPE_PEAKS]
_PER_CYCLE = pl.DataFrame(
    [{"model": model, **dict(zip(_TYPES, rates, strict=False))} for model, rates in _FLOPS_PER_CYCLE.items()],
    {"model": pl.String, **dict.fromkeys(_TYPES, pl.Float64)},
)
# The clock of the matrix units over the one that a trace records. f32 and f64 run at the recorded one.
_MATRIX_CLOCK = {"Nvidia 9.0": 0.924, "Nvidia 10.0": 0.934, "Nvidia 10.3": 0.934}
_ACCUMULATED_IN_F32 = ("16 bits", "tf32", "f8", "f6")  # A GeForce's matrix units do that at half rate.
# These cards have at least 5.3 and 8 TB/s, but their traces record half. A figure below this is doubled.
_HALVED_BELOW = {"AMD 9.4": 4e12, "AMD 9.5": 6e12}
# Of one device: HBM in GiB, then bf16 TFLOP/s and TB/s for traces that do not state them. On v2, v3, 7, 7x
# and 8i a device is one of a chip's two cores.
_TPUS = {
    "2": (8, 23, 0.358),
    "3": (16, 70, 0.4125),
    "4": (32, 275, 1.23),
    **dict.fromkeys(["4lite", "4i"], (8, 137, 0.614)),
    **dict.fromkeys(["5lite", "5e"], (16, 197, 0.82)),
    **dict.fromkeys(["5", "5p"], (95, 459, 2.46)),
    **dict.fromkeys(["6lite", "6e"], (32, 920, 1.64)),
    **dict.fromkeys(["7", "7x"], (96, 1155, 3.7)),
    "8i": (144, 550.5, 4.3),
    "8t": (216, 996.1, 6.4),
}
_TPU_FIGURES = pl.DataFrame(
    [(model, gib * 2**30, flops * 1e12, rate * 1e12) for model, (gib, flops, rate) in _TPUS.items()],
    ["model", "memory_bytes", "flops_per_s", "bytes_per_s"],
    orient="row",
)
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
        model = pl.col("hardware").str.to_lowercase().str.replace_all(r"^tpu ?v?| ", "")
        return (
            super()
            .hardware(shard)
            .join(on_chip, on="host_key")
            .with_columns(model=model)
            .join(_TPU_FIGURES, on="model", how="left")
            .with_columns(pl.coalesce(f"peak_{rate}", rate) for rate in ("flops_per_s", "bytes_per_s"))
        )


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
        is_geforce = pl.coalesce("gpu_device_name", "device_type_string").str.contains("GeForce")
        is_half_rate = is_geforce & (pl.col("compute_cap_major") >= 7)

        def peak(kind: str) -> pl.Expr:
            clock = (
                1 if kind in ("f32", "f64") else pl.col("model").replace_strict(_MATRIX_CLOCK, default=1.0)
            )
            rate = pl.when(is_half_rate, kind in _ACCUMULATED_IN_F32).then(0.5).otherwise(1)
            return pl.col(kind) * pl.col("core_count") * pl.col("clock_rate") * 1e3 * clock * rate

        bandwidth = pl.col("memory_bandwidth")
        is_halved = bandwidth < capability.replace_strict(_HALVED_BELOW, default=None)
        return (
            stats.with_columns(model=model)
            .join(_PER_CYCLE, on="model", how="left")
            .select(
                "host_key",
                hardware=pl.coalesce("device_type_string", "gpu_device_name", generic, "hardware"),
                memory_bytes=pl.when(pl.col("memory_size") > 0).then("memory_size"),
                peak_flops_per_s=pl.coalesce("peak_flops_per_s", peak("16 bits")),
                peak_bytes_per_s=pl.coalesce(
                    "peak_bytes_per_s", pl.when(is_halved).then(2 * bandwidth), bandwidth
                ),
                **{column: peak(kind) for kind, column in TYPE_PEAKS.items()},
            )
        )
