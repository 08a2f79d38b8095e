"""What a trace lost is said to be lost, and is neither busy nor idle."""

import pytest

import xprof_frames as xf
from tests.loops import chip, loop
from tests.spaces import event, gpu, h100, profile, rows, shared, space, threads

PARTS = ["compute_ps", "exposed_collective_ps", "exposed_copy_ps", "idle_ps"]


def kinds(found):
    return found.diagnostics.filter(severity="error").collect()["kind"].to_list()


def test_dropped_buffers_are_not_idle(tmp_path):
    host = space(chip([*loop([90] * 3, 10), 800, *loop([90] * 3, 10)], dropped=[(300, 800)]))
    xf.convert(host, tmp_path)
    for found in (xf.read(host), xf.scan(tmp_path)):
        assert rows(found.idle(), "total_time_ps", "idle_time_ps", "lost_ps") == [(590, 50, 800)]
        assert rows(found.overlap(), "total_time_ps", *PARTS) == [(590, 540, 0, 0, 50)]
        assert rows(found.states.filter(state="lost"), "start_ps", "end_ps") == [(300, 1100)]
        assert found.steps()["period_ps"].to_list() == [100, 100, None, 100, 100, None]
        assert kinds(found) == ["dropped_buffers"]
        assert "INCOMPLETE: " in found.summary()
        assert "800 ps are lost" in found.summary()


def test_a_step_with_lost_time_has_no_parts_and_is_not_steady():
    found = profile(chip(loop([100, 100, 100, 100]), dropped=[(120, 50)]))
    assert rows(found.steps(), "is_steady", "lost_ps", "compute_ps")[:3] == [
        (True, 0, 100),
        (False, 50, None),
        (True, 0, 100),
    ]
    assert rows(found.idle(), "busy_time_ps", "idle_time_ps") == [(350, 0)]


@pytest.mark.parametrize("mark", [{"step_num": 0}, {}], ids=["annotations", "launches"])
@pytest.mark.parametrize(("traced", "is_lost"), [(3, True), (28, False)])
def test_a_device_trace_that_ends_early(mark, traced, is_lost):
    name = "train" if mark else "PjRtLoadedExecutable::Execute"
    host = threads([event(name, 100 * n, 95, **dict.fromkeys(mark, n)) for n in range(30)])
    found = profile(host, chip(loop([90] * traced, 10)))
    assert kinds(found) == (["partial_device_trace"] if is_lost else [])
    assert ("INCOMPLETE" in found.summary()) == is_lost


def test_a_clock_that_is_far_off_loses_nothing():
    host = threads([event("train", 100 * n, 95, step_num=n) for n in range(8)])
    assert kinds(profile(host, chip(loop([90] * 8, 10), start=5000))) == []


@pytest.mark.parametrize(
    ("case", "kind"),
    [("trace_buffers_dropped", "dropped_buffers"), ("device_trace_ends_early", "partial_device_trace")],
)
def test_the_cases(case, kind):
    found = xf.read(shared(f"cases/{case}"))
    assert kinds(found) == [kind]
    assert "INCOMPLETE" in found.summary()
    assert found.idle()["idle_share"].item() < 0.1


def test_a_real_trace_that_lacks_six_of_its_ten_steps():
    found = xf.read(h100("lm_dropped_events"))
    assert "INCOMPLETE" in found.summary()
    assert found.idle()["lost_ps"].item() == pytest.approx(6 * 25.7e9, rel=0.15)


@pytest.mark.parametrize(
    ("recorded", "host_ends_ms", "lost_ms"),
    [([0, 1, 2, 3], 50, 0), ([0, 3], 50, 20), ([0, 1], 50, 30), ([0, 1], 25, 0)],
    ids=["all there", "a hole", "the end", "still in the queue"],
)
def test_a_launch_with_no_work_is_lost_time(recorded, host_ends_ms, lost_ms):
    ms = 10**9
    calls = [event("kernel", n, 1, correlation_id=n) for n in range(4)]
    calls.append(event("cuStreamSynchronize", 10, host_ends_ms * ms - 10, correlation_id=9))
    ran = [event("kernel", 10 * n * ms, 10 * ms, correlation_id=n) for n in recorded]
    assert profile(gpu(ran), threads(calls)).idle()["lost_ps"].item() == lost_ms * ms
