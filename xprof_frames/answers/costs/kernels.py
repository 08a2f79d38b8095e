"""GPU kernels, with their launch parameters as columns."""

import polars as pl

from xprof_frames.core import event_data
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import Combined, PerShard, summed
from xprof_frames.core.schema import DType, Table, integer, real, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum
from xprof_frames.tables.ops import ops

KERNELS = Table(
    "kernels",
    "GPU kernel, op and launch shape in a run; most time first",
    "run",
    kernel=text("The kernel's name."),
    name=text("The op that launched it."),
    occurrences=integer("Launches, over all devices."),
    time_ps=integer("Their total time."),
    **{
        f"{name}_time_ps": integer(f"The {meaning} launch.")
        for name, meaning in (("mean", "mean"), ("min", "shortest"), ("max", "longest"))
    },
    **{f"grid_{axis}": integer(f"Blocks in the grid along {axis}.") for axis in "xyz"},
    **{f"block_{axis}": integer(f"Threads in a block along {axis}.") for axis in "xyz"},
    registers=integer("Registers per thread; null, with the shared memory, where the record is impossible."),
    static_shared_bytes=integer("Static shared memory; on AMD GPUs, group memory."),
    dynamic_shared_bytes=integer("Dynamic shared memory."),
    occupancy_share=real("Theoretical occupancy, from 0 to 1; null where it was not recorded."),
    **shared("module", "program_id"),
)
_MOST_REGISTERS = 1024  # of a thread, on any GPU
_KEYS = ["run", "kernel", "name", "module", "program_id", "details"]
_SUMS = [
    *map(exact_sum, ("occurrences", "time_ps")),
    pl.col("min_time_ps").min(),
    pl.col("max_time_ps", "theoretical_occupancy_pct").max(),
]


def _launches(shard: Shard) -> pl.DataFrame:
    launched, duration = ops.ops_of(shard, "device"), pl.col("duration_ps")
    ran = event_data.with_stats(
        shard, launched.executions, kernel_details=pl.String, theoretical_occupancy_pct=pl.Float64
    )
    per_definition = (
        ran.filter(pl.any_horizontal(pl.col("kernel_details", "theoretical_occupancy_pct").is_not_null()))
        .group_by("op", details="kernel_details")
        .agg(
            pl.col("theoretical_occupancy_pct").max(),
            occurrences=pl.len(),
            time_ps=exact_sum(duration),
            min_time_ps=duration.min(),
            max_time_ps=duration.max(),
        )
    )
    known = ops.definitions(shard, launched, *_KEYS[:-1])[per_definition["op"]]
    return known.hstack(per_definition).group_by(_KEYS).agg(_SUMS)


def _detail(pattern: str, dtype: DType = pl.Int64) -> pl.Expr:
    """The number that the pattern captures in `kernel_details`."""
    return pl.col("details").str.extract(rf"\b{pattern}").cast(dtype, strict=False)


def _with_parameters(launches: pl.DataFrame) -> pl.DataFrame:
    dimensions = {
        f"{part}_{axis}": _detail(rf"{part}:(?:\d+,){{{position}}}(\d+)")
        for part in ("grid", "block")
        for position, axis in enumerate("xyz")
    }
    registers = _detail(r"regs:(\d+)")
    # Older ROCm writes uninitialized memory in place of the registers and the shared memory.
    is_possible = registers.fill_null(0) <= _MOST_REGISTERS
    recorded = _detail(r"occ_pct:([\d.]+)", pl.Float64).replace(0, None)  # ROCm writes 0 for unknown
    return KERNELS.conform(
        launches.with_columns(
            **dimensions,
            mean_time_ps=pl.col("time_ps") // pl.col("occurrences"),
            registers=pl.when(is_possible).then(registers),
            static_shared_bytes=pl.when(is_possible).then(_detail(r"(?:static_shared|shm|group_mem):(\d+)")),
            dynamic_shared_bytes=pl.when(is_possible).then(_detail(r"dynamic_shared:(\d+)")),
            occupancy_share=pl.coalesce("theoretical_occupancy_pct", recorded) / 100,
        ).sort("run", -pl.col("time_ps"), *_KEYS[1:])
    )


ANSWER = Answer(
    table=KERNELS,
    plan=lambda: Combined(_with_parameters, PerShard(_launches, fold=summed(*_KEYS, sums=_SUMS))),
    unit="run",
    shown="kernel name occurrences time_ps mean_time_ps grid_x block_x registers "
    "static_shared_bytes occupancy_share",
    why_empty="the profile has no GPU kernels with launch details",
)
