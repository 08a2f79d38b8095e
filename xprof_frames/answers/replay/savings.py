"""What each edge saves when the ops that a filter left get faster."""

import math

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.replay import graph
from xprof_frames.answers.replay.side_work import side_work
from xprof_frames.core import devices
from xprof_frames.core.shard import Shard
from xprof_frames.tables.ops import ops

_KEY = ["run", "host", "device", "lane", "start_ps", "end_ps", "event_id"]
_SPAN = ["device_key", "start_ps", "end_ps"]


def _computing(shard: Shard) -> pl.DataFrame:
    """The compute ops that hold no other ops."""
    compute_ops = ops.timed_where(shard, pl.col("activity") == "compute")
    return compute_ops.filter(pl.col("self_time_ps") == pl.col("duration_ps"))


def _covered(edges: pl.DataFrame, compute_ops: pl.DataFrame) -> pl.Series:
    return intervals.covered(edges.select(_SPAN), compute_ops.select(_SPAN), "device_key")["covered_ps"]


def _saved(edges: pl.DataFrame, compute_ops: pl.DataFrame, part: float) -> pl.Series:
    """The time that each edge saves: `part` of its chosen ops, but none in which other ops still run."""
    alone = _covered(edges, compute_ops) - _covered(edges, compute_ops.filter(~pl.col("is_chosen")))
    return (_covered(edges, compute_ops.filter("is_chosen")) * part).clip(upper_bound=alone)


def savings(shard: Shard, speedup: float) -> pl.DataFrame:
    """The edges that change, each with the `saved_share` of its length. The other columns identify it."""
    edges, side, part = graph.edges(shard), side_work(shard), 1 - 1 / speedup
    # The time in which a core waits for an offload looks like compute, and is the offload's.
    waiting = pl.concat([side["event_id"], side["done_event_id"]]).drop_nulls().implode()
    every = _computing(shard.whole).select(*_SPAN, "event_id").filter(~pl.col("event_id").is_in(waiting))
    is_chosen = True if shard.kept is None else pl.Series(shard.kept).gather(every["event_id"])
    every = every.with_columns(is_chosen=is_chosen)
    on_cores, beside = edges.filter(lane="core"), edges.filter(lane="side").drop_nulls("event_id")

    helpers = devices.devices(shard).filter("is_helper").select("device_key", "leader_key")
    on_helpers = every.join(helpers, on="device_key", maintain_order="left").with_columns(
        device_key="leader_key"
    )
    # Side work speeds up as a whole if its start or done op is chosen, and an offload else by its chosen ops.
    chosen = shard.visible(side, "event_id", "done_event_id")
    whole = pl.col("event_id").is_in(chosen["event_id"].implode())
    offloaded = pl.when(cause="offload").then(_saved(beside, on_helpers, part))
    parts = [
        on_cores.with_columns(saved_ps=_saved(on_cores, every, part)),
        beside.with_columns(part=pl.when(whole).then(part).otherwise(offloaded / pl.col("length_ps"))),
    ]
    saving_edges = pl.concat(parts, how="diagonal_relaxed").with_columns(
        saved_share=pl.coalesce("part", pl.col("saved_ps") / pl.col("length_ps"))
        .fill_nan(0)
        .clip(upper_bound=1)
    )
    changed = saving_edges.filter(pl.col("saved_share") != 0, pl.col("length_ps") > 0)
    return devices.labelled(shard, changed).select(*_KEY, "saved_share")


def count(shard: Shard) -> pl.DataFrame:
    """How many executions on devices the filter left."""
    return pl.DataFrame({"count": [ops.ops_of(shard, "device").executions.height]})


def of_ops(shard: Shard, chosen: tuple[tuple[str, int | None, str, float], ...]) -> pl.DataFrame:
    """`savings` for ops by run, program and name, each with the part of its time that goes."""
    keys = {"run": pl.String, "program_id": pl.UInt64, "name": pl.String}
    parts = pl.DataFrame(chosen, {**keys, "part": pl.Float64}, orient="row")
    known = ops.facts(shard, *keys).with_row_index("op").join(parts, on=list(keys), nulls_equal=True)
    ran = ops.timed(shard).join(known, on="op", how="semi")
    saved = savings(shard.with_only(ran["event_id"].to_numpy()), math.inf)
    saved = saved.join(parts.group_by("run").agg(pl.first("part")), on="run", maintain_order="left")
    return saved.with_columns(pl.col("saved_share") * pl.col("part")).drop("part")
