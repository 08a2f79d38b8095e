"""SparseCore executions and their launches, on planted truths."""

import pytest

import xprof_frames as xf
from tests.spaces import (
    Unsigned,
    done,
    event,
    op,
    plane,
    profile,
    rows,
    tpu,
)
from tools import synthetic_communication

US = 10**6


def key(core=0, start=7, **more):
    return {"offload_core_id": core, "tc_offload_start_id": start, **more}


def offloads(launches, modules, ops=(), steps=None):
    return profile(
        tpu(*launches, lines=steps and {"Steps": steps}),
        plane("/device:TPU:0 SparseCore 0", {"Sparse Core Modules": modules, "Sparse Core Ops": ops}),
    )


def launch(start, duration=2, **stats):
    return op("call-start.1", start, duration, "async-start", **stats)


def test_offloads():
    launches = [
        launch(100, **key()),
        done("call-done.5", 130, 25, of="call-start.1"),
        launch(300, **key(core=1)),
    ]
    found = offloads(
        launches,
        [event("m", 0, 20, **key()), event("m", 110, 40, **key())],
        [op("loop", 112, 30), op("gather", 115, 10), op("early", 5, 3)],
    )
    assert rows(
        found.offloads(),
        "chip",
        "core",
        "launch_op",
        "status",
        "launch_delay_ps",
        "sparsecore_time_ps",
        "tensorcore_wait_ps",
    ) == [
        ("TPU:0", 0, "call-start.1", "no_launch", None, 3, None),
        ("TPU:0", 0, "call-start.1", "matched", 10, 30, 25),
        ("TPU:0", 1, "call-start.1", "no_execution", None, None, None),
    ]
    assert rows(found.ops.filter(core_type="SPARSE_CORE"), "launch_op", "launch_event_id") == [
        ("call-start.1", 0),
        ("call-start.1", 0),
        ("call-start.1", None),
    ]


@pytest.mark.parametrize(
    ("launches", "modules", "delays"),
    [
        (
            [launch(0, **key()), launch(100, **key())],
            [event("m", -3, 20, **key()), event("m", 97, 20, **key())],
            [-3, -3],
        ),
        (
            [launch(0, **key(offload_execution_index=1)), launch(10, **key(offload_execution_index=2))],
            [event("m", 50, 5, **key(offload_execution_index=1))],
            [50, None],
        ),
        (
            [launch(0, **key(_p=4, _pt=1)), launch(10, **key(_p=5, _pt=1))],
            [event("m", 50, 5, _c=4, _ct=1)],
            [50, None],
        ),
        ([launch(0, **key())], [event("m", 5, 5, tc_offload_start_id=7)], [5]),
        ([launch(0, **key(start=-1))], [event("m", 5, 5, **key(start=Unsigned(2**64 - 1)))], [5]),
    ],
    ids=["clock behind", "by index", "by context", "no core id", "64-bit pattern"],
)
def test_matching_offloads(launches, modules, delays):
    assert offloads(launches, modules).offloads()["launch_delay_ps"].to_list() == delays


def test_a_blocking_launch_waits_while_the_sparse_core_runs():
    assert rows(
        offloads([launch(0, 50, **key())], [event("m", 10, 30, **key())]).offloads(), "tensorcore_wait_ps"
    ) == [(30,)]


def test_the_done_at_the_end_of_a_chain_is_the_wait():
    """The start and two updates take 1 µs each, and other work 60."""
    found = xf.read(synthetic_communication.offload(offload_type="OFFLOAD_SORT"))
    assert rows(found.offloads(), "tensorcore_wait_ps") == [(37 * US,)]
    assert rows(found.overlap(), "compute_ps", "offload_wait_ps") == [(100 * US, 37 * US), (97 * US, 0)]
    assert rows(found.filter(name="fusion.1").overlap(), "offload_wait_ps") == [(0,)]


@pytest.mark.parametrize(
    ("ops", "modules", "wait"),
    [
        ([launch(0, 50, **key())], [event("m", 10, 30, **key())], 30),
        ([launch(0, **key()), done("call-done.5", 30, 25, of="call-start.1")], [], 25),
        ([op("call-done.5", 30, 25, "async-done", meta={"offload_type": "OFFLOAD_GATHER"})], [], 25),
        ([launch(0), done("call-done.5", 30, 25, of="call-start.1")], [], 0),
    ],
    ids=["blocking", "SparseCore not traced", "launch cut off", "no offload"],
)
def test_the_part_of_compute_that_waits(ops, modules, wait):
    assert rows(offloads(ops, modules).overlap(), "offload_wait_ps") == [(wait,)]


def test_each_step_has_its_own_wait():
    ops = [launch(0, 50, **key()), op("fusion.1", 100, 50)]
    steps = [event(str(number), 100 * number, 60) for number in range(2)]
    found = offloads(ops, [event("m", 10, 30, **key())], steps=steps).steps()
    assert rows(found.filter(device="TPU:0"), "step", "offload_wait_ps") == [(0, 30), (1, 0)]
