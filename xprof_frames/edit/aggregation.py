"""The aggregated form of TPU planes."""

from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.host import Host
from xprof_frames.core.shard import Shard
from xprof_frames.core.stat_columns import stat_from
from xprof_frames.edit.edits import with_losses_noted, with_stat
from xprof_frames.formats import reshape
from xprof_frames.formats.space import Events, Stats
from xprof_frames.support.arrays import Array, exact_sum, number_distinct
from xprof_frames.tables.steps import step_marks

# Costs are per occurrence, so events that differ in one stay apart.
_COSTS = ["flops", "model_flops", "bytes_accessed"]
_SUMMED = ("dma_stall_duration_ps", "vdd_energy_j")
_SCALE = "Time Scale Multiplier"


def aggregate(shard: Shard) -> Host:
    """On TPU planes, one event per op and step, and the step line. Other planes stay as they are."""
    on_tpu = pl.col("core_type").str.ends_with("_CORE").fill_null(False)
    op_lines = layout.lines_where(shard, on_tpu & (pl.col("line_kind") == "ops"))
    other_lines = layout.lines_where(shard, ~on_tpu | (pl.col("line_kind") == "steps"))
    ops = _ops(shard, shard.space.rows_of(op_lines))
    return _with_totals(shard, _totals(ops), other_lines, op_lines)


def _ops(shard: Shard, rows: Array) -> pl.DataFrame:
    """The visible events among these rows, each with the `group` of events that it is added up with."""
    space = shard.space
    starts, durations = layout.device_times(shard, rows)
    self_durations = event_data.nest(shard, rows, starts, durations)[1]
    groups, _ = number_distinct(
        space.line_of(rows),
        space.events.metadata[rows],
        step_marks.marks(shard).steps[rows],
        *stat_columns.fingerprints(space.event_stats, _COSTS, rows),
    )
    ops = pl.DataFrame({"row": rows, "duration": durations, "self_duration_ps": self_durations}).with_columns(
        *(event_data.own_stat(shard, name, rows) for name in ("min_duration_ps", *_SUMMED, _SCALE)),
        *(event_data.own_stat(shard, name, rows).cast(pl.Int64, strict=False) for name in _COSTS),
        group_id=step_marks.step_column(shard, rows),
        count=event_data.occurrences(shard, rows),
        group=groups,
    )
    return ops if shard.kept is None else ops.filter(shard.kept[rows])


def _totals(ops: pl.DataFrame) -> pl.DataFrame:
    scale, duration = pl.col(_SCALE), pl.col("duration")
    mean_scale = (scale.fill_null(1) * duration).sum() / duration.sum()
    return (
        ops.group_by("group")
        .agg(
            pl.col("row", "group_id", *_COSTS).first(),
            *map(exact_sum, ("duration", "self_duration_ps", "count")),
            pl.col("min_duration_ps").fill_null(duration).min(),
            *(pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name) for name in _SUMMED),
            pl.when(scale.count() > 0).then(mean_scale).alias(_SCALE),
        )
        .sort("row")
    )


def _with_totals(shard: Shard, totals: pl.DataFrame, other_lines: Array, op_lines: Array) -> Host:
    """Each group's first event becomes its aggregated event, and the rest go."""
    space, firsts = shard.space, totals["row"].to_numpy()
    events = Events(*(array.copy() for array in space.events.arrays))
    events.offsets[firsts] = totals["count"]
    events.durations[firsts] = totals["duration"]
    events.aggregated[firsts] = True
    is_first = np.zeros(len(events), bool)
    is_first[firsts] = True
    stats: Stats = {
        name: stat.at(np.flatnonzero(~is_first[stat.owners])) for name, stat in space.event_stats.items()
    }
    for column in totals.drop("group", "row", "duration", "count"):
        stats = with_stat(stats, column.name, stat_from(column, firsts))
    markers = layout.events_of(shard, "TENSOR_CORE", "steps")
    stats = with_stat(stats, "group_id", stat_from(step_marks.step_column(shard, markers), markers))
    kept = is_first.copy()
    kept[space.rows_of(other_lines)] = True if shard.kept is None else shard.kept[space.rows_of(other_lines)]
    planes, lines = layout.visible(shard)
    lines = lines[np.isin(lines, np.append(other_lines, op_lines))]
    space = reshape.select(
        replace(space, events=events, event_stats=stats), planes, lines, np.flatnonzero(kept)
    )
    return shard.host.edited(with_losses_noted(shard, space), kept=None)
