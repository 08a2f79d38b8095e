"""Idle time by cause, on hand-made threads whose truth is plain, and on live JAX loops."""

import gzip
import json
import re
import subprocess
import sys

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import (
    ROOT,
    event,
    every_profile,
    ignore_warnings,
    needs_new_jax,
    op,
    profile,
    rows,
    threads,
    tpu,
)
from xprof_frames.proto.xplane_pb2 import XSpace

US, MS = 10**6, 10**9
FETCH, WAIT, UPLOAD = "np.asarray(jax.Array)", "CommonPjRtBuffer::Await", "DevicePutWithSharding"


def at(name, start, end, **stats):
    return event(name, round(start * MS), round((end - start) * MS), **stats)


def ran(start, end, run, device=0, module="jit_step"):
    return at("dot", start, end, hlo_op="dot", hlo_module=module, run_id=run, device_ordinal=device)


def call(start, end, function="step"):
    return at(f"PjitFunction({function})", start, end)


def causes(found, by=("cause", "subject")):
    """In milliseconds."""
    return {tuple(key): time / MS for *key, time in rows(found.idle_causes(by), *by, "time_ps")}


def one_gap(*between, others=()):
    """A CPU that is idle from 60 to 100 ms. Its next call takes the last of those."""
    main = [call(49, 50), *between, call(99, 100)]
    return profile(threads(main, [ran(50, 60, 1), ran(100, 110, 2)], others))


def frame(function, start, end, file="train"):
    return at(f"${file}.py:7 {function}", start, end)


GAPS = {
    "nothing": ([], {("host", None): 39}),
    "a named loader after a fetch": (
        [at(FETCH, 50, 61), at("loadBatch", 61, 98), at(UPLOAD, 98, 99)],
        {("sync", None): 1, ("input", "loadBatch"): 37, ("transfer", None): 1},
    ),
    "a nameless loader": ([at(UPLOAD, 98, 99)], {("input", None): 38, ("transfer", None): 1}),
    "a nameless loader after a fetch": (
        [at(FETCH, 50, 60), at(UPLOAD, 98, 99)],
        {("input", None): 38, ("transfer", None): 1},
    ),
    "work after a fetch": ([at(FETCH, 50, 62)], {("sync", None): 39}),
    "work after a wait": ([at(WAIT, 60, 60.001)], {("sync", None): 39}),
    "a function that fetches, before an upload": (
        [frame("show", 50, 98), at(FETCH, 51, 60), at(UPLOAD, 98, 99)],
        {("sync", "show"): 38, ("transfer", None): 1},
    ),
    "a function that reads a result": (
        [frame("read_result", 50, 99), at(FETCH, 51, 60)],
        {("sync", "read_result"): 39},
    ),
    "a step that ends before the upload": (
        [at("train", 48, 98, step_num=1), at(FETCH, 50, 60), at(UPLOAD, 98, 99)],
        {("sync", None): 38, ("transfer", None): 1},
    ),
    "a name that speaks of input, and no upload": (
        [at("read_config", 55, 99)],
        {("host", "read_config"): 39},
    ),
    "inner frames": (
        [frame("work", 55, 99), frame("helper", 56, 98), frame("ones", 57, 97, "numeric")],
        {("host", "work"): 39},
    ),
    "an annotation in a function": ([frame("work", 55, 99), at("mine", 56, 99)], {("host", "mine"): 39}),
    "a script given as a string": ([at("$<string>:3 work", 55, 99)], {("host", "work"): 39}),
    "a queue": (
        [frame("main", 1, 120), frame("get", 55, 99, "queue"), at("$<unknown> acquire", 56, 98)],
        {("input", "main"): 39, ("dispatch", "main"): 1},
    ),
    "frames of JAX": (
        [frame("arange", 55, 99, "lax_numpy"), frame("inner", 56, 98, "unheard_of")],
        {("dispatch", None): 40},
    ),
    "tf.data": ([at("Iterator::Prefetch", 55, 99)], {("input", "Iterator::Prefetch"): 39}),
    "a small program between the loader and the upload": (
        [call(98, 98.5, "_threefry_split"), at(UPLOAD, 98.5, 99)],
        {("input", None): 38, ("transfer", None): 0.5, ("dispatch", None): 1.5},
    ),
    "the scalar of an operation": (
        [call(98, 99, "multiply"), at("DevicePut", 98.1, 98.2)],
        {("host", None): 38, ("dispatch", None): 2},
    ),
    "brief pauses between calls": (
        [call(60 + n / 5, 60.1 + n / 5, "tanh") for n in range(195)],
        {("dispatch", None): 40},
    ),
    "the same pauses between two functions": (
        [call(60 + n, 60.5 + n, f"op{n % 2}") for n in range(39)],
        {("dispatch", None): 20.5, ("host", None): 19.5},
    ),
    "compiling ahead of the call": (
        [at("lower_sharding_computation", 60, 70), at("backend_compile", 75, 99)],
        {("compile", "step"): 39},
    ),
    "a barrier of processes": (
        [frame("sync_global_devices", 55, 99, "multihost_utils")],
        {("other_devices", None): 39},
    ),
}


@pytest.mark.parametrize("case", GAPS)
def test_what_the_launching_thread_did(case):
    between, expected = GAPS[case]
    of_call = {} if any(cause == "dispatch" for cause, _ in expected) else {("dispatch", None): 1}
    assert causes(one_gap(*between)) == pytest.approx(of_call | expected)


def test_only_the_upload_of_another_thread_counts():
    assert causes(one_gap(others=[at("load_batch", 0, 120)]))["host", None] == 39
    assert causes(one_gap(others=[at(UPLOAD, 98.5, 98.6)]))["input", None] == 39
    assert causes(one_gap(others=[at(UPLOAD, 94, 94.1)]))["input", None] == 39
    assert causes(one_gap(others=[at(UPLOAD, 70, 70.1)]))["host", None] == 39


def test_a_call_compiles_from_its_start_under_its_own_name():
    main = [call(0, 1), call(12, 50, "grow"), call(13, 14, "matmul"), at("backend_compile_and_load", 20, 48)]
    found = profile(threads(main, [ran(1, 12, 1), ran(50, 60, 2, module="jit_grow")]))
    assert causes(found) == {("compile", "grow"): 36, ("dispatch", None): 2}


def test_the_loop_is_no_loader_whatever_its_name():
    main = [frame("process_batches", 0, 120), call(49, 50), call(99, 100)]
    found = profile(threads(main, [ran(50, 60, 1), ran(100, 110, 2)]))
    assert causes(found)["host", "process_batches"] == 39


def test_a_queued_program_does_not_wait_for_the_thread():
    main, device = [call(0, 1), call(1, 2), at("load_batch", 2, 50)], [ran(1, 10, 1), ran(20, 30, 2)]
    assert causes(profile(threads(main, device))) == {("dispatch", None): 1, ("unknown", None): 9}
    assert causes(profile(threads(main, device, [at("H2D Dispatch", 5, 20)]))) == {("transfer", None): 10}
    waiting = [at("IteratorGetNextOp::DoCompute", 5, 20)]
    assert causes(profile(threads(main, device, waiting))) == {("input", None): 10}


def test_of_two_threads_the_one_that_calls_the_next_function():
    main, other = (
        [call(0, 1), at("mine", 1, 19), call(19, 20)],
        [at("theirs", 0, 19), call(19.5, 20, "other")],
    )
    found = profile(threads(main, other, [ran(1, 10, 1), ran(20, 30, 2)]))
    assert causes(found) == {("host", "mine"): 9, ("dispatch", None): 1}


def test_a_host_that_waits_for_its_slower_device():
    main = [call(0, 1), at(FETCH, 1, 31), call(31, 32)]
    found = profile(threads(main, [ran(1, 10, 1), ran(32, 40, 2)], [ran(1, 30, 1, 1), ran(32, 40, 2, 1)]))
    assert causes(found, ["device", "cause"]) == {
        ("CPU:0", "other_devices"): 20,
        **{(device, cause): 1 for device in ("CPU:0", "CPU:1") for cause in ("sync", "dispatch")},
    }


@pytest.mark.parametrize("name", ["lm_slow_loader", "lm_sync_logging", "lm_base", "serve_requests"])
def test_the_users_names_give_subjects_and_no_cause(name):
    (file,) = spaces.h100(name).rglob("*.pb*") if spaces.h100(name).is_dir() else [spaces.h100(name)]
    before, message = xf.read(file), XSpace.FromString(gzip.decompress(file.read_bytes()))
    own = set(before.host_events.filter(pl.col("role").is_in(["function", "annotation"])).collect()["name"])
    for entry in (
        each for part in message.planes for each in part.event_metadata.values() if each.name in own
    ):
        entry.name = re.sub(r"[^ ]+$", f"load_batch_{entry.id}", entry.name)
    after = xf.read(message)
    assert causes(after, ["step", "cause"]) == causes(before, ["step", "cause"])
    assert all(
        each.startswith("load_batch")
        for each in after.idle_causes().filter(cause="input")["subject"].drop_nulls()
    )


def test_the_tables_of_the_host():
    found = one_gap(frame("work", 55, 99), at(FETCH, 56, 57), at("$time sleep", 58, 90))
    assert rows(found.host_events, "role", "label") == [
        ("call", "step"),
        ("function", "work"),
        ("fetch", FETCH),
        ("sleep", "time.sleep"),
        ("call", "step"),
    ]
    assert rows(found.launches, "module", "function", "paired_by", "call_start_ps", "start_ps") == [
        ("jit_step", "step", "order", (start - 1) * MS, start * MS) for start in (50, 100)
    ]


def test_a_run_that_fits_two_calls_has_neither():
    found = profile(threads([call(0, 1), call(2, 3), call(4, 5)], [ran(10, 20, 1), ran(20, 30, 2)]))
    assert rows(found.launches, "paired_by", "call_start_ps") == [(None, None)] * 2


@pytest.mark.parametrize(("first", "tail", "cause"), [(0, 30, "sync"), (30, 0, "input"), (0, 0, "input")])
def test_the_edges_of_the_capture_tell_logging_from_loading(first, tail, cause):
    starts = [first + 42 * step for step in range(3)]
    main = [
        each for t in starts for each in (at(UPLOAD, t, t + 1), call(t + 1, t + 2), at(FETCH, t + 2, t + 12))
    ]
    stop = 1000 + (starts[-1] + 12 + tail) * 10**6
    found = profile(
        threads(main, [ran(t + 2, t + 12, t) for t in starts]),
        spaces.plane("Task Environment", profile_start_time=1000, profile_stop_time=stop),
    )
    assert causes(found) == {(cause, None): 60, ("transfer", None): 2, ("dispatch", None): 2}


def two_modules(*host, barriers=()):
    """By the device's clock: ops from 10 to 14, 15 to 20 and 42 to 50 ms."""
    modules = [at("jit_step(1)", 10, 20, run_id=1), at("jit_step(1)", 40, 50, run_id=2)]
    ops = [op("a", 10 * MS, 4 * MS), op("b", 15 * MS, 5 * MS), op("a", 42 * MS, 8 * MS)]
    return profile(tpu(*ops, lines={"XLA Modules": modules, "XLA TraceMe": barriers}), *host)


def test_the_clock_offset_and_the_barrier_of_a_tpu():
    main = [
        at("DoEnqueueProgram", 13, 13.1, run_id=1),
        at("tidy", 13.1, 28),
        at("load_batch", 28, 43),
        at("DoEnqueueProgram", 43, 43.1, run_id=2),
    ]
    found = two_modules(threads(main), barriers=[at("barrier-cores", 40, 42)])
    assert found.clocks()["offset_ps"].to_list() == [3 * MS]
    assert causes(found) == {
        ("host", "load_batch"): 15,
        ("host", "tidy"): 5,
        ("other_devices", None): 2,
        ("in_program", None): 1,
    }
    assert rows(found.idle_gaps(), "cause", "subject") == [("host", "load_batch"), ("in_program", None)]


@pytest.mark.parametrize("host", [[], [threads([at("train", 0, 60, step_num=1)])]])
def test_without_host_events_it_says_what_to_turn_on(host):
    unknown, inside = two_modules(*host).idle_causes().iter_rows(named=True)
    assert (unknown["cause"], unknown["time_ps"], unknown["share"]) == ("unknown", 22 * MS, 22 / 40)
    assert "host_tracer_level" in unknown["note"]
    assert (inside["cause"], inside["gaps"], inside["note"]) == ("in_program", 1, None)


def test_a_thread_that_shows_no_launch_is_not_blamed():
    found = two_modules(threads([at("IteratorGetNextOp::DoCompute", 20, 25)]))
    assert causes(found) == {("unknown", None): 17, ("input", None): 5, ("in_program", None): 1}


def test_a_gap_in_several_pieces_counts_once():
    found = one_gap(at("tidy", 70, 80)).idle_causes("cause")
    assert rows(found, "cause", "time_ps", "gaps") == [("host", 39 * MS, 1), ("dispatch", MS, 1)]


def test_an_unknown_key_lists_the_others():
    with pytest.raises(xf.UsageError, match="subject"):
        one_gap().idle_causes("thread")


@ignore_warnings
@every_profile
def test_causes_add_up_to_idle_time(path):
    whole = xf.read(path)
    for found in (whole, whole.filter(pl.col("duration_ps") > 5 * US)):
        idle = found.overlap().filter(pl.col("idle_ps") > 0, ~pl.col("device").str.contains("SparseCore"))
        parts = found.idle_causes(["device", "step", "cause"]).group_by("device").agg(pl.sum("time_ps"))
        assert dict(parts.rows()) == dict(rows(idle, "device", "idle_ps"))


LOOPS = """
import json, queue, sys, threading, time
import jax, numpy as np

step = jax.jit(lambda w, x: (w + 1e-9 * (x @ w), (x @ w).mean()))
batch = np.ones((200, 200), np.float32)
resident = jax.device_put(batch)

def slowly():
    start = time.perf_counter()
    time.sleep(0.04)
    slept.append(time.perf_counter() - start)
    return batch

def loading(w):
    for _ in range(4):
        w, loss = step(w, slowly())
        float(loss)

def reporting(w):
    for _ in range(4):
        w, loss = step(w, resident)
        float(loss)
        slowly()

def queueing(w):
    batches = queue.Queue()
    threading.Thread(target=lambda: [batches.put(jax.device_put(slowly())) for _ in range(4)]).start()
    for _ in range(4):
        start = time.perf_counter()
        x = batches.get()
        waited.append(time.perf_counter() - start)  # less than the loader's sleep, which overlaps the step
        w, loss = step(w, x)
        float(loss)

pauses = {}
jax.block_until_ready([step(resident, batch), step(resident, resident)])
for loop in (loading, reporting, queueing):
    for tracer in (0, 1):
        options, slept, waited = jax.profiler.ProfileOptions(), [], []
        options.python_tracer_level = tracer
        with jax.profiler.trace(f"{sys.argv[1]}/{loop.__name__}{tracer}", profiler_options=options):
            loop(resident)
        pauses[f"{loop.__name__}{tracer}"] = sum(slept[:-1] if loop is reporting else (waited or slept)[1:])
print(json.dumps(pauses))
"""


@needs_new_jax
def test_live_loops_with_the_tracer_off_and_on(tmp_path):
    pytest.importorskip("jax")
    (tmp_path / "loops_of_mine.py").write_text(LOOPS)
    command = [sys.executable, tmp_path / "loops_of_mine.py", tmp_path]
    pauses = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout)
    expected = {
        "loading": ("input", "slowly"),
        "reporting": ("sync", "slowly"),
        "queueing": ("input", "slowly"),
    }
    for loop, (cause, subject) in expected.items():
        for tracer in (0, 1):
            top = xf.read(tmp_path / f"{loop}{tracer}").idle_causes().row(0, named=True)
            assert (top["cause"], top["subject"]) == (cause, subject if tracer else None)
            assert top["time_ps"] / 1e12 == pytest.approx(pauses[f"{loop}{tracer}"], rel=0.25)


def test_tensorflow_gives_every_run_on_a_cpu_one_id():
    main = [
        at("TFE_Py_Execute", 0, 1),
        at("IteratorGetNextOp::DoCompute", 5, 19),
        at("TFE_Py_Execute", 19, 20),
    ]
    found = profile(threads(main, [ran(1, 10, -1), ran(20, 30, -1)]))
    assert causes(found) == {("input", None): 9, ("dispatch", None): 1}
