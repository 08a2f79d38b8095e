"""Late devices and skewed clocks, on planted truths."""

import numpy as np
import polars as pl
import pytest

import xprof_frames as xf
from tests.answers.test_communication import spelled
from tests.answers.test_meetings import PAIRS, read
from tests.spaces import (
    event,
    lookup,
    op,
    profile,
    real,
    rows,
    shared,
    space,
    synthetic,
    tpu,
)
from tools import training_loop
from tools.synthetic_communication import Loop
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


def test_one_late_step_is_no_lost_share():
    chips = [tpu(op("a", 0, 10), number=c, lines={"Steps": [event("0", 0, 50 + 900 * c)]}) for c in range(2)]
    assert rows(profile(*chips).stragglers().head(1), "times_last", "verdict", "lost_share") == [
        (1, "too few to tell", None)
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


def named(found, by="device"):
    return sorted(rows(found.stragglers(by).filter("is_straggler"), "host", "device"))


def test_devices_are_compared_within_their_group():
    """The second group runs later than the first, and waits for nobody in it."""
    found = read(PAIRS, late={1: 100, 2: 700, 3: 700})
    assert rows(found.stragglers().filter(times_last=12), "device", "mean_late_ps") == [("GPU:1", 100 * US)]
    assert named(found) == [("host0", "GPU:1")]


@pytest.mark.parametrize("members", [((0, 1, 2, 3),), PAIRS])
def test_a_barrier_shows_who_came_late_to_any_of_its_groups(members):
    late = read(members, is_tpu=True, has_barrier=True, late={1: 300}, jitter=1).stragglers()
    assert rows(late, "times_last", "is_straggler") == [(12, True), *[(0, False)] * 3]
    assert rows(late, "device", "mean_late_ps")[0] == ("TPU:1", pytest.approx(300 * US, abs=US))


def test_groups_with_barriers_of_their_own_are_not_compared():
    def chip(number, came, released):
        text = "%a = f32[8] all-reduce(f32[8] %x), replica_groups={{0,1},{2,3}}"
        barrier = {"XLA TraceMe": [event("barrier-cores", came, released - came)]}
        return tpu(spelled(text, "all-reduce", released, 10), number=number, lines=barrier)

    late = profile(chip(0, 0, 31), chip(1, 30, 31), chip(2, 500, 501), chip(3, 480, 501)).stragglers()
    assert lookup(late, "device", "total_late_ps") == {"TPU:0": 0, "TPU:1": 30, "TPU:2": 20, "TPU:3": 0}


def test_all_devices_of_a_late_host_are_named_but_not_the_neighbour_of_a_late_device():
    assert named(read(hosts=2, jitter=100, late={2: 400, 3: 400})) == [("host1", "GPU:0"), ("host1", "GPU:1")]
    found = read(hosts=2, jitter=100, late={3: 400})
    assert (named(found), named(found, "host")) == ([("host1", "GPU:1")], [("host1", None)])


@pytest.mark.parametrize(
    ("planted", "verdict", "is_straggler"),
    [
        ({"late": {1: 300}, "jitter": 100}, "straggler", True),
        ({"late": {1: 300}, "steps": 3}, "straggler", True),
        ({"late": {1: np.resize([900, 0, 0], 60)}, "steps": 60, "jitter": 20}, "straggler", True),
        ({"late": {0: [1400] + [0] * 11, 1: 100}, "jitter": 30}, "straggler", True),
        ({"late": {1: 100}, "jitter": 600, "steps": 900}, "straggler", True),
        ({"late": {1: 5}}, "too small to matter", False),
        ({"late": {1: [1400] + [0] * 11}, "jitter": 100}, "within chance", False),
        ({"late": {1: 300}, "steps": 2}, "too few to tell", None),
        ({"late": {1: [100, 300, 200]}, "steps": 3}, "too few to tell", None),
    ],
)
def test_verdicts(planted, verdict, is_straggler):
    found = read(**planted).stragglers().filter(device="GPU:1")
    assert rows(found, "verdict", "is_straggler") == [(verdict, is_straggler)]


def test_a_delay_that_compute_hides_does_not_matter():
    def chip(number):
        gathers = [
            op("all-gather.1", 100 * n + 30 * number, 50 - 30 * number, "all-gather") for n in range(9)
        ]
        return tpu(op("dot", 0, 900), number=number, lines={"Async XLA Ops": gathers})

    assert rows(profile(chip(0), chip(1)).stragglers(), "times_last", "is_straggler") == [
        (9, False),
        (0, False),
    ]


def test_noise_alone_seldom_names_anybody(tmp_path):
    for seed in range(60):
        (tmp_path / str(seed)).mkdir()
        (data,) = Loop(jitter=600, seed=seed, steps=20, is_tpu=True).profiles()
        (tmp_path / str(seed) / "host.xplane.pb").write_bytes(data)
    late = xf.read(tmp_path).stragglers()
    assert late["run"].n_unique() == 60 and late["is_straggler"].sum() <= 0.05 * 60


def test_the_public_case_of_a_barrier():
    late = xf.read(shared("cases/barrier_hides_straggler")).stragglers().filter(pl.col("times_last") > 0)
    assert rows(late, "device", "times_last", "mean_late_ps", "is_straggler") == [
        ("TPU:1", 3, 300 * US, True)
    ]


def test_real_tpus_come_to_the_barrier_milliseconds_apart():
    late = xf.read(real("tpu_v6e_4chips")).stragglers()
    assert lookup(late, "device", "times_last") == {"TPU:0": 1, "TPU:1": 0, "TPU:2": 2, "TPU:3": 0}
    assert late["mean_late_ps"].min() > 1000 * US and not late["is_straggler"].any()


@pytest.mark.parametrize(
    ("arguments", "late"),
    [
        ("--devices 4", []),
        ("--processes 2 --devices 2", []),
        ("--processes 2 --devices 2 --late-ms 100", ["CPU:2048", "CPU:2049"]),
    ],
)
@pytest.mark.slow
def test_a_real_loop_names_the_planted_process_and_no_other(arguments, late, tmp_path):
    training_loop.capture(tmp_path, "--width", 256, "--steps", 16, *arguments.split())
    found = xf.read(tmp_path, as_run="loop")
    assert sorted(device for _, device in named(found)) == late
    assert set(rows(found.transfers, "group", "members")) == {("{0,1,2,3}", 4)}
