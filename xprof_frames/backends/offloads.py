"""Matching SparseCore executions to the TensorCore ops that launched them.

An execution is a module event of a SparseCore. Its `KEY` names the op that launches it, which may run many
times, so further rules pick out the one launch.
"""

import numpy as np
import polars as pl

from xprof_frames.backends.base import chains
from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import Array, Rows, first_alike, take

KEY = ["host_key", "chip", "offload_core_id", "offload_start_id"]
_IDS = {
    "offload_core_id": "offload_core_id",
    "offload_start_id": "tc_offload_start_id",
    "index": "offload_execution_index",
}
_NO_TYPE = ["", "OFFLOAD_UNSPECIFIED"]


def _events(shard: Shard, rows: Array, **stats: str) -> pl.DataFrame:
    """The spans of events, with their `chip`, the `_IDS` and these further stats."""
    spans = event_data.spans(shard, rows, device_clock=True)
    columns = [event_data.own_stat(shard, stat, rows).alias(name) for name, stat in (_IDS | stats).items()]
    return spans.hstack([layout.planes(shard)["chip"][spans["plane_row"]], *columns])


@remembered
def launches(shard: Shard) -> pl.DataFrame:
    """The TensorCore ops that carry an offload key. An update or a done among them `is_wait`."""
    rows = stat_columns.owners_of(shard.space.event_stats, "tc_offload_start_id")
    rows = rows[np.isin(shard.space.line_of(rows), layout.lines_of(shard, "TENSOR_CORE", "ops"))]
    described = [
        event_data.names(shard, rows),
        event_data.metadata_stat(shard, "program_id", rows),
        event_data.metadata_stat(shard, "hlo_category", rows).alias("category"),
    ]
    return (
        _events(shard, rows, context="_p", context_type="_pt")
        .hstack(described)
        .lazy()
        .with_columns(is_wait=chains.IS_DONE | chains.IS_UPDATE)
        .rename({"event_id": "launch_event_id", "name": "launch_op", "program_id": "launch_program_id"})
        .collect(engine="in-memory")
    )


@remembered
def _modules(shard: Shard) -> pl.DataFrame:
    """The SparseCores' module events. One that names no `offload_core_id` gets its own `core`."""
    rows = layout.events_of(shard, "SPARSE_CORE", "modules")
    core = pl.col("device").str.extract(r"SparseCore\D*(\d+)").cast(pl.UInt64, strict=False)
    return _events(shard, rows, context="_c", context_type="_ct").with_columns(
        pl.col("offload_core_id").fill_null(core),
        core=core,
        has_key=pl.col("offload_core_id").is_not_null() & pl.col("offload_start_id").is_not_null(),
    )


def containing_execution(shard: Shard, rows: Rows) -> Array:
    """For SparseCore op events, the row of `executions` that contains each, or -1."""
    modules, (starts, durations) = _modules(shard), layout.device_times(shard, rows)
    planes = shard.space.lines["plane"].to_numpy()[shard.space.line_of(rows)]
    starts, ends = sweep.separate(
        np.append(planes, modules["plane_row"].to_numpy()),
        np.append(starts, modules["start_ps"].to_numpy()),
        np.append(starts + durations, modules["end_ps"].to_numpy()),
    )
    count = len(planes)
    return sweep.containers(starts[:count], ends[:count], starts[count:], ends[count:])


def origins(shard: Shard, rows: Rows) -> Array:
    """For SparseCore op events, a number that is equal where their key and launching op are, or -1."""
    numbers = first_alike(executions(shard)[["launch_op", "has_key", *KEY]])
    return np.append(numbers, np.int64(-1))[containing_execution(shard, rows)]


def _by_ids(modules: pl.LazyFrame, starts: pl.LazyFrame, ids: list[str]) -> pl.LazyFrame:
    """Pair each execution with the launch that has the same ids, if only one has."""
    return modules.join(starts.unique(ids, keep="none"), on=ids)


def _by_context(modules: pl.LazyFrame, starts: pl.LazyFrame) -> pl.LazyFrame:
    return _by_ids(modules, starts, ["host_key", "chip", "context", "context_type"])


def _by_index(modules: pl.LazyFrame, starts: pl.LazyFrame) -> pl.LazyFrame:
    return _by_ids(modules, starts, [*KEY, "index"])


def _by_order(modules: pl.LazyFrame, starts: pl.LazyFrame) -> pl.LazyFrame:
    """Pair a key's nth execution with its nth launch, if their counts agree. The clocks may differ."""
    turn = {"turn": pl.int_range(pl.len()).over(KEY), "turns": pl.len().over(KEY)}
    modules, starts = (
        each.sort("start_ps", maintain_order=True).with_columns(**turn)
        for each in (_unindexed(modules, starts), starts)
    )
    is_possible = pl.col("end_ps") >= pl.col("start_ps_right")
    return modules.join(starts, on=[*KEY, *turn]).filter(is_possible.all().over(KEY))


def _by_time(modules: pl.LazyFrame, starts: pl.LazyFrame) -> pl.LazyFrame:
    """Pair an execution with the latest launch of its key before it, unless an earlier one took that."""
    modules, starts = (
        each.sort("start_ps", maintain_order=True) for each in (_unindexed(modules, starts), starts)
    )
    pairs = modules.join_asof(starts, on="start_ps", by=KEY, check_sortedness=False)
    return pairs.drop_nulls("launch_row").unique("launch_row", keep="first")


def _unindexed(modules: pl.LazyFrame, starts: pl.LazyFrame) -> pl.LazyFrame:
    """The executions that may be paired by a guess. Where both sides have indexes, those have decided."""
    indexed = starts.drop_nulls("index").unique([*KEY, "index"], keep="none")
    settled = modules.drop_nulls("index").join(indexed, on=KEY, how="semi")
    return modules.join(settled, on="row", how="anti", maintain_order="left")


# The surest comes first. Each has a column without which it cannot pair an execution.
_RULES = (
    (_by_context, "context"),
    (_by_index, "index"),
    (_by_order, "offload_start_id"),
    (_by_time, "offload_start_id"),
)


def _launch_rows(modules: pl.DataFrame, launched: pl.DataFrame) -> Array:
    """Per execution, the row of its launch, or -1. Each rule pairs what those before it have left."""
    linked, is_free = np.full(modules.height, -1), ~launched["is_wait"].to_numpy()
    for rule, needed in _RULES:
        if modules[needed].count() and (linked < 0).any() and is_free.any():
            pairs = rule(
                modules.with_row_index("row").lazy().filter(pl.Series(linked < 0)),
                launched.with_row_index("launch_row").lazy().filter(pl.Series(is_free)),
            )
            rows, launch_rows = pairs.select("row", "launch_row").collect(engine="in-memory").to_numpy().T
            linked[rows], is_free[launch_rows] = launch_rows, False
    return linked


@remembered
def executions(shard: Shard) -> pl.DataFrame:
    """One row per SparseCore module event, with `launch_event_id` and `launch_op` where they are known."""
    modules, launched = _modules(shard), launches(shard)
    rows = _launch_rows(modules, launched)
    linked = modules.with_columns(
        take(launched["launch_event_id"], rows),
        take(launched["launch_op"], rows),
        pl.col("offload_start_id").fill_null(take(launched["offload_start_id"], rows)),
    )
    if not linked["launch_op"].has_nulls():
        return linked
    # A key names the launching op, even where the launch of this one execution was not traced.
    starts = launched.filter(~pl.col("is_wait")).sort("start_ps", "launch_event_id")
    of_keys = starts.unique(KEY, keep="first").select(*KEY, "launch_op")
    key_ops = modules.join(of_keys, on=KEY, how="left", maintain_order="left")["launch_op"]
    return linked.with_columns(pl.col("launch_op").fill_null(key_ops))


@remembered
def typed(shard: Shard) -> pl.DataFrame:
    """The TensorCore events that say what they offload, with their `offload_type`."""
    rows = np.empty(0, np.int64)
    if "offload_type" in shard.space.event_stats or "offload_type" in shard.space.metadata_stats:
        lines = pl.col("line_kind").is_in(["ops", "async_ops"]) & (pl.col("core_type") == "TENSOR_CORE")
        rows = event_data.carrying(
            shard, "offload_type", shard.space.rows_of(layout.lines_where(shard, lines))
        )
    # The async line shows an op under another name.
    in_text = pl.lit(event_data.names(shard, rows, "long_name")).str.extract("^%([^ ]+) = ")
    linked = event_data.spans(shard, rows).with_columns(
        name=pl.coalesce(in_text, event_data.names(shard, rows)),
        program_id=event_data.metadata_stat(shard, "program_id", rows),
        offload_type=event_data.stat(shard, "offload_type", rows, pl.String),
    )
    return linked.filter(~pl.col("offload_type").is_in(_NO_TYPE))
