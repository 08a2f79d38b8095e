"""Matrix products that multiply mostly zeros. Those FLOPs are no part of the model's."""

from typing import NamedTuple

from xprof_frames.hlo.syntax import flow
from xprof_frames.hlo.syntax.module import Instruction

_MOST_DEPTH = 4  # of the logic that makes a mask


class Waste(NamedTuple):
    kind: str  # `one_hot` or `ragged`
    factor: Instruction  # the operand that is mostly zeros
    size: int  # one in so many of its elements is of use


def _positions(
    mask: Instruction, directions: tuple[str, ...], depth: int = _MOST_DEPTH
) -> Instruction | None:
    """The `iota` that a mask compares with computed values, in one of these directions."""
    mask = flow.unspread(mask)
    if mask.opcode == "compare" and mask.proto.comparison_direction in directions:
        sides = sorted(map(flow.unspread, mask.operands), key=lambda each: each.opcode != "iota")
        return (
            sides[0] if sides[0].opcode == "iota" and sides[-1].opcode not in ("iota", "constant") else None
        )
    inner = (
        _positions(each, directions, depth - 1) for each in mask.operands if mask.opcode == "and" and depth
    )
    return next(filter(None, inner), None)


def _one_hot_size(made: Instruction) -> int | None:
    if made.opcode == "select" and all(
        flow.unspread(each).opcode == "constant" for each in made.operands[1:]
    ):
        made = flow.source(made.operands[0])
    iota = _positions(made, ("EQ",), 0) if made.opcode == "compare" else None
    return iota.shape.dims[iota.proto.dimensions[0]] if iota else None


def _groups(made: Instruction) -> int | None:
    """How often a matrix is repeated, with all but one range of its rows masked in each copy."""
    if made.opcode != "select" or flow.unspread(made.operands[2]).opcode != "constant":
        return None
    copies = flow.source(made.operands[1])
    if copies.opcode != "broadcast" or copies.operands[0].shape.rank < 2:
        return None
    count = copies.shape.element_count // max(copies.operands[0].shape.element_count, 1)
    return count if _positions(made.operands[0], ("GE", "GT", "LE", "LT")) else None


def of_product(product: Instruction) -> Waste | None:
    """Why most of this product is wasted, if it is."""
    try:
        for factor in product.operands[:2]:
            made = flow.source(factor)
            if (size := _one_hot_size(made)) and size > 1:
                return Waste("one_hot", factor, size)
            if (size := _groups(made)) and size > 1:
                return Waste("ragged", factor, size)
    except IndexError:  # an instruction whose fields contradict each other
        pass
    return None
