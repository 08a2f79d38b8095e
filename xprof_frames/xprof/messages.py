"""Converting between frames and OpMetricsDb messages, and adding messages up."""

from collections.abc import Iterable
from typing import Any

import polars as pl
from google.protobuf.message import DecodeError, Message

from xprof_frames.core.schema import DType
from xprof_frames.proto.op_metrics_pb2 import OpMetrics, OpMetricsDb
from xprof_frames.support.arrays import INT64_MAX
from xprof_frames.support.errors import UsageError

IDLE = "IDLE"
UINT64_MAX, _UINT32_MAX = 2**64 - 1, 2**32 - 1

_SOURCE = {"source_file": "file_name", "source_line": "line_number", "source_stack": "stack_frame"}
_ACCESS = {"operation_type": pl.String, "memory_space": pl.UInt64, "bytes_accessed": pl.UInt64}
_TIMES = ["time_ps", "self_time_ps", "min_time_ps", "normalized_time_ps", "dma_stall_ps"]
_TEXTS = ["category", "long_name", "provenance", "deduplicated_name"]
_PLAIN: dict[str, DType] = {
    **dict.fromkeys(["name", *_TEXTS], pl.String),
    **dict.fromkeys(["hlo_module_id", "fingerprint"], pl.UInt64),
    **dict.fromkeys(
        ["occurrences", "num_cores", *_TIMES, "bytes_accessed", "computation_primitive_size"], pl.Int64
    ),
    **dict.fromkeys(["is_eager", "autotuned"], pl.Boolean),
}
_OPTIONAL: dict[str, DType] = {
    **dict.fromkeys(["vdd_energy_j", "estimated_flops", "estimated_bytes_accessed"], pl.Float64),
    "stable_op_id": pl.Int64,
}
_FLOPS = ("flops", "model_flops")
_SUMMED = ("time_ps", "self_time_ps", "normalized_time_ps", "dma_stall_ps", "bytes_accessed", *_FLOPS)
_NESTED = ("children", "layout")
_BREAKDOWN = "memory_accessed_breakdown"
_CORE_TYPES = {OpMetrics.TENSOR_CORE: "TENSOR_CORE", OpMetrics.SPARSE_CORE: "SPARSE_CORE"}
_OPERATIONS = {OpMetrics.MemoryAccessed.READ: "READ", OpMetrics.MemoryAccessed.WRITE: "WRITE"}
_DB_TOTALS = [field.name for field in OpMetricsDb.DESCRIPTOR.fields if not field.message_type]
_PRECISION = ("compute_16bit_ps", "compute_32bit_ps")
_SCHEMA = pl.Schema(
    {
        **_PLAIN,
        **_OPTIONAL,
        "core_type": pl.String,
        **{name + suffix: pl.Float64 for name in _FLOPS for suffix in ("", "_v2")},
        "source_file": pl.String,
        "source_line": pl.Int64,
        "source_stack": pl.String,
        _BREAKDOWN: pl.List(pl.Struct(_ACCESS)),
        **dict.fromkeys(_NESTED, pl.Binary),
    }
)


def from_op_metrics_db(message: Message | bytes) -> pl.DataFrame:
    """An OpMetricsDb, from any package or as bytes, as a frame with a row per op, IDLE included.

    Columns are named as in the proto. `children` and `layout` stay serialized, and `children` can
    be passed to this function again. The database's own totals are in the columns `db_*`.

    >>> frame = xf.from_op_metrics_db(xf.example().op_metrics_db())
    >>> frame.filter(name="IDLE")["occurrences"].item()
    0
    """
    if isinstance(message, Message) and message.DESCRIPTOR.name != "OpMetricsDb":
        raise UsageError(f"expected an OpMetricsDb message, not {message.DESCRIPTOR.full_name}")
    try:
        db = OpMetricsDb.FromString(message.SerializeToString() if isinstance(message, Message) else message)
    except (DecodeError, TypeError):
        raise UsageError("expected an OpMetricsDb message, or its bytes") from None
    totals = {name: getattr(db, name) for name in _DB_TOTALS}
    totals |= {
        name: getattr(db.precision_stats, name) if db.HasField("precision_stats") else None
        for name in _PRECISION
    }
    frame = pl.DataFrame(list(map(_row, db.metrics_db)), _SCHEMA)
    return frame.with_columns(pl.lit(value, pl.UInt64).alias(f"db_{name}") for name, value in totals.items())


def _row(op: OpMetrics) -> dict[str, Any]:
    """An op as a row of `_SCHEMA`. Empty texts and unset optional fields are null."""
    row = {name: getattr(op, name) for name in _PLAIN}
    row |= {name: row[name] or None for name, dtype in _PLAIN.items() if dtype == pl.String}
    row |= {name: min(row[name], INT64_MAX) for name, dtype in _PLAIN.items() if dtype == pl.Int64}
    row |= {name: getattr(op, name) for name in _OPTIONAL if op.HasField(name)}
    row |= {name + suffix: float(getattr(op, name + suffix)) for name in _FLOPS for suffix in ("", "_v2")}
    row |= {name: getattr(op, name).SerializeToString() for name in _NESTED if op.HasField(name)}
    row["core_type"] = _CORE_TYPES.get(op.core_type)
    if op.HasField("source_info"):
        row |= {name: getattr(op.source_info, field) or None for name, field in _SOURCE.items()}
        row["source_line"] = op.source_info.line_number
    row[_BREAKDOWN] = [
        {
            "operation_type": _OPERATIONS.get(each.operation_type),
            "memory_space": each.memory_space,
            "bytes_accessed": each.bytes_accessed,
        }
        for each in op.memory_accessed_breakdown
    ]
    return row


def to_op_metrics_db(frame: pl.DataFrame, *, total_time_ps: int | None = None) -> OpMetricsDb:
    """A frame of one run's op metrics as an OpMetricsDb. Columns that the proto lacks are left out.

    A frame from `from_op_metrics_db` keeps its totals. For any other they are summed from the
    rows, and an IDLE row takes what is left of `total_time_ps`.

    >>> frame = pl.DataFrame({"name": ["dot"], "time_ps": [7], "self_time_ps": [7]})
    >>> [(op.name, op.time_ps) for op in xf.to_op_metrics_db(frame, total_time_ps=10).metrics_db]
    [('dot', 7), ('IDLE', 3)]
    """
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    if "name" not in frame.columns:
        raise UsageError(f"the frame needs a column 'name'; it has {', '.join(frame.columns)}")
    if "run" in frame.columns and frame["run"].n_unique() > 1:
        runs = ", ".join(map(str, frame["run"].unique().sort()))
        raise UsageError(f"an OpMetricsDb holds one run; filter to one of: {runs}")
    has_totals = "db_total_time_ps" in frame.columns and frame.height > 0
    try:
        db = of_rows(frame)
        if has_totals and total_time_ps is None:
            _copy_totals(db, frame)
        else:
            _sum_totals(db, total_time_ps)
    except (TypeError, ValueError, DecodeError, pl.exceptions.PolarsError) as error:
        raise UsageError(f"the frame does not fit an OpMetricsDb: {str(error).splitlines()[0]}") from None
    return db


def _copy_totals(db: OpMetricsDb, frame: pl.DataFrame) -> None:
    """Set the totals that `from_op_metrics_db` kept in the columns `db_*`."""
    for name in (*_DB_TOTALS, *_PRECISION):
        if f"db_{name}" in frame.columns and (value := frame[f"db_{name}"][0]) is not None:
            setattr(db.precision_stats if name in _PRECISION else db, name, value)


def _sum_totals(db: OpMetricsDb, total_time_ps: int | None) -> None:
    """Set the totals from the ops, and put one IDLE row in the place of any that they hold."""
    idle = [op for op in db.metrics_db if op.name == IDLE]
    ops = [op for op in db.metrics_db if op.name != IDLE]
    if any(op.core_type == OpMetrics.TENSOR_CORE for op in ops):
        # A SparseCore runs beside its TensorCore, so its time does not add to the total.
        ops = [op for op in ops if op.core_type != OpMetrics.SPARSE_CORE]
    op_time, idle_time = sum(op.self_time_ps for op in ops), sum(op.self_time_ps for op in idle)
    for op in idle:
        db.metrics_db.remove(op)
    normalized = sum(int(op.self_time_ps * (op.normalized_time_ps / op.time_ps)) for op in ops if op.time_ps)
    db.normalized_total_op_time_ps = min(normalized, UINT64_MAX)
    close(db, op_time, op_time + idle_time if total_time_ps is None else total_time_ps)


def close(db: OpMetricsDb, op_time_ps: int, total_time_ps: int) -> None:
    """Set the two totals, and add their difference as the IDLE row."""
    idle = min(max(total_time_ps - op_time_ps, 0), UINT64_MAX)
    db.total_op_time_ps, db.total_time_ps = min(op_time_ps, UINT64_MAX), min(op_time_ps + idle, UINT64_MAX)
    db.metrics_db.add(name=IDLE, category=IDLE, time_ps=idle, self_time_ps=idle)


def of_rows(frame: pl.DataFrame) -> OpMetricsDb:
    """A database with an op per row, and no totals yet. `flops` may be Int128, and is then exact."""
    fields = frame.select(**_fields(set(frame.columns)))
    # Polars gives Python values twice as fast by the column as by the row.
    columns = {each.name: each.to_list() for each in fields if each.count() or each.name == "name"}
    rows = zip(*columns.values(), strict=True)
    db = OpMetricsDb(metrics_db=[dict(zip(columns, row, strict=True)) for row in rows])
    for name in set(frame.columns).intersection(_NESTED):
        for op, data in zip(db.metrics_db, frame[name], strict=True):
            if data is not None:
                getattr(op, name).SetInParent()
                getattr(op, name).MergeFromString(data)
    return db


def _fields(present: set[str]) -> dict[str, pl.Expr]:
    """The fields of an OpMetrics that these columns can fill, but for those that are kept serialized."""
    fields = {name: pl.col(name) for name in (*_PLAIN, *_OPTIONAL, _BREAKDOWN) if name in present}
    if "occurrences" in present:
        fields["occurrences"] = pl.col("occurrences").cast(pl.Int64).clip(0, _UINT32_MAX)
    for name in present.intersection(_FLOPS):
        fields[name] = as_uint64(pl.col(name).cast(pl.Int128, strict=False))
        fields[f"{name}_v2"] = pl.col(f"{name}_v2" if f"{name}_v2" in present else name).cast(pl.Float64)
    if "core_type" in present:
        fields["core_type"] = pl.when(pl.col("core_type").is_in(list(_CORE_TYPES.values()))).then("core_type")
    if source := [pl.col(name).alias(field) for name, field in _SOURCE.items() if name in present]:
        has_source = pl.any_horizontal(each.is_not_null() for each in source)
        fields["source_info"] = pl.when(has_source).then(pl.struct(source))
    return fields


def as_uint64(wide: pl.Expr) -> pl.Expr:
    """An Int128 as the proto holds it: what is out of range becomes the nearest bound."""
    return wide.clip(0, UINT64_MAX).cast(pl.UInt64)


def combine(into: OpMetricsDb, db: OpMetricsDb, *, count_cores: bool) -> None:
    """Add one database to another, as XProf combines devices. Without `count_cores`, new ops have none."""
    _add_fields(into, db, _DB_TOTALS)
    if db.HasField("precision_stats"):
        _add_fields(into.precision_stats, db.precision_stats, _PRECISION)
    known = {(op.hlo_module_id, op.name): op for op in into.metrics_db}
    for op in db.metrics_db:
        if (total := known.get((op.hlo_module_id, op.name))) is None:
            total = known[op.hlo_module_id, op.name] = into.metrics_db.add()
            total.CopyFrom(op)
            total.ClearField("children")
            total.ClearField("num_cores")
        else:
            _add_op(total, op)
        if count_cores:
            total.num_cores += op.num_cores
        if op.children.metrics_db:
            combine(total.children, op.children, count_cores=count_cores)


def _add_fields(total: Message, other: Message, names: Iterable[str]) -> None:
    """Add these integer fields, stopping at the largest value that they hold."""
    for name in names:
        setattr(total, name, min(getattr(total, name) + getattr(other, name), UINT64_MAX))


def _add_op(total: OpMetrics, op: OpMetrics) -> None:
    """Add an op to its total, leaving out its cores and its children."""
    _add_fields(total, op, _SUMMED)
    total.occurrences = min(total.occurrences + op.occurrences, _UINT32_MAX)
    total.min_time_ps = min(total.min_time_ps, op.min_time_ps)
    total.flops_v2 += op.flops_v2
    total.model_flops_v2 += op.model_flops_v2
    if op.HasField("vdd_energy_j"):
        total.vdd_energy_j += op.vdd_energy_j
    total.is_eager |= op.is_eager
    for name in _TEXTS:
        setattr(total, name, getattr(total, name) or getattr(op, name))
    accesses = {(each.operation_type, each.memory_space): each for each in total.memory_accessed_breakdown}
    for each in op.memory_accessed_breakdown:
        if (known := accesses.get((each.operation_type, each.memory_space))) is not None:
            _add_fields(known, each, ["bytes_accessed"])
        else:
            total.memory_accessed_breakdown.append(each)
