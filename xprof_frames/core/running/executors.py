"""Running many tasks on any executor, so that one failure costs only its own task."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import polars as pl

from xprof_frames.core.running.processes import Processes
from xprof_frames.core.running.tasks import expect_executor, outcomes
from xprof_frames.support.errors import FileError, XprofFramesError, import_optional
from xprof_frames.support.progress import Progress

__all__ = ["Processes", "dask_executor", "expect_executor", "run_all", "run_batches"]

_OWN_THREADS = 4  # without an executor. Each holds a profile in memory, and Polars has threads of its own.
_IN_FLIGHT = 1024  # tasks are small, and only running ones hold a profile


def _cause_of(error: BaseException) -> str:
    """An error as one line that is never empty, without the name of the file that a FileError has."""
    if isinstance(error, XprofFramesError):
        return (error.cause if isinstance(error, FileError) else str(error)) or type(error).__name__
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def run_all(
    label: str, work: Callable[[Any], Any], tasks: Sequence[Any], executor: Executor | None
) -> Iterator[tuple[int, Any, str | None]]:
    """Run `work` on each task. As they finish, give the position, the result and the cause of a failure."""
    return run_batches(label, partial(_on_each, work), tasks, [[n] for n in range(len(tasks))], executor)


def _on_each(work: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
    return [work(task) for task in tasks]


def run_batches(
    label: str,
    work: Callable[[Sequence[Any]], Sequence[Any]],
    tasks: Sequence[Any],
    batches: list[list[int]],
    executor: Executor | None,
) -> Iterator[tuple[int, Any, str | None]]:
    """Like `run_all`, but `work` takes the tasks at one batch of positions, and gives a result for each.

    A batch that fails is tried again in halves, until the task at fault is alone.
    """
    expect_executor(executor)
    with contextlib.ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor(min(pl.thread_pool_size(), _OWN_THREADS)))
        progress = stack.enter_context(Progress(label, len(tasks)))
        while batches:
            halves = []
            given = ([tasks[position] for position in batch] for batch in batches)
            running = outcomes(pool, work, given, _IN_FLIGHT if executor else 4 * _OWN_THREADS)
            for number, _, results, error in stack.enter_context(contextlib.closing(running)):
                batch = batches[number]
                if error and len(batch) > 1:
                    halves += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
                    continue
                for position, result in zip(batch, results or [None], strict=True):
                    progress.advance()
                    yield position, result, _cause_of(error) if error else None
            batches = halves


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """An executor on the Dask cluster whose scheduler has this address."""
    distributed = import_optional("distributed", "distributed")
    try:
        client = distributed.Client(address, timeout=15)
    except (OSError, ValueError) as error:
        raise XprofFramesError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        yield client.get_executor(pure=False)
