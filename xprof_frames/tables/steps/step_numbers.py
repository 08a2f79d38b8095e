"""One numbering of steps for all devices and hosts of a run."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices
from xprof_frames.core.shard import Shard
from xprof_frames.support.frames import computed
from xprof_frames.support.sequences import in_common_turns
from xprof_frames.tables.steps import step_annotations

_HOST_STEP = ["host_key", "step"]
_CLOSE = 0.25  # Two ends within this part of a period are those of one step.


def offsets(ends: pl.DataFrame, group: str, unit: str) -> pl.DataFrame:
    """The `offset` that each unit must add to its `step`, so that a group's steps of one number end together.

    The units are the devices of a host, or the hosts of a run. Each counts from its own capture's start, and
    is held against the unit with the most steps. Clocks can differ by more than a step too, so a unit keeps
    its numbers if its pattern of long and short steps fits far better that way. So does one that runs at
    another pace, for which no offset fits most steps.
    """
    key, near, far = [group, unit], pl.col("nearest"), pl.col("same")
    ends = ends.filter(pl.len().over(key) > 1).filter(pl.col(unit).n_unique().over(group) > 1)
    if not ends.height:
        return ends.select(*key, offset=pl.col("step"))
    close = near.filter(near.abs() < _CLOSE * pl.col("at").diff().median())
    near_jitter, far_jitter = ((each - each.median()).abs().mean() for each in (close, far))
    keeps_order = (close.len() < 2) | ((far.count() > 2) & (near_jitter > 2 * far_jitter))
    own = ends.lazy().sort("end_ps").select(*key, "step", at="end_ps", turn="step")
    common = pl.concat([own.drop("turn"), in_common_turns(own, group, unit, keeps_order)], how="horizontal")
    shift = (pl.col("turn") - pl.col("step")).drop_nulls()
    offset = pl.when((shift == shift.mode().min()).mean() > 0.5).then(shift.mode().min()).otherwise(0)
    shifts = common.group_by(key).agg(offset=offset)
    return computed(shifts.with_columns(pl.col("offset") - pl.min("offset").over(group)))


def _completed(number: pl.Expr) -> pl.Expr:
    """The numbers with their holes filled by counting on; all null on a host where two would be the same."""
    position = pl.int_range(pl.len())
    filled = (number - position).forward_fill().backward_fill() + position
    return pl.when(filled.n_unique() == pl.len()).then(filled).over("host_key")


def _by_annotations(windows: pl.DataFrame, markers: pl.DataFrame) -> pl.DataFrame:
    """`host_key`, `step`, and the annotation's `number`, for steps that were found without annotations.

    The best evidence is `linked`, the annotation that launched a step's work. Steps that are only
    counted pair in order if there are as many of each, and else by lying within an annotation.
    """
    steps = (
        windows.group_by(_HOST_STEP)
        .agg(pl.col("start_ps").min(), pl.col("end_ps", "linked").max(), pl.col("is_counted").all())
        .sort("host_key", "start_ps", "step")
    )
    markers = markers.select("host_key", "start_ps", "end_ps", number="step")
    order = {"position": pl.int_range(pl.len()).over("host_key"), "count": pl.len().over("host_key")}
    in_order = markers.select("host_key", in_order="number", **order)
    around = intervals.containing(steps.select("host_key", "start_ps", "end_ps"), markers, "host_key")
    shifts = steps.with_columns(around=around["number"], **order).join(
        in_order, on=["host_key", *order], how="left", maintain_order="left"
    )
    is_inside = (pl.col("around").is_not_null().mean() > 0.5).over("host_key")
    guessed = pl.coalesce("in_order", pl.when(is_inside).then(_completed(pl.col("around"))))
    number = pl.coalesce(_completed(pl.col("linked")), pl.when("is_counted").then(guessed))
    return shifts.select(*_HOST_STEP, number=number).drop_nulls()


def within_hosts(shard: Shard, windows: pl.DataFrame) -> pl.DataFrame:
    """The new `number` of each device's `step`, and whether that `stays_counted`.

    A host's devices get one numbering, which is that of its annotations where they can be matched.
    `windows` has each step's span, `is_counted`, and as `linked` the annotation that launched its work.
    """
    windows = devices.described(shard, windows, "host_key", "leader_key", "is_helper")
    counted = windows.filter("is_counted", ~pl.col("is_helper"))
    counted = counted.with_columns(steps=pl.len().over("device_key"))
    uneven = counted.filter(pl.col("steps").n_unique().over("host_key") > 1)
    of_devices = offsets(uneven, "host_key", "leader_key").drop("host_key")
    windows = windows.join(of_devices, on="leader_key", how="left").with_columns(
        own="step", step=pl.col("step") + pl.col("offset").fill_null(0)
    )
    markers = step_annotations.host_steps(shard).filter(~pl.col("is_counted"))
    if not markers.height:
        return windows.select("device_key", step="own", number="step", stays_counted="is_counted")
    numbers = _by_annotations(windows.filter(~pl.col("is_helper")), markers)
    return windows.join(numbers, on=_HOST_STEP, how="left").select(
        "device_key",
        step="own",
        number=pl.coalesce("number", "step"),
        stays_counted=pl.col("is_counted") & pl.col("number").is_null(),
    )
