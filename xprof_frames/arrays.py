"""Small bridges between NumPy, Arrow and Polars, and the threads that array work runs on."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

Array = npt.NDArray[Any]
Rows = slice | Array  # a slice has both bounds and no step

INT64_MAX = 2**63 - 1
# Two times of this size still add up within 64 bits, with room for a host's shift.
TIME_MAX = 2**60

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def row_numbers(rows: Rows) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def row_count(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def subset(rows: Rows, positions: Array) -> Array:
    """The rows at these positions within `rows`."""
    return np.asarray(positions + rows.start if isinstance(rows, slice) else rows[positions])


def bounds_of(counts: Array) -> Array:
    """Where each of some consecutive runs starts, and where the last one ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=bounds[1:])
    return bounds


def ranges(starts: Array, counts: Array) -> Array:
    """`arange(start, start + count)` for each pair, end to end."""
    bounds = bounds_of(counts)
    return np.asarray(np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], counts))


def nullable(values: Array, valid: Array) -> pl.Series:
    """Numbers as a Series that is null where `valid` is false."""
    if valid.all():
        return pl.Series(values)
    buffers = [
        pa.py_buffer(np.packbits(valid, bitorder="little")),
        pa.py_buffer(np.ascontiguousarray(values)),
    ]
    return pl.Series(pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers))


def take(column: pl.Series, rows: Array) -> pl.Series:
    """Gather rows; -1 gives null."""
    return column.gather(nullable(rows.astype(np.uint32, copy=False), rows >= 0))


def take_frame(frame: pl.DataFrame, rows: Array) -> pl.DataFrame:
    """Gather rows; -1 gives nulls."""
    return frame.select(pl.all().gather(nullable(rows.astype(np.uint32, copy=False), rows >= 0)))


def as_rows(column: pl.Series) -> Array:
    """Row numbers that may be null, as `take` wants them."""
    return column.cast(pl.Int64).fill_null(-1).to_numpy()


def binary_array(data: Array, bounds: Array) -> Any:
    """An Arrow array of the byte strings that `bounds` cuts `data` into."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(bounds, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def number_distinct(*columns: Array) -> tuple[Array, Array]:
    """Number the distinct rows of integer columns: each row's number, and each number's first row."""
    count = len(columns[0])
    numbers = np.zeros(count, np.int64)
    if not count:
        return numbers, numbers
    size = 1
    for column in columns:
        low, width = column.min(), int(column.max()) - int(column.min()) + 1
        if width * size > 4 * count + 1024:
            numbers, size = _compact(numbers, size)
        if width > 4 * count + 1024:
            codes, width = _rank(column)
        else:
            codes = (column - low).astype(np.int64, copy=False)
        numbers, size = numbers * width + codes if size > 1 else codes, size * width
    numbers, size = _compact(numbers, size)
    first = np.empty(size, np.int64)
    first[numbers[::-1]] = np.arange(count - 1, -1, -1)
    return numbers, first


def _rank(column: Array) -> tuple[Array, int]:
    distinct, ranks = np.unique(column, return_inverse=True)
    return ranks, len(distinct)


def _compact(numbers: Array, size: int) -> tuple[Array, int]:
    if size > 4 * len(numbers) + 1024:
        return _rank(numbers)
    used = np.zeros(size, bool)
    used[numbers] = True
    return (np.cumsum(used) - 1)[numbers], int(used.sum())


def exact_sum(column: str | pl.Expr) -> pl.Expr:
    """A sum that stops at the largest Int64, where Polars' own would wrap."""
    values = pl.col(column) if isinstance(column, str) else column
    return saturate(values.cast(pl.Int128).sum())


def saturate(wide: pl.Expr) -> pl.Expr:
    return wide.clip(-INT64_MAX, INT64_MAX).cast(pl.Int64)


def in_threads(work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int = 0) -> list[_Result]:
    """`map` on as many threads as Polars uses, for work that releases the GIL."""
    threads = min(len(items), threads or pl.thread_pool_size())
    if threads < 2:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
