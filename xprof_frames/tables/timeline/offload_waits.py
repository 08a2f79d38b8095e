"""The part of compute in which a core only waits for its helpers, as a TensorCore does for a SparseCore."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.schema import integer
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.tables.timeline import states

OFFLOAD_WAIT = integer("The part of `compute_ps` that is spent waiting for a SparseCore.")


@per_filter
def _waiting(shard: Shard) -> pl.DataFrame:
    """The stretches of compute in which a core waited for a helper."""
    waits = pl.concat(each.helper_waits(shard) for each in BACKENDS.values())
    return intervals.intersect(waits, states.state(shard, "compute"), "device_key") if waits.height else waits


def offload_wait(shard: Shard, windows: pl.DataFrame) -> pl.Series:
    """`offload_wait_ps` within each window, given by `device_key`, `start_ps` and `end_ps`."""
    return intervals.covered(windows, _waiting(shard), "device_key")["covered_ps"].alias("offload_wait_ps")
