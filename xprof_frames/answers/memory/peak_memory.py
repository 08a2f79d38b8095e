"""The most memory that each program needs at once, and what that consists of."""

from collections.abc import Sequence
from numbers import Real

import polars as pl

from xprof_frames.answers.costs.group_by import PATHS, check_depth, key_columns
from xprof_frames.answers.memory import buffers
from xprof_frames.answers.memory.buffers import BUFFERS, PROGRAM
from xprof_frames.core import names
from xprof_frames.core.running.answer import DEPTH, Answer, Flag
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, conform, integer
from xprof_frames.hlo.buffers import Peak, Usage
from xprof_frames.support.errors import UsageError, expect

PEAK_MEMORY = Table(
    "peak_memory",
    "program and memory space, largest first",
    "run",
    **PROGRAM,
    peak_bytes=integer("The most that is in use at once on one device: the sum of the four kinds."),
    total_bytes=integer("What XLA sets aside, with the gaps between temporaries."),
    argument_bytes=integer("Arguments, donated or not."),
    output_bytes=integer("Outputs that reuse no argument."),
    temporary_bytes=integer("Temporaries at the peak."),
    constant_bytes=integer("Constants."),
    padding_bytes=integer("The part of the peak that is padding."),
    donatable_bytes=integer("The arguments that `could_donate`."),
    untraced_bytes=integer("The part of the temporaries with no record of their lives, which counts whole."),
    peak_position=integer("The `position` of the peak in `memory_timeline`."),
    ran=buffers.RAN,
    batch_bytes=integer("The part of the peak that grows with the batch; null where that cannot be told."),
).and_more(
    "With `by`, a row is a group of the buffers at the peak. It has the group's columns, its `peak_bytes` "
    "and `padding_bytes`, its `share` of the peak, and how many `buffers` it holds."
)
_MOST_SCALE = 10_000
_NAMING = ["run", *PROGRAM]
_PEAKS = pl.Schema(dict.fromkeys(Peak._fields, pl.Int64))
_SUMS = pl.Schema(
    {"peak_bytes": pl.Int64, "share": pl.Float64, "padding_bytes": pl.Int64, "buffers": pl.Int64}
)


def group_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    """What `by` groups by within a program and memory space."""
    keys = key_columns(by, ["source", *BUFFERS.columns], _SUMS)
    return tuple(key for key in keys if key not in (*_NAMING, "ran"))


def _peaks(usages: Sequence[Usage]) -> pl.DataFrame:
    return buffers.frame_of([each.peaks for each in usages], _PEAKS)


def _groups(usages: Sequence[Usage], keys: tuple[str, ...], depth: int | None) -> pl.DataFrame:
    values = {key: buffers.DERIVED.get(key, pl.col(key.removeprefix("by_"))) for key in keys}
    if depth is not None:
        values |= {key: names.scope_to_depth(values[key], depth) for key in PATHS if key in keys}
    size = pl.col("peak_bytes")
    return (
        buffers.recorded(usages)
        .with_columns(**values)
        .group_by("usage", "memory_space", *keys)
        .agg(pl.col("padding_bytes").sum(), peak_bytes=pl.col("bytes_at_peak").sum(), buffers=pl.len())
        .with_columns(share=(size / size.sum().over("usage", "memory_space")).fill_nan(None))
    )


def _largest_first(rows: pl.DataFrame, keys: tuple[str, ...] | None) -> pl.DataFrame:
    schema = PEAK_MEMORY.schema
    if keys is not None:
        labels = {key: BUFFERS.schema[key.removeprefix("by_")] for key in (*_NAMING, *keys)}
        schema = pl.Schema({**labels, **_SUMS, "ran": pl.Boolean()})
    order = [
        "run",
        ~pl.col("ran"),
        -pl.col("peak_bytes"),
        "program_id",
        "host",
        "memory_space",
        *(keys or ()),
    ]
    return conform(rows.sort(order, nulls_last=True), schema)


def plan(
    by: str | Sequence[str] | None = None, depth: int | None = None, batch_scale: float | None = None
) -> Plan:
    expect("batch_scale", batch_scale, Real | None, "a number")
    if not 0 < (scale := 1 if batch_scale is None else batch_scale) <= _MOST_SCALE:
        raise UsageError(f"batch_scale must be above 0 and at most {_MOST_SCALE:,}; 2 is twice the batch")
    keys = None if by is None else group_keys(by)
    check_depth(keys or (), depth)
    if keys is None:
        return Combined(_largest_first, buffers.per_program(_peaks, batch_scale=scale), None)
    return Combined(_largest_first, buffers.per_program(_groups, keys, depth, batch_scale=scale), keys)


ANSWER = Answer(
    table=PEAK_MEMORY,
    plan=plan,
    unit="run",
    flags={
        "by": Flag("kind, layer, phase, source_line, argument, or any columns of buffers", "names"),
        "depth": DEPTH,
        "batch_scale": Flag("predict the peak for a batch this many times as large", "factor"),
    },
    shown_for_by=group_keys,
    shown="module program_id memory_space peak_bytes share total_bytes argument_bytes output_bytes "
    "temporary_bytes padding_bytes",
    shows_each_run=True,
    why_empty="no program has a buffer assignment; --hlo adds programs from a dump",
)
