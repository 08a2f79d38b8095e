"""Workers that fork or die, and plans that repeat."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import polars as pl
import pytest

import xprof_frames as xf
from tests.files.test_reading import put
from tests.spaces import DATA, rows
from tests.store.test_store import small
from xprof_frames.answers.communication import meetings
from xprof_frames.core import shard
from xprof_frames.core.running import processes, runner, tasks
from xprof_frames.core.running.processes import Processes
from xprof_frames.core.running.runner import Combined, PerShard, together
from xprof_frames.files.locations import Location

SPAWN = multiprocessing.get_context("spawn")
DIED = "its worker process died, perhaps for lack of memory"


def die_on_reading(name):
    """Prepares a worker to die of one file, as it would of one too large for its memory."""
    read = Location.read
    Location.read = lambda location: os._exit(1) if name in location.path else read(location)


@pytest.fixture
def logs(tmp_path):
    for number in range(5):
        put(tmp_path / f"logs/run/h{number}.xplane.pb", small(number))
    return tmp_path / "logs"


@pytest.mark.parametrize(
    "call",
    [
        lambda logs, pool: xf.convert(logs, logs.parent / "store", executor=pool),
        lambda logs, pool: xf.map_profiles(xf.Profile.idle, logs, executor=pool),
        lambda logs, pool: xf.scan(DATA / "store_v1", executor=pool),
    ],
    ids=["convert", "map_profiles", "scan"],
)
def test_a_forking_pool_is_refused_before_any_work(call, logs):
    refusal = pytest.raises(xf.UsageError, match=r'forks.*get_context\("spawn"\)')
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, refusal:
        call(logs, pool)
    assert not (logs.parent / "store").exists()


def serve_and_die_on_h1(*connections):
    die_on_reading("h1.xplane")
    processes._serve(*connections)


@pytest.mark.slow
def test_a_file_that_breaks_a_pool_fails_alone_in_convert(logs, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_serve", serve_and_die_on_h1)
    with ProcessPoolExecutor(1, SPAWN, die_on_reading, ["h1.xplane"]) as pool:
        report = xf.convert(logs, tmp_path / "store", executor=pool)
    assert rows(report, "host", "status", "cause") == [
        (f"h{n}", "failed", DIED) if n == 1 else (f"h{n}", "converted", None) for n in range(5)
    ]


@pytest.mark.parametrize("in_order", [False, True])
def test_tasks_after_a_break_still_run(in_order):
    numbers = [1, 0, 2, 3, 0, "text", 6]
    with ProcessPoolExecutor(2, SPAWN) as pool:
        for _ in range(2):  # the second time, the pool is broken from the start
            found = list(tasks.outcomes(pool, eval, map(_dividing, numbers), 3, in_order=in_order))
            found = found if in_order else sorted(found, key=lambda each: each.position)
            assert [each.result for each in found] == [6, None, 3, 2, None, None, 1]
            assert [type(each.error).__name__ for each in found if each.error] == [
                "WorkerDiedError",
                "WorkerDiedError",
                "TypeError",
            ]


def _dividing(number):
    """As text for `eval`, so that workers need not import this module and Polars."""
    return f"6 // {number!r}" if number else "__import__('os')._exit(1)"


def test_workers_that_cannot_start_are_not_blamed_on_files(monkeypatch):
    monkeypatch.setattr(processes, "_serve", int)  # it fails on its arguments
    with Processes(2) as pool:
        found = list(tasks.outcomes(pool, abs, range(20), 8))
    assert [str(each.error)[:29] for each in found] == ["a worker process cannot start"] * 20


def test_an_error_ends_busy_workers():
    with pytest.raises(KeyError), Processes(1) as pool:
        worker = pool.submit(os.getpid).result()
        pool.submit(time.sleep, 3600)
        raise KeyError
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def names_or_death(of_shard, marker):
    """The second host kills its worker: always, or with a marker only the first time."""
    if of_shard.host.name == "h1" and not (marker and marker.exists()):
        if marker:
            marker.touch()
        os._exit(1)
    return of_shard.names


@pytest.mark.slow
def test_an_answer_outlives_a_worker_or_names_the_host_that_kills_it(logs, tmp_path, monkeypatch):
    xf.convert(logs, tmp_path / "store")
    monkeypatch.setattr(shard, "SHARD_SIZE", 1)
    with ProcessPoolExecutor(1, SPAWN) as pool:
        shards = xf.scan(tmp_path / "store", executor=pool)._shards
        found = runner.run(shards, PerShard(names_or_death, (tmp_path / "marker",)))
        assert found["host"].to_list() == [f"h{n}" for n in range(5)]
        with pytest.raises(xf.XprofFramesError, match=f"the task for run/h1 failed: {DIED}"):
            runner.run(shards, PerShard(names_or_death, (None,)))


def test_equal_combinations_run_once():
    calls = []

    def note(_, argument):
        calls.append(argument)
        return argument

    arguments = [1, 1, True, ["a"], ["a"], ["b"], pl.DataFrame({"a": [1]}), pl.DataFrame({"a": [2]})]
    plans = [Combined(note, PerShard(shard._names), each) for each in arguments]
    found = runner.run(xf.read(small())._shards, Combined(lambda *results: results, *plans))
    assert repr(list(found)) == repr(arguments)
    assert len(calls) == 6


def test_equal_combinations_do_not_share_an_iterator():
    listed = [Combined(lambda each: list(each), Combined(iter, "ab")) for _ in range(2)]
    found = runner.run(xf.read(small())._shards, together(first=listed[0], second=listed[1]))
    assert found == {"first": ["a", "b"], "second": ["a", "b"]}


def test_the_answers_of_the_summary_share_their_meetings(monkeypatch):
    calls, find = [], meetings._meetings
    monkeypatch.setattr(meetings, "_meetings", lambda *inputs: calls.append(1) or find(*inputs))
    xf.example().summary()
    assert len(calls) == 1
