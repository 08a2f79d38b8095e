"""What it would save and cost to compute each layer again in the backward pass."""

import polars as pl

from xprof_frames.answers.costs import op_metrics
from xprof_frames.answers.memory import largest_program
from xprof_frames.answers.timeline import steps
from xprof_frames.core.running.answer import DEPTH, Answer
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, integer, text

RECOMPUTING = Table(
    "recomputing",
    "layer whose forward values are live at the peak of the largest program; most saved first",
    "run",
    layer=text("The layer that `jax.checkpoint` would wrap."),
    saved_bytes=integer("Its forward values at the peak. The layer's input stays, and the peak may move."),
    cost_ps=integer("Its forward time per step, the most that would be spent again; null without steps."),
)


def _recomputing(parts: pl.DataFrame, times: pl.DataFrame, of_steps: pl.DataFrame) -> pl.DataFrame:
    phase, layer = pl.col("phase"), ["run", "layer"]
    # Where a layer's backward pass is under way at the peak, its forward values are needed there anyway.
    is_under_way = ((phase == "backward") & (pl.col("kind") == "temporary")).any().over(layer)
    saved = (
        parts.drop_nulls("layer")
        .filter(phase == "forward", ~is_under_way)
        .group_by(layer)
        .agg(saved_bytes=pl.sum("peak_bytes"))
    )
    forward = (
        times.filter(phase == "forward").group_by(layer).agg(pl.sum("self_time_ps")).join(of_steps, on="run")
    )
    costs = forward.select(*layer, cost_ps=pl.col("self_time_ps") / pl.col("device_steps"))
    trained = saved.join(parts.filter(phase == "backward"), on="run", how="semi")
    return RECOMPUTING.conform(
        trained.join(costs, on=layer, how="left").sort("run", -pl.col("saved_bytes"), "layer")
    )


def plan(depth: int | None = None) -> Plan:
    times = op_metrics.plan(["layer", "phase"], "device", depth)
    return Combined(
        _recomputing, largest_program.parts(["layer", "phase", "kind"], depth), times, steps.per_run()
    )


ANSWER = Answer(
    table=RECOMPUTING,
    plan=plan,
    unit="run",
    flags={"depth": DEPTH},
    shown="layer saved_bytes cost_ps",
    why_empty="no named layer keeps forward values for a backward pass; name layers with jax.named_scope",
)
