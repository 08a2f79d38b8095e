"""Each step of each device, with its period, its number of ops and whether it is steady."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from xprof_frames.core import cache, devices
from xprof_frames.core.schema import conform
from xprof_frames.core.shard import Shard, across_run, per_filter, remembered
from xprof_frames.support.arrays import chunks, exact_sum, run_starts
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.timeline import losses

_STEP = ["device_key", "step"]
_SLOW = 1.2  # A leading step that takes this many times the median is warm-up.
_FEW_OPS = 0.95  # A first or last step with under this part of the usual ops is cut off.
IS_STEADY = pl.col("is_steady")
# What a store keeps of each step.
CACHED = pl.Schema(
    {
        **dict.fromkeys(["run", "host", "device", "source"], pl.String),
        **dict.fromkeys(["step", "duration_ps", "device_time_ps", "period_ps", "ops"], pl.Int64),
        **dict.fromkeys(["is_helper", "is_cut_off"], pl.Boolean),
    }
)


@per_filter
def _counted(shard: Shard) -> pl.DataFrame:
    """Each step with its number of `ops`. It `is_timed` unless all ops of its device are aggregated."""
    timed, aggregated, marks = ops.timed(shard), ops.aggregated(shard), step_marks.marks(shard)
    is_timed = pl.col("device_key").is_in(ops.extents(shard)["device_key"].implode())

    def count_runs(part: pl.DataFrame) -> pl.DataFrame:
        """Ops come in long runs of one step, which are far cheaper to measure than to group."""
        keys, steps = part["device_key"].to_numpy(), marks.steps.take(part["event_id"].to_numpy())
        first = run_starts(keys, steps)
        return pl.DataFrame(
            {"device_key": keys[first], "step": steps[first], "ops": np.diff(first, append=len(keys))}
        )

    counts = [
        pl.concat(map(count_runs, chunks(timed))).group_by(_STEP).sum(),
        aggregated.filter(~is_timed).group_by(_STEP).agg(ops=exact_sum("occurrences")),
    ]
    return (
        marks.windows.join(pl.concat(counts), on=_STEP, how="left")
        .with_columns(pl.col("ops").fill_null(0), is_timed=is_timed)
        .sort("device_key", "start_ps", "step")
    )


@remembered
def _measured(shard: Shard) -> pl.DataFrame:
    """Each step with its duration, period and device time, and whether it `is_cut_off`."""
    position, count = pl.int_range(pl.len()), pl.col("ops")
    start, end = pl.col("start_ps"), pl.col("end_ps")
    # A recompile can lower the number of ops for good, so a step must also have fewer than its neighbour.
    neighbour = (
        pl.when(position == 0).then(count.shift(-1)).when(position == pl.len() - 1).then(count.shift())
    )
    is_cut_off = (count < _FEW_OPS * neighbour) & (count < _FEW_OPS * count.median())
    # The event of a module that the capture cut can reach far past the recorded ops.
    is_clipped = pl.col("is_cut_off") & (pl.col("source") != "steps_line") & pl.col("host_time_ps").is_null()
    recorded = ops.extents(shard).select("device_key", first="start_ps", last="end_ps")
    found = (
        _counted(shard)
        .join(recorded, on="device_key", how="left", maintain_order="left")
        .with_columns(is_cut_off=is_cut_off.fill_null(False).over("device_key"))
        .with_columns(
            pl.when(is_clipped, count > 0).then(each.clip("first", "last")).otherwise(each)
            for each in (start, end)
        )
        .with_columns(duration_ps=end - start, period_ps=(start.shift(-1) - start).over("device_key"))
    )
    periods = found.with_columns(end_ps=start + pl.col("period_ps").fill_null(0))
    return devices.labelled(shard, found, "is_helper").with_columns(
        pl.when(losses.within(shard, periods) == 0).then("period_ps"),
        is_cut_off=pl.col("is_cut_off") | (losses.within(shard, found) > 0),
        device_time_ps=pl.when(pl.col("device").is_not_null()).then(
            pl.col("duration_ps") - pl.col("host_time_ps").fill_null(0)
        ),
    )


def to_cache(shard: Shard) -> pl.DataFrame:
    """The steps with the columns of `CACHED`, computed from the events."""
    return conform(_measured(shard), CACHED)


@remembered
def _cached_or_computed(shard: Shard) -> pl.DataFrame:
    """The steps with the columns of `CACHED`, from the store if that has them."""
    if not (stored := cache.current(shard)):
        return to_cache(shard)
    # A store keeps each host's own step numbers, since the run's change as hosts are added.
    offsets = shard.names.select("run", "host", offset=step_marks.host_offsets(shard))
    found = stored.cached(shard.hosts, "steps", CACHED).join(
        offsets, on=["run", "host"], maintain_order="left"
    )
    return found.with_columns(pl.col("step") + pl.col("offset")).drop("offset")


@across_run
def _warm_up(shards: Iterable[Shard]) -> pl.DataFrame:
    """The `run` and `step` of the leading steps that were slow, by the device that took longest."""
    has_device, times = pl.col("device").is_not_null(), ["duration_ps", "period_ps"]
    too_long = (pl.col(name) > _SLOW * pl.col(name).median() for name in times)
    is_slow = pl.any_horizontal(too_long).fill_null(False)
    is_leading = (is_slow | pl.col("is_cut_off")).cum_min()
    return (
        pl.concat(map(_cached_or_computed, shards))
        .filter(~pl.col("is_helper"), has_device | ~has_device.any().over("run"))
        .group_by("run", "step")
        .agg(pl.col(times).filter(~pl.col("is_cut_off")).max(), pl.col("is_cut_off").any())
        .sort("run", "step")
        .filter((is_slow & is_leading).over("run"))
        .select("run", "step")
    )


def _flagged(shard: Shard, steps: pl.DataFrame) -> pl.DataFrame:
    slow = _warm_up(shard).with_columns(is_warmup=True)
    return (
        steps.join(slow, on=["run", "step"], how="left", maintain_order="left")
        .with_columns(pl.col("is_warmup").fill_null(False))
        .with_columns(is_steady=~pl.col("is_warmup") & ~pl.col("is_cut_off"))
    )


@per_filter
def windows(shard: Shard) -> pl.DataFrame:
    """The steps that still have ops under the filter, with the times and flags that they had before it.

    A step that never had ops stays if the filter left the event that marks it.
    """
    whole = _measured(shard)
    opless = shard.visible(whole.filter(ops=0))["event_id"].implode()
    left = whole.with_columns(_counted(shard).select("ops", "is_timed"))
    return _flagged(shard, left.filter((pl.col("ops") > 0) | pl.col("event_id").is_in(opless)))


def in_brief(shard: Shard) -> pl.DataFrame:
    """`windows` with only the columns of `CACHED` and the flags, for which a store opens no host."""
    found = windows(shard) if shard.is_filtered else _flagged(shard, _cached_or_computed(shard))
    return found.select(*CACHED, "is_warmup", "is_steady")


def of_stepping_hosts(frame: pl.DataFrame, counts: pl.DataFrame) -> pl.DataFrame:
    """The rows of the hosts that have devices, or of all hosts in a run where none has any."""
    stepping = counts.filter((pl.col("devices") > 0) | (pl.col("devices").sum().over("run") == 0))
    return frame.join(stepping, on=["run", "host"], how="semi", maintain_order="left")


def unfiltered_counts(shard: Shard) -> pl.DataFrame:
    """The `counts` that `of_stepping_hosts` takes."""
    return devices.counts(shard.whole)
