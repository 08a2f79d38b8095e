"""The seal of a store's Parquet file: its checksums, in a gap before the footer where no reader looks.

    column chunks | index | length of the index, CRC of index and footer, _MAGIC | footer

The index is JSON: the file's place in the store, and the column, start, size and CRC-32 of each piece.
A file carries its own checksums, so it stays valid when a rival `convert` or a new cache replaces it.
"""

import json
import struct
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from xprof_frames.support.errors import BadDataError

_MAGIC = b"XFSEAL02"
_TRAILER = struct.Struct("<II8s")
_SMALL_BYTES = 1 << 18  # a file up to this size is one piece, and is fetched in one request


def _footer_size(end: bytes | memoryview) -> int:
    """A Parquet file ends with its metadata, the length of that in four bytes, and `PAR1`."""
    return int.from_bytes(end[-8:-4], "little") + 8


def _column_starts(metadata: Any, columns: Collection[str]) -> dict[int, str | None]:
    """The column of each chunk, by the chunk's first byte.

    A nested column's chunks go by other names. They get None, and so are verified on every read.
    """
    starts = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            name = chunk.path_in_schema
            starts[chunk.dictionary_page_offset or chunk.data_page_offset] = name if name in columns else None
    return starts


def sealed(data: memoryview, metadata: Any, columns: Collection[str], place: str) -> list[bytes | memoryview]:
    """The pieces of a plain Parquet file with its seal among them. `metadata` and `columns` describe it."""
    body, footer = data[: -_footer_size(data)], data[-_footer_size(data) :]
    owners = {0: None} | (_column_starts(metadata, columns) if len(data) > _SMALL_BYTES else {})
    starts = sorted(owners)
    pieces = [
        (owners[start], start, stop - start, zlib.crc32(body[start:stop]))
        for start, stop in zip(starts, [*starts[1:], len(body)], strict=True)
    ]
    index = json.dumps([place, pieces]).encode()
    return [body, index, _TRAILER.pack(len(index), zlib.crc32(footer, zlib.crc32(index)), _MAGIC), footer]


def has_seal(data: bytes) -> bool:
    return _MAGIC in data


def verify(
    read_at: Callable[[int, int], bytes], size: int, place: str, columns: Collection[str] | None = None
) -> None:
    """Raise a BadDataError unless the file belongs at this place, and these columns are as written."""
    for _ in verified_pieces(read_at, size, place, columns):
        pass


def verified_pieces(
    read_at: Callable[[int, int], bytes], size: int, place: str, columns: Collection[str] | None = None
) -> Iterator[tuple[int, bytes]]:
    """Verify each piece that a read of these columns needs, and give its start and its bytes.

    `read_at(count, start)` reads from the file, which has `size` bytes.
    """
    tail_start = max(size - _SMALL_BYTES, 0)
    tail = read_at(size - tail_start, tail_start)

    def before(stop: int, count: int) -> bytes:
        """The `count` bytes that end at `stop`, from the tail if that holds them."""
        if count > stop:
            raise BadDataError("its checksums are missing")
        start = stop - count
        return tail[start - tail_start : stop - tail_start] if start >= tail_start else read_at(count, start)

    footer = before(size, _footer_size(tail))
    index_size, crc, magic = _TRAILER.unpack(before(size - len(footer), _TRAILER.size))
    if magic != _MAGIC:
        raise BadDataError("its checksums are missing")
    index = before(size - len(footer) - _TRAILER.size, index_size)
    if zlib.crc32(footer, zlib.crc32(index)) != crc:
        raise BadDataError("its footer fails its checksum")
    written_for, pieces = json.loads(index.decode())
    if written_for != place:
        raise BadDataError(f"it was written as {written_for or 'a manifest'}")
    yield size - len(footer), footer
    for column, start, count, crc in pieces:
        if column is None or columns is None or column in columns:
            if zlib.crc32(piece := before(start + count, count)) != crc:
                raise BadDataError(f"bytes {start:,} to {start + count:,} fail their checksum")
            yield start, piece
