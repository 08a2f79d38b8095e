"""Writing hosts, each as a part: a folder of Parquet files.

Building a table costs a small host more than writing it. So hosts with the same columns share the
building, and each file is a slice of the result. It has the rows that its host would get alone.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from xprof_frames.core import cache, event_data, layout
from xprof_frames.core.host import Host
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.files.locations import Location
from xprof_frames.store import parquet, stats
from xprof_frames.support.arrays import Array, bounds_of, in_threads, nullable, row_count
from xprof_frames.tables.ops import totals
from xprof_frames.tables.ops.ops import SIDES
from xprof_frames.tables.timeline import step_windows

DERIVED = ["device", "line_kind"]  # columns of events that follow from rules
_RISING = ["local_start_ps", "device_offset_ps", "correlation_id", "metadata_row"]
_ROW_GROUP_CELLS, _MOST_GROUP_ROWS, _LEAST_GROUP_ROWS = 1 << 23, 1 << 19, 1 << 13

Facts = dict[str, Any]  # what a manifest keeps about a host
_Layouts = dict[str, stats.StatLayout]  # by table


def write(hosts: Sequence[Host], folders: Sequence[Location]) -> list[Facts]:
    """Write each host, which was read from a file, into its folder, and give its facts."""
    shard = _side_by_side(hosts)
    _places(shard)  # opens the shard once, rather than once in each thread
    # The Parquet writer releases the GIL, so the caches' queries can run meanwhile. A lone host may be
    # large, and takes one job at a time to save memory.
    jobs, threads = [_write_tables, _write_caches], 2 if len(hosts) > 1 else 1
    of_tables, of_caches = in_threads(lambda job: job(shard, hosts, folders), jobs, threads)
    return [own | figures for own, figures in zip(of_tables, of_caches, strict=True)]


def write_cache(host: Host, folder: Location) -> Facts:
    """Write only the host's totals and steps, and give the facts that go with them."""
    shard = _side_by_side([host])
    return _write_caches(shard, [host], [folder])[0] | {"size": shard.space.size}


@functools.cache
def cache_version() -> str:
    """A text that changes with the rules, and with the columns that are cached."""
    columns = sorted(
        f"{name} {dtype}"
        for each in (totals.TOTALS, step_windows.CACHED, *cache.FIGURES.values())
        for name, dtype in each.items()
    )
    return f"{cache.RULES_VERSION}-{hashlib.sha256(str(columns).encode()).hexdigest()[:8]}"


def _side_by_side(hosts: Sequence[Host]) -> Shard:
    """A shard in which each host is a run, named by its position, so that none affects another's steps."""
    return Shard.of(*(replace(host, run=str(key)) for key, host in enumerate(hosts)))


def _write_tables(shard: Shard, hosts: Sequence[Host], folders: Sequence[Location]) -> list[Facts]:
    """Write the files that hold the profiles themselves. `shard` has the hosts `_side_by_side`."""
    spaces = [Shard.of(host).space for host in hosts]
    layouts = [
        {table: stats.layout_of(owned) for table, owned in stats.by_owner(space).items()} for space in spaces
    ]
    sizes = {
        "planes": [space.planes.height for space in spaces],
        "lines": [space.lines.height for space in spaces],
        "metadata": [space.metadata.height for space in spaces],
        "events": [len(space.events) for space in spaces],
    }
    bounds = {table: bounds_of(np.array(counts)) for table, counts in sizes.items()}
    for first, stop in _alike(layouts, bounds["events"]):
        own_bounds = {table: each[first : stop + 1] for table, each in bounds.items()}
        _Group(shard, hosts[first:stop], folders[first:stop], layouts[first], own_bounds).write()
    return list(map(_facts, hosts, layouts))


def _row_group_size(layouts: _Layouts) -> int:
    fitting = _ROW_GROUP_CELLS // (len(layouts["events"].columns) + 1)
    return min(max(fitting, _LEAST_GROUP_ROWS), _MOST_GROUP_ROWS)


def _alike(layouts: Sequence[_Layouts], event_bounds: Array) -> Iterator[tuple[int, int]]:
    """Cut the hosts into ranges that have the same columns. The events of several fit in one row group."""
    first = 0
    for key, own in enumerate(layouts[1:], 1):
        if own != layouts[first] or event_bounds[key + 1] - event_bounds[first] > _row_group_size(own):
            yield first, key
            first = key
    yield first, len(layouts)


@remembered
def _places(shard: Shard) -> pl.DataFrame:
    """The columns that an event takes from its line, with a row per line."""
    return layout.lines(shard).select("plane", "device", "line", "line_id", "line_kind")


@dataclass(frozen=True)
class _Group:
    """Consecutive hosts of a shard, whose tables are built as one."""

    shard: Shard
    hosts: Sequence[Host]
    folders: Sequence[Location]
    layouts: _Layouts
    bounds: dict[str, Array]  # per table, the shard's row at which each host starts, and the last one's end

    def write(self) -> None:
        space, rows = self.shard.space, self._rows("events")
        if len(self.hosts) > 1:
            parquet.write_slices(self.folders, "events", self._events(rows), self._counts("events"), _RISING)
        else:
            size = _row_group_size(self.layouts)
            firsts = range(rows.start, rows.stop, size) or [rows.start]
            batches = (self._events(slice(first, min(first + size, rows.stop))) for first in firsts)
            parquet.write_table(self.folders[0], "events", batches, _RISING)
        for table in ("planes", "metadata", "lines"):
            frame = getattr(space, table)[self._rows(table)]
            if table != "planes":
                frame = frame.with_columns(frame["plane"] - self._firsts("planes", self._counts(table)))
            if table != "lines":
                frame = frame.hstack(self._stat_columns(table, self._rows(table)))
            parquet.write_slices(self.folders, table, frame, self._counts(table))
        if any(each.others for each in self.layouts.values()):
            _write_by_host(self.folders, "other_stats", pl.concat(self._other_stats()))

    def _rows(self, table: str) -> slice:
        return slice(int(self.bounds[table][0]), int(self.bounds[table][-1]))

    def _counts(self, table: str) -> Array:
        return np.diff(self.bounds[table])

    def _firsts(self, table: str, counts: Array) -> Array:
        """Repeat each host's first row in a table. Less this, a row of the shard is a row of its own file."""
        return np.repeat(self.bounds[table][:-1].astype(np.uint32), counts)

    def _stat_columns(self, table: str, rows: slice) -> list[pl.Series]:
        return stats.columns(stats.by_owner(self.shard.space)[table], self.layouts[table], rows)

    def _events(self, rows: slice) -> pl.DataFrame:
        shard, space = self.shard, self.shard.space
        own, line = space.events.at(rows), layout.only_line(space, rows)
        counts = np.diff(self.bounds["events"].clip(rows.start, rows.stop))
        if line is None:
            places = _places(shard)[space.line_of(rows)].get_columns()
        else:
            places = [column.new_from_index(line, row_count(rows)) for column in _places(shard)]
        columns = {
            "run": _repeated([host.run for host in self.hosts], counts),
            "host": _repeated([host.name for host in self.hosts], counts),
            **{column.name: column for column in places},
            "name": event_data.names(shard, rows),
            "metadata_row": own.metadata - self._firsts("metadata", counts),
            "local_start_ps": layout.own_times(shard, rows)[0],
            "duration_ps": own.durations,
            "aggregated_count": nullable(own.offsets, own.aggregated),
        }
        return pl.DataFrame(columns).hstack(self._stat_columns("events", rows))

    def _other_stats(self) -> Iterator[pl.DataFrame]:
        for table, owned in stats.by_owner(self.shard.space).items():
            bounds = self.bounds[table].astype(np.uint32)
            for frame in stats.other_rows(table, owned, self.layouts[table], self._rows(table)):
                keys = np.searchsorted(bounds, frame["row"].to_numpy(), "right") - 1
                yield frame.with_columns(frame["row"] - bounds[keys], host_key=keys)


def _repeated(texts: Sequence[str], counts: Array) -> pl.Series:
    """A column that holds each text as many times as its count says."""
    column = pl.Series(texts)
    return pl.concat([column.new_from_index(row, count) for row, count in enumerate(counts)])


def _write_by_host(folders: Sequence[Location], table: str, frame: pl.DataFrame) -> None:
    """Write each row to the folder at its `host_key`."""
    if len(folders) > 1:
        frame = frame.sort("host_key", maintain_order=True)
    counts = np.bincount(frame["host_key"].to_numpy(), minlength=len(folders))
    parquet.write_slices(folders, table, frame.drop("host_key"), counts)


def _facts(host: Host, layouts: _Layouts) -> Facts:
    """What the manifest must keep to open the host again, and the values of `cache.FACTS`."""
    space = Shard.of(host).space
    return {name: fact(host) for name, fact in cache.FACTS.items()} | {
        "regular_stats": {table: each.regular for table, each in layouts.items()},
        "has_other_stats": any(each.others for each in layouts.values()),
        "declared_stats": space.declared_stats.rows(),
        "problems": list(map(astuple, space.problems)),
        "errors": space.errors,
        "warnings": space.warnings,
        "size": space.size,
    }


def _write_caches(shard: Shard, hosts: Sequence[Host], folders: Sequence[Location]) -> list[Facts]:
    """Write the files that follow from rules. `shard` has the hosts `_side_by_side`."""
    summed = pl.concat(totals.totals(shard, side, totals.TOTALS.names()) for side in SIDES)
    first_planes = layout.planes(shard).select(pl.col("plane_row").min().over("host_key")).to_series()
    summed = summed.with_columns(pl.col("plane_row") - first_planes.gather(summed["plane_row"]))
    runs = pl.Series([host.run for host in hosts])
    for table, frame in {"totals": summed, "steps": step_windows.to_cache(shard)}.items():
        keys = frame["run"].cast(pl.Int32)
        _write_by_host(folders, table, frame.with_columns(run=runs.gather(keys), host_key=keys))
    figures = pl.DataFrame([query(shard)[name] for query, schema in cache.FIGURES.items() for name in schema])
    return [
        {"overview": row | {"start_time_ns": host.start_time_ns}, "cache_version": cache_version()}
        for host, row in zip(hosts, figures.rows(named=True), strict=True)
    ]
