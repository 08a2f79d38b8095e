"""Mending what would make a decoded profile's numbers wrong, with a diagnostic for each change."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.formats import reshape
from xprof_frames.formats.space import Problem, Space
from xprof_frames.support.arrays import TIME_MAX

_DEVICE = r"^(/device:[GT]PU:)\d+"


def repaired(space: Space) -> Space:
    return with_distinct_planes(_with_usable_times(space))


def _lines_of(space: Space, planes: pl.DataFrame) -> pl.DataFrame:
    """The lines of these planes, each with a hash of all that it holds, and its first and last start."""
    lines = space.lines.with_row_index("line").join(planes, on="plane", maintain_order="left")
    rows = space.rows_of(lines["line"].to_numpy())
    chosen = space.events.at(rows)
    events = pl.DataFrame(
        {
            "line": space.line_of(rows).astype(np.uint32),
            "entry": space.metadata["name"].hash().gather(chosen.metadata),
            "offset": chosen.offsets,
            "duration": chosen.durations,
        }
    )
    held = events.group_by("line").agg(
        content=pl.struct("entry", "offset", "duration").hash().sum(),
        first=pl.min("offset"),
        last=pl.max("offset"),
    )
    return lines.join(held, on="line").with_columns(
        pl.col("first", "last") + pl.col("timestamp_ns").cast(pl.Int128) * 1000,
        content=pl.struct("content", "id", "name", "timestamp_ns").hash(),
    )


def with_distinct_planes(space: Space) -> Space:
    """Drop each copy of a host's or a device's plane, and renumber a device that shares its name."""
    name, plane = pl.col("name"), pl.col("plane")
    if space.planes["name"].n_unique() == space.planes.height:
        return space
    planes = space.planes.select("name", plane=pl.int_range(pl.len()))
    namesakes = planes.filter(name.is_duplicated(), name.str.contains("^/(device|host):"))
    lines = _lines_of(space, namesakes.select("plane", original=plane.min().over("name")))
    contents = lines.group_by("plane", "original").agg(pl.sum("content"))
    copies = planes.join(contents.filter(plane > plane.min().over("original", "content")), on="plane")
    # The pieces of one plane are never busy at the same time.
    at_once = lines.join(lines, left_on=["original", "id"], right_on=["plane", "id"]).filter(
        plane > pl.col("original"),
        pl.col("first") < pl.col("last_right"),
        pl.col("first_right") < pl.col("last"),
    )
    others = planes.filter(
        plane.is_in(at_once["plane"].implode()),
        ~plane.is_in(copies["plane"].implode()),
        name.str.contains(_DEVICE),
    )
    problems = [
        Problem("warning", "duplicate", f"holds {each} twice; read it once", count)
        for each, count in copies.group_by("name").len().sort("name").rows()
    ]
    names = planes["name"].to_list()
    taken, numbers = set(names), defaultdict[str, Iterator[int]](itertools.count)
    for old, row in others.rows():
        free = (re.sub(_DEVICE, rf"\g<1>{number}", old) for number in numbers[old])
        names[row] = next(each for each in free if each not in taken)
        taken.add(names[row])
        problems.append(
            Problem("warning", "duplicate", f"has two devices called {old}; one is now {names[row]}")
        )
    renamed = space.planes.with_columns(name=pl.Series(names, dtype=pl.String))
    space = replace(space, planes=renamed, problems=(*space.problems, *problems))
    if copies.is_empty():
        return space
    kept = np.delete(np.arange(len(names)), copies["plane"].to_numpy())
    return reshape.select(space, kept, np.arange(space.lines.height), np.arange(len(space.events)))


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
