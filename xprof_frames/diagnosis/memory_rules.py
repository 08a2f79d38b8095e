"""Rules about the device's main memory. They have bytes at stake, and no time."""

from collections.abc import Iterator

import polars as pl

from xprof_frames.diagnosis.described import LEAST_SHARE
from xprof_frames.diagnosis.evidence import Finding, Row, rows_of
from xprof_frames.support.units import bytes_text, shorten

_FULL_SHARE, _LEAST_BYTES = 0.9, 4 * 10**6


def memory_pressure(memory: pl.DataFrame) -> Iterator[Finding]:
    """The memory is nearly full. At stake is what lies above 90% of it."""
    for row in memory.filter(pl.col("memory_share") >= _FULL_SHARE).iter_rows(named=True):
        by_program = row["program_peak_bytes"] == row["peak_bytes"]
        if (row["program_peak_bytes"] or 0) >= row["peak_bytes"] / 2:
            look = "See what fills it with peak_memory(by='layer')."
        else:
            look = "No traced program needs half of that, so look for other live arrays in memory()."
        yield Finding(
            row["run"],
            row["module"] if by_program else row["allocator"],
            None,
            f"Memory peaks at {bytes_text(row['peak_bytes'])}, {row['memory_share']:.0%} of the device",
            f"{look} Shard the state further, donate it, recompute more, or use a smaller batch.",
            rows_of("peak_memory", row) if by_program else rows_of("memory", row, "is_peak"),
            bytes_at_stake=round(row["peak_bytes"] * (1 - _FULL_SHARE / row["memory_share"])),
        )


def _wasteful(programs: pl.DataFrame, column: str) -> Iterator[Row]:
    """The largest program of each run, if this column is a notable part of its peak."""
    is_notable = pl.col(column) >= (LEAST_SHARE * pl.col("peak_bytes")).clip(_LEAST_BYTES)
    for row in programs.filter(is_notable).iter_rows(named=True):
        yield row | {
            "program": shorten(row["module"] or "a program", 40),
            "in_program": f"program_id = {row['program_id']} and memory_space = 0",
        }


def padding(programs: pl.DataFrame) -> Iterator[Finding]:
    """Tiled layouts pad the buffers that are live at the peak."""
    for row in _wasteful(programs, "padding_bytes"):
        yield Finding(
            row["run"],
            row["module"],
            None,
            f"Padding takes {bytes_text(row['padding_bytes'])} of the {bytes_text(row['peak_bytes'])} "
            f"at the peak of {row['program']}",
            "Make the last dimension a multiple of 128 and the one before it a multiple of 8, "
            "or put the small dimensions first.",
            rows_of("buffers", row, f"{row['in_program']} and is_live_at_peak and padding_bytes > 0")
            + " order by padding_bytes desc",
            bytes_at_stake=row["padding_bytes"],
        )


def undonated(programs: pl.DataFrame, memory: pl.DataFrame, phases: pl.DataFrame) -> Iterator[Finding]:
    """Large arguments have outputs of their shape that do not reuse them."""
    # The caller may still need the arguments, so a nearly empty device gets no such advice.
    roomy = set(memory.filter(pl.col("memory_share") < LEAST_SHARE)["run"])
    # Gradients have the shapes of weights that the caller still needs.
    gradients = dict(phases.filter(kind="output", phase="backward")["run", "peak_bytes"].rows())
    for row in _wasteful(programs, "donatable_bytes"):
        if row["run"] in roomy or 2 * gradients.get(row["run"], 0) > row["donatable_bytes"]:
            continue
        yield Finding(
            row["run"],
            row["module"],
            None,
            f"{row['program']} keeps {bytes_text(row['donatable_bytes'])} of arguments beside outputs "
            "of their shape",
            "If the caller is done with them, as with old weights, pass donate_argnums to jit. That saves at "
            "most their size, and far less where XLA already keeps temporaries in the outputs.",
            rows_of("buffers", row, f"{row['in_program']} and could_donate") + " order by size_bytes desc",
            bytes_at_stake=row["donatable_bytes"],
        )
