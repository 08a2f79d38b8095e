"""Slices as Perfetto's protobuf trace format, encoded by the column."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from xprof_frames.formats import encode
from xprof_frames.formats.encode import Encoded
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import Array, number_distinct

# Field numbers of Trace, TracePacket, TrackDescriptor, TrackEvent and DebugAnnotation.
_PACKET = 1
_TIMESTAMP, _SEQUENCE, _EVENT, _DESCRIPTOR = 8, 10, 11, 60
_UUID, _TRACK_NAME, _PARENT, _SIBLING_MERGE_BEHAVIOR = 1, 2, 5, 15
_ANNOTATIONS, _TYPE, _TRACK, _NAME, _FLOW_IDS = 4, 9, 11, 23, 47
_UINT_VALUE, _INT_VALUE, _DOUBLE_VALUE, _TEXT_VALUE, _ANNOTATION_NAME = 3, 4, 5, 6, 10
_BEGIN, _END = 1, 2
_NEVER_MERGE = 2  # by default, Perfetto shows tracks of one name as one


def _packets(count: int, *parts: Encoded) -> Encoded:
    return encode.message(_PACKET, encode.number(_SEQUENCE, np.ones(count, np.uint8)), *parts)


def tracks(uuids: Array, names: pl.Series, parents: Array) -> Array:
    """Track descriptors. A parent of 0 is none."""
    descriptors = encode.message(
        _DESCRIPTOR,
        encode.number(_UUID, uuids),
        encode.text(_TRACK_NAME, names),
        encode.number(_PARENT, parents, parents > 0),
        encode.number(_SIBLING_MERGE_BEHAVIOR, np.full(len(uuids), _NEVER_MERGE, np.uint8)),
    )
    return encode.flat(_packets(len(uuids), descriptors))


def place(lines: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """The order in which to write slices, and in that order each one's lane: an extra track of its line."""
    placed = sweep.separate(lines, starts, ends)
    order = sweep.nesting_order(*placed)
    order = np.arange(len(starts)) if order is None else order
    lanes = sweep.lanes(placed[0][order], placed[1][order])
    if lanes.any():
        numbers, first = number_distinct(lines[order], lanes)
        # The lanes in use on a line are numbered without gaps, from 1 if none is the line itself.
        own_lines = lines[order][first]
        lowest = np.searchsorted(own_lines, own_lines)
        lanes = (np.arange(len(first)) - lowest + (lanes[first][lowest] > 0))[numbers]
        regrouped = np.argsort(numbers, kind="stable")
        order, lanes = order[regrouped], lanes[regrouped]
    return order, lanes


def _annotation(column: pl.Series) -> Encoded:
    if column.dtype == pl.String:
        value = encode.text(_TEXT_VALUE, column)
    elif column.dtype == pl.Float64:
        value = encode.fixed64(_DOUBLE_VALUE, column.to_numpy().view(np.uint64))
    else:
        value = encode.number(_UINT_VALUE if column.dtype == pl.UInt64 else _INT_VALUE, column.to_numpy())
    name = encode.gather(
        encode.text(_ANNOTATION_NAME, pl.Series([column.name])), np.zeros(len(column), np.uint8)
    )
    return encode.message(_ANNOTATIONS, name, value)


def annotations(columns: Sequence[pl.Series]) -> list[Encoded]:
    """Per row, its values that are not null. Only those are encoded, since most events have few stats."""
    if not (columns := [each for each in columns if each.count()]):
        return []
    owners = np.concatenate([each.is_not_null().arg_true().to_numpy() for each in columns])
    values = encode.concatenate([_annotation(each.drop_nulls()) for each in columns])
    order = np.argsort(owners, kind="stable")
    return [encode.grouped(encode.gather(values, order), owners, len(columns[0]))]


def flows(ids: Array, owners: Array, count: int) -> Encoded:
    return encode.grouped(encode.fixed64(_FLOW_IDS, ids), owners, count)


def packet_order(uuids: Array, starts: Array, ends: Array) -> Array:
    """The packets of slices in the order of `place`: its row to begin, and that plus the count to end.

    Perfetto counts nanoseconds. Packets stand in the order of the nesting, so slices that come to share a
    time still close correctly.
    """
    count = len(starts)
    depths = sweep.depths(sweep.parents(*sweep.separate(uuids - uuids.min(), starts, ends)))
    # A slice ends just before the next one that is no deeper begins.
    rows = np.arange(count)
    following = count - 1 - sweep.last_reaching(-depths[::-1], count - 2 - rows, -depths)
    order = np.empty(2 * count, np.int64)
    order[2 * rows - depths], order[2 * following - depths - 1] = rows, rows + count
    return order


def slices(uuids: Array, times: Array, begins: Array, names: pl.Series, extras: Sequence[Encoded]) -> Array:
    """Packets with times in picoseconds. `names` and `extras` are those of the packets that are `begins`."""

    def packets(kind: int, chosen: Array, *more: Encoded) -> Encoded:
        types = np.full(chosen.sum(), kind, np.uint8)
        event = encode.message(
            _EVENT, encode.number(_TYPE, types), encode.number(_TRACK, uuids[chosen]), *more
        )
        return _packets(len(types), encode.number(_TIMESTAMP, times[chosen] // 1000), event)

    both = [packets(_BEGIN, begins, encode.text(_NAME, names), *extras), packets(_END, ~begins)]
    order = np.where(begins, begins.cumsum(), begins.sum() + (~begins).cumsum()) - 1
    return encode.flat(encode.gather(encode.concatenate(both), order))
