"""The steady steps: as stretches of each device's time, and as a mask over events."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from xprof_frames import intervals
from xprof_frames.core import devices, layout
from xprof_frames.core.host import Host, Memory
from xprof_frames.core.shard import Shard, per_filter, remembered
from xprof_frames.support.arrays import Array, Rows, in_threads, run_starts, subset
from xprof_frames.support.frames import computed
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.steps.step_annotations import NO_STEP, as_step_column
from xprof_frames.tables.timeline import states, step_windows


def on_all_cores(steps: pl.DataFrame) -> pl.DataFrame:
    """The steps that are steady on all main cores of their host."""
    is_steady = (step_windows.IS_STEADY | pl.col("is_helper")).all().over("run", "host", "step")
    return steps.filter(is_steady, ~pl.col("is_helper"))


@per_filter
def periods(shard: Shard, runs: frozenset[str]) -> pl.DataFrame:
    """Each device's time in the steady steps of these runs, with their gaps, and all of it in other runs.

    A device with no steps takes the time from its host's first steady step to the end of the last.
    """
    spans = states.spans(shard)
    if not runs:
        return spans
    end = pl.col("start_ps") + pl.coalesce("period_ps", "duration_ps")
    steps = on_all_cores(step_windows.windows(shard)).with_columns(end_ps=end).lazy()
    cores, is_looping = devices.labelled(shard, spans).lazy(), pl.col("run").is_in(runs)
    stepless = cores.join(steps, on="device_key", how="anti").select("run", "host_key", "device_key")
    parts = [
        cores.filter(~is_looping),
        steps.filter(is_looping),
        stepless.filter(is_looping).join(steps.group_by("host_key").agg(SPAN), on="host_key"),
    ]
    own = computed(pl.concat(each.select("device_key", "start_ps", "end_ps") for each in parts))
    return intervals.intersect(own, spans, "device_key")


def _runs(shard: Shard, rows: Rows) -> pl.DataFrame:
    """Consecutive events of one line and step: their `line`, `step`, span and number of `events`."""
    space, steps = shard.space, step_marks.marks(shard).steps[rows]
    first = np.union1d(run_starts(steps), layout.line_runs(space, rows)[0])
    starts, durations = layout.own_times(shard, rows)
    return pl.DataFrame(
        {
            "line": space.line_of(subset(rows, first)),
            "step": as_step_column(steps[first]),
            "start_ps": np.minimum.reduceat(starts, first),
            "end_ps": np.maximum.reduceat(starts + durations, first),
            "events": np.diff(first, append=len(steps)),
        }
    )


@remembered
def _is_steady(shard: Shard) -> Array:
    """Per event, whether its step is steady on all of its host's devices, or it lies among such steps."""
    steady = on_all_cores(step_windows.windows(shard)).select("host_key", "step", is_steady=True).unique()
    lines = layout.lines(shard).select("host_key", "plane_row")
    if not (batches := shard.space.batches(np.arange(lines.height))):
        return np.empty(0, bool)
    runs = pl.concat(in_threads(partial(_runs, shard), batches))
    runs = runs.hstack(lines[runs["line"]]).join(
        steady, on=["host_key", "step"], how="left", maintain_order="left"
    )
    result = np.repeat(runs["is_steady"].fill_null(False).to_numpy(), runs["events"].to_numpy())

    # An event of no step counts if it overlaps the steady steps of its own plane, since clocks differ.
    # Where the plane has none, the steps of its whole host stand in.
    spans = runs.filter("is_steady").group_by("plane_row").agg(SPAN)
    spans = (
        layout.planes(shard)
        .select("plane_row", "host_key")
        .join(spans, on="plane_row", how="left", maintain_order="left")
        .select(pl.coalesce(span.meta.output_name(), span.over("host_key")) for span in SPAN)
    )
    loose = np.flatnonzero(step_marks.marks(shard).steps == NO_STEP)
    spans = spans[lines["plane_row"].gather(shard.space.line_of(loose))]
    starts, durations = map(pl.Series, layout.own_times(shard, loose))
    result[loose] = ((starts < spans["end_ps"]) & (starts + durations > spans["start_ps"])).fill_null(False)
    return result


def hosts(shard: Shard) -> list[Host]:
    """The shard's hosts, filtered to their steady steps."""
    kept = _is_steady(shard) if shard.kept is None else _is_steady(shard) & shard.kept
    return [
        replace(host, kept=mask)
        for host, mask in zip(shard.hosts, np.split(kept, shard.event_bounds[1:]), strict=False)
    ]


@per_filter
def _filtered(shard: Shard, runs: frozenset[str]) -> tuple[tuple[Host, ...], Memory]:
    pairs = zip(shard.hosts, hosts(shard), strict=True)
    return tuple(steady if host.run in runs else host for host, steady in pairs), Memory()


@remembered
def _loses_no_op(shard: Shard) -> bool:
    if not step_windows.windows(shard)["is_steady"].all():
        return False
    return bool(_is_steady(shard)[ops.ops_of(shard, "main").executions["event_id"].to_numpy()].all())


@dataclass(frozen=True)
class View:
    """Gives a shard whose sums over events count, of these runs, only the steady steps."""

    runs: frozenset[str]

    def __call__(self, shard: Shard) -> Shard:
        runs = self.runs.intersection(host.run for host in shard.hosts)
        if not runs or _loses_no_op(shard):
            return shard
        kept, memory = _filtered(shard, runs)
        return replace(shard, hosts=kept, is_filtered=True, filtered_memory=memory)
