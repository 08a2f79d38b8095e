"""Each device's activity over time, at a size that can be drawn."""

from numbers import Integral

import polars as pl

from xprof_frames.core import devices
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan
from xprof_frames.core.schema import Table, real, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import INT64_MAX
from xprof_frames.support.errors import UsageError, expect
from xprof_frames.support.units import time_argument
from xprof_frames.tables.ops import ops
from xprof_frames.tables.timeline import states

TIMELINE = Table(
    "timeline",
    "op in a narrow window; else device, time bin and activity",
    "run",
    "host",
    "device",
    activity=text("`compute`, `collective` or `copy`. In bins, only the exposed part of the last two."),
    **shared("start_ps", "end_ps"),
    share=real("The part of the bin that the activity takes; 1 for an op."),
    name=text("The op; null for a bin."),
)
_MOST_EXACT = 2000  # ops in a run's window; with more, it is drawn in bins
_LENGTH = pl.col("end_ps") - pl.col("start_ps")


def _extents(shard: Shard) -> pl.DataFrame:
    return ops.local_extents(shard).with_columns(pl.col("first_op_ps", "last_op_ps") + shard.shifts_ps)


def _exact(shard: Shard, timed: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
    """The ops of the shown devices, cut to their windows. Long ones come first, to lie under the rest."""
    spans = timed.join(shown, on="device_key").sort(-_LENGTH, "event_id")
    return spans.hstack(ops.facts(shard, "name", "activity")[spans["op"]]).with_columns(
        start_ps=pl.max_horizontal("start_ps", "from"),
        end_ps=pl.min_horizontal("end_ps", "to"),
        share=1.0,
        is_bin=False,
    )


def _binned(shard: Shard, shown: pl.DataFrame, bins: int) -> list[pl.DataFrame]:
    """For each activity, its share of each bin of the shown devices."""
    width = (pl.col("to") - pl.col("from")).cast(pl.Int128)

    def edge(number: pl.Expr) -> pl.Expr:
        return pl.col("from") + (width * number // bins).cast(pl.Int64)

    cells = (
        shown.join(pl.select(bin=pl.int_range(bins)), how="cross", maintain_order="left_right")
        .with_columns(start_ps=edge(pl.col("bin")), end_ps=edge(pl.col("bin") + 1), is_bin=True)
        .filter(_LENGTH > 0)
    )
    return [
        cells.with_columns(activity=pl.lit(name), share=states.covered(shard, cells, name) / _LENGTH)
        for name in states.BUSY_PARTS
    ]


def _both_forms(shard: Shard, windows: tuple[tuple[str, int, int], ...], bins: int) -> pl.DataFrame:
    """The bins, the single ops of runs that have few, and a row per run that counts its `ops` here.

    Only the count over all shards can tell which form a run takes.
    """
    bounds = pl.DataFrame(windows, {"run": pl.String, "from": pl.Int64, "to": pl.Int64}, orient="row")
    shown = devices.labelled(shard, ops.extents(shard).select("device_key")).join(bounds, on="run")
    first, last = (
        pl.col("device_key").replace_strict(shown["device_key"], shown[name], default=None)
        for name in ("from", "to")
    )
    inside = ops.timed(shard).filter(pl.col("end_ps") > first, pl.col("start_ps") < last)
    counts = shown.join(inside.group_by("device_key").len(), on="device_key", how="left")
    counts = counts.group_by("run").agg(ops=pl.col("len").sum().cast(pl.Int64))
    few = shown.join(counts.filter(pl.col("ops") <= _MOST_EXACT), on="run", how="semi")
    spans = (
        pl.concat([_exact(shard, inside, few), *_binned(shard, shown, bins)], how="diagonal")
        .filter(pl.col("share") > 0)
        .sort("device_key", maintain_order=True)
    )
    return pl.concat([spans.select(*TIMELINE.columns, "is_bin"), counts], how="diagonal")


def _chosen_form(both: pl.DataFrame) -> pl.DataFrame:
    return TIMELINE.conform(both.filter(pl.col("is_bin") == (pl.col("ops").sum().over("run") > _MOST_EXACT)))


def plan(start_ps: int | str | None = None, end_ps: int | str | None = None, bins: int = 200) -> Plan:
    start_ps, end_ps = time_argument("start_ps", start_ps), time_argument("end_ps", end_ps)
    expect("bins", bins, Integral, "a whole number")
    if any(time is not None and abs(time) > INT64_MAX for time in (start_ps, end_ps)):
        raise UsageError("the start and end of a timeline must fit in 64 bits")
    if bins < 1 or (start_ps is not None and end_ps is not None and end_ps <= start_ps):
        raise UsageError("a timeline needs 1 bin or more, and an end after its start")

    def within(extents: pl.DataFrame) -> Plan:
        windows = (
            extents.drop_nulls()
            .group_by("run")
            .agg(
                first=pl.coalesce(pl.lit(start_ps, pl.Int64), pl.col("first_op_ps").min()),
                last=pl.coalesce(pl.lit(end_ps, pl.Int64), pl.col("last_op_ps").max()),
            )
        )
        return Combined(_chosen_form, PerShard(_both_forms, (tuple(windows.rows()), bins)))

    return After(PerShard(_extents), within)


ANSWER = Answer(table=TIMELINE, plan=plan, unit="run")
