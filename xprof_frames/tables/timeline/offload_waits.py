"""The part of compute in which a core only waits for its helpers, as a TensorCore does for a SparseCore."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.backends import offloads
from xprof_frames.backends.base import chains
from xprof_frames.core import devices
from xprof_frames.core.schema import integer
from xprof_frames.core.shard import Shard, per_filter, remembered
from xprof_frames.tables.ops import ops, transfers
from xprof_frames.tables.timeline import states

_STRETCH = ["device_key", "start_ps", "end_ps"]
OFFLOAD_WAIT = integer("The part of `compute_ps` that is spent waiting for a SparseCore.")


@remembered
def _for_sparse_cores(shard: Shard) -> pl.DataFrame:
    """When TensorCores waited: during an offload's done, or during a launch while its execution ran."""
    keyed = offloads.launches(shard)
    on_sparse_core = pl.col("long_name").str.contains('async_execution_thread="sparsecore"', literal=True)
    spelled = ops.timed_where(shard, on_sparse_core)["event_id"].cast(pl.Int64)
    marked = pl.concat([keyed["launch_event_id"], offloads.typed(shard)["event_id"], spelled])
    if not len(marked):
        return ops.timed(shard).clear().select(_STRETCH)
    is_marked = pl.col("event_id").cast(pl.Int64).is_in(marked.implode())
    pairs = transfers.async_pairs(shard)
    has_launch = pl.col("event_id").is_in(pairs.filter(is_marked)["done_event_id"].implode())
    dones = ops.timed_where(shard, chains.IS_DONE).filter(is_marked | has_launch)
    blocking = keyed.join(offloads.executions(shard), on="launch_event_id").filter(
        ~pl.col("launch_event_id").is_in(pairs["event_id"].cast(pl.Int64).implode())
    )
    blocking = blocking.select(
        devices.keys_of(shard, blocking),
        start_ps=pl.max_horizontal("start_ps", "start_ps_right"),
        end_ps=pl.min_horizontal("end_ps", "end_ps_right"),
    )
    return pl.concat([dones.select(_STRETCH), blocking.filter(pl.col("end_ps") > pl.col("start_ps"))])


@per_filter
def _waiting(shard: Shard) -> pl.DataFrame:
    """The stretches of compute in which a core waited for a helper."""
    waits = _for_sparse_cores(shard)
    return intervals.intersect(waits, states.state(shard, "compute"), "device_key") if waits.height else waits


def offload_wait(shard: Shard, windows: pl.DataFrame) -> pl.Series:
    """`offload_wait_ps` within each window, given by `device_key`, `start_ps` and `end_ps`."""
    return intervals.covered(windows, _waiting(shard), "device_key")["covered_ps"].alias("offload_wait_ps")
