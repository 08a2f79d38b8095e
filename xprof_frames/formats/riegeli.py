"""The records of a Riegeli file, which JAX writes to get past protobuf's 2 GB.

A file is a row of chunks, interrupted by a block header every 64 KiB. Each header and each chunk's
data has a hash.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from xprof_frames.formats.highway import highway_hash
from xprof_frames.formats.wire import read_varint
from xprof_frames.support.errors import BadDataError
from xprof_frames.support.limits import Limits, check_unpacked

MAGIC = bytes.fromhex("83af70d10d884a3f")
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 1 << 16, 24, 40
_CODECS = {ord("b"): "brotli", ord("z"): "zstd", ord("s"): "snappy"}
_WITHOUT_RECORDS = b"smp"  # signature, file metadata, padding
_SIMPLE, _TRANSPOSED = b"rt"


class _Chunk(NamedTuple):
    start: int
    body_start: int
    size: int
    body_hash: int
    kind: int
    record_count: int
    decoded_size: int


def records(data: memoryview, limits: Limits, losses: list[str] | None = None) -> Iterator[memoryview]:
    """Each record in turn. Only one chunk is unpacked at a time.

    With a list of `losses`, a damaged chunk is described there and skipped.
    """
    unpacked = 0
    for chunk, body in _whole_chunks(data, losses):
        if chunk.kind == _SIMPLE:
            unpacked += chunk.decoded_size
            check_unpacked(unpacked, chunk.body_start + chunk.size, limits)
            try:
                yield from _simple_records(body, chunk.record_count, chunk.decoded_size)
            except BadDataError as error:
                raise BadDataError(f"the Riegeli chunk at byte {chunk.start:,} is corrupt: {error}") from None
        elif chunk.kind not in _WITHOUT_RECORDS:
            name = "transposed" if chunk.kind == _TRANSPOSED else f"of unknown type {chunk.kind:#x}"
            raise BadDataError(
                f"the Riegeli chunk at byte {chunk.start:,} is {name}; only simple chunks can be read"
            )


def _whole_chunks(data: memoryview, losses: list[str] | None) -> Iterator[tuple[_Chunk, memoryview]]:
    start = 0
    while start < len(data):
        chunk = _chunk_at(data, start)
        if not chunk:
            _report_damage(start, "header", losses)
            start = _next_whole_header(data, start)
            continue
        body, end = _read(data, chunk.body_start, chunk.size)
        if highway_hash(body) == chunk.body_hash:
            yield chunk, body
        else:
            _report_damage(start, "data", losses)
        # A chunk is padded to a byte per record, and never ends in or right after a block header.
        padded = start + chunk.record_count
        if 0 < padded % _BLOCK <= _BLOCK_HEADER:
            padded += _BLOCK_HEADER + 1 - padded % _BLOCK
        start = max(end, padded)
        if start > len(data):
            raise BadDataError(f"is cut off at byte {len(data):,}, in the padding of a Riegeli chunk")


def _report_damage(start: int, part: str, losses: list[str] | None) -> None:
    cause = f"the Riegeli chunk at byte {start:,} is damaged: its {part} does not match its hash"
    if losses is None:
        raise BadDataError(f"{cause}; on_error='salvage' or --on-error salvage reads the other chunks")
    losses.append(cause)


def _is_whole(header: memoryview) -> bool:
    return len(header) > 8 and highway_hash(header[8:]) == int.from_bytes(header[:8], "little")


def _chunk_at(data: memoryview, start: int) -> _Chunk | None:
    header, body_start = _read(data, start, _CHUNK_HEADER)
    _, size, body_hash, kind_and_count, decoded_size = struct.unpack("<5Q", header)
    chunk = _Chunk(
        start, body_start, size, body_hash, kind_and_count & 0xFF, kind_and_count >> 8, decoded_size
    )
    return chunk if _is_whole(header) else None


def _next_whole_header(data: memoryview, damaged: int) -> int:
    """Where the chunk after one of unknown size starts, or else the end of the data."""
    # A block header tells where the chunk that it interrupts begins and ends.
    block = damaged - damaged % _BLOCK + _BLOCK
    last = min(block, len(data) - _CHUNK_HEADER)
    for start in range(damaged + 1, last + 1):
        if not 0 < start % _BLOCK <= _BLOCK_HEADER and _chunk_at(data, start):
            return start
    for boundary in range(block, len(data) - _BLOCK_HEADER, _BLOCK):
        if _is_whole(header := data[boundary : boundary + _BLOCK_HEADER]):
            _, since_start, until_end = struct.unpack("<3Q", header)
            begin = boundary - since_start
            return int(begin if begin > last else boundary + max(until_end, 1))
    return len(data)


def _read(data: memoryview, position: int, size: int) -> tuple[memoryview, int]:
    """`size` bytes without the block headers among them, and the position after them."""
    pieces, start = [], position
    while size:
        if position % _BLOCK == 0:
            position += _BLOCK_HEADER
        if position + size > len(data):
            raise BadDataError(f"is cut off at byte {len(data):,}, in Riegeli data from byte {start:,}")
        step = min(size, _BLOCK - position % _BLOCK)
        pieces.append(data[position : position + step])
        position, size = position + step, size - step
    return memoryview(b"".join(pieces)), position


def _simple_records(body: memoryview, count: int, decoded_size: int) -> Iterator[memoryview]:
    """A simple chunk holds a byte that names the codec, the records' sizes, and then the records."""
    sizes_length, position = read_varint(body, 1, len(body))
    most_sizes = 10 * min(count, decoded_size + len(body))
    sizes = _unpack(body[0], body[position : position + sizes_length], most_sizes)
    values = _unpack(body[0], body[position + sizes_length :], decoded_size)
    position = start = 0
    for _ in range(count):
        size, position = read_varint(sizes, position, len(sizes))
        if start + size > len(values):
            raise BadDataError("a record runs past its end")
        yield values[start : start + size]
        start += size
    if start != len(values):
        raise BadDataError("its records do not fill it")


def _unpack(compression: int, packed: memoryview, most: int) -> memoryview:
    import pyarrow as pa

    if not compression:
        return packed
    if compression not in _CODECS:
        raise BadDataError(f"unknown compression {compression:#x}")
    size, position = read_varint(packed, 0, len(packed))
    if size > most:
        raise BadDataError("its sizes disagree")
    try:
        if _CODECS[compression] == "snappy":  # has no stream form, and carries its own size
            is_whole = read_varint(packed, position, len(packed))[0] == size
            unpacked = pa.decompress(packed[position:], size, "snappy")
        else:
            stream = pa.CompressedInputStream(pa.BufferReader(packed[position:]), _CODECS[compression])
            unpacked = stream.read_buffer(size + 1)
            is_whole = len(unpacked) == size
    except (OSError, pa.ArrowInvalid):
        is_whole = False
    if not is_whole:
        raise BadDataError(f"its {_CODECS[compression]} data does not unpack")
    return memoryview(unpacked).cast("B") if size else memoryview(b"")
