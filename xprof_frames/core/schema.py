"""How a table's columns are declared, and the columns that several tables share."""

from typing import NamedTuple

import polars as pl
from polars.datatypes import DataTypeClass

from xprof_frames.support.arrays import nulls

DType = pl.DataType | DataTypeClass


class Column(NamedTuple):
    dtype: DType
    meaning: str


def text(meaning: str) -> Column:
    return Column(pl.String, meaning)


def integer(meaning: str) -> Column:
    return Column(pl.Int64, meaning)


def real(meaning: str) -> Column:
    return Column(pl.Float64, meaning)


def flag(meaning: str) -> Column:
    return Column(pl.Boolean, meaning)


SHARED = {
    "run": text("The run: the profiles of one folder."),
    "host": text("The host, named by its file."),
    "plane": text("The plane's name, such as `/device:TPU:0`."),
    "device": text("`TPU:0`, `TPU:0 SparseCore 1`, `GPU:3` or `CPU:0`; null on the host."),
    "core_type": text("`TENSOR_CORE`, `SPARSE_CORE`, `GPU`, `CPU` (XLA on a CPU) or `HOST`."),
    "line": text("The name of the thread, stream or track."),
    "line_id": integer("The line's id. Ids may be negative, and repeat across planes."),
    "event_id": integer("The event's position in its file: unique within a run and host."),
    "step": integer("The step that it belongs to; see `steps`."),
    "program_id": Column(pl.UInt64, "The compiled program, or the id of an input-pipeline stage."),
    "module": text("The name of the XLA module."),
    "name": text("The op's name."),
    "category": text("The HLO category, or the framework's op type."),
    "provenance": text("The framework's `name:type` for the op, as recorded."),
    "framework_op": text("`provenance` without the type."),
    "scope": text("`framework_op` without its last part."),
    "deduplicated_name": text("The name shared by instructions that compile to the same code."),
    "source_file": text("The file of the code that made the op."),
    "source_line": integer("The line in that file."),
    "user_file": text("The file of the innermost frame outside installed packages."),
    "user_line": integer("The line in that file."),
    "source_stack": text("The call stack, a frame per line, innermost first."),
    "start_ps": integer("The start, in picoseconds from the start of the run."),
    "end_ps": integer("The end."),
    "duration_ps": integer("The end less the start."),
    "self_time_ps": integer("The time that is not spent in direct children."),
    "flops": real("Floating-point operations; null where unknown."),
    "bytes_accessed": integer("Bytes read and written; null where unknown."),
    "cost_source": text("`trace` if its costs were recorded, `estimate` if derived from HLO, or `mixed`."),
}


class Table:
    """The one declaration of a table. `row` says what one row is, and further names are `SHARED` columns."""

    def __init__(self, name: str, row: str, /, *shared: str, **columns: Column) -> None:
        self.name = name
        self.row = row
        self.more = ""
        self.columns = {column: SHARED[column] for column in shared} | columns
        self.schema = pl.Schema({column: declared.dtype for column, declared in self.columns.items()})

    def and_more(self, columns: str) -> "Table":
        """Describe the columns that depend on the profile, or on arguments."""
        self.more = columns
        return self

    def conform(self, frame: pl.DataFrame) -> pl.DataFrame:
        return conform(frame, self.schema)

    def empty(self) -> pl.DataFrame:
        return pl.DataFrame(schema=self.schema)


def shared(*names: str) -> dict[str, Column]:
    """These `SHARED` columns, to place among a table's own."""
    return {name: SHARED[name] for name in names}


def conform(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """The frame with exactly these columns and types. Those that it lacks are null."""
    present = frame.to_dict()
    lacking_types = {dtype for name, dtype in schema.items() if name not in present}
    blanks = {dtype: nulls(dtype, frame.height) for dtype in lacking_types}
    columns = []
    for name, dtype in schema.items():
        column = present[name] if name in present else blanks[dtype].alias(name)
        columns.append(column if column.dtype == dtype else column.cast(dtype))
    return pl.DataFrame(columns)
