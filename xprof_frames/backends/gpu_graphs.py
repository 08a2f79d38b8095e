"""The instructions of kernels in CUDA and HIP graphs, whose events name only a `command_buffer`.

A graph is the same in every launch. So one launch is laid along the schedule, and the others follow by node.
A *site* is a kernel of one name, op and node id.
"""

import functools

import polars as pl

from xprof_frames.core import event_data
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import ranges
from xprof_frames.support.frames import computed

GRAPH, NODE_ID = "command_buffer", "cuda_graph_node_id"
_CONTEXT = 16  # kernels on either side of a graph: enough to pass the helper kernels of a few library calls
_PLACES = pl.Schema(
    {"node": pl.UInt32, "instruction": pl.String, "starts_execution": pl.Boolean, "starts_run": pl.Boolean}
)


def _changes(*columns: str) -> pl.Expr:
    return pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in columns)


def in_launch_order(shard: Shard, sites: pl.DataFrame, ran: pl.DataFrame) -> pl.DataFrame:
    """The kernels of programs, with their `row` in `ran`, their `launch` and their `node`.

    Without node ids, as under ROCm, launches are of one graph if they and their neighbours are alike.
    """
    rows = ran["event_id"].to_numpy()
    kernels = (
        ran.select("event_id", "start_ps", "duration_ps", site="op")
        .with_row_index("row")
        .hstack(sites["program", "in_graph", "has_node_id"][ran["op"]])
        .with_columns(event_data.stat(shard, "correlation_id", rows))
        .filter(pl.col("program").is_not_null(), ~shard.space.events.aggregated[rows])
        .sort("program", "correlation_id", "start_ps", "row")
        .with_columns(launch=_changes("program", "correlation_id", "in_graph").cum_sum() - 1, node="site")
    )
    lacks_id = pl.col("in_graph") & ~pl.col("has_node_id")
    if kernels.filter(lacks_id).is_empty():
        return kernels
    kernels = kernels.with_columns(nth=pl.int_range(pl.len()).over("launch"))
    # Launches with the same kernels in and around them get the same places.
    around = pl.struct(
        pl.col("site").shift(n).alias(str(n)) for n in (*range(-_CONTEXT, 0), *range(1, _CONTEXT + 1))
    )
    likeness = kernels.select("launch", likeness=pl.struct(around.alias("around"), "site", "nth").hash())
    graph = likeness.select(pl.col("likeness").bitwise_xor().over("launch")).to_series()
    numbers = pl.struct(pl.lit(graph), "nth", "site").rank("dense") + sites.height
    return kernels.with_columns(node=pl.when(lacks_id).then(numbers).otherwise("site"))


def _examples(kernels: pl.DataFrame) -> pl.DataFrame:
    """The `first` row and `size` of the launches to lay out: for each `node`, the earliest of its fullest."""
    in_graphs = kernels.lazy().with_row_index().filter("in_graph")
    launches = in_graphs.group_by("launch").agg(
        first=pl.min("index"), size=pl.len().cast(pl.Int64), nodes=pl.col("node").hash().sum()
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
            rows += [(node, *place, first, time) for node, place, time in fitted if place and node in wanted]
    placed = pl.DataFrame(rows, {**_PLACES, "example": pl.Int64, "duration_ps": pl.Int64}, orient="row")
    execution = "example", "instruction", pl.col("starts_execution").cum_sum().over("example", "instruction")
    is_longest = pl.int_range(pl.len()) == pl.col("duration_ps").arg_max()
    placed = placed.with_columns(execution=pl.struct(execution).rank("dense"))
    return placed.select(*_PLACES, is_minor=~is_longest.over("execution"))


def execution_ids(kernels: pl.DataFrame, placed: pl.DataFrame) -> pl.DataFrame:
    """The `row` and `execution_id` of the kernels of instructions that launch several."""
    several = placed.filter((~pl.col("starts_execution")).any().over("instruction"))
    several = several.select("node", "starts_execution", pl.col("instruction").rank("dense"))
    starts = pl.col("starts_execution") | _changes("instruction", "launch")
    return (
        kernels.select("row", "event_id", "launch", "node")
        .join(several, on="node", maintain_order="left")
        .sort("instruction", maintain_order=True)
        .select("row", execution_id=pl.when(starts).then("event_id").forward_fill())
    )
