"""How far each device's clock is from its host's.

No work starts before its launch, which gives a lower bound for the offset. None ends after its completion,
which gives an upper bound. An offset applies to the events' own times. Ops may be timed by yet another
clock, so `on_host` places them by their events.
"""

import polars as pl

from xprof_frames.core import devices, event_data, layout, links, roles
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import run_starts
from xprof_frames.support.cutoffs import LATENCY_PS, MOST_SKEW_PS
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host import launches


@remembered
def _line_devices(shard: Shard) -> pl.Series:
    """The `device_key` of each line."""
    return devices.keys_of(shard, layout.lines(shard))


def _sightings(shard: Shard) -> pl.DataFrame:
    """Device events with the host's time of their `launch_ps` or `completion_ps`.

    `by_order` is true where no id links the two.
    """
    linked, lines = links.links(shard, False), layout.lines(shard)
    # Of the kernels of one launch, the first bounds the offset most closely.
    causes, effects = linked["from_event_id"].to_numpy(), linked["to_event_id"].to_numpy()
    linked = linked[run_starts(causes, shard.space.line_of(effects), linked["kind"].to_physical().to_numpy())]
    causes, effects = (
        shard.space.line_of(linked[name].to_numpy()) for name in ("from_event_id", "to_event_id")
    )
    starts = {name: event_data.recorded_starts(shard, linked[f"{name}_event_id"]) for name in ("from", "to")}
    pairs = having(linked, launch_ps=starts["from"], completion_ps=starts["to"]).lazy()
    launched = pairs.filter(
        (lines["plane_kind"] == "host")[causes], pl.lit(lines["device"][effects]).is_not_null()
    )
    # A completion either has the run's id, or was caused by the same launch as the run.
    done = (
        links.links(shard, False)
        .lazy()
        .join(roles.spans(shard, "completion").lazy(), left_on="to_event_id", right_on="event_id")
    )
    siblings = done.join(launched.filter(kind="context"), on="from_event_id").select(
        "to_event_id", "start_ps", event_id="to_event_id_right"
    )
    by_id = links.completions(shard)
    named = by_id.lazy().select(
        "to_event_id", event_data.recorded_starts(shard, by_id["to_event_id"]), event_id="from_event_id"
    )
    ordered = launches.launches(shard).lazy().filter("is_serial", pl.col("launch_event_id").is_null())
    parts = [
        launched.select("launch_ps", event_id="to_event_id"),
        pl.concat([named, siblings]).unique().select("event_id", completion_ps="start_ps"),
        ordered.filter(pl.any_horizontal(pl.col("launch_ps", "completion_ps").is_not_null())).select(
            "event_id", "launch_ps", "completion_ps", by_order=True
        ),
    ]
    seen = computed(pl.concat(parts, how="diagonal"))
    seen = seen.filter(~shard.space.events.aggregated[seen["event_id"].to_numpy()])
    rows = seen["event_id"].to_numpy()
    starts_ps, durations = layout.own_times(shard, rows)
    keys = _line_devices(shard)[shard.space.line_of(rows)]
    return having(seen, keys, start_ps=pl.Series(starts_ps), end_ps=pl.Series(starts_ps + durations))


def _without_cut_off_parts(shard: Shard, seen: pl.DataFrame) -> pl.LazyFrame:
    """Trim module events to their device's ops. One that the capture cut off reaches far past those."""
    kind = pl.col("line_kind")
    lines = event_data.extents(
        shard, (kind == "ops") & (kind == "modules").any().over("plane_row"), layout.own_times
    )
    keys = devices.keys_of(shard, having(lines, layout.planes(shard)["host_key"][lines["plane_row"]]))
    ops = (
        having(lines, keys).lazy().group_by("device_key").agg(first=pl.min("start_ps"), last=pl.max("end_ps"))
    )
    start, end, first, last = (pl.col(name) for name in ("start_ps", "end_ps", "first", "last"))
    return (
        seen.lazy()
        .join(ops, on="device_key", how="left")
        .with_columns(
            start_ps=pl.when(first.is_between(start + MOST_SKEW_PS, end)).then(first).otherwise(start),
            end_ps=pl.when(last.is_between(start, end - MOST_SKEW_PS)).then(last).otherwise(end),
        )
    )


def _estimate(least: pl.Expr, most: pl.Expr) -> pl.Expr:
    """The offset for these bounds. The profiler aligns the clocks, so it is 0 if the bounds bear that out."""
    is_close = (least >= -LATENCY_PS) | (most <= LATENCY_PS)
    return (
        pl.when(is_close, least.fill_null(0) <= 0, most.fill_null(0) >= 0)
        .then(0)
        .when(most - least <= 2 * LATENCY_PS)
        .then(least + (most - least) // 2)
        # Work may wait in a queue for any time after its launch, while a completion follows at once.
        .otherwise(pl.coalesce(most, pl.when(least > 0).then(least)))
    )


def _bounds(seen: pl.LazyFrame) -> pl.LazyFrame:
    """Each device's bounds on its offset.

    Real traces record some ends far too late. Their completions count as `misfits`, and bound nothing.
    """
    least, lag = (pl.col("launch_ps") - pl.col("start_ps")).max(), pl.col("completion_ps") - pl.col("end_ps")
    is_misfit = (lag < least).fill_null(False) | (lag < (lag.median() - 2 * LATENCY_PS).clip(upper_bound=0))
    return seen.group_by("device_key").agg(
        min_offset_ps=least,
        max_offset_ps=lag.filter(~is_misfit).min(),
        launches=pl.col("launch_ps").count(),
        completions=lag.count(),
        misfits=is_misfit.sum(),
        method=pl.when(pl.col("by_order").any()).then(pl.lit("order")).otherwise(pl.lit("ids")),
    )


@remembered
def offsets(shard: Shard) -> pl.DataFrame:
    """A row per `device_key`, with its `offset_ps`, null if the trace cannot tell, and the evidence."""
    bounds = computed(_bounds(_without_cut_off_parts(shard, _sightings(shard))))
    known, bounded = devices.devices(shard).lazy(), bounds["device_key"].to_list()
    is_host = pl.col("shares_host_clock") | pl.col("device").is_null()
    has_own = pl.col("device_key").is_in(bounded)
    # A SparseCore takes its chip's bounds, unless it has some and the chip has none.
    follows_chip = ~has_own | pl.col("leader_key").is_in(bounded)
    return computed(
        known.with_columns(clock=pl.when(follows_chip).then("leader_key").otherwise("device_key"))
        .join(bounds.lazy(), left_on="clock", right_on="device_key", how="left", maintain_order="left")
        .with_columns(
            pl.when(is_host).then(0).otherwise(name).alias(name)
            for name in ("min_offset_ps", "max_offset_ps")
        )
        .select(
            "device_key",
            "min_offset_ps",
            "max_offset_ps",
            pl.col("launches", "completions", "misfits").fill_null(0),
            offset_ps=_estimate(pl.col("min_offset_ps"), pl.col("max_offset_ps")),
            method=pl.when(is_host)
            .then(pl.lit("same_clock"))
            .when(pl.col("clock") != pl.col("device_key"), pl.col("method").is_not_null())
            .then(pl.lit("chip"))
            .otherwise("method"),
        )
    )


@remembered
def line_offsets(shard: Shard) -> pl.Series:
    """The `offset_ps` of each line: 0 off the devices, and null where it is unknown."""
    return offsets(shard)["offset_ps"][_line_devices(shard)]


def on_host(shard: Shard, event_ids: pl.Series) -> pl.DataFrame:
    """`start_ps` and `end_ps` of events by their host's clock; as recorded where `offset_ps` is null."""
    rows = event_ids.to_numpy()
    starts, durations = layout.own_times(shard, rows)
    offset = line_offsets(shard)[shard.space.line_of(rows)]
    moved = offset.fill_null(0) + pl.Series(starts)
    return pl.DataFrame({"start_ps": moved, "end_ps": moved + pl.Series(durations), "offset_ps": offset})
