"""The form in which every backend reports: what the ops are, and when each ran.

Text and costs stand once per definition. The executions, of which there are millions, hold only
numbers, and refer to a definition by its row, `op`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from xprof_frames.backends.base import activity, costs
from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.schema import conform
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.formats import load
from xprof_frames.support.arrays import Array, Rows, bounds_of, in_threads, number_distinct, subset

DEFINITIONS = pl.Schema(
    {
        "plane_row": pl.Int64,
        **dict.fromkeys(
            ["device", "core_type", "module", "name", "long_name", "category", "kernel"], pl.String
        ),
        **dict.fromkeys(
            ["provenance", "deduplicated_name", "source_file", "source_stack", "shape"], pl.String
        ),
        "source_line": pl.Int64,
        **dict.fromkeys(["program_id", "symbol_id", "offload_core_id", "offload_start_id"], pl.UInt64),
        "launch_op": pl.String,
        **costs.COLUMNS,
        **activity.COLUMNS,
        "is_unplaced": pl.Boolean,  # a kernel of a graph, whose instruction is not known
        "is_mid_run": pl.Boolean,  # a kernel of a graph, with which no run of its program can begin
        "is_counted": pl.Boolean,  # in the OpMetricsDb that is not `complete`; true unless given
        "is_corrected": pl.Boolean,  # that database describes it by its `hlo_op` alone, and `ops` does not
    }
)
EXECUTIONS = pl.Schema(
    {
        "event_id": pl.UInt32,
        "op": pl.UInt32,
        **dict.fromkeys(["start_ps", "duration_ps", "self_time_ps"], pl.Int64),
    }
)
# Executions have these only where the trace does. Each comes with what stands in for it.
OPTIONAL = {
    "occurrences": pl.lit(1, pl.Int64),
    "min_time_ps": pl.col("duration_ps"),
    "normalized_time_ps": pl.col("duration_ps"),
    "dma_stall_ps": pl.lit(None, pl.Int64),
    "vdd_energy_j": pl.lit(None, pl.Float64),
    "launch_event_id": pl.lit(None, pl.Int64),
    "execution_id": pl.col("event_id"),  # that of the first kernel, where an execution has several
}
_OPTIONAL_STATS = {
    "min_time_ps": "min_duration_ps",
    "dma_stall_ps": "dma_stall_duration_ps",
    "vdd_energy_j": "vdd_energy_j",
}


@dataclass(frozen=True)
class Ops:
    definitions: pl.DataFrame
    executions: pl.DataFrame
    derived: dict[str, pl.Series] = field(default_factory=dict)  # further columns of the definitions

    @classmethod
    def of(cls, definitions: pl.DataFrame, executions: pl.DataFrame) -> "Ops":
        conformed = conform(definitions, DEFINITIONS)
        return cls(conformed.with_columns(conformed["is_counted"].fill_null(True)), executions)


NO_OPS = Ops(pl.DataFrame(schema=DEFINITIONS), pl.DataFrame(schema=EXECUTIONS))


def _stacked(parts: Sequence[pl.DataFrame], definition_counts: Sequence[int]) -> pl.DataFrame:
    """Executions that each count their `op` from 0, for definitions that now follow each other."""
    firsts = bounds_of(np.array(definition_counts)).tolist()
    moved = (part.with_columns(part["op"] + n) if n else part for part, n in zip(parts, firsts, strict=False))
    return pl.concat(moved, how="diagonal", rechunk=False)


def combine(parts: Sequence[Ops]) -> Ops:
    parts = [part for part in parts if part.executions.height]
    if len(parts) < 2:
        return parts[0] if parts else NO_OPS
    return Ops(
        pl.concat([part.definitions for part in parts], rechunk=True),
        _stacked([part.executions for part in parts], [part.definitions.height for part in parts]),
    )


def _event_ids(shard: Shard, rows: Rows) -> Array:
    if not isinstance(rows, slice):
        return rows.astype(np.uint32, copy=False)
    # A stat that each of the events has holds their ids already.
    stat = shard.space.event_stats.get("device_offset_ps")
    if stat and isinstance(positions := stat_columns.locate(stat, rows), slice):
        return stat.owners[positions]
    return np.arange(rows.start, rows.stop, dtype=np.uint32)


def executions_of(shard: Shard, rows: Rows, ops: Array, *, nests: bool = True) -> pl.DataFrame:
    """These events as executions of these definitions."""
    starts, durations = layout.device_times(shard, rows)
    self_times = event_data.self_times(shard, rows, starts, durations) if nests else durations
    arrays = _event_ids(shard, rows), ops.astype(np.uint32, copy=False), starts, durations, self_times
    columns = [pl.Series(name, array) for name, array in zip(EXECUTIONS, arrays, strict=True)]
    if shard.space.events.aggregated[rows].any():
        columns.append(pl.Series("occurrences", event_data.occurrences(shard, rows)))
    for name, stat in _OPTIONAL_STATS.items():
        if stat in shard.space.event_stats and (values := event_data.own_stat(shard, stat, rows)).count():
            columns.append(values.alias(name))
    return pl.DataFrame(columns)


def numbered(
    shard: Shard, batches: Sequence[Rows], marks: Callable[[Rows], list[Array]], *, nests: bool
) -> tuple[pl.DataFrame, Array]:
    """The events as executions, and one event of each definition: each metadata entry with equal `marks`."""

    def number(rows: Rows) -> tuple[Array, Array]:
        entries, others = shard.space.events.metadata[rows], marks(rows)
        if others or len(entries) < shard.space.metadata.height or not load.is_native():
            ops, first = number_distinct(entries, *others)
        else:
            from xprof_frames.formats import shortcuts

            ops, first = shortcuts.number_rows(entries, shard.space.metadata.height)
        return ops.astype(np.uint32, copy=False), subset(rows, first)

    numbers, examples = zip(*in_threads(number, batches), strict=True)
    first_ops = bounds_of(np.array(list(map(len, examples)))).tolist()

    def of_batch(batch: int) -> pl.DataFrame:
        ops = numbers[batch]
        ops += first_ops[batch]
        return executions_of(shard, batches[batch], ops, nests=nests)

    parts = in_threads(of_batch, range(len(batches)))
    return pl.concat(parts, how="diagonal", rechunk=False), np.concatenate(examples)


def places(shard: Shard, examples: Array) -> pl.DataFrame:
    """The columns of a definition that follow from the line of its events."""
    return layout.lines(shard).select("plane_row", "device", "core_type")[shard.space.line_of(examples)]


def ops_from_events(
    shard: Shard,
    batches: Sequence[Rows],
    describe: Callable[[Array], pl.DataFrame],
    marks: Callable[[Rows], list[Array]] = lambda rows: [],
    *,
    nests: bool = True,
) -> Ops:
    """An op for each event. Those with one metadata entry and equal `marks` share a definition.

    `describe` takes one event of each definition, and gives its columns. The place comes from its line.
    """
    if not batches:
        return NO_OPS
    ran, examples = numbered(shard, batches, marks, nests=nests)
    return Ops.of(places(shard, examples).with_columns(describe(examples)), ran)


def execution_column(executions: pl.DataFrame, name: str) -> pl.Expr:
    """Any column of an execution, also one that this frame leaves out."""
    if name == "end_ps":
        return (pl.col("start_ps") + pl.col("duration_ps")).alias(name)
    if name not in OPTIONAL:
        return pl.col(name)
    is_given = name in executions.columns
    return (pl.col(name).fill_null(OPTIONAL[name]) if is_given else OPTIONAL[name]).alias(name)


def by_host(shard: Shard, parts: Sequence[Ops]) -> Ops:
    """These ops as one, with the executions in order of their hosts."""
    combined = combine(parts)
    if len(shard.hosts) < 2 or any(combined is part for part in parts):
        return combined
    hosts = pl.Series(shard.host_of(combined.executions["event_id"].to_numpy()))
    return replace(combined, executions=combined.executions.sort(hosts, maintain_order=True))


@remembered
def on_side(shard: Shard, side: str) -> Ops:
    """The ops of all backends on the `device`, or on the `host`, whatever the filter."""
    return by_host(shard, [each.ops(shard) for each in layout.backends(shard) if each.side == side])
