"""The turns of a program's main loop, where one run of it holds the whole trace."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.backends.base.executions import execution_column, on_side
from xprof_frames.core import devices, event_data, layout
from xprof_frames.core.shard import Shard
from xprof_frames.support.cutoffs import REPEATS
from xprof_frames.support.frames import having

_MOST = 0.8  # of a device's time, for a run, and of a run's time, for its main loop
_START, _END = pl.col("start_ps"), pl.col("end_ps")


def lone_runs(runs: pl.DataFrame) -> pl.DataFrame:
    """The module runs that take nearly all of their device's time."""
    time = pl.col("duration_ps")
    return runs.filter(time >= _MOST * time.sum().over("device_key"))


def turns(shard: Shard, runs: pl.DataFrame) -> pl.DataFrame:
    """The spans of the ops in each turn of these runs' main loops, with `device_key` and `step`."""
    from xprof_frames.hlo.loops import loops

    device_ops = on_side(shard, "device")
    known = having(
        device_ops.definitions, layout.planes(shard)["host_key"][device_ops.definitions["plane_row"]]
    )
    known = loops(shard, known).with_columns(
        devices.keys_of(shard, known), known["name"], known["is_unplaced"]
    )
    ran = device_ops.executions
    ran = event_data.spans(shard, ran["event_id"].to_numpy()).hstack(
        [
            *known[ran["op"]],
            ran.select(is_first=execution_column(ran, "execution_id") == pl.col("event_id")).to_series(),
        ]
    )
    ran = intervals.containing(
        ran, runs[["device_key", "start_ps", "end_ps", "duration_ps"]], "device_key"
    ).drop_nulls("duration_ps")
    # An op of the loop's own body runs once in each turn, and the first of those opens it.
    body = ran.filter(pl.col("loop").is_not_null(), ~pl.col("is_nested"), ~pl.col("in_branch"), "is_first")
    loop = ["device_key", "loop"]
    is_main = (_END.max() - _START.min() >= _MOST * pl.col("duration_ps")).over(loop)
    body = body.filter(is_main, ~pl.col("is_unplaced").fill_null(False)).with_columns(
        last_ps=_END.max().over(loop)
    )
    openings = body.filter(pl.col("name") == pl.col("name").get(_START.arg_min()).over(loop))
    openings = openings.filter(pl.len().over(loop) >= REPEATS).sort("start_ps")
    openings = openings.select(
        "device_key", "start_ps", "last_ps", step=pl.int_range(pl.len()).over("device_key")
    )
    joined = ran.sort("start_ps").join_asof(openings, on="start_ps", by="device_key", check_sortedness=False)
    return joined.filter(pl.col("last_ps") >= _END).select(
        *event_data.spans(shard, ran["event_id"].to_numpy()[:0]).columns, "device_key", "step"
    )
