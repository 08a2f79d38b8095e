"""GPU ops: every kernel and copy on a stream. Nothing nests."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import polars as pl

from xprof_frames.backends import autotuning, gpu_executions, gpu_graphs, xla
from xprof_frames.backends.base import executions
from xprof_frames.backends.base.executions import Ops
from xprof_frames.backends.communication import XlaCommunication
from xprof_frames.backends.peaks import GpuPeaks
from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.names import COPY_KERNEL, FILL_KERNEL, none_if_empty, parse_framework_ops
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.formats.space import Problem
from xprof_frames.support.arrays import (
    Array,
    Rows,
    filtered,
    first_alike,
    number_distinct,
    row_numbers,
    run_starts,
)

_OLD_OP_STAT = "level 0"  # where TensorFlow put the op before tf_op
_OF_SITES = ["plane_row", "device", "core_type", "in_graph", "instruction", "is_minor", "starts_run"]
_OUTSIDE_GRAPHS = {
    "instruction": pl.lit(None, pl.String),
    "is_minor": pl.lit(False),
    "starts_run": pl.lit(True),
}


class Gpu(XlaCommunication, GpuPeaks):
    core_type, rank, plane_pattern = "GPU", 3, r"/device:((GPU:\d+).*)"
    line_kinds: ClassVar[Mapping[str, str]] = {"Steps": "steps", "_counters_": "counters"}
    other_line_kind, is_serial = "ops", False

    def ops(self, shard: Shard) -> Ops:
        return _ops(shard)

    def trials(self, shard: Shard) -> Ops:
        rows = autotuning.trials(shard)
        return _of_kernels(shard, [rows] if len(rows) else [])

    def loops(self, shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame:
        from xprof_frames.hlo.loops import loops

        return loops(shard, definitions)

    def module_events(self, shard: Shard) -> pl.DataFrame:
        launched = event_data.by_launch(shard, self.core_type).drop("longest_ps")
        is_trial = np.isin(launched["event_id"].to_numpy(), autotuning.trials(shard))
        return xla.with_module_runs(shard, filtered(launched, ~is_trial), _started_ops)

    def xprof_spans(self, shard: Shard, complete: bool) -> pl.DataFrame:
        def by_offset(shard: Shard, rows: Rows) -> tuple[Array, Array]:
            """XProf spans a GPU by its events' offsets, and ignores the lines' timestamps."""
            events = shard.space.events.at(rows)
            return np.where(events.aggregated, 0, events.offsets), events.durations

        if complete:
            return super().xprof_spans(shard, complete)
        is_own = (pl.col("core_type") == self.core_type) & (pl.col("line_kind") != "derived")
        return event_data.extents(shard, is_own, by_offset)

    def problems(self, shard: Shard) -> list[tuple[int, Problem]]:
        return _graph_problems(shard)


def _sites(shard: Shard, examples: Array) -> pl.DataFrame:
    """What these kernels record. `program` is a number for their device and program, if they have one."""
    places = executions.places(shard, examples).hstack(xla.recorded(shard, examples))
    has_node_id = pl.lit(event_data.stat(shard, gpu_graphs.NODE_ID, examples, pl.UInt64) > 0).fill_null(False)
    name, program = pl.col("name"), pl.Series(first_alike(places["plane_row", "module", "program_id"]))
    return places.with_columns(
        host_key=shard.host_of(examples),
        kernel=event_data.stored_names(shard, examples).fill_null(""),
        program=pl.when(name.is_not_null()).then(program),
        has_node_id=has_node_id,
        in_graph=(name.str.starts_with(gpu_graphs.GRAPH) | (has_node_id & name.is_not_null())).fill_null(
            False
        ),
    )


@remembered
def _ops(shard: Shard) -> Ops:
    batches = shard.space.batches(layout.lines_of(shard, Gpu.core_type, "ops"))
    if len(trials := autotuning.trials(shard)):
        batches = [
            kept
            for rows in batches
            if len(kept := np.setdiff1d(row_numbers(rows), trials, assume_unique=True))
        ]
    return _of_kernels(shard, batches)


def _of_kernels(shard: Shard, batches: Sequence[Rows]) -> Ops:
    if not batches:
        return executions.NO_OPS

    def marks(rows: Rows) -> list[Array]:
        stats = [*xla.STATS, "tf_op", "name", _OLD_OP_STAT, gpu_graphs.NODE_ID]
        return stat_columns.fingerprints(shard.space.event_stats, stats, rows)

    ran, examples = executions.numbered(shard, batches, marks, nests=False)
    sites = _sites(shard, examples)
    if not sites["in_graph"].any():
        definitions = _definitions(shard, examples, sites.with_columns(**_OUTSIDE_GRAPHS))
        return gpu_executions.grouped(
            shard, definitions, ran, pl.int_range(ran.height, dtype=pl.UInt32, eager=True)
        )

    kernels = gpu_graphs.in_launch_order(shard, sites, ran)
    placed = gpu_graphs.places(shard, sites, kernels)
    # Each node gets a definition of its own.
    nodes = ran["op"].to_numpy().copy()
    nodes[kernels["row"].to_numpy()] = kernels["node"].to_numpy()
    ops, firsts = number_distinct(nodes)
    described = sites[ran["op"].gather(firsts)].with_columns(node=nodes[firsts])
    described = described.join(placed, on="node", how="left", maintain_order="left")
    definitions = _definitions(shard, ran["event_id"].gather(firsts).to_numpy().astype(np.int64), described)

    ids, (rows, shared_ids) = ran["event_id"].to_numpy().copy(), gpu_graphs.execution_ids(kernels, placed)
    ids[rows] = shared_ids
    ran = ran.with_columns(op=ops.astype(np.uint32), execution_id=ids)
    is_launch = ~definitions["in_graph"].gather(ran["op"]).to_numpy()
    is_launch[kernels["row"].to_numpy()[run_starts(kernels["launch"].to_numpy())]] = True
    return gpu_executions.grouped(shard, definitions, ran, pl.Series(is_launch).arg_true())


def _graph_problems(shard: Shard) -> list[tuple[int, Problem]]:
    """By `host_key`, the kernels of graphs that have no instruction, and traces that start in a graph."""
    gpu_ops = _ops(shard)
    known = gpu_ops.definitions.select("plane_row", "module", "program_id", "is_unplaced", "is_mid_run")
    known = known.with_columns(layout.planes(shard)["host_key"].gather(known["plane_row"]))
    ran = gpu_ops.executions.group_by("op").agg(pl.col("start_ps").min(), kernels=pl.len())
    ran = (
        known[ran["op"]]
        .hstack(ran)
        .filter(pl.col("module").is_not_null() | pl.col("program_id").is_not_null())
    )
    unplaced = ran.filter("is_unplaced").group_by("host_key", "module").agg(pl.col("kernels").sum())
    firsts = ran.sort("start_ps").unique("plane_row", keep="first").filter("is_mid_run")
    cause = "their graph does not fit its schedule in one clear way, or the program has no HLO"
    return [
        *(
            (
                host,
                Problem(
                    "info", "unplaced_kernels", f"{module}: kernels go by their own names: {cause}", count
                ),
            )
            for host, module, count in unplaced.sort("host_key", "module").rows()
        ),
        *(
            (
                host,
                Problem("info", "cut_graph", "the trace starts inside a run, among the kernels of a graph"),
            )
            for host in firsts["host_key"].unique().sort()
        ),
    ]


def _started_ops(shard: Shard, rows: Array) -> pl.Series:
    """For these kernels, a number for the op that each starts. Null within an execution or a graph."""
    gpu_ops = _ops(shard)
    ran = gpu_ops.executions
    alike = first_alike(gpu_ops.definitions.select("name", "kernel"))
    kernels = ran.select(
        "event_id",
        "start_ps",
        executions.execution_column(ran, "execution_id"),
        op=pl.Series(alike).gather(ran["op"]),
        plane=gpu_ops.definitions["plane_row"].gather(ran["op"]),
        launch=event_data.stat(shard, "correlation_id", ran["event_id"].to_numpy()),
    )
    start, launch = pl.col("start_ps"), pl.col("launch")
    is_first = (pl.col("execution_id") == pl.col("event_id")) & (
        launch.is_null() | (start == start.min().over("plane", launch))
    )
    started = kernels.select(pl.when(is_first).then("op")).to_series()
    return started.gather(np.searchsorted(ran["event_id"].to_numpy(), rows))


def _definitions(shard: Shard, examples: Array, sites: pl.DataFrame) -> pl.DataFrame:
    """The definition of each example kernel: from its HLO op, else its framework op, else its own name.

    `sites` also has the columns of `gpu_graphs.places`.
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
        [
            xla.describe(shard, examples, sites["instruction"]),
            sites[_OF_SITES],
            annotated,
            parse_framework_ops(annotated["annotation"]),
        ],
        how="horizontal",
    )
    is_hlo, annotation, kernel = pl.col("name").is_not_null(), pl.col("annotation"), pl.lit(kernels)
    unannotated = (
        pl.when(kernel.str.contains(COPY_KERNEL))
        .then(pl.lit("memcpy"))
        .when(kernel.str.contains(FILL_KERNEL))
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
    is_placed, is_minor = pl.col("instruction").is_not_null(), pl.col("is_minor").fill_null(False)
    is_unplaced = pl.col("name").str.starts_with(gpu_graphs.GRAPH).fill_null(False) & ~is_placed
    return frame.with_columns(
        pl.when(is_hlo).then(pl.col("program_id", "recorded_flops", "recorded_bytes")).name.keep(),
        # Older programs have a graph as an instruction, which describes none of its kernels.
        pl.when(~is_unplaced).then(pl.col(gpu_executions.ESTIMATES) * ~is_minor).name.keep(),
        pl.when(~is_unplaced).then(pl.col("long_name", "shape")).name.keep(),
        kernel=kernels,
        name=pl.coalesce(
            pl.when(is_unplaced).then(kernel), "name", pl.col("op_name") + "/" + kernel.fill_null(""), kernel
        ),
        category=pl.when(is_unplaced).then(unannotated).when(is_hlo).then("category").otherwise(of_framework),
        provenance=pl.coalesce(pl.when(has_scope).then("hlo_provenance"), recorded, "hlo_provenance"),
        is_counted=pl.when(is_hlo).then("has_hlo").otherwise("is_tf_op"),
        is_corrected=pl.col("in_graph") | (pl.col("has_hlo") & ~has_scope),
        is_minor_kernel=is_minor,
        is_unplaced=is_unplaced,
        is_mid_run=~pl.col("starts_run"),
        in_program=is_hlo,
    )
