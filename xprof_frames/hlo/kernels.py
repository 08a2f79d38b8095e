"""The bytes of a custom kernel, of which only the shapes are known."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from xprof_frames.hlo.syntax.shape import MOST_BYTES, Shape
from xprof_frames.support.errors import XprofFramesError

# These calls mark, allocate or reinterpret a buffer, and do not go through its bytes.
_MARKERS = re.compile(
    r"Sharding|SPMD\w+|xla\.sdy\..*|\w*Bitcast|(Allocate|Create)Buffer\w*|Pin|Unpin|MoveTo(Host|Device)"
    r"|annotate_device_placement|Assume\w+|LayoutConstraint|NopReturnToken|__xla_gpu_assert"
)
_CALL = re.compile(r' = (.*?) custom-call\((.*?)\), .*?custom_call_target="([^"]*)"')
_OPERAND_NAME = re.compile(r" %[^\s,]+")
_ALIASED_OPERAND = re.compile(r"\}: \((\d+), \{")
_UNKNOWN = None, None


def is_marker(target: str) -> bool:
    return bool(_MARKERS.fullmatch(target))


def moved_bytes(
    target: str, operands: Sequence[Shape], results: Sequence[Shape], aliased: Iterable[int]
) -> tuple[int | None, int | None]:
    """The bytes that a kernel reads and writes, taking each operand and result once.

    `aliased` gives the positions of the operands that it updates in place.
    """
    read, written = ([each.size_bytes for each in shapes] for shapes in (operands, results))
    if is_marker(target) or None in read or None in written:
        return _UNKNOWN
    all_read, all_written = sum(filter(None, read)), sum(filter(None, written))
    # Of a large buffer that it updates, such as a cache of keys and values, it touches an unknown part.
    largest = max((read[position] or 0 for position in aliased if 0 <= position < len(read)), default=0)
    if 0 < all_read - largest < largest or max(all_read, all_written) >= MOST_BYTES:
        return _UNKNOWN
    return all_read, all_written


@lru_cache(maxsize=4096)
def bytes_of_expression(text: str) -> tuple[int | None, int | None]:
    """`moved_bytes` from the HLO text of a custom call. A TPU op has that even without its program."""
    if not (call := _CALL.search(text)):
        return _UNKNOWN
    try:
        result, operands = Shape.from_text(call[1]), Shape.from_text(f"({_OPERAND_NAME.sub('', call[2])})")
    except XprofFramesError:
        return _UNKNOWN
    return moved_bytes(call[3], operands.elements, [result], map(int, _ALIASED_OPERAND.findall(text)))
