"""Edits of one host. Each gives a new Host, and leaves the old one as it was."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.backends.gpu_graphs import GRAPH
from xprof_frames.core import checks, event_data, layout, stat_columns
from xprof_frames.core.host import Host
from xprof_frames.core.shard import Shard
from xprof_frames.core.stat_columns import stat_from
from xprof_frames.formats import reshape
from xprof_frames.formats.space import Kind, Problem, Space, Stat, Stats, join_stats
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import Array, row_numbers
from xprof_frames.support.errors import UsageError, expect, require
from xprof_frames.tables.host import launches
from xprof_frames.tables.ops import ops
from xprof_frames.tables.raw import events
from xprof_frames.tables.timeline import losses

_FLOW_IN, _FLOW_OUT = 1, 2
_FIRST_FLOW_ID = 1 << 40  # apart from the ids that a profile records
_FARTHEST_ORIGIN_PS = 2**62  # Times from an origin farther away could pass 64 bits.


def with_losses_noted(shard: Shard, space: Space) -> Space:
    """An edited Space, which tells of the host's lost time even if the events that showed it are gone."""
    lost = [Problem(*row) for row in losses.problems(shard).select("severity", "kind", "message").rows()]
    dropped = [each for each in checks.problems(shard.host) if each.kind == "dropped_traces"]
    return checks.noted(space, [*lost, *dropped])


def cut(shard: Shard) -> Space:
    """The Space without what a filter removed."""
    if shard.kept is None:
        return shard.space
    space = reshape.select(shard.space, *layout.visible(shard), np.flatnonzero(shard.kept))
    entries = space.metadata
    # Entries that no event uses would only carry the removed names along.
    keep = ~np.isin(entries["plane"].to_numpy(), space.lines["plane"].to_numpy())
    keep[space.events.metadata] = True
    children = entries.filter(keep).select("plane", id="child_ids").explode("id").drop_nulls()
    keep[entries.with_row_index().join(children, on=["plane", "id"], how="semi")["index"].to_numpy()] = True
    return with_losses_noted(shard, reshape.with_metadata(space, np.flatnonzero(keep)))


def with_plane(space: Space, name: str) -> Space:
    """The Space with an empty plane at its end."""
    return replace(space, planes=pl.concat([space.planes, pl.DataFrame({"id": [0], "name": [name]})]))


def with_stat(stats: Stats, name: str, new: Stat) -> Stats:
    """The stats with new values under this name. An owner that has no new value keeps its old one."""
    if name in stats:
        new = join_stats([stats[name].at(np.flatnonzero(~np.isin(stats[name].owners, new.owners))), new])
    return dict(sorted({**stats, name: new}.items())) if len(new.owners) else stats


def set_stat(shard: Shard, name: str, rows: Array, values: pl.Series) -> Host:
    """The host with a stat set on these events. A null leaves its event as it is."""
    expect("a stat's name", name, str, "text")
    stat = stat_from(values.alias(stat_columns.column_name(name, ())), rows)
    return shard.host.edited(replace(shard.space, event_stats=with_stat(shard.space.event_stats, name, stat)))


def sort(shard: Shard, planes_by: str, lines_by: str) -> Host:
    for what, by in (("planes_by", planes_by), ("lines_by", lines_by)):
        require(what, by, ["id", "name"])
    space = cut(shard)
    lines = space.lines.with_columns(name=pl.coalesce("display_name", "name"))
    plane_order, line_order = (
        frame.select(pl.arg_sort_by(by, maintain_order=True)).to_series().to_numpy().astype(np.int64)
        for frame, by in ((space.planes, planes_by), (lines, lines_by))
    )
    ordered = reshape.select(space, plane_order, line_order, reshape.start_order(space))
    return shard.host.edited(ordered, kept=None)


def shifted(space: Space, by_ns: int) -> Space:
    """The Space with all times `by_ns` later, and with line timestamps that count from the host's start."""
    stats, start = dict(space.event_stats), space.start_time_ns
    offsets = stats.get("device_offset_ps")
    if by_ns and offsets and offsets.kinds_used <= {Kind.INT64, Kind.UINT64}:
        stats["device_offset_ps"] = replace(
            offsets, bits=(offsets.bits.view(np.int64) + by_ns * 1000).view(np.uint64)
        )
    space = replace(
        space,
        lines=space.lines.with_columns(timestamp_ns=layout.line_starts_ns(space) + by_ns),
        event_stats=stats,
    )
    if start is None:
        return space
    if "profile_start_time" in space.plane_stats:
        owners = np.unique(space.plane_stats["profile_start_time"].owners)
    else:
        owners = np.array([space.planes.height])
        space = with_plane(space, "Task Environment")
    moved = stat_from(pl.Series([max(start - by_ns, 1)] * len(owners), dtype=pl.UInt64), owners)
    return replace(space, plane_stats=with_stat(space.plane_stats, "profile_start_time", moved))


def normalize(shards: Sequence[Shard], origin_ps: int | None) -> list[Host]:
    """Start one run's axis at `origin_ps`, or at its first event, to the nanosecond."""
    if origin_ps is None:
        origin_ps = min((start for shard in shards for start in _first_starts(shard)), default=0)
    elif abs(origin_ps) > _FARTHEST_ORIGIN_PS:
        raise UsageError(f"origin_ps counts from the run's start, as start_ps does; {origin_ps:,} is too far")
    hosts = []
    for shard in shards:
        space = shifted(shard.space, shard.host.shift_ps // 1000 - origin_ps // 1000)
        hosts.append(shard.host.edited(_without_negative_lines(space), shift_ps=0))
    return hosts


def _first_starts(shard: Shard) -> list[int]:
    """The start of the first visible event, as recorded and by the devices' own offsets."""
    if not len(rows := row_numbers(events.kept_rows(shard))):
        return []
    return [int(times(shard, rows)[0].min()) for times in (layout.own_times, layout.device_times)]


def _without_negative_lines(space: Space) -> Space:
    """XProf takes a line's timestamp for unsigned, so what falls below zero moves into the offsets."""
    early_ps = np.minimum(space.lines["timestamp_ns"].to_numpy(), 0) * 1000
    if not early_ps.any():
        return space
    offsets = space.events.offsets + np.where(
        space.events.aggregated, 0, np.repeat(early_ps, np.diff(space.line_bounds))
    )
    return replace(
        space,
        lines=space.lines.with_columns(pl.col("timestamp_ns").clip(0)),
        events=replace(space.events, offsets=offsets),
    )


def with_flows(shard: Shard) -> Host:
    """`flow` stats as XProf draws them: 2 bits of direction, then an id that linked events share."""
    pairs = launches.all_links(shard)
    causes, effects = pairs["from_event_id"].to_numpy(), pairs["to_event_id"].to_numpy()
    directions, parents = np.zeros(len(shard.space.events), np.uint64), np.full(len(shard.space.events), -1)
    directions[causes] |= np.uint64(_FLOW_OUT)
    directions[effects] |= np.uint64(_FLOW_IN)
    parents[effects] = causes
    # An event has one flow, so a chain of links shares the id of its first cause.
    roots = sweep.nearest_marked(parents, directions == _FLOW_OUT)
    rows = np.flatnonzero(
        (roots >= 0) & ~stat_columns.has(shard.space.event_stats, "flow", slice(0, len(roots)))
    )
    ids = (roots[rows] + _FIRST_FLOW_ID).astype(np.uint64)
    return set_stat(shard, "flow", rows, pl.Series(ids << np.uint64(2) | directions[rows]))


def with_instructions(shard: Shard) -> Host:
    """The host with the `hlo_op` of its graphs' kernels set to their instructions, where those are known."""
    device_ops = ops.ops_of(shard.whole, "device")
    rows = device_ops.executions["event_id"].to_numpy().astype(np.int64)
    in_graph = event_data.stat(shard, "hlo_op", rows).str.starts_with(GRAPH)
    names = device_ops.definitions.select(pl.when(~pl.col("is_unplaced")).then("name")).to_series()
    placed = (
        pl.DataFrame({"row": rows, "name": names.gather(device_ops.executions["op"])})
        .filter(in_graph)
        .sort("row")
    )
    return set_stat(shard, "hlo_op", placed["row"].to_numpy(), placed["name"])
