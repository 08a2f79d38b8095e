"""The steps that a host's code annotated, and the events that each led to."""

import numpy as np
import polars as pl

from xprof_frames import intervals
from xprof_frames.core import event_data, layout, links
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import Array, nullable
from xprof_frames.support.frames import having
from xprof_frames.tables.host import launches, module_runs

NO_STEP = -(2**63)
# The stats that make a host event a step marker, best first. `_r` marks the root of some work.
_MARKER_STATS = ("step_num", "step_name", "_r")


def as_step_column(steps: Array) -> pl.Series:
    """An array of steps as a `step` column, with null for `NO_STEP`."""
    return nullable(steps, steps != NO_STEP).alias("step")


def steps_at(times: pl.DataFrame, windows: pl.DataFrame, *by: str) -> pl.Series:
    """The `step` of the window in which each `start_ps` lies, among those with its values of `by`."""
    instants = times.select(*by, "start_ps", end_ps=pl.col("start_ps") + 1)
    return intervals.containing(instants, windows.select(*by, "start_ps", "end_ps", "step"), by)["step"]


def with_labels(shard: Shard, markers: pl.DataFrame) -> pl.DataFrame:
    """Add each marker's `step_num` and `label`, which falls back on a number in its name or its group id."""
    rows = markers["event_id"].to_numpy()
    names = event_data.stat(shard, "step_name", rows).fill_null(event_data.names(shard, rows))
    in_name = names.str.extract(r"(?:^|\s)(\d+)$").cast(pl.Int64, strict=False)
    return markers.with_columns(event_data.stat(shard, "step_num", rows)).with_columns(
        label=pl.coalesce("step_num", in_name, event_data.stat(shard, "group_id", rows))
    )


def numbered(markers: pl.DataFrame, by: str) -> pl.DataFrame:
    """Add `step` to markers: their label if those are distinct within `by`, and else their position.

    `is_counted` says that the steps only count from the capture's start, and are not the program's numbers.
    """
    is_distinct = (pl.col("label").drop_nulls().n_unique() == pl.len()).over(by)
    return markers.sort("start_ps", "event_id").with_columns(
        step=pl.when(is_distinct).then("label").otherwise(pl.int_range(pl.len()).over(by)),
        is_counted=~is_distinct | (pl.col("step_num").has_nulls() & (pl.col("label").min() == 0)).over(by),
    )


@remembered
def annotations(shard: Shard) -> pl.DataFrame:
    """Each host's step markers, with their `step`, by start.

    Of the events with the host's best marker stat, these are the outermost of the name that covers most time.
    """
    candidates = [event_data.on_threads(shard, name) for name in _MARKER_STATS]
    rows = np.concatenate(candidates)
    markers = (
        with_labels(shard, event_data.spans(shard, rows))
        .with_columns(
            name=event_data.stored_names(shard, rows).str.replace(r"\s*\d+$", ""),
            line=shard.space.line_of(rows),
            stat_rank=np.repeat(range(len(candidates)), [len(each) for each in candidates]),
        )
        .filter(pl.col("stat_rank") == pl.col("stat_rank").min().over("host_key"))
        .with_columns(time=(pl.col("end_ps") - pl.col("start_ps")).sum().over("host_key", "name"))
        .filter(pl.col("name").eq_missing(pl.col("name").sort_by("time", "name").last().over("host_key")))
    )
    outermost = intervals.nest(markers, "line").filter(depth=0).sort("start_ps")
    # Threads that each drive a device mark the same steps, while a pool's threads take turns.
    start, end, label = pl.col("start_ps"), pl.col("end_ps"), pl.col("label")
    overlaps = (start < end.cum_max().shift()).mean() > 1 / 3
    repeats = label.is_duplicated().filter(label.is_not_null()).mean() > 1 / 2
    first, last = start.min().over("line"), end.max().over("line")
    outermost = outermost.with_columns(first=first, last=last)
    are_peers = (overlaps | (repeats & (pl.max("first") < pl.min("last")))).fill_null(False).over("host_key")
    loop = pl.when(are_peers).then("line").otherwise(pl.min("line").over("host_key"))
    outermost = numbered(outermost.with_columns(loop=loop), "loop")
    return outermost.select("host_key", "event_id", "line", "start_ps", "end_ps", "step", "is_counted")


@remembered
def host_steps(shard: Shard) -> pl.DataFrame:
    """The annotations with a row per host and step, which spans those of all threads."""
    spans = pl.min("start_ps"), pl.max("end_ps"), pl.col("event_id", "is_counted").first()
    return annotations(shard).group_by("host_key", "step", maintain_order=True).agg(spans)


def _of_runs(shard: Shard, markers: pl.DataFrame) -> pl.DataFrame:
    """The events of the runs that no link leads to, with the `step` of the annotation around their launch.

    On a CPU that runs ahead, each run is started by the one before, so its links lead to an earlier step.
    Without a launch, a run has the step that it lies in, unless some run of its host outlasts a step.
    """
    runs = launches.launches(shard).filter(
        pl.col("shares_host_clock") | pl.col("paired_by").eq_missing("order")
    )
    if not runs.height:
        return pl.DataFrame(schema={"event_id": pl.Int64, "step": pl.Int64, "events": pl.Int64})
    origins = runs["call_event_id"].fill_null(runs["launch_event_id"])
    lines = shard.space.line_of(origins.fill_null(0).to_numpy())
    launched = runs.select(line=lines, start_ps=pl.coalesce("call_start_ps", "launch_ps", "start_ps"))
    edges = (runs.with_columns(start_ps=each) for each in (pl.col("start_ps"), pl.col("end_ps") - 1))
    first, last = (steps_at(each, markers, "host_key") for each in edges)
    are_paired = (pl.col("paired_by").is_not_null().mean() >= 0.5).over("host_key")
    step = (
        pl.when(are_paired)
        .then(pl.when(pl.col("paired_by").is_not_null()).then("launched"))
        .when(pl.col("fits").all().over("host_key"))
        .then("first")
    )
    runs = having(
        runs, launched=steps_at(launched, markers, "line"), first=first, fits=first.eq_missing(last)
    )
    runs = runs.with_columns(step=step)
    # The runtime's own events of a run have its id too.
    rows = event_data.on_threads(shard, "run_id")
    named = having(
        event_data.spans(shard, rows),
        execution=event_data.stat(shard, "run_id", rows).reinterpret(signed=True),
    )
    parts = [
        named.join(runs.filter("shares_host_clock"), on=["host_key", "execution"]).with_columns(
            events=pl.lit(1, pl.Int64)
        ),
        module_runs.module_events(shard).join(runs, on=module_runs.RUN_KEY, nulls_equal=True),
    ]
    return pl.concat(each[["event_id", "step", "events"]] for each in parts)


def annotated_steps(shard: Shard) -> Array:
    """A new array with, per event, the step of the annotation that led to it, or `NO_STEP`."""
    markers, steps = annotations(shard), np.full(len(shard.space.events), NO_STEP)
    if not markers.height:
        return steps
    known = pl.concat([_of_runs(shard, markers), markers[["event_id", "step"]]], how="diagonal")
    rows = module_runs.mark(steps, known, known["step"].fill_null(NO_STEP))
    links.hand_down(shard, steps, rows)
    # An op on the host that no link leads to, as of TensorFlow's thread pool, has the step that it lies in.
    ops = np.concatenate([each.host_events(shard) for each in layout.backends(shard)])
    if len(ops := ops[(steps[ops] == NO_STEP) & ~np.isin(ops, rows)]):
        steps[ops] = steps_at(event_data.spans(shard, ops), markers, "host_key").fill_null(NO_STEP)
    return steps
