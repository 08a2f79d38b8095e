"""When each main core waited for its host to launch a program, and when the host waited for it.

Times are those of the ops' clock, and no filter changes them.
"""

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.idle import host_activity, idle_stretches
from xprof_frames.core import devices, event_data
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.tables.host import clocks, host_events, module_runs
from xprof_frames.tables.host.launches import launches as all_launches
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_annotations
from xprof_frames.tables.timeline import states

_START, _END = pl.col("start_ps"), pl.col("end_ps")
_SPAN = ["start_ps", "end_ps"]
_HOST_CAUSES = ["input", "compile", "sync", "transfer", "host"]


@remembered
def main_cores(shard: Shard) -> pl.DataFrame:
    """The main cores' spans. `lead` moves their ops' times to the events' clock, `shift` to the host's."""
    cores = states.spans_of_main_cores(shard)
    first = (
        ops.timed(shard).lazy().group_by("device_key").agg(pl.col("event_id", "start_ps").first()).collect()
    )
    leads = first.select("device_key", lead=event_data.recorded_starts(shard, first["event_id"]) - _START)
    offsets = clocks.offsets(shard)["offset_ps"].gather(cores["device_key"]).fill_null(0)
    return cores.join(leads, on="device_key", maintain_order="left").with_columns(
        shift=pl.col("lead") + offsets
    )


@remembered
def between_programs(shard: Shard) -> pl.DataFrame:
    """The idle stretches between programs. A wait for other devices that ends its gap `is_barrier`."""
    stretches = idle_stretches.explained(shard)
    is_barrier = (pl.col("cause") == "other_devices") & pl.col("gap").is_last_distinct()
    return stretches.with_columns(is_barrier=is_barrier)


@remembered
def launches(shard: Shard) -> pl.DataFrame:
    """The `start_ps` and `launch_ps` of each program that the trace ties to its launch."""
    cores = main_cores(shard).select("device_key", "lead", "shift")
    runs = all_launches(shard).drop_nulls("launch_ps").join(cores, on="device_key")
    return runs.select("device_key", _START - pl.col("lead"), pl.col("launch_ps") - pl.col("shift"))


def host_waits(shard: Shard) -> pl.DataFrame:
    """When a host was in a wait, or in a call during which a program ended, by the host's clock."""
    runs = module_runs.module_runs(shard)
    end = _END + clocks.offsets(shard)["offset_ps"].gather(runs["device_key"]).fill_null(0)
    ends = runs.select("host_key", start_ps=end - 1, end_ps=end)
    calls = host_events.calls(shard).select("host_key", *_SPAN)
    held = intervals.covered(calls, ends, "host_key").filter(pl.col("covered_ps") > 0)
    waits = _on_launching_lines(shard).filter(pl.col("role").is_in(host_events.WAITS))
    return pl.concat(each.select("host_key", *_SPAN) for each in (held, waits))


@remembered
def _on_launching_lines(shard: Shard) -> pl.DataFrame:
    lines = pl.concat(each["line"] for each in (host_events.calls(shard), host_activity.main_lines(shard)))
    return host_events.with_roles(shard).filter(pl.col("line").is_in(lines.unique().implode()))


def host_work(shard: Shard) -> pl.DataFrame:
    """The events of launching threads that are no step and launch nothing, by the host's clock."""
    spans = _on_launching_lines(shard).join(step_annotations.annotations(shard), on="event_id", how="anti")
    return intervals.covered(spans, host_events.calls(shard), "line").filter(covered_ps=0).drop("covered_ps")


def _whole_gaps(shard: Shard) -> pl.DataFrame:
    """Each gap between programs, up to any barrier, with the `cause` and `name` of its longest part."""
    length, cause = _END - _START, pl.col("cause")
    stretches = (
        between_programs(shard)
        .filter(~pl.col("is_barrier"))
        .group_by("gap")
        .agg(
            pl.col("device_key", "start_ps", "shift").first(),
            _END.last(),
            cause.get(length.arg_max()),
            name=pl.col("subject").get(length.arg_max()),
            has_host_cause=cause.is_in(_HOST_CAUSES).any() | (cause == "unknown").all(),
            unknown_ps=length.filter(cause == "unknown").sum(),
        )
    )
    return devices.described(shard, stretches.sort("device_key", "start_ps"), "host_key")


def _host_sets_pace() -> pl.Expr:
    """Whether gaps are long and end far more evenly than they last, as if the host kept its own pace."""

    def spread(times: pl.Expr) -> pl.Expr:
        return (times - times.median()).abs().median().over("device_key", "cause")

    length, period = _END - _START, _END.diff()
    is_long = (10 * length.median() > period.median()).over("device_key", "cause")
    return (is_long & (2 * spread(period) < spread(length))).fill_null(False)


def gaps(shard: Shard) -> pl.DataFrame:
    """The gaps that ended when the host launched a program, with their main `cause` and its `name`.

    A gap `is_sync` if the host had waited for the program before it, and `shows_wait` if an event says so.
    """

    def touches(windows: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
        return intervals.covered(windows, events, "host_key")["covered_ps"] > 0

    stretches = _whole_gaps(shard)
    on_host = stretches.select("host_key", pl.col(_SPAN) + pl.col("shift"))
    just_before = on_host.with_columns(end_ps=_START, start_ps=_START - 1)
    call_starts = host_events.calls(shard).select("host_key", "start_ps", end_ps=_START + 1)
    stretches = stretches.with_columns(
        shows_wait=touches(just_before, host_waits(shard)),
        shows_work=touches(just_before, host_work(shard)),
    ).filter(pl.col("has_host_cause") | touches(on_host, call_starts))
    # A program that was launched before its gap began did not wait for the host.
    starts = launches(shard).with_columns(end_ps=_START)
    in_gaps = intervals.containing(starts, stretches.with_columns(_END + 1), "device_key")
    queued = in_gaps.filter(pl.col("launch_ps") < pl.col("start_ps_right"))
    stretches = stretches.join(queued, on="gap", how="anti", maintain_order="left")
    return stretches.with_columns(is_sync=pl.col("shows_wait") | ~(pl.col("shows_work") | _host_sets_pace()))
