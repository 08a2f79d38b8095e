"""Tasks on any executor. Those that a dying worker takes with it are tried again, each alone."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from xprof_frames.core.running.processes import Processes, WorkerDiedError
from xprof_frames.support import interrupts
from xprof_frames.support.errors import UsageError

_IMPORTED_BY = os.getpid()
_STAND_INS = 4  # processes for a pool that broke; more could run out of memory again


class Outcome(NamedTuple):
    position: int
    task: Any
    result: Any
    error: BaseException | None


def _was_forked() -> bool:
    return os.getpid() != _IMPORTED_BY


def expect_executor(executor: object) -> None:
    """Raise a UsageError for what is no executor, or one that forks."""
    if executor is not None and not hasattr(executor, "submit"):
        raise UsageError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
    if hasattr(executor, "get_executor"):  # A client's own futures cannot be waited for with others.
        raise UsageError("for a Dask client, pass executor=client.get_executor(pure=False)")
    try:
        forks = isinstance(executor, ProcessPoolExecutor) and executor.submit(_was_forked).result()
    except BrokenExecutor:  # its tasks will go elsewhere
        forks = False
    if forks:
        raise UsageError(
            "this executor forks its workers, and Polars hangs after a fork; use "
            'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))'
        )


def outcomes(
    executor: Executor, work: Callable[[Any], Any], tasks: Iterable[Any], most: int, *, in_order: bool = False
) -> Generator[Outcome, None, None]:
    """The outcome of `work` on each task, with at most `most` under way. Closing this cancels the rest."""
    waiting, stop = enumerate(tasks), threading.Event()
    pending: dict[Future[Any], tuple[int, Any]] = {}
    if type(executor) is ThreadPoolExecutor:  # a subclass may send its work elsewhere
        work = interrupts.stoppable(work, stop)

    def submit(position: int, task: Any) -> None:
        try:
            future = executor.submit(partial(work, task))
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        pending[future] = position, task

    def take(only_first: bool = in_order) -> list[Outcome]:
        """Wait for any pending task, or for the one submitted first, and give those that are done."""
        done = interrupts.some_done(list(islice(pending, 1 if only_first else None)))
        return [_outcome(*pending.pop(future), future) for future in done]

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [future.cancel() for future in pending])
        stack.callback(stop.set)
        while True:
            for position, task in islice(waiting, most - len(pending)):
                submit(position, task)
            if not pending:
                return
            done = take()
            if any(map(_is_lost, done)):
                # Any of the lost tasks may be the killer, so nothing else may run beside them.
                while pending:
                    done += take()
                if any(isinstance(each.error, BrokenProcessPool) for each in done):
                    executor = stack.enter_context(Processes(_STAND_INS))
            # Each worker of `Processes` takes one task at a time. Elsewhere, only one task may be out.
            at_once = most if isinstance(executor, Processes) else 1
            lost = (each for each in done if _is_lost(each))
            for each in done:
                if _is_lost(each):
                    for other in islice(lost, at_once - len(pending)):
                        submit(other.position, other.task)
                    (each,) = take(only_first=True)
                yield each._replace(error=WorkerDiedError()) if _is_lost(each) else each


def _outcome(position: int, task: Any, future: Future[Any]) -> Outcome:
    error = CancelledError("the task was cancelled") if future.cancelled() else future.exception()
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
    return Outcome(position, task, None if error else future.result(), error)


def _is_lost(outcome: Outcome) -> bool:
    """Whether a worker died, of this task or of another. `KilledWorker` is Dask's."""
    return isinstance(outcome.error, BrokenProcessPool) or type(outcome.error).__name__ == "KilledWorker"
