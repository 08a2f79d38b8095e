"""The fast reader: drives the C scanner on threads, and resolves the ids that it reports."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from xprof_frames.formats import _native, reshape, wire
from xprof_frames.formats.decoding import (
    MalformedError,
    TextDecoder,
    check_counts,
    check_names,
    check_stat_names,
    declared_stats,
    find_ids,
    stat_name,
)
from xprof_frames.formats.scanning import line_pieces
from xprof_frames.formats.scanning.stat_arrays import SLOT, StatArrays
from xprof_frames.formats.space import METADATA, Events, Kind, Space, Stats
from xprof_frames.support.arrays import Array, binary_series, bounds_of, first_alike, in_threads, nulls, take
from xprof_frames.support.errors import BadDataError
from xprof_frames.support.limits import Limits
from xprof_frames.support.local import LargeFile

# native/scan.h gives the meaning of these numbers, and of the columns of each table.
_PLANES, _LINES, _EVENT_METADATA = range(3)
_HEADER_WIDTH = {_PLANES: 4, _LINES: 9, _EVENT_METADATA: 7}
_METADATA_SYMBOL = 1
_SYMBOL_WIDTH = 6
_TASK_BYTES = 4 << 20
_PIECE_BYTES = 128 << 10  # stays in a core's cache between the read and the scan

_Data = memoryview | tuple[int, int, int]


def scan(data: memoryview, limits: Limits) -> Space:
    try:
        return _Scanner(data, limits).space()
    except ValueError as error:
        raise MalformedError(str(error)) from None


def scan_file(file: LargeFile, limits: Limits) -> Space | None:
    """Scan a file without copying its lines, which are most of it. None if it is not a plain XSpace."""
    pieces = file.descriptor, file.size, _PIECE_BYTES
    try:
        planes, lines = (_table(each, 4) for each in _native.find_lines(pieces))
        check_counts(limits, lines=max(len(lines), len(planes)))
        return _Scanner(_without_lines(file, planes, lines), limits, (pieces, lines)).space()
    except ValueError:
        return None


def _without_lines(file: LargeFile, planes: Array, lines: Array) -> memoryview:
    """The XSpace of the file, with no line in any plane."""
    parts: list[bytes | range] = []  # new headers, and stretches of the file
    position = 0
    lines_of_planes = np.split(lines, np.searchsorted(lines[:, 0], planes[1:, 0]))
    for (_, body, end, start), own in zip(planes.tolist(), lines_of_planes, strict=False):
        starts, ends = np.append(body, own[:, 2]), np.append(own[:, 3], end)
        kept = list(map(range, starts[starts < ends], ends[starts < ends]))
        parts += [range(position, start), wire.header(1, sum(map(len, kept))), *kept]
        position = end
    parts.append(range(position, file.size))
    bounds = bounds_of(np.array(list(map(len, parts))))
    data = np.empty(bounds[-1], np.uint8).data
    for part, (first, stop) in zip(parts, pairwise(bounds), strict=True):
        if isinstance(part, range):
            file.fill(data[first:stop], part.start)
        else:
            data[first:stop] = part
    return data


def scan_together(files: Sequence[memoryview], limits: Limits) -> list[Space] | None:
    """Several files in one scan, which saves its fixed cost: XSpaces end to end are an XSpace.

    None if any has a flaw, since that must be traced to its file.
    """
    try:
        outlines = [_native.outline(each) for each in files]
        whole = scan(memoryview(b"".join(files)), limits)
        check_names(whole, limits)
    except (ValueError, BadDataError):
        return None
    if whole.problems or whole.metadata["is_missing"].any():
        return None
    parts = reshape.split(whole, [len(_table(each[0], 4)) for each in outlines])
    notes = (
        _notes(data, _table(each[4], 3), TextDecoder(limits))
        for data, each in zip(files, outlines, strict=True)
    )
    return [replace(part, **texts) for part, texts in zip(parts, notes, strict=True)]


def _notes(data: memoryview, spans: Array, decoder: TextDecoder) -> dict[str, Any]:
    texts = [(field, decoder.text(bytes(data[start : start + size]))) for field, start, size in spans]
    fields = {"errors": 2, "warnings": 3, "hostnames": 4}
    return {name: tuple(text for field, text in texts if field == number) for name, number in fields.items()}


def _table(cells: bytes, width: int) -> Array:
    return np.frombuffer(cells, np.int64).reshape(-1, width)


def _last_per_id(planes: Array, ids: Array) -> Array:
    """Rows in order of plane and id. Of two with one id the last wins, as in a protobuf map."""
    order = np.lexsort((ids, planes))
    planes, ids = planes[order], ids[order]
    is_last = np.append((planes[1:] != planes[:-1]) | (ids[1:] != ids[:-1]), True)
    return np.asarray(order[is_last[: len(order)]])


def _blobs(data: _Data, spans: Array) -> pl.Series:
    """The bytes of each (start, length) span, copied so that nothing points into the file afterwards."""
    bounds = bounds_of(spans[:, 1])
    copied = np.empty(bounds[-1], np.uint8)
    cuts = np.searchsorted(bounds, np.arange(0, bounds[-1], 4 * _TASK_BYTES))
    in_threads(
        lambda rows: _native.gather(
            data, np.ascontiguousarray(spans[slice(*rows)]), copied[bounds[rows[0]] :]
        ),
        list(pairwise([*cuts, len(spans)])),
    )
    return binary_series(copied, bounds)


@dataclass
class _Section:
    """The planes, the lines or the metadata entries, scanned."""

    headers: Array
    children: Array
    stats: Stats
    events: Events
    missing_metadata: Array


class _Scanner:
    def __init__(
        self, data: memoryview, limits: Limits, lines_apart: tuple[_Data, Array] | None = None
    ) -> None:
        """`lines_apart` is the file and the spans of the lines in it, where `data` leaves them out."""
        self.data, self.limits, self.decoder = data, limits, TextDecoder(limits)
        planes, lines, entries, stat_metadata, notes = _native.outline(data)
        self.planes, self.notes = _table(planes, 4), _table(notes, 3)
        self.line_data, self.lines = lines_apart or (data, _table(lines, 4))

        check_counts(limits, lines=max(len(self.lines), len(self.planes)))

        every_entry = _table(entries, 4)
        self.entries = every_entry[_last_per_id(every_entry[:, 0], every_entry[:, 3])]
        if len(self.entries) < len(every_entry):
            _native.scan(data, _EVENT_METADATA, every_entry)  # replaced entries must be well-formed too

        named = _table(stat_metadata, 6)
        self.stat_metadata = named[_last_per_id(named[:, 0], named[:, 1])]
        self.stat_ids = (self.stat_metadata[:, 0], self.stat_metadata[:, 1])
        self.stat_names = self.decoder.column(_blobs(data, self.stat_metadata[:, 2:4]))
        self.names_in_use: set[str] = set()

    def space(self) -> Space:
        planes = self.section(_PLANES, self.planes)
        entries = self.section(_EVENT_METADATA, self.entries)
        lines = self.scanned_lines()
        numbers = ["events", "id", "display_id", "timestamp_ns", "duration_ps"]
        notes = _notes(self.data, self.notes, self.decoder)
        stat_metadata = {
            "plane": self.stat_ids[0],
            "name": self.present(self.stat_names, self.stat_metadata[:, 3]),
            "description": self.names(self.data, self.stat_metadata[:, 4:6]),
        }
        return Space(
            planes=pl.DataFrame(
                {"id": planes.headers[:, 1], "name": self.names(self.data, planes.headers[:, 2:4])}
            ),
            lines=pl.DataFrame(
                {
                    "plane": self.lines[:, 0],
                    **dict(zip(numbers, lines.headers.T, strict=False)),
                    "name": self.names(self.line_data, lines.headers[:, 5:7]),
                    "display_name": self.names(self.line_data, lines.headers[:, 7:9]),
                }
            ),
            metadata=self.metadata(entries, lines.missing_metadata),
            events=lines.events,
            plane_stats=planes.stats,
            metadata_stats=entries.stats,
            event_stats=lines.stats,
            declared_stats=declared_stats(pl.DataFrame(stat_metadata)),
            **notes,
            problems=self.decoder.problems(),
        )

    def scanned_lines(self) -> _Section:
        size = max(
            _TASK_BYTES, int((self.lines[:, 2] - self.lines[:, 1]).sum()) // (4 * pl.thread_pool_size())
        )
        pieces, owners = line_pieces.cut(
            self.lines, size, lambda *span: _blobs(self.line_data, np.array([span]))[0]
        )
        if len(pieces) > len(self.lines):
            with contextlib.suppress(ValueError):  # A cut was no field's start, or the line is damaged.
                scanned = self.section(_LINES, pieces)
                return replace(scanned, headers=line_pieces.joined(scanned.headers, owners))
        return self.section(_LINES, self.lines)

    def metadata(self, entries: _Section, missing: Array) -> pl.DataFrame:
        count = len(self.entries)
        child_ids = nulls(METADATA["child_ids"], count)
        if len(entries.children):
            children = pl.DataFrame(entries.children, schema=["owner", "id"], orient="row")
            lists = children.group_by("owner", maintain_order=True).agg("id")
            rows = np.full(count, -1)
            rows[lists["owner"].to_numpy()] = np.arange(lists.height)
            child_ids = take(lists["id"], rows)
        frame = pl.DataFrame(
            {
                "plane": self.entries[:, 0],
                "id": self.entries[:, 3],
                "name": self.names(self.data, entries.headers[:, 1:3]),
                "display_name": self.names(self.data, entries.headers[:, 3:5]),
                "payload": self.present(_blobs(self.data, entries.headers[:, 5:7]), entries.headers[:, 6]),
                "child_ids": child_ids,
                "is_missing": np.zeros(count, bool),
            }
        )
        if not len(missing):
            return frame
        stand_ins = pl.DataFrame({"plane": missing[:, 0], "id": missing[:, 1], "is_missing": True})
        return pl.concat([frame, stand_ins], how="diagonal", rechunk=True)

    def names(self, data: _Data, spans: Array) -> pl.Series:
        return self.present(self.decoder.column(_blobs(data, spans)), spans[:, 1])

    @staticmethod
    def present(values: pl.Series, lengths: Array) -> pl.Series:
        if lengths.all():
            return values
        return take(values, np.where(lengths > 0, np.arange(len(values)), -1))

    def section(self, section: int, spans: Array) -> _Section:
        data = self.line_data if section == _LINES else self.data
        sizes = bounds_of(spans[:, 2] - spans[:, 1])
        task_bytes = max(_TASK_BYTES, int(sizes[-1]) // (4 * pl.thread_pool_size()))
        tasks = np.split(spans, np.flatnonzero(np.diff((sizes[:-1] + sizes[1:]) // (2 * task_bytes))) + 1)

        counted = in_threads(lambda task: _native.scan(data, section, task), tasks)
        headers = [_table(result[0], _HEADER_WIDTH[section]) for result in counted]
        slots = [np.frombuffer(result[2], SLOT) for result in counted]
        owner_bounds = bounds_of(np.array([each[:, 0].sum() for each in headers]))
        check_counts(self.limits, events=int(owner_bounds[-1]) if section == _LINES else 0)
        values = StatArrays(slots, self.names_of(np.concatenate(slots)))
        events = Events.allocate(int(owner_bounds[-1]) if section == _LINES else 0)
        parts = [events.at(slice(*pair)) for pair in pairwise(owner_bounds)]

        def fill(task: int) -> tuple[bytes, ...]:
            columns = values.columns(task)
            out = parts[task].arrays, values.arrays, values.column_of_slot[task], columns
            result = _native.scan(data, section, tasks[task], *out, int(owner_bounds[task]))
            if result[0] != counted[task][0] or np.any(columns["next"] != columns["end"]):
                raise ValueError("the bytes changed while they were read")
            return result

        filled = in_threads(fill, range(len(tasks)))
        symbols = [_table(result[3], _SYMBOL_WIDTH) for result in filled]
        meanings, texts, blobs, missing = self.resolve(data, symbols)
        meaning_of = np.split(meanings, bounds_of(np.array([len(each) for each in symbols]))[1:-1])

        def translate(task: int) -> None:
            metadata = parts[task].metadata
            _native.look_up(meaning_of[task].astype(np.uint32), metadata, metadata)
            values.translate_symbols(task, meaning_of[task])

        in_threads(translate, range(len(tasks)))
        children = np.concatenate([_table(result[1], 2) for result in filled])
        return _Section(np.concatenate(headers), children, values.stats(texts, blobs), events, missing)

    def names_of(self, slots: Array) -> list[str]:
        stored = take(self.stat_names, find_ids(self.stat_ids, (slots["plane"], slots["id"])))
        names = list(map(stat_name, stored.to_list(), slots["id"].tolist()))
        self.names_in_use.update(names)
        check_stat_names(self.names_in_use, self.limits)
        return names

    def resolve(self, data: _Data, of_tasks: list[Array]) -> tuple[Array, pl.Series, pl.Series, Array]:
        """Find what each symbol means: a row of the metadata, of the texts or of the blobs.

        Gives those rows, the texts, the blobs, and the (plane, id) of metadata that the file does not define.
        """
        symbols = np.concatenate(of_tasks)
        meanings = np.zeros(len(symbols), np.int64)
        ids, strings, references, packed, binary = (
            np.flatnonzero(symbols[:, 0] == kind)
            for kind in (_METADATA_SYMBOL, Kind.STR, Kind.REF, Kind.COMPRESSED_STR, Kind.BYTES)
        )
        missing = np.empty((0, 2), np.int64)
        if len(ids):
            meanings[ids] = find_ids((self.entries[:, 0], self.entries[:, 3]), symbols[ids, 1:3].T)
            if len(undefined := ids[meanings[ids] < 0]):
                missing, rows = np.unique(symbols[undefined, 1:3], axis=0, return_inverse=True)
                meanings[undefined] = len(self.entries) + rows.ravel()

        texts = [self.decoder.column(_blobs(data, symbols[strings, 1:3]))]
        if len(references):
            texts.append(take(self.stat_names, find_ids(self.stat_ids, symbols[references, 1:3].T)))
        if len(packed):
            texts.append(
                pl.Series(list(map(self.decoder.unpack, _blobs(data, symbols[packed, 1:3]))), dtype=pl.String)
            )
        pool = pl.concat(texts, rechunk=True)
        # A text gets one number whichever tasks met it, or else each piece of a line would have its own ops.
        numbers = first_alike(pool.to_frame("text")) if len(of_tasks) > 1 else np.arange(len(pool))
        meanings[np.concatenate([strings, references, packed])] = numbers
        meanings[binary] = np.arange(len(binary))
        return meanings, pool, _blobs(data, symbols[binary, 1:3]), missing
