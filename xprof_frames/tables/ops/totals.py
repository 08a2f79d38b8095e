"""Totals per op definition: the small table that all op metrics start from, and that a store caches."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from xprof_frames.backends.base.executions import DEFINITIONS, OPTIONAL, execution_column
from xprof_frames.core import cache, carried
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.formats import load
from xprof_frames.support.arrays import Array, chunks, exact_sum, first_alike, run_starts, saturate
from xprof_frames.support.frames import having
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks

SUMS = pl.Schema(
    {
        **dict.fromkeys(["occurrences", "time_ps", "self_time_ps", "min_time_ps"], pl.Int64),
        **dict.fromkeys(["normalized_time_ps", "dma_stall_ps"], pl.Int64),
        "vdd_energy_j": pl.Float64,
    }
)
TOTALS = pl.Schema({**DEFINITIONS, **SUMS})
_RARELY_RECORDED = ("dma_stall_ps", "vdd_energy_j")
_NOT_TIMES = ("occurrences", "min_time_ps", *_RARELY_RECORDED)


def sum_or_null(column: str, total: pl.Expr | None = None) -> pl.Expr:
    """Null where nothing is known, while Polars sums nulls to 0."""
    values = pl.col(column)
    return pl.when(values.count() > 0).then(values.sum() if total is None else total).alias(column)


def _sums() -> dict[str, pl.Expr]:
    return {
        **{
            name: exact_sum(name) for name in ("occurrences", "time_ps", "self_time_ps", "normalized_time_ps")
        },
        "min_time_ps": pl.col("min_time_ps").min(),
        "dma_stall_ps": sum_or_null("dma_stall_ps", exact_sum("dma_stall_ps")),
        "vdd_energy_j": sum_or_null("vdd_energy_j"),
    }


def _summed(executions: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """The `SUMS` of each group, sorted by the keys. A column that the trace lacks is derived, not summed."""
    given = [name for name in OPTIONAL if name in executions.columns and name in SUMS]
    sums = {name: total for name, total in _sums().items() if name not in OPTIONAL or name in given}
    return (
        executions.lazy()
        .with_columns(*(execution_column(executions, name) for name in given), time_ps="duration_ps")
        .group_by(keys)
        .agg(**{"occurrences": pl.len().cast(pl.Int64), "min_time_ps": pl.col("time_ps").min(), **sums})
        .with_columns(
            **{"normalized_time_ps": "time_ps"} if "normalized_time_ps" not in given else {},
            **{name: OPTIONAL[name] for name in _RARELY_RECORDED if name not in given},
        )
        .sort(keys)
        .collect(engine="streaming")
    )


def _summed_by_op(executions: pl.DataFrame, op_count: int) -> pl.DataFrame | None:
    """What `_summed` gives per `op`, with no hashing. None unless there are only times, whose sums fit."""
    has_more_than_times = any(name in executions.columns for name in _NOT_TIMES)
    if has_more_than_times or not load.is_native():
        return None
    from xprof_frames.formats import shortcuts

    def tallies(frame: pl.DataFrame) -> Array | None:
        names = ("op", "duration_ps", "self_time_ps")
        pieces = ([piece[name].to_numpy() for name in names] for piece in chunks(frame))
        return shortcuts.tally_times(pieces, op_count)

    recorded = normalized = tallies(executions)
    if "normalized_time_ps" in executions.columns:
        scaled = execution_column(executions, "normalized_time_ps")
        normalized = tallies(executions.with_columns(duration_ps=scaled))
    if recorded is None or normalized is None:
        return None
    ran = np.flatnonzero(recorded["count"]).astype(np.uint32)
    sums = {
        "occurrences": recorded["count"],
        "min_time_ps": recorded["least_time"],
        "time_ps": recorded["time"],
        "self_time_ps": recorded["self_time"],
        "normalized_time_ps": normalized["time"],
    }
    return pl.DataFrame({"op": ran, **{name: each[ran] for name, each in sums.items()}}).with_columns(
        **{name: OPTIONAL[name] for name in _RARELY_RECORDED}
    )


@per_filter
def _per_definition(shard: Shard, side: str) -> pl.DataFrame:
    side_ops = ops.ops_of(shard, side)
    sums = _summed_by_op(side_ops.executions, side_ops.definitions.height)
    return _summed(side_ops.executions, ["op"]) if sums is None else sums


def computed(shard: Shard, side: str, columns: Sequence[str] = (), by: Sequence[str] = ()) -> pl.DataFrame:
    """A row per definition that ran, with its `op`, its sums, and these of its columns or else all.

    `by` splits the rows further by columns of single executions, which become `by_<name>`.
    """
    side_ops = ops.ops_of(shard, side)
    described = [name for name in columns or (*DEFINITIONS, "host_key") if name not in SUMS]
    definitions = ops.definitions(shard, side_ops, *described)
    if by:
        # A row per op and step is nearly one per event, so ops with equal columns share theirs.
        twins = pl.Series(first_alike(definitions)).gather(side_ops.executions["op"])
        split = {f"by_{name}": ops.column(shard, side_ops, side_ops.executions, name) for name in by}
        sums = _summed(side_ops.executions.with_columns(**split, op=twins), ["op", *split])
    else:
        sums = _per_definition(shard, side)
        if sums.height == definitions.height:  # All ran, so they line up without a copy.
            return definitions.hstack(sums)
    return definitions[sums["op"]].hstack(sums)


def totals(shard: Shard, side: str, columns: Sequence[str], by: Sequence[str] = ()) -> pl.DataFrame:
    """These columns of the totals, or of `ops.DERIVED`, with `run`, `host` and `core_type`.

    A store gives them unopened.
    """
    columns = list(dict.fromkeys(["run", "host", "core_type", *columns]))
    if not by and (stored := cache.current(shard)):
        wanted = [ops.DERIVED.get(name, pl.col(name)).alias(name) for name in columns]
        needed = dict.fromkeys(name for each in wanted for name in each.meta.root_names())
        schema = pl.Schema({name: TOTALS.get(name, pl.String) for name in needed})
        rows = stored.cached(shard.hosts, "totals", schema)
        if "program_id" in schema and (ids := carried.run_ids(shard)):  # A store keeps each host's own ids.
            keys = rows.select("run", "host").join(shard.names, on=["run", "host"], maintain_order="left")
            rows = carried.with_ids(rows.with_columns(keys["host_key"]), ids)
        return rows.lazy().filter(ops.DERIVED["side"] == side).select(wanted).collect(engine="in-memory")
    return computed(shard, side, columns, by)[[*columns, *(f"by_{name}" for name in by)]]


def total_cost(name: str) -> pl.Expr:
    """A cost over all occurrences of a row of totals, as Int128 for bytes."""
    unit = ops.DERIVED[name]
    return ((unit.cast(pl.Int128) if name == "bytes_accessed" else unit) * pl.col("occurrences")).alias(name)


def combined_sums() -> list[pl.Expr]:
    """How rows of totals add up, once they have their `total_cost` columns."""
    bytes_accessed = sum_or_null("bytes_accessed", saturate(pl.col("bytes_accessed").cast(pl.Int128).sum()))
    return [*_sums().values(), sum_or_null("flops"), sum_or_null("model_flops"), bytes_accessed]


def by_class_of_step(shard: Shard, steps: pl.DataFrame, name: str, last: int) -> pl.DataFrame:
    """The `SUMS` of each device `op` by a column of its step, which is a number up to `last`, the default."""
    side_ops = ops.ops_of(shard, "device")
    devices = ops.definitions(shard, side_ops, "device_key").to_series().to_numpy()

    def classed(part: pl.DataFrame) -> pl.DataFrame:
        numbers = part["op"].to_numpy()
        keys, marks = devices.take(numbers), step_marks.marks(shard).steps.take(part["event_id"].to_numpy())
        first = run_starts(keys, marks)
        runs = pl.DataFrame({"device_key": keys[first], "step": marks[first]})
        classes = runs.join(steps, on=runs.columns, how="left", maintain_order="left")[name].fill_null(last)
        repeated = np.repeat(classes.cast(pl.UInt32).to_numpy(), np.diff(first, append=len(keys)))
        return having(part, op=pl.Series(numbers * np.uint32(last + 1) + repeated))

    ran = pl.concat(map(classed, chunks(side_ops.executions)), rechunk=False)
    sums = _summed_by_op(ran, side_ops.definitions.height * (last + 1))
    sums = _summed(ran, ["op"]) if sums is None else sums
    classes = (pl.col("op") % (last + 1)).cast(pl.Int32).alias(name)
    return sums.select(pl.col("op") // (last + 1), classes, "occurrences", "self_time_ps", "time_ps")
