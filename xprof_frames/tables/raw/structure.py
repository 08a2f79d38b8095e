"""The `planes`, `lines`, `stats` and `flows` tables."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.core import event_data, layout, lazy, stat_columns
from xprof_frames.core.cache import fact
from xprof_frames.core.schema import Column, Table, flag, integer, shared, text
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.formats.space import UNNAMED, Kind, Space, Stat, Stats, join_stats
from xprof_frames.support.arrays import Rows, bounds_of, take
from xprof_frames.tables.host import clocks, launches
from xprof_frames.tables.raw import events

PLANES = Table(
    "planes",
    "plane",
    "run",
    "host",
    "plane",
    plane_id=integer("The plane's id. Ids repeat, and are not device numbers."),
    plane_kind=events.PLANE_KIND,
    **shared("device", "core_type"),
    lines=integer("The number of lines."),
    events=integer("The number of events."),
    timestamp_ns=integer("The earliest line timestamp, as stored; 0 with no lines."),
    is_grouped=flag("Whether XProf has marked steps in all planes of this host."),
    fingerprint=Column(pl.UInt64, "A hash of the names on the `XLA Modules` line; 0 with no such line."),
).and_more("One typed column per plane stat.")
LINES = Table(
    "lines",
    "line",
    "run",
    "host",
    "plane",
    plane_kind=events.PLANE_KIND,
    **shared("device", "line", "line_id"),
    line_kind=events.LINE_KIND,
    display_name=text("The name that viewers show, where it differs."),
    display_id=integer("Viewers show lines with one display id together."),
    timestamp_ns=integer("The time that the events' offsets count from, as stored."),
    events=integer("The number of events."),
)
STATS = Table(
    "stats",
    "stat as stored, repeats included",
    "run",
    "host",
    "plane",
    owner=text("`plane`, `metadata` or `event`."),
    owner_id=integer("The plane's id, the event metadata's id or the `event_id`."),
    owner_name=text("The owner's name, as recorded."),
    name=text("The stat's name; `#<id>` where the file gives none."),
    kind=text("`int64`, `uint64`, `double`, `str`, `ref`, `compressed_str`, `bytes` or `none`."),
    value=text("The value as text, without loss. References are resolved, and bytes are in hex."),
)
FLOWS = Table(
    "flows",
    "event that another one caused",
    "run",
    "host",
    kind=text(
        "`launch` (by correlation id), `context` (producer and consumer), `run` (by run id), `order` (a call "
        "and its module, with no id) or `completion` (a module and the host event that ends its run)."
    ),
    from_event_id=integer("The cause."),
    from_name=text("Its name."),
    to_event_id=integer("The effect."),
    to_name=text("Its name."),
    to_device=text("The effect's device."),
    delay_ps=integer("From start to start, as recorded. Clocks differ, so this can be negative."),
    aligned_delay_ps=integer("The delay by the host's clock; null where `clocks` has no offset."),
)
_KIND_NAMES = {kind.value: kind.name.lower() for kind in Kind}
_STATS_AT_ONCE = 4096  # a stat may be built on first use, so a query for a few rows should not ask for all


@fact
def plane_stat_holdings(space: Space) -> dict[str, int]:
    return stat_columns.holdings_of(space.plane_stats)


def _fingerprints(shard: Shard) -> pl.Series:
    """Per plane, a hash of the distinct names of its module events."""
    rows = shard.space.rows_of(layout.lines_where(shard, pl.col("line") == "XLA Modules"))
    rows = shard.kept_of(rows)
    modules = event_data.spans(shard, rows).with_columns(name=event_data.stored_names(shard, rows))
    result = np.zeros(shard.space.planes.height, np.uint64)
    for plane, names in modules.group_by("plane_row").agg(pl.col("name").drop_nulls().unique().sort()).rows():
        result[plane] = int.from_bytes(hashlib.blake2b("\0".join(names).encode(), digest_size=8).digest())
    return pl.Series(result)


def line_rows(shard: Shard) -> pl.DataFrame:
    """The rows of `lines` that the filter left."""
    stored = shard.space.lines.select("display_name", "display_id", "timestamp_ns")
    return (
        layout.lines(shard)
        .hstack(stored)
        .with_columns(events=layout.kept_per_line(shard))[layout.visible(shard)[1]]
    )


def planes_table(shards: Shards) -> pl.LazyFrame:
    stats = stat_columns.declare(stat_columns.unite(map(plane_stat_holdings, shards.hosts)), PLANES.columns)

    def part(shard: Shard) -> lazy.Part:
        counts = (
            line_rows(shard)
            .group_by("plane_row")
            .agg(pl.col("events").sum(), pl.col("timestamp_ns").min(), lines=pl.len())
        )
        core = (
            layout.planes(shard)
            .with_columns(
                plane_id=shard.space.planes["id"],
                is_grouped=layout.is_grouped(shard)[shard.space.host_of_planes],
                fingerprint=_fingerprints(shard),
            )
            .join(counts, on="plane_row", how="left", maintain_order="left")
            .with_columns(pl.col("events", "timestamp_ns", "lines").fill_null(0))
        )

        def column(name: str, rows: Rows) -> pl.Series:
            if name in stats:
                return stat_columns.column(shard.space.plane_stats, stats[name][0], rows, stats[name][1])
            return core[name][rows]

        return lazy.Part(layout.visible(shard)[0], column)

    return lazy.of_shards(
        shards, pl.Schema({**PLANES.schema, **{name: each[1] for name, each in stats.items()}}), part
    )


def bundles(stats: Stats) -> Iterator[tuple[pl.Series, Stat]]:
    """The values of all stats in batches: the name of each value, and a Stat that joins several.

    A file can have thousands of rare stats, which would be slow to handle one by one.
    """
    names = list(stats)
    for first in range(0, len(names), _STATS_AT_ONCE):
        chunk = {name: stats[name] for name in names[first : first + _STATS_AT_ONCE]}
        counts = np.array([len(stat.owners) for stat in chunk.values()])
        cuts = np.flatnonzero(np.diff(bounds_of(counts)[:-1] // lazy.BATCH_ROWS)) + 1
        for group in np.split(np.array(list(chunk), object), cuts):
            members = [chunk[name] for name in group]
            joined = join_stats([replace(stat, owners=np.zeros_like(stat.owners)) for stat in members])
            numbers = np.repeat(np.arange(len(group)), [len(stat.owners) for stat in members])
            owners = np.concatenate([stat.owners for stat in members])
            yield pl.Series(group.tolist()).gather(numbers), replace(joined, owners=owners)


def _stat_parts(shard: Shard) -> Iterator[lazy.Part]:
    space = shard.space
    is_visible = np.zeros(space.planes.height, bool)
    is_visible[layout.visible(shard)[0]] = True
    for owner, stats in (
        ("plane", space.plane_stats),
        ("metadata", space.metadata_stats),
        ("event", space.event_stats),
    ):
        for names, stat in bundles(stats):
            rows = stat.owners.astype(np.int64)
            if owner == "event":
                planes = space.lines["plane"].to_numpy()[space.line_of(rows)]
                ids, owner_names = pl.Series(rows), event_data.stored_names(shard, rows)
            else:
                frame = space.planes if owner == "plane" else space.metadata
                planes = rows if owner == "plane" else frame["plane"].to_numpy()[rows]
                ids, owner_names = frame["id"].gather(rows), frame["name"].gather(rows)
            columns = {
                "run": shard.host.run,
                "host": shard.host.name,
                "plane": take(space.planes["name"], planes),
                "owner": owner,
                "owner_id": ids,
                "owner_name": owner_names,
                "name": names.str.replace(UNNAMED, "#", literal=True),
                "kind": pl.Series(stat.kinds).replace_strict(_KIND_NAMES, return_dtype=pl.String),
                "value": stat_columns.values(stat, pl.String),
            }
            kept = shard.kept[rows] if owner == "event" and shard.kept is not None else is_visible[planes]
            yield lazy.part_of(pl.DataFrame(columns).filter(kept))


def stats_table(shards: Shards) -> pl.LazyFrame:
    def parts(chosen: Shards, is_limited: bool) -> Iterator[lazy.Part]:
        return (part for host in chosen.hosts for part in _stat_parts(Shard.of(host)))

    return lazy.scan(shards, STATS.schema, parts, "host")


def visible_links(shard: Shard) -> pl.DataFrame:
    """The links of which the filter left both events."""
    pairs = launches.all_links(shard)
    if shard.kept is None:
        return pairs
    return pairs.filter(
        shard.kept[pairs["from_event_id"].to_numpy()] & shard.kept[pairs["to_event_id"].to_numpy()]
    )


def flows(shard: Shard) -> pl.DataFrame:
    """The visible links, with their names and recorded delay."""
    pairs = visible_links(shard).with_columns(pl.col("kind").cast(pl.String))
    causes, effects = pairs["from_event_id"].to_numpy(), pairs["to_event_id"].to_numpy()
    return pairs.with_columns(
        host_key=shard.host_of(effects),
        from_name=event_data.names(shard, causes),
        to_name=event_data.names(shard, effects),
        to_device=events.line_column(shard, "device", effects),
        delay_ps=layout.own_times(shard, effects)[0] - layout.own_times(shard, causes)[0],
    )


def flow_rows(shard: Shard) -> pl.DataFrame:
    """The rows of `flows`, with the delay by the host's clock too."""
    linked = flows(shard)
    cause, effect = (
        clocks.on_host(shard, linked[name])["offset_ps"] for name in ("from_event_id", "to_event_id")
    )
    return shard.labelled(linked.with_columns(aligned_delay_ps=pl.col("delay_ps") + effect - cause))
