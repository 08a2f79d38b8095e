"""An instruction's category and expression, spelled as XLA prints them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from xprof_frames.hlo.syntax.module import Instruction
from xprof_frames.hlo.syntax.shape import Shape, numbered

ELEMENTWISE = frozenset(
    """abs add and clamp compare complex convert bitcast-convert count-leading-zeros ceil divide floor
    fma imag is-finite maximum minimum mulhi multiply negate not or popcnt real reduce-precision remainder
    round-nearest-afz round-nearest-even select shift-left shift-right-arithmetic
    shift-right-logical sign stochastic-convert subtract xor""".split()
)
TRANSCENDENTAL = frozenset(
    """acos acosh asin asinh atan2 atanh cbrt cosh cosine erf exp2 exponential exponential-minus-one log
    log2 log-plus-one logistic power rsqrt sine sinh sqrt tan tanh""".split()
)
_FORMATTING = frozenset({"transpose", "copy", "reshape", "dynamic-reshape"})
_FUSION_KINDS = {"kLoop": "loop", "kInput": "input", "kOutput": "output", "kCustom": "custom"}
_PACKED_LITERALS = {"u8": "u1", "s8": "i1", "u16": "<u2", "s16": "<i2", "f16": "<f2", "bf16": "<u2"}
_MAX_PRINTED_ELEMENTS = 10


def category(instruction: Instruction) -> str:
    """XLA's category of an instruction, such as `loop fusion`. Most are just the opcode."""
    opcode = instruction.opcode
    if opcode == "fusion":
        return f"{_FUSION_KINDS.get(instruction.proto.fusion_kind, 'unknown')} fusion"
    if opcode == "convolution":
        words, window = [opcode], instruction.proto.window.dimensions
        if any(each.base_dilation != 1 for each in window):
            words.append("base-dilated")
        if any(each.window_dilation != 1 for each in window):
            words.append("window-dilated")
        return " ".join(words)
    if opcode in _FORMATTING:
        return "data formatting"
    changes_dims = (
        opcode == "bitcast-convert"
        and instruction.operands
        and instruction.operands[0].shape.dims != instruction.shape.dims
    )
    is_elementwise = opcode in ELEMENTWISE or opcode in TRANSCENDENTAL or opcode in ("constant", "rng", "map")
    return "non-fusion elementwise" if is_elementwise and not changes_dims else opcode


def expression(instruction: Instruction, attributes: Iterable[tuple[str, str]]) -> str:
    """An instruction's line of HLO text, with the shapes of its operands."""
    opcode = instruction.opcode
    if opcode == "constant":
        inside = _literal(instruction)
    elif opcode == "parameter":
        inside = str(instruction.proto.parameter_number)
    else:
        inside = numbered([f"{each.shape} %{each.name}" for each in instruction.operands])
    tail = "".join([f", {key}={value}" for key, value in attributes])
    return f"%{instruction.name} = {instruction.shape} {opcode}({inside}){tail}"


def _literal(instruction: Instruction) -> str:
    """The value of a constant, or `{...}` for any but a scalar or a short list."""
    shape, literal = instruction.shape, instruction.proto.literal
    stored = getattr(literal, f"{shape.element_type}s", None)
    if stored is None or shape.element_count > _MAX_PRINTED_ELEMENTS or shape.rank > 1:
        return "{...}"
    if dtype := _PACKED_LITERALS.get(shape.element_type):
        array = np.frombuffer(stored, dtype, len(stored) // np.dtype(dtype).itemsize)
        if shape.element_type == "bf16":  # the upper half of an f32
            array = (array.astype("<u4") << 16).view("<f4")
        stored = array.tolist()
    if len(stored) != shape.element_count or not instruction.proto.HasField("literal"):
        return "{...}"
    texts = [_number(value, shape) for value in stored]
    return "{" + ", ".join(texts) + "}" if shape.rank else texts[0]


def _number(value: Any, shape: Shape) -> str:
    if isinstance(value, bool):
        return str(int(value)) if shape.rank else str(value).lower()
    if isinstance(value, int):
        return str(value)
    if shape.element_type in ("bf16", "f16"):
        return f"{value:.{4 if shape.element_type == 'bf16' else 5}g}"
    # The short form where it reads back exactly, else all digits.
    dtype, short, full = (np.float32, 6, 9) if shape.element_type == "f32" else (np.float64, 15, 17)
    is_exact = not math.isfinite(value) or dtype(f"{value:.{short}g}") == dtype(value)
    return f"{value:.{short if is_exact else full}g}"
