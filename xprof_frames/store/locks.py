"""Locks on a store's folders, which end with their process. Buckets and Windows have none."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager

from xprof_frames.errors import FileError
from xprof_frames.files.locations import Location


@contextlib.contextmanager
def _locked(folder: Location, *, is_shared: bool = False, waits: bool = True) -> Iterator[bool]:
    """Lock the folder within the block, and give whether this system could."""
    with contextlib.ExitStack() as stack:
        is_held = False
        if not folder.filesystem:
            try:
                import fcntl

                os.makedirs(folder.path, exist_ok=True)
                handle = os.open(folder.path, os.O_RDONLY)
                stack.callback(os.close, handle)
                mode = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
                fcntl.flock(handle, mode if waits else mode | fcntl.LOCK_NB)
                is_held = True
            except BlockingIOError:
                root = os.path.dirname(folder.path)
                raise FileError(root, "a convert is running; try again when it ends") from None
            except (ImportError, OSError):  # Windows, or a file system without locks
                pass
        yield is_held


def committing(root: Location) -> AbstractContextManager[bool]:
    """Keep other converts from changing manifests meanwhile."""
    return _locked(root)


def converting(root: Location) -> AbstractContextManager[bool]:
    """Keep `deleting` out while a convert runs, since no manifest names its new parts yet."""
    return _locked(root / "runs", is_shared=True)


def deleting(root: Location) -> AbstractContextManager[bool]:
    """Raise a FileError if a convert runs, and make a new one wait."""
    return _locked(root / "runs", waits=False)
