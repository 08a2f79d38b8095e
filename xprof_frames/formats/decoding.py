"""What the two readers share: turning stored bytes and ids into text and names."""

import re
import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from xprof_frames.formats.space import UNNAMED, Problem, Space, is_text
from xprof_frames.support.arrays import Array
from xprof_frames.support.errors import BadDataError
from xprof_frames.support.limits import Limits, check_unpacked, exceeded

Buffer = bytes | bytearray | memoryview
GZIP_MAGIC = b"\x1f\x8b"
_ZEROS = re.compile(rb"\0+")
_NAMING_STATS = ("hlo_op", "hlo_module", "hlo_category", "tf_op", "name", "kernel_details")
_PIECE_BYTES = 1 << 16  # This much gzip unpacks to 64 MiB at most.


class MalformedError(BadDataError):
    """The bytes break protobuf's wire format somewhere."""


class CutGzipError(BadDataError):
    """A gzip stream is cut off or corrupt. `unpacked` holds what came before the damage."""

    def __init__(self, cause: str, unpacked: bytearray) -> None:
        super().__init__(cause)
        self.unpacked = unpacked


def gunzip(packed: Buffer, limits: Limits, already_unpacked: int = 0) -> bytearray:
    """Unpack every member of a gzip stream, and stop as soon as it passes a limit."""
    view, result, position = memoryview(packed), bytearray(), 0
    while view[position : position + 2] == GZIP_MAGIC or not position:
        member = zlib.decompressobj(wbits=31)
        while not member.eof:
            piece = view[position : position + _PIECE_BYTES]
            if not piece:
                raise CutGzipError(f"the gzip stream is cut off at byte {position:,}", result)
            try:
                result += member.decompress(piece)
            except zlib.error:
                raise CutGzipError(f"the gzip stream is corrupt after byte {position:,}", result) from None
            position += len(piece) - len(member.unused_data)
            check_unpacked(already_unpacked + len(result), position, limits)
        if padding := _ZEROS.match(view, position):  # gzip allows it between members
            position = padding.end()
    return result


class TextDecoder:
    """Decodes strings, and counts those that are damaged."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._invalid: set[bytes] = set()
        self._unpacked_bytes = 0
        self._broken: set[bytes] = set()

    def text(self, stored: bytes | str) -> str:
        if isinstance(stored, str):
            return stored
        try:
            return stored.decode()
        except UnicodeDecodeError:
            self._invalid.add(stored)
            return stored.decode(errors="replace")

    def column(self, stored: pl.Series) -> pl.Series:
        try:
            return stored.cast(pl.String)
        except pl.exceptions.PolarsError:
            return pl.Series([self.text(each) for each in stored], dtype=pl.String)

    def unpack(self, packed: bytes) -> str | None:
        try:
            unpacked = gunzip(packed, self._limits, self._unpacked_bytes)
        except CutGzipError:
            self._broken.add(packed)
            return None
        self._unpacked_bytes += len(unpacked)
        return self.text(bytes(unpacked))

    def problems(self) -> tuple[Problem, ...]:
        counted = [
            Problem(
                "info", "invalid_utf8", "strings are not UTF-8; bad bytes read as U+FFFD", len(self._invalid)
            ),
            Problem(
                "info",
                "bad_compressed_stat",
                "compressed strings do not unpack; they are null",
                len(self._broken),
            ),
        ]
        return tuple(problem for problem in counted if problem.count)


def stat_name(name: str | None, stat_id: int) -> str:
    return name.replace(UNNAMED, "\ufffd") if name else f"{UNNAMED}{stat_id}"


def check_stat_names(names: Iterable[str], limits: Limits) -> None:
    count = len({name for name in names if not name.startswith(UNNAMED)})
    if count > limits.stat_columns:
        raise exceeded(f"has {count:,} distinct stat names", "stat_columns", limits)


def check_counts(limits: Limits, **counts: int) -> None:
    for name, count in counts.items():
        if count > getattr(limits, name):
            raise exceeded(f"has {count:,} {name} or more", name, limits)


def check_names(space: Space, limits: Limits) -> None:
    """A name is spelled out once for each row that has it, so a long one multiplies."""
    names = [
        space.metadata["display_name"].fill_null(space.metadata["name"]),
        space.planes["name"],
        space.lines["name"],
    ]
    for stats in (space.metadata_stats, space.event_stats):
        for stat in filter(None, map(stats.get, _NAMING_STATS)):
            if (stat.texts.str.len_bytes() > limits.name_bytes).any():  # stats share their texts
                names.append(stat.texts.gather(stat.bits[is_text(stat.kinds)]))
    if (
        longest := pl.concat(names).str.len_bytes().fill_null(0).to_numpy().max(initial=0)
    ) > limits.name_bytes:
        raise exceeded(f"has a name of {longest:,} bytes", "name_bytes", limits)


def declared_stats(stat_metadata: pl.DataFrame) -> pl.DataFrame:
    """The declarations with a description, and those of `group_id`, by which XProf knows a grouped plane."""
    return (
        stat_metadata.filter(pl.col("description").is_not_null() | (pl.col("name") == "group_id"))
        .select("plane", "name", "description")
        .drop_nulls("name")
        .unique(["plane", "name"], keep="last", maintain_order=True)
    )


def find_ids(known: Sequence[Array], wanted: Sequence[Array] | Array) -> Array:
    """The row of each wanted (plane, id) among the known ones, which are sorted; or -1."""
    if not len(known[0]):
        return np.full(len(wanted[0]), -1)
    (planes, ids), (wanted_planes, wanted_ids) = known, wanted
    # Ids mostly count up without a gap, so the first guess is mostly right.
    first = np.minimum(np.searchsorted(planes, wanted_planes), len(ids) - 1)
    rows = (first + (wanted_ids - ids[first])).clip(0, len(ids) - 1)
    missed = np.flatnonzero((planes[rows] != wanted_planes) | (ids[rows] != wanted_ids))
    if len(missed):  # A plane and the rank of an id make one number, which can be searched for.
        distinct = np.sort(ids)
        keys = planes * len(ids) + np.searchsorted(distinct, ids)
        probes = wanted_planes[missed] * len(ids) + np.searchsorted(distinct, wanted_ids[missed])
        rows[missed] = np.minimum(np.searchsorted(keys, probes), len(keys) - 1)
    return np.where((planes[rows] == wanted_planes) & (ids[rows] == wanted_ids), rows, -1)
