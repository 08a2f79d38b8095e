"""Where a copy goes and how much it moves, read from its HLO text."""

import functools
import re
from typing import NamedTuple

from xprof_frames.hlo.collectives import EXPRESSION, arrays_in, total_bytes
from xprof_frames.hlo.syntax.shape import Shape
from xprof_frames.support.errors import UsageError

_MAIN, _HOST = 0, 5  # memory spaces; on a TPU the others, such as VMEM, are on the chip


class Copy(NamedTuple):
    direction: str | None = None
    payload_bytes: int | None = None


def _space(array: Shape) -> int:
    """The memory space that an array's layout names."""
    marked = re.search(r"S\((\d{1,9})\)", array.tiling)
    return int(marked[1]) if marked else _MAIN


def _direction(source: Shape, target: Shape) -> str:
    spaces = _space(source), _space(target)
    if spaces[1] == _HOST:
        return "on_host" if spaces[0] == _HOST else "to_host"
    if spaces[0] == _HOST:
        return "to_device"
    return "on_device" if spaces == (_MAIN, _MAIN) else "on_chip"


def _of_fusion(operands: list[Shape], results: list[Shape]) -> Copy:
    """The copy that a fusion makes to or from the host.

    It may slice or update, so the size is known only where one array crosses whole.
    """
    read, written = ([each for each in arrays if _space(each) == _HOST] for arrays in (operands, results))
    if not read and not written:
        return Copy()
    crossing = written or results
    is_whole = len(results) == 1 and not (read and written)
    is_whole = is_whole and any(each.dims == results[0].dims for each in read or operands)
    return Copy("to_host" if written else "to_device", total_bytes(crossing) if is_whole else None)


@functools.lru_cache(maxsize=4096)
def from_text(expression: str) -> Copy:
    """What the text of an op tells, given that it is a copy or one end of it."""
    if not (parts := EXPRESSION.match(expression)):
        return Copy()
    try:
        results, operands = arrays_in(parts[1]), arrays_in(parts[3])
    except UsageError:
        return Copy()
    opcode = parts[2]
    if opcode in ("infeed", "recv", "recv-done"):
        return Copy("to_device", total_bytes(results if opcode == "infeed" else results[:1]))
    if opcode in ("outfeed", "send", "send-done"):
        return Copy("to_host", total_bytes(operands if opcode == "outfeed" else operands[:1]))
    if opcode == "fusion":
        return _of_fusion(operands, results)
    # The tuple of an async copy is (target, source, flag); that of other ops is (operands, result, flag).
    if opcode == "copy-done":
        operands = operands[1:]
    elif opcode.endswith("-start") and opcode != "copy-start":
        results = results[len(operands) :]
    if not operands or not results or not re.match("copy|async-|(dynamic-)?(update-)?slice", opcode):
        return Copy()
    if re.search("update[-_]slice", f"{expression.split()[0]} {opcode}") and len(operands) > 1:
        return Copy(_direction(operands[1], results[0]), total_bytes(operands[1:2]))
    # A wrapper with several operands that gives back the first one's shape may update only a part of it.
    if opcode.startswith("async-") and operands[0].dims == results[0].dims:
        inputs = operands[:-2] if opcode == "async-done" else operands
        if len(inputs) > 1:
            return Copy(_direction(inputs[1], results[0]), total_bytes(inputs[1:2]))
    return Copy(_direction(operands[0], results[0]), total_bytes(results[:1]))
