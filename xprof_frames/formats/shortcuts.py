"""Single passes of C for the usual cases of work on events. Each caller has a general way behind it."""

from collections.abc import Iterable, Sequence

import numpy as np

from xprof_frames.formats import _native
from xprof_frames.support.arrays import INT64_MAX, Array

_DECLINED, _FLAT, _NESTED = range(3)  # native/nest.h
_TALLY = np.dtype(  # native/tally.h
    [(name, np.int64) for name in ("count", "time", "self_time", "least_time")] + [("all_bits", np.uint64)]
)


def self_times(starts: Array, durations: Array) -> Array | None:
    """The self times of intervals as a line usually holds them, in nesting order; else None."""
    starts, durations = (np.ascontiguousarray(each, np.int64) for each in (starts, durations))
    out = np.empty_like(durations)
    return {_DECLINED: None, _FLAT: durations, _NESTED: out}[_native.self_times(starts, durations, out)]


def parents(starts: Array, ends: Array) -> Array | None:
    """What `sweep.parents` gives for intervals in nesting order; else None."""
    starts, ends = (np.ascontiguousarray(each, np.int64) for each in (starts, ends))
    out = np.empty_like(starts)
    return out if _native.parents(starts, ends, out) == _NESTED else None


def number_rows(rows: Array, size: int) -> tuple[Array, Array]:
    """What `arrays.number_distinct` gives for rows of a table of this size, with the numbers as uint32."""
    rows = np.ascontiguousarray(rows, np.uint32)
    first = np.full(size, len(rows), np.uint32)
    _native.first_uses(first, rows)
    used = first < len(rows)
    numbers = np.empty_like(rows)
    _native.look_up(np.cumsum(used, dtype=np.uint32) - used, rows, numbers)
    return numbers, first[used].astype(np.int64)


def tally_times(pieces: Iterable[Sequence[Array]], size: int) -> Array | None:
    """The `count`, `time`, `self_time` and `least_time` of each row of a table of this size.

    A piece is rows, times and self times. None if a time is negative, or if a sum could pass 64 bits.
    """
    tallies = np.zeros(size, _TALLY)
    for rows, *times in pieces:
        _native.add_times(
            tallies,
            np.ascontiguousarray(rows, np.uint32),
            *(np.ascontiguousarray(each, np.int64) for each in times),
        )
    is_exact = int(tallies["all_bits"].max(initial=0)) * int(tallies["count"].max(initial=0)) <= INT64_MAX
    return tallies if is_exact else None
