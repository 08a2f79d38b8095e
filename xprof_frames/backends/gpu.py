"""GPU ops: every kernel and copy on a stream. Nothing nests."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import polars as pl

from xprof_frames.arrays import Array, Rows, first_alike, take
from xprof_frames.backends import gpu_executions, gpu_graphs, xla
from xprof_frames.backends.communication import XlaCommunication
from xprof_frames.backends.peaks import GpuPeaks
from xprof_frames.model import event_data, executions, layout, stat_columns
from xprof_frames.model.executions import Ops
from xprof_frames.model.shard import Shard, remembered
from xprof_frames.names import none_if_empty, parse_framework_ops

_OLD_OP_STAT = "level 0"  # where TensorFlow put the op before tf_op


class Gpu(XlaCommunication, GpuPeaks):
    core_type, rank, plane_pattern = "GPU", 3, r"/device:((GPU:\d+).*)"
    line_kinds: ClassVar[Mapping[str, str]] = {"Steps": "steps"}
    other_line_kind, is_serial = "ops", False

    def ops(self, shard: Shard) -> Ops:
        return _ops(shard)

    def loops(self, shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame:
        from xprof_frames.hlo.loops import loops

        return loops(shard, definitions)

    def module_events(self, shard: Shard) -> pl.DataFrame:
        kernels = event_data.spans(shard, layout.events_of(shard, self.core_type, "ops"))
        return xla.with_module_runs(shard, kernels, _started_ops)

    def xprof_spans(self, shard: Shard, complete: bool) -> pl.DataFrame:
        def by_offset(shard: Shard, rows: Rows) -> tuple[Array, Array]:
            """XProf spans a GPU by its events' offsets, and ignores the lines' timestamps."""
            events = shard.space.events.at(rows)
            return np.where(events.aggregated, 0, events.offsets), events.durations

        is_own = (pl.col("core_type") == self.core_type) & (pl.col("line_kind") != "derived")
        return event_data.extents(shard, is_own, by_offset)


@remembered
def _ops(shard: Shard) -> Ops:
    batches = shard.space.batches(layout.lines_of(shard, Gpu.core_type, "ops"))
    if not batches:
        return executions.NO_OPS
    matches = gpu_graphs.matches(shard)
    instructions, codes = stat_columns.dictionary(matches["instruction"])
    matched = np.full(len(shard.space.events), -1, np.int32)
    matched[matches["event_id"].to_numpy()] = codes.to_numpy()

    def marks(rows: Rows) -> list[Array]:
        stats = [*xla.STATS, "tf_op", "name", _OLD_OP_STAT]
        return [*stat_columns.fingerprints(shard.space.event_stats, stats, rows), matched[rows] + 1]

    ran, examples = executions.numbered(shard, batches, marks, nests=False)
    definitions = _definitions(shard, examples, take(instructions, matched[examples]))
    return gpu_executions.grouped(shard, executions.places(shard, examples).hstack(definitions), ran)


def _started_ops(shard: Shard, rows: Array) -> pl.Series:
    """For these kernels, a number for the op that each starts. Null within an execution or a graph."""
    found = _ops(shard)
    ran = found.executions
    alike = first_alike(found.definitions.select("name", "kernel"))
    kernels = ran.select(
        "event_id",
        "start_ps",
        executions.execution_column(ran, "execution_id"),
        op=pl.Series(alike).gather(ran["op"]),
        plane=found.definitions["plane_row"].gather(ran["op"]),
        launch=event_data.stat(shard, "correlation_id", ran["event_id"].to_numpy()),
    )
    start, launch = pl.col("start_ps"), pl.col("launch")
    is_first = (pl.col("execution_id") == pl.col("event_id")) & (
        launch.is_null() | (start == start.min().over("plane", launch))
    )
    started = kernels.select(pl.when(is_first).then("op")).to_series()
    return started.gather(np.searchsorted(ran["event_id"].to_numpy(), rows))


def _definitions(shard: Shard, examples: Array, matched: pl.Series) -> pl.DataFrame:
    """The definition of each example kernel: from its HLO op, else its framework op, else its own name.

    `matched` names the instruction of a kernel in a graph, where that was found.
    """
    kernels = event_data.stored_names(shard, examples)
    texts = {
        name: event_data.stat(shard, name, examples, pl.String) for name in ("tf_op", "name", _OLD_OP_STAT)
    }
    annotated = pl.DataFrame(texts).select(
        is_tf_op=pl.col("tf_op").fill_null("") != "",
        annotation=pl.coalesce(none_if_empty(pl.col("tf_op")), none_if_empty(pl.col(_OLD_OP_STAT))),
        jax_op=none_if_empty(pl.col("name")) + ":",
    )
    frame = pl.concat(
        [xla.describe(shard, examples, matched), annotated, parse_framework_ops(annotated["annotation"])],
        how="horizontal",
    )
    is_hlo, annotation, kernel = pl.col("name").is_not_null(), pl.col("annotation"), pl.lit(kernels)
    unannotated = (
        pl.when(kernel.str.contains(r"^(?i:memcpy|Copy(Host|Device)To|__amd_rocclr_copy)"))
        .then(pl.lit("memcpy"))
        .when(kernel.str.contains(r"^(?i:memset|__amd_rocclr_fill)"))
        .then(pl.lit("memset"))
        .otherwise(pl.lit("kernel"))
    )
    of_framework = (
        pl.when(annotation.is_null()).then(unannotated).otherwise(pl.col("op_type").fill_null("unknown"))
    )
    recorded = (
        pl.when(is_hlo & annotation.fill_null("XlaModule:").str.starts_with("XlaModule:"))
        .then("jax_op")
        .otherwise(annotation)
    )
    has_scope = pl.col("hlo_provenance").str.contains("^[^:]").fill_null(False)
    is_graph, is_matched = pl.col("name").str.starts_with(gpu_graphs.GRAPH), pl.lit(matched).is_not_null()
    return frame.with_columns(
        pl.when(is_hlo).then(pl.col("program_id", "recorded_flops", "recorded_bytes")).name.keep(),
        # A graph's cost cannot be divided among the unmatched kernels that keep its name.
        pl.when(~is_graph).then(pl.col(gpu_executions.ESTIMATES)).name.keep(),
        kernel=kernels,
        name=pl.coalesce("name", pl.col("op_name") + "/" + kernel.fill_null(""), kernel),
        category=pl.when(is_hlo).then("category").otherwise(of_framework),
        provenance=pl.coalesce(pl.when(has_scope).then("hlo_provenance"), recorded, "hlo_provenance"),
        is_counted=pl.when(is_hlo).then("has_hlo").otherwise("is_tf_op"),
        is_corrected=is_matched | (pl.col("has_hlo") & ~has_scope),
        in_program=is_hlo,
        is_graph=is_graph,
        is_matched=is_matched,
    )
