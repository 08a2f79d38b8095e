"""Instructions as rows: the table `hlo`, and the facts that ops take from their instructions."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from xprof_frames.core import names, schema
from xprof_frames.core.schema import Column, Table, flag, integer, shared
from xprof_frames.hlo import collectives, terms
from xprof_frames.hlo.costs import CostModel
from xprof_frames.hlo.syntax import text
from xprof_frames.hlo.syntax.attributes import attributes_of
from xprof_frames.hlo.syntax.module import Instruction, stack_frames
from xprof_frames.hlo.syntax.shape import Shape
from xprof_frames.support import arrays
from xprof_frames.support.arrays import INT64_MAX, bounds_of

_DIMS = pl.List(pl.Int64)
_SHAPE = arrays.schema(
    {
        "shape": pl.String,
        "element_type": pl.String,
        "dims": _DIMS,
        "rank": pl.Int64,
        "layout": _DIMS,
        "strides": _DIMS,
        "size_bytes": pl.Int64,
        "onednn_type": pl.String,
        "transposed": pl.String,
        "flattened": pl.String,
    }
)
_SHAPES = pl.List(pl.Struct(_SHAPE))
_PAIRS = pl.List(pl.Struct({"key": pl.String, "value": pl.String}))

HLO = Table(
    "hlo",
    "instruction of each distinct program in a run",
    "run",
    host=schema.text("The first host that carries the program."),
    **shared("program_id", "module"),
    computation=schema.text("The computation that holds the instruction."),
    instruction_id=integer("Its id in the module."),
    name=schema.text("Its name: the `name` of its ops."),
    opcode=schema.text("Its opcode, known to this package or not."),
    **shared("category"),
    fusion=schema.text("The fusion instruction that holds it."),
    is_root=flag("Whether it is the result of its computation."),
    ran=flag("Whether it, or a fusion that holds it, ran in this trace."),
    inputs=Column(pl.List(pl.String), "The names of its operands."),
    shape=schema.text("Its shape, as HLO text."),
    element_type=schema.text("The element type, or `tuple`."),
    dims=Column(_DIMS, "The dimensions."),
    size_bytes=integer("The size of the result."),
    outputs=Column(_SHAPES, f"Each array of the result: {', '.join(f'`{name}`' for name in _SHAPE)}."),
    operands=Column(_SHAPES, "The same for each operand."),
    attributes=Column(_PAIRS, "Its attributes and `backend_config`, as text."),
    **shared(
        "provenance",
        "framework_op",
        "scope",
        "deduplicated_name",
        "source_file",
        "source_line",
        "source_stack",
    ),
    expression=schema.text("The instruction as XLA prints it."),
    flops=schema.real("Estimated FLOPs of one execution; null where unknown."),
    bytes_accessed=integer("Estimated bytes read and written."),
    payload_bytes=integer("What a collective moves."),
    group_size=integer("How many devices take part in it."),
    **terms.COLUMNS,
    **shared("user_file", "user_line"),
)
FACTS = pl.Schema(
    {
        **dict.fromkeys(
            ["name", "opcode", "category", "shape", "expression", "op_name", "op_type"], pl.String
        ),
        **dict.fromkeys(["deduplicated_name", "source_file", "source_stack"], pl.String),
        "source_line": pl.Int64,
        **dict.fromkeys(["matmul_type", "matmul_unit"], pl.String),
        "matmul_passes": pl.Int64,
        "flops": pl.Float64,
        **dict.fromkeys(["read_bytes", "written_bytes", "payload_bytes", "group_size"], pl.Int64),
    }
)


class Describer:
    """Collects the facts of instructions, from any programs, into one frame."""

    def __init__(self) -> None:
        self._rows: list[tuple[Any, ...]] = []
        self._stacks: dict[tuple[CostModel, int], tuple[str | None, int | None, str | None]] = {}

    def add(self, model: CostModel, instruction: Instruction) -> list[tuple[str, str]]:
        """Add a row, and return the instruction's attributes."""
        metadata = instruction.proto.metadata
        file, line, stack = self._source(model, metadata.stack_frame_id)
        if metadata.source_file:
            file, line = metadata.source_file, metadata.source_line
        attributes = list(attributes_of(instruction, model.module))
        self._rows.append(
            (
                instruction.name,
                instruction.opcode,
                text.category(instruction),
                str(instruction.shape),
                text.expression(instruction, attributes),
                metadata.op_name or None,
                metadata.op_type or None,
                metadata.deduplicated_name or None,
                file,
                stack,
                line,
                model.matmul_type(instruction),
                *model.matmul_unit(instruction),
                *model.cost(instruction),
                *collectives.size_of(instruction, model.module),
            )
        )
        return attributes

    def _source(self, model: CostModel, frame_id: int) -> tuple[str | None, int | None, str | None]:
        """The file and line of a stack frame, and its whole stack as text."""
        if (model, frame_id) not in self._stacks:
            frames = stack_frames(model.module.proto.stack_frame_index, frame_id)
            stack = "".join(f"{file}:{line}:{column}\n" for file, line, column in frames)
            self._stacks[model, frame_id] = (*frames[0][:2], stack) if frames else (None, None, None)
        return self._stacks[model, frame_id]

    def frame(self) -> pl.DataFrame:
        """The rows so far: `FACTS`, with `provenance` and `bytes_accessed`."""
        columns = zip(*self._rows, strict=True) if self._rows else [()] * len(FACTS)
        facts = pl.DataFrame(
            [
                pl.Series(name, values, dtype)
                for (name, dtype), values in zip(FACTS.items(), columns, strict=True)
            ]
        )
        name, kind = pl.col("op_name"), pl.col("op_type")
        is_boundary = name.is_in(["XLA_Args", "XLA_Retvals"])  # these are their own type
        full_name = (
            name.fill_null("") + ":" + kind.fill_null(pl.when(is_boundary).then(name).otherwise(pl.lit("")))
        )
        provenance = pl.when(name.is_not_null() | kind.is_not_null()).then(full_name)
        return facts.with_columns(
            provenance=provenance, bytes_accessed=pl.col("read_bytes") + pl.col("written_bytes")
        )


def _shape_facts(shape: Shape) -> tuple[Any, ...]:
    """A row of `_SHAPE`. A tuple has no dimensions, and nor has an array too large for 64 bits."""
    is_too_large = shape.element_count > INT64_MAX // 16 or max(shape.strides, default=0) > INT64_MAX
    if shape.element_type == "tuple" or is_too_large:
        size = shape.size_bytes if (shape.size_bytes or 0) <= INT64_MAX else None
        return str(shape), shape.element_type, None, None, None, None, size, None, None, None
    transposed = str(shape.transposed()) if shape.rank > 1 else None
    facts = shape.dims, shape.rank, shape.layout, shape.strides, shape.size_bytes, shape.onednn_type
    return str(shape), shape.element_type, *facts, transposed, str(shape.flattened())


def _lists(values: pl.Series, counts: Sequence[int]) -> pl.Series:
    """Cut a column into lists of these lengths."""
    bounds = pl.Series(bounds_of(np.array(counts, np.int64))).to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(bounds, values.rechunk().to_arrow()))


class Listed(NamedTuple):
    """A program for the `hlo` table, with the names of its ops that ran."""

    run: str
    host: str
    program_id: int
    model: CostModel
    ran: Iterable[str]

    def executed(self) -> set[Instruction]:
        """The instructions that ran, and all that they fuse."""
        module = self.model.module
        found = {module.by_name[name] for name in self.ran if name in module.by_name}
        for computation in reversed(module.callees_first):
            if computation.fusion in found:
                found.update(computation.instructions)
        return found


def _shape_columns(members: Sequence[Instruction]) -> pl.DataFrame:
    """The columns of `hlo` that describe shapes. Equal shapes are one object, which is described once."""
    shapes = {id(array): array for each in members for array in (each.shape, *each.shape.arrays)}
    row_of = {key: row for row, key in enumerate(shapes)}
    rows = [[list(v) if isinstance(v, tuple) else v for v in _shape_facts(each)] for each in shapes.values()]
    facts = pl.DataFrame(rows, _SHAPE, orient="row")

    def facts_of(wanted: Iterable[Shape]) -> pl.DataFrame:
        return facts[np.array([row_of[id(each)] for each in wanted], np.int64)]

    def as_lists(lists: list[Sequence[Shape]]) -> pl.Series:
        return _lists(facts_of(chain.from_iterable(lists)).to_struct(), list(map(len, lists)))

    return facts_of(each.shape for each in members).select(
        "element_type",
        "dims",
        "size_bytes",
        outputs=as_lists([each.shape.arrays for each in members]),
        operands=as_lists([[operand.shape for operand in each.operands] for each in members]),
    )


def frame_of(programs: Sequence[Listed]) -> pl.DataFrame:
    """The rows of `hlo` for some programs."""
    describer, members, attributes, ran, owners = Describer(), [], [], [], []
    for position, program in enumerate(programs):
        module, executed = program.model.module, program.executed()
        for each in module.instructions():
            attributes.append(describer.add(program.model, each))
            if config := module.backend_config(each):
                attributes[-1].append(("backend_config", config.decode(errors="replace")))
            members.append(each)
            ran.append(each in executed)
            owners.append(position)
    labels = pl.DataFrame(
        [(*each[:3], each.model.module.name) for each in programs],
        {name: HLO.schema[name] for name in ("run", "host", "program_id", "module")},
        orient="row",
    )

    flat_pairs = pl.DataFrame(
        [pair for pairs in attributes for pair in pairs], {"key": pl.String, "value": pl.String}, orient="row"
    )
    inputs = pl.Series([operand.name for each in members for operand in each.operands], dtype=pl.String)
    return describer.frame().with_columns(
        *labels[np.array(owners, np.int64)],
        *_shape_columns(members),
        computation=pl.Series([each.computation.name for each in members], dtype=pl.String),
        instruction_id=pl.Series([each.proto.id for each in members], dtype=pl.Int64),
        fusion=pl.Series(
            [holder.name if (holder := each.computation.fusion) else None for each in members],
            dtype=pl.String,
        ),
        is_root=pl.Series([each is each.computation.root for each in members], dtype=pl.Boolean),
        ran=pl.Series(ran, dtype=pl.Boolean),
        inputs=_lists(inputs, [len(each.operands) for each in members]),
        attributes=_lists(flat_pairs.to_struct(), list(map(len, attributes))),
        framework_op=pl.col("op_name"),
        scope=names.scope(pl.col("op_name")),
        phase=terms.once_each(terms.phase, pl.col("provenance")),
        layer=terms.once_each(terms.layer, pl.col("provenance")),
        **names.user_place(),
    )
