"""Local worker processes that take one task at a time, so that one that dies costs only its task."""

import contextlib
import multiprocessing
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from xprof_frames.support import interrupts
from xprof_frames.support.errors import XprofFramesError

_SPAWN = multiprocessing.get_context("spawn")


class WorkerDiedError(XprofFramesError):
    """A task ended its worker while it ran alone."""

    def __init__(self, cause: str = "its worker process died, perhaps for lack of memory") -> None:
        super().__init__(cause)


def _serve(tasks: Connection, lifeline: Connection) -> None:
    """A worker's loop. It leaves Ctrl-C to the parent, and ends once that closes the lifeline or dies."""

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv_bytes()
        interrupts.leave(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        tasks.send(None)  # tells the parent that it has started
        while True:
            tasks.send_bytes(_outcome(tasks.recv_bytes()))


def _outcome(task: bytes) -> bytes:
    """Run a pickled task, and pickle its result and its error. An error that cannot travel becomes text."""
    try:
        return pickle.dumps((pickle.loads(task)(), None))
    except BaseException as error:  # a panic of Polars is no Exception
        try:
            return pickle.dumps((None, pickle.loads(pickle.dumps(error))))
        except Exception:
            return pickle.dumps((None, XprofFramesError(f"{type(error).__name__}: {error}")))


class Processes(ThreadPoolExecutor):
    """Each thread hands its tasks to a process. An error that leaves the `with` block ends them at once."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._cannot_start = False
        self._watched, self._lifeline = _SPAWN.Pipe(duplex=False)
        self._free: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._started: list[Any] = []

    def _start(self) -> Connection:
        """Start a worker, and wait until it is ready. Once one has failed by itself, no more are tried."""
        if not self._cannot_start:
            if sys.platform != "win32":
                # The child inherits this mask, so Ctrl-C cannot hit it while it imports.
                resource_tracker.ensure_running()  # first, because starting that lifts the mask
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            ours, theirs = _SPAWN.Pipe()
            process = _SPAWN.Process(target=_serve, args=(theirs, self._watched))
            with theirs:
                process.start()
            self._started.append(process)
            with contextlib.suppress(EOFError, OSError):
                ours.recv()
                return ours
            ours.close()
            process.join()
            if (process.exitcode or 0) < 0:  # killed from outside, so the next may well start
                raise WorkerDiedError
            self._cannot_start = True
        raise XprofFramesError(
            'a worker process cannot start; a script must do its work under `if __name__ == "__main__":`'
        )

    def _free_worker(self) -> Connection:
        """An idle worker that is still alive, or else a new one."""
        with contextlib.suppress(queue.Empty):
            while (worker := self._free.get_nowait()).poll():  # it died while it had no task
                worker.close()
            return worker
        return self._start()

    def _run(self, task: Callable[[], Any]) -> Any:
        message = pickle.dumps(task)
        worker = self._free_worker()
        try:
            worker.send_bytes(message)
            reply = worker.recv_bytes()
        except (EOFError, OSError):
            worker.close()
            raise WorkerDiedError from None
        self._free.put(worker)
        result, error = pickle.loads(reply)
        if error:
            raise error
        return result

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run, partial(work, *args, **kwargs))

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            super().shutdown(wait=False, cancel_futures=True)
            self._lifeline.close()
        self.shutdown()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        if wait:
            while not self._free.empty():
                self._free.get().close()
            for process in self._started:
                process.join()
            self._lifeline.close()
            self._watched.close()
