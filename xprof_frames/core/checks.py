"""What is wrong with a profile that could still be read."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import polars as pl

from xprof_frames.core import layout, stat_columns
from xprof_frames.core.cache import fact
from xprof_frames.core.host import Host
from xprof_frames.core.schema import Table, integer, text
from xprof_frames.formats.space import UNIX_TIME_NS, UNNAMED, Kind, Problem, Space
from xprof_frames.support.arrays import INT64_MAX, TIME_MAX

DIAGNOSTICS = Table(
    "diagnostics",
    "problem found",
    "run",
    "host",
    severity=text("`error`: data is missing. `warning`: numbers may be off. `info`: neither."),
    kind=text("A short, stable name for the problem."),
    file=text("The file that has it."),
    count=integer("How often it occurs."),
    message=text("What it is."),
)
_NOTED = re.compile(r"(error|warning) \((\w+)\): (.*)", re.S)


@fact
def findings(space: Space) -> list[tuple[Any, ...]]:
    """The fields of each `Problem` in a file's content."""
    reported = (
        *space.problems,
        *_capture_trouble(space),
        *_dangling_ids(space),
        *_odd_times(space),
        *_misfits(space),
    )
    return [astuple(problem) for problem in reported if problem.count]


def problems(host: Host) -> list[Problem]:
    """The problems of a host's file, and those that arose in reading it with others."""
    return [*(Problem(*row) for row in findings(host)), *host.problems]


def serious(hosts: Iterable[Host]) -> list[str]:
    """A line for each problem that makes numbers unreliable."""
    return [
        f"{host.file or host.name}: {_with_count(problem)}"
        for host in hosts
        for problem in problems(host)
        if problem.severity != "info"
    ]


def _with_count(problem: Problem) -> str:
    return f"{problem.message} ({problem.count:,})" if problem.count > 1 else problem.message


def noted(space: Space, reported: Iterable[Problem]) -> Space:
    """The Space with these problems among its errors, where a written file keeps them."""
    notes = (
        f"{each.severity} ({each.kind}): {_with_count(each)}" for each in reported if each.severity != "info"
    )
    return replace(
        space, errors=(*space.errors, *(each for each in dict.fromkeys(notes) if each not in space.errors))
    )


def _capture_trouble(space: Space) -> Iterator[Problem]:
    """What the profiler itself reported or dropped."""
    for severity, kind, texts in (
        ("warning", "capture_error", space.errors),
        ("info", "capture_warning", space.warnings),
    ):
        for message, count in Counter(texts).items():
            if noted := _NOTED.fullmatch(message):
                yield Problem(noted[1], noted[2], noted[3])
                continue
            is_loss = "drop" in message.lower()
            yield Problem("warning" if is_loss else severity, kind, f"the capture reported: {message}", count)
    for stats in (space.plane_stats, space.event_stats):
        if stat := stats.get("dropped_traces"):
            counts = stat_columns.values(stat, pl.Float64).fill_nan(0).clip(0, INT64_MAX)
            count = min(int(counts.sum()), INT64_MAX)
            yield Problem("warning", "dropped_traces", "the device dropped events; times are too low", count)
    is_only_programs = space.planes["name"].to_list() == [layout.METADATA_PLANE] and space.metadata.height
    if not len(space.events) and not is_only_programs:
        yield Problem("warning", "no_events", "the profile holds no events")


def _dangling_ids(space: Space) -> Iterator[Problem]:
    """Ids that refer to metadata which the plane does not define."""
    if space.metadata["is_missing"].any():
        count = int(space.metadata["is_missing"].to_numpy()[space.events.metadata].sum())
        yield Problem(
            "warning", "dangling_event_metadata", "events use undefined metadata ids, and have no name", count
        )
    unnamed = dangling = 0
    for stats in (space.metadata_stats, space.event_stats):
        for name, stat in stats.items():
            if name.startswith(UNNAMED):
                unnamed += len(stat.owners)
            if stat.texts.has_nulls() and Kind.REF in stat.kinds_used:
                dangling += stat.texts[stat.bits[stat.kinds == Kind.REF]].null_count()
    yield Problem(
        "info", "dangling_stat_metadata", "stats have no name, and stand only in the stats table", unnamed
    )
    yield Problem("info", "dangling_reference", "stats refer to undefined strings, and are null", dangling)


def _odd_times(space: Space) -> Iterator[Problem]:
    """Times that had to be shifted or clipped."""
    is_unix = space.lines["timestamp_ns"].to_numpy() > UNIX_TIME_NS
    yield Problem(
        "info", "unix_timestamps", "lines are in Unix time, read from the capture's start", int(is_unix.sum())
    )
    has_events = np.diff(space.line_bounds) > 0
    is_far = has_events & (np.abs(layout.line_starts_ns(space).astype(float)) > TIME_MAX / 1000)
    yield Problem(
        "warning",
        "time_out_of_range",
        "lines start over 13 days from the capture, read as that",
        int(is_far.sum()),
    )
    stat = space.event_stats.get("device_duration_ps")
    if stat and stat.kinds_used <= {Kind.INT64, Kind.UINT64} and stat.bits.max() > TIME_MAX:
        count = int((stat.bits > TIME_MAX).sum())
        yield Problem("warning", "negative_duration", "device durations are out of range, and clipped", count)


def _misfits(space: Space) -> Iterator[Problem]:
    """Values that the fixed type of a well-known stat cannot hold."""
    for stats in (space.metadata_stats, space.event_stats):
        for name in sorted(stat_columns.WELL_KNOWN.keys() & stats.keys()):
            stat, dtype = stats[name], stat_columns.WELL_KNOWN[name]
            fitting = {Kind.NONE, Kind.INT64, Kind.UINT64}
            if dtype is pl.Float64:
                fitting.add(Kind.DOUBLE)
            if dtype is not pl.String and not stat.kinds_used <= fitting:
                lost = stat_columns.values(stat, dtype).null_count() - int((stat.kinds == Kind.NONE).sum())
                yield Problem(
                    "info", "stat_type", f"values of {name!r} are not {dtype}; see the stats table", lost
                )


@fact
def total_duration(space: Space) -> float:
    """Roughly, the most that any sum of this host's times can be."""
    stat = space.event_stats.get("device_duration_ps")
    on_device = float(stat.bits.clip(0, TIME_MAX).sum(dtype=float)) if stat else 0.0
    return max(float(space.events.durations.sum(dtype=float)), on_device)
