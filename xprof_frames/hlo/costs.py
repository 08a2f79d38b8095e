"""FLOPs and bytes of one execution of an instruction. docs/hlo.md gives the rules."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from xprof_frames.core.names import COLLECTIVES
from xprof_frames.hlo import attention, kernels, products, waste
from xprof_frames.hlo.syntax import flow
from xprof_frames.hlo.syntax.module import Computation, Instruction, Module
from xprof_frames.hlo.syntax.shape import MOST_BYTES, Shape
from xprof_frames.hlo.syntax.text import ELEMENTWISE, TRANSCENDENTAL

_FREE = frozenset(
    """parameter constant tuple get-tuple-element bitcast after-all add-dependency opt-barrier domain
    partition-id replica-id get-dimension-size""".split()
)
_MOVING = frozenset(
    """broadcast concatenate copy copy-start dynamic-reshape dynamic-slice dynamic-update-slice gather
    infeed iota outfeed pad recv reshape reverse rng rng-bit-generator rng-get-and-update-state send
    set-dimension-size shuffle slice transpose""".split()
)
_SLICING = ("slice", "dynamic-slice", "gather")
_ONE_FOR_ONE = ELEMENTWISE | TRANSCENDENTAL | {"bitcast", "copy", "reshape", "reverse", "transpose", "reduce"}
_SOLVER_CALLS = {
    "cholesky": re.compile(r"__cusolver\$cholesky|(lapack_[sdcz]|(cu|hip)solver_)potrf_ffi"),
    "triangular-solve": re.compile(r"__cublas\$triangularSolve|lapack_[sdcz]trsm_ffi"),
}
_REORDERING_CALL = "__cudnn$convReorderFilter"
_MOST_RECURSION = 30  # deeper programs are costed from the bottom up


class Cost(NamedTuple):
    """What one execution costs. A part that is unknown is None."""

    flops: float | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None


def _total(values: Iterable[Any]) -> Any:
    """The sum, or None if any value is unknown."""
    listed = list(values)
    return None if None in listed else sum(listed)


def _bytes(instructions: Iterable[Instruction]) -> int | None:
    total: int | None = _total([each.shape.size_bytes for each in instructions])
    return total


def is_free(instruction: Instruction) -> bool:
    """Whether it only names a value, or waits for work that another instruction began."""
    return instruction.opcode in _FREE or instruction.opcode.endswith(("-done", "async-update"))


class CostModel:
    """Estimates what the instructions of one program cost."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._of_computation: dict[Computation, Cost] = {}
        self._of_fusion: dict[Computation, Cost] = {}
        if module.depth > _MOST_RECURSION:
            for computation in module.callees_first:
                self._callee(computation)

    @cached_property
    def multiplies(self) -> bool:
        """Whether the program has a matrix product, a convolution or fused attention."""
        return any(
            products.is_product(each) or attention.is_attention(each) for each in self.module.instructions()
        )

    @cached_property
    def argument_bytes(self) -> int:
        arguments = (each for each in self.module.entry.instructions if each.opcode == "parameter")
        return sum(array.size_bytes or 0 for each in arguments for array in each.shape.arrays)

    def cost(self, instruction: Instruction) -> Cost:
        """The cost of an instruction. Nothing is known of one whose fields contradict each other."""
        try:
            cost = self._cost(instruction)
            flops = None if cost.flops is None else float(cost.flops)
        except (LookupError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError):
            return Cost()
        return Cost(flops, *(size if size is not None and size < MOST_BYTES else None for size in cost[1:]))

    def matmul_type(self, instruction: Instruction) -> str | None:
        """The widest type that it multiplies in a matrix product or convolution."""
        if attention.is_attention(instruction) and instruction.operands:
            return instruction.operands[0].shape.element_type
        inside = filter(products.is_product, flow.within(instruction))
        factors = [operand.shape for each in inside for operand in each.operands[:2]]
        return max(factors, key=lambda shape: shape.element_bits).element_type if factors else None

    def matmul_unit(self, instruction: Instruction) -> tuple[str | None, int | None]:
        """The type in which a GPU multiplies the widest product, and how many passes that takes."""
        if (stored := self.matmul_type(instruction)) is None:
            return None, None
        inside = filter(products.is_product, flow.within(instruction))
        widest = (
            each for each in inside if stored in (operand.shape.element_type for operand in each.operands[:2])
        )
        product = next(widest, instruction)
        return products.unit(product, stored, self.module.backend_config(product))

    def model_flops(self, instruction: Instruction) -> float | None:
        """The FLOPs without padding, multiplied zeros, or what attention computes again; else None."""
        for product in filter(products.is_product, flow.within(instruction)):
            if (wasted := waste.of_product(product)) and (whole := self.cost(instruction).flops):
                return whole / wasted.size
        if products.is_library_convolution(instruction) and self.cost(instruction).flops is not None:
            return products.flops_of_call(instruction, {}, with_padding=False)
        if not attention.is_attention(instruction):
            return None
        flops = attention.flops(instruction, self.module.backend_config(instruction))
        return flops.of_model if flops else None

    def _callee(self, computation: Computation) -> Cost:
        """The cost of all instructions of a computation."""
        if computation not in self._of_computation:
            costs = [self.cost(each) for each in computation.instructions]
            self._of_computation[computation] = Cost(*map(_total, zip(*costs, strict=True)))
        return self._of_computation[computation]

    def _cost(self, instruction: Instruction) -> Cost:
        opcode = instruction.opcode
        if is_free(instruction):
            return Cost(0, 0, 0)
        if opcode in ("call", "async-start"):
            return self._callee(instruction.calls[0])
        if opcode == "while":
            if (trips := self.module.trip_count(instruction)) is None:
                return Cost()
            body_cost = self._callee(instruction.calls[0])
            return Cost._make(None if each is None else each * trips for each in body_cost)
        if opcode == "conditional":
            return Cost()
        if opcode == "fusion":
            return self._fusion(instruction.calls[0])
        if (routine := _routine(instruction)) in _SOLVER_CALLS:
            return _triangular(routine, instruction)
        if opcode == "custom-call":
            return self._library_call(instruction)
        reads = _total(_read_of(instruction, position) for position in range(len(instruction.operands)))
        return Cost(self._flops(instruction), reads, _written_by(instruction))

    def _fusion(self, body: Computation) -> Cost:
        """A fusion computes and reads only the part of each value that its results need."""
        if body not in self._of_fusion:
            needed = _needed_shares(body)
            costs = ((self.cost(each).flops, needed[each]) for each in body.instructions)
            sizes = (
                (each.shape.size_bytes, needed[each])
                for each in body.instructions
                if each.opcode == "parameter"
            )
            flops, reads = (
                _total(
                    None if whole is None else whole if share == 1 else round(whole * share)
                    for whole, share in parts
                )
                for parts in (costs, sizes)
            )
            self._of_fusion[body] = Cost(flops, reads, _fusion_writes(body))
        return self._of_fusion[body]

    def _flops(self, instruction: Instruction) -> float | None:
        opcode, proto, count = instruction.opcode, instruction.proto, instruction.shape.element_count
        shapes = [each.shape for each in instruction.operands]
        if opcode in ELEMENTWISE:
            return count * (2 if opcode == "fma" else 1)
        if opcode in TRANSCENDENTAL or opcode in _MOVING:
            return 0
        if products.is_product(instruction):
            return products.flops(instruction)
        if opcode == "fft":  # XLA's four multiply-adds per element and stage
            return 8 * shapes[0].element_count * sum(size.bit_length() - 1 for size in proto.fft_length)
        if opcode == "sort":
            return shapes[0].element_count * math.ceil(math.log2(max(shapes[0].dims[proto.dimensions[0]], 1)))
        if opcode == "topk":
            return shapes[0].element_count
        if opcode.startswith(("all-reduce", "reduce-scatter", "collective-reduce")):
            return sum(each.element_count for each in shapes)
        if opcode.startswith(COLLECTIVES):
            return 0
        return self._flops_of_callees(instruction)

    def _flops_of_callees(self, instruction: Instruction) -> float | None:
        """The FLOPs of an instruction that calls a computation per element, such as `reduce`; else None."""
        shapes = [each.shape for each in instruction.operands]
        results = instruction.shape.arrays[0].element_count if instruction.shape.arrays else 0
        window = math.prod(each.size for each in instruction.proto.window.dimensions)
        match instruction.opcode:
            case "reduce":
                calls = [max(shapes[0].element_count - results, 0)]
            case "reduce-window":
                calls = [(window - 1) * results]
            case "select-and-scatter":
                calls = [(window - 1) * shapes[1].element_count, shapes[1].element_count]
            case "scatter":
                calls = [shapes[-1].element_count]
            case "scan":
                calls = [shapes[0].dims[instruction.proto.dimensions[0]]]
            case "map":
                calls = [results]
            case _:
                return None
        each_call = [self._callee(callee).flops for callee in instruction.calls]
        flops: float | None = _total(
            None if cost is None else cost * times for cost, times in zip(each_call, calls, strict=True)
        )
        return flops

    def _library_call(self, call: Instruction) -> Cost:
        if call.proto.custom_call_target.startswith(_REORDERING_CALL):
            return Cost(0, _bytes(call.operands), _bytes(call.operands))
        if not products.is_product(call):
            return self._custom_kernel(call)
        flops = products.flops_of_call(call, json.loads(self.module.backend_config(call) or b"{}"))
        return Cost(flops, _bytes(call.operands), call.shape.arrays[0].size_bytes)  # the rest is workspace

    def _custom_kernel(self, call: Instruction) -> Cost:
        results, flops = list(call.shape.arrays), None
        if attention.is_attention(call):
            flops = attention.flops(call, self.module.backend_config(call))
            if results[-1].element_type == "u8":  # its workspace
                results.pop()
        aliased = (each.operand_index for each in call.proto.output_operand_aliasing)
        operands = [each.shape for each in call.operands]
        sizes = kernels.moved_bytes(call.proto.custom_call_target, operands, results, aliased)
        return Cost(flops.spent if flops else None, *sizes)


def _result(instruction: Instruction) -> Shape:
    """The shape of what an instruction writes. An async start also carries its operands and context."""
    if instruction.opcode == "copy-start":
        return instruction.shape.elements[0]
    if instruction.opcode in ("all-gather-start", "collective-permute-start"):
        return instruction.shape.elements[1]
    return instruction.shape


def _routine(instruction: Instruction) -> str:
    """The instruction's opcode, or for a call of a solver the opcode that it stands for."""
    if instruction.opcode == "custom-call":
        for opcode, targets in _SOLVER_CALLS.items():
            if targets.fullmatch(instruction.proto.custom_call_target):
                return opcode
    return instruction.opcode


def _triangular(routine: str, instruction: Instruction) -> Cost:
    """The cost of a factorization or a solve, as XLA counts it: only half of the matrix is touched."""
    matrix = instruction.operands[0].shape
    order, half = matrix.dims[-1], matrix.size_bytes and matrix.size_bytes // 2
    if routine == "cholesky":
        return Cost(matrix.element_count * order // 3, half, half)
    sides = instruction.operands[1].shape
    return Cost(2 * sides.element_count * order, _total([half, sides.size_bytes]), sides.size_bytes)


def _source(instruction: Instruction) -> Instruction:
    """The instruction that made this value, looking through bitcasts."""
    for _ in range(_MOST_RECURSION):
        if instruction.opcode != "bitcast":
            break
        instruction = instruction.operands[0]
    return instruction


def _updates(instruction: Instruction) -> Sequence[Instruction]:
    """What an instruction writes into each of its first operands, if it changes these in place."""
    operands = instruction.operands
    if instruction.opcode == "scatter":
        return operands[len(operands) // 2 + 1 :]
    return operands[1:2] if instruction.opcode == "dynamic-update-slice" else ()


def _read_of(user: Instruction, position: int) -> int | None:
    """The bytes that an instruction reads of one operand."""
    if position == 0 and user.opcode in _SLICING:
        return user.shape.size_bytes
    if position < len(updates := _updates(user)):  # a scatter combines its updates with what was there
        return updates[position].shape.size_bytes if user.opcode == "scatter" else 0
    return user.operands[position].shape.size_bytes


def _written_by(instruction: Instruction) -> int | None:
    updates = _updates(instruction)
    return _bytes(updates) if updates else _result(instruction).size_bytes


def _needed_shares(body: Computation) -> dict[Instruction, float]:
    """The part of each value in a fusion that its results need.

    A slice needs only a part of what it cuts, and so of all that this is computed from, element by element.
    The parts of different slices add up.
    """
    whole: dict[object, float] = {None: 1.0}
    parts = defaultdict[Instruction, dict[object, float]](dict)  # by the op that cuts each
    needed = {}
    for user in reversed(body.instructions):
        own = parts.get(user, whole)
        needed[user] = min(1.0, sum(own.values()))
        updates = _updates(user)
        for position, operand in enumerate(user.operands):
            count = operand.shape.element_count or 1
            asked: dict[object, float]
            if position == 0 and user.opcode in _SLICING:
                asked = {user: needed[user] * user.shape.element_count / count}
            elif position < len(updates):  # a scatter combines its updates with what was there
                asked = {user: updates[position].shape.element_count * (user.opcode == "scatter") / count}
            elif needed[user] == 1:
                asked = whole
            elif user.opcode == "broadcast":
                asked = {user: needed[user] * user.shape.element_count / count}
            else:
                asked = own if user.opcode in _ONE_FOR_ONE and count >= user.shape.element_count else whole
            parts[operand] |= asked
    return needed


def _fusion_writes(body: Computation) -> int | None:
    """The bytes that a fusion writes. Of an output that is updated in place, only the update counts."""
    if body.root is None:
        return None
    outputs = body.root.operands if body.root.opcode == "tuple" else (body.root,)
    total: int | None = _total(_written_by(_source(each)) for each in outputs)
    return total
