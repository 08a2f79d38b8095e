"""What a program's buffer assignment says: its buffers, and its use of each memory space."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from google.protobuf.message import DecodeError

from xprof_frames.hlo import batches
from xprof_frames.hlo.heap import Heap, replay
from xprof_frames.hlo.syntax.module import Shapes
from xprof_frames.hlo.syntax.origins import Origins
from xprof_frames.hlo.syntax.shape import Shape
from xprof_frames.proto.hlo_pb2 import BufferAssignmentProto, HloInstructionProto, HloProto
from xprof_frames.support.arrays import INT64_MAX
from xprof_frames.support.errors import BadDataError

Detail = Literal["peak", "buffers", "moments"]
KINDS = ("argument", "output", "temporary", "constant")
_PARTS = (*KINDS, "total", "padding", "donatable", "untraced")  # of a `Peak`
UNTRACED = "(all temporaries)"
_TUPLE_TABLE_BYTES = 4096  # Tables of pointers lie outside the heap in every program.
_NAME_OF_AN_OP = re.compile(r"(?:p?jit|pmap)\(")  # partitioning can leave one on a parameter


class NoAssignmentError(BadDataError):
    """The program was recorded without its buffer assignment."""


class Buffer(NamedTuple):
    """A row of the table `buffers`, which describes the columns."""

    buffer_id: int | None
    name: str
    shape_index: str | None
    opcode: str | None
    shape: str | None
    size_bytes: int
    padding_bytes: int | None
    memory_space: int
    allocation: int
    kind: str
    argument: str | None
    is_donated: bool
    could_donate: bool
    shares_storage: bool
    start_position: int | None
    end_position: int | None
    is_live_at_peak: bool
    bytes_at_peak: int
    framework_op: str | None
    op_type: str
    source_file: str | None
    source_line: int | None
    user_file: str | None
    user_line: int | None
    grows_with_batch: bool | None


class Peak(NamedTuple):
    """A row of `peak_memory`."""

    memory_space: int
    peak_bytes: int
    total_bytes: int
    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    constant_bytes: int
    padding_bytes: int
    donatable_bytes: int
    untraced_bytes: int
    peak_position: int
    batch_bytes: int | None


class Moment(NamedTuple):
    """A row of `memory_timeline`."""

    memory_space: int
    position: int
    name: str | None
    change_bytes: int
    bytes_in_use: int
    is_peak: bool


@dataclass(frozen=True, eq=False)
class Usage:
    """How one program uses memory."""

    module: str
    peaks: list[Peak]
    buffers: list[Buffer]
    moments: list[Moment]


def usage(data: bytes, detail: Detail, batch_scale: float = 1) -> Usage:
    """The usage of a serialized HloProto.

    It holds the peaks and the buffers that are live at them. `detail` adds all other buffers, or the moments.
    """
    try:
        program = _Assignment(HloProto.FromString(data), batch_scale)
    except DecodeError:
        raise BadDataError("its buffer assignment is corrupt") from None
    except KeyError as error:
        raise BadDataError(f"its buffer assignment uses the undefined id {error}") from None
    keys = program.allocation_of.keys() if detail == "buffers" else program.at_peak.keys()
    buffers = [*map(program.describe, sorted(keys)), *program.untraced]
    moments = list(program.moments()) if detail == "moments" else []
    return Usage(program.module.name, list(program.peaks(buffers)), buffers, moments)


class _Allocation(NamedTuple):
    """A block of memory, and the ids of the buffers that lie in it."""

    number: int
    kind: str
    memory_space: int
    size: int
    buffers: list[int]
    is_output: bool  # also of an argument, if it was donated
    is_thread_local: bool
    parameter_number: int


def _allocation(proto: BufferAssignmentProto.Allocation) -> _Allocation:
    if proto.is_entry_computation_parameter:
        kind = "argument"
    elif proto.maybe_live_out:
        kind = "output"
    else:
        kind = "constant" if proto.is_constant else "temporary"
    return _Allocation(
        number=proto.index,
        kind=kind,
        memory_space=proto.color,
        size=proto.size,
        buffers=[each.logical_buffer_id for each in proto.assigned],
        is_output=proto.maybe_live_out,
        is_thread_local=proto.is_thread_local,
        parameter_number=proto.parameter_number,
    )


def _padding(shape: Shape | None, size: int) -> int | None:
    """The bytes of a buffer that hold no element. A tuple's own buffer is a table of pointers, and full."""
    if shape and shape.element_type == "tuple":
        return 0
    return None if shape is None or shape.size_bytes is None else max(size - shape.size_bytes, 0)


def _interchangeable(shape: Shape) -> tuple[object, ...]:
    """A key that is equal for arrays that can take each other's place. The tiling has the memory space."""
    return shape.element_type, shape.dims, shape.tiling


class _Assignment:
    """A program's buffers, each known by its id as `key`.

    Arguments, outputs and constants are lasting: they hold their storage throughout. Temporaries come and
    go in a heap.
    """

    def __init__(self, proto: HloProto, batch_scale: float) -> None:
        assignment = BufferAssignmentProto.FromString(proto.buffer_assignment)
        if not assignment.buffer_allocations:
            raise NoAssignmentError("it has no buffer assignment")
        self.module = proto.hlo_module
        self.shapes, self.origins = Shapes(), Origins(self.module)
        self.allocations = list(map(_allocation, assignment.buffer_allocations))
        self.allocation_of = {key: each for each in self.allocations for key in each.buffers}
        declared = {each.id: each for each in assignment.logical_buffers}
        self.sizes = {key: declared[key].size for key in self.allocation_of}
        sizes = [*self.sizes.values(), *(each.size for each in self.allocations)]
        if min(sizes) < 0 or sum(sizes) > INT64_MAX:
            raise BadDataError("its buffer assignment has sizes that are negative or pass 64 bits")
        self.makers: dict[int, HloInstructionProto] = {}
        self.shape_indices: dict[int, tuple[int, ...]] = {}  # where each lies in the result of its maker
        for key in self.allocation_of:
            place = declared[key].defined_at
            name = place.instruction_name  # older programs give this for the id
            self.makers[key] = self._by_name[name] if name else self.origins.by_id[place.instruction_id]
            self.shape_indices[key] = tuple(place.shape_index[:])
        self.growing = self._growing()
        self.heaps = self._heaps(assignment)
        if batch_scale != 1:
            self._scale(assignment, batch_scale)
        self.lasting = dict(self._lasting())
        self.at_peak = dict(self.lasting)
        for heap in self.heaps.values():
            self.at_peak |= heap.held_at_peak()
        self.donatable = set(self._donatable())

    @cached_property
    def _by_name(self) -> dict[str, HloInstructionProto]:
        return {each.name: each for part in self.module.computations for each in part.instructions}

    def _growing(self) -> set[int] | None:
        """The buffers that grow with the batch; None if no argument looks like a batch."""
        entry = next(
            (each for each in self.module.computations if each.id == self.module.entry_computation_id), None
        )
        parameters = (each for each in entry.instructions if each.opcode == "parameter") if entry else ()
        ordered = sorted(parameters, key=lambda each: each.parameter_number)
        arguments = [array for each in ordered for array in self.shapes.of(each.shape).arrays]
        if not (grows := batches.growth_test(arguments, list(self._results()))):
            return None
        return {key for key in self.allocation_of if (shape := self._shape_of(key)) and grows(shape)}

    def _scale(self, assignment: BufferAssignmentProto, factor: float) -> None:
        """Take the sizes of another batch, under the same schedule."""
        if self.growing is None:
            raise NoAssignmentError("no argument of it looks like a batch")
        before, self.sizes = (
            self.sizes,
            {key: round(size * factor) if key in self.growing else size for key, size in self.sizes.items()},
        )
        old_heaps, self.heaps = self.heaps, self._heaps(assignment)

        def scaled(block: _Allocation) -> _Allocation:
            old, new = (heaps[block.memory_space] for heaps in (old_heaps, self.heaps))
            if block.kind == "temporary" and not old.starts.keys().isdisjoint(block.buffers):
                return block._replace(size=block.size * new.peak_bytes // max(old.peak_bytes, 1))
            # An argument or output sets the size of its block, though temporaries may use that first.
            key = max(
                block.buffers,
                key=lambda each: (
                    before[each],
                    (each in (self.growing or ())) == (block.kind == "temporary"),
                ),
                default=None,
            )
            return (
                block
                if key is None
                else block._replace(size=block.size * self.sizes[key] // max(before[key], 1))
            )

        self.allocations = list(map(scaled, self.allocations))
        self.allocation_of = {key: each for each in self.allocations for key in each.buffers}

    def _heaps(self, assignment: BufferAssignmentProto) -> dict[int, Heap]:
        """The heap of each memory space. Several do not say how they overlap, so the highest counts."""
        heaps = {each.memory_space: Heap() for each in self.allocations}
        for trace in assignment.heap_simulator_traces:
            if not trace.events:
                continue
            allocation = self.allocation_of[trace.events[0].buffer_id]
            if allocation.kind == "temporary":
                heap = replay(trace.events, self.sizes)
                if heap.peak_bytes >= heaps[allocation.memory_space].peak_bytes:
                    heaps[allocation.memory_space] = heap
        return heaps

    def _lasting(self) -> Iterator[tuple[int, int]]:
        """For each lasting allocation, its largest buffer, which stands for it, and the allocation's size."""
        for allocation in self.allocations:
            keys = allocation.buffers
            if keys and allocation.kind != "temporary" and not allocation.is_thread_local:
                if allocation.kind == "argument":  # the parameter wins a tie with an output that takes over
                    keys = sorted(keys, key=lambda key: self.makers[key].opcode != "parameter")
                yield max(keys, key=self.sizes.__getitem__), allocation.size

    def _donatable(self) -> Iterator[int]:
        """The arguments that could be donated. In order, each claims a free output of its shape and size."""
        results = Counter(map(_interchangeable, self._results()))
        outputs = Counter(
            (each.memory_space, each.size) for each in self.allocations if each.kind == "output"
        )
        arguments = [
            (self.allocation_of[key], key)
            for key in self.lasting
            if self.allocation_of[key].kind == "argument"
        ]
        # Those that are donated already come first, to use up their results.
        arguments.sort(key=lambda each: (not each[0].is_output, each[0].parameter_number))
        for allocation, key in arguments:
            if not (shape := self._shape_of(key)):
                continue
            result, storage = _interchangeable(shape), (allocation.memory_space, allocation.size)
            if allocation.is_output:
                results[result] -= 1
            elif results[result] > 0 and outputs[storage] > 0:
                results[result] -= 1
                outputs[storage] -= 1
                yield key

    def _results(self) -> Iterator[Shape]:
        """The arrays that the program returns."""
        for part in self.module.computations:
            if part.id == self.module.entry_computation_id and (root := self.origins.by_id.get(part.root_id)):
                yield from self.shapes.of(root.shape).arrays

    def _shape_of(self, key: int) -> Shape | None:
        """None if the buffer's index points outside the result of its instruction."""
        shape = self.makers[key].shape
        for index in self.shape_indices[key]:
            if not 0 <= index < len(shape.tuple_shapes):
                return None
            shape = shape.tuple_shapes[index]
        return self.shapes.of(shape)

    def describe(self, key: int) -> Buffer:
        allocation, maker, size = self.allocation_of[key], self.makers[key], self.sizes[key]
        kind, shape, heap = allocation.kind, self._shape_of(key), self.heaps[allocation.memory_space]
        index, argument = self.shape_indices[key], None
        op_name, op_type, file, line, user_file, user_line = self.origins.of(maker)
        if kind == "argument" and key not in self.lasting:
            kind = "output"  # it takes the place of a donated argument
        elif kind == "argument":
            argument = op_name if op_name and not _NAME_OF_AN_OP.match(op_name) else maker.name
            argument, op_name = argument.replace("\\'", "'"), None
        if kind == "temporary" or allocation.is_thread_local:
            start, end, is_shared = heap.starts.get(key), heap.ends.get(key), key in heap.sharing
        else:
            start, end, is_shared = 0, max(len(heap.in_use), 1), len(allocation.buffers) > 1
        return Buffer(
            buffer_id=key,
            name=maker.name,
            shape_index="{" + ",".join(map(str, index)) + "}" if index else None,
            opcode=maker.opcode,
            shape=str(shape) if shape else None,
            size_bytes=size,
            padding_bytes=_padding(shape, size),
            memory_space=allocation.memory_space,
            allocation=allocation.number,
            kind=kind,
            argument=argument,
            is_donated=kind == "argument" and allocation.is_output,
            could_donate=key in self.donatable,
            shares_storage=is_shared,
            start_position=start,
            end_position=end,
            is_live_at_peak=key in self.at_peak,
            bytes_at_peak=self.at_peak.get(key, 0),
            framework_op=op_name,
            op_type=op_type,
            source_file=file,
            source_line=line,
            user_file=user_file,
            user_line=user_line,
            grows_with_batch=None if self.growing is None else key in self.growing,
        )

    @cached_property
    def untraced(self) -> list[Buffer]:
        """A stand-in for each block of temporaries that has no heap trace. It counts throughout."""
        blocks = [
            each
            for each in self.allocations
            if each.kind == "temporary" and not each.is_thread_local and each.size > _TUPLE_TABLE_BYTES
            if self.heaps[each.memory_space].starts.keys().isdisjoint(each.buffers)
        ]
        unknown = Buffer(*[None] * len(Buffer._fields))._replace(  # type: ignore[arg-type]
            name=UNTRACED, kind="temporary", op_type="", is_live_at_peak=True
        )
        return [
            unknown._replace(
                size_bytes=each.size,
                bytes_at_peak=each.size,
                memory_space=each.memory_space,
                allocation=each.number,
            )
            for each in blocks
        ]

    def peaks(self, buffers: list[Buffer]) -> Iterator[Peak]:
        """The peak of each memory space. `buffers` must hold all those that are live at a peak."""
        sums = defaultdict[int, Counter[str]](Counter)
        for each in buffers:
            if each.is_live_at_peak:
                sizes = sums[each.memory_space]
                sizes[each.kind] += each.bytes_at_peak
                sizes["untraced"] += each.bytes_at_peak if each.buffer_id is None else 0
                sizes["batch"] += each.bytes_at_peak if each.grows_with_batch else 0
                sizes["padding"] += each.padding_bytes or 0
                sizes["donatable"] += each.bytes_at_peak if each.could_donate else 0
        for allocation in self.allocations:
            if not allocation.is_thread_local:
                sums[allocation.memory_space]["total"] += allocation.size
        for space, sizes in sorted(sums.items()):
            parts = {f"{name}_bytes": sizes[name] for name in _PARTS}
            peak = sum(sizes[kind] for kind in KINDS)
            yield Peak(
                space,
                peak,
                **parts,
                peak_position=self.heaps[space].peak_position,
                batch_bytes=None if self.growing is None or sizes["untraced"] else sizes["batch"],
            )

    def moments(self) -> Iterator[Moment]:
        """Each event of each heap, or a single moment for a memory space that has none."""
        lasting = Counter[int]()
        for key, size in self.lasting.items():
            lasting[self.allocation_of[key].memory_space] += size
        for block in self.untraced:
            lasting[block.memory_space] += block.size_bytes
        for space, heap in sorted(self.heaps.items()):
            before, peak = 0, heap.peak_position
            if not heap.in_use:
                yield Moment(space, 0, None, 0, lasting[space], True)
            for position, (key, in_use) in enumerate(zip(heap.buffers, heap.in_use, strict=True)):
                name = self.makers[key].name
                yield Moment(
                    space, position, name, in_use - before, lasting[space] + in_use, position == peak
                )
                before = in_use
