"""Stopping soon after Ctrl-C, and leaving no half-written file.

Python tells only the main thread of a signal, and only between its steps. Once Polars is imported, a wait
without a timeout is one such step. So waits here have timeouts, and other threads look at a flag.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextvars import ContextVar
from typing import Any, BinaryIO, NoReturn, TypeVar

INTERRUPTED = 130  # the exit status that shells use
_WAIT_SECONDS = 0.1

_Result = TypeVar("_Result")
_flags: ContextVar[tuple[threading.Event, ...]] = ContextVar("flags", default=())
_unfinished: set[str] = set()  # the temporary files that are being written
_unfinished_lock = threading.Lock()


def some_done(futures: Collection[Future[Any]]) -> list[Future[Any]]:
    """Wait until at least one future is done, and give those that are."""
    while not (done := [future for future in futures if future.done()]):
        wait(futures, _WAIT_SECONDS, FIRST_COMPLETED)
    return done


def stoppable(work: Callable[..., _Result], stop: threading.Event) -> Callable[..., _Result]:
    """Wrap `work` for another thread. There, `check` raises once `stop` is set or this thread is stopped."""
    flags = (*_flags.get(), stop)

    def run(*arguments: Any) -> _Result:
        token = _flags.set(flags)
        try:
            check()
            return work(*arguments)
        finally:
            _flags.reset(token)

    return run


def check() -> None:
    """Call this between the steps of long work, so that it ends when nobody waits for it."""
    if any(flag.is_set() for flag in _flags.get()):
        raise CancelledError


@contextlib.contextmanager
def replacing(target: str, temporary: str) -> Iterator[BinaryIO]:
    """A temporary file that becomes the target if all goes well, and else is deleted, even by `leave`."""
    try:
        with contextlib.ExitStack() as stack:
            with _unfinished_lock:
                _unfinished.add(temporary)
                file = stack.enter_context(open(temporary, "xb"))
            yield file
        with _unfinished_lock:
            os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise
    finally:
        _unfinished.discard(temporary)


def leave(status: int) -> NoReturn:
    """End the process from any thread, without waiting for the others."""
    with _unfinished_lock:
        for path in _unfinished.copy():
            with contextlib.suppress(OSError):
                os.remove(path)
        os._exit(status)


def leave_on_ctrl_c() -> None:
    """Make Ctrl-C end this process at once. It is for the command, never for a caller's process.

    A thread of its own hears the signal, since the main one may be busy in native code.
    """
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a script's background job
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        with reader, writer:
            while signal.SIGINT not in reader.recv(64):
                pass
            if sys.stderr and sys.stderr.isatty():
                os.write(sys.stderr.fileno(), b"\n")  # ends the line of a progress bar
            leave(INTERRUPTED)

    signal.set_wakeup_fd(writer.fileno())
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=listen, daemon=True).start()
