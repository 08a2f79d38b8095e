"""Cutting a long line into pieces that threads can scan. A GPU's trace is often one line.

Any stretch of a message's fields is a message. Where a field starts is guessed here, and proved by the
scan: a piece that starts at a field is well-formed only if it ends at one.
"""

import re
from collections.abc import Callable

import numpy as np

from xprof_frames.support.arrays import Array

# A tag, a length, and a metadata id. An event's stats look the same, but lead on to the next event.
_EVENT = re.compile(rb"\x22([\x02-\x7f]|[\x80-\xff][\x01-\x7f])(?=\x08)")
_WINDOW_BYTES, _EVENTS_IN_A_ROW = 1 << 16, 64


def _event_start(window: bytes) -> int | None:
    for candidate in _EVENT.finditer(window):
        event: re.Match[bytes] | None = candidate
        for _ in range(_EVENTS_IN_A_ROW):
            if event:
                length = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(event[1]))
                event = _EVENT.match(window, event.end() + length)
        if event:
            return event.start()
    return None


def cut(lines: Array, size: int, read: Callable[[int, int], bytes]) -> tuple[Array, Array]:
    """The spans of pieces of about this size, and each one's line. `read` takes a start and a size."""
    bounds = {}
    for row in np.flatnonzero(lines[:, 2] - lines[:, 1] >= 2 * size).tolist():
        first, end = lines[row, 1:3].tolist()
        places = range(first + size, end - size + 1, size)
        starts = ((at, _event_start(read(at, min(_WINDOW_BYTES, size)))) for at in places)
        bounds[row] = [first, *(at + ahead for at, ahead in starts if ahead is not None), end]
    counts = np.ones(len(lines), np.int64)
    counts[list(bounds)] = [len(each) - 1 for each in bounds.values()]
    owners = np.repeat(np.arange(len(lines)), counts)
    pieces = lines[owners]
    for row, each in bounds.items():
        pieces[owners == row, 1:3] = np.column_stack([each[:-1], each[1:]])
    return pieces, owners


def joined(headers: Array, owners: Array) -> Array:
    """The headers of whole lines: the events of all pieces, and each other field's last value."""
    firsts, rows = np.flatnonzero(np.diff(owners, prepend=-1)), np.arange(len(owners))[:, None]
    is_set = headers[:, [0, 1, 2, 3, 4, 6, 6, 8, 8]] != 0  # A name is a start and a length.
    whole = np.take_along_axis(
        headers, np.maximum.reduceat(np.where(is_set, rows, firsts[owners, None]), firsts), 0
    )
    whole[:, 0] = np.add.reduceat(headers[:, 0], firsts)
    return whole
