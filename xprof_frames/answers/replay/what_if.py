"""The step time that a run would have after a change."""

from collections.abc import Sequence
from numbers import Real

import polars as pl

from xprof_frames.answers.costs import runs
from xprof_frames.answers.costs.group_by import group_names
from xprof_frames.answers.replay import dependencies
from xprof_frames.answers.replay import savings as saving
from xprof_frames.answers.replay.dependencies import DEVICE
from xprof_frames.answers.replay.graph import Kind, is_kind
from xprof_frames.answers.timeline import steps
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan, run, together
from xprof_frames.core.schema import Table, integer, real, text
from xprof_frames.core.shard import Shards
from xprof_frames.support.cutoffs import NOTABLE, SKEWED
from xprof_frames.support.errors import UsageError, expect, require
from xprof_frames.tables.timeline import losses, step_windows

WHAT_IF = Table(
    "what_if",
    "run",
    "run",
    step_time_ps=integer("The median steady step, as measured; the whole trace if there is none."),
    predicted_step_time_ps=integer("The same after the change."),
    speedup=real("The first over the second."),
    mean_gain_ps=integer("What the mean step gains, which counts rare stalls too."),
    replayed_step_time_ps=integer(
        "The model's step time with no change. The prediction is corrected by its error."
    ),
    unexplained_share=real("The idle time of unknown cause, and the replay's error, over the time."),
    note=text("What the trace lacks and the prediction then assumes, and whether the median hides a gain."),
)
_WITHOUT = ("stragglers", "collectives", "copies", "host")
_NEVER = -(2**62)
_LENGTH, _LANE = pl.col("length_ps"), pl.col("lane")
_NOTES = {
    "has_no_ops": "no device ran an op, so there is nothing to predict",
    "has_no_steps": "no two steady steps in a row, so the whole trace stands for one step",
    "lacks_members": "members of collectives are unknown or missing, so waiting for them counts as transfer",
    "lost_time": "the trace lost time, and the steps that touch it are left out",
    "has_rare_gains": "only some steps gain, so the mean gains far more than the median",
    "has_unknown_gaps": "gaps of unknown cause count as waiting for the host",
}


def check(speedup: float | None, without: str | Sequence[str] | None) -> None:
    """Refuse bad arguments before any work is done."""
    expect("speedup", speedup, Real | None, "a number")
    if speedup is not None and not speedup > 0:
        raise UsageError(f"speedup must be above 0, not {speedup}; 2 halves the time, and 0.5 doubles it")
    for name in group_names(without or []):
        require("name for without", name, _WITHOUT)


def savings(chosen: Shards, speedup: float) -> pl.DataFrame:
    """What the edges save if the ops that a filter left take less time."""
    answers = run(chosen, together(saved=PerShard(saving.savings, (speedup,)), count=PerShard(saving.count)))
    if not answers["count"]["count"].sum():
        raise UsageError("the condition selects no op on a device; see op_metrics() for those that ran")
    saved: pl.DataFrame = answers["saved"]
    return saved


def _evened(edges: pl.DataFrame) -> pl.DataFrame:
    """Give each core the median core's work before each collective, and no host more than the median host's.

    Of two, the median is the faster one. Work is compared within a `turn`, which is a step, and a `part`,
    which counts the collectives that the device has begun in that step.
    """
    is_core, total = _LANE == "core", pl.col("total")
    meets = (is_kind(Kind.BEGIN) & (pl.col("cause") == "collective")).fill_null(False)
    of_mark = pl.when(is_core).then("step")
    # Work counts for the step that it lies in, and a launch for the step that it leads to.
    turn = pl.when(is_core).then(of_mark.forward_fill().shift()).otherwise(of_mark.backward_fill())
    turns = edges.with_columns(turn=turn.over(DEVICE))
    turns = turns.with_columns(
        part=pl.when(is_core).then(meets.cum_sum().over(DEVICE)).otherwise(0),
        counted=pl.when(is_core)
        .then(_LENGTH)
        .when(_LANE == "host", pl.col("to_point").is_last_distinct())
        .then(_LENGTH),
    )
    keys = ["run", "lane", "turn", "part"]
    turns = turns.with_columns(pl.col("part") - pl.col("part").min().over(*DEVICE, "lane", "turn"))
    totals = (
        turns.drop_nulls(["counted", "turn"])
        .group_by(*keys, "host", "device")
        .agg(total=pl.col("counted").sum())
    )
    # A core whose launches were all in time has no edge of its host, and no time there.
    cores = totals.filter(is_core).select(*DEVICE, "turn").unique()
    idle = cores.join(totals.filter(lane="host"), on=[*DEVICE, "turn"], how="anti")
    totals = pl.concat(
        [totals, idle.with_columns(lane=pl.lit("host"), part=0, total=0)], how="diagonal_relaxed"
    )
    factor = total.quantile(0.5, "lower").over(keys) / total
    factors = totals.with_columns(factor=pl.when(is_core).then(factor).otherwise(factor.clip(0, 1)))
    factors = factors.filter(total > 0)
    turns = turns.join(factors, on=[*keys, "host", "device"], how="left", maintain_order="left")
    return edges.with_columns(_LENGTH * turns["factor"].fill_null(1))


def _changed(edges: pl.DataFrame, without: Sequence[str]) -> pl.DataFrame:
    """The edges with the lengths that they have after their savings, and without these waits."""
    causes = [cause for name, cause in (("collectives", "collective"), ("copies", "copy")) if name in without]
    freed = pl.sum_horizontal(0, *(f"{cause}_ps" for cause in causes))
    is_gone = pl.col("cause").is_in(causes) | ((_LANE == "host") & ("host" in without))
    shortened = edges.with_columns(
        length_ps=pl.when(is_gone).then(0).otherwise((_LENGTH * (1 - pl.col("saved_share")) - freed).clip(0))
    )
    if "stragglers" in without:
        shortened = _evened(shortened)
    return shortened.with_columns(_LENGTH.round().cast(pl.Int64))


def _replayed(edges: pl.DataFrame) -> pl.Series:
    """When the target of each edge is reached. A point that nothing leads to keeps its time."""
    # Each point depends on earlier ones, so this is no query. There are far fewer edges than ops.
    sources, targets = edges["from_point"], edges["to_point"]
    times = pl.repeat(_NEVER, targets[-1] + 1 if edges.height else 0, dtype=pl.Int64, eager=True).scatter(
        sources, edges["start_ps"]
    )
    reached = times.scatter(targets, _NEVER).to_list()
    for source, target, length in zip(
        sources.to_list(), targets.to_list(), edges["length_ps"].to_list(), strict=True
    ):
        if (time := reached[source] + length) > reached[target]:
            reached[target] = time
    return pl.Series(reached, dtype=pl.Int64).gather(targets)


def _periods(edges: pl.DataFrame, after: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """The recorded, replayed and predicted time of each steady step, or else of the whole trace."""
    times, unknown = pl.col("end_ps", "replayed", "predicted"), pl.col("unknown_ps")
    marks = (
        edges.with_columns(
            unknown.fill_null(0).cum_sum().over(DEVICE), replayed=_replayed(edges), predicted=_replayed(after)
        )
        .filter(is_kind(Kind.STEP))
        .select(*DEVICE, "step", times, unknown)
    )
    steady = windows.filter("is_steady").drop_nulls("period_ps").select(*DEVICE, "step", "period_ps")
    of_steps = marks.drop_nulls("step").with_columns(-each.diff(-1).over(DEVICE) for each in (times, unknown))
    of_steps = of_steps.join(steady, on=[*DEVICE, "step"]).drop_nulls()
    of_traces = (
        dependencies.on_stepping_devices(marks, windows)
        .join(of_steps, on="run", how="anti")
        .group_by("run")
        .agg(
            *(pl.col(name).max() - pl.col(name).min() for name in ("end_ps", "replayed", "predicted")),
            unknown.max(),
        )
    )
    return pl.concat([of_steps, of_traces.with_columns(period_ps="end_ps")], how="diagonal")


def predictions(edges: pl.DataFrame, windows: pl.DataFrame, without: Sequence[str]) -> pl.DataFrame:
    """The numbers of `WHAT_IF`, for the runs that have edges."""
    measured, replayed, predicted = (pl.col(name).median() for name in ("period_ps", "replayed", "predicted"))
    mean_gain = (pl.col("replayed") - pl.col("predicted")).mean()
    error = (pl.col("replayed") - pl.col("end_ps")).sum().abs()
    return (
        _periods(edges, _changed(edges, without), windows)
        .group_by("run")
        .agg(
            step_time_ps=measured,
            predicted_step_time_ps=(measured * predicted / replayed).fill_nan(None).round(),
            speedup=(replayed / predicted).fill_nan(None),
            mean_gain_ps=mean_gain.round(),
            replayed_step_time_ps=replayed,
            unexplained_share=((pl.col("unknown_ps").sum() + error) / pl.col("end_ps").sum()).fill_nan(None),
            has_no_steps=pl.col("step").count() == 0,
            has_rare_gains=mean_gain - (replayed - predicted) > SKEWED * replayed,
            has_unknown_gaps=pl.col("unknown_ps").sum() > NOTABLE * pl.col("end_ps").sum(),
        )
    )


def _what_if(inputs: dict[str, pl.DataFrame], without: Sequence[str]) -> pl.DataFrame:
    def among(frame: pl.DataFrame) -> pl.Expr:
        return pl.col("run").is_in(frame["run"].implode())

    notes = (pl.when(name).then(pl.lit(note)) for name, note in _NOTES.items())
    return WHAT_IF.conform(
        inputs["runs"]
        .join(
            predictions(inputs["edges"], inputs["windows"], without),
            on="run",
            how="left",
            maintain_order="left",
        )
        .with_columns(
            has_no_ops=pl.col("step_time_ps").is_null(),
            lacks_members=among(inputs["met"].drop_nulls("wait_note")),
            lost_time=among(inputs["lost"]),
        )
        .with_columns(note=pl.concat_str(notes, separator="; ", ignore_nulls=True).replace("", None))
    )


def plan(saved: pl.DataFrame | None = None, without: str | Sequence[str] | None = None) -> Plan:
    inputs = together(
        runs=runs.names(),
        edges=dependencies.plan(saved),
        windows=steps.of_main_cores(step_windows.in_brief),
        met=dependencies.all_meetings(),
        lost=PerShard(losses.longest),
    )
    return Combined(_what_if, inputs, group_names(without or []))


ANSWER = Answer(
    table=WHAT_IF,
    plan=plan,
    unit="run",
    flags={
        "speedup": Flag("how much faster the ops that pass --where get (default: 2), or all ops", "factor"),
        "without": Flag("any of stragglers, collectives, copies and host; may be repeated", "more names"),
    },
    shown="step_time_ps predicted_step_time_ps speedup mean_gain_ps unexplained_share note",
    shown_rows=None,
)
