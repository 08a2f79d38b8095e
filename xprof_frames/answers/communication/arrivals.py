"""When each device came to a collective and left it. Answers compare these times across a run's hosts."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices, event_data, layout
from xprof_frames.core.names import POINT_TO_POINT
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.ops import ops, transfers
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.timeline import states


@per_filter
def measured(shard: Shard, with_fills: bool) -> pl.DataFrame:
    """The transfers with their sizes, `step`, and `exposed_ps`: the time that other work did not hide."""
    moved = transfers.described(shard, transfers.transfers(shard, with_fills))
    is_copy = pl.col("activity") == "copy"
    by_collectives = pl.when(is_copy).then(states.covered(shard, moved, "collective")).otherwise(0)
    return moved.with_columns(
        step_marks.step_column(shard, moved["event_id"]),
        exposed_ps=pl.col("duration_ps") - states.covered(shard, moved, "compute") - by_collectives,
    )


def _with_barriers(shard: Shard, moves: pl.DataFrame) -> pl.DataFrame:
    """Add `barrier_ps` to the first collective after each barrier, in the same run of a program."""
    barriers = pl.concat(each.barriers(shard) for each in layout.backends(shard))
    if not barriers.height:
        return moves.with_columns(barrier_ps=pl.lit(None, pl.Int64))
    barriers = barriers.with_columns(devices.keys_of(shard, barriers))
    # Take all collectives: if a filter hid one, its barrier would go to a later one.
    after = transfers.transfers(shard.whole, False).filter(activity="collective")
    start = event_data.recorded_starts(shard, after["event_id"])
    after = after.select("device_key", "event_id", start_ps=start, end_ps=start + pl.col("duration_ps"))
    # A barrier inside a collective is part of that one's own wait.
    inside = intervals.covered(barriers, after, "device_key")["covered_ps"]
    barriers = barriers.filter(2 * inside <= pl.col("end_ps") - pl.col("start_ps"))
    barriers, after = (
        each.with_columns(module_runs.run_of(shard, each).fill_null(0)).sort("start_ps")
        for each in (barriers, after)
    )
    met = barriers.join_asof(
        after, on="start_ps", by=["device_key", "module_run"], strategy="forward", check_sortedness=False
    )
    waits = met.group_by(event_id="event_id_right").agg(
        barrier_ps=(pl.col("end_ps") - pl.col("start_ps")).sum()
    )
    return moves.join(waits, on="event_id", how="left", maintain_order="left")


def collectives(shard: Shard) -> pl.DataFrame:
    """The collectives, with `came_ps` and `left_ps` by the events' own clock, which a host's devices share.

    A SparseCore's work for a collective of its TensorCore does not count as another collective.
    """
    moved = devices.described(shard, measured(shard, False), "is_helper", "leader_key")
    own = (
        having(moved, came_ps=event_data.recorded_starts(shard, moved["event_id"]))
        .lazy()
        .filter(activity="collective")
    )
    own = own.join(own, left_on=["leader_key", "launch_op"], right_on=["device_key", "name"], how="anti")
    own_collectives = _with_barriers(
        shard, computed(own.with_columns(left_ps=pl.col("came_ps") + pl.col("duration_ps")))
    )
    has_peers = pl.col("rendezvous").is_null() & (pl.col("kind") != POINT_TO_POINT) & ~pl.col("is_helper")
    return devices.labelled(shard, own_collectives).select(
        *("run", "host", "device", "event_id", "step", "module", "program_id", "name", "kind"),
        *("payload_bytes", "group_size", "replica_groups", "groups_key", "duration_ps", "exposed_ps"),
        *("came_ps", "left_ps", "barrier_ps", "is_done"),
        has_peers=has_peers,
    )


def roster(shard: Shard) -> pl.DataFrame:
    """The main cores that ran ops, whatever the filter, with the `global_id` that they record."""
    ids = pl.concat(each.global_ids(shard) for each in layout.backends(shard))
    ran = devices.labelled(shard, ops.extents(shard.whole), "is_helper", "plane_row")
    cores = ran.lazy().filter(pl.col("device").is_not_null(), ~pl.col("is_helper"))
    return computed(
        cores.join(ids.lazy(), on="plane_row", how="left").select("run", "host", "device", "global_id")
    )
