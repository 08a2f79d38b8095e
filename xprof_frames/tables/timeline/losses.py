"""The spans in which a device's trace is missing. Such time is neither busy nor idle."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices, event_data, layout, roles
from xprof_frames.core.cache import figures
from xprof_frames.core.checks import DIAGNOSTICS
from xprof_frames.core.names import COPY_KERNEL, FILL_KERNEL
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.cutoffs import LATENCY_PS, REPEATS
from xprof_frames.support.frames import computed, having
from xprof_frames.support.units import time_text
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_annotations, step_marks

_DROPPED = "Trace Buffers Dropped"
_BUILDS_GRAPH = r"^(cu|cuda|hip)(Graph(Create|Add)|StreamBeginCapture)"
_MESSAGES = {
    "dropped_buffers": "a device dropped its trace buffers, and {} are lost",
    "partial_device_trace": "the device trace covers a small part of the host's work, and {} are lost",
    "launches_without_work": "the host launched work that the device's trace lacks, and {} are lost",
}
_NONE = pl.DataFrame(schema={"device_key": pl.UInt32, "start_ps": pl.Int64, "end_ps": pl.Int64})
_SPAN = _NONE.columns


def _dropped(shard: Shard) -> pl.DataFrame:
    """The spans of the events that say that a device dropped its trace buffers."""
    if _DROPPED not in shard.space.metadata["name"]:
        return _NONE
    rows = shard.space.rows_of(layout.lines_where(shard, pl.col("device").is_not_null()))
    marks = event_data.spans(shard, event_data.named(shard, rows, _DROPPED), device_clock=True)
    return having(marks, devices.keys_of(shard, marks))[_SPAN]


def _host_marks(shard: Shard) -> pl.LazyFrame:
    """What shows that a host gave its devices work: its step annotations, or else its launches."""
    columns, steps = ["host_key", "start_ps", "end_ps"], step_annotations.host_steps(shard).lazy()
    # One launch shows under several names, and on a thread per device, so only the commonest kind counts.
    launches = roles.spans(shard, "execute").lazy().join(steps, on="host_key", how="anti")
    launches = launches.with_columns(kind=pl.struct("entry", "line").rank("dense")).with_columns(
        count=pl.len().over("kind")
    )
    launches = launches.filter(
        pl.col("kind") == pl.col("kind").sort_by("count", "kind").last().over("host_key")
    )
    return pl.concat([steps.select(*columns, is_step=True), launches.select(*columns, is_step=False)])


def _most_recorded(shard: Shard, traced: pl.DataFrame) -> pl.DataFrame:
    """Per host, the most module `runs` and the most `steps` that any of its `traced` devices recorded."""
    runs = module_runs.module_runs(shard).group_by("device_key").len("runs")
    steps = step_marks.marks(shard).windows.group_by("device_key").len("steps")
    counts = pl.concat([runs, steps], how="diagonal").join(traced, on="device_key")
    return counts.group_by("host_key").agg(pl.col("runs", "steps").max())


def _uncovered(shard: Shard) -> pl.DataFrame:
    """The time before and after the devices' trace, on hosts where most marks lie outside that trace."""
    traced = devices.described(shard, ops.extents(shard), "host_key", "device", "is_helper")
    traced = traced.drop_nulls("device")
    extents = (
        traced.lazy().group_by("host_key").agg(first=pl.col("start_ps").min(), last=pl.col("end_ps").max())
    )
    is_before, is_after = pl.col("end_ps") < pl.col("first"), pl.col("start_ps") > pl.col("last")
    suspects = computed(
        _host_marks(shard)
        .join(extents, on="host_key")
        .group_by("host_key")
        .agg(
            *SPAN,
            pl.col("first", "last", "is_step").first(),
            before=is_before.sum(),
            after=is_after.sum(),
            marks=pl.len(),
        )
        .filter(2 * (pl.col("before") + pl.col("after")) >= pl.col("marks"))
    )
    if not suspects.height:  # the usual case, which then need not find the steps
        return _NONE
    # A clock that is far off also puts marks outside, but then the devices recorded about as many.
    recorded = pl.when("is_step").then("steps").otherwise("runs")
    short = suspects.join(_most_recorded(shard, traced), on="host_key")
    short = short.filter(2 * recorded <= pl.col("marks"))
    short = short.join(traced.filter(~pl.col("is_helper")).select("host_key", "device_key"), on="host_key")
    # One or two steps or launches beyond the edge of a device's trace are ordinary.
    early = short.filter(pl.col("before") >= REPEATS).with_columns(end_ps="first")
    late = short.filter(pl.col("after") >= REPEATS).with_columns(start_ps="last")
    return pl.concat([early, late]).select(_SPAN)


def _launches(shard: Shard) -> pl.DataFrame:
    """The launches of kernels and graphs in order, with the `device` and span of their work, or null."""
    rows, launch = event_data.on_threads(shard, "correlation_id"), ["host_key", "correlation_id"]
    kernels = event_data.by_launch(shard, "GPU")
    work = event_data.with_stats(shard, kernels, correlation_id=pl.UInt64)
    work = work.group_by(launch).agg(*SPAN, pl.col("device").first(), longest_ps=pl.max("longest_ps"))
    calls = event_data.spans(shard, rows).select("host_key", "event_id", launched_ps="start_ps")
    calls = event_data.with_stats(shard, calls, correlation_id=pl.UInt64, device_id=pl.Int64)
    name, has_work = pl.col("name"), pl.col("device").is_not_null()
    # Other calls of the driver have such ids too, and a kernel that is recorded into a graph does not run.
    is_kernel = has_work.any().over("host_key", "name") & ~name.str.contains(f"{COPY_KERNEL}|{FILL_KERNEL}")
    is_recorded = ~has_work & name.str.contains(_BUILDS_GRAPH).any().over(has_work.cum_sum())
    return (
        calls.with_columns(event_data.stored_names(shard, rows))
        .join(work, on=launch, how="left")
        .sort(launch)
        .filter(name.str.contains("GraphLaunch") | (is_kernel & ~is_recorded))
    )


def _unanswered(shard: Shard) -> pl.DataFrame:
    """The time in which a GPU must have run the launches that have no work after them.

    It reaches from the work of the launch before to that of the next one, or to the end of the host's trace.
    """
    if not len(layout.lines_of(shard, "GPU", "ops")) or not (calls := _launches(shard))["device"].has_nulls():
        return _NONE
    is_lost = pl.col("device").is_null()
    nearest = pl.col("device").forward_fill().backward_fill().over("host_key", "device_id")
    calls = calls.with_columns(is_lost=is_lost, device=nearest).drop_nulls("device")
    threads = event_data.extents(shard.whole, pl.col("line_kind") == "thread", layout.own_times)
    ends = threads.group_by(layout.planes(shard)["host_key"].gather(threads["plane_row"])).agg(
        last=pl.max("end_ps")
    )
    calls = calls.with_columns(devices.keys_of(shard, calls)).join(ends, on="host_key", maintain_order="left")
    resumed = pl.col("start_ps").backward_fill().over("device_key")
    spans = calls.select(
        "device_key",
        "is_lost",
        start_ps=pl.max_horizontal(
            pl.col("end_ps").cum_max().forward_fill().over("device_key"), "launched_ps"
        ),
        end_ps=resumed.fill_null(pl.col("last")),
        # A capture that stops with work in the queue lacks only the kernel that was running.
        least_ps=pl.when(resumed.is_null()).then(pl.col("longest_ps").max().over("device_key") + LATENCY_PS),
    )
    return spans.filter(
        "is_lost", pl.col("end_ps") - pl.col("start_ps") > pl.col("least_ps").fill_null(0)
    ).select(_SPAN)


@remembered
def lost(shard: Shard) -> pl.DataFrame:
    """The lost spans, which are disjoint, with their `device_key`, `duration_ps` and `kind`."""
    dropped, unanswered, uncovered = _dropped(shard), _unanswered(shard), _uncovered(shard)
    if not dropped.height + unanswered.height + uncovered.height:
        return having(_NONE, duration_ps=_NONE["end_ps"], kind=pl.Series(dtype=pl.String))
    dropped = intervals.union(dropped, "device_key")
    unanswered = intervals.subtract(unanswered, dropped, "device_key")
    uncovered = uncovered.join(unanswered, on="device_key", how="anti")
    kinds = {
        "dropped_buffers": dropped,
        "launches_without_work": unanswered,
        "partial_device_trace": intervals.subtract(uncovered, dropped, "device_key"),
    }
    return pl.concat(spans.with_columns(kind=pl.lit(kind)) for kind, spans in kinds.items())


def within(shard: Shard, windows: pl.DataFrame) -> pl.Series:
    """The lost time within each window, given by `device_key`, `start_ps` and `end_ps`."""
    if not lost(shard).height:
        return pl.Series([0]).new_from_index(0, windows.height)
    return intervals.covered(windows.select(_SPAN), lost(shard), "device_key")["covered_ps"]


@figures(**dict.fromkeys(_MESSAGES, pl.Int64))
def _most_lost(shard: Shard) -> pl.DataFrame:
    """Per host and kind of loss, the most time that one of its devices lost."""
    spans = devices.described(shard, lost(shard), "host_key").lazy()
    times = spans.group_by("host_key", "device_key", "kind").agg(pl.col("duration_ps").sum())
    most = (pl.col("duration_ps").filter(pl.col("kind") == kind).max().alias(kind) for kind in _MESSAGES)
    return computed(times.group_by("host_key").agg(most))


def longest(shard: Shard) -> pl.DataFrame:
    """Per host that lost time, the `lost_ps` of its worst device."""
    hosts = _most_lost(shard.whole).lazy().select("run", "host", lost_ps=pl.sum_horizontal(*_MESSAGES))
    return computed(hosts.filter(pl.col("lost_ps") > 0))


def problems(shard: Shard) -> pl.DataFrame:
    """A row of `diagnostics` for each host and kind of loss."""
    rows = [
        (row["run"], row["host"], "error", kind, host.file, 1, message.format(time_text(row[kind])))
        for host, row in zip(shard.hosts, _most_lost(shard.whole).iter_rows(named=True), strict=True)
        for kind, message in _MESSAGES.items()
        if row[kind] is not None
    ]
    return pl.DataFrame(rows, DIAGNOSTICS.schema, orient="row")
