"""The ops of an OpMetricsDb: the totals of each op, summed over its devices."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from xprof_frames.backends.base import memories
from xprof_frames.backends.base.costs import COSTS
from xprof_frames.backends.base.memories import HBM, READ, WRITE
from xprof_frames.proto.op_metrics_pb2 import OpMetrics, OpMetricsDb
from xprof_frames.support.arrays import first_alike
from xprof_frames.tables.ops import ops, totals
from xprof_frames.xprof.messages import UINT64_MAX, as_uint64, of_rows

TEXTS = (
    "category",
    "long_name",
    "provenance",
    "deduplicated_name",
    "source_file",
    "source_line",
    "source_stack",
)
_ACCESS = pl.Schema({"operation_type": pl.Int32, "memory_space": pl.UInt64, "bytes_accessed": pl.Int128})

Key = tuple[Any, ...]  # the values of the columns that ops are split by, then the program id and the name


def summed_ops(rows: pl.DataFrame, by: Sequence[str] = ()) -> tuple[OpMetricsDb, dict[Key, OpMetrics]]:
    """A database with an op per `by`, program and name, most self time first, and its ops by these."""
    key = [*by, "hlo_module_id", "name"]
    summed = _summed(rows, key)
    db = of_rows(summed)
    return db, dict(zip(summed.select(key).rows(), db.metrics_db, strict=True))


def _summed(rows: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    rows = rows.with_columns(pl.col("name").fill_null(""), hlo_module_id=pl.col("program_id").fill_null(0))
    exact = {
        f"exact_{name}": ops.DERIVED[name].cast(pl.Int128, strict=False) * pl.col("occurrences")
        for name in ("flops", "model_flops")
    }
    core = pl.when(pl.col("core_type") != "HOST").then(pl.struct("plane_row", "device", "symbol_id").hash())
    return (
        rows.lazy()
        .with_columns(*map(totals.total_cost, COSTS), **exact, core=core)
        .group_by(key)
        .agg(
            *totals.combined_sums(),
            pl.col(list(exact)).sum(),
            pl.col("is_eager").any(),
            pl.col("core_type", *TEXTS).first(ignore_nulls=True),
            num_cores=pl.col("core").drop_nulls().n_unique(),
        )
        .with_columns(
            pl.col("bytes_accessed", "dma_stall_ps").clip(0),
            flops_v2="flops",
            model_flops_v2="model_flops",
            flops="exact_flops",
            model_flops="exact_model_flops",
        )
        .join(_breakdowns(rows, key), on=key, how="left")
        .sort(-pl.col("self_time_ps"), *key)
        .collect(engine="in-memory")
    )


def _accesses(recorded: bytes | None, read: int | None, written: int | None) -> list[tuple[int, int, int]]:
    """The operation, memory space and bytes of each access of one occurrence. Estimates count as HBM."""
    if recorded is not None:
        return memories.accesses(recorded)
    return [(operation, HBM, size) for operation, size in ((READ, read), (WRITE, written)) if size]


def _breakdowns(rows: pl.DataFrame, key: list[str]) -> pl.LazyFrame:
    """Per key, its `memory_accessed_breakdown`: the bytes of each operation on each memory space."""
    estimates = pl.col("estimated_read_bytes", "estimated_written_bytes")
    sources = rows.select(
        "memory_breakdown", pl.when(pl.col("recorded_bytes").is_null()).then(estimates).name.keep()
    )
    first_rows = pl.Series("source", first_alike(sources))
    distinct = first_rows.unique()
    once = [
        (number, *access)
        for number, source in zip(distinct, sources[distinct].rows(), strict=True)
        for access in _accesses(*source)
    ]
    size = pl.col("bytes_accessed")
    return (
        rows.select(*key, "occurrences", first_rows)
        .lazy()
        .join(
            pl.LazyFrame(once, {"source": pl.UInt32, **_ACCESS}, orient="row"),
            on="source",
            maintain_order="left_right",
        )
        .with_columns((size * pl.col("occurrences")).clip(0, UINT64_MAX))
        .group_by(*key, "operation_type", "memory_space", maintain_order=True)
        .agg(size.sum())
        .select(
            *key,
            memory_accessed_breakdown=pl.struct("operation_type", "memory_space", as_uint64(size)),
        )
        .group_by(key)
        .agg("memory_accessed_breakdown")
    )
