"""Finding the steps of each device, and the step of each event.

A device's steps come from the first of these that it has: a Steps line, host annotations that its work is
linked to, the pattern of its programs, or the loop within its only program.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from xprof_frames.core import devices, event_data, layout
from xprof_frames.core.cache import figures
from xprof_frames.core.shard import Shard, across_run, remembered
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import Array, Rows, bins, in_threads, row_count, row_numbers
from xprof_frames.support.frames import computed
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.host.module_runs import RUN_KEY, SPAN
from xprof_frames.tables.steps import loops, step_annotations, step_numbers, while_loops
from xprof_frames.tables.steps.step_annotations import NO_STEP, annotations, as_step_column, steps_at

_STEP = ["device_key", "step"]
_WINDOW = [*_STEP, "source", "start_ps", "end_ps", "event_id", "is_counted", "host_time_ps"]
_WHOLE_STEP = (*SPAN, pl.col("event_id").min(), pl.col("is_counted").first())


class Marks(NamedTuple):
    """The steps of a shard.

    `windows` has a row per device and step, with the columns of `_WINDOW`. Its event is one that marks the
    step, and `host_time_ps` is the part of an annotation that lies before and after the device's work.
    `steps` has the step of each event, or `NO_STEP`.
    """

    windows: pl.DataFrame
    steps: Array


def _step_lines(shard: Shard) -> pl.DataFrame:
    """The events on the devices' Steps lines, with their `step`."""
    is_steps = (pl.col("line_kind") == "steps") | (pl.col("line_id") == layout.FIRST_DERIVED_LINE)
    rows = shard.space.rows_of(layout.lines_where(shard, is_steps & pl.col("device").is_not_null()))
    marked = step_annotations.with_labels(shard, event_data.spans(shard, rows))
    return step_annotations.numbered(marked.with_columns(devices.keys_of(shard, marked)), "plane_row")


def _on_other_devices(frame: pl.DataFrame, taken: pl.DataFrame) -> pl.DataFrame:
    if not frame.height or not taken.height:
        return frame
    return frame.filter(~pl.col("device_key").is_in(pl.lit(taken["device_key"]).unique().implode()))


def _of_whole_steps(marked: pl.DataFrame, runs: pl.DataFrame, markers: pl.DataFrame) -> pl.DataFrame:
    """The devices whose Steps line is trusted. A TPU's can have an event for each run of any program."""
    counts = runs.lazy().group_by("device_key").agg(runs=pl.len(), programs=pl.col("program_id").n_unique())
    lines = marked.lazy().group_by("device_key", "host_key").len().join(counts, on="device_key", how="left")
    annotated = markers.lazy().group_by("host_key").agg(steps=pl.col("step").n_unique())
    may_be_finer = (pl.col("programs") > 1) | (pl.col("len") >= 2 * pl.col("steps"))
    is_per_run = (pl.col("len") >= pl.col("runs") - 1) & may_be_finer
    return computed(lines.join(annotated, on="host_key", how="left").filter(~is_per_run.fill_null(False)))


def on_lines_alone(shard: Shard) -> pl.DataFrame | None:
    """The `len` of each main core's Steps line, if those settle all steps. That needs no look at any op."""
    marked = devices.described(shard, _step_lines(shard), "is_helper").filter(~pl.col("is_helper"))
    if not marked.height or shard.is_filtered:
        return None
    runs = module_runs.module_runs(shard)
    trusted = _of_whole_steps(marked, runs, annotations(shard))
    others = _on_other_devices(
        devices.described(shard, runs, "is_helper").filter(~pl.col("is_helper")), trusted
    )
    return None if others.height else trusted


def _coarsest(marked: pl.DataFrame, *others: pl.DataFrame) -> list[pl.DataFrame]:
    """The same frames, with each device in one. A Steps line yields to steps that hold several of its own."""
    if not marked.height:
        return [marked, *others]
    counts = pl.concat(each[_STEP] for each in others).group_by("device_key").agg(pl.col("step").n_unique())
    lines = marked.group_by("device_key").len().join(counts, on="device_key")
    marked = _on_other_devices(
        marked, lines.filter(pl.col("step") > 1, 3 * pl.col("step") <= 2 * pl.col("len"))
    )
    return [marked, *(_on_other_devices(each, marked) for each in others)]


def _in_while_loops(shard: Shard, steps: pl.DataFrame, annotated: pl.DataFrame) -> pl.DataFrame:
    """The ops in the turns of a main loop, on the devices that have no annotation and at most one step."""
    runs = while_loops.lone_runs(module_runs.module_runs(shard))
    if runs.height:
        stepping = steps.filter(pl.col("step").n_unique().over("device_key") > 1)
        runs = _on_other_devices(_on_other_devices(runs, annotated), stepping)
    if not runs.height:
        return runs
    turns = devices.described(shard, while_loops.turns(shard, runs), "is_helper", "is_serial")
    return turns.filter(~pl.col("is_helper")).with_columns(source=pl.lit("while"), is_counted=True)


def _in_loops(shard: Shard, work: pl.DataFrame) -> pl.DataFrame:
    """The work that belongs to a turn of a loop, with that `step`.

    Work that names no program goes with the module run that it lies in, or else stands for itself.
    """
    runs = module_runs.module_runs(shard)
    if (
        not work.height
        or not (runs := runs.join(work, on="device_key", how="semi", maintain_order="left")).height
    ):
        return work.clear()
    keys = runs.select(*RUN_KEY, run_event="event_id")
    work = work.join(runs, on="device_key", how="semi").join(keys, on=RUN_KEY, how="left", nulls_equal=True)
    named, loose = work.drop_nulls("run_event"), work.filter(pl.col("run_event").is_null())
    loose = loose.with_columns(run_event=steps_at(loose, runs.with_columns(step="event_id"), "device_key"))
    between = loose.filter(pl.col("run_event").is_null())
    between = between.select("device_key", "event_id", "start_ps", "end_ps")
    turns = loops.steps_of(shard, pl.concat([runs, between], how="diagonal_relaxed"))
    in_turns = (
        pl.concat([named, loose])
        .drop("step")
        .with_columns(pl.coalesce("run_event", "event_id"), is_counted=True)
    )
    return in_turns.join(turns, left_on="run_event", right_on="event_id")


def _renumbered(
    shard: Shard, marked: pl.DataFrame, looped: pl.DataFrame, work: pl.DataFrame
) -> list[pl.DataFrame]:
    """`marked` and `looped`, with the step numbers that their host's devices and annotations share."""
    # A step on a Steps line is linked to the annotation that launched its longest work.
    linked = work.filter(pl.col("step") != NO_STEP).join(marked, on="device_key", how="semi")
    linked = linked.group_by("device_key", step=steps_at(linked, marked, "device_key")).agg(
        linked=pl.col("step").get((pl.col("end_ps") - pl.col("start_ps")).arg_max())
    )
    windows = pl.concat(each.group_by(_STEP).agg(_WHOLE_STEP) for each in (marked, looped))
    numbers = step_numbers.within_hosts(shard, windows.join(linked, on=_STEP, how="left"))
    return [
        each.join(numbers, on=_STEP, maintain_order="left").with_columns(
            step="number", is_counted="stays_counted"
        )
        for each in (marked, looped)
    ]


def _mark_by_time(shard: Shard, steps: Array, windows: pl.DataFrame) -> None:
    """Give each event the step of its plane's window in which it starts.

    A plane without windows follows the first plane of its chip that has some.
    """
    itself = pl.when(pl.col("plane_row").is_in(windows["plane_row"].unique().implode())).then("plane_row")
    leader = itself.fill_null(itself.min().over("host_key", "chip"))
    leaders = layout.planes(shard).select(leader).to_series()
    of_lines = leaders.gather(shard.space.lines["plane"])

    def mark(rows: Rows) -> None:
        starts = layout.own_times(shard, rows)[0]
        if (line := layout.only_line(shard.space, rows)) is None:
            times = pl.DataFrame({"start_ps": starts, "plane_row": of_lines[shard.space.line_of(rows)]})
            steps[rows] = steps_at(times, windows, "plane_row").fill_null(NO_STEP)
        else:
            # On one long line, find the step after each window's edge, and then each event's latest edge.
            own = windows.filter(plane_row=of_lines[line])
            spans = own["start_ps"].to_numpy(), own["end_ps"].to_numpy()
            edges = np.union1d(*spans)
            after = np.append(own["step"].to_numpy(), NO_STEP)[sweep.containers(edges, edges + 1, *spans)]
            steps[rows] = np.append(after, NO_STEP).take(bins(edges, starts))

    in_threads(mark, shard.space.batches(of_lines.is_not_null().arg_true().to_numpy()))


def _mark_aggregated(shard: Shard, steps: Array, marked: pl.DataFrame) -> None:
    """Give aggregated events, which have no time, the step that their `group_id` names."""
    if len(rows := np.flatnonzero(shard.space.events.aggregated)):
        keys = ["host_key", "group_id"]
        known = marked.with_columns(event_data.stat(shard, "group_id", marked["event_id"].to_numpy()))
        named = event_data.spans(shard, rows).with_columns(event_data.stat(shard, "group_id", rows))
        named = named.join(known.unique(keys, keep="last"), on=keys, how="left", maintain_order="left")
        steps[rows] = named.select(pl.coalesce("step", "group_id", NO_STEP)).to_series()


def _annotated_windows(shard: Shard, work: pl.DataFrame) -> pl.DataFrame:
    """The windows of steps that annotations led to, as XProf has them.

    A window spans the device's work. It is the annotation itself if the device shares the host's clock and
    each annotation includes its work.
    """
    markers = annotations(shard).drop("event_id").rename({"start_ps": "first", "end_ps": "last"})
    spans = work.group_by(_STEP).agg(*SPAN, pl.col("event_id").first())
    spans = devices.described(shard, spans, "host_key", "shares_host_clock")
    start, end, first, last = map(pl.col, ("start_ps", "end_ps", "first", "last"))
    includes = ((first <= start) & (end <= last)).all().over("device_key") & pl.col("shares_host_clock")
    # Where several threads mark a step, the device's own is the one that fits its work most closely.
    distance = ((start - first).abs() + (last - end).abs()).mean().over("device_key", "line")
    spans = spans.join(markers, on=["host_key", "step"]).sort(distance, "line").unique(_STEP, keep="first")
    return spans.with_columns(
        start_ps=pl.when(includes).then(first).otherwise(start),
        end_ps=pl.when(includes).then(last).otherwise(end),
        host_time_ps=pl.when(includes).then(start - first + last - end),
    )


def _on_device_clock(shard: Shard, windows: pl.DataFrame, steps: Array) -> pl.DataFrame:
    """Move the windows that come from module events onto the device's clock, which their ops use.

    A window's start moves as far as its first op does between the two clocks, and its end as far as its last.
    """
    is_serial = devices.devices(shard)["is_serial"].gather(windows["device_key"])
    needs_it = is_serial & (windows["source"] != "steps_line")
    if "device_offset_ps" not in shard.space.event_stats or not needs_it.any():
        return windows
    edges = [np.empty(0, np.int64)]  # the first and last op of each step on each line
    for rows in shard.space.batches(layout.lines_where(shard, pl.col("line_kind") == "ops")):
        changes = (steps[rows][1:] != steps[rows][:-1]) | (np.diff(shard.space.line_of(rows)) != 0)
        edges.append(row_numbers(rows)[np.append(True, changes) | np.append(changes, True)])
    rows = np.concatenate(edges)
    own, on_device = (event_data.spans(shard, rows, device_clock=each) for each in (False, True))
    leads = (
        on_device.select(
            devices.keys_of(shard, own),
            step=steps[rows],
            start_lead=pl.col("start_ps") - own["start_ps"],
            end_lead=pl.col("end_ps") - own["end_ps"],
        )
        .group_by(_STEP)
        .agg(pl.col("start_lead").first(), pl.col("end_lead").last())
    )
    moved = windows.join(leads, on=_STEP, how="left", maintain_order="left").with_columns(
        pl.col(f"{edge}_ps") + pl.when(needs_it).then(f"{edge}_lead").fill_null(0)
        for edge in ("start", "end")
    )
    return moved.select(windows.columns)


@remembered
def _of_each_host(shard: Shard) -> Marks:
    """The marks, numbered as if each host were the only one of its run."""
    steps = step_annotations.annotated_steps(shard)
    work = devices.described(shard, module_runs.module_events(shard), "is_helper", "is_serial")
    marked = _step_lines(shard)
    with_devices = pl.concat([marked["host_key"], work["host_key"].unique()]).implode()
    work = work.filter(~pl.col("is_helper"))
    work = work.with_columns(step=steps[work["event_id"].to_numpy()], is_counted=False)

    # Each device is in one of `marked`, `annotated` and `looped`, by the first source that it has.
    runs = module_runs.module_runs(shard)
    unmarked = _on_other_devices(work, _of_whole_steps(marked, runs, annotations(shard)))
    annotated = unmarked.filter(pl.col("step") != NO_STEP)
    looped = _in_loops(shard, _on_other_devices(unmarked, annotated)).with_columns(source=pl.lit("module"))
    if unmarked.height:
        marked, annotated, looped = _coarsest(marked, annotated, looped)
    if (
        turns := _in_while_loops(shard, pl.concat(each[_STEP] for each in (marked, looped)), annotated)
    ).height:
        marked, looped = (_on_other_devices(each, turns) for each in (marked, looped))
        looped = pl.concat([looped, turns], how="diagonal")
    if marked.height or looped.height:
        marked, looped = _renumbered(shard, marked, looped, work)
    module_runs.mark(steps, looped, looped["step"])

    # Only a device that runs one program at a time lets time tell the step of its other events.
    serial = (marked, annotated.filter("is_serial"), looped.filter("is_serial"))
    spans = pl.concat(each.select("plane_row", "step", "start_ps", "end_ps") for each in serial)
    _mark_by_time(shard, steps, spans)
    _mark_aggregated(shard, steps, marked)

    # A host without devices has the steps of its annotations.
    of_threads = step_annotations.host_steps(shard).filter(~pl.col("host_key").is_in(with_devices))
    of_threads = of_threads.with_columns(device=pl.lit(None, pl.String))
    on_device_clock = event_data.spans(shard, marked["event_id"].to_numpy(), device_clock=True)
    sources = [
        ("steps_line", marked.with_columns(on_device_clock.select("start_ps", "end_ps"))),
        ("annotation", of_threads.with_columns(devices.keys_of(shard, of_threads))),
        ("annotation", _annotated_windows(shard, annotated)),
    ]
    parts = [each.lazy().with_columns(source=pl.lit(name)) for name, each in sources]
    parts.append(looped.lazy().group_by(*_STEP, "source").agg(_WHOLE_STEP))
    windows = computed(pl.concat(parts, how="diagonal_relaxed").select(_WINDOW).sort(_STEP))
    return Marks(_on_device_clock(shard, windows, steps), steps)


@figures(counted_steps=pl.List(pl.Int64), step_ends_ps=pl.List(pl.Int64))
def _counted_ends(shard: Shard) -> pl.DataFrame:
    """For each host that only counts its steps, when each step ended, measured from the host's own start."""
    windows = devices.described(shard, _of_each_host(shard).windows, "host_key")
    windows = windows.with_columns(pl.col("end_ps") - shard.shifts_ps.gather(windows["host_key"]))
    ends = (
        windows.filter(pl.col("is_counted").all().over("host_key"))
        .group_by("host_key", "step")
        .agg(pl.col("end_ps").max())
    )
    return ends.sort("step").group_by("host_key").agg(counted_steps="step", step_ends_ps="end_ps")


@across_run
def _step_offsets(shards: Iterable[Shard]) -> pl.DataFrame:
    """The `offset` of the hosts that only count their steps."""
    hosts = pl.concat(_counted_ends(shard).with_columns(shift=shard.shifts_ps) for shard in shards)
    ends = hosts.drop_nulls().explode("counted_steps", "step_ends_ps")
    ends = ends.select("run", "host", step="counted_steps", end_ps=pl.col("step_ends_ps") + pl.col("shift"))
    return step_numbers.offsets(ends, "run", "host")


@remembered
def host_offsets(shard: Shard) -> pl.Series:
    """By `host_key`, what a host adds to its own step numbers to get its run's."""
    if not shard.has_peers:
        return pl.Series("offset", [0] * len(shard.hosts), pl.Int64)
    joined = shard.names.join(_step_offsets(shard), on=["run", "host"], how="left", maintain_order="left")
    return joined["offset"].fill_null(0)


@remembered
def marks(shard: Shard) -> Marks:
    """The shard's steps, by the numbers that all hosts of a run share."""
    windows, steps = _of_each_host(shard)
    offsets = host_offsets(shard)
    if not offsets.sum():
        return Marks(windows, steps)
    hosts = devices.devices(shard)["host_key"].gather(windows["device_key"])
    of_events = np.repeat(offsets.to_numpy(), np.diff(shard.event_bounds))
    moved = np.where(steps == NO_STEP, NO_STEP, steps + of_events)
    return Marks(windows.with_columns(pl.col("step") + offsets.gather(hosts)), moved)


def step_column(shard: Shard, rows: Rows | pl.Series) -> pl.Series:
    """The step of these events, or null."""
    rows = rows.to_numpy() if isinstance(rows, pl.Series) else rows
    return as_step_column(marks(shard).steps[rows] if row_count(rows) else np.empty(0, np.int64))
