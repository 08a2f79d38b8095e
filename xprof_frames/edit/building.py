"""From columns back to stats, and from a plain frame of events to hosts."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from xprof_frames.errors import UsageError
from xprof_frames.files import naming
from xprof_frames.formats import load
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
from xprof_frames.model import layout
from xprof_frames.model.events import EVENTS
from xprof_frames.model.host import Host
from xprof_frames.model.schema import conform
from xprof_frames.model.stat_columns import column_name, is_selector, stat_from

_DEFAULTS = {
    "run": naming.UNNAMED_RUN,
    "host": naming.UNNAMED_HOST,
    "plane": layout.HOST_PLANE,
    "line": None,
    "long_name": None,
}
_INTEGERS = ("start_ps", "duration_ps", "line_id", "occurrences")
# XProf looks for these on the event metadata of a TPU op, and for an integer.
_OF_TPU_METADATA = {
    "program_id",
    "symbol_id",
    "hlo_category",
    "tf_op",
    "flops",
    "model_flops",
    "bytes_accessed",
} | {"deduplicated_name", "source", "source_stack", "memory_access_breakdown", "shape_with_layout"}


def _checked(frame: pl.DataFrame) -> pl.DataFrame:
    frame = pl.DataFrame(
        [each.alias(f"stat_{each.name}") if is_selector(each.name) else each for each in frame]
    )
    if (
        "duration_ps" not in frame.columns
        and {"start_ps", "end_ps"} <= set(frame.columns)
        and frame["end_ps"].dtype.is_integer()
    ):
        frame = frame.with_columns(
            duration_ps=pl.col("end_ps").cast(pl.Int64, strict=False)
            - pl.col("start_ps").cast(pl.Int64, strict=False)
        )
    trouble = [
        f"{name} is missing" for name in ("name", "start_ps", "duration_ps") if name not in frame.columns
    ]
    for column in frame:
        if column.name in _INTEGERS and not column.dtype.is_integer():
            trouble.append(f"{column.name} is {column.dtype} and must be an integer")
        elif column.name in ("name", *_DEFAULTS) and column.dtype not in (
            pl.String,
            pl.Categorical,
            pl.Enum,
            pl.Null,
        ):
            trouble.append(f"{column.name} is {column.dtype} and must be text")
        elif column.name in ("start_ps", "duration_ps") and column.has_nulls():
            trouble.append(f"{column.name} has nulls")
        elif column.name in _INTEGERS and column.cast(pl.Int64, strict=False).count() < column.count():
            trouble.append(f"{column.name} has values past Int64")
    if trouble or not frame.height:
        raise UsageError(f"not a frame of events: {'; '.join(trouble) or 'it has no rows'}")
    texts = (
        pl.coalesce(
            *[pl.col(name).cast(pl.String)] * (name in frame.columns), pl.lit(default, pl.String)
        ).alias(name)
        for name, default in _DEFAULTS.items()
    )
    by_name = pl.col("line").rank("dense").fill_null(0).cast(pl.Int64)
    return frame.with_columns(*texts, pl.col("name").cast(pl.String)).with_columns(
        line_id=pl.col("line_id").fill_null(by_name) if "line_id" in frame.columns else by_name
    )


def _stat_name(column: str) -> str:
    bare = column.removeprefix("stat_")
    return bare if column_name(bare, EVENTS.columns) == column else column


def _space(events: pl.DataFrame) -> Space:
    def first_alike(*columns: str) -> pl.Expr:
        return pl.col("\0row").min().over(columns).rank("dense").cast(pl.Int64) - 1

    stats = [name for name in events.columns if name not in EVENTS.columns and not name.startswith("tag_")]
    on_tpu = pl.col("plane").str.starts_with("/device:TPU:")
    shared = [name for name in stats if name in _OF_TPU_METADATA]
    events = events.with_row_index("\0row").with_columns(
        pl.when(on_tpu).then(name).alias(f"\0{name}") for name in shared
    )
    events = events.with_columns(
        **{"\0plane": first_alike("plane"), "\0line": first_alike("plane", "line_id", "line")}
    )
    events = (
        events.sort("\0plane", "\0line", maintain_order=True)
        .drop("\0row")
        .with_row_index("\0row")
        .with_columns(
            first_alike("plane", "name", "long_name", *(f"\0{name}" for name in shared)).alias("\0entry")
        )
    )
    planes, lines, entries = (
        events.filter(pl.col(f"\0{key}").is_first_distinct()) for key in ("plane", "line", "entry")
    )

    def stats_of(frame: pl.DataFrame, names: list[str]) -> Stats:
        def stat(column: pl.Series) -> Stat:
            is_count = (
                column.name in ("flops", "model_flops")
                and column.dtype.is_float()
                and (column.is_between(0, 2.0**62) & (column % 1 == 0)).all()
            )
            return stat_from(column, kind=Kind.INT64 if is_count else None)

        return {
            _stat_name(name): stat(frame[name])
            for name in sorted(names, key=_stat_name)
            if frame[name].count()
        }

    counts = (
        events["occurrences"].fill_null(1).cast(pl.Int64).to_numpy()
        if "occurrences" in events.columns
        else np.ones(events.height, np.int64)
    )
    starts, durations = (events[name].cast(pl.Int64).to_numpy() for name in ("start_ps", "duration_ps"))
    has_long_name = pl.col("long_name").is_not_null()
    return Space(
        planes=conform(planes.select(id="\0plane", name="plane"), PLANES),
        lines=conform(
            lines.select(
                plane="\0plane",
                id="line_id",
                name="line",
                events=events["\0line"].rle().struct[0],
                display_id=0,
                timestamp_ns=0,
                duration_ps=0,
            ),
            LINES,
        ),
        metadata=conform(
            entries.select(
                plane="\0plane",
                id=pl.col("\0entry") + 1,
                name=pl.coalesce("long_name", "name"),
                display_name=pl.when(has_long_name).then("name"),
                is_missing=False,
            ),
            METADATA,
        ),
        events=Events(
            events["\0entry"].to_numpy().astype(np.uint32),
            np.where(counts > 1, counts, starts),
            durations,
            counts > 1,
        ),
        plane_stats={},
        metadata_stats=stats_of(
            entries.with_columns(pl.col(f"\0{name}").alias(name) for name in shared), shared
        ),
        event_stats=stats_of(
            events.with_columns(pl.when(~on_tpu).then(name).alias(name) for name in shared), stats
        ),
        declared_stats=pl.DataFrame(schema=DECLARED_STATS),
    )


def hosts_from(frame: pl.DataFrame) -> Iterator[Host]:
    for (run, host), events in _checked(frame).partition_by("run", "host", as_dict=True).items():
        yield Host(str(run), str(host), None, load.with_usable_times(_space(events)))
