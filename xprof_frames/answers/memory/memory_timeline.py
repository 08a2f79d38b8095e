"""A program's use of memory over its schedule."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.memory import buffers
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, flag, integer, text
from xprof_frames.hlo.buffers import Moment, Usage

MEMORY_TIMELINE = Table(
    "memory_timeline",
    "temporary that comes or goes, in the order of its program's schedule",
    "run",
    **buffers.PROGRAM,
    position=integer("Counts these changes from 0. A memory space that has none has one row."),
    name=text("The instruction that makes the buffer."),
    change_bytes=integer("What it takes; negative for what it frees, and 0 where storage is shared."),
    bytes_in_use=integer("In use after it, with the arguments, outputs and constants."),
    is_peak=flag("The first position at which `bytes_in_use` is highest."),
    ran=buffers.RAN,
)
_MOMENTS = pl.Schema({name: MEMORY_TIMELINE.schema[name] for name in Moment._fields})


def _moments(usages: Sequence[Usage]) -> pl.DataFrame:
    return buffers.frame_of([each.moments for each in usages], _MOMENTS)


def _largest_first(rows: pl.DataFrame) -> pl.DataFrame:
    curve = ["run", "program_id", "host", "memory_space"]
    peak = pl.col("bytes_in_use").max().over(curve)
    return MEMORY_TIMELINE.conform(rows.sort("run", -peak, *curve[1:], "position"))


def plan() -> Plan:
    return Combined(_largest_first, buffers.per_program(_moments, detail="moments"))


ANSWER = Answer(
    table=MEMORY_TIMELINE,
    plan=plan,
    unit="run",
    shown="module program_id memory_space position name change_bytes bytes_in_use is_peak",
    why_empty="no program has a buffer assignment; --hlo adds programs from a dump",
)
