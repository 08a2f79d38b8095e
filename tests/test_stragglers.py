"""Late devices and skewed clocks, on planted truths."""

import xprof_frames as xf
from tests.spaces import (
    event,
    lookup,
    op,
    profile,
    rows,
    space,
    synthetic,
    tpu,
)
from tools.synthetic_tpu import Job

US = 10**6


def test_a_late_rank_is_found_behind_a_clock_skew():
    found = synthetic(Job(hosts=3, chips=2, noise=0, late_chip={3: 80 * US}, clock_ahead={2: 900 * US}))
    late = found.stragglers()
    assert rows(late.head(1), "host", "device", "times_last", "mean_late_ps") == [
        ("host1", "TPU:1", 8, 80 * US)
    ]
    assert late["times_last"].sum() == 8
    assert lookup(late, "host", "clock_offset_ps") == {"host0": 0, "host1": 0, "host2": 900 * US}
    assert rows(found.stragglers("host").head(1), "host", "mean_late_ps") == [("host1", 80 * US)]


def test_stragglers_when_one_device_missed_the_first_collective():
    first = tpu(*(op("all-reduce", 1000 * n, 100, "all-reduce") for n in range(4)))
    second = tpu(*(op("all-reduce", 1000 * n + 30, 70, "all-reduce") for n in range(1, 4)), number=1)
    assert rows(profile(first, second).stragglers(), "device", "compared", "times_last", "mean_late_ps") == [
        ("TPU:1", 3, 3, 30),
        ("TPU:0", 3, 0, None),
    ]


def test_stragglers_by_steps():
    chips = [
        tpu(
            *(op("a", 100 * n, 10) for n in range(3)),
            number=c,
            lines={"Steps": [event(str(n), 100 * n, 50 + 9 * c) for n in range(3)]},
        )
        for c in range(2)
    ]
    assert rows(profile(*chips).stragglers().head(1), "device", "basis", "times_last", "mean_late_ps") == [
        ("TPU:1", "steps", 3, 9)
    ]


def test_clocks_are_compared_along_a_pipeline_and_within_separate_groups():
    """Nobody is late. a meets b, b meets c, and apart from those d meets e."""
    ahead, meetings = {"a": 0, "b": 10, "c": 25, "d": 100, "e": 140}, {"ab": 0, "bc": 200, "de": 400}

    def host(name):
        ops = [
            op(f"all-reduce.{pair}", 1000 * n + at + ahead[name], 50, "all-reduce")
            for n in range(3)
            for pair, at in meetings.items()
            if name in pair
        ]
        return space(tpu(*ops), hostnames=[name])

    late = xf.read(list(map(host, ahead))).stragglers()
    assert lookup(late, "host", "clock_offset_ps") == {"a": 0, "b": 10, "c": 25, "d": 0, "e": 40}
    assert late["times_last"].sum() == 0
