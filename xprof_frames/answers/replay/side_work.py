"""The work that goes on beside each main core, and when the core needs its result.

Times are those of the ops' clock, and no filter changes them.
"""

import polars as pl

from xprof_frames.answers.replay import waits
from xprof_frames.backends import offloads
from xprof_frames.core import devices
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.cutoffs import NOISE
from xprof_frames.tables.ops import ops, transfers
from xprof_frames.tables.timeline import states

_START, _END = pl.col("start_ps"), pl.col("end_ps")
_SPAN = ["start_ps", "end_ps"]
_COLUMNS = [
    "device_key",
    "event_id",
    "done_event_id",
    "step",
    "cause",
    "name",
    *_SPAN,
    "blocked_ps",
    "needed_ps",
]


def _with_done(shard: Shard, work: pl.DataFrame) -> pl.DataFrame:
    """Add the times of `side_work` to transfers that have a done op.

    Of a transfer that was complete before its done op, only the async line can tell the end.
    """
    shown = transfers.shown_whole(shard).select("device_key", "name", "start_ps", shown_end_ps="end_ps")
    work = work.sort("start_ps").join_asof(
        shown.sort("start_ps"),
        on="start_ps",
        by=["device_key", "name"],
        strategy="nearest",
        check_sortedness=False,
    )
    done, shown_end = pl.col("done_start_ps"), pl.col("shown_end_ps")
    waited = _END - done > NOISE * (_END - _START)  # A briefer done op found its transfer complete.
    ended = pl.when(waited).then(_END).when(shown_end.is_between(_START, done, closed="none")).then(shown_end)
    return work.with_columns(
        end_ps=ended, blocked_ps=done, needed_ps=pl.when(waited).then(_END).otherwise(done)
    )


def _without_done(shard: Shard, work: pl.DataFrame) -> pl.DataFrame:
    """Add the times of `side_work` to the other transfers. The next op to start is taken to need each."""
    computed = states.state(shard, "compute").select("device_key", computed_ps="end_ps", at=_START + 1)
    work = work.sort("end_ps").join_asof(
        computed, left_on="end_ps", right_on="at", by="device_key", check_sortedness=False
    )
    is_hidden, needed = pl.col("computed_ps") > _END, _END
    if work.select(is_hidden.any()).item():
        starts = ops.timed_where(shard, pl.col("activity") == "compute").select(
            "device_key", next_ps="start_ps"
        )
        work = work.join_asof(
            starts.sort("next_ps"),
            left_on="end_ps",
            right_on="next_ps",
            by="device_key",
            strategy="forward",
            check_sortedness=False,
        )
        needed = pl.when(is_hidden).then(pl.min_horizontal("next_ps", "computed_ps")).otherwise(_END)
    return work.with_columns(
        needed_ps=needed, blocked_ps=pl.min_horizontal(pl.max_horizontal(_START, "computed_ps"), needed)
    )


def _offloads(shard: Shard, known: pl.DataFrame) -> pl.DataFrame:
    """The launches of SparseCore work that are not among the `known` transfers."""
    launched = offloads.launches(shard).filter(~pl.col("is_wait"))
    launched = launched.select(
        devices.keys_of(shard, launched.with_columns(device="chip")),
        *_SPAN,
        event_id=pl.col("launch_event_id").cast(pl.UInt32),
        name="launch_op",
    )
    ran = (
        offloads.executions(shard)
        .group_by(event_id=pl.col("launch_event_id").cast(pl.UInt32))
        .agg(finish=_END.max())
    )
    work = (
        launched.unique("event_id")
        .join(known, on="event_id", how="anti")
        .join(ran, on="event_id", how="left")
    )
    work = work.join(transfers.async_pairs(shard), on="event_id", how="left")
    blocked, resumed = pl.coalesce("done_start_ps", _START), pl.coalesce("done_end_ps", _END)
    has_waited = (pl.col("finish") > blocked).fill_null(True)
    return work.with_columns(
        cause=pl.lit("offload"),
        end_ps=pl.when(has_waited).then(resumed).otherwise("finish"),
        blocked_ps=blocked,
        needed_ps=pl.when(has_waited).then(resumed).otherwise(blocked),
    )


@remembered
def side_work(shard: Shard) -> pl.DataFrame:
    """Collectives, copies, offloads and barriers, by their `cause`, in order of their start.

    The core stands still from `blocked_ps` to `needed_ps`, when it goes on with the result. `end_ps` is null
    for what ended unseen behind compute. A barrier has its `step` in place of an `event_id`.
    """
    moved = transfers.transfers(shard, True).select(
        "device_key", "event_id", "name", *_SPAN, cause="activity"
    )
    moved = moved.join(transfers.async_pairs(shard), on="event_id", how="left")
    barriers = waits.between_programs(shard).filter("is_barrier")
    parts = [
        _with_done(shard, moved.drop_nulls("done_start_ps")),
        _without_done(shard, moved.filter(pl.col("done_start_ps").is_null())),
        _offloads(shard, moved),
        barriers.with_columns(name=pl.lit("barrier"), blocked_ps=_START, needed_ps=_END),
    ]
    work = pl.concat(parts, how="diagonal_relaxed")
    work = work.join(waits.main_cores(shard), on="device_key", how="semi")
    work = work.with_columns(end_ps=pl.when(_END > _START).then(_END))
    # A collective with no known end stays, since the other members of its meeting wait for its start.
    work = work.filter(_END.is_not_null() | (pl.col("cause") == "collective"))
    return work.select(_COLUMNS).sort("device_key", "start_ps", "event_id")
