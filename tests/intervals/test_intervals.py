"""The interval module against plain loops and sets of points."""

import random

import numpy as np
import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import mostly_slow
from xprof_frames import intervals
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import number_distinct

seeds = pytest.mark.parametrize("seed", mostly_slow(range(25), quick=2))


def random_frame(choose):
    """Unsorted, and dense enough for ties, zero lengths and partial overlaps."""
    spans = [
        (
            choose.choice(["a", "b", None]),
            start := choose.randrange(-10, 40),
            start + choose.choice([0, 1, 2, 5, 12, 40]),
        )
        for _ in range(choose.choice([0, 1, 8, 70]))
    ]
    return pl.DataFrame(spans, {"key": pl.String, "start_ps": pl.Int64, "end_ps": pl.Int64}, orient="row")


def plain_nest(spans):
    result, stacks = [None] * len(spans), {}
    for row in sorted(range(len(spans)), key=lambda row: (spans[row][1], -spans[row][2])):
        key, start, end = spans[row]
        stack = stacks.setdefault(key, [])
        while stack and spans[stack[-1]][2] < end:
            stack.pop()
        result[row] = [len(stack), stack[-1] if stack else None, end - start]
        if stack:
            result[stack[-1]][2] -= end - start
        stack.append(row)
    return [(depth, parent, max(own, 0)) for depth, parent, own in result]


def points(frame):
    return {
        (key, time)
        for key, start, end in frame.select("key", "start_ps", "end_ps").rows()
        for time in range(start, end)
    }


@seeds
def test_nest_equals_a_stack(seed):
    frame = random_frame(random.Random(seed))
    assert intervals.nest(frame.lazy(), "key").select(
        "depth", "parent_row", "self_time_ps"
    ).rows() == plain_nest(frame.rows())


@seeds
def test_algebra_equals_sets_of_points(seed):
    choose = random.Random(seed)
    left, right = random_frame(choose), random_frame(choose)
    hull = (
        left.filter(pl.col("start_ps") < pl.col("end_ps"))
        .group_by("key")
        .agg(pl.col("start_ps").min(), pl.col("end_ps").max())
    )
    for result, expected in [
        (intervals.union(left, "key"), points(left)),
        (intervals.gaps(left, "key"), points(hull) - points(left)),
        (intervals.intersect(left, right, "key"), points(left) & points(right)),
        (intervals.subtract(left, right, "key"), points(left) - points(right)),
    ]:
        assert points(result) == expected
        assert result["duration_ps"].sum() == len(expected)
        assert result.height == sum((key, time - 1) not in expected for key, time in expected)


@seeds
def test_covered_counts_shared_points(seed):
    choose = random.Random(seed)
    left, right = random_frame(choose), random_frame(choose)
    taken = points(right)
    assert intervals.covered(left, right, "key").rows() == [
        (key, start, end, sum((key, time) in taken for time in range(start, end)))
        for key, start, end in left.rows()
    ]


@seeds
def test_gaps_lie_between_their_neighbours(seed):
    frame = random_frame(random.Random(seed))
    spans, expected = frame.rows(), set()
    for key, start, _ in spans:
        earlier_ends = [end for other, begin, end in spans if other == key and begin < start]
        if earlier_ends and max(earlier_ends) < start:
            expected.add((key, max(earlier_ends), start, start - max(earlier_ends)))
    found = intervals.gaps(frame, "key", neighbours=True).rows()
    assert len(found) == len(expected) and {gap[:4] for gap in found} == expected
    for key, start, end, _, before, after in found:
        assert (spans[before][0], spans[before][2]) == (key, start)
        assert spans[after][:2] == (key, end)


def test_an_instant_splits_a_gap_only_with_neighbours():
    frame = pl.DataFrame({"start_ps": [9, 0, 5], "end_ps": [12, 2, 5]})
    assert intervals.gaps(frame).rows() == [(2, 9, 7)]
    assert intervals.gaps(frame, neighbours=True).rows() == [(2, 5, 3, 1, 2), (5, 9, 4, 2, 0)]


@seeds
def test_joins_equal_nested_loops(seed):
    choose = random.Random(seed)
    left, right = random_frame(choose).with_row_index("row"), random_frame(choose).with_row_index("other")
    pairs = [(a, b) for a in left.rows() for b in right.rows() if a[1] == b[1]]

    def innermost(a):
        outer = [b for each, b in pairs if each == a and b[2] <= a[2] and a[3] <= b[3]]
        return max(outer, key=lambda b: (b[2], -b[3], b[0]))[0] if outer else None

    assert intervals.containing(left, right, "key")["other"].to_list() == list(map(innermost, left.rows()))
    expected = [
        (a[0], b[0], min(a[3], b[3]) - max(a[2], b[2]))
        for a, b in pairs
        if a[2] <= b[2] < a[3] or b[2] <= a[2] < b[3]
    ]
    assert intervals.overlapping(left, right, "key").select("row", "other", "overlap_ps").rows() == expected


@seeds
def test_lanes_leave_no_partial_overlap(seed):
    spans = random_frame(random.Random(seed)).sort("start_ps", -pl.col("end_ps"))
    starts, ends = spans["start_ps"].to_numpy(), spans["end_ps"].to_numpy()
    placed = list(zip(sweep.lanes(starts, ends), starts, ends, strict=True))
    assert not [(a, b) for a in placed for b in placed if a[0] == b[0] and a[1] < b[1] < a[2] < b[2]]


def test_lanes_are_few_away_from_a_burst_and_what_nests_stays():
    burst = [(n, 10 + n) for n in range(5)]
    chain = [(100 + 10 * n, 111 + 10 * n) for n in range(5)]  # kernels that start before the last has ended
    annotated = [(200, 202), (201, 220), (205, 210), (206, 207)]
    starts, ends = np.array(burst + chain + annotated).T
    assert sweep.lanes(starts, ends).tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 1, 2, 0, 1, 0, 0]


@seeds
def test_number_distinct_equals_sorting(seed):
    random = np.random.default_rng(seed)
    columns = [
        random.choice(np.array(values, dtype), 200)
        for values, dtype in [
            ([0, 2**64 - 1, 5], np.uint64),
            ([2**64 - 1, 2**64 - 3], np.uint64),
            ([-(2**63), 7], np.int64),
            (range(seed + 1), np.uint8),
        ]
    ]
    keys = list(zip(*(column.tolist() for column in columns), strict=True))
    distinct = sorted(set(keys))
    numbers, first = number_distinct(*columns)
    assert (numbers.tolist(), first.tolist()) == (
        list(map(distinct.index, keys)),
        list(map(keys.index, distinct)),
    )


def test_a_chain_100000_deep_and_a_million_identical_intervals():
    depth = np.arange(100_000)
    chain = pl.DataFrame(
        {
            "start_ps": np.append(depth, 10**6 - depth),
            "end_ps": np.append(10**6 + 1 - depth, 10**6 + 1 - depth),
        }
    )
    nested = intervals.nest(chain)
    assert nested["depth"].to_list() == [*depth, *(depth + 1)]
    same = intervals.nest(pl.DataFrame({"start_ps": np.zeros(10**6, int), "end_ps": 5}))
    assert (same["depth"].max(), same["self_time_ps"].sum()) == (10**6 - 1, 5)


def test_groups_with_times_that_span_64_bits():
    frame = pl.DataFrame(
        {"key": [1, 1, 2, 2], "a": [-(2**62), 0, -(2**62), 2**62], "b": [2**61, 5, 0, 2**62 + 1]}
    )
    assert intervals.nest(frame, "key", start="a", end="b")["parent_row"].to_list() == [None, 0, None, None]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"begin": [1], "end_ps": [2]}, "unknown column 'start_ps'"),
        ({"start_ps": [1.5], "end_ps": [2]}, "integers"),
        ({"start_ps": [1, None], "end_ps": [2, 3]}, "no nulls"),
        ({"start_ps": [3], "end_ps": [2]}, "before"),
    ],
)
def test_bad_frames(columns, message):
    with pytest.raises(xf.UsageError, match=message):
        intervals.union(pl.DataFrame(columns))


def test_a_result_can_be_joined_again():
    inner, middle, outer = (pl.DataFrame({"start_ps": [5 - n], "end_ps": [6 + n]}) for n in range(3))
    found = intervals.containing(intervals.containing(inner, middle), outer)
    assert found.select("start_ps", "start_ps_right", "start_ps_right_right").row(0) == (5, 4, 3)
