"""A shard: a batch of hosts that are opened and queried as one.

The planes of its hosts lie side by side in one Space, so that a query over many small hosts costs
what it would over one large host. Within a shard, `host_key` is a host's position, and an
`event_id` is a row of that Space. `labelled` turns both into what users see.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import polars as pl

from xprof_frames.core.host import Host, Memory, Stored, by_run
from xprof_frames.formats import reshape
from xprof_frames.formats.space import Space
from xprof_frames.support.arrays import Array, Rows, bounds_of, flagged
from xprof_frames.support.frames import having

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")
_OfRuns = Callable[[Iterable["Shard"]], pl.DataFrame]
# Sizes are counted in events. A host past half of a shard is one of its own, and is never copied.
SHARD_SIZE = 1 << 20
_LEAST_HOST_SIZE = SHARD_SIZE // 256
OPEN_STORED_SIZE = 2 * SHARD_SIZE


@dataclass(frozen=True, eq=False)
class Shard:
    hosts: tuple[Host, ...]
    is_filtered: bool = False
    memory: Memory = field(default_factory=Memory)  # of what is derived from all events
    filtered_memory: Memory = field(default_factory=Memory)
    peers: "_Peers" = field(default_factory=lambda: _Peers())

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.hosts, self.is_filtered, Memory(), Memory(), self.peers.settled_for(self.hosts))

    @classmethod
    def of(cls, *hosts: Host) -> "Shard":
        return cls(hosts, any(host.kept is not None for host in hosts))

    @property
    def host(self) -> Host:
        """The only host. Edits and writers take one at a time."""
        (host,) = self.hosts
        return host

    @property
    def whole(self) -> "Shard":
        """The shard as it was before any filter."""
        return replace(self, is_filtered=False) if self.is_filtered else self

    @property
    def has_peers(self) -> bool:
        """Whether one of its runs has several hosts, here or in other shards."""
        return len(by_run(self.hosts)) < len(self.hosts) or any(map(self.peers.has_others, self.hosts))

    @property
    def stored(self) -> Stored | None:
        return self.hosts[0].stored if self.hosts else None

    @property
    def space(self) -> Space:
        return _open(self)

    @property
    def kept(self) -> Array | None:
        """Per event, whether the filter left it; None without a filter."""
        return _kept(self) if self.is_filtered else None

    @property
    def names(self) -> pl.DataFrame:
        """`host_key`, `run` and `host`, with a row per host."""
        return _names(self)

    @property
    def shifts_ps(self) -> pl.Series:
        return pl.Series([host.shift_ps for host in self.hosts], dtype=pl.Int64)

    @property
    def event_bounds(self) -> Array:
        """The first event of each host, and the end of the last one's."""
        return _event_bounds(self)

    def host_of(self, rows: Rows) -> Array:
        """The `host_key` of some events."""
        if len(self.hosts) == 1 and not isinstance(rows, slice):
            return np.zeros(len(rows), np.uint32)
        return np.take(self.space.host_of_lines, self.space.line_of(rows))

    def kept_of(self, rows: Array) -> Array:
        return rows if self.kept is None else rows[self.kept[rows]]

    def with_only(self, rows: Array) -> "Shard":
        """The shard as a filter would leave it that passed these events."""
        kept = np.zeros(len(self.space.events.metadata), bool)
        kept[rows] = True
        masks = zip(self.hosts, np.split(kept, self.event_bounds[1:]), strict=False)
        hosts = tuple(replace(host, kept=mask) for host, mask in masks)
        return replace(self, hosts=hosts, is_filtered=True, filtered_memory=Memory())

    def visible(self, frame: pl.DataFrame, *event_ids: str) -> pl.DataFrame:
        """The rows in which the filter left the `event_id`, or the event of one of these columns."""
        if self.kept is None:
            return frame
        if not event_ids and not frame["event_id"].has_nulls():
            return flagged(frame, "event_id", self.kept)
        kept = pl.lit(pl.Series(self.kept))
        return frame.filter(
            pl.any_horizontal(kept.gather(pl.col(each)) for each in event_ids or ["event_id"])
        )

    def labelled(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Add `run` and `host` to a frame with `host_key`, and count its event ids within their hosts."""
        keys, ids = frame["host_key"], [name for name in frame.columns if name.endswith("event_id")]
        if ids and len(self.hosts) > 1:
            frame = frame.with_columns(pl.col(ids) - pl.Series(self.event_bounds).gather(keys))
        return having(frame, *self.names[["run", "host"]][keys])


def unfiltered(shard: Shard) -> Shard:
    """`Shard.whole`, as a view for `runner.through`."""
    return shard.whole


def per_filter(
    derive: Callable[Concatenate[Shard, _Arguments], _Result],
) -> Callable[Concatenate[Shard, _Arguments], _Result]:
    """Derive once while the shard is open, from the events that its filter left.

    There is no lock: threads may both derive the same value, and cannot block each other.
    """

    @functools.wraps(derive)
    def recall(shard: Shard, /, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        memory, key = shard.filtered_memory if shard.is_filtered else shard.memory, (derive, *arguments)
        if key not in memory:
            memory[key] = derive(shard, *arguments, **named)
        result: _Result = memory[key]
        return result

    return recall


def remembered(
    derive: Callable[Concatenate[Shard, _Arguments], _Result],
) -> Callable[Concatenate[Shard, _Arguments], _Result]:
    """Derive once while the shard is open, from all of its events."""
    recall = per_filter(derive)

    @functools.wraps(derive)
    def of_whole(shard: Shard, /, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        return recall(shard.whole, *arguments, **named)

    return of_whole


def across_run(conclude: _OfRuns) -> Callable[[Shard], pl.DataFrame]:
    """Declare what all hosts of a run settle together: a small frame with `run`, from unfiltered shards.

    It is then a function of one shard, whichever hosts of its runs that holds.
    """
    _ACROSS_RUN[conclude.__name__] = conclude

    def look_up(shard: Shard) -> pl.DataFrame:
        settled = shard.peers.settled(conclude.__name__, shard.hosts)
        parts = list(settled.values())
        if not settled or any(host.run not in settled for host in shard.hosts):
            own = conclude([shard])
            parts.append(own.filter(~pl.col("run").is_in(list(settled))) if settled else own)
        return pl.concat(parts)

    return remembered(look_up)


_ACROSS_RUN: dict[str, _OfRuns] = {}


class _Peers:
    """All hosts of a Profile, unfiltered, and the results of `across_run` for runs that span shards."""

    def __init__(self, hosts: Iterable[Host] = (), recent: "_Recent | None" = None) -> None:
        self._runs, self._recent = by_run(hosts), recent
        self._settled: dict[tuple[str, str], pl.DataFrame] = {}

    def has_others(self, host: Host) -> bool:
        return len(self._runs.get(host.run, ())) > 1 or any(run == host.run for _, run in self._settled)

    def settled(self, name: str, hosts: Sequence[Host]) -> dict[str, pl.DataFrame]:
        """The result of the `across_run` function of this name, for each run that has hosts besides these."""
        counts = Counter(host.run for host in hosts)
        partial = (run for run, count in counts.items() if count < len(self._runs.get(run, ())))
        if missing := [run for run in partial if (name, run) not in self._settled]:
            shards = Shards((host for run in missing for host in self._runs[run]), None, self._recent, self)
            concluded = _ACROSS_RUN[name](shard.whole for shard in shards)
            of_runs = concluded.partition_by("run", as_dict=True)
            self._settled |= {(name, run): of_runs.get((run,), concluded.clear()) for run in missing}
        return {run: self._settled[name, run] for run in counts if (name, run) in self._settled}

    def settled_for(self, hosts: Sequence[Host]) -> "_Peers":
        """A copy with the results that these hosts need, and no hosts, to send to another process."""
        copy = _Peers()
        for name in _ACROSS_RUN:
            copy._settled |= {(name, run): frame for run, frame in self.settled(name, hosts).items()}
        return copy

    def joined_by(self, hosts: Iterable[Host], recent: "_Recent") -> "_Peers":
        peers = _Peers(hosts, recent)
        peers._settled = dict(self._settled)
        return peers


@remembered
def _open(shard: Shard) -> Space:
    if shard.stored:
        return shard.stored.open(shard.hosts)
    return reshape.side_by_side([host.content for host in shard.hosts if isinstance(host.content, Space)])


@remembered
def _names(shard: Shard) -> pl.DataFrame:
    rows = [(host.run, host.name) for host in shard.hosts]
    return pl.DataFrame(rows, {"run": pl.String, "host": pl.String}, orient="row").with_row_index("host_key")


@remembered
def _event_bounds(shard: Shard) -> Array:
    return bounds_of(np.array([host.event_count for host in shard.hosts], np.int64))


@per_filter
def _kept(shard: Shard) -> Array:
    return np.concatenate(
        [np.ones(each.event_count, bool) if each.kept is None else each.kept for each in shard.hosts]
    )


class _Recent:
    """Keeps what was derived from the most recently used shards, up to a total size."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._memories: dict[Hashable, tuple[Memory, int]] = {}

    def memory_of(self, hosts: Sequence[Host]) -> Memory:
        key = tuple(host.identity for host in hosts)
        with self._lock:
            entry = self._memories.pop(key, None) or (Memory(), sum(map(_size, hosts)))
            while self._memories and entry[1] + sum(size for _, size in self._memories.values()) > self._most:
                del self._memories[next(iter(self._memories))]
            self._memories[key] = entry
        return entry[0]


def _size(host: Host) -> int:
    return max(host.size, _LEAST_HOST_SIZE)


def _batches(hosts: Iterable[Host]) -> Iterator[tuple[Host, ...]]:
    for _, members in groupby(hosts, lambda host: host.stored and host.stored.store):
        alike = list(members)
        sizes = np.array(list(map(_size, alike)))
        is_large, filled = sizes > SHARD_SIZE // 2, bounds_of(sizes)[:-1] // SHARD_SIZE
        cuts = np.flatnonzero(is_large[1:] | is_large[:-1] | (filled[1:] > filled[:-1])) + 1
        yield from (tuple(alike[first:stop]) for first, stop in zip([0, *cuts], [*cuts, None], strict=True))


class Shards:
    """The hosts of a Profile, to be taken a shard at a time. With no hosts there is one empty shard."""

    def __init__(
        self,
        hosts: Iterable[Host],
        executor: Executor | None = None,
        recent: _Recent | None = None,
        peers: _Peers | None = None,
    ) -> None:
        self.hosts, self.executor = tuple(hosts), executor
        self._batches = list(_batches(self.hosts)) or [()]
        # Hosts in memory stay open. Twice their size leaves room for a filter that batches them anew.
        in_memory = sum(_size(host) for host in self.hosts if not host.stored)
        self._recent = recent or _Recent(OPEN_STORED_SIZE + 2 * in_memory)
        self._peers = peers if recent and peers else (peers or _Peers()).joined_by(self.hosts, self._recent)

    def narrowed(self, hosts: Iterable[Host]) -> "Shards":
        """Some of these hosts, or filtered copies of them. What was derived from them still holds."""
        return Shards(hosts, self.executor, self._recent, self._peers)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Shard]:
        for hosts in self._batches:
            yield replace(Shard.of(*hosts), memory=self._recent.memory_of(hosts), peers=self._peers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.hosts, None, None, self._peers.settled_for(self.hosts))
