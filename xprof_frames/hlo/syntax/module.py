"""One compiled program, parsed and indexed."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from xprof_frames.hlo.syntax.shape import Shape
from xprof_frames.proto.hlo_pb2 import (
    HloComputationProto,
    HloInstructionProto,
    HloModuleProto,
    HloProto,
    ShapeProto,
    StackFrameIndexProto,
)
from xprof_frames.support.errors import BadDataError
from xprof_frames.support.limits import Limits, exceeded

LOCAL_ID = 0xFFFFFFFF  # newer ids carry their computation in the upper half
_MAX_STACK_FRAMES = 1000
# A count of 0 is an empty object, since JSON leaves out defaults.
_TRIP_COUNT = re.compile(rb'"known_trip_count"\s*:\s*\{\s*(?:"n"\s*:\s*"?(\d{1,18})\b|\})')


@dataclass(eq=False, slots=True)
class Computation:
    proto: HloComputationProto
    name: str
    instructions: list["Instruction"] = field(default_factory=list)
    root: "Instruction | None" = None
    fusion: "Instruction | None" = None  # the fusion whose body this is


@dataclass(eq=False, slots=True)
class Instruction:
    proto: HloInstructionProto
    name: str
    opcode: str
    shape: Shape
    computation: Computation
    operands: tuple["Instruction", ...] = ()
    predecessors: tuple["Instruction", ...] = ()  # its control dependencies
    calls: tuple[Computation, ...] = ()

    @property
    def fused(self) -> list["Instruction"]:
        """The instructions in a fusion; none for any other opcode."""
        return self.calls[0].instructions if self.opcode == "fusion" and self.calls else []


def is_hlo_proto(data: bytes) -> bool:
    """Whether the bytes are an HloProto that holds a program."""
    try:
        return bool(HloProto.FromString(data).hlo_module.computations)
    except DecodeError:
        return False


def parse_module_proto(data: bytes) -> HloModuleProto:
    """The module in these bytes, which are an HloProto or an HloModuleProto."""
    with contextlib.suppress(DecodeError):
        if (module := HloProto.FromString(data).hlo_module).computations:
            return module
    with contextlib.suppress(DecodeError):
        if (module := HloModuleProto.FromString(data)).computations:
            return module
    raise BadDataError("the HLO proto is corrupt")


class Shapes:
    """Converts each distinct shape of a program once. Equal shapes are then one object."""

    def __init__(self) -> None:
        self._by_bytes: dict[bytes, Shape] = {}

    def of(self, proto: ShapeProto) -> Shape:
        key = proto.SerializeToString()
        if key not in self._by_bytes:
            self._by_bytes[key] = Shape.from_proto(proto)
        return self._by_bytes[key]


class Outline:
    """A program whose computations are still empty, for a caller that reads only some of them."""

    def __init__(self, data: bytes) -> None:
        self.proto = parse_module_proto(data)
        self.name = self.proto.name
        self.shapes = Shapes()
        self.computation_by_id = {each.id: Computation(each, each.name) for each in self.proto.computations}

    def read(self, computation: Computation) -> tuple[list[Instruction], Instruction | None]:
        """The instructions of a computation, linked to their operands and callees, and its root."""
        members, by_id, shape_of = [], {}, self.shapes.of
        for proto in computation.proto.instructions[:]:  # a slice is much faster to loop over
            member = Instruction(proto, proto.name, proto.opcode, shape_of(proto.shape), computation)
            by_id[proto.id & LOCAL_ID] = member
            members.append(member)
        try:
            for member in members:
                if ids := member.proto.operand_ids:
                    member.operands = tuple([by_id[each & LOCAL_ID] for each in ids[:]])
                if ids := member.proto.control_predecessor_ids:
                    member.predecessors = tuple([by_id[each & LOCAL_ID] for each in ids[:]])
                if ids := member.proto.called_computation_ids:
                    member.calls = tuple([self.computation_by_id[each] for each in ids[:]])
        except KeyError as error:
            message = f"the HLO proto is corrupt: {computation.name!r} uses the undefined id {error}"
            raise BadDataError(message) from None
        return members, by_id.get(computation.proto.root_id & LOCAL_ID)


class Module(Outline):
    """A program with all of its instructions. One that is corrupt or nests too deeply is refused."""

    def __init__(self, data: bytes, limits: Limits) -> None:
        super().__init__(data)
        self.computations = list(self.computation_by_id.values())
        for computation in self.computations:
            computation.instructions, computation.root = self.read(computation)
        for each in self.instructions():
            if each.opcode == "fusion" and each.calls:
                each.calls[0].fusion = each
        self.entry = self.computation_by_id.get(self.proto.entry_computation_id, self.computations[-1])
        self.callees_first, self.depth = _callees_first(self.computations, limits)
        self.by_name = {each.name: each for each in self.instructions()}

    def instructions(self) -> Iterator[Instruction]:
        return (each for computation in self.computations for each in computation.instructions)

    def in_order(self, computation: Computation) -> list[Instruction]:
        """A computation's instructions in the order of the schedule, or as listed if there is none."""
        sequence = self.proto.schedule.sequences.get(computation.proto.id)
        places = {each & LOCAL_ID: n for n, each in enumerate(sequence.instruction_ids if sequence else ())}
        return sorted(computation.instructions, key=lambda each: places.get(each.proto.id & LOCAL_ID, 0))

    def backend_config(self, instruction: Instruction) -> bytes:
        """An instruction's `backend_config`, which newer programs keep in a table of payloads."""
        proto, payloads = instruction.proto, self.proto.payloads
        payload = proto.backend_config_payload
        if payload.WhichOneof("source") == "id" and 0 <= payload.id < len(payloads):
            return payloads[payload.id]
        return proto.backend_config or payload.value

    def trip_count(self, loop: Instruction) -> int | None:
        """How often a `while` runs its body, if the compiler knew."""
        known = _TRIP_COUNT.search(self.backend_config(loop))
        return int(known[1] or 0) if known else None


def stack_frames(index: StackFrameIndexProto, frame_id: int) -> list[tuple[str, int, int]]:
    """The file, line and column of a frame and of its callers, innermost first."""
    frames, current, seen = [], frame_id, set[int]()
    while 0 < current <= len(index.stack_frames) and current not in seen and len(seen) < _MAX_STACK_FRAMES:
        seen.add(current)
        frame = index.stack_frames[current - 1]
        if 0 < frame.file_location_id <= len(index.file_locations):
            place = index.file_locations[frame.file_location_id - 1]
            if 0 < place.file_name_id <= len(index.file_names):
                frames.append((index.file_names[place.file_name_id - 1], place.line, place.column))
        current = frame.parent_frame_id
    return frames


def _callees_first(computations: list[Computation], limits: Limits) -> tuple[list[Computation], int]:
    """The computations with callees before callers, and how deep they nest. Cycles are refused."""
    callers: dict[Computation, list[Computation]] = {each: [] for each in computations}
    waiting, depth = {}, dict.fromkeys(computations, 1)
    for computation in computations:
        callees = {callee for each in computation.instructions for callee in each.calls}
        waiting[computation] = len(callees)
        for callee in callees:
            callers[callee].append(computation)
    order = [each for each in computations if not waiting[each]]
    for callee in order:
        for caller in callers[callee]:
            depth[caller] = max(depth[caller], depth[callee] + 1)
            waiting[caller] -= 1
            if not waiting[caller]:
                order.append(caller)
    if len(order) < len(computations):
        raise BadDataError("the HLO computations call each other in a cycle")
    if (deepest := max(depth.values())) > limits.hlo_nesting:
        raise exceeded(f"the HLO computations nest {deepest:,} deep", "hlo_nesting", limits)
    return order, deepest
