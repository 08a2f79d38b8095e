"""The plain reader: protobuf's own parser and a Python loop.

It takes over where the C scanner could not be built, and it is the scanner's check in the tests.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from xprof_frames.formats.decoding import (
    MalformedError,
    TextDecoder,
    check_stat_names,
    declared_stats,
    stat_name,
)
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
from xprof_frames.support.errors import BadDataError
from xprof_frames.support.limits import Limits

if TYPE_CHECKING:
    from xprof_frames.proto.xplane_pb2 import XStat

PROTOBUF_MAX_BYTES = 2**31 - 1


class _StatCollector:
    def __init__(self, decoder: TextDecoder) -> None:
        self.decoder = decoder
        self.values: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        self.texts: dict[str | None, int] = {}
        self.blobs: dict[bytes, int] = {}

    def add(self, owner: int, stats: Iterable[XStat], names: dict[int, str]) -> None:
        for stat in stats:
            field = stat.WhichOneof("value")
            kind = Kind[field.removesuffix("_value").upper()] if field else Kind.NONE
            bits = self.bits(kind, getattr(stat, field) if field else 0, names)
            self.values[stat_name(names.get(stat.metadata_id), stat.metadata_id)].append((owner, kind, bits))

    def bits(self, kind: Kind, value: Any, names: dict[int, str]) -> int:
        match kind:
            case Kind.DOUBLE:
                return int.from_bytes(struct.pack("<d", value), "little")
            case Kind.BYTES:
                return self.blobs.setdefault(value, len(self.blobs))
            case Kind.STR:
                text: str | None = self.decoder.text(value)
            case Kind.REF:
                text = names.get(value - (value >> 63 << 64))
            case Kind.COMPRESSED_STR:
                text = self.decoder.unpack(value)
            case _:
                return int(value) % 2**64
        return self.texts.setdefault(text, len(self.texts))

    def stats(self) -> Stats:
        texts = pl.Series(list(self.texts), dtype=pl.String)
        blobs = pl.Series(list(self.blobs), dtype=pl.Binary)
        columns = {name: np.array(self.values[name], np.uint64).T for name in sorted(self.values)}
        return {
            name: Stat(owners.astype(np.uint32), kinds.astype(np.uint8), bits.copy(), texts, blobs)
            for name, (owners, kinds, bits) in columns.items()
        }


def parse(data: memoryview, limits: Limits) -> Space:
    from google.protobuf.message import DecodeError

    from xprof_frames.proto.xplane_pb2 import XSpace

    if len(data) > PROTOBUF_MAX_BYTES:
        raise BadDataError(
            "is past protobuf's 2 GB limit, and needs the C scanner: install with a C compiler"
        )
    try:
        message = XSpace.FromString(bytes(data))
    except DecodeError as error:
        raise MalformedError(str(error)) from None

    decoder = TextDecoder(limits)

    def name(stored: str | bytes) -> str | None:
        return decoder.text(stored) or None

    plane_stats, metadata_stats, event_stats = (_StatCollector(decoder) for _ in range(3))
    planes, lines, declared = [], [], []
    metadata: list[tuple[Any, ...]] = []
    events: list[tuple[int, int, int, int, bool]] = []
    for number, plane in enumerate(message.planes):
        planes.append((plane.id, name(plane.name)))
        names = {key: decoder.text(entry.name) for key, entry in plane.stat_metadata.items()}
        declared += [
            (number, names[key] or None, name(plane.stat_metadata[key].description)) for key in sorted(names)
        ]
        plane_stats.add(number, plane.stats, names)
        for key in sorted(plane.event_metadata):
            entry = plane.event_metadata[key]
            metadata_stats.add(len(metadata), entry.stats, names)
            texts = name(entry.name), name(entry.display_name)
            metadata.append(
                (number, key, *texts, entry.metadata or None, list(entry.child_id) or None, False)
            )
        for line in plane.lines:
            numbers = len(line.events), line.id, line.display_id, line.timestamp_ns, line.duration_ps
            lines.append((number, *numbers, name(line.name), name(line.display_name)))
            for event in line.events:
                event_stats.add(len(events), event.stats, names)
                offset = event.offset_ps or event.num_occurrences
                events.append(
                    (number, event.metadata_id, offset, event.duration_ps, event.HasField("num_occurrences"))
                )
    check_stat_names([*plane_stats.values, *metadata_stats.values, *event_stats.values], limits)

    missing = {event[:2] for event in events} - {entry[:2] for entry in metadata}
    metadata += [(*key, None, None, None, None, True) for key in sorted(missing)]
    row_of = {entry[:2]: row for row, entry in enumerate(metadata)}
    columns = np.array([(row_of[event[:2]], *event[2:]) for event in events], np.int64).reshape(-1, 4).T
    return Space(
        planes=pl.DataFrame(planes, PLANES, orient="row"),
        lines=pl.DataFrame(lines, LINES, orient="row"),
        metadata=pl.DataFrame(metadata, METADATA, orient="row"),
        events=Events(
            columns[0].astype(np.uint32), columns[1].copy(), columns[2].copy(), columns[3].astype(bool)
        ),
        plane_stats=plane_stats.stats(),
        metadata_stats=metadata_stats.stats(),
        event_stats=event_stats.stats(),
        declared_stats=declared_stats(pl.DataFrame(declared, DECLARED_STATS, orient="row")),
        hostnames=tuple(map(decoder.text, message.hostnames)),
        errors=tuple(map(decoder.text, message.errors)),
        warnings=tuple(map(decoder.text, message.warnings)),
        problems=decoder.problems(),
    )
