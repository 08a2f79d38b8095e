"""Locks on a store. They are on regular files that are open for writing, since NFS shares no others."""

import contextlib
import os
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager

from xprof_frames.files.locations import Location
from xprof_frames.support.errors import FileError

FOLDER = ".locks"
_MOST_WAIT_SECONDS = 60
_STALE_NS = 15 * 60 * 10**9  # A commit takes seconds, so an older claim is that of a convert that was killed.


@contextlib.contextmanager
def _locked(root: Location, name: str, *, is_shared: bool = False, waits: bool = True) -> Iterator[bool]:
    """Hold the lock within the block, and give whether this system could. Buckets and Windows cannot."""
    with contextlib.ExitStack() as stack:
        is_held = False
        if not root.filesystem:
            try:
                import fcntl

                os.makedirs((root / FOLDER).path, exist_ok=True)
                handle = os.open((root / FOLDER / name).path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, handle)
                mode = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
                fcntl.flock(handle, mode if waits else mode | fcntl.LOCK_NB)
                is_held = True
            except BlockingIOError:
                raise FileError(root, "a convert is running; try again when it ends") from None
            except (ImportError, OSError):
                pass
        yield is_held


def _rivals(root: Location, own: Location) -> list[Location]:
    """The live claims of others. Ages are by the storage's own clock."""
    claims = (each for each in (root / FOLDER).files() if each.path.endswith(".claim"))
    live, now = [], own.modified_ns()
    for claim in (each for each in claims if each.parts[-1] != own.parts[-1]):
        with contextlib.suppress(FileError):  # it was withdrawn meanwhile
            if now and now - (claim.modified_ns() or now) > _STALE_NS:
                claim.delete()
            else:
                live.append(claim)
    return live


@contextlib.contextmanager
def _claimed(root: Location) -> Iterator[None]:
    """A lock for storage that has none: write a claim, and go on only if a listing then shows no other.

    Of two that claim at once, at least one sees the other and steps back.
    """
    own, deadline = root / f"{FOLDER}/{uuid.uuid4().hex}.claim", time.monotonic() + _MOST_WAIT_SECONDS
    try:
        own.write(b"")
        while rivals := _rivals(root, own):
            own.delete()
            if time.monotonic() > deadline:
                raise FileError(rivals[0], "another convert is committing; if none runs, delete this file")
            time.sleep(random.uniform(0.05, 1))
            own.write(b"")
        yield
    finally:
        own.delete()


@contextlib.contextmanager
def committing(root: Location) -> Iterator[None]:
    """Keep other converts from changing manifests meanwhile."""
    with _locked(root, "commit") as is_held, contextlib.nullcontext() if is_held else _claimed(root):
        yield


def converting(root: Location) -> AbstractContextManager[bool]:
    """Keep `deleting` out while a convert runs, since no manifest names its new parts yet."""
    return _locked(root, "convert", is_shared=True)


def deleting(root: Location) -> AbstractContextManager[bool]:
    """Raise a FileError if a convert runs, and make a new one wait."""
    return _locked(root, "convert", waits=False)
