"""Each step of each device, with its period, its number of ops and whether it is steady."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from xprof_frames.core import cache, devices
from xprof_frames.core.schema import conform
from xprof_frames.core.shard import Shard, across_run, per_filter, remembered
from xprof_frames.support.arrays import chunks, exact_sum, run_starts
from xprof_frames.support.cutoffs import SLOW
from xprof_frames.support.frames import computed
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import kinds, step_marks
from xprof_frames.tables.timeline import losses

_STEP = ["device_key", "step"]
_FEW_OPS = 0.95  # A first or last step with under this part of the usual ops is cut off.
IS_STEADY = pl.col("is_steady")
# What a store keeps of each step.
CACHED = pl.Schema(
    {
        **dict.fromkeys(["run", "host", "device", "source", "kind"], pl.String),
        **dict.fromkeys(["step", "duration_ps", "device_time_ps", "period_ps", "ops"], pl.Int64),
        **dict.fromkeys(["is_helper", "is_cut_off"], pl.Boolean),
    }
)


@per_filter
def _counted(shard: Shard) -> pl.DataFrame:
    """Each step with its number of `ops`. It `is_timed` unless all ops of its device are aggregated."""
    timed, aggregated, marks = ops.timed(shard), ops.aggregated(shard), step_marks.marks(shard)
    is_timed = pl.col("device_key").is_in(ops.extents(shard)["device_key"].to_list())

    def count_runs(part: pl.DataFrame) -> pl.DataFrame:
        """Ops come in long runs of one step, which are far cheaper to measure than to group."""
        keys, steps = part["device_key"].to_numpy(), marks.steps.take(part["event_id"].to_numpy())
        first = run_starts(keys, steps)
        return pl.DataFrame(
            {"device_key": keys[first], "step": steps[first], "ops": np.diff(first, append=len(keys))}
        )

    counts = [
        pl.concat(map(count_runs, chunks(timed))).lazy().group_by(_STEP).sum(),
        aggregated.lazy().filter(~is_timed).group_by(_STEP).agg(ops=exact_sum("occurrences")),
    ]
    return computed(
        marks.windows.lazy()
        .join(pl.concat(counts), on=_STEP, how="left")
        .join(kinds.kinds(shard).lazy(), on=_STEP, how="left")
        .with_columns(pl.col("ops").fill_null(0), is_timed=is_timed)
        .sort("device_key", "start_ps", "step")
    )


@remembered
def _measured(shard: Shard) -> pl.DataFrame:
    """Each step with its duration, period and device time, and whether it `is_cut_off`."""
    position, count = pl.int_range(pl.len()), pl.col("ops")
    start, end = pl.col("start_ps"), pl.col("end_ps")
    # A recompile can lower the number of ops for good, so a step must also have fewer than its neighbour.
    neighbour = pl.when(position == 0).then(count.shift(-1)).otherwise(count.shift())
    has_few_ops = (count < _FEW_OPS * neighbour) & (count < _FEW_OPS * count.median())
    of_kind = pl.when(pl.col("kind").is_not_null()).then(has_few_ops.over("device_key", "kind"))
    is_cut_off = ((position == 0) | (position == pl.len() - 1)).over("device_key") & (
        of_kind.otherwise(has_few_ops.over("device_key"))
    )
    # The event of a module that the capture cut can reach far past the recorded ops.
    is_clipped = pl.col("is_cut_off") & (pl.col("source") != "steps_line") & pl.col("host_time_ps").is_null()
    recorded = ops.extents(shard).lazy().select("device_key", first="start_ps", last="end_ps")
    measured = computed(
        _counted(shard)
        .lazy()
        .join(recorded, on="device_key", how="left", maintain_order="left")
        .with_columns(is_cut_off=is_cut_off.fill_null(False))
        .with_columns(
            pl.when(is_clipped, count > 0).then(each.clip("first", "last")).otherwise(each)
            for each in (start, end)
        )
        .with_columns(duration_ps=end - start, period_ps=(start.shift(-1) - start).over("device_key"))
    )
    until_next = measured.with_columns(end_ps=start + pl.col("period_ps").fill_null(0))
    return devices.labelled(shard, measured, "is_helper").with_columns(
        pl.when(losses.within(shard, until_next) == 0).then("period_ps"),
        is_cut_off=pl.col("is_cut_off") | (losses.within(shard, measured) > 0),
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
    measured = stored.cached(shard.hosts, "steps", CACHED).join(
        offsets, on=["run", "host"], maintain_order="left"
    )
    return measured.with_columns(pl.col("step") + pl.col("offset")).drop("offset")


@across_run
def _warm_up(shards: Iterable[Shard]) -> pl.DataFrame:
    """The `run`, `kind` and `step` of the first steps that were slow, by the device that took longest.

    A kind with too few steps for a median is held against all steps of its function, and must lead the run.
    """
    has_device, times, kind = pl.col("device").is_not_null(), ["duration_ps", "period_ps"], pl.col("kind")
    is_rare, function = pl.len().over("run", kind) == 1, kind.str.extract("^([^ ]*)")
    usual = {
        name: pl.when(is_rare)
        .then(pl.median(name).over("run", function))
        .otherwise(pl.median(name).over("run", kind))
        for name in times
    }
    is_slow = pl.any_horizontal(pl.col(name) > SLOW * usual[name] for name in times).fill_null(False)
    is_leading = (pl.col("is_slow") | pl.col("is_cut_off")).cum_min()
    return computed(
        pl.concat(map(_cached_or_computed, shards))
        .lazy()
        .filter(~pl.col("is_helper"), has_device | ~has_device.any().over("run"))
        .group_by("run", "kind", "step")
        .agg(pl.col(times).filter(~pl.col("is_cut_off")).max(), pl.col("is_cut_off").any())
        .sort("run", "step", "kind")
        .with_columns(is_slow=is_slow)
        .filter(
            "is_slow", pl.when(is_rare).then(is_leading.over("run")).otherwise(is_leading.over("run", kind))
        )
        .select("run", "kind", "step")
    )


def _flagged(shard: Shard, steps: pl.LazyFrame) -> pl.DataFrame:
    slow = _warm_up(shard).lazy().with_columns(is_warmup=True)
    # A helper core has no kind of its own, and goes with the main cores.
    of_helpers = slow.select("run", "step", of_any=True).unique()
    joined = steps.join(slow, on=["run", "kind", "step"], how="left", nulls_equal=True, maintain_order="left")
    return computed(
        joined.join(of_helpers, on=["run", "step"], how="left", maintain_order="left")
        .with_columns(is_warmup=pl.when("is_helper").then("of_any").otherwise("is_warmup").fill_null(False))
        .with_columns(is_steady=~pl.col("is_warmup") & ~pl.col("is_cut_off"))
        .drop("of_any")
    )


@per_filter
def windows(shard: Shard) -> pl.DataFrame:
    """The steps that still have ops under the filter, with the times and flags that they had before it.

    A step that never had ops stays if the filter left the event that marks it.
    """
    whole = _measured(shard)
    if shard.kept is None:
        return _flagged(shard, whole.lazy())
    is_marked = (pl.col("ops") == 0) & pl.lit(pl.Series(shard.kept[whole["event_id"].to_numpy()]))
    left = (
        windows(shard.whole).lazy().with_columns(*_counted(shard)[["ops", "is_timed"]], is_marked=is_marked)
    )
    return computed(left.filter((pl.col("ops") > 0) | pl.col("is_marked")).drop("is_marked"))


@per_filter
def in_brief(shard: Shard) -> pl.DataFrame:
    """`windows` with only the columns of `CACHED` and the flags, for which a store opens no host."""
    steps = _flagged(shard, _cached_or_computed(shard).lazy()) if cache.current(shard) else windows(shard)
    return steps[[*CACHED, "is_warmup", "is_steady"]]


def of_stepping_hosts(frame: pl.DataFrame, counts: pl.DataFrame) -> pl.DataFrame:
    """The rows of the hosts that have devices, or of all hosts in a run where none has any."""
    stepping = counts.filter((pl.col("devices") > 0) | (pl.col("devices").sum().over("run") == 0))
    return frame.join(stepping, on=["run", "host"], how="semi", maintain_order="left")


def unfiltered_counts(shard: Shard) -> pl.DataFrame:
    """The `counts` that `of_stepping_hosts` takes."""
    return devices.counts(shard.whole)
