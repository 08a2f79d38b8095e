"""Which instruction feeds which, as rows."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.core.schema import Table, integer, shared, text
from xprof_frames.hlo.instructions import Listed

HLO_EDGES = Table(
    "hlo_edges",
    "operand of an instruction in `hlo`",
    "run",
    host=text("The first host that carries the program."),
    **shared("program_id", "module"),
    computation=text("The computation that holds both instructions."),
    from_name=text("The operand: the instruction that makes the value."),
    from_opcode=text("Its opcode."),
    from_shape=text("Its shape, as HLO text."),
    to_name=text("The instruction that uses the value."),
    to_opcode=text("Its opcode."),
    to_shape=text("Its shape, as HLO text."),
    operand_index=integer("The position among the operands of `to_name`, from 0."),
)


def frame_of(programs: Sequence[Listed]) -> pl.DataFrame:
    """The rows of `hlo_edges` for some programs."""
    rows = []
    for run, host, program_id, model, _ in programs:
        labels = run, host, program_id, model.module.name
        ends = {each: (each.name, each.opcode, str(each.shape)) for each in model.module.instructions()}
        rows += [
            (*labels, user.computation.name, *ends[operand], *ends[user], position)
            for user in ends
            for position, operand in enumerate(user.operands)
        ]
    return pl.DataFrame(rows, HLO_EDGES.schema, orient="row")
