"""The steps that a host's code annotated, and the events that each led to."""

import numpy as np
import polars as pl

from xprof_frames import intervals
from xprof_frames.core import event_data, links
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import Array, nullable
from xprof_frames.tables.host import call_order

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


def _of_launched_runs(shard: Shard, markers: pl.DataFrame) -> pl.DataFrame:
    """The host events of each run id that an annotated thread launched, with the step of that launch.

    Where JAX runs ahead, each execution is started by the one that it waited for. So the links of all
    lead to the first annotation, and only the run id tells the truth.
    """
    rows, run = event_data.on_threads(shard, "run_id"), ["host_key", "run_id"]
    named = event_data.spans(shard, rows).with_columns(
        event_data.stat(shard, "run_id", rows), line=shard.space.line_of(rows)
    )
    launches = named.filter(pl.col("line").is_in(markers["line"].implode()))
    steps = (
        launches.with_columns(steps_at(launches, markers, "line"))
        .unique([*run, "step"])
        .filter(pl.len().over(run) == 1)
    )
    return named.join(steps.select(*run, "step"), on=run)


def _chained_hosts(markers: pl.DataFrame, ops: pl.DataFrame) -> pl.Series:
    """The hosts whose links lead to earlier annotations than they should.

    The sign is a step with no op, while ops of the step before still start after its annotation has ended.
    """
    latest = ops.group_by("host_key", "step").agg(latest=pl.col("start_ps").max())
    joined = markers.join(latest, on=["host_key", "step"], how="left", maintain_order="left")
    overrun = pl.col("latest").is_null() & (pl.col("latest").shift().over("host_key") > pl.col("end_ps"))
    return joined.filter(overrun)["host_key"]


def _hosts_running_ahead(ops: pl.DataFrame) -> pl.Series:
    """The hosts with no links, as in a JSON trace, on which a program's run outlasts its annotation."""
    runs = ops.filter(~pl.col("is_linked").any().over("host_key"), pl.col("run_id").is_not_null())
    steps = runs.group_by("host_key", "run_id").agg(steps=pl.col("step").n_unique())
    return steps.filter(pl.col("steps") > 1)["host_key"]


def _mark_by_calls(shard: Shard, steps: Array, markers: pl.DataFrame, ops: pl.DataFrame) -> pl.Series:
    """Give ops the step of the call that launched them, and return their ids.

    A call on a thread with no annotations, such as a loader's, tells nothing.
    """
    pairs = call_order.calls_of(shard, ops)
    pairs = pairs.filter(pl.col("call_line").is_in(markers["line"].implode()).fill_null(True))
    calls = pairs["call_event_id"].cast(pl.Int64).fill_null(-1).to_numpy()
    steps[pairs["event_id"].to_numpy()] = np.where(calls < 0, NO_STEP, steps[calls])
    return pairs["event_id"]


def _mark_host_ops(shard: Shard, steps: Array, markers: pl.DataFrame, launched: pl.DataFrame) -> None:
    """Give a step to the ops on the host's own clock whose launch has no run id.

    It is that of their call, else of their link, else of their time. Where a host runs ahead, neither links
    nor time tell the truth, so there all have that of their call, or none has any.
    """
    all_ops = rows = np.concatenate([each.host_events(shard) for each in BACKENDS.values()])
    if np.isin(rows, launched["event_id"]).all():
        return
    of_runs = call_order.with_run_ids(shard, rows)
    called = _mark_by_calls(shard, steps, markers, of_runs)
    # An op with no run id of its own can still be linked to a launch that has one.
    follows_launch = np.isin(shard.host_of(rows), launched["host_key"].unique()) & (steps[rows] != NO_STEP)
    rows = rows[~follows_launch | np.isin(rows, of_runs["event_id"])]
    rows = rows[~np.isin(rows, launched["event_id"]) & ~np.isin(rows, called)]
    if not len(rows):
        return
    ops = event_data.spans(shard, rows).with_columns(is_linked=steps[rows] != NO_STEP)
    ops = ops.with_columns(step=as_step_column(steps[rows]).fill_null(steps_at(ops, markers, "host_key")))
    with_ids = ops.join(of_runs.select("event_id", "run_id"), on="event_id", how="left")
    ahead = _hosts_running_ahead(with_ids.join(launched, on="host_key", how="anti"))
    steps[rows] = ops["step"].fill_null(NO_STEP)
    # The few ops whose step is known on such a host must not pass for whole steps.
    untrusted = pl.concat([_chained_hosts(markers, ops), ahead])
    steps[all_ops[np.isin(shard.host_of(all_ops), untrusted)]] = NO_STEP


def annotated_steps(shard: Shard) -> Array:
    """A new array with, per event, the step of the annotation that led to it, or `NO_STEP`."""
    markers, steps = annotations(shard), np.full(len(shard.space.events), NO_STEP)
    if not markers.height:
        return steps
    launched = _of_launched_runs(shard, markers)
    known = pl.concat(each.select("event_id", "step") for each in (launched, markers))
    steps[known["event_id"].to_numpy()] = known["step"].fill_null(NO_STEP).to_numpy()
    led, causes = links.led_by(shard, known["event_id"].to_numpy())
    steps[led] = steps[causes]
    _mark_host_ops(shard, steps, markers, launched)
    return steps
