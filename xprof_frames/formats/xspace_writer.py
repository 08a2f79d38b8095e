"""A Space as XSpace bytes, encoded by the column. The numbers are the fields of `proto/xplane.proto`."""

import gzip
from collections.abc import Iterator

import numpy as np
import polars as pl

from xprof_frames.formats import encode, wire
from xprof_frames.formats.encode import Encoded
from xprof_frames.formats.space import UNNAMED, Kind, Space, Stat, Stats, join_stats
from xprof_frames.support.arrays import Array, in_threads, take

Piece = bytes | memoryview
_BATCH, _LEAST_DENSE = 1 << 16, 64


class _StatIds:
    """Ids for stat names and referenced texts: the same in every plane, declared where they are used."""

    def __init__(self, space: Space) -> None:
        owner_planes = (
            (space.plane_stats, lambda owners: owners),
            (space.metadata_stats, space.metadata["plane"].to_numpy().take),
            (space.event_stats, lambda owners: space.lines["plane"].to_numpy()[space.line_of(owners)]),
        )
        uses, unnamed = [space.declared_stats.select("plane", "name")], set()
        declared: list[tuple[int, str]] = []
        for stats, plane_of in owner_planes:
            for name, stat in stats.items():
                planes = plane_of(stat.owners).astype(np.int64)
                if name.startswith(UNNAMED):
                    unnamed.add(int(name[1:]))
                else:
                    declared += [(plane, name) for plane in np.flatnonzero(np.bincount(planes)).tolist()]
                if Kind.REF in stat.kinds_used:
                    chosen = stat.kinds == Kind.REF
                    pairs = pl.DataFrame({"plane": planes[chosen], "row": stat.bits[chosen]}).unique()
                    uses.append(pairs.select("plane", name=stat.texts.gather(pairs["row"])).drop_nulls())
        used = pl.concat([*uses, pl.DataFrame(declared, uses[0].schema, orient="row")]).unique()
        is_stat = pl.col("name").is_in([*space.plane_stats, *space.metadata_stats, *space.event_stats])
        names = used.select("name").unique().sort(~is_stat, "name")  # stats get the short ids
        free = np.setdiff1d(np.arange(1, names.height + len(unnamed) + 2), np.array(list(unnamed), np.int64))
        self.ids = names.with_columns(id=free[: names.height])
        self.dangling = int(free[names.height])  # an id that nothing declares, for a reference with no text
        self.of_stat: dict[str, int] = dict(self.ids.filter(is_stat).rows())
        self.declarations = (
            used.join(self.ids, on="name")
            .join(space.declared_stats, on=["plane", "name"], how="left")
            .sort("plane", "id")
        )
        self._of_texts: dict[int, tuple[pl.Series, Array]] = {}  # holds each pool, whose id is its key

    def of_name(self, name: str) -> int:
        return int(name[1:]) if name.startswith(UNNAMED) else self.of_stat[name]

    def of_texts(self, texts: pl.Series) -> Array:
        if id(texts) not in self._of_texts:
            numbered = texts.to_frame("name").join(self.ids, on="name", how="left", maintain_order="left")
            self._of_texts[id(texts)] = texts, numbered["id"].fill_null(self.dangling).to_numpy()
        return self._of_texts[id(texts)][1]


def _values(stat: Stat, ids: _StatIds) -> Iterator[Encoded]:
    """A part for each kind of value in the stat. A kind is also the number of its field."""
    for kind in stat.kinds_used - {Kind.NONE}:
        chosen = stat.kinds == kind
        present = None if len(stat.kinds_used) == 1 else chosen
        rows = np.where(chosen, stat.bits.view(np.int64), -1) if kind >= Kind.STR else stat.bits
        if kind == Kind.DOUBLE:
            yield encode.fixed64(kind, stat.bits, present)
        elif kind == Kind.REF:
            yield encode.number(kind, ids.of_texts(stat.texts)[rows], present)
        elif kind == Kind.COMPRESSED_STR:
            used, positions = np.unique(rows[chosen], return_inverse=True)
            packed = [
                b"" if text is None else gzip.compress(text.encode(), mtime=0)
                for text in stat.texts.gather(used)
            ]
            rows[chosen] = positions
            yield encode.text(kind, take(pl.Series(packed, dtype=pl.Binary), rows))
        elif kind >= Kind.STR:
            yield encode.text(kind, take(stat.texts if kind == Kind.STR else stat.blobs, rows))
        else:
            yield encode.number(kind, stat.bits, present)


def _stats(field: int, stats: Stats, ids: _StatIds, first: int, stop: int) -> list[Encoded]:
    """The stats of a range of owners, as parts to append to each owner."""
    dense, rare, rare_ids = [], [], []
    for name, whole in stats.items():
        stat = whole.at(whole.between(first, stop))
        # A part has a row per owner and a fixed cost, so rare stats share one.
        if len(stat.owners) >= max(_LEAST_DENSE, (stop - first) // 8):
            dense.append((stat, np.full(len(stat.owners), ids.of_name(name))))
        elif len(stat.owners):
            rare.append(stat)
            rare_ids.append(ids.of_name(name))
    if rare:
        order = np.argsort(np.concatenate([each.owners for each in rare]), kind="stable")
        dense.append((join_stats(rare), np.repeat(rare_ids, [len(each.owners) for each in rare])[order]))
    return [
        encode.grouped(
            encode.message(field, encode.number(1, numbers), *_values(stat, ids)),
            stat.owners.astype(np.int64) - first,
            stop - first,
        )
        for stat, numbers in dense
    ]


def _numbers(frame: pl.DataFrame, **fields: int) -> list[Encoded]:
    columns = {field: frame[name].to_numpy() for name, field in fields.items()}
    return [encode.number(field, values, values != 0) for field, values in columns.items()]


def _map_entries(field: int, frame: pl.DataFrame, *parts: Encoded) -> Encoded:
    key = encode.number(1, frame["id"].to_numpy())
    return encode.message(field, key, encode.message(2, key, *parts))


def _plane_tails(space: Space, ids: _StatIds) -> Encoded:
    """Per plane, what follows its lines: the two metadata maps and its own stats."""
    entries, count = space.metadata, space.planes.height
    children = entries.select("child_ids").with_row_index().drop_nulls().explode("child_ids")
    encoded = _map_entries(
        4,
        entries,
        encode.text(2, entries["name"]),
        encode.text(3, entries["payload"]),
        encode.text(4, entries["display_name"]),
        *_stats(5, space.metadata_stats, ids, 0, entries.height),
        encode.grouped(
            encode.number(6, children["child_ids"].to_numpy()), children["index"].to_numpy(), entries.height
        ),
    )
    defined = entries.with_row_index().filter(~pl.col("is_missing")).sort("plane", maintain_order=True)
    declared = ids.declarations
    declarations = _map_entries(
        5, declared, encode.text(2, declared["name"]), encode.text(3, declared["description"])
    )
    return encode.join(
        encode.grouped(
            encode.gather(encoded, defined["index"].to_numpy()), defined["plane"].to_numpy(), count
        ),
        encode.grouped(declarations, declared["plane"].to_numpy(), count),
        *_stats(6, space.plane_stats, ids, 0, count),
    )


def serialize(space: Space) -> list[Piece]:
    """The bytes of the XSpace, in pieces."""
    ids = _StatIds(space)
    metadata_ids = space.metadata["id"].to_numpy()

    def encode_events(first: int) -> Encoded:
        events = space.events.at(slice(first, first + _BATCH))
        is_mixed = events.aggregated.any()
        return encode.message(
            4,
            encode.number(1, metadata_ids[events.metadata]),
            encode.number(2, events.offsets, ~events.aggregated if is_mixed else None),
            *([encode.number(5, events.offsets, events.aggregated)] if is_mixed else []),
            encode.number(3, events.durations),
            *_stats(4, space.event_stats, ids, first, first + len(events)),
        )

    lines, planes = space.lines, space.planes
    line_heads = encode.join(
        *_numbers(lines, id=1, timestamp_ns=3, duration_ps=9, display_id=10),
        encode.text(2, lines["name"]),
        encode.text(11, lines["display_name"]),
    )
    events = encode.concatenate(in_threads(encode_events, range(0, len(space.events) or 1, _BATCH)))
    events = encode.grouped(events, space.line_of(slice(0, len(space.events))), lines.height)
    encoded_lines = encode.grouped(
        encode.message(3, line_heads, events), lines["plane"].to_numpy(), planes.height
    )
    del events
    head = encode.join(*_numbers(planes, id=1), encode.text(2, planes["name"]))
    pieces: list[Piece] = [encode.flat(encode.message(1, head, encoded_lines, _plane_tails(space, ids))).data]
    for field, notes in ((2, space.errors), (3, space.warnings), (4, space.hostnames)):
        pieces += [wire.header(field, len(text)) + text for text in map(str.encode, notes)]
    return pieces
