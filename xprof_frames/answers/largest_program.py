"""The program that stands for a run's peak memory."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers import peak_memory
from xprof_frames.answers.runner import Combined, Plan

METRIC = "peak_bytes"
_PROGRAM = ["run", "host", "program_id", "memory_space"]


def _candidates(peaks: pl.DataFrame) -> pl.DataFrame:
    # A trace also carries the programs that were compiled before it began.
    ran = pl.col("ran").fill_null(False)
    found = peaks.filter(pl.col("memory_space") == 0).filter(ran | ~ran.any().over("run"))
    return found.sort("run", -pl.col("peak_bytes"), "module", "program_id", "host")


def candidates() -> Plan:
    """The rows of `peak_memory` for the main memory of the programs that ran, or of all if none did."""
    return Combined(_candidates, peak_memory.plan())


def _largest(peaks: pl.DataFrame) -> pl.DataFrame:
    return peaks.unique("run", keep="first", maintain_order=True)


def plan() -> Plan:
    """The row of `peak_memory` for the largest candidate of each run."""
    return Combined(_largest, candidates())


def _of_program(parts: pl.DataFrame, largest: pl.DataFrame) -> pl.DataFrame:
    return parts.join(largest, on=_PROGRAM, how="semi", maintain_order="left")


def parts(by: Sequence[str], depth: int | None = None) -> Plan:
    """The groups of buffers that make up the peak of each run's largest program."""
    return Combined(_of_program, peak_memory.plan(list(by), depth), plan())
