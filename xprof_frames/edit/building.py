"""From a plain frame of events to hosts."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from xprof_frames.core import layout
from xprof_frames.core.host import Host
from xprof_frames.core.schema import conform
from xprof_frames.core.stat_columns import column_name, is_selector, stat_from
from xprof_frames.files import naming
from xprof_frames.formats import repairs
from xprof_frames.formats.json_trace import TPU_METADATA_STATS
from xprof_frames.formats.space import (
    DECLARED_STATS,
    LINES,
    METADATA,
    PLANES,
    Events,
    Kind,
    Space,
    Stat,
    Stats,
)
from xprof_frames.support.errors import UsageError
from xprof_frames.tables.raw.events import EVENTS

_DEFAULTS = {
    "run": naming.UNNAMED_RUN,
    "host": naming.UNNAMED_HOST,
    "plane": layout.HOST_PLANE,
    "line": None,
    "long_name": None,
}
_INTEGERS = ("start_ps", "duration_ps", "line_id", "occurrences")
_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum, pl.Null)
# Working columns, under names that no stat has.
_ROW, _PLANE, _LINE, _ENTRY = "\0row", "\0plane", "\0line", "\0entry"


def _trouble(frame: pl.DataFrame) -> Iterator[str]:
    """Each reason why this is no frame of events."""
    yield from (f"{name} is missing" for name in ("name", "start_ps", "duration_ps") if name not in frame)
    for column in frame:
        if column.name in _INTEGERS and not column.dtype.is_integer():
            yield f"{column.name} is {column.dtype} and must be an integer"
        elif column.name in ("name", *_DEFAULTS) and column.dtype not in _TEXT_TYPES:
            yield f"{column.name} is {column.dtype} and must be text"
        elif column.name in ("start_ps", "duration_ps") and column.has_nulls():
            yield f"{column.name} has nulls"
        elif column.name in _INTEGERS and column.cast(pl.Int64, strict=False).count() < column.count():
            yield f"{column.name} has values past Int64"


def _completed(frame: pl.DataFrame) -> pl.DataFrame:
    """The frame, checked, with a default in each core column that it lacks."""
    frame = pl.DataFrame(
        [each.alias(f"stat_{each.name}") if is_selector(each.name) else each for each in frame]
    )
    has_both_ends = "start_ps" in frame and "end_ps" in frame and frame["end_ps"].dtype.is_integer()
    if has_both_ends and "duration_ps" not in frame:
        start, end = (pl.col(name).cast(pl.Int64, strict=False) for name in ("start_ps", "end_ps"))
        frame = frame.with_columns(duration_ps=end - start)
    if (trouble := list(_trouble(frame))) or not frame.height:
        raise UsageError(f"not a frame of events: {'; '.join(trouble) or 'it has no rows'}")
    absent = [name for name in (*_DEFAULTS, "line_id", "occurrences") if name not in frame]
    texts = (
        pl.coalesce(pl.col(name).cast(pl.String), pl.lit(default, pl.String))
        for name, default in _DEFAULTS.items()
    )
    line_by_name = pl.col("line").rank("dense").fill_null(0).cast(pl.Int64)
    return (
        frame.with_columns(**dict.fromkeys(absent))
        .with_columns(*texts, pl.col("name").cast(pl.String), pl.col(_INTEGERS).cast(pl.Int64))
        .with_columns(pl.col("line_id").fill_null(line_by_name), pl.col("occurrences").fill_null(1))
    )


def _stat_name(column: str) -> str:
    bare = column.removeprefix("stat_")
    return bare if column_name(bare, EVENTS.columns) == column else column


def _stat(column: pl.Series) -> Stat:
    """XProf reads FLOPs only from an integer, so whole floats become that."""
    is_count = (
        column.name in ("flops", "model_flops")
        and column.dtype.is_float()
        and (column.is_between(0, 2.0**62) & (column % 1 == 0)).all()
    )
    return stat_from(column, kind=Kind.INT64 if is_count else None)


def _stats(frame: pl.DataFrame, names: list[str]) -> Stats:
    return {
        _stat_name(name): _stat(frame[name]) for name in sorted(names, key=_stat_name) if frame[name].count()
    }


def _numbered(*keys: str) -> pl.Expr:
    """A number for each distinct key, from 0, in order of appearance."""
    return pl.col(_ROW).min().over(keys).rank("dense").cast(pl.Int64) - 1


def _space(events: pl.DataFrame) -> Space:
    stats = [name for name in events.columns if name not in EVENTS.columns and not name.startswith("tag_")]
    on_tpu = pl.col("plane").str.starts_with("/device:TPU:")
    # On TPU planes these stats move from the events to their metadata, by way of working columns.
    moved = {name: f"\0{name}" for name in stats if name in TPU_METADATA_STATS}
    events = (
        events.with_row_index(_ROW)
        .with_columns(
            *(pl.when(on_tpu).then(name).alias(working) for name, working in moved.items()),
            *(pl.when(~on_tpu).then(name).alias(name) for name in moved),
            _numbered("plane").alias(_PLANE),
            _numbered("plane", "line_id", "line").alias(_LINE),
        )
        .sort(_PLANE, _LINE, maintain_order=True)
        .drop(_ROW)
        .with_row_index(_ROW)
        .with_columns(_numbered("plane", "name", "long_name", *moved.values()).alias(_ENTRY))
    )
    planes, lines, entries = (
        events.filter(pl.col(key).is_first_distinct()) for key in (_PLANE, _LINE, _ENTRY)
    )
    counts, starts, durations = (
        events[name].to_numpy() for name in ("occurrences", "start_ps", "duration_ps")
    )
    has_long_name = pl.col("long_name").is_not_null()
    return Space(
        planes=conform(planes.select(id=_PLANE, name="plane"), PLANES),
        lines=conform(
            lines.select(
                plane=_PLANE,
                id="line_id",
                name="line",
                events=events[_LINE].rle().struct[0],
                display_id=0,
                timestamp_ns=0,
                duration_ps=0,
            ),
            LINES,
        ),
        metadata=conform(
            entries.select(
                plane=_PLANE,
                id=pl.col(_ENTRY) + 1,
                name=pl.coalesce("long_name", "name"),
                display_name=pl.when(has_long_name).then("name"),
                is_missing=False,
            ),
            METADATA,
        ),
        events=Events(
            events[_ENTRY].to_numpy().astype(np.uint32),
            np.where(counts > 1, counts, starts),
            durations,
            counts > 1,
        ),
        plane_stats={},
        metadata_stats=_stats(entries.select(**moved), list(moved)),
        event_stats=_stats(events, stats),
        declared_stats=pl.DataFrame(schema=DECLARED_STATS),
    )


def hosts_from(frame: pl.DataFrame) -> Iterator[Host]:
    for (run, host), events in _completed(frame).partition_by("run", "host", as_dict=True).items():
        yield Host(str(run), str(host), None, repairs.repaired(_space(events)))
