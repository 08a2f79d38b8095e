"""The `launches` table: which call of the host started each run of a program."""

import numpy as np
import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices, event_data, layout, links, roles
from xprof_frames.core.schema import Table, integer, shared, text
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import nullable
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host import host_events, module_runs, pairing

LAUNCHES = Table(
    "launches",
    "run of a program on a main core, with the call that started it",
    "run",
    "host",
    **shared("device", "module", "program_id"),
    event_id=integer("The run's first event."),
    start_ps=integer("The run's start, as recorded; `clocks` has its offset from the host's times below."),
    **shared("end_ps"),
    paired_by=text("`ids`, or else the `order` of names and times; null where the trace cannot tell."),
    function=text("The function that was called."),
    line=text("The thread that called it."),
    call_event_id=integer("The call's row in `host_events`."),
    call_start_ps=integer("The call's start."),
    call_end_ps=integer("When the call returned."),
    launch_ps=integer("When the runtime launched the run, which may be after the call."),
    completion_ps=integer("When the host noticed its end, where that is recorded."),
)
_ORDERED = pl.Schema(
    {"module_run": pl.UInt32, **dict.fromkeys(["call_event_id", "launch_ps", "completion_ps"], pl.Int64)}
)


def _by_ids(shard: Shard, runs: pl.DataFrame) -> pl.Series:
    """Per run, the host event that an id names as its launch, or null."""
    first = runs["event_id"].to_numpy()
    causes = links.causes(shard, first)
    is_on_host = (layout.lines(shard)["plane_kind"] == "host").to_numpy()
    is_linked = (
        (causes >= 0) & is_on_host[shard.space.line_of(causes)] & ~is_on_host[shard.space.line_of(first)]
    )
    linked = nullable(causes.astype(np.int64), is_linked)
    if not runs["shares_host_clock"].any():
        return linked
    # Where a host runs ahead, a CPU starts each run from the one before. Only the run id leads to its call.
    rows = np.intersect1d(event_data.on_threads(shard, "run_id"), host_events.rows(shard))
    named = event_data.spans(shard, rows).with_columns(
        execution=event_data.stat(shard, "run_id", rows).reinterpret(signed=True)
    )
    callers = host_events.calls(shard)["line"].to_numpy()
    named = named.filter(np.isin(shard.space.line_of(rows), callers)) if len(callers) else named
    firsts = (
        named.sort("start_ps")
        .unique(["host_key", "execution"], keep="first")
        .select("host_key", "execution", launch="event_id")
    )
    joined = runs.join(firsts, on=["host_key", "execution"], how="left", maintain_order="left")
    return joined["launch"].zip_with(runs["shares_host_clock"], linked)


def _calls_around(shard: Shard, events: pl.Series) -> pl.Series:
    """For each host event, the call that holds it on its thread, or else that led to it; or null."""
    calls, rows = host_events.calls(shard), events.fill_null(0).to_numpy()
    starts = layout.own_times(shard, rows)[0]
    instants = pl.DataFrame({"line": shard.space.line_of(rows), "start_ps": starts, "end_ps": starts})
    around = intervals.containing(instants, calls, "line")["event_id"]
    if calls.height and (around.is_null() & events.is_not_null()).any():
        led = links.nearest_cause(shard, calls["event_id"].to_numpy())[rows]
        around = around.fill_null(nullable(led, led >= 0))
    return around.zip_with(events.is_not_null(), events)


def _by_order(shard: Shard, runs: pl.DataFrame) -> pl.DataFrame:
    """The pairs by order, for the devices on which most runs have no link."""
    unlinked = runs.filter((pl.col("launch_event_id").is_null().mean() > 0.5).over("device_key"))
    parts = [_ORDERED.to_frame()]
    if unlinked.height and len(roles.events_with(shard, "call", "execute", "completion")):
        if (on_host := unlinked.filter("shares_host_clock")).height:
            parts.append(pairing.on_one_clock(shard, on_host))
        # If both sides have run ids that never match, the launches are of other runs.
        apart = unlinked.filter("is_serial", ~pl.col("event_id").is_in(links.numbered_runs(shard).implode()))
        if apart.height:
            ordinal = layout.ordinals(shard)[apart["plane_row"]]
            parts.append(pairing.across_clocks(shard, having(apart, ordinal=ordinal)))
    return pl.concat(parts, how="diagonal_relaxed")


@remembered
def launches(shard: Shard) -> pl.DataFrame:
    """The rows of `module_runs`, with the columns of `LAUNCHES` and the call's `entry`. `line` is a row."""
    traits = "plane_row", "is_helper", "is_serial", "shares_host_clock"
    runs = devices.described(shard, module_runs.module_runs(shard), *traits)
    launched = _by_ids(shard, runs)
    runs = having(runs, launch_event_id=launched)
    timed = ~shard.space.events.aggregated[runs["event_id"].to_numpy()]
    ordered = _by_order(shard, runs.filter(~pl.col("is_helper"), timed))
    return computed(
        runs.lazy()
        .with_columns(
            linked_call=_calls_around(shard, launched),
            linked_ps=event_data.recorded_starts(shard, launched.fill_null(0)),
        )
        .join(ordered.lazy(), on="module_run", how="left", maintain_order="left")
        .with_columns(
            paired_by=pl.when(pl.col("launch_event_id").is_not_null())
            .then(pl.lit("ids"))
            .when(pl.col("launch_ps").is_not_null())
            .then(pl.lit("order")),
            call_event_id=pl.coalesce("linked_call", "call_event_id"),
            launch_ps=pl.when(pl.col("launch_event_id").is_not_null())
            .then("linked_ps")
            .otherwise("launch_ps"),
        )
        .join(
            roles.spans(shard, "call", "execute")
            .lazy()
            .select(
                "line", "entry", call_event_id="event_id", call_start_ps="start_ps", call_end_ps="end_ps"
            ),
            on="call_event_id",
            how="left",
            maintain_order="left",
        )
    )


@remembered
def all_links(shard: Shard) -> pl.DataFrame:
    """The links by ids, and those from calls to the runs that only order pairs with them."""
    paired = launches(shard).filter("is_serial", paired_by="order")
    if not paired.height:
        return links.links(shard, True)
    by_order = paired.select(
        kind=pl.lit("order", links.KIND), from_event_id="call_event_id", to_event_id="event_id"
    )
    return (
        pl.concat([links.links(shard, True), by_order])
        .unique("to_event_id", keep="first")
        .sort("to_event_id")
    )


def table_rows(shard: Shard) -> pl.DataFrame:
    runs = shard.visible(launches(shard)).filter(~pl.col("is_helper"))
    done = links.completions(shard).unique("from_event_id", keep="first")
    done = done.select(
        event_id="from_event_id", completed_ps=event_data.recorded_starts(shard, done["to_event_id"])
    )
    runs = runs.with_columns(
        function=host_events.labels(shard, runs["entry"]),
        line=layout.lines(shard)["line"].gather(runs["line"]),
    )
    runs = runs.join(done, on="event_id", how="left", maintain_order="left")
    return devices.labelled(shard, runs.with_columns(pl.coalesce("completion_ps", "completed_ps")))
