"""How much communication is hidden behind compute."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import PerShard
from xprof_frames.core.schema import Table, integer
from xprof_frames.core.shard import Shard
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.timeline import states
from xprof_frames.tables.timeline.offload_waits import OFFLOAD_WAIT, offload_wait
from xprof_frames.tables.timeline.states import PARTS

OVERLAP = Table(
    "overlap",
    "device",
    "run",
    "host",
    "device",
    total_time_ps=integer("From its first activity to its last: compute, both exposed parts and idle."),
    compute_ps=PARTS["compute_ps"],
    collective_ps=integer("Time in which a collective was under way, from its start to its done."),
    hidden_collective_ps=integer("The part of that with compute."),
    exposed_collective_ps=PARTS["exposed_collective_ps"],
    copy_ps=integer("Time in which a copy was under way."),
    hidden_copy_ps=integer("The part of that with compute or a collective."),
    exposed_copy_ps=PARTS["exposed_copy_ps"],
    idle_ps=PARTS["idle_ps"],
    offload_wait_ps=OFFLOAD_WAIT,
)


def within(shard: Shard, windows: pl.DataFrame) -> pl.DataFrame:
    """The columns of `OVERLAP` for these windows of each device, and whether it `is_helper`."""
    under_way = {
        f"{each}_ps": intervals.covered(windows, states.under_way(shard, each), "device_key")["covered_ps"]
        for each in ("collective", "copy")
    }
    times = having(states.split(shard, windows), offload_wait(shard, windows), **under_way)
    sums = computed(
        times.lazy()
        .group_by("device_key", maintain_order=True)
        .agg(pl.sum(*PARTS, *under_way, "offload_wait_ps"))
        .with_columns(
            total_time_ps=pl.sum_horizontal(*PARTS),
            **{f"hidden_{each}": pl.col(each) - pl.col(f"exposed_{each}") for each in under_way},
        )
    )
    return devices.labelled(shard, sums, "is_helper").drop_nulls("device")


def _overlap(shard: Shard) -> pl.DataFrame:
    return OVERLAP.conform(within(shard, states.spans(shard)))


ANSWER = Answer(
    table=OVERLAP,
    plan=lambda: PerShard(_overlap),
    shown="device total_time_ps compute_ps hidden_collective_ps exposed_collective_ps hidden_copy_ps "
    "exposed_copy_ps idle_ps offload_wait_ps",
    shown_rows=None,
    why_empty="the profile has no device ops",
)
