"""XProf, run live: equal where it is right, and the right value where it is not."""

import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import (
    Unsigned,
    event,
    every_profile,
    gpu,
    ignore_warnings,
    lookup,
    op,
    plane,
    rows,
    space,
    threads,
    tpu,
)
from tools.synthetic_costs import tpu_profile
from tools.synthetic_other import gpu_profile, python_stacks_profile
from tools.synthetic_tpu import Job

pytestmark = ignore_warnings
# On a GPU, XProf's costs are estimates too, by other rules. test_costs.py checks ours.
GPU_ESTIMATES = (
    "flops",
    "flops_v2",
    "model_flops",
    "model_flops_v2",
    "bytes_accessed",
    "memory_accessed_breakdown",
)


def assert_equal(*sources):
    found, theirs = xf.read(list(sources), as_run="r"), oracle.op_stats(*sources)
    is_estimated = found.sql(
        "select count(*) from ops where core_type = 'GPU' and cost_source = 'estimate'"
    ).item()
    assert (
        oracle.differences(
            found.op_metrics_db(complete=False),
            theirs.device_op_metrics_db,
            GPU_ESTIMATES if is_estimated else (),
        )
        == {}
    )
    assert oracle.differences(found.op_metrics_db("host", complete=False), theirs.host_op_metrics_db) == {}


@every_profile
def test_both_databases_are_equal_field_by_field(path):
    assert_equal(path)


def test_the_comparison_can_fail():
    path = spaces.SAMPLES[2]
    db = xf.read(path).op_metrics_db(complete=False)
    next(each for each in db.metrics_db if each.children.metrics_db).children.metrics_db[0].occurrences += 1
    assert len(oracle.differences(db, oracle.op_stats(path).device_op_metrics_db)) == 1


def test_several_hosts():
    assert_equal(*Job(hosts=3, chips=2, steps=3).profiles())


def test_memory_breakdowns_and_unknown_costs():
    assert_equal(tpu_profile())


def test_deep_host_stacks():
    assert_equal(python_stacks_profile())


def device(start, duration):
    return {"device_offset_ps": Unsigned(start), "device_duration_ps": Unsigned(duration)}


CASES = {
    "device times and scale": [
        tpu(
            op("a", 0, 100, **device(10, 200), **{"Time Scale Multiplier": 1.5}),
            op("b", 5, 10, **device(20, 21)),
            op("c", 300, 9, device_offset_ps=1),
        )
    ],
    "ops without a key": [
        tpu(
            op("a", 0, 100),
            event("nameless", 10, 30),
            op("root", 200, 5, meta={"symbol_id": 0}),
            lines={"Steps": [event("0", 0, 400)]},
        )
    ],
    "own times of a tf_op": [
        tpu(
            op("a", 0, 1000, meta={"tf_op": "x/y:Add"}, **device(100, 200)),
            op("b", 5000, 10, **device(400, 10)),
        )
    ],
    "custom calls": [
        tpu(
            *(
                op(
                    "c",
                    n * 100,
                    10,
                    "custom-call",
                    meta={"flops": 7, "bytes_accessed": 3},
                    flops=n,
                    bytes_accessed=2,
                    model_flops=1,
                )
                for n in (1, 2)
            ),
            op("free", 400, 10, "custom-call"),
            op("own", 500, 10, "custom-call", flops=5),
            op("f", 600, 10, meta={"flops": 4, "model_flops": 2}, flops=100),
        )
    ],
    "duty cycle": [
        tpu(
            op("a", 10, 10),
            op("wait", 20, 50, "async-done"),
            op("in", 80, 5, "infeed"),
            lines={"XLA Modules": [event("m(1)", 5, 200)]},
            core_details=b"\x20\x01",
        ),
        tpu(op("a", 15, 30), number=1, core_details=b"\x20\x01"),
        tpu(op("a", 15, 30), number=2),
    ],
    "stalls, energy and minimum": [
        tpu(
            op("a", 0, 50, dma_stall_duration_ps=3, vdd_energy_j=0.5),
            op("a", 60, 40, min_duration_ps=4, vdd_energy_j=0.25),
        )
    ],
    "huge flops": [tpu(*(op("a", n * 10, 5, meta={"flops": 2**52 + 1}) for n in range(1, 4)))],
    "source": [
        tpu(
            op("a", 1, 5, meta={"source": "f.py:3", "source_stack": "f.py:3:1\n"}),
            op("b", 9, 5, meta={"source": "no line"}),
        )
    ],
    "infeed": [
        threads([event("q:InfeedEnqueueTuple", start, time) for start, time in [(10, 5), (30, 7), (70, 9)]])
    ],
    "gpu without annotations": [
        gpu(
            [event("k", 10, 5, tf_op="a/b:Mul"), event("k", 20, 5, tf_op="odd text"), event("idle", 90, 5)],
            [event("x", 12, 9, hlo_op="lost", program_id=4)],
        )
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_corner_cases(name):
    assert_equal(space(*CASES[name]))


def test_children_listed_in_the_metadata():
    chips = [
        tpu(op("fusion", 1, 10), op("child", 20, 1, "add", meta={"flops": 3}), number=number)
        for number in range(2)
    ]
    for chip in chips:
        chip.event_metadata[1].child_id.append(2)
    assert_equal(space(*chips))


def both(side, *planes, **options):
    data = space(*planes)
    databases = (
        xf.read(data).op_metrics_db(side, **{"complete": False} | options),
        getattr(oracle.op_stats(data), f"{side}_op_metrics_db"),
    )
    return [{each.name: each for each in db.metrics_db if each.name != "IDLE"} for db in databases]


def self_times(ops):
    return {name: each.self_time_ps for name, each in ops.items()}


@pytest.mark.parametrize(
    ("inner", "right"), [((40, 60), {"a": 40, "b": 60}), ((40, 90), {"a": 100, "b": 90})]
)
def test_host_events_that_end_together_or_overlap_all_count(inner, right):
    ours, theirs = both("host", threads([event("a:A", 0, 100), event("b:B", *inner)]))
    assert self_times(ours) == right != self_times(theirs)


def offload(time, start_id=7, core_id=Unsigned, start=0):
    launch = op(
        "call-start", start, 10, "async-start", offload_core_id=core_id(0), tc_offload_start_id=start_id
    )
    module = event("m", start + 20, 500, offload_core_id=core_id(0), tc_offload_start_id=Unsigned(start_id))
    return launch, module, op("gather", start + 30, time)


def chip(number, *offloads):
    launches, modules, ops = zip(*offloads, strict=True)
    return tpu(*launches, number=number), plane(
        f"/device:TPU:{number} SparseCore 0", {"Sparse Core Modules": modules, "Sparse Core Ops": ops}
    )


@pytest.mark.parametrize(
    ("planes", "right"),
    [
        ([*chip(0, offload(100)), *chip(1, offload(300))], 400),
        (chip(0, offload(100, core_id=int, start_id=2**40), offload(50, start=1000, start_id=2**40)), 150),
        (chip(0, offload(100), offload(30, start_id=8, start=1000)), 130),
    ],
    ids=["one key on several chips", "other integer types", "several keys on one op"],
)
def test_all_sparse_core_work_reaches_its_launch(planes, right):
    if len(planes) == 2 and right == 150:
        for each in (stat for event_ in planes[1].lines[0].events for stat in event_.stats):
            each.int64_value = each.uint64_value or each.int64_value
    ours, theirs = both("device", *planes)
    assert (
        ours["call-start"].children.total_op_time_ps
        == right
        != theirs["call-start"].children.total_op_time_ps
    )


def test_aggregated_events_do_not_nest():
    ours, theirs = both("device", tpu(op("a", 0, 100, count=2, self_duration_ps=70), op("b", 0, 60, count=3)))
    assert self_times(ours) == {"a": 70, "b": 60} != self_times(theirs)


@pytest.mark.parametrize(
    ("planes", "right"),
    [
        (
            [gpu([event("k", 0, 5, hlo_op="fusion.3", program_id=4), event("plain", 10, 7)])],
            {"fusion.3": 5, "plain": 7},
        ),
        ([gpu([event("k", 0, 5, **{"level 0": "a/b:Mul"})])], {"a/b/k": 5}),
        (
            [
                threads(
                    [
                        event("dot", 0, 5, hlo_op="dot", program_id=1),
                        event("launch", 9, 5, hlo_op="dot", correlation_id=1),
                    ]
                )
            ],
            {"dot": 5},
        ),
    ],
    ids=["unmatched GPU events", "level 0", "XLA:CPU"],
)
def test_ops_that_xprof_leaves_out(planes, right):
    assert both("device", *planes) == [{}, {}]
    assert self_times(both("device", *planes, complete=True)[0]) == right
    assert lookup(spaces.profile(*planes).op_metrics(), "name", "self_time_ps") == right


def longest_per_step(steps):
    return steps.group_by("step").agg(pl.col("duration_ps").max()).sort("step")["duration_ps"].to_list()


@pytest.mark.parametrize(
    "name", ["synthetic_tpu", "synthetic_gpu", "jax_cpu", "tensorflow_cpu", "nvidia_tf_2020", "cpu_tf_2020"]
)
def test_step_durations(name):
    path = next((each for each in spaces.SAMPLES if each.parent.name == name), None) or spaces.real(name)
    theirs = {
        step.step_num: max(core.duration_ps for core in step.step_info_per_core.values())
        for step in oracle.op_stats(path).step_db.step_sequence
    }
    ours = longest_per_step(xf.read(path).steps())
    assert theirs
    assert {number: ours[number] for number in theirs} == theirs


@pytest.mark.parametrize(
    "name",
    [
        "nvidia_xla_2gpus",
        "nvidia_tf_2020",
        "rocm_jax_attention",
        "rocm_jax_conv_8gpus",
        "rocm_jax_conv_older",
        "rocm_jax_fused_attention",
        None,
    ],
)
def test_kernel_counts_and_times(name):
    source, theirs = spaces.real(name) if name else gpu_profile(), {}
    for report in oracle.op_stats(source).kernel_stats_db.reports:
        count, time = theirs.get(report.name, (0, 0))
        theirs[report.name] = count + report.occurrences, time + report.total_duration_ns
    found = xf.read(source)
    ours = found.kernels().group_by("kernel").agg(pl.col("occurrences", "time_ps").sum())
    assert (
        {kernel: count for kernel, count, _ in ours.rows()}
        == {kernel: count for kernel, (count, _) in theirs.items()}
        != {}
    )
    # XProf cuts each launch to whole nanoseconds.
    assert all(0 <= time - theirs[kernel][1] * 1000 < count * 1000 for kernel, count, time in ours.rows())


def test_eager_ops_are_those_outside_functions():
    calls = [
        event("EagerExecute", 0, 100, is_func=0),
        event("a:A", 10, 20),
        event("launch", 12, 5, correlation_id=Unsigned(1)),
        event("EagerExecute", 200, 100, is_func=1),
        event("b:B", 210, 20),
        event("launch", 212, 5, correlation_id=Unsigned(2)),
        event("c:C", 400, 20),
    ]
    kernels = [
        event("k", 20 + 200 * n, 5, correlation_id=Unsigned(n + 1), tf_op=name)
        for n, name in enumerate(["a:A", "b:B"])
    ]
    data = space(threads(calls), gpu(kernels))
    assert_equal(data)
    assert rows(xf.read(data).ops.filter("is_eager"), "name") == [("a/k",), ("a",)]


def test_the_own_costs_of_a_custom_call_count_in_frames_and_on_request():
    planes = CASES["custom calls"]
    assert both("device", *planes, complete=True)[0]["c"].flops == 7 + 1 + 7 + 2
    assert lookup(spaces.profile(*planes).op_metrics(), "name", "flops") == {
        "c": 17,
        "free": None,
        "own": 5,
        "f": 4,
    }


def test_idle_columns_are_xprofs():
    path = spaces.SAMPLES[2]
    idle, theirs = xf.read(path).idle(), oracle.op_stats(path).device_op_metrics_db
    assert idle["xprof_idle_time_ps"].sum() == theirs.total_time_ps - theirs.total_op_time_ps
    assert idle["xprof_busy_time_ps"].sum() == theirs.busy_time_ps
