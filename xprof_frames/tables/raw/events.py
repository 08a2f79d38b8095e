"""The `events` table: core columns, then one lazily built column per stat."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from xprof_frames.core import event_data, layout, lazy, stat_columns
from xprof_frames.core.cache import fact
from xprof_frames.core.host import Host, tag_schema
from xprof_frames.core.schema import DType, Table, integer, shared, text
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.formats.space import Space
from xprof_frames.support.arrays import Array, Rows, nullable, row_count, row_numbers
from xprof_frames.tables.host import host_events
from xprof_frames.tables.steps import step_annotations, step_marks

PLANE_KIND = text("`host`, `device`, `custom` or `other`. A `device` plane such as `#Chip0 Misc` has no ops.")
LINE_KIND = text(
    "`ops`, `async_ops`, `modules`, `steps`, `thread`, `counters`, `derived` (a repeat) or `other`."
)

EVENTS = Table(
    "events",
    "XEvent. Steps, modules, async and derived lines overlap the ops, so sums count time twice",
    "run",
    "host",
    "plane",
    plane_kind=PLANE_KIND,
    **shared("device", "line", "line_id"),
    line_kind=LINE_KIND,
    **shared("event_id", "step"),
    name=text("The display name, or else the name."),
    long_name=text("The name, where there is a display name."),
    **shared("start_ps", "end_ps", "duration_ps", "self_time_ps"),
    depth=integer("The number of events on its line that contain it."),
    parent_event_id=integer("The innermost of those."),
    occurrences=integer("1, or the count of an aggregated event."),
).and_more("One typed column per stat. A stat with the name of a core column is `stat_<name>`.")


@fact
def event_stat_holdings(space: Space) -> dict[str, int]:
    """For each stat that events have or inherit, what its column must be able to hold."""
    has_events = np.zeros(space.planes.height, bool)
    has_events[space.lines.filter(pl.col("events") > 0)["plane"].to_numpy()] = True
    is_relevant = has_events[space.metadata["plane"].to_numpy()]
    inherited = {name: stat for name, stat in space.metadata_stats.items() if is_relevant[stat.owners].any()}
    return stat_columns.unite(map(stat_columns.holdings_of, (space.event_stats, inherited)))


def stat_types(hosts: Sequence[Host]) -> dict[str, tuple[str, DType]]:
    """Per stat column, the stat's name and the type that suits all of these hosts."""
    united = stat_columns.unite(map(event_stat_holdings, hosts))
    return stat_columns.declare(united, EVENTS.columns)


def line_column(shard: Shard, name: str, rows: Rows) -> pl.Series:
    """A column of `layout.lines`, for each of these events."""
    column, line = layout.lines(shard)[name], layout.only_line(shard.space, rows)
    return column[shard.space.line_of(rows)] if line is None else column.new_from_index(line, row_count(rows))


def _within_hosts(shard: Shard, rows: Rows, event_ids: Array | pl.Series) -> pl.Series:
    """Turn rows of the shard into ids that count from the first event of each row's host."""
    ids = pl.Series(event_ids).cast(pl.Int64)
    return ids - pl.Series(shard.event_bounds[shard.host_of(rows)]) if len(shard.hosts) > 1 else ids


def core_column(shard: Shard, name: str, rows: Rows) -> pl.Series:
    """One of the declared columns of `events`, for these rows."""
    match name:
        case "event_id":
            return _within_hosts(shard, rows, row_numbers(rows))
        case "step":
            return step_marks.step_column(shard, rows)
        case "name" | "long_name":
            return event_data.names(shard, rows, name)
        case "start_ps":
            return pl.Series(layout.own_times(shard, rows)[0])
        case "end_ps":
            return pl.Series(np.add(*layout.own_times(shard, rows)))
        case "duration_ps":
            return pl.Series(shard.space.events.durations[rows])
        case "self_time_ps":
            return pl.Series(event_data.nesting(shard).self_times[rows])
        case "depth":
            return pl.Series(event_data.depths(shard)[rows])
        case "parent_event_id":
            parents = event_data.nesting(shard).parents[rows]
            return _within_hosts(shard, rows, nullable(parents, parents >= 0))
        case "occurrences":
            return pl.Series(event_data.occurrences(shard, rows))
    return line_column(shard, name, rows)


def host_work(shard: Shard) -> pl.DataFrame:
    """The spans of what the hosts' threads did, with the metadata `entry` and `line_row` of each.

    Step annotations, which cover everything, and the ops of a CPU device are left out.
    """
    rows = host_events.rows(shard)
    rows = rows[~np.isin(rows, step_annotations.annotations(shard)["event_id"].to_numpy())]
    entries, lines = shard.space.events.metadata[rows], shard.space.line_of(rows)
    return event_data.spans(shard, rows).select(
        "host_key", "start_ps", "end_ps", entry=entries, line_row=lines
    )


def kept_rows(shard: Shard) -> Rows:
    return slice(0, len(shard.space.events)) if shard.kept is None else np.flatnonzero(shard.kept)


def table(shards: Shards, context: Sequence[Host] = ()) -> pl.LazyFrame:
    """The `events` table. Where `shards` are only some hosts, `context` has all that decide its columns."""
    stats = stat_types(context or shards.hosts)

    def part(shard: Shard) -> lazy.Part:
        def column(name: str, rows: Rows) -> pl.Series:
            if name in stats:
                return event_data.stat(shard, stats[name][0], rows, stats[name][1])
            return core_column(shard, name, rows)

        return lazy.Part(kept_rows(shard), column)

    types = {name: dtype for name, (_, dtype) in stats.items()}
    return lazy.of_shards(shards, pl.Schema({**EVENTS.schema, **types, **tag_schema(context)}), part)
