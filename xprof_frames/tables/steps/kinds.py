"""The kind of each step, such as a decode or a prefill of one length, as its programs tell."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import event_data, names
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.hlo import programs
from xprof_frames.support.cutoffs import SLOW
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.steps import loops, step_marks

_STEP, _PROGRAM = ["device_key", "step"], ["host_key", "function", "program_id"]
_SHAPES = pl.Schema(
    {"host_key": pl.UInt32, "function": pl.String, "program_id": pl.UInt64, "shape": pl.String}
)


def _telling_shapes(shard: Shard, namesakes: pl.DataFrame) -> pl.DataFrame:
    """For programs of one function, the `shape` of the first argument in which they differ."""
    from xprof_frames.hlo.syntax import signatures

    rows = []
    for host, function, ids in namesakes.group_by(_PROGRAM[:2]).agg("program_id").rows():
        models = [programs.model(shard, host, each) for each in ids]
        if all(models):
            shapes = signatures.telling_shapes([each.module for each in models if each])
            rows += [(host, function, *each) for each in zip(ids, shapes, strict=True)]
    return pl.DataFrame(rows, _SHAPES, orient="row")


def _labelled(shard: Shard, runs: pl.LazyFrame) -> pl.LazyFrame:
    """The programs that matter, each with a `label`. Namesakes get a shape, or else a rank by their time."""
    time, usual, function = pl.col("time"), pl.col("usual"), _PROGRAM[:2]
    known = runs.group_by(_PROGRAM).agg(time=pl.sum("duration_ps"), usual=pl.median("duration_ps"))
    listed = computed(known.filter(loops.matters(time, usual, "host_key")).sort("usual", "program_id"))
    if listed.n_unique(function) == listed.height:
        return listed.lazy().with_columns(label="function")
    shapes = _telling_shapes(shard, listed.filter(pl.len().over(function) > 1))
    # Namesakes that no shape tells apart are one kind, unless one is slow beside the other.
    rank = (usual > SLOW * usual.shift()).fill_null(True).cum_sum().over(*function, "shape")
    suffix = pl.when(pl.col("rank").max().over(*function, "shape") > 1).then(pl.format("#{}", "rank"))
    return (
        listed.lazy()
        .join(shapes.lazy(), on=_PROGRAM, how="left", nulls_equal=True, maintain_order="left")
        .with_columns(rank=rank)
        .with_columns(label=pl.concat_str("function", "shape", suffix, separator=" ", ignore_nulls=True))
    )


@remembered
def kinds(shard: Shard) -> pl.DataFrame:
    """The `kind` of each device's `step`: its longest program, and any others that not all steps have."""
    windows, runs = step_marks.marks(shard).windows, module_runs.module_runs(shard)
    runs = having(runs, step_marks.step_column(shard, runs["event_id"]))
    if (turns := windows.filter(source="while")).height:
        around = intervals.overlapping(
            turns[_STEP].with_columns(
                start_ps=(at := event_data.recorded_starts(shard, turns["event_id"])), end_ps=at + 1
            ),
            runs.drop("step"),
            "device_key",
        )
        runs = pl.concat([runs.join(turns, on="device_key", how="anti"), around.select(runs.columns)])
    function = names.without_number(pl.col("module")).str.replace("^(p?jit|pmap)_", "")
    named = runs.lazy().drop_nulls("step").with_columns(function=function)
    step, time = pl.col("step"), pl.col("time")
    is_inner = step.is_between(step.min(), step.max(), closed="none").over("device_key")
    parts = (
        named.join(_labelled(shard, named).select(*_PROGRAM, "label"), on=_PROGRAM, nulls_equal=True)
        .group_by(*_STEP, "label")
        .agg(time=pl.sum("duration_ps"))
        .with_columns(is_inner=is_inner, whole=time.sum().over("device_key", "label"))
        .with_columns(
            is_usual=pl.col("is_inner").sum().over("device_key", "label")
            >= step.filter("is_inner").n_unique().over("device_key")
        )
        .sort("is_usual", "whole", "label", descending=True)
    )
    label = pl.col("label")
    return computed(
        parts.group_by(_STEP).agg(
            kind=label.filter(
                label.is_first_distinct() & (~pl.col("is_usual") | (pl.int_range(pl.len()) == 0))
            ).str.join(" + ")
        )
    )
