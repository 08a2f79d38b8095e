"""Limiting hosts to their steady steps."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from xprof_frames.core import layout
from xprof_frames.core.host import Host, Memory
from xprof_frames.core.shard import Shard, per_filter, remembered
from xprof_frames.support.arrays import Array, Rows, in_threads, run_starts, subset
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.steps.step_annotations import NO_STEP, as_step_column
from xprof_frames.tables.timeline import step_windows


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
    steps = step_windows.windows(shard).filter(~pl.col("is_helper"))
    steady = steps.filter(step_windows.IS_STEADY.all().over("host_key", "step"))
    steady = steady.select("host_key", "step", is_steady=True).unique()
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
    """Gives a shard in which these runs, or all, have only their steady steps. Derived frames are kept."""

    runs: frozenset[str] | None = None

    def __call__(self, shard: Shard) -> Shard:
        present = frozenset(host.run for host in shard.hosts)
        runs = present if self.runs is None else present & self.runs
        if not runs:
            return shard
        if _loses_no_op(shard):  # Then all that was derived still holds.
            return shard
        kept, memory = _filtered(shard, runs)
        return replace(shard, hosts=kept, is_filtered=True, filtered_memory=memory)


view = View()
