"""A run's OpMetricsDb, as XProf would give it."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from xprof_frames.backends import xla
from xprof_frames.backends.base import activity
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.backends.base.executions import DEFINITIONS, execution_column
from xprof_frames.backends.gpu_executions import ESTIMATES
from xprof_frames.core import carried, layout, links
from xprof_frames.core.shard import Shard
from xprof_frames.proto.op_metrics_pb2 import OpMetricsDb
from xprof_frames.support.arrays import INT64_MAX, Array, chunks, exact_sum, flagged
from xprof_frames.tables.ops import ops, totals
from xprof_frames.xprof import children, device_totals, messages, op_sums

_EXTRAS = ("extra_flops", "extra_model_flops", "extra_bytes")


def of_shard(shard: Shard, side: str, complete: bool, estimate_costs: bool) -> OpMetricsDb:
    """The database of a shard's hosts. The arguments are those of `Profile.op_metrics_db`."""
    rows = _rows(shard, side, complete, estimate_costs)
    if side == "device":
        return _of_devices(shard, rows, complete)
    db, _ = op_sums.summed_ops(rows)
    if (layout.lines(shard)["core_type"] == "HOST").any():
        _close(db, device_totals.thread_times(shard, complete))
    return db


def _of_devices(shard: Shard, rows: pl.DataFrame, complete: bool) -> OpMetricsDb:
    # A SparseCore's ops are children of the op that launched them. Those without one count only if complete.
    on_top = rows.filter(~is_helper() | (complete & pl.col("launch_op").is_null()))
    on_tensor_core = on_top.filter(core_type="TENSOR_CORE")
    db, known = op_sums.summed_ops(on_top)
    children.add_offloads(known, shard, rows.filter(is_helper()))
    children.add_listed(known, shard, on_tensor_core)
    children.add_fused(known, shard, on_tensor_core)

    if on_top.height or layout.planes(shard).filter(~is_helper(), plane_kind="device").height:
        unlaunched = on_top.filter(is_helper()).select(
            op_time_ps="self_time_ps", total_time_ps="self_time_ps"
        )
        times = device_totals.device_times(shard, complete).select(unlaunched.columns)
        _close(db, pl.concat([times, unlaunched]))
    _set_sums(db, device_totals.duty_cycles(shard).drop("plane_row"))
    _set_sums(db, _normalized_times(on_tensor_core))
    half, single = device_totals.precision_times(shard)
    if half or single:
        db.precision_stats.compute_16bit_ps, db.precision_stats.compute_32bit_ps = half, single
    return db


def added(databases: Sequence[OpMetricsDb]) -> OpMetricsDb:
    """The first of the databases, with the others added to it. Its ops are sorted by self time again."""
    first, *others = databases
    for each in others:
        messages.combine(first, each, count_cores=True)
    first.metrics_db.sort(
        key=lambda op: (op.name == messages.IDLE, -op.self_time_ps, op.hlo_module_id, op.name)
    )
    return first


def _normalized_times(rows: pl.DataFrame) -> pl.DataFrame:
    """Per op and core, its self time scaled as its whole time was."""
    sums = map(exact_sum, ("self_time_ps", "normalized_time_ps", "time_ps"))
    scaled = pl.col("self_time_ps") * (pl.col("normalized_time_ps") / pl.col("time_ps")).fill_nan(0)
    return (
        rows.group_by("plane_row", "program_id", "symbol_id")
        .agg(sums)
        .select(normalized_total_op_time_ps=scaled.cast(pl.Int128, strict=False).fill_null(0))
    )


def _set_sums(db: OpMetricsDb, frame: pl.DataFrame) -> None:
    """Set the field of each column's name to the sum of that column."""
    for column in frame:
        setattr(db, column.name, min(int(column.cast(pl.Int128).sum()), messages.UINT64_MAX))


def _close(db: OpMetricsDb, times: pl.DataFrame) -> None:
    """Add the IDLE row, and set the totals from the times of these devices or threads."""
    messages.close(db, sum(times["op_time_ps"]), sum(times["total_time_ps"]))
    _set_sums(db, times.select(name for name in times.columns if "infeed" in name))


def _rows(shard: Shard, side: str, complete: bool, estimate_costs: bool) -> pl.DataFrame:
    """The totals that belong in the proto, with the fields that XProf fills in its own way."""
    side = "with_trials" if side == "device" and not complete else side
    recorded = [name for name in (*DEFINITIONS, "host_key") if name not in activity.COLUMNS]
    rows, executions = totals.computed(shard, side, recorded), ops.ops_of(shard, side).executions
    on_tpu = pl.col("core_type").str.ends_with("_CORE")
    on_gpu, on_host = pl.col("core_type") == "GPU", pl.col("core_type") == "HOST"
    is_tpu_op = rows.select(on_tpu).to_series()
    shortest = _shortest(shard, executions, rows["op"].to_numpy()) if is_tpu_op.any() else 0
    eager = executions.clear()
    if not is_tpu_op.all():
        eager = flagged(executions, "event_id", links.eager_events(shard))
    rows = rows.with_columns(
        min_time_ps=pl.when(on_tpu).then(shortest).otherwise(0),
        is_eager=pl.col("op").is_in(eager["op"].unique().implode()) & ~on_tpu,
    )
    if not complete:
        rows = _uncorrected(shard, rows.filter("is_counted"), executions)
        own_ids = {(host, run_id): own_id for (host, own_id), run_id in carried.run_ids(shard).items()}
        rows = carried.with_ids(rows, own_ids)
    on_tensor_core = pl.col("core_type") == "TENSOR_CORE"
    return rows.with_columns(
        pl.when(estimate_costs, ~on_tpu | complete).then(pl.col(ESTIMATES)).name.keep(),
        pl.when(complete).then(pl.col(_EXTRAS)).name.keep(),
        normalized_time_ps=pl.when(on_tensor_core).then("normalized_time_ps").otherwise(0),
        provenance=pl.when(~on_host).then("provenance"),
        source_line=pl.col("source_line").fill_null(pl.when(on_gpu).then(-1)),
    )


def _shortest(shard: Shard, executions: pl.DataFrame, wanted: Array) -> Array:
    """The shortest execution of each of these ops, by the events' own clock."""
    shortest = np.full(int(wanted.max()) + 1, INT64_MAX)
    for part in chunks(executions):
        own = part.with_columns(duration_ps=shard.space.events.durations.take(part["event_id"].to_numpy()))
        times = own.select(execution_column(own, "min_time_ps")).to_series()
        np.minimum.at(shortest, part["op"].to_numpy(), times.to_numpy())
    return shortest[wanted].clip(0)


def _uncorrected(shard: Shard, rows: pl.DataFrame, executions: pl.DataFrame) -> pl.DataFrame:
    """The rows with each kernel described as XProf does: by the instruction that its event names."""
    rows = rows.with_row_index()
    if not (corrected := rows.filter("is_corrected")).height:
        return rows.drop("index")
    examples = executions.group_by("op").agg(pl.col("event_id").first())
    corrected = corrected.join(examples, on="op", maintain_order="left")
    named = xla.describe(shard, corrected["event_id"].to_numpy())
    named = named.with_columns(corrected["index"], provenance="hlo_provenance")
    described = named.select("index", "name", *op_sums.TEXTS)
    return rows.update(described, on="index", include_nulls=True).drop("index")
