"""module_runs, transfers and states, on a few events that can be checked by eye."""

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import done, event, every_profile, gpu, ignore_warnings, op, profile, rows, tpu


@pytest.fixture
def two_runs_of_a_program():
    """
    0    10   20   30   40   50   60   70   80   90   100
    [a   ]     [b      ]                    [r   ][a   ]
         [all-gather        ]
                       [copy     ]
    """
    return profile(
        tpu(
            op("a", 0, 10),
            op("all-gather-start.1", 10, 2, "all-gather-start"),
            op("b", 20, 20),
            op("copy-start.2", 40, 1, "copy-start"),
            done("all-gather-done.1", 45, 5, "all-gather-start.1"),
            done("copy-done.2", 58, 2, "copy-start.2"),
            op("all-reduce.3", 80, 10, "all-reduce"),
            op("a", 90, 10),
            lines={
                "XLA Modules": [event("train(1)", 0, 60), event("train(1)", 80, 20)],
                "Steps": [event("4", 0, 70), event("5", 70, 30)],
            },
        )
    )


def test_module_runs(two_runs_of_a_program):
    columns = ["device", "module", "program_id", "step", "start_ps", "end_ps", "duration_ps"]
    first, second = ("TPU:0", "train", 1, 4, 0, 60, 60), ("TPU:0", "train", 1, 5, 80, 100, 20)
    assert rows(two_runs_of_a_program.module_runs, *columns) == [first, second]
    assert rows(two_runs_of_a_program.filter(name="b").module_runs, *columns) == [first]


def test_transfers_last_from_start_to_done(two_runs_of_a_program):
    columns = ["name", "activity", "kind", "step", "start_ps", "end_ps", "duration_ps", "exposed_ps"]
    assert rows(two_runs_of_a_program.transfers, *columns) == [
        ("all-gather-start.1", "collective", "all-gather", 4, 10, 50, 40, 20),
        ("copy-start.2", "copy", "copy", 4, 40, 60, 20, 10),
        ("all-reduce.3", "collective", "all-reduce", 5, 80, 90, 10, 10),
    ]


def test_states_put_compute_before_collectives_before_copies(two_runs_of_a_program):
    assert rows(two_runs_of_a_program.states, "state", "start_ps", "end_ps") == [
        ("compute", 0, 10),
        ("collective", 10, 20),
        ("compute", 20, 40),
        ("collective", 40, 50),
        ("copy", 50, 60),
        ("idle", 60, 80),
        ("collective", 80, 90),
        ("compute", 90, 100),
    ]


def test_a_loop_computes_except_while_its_collective_runs():
    found = profile(tpu(op("while", 0, 30, "while"), op("all-reduce", 10, 5, "all-reduce")))
    assert rows(found.states, "state", "duration_ps") == [("compute", 10), ("collective", 5), ("compute", 15)]


def test_streams_that_overlap_make_one_state():
    found = profile(gpu([event("k", 0, 10), event("k", 30, 5)], [event("k", 5, 15)]))
    assert rows(found.states, "state", "end_ps") == [("compute", 20), ("idle", 30), ("compute", 35)]


@every_profile
@ignore_warnings
def test_states_are_disjoint_and_leave_no_holes(path):
    found = xf.read(path)
    states, start, end = found.states.collect(), pl.col("start_ps"), pl.col("end_ps")
    assert states.filter((start != end.shift()).over("device")).rows() == []
    assert states.filter((end <= start) | (pl.col("duration_ps") != end - start)).rows() == []
    ran = found.ops.filter(end > start, side="device").group_by("device").agg(start.min(), end.max())
    spans = {device: rest for device, *rest in states.group_by("device").agg(start.min(), end.max()).rows()}
    for device, first, last in ran.collect().rows():
        assert spans[device][0] <= first and last <= spans[device][1]
