"""Protobuf's framing, a field at a time. It is too slow for the events of a whole profile."""

from collections.abc import Iterator
from typing import NamedTuple

from xprof_frames.support.errors import BadDataError

VARINT, FIXED64, BYTES, GROUP_START, GROUP_END, FIXED32 = range(6)


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    body: int  # where the value starts
    end: int  # may lie past the data


class FramingError(BadDataError):
    def __init__(self, offset: int, is_cut_off: bool) -> None:
        super().__init__(f"a number at byte {offset:,} is {'cut off' if is_cut_off else 'malformed'}")
        self.offset, self.is_cut_off = offset, is_cut_off


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def header(number: int, size: int) -> bytes:
    """What stands before a string or message of this size."""
    return varint(number << 3 | BYTES) + varint(size)


def read_varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    """The number that starts here, and the position after it."""
    value = 0
    for position in range(start, min(end, start + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise FramingError(start, end < start + 10)


def fields(data: memoryview, start: int, end: int) -> Iterator[Field]:
    """The fields between two offsets. The two ends of a group count as fields."""
    while start < end:
        tag, body = read_varint(data, start, end)
        if not 8 <= tag < 2**32 or tag & 7 > FIXED32:
            raise FramingError(start, False)
        if tag & 7 == BYTES:
            size, body = read_varint(data, body, end)
        elif tag & 7 == VARINT:
            size = read_varint(data, body, end)[1] - body
        else:
            size = {FIXED64: 8, FIXED32: 4}.get(tag & 7, 0)
        yield Field(tag >> 3, tag & 7, start, body, body + size)
        start = body + size
