"""The `module_runs` table: each execution of a program on a device."""

import numpy as np
import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices, event_data, layout
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import Array, ranges
from xprof_frames.support.frames import computed, having

RUN_KEY = ["device_key", "module", "program_id", "execution"]
# The aggregates that give the span of a group of rows.
SPAN = (pl.col("start_ps").min(), pl.col("end_ps").max())


@remembered
def module_events(shard: Shard) -> pl.DataFrame:
    """The events that stand for a device's work, such as modules on a TPU and kernels on a GPU."""
    events = pl.concat((each.module_events(shard) for each in layout.backends(shard)), how="diagonal")
    counts = (
        events["events"].fill_null(1)
        if "events" in events
        else pl.repeat(1, events.height, dtype=pl.Int64, eager=True)
    )
    return having(events, devices.keys_of(shard, events), events=counts)


def mark(steps: Array, work: pl.DataFrame, values: pl.Series) -> Array:
    """Set the step of each event that these rows of `module_events` stand for, and give those events."""
    counts = work["events"].fill_null(1).to_numpy()
    rows = ranges(work["event_id"].to_numpy(), counts)
    steps[rows] = np.repeat(values.to_numpy(), counts)
    return rows


@remembered
def module_runs(shard: Shard) -> pl.DataFrame:
    """The runs by device and start. `module_run` is their row, and `event_id` their first event."""
    is_named = pl.col("module").is_not_null() | pl.col("program_id").is_not_null()
    return computed(
        module_events(shard)
        .lazy()
        .filter(is_named, pl.col("execution").is_not_null())
        .group_by(RUN_KEY)
        .agg(*SPAN, pl.col("host_key").first(), pl.col("event_id").get(pl.col("start_ps").arg_min()))
        .sort("device_key", "start_ps", "execution", "event_id")
        .with_columns(duration_ps=pl.col("end_ps") - pl.col("start_ps"))
        .with_row_index("module_run")
    )


def run_of(shard: Shard, ops: pl.DataFrame) -> pl.Series:
    """The `module_run` in which each op starts, or null. `ops` has `device_key` and `event_id`."""
    start = event_data.recorded_starts(shard, ops["event_id"])
    runs = module_runs(shard)[["device_key", "start_ps", "end_ps", "module_run"]]
    instants = having(ops[["device_key"]], start_ps=start, end_ps=start)
    return intervals.containing(instants, runs, "device_key")["module_run"]


@remembered
def main_programs(shard: Shard) -> pl.DataFrame:
    """Per main core, the `main_program` that takes most of its time. Devices that differ have other roles."""
    runs = devices.described(shard, module_runs(shard), "is_helper").lazy().filter(~pl.col("is_helper"))
    times = (
        runs.group_by("device_key", "module", "program_id")
        .agg(pl.sum("duration_ps"))
        .sort("duration_ps", "program_id")
    )
    return computed(
        times.group_by("device_key").agg(main_program=pl.struct("module", "program_id").hash().last())
    )
