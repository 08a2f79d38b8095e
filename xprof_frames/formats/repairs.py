"""Mending what would make a decoded profile's numbers wrong, with a diagnostic for each change."""

import re
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.formats import reshape
from xprof_frames.formats.space import Problem, Space
from xprof_frames.support.arrays import TIME_MAX


def repaired(space: Space) -> Space:
    return with_distinct_planes(_with_usable_times(space))


def _is_copy(space: Space, one: int, other: int) -> bool:
    """Whether two planes hold the same events on the same lines."""
    lines = [np.flatnonzero(space.lines["plane"].to_numpy() == plane) for plane in (one, other)]
    if not space.lines[lines[0]].drop("plane").equals(space.lines[lines[1]].drop("plane")):
        return False
    first, second = (space.events.at(space.rows_of(each)) for each in lines)
    names = [space.metadata["name"].gather(each.metadata) for each in (first, second)]
    return (
        len(first) > 0
        and all(map(np.array_equal, first.arrays[1:], second.arrays[1:]))
        and names[0].equals(names[1])
    )


def _run_at_once(space: Space, one: int, other: int) -> bool:
    """Whether a line of both planes is busy at the same time, which the pieces of one plane never are."""
    spans = []
    for plane in (one, other):
        rows = space.rows_of(np.flatnonzero(space.lines["plane"].to_numpy() == plane))
        lines = space.lines[space.line_of(rows)].select("id", "timestamp_ns")
        start = pl.col("timestamp_ns").cast(pl.Int128) * 1000 + pl.Series(space.events.offsets[rows])
        spans.append(
            lines.with_columns(start=start).group_by("id").agg(first=pl.min("start"), last=pl.max("start"))
        )
    both = spans[0].join(spans[1], on="id")
    return bool(
        both.filter(pl.col("first") < pl.col("last_right"), pl.col("first_right") < pl.col("last")).height
    )


def with_distinct_planes(space: Space) -> Space:
    """Drop each plane that repeats an earlier one, and renumber a device that shares its name."""
    names = space.planes["name"].to_list()
    if len(set(names)) == len(names):
        return space
    firsts: dict[str, int] = {}
    copies, problems = [], []
    for plane, name in enumerate(names):
        if not name or (first := firsts.setdefault(name, plane)) == plane:
            continue
        if _is_copy(space, first, plane):
            copies.append(plane)
            problems.append(Problem("warning", "duplicate", f"holds {name} twice; read it once"))
        elif (device := re.fullmatch(r"(/device:[GT]PU:)\d+(.*)", name)) and _run_at_once(
            space, first, plane
        ):
            free = (f"{device[1]}{number}{device[2]}" for number in range(len(names) + 1))
            names[plane] = next(each for each in free if each not in names)
            problems.append(
                Problem("warning", "duplicate", f"has two devices called {name}; one is now {names[plane]}")
            )
    planes = space.planes.with_columns(name=pl.Series(names, dtype=pl.String))
    space = replace(space, planes=planes, problems=(*space.problems, *problems))
    kept = np.setdiff1d(np.arange(len(names)), np.array(copies, np.int64))
    return (
        reshape.select(space, kept, np.arange(space.lines.height), np.arange(len(space.events)))
        if copies
        else space
    )


def _with_usable_times(space: Space) -> Space:
    """Bring times into the range in which all later arithmetic is exact."""
    events, problems = space.events, []
    # Seen as unsigned, a negative number is huge, so one pass over each column finds all trouble.
    if max(each.view(np.uint64).max(initial=0) for each in (events.durations, events.offsets)) <= TIME_MAX:
        return space
    if events.durations.min(initial=0) < 0:
        count = int((events.durations < 0).sum())
        problems.append(
            Problem("warning", "negative_duration", "events have a negative duration, read as 0", count)
        )
    extremes = events.durations.max(initial=0), events.offsets.max(initial=0), ~events.offsets.min(initial=0)
    if max(extremes) > TIME_MAX:
        count = int(((events.durations > TIME_MAX) | (np.abs(events.offsets.astype(float)) > TIME_MAX)).sum())
        problems.append(
            Problem("warning", "time_out_of_range", "events have times past 13 days, read as that", count)
        )
    if not problems:
        return space
    usable = replace(
        events, offsets=events.offsets.clip(-TIME_MAX, TIME_MAX), durations=events.durations.clip(0, TIME_MAX)
    )
    return replace(space, events=usable, problems=(*space.problems, *problems))
