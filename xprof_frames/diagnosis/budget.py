"""Where every millisecond of the mean step goes."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.costs.group_by import check_depth, key_columns
from xprof_frames.core import names
from xprof_frames.core.running.answer import DEPTH, Answer, Flag
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, conform, integer, real, text
from xprof_frames.diagnosis import described, overview
from xprof_frames.support.frames import computed
from xprof_frames.tables.ops.ops import OPS

# What a person calls each part, in the order of the waterfall. The parts of idle time follow.
PARTS = {
    "model_flops": "the model's FLOPs at the peak",
    "wide_types": "wider types",
    "recompute": "recompute",
    "wasted_flops": "wasted FLOPs",
    "products_below_peak": "products below their peak",
    "memory_at_peak": "memory traffic at the peak",
    "memory_below_peak": "memory traffic below the peak",
    "unknown_cost": "ops of unknown cost",
    "exposed_collective": "exposed collectives",
    "exposed_copy": "exposed copies",
}
BUDGET = Table(
    "budget",
    "part of a run's mean step, or part and group of `by`",
    "run",
    part=text(
        f"{', '.join(f'`{each}`' for each in PARTS)}, or `idle_` and a cause. See [budget](budget.md)."
    ),
    time_ps=integer("Its time on one device. A run's rows add up to its mean step, or else to its trace."),
    share=real("That as a part of the step or trace, from 0 to 1."),
    per=text("`step` or `trace`: what `time_ps` counts by."),
).and_more("With `by`, its columns follow `part`. They are null for idle time.")
GROUPS = (
    *("op", "name", "module", "category", "family", "layer", "phase", "dtype", "operand_dtype"),
    *("source_line", "user_line"),
)
_SHARE = pl.col("share")
ORDER = pl.col("part").replace_strict(list(PARTS), range(len(PARTS)), default=len(PARTS))
LABEL = (
    pl.col("part").replace_strict(PARTS, default=pl.col("part").str.replace("_", ": ")).str.replace("_", " ")
)


def _of_ops() -> dict[str, pl.Expr]:
    """An op's share by part. Its FLOPs and bytes explain its time from the start, as far as they reach."""

    def reach(*columns: str) -> pl.Expr:
        return (pl.max_horizontal(0, *columns) / pl.col("whole_ps")).clip(0, _SHARE)

    model = reach("model_ps")
    flops = reach("typed_ps", "flops_ps")
    least = reach("flops_ps", "bytes_ps", "typed_ps")
    # A TPU's trace counts the extra passes of wide types among the FLOPs.
    typed = pl.when(core_type="TENSOR_CORE").then(flops).otherwise(reach("typed_ps"))
    activity, is_known = pl.col("activity"), pl.max_horizontal("flops_ps", "bytes_ps") > 0
    rest = (
        pl.when(activity != "compute")
        .then("exposed_" + activity)
        .when(phase="recompute")
        .then(pl.lit("recompute"))
        .when(~is_known.fill_null(False))
        .then(pl.lit("unknown_cost"))
    )
    is_split = pl.when(rest.is_null())
    below = pl.when(least > flops).then(pl.lit("memory_below_peak")).otherwise(pl.lit("products_below_peak"))
    return {
        "model_flops": is_split.then(model),
        "wide_types": is_split.then(typed - model),
        "recompute": pl.when(rest.is_null(), "is_attention").then(flops - typed),  # of its scores
        "wasted_flops": pl.when(rest.is_null(), ~pl.col("is_attention")).then(flops - typed),
        "memory_at_peak": is_split.then(least - flops),
        "rest": _SHARE - is_split.then(least).otherwise(0),
        "rest_part": rest.fill_null(below),
    }


def _shares(
    ops: pl.DataFrame, idle: pl.DataFrame, split: pl.DataFrame, keys: list[str], depth: int | None
) -> pl.DataFrame:
    columns = _of_ops()
    named = ops.lazy().with_columns(
        names.scope_to_depth(pl.col("layer"), depth) if depth else pl.col("layer")
    )
    of_ops = (
        named.select("run", *keys, **columns)
        .unpivot(index=["run", *keys, "rest_part"], variable_name="part", value_name="share")
        .with_columns(part=pl.when(part="rest").then("rest_part").otherwise("part"))
    )
    parts = pl.concat(
        [of_ops, idle.lazy().select("run", "share", part="idle_" + pl.col("cause"))], how="diagonal"
    )
    # The rest is the time of a run with no device, or of a transfer whose start the trace lacks.
    spans = split.lazy().select("run", overview.PER, overview.SPAN).drop_nulls()
    explained = spans.join(parts.group_by("run").agg(_SHARE.sum()), on="run", how="left")
    rest = explained.select("run", part=pl.lit("unknown_cost"), share=1 - _SHARE.fill_null(0)).filter(
        _SHARE > 1e-9
    )
    return computed(
        pl.concat([parts, rest], how="diagonal")
        .group_by("run", "part", *keys)
        .agg(_SHARE.sum())
        .join(spans, on="run")
        .sort("run", *([] if keys else [ORDER]), -_SHARE.round(12), "part", *keys)
        # Rounding the running sum keeps the total exact.
        .with_columns(ends=(_SHARE.cum_sum().over("run") * pl.col("span_ps")).round())
        .with_columns(time_ps=pl.col("ends") - pl.col("ends").shift(fill_value=0).over("run"))
        .filter(pl.col("time_ps") > 0)
    )


def _budget(shares: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    first = {key: (BUDGET.schema | OPS.schema)[key] for key in ("run", "part", *keys)}
    return conform(shares, pl.Schema({**first, **BUDGET.schema}))


def group_keys(by: str | Sequence[str] | None) -> list[str]:
    return key_columns([] if by is None else by, GROUPS)


def plan(by: str | Sequence[str] | None = None, depth: int | None = None) -> Plan:
    check_depth(keys := group_keys(by), depth)
    inputs = described.op_shares(), described.untraced_idle(), overview.time_split()
    return Combined(_budget, Combined(_shares, *inputs, keys, depth), keys)


ANSWER = Answer(
    table=BUDGET,
    plan=plan,
    unit="run",
    flags={"by": Flag("layer, phase, family, user_line, op, category or module", "names"), "depth": DEPTH},
    shown_for_by=lambda by: ["part", *(key for key in group_keys(by) if key != "program_id")],
    shown="part time_ps share per",
    shows_each_run=True,
    why_empty="the profile has no device ops",
)
