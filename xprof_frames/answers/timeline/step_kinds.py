"""The kinds of steps that a run has, such as prefills and decodes, and how long each takes."""

import polars as pl

from xprof_frames.answers.timeline import steps
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, integer, real
from xprof_frames.support.frames import computed
from xprof_frames.tables.timeline import step_windows

STEP_KINDS = Table(
    "step_kinds",
    "kind of step in a run, most time first",
    "run",
    kind=steps.STEPS.columns["kind"],
    steps=integer("How many steps are of this kind."),
    median_ps=integer("The median time of its steady steps, from start to start."),
    p99_ps=integer("Their 99th percentile."),
    mean_ps=integer("Their mean."),
    share=real("Its part of the time of all steps."),
    steady_steps=integer("How many of its steps are neither warm-up nor cut off."),
    devices=integer("How many devices run it."),
)


def _step_kinds(windows: pl.DataFrame) -> pl.DataFrame:
    period, steady = pl.col("period_ps").filter("is_steady"), pl.col("step").filter("is_steady")
    # A step that no other follows counts by its duration, if its kind has nothing better.
    time = pl.when("is_steady").then(pl.when(period.count() > 0).then("period_ps").otherwise("duration_ps"))
    kinds = (
        windows.lazy()
        .group_by("run", "kind")
        .agg(
            steps=pl.col("step").n_unique(),
            median_ps=time.median(),
            p99_ps=time.quantile(0.99, "linear"),
            mean_ps=time.mean(),
            share=pl.coalesce("period_ps", "duration_ps").cast(pl.Float64).sum(),
            steady_steps=steady.n_unique(),
            devices=pl.struct("host", "device").n_unique(),
        )
    )
    share = pl.col("share")
    ordered = kinds.with_columns((share / share.sum().over("run")).fill_nan(None)).sort("run", -share, "kind")
    return STEP_KINDS.conform(computed(ordered))


def plan() -> Plan:
    return Combined(_step_kinds, steps.of_main_cores(step_windows.in_brief))


ANSWER = Answer(
    table=STEP_KINDS,
    plan=plan,
    unit="run",
    shown="kind steps median_ps p99_ps share devices",
    why_empty=steps.ANSWER.why_empty,
)
