"""A regular file on this machine, read in pieces, with an error if it changes meanwhile.

It is never mapped or locked: a mapped file that is cut kills the process, and a lock holds writers back.
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xprof_frames.support.arrays import in_threads

CHANGED = "changed while it was read; read it again once it is written whole"
_LARGE_BYTES = 16 << 20  # below this, a copy costs next to nothing
_TICK_NS = 10_000_000  # the step of the clock that stamps files


@dataclass(frozen=True)
class LargeFile:
    descriptor: int
    size: int

    def fill(self, part: memoryview, start: int) -> None:
        while len(part):
            count = os.preadv(self.descriptor, [part], start)
            if not count:
                raise OSError(CHANGED)
            part, start = part[count:], start + count

    def read(self, most: int | None = None) -> memoryview:
        """A copy of the content, or of its first bytes."""
        data = np.empty(min(self.size, most or self.size), np.uint8).data
        in_threads(lambda at: self.fill(data[at : at + _LARGE_BYTES], at), range(0, len(data), _LARGE_BYTES))
        return data


@contextlib.contextmanager
def opened(path: str) -> Iterator[LargeFile | memoryview]:
    """A large file to read from within the block, or the content of any other."""
    with open(path, "rb") as file:
        before = os.fstat(file.fileno())
        if not stat.S_ISREG(before.st_mode):
            yield memoryview(file.read())
        elif before.st_size < _LARGE_BYTES or not hasattr(os, "preadv"):
            content = memoryview(file.read())
            _check_unchanged(before, os.fstat(file.fileno()))
            yield content
        else:
            if 0 <= (age := time.time_ns() - before.st_ctime_ns) < _TICK_NS:
                time.sleep((_TICK_NS - age) / 1e9)  # a further write in this tick would leave no trace
            try:
                yield LargeFile(file.fileno(), before.st_size)
            except Exception:
                _check_unchanged(before, os.fstat(file.fileno()))  # a change explains any other error
                raise
            _check_unchanged(before, os.fstat(file.fileno()))


def _check_unchanged(before: os.stat_result, after: os.stat_result) -> None:
    is_written = (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns)
    # A writer can set mtime back, but not ctime. That also moves when the file is deleted or replaced,
    # which leaves what is open as it was.
    is_touched = before.st_ctime_ns != after.st_ctime_ns and before.st_nlink == after.st_nlink
    if is_written or is_touched:
        raise OSError(CHANGED)
