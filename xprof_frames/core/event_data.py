"""Names, stats and nesting of any events of a host. The base of `events` and of every backend."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from xprof_frames.core import layout, stat_columns
from xprof_frames.core.schema import DType
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.formats import load
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import (
    TIME_MAX,
    Array,
    Rows,
    in_threads,
    row_count,
    row_numbers,
    run_starts,
    subset,
)
from xprof_frames.support.frames import having


@remembered
def entry_names(shard: Shard) -> pl.DataFrame:
    """Per metadata entry: `name` is the display name, or else the name; `long_name` is then the name."""
    name, display_name = pl.col("name"), pl.col("display_name")
    return shard.space.metadata.select(
        name=display_name.fill_null(name), long_name=pl.when(display_name.is_not_null()).then(name)
    )


def names(shard: Shard, rows: Rows, column: str = "name") -> pl.Series:
    return entry_names(shard)[column][shard.space.events.metadata[rows]]


def stored_names(shard: Shard, rows: Rows) -> pl.Series:
    """The names as recorded, whatever the display names."""
    return shard.space.metadata["name"][shard.space.events.metadata[rows]]


@remembered
def _entries_named(shard: Shard, *wanted: str) -> Array:
    return shard.space.metadata.select(pl.col("name").is_in(wanted).fill_null(False)).to_series().to_numpy()


def named(shard: Shard, rows: Array, *wanted: str) -> Array:
    """Those of the events that have one of these recorded names."""
    matches = _entries_named(shard, *wanted) if len(rows) else np.zeros(0, bool)
    return rows[matches[shard.space.events.metadata[rows]]] if matches.any() else rows[:0]


def own_stat(shard: Shard, name: str, rows: Rows, dtype: DType | None = None) -> pl.Series:
    return stat_columns.column(shard.space.event_stats, name, rows, dtype)


def metadata_stat(shard: Shard, name: str, rows: Rows, dtype: DType | None = None) -> pl.Series:
    space = shard.space
    entries = space.events.metadata[rows]
    if name not in space.metadata_stats or len(entries) <= space.metadata.height:
        return stat_columns.column(space.metadata_stats, name, entries.astype(np.int64), dtype)
    return stat_columns.column(space.metadata_stats, name, slice(0, space.metadata.height), dtype)[entries]


def stat(shard: Shard, name: str, rows: Rows, dtype: DType | None = None) -> pl.Series:
    """The events' own stat, or else that of their metadata."""
    space = shard.space
    if name not in space.metadata_stats:
        return own_stat(shard, name, rows, dtype)
    inherited = metadata_stat(shard, name, rows, dtype)
    is_own = stat_columns.has(space.event_stats, name, rows)
    return (
        own_stat(shard, name, rows, dtype).zip_with(pl.Series(is_own), inherited)
        if is_own.any()
        else inherited
    )


def carrying(shard: Shard, name: str, rows: Array) -> Array:
    """Those of the events that have a stat, of their own or from their metadata."""
    space = shard.space
    present = stat_columns.has(space.event_stats, name, rows)
    if name in space.metadata_stats:
        present |= stat_columns.has(space.metadata_stats, name, slice(0, space.metadata.height))[
            space.events.metadata[rows]
        ]
    return np.asarray(rows[present])


def on_threads(shard: Shard, name: str) -> Array:
    """The host events that have a stat."""
    space = shard.space
    if name not in space.event_stats and name not in space.metadata_stats:
        return np.empty(0, np.int64)
    result = [np.empty(0, np.int64)]
    for rows in space.batches(layout.lines_of(shard, "HOST", "thread")):
        if name in space.metadata_stats or stat_columns.locate(space.event_stats[name], rows) is not None:
            result.append(carrying(shard, name, row_numbers(rows)))
    return np.concatenate(result)


def occurrences(shard: Shard, rows: Rows) -> Array:
    events = shard.space.events
    return np.where(events.aggregated[rows], np.maximum(events.offsets[rows], 1), 1)


def spans(shard: Shard, rows: Array, *, device_clock: bool = False) -> pl.DataFrame:
    """`event_id`, `start_ps`, `end_ps`, `plane_row`, `host_key` and `device` of some events."""
    starts, durations = (layout.device_times if device_clock else layout.own_times)(shard, rows)
    places = layout.lines(shard)["plane_row", "host_key", "device"][shard.space.line_of(rows)]
    columns = {
        "event_id": rows.astype(np.int64, copy=False),
        "start_ps": starts,
        "end_ps": starts + durations,
    }
    return pl.DataFrame(columns).hstack(places)


@remembered
def by_launch(shard: Shard, core_type: str) -> pl.DataFrame:
    """The `spans` of ops, with one row for the kernels that follow each other and have one launch.

    A graph has hundreds. A row has the id of the first, the number of `events`, and their `longest_ps`.
    """

    def of_batch(kernels: Rows) -> pl.DataFrame:
        ids = own_stat(shard, "correlation_id", kernels)
        marks = stat_columns.fingerprints(shard.space.event_stats, ["hlo_module", "program_id"], kernels)
        if ids.has_nulls():
            marks.append(np.cumsum(ids.is_null().to_numpy()))
        firsts = np.union1d(
            run_starts(ids.fill_null(0).to_numpy(), *marks), layout.line_runs(shard.space, kernels)[0]
        )
        starts, durations = layout.own_times(shard, kernels)
        return spans(shard, subset(kernels, firsts)).with_columns(
            start_ps=np.minimum.reduceat(starts, firsts),
            end_ps=np.maximum.reduceat(starts + durations, firsts),
            longest_ps=np.maximum.reduceat(durations, firsts),
            events=np.diff(firsts, append=row_count(kernels)),
        )

    batches = shard.space.batches(layout.lines_of(shard, core_type, "ops"))
    return pl.concat(in_threads(of_batch, batches or [np.empty(0, np.int64)]), rechunk=True)


def recorded_starts(shard: Shard, event_ids: pl.Series) -> pl.Series:
    """The start of events by their own clock, where ops may use the device's."""
    return pl.Series("start_ps", layout.own_times(shard, event_ids.to_numpy())[0])


def kept_batches(shard: Shard, lines: pl.Expr) -> list[Rows]:
    """The events that the filter left on the lines that pass."""
    batches = shard.space.batches(layout.lines_where(shard, lines))
    kept = batches if shard.kept is None else [shard.kept_of(row_numbers(rows)) for rows in batches]
    return [rows for rows in kept if row_count(rows)]


def extents(
    shard: Shard,
    lines: pl.Expr,
    times: Callable[[Shard, Rows], tuple[Array, Array]],
    entries: Array | None = None,
) -> pl.DataFrame:
    """`plane_row`, `device`, and the first `start_ps` and last `end_ps` of each line that passes.

    With `entries`, a flag per metadata entry, only the events of those count.
    """
    result = [np.empty((3, 0), np.int64)]
    for rows in kept_batches(shard, lines):
        if entries is not None and not (chosen := entries[shard.space.events.metadata[rows]]).all():
            rows = row_numbers(rows)[chosen]
        if row_count(rows):
            (starts, durations), (cuts, lines_met) = times(shard, rows), layout.line_runs(shard.space, rows)
            first, last = np.minimum.reduceat(starts, cuts), np.maximum.reduceat(starts + durations, cuts)
            result.append(np.stack([lines_met, first, last]))
    line, starts, ends = np.concatenate(result, axis=1)
    return having(
        layout.lines(shard)[["plane_row", "device"]][line], start_ps=pl.Series(starts), end_ps=pl.Series(ends)
    )


def with_stats(shard: Shard, events: pl.DataFrame, **types: DType) -> pl.DataFrame:
    """Add these stats to a frame with `event_id`."""
    rows = events["event_id"].cast(pl.Int64).to_numpy()
    return having(events, **{name: stat(shard, name, rows, dtype) for name, dtype in types.items()})


def _parents(starts: Array, ends: Array) -> Array:
    if load.is_native():
        from xprof_frames.formats import shortcuts

        if (result := shortcuts.parents(starts, ends)) is not None:
            return result
    return sweep.parents(starts, ends)


def parents(shard: Shard, rows: Rows, starts: Array, durations: Array) -> Array:
    """Each event's parent, as a position in `rows`, or -1. Aggregated events do not nest."""
    placed = starts, starts + durations
    if layout.only_line(shard.space, rows) is None:
        placed = sweep.separate(shard.space.line_of(rows), *placed)
    if not (aggregated := shard.space.events.aggregated[rows]).any():
        return _parents(*placed)
    timed, result = np.flatnonzero(~aggregated), np.full(row_count(rows), -1)
    among = _parents(placed[0][timed], placed[1][timed])
    result[timed] = np.where(among < 0, -1, timed[among])
    return result


def nest(shard: Shard, rows: Rows, starts: Array, durations: Array) -> tuple[Array, Array]:
    """The events' `parents`, and their self times."""
    holders = parents(shard, rows, starts, durations)
    own = sweep.self_times(holders, durations)
    if not (aggregated := shard.space.events.aggregated[rows]).any():
        return holders, own
    recorded = own_stat(shard, "self_duration_ps", rows).clip(0, TIME_MAX).fill_null(-1).to_numpy()
    return holders, np.where(aggregated & (recorded >= 0), recorded, own)


def self_times(shard: Shard, rows: Rows, starts: Array, durations: Array) -> Array:
    """The self times of `nest`. A long line takes one pass of C, where that is built."""
    is_plain = (
        layout.only_line(shard.space, rows) is not None and not shard.space.events.aggregated[rows].any()
    )
    if is_plain and load.is_native():
        from xprof_frames.formats import shortcuts

        if (result := shortcuts.self_times(starts, durations)) is not None:
            return result
    return nest(shard, rows, starts, durations)[1]


class Nesting(NamedTuple):
    parents: Array  # event ids, or -1
    self_times: Array


@remembered
def nesting(shard: Shard) -> Nesting:
    """The nesting of all lines, by the events' own times."""
    count = len(shard.space.events)
    result = Nesting(np.full(count, -1), np.zeros(count, np.int64))

    def fill(rows: Rows) -> None:
        parents, result.self_times[rows] = nest(shard, rows, *layout.own_times(shard, rows))
        result.parents[rows] = np.where(parents < 0, -1, row_numbers(rows)[parents])

    in_threads(fill, shard.space.batches(np.arange(shard.space.lines.height)))
    return result


@remembered
def depths(shard: Shard) -> Array:
    return sweep.depths(nesting(shard).parents)


def thread_events(shard: Shard, *wanted: str) -> pl.DataFrame:
    """The `spans` and `name` of the events on the hosts' threads that have one of these names."""
    rows = named(shard, layout.events_of(shard, "HOST", "thread"), *wanted)
    return having(spans(shard, rows), stored_names(shard, rows))
