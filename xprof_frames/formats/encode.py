"""Protobuf encoding by the column: each function gives one Arrow byte string per row."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from xprof_frames.formats import wire
from xprof_frames.support.arrays import Array, binary_array, bounds_of

Encoded = Any  # a pyarrow LargeBinaryArray without nulls
_NOTHING = binary_array(np.empty(0, np.uint8), np.zeros(2, np.int64))[0]


def _rows(matrix: Array, sizes: Array) -> Encoded:
    """The first `size` bytes of each row."""
    if len(sizes) and sizes.min() == matrix.shape[1]:
        return binary_array(matrix.ravel(), np.arange(len(sizes) + 1) * matrix.shape[1])
    keep = np.tri(matrix.shape[1] + 1, matrix.shape[1], -1, dtype=bool)
    return binary_array(matrix[keep.take(sizes, axis=0)], bounds_of(sizes))


def _varints(tag: bytes, values: Array, present: Array | None) -> Encoded:
    """The tag and each value, in a matrix of seven bits per column. A row that is not `present` is empty."""
    rest = values.astype(np.uint64)
    if present is not None:
        rest *= present
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    matrix = np.empty((len(rest), len(tag) + width), np.uint8)
    matrix[:, : len(tag)] = np.frombuffer(tag, np.uint8)
    sizes = np.full(len(rest), len(tag) + 1, np.uint8)
    for position in range(len(tag), matrix.shape[1]):
        goes_on = (rest > 0x7F).view(np.uint8)
        matrix[:, position] = rest.astype(np.uint8) | goes_on * np.uint8(0x80)
        sizes += goes_on
        rest >>= np.uint64(7)
    return _rows(matrix, sizes if present is None else sizes * present)


def number(field: int, values: Array, present: Array | None = None) -> Encoded:
    return _varints(wire.varint(field << 3 | wire.VARINT), values, present)


def fixed64(field: int, bits: Array, present: Array | None = None) -> Encoded:
    tag = wire.varint(field << 3 | wire.FIXED64)
    matrix = np.empty((len(bits), len(tag) + 8), np.uint8)
    matrix[:, : len(tag)] = np.frombuffer(tag, np.uint8)
    matrix[:, len(tag) :] = bits.astype("<u8").view(np.uint8).reshape(-1, 8)
    sizes = np.full(len(bits), matrix.shape[1])
    return _rows(matrix, sizes if present is None else sizes * present)


def message(field: int, *parts: Encoded, present: Array | None = None) -> Encoded:
    """The parts of each row, wrapped as one field. Rows that are not present must be empty."""
    sizes = sum(map(sizes_of, parts), np.zeros(len(parts[0]), np.int64))
    return join(_varints(wire.varint(field << 3 | wire.BYTES), sizes, present), *parts)


def text(field: int, values: pl.Series) -> Encoded:
    """Strings or bytes; null leaves the field out."""
    content = values.cast(pl.Binary).fill_null(b"").rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    return message(field, content, present=values.is_not_null().to_numpy())


def join(*parts: Encoded) -> Encoded:
    filled = [part for part in parts if len(flat(part))] or parts[:1]
    return pc.binary_join_element_wise(*filled, _NOTHING) if len(filled) > 1 else filled[0]


def _bounds(values: Encoded) -> Array:
    if not len(values):
        return np.zeros(1, np.int64)
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)


def sizes_of(values: Encoded) -> Array:
    return np.diff(_bounds(values))


def flat(values: Encoded) -> Array:
    """All rows end to end, without a copy."""
    bounds = _bounds(values)
    if bounds[0] == bounds[-1]:
        return np.empty(0, np.uint8)
    return np.frombuffer(values.buffers()[2], np.uint8)[bounds[0] : bounds[-1]]


def grouped(values: Encoded, owners: Array, count: int) -> Encoded:
    """Per owner, its rows end to end. The rows must be in order of their owners."""
    bounds = _bounds(values)
    return binary_array(flat(values), bounds[bounds_of(np.bincount(owners, minlength=count))] - bounds[0])


def gather(values: Encoded, rows: Array) -> Encoded:
    return values.take(pl.Series(rows).to_arrow())


def concatenate(parts: list[Encoded]) -> Encoded:
    return pa.concat_arrays(parts)
