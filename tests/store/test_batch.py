"""map_profiles, executors and the progress bar."""

import io
import multiprocessing
import os
import weakref
from concurrent.futures import ProcessPoolExecutor

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.files.test_reading import put
from tests.spaces import event, rows, space, threads
from tests.store.test_store import small
from xprof_frames.core.running import executors as workers
from xprof_frames.support import progress


def test_results_are_stacked_and_failures_listed(tmp_path):
    for number in range(4):
        put(tmp_path / f"r{number}/h.xplane.pb", small(number) if number != 2 else b"")
    frame, failures = xf.map_profiles(lambda p: {"inverse": 6 // p.op_metrics()["time_ps"].item()}, tmp_path)
    assert frame.rows() == [("r1", "h", 6), ("r3", "h", 2)]
    assert rows(failures, "run", pl.col("cause").str.head(17)) == [
        ("r0", "ZeroDivisionError"),
        ("r2", "is empty (0 bytes"),
    ]


def test_an_error_without_a_message_is_a_failure_too():
    def fail(_):
        raise xf.XprofFramesError

    assert xf.map_profiles(fail, [small()]).failures["cause"].to_list() == ["XprofFramesError"]


def test_only_a_few_profiles_are_in_memory():
    alive, most = weakref.WeakSet(), []

    def watch(found):
        alive.add(found._hosts[0])
        most.append(len(alive))
        return found.op_metrics()

    assert xf.map_profiles(watch, [small(n) for n in range(40)]).frame["host"].n_unique() == 40
    assert max(most) <= 8


def test_processes_give_what_threads_give(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert xf.map_profiles(xf.Profile.steps, spaces.SAMPLES, executor=pool).frame.equals(
            xf.read(spaces.SAMPLES).steps()
        )
        xf.convert(spaces.SAMPLES, tmp_path, executor=pool)
    spaces.assert_same(xf.scan(tmp_path), xf.read(spaces.SAMPLES), ["op_metrics"])


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_in_a_terminal_and_not_in_a_pipe(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    xf.map_profiles(xf.Profile.idle, [small(1), small(2), small(3)])
    assert stream.getvalue().endswith("] 3/3\n") if is_terminal else not stream.getvalue()


def test_ctrl_c_stops_the_rest():
    started = []

    def interrupt(_):
        started.append(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        xf.map_profiles(interrupt, [small()] * 200)
    assert len(started) < 50


def test_results_of_different_types_unite_without_loss():
    values = {
        "exact": [1, 0.5],
        "inexact": [2**62 + 1, 0.5],
        "bytes": [1, b"\xff"],
        "lists": [[1], "a"],
        "missing": [None, 3],
    }
    sources = [space(threads([event("a:A", 0, n)]), hostnames=[name]) for n, name in enumerate("xy")]
    frame, _ = xf.map_profiles(
        lambda p: {name: each[p.op_metrics()["time_ps"].item()] for name, each in values.items()}, sources
    )
    assert frame.drop("run").rows() == [
        ("x", 1.0, str(2**62 + 1), "1", "[1]", None),
        ("y", 0.5, "0.5", "ff", "a", 3),
    ]


def die_on_one_and_panic_on_two(found):
    time = found.op_metrics()["time_ps"].item()
    if time == 1:
        os._exit(1)
    if time == 2:
        raise pl.exceptions.PanicException("oh")
    return {"time": time}


def test_a_dead_worker_or_a_panic_costs_only_its_file():
    with workers.Processes(1) as pool:
        frame, failures = xf.map_profiles(die_on_one_and_panic_on_two, map(small, [0, 1, 3]), executor=pool)
    assert frame["time"].to_list() == [0, 3]
    assert failures["cause"].item().startswith("its worker process died")
    frame, failures = xf.map_profiles(die_on_one_and_panic_on_two, map(small, [2, 3]))
    assert (frame["time"].item(), failures["cause"].item()) == (3, "PanicException: oh")
