"""Keeping a fresh capture in a logdir that other hosts, and earlier captures, may share."""

import contextlib
import gc
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xprof_frames.files import naming
from xprof_frames.files.locations import Location

_RUN_FORMAT, _RUN_NAME = "%Y_%m_%d_%H_%M_%S", r"\d{4}(_\d\d){5}(-\d+)?"


def _file_name(file: Location, process: int) -> str:
    """The file's name with the process in it, since JAX names it by a machine that processes may share."""
    name = file.parts[-1]
    return re.sub(r"(?=\.(xplane|trace)\.)", f"-process{process}", name, count=1) if process else name


def keep(
    files: Sequence[Location], logdir: Location, started: time.struct_time, process: int
) -> list[Location]:
    """Copy the files into a run's folder, and give the copies.

    JAX names that folder by the second in which a capture ends. So a run that ended after this capture
    started comes from another host of the same job, and the files join it, unless their names are taken.
    """
    runs, names = logdir / "plugins/profile", [_file_name(file, process) for file in files]
    present = [file.parts[-2:] for file in runs.files()]
    taken = {run for run, name in present if name in names}
    since = time.strftime(_RUN_FORMAT, started)
    shared = [run for run, _ in present if re.fullmatch(_RUN_NAME, run) and run >= since and run not in taken]
    run = min(shared, default=naming.free_name(files[0].parts[-2], taken))
    copies = [runs / run / name for name in names]
    for file, copy in zip(files, copies, strict=True):
        copy.write(bytes(file.read()))
    return copies


@contextlib.contextmanager
def garbage_collections(annotation: Callable[[str], Any]) -> Iterator[None]:
    """Record each collection within the block as an annotation. An automatic one leaves no other event."""
    under_way: list[Any] = []

    def record(phase: str, _: object) -> None:
        if phase == "start":
            under_way.append(annotation("Python::CollectGarbage"))
            under_way[-1].__enter__()
        elif under_way:
            under_way.pop().__exit__(None, None, None)

    gc.callbacks.append(record)
    try:
        yield
    finally:
        gc.callbacks.remove(record)
