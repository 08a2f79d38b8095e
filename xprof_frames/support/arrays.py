"""Small bridges between NumPy, Arrow and Polars, and the threads that array work runs on."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import polars as pl

from xprof_frames.support import interrupts

Array = npt.NDArray[Any]
Rows = slice | Array  # a slice has both bounds and no step

INT64_MAX = 2**63 - 1
# Two times of this size still add up within 64 bits, with room for a host's shift.
TIME_MAX = 2**60
_LONG_RUN = 1 << 15  # rows. A frame in shorter pieces would be slow to query.
_FEW_STRINGS, _FEW_BYTES = 1 << 15, 1 << 23

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def schema(columns: Mapping[str, Any]) -> pl.Schema:
    """`pl.Schema`, for a mix of plain and nested types, which type checkers cannot unite."""
    return pl.Schema(columns)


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
    if len(counts) and np.array_equal(starts, starts[0] + bounds[:-1]):
        return np.arange(starts[0], starts[0] + bounds[-1])
    result = np.arange(bounds[-1])
    result += np.repeat(starts - bounds[:-1], counts)
    return result


def is_sorted(values: Array) -> bool:
    return bool(np.all(values[:-1] <= values[1:]))


def sort_order(*keys: Array) -> Array | None:
    """The stable order by these keys; None if the rows are in it already, as those of one line mostly are."""
    is_tied = np.ones(max(len(keys[0]) - 1, 0), bool)
    for key in keys:
        if np.any(is_tied & (key[1:] < key[:-1])):
            # NumPy's stable sort gains from stretches that are in order, and Polars' does not.
            return np.lexsort(keys[::-1])
        is_tied &= key[1:] == key[:-1]
    return None


def bins(edges: Array, values: Array) -> Array:
    """For each value, the last of these sorted edges that it has reached, or -1."""
    if len(values) < 8 * len(edges) or not is_sorted(values):
        return np.searchsorted(edges, values, "right") - 1
    # Events are mostly in order, and far more than the edges.
    counts = np.diff(np.searchsorted(values, edges), prepend=0, append=len(values))
    return np.repeat(np.arange(-1, len(edges)), counts)


def run_starts(*columns: Array) -> Array:
    """The rows that differ from the one before in any of these columns."""
    is_new = np.zeros(len(columns[0]), bool)
    is_new[:1] = True
    for column in columns:
        is_new[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(is_new)


def chunks(frame: pl.DataFrame) -> list[pl.DataFrame]:
    """The frame in the pieces that its first column is stored in. NumPy reads those without a copy."""
    if frame.height < _LONG_RUN:
        return [frame]
    bounds = bounds_of(np.array(frame.to_series().chunk_lengths())).tolist()
    return [frame.slice(first, stop - first) for first, stop in pairwise(bounds)]


def filtered(frame: pl.DataFrame, keep: Array) -> pl.DataFrame:
    """`frame.filter(keep)`, without a copy where the rows stay or go in long runs."""
    bounds = np.append(run_starts(keep), len(keep))
    if len(bounds) * _LONG_RUN > len(keep):
        return frame if keep.all() else frame.filter(pl.Series(keep)) if keep.any() else frame.clear()
    runs = [frame.slice(first, stop - first) for first, stop in pairwise(bounds.tolist()) if keep[first]]
    return pl.concat(runs, rechunk=False) if runs else frame.clear()


def flagged(frame: pl.DataFrame, column: str, flags: Array) -> pl.DataFrame:
    """The rows whose value in this column is the position of a true flag."""
    parts = (filtered(part, flags.take(part[column].to_numpy())) for part in chunks(frame))
    return pl.concat(parts, rechunk=False)


def nullable(values: Array, valid: Array) -> pl.Series:
    """Numbers as a Series that is null where `valid` is false."""
    if valid.all():
        return pl.Series(values)
    whole = pl.Series(values)
    return whole.zip_with(pl.Series(valid), pl.Series([None], dtype=whole.dtype))


def nulls(dtype: Any, count: int) -> pl.Series:
    return pl.Series([None], dtype=dtype).new_from_index(0, count)


def take(column: pl.Series, rows: Array) -> pl.Series:
    """Gather rows; -1 gives null."""
    if column.dtype in (pl.String, pl.Binary) and rows.min(initial=0) < 0:
        # A null index would hide the first value under each null, and an export to Arrow spells those out.
        return column.clone().append(nulls(column.dtype, 1)).rechunk()[np.where(rows < 0, len(column), rows)]
    return column[nullable(rows.astype(np.uint32, copy=False), rows >= 0)]


def take_frame(frame: pl.DataFrame, rows: Array) -> pl.DataFrame:
    return pl.DataFrame([take(column, rows) for column in frame])


def binary_array(data: Array, bounds: Array) -> Any:
    """An Arrow array of the byte strings that `bounds` cuts `data` into."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(np.ascontiguousarray(bounds, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def binary_series(data: Array, bounds: Array) -> pl.Series:
    """`binary_array` as a Series. Arrow spares the copy, which pays for its import only if there is much."""
    if "pyarrow" in sys.modules or len(bounds) > _FEW_STRINGS or len(data) > _FEW_BYTES:
        return pl.Series(binary_array(data, bounds))
    whole = data.tobytes()
    return pl.Series([whole[start:stop] for start, stop in pairwise(bounds.tolist())], dtype=pl.Binary)


def first_alike(frame: pl.DataFrame) -> Array:
    """Per row, the first row that has the same values."""
    return frame.with_row_index().select(pl.col("index").min().over(frame.columns)).to_series().to_numpy()


def number_distinct(*columns: Array) -> tuple[Array, Array]:
    """Number the distinct rows of integer columns, in order: each row's number, each number's first row."""
    count = len(columns[0])
    if not count:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    # Rows become keys into a table, as long as that is not much longer than the columns.
    most, keys, size = 4 * count + 1024, None, 1
    for column in columns:
        if column.strides == (0,) or (low := column.min()) == (high := column.max()):
            continue
        if (width := int(high) - int(low) + 1) > most:
            codes, width = _rank(column)
        else:
            codes = np.subtract(column, low, dtype=np.int64, casting="unsafe")
        if keys is not None and size * width > most:
            keys, size = _without_gaps(keys, size) if size <= most else _rank(keys)
        keys, size = codes if keys is None else keys * width + codes, size * width
    if keys is None:
        return np.zeros(count, np.int64), np.zeros(1, np.int64)
    keys, size = _without_gaps(keys, size) if size <= most else _rank(keys)
    first = np.full(size, count, np.uint32)
    np.minimum.at(first, keys, np.arange(count, dtype=np.uint32))
    return keys, first.astype(np.int64)


def _without_gaps(keys: Array, size: int) -> tuple[Array, int]:
    used = np.zeros(size, bool)
    used[keys] = True
    return (keys, size) if used.all() else ((np.cumsum(used) - 1).take(keys), int(used.sum()))


def _rank(column: Array) -> tuple[Array, int]:
    values = pl.Series(column)
    distinct = values.unique().sort()
    if len(distinct) > len(column) // 16:
        return np.unique(column, return_inverse=True)[1], len(distinct)
    ranks = values.replace_strict(distinct, np.arange(len(distinct)), return_dtype=pl.Int64)
    return ranks.to_numpy(), len(distinct)


def may_wrap(values: Array) -> bool:
    """Whether a sum of some of these values, none negative, could pass 64 bits."""
    return int(values.max(initial=0)) * len(values) > INT64_MAX and bool(values.sum(dtype=float) > 2.0**62)


def exact_sum(column: str | pl.Expr) -> pl.Expr:
    """A sum that stops at the largest Int64, where Polars' own would wrap."""
    values = pl.col(column) if isinstance(column, str) else column
    return saturate(values.cast(pl.Int128).sum())


def saturate(wide: pl.Expr) -> pl.Expr:
    return wide.clip(-INT64_MAX, INT64_MAX).cast(pl.Int64)


def in_threads(work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int = 0) -> list[_Result]:
    """`map` on as many threads as Polars uses, for work that releases the GIL."""
    threads = min(len(items), threads or pl.thread_pool_size())
    stop = threading.Event()
    work = interrupts.stoppable(work, stop)
    if threads < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        try:
            futures = [pool.submit(work, item) for item in items]
            return [interrupts.some_done([future])[0].result() for future in futures]
        finally:
            stop.set()
