"""The FLOPs and bytes of an op, from what the trace records and what HLO lets us estimate."""

import polars as pl

from xprof_frames.core.schema import DType

COLUMNS: dict[str, DType] = {
    # Costs are those of one occurrence.
    **dict.fromkeys(["recorded_flops", "recorded_model_flops", "estimated_flops"], pl.Float64),
    "estimated_model_flops": pl.Float64,  # of fused attention and library convolutions alone
    "is_minor_kernel": pl.Boolean,  # another kernel of its execution carries the cost
    **dict.fromkeys(["recorded_bytes", "estimated_read_bytes", "estimated_written_bytes"], pl.Int64),
    # What the events of a TPU custom call add to the costs of their metadata.
    **dict.fromkeys(["extra_flops", "extra_model_flops"], pl.Float64),
    "extra_bytes": pl.Int64,
    "memory_breakdown": pl.Binary,
    "matmul_type": pl.String,  # what the matrix products of an estimate multiply, such as `bf16`
    "matmul_unit": pl.String,  # what a GPU multiplies them as, such as `tf32`
    "matmul_passes": pl.Int64,  # how often, where an algorithm makes up a wide type from a narrow one
}
_ASYNC_CATEGORY = r"-(start|update|done)$|^(host )?(send|recv)$"
_ASYNC_NAME = r"-(start|done)(\.\d+|\.clone)*$"  # such as the fusions of an async collective
_CONTAINERS = ["while", "conditional", "call", "megacore fusion"]


def _recorded(cost: str) -> pl.Expr:
    """A cost as the trace records it: that of the op's metadata plus that of its event."""
    of_metadata, of_event = pl.col(f"recorded_{cost}"), pl.col(f"extra_{cost}")
    whole = pl.coalesce(of_metadata + of_event, of_metadata, of_event)
    return pl.when(whole >= 0).then(whole)  # XLA's -1 is unknown


def _derived() -> dict[str, pl.Expr]:
    flops, model_flops, recorded_bytes = map(_recorded, ("flops", "model_flops", "bytes"))
    # A custom call records 0 unless its author gave an estimate. One that moves bytes may do no FLOPs.
    is_custom = pl.col("category").eq_missing("custom-call")
    flops = pl.when(~is_custom | (flops > 0) | (recorded_bytes > 0)).then(flops)
    recorded_bytes = pl.when(~is_custom | (recorded_bytes > 0)).then(recorded_bytes)
    is_async_end = pl.col("category").str.contains(_ASYNC_CATEGORY) | (
        ~is_custom & pl.col("name").str.contains(_ASYNC_NAME)
    )
    estimated_bytes = pl.col("estimated_read_bytes") + pl.col("estimated_written_bytes")
    is_recorded = flops.is_not_null() | recorded_bytes.is_not_null()
    is_estimated = (flops.is_null() & pl.col("estimated_flops").is_not_null()) | (
        recorded_bytes.is_null() & estimated_bytes.is_not_null()
    )
    recorded_zero = pl.when(~is_custom).then(model_flops)  # a JSON trace has only `model_flops`
    return {
        "flops": flops.fill_null(pl.col("estimated_flops")),
        "model_flops": pl.when(model_flops > 0)
        .then(model_flops)
        .otherwise(pl.coalesce(flops, "estimated_model_flops", "estimated_flops", recorded_zero)),
        "bytes_accessed": recorded_bytes.fill_null(estimated_bytes),
        "cost_source": pl.when(is_recorded & is_estimated)
        .then(pl.lit("mixed"))
        .when(is_recorded)
        .then(pl.lit("trace"))
        .when(is_estimated)
        .then(pl.lit("estimate")),
        "is_async_end": is_async_end.fill_null(False),
        "is_container": pl.col("category").is_in(_CONTAINERS).fill_null(False),
    }


DERIVED = _derived()  # from the columns of a definition
COSTS = ("flops", "model_flops", "bytes_accessed")
