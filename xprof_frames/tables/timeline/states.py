"""What each device did at each moment: compute, else a collective, else a copy, else nothing."""

from itertools import takewhile

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices
from xprof_frames.core.schema import integer
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.support.arrays import chunks, filtered, in_threads
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops, transfers
from xprof_frames.tables.timeline import losses

PARTS = {
    "compute_ps": integer("Time in which a compute op ran."),
    "exposed_collective_ps": integer("Time in which a collective was under way, and no compute."),
    "exposed_copy_ps": integer("Time in which a copy was under way, and neither of those."),
    "idle_ps": integer("The rest. The four parts add up exactly."),
}
# The busy states, each of which hides those after it, and their columns.
BUSY_PARTS = {"compute": "compute_ps", "collective": "exposed_collective_ps", "copy": "exposed_copy_ps"}
_STRETCH = ["device_key", "start_ps", "end_ps"]


def _without_lost(shard: Shard, stretches: pl.DataFrame) -> pl.DataFrame:
    lost = losses.lost(shard)
    return intervals.subtract(stretches, lost, "device_key") if lost.height else stretches


@per_filter
def _moving(shard: Shard) -> pl.DataFrame:
    """The spans of the collectives and copies, and of their ops, on the devices that have ops."""
    whole = transfers.transfers(shard, False)
    moving = pl.concat(
        [
            transfers.moving_spans(shard),
            having(whole[_STRETCH], is_collective=whole["activity"] == "collective"),
        ]
    )
    return moving.filter(pl.col("device_key").is_in(ops.extents(shard)["device_key"].to_list()))


@per_filter
def under_way(shard: Shard, activity: str) -> pl.DataFrame:
    """When each device had a `collective`, or a `copy`, in flight, be it hidden or not."""
    return _without_lost(
        shard, intervals.union(_moving(shard).filter(is_collective=activity == "collective"), "device_key")
    )


@per_filter
def _compute(shard: Shard) -> pl.DataFrame:
    """When each device computed. A loop computes throughout, except while a collective or copy in it runs."""
    computes = (ops.facts(shard, "activity").to_series() == "compute").to_numpy()
    moving = transfers.moving_spans(shard)[_STRETCH]

    def of_part(part: pl.DataFrame) -> pl.DataFrame:
        is_compute = computes.take(part["op"].to_numpy())
        has_children = part["self_time_ps"].to_numpy() < part["duration_ps"].to_numpy()
        part = part[_STRETCH]
        stretches = filtered(part, is_compute & ~has_children)
        if (loops := filtered(part, is_compute & has_children)).height:
            stretches = pl.concat([stretches, intervals.subtract(loops, moving, "device_key")[_STRETCH]])
        return intervals.union(stretches, "device_key")[_STRETCH]

    parts = in_threads(of_part, chunks(ops.timed(shard)))
    return intervals.union(pl.concat(parts), "device_key")[_STRETCH] if len(parts) > 1 else parts[0]


@per_filter
def state(shard: Shard, name: str) -> pl.DataFrame:
    """The stretches of `compute`, `collective`, `copy`, `idle` or `lost` time, by device and start."""
    if name == "compute":
        return _without_lost(shard, _compute(shard))[_STRETCH]
    if name == "lost":
        lost = losses.lost(shard).join(spans(shard), on="device_key", how="semi")
        return intervals.union(lost, "device_key")[_STRETCH]
    left = _without_lost(shard, spans(shard)) if name == "idle" else under_way(shard, name)
    # Compute comes last, since it leaves by far the most pieces.
    for earlier in reversed(list(takewhile(name.__ne__, BUSY_PARTS))):
        if left.height:
            left = intervals.subtract(left, state(shard, earlier), "device_key")
    return left[_STRETCH]


@per_filter
def spans(shard: Shard) -> pl.DataFrame:
    """Per device, the time from its first activity to its last. `duration_ps` is without lost time."""
    both = pl.concat(each[_STRETCH] for each in (ops.extents(shard), _moving(shard)))
    whole = computed(both.lazy().group_by("device_key").agg(SPAN).sort("device_key"))
    return having(whole, duration_ps=whole["end_ps"] - whole["start_ps"] - losses.within(shard, whole))


@per_filter
def spans_of_main_cores(shard: Shard) -> pl.DataFrame:
    """The labelled `spans` of devices, without those of helpers and of a host's own threads."""
    labelled = devices.labelled(shard, spans(shard), "is_helper")
    return labelled.filter(pl.col("device").is_not_null(), ~pl.col("is_helper"))


def covered(shard: Shard, windows: pl.DataFrame, name: str) -> pl.Series:
    """How long a device was in a state within each of these windows."""
    return intervals.covered(windows[_STRETCH], state(shard, name), "device_key")["covered_ps"]


def split(shard: Shard, windows: pl.DataFrame) -> pl.DataFrame:
    """Add the four `PARTS` and `lost_ps`, which add up to the length of each window of a device."""
    busy = {part: covered(shard, windows, name) for name, part in BUSY_PARTS.items()}
    return having(windows, **busy, lost_ps=losses.within(shard, windows)).with_columns(
        idle_ps=pl.col("end_ps") - pl.col("start_ps") - pl.sum_horizontal(*busy, "lost_ps")
    )
