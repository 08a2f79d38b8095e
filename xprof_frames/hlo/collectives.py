"""What a collective moves, and among whom. It is read from HLO text: a TPU trace may hold nothing else."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from xprof_frames.core.names import COLLECTIVES, OTHER, SLICES
from xprof_frames.hlo.syntax import replica_groups, text
from xprof_frames.hlo.syntax.attributes import attributes_of, mesh_text
from xprof_frames.hlo.syntax.module import Instruction, Module
from xprof_frames.hlo.syntax.shape import MOST_BYTES, Shape
from xprof_frames.proto.hlo_pb2 import HloInstructionProto, HloModuleProto
from xprof_frames.support.errors import UsageError

# The groups are the shape of the result, the opcode and the operands.
EXPRESSION = re.compile(r"%?\S+ = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, [\w-]+=|$)")
_ARRAY = re.compile(r"\b[a-z]\w*\[[\d,<=]*\](?:\{[^{}]*\})?")
_WRAPPERS = ("async-start", "fusion", "call")
_PLUMBING = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", *_WRAPPERS)


class Collective(NamedTuple):
    kind: str
    payload_bytes: int | None = None  # as nccl-tests counts it
    group_size: int | None = None
    replica_groups: str | None = None  # as spelled


def arrays_in(shapes: str) -> list[Shape]:
    """The arrays that a piece of HLO text names, in order."""
    return [each for each in map(Shape.from_text, _ARRAY.findall(shapes)) if each.element_type != "token"]


def total_bytes(arrays: list[Shape]) -> int | None:
    """The size of these arrays; None if it is 0 or unknown."""
    total = Shape("tuple", elements=tuple(arrays)).size_bytes
    return total if total and total < MOST_BYTES else None


def _ratio(whole: list[Shape], part: list[Shape]) -> int | None:
    """How many parts make the whole, if they are several and fit exactly."""
    large, small = (sum(each.element_count for each in arrays) for arrays in (whole, part))
    return large // small if 0 < small < large < MOST_BYTES and large % small == 0 else None


def _groups(expression: str, kind: str) -> str | None:
    """How the expression spells its replica groups."""
    spelling = replica_groups.spelling_in(expression)
    # Without global ids the groups list replicas, each with all of its partitions.
    of_replicas = "channel_id=" in expression and "use_global_device_ids=true" not in expression
    is_everyone = spelling == "{{0}}" and of_replicas and "all-to-all" not in kind
    return replica_groups.EVERYONE if is_everyone else spelling


@functools.lru_cache(maxsize=4096)
def from_text(expression: str, kind: str) -> Collective:
    """What the text of an op tells, given the `kind` that it is known to be."""
    parts = EXPRESSION.match(expression)
    if not parts or re.search(r"-(done|update)(\.\w+)* ", f"{expression.split()[0]} {parts[2]} "):
        return Collective(kind)
    try:
        results, operands = arrays_in(parts[1]), arrays_in(parts[3])
    except UsageError:
        return Collective(kind)
    if parts[2].endswith("-start") or expression.lstrip("%").startswith("async-collective-start"):
        results = results[len(operands) : 2 * len(operands)]  # between its operands and its flags
    gathered = _ratio(results, operands)
    if kind == OTHER and gathered:
        kind = "all-gather"
    spelling = _groups(expression, kind)
    groups = replica_groups.parse(spelling)
    by_shapes = {"all-gather": gathered, "reduce-scatter": _ratio(operands, results), "collective-permute": 2}
    members = groups.size if groups and not groups.pairs else by_shapes.get(kind)
    if parts[2] == "send":  # its result tells nothing of what comes back
        return Collective(kind, None if kind == "all-gather" else total_bytes(operands))
    moved = {"all-gather": results, "ragged-all-to-all": operands[:1], OTHER: []}.get(kind, operands)
    return Collective(kind, total_bytes(moved), members, spelling)


def _inside(instruction: Instruction) -> Iterator[Instruction]:
    """The instruction, and all that it wraps or fuses."""
    pending, seen = [instruction], set()
    for each in pending:
        yield each
        if each.opcode in _WRAPPERS and each.calls and each.calls[0] not in seen:
            seen.add(each.calls[0])
            pending += each.calls[0].instructions


def _kind(opcode: str) -> str | None:
    opcode = opcode.removesuffix("-start")
    return opcode if opcode in COLLECTIVES else None


def wrapped_by(module: HloModuleProto, names: Collection[str]) -> dict[str, str | None]:
    """The kind of collective that each async op or fusion carries out, `copy`, or None if it computes.

    Most answers ask this. It reads the bare proto, since indexing a `Module` takes ten times as long.
    """
    bodies = {each.id: each.instructions for each in module.computations}

    def of_one(instruction: HloInstructionProto) -> str | None:
        inside, seen = [instruction], set()
        for each in inside:
            for called in each.called_computation_ids[:1] if each.opcode in _WRAPPERS else ():
                if called not in seen:
                    seen.add(called)
                    inside += bodies.get(called, ())
        opcodes = [each.opcode for each in inside]
        work = set(opcodes).difference(_PLUMBING)
        if work & {"dot", "convolution"}:  # a collective that is fused with a matmul hides behind it
            return None
        is_copy = instruction.opcode == "async-start" and work and work.issubset(SLICES)
        return next(filter(None, map(_kind, opcodes)), "copy" if is_copy else None)

    return {each.name: of_one(each) for body in bodies.values() for each in body if each.name in names}


def from_instruction(instruction: Instruction, module: Module) -> Collective | None:
    """`from_text` for an instruction, or for the first collective that it wraps or fuses."""
    if instruction.opcode == "call":
        return None
    for each in _inside(instruction):
        if kind := _kind(each.opcode):
            return from_text(text.expression(each, attributes_of(each, module)), kind)
    return None


def meshes(module: HloModuleProto) -> list[str]:
    """The meshes that its arguments and results are sharded over, with the user's names for the axes."""
    outer = [module.spmd_output_sharding, *module.spmd_parameters_shardings]
    shardings = (each for sharding in outer for each in (sharding, *sharding.tuple_shardings))
    return list(
        dict.fromkeys(
            mesh_text(each.named_sharding.mesh) for each in shardings if each.named_sharding.mesh.axes
        )
    )


def size_of(instruction: Instruction, module: Module) -> tuple[int | None, int | None]:
    """The `payload_bytes` and `group_size` of an instruction; None unless it is a collective."""
    collective = from_instruction(instruction, module)
    return (collective.payload_bytes, collective.group_size) if collective else (None, None)
