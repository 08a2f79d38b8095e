"""How a host's stats are stored: as columns, and also in `other_stats` where a column loses something."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from xprof_frames.core import stat_columns
from xprof_frames.core.schema import DType
from xprof_frames.core.stat_columns import Holds
from xprof_frames.formats.space import METADATA, PLANES, Kind, Space, Stat, Stats, is_text
from xprof_frames.support.arrays import nullable, take
from xprof_frames.tables.raw import events, structure

# The names that a stat's column must avoid.
TAKEN = {*events.EVENTS.columns, *PLANES, *METADATA, "metadata_row", "local_start_ps", "aggregated_count"}
OTHER_STATS = pl.Schema(
    {
        "owner": pl.String,
        "name": pl.String,
        "row": pl.UInt32,
        "kind": pl.UInt8,
        "bits": pl.UInt64,
        "text": pl.String,
        "bytes": pl.Binary,
    }
)


class StatLayout(NamedTuple):
    """How the stats of one table are stored."""

    columns: dict[str, tuple[str, DType]]  # per column, its stat and its type
    regular: dict[str, int]  # the stats that their columns hold whole, each with its one kind
    others: list[str]  # the stats that go to `other_stats`


def by_owner(space: Space) -> dict[str, Stats]:
    """The stats, by the table whose rows own them."""
    return {"planes": space.plane_stats, "metadata": space.metadata_stats, "events": space.event_stats}


def _is_regular(stat: Stat, dtype: DType, holds: int) -> bool:
    """Whether the stat can be rebuilt from its column and one kind."""
    if len(stat.kinds_used) > 1 or stat.repeats:
        return False
    (kind,) = stat.kinds_used
    if kind in (Kind.INT64, Kind.UINT64):
        return dtype in (pl.Int64, pl.UInt64) or (dtype == pl.Float64 and not holds & Holds.INEXACT_AS_FLOAT)
    if is_text(np.array(kind)):
        return dtype == pl.String and not stat.texts.has_nulls()
    return (kind, dtype) in ((Kind.DOUBLE, pl.Float64), (Kind.BYTES, pl.Binary))


def layout_of(stats: Stats) -> StatLayout:
    """Decide which columns these stats get, and which of them `other_stats` must hold too."""
    holdings = stat_columns.holdings_of(stats)
    columns = stat_columns.declare(holdings, TAKEN)
    regular = {
        name: int(stats[name].kinds[0])
        for name, dtype in columns.values()
        if _is_regular(stats[name], dtype, holdings[name])
    }
    return StatLayout(columns, regular, [name for name in stats if name not in regular])


def columns(stats: Stats, layout: StatLayout, rows: slice) -> list[pl.Series]:
    """The stat columns of these rows of their table."""
    return [
        stat_columns.column(stats, name, rows, dtype).alias(column)
        for column, (name, dtype) in layout.columns.items()
    ]


def other_rows(owner: str, stats: Stats, layout: StatLayout, rows: slice) -> Iterator[pl.DataFrame]:
    """The part of `other_stats` that these rows own."""
    wanted = {name: stats[name].at(stats[name].between(rows.start, rows.stop)) for name in layout.others}
    for names, stat in structure.bundles(wanted):
        positions = stat.bits.view(np.int64)
        text, binary = is_text(stat.kinds), stat.kinds == Kind.BYTES
        yield pl.DataFrame(
            {
                "owner": owner,
                "name": names,
                "row": stat.owners,
                "kind": stat.kinds,
                "bits": nullable(stat.bits, ~text & ~binary),
                "text": take(stat.texts, np.where(text, positions, -1)),
                "bytes": take(stat.blobs, np.where(binary, positions, -1)),
            }
        )
