"""One XSpace in flat columns: what the readers give and the writers take.

Ids are resolved to row numbers, and stats are grouped by name, so that one stat can be read
without touching the others.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from xprof_frames.support.arrays import Array, Rows, bins, bounds_of, ranges, schema


class Kind(IntEnum):
    """How a stat is stored. The values are XStat's field numbers."""

    NONE = 0
    DOUBLE = 2
    UINT64 = 3
    INT64 = 4
    STR = 5
    BYTES = 6
    REF = 7
    COMPRESSED_STR = 8


# A stat whose id has no name is kept under this prefix and its id. It gets no column.
UNNAMED = "\0"

UNIX_TIME_NS = 10**15  # no capture runs for eleven days, so a later timestamp counts from 1970
_BYTES_PER_EVENT = 64
NO_TEXTS = pl.Series(dtype=pl.String)
NO_BLOBS = pl.Series(dtype=pl.Binary)

PLANES = pl.Schema({"id": pl.Int64, "name": pl.String})
LINES = pl.Schema(
    {
        **dict.fromkeys(["plane", "events", "id", "display_id", "timestamp_ns", "duration_ps"], pl.Int64),
        **dict.fromkeys(["name", "display_name"], pl.String),
    }
)
METADATA = schema(
    {
        "plane": pl.Int64,
        "id": pl.Int64,
        "name": pl.String,
        "display_name": pl.String,
        "payload": pl.Binary,
        "child_ids": pl.List(pl.Int64),
        "is_missing": pl.Boolean,  # events use this id, and the plane does not define it
    }
)
DECLARED_STATS = pl.Schema({"plane": pl.Int64, "name": pl.String, "description": pl.String})


def is_text(kinds: Array) -> Array:
    return np.asarray((kinds >= Kind.STR) & (kinds != Kind.BYTES))


@dataclass(frozen=True)
class Stat:
    """Every value of one stat, ordered by owner. `bits` is a number, or a row of `texts` or `blobs`."""

    owners: Array  # uint32; stats that always come together may share theirs
    kinds: Array  # uint8; one value broadcast, if all are the same
    bits: Array  # uint64
    texts: pl.Series = field(default_factory=lambda: NO_TEXTS)
    blobs: pl.Series = field(default_factory=lambda: NO_BLOBS)

    @cached_property
    def kinds_used(self) -> frozenset[Kind]:
        is_broadcast = self.kinds.strides == (0,)
        if is_broadcast or not len(self.kinds) or self.kinds.min() == self.kinds.max():
            return frozenset(map(Kind, self.kinds[:1].tolist()))
        return frozenset(map(Kind, np.flatnonzero(np.bincount(self.kinds)).tolist()))

    @cached_property
    def repeats(self) -> bool:
        """Whether some owner has this stat twice."""
        return bool(np.any(self.owners[1:] == self.owners[:-1]))

    def at(self, positions: Rows) -> "Stat":
        return Stat(
            self.owners[positions], self.kinds[positions], self.bits[positions], self.texts, self.blobs
        )

    def between(self, first: int, stop: int) -> slice:
        """The positions of the values whose owners lie in a range."""
        low, high = np.searchsorted(self.owners, np.array([first, stop], np.uint32))
        return slice(int(low), int(high))

    def moved(self, new_owner: Array) -> "Stat":
        """With owners renumbered by a table, in which -1 drops one."""
        owners = new_owner[self.owners]
        kept = np.flatnonzero(owners >= 0)
        kept = kept[np.argsort(owners[kept], kind="stable")]
        return replace(self.at(kept), owners=owners[kept].astype(np.uint32))


Stats = Mapping[str, Stat]


def join_stats(parts: Sequence[Stat]) -> Stat:
    """The values of several parts as one stat. For one owner, later parts come later."""
    owners, kinds, bits = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("owners", "kinds", "bits")
    )
    pools = {"texts": NO_TEXTS, "blobs": NO_BLOBS}
    for name, chosen in (("texts", is_text(kinds)), ("blobs", kinds == Kind.BYTES)):
        if chosen.any():
            distinct = {id(getattr(part, name)): getattr(part, name) for part in parts}
            first = dict(zip(distinct, bounds_of(np.array(list(map(len, distinct.values())))), strict=False))
            moved = np.array([first[id(getattr(part, name))] for part in parts], np.uint64)
            bits += np.repeat(moved, [len(part.bits) for part in parts]) * chosen
            pools[name] = (
                pl.concat(distinct.values(), rechunk=True) if len(distinct) > 1 else getattr(parts[0], name)
            )
    stat = Stat(owners, kinds, bits, **pools)
    return stat if np.all(owners[:-1] <= owners[1:]) else stat.at(np.argsort(owners, kind="stable"))


class LazyStats(Mapping[str, Stat]):
    """Stats that are each made when they are first asked for."""

    def __init__(self, names: Iterable[str], make: Callable[[str], Stat]) -> None:
        self._stats: dict[str, Stat | None] = dict.fromkeys(sorted(names))
        self._make = make

    def __getitem__(self, name: str) -> Stat:
        stat = self._stats[name] = self._stats[name] or self._make(name)
        return stat

    def __contains__(self, name: object) -> bool:
        return name in self._stats

    def __iter__(self) -> Iterator[str]:
        return iter(self._stats)

    def __len__(self) -> int:
        return len(self._stats)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True)
class Events:
    """The events of all lines, line after line."""

    metadata: Array  # uint32 rows of Space.metadata
    offsets: Array  # int64: the offset in picoseconds, or the count of an aggregated event
    durations: Array  # int64
    aggregated: Array  # bool

    @classmethod
    def allocate(cls, count: int) -> "Events":
        # Zeros take no memory until they are written, and few events are aggregated.
        offsets, durations = np.empty(count, np.int64), np.empty(count, np.int64)
        return cls(np.empty(count, np.uint32), offsets, durations, np.zeros(count, bool))

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        return self.metadata, self.offsets, self.durations, self.aggregated

    def at(self, rows: Rows) -> "Events":
        return Events(*(array[rows] for array in self.arrays))

    def __len__(self) -> int:
        return len(self.metadata)


@dataclass(frozen=True)
class Problem:
    """One row of the diagnostics table."""

    severity: str  # "error": data is missing; "warning": numbers may be off; "info"
    kind: str
    message: str
    count: int = 1


@dataclass(frozen=True)
class Space:
    """Lines are ordered by plane, and events by line. Empty names are null."""

    planes: pl.DataFrame
    lines: pl.DataFrame
    metadata: pl.DataFrame
    events: Events
    plane_stats: Stats
    metadata_stats: Stats
    event_stats: Stats
    declared_stats: pl.DataFrame  # stat metadata that says more than the name of a stat in use
    hostnames: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()  # met while decoding
    plane_counts: tuple[int, ...] | None = None  # per host, where several lie side by side

    @cached_property
    def host_of_planes(self) -> Array:
        counts = [self.planes.height] if self.plane_counts is None else self.plane_counts
        return np.repeat(np.arange(len(counts), dtype=np.uint32), np.array(counts, np.int64))

    @cached_property
    def host_of_lines(self) -> Array:
        return np.take(self.host_of_planes, self.lines["plane"].to_numpy())

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Where `core.cache.fact` keeps its values."""
        return {}

    @cached_property
    def size(self) -> int:
        """Roughly what it takes in memory, counted in events."""
        other_bytes = int(self.metadata["name"].estimated_size())
        if protos := self.metadata_stats.get("Hlo Proto"):
            other_bytes += int(protos.blobs[protos.bits[protos.kinds == Kind.BYTES]].estimated_size())
        return len(self.events) + 4 * self.metadata.height + other_bytes // _BYTES_PER_EVENT

    @cached_property
    def start_time_ns(self) -> int | None:
        """The Unix time at which the host's own axis starts, where the profile tells it."""
        if stat := self.plane_stats.get("profile_start_time"):
            recorded = stat.bits[(stat.kinds == Kind.INT64) | (stat.kinds == Kind.UINT64)].view(np.int64)
            if len(recorded := recorded[recorded > 0]):
                return int(recorded.min())
        timestamps = self.lines["timestamp_ns"].to_numpy()
        return int(unix.min()) if len(unix := timestamps[timestamps > UNIX_TIME_NS]) else None

    @cached_property
    def line_bounds(self) -> Array:
        return bounds_of(self.lines["events"].to_numpy())

    def line_of(self, rows: Rows) -> Array:
        if not isinstance(rows, slice):
            return bins(self.line_bounds, rows)
        first, stop = np.searchsorted(self.line_bounds, [rows.start, rows.stop - 1], "right")
        bounds = np.clip(self.line_bounds[first - 1 : stop + 1], rows.start, rows.stop)
        return np.repeat(np.arange(first - 1, first - 2 + len(bounds)), np.diff(bounds))

    def rows_of(self, lines: Array) -> Array:
        """The events of these lines."""
        starts = self.line_bounds[lines]
        return ranges(starts, self.line_bounds[lines + 1] - starts)

    def batches(self, lines: Array, size: int = 1 << 17) -> list[Rows]:
        """The events of these lines, in batches of whole lines. A long line is a batch of its own."""
        counts = np.diff(self.line_bounds)[lines]
        lines, counts = lines[counts > 0], counts[counts > 0]
        is_long, filled = counts >= size // 2, bounds_of(counts)[:-1] // size
        cuts = np.flatnonzero(is_long[1:] | is_long[:-1] | (filled[1:] > filled[:-1])) + 1
        batches: list[Rows] = []
        for batch in np.split(lines, cuts) if len(lines) else []:
            first, stop = int(self.line_bounds[batch[0]]), int(self.line_bounds[batch[-1] + 1])
            is_contiguous = stop - first == (self.line_bounds[batch + 1] - self.line_bounds[batch]).sum()
            batches.append(slice(first, stop) if is_contiguous else self.rows_of(batch))
        return batches


EMPTY = Space(
    planes=pl.DataFrame(schema=PLANES),
    lines=pl.DataFrame(schema=LINES),
    metadata=pl.DataFrame(schema=METADATA),
    events=Events.allocate(0),
    plane_stats={},
    metadata_stats={},
    event_stats={},
    declared_stats=pl.DataFrame(schema=DECLARED_STATS),
    plane_counts=(),
)
