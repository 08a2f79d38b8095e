"""What a pattern is given, and what it gives."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xprof_frames.hlo import attention, products
from xprof_frames.hlo.costs import CostModel, is_free
from xprof_frames.hlo.schedule import CONTROL_FLOW
from xprof_frames.hlo.syntax import flow
from xprof_frames.hlo.syntax.module import Computation, Instruction
from xprof_frames.hlo.syntax.shape import Shape

_FLOPS_PER_BYTE = 300  # as on an H100, in 16 bits


class After(NamedTuple):
    """What an op would cost once the mistake is mended."""

    keep: float = 0  # the part of its work that remains
    efficiency: float | None = None  # the share of the peak at which that would run; by default, as now


@dataclass
class Match:
    """One place where a program makes a mistake."""

    at: Instruction  # whose line is named
    seen: str  # the shape, type or dimension, as a clause
    advice: str
    ops: dict[Instruction, After]
    elements: int | None = None  # Buffers of this many elements would go.


def text(shape: Shape) -> str:
    return f"{shape.element_type}[{','.join(map(str, shape.dims))}]"


class Program:
    """A program's ops, with what several patterns ask about them."""

    def __init__(self, model: CostModel) -> None:
        self.model, self.module = model, model.module

    @cached_property
    def bodies(self) -> dict[Computation, Instruction | None]:
        """The computations whose instructions run as ops, each with the innermost `while` around it."""
        places: dict[Computation, Instruction | None] = {self.module.entry: None}
        for computation in reversed(self.module.callees_first):
            for each in computation.instructions if computation in places else ():
                if each.opcode in (*CONTROL_FLOW, "async-start"):
                    places |= dict.fromkeys(
                        each.calls, each if each.opcode == "while" else places[computation]
                    )
        return places

    @cached_property
    def ops(self) -> list[Instruction]:
        return [
            each
            for body in self.bodies
            for each in body.instructions
            if not is_free(each) and each.opcode not in CONTROL_FLOW
        ]

    @cached_property
    def products(self) -> dict[Instruction, list[Instruction]]:
        """The matrix products and convolutions in each op that has any."""
        inside = ((op, list(filter(products.is_product, flow.within(op)))) for op in self.ops)
        return {
            op: multiplying
            for op, multiplying in inside
            if multiplying and all(len(each.operands) > 1 and each.shape.arrays for each in multiplying)
        }

    @cached_property
    def weights(self) -> dict[Instruction, float]:
        """Each op's part of the program's time, on a device that does so many FLOPs per byte."""
        turns = {self.module.entry: 1}
        for body, loop in self.bodies.items():
            turns[body] = (self.module.trip_count(loop) or 1) * turns.get(loop.computation, 1) if loop else 1
        times = {
            op: turns[op.computation]
            * max((cost.flops or 0) / _FLOPS_PER_BYTE, (cost.read_bytes or 0) + (cost.written_bytes or 0))
            for op in self.ops
            for cost in [self.model.cost(op)]
        }
        whole = sum(times.values()) or 1
        return {op: time / whole for op, time in times.items()}

    @cached_property
    def _neighbours(self) -> dict[tuple[Instruction, int], set[Instruction]]:
        """By an instruction and a number of elements, those with which it shares an array of that size."""
        edges = defaultdict[tuple[Instruction, int], set[Instruction]](set)
        for user in (each for body in self.bodies for each in body.instructions):
            for operand in user.operands if user.opcode not in ("tuple", "while") else ():
                shape = user.shape if user.opcode == "get-tuple-element" else operand.shape
                if operand.opcode not in ("parameter", "while") and shape.rank > 1:
                    edges[user, shape.element_count].add(operand)
                    edges[operand, shape.element_count].add(user)
        return edges

    def sharing(self, product: Instruction) -> list[Instruction]:
        """The ops that a product's result passes through, as long as it keeps its number of elements.

        Other products that make or take an array of that size are included, and end the search.
        """
        count, reached = self.products[product][0].shape.arrays[0].element_count, {product: None}
        waiting = [product]
        while waiting:
            for other in self._neighbours.get((waiting.pop(), count), ()):
                if other not in reached:
                    reached[other] = None
                    is_end = other in self.products or attention.is_attention(other)
                    waiting += [] if is_end else [other]
        return [each for each in reached if not is_free(each)]
