"""The program that stands for a run's peak memory."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.memory import peak_memory
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.hlo.buffers import UNTRACED

METRIC = "peak_bytes"
_PROGRAM = ["run", "host", "program_id", "memory_space"]


def _candidates(peaks: pl.DataFrame) -> pl.DataFrame:
    # A trace also carries the programs that were compiled before it began.
    ran = pl.col("ran").fill_null(False)
    in_main_memory = peaks.filter(pl.col("memory_space") == 0).filter(ran | ~ran.any().over("run"))
    return in_main_memory.sort("run", -pl.col("peak_bytes"), "module", "program_id", "host")


def candidates() -> Plan:
    """The rows of `peak_memory` for the main memory of the programs that ran, or of all if none did."""
    return Combined(_candidates, peak_memory.plan())


def _largest(peaks: pl.DataFrame) -> pl.DataFrame:
    return peaks.unique("run", keep="first", maintain_order=True)


def plan() -> Plan:
    """The row of `peak_memory` for the largest candidate of each run."""
    return Combined(_largest, candidates())


def _of_program(parts: pl.DataFrame, largest: pl.DataFrame) -> pl.DataFrame:
    wholes = largest.select(*_PROGRAM, "untraced_bytes", "total_bytes")
    return parts.join(wholes, on=_PROGRAM, maintain_order="left")


def parts(by: Sequence[str], depth: int | None = None) -> Plan:
    """The groups of buffers that make up the peak of each run's largest program."""
    return Combined(_of_program, peak_memory.plan(list(by), depth), plan())


def comparable(sides: Sequence[pl.DataFrame]) -> list[pl.DataFrame]:
    """Rows of programs or of their parts, for runs that are compared.

    A program with no heap trace counts the gaps between its temporaries too. Then all do.
    """
    if not any(each["untraced_bytes"].sum() for each in sides):
        return list(sides)
    return list(map(_with_gaps, sides))


def _with_gaps(rows: pl.DataFrame) -> pl.DataFrame:
    if "buffers" not in rows.columns:
        return rows.with_columns(peak_bytes="total_bytes")
    is_known = pl.col("kind") != "temporary" if "kind" in rows.columns else pl.col("peak_bytes") >= 0
    rest = pl.col("total_bytes").first() - pl.col("peak_bytes").filter(is_known).sum()
    block = rows.group_by("run").agg(peak_bytes=rest, name=pl.lit(UNTRACED), kind=pl.lit("temporary"))
    return pl.concat([rows.filter(is_known), block], how="diagonal").select(rows.columns)
