"""How much communication is hidden behind compute."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import Combined, PerShard
from xprof_frames.core.schema import Table, integer
from xprof_frames.core.shard import Shard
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


def of_devices(shard: Shard) -> pl.DataFrame:
    """The columns of `OVERLAP` for each device, and whether it `is_helper`."""
    times = devices.labelled(shard, states.split(shard, states.spans(shard)), "is_helper")
    times = times.with_columns(offload_wait(shard, times))
    for activity in ("collective", "copy"):
        time = intervals.covered(times, states.under_way(shard, activity), "device_key")["covered_ps"]
        hidden = time - times[f"exposed_{activity}_ps"]
        times = times.with_columns(time.alias(f"{activity}_ps"), hidden.alias(f"hidden_{activity}_ps"))
    return times.filter(pl.col("device").is_not_null()).rename({"duration_ps": "total_time_ps"})


ANSWER = Answer(
    table=OVERLAP,
    plan=lambda: Combined(OVERLAP.conform, PerShard(of_devices)),
    shown="device total_time_ps compute_ps hidden_collective_ps exposed_collective_ps hidden_copy_ps "
    "exposed_copy_ps idle_ps offload_wait_ps",
    shown_rows=None,
    why_empty="the profile has no device ops",
)
