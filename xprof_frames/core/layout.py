"""What each plane and line of a host is, and where its times lie on the run's axis."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from xprof_frames.core import stat_columns
from xprof_frames.core.host import Host
from xprof_frames.core.shard import Shard, per_filter, remembered
from xprof_frames.formats.space import UNIX_TIME_NS, Problem, Space
from xprof_frames.support.arrays import TIME_MAX, Array, Rows, row_count, run_starts, subset

if TYPE_CHECKING:
    from xprof_frames.backends.base.backend import Backend

BACKENDS: "dict[str, Backend]" = {}  # by core type; each adds itself
HOST_PLANE = "/host:CPU"
METADATA_PLANE = "/host:metadata"
FIRST_DERIVED_LINE = -559038737  # 0xdeadbeef as int32, and the derived Steps line
_DERIVED_LINES = 390
_ONE_DAY_NS = 86_400 * 10**9


def _classify(name: str) -> tuple[str, str | None, str | None, str | None]:
    """A plane's `plane_kind`, `device`, `chip` and `core_type`."""
    for core_type, backend in BACKENDS.items():
        if backend.plane_pattern and (classified := re.match(backend.plane_pattern, name)):
            if backend.side == "host":
                return "host", None, None, core_type
            return "device", classified[1], classified.groups()[-1], core_type
    if name.startswith(("/device:CUSTOM:", "/custom:")):
        return "custom", None, None, None
    if name.startswith("/host:") or name in ("Host CPUs", "Syscalls"):
        return "host", None, None, None
    # Such a plane belongs to a device, and runs no ops that a backend knows.
    return "device" if name.startswith(("/device", "#Chip")) else "other", None, None, None


@remembered
def planes(shard: Shard) -> pl.DataFrame:
    """For each row of `Space.planes`: its `plane_row`, name, host, kind, device, chip and core type."""
    names = shard.space.planes["name"].alias("plane")
    listed = names.to_list()
    kinds = {name: _classify(name or "") for name in set(listed)}
    schema = dict.fromkeys(["plane_kind", "device", "chip", "core_type"], pl.String)
    classified = pl.DataFrame([kinds[name] for name in listed], schema, orient="row")
    rows = pl.Series("plane_row", np.arange(len(names)))
    return classified.hstack([names, rows, *shard.names[shard.space.host_of_planes]])


@remembered
def backends(shard: Shard) -> "list[Backend]":
    """The backends that have something in the shard, which always includes the host's."""
    return [each for each in BACKENDS.values() if each.is_present(shard)]


def ordinals(shard: Shard) -> pl.Series:
    """Per plane, the number by which its host calls its chip."""
    return planes(shard)["chip"].str.extract(r"(\d+)$").cast(pl.Int64, strict=False)


def _line_kind(core_type: str | None, name: str | None, line_id: int) -> str:
    if FIRST_DERIVED_LINE <= line_id < FIRST_DERIVED_LINE + _DERIVED_LINES:
        return "derived"
    if core_type is None:
        return "other"
    backend = BACKENDS[core_type]
    return backend.line_kinds.get(name or "", backend.other_line_kind)


@remembered
def lines(shard: Shard) -> pl.DataFrame:
    """Per row of `Space.lines`: the columns of its plane, `line`, `line_id`, `events` and `line_kind`."""
    stored = shard.space.lines
    names = stored["name"].zip_with(stored["name"].is_not_null(), stored["display_name"])
    of_planes = planes(shard)[stored["plane"]]
    kinds = map(_line_kind, *(each.to_list() for each in (of_planes["core_type"], names, stored["id"])))
    return of_planes.hstack(
        [
            names.alias("line"),
            stored["id"].alias("line_id"),
            stored["events"],
            pl.Series("line_kind", list(kinds), pl.String),
        ]
    )


def lines_where(shard: Shard, condition: pl.Expr) -> Array:
    """The rows of `lines` that pass."""
    return lines(shard).select(pl.arg_where(condition)).to_series().to_numpy().astype(np.int64)


@remembered
def _lines_by_kind(shard: Shard) -> dict[tuple[str | None, str], Array]:
    groups: dict[tuple[str | None, str], list[int]] = {}
    for row, (core_type, kind, count) in enumerate(lines(shard)["core_type", "line_kind", "events"].rows()):
        if count:
            groups.setdefault((core_type, kind), []).append(row)
    return {key: np.array(rows, np.int64) for key, rows in groups.items()}


def lines_of(shard: Shard, core_type: str, kind: str) -> Array:
    """The lines of one kind that have events."""
    return _lines_by_kind(shard).get((core_type, kind), np.empty(0, np.int64))


def events_of(shard: Shard, core_type: str, kind: str) -> Array:
    """The events on the lines of one kind, whatever the filter."""
    return shard.space.rows_of(lines_of(shard, core_type, kind))


def line_starts_ns(space: Space, start_times: Sequence[int | None] = ()) -> Array:
    """Each line's timestamp on its host's own axis. Several hosts need their `start_times`."""
    origins = np.array([each or 0 for each in start_times or [space.start_time_ns]], np.int64)
    timestamps = space.lines["timestamp_ns"].to_numpy()
    return np.where(timestamps > UNIX_TIME_NS, timestamps - origins[space.host_of_lines], timestamps)


def local_line_starts_ps(space: Space, hosts: Sequence[Host]) -> Array:
    """Each line's start on its host's own axis, clipped to the range of times."""
    most = TIME_MAX // 1000
    return np.asarray(line_starts_ns(space, [host.start_time_ns for host in hosts]).clip(-most, most) * 1000)


@remembered
def _line_shifts_ps(shard: Shard) -> Array:
    return shard.shifts_ps.to_numpy()[shard.space.host_of_lines]


@remembered
def _line_starts_ps(shard: Shard) -> Array:
    """Each line's start on the run's axis."""
    return np.asarray(local_line_starts_ps(shard.space, shard.hosts) + _line_shifts_ps(shard))


def shifts_ps(start_times: Sequence[int | None]) -> list[int | None]:
    """Per host, the time from the run's earliest start to its own; None if it has no place there."""
    first = min(filter(None, start_times), default=None)
    if first is None:
        return [0] * len(start_times)
    return [(time - first) * 1000 if time and time - first <= _ONE_DAY_NS else None for time in start_times]


def place_in_run(hosts: Sequence[Host]) -> list[Host]:
    """The hosts of one run, each with its shift onto the run's time axis."""
    unknown = Problem("info", "own_time_axis", "no start time is recorded; times count from its own start")
    unrelated = Problem(
        "warning",
        "own_time_axis",
        "it started over a day after its run's first host; if it is of another job, give it its own folder",
    )
    placed = []
    for host, shift in zip(hosts, shifts_ps([host.start_time_ns for host in hosts]), strict=True):
        problems = host.problems
        if shift is None:
            problems = (*problems, unrelated if host.start_time_ns else unknown)
        placed.append(replace(host, shift_ps=shift or 0, problems=problems, identity=object()))
    return placed


def own_times(shard: Shard, rows: Rows) -> tuple[Array, Array]:
    """The start and duration of events, by their own clock. An aggregated event starts with its line."""
    space = shard.space
    offsets, aggregated = space.events.offsets[rows], space.events.aggregated[rows]
    if aggregated.any():
        offsets = np.where(aggregated, 0, offsets)
    line = only_line(space, rows)
    starts = _line_starts_ps(shard)[space.line_of(rows) if line is None else line]
    if np.any(starts):
        offsets = offsets + starts
    return offsets, space.events.durations[rows]


def device_times(shard: Shard, rows: Rows) -> tuple[Array, Array]:
    """The start and duration of events by the device's clock, or by their own where they lack that."""
    stats = shard.space.event_stats
    offsets, durations = (
        stat_columns.column(stats, name, rows) for name in ("device_offset_ps", "device_duration_ps")
    )
    if row_count(rows) in (offsets.null_count(), durations.null_count()):
        return own_times(shard, rows)
    is_complete = not offsets.has_nulls() and not durations.has_nulls()
    starts, lengths = (
        (each if is_complete else each.fill_null(0)).to_numpy() for each in (offsets, durations)
    )
    # Seen as unsigned, a negative time is huge, so one pass checks both bounds.
    if any(each.view(np.uint64).max() > TIME_MAX for each in (starts, lengths)):
        starts, lengths = starts.clip(-TIME_MAX, TIME_MAX), lengths.clip(0, TIME_MAX)
    if _line_shifts_ps(shard).any():
        starts = starts + _line_shifts_ps(shard)[shard.space.line_of(rows)]
    if is_complete:
        return starts, lengths
    carried = (offsets.is_not_null() & durations.is_not_null()).to_numpy()
    own_starts, own_lengths = own_times(shard, rows)
    return np.where(carried, starts, own_starts), np.where(carried, lengths, own_lengths)


def only_line(space: Space, rows: Rows) -> int | None:
    """The line that all of `rows` are on, if they are a slice of one line. Else None."""
    if not isinstance(rows, slice):
        return None
    first, last = space.line_of(np.array([rows.start, rows.stop - 1]))
    return int(first) if first == last else None


def line_runs(space: Space, rows: Rows) -> tuple[Array, Array]:
    """The positions within `rows` at which another line begins, and those lines."""
    cuts = run_starts(space.line_of(rows)) if only_line(space, rows) is None else np.zeros(1, np.int64)
    return cuts, space.line_of(subset(rows, cuts))


@per_filter
def kept_per_line(shard: Shard) -> Array:
    """The number of events that the filter left on each line."""
    bounds = shard.space.line_bounds
    counts = np.diff(bounds)
    if shard.kept is not None:
        counts[counts > 0] = np.add.reduceat(shard.kept, bounds[:-1][counts > 0], dtype=np.uint32)
    return counts


def visible(shard: Shard) -> tuple[Array, Array]:
    """The planes and lines that a filter left: those with events, and planes that hold only metadata."""
    space = shard.space
    if shard.kept is None:
        return np.arange(space.planes.height), np.arange(space.lines.height)
    kept_lines, plane_of_line = np.flatnonzero(kept_per_line(shard)), space.lines["plane"].to_numpy()
    # A plane stays if it has a kept line, or if it is no device, has no lines and holds metadata or stats.
    keep = np.zeros(space.planes.height, bool)
    keep[space.metadata["plane"].to_numpy()] = True
    for stat in space.plane_stats.values():
        keep[stat.owners] = True
    keep &= planes(shard)["device"].is_null().to_numpy()
    keep[plane_of_line] = False
    keep[plane_of_line[kept_lines]] = True
    is_whole = np.array([host.kept is None for host in shard.hosts])
    kept_lines = np.union1d(kept_lines, np.flatnonzero(is_whole[space.host_of_lines]))
    return np.flatnonzero(keep | is_whole[space.host_of_planes]), kept_lines


@remembered
def is_grouped(shard: Shard) -> Array:
    """Per host, whether XProf has marked its steps: every host and device plane declares `group_id`."""
    space = shard.space
    grouped = np.zeros(space.planes.height, bool)
    grouped[space.declared_stats.filter(name="group_id")["plane"].to_numpy()] = True
    if stat := space.event_stats.get("group_id"):
        grouped[space.lines["plane"].to_numpy()[space.line_of(stat.owners)]] = True
    lacking = ~grouped & (planes(shard)["plane_kind"] != "other").to_numpy()
    some, not_all = (
        np.bincount(space.host_of_planes, each, len(shard.hosts)) > 0 for each in (grouped, lacking)
    )
    return np.asarray(some & ~not_all)
