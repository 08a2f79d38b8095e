"""TensorCore and SparseCore ops. Their facts stand on the event metadata."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import polars as pl

from xprof_frames.backends import offloads
from xprof_frames.backends.base import executions
from xprof_frames.backends.base.executions import Ops
from xprof_frames.backends.communication import TpuCommunication
from xprof_frames.backends.peaks import TpuPeaks
from xprof_frames.core import carried, event_data, layout, names, stat_columns
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.hlo import kernels
from xprof_frames.support.arrays import TIME_MAX, Array, Rows, row_count, row_numbers, take, take_frame

_TEXTS = {
    "category": "hlo_category",
    "provenance": "tf_op",
    "deduplicated_name": "deduplicated_name",
    "source": "source",
    "source_stack": "source_stack",
    "shape": "shape_with_layout",
}
_COSTS = {
    "recorded_flops": "flops",
    "recorded_model_flops": "model_flops",
    "recorded_bytes": "bytes_accessed",
}
_TIME_SCALE = "Time Scale Multiplier"


def describe_entries(shard: Shard, entries: Array) -> pl.DataFrame:
    """The definitions that these rows of the event metadata give."""
    stats, source = shard.space.metadata_stats, pl.col("source").str.splitn(":", 2)
    line = source.struct[1].cast(pl.Int32, strict=False)
    columns = {
        **{name: stat_columns.column(stats, stat, entries, pl.String) for name, stat in _TEXTS.items()},
        **{name: stat_columns.column(stats, stat, entries) for name, stat in _COSTS.items()},
        **{name: stat_columns.column(stats, name, entries) for name in ("program_id", "symbol_id")},
        "memory_breakdown": stat_columns.column(stats, "memory_access_breakdown", entries, pl.Binary),
    }
    return (
        event_data.entry_names(shard)[entries]
        .hstack(pl.DataFrame(columns))
        .with_columns(
            *(names.none_if_empty(pl.col(name)).alias(name) for name in _TEXTS if name != "source"),
            source_file=pl.when(line.is_not_null()).then(source.struct[0]),
            source_line=line,
            is_counted=(pl.col("program_id").is_not_null() & (pl.col("symbol_id") != 0)).fill_null(False),
        )
    )


@remembered
def _modules(shard: Shard) -> pl.DataFrame:
    """Each program's name, from the metadata plane or from its module events."""
    events = shard.space.rows_of(layout.lines_where(shard, pl.col("line_kind") == "modules"))
    entries = np.unique(shard.space.events.metadata[events])
    is_program = shard.space.metadata["name"].gather(entries).str.ends_with(")").fill_null(False).to_numpy()
    module_rows = carried.identify(shard, np.append(carried.entry_rows(shard), entries[is_program]))
    return module_rows.unique(["host_key", "program_id"], keep="first")


def _without_repeats(shard: Shard, rows: Rows) -> Rows:
    """Drop Framework Ops events that name no symbol, where the plane has XLA Ops: they repeat those."""
    lines = layout.lines(shard)
    if not (lines["line"] == "Framework Ops").any():
        return rows
    is_framework = (lines["line"] == "Framework Ops").fill_null(False).to_numpy()
    xla_planes = lines.filter(pl.col("line") == "XLA Ops", pl.col("events") > 0)["plane_row"].to_numpy()
    repeats = (is_framework & np.isin(lines["plane_row"].to_numpy(), xla_planes))[shard.space.line_of(rows)]
    repeats &= event_data.metadata_stat(shard, "symbol_id", rows).is_null().to_numpy()
    return row_numbers(rows)[~repeats] if repeats.any() else rows


def _with_kernel_bytes(described: pl.DataFrame) -> pl.DataFrame:
    """A custom call may record no bytes, so they are estimated from the shapes in its expression."""
    texts = described["long_name"].filter(described["category"] == "custom-call").drop_nulls().unique()
    if texts.is_empty():
        return described
    schema = dict.fromkeys(["estimated_read_bytes", "estimated_written_bytes"], pl.Int64)
    sizes = pl.DataFrame(list(map(kernels.bytes_of_expression, texts)), schema, orient="row")
    return described.join(sizes.with_columns(texts), on="long_name", how="left", maintain_order="left")


def _definitions(shard: Shard, examples: Array) -> pl.DataFrame:
    space = shard.space
    described = describe_entries(shard, space.events.metadata[examples].astype(np.int64))
    is_call = pl.col("category") == "custom-call"
    own_costs = [
        pl.when(is_call)
        .then(event_data.own_stat(shard, stat, examples))
        .alias(name.replace("recorded", "extra"))
        for name, stat in _COSTS.items()
        if stat in space.event_stats
    ]
    described = _with_kernel_bytes(described.with_columns(*own_costs, host_key=shard.host_of(examples)))
    return described.join(_modules(shard), on=["host_key", "program_id"], how="left", maintain_order="left")


def _marks(shard: Shard, rows: Rows) -> list[Array]:
    return stat_columns.fingerprints(shard.space.event_stats, _COSTS.values(), rows)


class _TpuCore(TpuCommunication, TpuPeaks):
    line_kinds: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["XLA Ops", "Framework Ops", "Sparse Core Ops"], "ops"),
        **dict.fromkeys(["XLA Modules", "Sparse Core Modules"], "modules"),
        **dict.fromkeys(["Steps", "Sparse Core Steps"], "steps"),
        "Async XLA Ops": "async_ops",
    }

    def _batches(self, shard: Shard, kind: str = "ops") -> list[Rows]:
        batches = shard.space.batches(layout.lines_of(shard, self.core_type, kind))
        return [kept for rows in batches if row_count(kept := _without_repeats(shard, rows))]


class TensorCore(_TpuCore):
    core_type, rank, plane_pattern = "TENSOR_CORE", 1, r"/device:((TPU:\d+)(?!\d| SparseCore).*)"

    def ops(self, shard: Shard) -> Ops:
        tpu_ops = executions.ops_from_events(
            shard, self._batches(shard), partial(_definitions, shard), partial(_marks, shard)
        )
        if _TIME_SCALE not in shard.space.event_stats:
            return tpu_ops
        scale = event_data.own_stat(
            shard, _TIME_SCALE, tpu_ops.executions["event_id"].cast(pl.Int64).to_numpy()
        )
        scaled = (scale * tpu_ops.executions["duration_ps"]).fill_nan(None).clip(0, TIME_MAX).cast(pl.Int64)
        return replace(tpu_ops, executions=tpu_ops.executions.with_columns(normalized_time_ps=scaled))

    def async_ops(self, shard: Shard) -> Ops:
        def describe(examples: Array) -> pl.DataFrame:
            name = pl.coalesce(pl.col("long_name").str.extract(r"^%(\S+) = "), "name")
            entries = shard.space.events.metadata[examples].astype(np.int64)
            return describe_entries(shard, entries).with_columns(name=name)

        return executions.ops_from_events(shard, self._batches(shard, "async_ops"), describe, nests=False)

    def xprof_spans(self, shard: Shard, complete: bool) -> pl.DataFrame:
        """XProf derives a line from the ops that have a `tf_op`, by their own clock, and spans that too."""
        space, is_own = shard.space, pl.col("core_type") == self.core_type
        is_spanned = (
            pl.col("line").replace_strict(dict(self.line_kinds), default=None).is_in(["ops", "steps"])
        )
        has_op = (
            stat_columns.column(space.metadata_stats, "tf_op", slice(0, space.metadata.height)).fill_null("")
            != ""
        )
        derives = (pl.col("line") == "XLA Ops") & ~pl.lit(pl.Series(layout.is_grouped(shard))).gather(
            pl.col("host_key")
        )
        return pl.concat(
            [
                event_data.extents(shard, is_own & is_spanned, layout.device_times),
                event_data.extents(shard, is_own & derives, layout.own_times, has_op.to_numpy()),
            ]
        )


class SparseCore(_TpuCore):
    core_type, rank, plane_pattern = "SPARSE_CORE", 2, r"/device:((TPU:\d+) SparseCore.*)"
    is_helper = True

    def ops(self, shard: Shard) -> Ops:
        if not (batches := self._batches(shard)):
            return executions.NO_OPS
        offloaded = offloads.executions(shard)

        def describe(examples: Array) -> pl.DataFrame:
            origins = offloaded.select("launch_op", "offload_core_id", "offload_start_id", "has_key")
            origins = take_frame(origins, offloads.containing_execution(shard, examples))
            tpu_ops = _definitions(shard, examples).hstack(origins)
            return tpu_ops.with_columns(pl.col("is_counted") & pl.col("has_key").fill_null(False))

        tpu_ops = executions.ops_from_events(
            shard, batches, describe, lambda rows: [*_marks(shard, rows), offloads.origins(shard, rows)]
        )
        inside = offloads.containing_execution(
            shard, tpu_ops.executions["event_id"].cast(pl.Int64).to_numpy()
        )
        return replace(
            tpu_ops, executions=tpu_ops.executions.with_columns(take(offloaded["launch_event_id"], inside))
        )

    def xprof_spans(self, shard: Shard, complete: bool) -> pl.DataFrame:
        """It has no total of its own: its time goes under the op that launched it."""
        return super().xprof_spans(shard, complete).clear()
