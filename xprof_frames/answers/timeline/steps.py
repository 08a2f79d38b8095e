"""How long each step took on each device, and on what."""

from collections.abc import Callable
from functools import cache

import polars as pl

from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import Combined, PerShard, Plan, summed
from xprof_frames.core.schema import Table, flag, integer, real, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.timeline import counters, offload_waits, states, step_windows
from xprof_frames.tables.timeline.states import PARTS
from xprof_frames.tables.timeline.step_windows import IS_STEADY

_MANY_STEPS = 100  # Among so many, it does not matter whether the first and the last are cut off.
STEPS = Table(
    "steps",
    "device and step",
    "run",
    "host",
    "device",
    step=integer("The number of its annotation or in the trace, or else its position in the run."),
    **shared("duration_ps"),
    **PARTS,
    is_warmup=flag("One of the run's first steps, each over 20% slower than the median of its kind."),
    is_cut_off=flag("The first or last step with under 95% of the usual ops, or one with lost time."),
    source=text("`steps_line`, `annotation`, `module` (the pattern of programs) or `while` (a loop in one)."),
    **shared("start_ps", "end_ps"),
    period_ps=integer("The step time: from its start to the next step's. Null if trace is lost on the way."),
    ops=integer("The number of ops that belong to it."),
    gap_ps=integer("From its end to the next step's start; negative where they overlap."),
    device_time_ps=integer(
        "The device's own time: the duration, without what an annotation adds around the work."
    ),
    offload_wait_ps=offload_waits.OFFLOAD_WAIT,
    is_steady=flag("Neither warm-up nor cut off."),
    lost_ps=integer("Time in it that the trace lost. With any, the four parts are null."),
    **counters.MEASURED,
    estimated_bytes=integer(
        "The known `bytes_accessed` of its ops, where there are counters to compare with."
    ),
    estimated_flops=real("Their known `flops`, likewise."),
    kind=text("The programs that tell it from other steps, such as `decode` or `prefill s32[1,512]`."),
)


def _with_counters(shard: Shard, steps: pl.DataFrame) -> pl.DataFrame:
    if not counters.samples(shard.whole).height:
        return steps
    timed = ops.timed_where(shard, ~pl.col("is_container"), pl.col("bytes_accessed"), pl.col("flops"))
    estimates = timed.group_by("device_key", step_marks.step_column(shard, timed["event_id"])).agg(
        estimated_bytes=exact_sum("bytes_accessed"), estimated_flops=pl.col("flops").sum()
    )
    estimates = estimates.join(counters.samples(shard.whole), on="device_key", how="semi")
    return steps.hstack(counters.measured(shard, steps)).join(
        estimates, on=["device_key", "step"], how="left", maintain_order="left"
    )


def _steps(shard: Shard) -> pl.DataFrame:
    split = _with_counters(shard, states.split(shard, step_windows.windows(shard)))
    split = split.with_columns(offload_waits.offload_wait(shard, split))
    parts = pl.when("is_timed", pl.col("lost_ps") == 0).then(pl.col(*PARTS, "offload_wait_ps")).name.keep()
    return STEPS.conform(split.with_columns(parts, gap_ps=pl.col("period_ps") - pl.col("duration_ps")))


def _without_helpers(windows: pl.DataFrame) -> pl.DataFrame:
    return windows.filter(~pl.col("is_helper"))


def of_main_cores(rows: Callable[[Shard], pl.DataFrame] = step_windows.windows) -> Plan:
    """The `rows` of the steps that stand for their run: of its main cores, or of its hosts if it has none."""
    windows = Combined(_without_helpers, PerShard(rows))
    return Combined(step_windows.of_stepping_hosts, windows, PerShard(step_windows.unfiltered_counts))


def _per_run(windows: pl.DataFrame) -> pl.DataFrame:
    periods, steady = pl.col("period_ps").filter(IS_STEADY), pl.col("step").filter(IS_STEADY).n_unique()
    part = (pl.col("ops") / pl.col("ops").median().over("run", "host", "device")).clip(0, 1)
    return (
        windows.with_columns(weight=pl.when("is_cut_off").then(part).otherwise(1.0))
        .group_by("run")
        .agg(
            pl.col("source").first(),
            steps=pl.col("step").n_unique(),
            steady_steps=steady,
            devices=pl.struct("host", "device").n_unique(),
            device_steps=pl.col("weight").sum(),
            step_time_ps=periods.median(),
            mean_step_time_ps=periods.mean(),
            p90_step_time_ps=periods.quantile(0.9, "linear"),
            device_time_ps=pl.col("device_time_ps").filter(IS_STEADY).median(),
        )
    )


@cache
def per_run() -> Plan:
    """The number of steps and the steady step times of each run that has steps.

    `device_steps` counts the steps of all devices, and a cut-off step by its share of the usual ops.
    """
    return Combined(_per_run, of_main_cores(step_windows.in_brief))


def _counts(shard: Shard) -> pl.DataFrame:
    lines = None if shard.stored else step_marks.on_lines_alone(shard)
    if lines is not None and lines.height and (lines["len"] >= _MANY_STEPS).all():
        counts = shard.labelled(lines).group_by("run").agg(device_steps=pl.sum("len"), devices=pl.len())
    else:
        own = _without_helpers(step_windows.in_brief(shard))
        counts = _per_run(step_windows.of_stepping_hosts(own, step_windows.unfiltered_counts(shard)))
    return counts.select("run", pl.col("device_steps", "devices").cast(pl.Float64))


def counts() -> Plan:
    """Only the `device_steps` and `devices` of `per_run`, which a long TPU trace tells at once."""
    return PerShard(_counts, (), summed("run"))


ANSWER = Answer(
    table=STEPS,
    plan=lambda: PerShard(_steps),
    shown="device step kind duration_ps compute_ps exposed_collective_ps exposed_copy_ps idle_ps gap_ps "
    "is_warmup is_cut_off source",
    why_empty="no pattern of programs repeats; wrap each step in jax.profiler.StepTraceAnnotation",
)
