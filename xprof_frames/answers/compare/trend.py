"""One metric over many runs."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.compare import diff_memory, diff_pairs, run_labels
from xprof_frames.answers.costs import op_metrics, runs
from xprof_frames.answers.costs.group_by import check_depth, group_names
from xprof_frames.answers.memory import largest_program
from xprof_frames.answers.timeline import steps
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core.running.answer import DEPTH, Answer, Flag
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, real, text
from xprof_frames.support.cutoffs import SKEWED
from xprof_frames.support.errors import UsageError, require
from xprof_frames.tables.timeline import step_windows

TREND = Table(
    "trend",
    "run and group, in order of the runs' start times",
    "run",
    name=text("The op or other group; `total` without `by`."),
    metric=text("What `value` measures."),
    per=text("`step` where `value` is that of one step on one device, else `run`."),
    value=real("The metric, in its own unit."),
    relative_change=real("Against the last run before it that has this group: 0.1 is 10% more."),
    start_time=runs.RUNS.columns["start_time"],
    note=text("Why a step time is null, or that a long warm-up is part of a value per step."),
    label=text(
        "The run, after its folder where runs that are named by their time come from several logdirs."
    ),
)
_ADDITIVE = [
    "self_time_ps",
    "time_ps",
    "occurrences",
    "flops",
    "model_flops",
    "bytes_accessed",
    "normalized_time_ps",
    "dma_stall_ps",
    "vdd_energy_j",
]
_OF_STEPS = ["step_time_ps", "device_time_ps"]
METRICS = [
    *_ADDITIVE,
    "share",
    "mean_time_ps",
    "min_time_ps",
    "flops_per_s",
    "bytes_per_s",
    *_OF_STEPS,
    largest_program.METRIC,
]


def _described_runs(of_runs: pl.DataFrame, of_steps: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """Each run's label and start, the figures of its steps, and what its warm-up adds to the mean step."""
    time = pl.col("duration_ps")
    warmups = (
        windows.filter(~pl.col("is_cut_off"))
        .group_by("run")
        .agg(warmup_adds=diff_pairs.relative_change(time.filter("is_steady").mean(), time.mean()))
    )
    return (
        run_labels.labelled(of_runs)
        .select("run", "label", "start_time")
        .join(of_steps, on="run", how="left")
        .join(warmups, on="run", how="left")
        .with_columns(pl.col("device_steps").fill_null(0))
    )


def _named(metrics: pl.DataFrame, keys: list[str], is_grouped: bool) -> pl.DataFrame:
    """The rows of `op_metrics`, with one `name` for their keys. Helper cores count only by `core_type`."""
    parts = [pl.col(name).cast(pl.String) for name in op_metrics.group_keys(keys)]
    if len(parts) > 1:  # or one null would hide the others, and unlike groups would share a name
        parts = [part.fill_null("(none)") for part in parts]
    label = pl.concat_str(parts, separator=":") if is_grouped else pl.lit("total")
    is_mixed = (pl.col("core_type").n_unique() > 1).over("run") & ("core_type" not in keys)
    return metrics.filter(~is_helper() | ("core_type" in keys)).with_columns(
        name=pl.when(is_mixed).then(label + " (" + pl.col("core_type") + ")").otherwise(label)
    )


def _named_peaks(peaks: pl.DataFrame, by: str | None) -> pl.DataFrame:
    name = pl.lit("total") if by is None else diff_memory.group_name(by)
    size, (peaks,) = pl.col("peak_bytes"), largest_program.comparable([peaks])
    return (
        peaks.group_by("run", group=name)
        .agg(size.max() if by == "module" else size.sum())
        .rename({"group": "name"})
    )


def _peaks(by: str | Sequence[str] | None, depth: int | None) -> Plan:
    """The peak of each run's largest program, or its parts."""
    keys = group_names(by or [])
    if len(keys) > 1:
        raise UsageError("peak_bytes takes one name as `by`")
    check_depth(keys, depth)
    if not keys:
        return Combined(_named_peaks, largest_program.plan(), None)
    require("by", keys[0], diff_memory.GROUPS)
    columns = ["name", "argument"] if keys == ["op"] else keys
    peaks = largest_program.candidates() if keys == ["module"] else largest_program.parts(columns, depth)
    return Combined(_named_peaks, peaks, keys[0])


def _note(metric: str, is_per_step: bool) -> pl.Expr:
    if metric in _OF_STEPS:
        has_steps = pl.col("steps").is_not_null()
        why_null = pl.when(has_steps).then(pl.lit("too few steady steps")).otherwise(pl.lit("no steps"))
        return pl.when(pl.col(metric).is_null()).then(why_null)
    warmup = pl.col("warmup_adds")
    percent = (100 * warmup).round().cast(pl.Int64)
    remark = pl.format("includes warm-up, which adds {}% to the mean step", percent)
    return pl.when(is_per_step and metric.endswith("_ps"), warmup > SKEWED).then(remark)


def _trend(values: pl.DataFrame, of_runs: pl.DataFrame, metric: str, per: str | None) -> pl.DataFrame:
    stepless = of_runs.filter(device_steps=0)["run"].sort()
    if per == "step" and len(stepless):
        raise UsageError(f"these runs have no steps: {', '.join(stepless)}")
    is_per_step = metric in _ADDITIVE and per != "run" and not len(stepless)
    value = pl.col("value")
    before = value.shift(1).over("name")
    return TREND.conform(
        values.join(of_runs, on="run")
        .with_columns(
            value=pl.col(metric) / (pl.col("device_steps") if is_per_step else 1),
            metric=pl.lit(metric),
            per=pl.lit("step" if is_per_step or metric in _OF_STEPS else "run"),
            note=_note(metric, is_per_step),
        )
        .sort("start_time", "run", -value, "name")
        .with_columns(relative_change=pl.when(before != 0).then(value / before - 1))
    )


def plan(
    metric: str = "self_time_ps",
    by: str | Sequence[str] | None = None,
    per: str | None = None,
    depth: int | None = None,
) -> Plan:
    require("metric", metric, METRICS)
    require("per", per or "run", ["step", "run"])
    windows = steps.of_main_cores(step_windows.in_brief)
    of_runs = Combined(_described_runs, runs.ANSWER.plan(), steps.per_run(), windows)
    if metric in _OF_STEPS:
        if by:
            raise UsageError(f"{metric} belongs to a whole run, and takes no `by`")
        check_depth([], depth)
        values: Plan = Combined(lambda rows: rows.select("run", name=pl.lit("total")), of_runs)
    elif metric == largest_program.METRIC:
        values = _peaks(by, depth)
    else:
        # Program ids change from run to run, so an op goes by its name.
        keys = ["name" if name == "op" else name for name in group_names(by or "run")]
        values = Combined(_named, op_metrics.plan(keys, depth=depth), keys, bool(by))
    return Combined(_trend, values, of_runs, metric, per)


ANSWER = Answer(
    table=TREND,
    plan=plan,
    unit=None,
    flags={
        "metric": Flag(
            "step_time_ps, device_time_ps, peak_bytes, or a number of op_metrics (default: self_time_ps)",
            "name",
            default="self_time_ps",
        ),
        "by": Flag("op, or any columns of ops (default: the whole run)", "names"),
        "depth": DEPTH,
        "per": Flag("default: step, if every run has steps", ("step", "run")),
    },
    shown="run name per value relative_change note",
    shown_rows=5,
    shows_each_run=True,
    why_empty="the runs have no ops, or for peak_bytes no buffer assignment",
)
