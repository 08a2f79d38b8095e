"""From the Parquet files of some stored hosts back to one Space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from xprof_frames.core import layout, stat_columns
from xprof_frames.core.host import Host
from xprof_frames.core.stat_columns import Holds, dictionary, stat_from
from xprof_frames.files.locations import Location
from xprof_frames.formats import reshape
from xprof_frames.formats.space import (
    DECLARED_STATS,
    LINES,
    METADATA,
    PLANES,
    Events,
    Kind,
    LazyStats,
    Problem,
    Space,
    Stat,
    Stats,
    is_text,
)
from xprof_frames.store import parquet, parts, stats
from xprof_frames.support.arrays import Array, bounds_of
from xprof_frames.support.errors import FileError

_EVENTS = pl.Schema(
    {
        "metadata_row": pl.UInt32,
        **dict.fromkeys(["local_start_ps", "duration_ps", "aggregated_count"], pl.Int64),
    }
)
_HOLDS = {
    Kind.INT64: Holds.SIGNED,
    Kind.UINT64: Holds.UNSIGNED,
    Kind.DOUBLE: Holds.FLOAT,
    Kind.BYTES: Holds.BYTES,
}


@dataclass(frozen=True)
class Part:
    """A stored host: the folder of its files, and what the manifest knows. It is a `host.Stored`."""

    store: str
    folder: Location
    facts: Mapping[str, Any]
    is_sealed: bool

    def file(self, name: str) -> parquet.File:
        place = parquet.place_of(self.folder, name) if self.is_sealed else None
        return parquet.File(self.folder / f"{name}.parquet", place)

    @property
    def tables(self) -> list[str]:
        """The names of the files that hold the profile itself, without the caches."""
        others = ["other_stats"] if self.facts["has_other_stats"] else []
        return ["planes", "lines", "metadata", "events", *others]

    def damage(self) -> FileError | None:
        """What is wrong with the first of its files that is missing or damaged."""
        caches = ["totals", "steps"] if self.is_cache_current else []  # stale ones are never read
        try:
            for name in self.tables + caches:
                parquet.verify(self.file(name))
        except FileError as error:
            return error
        return None

    @property
    def is_cache_current(self) -> bool:
        return bool(self.facts.get("cache_version") == parts.cache_version())

    def cached(self, hosts: Sequence[Host], name: str, schema: pl.Schema) -> pl.DataFrame:
        return _read(hosts, name, schema)[0]

    def open(self, hosts: Sequence[Host]) -> Space:
        """The hosts side by side in one Space. Those whose stats have the same columns are read together."""
        alike = groupby(hosts, lambda host: _part(host).facts["regular_stats"])
        return reshape.side_by_side([_space(list(members)) for _, members in alike])


def _part(host: Host) -> Part:
    assert isinstance(host.content, Part)
    return host.content


def _read(hosts: Sequence[Host], name: str, schema: pl.Schema) -> tuple[pl.DataFrame, list[int]]:
    return parquet.read_many([_part(host).file(name) for host in hosts], schema)


def _firsts(counts: Sequence[int] | pl.Series) -> Array:
    """The first row of each of some consecutive pieces, given their lengths."""
    return bounds_of(np.array(counts, np.int64))[:-1]


def _irregular_stats(others: pl.DataFrame) -> dict[str, Stat]:
    """The stats that these rows of `other_stats` hold, by name."""
    if not others.height:
        return {}
    others = others.sort("name", maintain_order=True)
    texts, codes = dictionary(others["text"])
    blobs = others["bytes"]
    # A value is its number, its row in `texts` or its row in `blobs`. A null text is one past the last text.
    blob_rows = pl.when(blobs.is_not_null()).then(pl.int_range(pl.len(), dtype=pl.UInt64))
    bits = others.select(pl.coalesce("bits", codes.cast(pl.UInt64), blob_rows).fill_null(len(texts)))
    has_null = (is_text(others["kind"].to_numpy()) & others["text"].is_null().to_numpy()).any()
    owners, kinds, numbers = (each.to_numpy() for each in (others["row"], others["kind"], bits.to_series()))
    every = Stat(owners, kinds, numbers, texts.extend_constant(None, int(has_null)), blobs)
    counts, names = others["name"].rle().struct.unnest()
    return {
        name: every.at(slice(at, at + n)) for name, at, n in zip(names, _firsts(counts), counts, strict=True)
    }


def _stats(hosts: Sequence[Host], owner: str, others: pl.DataFrame) -> Stats:
    """The stats of one table, whose columns are read when they are first asked for."""
    kinds = {name: Kind(kind) for name, kind in _part(hosts[0]).facts["regular_stats"][owner].items()}
    columns = {name: stat_columns.column_name(name, stats.TAKEN) for name in kinds}
    types = {
        columns[name]: stat_columns.column_type(name, _HOLDS.get(kind, Holds.TEXT))
        for name, kind in kinds.items()
    }
    irregular, loaded = _irregular_stats(others), dict[str, pl.Series]()

    def make(name: str) -> Stat:
        if name in irregular:
            return irregular[name]
        if (values := loaded.pop(columns[name], None)) is None:
            # Hosts that come together are small: reading all columns costs less than opening them again.
            wanted = types if len(hosts) > 1 else {columns[name]: types[columns[name]]}
            read = _read(hosts, owner, pl.Schema(wanted))[0].to_dict()
            values = read.pop(columns[name])
            loaded.update(read)
        return stat_from(values, kind=kinds[name])

    return LazyStats([*kinds, *irregular], make)


def _space(hosts: Sequence[Host]) -> Space:
    """Read hosts that have the same stat columns. Row numbers in their files become rows of the Space."""
    facts = [_part(host).facts for host in hosts]
    schemas = {"planes": PLANES, "lines": LINES, "metadata": METADATA, "events": _EVENTS}
    frames, counts = {}, {}
    for name, schema in schemas.items():
        frames[name], counts[name] = _read(hosts, name, schema)
    firsts = {name: _firsts(each) for name, each in counts.items()}

    def on_planes(frame: pl.DataFrame, sizes: Sequence[int]) -> pl.DataFrame:
        return frame.with_columns(frame["plane"] + np.repeat(firsts["planes"], sizes))

    irregular = [number for number, each in enumerate(facts) if each["has_other_stats"]]
    others, sizes = _read([hosts[number] for number in irregular], "other_stats", stats.OTHER_STATS)
    others = others.with_columns(host=np.repeat(np.array(irregular, np.int64), sizes))

    def stats_of(owner: str) -> Stats:
        own = others.filter(owner=owner)
        first_rows = firsts[owner][own["host"].to_numpy()].astype(np.uint32)
        return _stats(hosts, owner, own.with_columns(own["row"] + first_rows))

    def notes(name: str) -> tuple[str, ...]:
        return tuple(text for each in facts for text in each[name])

    entries, starts, durations, aggregated_counts = frames["events"]
    aggregated = aggregated_counts.is_not_null().to_numpy()
    rows = entries.to_numpy() + np.repeat(firsts["metadata"].astype(np.uint32), counts["events"])
    declared = [each["declared_stats"] for each in facts]
    space = Space(
        planes=frames["planes"],
        lines=on_planes(frames["lines"], counts["lines"]),
        metadata=on_planes(frames["metadata"], counts["metadata"]),
        events=Events(rows, starts.to_numpy().copy(), durations.to_numpy(), aggregated),
        plane_stats=stats_of("planes"),
        metadata_stats=stats_of("metadata"),
        event_stats=stats_of("events"),
        declared_stats=on_planes(
            pl.DataFrame([row for each in declared for row in each], DECLARED_STATS, orient="row"),
            list(map(len, declared)),
        ),
        hostnames=notes("hostnames"),
        errors=notes("errors"),
        warnings=notes("warnings"),
        problems=tuple(Problem(*problem) for each in facts for problem in each["problems"]),
        plane_counts=tuple(counts["planes"]) if len(hosts) > 1 else None,
    )
    # A file counts from its host's start, and a Space from the line's. Aggregated events hold a count there.
    line_starts = layout.local_line_starts_ps(space, hosts)
    space.events.offsets[:] -= np.repeat(line_starts, np.diff(space.line_bounds))
    space.events.offsets[aggregated] = aggregated_counts.drop_nulls().to_numpy()
    return space
