"""Interval joins and algebra on any frame.

Every function takes DataFrames or LazyFrames with integer `start_ps` and `end_ps` columns (or the
ones named by `start` and `end`), in any order, and treats each group of `by` alone. All are
sort-based: none does work beyond its input and its result.

>>> spans = pl.DataFrame({"start_ps": [0, 2, 12], "end_ps": [10, 5, 15]})
>>> xf.intervals.gaps(spans).rows()
[(10, 12, 2)]
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import Array, nullable, ranges, take_frame
from xprof_frames.support.errors import UsageError, require
from xprof_frames.support.frames import having

__all__ = ["containing", "covered", "gaps", "intersect", "nest", "overlapping", "subtract", "union"]

_Frame = pl.DataFrame | pl.LazyFrame
_By = str | Sequence[str]
_KEY_TYPES = (pl.UInt32, pl.Int32, pl.Int64)


def nest(frame: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps") -> pl.DataFrame:
    """Add `depth`, `parent_row` and `self_time_ps`, keeping the rows in their order.

    Order the rows by start, longer first: a row's parent is the nearest earlier one that contains
    it, ends included. Partial overlap makes no parent. `parent_row` is a position in `frame`.

    >>> spans = pl.DataFrame({"start_ps": [0, 2, 3], "end_ps": [10, 6, 4]})
    >>> xf.intervals.nest(spans).select("depth", "parent_row", "self_time_ps").rows()
    [(0, None, 6), (1, 0, 3), (2, 1, 1)]
    """
    (spans,) = _Columns(by, start, end).place(frame)
    parents = sweep.parents(spans.starts, spans.ends)
    durations = spans.frame[end].cast(pl.Int64) - spans.frame[start].cast(pl.Int64)
    return having(
        spans.frame,
        depth=pl.Series(sweep.depths(parents)),
        parent_row=nullable(parents, parents >= 0),
        self_time_ps=pl.Series(sweep.self_times(parents, durations.to_numpy())),
    )


def containing(
    frame: _Frame, outer: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps"
) -> pl.DataFrame:
    """Join to each row the innermost row of `outer` that contains it, or nulls.

    Columns of `outer` whose names are taken get the suffix `_right`.

    >>> ops = pl.DataFrame({"start_ps": [1, 8], "end_ps": [3, 12]})
    >>> steps = pl.DataFrame({"step": [7], "start_ps": [0], "end_ps": [10]})
    >>> xf.intervals.containing(ops, steps)["step"].to_list()
    [7, None]
    """
    columns = _Columns(by, start, end)
    left, right = columns.place(frame, outer)
    rows = sweep.containers(left.starts, left.ends, right.starts, right.ends)
    return columns.beside(left.frame, take_frame(right.frame, rows))


def overlapping(
    frame: _Frame, other: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps"
) -> pl.DataFrame:
    """One row per pair that overlaps, with the shared time in `overlap_ps`.

    Intervals that only touch do not overlap. One of no length overlaps those that are under way
    or begin at its time. Columns of `other` whose names are taken get the suffix `_right`.

    >>> a = pl.DataFrame({"start_ps": [0], "end_ps": [10]})
    >>> b = pl.DataFrame({"start_ps": [8, 10], "end_ps": [12, 14]})
    >>> xf.intervals.overlapping(a, b).rows()
    [(0, 10, 8, 12, 2)]
    """
    columns = _Columns(by, start, end)
    left, right = columns.place(frame, other)
    rows, others = sweep.overlaps(left.starts, left.ends, right.starts, right.ends)
    # An instant of `frame` at the very start of another interval is missed by the half-open search.
    instants = np.flatnonzero(left.starts == left.ends)
    lasting = np.flatnonzero(right.starts < right.ends)
    if len(instants):
        ties = pl.DataFrame({"row": instants, "at": left.starts[instants]}).join(
            pl.DataFrame({"other": lasting, "at": right.starts[lasting]}), on="at"
        )
        rows, others = np.append(rows, ties["row"].to_numpy()), np.append(others, ties["other"].to_numpy())
    order = np.lexsort((others, rows))
    rows, others = rows[order], others[order]
    shared_starts = np.maximum(left.real_starts[rows], right.real_starts[others])
    shared_ends = np.minimum(left.real_ends[rows], right.real_ends[others])
    pairs = columns.beside(left.frame[rows], right.frame[others])
    return having(pairs, overlap_ps=pl.Series(shared_ends - shared_starts))


def union(frame: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps") -> pl.DataFrame:
    """The covered time, as disjoint intervals in order, with their `duration_ps`.

    >>> spans = pl.DataFrame({"start_ps": [0, 5, 12], "end_ps": [5, 8, 15]})
    >>> xf.intervals.union(spans).rows()
    [(0, 8, 8), (12, 15, 3)]
    """
    columns = _Columns(by, start, end)
    (spans,) = columns.place(frame)
    first, last = sweep.islands(spans.starts, spans.ends)
    return columns.stretches(spans.frame[[*columns.by, start]][first], spans.frame[end][last])


def gaps(
    frame: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps", neighbours: bool = False
) -> pl.DataFrame:
    """The uncovered time between each group's first and last interval.

    With `neighbours`, `row_before` and `row_after` are the positions in `frame` of the intervals
    around a gap, and one of no length splits a gap in two.

    >>> spans = pl.DataFrame({"start_ps": [0, 2, 12], "end_ps": [10, 5, 15]})
    >>> xf.intervals.gaps(spans, neighbours=True).rows()
    [(10, 12, 2, 0, 2)]
    """
    columns = _Columns(by, start, end)
    (spans,) = columns.place(frame if neighbours else union(frame, by, start=start, end=end))
    first, last = sweep.islands(spans.starts, spans.ends)
    is_inner = spans.groups[last[:-1]] == spans.groups[first[1:]]
    before, after = last[:-1][is_inner], first[1:][is_inner]
    openings = spans.frame.select(*columns.by, pl.col(end).alias(start))[before]
    between = columns.stretches(openings, spans.frame[start].gather(after))
    return between.with_columns(row_before=before, row_after=after) if neighbours else between


def covered(
    frame: _Frame, other: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps"
) -> pl.DataFrame:
    """Add `covered_ps`: how much of each row's time the intervals of `other` cover.

    >>> steps = pl.DataFrame({"start_ps": [0, 10], "end_ps": [10, 20]})
    >>> ops = pl.DataFrame({"start_ps": [2, 3, 8], "end_ps": [5, 4, 14]})
    >>> xf.intervals.covered(steps, ops)["covered_ps"].to_list()
    [5, 4]
    """
    columns = _Columns(by, start, end)
    left, right = columns.place(frame, other)
    right = right.merged()
    running = np.append(np.int64(0), np.cumsum(right.real_ends - right.real_starts))

    def until(placed: Array, real: Array) -> Array:
        """How much time `other` covers before each of these times."""
        begun = np.searchsorted(right.starts, placed, "right")
        total, inside = running[begun], np.flatnonzero(begun)
        inside = inside[placed[inside] < right.ends[begun[inside] - 1]]
        total[inside] -= right.real_ends[begun[inside] - 1] - real[inside]
        return np.asarray(total)

    lengths = until(left.ends, left.real_ends) - until(left.starts, left.real_starts)
    return having(left.frame, covered_ps=pl.Series(lengths))


def intersect(
    frame: _Frame, other: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps"
) -> pl.DataFrame:
    """The time that both frames cover.

    >>> a = pl.DataFrame({"start_ps": [0], "end_ps": [10]})
    >>> b = pl.DataFrame({"start_ps": [4, 8], "end_ps": [6, 12]})
    >>> xf.intervals.intersect(a, b).rows()
    [(4, 6, 2), (8, 10, 2)]
    """
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame  # it is read twice
    outside = subtract(frame, other, by, start=start, end=end)
    return subtract(frame, outside, by, start=start, end=end)


def subtract(
    frame: _Frame, other: _Frame, by: _By = (), *, start: str = "start_ps", end: str = "end_ps"
) -> pl.DataFrame:
    """The time that `frame` covers and `other` does not.

    >>> a = pl.DataFrame({"start_ps": [0], "end_ps": [10]})
    >>> b = pl.DataFrame({"start_ps": [4, 8], "end_ps": [6, 12]})
    >>> xf.intervals.subtract(a, b).rows()
    [(0, 4, 4), (6, 8, 2)]
    """
    columns = _Columns(by, start, end)
    left, right = (each.merged() for each in columns.place(frame, other))
    rows, holes = sweep.uncovered(left.starts, left.ends, right.starts, right.ends)
    starts, ends = left.real_starts[rows], left.real_ends[rows]
    if len(right.starts):  # Clip each row to its hole, which lies between two intervals of `other`.
        before, after = np.maximum(holes - 1, 0), np.minimum(holes, len(right.starts) - 1)
        is_cut = (holes > 0) & (right.ends[before] > left.starts[rows])
        starts = np.where(is_cut, right.real_ends[before], starts)
        is_cut = (holes == after) & (right.starts[after] < left.ends[rows])
        ends = np.where(is_cut, right.real_starts[after], ends)
    keys = left.frame[[*columns.by, start]][left.rows[rows]]
    return columns.stretches(having(keys, pl.Series(start, starts)), pl.Series(ends))


def outermost(frame: pl.DataFrame, by: _By) -> pl.DataFrame:
    """The rows that no other contains, in order. One that overlaps an earlier one starts at its end."""
    (spans,) = _Columns(by, "start_ps", "end_ps").place(frame)
    order = np.lexsort((-spans.ends, spans.starts))
    ends = spans.ends[order]
    kept = order[np.diff(np.maximum.accumulate(ends), prepend=ends[:1] - 1) > 0]
    overlaps = np.flatnonzero(spans.ends[kept[:-1]] > spans.starts[kept[1:]])
    starts = spans.real_starts[kept]
    starts[overlaps + 1] = spans.real_ends[kept[overlaps]]
    return having(frame[kept], start_ps=pl.Series(starts))


def topmost(by: str, *stacks: pl.LazyFrame) -> pl.LazyFrame:
    """Cut the first stack's time into disjoint pieces, in order. Each has the columns of every stack's first
    row that covers it, or nulls.
    """
    spans = [each.filter(pl.col("end_ps") > pl.col("start_ps")) for each in stacks]
    frames = pl.collect_all(spans, engine="in-memory")
    placed = _Columns(by, "start_ps", "end_ps").place(*frames)
    edges, firsts = np.unique(
        np.concatenate([np.append(each.starts, each.ends) for each in placed]), return_index=True
    )
    times = np.concatenate([np.append(each.real_starts, each.real_ends) for each in placed])[firsts]
    tops = []
    for each in placed:
        low, high = np.searchsorted(edges, each.starts), np.searchsorted(edges, each.ends)
        tops.append(np.full(len(edges), len(low)))
        np.minimum.at(tops[-1], ranges(low, high - low), np.repeat(np.arange(len(low)), high - low))
    pieces = np.flatnonzero(tops[0] < frames[0].height)
    columns = {"start_ps": pl.Series(times[pieces]), "end_ps": pl.Series(times[pieces + 1])}
    for frame, top in zip(frames, tops, strict=True):
        columns = take_frame(frame, np.where(top < frame.height, top, -1)[pieces]).to_dict() | columns
    return pl.DataFrame(columns).lazy()


@dataclass(frozen=True)
class _Placed:
    """A frame with its intervals as arrays.

    `starts` and `ends` lie on one axis on which no two groups touch, and serve to compare. Lengths and
    results come from `real_starts` and `real_ends`, which are the frame's own.
    """

    frame: pl.DataFrame
    groups: Array
    starts: Array
    ends: Array
    real_starts: Array
    real_ends: Array
    # Once merged, the row of the frame that opens each interval.
    rows: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def merged(self) -> "_Placed":
        """The union of the intervals, in order, without those of no length."""
        if np.all(self.ends[:-1] < self.starts[1:]) and np.all(self.starts < self.ends):
            return replace(self, rows=np.arange(len(self.starts)))
        first, last = sweep.islands(self.starts, self.ends)
        lasts = self.starts[first] < self.ends[last]
        first, last = (first, last) if lasts.all() else (first[lasts], last[lasts])
        times = self.starts[first], self.ends[last], self.real_starts[first], self.real_ends[last]
        return _Placed(self.frame, self.groups, *times, first)


class _Columns:
    """The names of the key and time columns, with the steps that all functions share."""

    def __init__(self, by: _By, start: str, end: str) -> None:
        self.by = [by] if isinstance(by, str) else list(by)
        self.start, self.end = start, end

    def place(self, *frames: _Frame) -> list[_Placed]:
        """Check the frames, and put their intervals on one axis."""
        checked = [self._checked(frame) for frame in frames]
        starts, ends = (
            [frame[name].cast(pl.Int64).to_numpy() for frame in checked] for name in (self.start, self.end)
        )
        if any((end < start).any() for start, end in zip(starts, ends, strict=True)):
            raise UsageError(f"some intervals have {self.end!r} before {self.start!r}")
        groups, cuts = self._groups(checked), np.cumsum([frame.height for frame in checked])[:-1]
        placed = [starts, ends]
        if len(groups) and groups.min() < groups.max():
            joined = (np.concatenate(each) if len(each) > 1 else each[0] for each in placed)
            placed = [np.split(each, cuts) for each in sweep.separate(groups, *joined)]
        return list(map(_Placed, checked, np.split(groups, cuts), *placed, starts, ends))

    def _groups(self, frames: Sequence[pl.DataFrame]) -> Array:
        """Per row of all frames, a number that rises with its keys."""
        if not (count := sum(frame.height for frame in frames)) or not self.by:
            return np.zeros(count, np.uint8)
        firsts = [frame[self.by[0]] for frame in frames]
        if len(self.by) == 1 and all(each.dtype in _KEY_TYPES and not each.has_nulls() for each in firsts):
            numbers = np.concatenate([each.to_numpy() for each in firsts])
            if numbers.min() >= 0 and numbers.max() < 2**20:
                return numbers  # small integers need no ranking
        keys = pl.concat((frame[self.by] for frame in frames), how="vertical_relaxed")
        runs = keys.select(pl.struct(self.by).rle_id()).to_series().to_numpy()
        heads = keys[np.flatnonzero(np.diff(runs, prepend=-1))]
        return np.take(heads.select(pl.struct(self.by).rank("dense")).to_series().to_numpy(), runs)

    def _checked(self, frame: _Frame) -> pl.DataFrame:
        frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
        for name in (*self.by, self.start, self.end):
            require("column", name, frame.columns)
        for name in (self.start, self.end):
            if frame.height and (not frame[name].dtype.is_integer() or frame[name].has_nulls()):
                raise UsageError(f"column {name!r} must hold integers and no nulls")
        return frame

    def beside(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        """Two frames side by side, with the keys once and a suffix on the right one's clashing names."""
        added, suffix = [each for each in right if each.name not in self.by], "_right"
        names = {each.name for each in added}
        clashing, taken = names & set(left.columns), {*left.columns, *names}
        while any(name + suffix in taken for name in clashing):  # the left may be an earlier result
            suffix += "_right"
        return left.hstack(
            [each.alias(each.name + suffix) if each.name in clashing else each for each in added]
        )

    def stretches(self, openings: pl.DataFrame, ends: pl.Series) -> pl.DataFrame:
        """A result from keys and starts, and their ends. Stretches of no length are dropped."""
        starts, ends = openings[self.start].cast(pl.Int64), ends.cast(pl.Int64).alias(self.end)
        spans = having(openings, starts, ends, duration_ps=ends - starts)
        return spans if (lasts := ends > starts).all() else spans.filter(lasts)
