"""Pairing the runs of programs on a CPU with the calls that launched them, by name and order.

A CPU records no event per program, and older JAX gives a launch no run id. Where the host runs ahead, each
run is started by the one that it waited for, so its links lead to an earlier call.
"""

import polars as pl

from xprof_frames.core import event_data
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import Array
from xprof_frames.tables.host import launch_order

_NO_RUN_ID = 2**64 - 1  # what TensorFlow gives every run on a CPU
_RUN = ["host_key", "device_ordinal", "run_id"]
_FUNCTION = ["host_key", "function"]
_START = pl.col("start_ps")


def with_run_ids(shard: Shard, rows: Array) -> pl.DataFrame:
    """The spans of those of these ops that have a `run_id`, with their `device_ordinal` and `hlo_module`."""
    stats = {"run_id": pl.UInt64, "device_ordinal": pl.Int64, "hlo_module": pl.String}
    ops = event_data.with_stats(shard, event_data.spans(shard, rows), **stats)
    return ops.filter(pl.col("run_id") != _NO_RUN_ID).with_columns(pl.col("device_ordinal").fill_null(0))


def _from_last(*group: str) -> pl.Expr:
    return _START.rank("ordinal", descending=True).over(group).alias("from_last")


def _holds() -> pl.Expr:
    """Whether all pairs of a host are possible, and its runs with no call were queued before the capture."""
    is_paired = pl.col("call_event_id").is_not_null()
    follow_calls = (pl.col("call_start_ps") <= _START).all()
    was_busy = _START.min() < pl.col("first_call_ps").first()
    were_queued = was_busy & (_START.filter(~is_paired).max() < _START.filter(is_paired).min())
    has_all_runs = (pl.col("calls") <= pl.col("runs")).all()
    return is_paired.any() & follow_calls & has_all_runs & (is_paired.all() | were_queued)


def calls_of(shard: Shard, ops: pl.DataFrame) -> pl.DataFrame:
    """The `event_id` of ops from `with_run_ids`, with their `call_event_id` and its `call_line`.

    A function's last call goes with its last run, and so on backwards. The call is null for a run that was
    launched before the capture. A host is left out unless the counts and times bear all of that out.
    """
    calls = launch_order.outermost_calls(shard)
    runs = ops.group_by(_RUN).agg(_START.min(), pl.col("hlo_module").first())
    runs = runs.with_columns(function=launch_order.bare_names(runs["hlo_module"])).sort("start_ps", "run_id")
    on_device = [*_FUNCTION, "device_ordinal"]
    numbered_calls = calls.select(
        *_FUNCTION,
        _from_last(*_FUNCTION),
        call_event_id="event_id",
        call_line="line",
        call_start_ps="start_ps",
        calls=pl.len().over(_FUNCTION),
    )
    pairs = (
        runs.with_columns(_from_last(*on_device), runs=pl.len().over(on_device))
        .join(numbered_calls, on=[*_FUNCTION, "from_last"], how="left")
        .join(calls.group_by("host_key").agg(first_call_ps=_START.min()), on="host_key")
        .filter(_holds().over("host_key"))
    )
    return ops.join(pairs, on=_RUN).select("event_id", "call_event_id", "call_line")
