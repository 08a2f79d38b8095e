"""The headline figures of each run, as numbers."""

import polars as pl

from xprof_frames.answers.costs import runs, utilization
from xprof_frames.answers.idle.idle_stretches import CAUSES
from xprof_frames.answers.memory import largest_program, memory
from xprof_frames.answers.timeline import compilations, completeness, steps
from xprof_frames.backends.base import hardware
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import Combined, PerShard, Plan
from xprof_frames.core.schema import Table, flag, integer, real, text
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import described
from xprof_frames.support.frames import computed

_OF_UTILIZATION = ("mfu", "hfu", "coverage", "peak_flops_per_s", "bandwidth_share")
OVERVIEW = Table(
    "overview",
    "run",
    "run",
    hardware=runs.RUNS.columns["hardware"],
    hosts=integer("How many hosts it has."),
    **{name: runs.RUNS.columns[name] for name in ("devices", "events", "start_time")},
    is_complete=flag("False if data was lost or a file could not be read; see `diagnostics`."),
    steps=integer("How many steps it has."),
    steady_steps=integer("How many steps are neither warm-up nor cut off."),
    step_source=text("The `source` of `steps`."),
    step_time_ps=integer("The median from one steady step's start to the next's."),
    mean_step_time_ps=integer("The mean step time, which rare stalls raise."),
    p90_step_time_ps=integer("The 90th percentile of the step time."),
    device_time_ps=integer("The median of a device's own time per steady step."),
    describes=text("What the shares describe: `steady steps` or `whole trace`."),
    total_time_ps=integer("The length of what they describe, as a mean over the devices."),
    compute_share=real("The part of that time with compute. This and the next three add up to 1."),
    exposed_collective_share=real("The part with a collective and no compute."),
    exposed_copy_share=real("The part with only a copy."),
    idle_share=real("The part in which the device does nothing."),
    **{f"idle_{cause}_share": real(f"The part that is idle with the cause `{cause}`.") for cause in CAUSES},
    offload_wait_share=real("The part that counts as compute, and waits for a SparseCore."),
    **{name: utilization.UTILIZATION.columns[name] for name in _OF_UTILIZATION},
    profiler_share=real("The part of the time that the profiler itself added, where that is notable."),
    peak_bytes=integer("The higher of an allocator's peak and the largest program's, on one device."),
    memory_share=real("That peak over the device's memory, where its size is known."),
    program_peak_bytes=integer("The peak of the largest program that ran, in the main memory."),
    compilations=integer("How many compilations the whole trace has."),
    recompilations=integer("How many of them are of a function that was compiled before."),
)


PER = (
    pl.when(pl.col("mean_step_time_ps").is_null())
    .then(pl.lit("trace"))
    .otherwise(pl.lit("step"))
    .alias("per")
)
SPAN = pl.coalesce("mean_step_time_ps", "total_time_ps").alias("span_ps")  # what shares are parts of


def _time_split(
    of_steps: pl.DataFrame, devices: pl.DataFrame, idle: pl.DataFrame, untraced: pl.DataFrame
) -> pl.DataFrame:
    total = pl.col("total_time_ps")
    of_causes = {
        f"idle_{cause}_share": pl.col("share").filter(pl.col("cause") == cause).sum() for cause in CAUSES
    }
    of_parts = {name.removesuffix("ps") + "share": pl.sum(name) / total.sum() for name in described.TIMES[1:]}
    return computed(
        devices.lazy()
        .group_by("run")
        .agg(total.mean(), **of_parts, hidden_share=pl.sum("hidden_collective_ps") / total.sum())
        .filter(total > 0)
        .join(idle.lazy().group_by("run").agg(**of_causes), on="run", how="left")
        .with_columns(pl.col(list(of_causes)).fill_null(0))
        .join(
            untraced.lazy().filter(cause="profiler").group_by("run").agg(profiler_share=pl.sum("share")),
            on="run",
            how="left",
        )
        .join(of_steps.lazy().drop("devices"), on="run", how="full", coalesce=True)
    )


def time_split() -> Plan:
    """The steps of each run, and the shares of its time."""
    return Combined(
        _time_split, steps.per_run(), described.devices(), described.idle(), described.untraced_idle()
    )


def _memory_sizes(shard: Shard) -> pl.DataFrame:
    return hardware.hardware(shard.whole).select("run", "memory_bytes")


def _memory_use(programs: pl.DataFrame, allocators: pl.DataFrame, sizes: pl.DataFrame) -> pl.DataFrame:
    of_programs = programs.join(sizes.group_by("run").min(), on="run").with_columns(
        memory_share=pl.col("peak_bytes") / pl.col("memory_bytes")
    )
    peaks = [
        of_programs.select("run", "peak_bytes", "memory_share"),
        allocators.select("run", "allocator", "peak_bytes", memory_share="capacity_share"),
    ]
    highest = pl.concat(peaks, how="diagonal").sort("peak_bytes", descending=True, maintain_order=True)
    return highest.unique("run", keep="first", maintain_order=True).join(
        programs.select("run", "module", program_peak_bytes="peak_bytes"), on="run", how="left"
    )


def memory_use() -> Plan:
    """The peak memory of each run that tells it, with the `allocator` or `module` that it is known from."""
    return Combined(
        _memory_use, largest_program.plan(), PerShard(memory.device_peaks), PerShard(_memory_sizes)
    )


def _overview(
    of_runs: pl.DataFrame,
    split: pl.DataFrame,
    used: pl.DataFrame,
    compiled: pl.DataFrame,
    trouble: pl.DataFrame,
    peaks: pl.DataFrame,
) -> pl.DataFrame:
    counts = compiled.group_by("run").agg(compilations=pl.len(), recompilations=pl.col("is_recompile").sum())
    for part in (split, used.select("run", *_OF_UTILIZATION), counts, peaks):
        of_runs = of_runs.join(part, on="run", how="left", maintain_order="left")
    return OVERVIEW.conform(
        of_runs.with_columns(
            pl.col("hosts").list.len(),
            pl.col("steps", "steady_steps", "compilations", "recompilations").fill_null(0),
            is_complete=~pl.col("run").is_in(trouble["run"].implode()),
            step_source="source",
            describes=pl.when(described.HAS_STEADY_LOOP)
            .then(pl.lit("steady steps"))
            .otherwise(pl.lit("whole trace")),
        )
    )


def plan(unread: pl.DataFrame | None = None) -> Plan:
    return Combined(
        _overview,
        runs.ANSWER.plan(),
        time_split(),
        utilization.plan(),
        compilations.plan(),
        completeness.plan(unread),
        memory_use(),
    )


ANSWER = Answer(
    table=OVERVIEW,
    plan=plan,
    unit="run",
    takes_unread=True,
    shown="devices steady_steps step_time_ps compute_share exposed_collective_share exposed_copy_share "
    "idle_share mfu peak_bytes recompilations is_complete",
    shown_rows=None,
)
