"""A condition finds what the `ops` table shows, also where `events` has a column of the same name."""

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import event, gpu, op, profile, rows, threads, tpu

CPU = threads([event("dot", 0, 5, hlo_op="dot", device_ordinal=n) for n in range(2)], [event("python", 0, 9)])
GPU = gpu([event(kernel, 10 * n, 5, hlo_op=name) for n, (kernel, name) in enumerate(["ka", "la", "kb"])])


@pytest.mark.parametrize("name", ["synthetic_tpu", "synthetic_gpu", "jax_cpu", "tensorflow_cpu"])
def test_any_value_of_ops_is_found(name):
    found = xf.example(name)
    ops = found.ops.collect()
    for column in ops.columns:
        for value in (
            ops[column].drop_nulls().sample(1, seed=0, with_replacement=True) if ops[column].count() else ()
        ):
            left = found.filter(**{column: value}).ops.select("event_id").collect()
            assert set(left["event_id"]) >= set(ops.filter(**{column: value})["event_id"]), column


@pytest.mark.parametrize(
    "condition", [pl.col("device") == "CPU:0", "device like '%:0'", pl.col("device") != "CPU:1"]
)
def test_the_ops_of_a_cpu_have_its_device(condition):
    assert rows(profile(CPU).filter(condition).events, "event_id") == [(0,)]


@pytest.mark.parametrize(
    ("condition", "left"),
    [
        (pl.col("name") == "a", [0, 1]),
        (pl.col("name") == "k", [0, 2]),
        (pl.col("name") != "a", [2]),
        (~pl.col("name").str.contains("k"), [1]),
    ],
)
def test_a_kernel_goes_by_its_own_name_and_its_ops(condition, left):
    assert profile(GPU).filter(condition).ops.collect()["event_id"].to_list() == left


def test_a_window_of_time_is_by_the_events_own_clock():
    found = profile(tpu(op("a", 0, 5, device_offset_ps=100, device_duration_ps=7)))
    assert rows(found.filter(pl.col("start_ps") > 50).ops, "name") == []
    assert rows(found.filter(start_ps=100, duration_ps=7).ops, "name") == [("a",)]
