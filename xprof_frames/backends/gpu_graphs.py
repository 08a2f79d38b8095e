"""The instructions of kernels in CUDA and HIP graphs, whose events name only a `command_buffer`.

A graph is the same in every launch. So one launch is laid along the schedule, and the others follow by node.
A *site* is a kernel of one name, op and node id.
"""

import functools

import numpy as np
import polars as pl

from xprof_frames.core import event_data
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import Array, filtered, ranges, run_starts, sort_order
from xprof_frames.support.frames import computed, having

GRAPH, NODE_ID = "command_buffer", "cuda_graph_node_id"
_CONTEXT = 16  # kernels on either side of a graph: enough to pass the helper kernels of a few library calls
_PLACES = pl.Schema(
    {"node": pl.UInt32, "instruction": pl.String, "starts_execution": pl.Boolean, "starts_run": pl.Boolean}
)


def in_launch_order(shard: Shard, sites: pl.DataFrame, ran: pl.DataFrame) -> pl.DataFrame:
    """The kernels of programs, with their `row` in `ran`, their `launch` and their `node`.

    Without node ids, as under ROCm, launches are of one graph if they and their neighbours are alike.
    """
    events, numbers = ran["event_id"].to_numpy(), ran["op"].to_numpy()
    is_wanted = sites["program"].is_not_null().to_numpy().take(numbers) & ~shard.space.events.aggregated.take(
        events
    )
    kernels = having(ran["event_id", "start_ps", "duration_ps"].with_row_index("row"), site=ran["op"])
    kernels = filtered(kernels, is_wanted).rechunk()
    launches = event_data.stat(shard, "correlation_id", kernels["event_id"].to_numpy()).fill_null(0)
    kernels = having(kernels, launches, *sites["program", "in_graph"][kernels["site"]])
    order = sort_order(*(kernels[key].to_numpy() for key in ("program", "correlation_id", "start_ps")))
    kernels = kernels if order is None else kernels[order]
    firsts = run_starts(*(kernels[key].to_numpy() for key in ("program", "correlation_id", "in_graph")))
    launch = np.repeat(np.arange(len(firsts), dtype=np.uint32), np.diff(firsts, append=kernels.height))
    kernels = having(kernels, launch=pl.Series(launch), node=kernels["site"])
    lacks_id = sites["in_graph"] & ~sites["has_node_id"]
    if not lacks_id.any():
        return kernels
    kernels = kernels.with_columns(nth=pl.int_range(pl.len()).over("launch"))
    # Launches with the same kernels in and around them get the same places.
    around = pl.struct(
        pl.col("site").shift(n).alias(str(n)) for n in (*range(-_CONTEXT, 0), *range(1, _CONTEXT + 1))
    )
    likeness = kernels.select("launch", likeness=pl.struct(around.alias("around"), "site", "nth").hash())
    graph = likeness.select(pl.col("likeness").bitwise_xor().over("launch")).to_series()
    nodes = pl.struct(pl.lit(graph), "nth", "site").rank("dense") + sites.height
    return kernels.with_columns(node=pl.when(lacks_id[kernels["site"]]).then(nodes).otherwise("site"))


def _examples(kernels: pl.DataFrame) -> pl.DataFrame:
    """The `first` row and `size` of the launches to lay out: for each `node`, the earliest of its fullest."""
    firsts = run_starts(kernels["launch"].to_numpy())
    launches = (
        having(
            kernels["launch", "in_graph"][firsts],
            first=pl.Series(firsts),
            size=pl.Series(np.diff(firsts, append=kernels.height)),
            nodes=pl.Series(np.add.reduceat(kernels["node"].hash().to_numpy(), firsts)),
        )
        .lazy()
        .filter("in_graph")
    )
    # A trace has a few graphs, many times each.
    distinct = computed(
        launches.sort(-pl.col("size"), "launch").unique("nodes", keep="first", maintain_order=True)
    )
    ranked = distinct.lazy().with_row_index("rank")
    in_graphs = kernels[["launch", "node"]][
        ranges(*(distinct[name].to_numpy() for name in ("first", "size")))
    ].lazy()
    chosen = in_graphs.join(ranked, on="launch").group_by("node").agg(pl.col("rank").min())
    return chosen.join(ranked, on="rank").group_by("first", "size").agg("node").pipe(computed)


def places(shard: Shard, sites: pl.DataFrame, kernels: pl.DataFrame) -> pl.DataFrame:
    """The `_PLACES` of the nodes whose instruction is clear. All but an execution's longest `is_minor`."""
    from xprof_frames.hlo import graph_fit, programs
    from xprof_frames.hlo.schedule import Schedule

    # The devices of a job run the same graphs.
    schedule_of, fit = functools.cache(Schedule), functools.cache(graph_fit.places)
    names = sites.select("kernel", op=pl.when(~pl.col("name").str.starts_with(GRAPH)).then("name")).rows()
    rows = []
    for first, size, nodes in _examples(kernels).rows():
        site, wanted = sites.row(kernels["site"][first], named=True), set(nodes)
        if model := programs.model(shard, site["host_key"], site["program_id"]):
            own = kernels.slice(first, size).unique("node", keep="first", maintain_order=True)
            streams = len(set(shard.space.line_of(own["event_id"].to_numpy())))
            parts = kernels[max(first - _CONTEXT, 0) : first], own, kernels.slice(first + size, _CONTEXT)
            seen = (
                tuple(
                    names[each]
                    for each, program in part["site", "program"].rows()
                    if program == site["program"]
                )
                for part in parts
            )
            fitted = zip(
                own["node"],
                fit(schedule_of(model.module), *seen, streams > 1),
                own["duration_ps"],
                strict=True,
            )
            rows += [(node, *place, first, time, node in wanted) for node, place, time in fitted if place]
    further = {"example": pl.Int64, "duration_ps": pl.Int64, "is_wanted": pl.Boolean}
    placed = pl.DataFrame(rows, {**_PLACES, **further}, orient="row")
    execution = "example", "instruction", pl.col("starts_execution").cum_sum().over("example", "instruction")
    is_longest = pl.int_range(pl.len()) == pl.col("duration_ps").arg_max()
    placed = placed.with_columns(execution=pl.struct(execution).rank("dense"))
    return placed.with_columns(is_minor=~is_longest.over("execution")).filter("is_wanted")[
        [*_PLACES, "is_minor"]
    ]


def execution_ids(kernels: pl.DataFrame, placed: pl.DataFrame) -> tuple[Array, Array]:
    """The `row` and the `execution_id` of the kernels of instructions that launch several."""
    several = placed.filter((~pl.col("starts_execution")).any().over("instruction"))
    numbers, nodes = several["instruction"].rank("dense").to_numpy(), kernels["node"].to_numpy()
    # Narrow numbers sort faster.
    instructions = np.zeros(nodes.max(initial=0) + 1, np.min_scalar_type(several.height))
    opens = np.zeros(len(instructions), bool)
    instructions[several["node"]], opens[several["node"]] = numbers, several["starts_execution"]
    chosen = np.flatnonzero(instructions.take(nodes))
    chosen = chosen[np.argsort(instructions[nodes[chosen]], kind="stable")]
    rows, events, launches = (kernels[name].to_numpy()[chosen] for name in ("row", "event_id", "launch"))
    firsts = run_starts(instructions[nodes[chosen]], launches, np.cumsum(opens[nodes[chosen]]))
    return rows, np.repeat(events[firsts], np.diff(firsts, append=len(rows)))
