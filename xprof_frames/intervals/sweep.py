"""Interval algorithms on plain arrays. Each takes a sort and a few linear passes."""

from typing import Literal

import numpy as np
import polars as pl

from xprof_frames.support.arrays import INT64_MAX, Array, bins, is_sorted, may_wrap, ranges, sort_order


def separate(groups: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """Move the groups apart on one axis, in order, so that no two of them touch.

    Order is kept within a group, and lengths are not. Everything below can then ignore groups.
    """
    if not len(groups) or groups.min() == groups.max():
        return starts, ends
    count, low = int(groups.max()) + 1, int(starts.min())
    width = int(ends.max()) - low + 2
    if count * width > INT64_MAX:
        distinct, ranks = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        starts, ends, low, width = ranks[: len(starts)], ranks[len(starts) :], 0, len(distinct) + 1
    shifts = groups.astype(np.int64) * width
    shifts -= low
    return starts + shifts, np.add(ends, shifts, out=shifts)


def nesting_order(starts: Array, ends: Array) -> Array | None:
    """The stable order by start, longer first; None if the rows are in it already."""
    ties = np.flatnonzero(starts[1:] <= starts[:-1])
    if np.all((starts[ties] == starts[ties + 1]) & (ends[ties] >= ends[ties + 1])):
        return None
    frame = pl.DataFrame({"start": starts, "end": ends})
    order = pl.arg_sort_by("start", "end", descending=[False, True], maintain_order=True)
    return frame.select(order).to_series().to_numpy().astype(np.int64)


def parents(starts: Array, ends: Array) -> Array:
    """Per row, the nearest earlier row in nesting order that contains it, or -1."""
    order = nesting_order(starts, ends)
    if order is None:
        return _sorted_parents(ends)
    in_order = _sorted_parents(ends[order])
    result = np.empty_like(in_order)
    result[order] = np.where(in_order < 0, -1, order[in_order])
    return result


def _sorted_parents(ends: Array) -> Array:
    # A row can only be a parent if it contains the very next row. The latest such row is
    # usually the parent, and a search among the earlier ones settles the rest.
    openers = np.flatnonzero(ends[:-1] >= ends[1:])
    if not len(openers):
        return np.full(len(ends), -1)
    followers = np.diff(openers, prepend=-1, append=len(ends) - 1)
    result = np.repeat(np.append(np.int64(-1), openers), followers)
    reach = np.append(ends[0], ends[openers])
    outside = np.flatnonzero(np.repeat(reach, followers) < ends)
    latest = np.searchsorted(openers, outside) - 1
    holders = last_reaching(ends[openers], latest, ends[outside])
    result[outside] = np.where(holders < 0, -1, openers[holders])
    return result


def last_reaching(values: Array, positions: Array, targets: Array) -> Array:
    """For each query, the last index up to its position whose value reaches its target, or -1."""
    result = np.full(len(positions), -1)
    if not len(values):
        return result
    queries = np.flatnonzero((positions >= 0) & (np.maximum.accumulate(values)[positions] >= targets))
    result[queries] = positions[queries]
    queries = queries[values[positions[queries]] < targets[queries]]
    if len(queries):
        result[queries] = _search_left(values, positions[queries], targets[queries])
    return result


def _search_left(values: Array, positions: Array, targets: Array) -> Array:
    # A tree of maxima, laid out as a heap. Every query climbs leftwards until a node reaches its
    # target, then descends to that node's last such leaf: 2 log n rounds, however deep the nesting.
    size = 1 << len(values).bit_length()
    tree = np.full(2 * size, -INT64_MAX - 1)
    tree[size : size + len(values)] = values
    for level in reversed(range(size.bit_length() - 1)):
        first = 1 << level
        tree[first : 2 * first] = np.maximum(
            tree[2 * first : 4 * first : 2], tree[2 * first + 1 : 4 * first : 2]
        )
    nodes = positions + size
    active = np.arange(len(nodes))
    while len(active):
        here = nodes[active]
        nodes[active] = here = (here >> (~here & 1)) - 1
        active = active[tree[here] < targets[active]]
    active = np.flatnonzero(nodes < size)
    while len(active):
        right = 2 * nodes[active] + 1
        nodes[active] = here = right - (tree[right] < targets[active])
        active = active[here < size]
    return np.asarray(nodes - size)


def self_times(parent_rows: Array, durations: Array) -> Array:
    """Each duration less those of its direct children, never below 0."""
    if not len(durations) or parent_rows.max() < 0:
        return durations
    children = np.zeros(len(durations) + 1, np.int64)  # roots add to the spare last cell
    np.add.at(children, parent_rows, durations)
    if may_wrap(durations):
        rough = np.bincount(parent_rows % len(children), durations, len(children))
        children[rough >= 2.0**63] = INT64_MAX
    result = np.subtract(durations, children[:-1], out=children[:-1])
    return np.asarray(np.maximum(result, 0, out=result))


def depths(parent_rows: Array) -> Array:
    """The number of ancestors of each row, by pointer jumping."""
    result = (parent_rows >= 0).astype(np.int64)
    above = parent_rows.copy()
    active = np.flatnonzero(result)
    while len(active):
        result[active] += result[above[active]]
        above[active] = above[above[active]]
        active = active[above[active] >= 0]
    return result


def nearest_marked(parent_rows: Array, marked: Array) -> Array:
    """Per row, itself or its nearest ancestor that is marked, or -1. Cycles give -1."""
    result = np.where(marked, np.arange(len(marked)), parent_rows)
    goes_on = np.append(~marked, False)  # the last cell stands for no row
    active = np.flatnonzero(goes_on[result])
    for _ in range(len(marked).bit_length() + 1):
        if not len(active):
            break
        result[active] = above = result[result[active]]
        active = active[goes_on[above]]
    result[active] = -1
    return result


def with_ancestors(parent_rows: Array, marked: Array) -> Array:
    """The marked rows and all their ancestors."""
    result, above = (
        np.append(marked, False),
        np.append(parent_rows, np.int64(-1)),
    )  # a spare cell above the roots
    while above.max() >= 0:
        result[above[result]] = True
        above = above[above]
    return result[:-1]


def containers(starts: Array, ends: Array, outer_starts: Array, outer_ends: Array) -> Array:
    """Per interval, the innermost outer interval that contains it, or -1."""
    order = nesting_order(outer_starts, outer_ends)
    if order is not None:
        outer_starts, outer_ends = outer_starts[order], outer_ends[order]
    holders = last_reaching(outer_ends, bins(outer_starts, starts), ends)
    return holders if order is None else np.where(holders < 0, -1, order[holders])


def overlaps(starts: Array, ends: Array, other_starts: Array, other_ends: Array) -> tuple[Array, Array]:
    """The pairs of rows that share some time, in time linear in their number."""
    rows, others = _starting_inside(starts, ends, other_starts, "left")
    more_others, more_rows = _starting_inside(other_starts, other_ends, starts, "right")
    return np.concatenate([rows, more_rows]), np.concatenate([others, more_others])


def _starting_inside(
    starts: Array, ends: Array, points: Array, side: Literal["left", "right"]
) -> tuple[Array, Array]:
    """Each interval paired with the points in it. One at its very start counts only for side `left`."""
    order = np.argsort(points, kind="stable")
    points = points[order]
    first = np.searchsorted(points, starts, side)
    counts = np.maximum(np.searchsorted(points, ends) - first, 0)
    return np.repeat(np.arange(len(starts)), counts), order[ranges(first, counts)]


def islands(starts: Array, ends: Array) -> tuple[Array, Array]:
    """For each stretch that the intervals cover without a break, the rows that open and close it."""
    if not len(starts):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    order = sort_order(starts)
    if order is not None:
        starts, ends = starts[order], ends[order]
    reach = ends if is_sorted(ends) else np.maximum.accumulate(ends)
    first = np.flatnonzero(np.append(True, starts[1:] > reach[:-1]))
    last = np.append(first[1:], len(starts)) - 1
    inner = np.flatnonzero(ends[last] < reach[last])
    last[inner] = np.searchsorted(reach, reach[last[inner]])
    return (first, last) if order is None else (order[first], order[last])


def lanes(starts: Array, ends: Array) -> Array:
    """For rows in nesting order, a lane each such that no two in a lane overlap partly.

    Lane 0 keeps what nests. The others hold the rest, side by side in as few lanes as will do.
    """
    # A row moves if, of those that start before it and end before it, the last to end does so inside it.
    by_end, result = len(ends) - 1 - np.argsort(ends[::-1], kind="stable"), np.zeros(len(ends), np.int64)
    before = last_reaching(-starts[by_end], np.arange(len(ends)) - 1, 1 - starts[by_end])
    if len(moved := np.sort(by_end[(before >= 0) & (ends[by_end][before] > starts[by_end])])):
        starts, ends, turn = starts[moved], np.maximum(ends[moved], starts[moved] + 1), np.arange(len(moved))
        by_end = np.argsort(ends, kind="stable")
        open_rows = turn + 1 - np.searchsorted(ends[by_end], starts, "right")
        # Each unbroken stretch takes only the lanes that it needs, so that most rows lie in the first few.
        firsts, stretch = np.flatnonzero(open_rows == 1), np.cumsum(open_rows == 1) - 1
        first, width = firsts[stretch], np.maximum.reduceat(open_rows, firsts)[stretch]
        # The nth row takes over the lane of the (n - width)th to end.
        is_new = turn - first < width
        result[moved] = 1 - first + nearest_marked(np.where(is_new, -1, by_end[turn - width]), is_new)
    return result


def uncovered(starts: Array, ends: Array, other_starts: Array, other_ends: Array) -> tuple[Array, Array]:
    """For two lists of disjoint intervals in order: each row, with every hole of the others that it reaches.

    Hole `n` ends where the nth of the others starts.
    """
    first = np.searchsorted(other_starts, starts, "right")
    counts = np.maximum(np.searchsorted(other_ends, ends) + 1 - first, 0)
    return np.repeat(np.arange(len(starts)), counts), ranges(first, counts)
