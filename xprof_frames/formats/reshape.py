"""Cutting, ordering and merging Spaces, with every row number and stat following along."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.formats.space import EMPTY, Events, LazyStats, Space, Stat, Stats, join_stats
from xprof_frames.support.arrays import TIME_MAX, Array, bounds_of, first_alike
from xprof_frames.support.errors import BadDataError


def _new_numbers(kept: Array, count: int) -> Array:
    numbers = np.full(count, -1)
    numbers[kept] = np.arange(len(kept))
    return numbers


def _moved(stats: Stats, new_owner: Array) -> Stats:
    moved = {name: stat.moved(new_owner) for name, stat in stats.items()}
    return {name: stat for name, stat in moved.items() if len(stat.owners)}


def _on_planes(frame: pl.DataFrame, new_plane: Array) -> pl.DataFrame:
    return frame.with_columns(plane=new_plane[frame["plane"].to_numpy()])


def with_events(space: Space, rows: Array, lines: pl.DataFrame, line_of_row: Array) -> Space:
    """The Space with only the events in `rows`, moved to new `lines`. Within a line they keep their order."""
    rows = rows[np.argsort(line_of_row, kind="stable")]
    return replace(
        space,
        lines=lines.with_columns(events=np.bincount(line_of_row, minlength=lines.height)),
        events=space.events.at(rows),
        event_stats=_moved(space.event_stats, _new_numbers(rows, len(space.events))),
    )


def with_metadata(space: Space, kept: Array, new_row: Array | None = None) -> Space:
    """The Space with only the `kept` metadata entries. `new_row` says which replaces each old one."""
    numbers = _new_numbers(kept, space.metadata.height)
    rows = (numbers if new_row is None else new_row).astype(np.uint32)[space.events.metadata]
    return replace(
        space,
        metadata=space.metadata[kept],
        metadata_stats=_moved(space.metadata_stats, numbers),
        events=replace(space.events, metadata=rows),
    )


def select(space: Space, planes: Array, lines: Array, events: Array) -> Space:
    """The Space with only these planes, lines and events, in this order, and none that lost its parent."""
    new_plane = _new_numbers(planes, space.planes.height)
    plane_of_line = new_plane[space.lines["plane"].to_numpy()[lines]]
    lines = lines[plane_of_line >= 0][np.argsort(plane_of_line[plane_of_line >= 0], kind="stable")]
    line_of_event = _new_numbers(lines, space.lines.height)[space.line_of(events)]
    kept = line_of_event >= 0
    space = with_events(space, events[kept], _on_planes(space.lines[lines], new_plane), line_of_event[kept])
    space = replace(space, metadata=_on_planes(space.metadata, new_plane))
    order = space.metadata.with_row_index().filter(pl.col("plane") >= 0).sort("is_missing", "plane", "id")
    return replace(
        with_metadata(space, order["index"].to_numpy()),
        planes=space.planes[planes],
        plane_stats=_moved(space.plane_stats, new_plane),
        declared_stats=_on_planes(space.declared_stats, new_plane).filter(pl.col("plane") >= 0),
    )


def start_order(space: Space) -> Array:
    """The order that sorts the events by line, then by start, and then longer first."""
    events = space.events
    offsets = np.where(events.aggregated, 0, events.offsets)
    return np.lexsort((-events.durations, offsets, space.line_of(slice(0, len(events)))))


def concatenate(spaces: Sequence[Space]) -> Space:
    """The planes of several Spaces, side by side in one."""
    first_plane = bounds_of(np.array([space.planes.height for space in spaces]))
    first_entry = bounds_of(np.array([space.metadata.height for space in spaces]))
    first_event = bounds_of(np.array([len(space.events) for space in spaces]))

    def frames(name: str) -> pl.DataFrame:
        parts: list[pl.DataFrame] = [getattr(space, name) for space in spaces]
        whole = pl.concat(parts, rechunk=True)
        return whole.with_columns(whole["plane"] + np.repeat(first_plane[:-1], list(map(len, parts))))

    def stats(field: str, first_owner: Array) -> Stats:
        parts: list[Stats] = [getattr(space, field) for space in spaces]

        def joined(name: str) -> Stat:
            placed = zip(parts, first_owner.astype(np.uint32), strict=False)
            return join_stats(
                [replace(each[name], owners=each[name].owners + n) for each, n in placed if name in each]
            )

        return LazyStats({name for part in parts for name in part}, joined)

    events = Events(*map(np.concatenate, zip(*(space.events.arrays for space in spaces), strict=True)))
    events.metadata[:] += np.repeat(first_entry[:-1].astype(np.uint32), np.diff(first_event))
    return Space(
        planes=pl.concat([space.planes for space in spaces], rechunk=True),
        lines=frames("lines"),
        metadata=frames("metadata"),
        events=events,
        plane_stats=stats("plane_stats", first_plane),
        metadata_stats=stats("metadata_stats", first_entry),
        event_stats=stats("event_stats", first_event),
        declared_stats=frames("declared_stats"),
        hostnames=tuple(dict.fromkeys(name for space in spaces for name in space.hostnames)),
        errors=tuple(text for space in spaces for text in space.errors),
        warnings=tuple(text for space in spaces for text in space.warnings),
        problems=tuple(problem for space in spaces for problem in space.problems),
    )


def side_by_side(spaces: Sequence[Space]) -> Space:
    """Concatenate Spaces, and note which planes are whose, so that their hosts stay apart."""
    if len(spaces) < 2:
        return spaces[0] if spaces else EMPTY
    counts = (count for space in spaces for count in space.plane_counts or [space.planes.height])
    return replace(concatenate(spaces), plane_counts=tuple(counts))


def split(space: Space, plane_counts: Sequence[int]) -> Iterator[Space]:
    """Undo `concatenate`. Every frame must be in order of its planes."""
    planes = bounds_of(np.array(plane_counts))
    frames = {name: getattr(space, name) for name in ("lines", "metadata", "declared_stats")}
    bounds = {name: np.searchsorted(frame["plane"].to_numpy(), planes) for name, frame in frames.items()}
    local = {
        name: frame.with_columns(frame["plane"] - np.repeat(planes[:-1], np.diff(bounds[name])))
        for name, frame in frames.items()
    }
    events = space.line_bounds[bounds["lines"]]
    own_entries = space.events.metadata - np.repeat(
        bounds["metadata"][:-1].astype(np.uint32), np.diff(events)
    )

    def stats_of(stats: Stats, owners: Array) -> list[Stats]:
        of_parts: list[dict[str, Stat]] = [{} for _ in plane_counts]
        for name, stat in stats.items():
            cuts = np.searchsorted(stat.owners, owners.astype(np.uint32))
            moved = replace(
                stat, owners=stat.owners - np.repeat(owners[:-1].astype(np.uint32), np.diff(cuts))
            )
            for part in np.flatnonzero(np.diff(cuts)):
                of_parts[part][name] = moved.at(slice(cuts[part], cuts[part + 1]))
        return list(of_parts)

    plane_stats, event_stats = stats_of(space.plane_stats, planes), stats_of(space.event_stats, events)
    metadata_stats = stats_of(space.metadata_stats, bounds["metadata"])
    for part, count in enumerate(plane_counts):
        yield Space(
            planes=space.planes.slice(planes[part], count),
            events=replace(space.events, metadata=own_entries).at(slice(*events[part : part + 2])),
            plane_stats=plane_stats[part],
            metadata_stats=metadata_stats[part],
            event_stats=event_stats[part],
            **{name: frame[slice(*bounds[name][part : part + 2].tolist())] for name, frame in local.items()},
        )


def merge_planes_by_name(space: Space) -> Space:
    """Make one plane of those that share a name, and one line of their lines that share an id."""
    first = first_alike(space.planes.select("name"))
    kept, new_plane = np.unique(first, return_inverse=True)
    if len(kept) == space.planes.height:
        return space
    space = _merge_metadata(_merge_lines(space, new_plane), new_plane)
    plane_stats = {
        name: stat.at(np.append(stat.owners[1:] != stat.owners[:-1], True))  # the last value wins
        for name, stat in _moved(space.plane_stats, new_plane).items()
    }
    declared = _on_planes(space.declared_stats, new_plane).unique(["plane", "name"], maintain_order=True)
    space = replace(space, planes=space.planes[kept], plane_stats=plane_stats, declared_stats=declared)
    return select(space, np.arange(len(kept)), np.arange(space.lines.height), start_order(space))


def _merge_lines(space: Space, new_plane: Array) -> Space:
    same_line = ["plane", "id", "namesake"]
    lines = _on_planes(
        space.lines.with_columns(namesake=pl.int_range(pl.len()).over("plane", "id")), new_plane
    )
    merged = (
        lines.with_row_index()
        .group_by(same_line, maintain_order=True)
        .agg(
            "index",
            pl.col("display_id").first(),
            pl.col("timestamp_ns").sort_by(pl.col("events") == 0, "timestamp_ns").first(),
            pl.col("duration_ps").max(),
            pl.col("name", "display_name").drop_nulls().first(),
        )
        .sort("plane", maintain_order=True)
    )
    members = merged.select("index").with_row_index("line").explode("index").drop_nulls().sort("index")
    new_line = members["line"].to_numpy().astype(np.int64)
    old, new = lines["timestamp_ns"].to_numpy(), merged["timestamp_ns"].to_numpy()[new_line]
    if np.any((old.astype(float) - new > TIME_MAX / 1000) & (lines["events"].to_numpy() > 0)):
        raise BadDataError("lines to merge lie weeks apart; normalize their timestamps first")
    line_of = space.line_of(slice(0, len(space.events)))
    delay = np.where(space.events.aggregated, 0, ((old - new) * 1000)[line_of])
    space = replace(space, events=replace(space.events, offsets=space.events.offsets + delay))
    merged = merged.with_columns(events=0).select(space.lines.columns)
    return with_events(space, np.arange(len(line_of)), merged, new_line[line_of])


def _merge_metadata(space: Space, new_plane: Array) -> Space:
    """Entries that are only a name become one. Where ids collide, a plane's entries are numbered anew."""
    has_stats = np.zeros(space.metadata.height, bool)
    for stat in space.metadata_stats.values():
        has_stats[stat.owners] = True
    index, child_ids = pl.col("index"), pl.col("child_ids")
    is_bare = ~pl.lit(pl.Series(has_stats)) & pl.col("payload").is_null() & child_ids.is_null()
    entries = (
        _on_planes(space.metadata.with_columns(old_plane="plane"), new_plane)
        .with_row_index()
        .with_columns(identity=pl.when(~is_bare).then(index))
        .with_columns(twin=index.min().over("plane", "name", "display_name", "is_missing", "identity"))
    )
    collides = (pl.col("id").n_unique() < pl.len()).over("plane")
    entries = entries.with_columns(
        new_id=pl.when(collides)
        .then(pl.col("twin").rank("dense").over("plane").cast(pl.Int64))
        .otherwise("id")
    )
    children = (
        entries.select("index", "old_plane", id=child_ids)
        .drop_nulls()
        .explode("id")
        .join(entries.select("old_plane", "id", "new_id"), on=["old_plane", "id"], maintain_order="left")
        .group_by("index", maintain_order=True)
        .agg(child_ids="new_id")
    )
    entries = entries.drop("child_ids").join(children, on="index", how="left", maintain_order="left")
    kept, new_row = np.unique(entries["twin"].to_numpy(), return_inverse=True)
    metadata = entries.with_columns(id="new_id").select(space.metadata.columns)
    return with_metadata(replace(space, metadata=metadata), kept, new_row)
