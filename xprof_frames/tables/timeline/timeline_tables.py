"""The public forms of `module_runs` and `states`."""

import polars as pl

from xprof_frames.core import devices
from xprof_frames.core.schema import Table, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.timeline import states

MODULE_RUNS = Table(
    "module_runs",
    "execution of a program on a device, by the events' own clock",
    "run",
    "host",
    **shared("device", "core_type", "module", "program_id", "step", "start_ps", "end_ps", "duration_ps"),
)
STATES = Table(
    "states",
    "stretch of one device's time. From its first activity to its last they are disjoint, with no holes",
    "run",
    "host",
    "device",
    state=text("The first that is under way of `compute`, `collective` and `copy`; else `idle`; or `lost`."),
    **shared("start_ps", "end_ps", "duration_ps"),
)


def module_run_rows(shard: Shard) -> pl.DataFrame:
    """The rows of `MODULE_RUNS` that still have ops under the filter.

    A run that never had ops stays if the filter left its event.
    """
    runs, run = module_runs.module_runs(shard), pl.col("module_run")
    if shard.is_filtered:
        before, after = (module_runs.run_of(shard, ops.timed(each)).unique() for each in (shard.whole, shard))
        opless = shard.visible(runs.filter(~run.is_in(before.implode())))["module_run"]
        runs = runs.filter(run.is_in(pl.concat([after, opless]).implode()))
    runs = runs.with_columns(step_marks.step_column(shard, runs["event_id"]))
    return devices.labelled(shard, runs, "core_type", "is_helper")


def state_rows(shard: Shard) -> pl.DataFrame:
    """The rows of `STATES`, by device and start."""
    parts = (
        states.state(shard, name).with_columns(
            duration_ps=pl.col("end_ps") - pl.col("start_ps"), state=pl.lit(name)
        )
        for name in (*states.BUSY_PARTS, "idle", "lost")
    )
    stretches = devices.labelled(shard, pl.concat(parts).sort("device_key", "start_ps"))
    return stretches.filter(pl.col("device").is_not_null())
