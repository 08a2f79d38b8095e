"""Each answer on profiles with planted truths."""

import re

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import (
    Unsigned,
    done,
    event,
    every_profile,
    gpu,
    ignore_warnings,
    lookup,
    main_cores,
    op,
    profile,
    rows,
    space,
    synthetic,
    threads,
    tpu,
)
from tools import synthetic_other, synthetic_tpu
from tools.synthetic_tpu import Job

US = 10**6
PARTS = ["compute_ps", "exposed_collective_ps", "exposed_copy_ps", "idle_ps"]

# An all-gather runs from 10 to 60, hidden from 12 to 50. A loop holds an all-reduce. A copy ends the step.
STEP = [
    op("all-gather-start.3", 10, 2, "all-gather-start"),
    op("dot", 12, 38),
    done("all-gather-done.8", 50, 10, of="all-gather-start.3"),
    op("while", 70, 20, "while"),
    op("all-reduce.1", 75, 7, "all-reduce"),
    op("copy-done", 90, 4, "copy-done"),
]


def test_idle_counts_overlapping_streams_once():
    found = profile(
        gpu(
            [event("a", 0, 60, tf_op="a:A"), event("b", 90, 10, tf_op="b:B")],
            [event("c", 10, 60, tf_op="c:C")],
        ),
        gpu(number=1),
    )
    assert rows(
        found.idle(),
        "device",
        "is_traced",
        "total_time_ps",
        "busy_time_ps",
        "idle_time_ps",
        "xprof_idle_time_ps",
    ) == [
        ("GPU:0", True, 100, 80, 20, 0),
        ("GPU:1", False, None, None, None, None),
    ]


def test_a_step_splits_exactly():
    steps = profile(tpu(*STEP, lines={"Steps": [event("7", 0, 100)]})).steps()
    assert rows(steps, "step", "source", "duration_ps", *PARTS) == [
        (7, "steps_line", 100, 38 + 13, 2 + 10 + 7, 4, 26)
    ]


def test_overlap_pairs_start_and_done():
    columns = [
        "total_time_ps",
        "collective_ps",
        "hidden_collective_ps",
        "exposed_collective_ps",
        "copy_ps",
        "exposed_copy_ps",
        "idle_ps",
    ]
    assert rows(profile(tpu(*STEP)).overlap(), *columns) == [(84, 57, 38, 19, 4, 4, 10)]


def test_a_transfer_that_only_the_async_line_shows():
    found = profile(
        tpu(op("dot", 0, 50), lines={"Async XLA Ops": [op("all-reduce-start", 30, 50, "all-reduce-start")]})
    )
    assert rows(found.overlap(), "hidden_collective_ps", "exposed_collective_ps") == [(20, 30)]
    assert rows(found.collectives(), "kind", "time_ps", "exposed_time_ps") == [("all-reduce", 50, 30)]


def test_a_gpu_collective_that_is_partly_hidden():
    found, time, hidden = (
        xf.example("synthetic_gpu"),
        synthetic_other.ALL_REDUCE_PS,
        synthetic_other.HIDDEN_PS,
    )
    assert (
        rows(found.overlap(), "hidden_collective_ps", "exposed_collective_ps", "exposed_copy_ps")
        == [(8 * hidden, 8 * (time - hidden), 8 * 90 * US)] * 2
    )
    rate = 2 * 4096**2 / (time / 1e12)
    columns = ["payload_bytes", "group_size", "exposed_time_ps", "algorithm_bytes_per_s", "bus_bytes_per_s"]
    assert rows(found.collectives(), *columns) == [
        pytest.approx((2 * 4096**2, 2, 16 * (time - hidden), rate, rate))
    ]


def test_hidden_and_exposed_collectives_on_a_tpu():
    reduce, gather = synthetic(Job(noise=0, steps=2)).collectives().rows(named=True)
    assert reduce["exposed_time_ps"] == reduce["time_ps"] == 8 * synthetic_tpu.TRANSFER_PS["all-reduce"]
    assert gather["exposed_time_ps"] < 0.01 * gather["time_ps"]
    assert [
        each["bus_bytes_per_s"] / each["algorithm_bytes_per_s"] for each in (reduce, gather)
    ] == pytest.approx([2 * 3 / 4, 3 / 4])
    assert reduce["payload_bytes"] == gather["payload_bytes"] == synthetic_tpu.TENSOR_BYTES


@ignore_warnings
@every_profile
def test_the_parts_always_add_up(path):
    found = xf.read(path)
    for frame, total in ((found.steps(), "duration_ps"), (found.overlap(), "total_time_ps")):
        assert (
            frame.filter((pl.sum_horizontal(PARTS) != pl.col(total)) | (pl.min_horizontal(PARTS) < 0)).height
            == 0
        )
    gaps = lookup(
        found.idle_gaps().group_by("device").agg(pl.col("duration_ps").sum()), "device", "duration_ps"
    )
    assert gaps == lookup(found.idle().filter(pl.col("idle_time_ps") > 0), "device", "idle_time_ps")


def test_each_source_of_steps_finds_the_same_ops():
    marked = synthetic(Job(steps=4))
    annotated = xf.from_events(marked.events.filter(pl.col("line") != "Steps"))
    bare = synthetic(Job(steps=4, step_markers=False))
    for found, source in ((marked, "steps_line"), (annotated, "annotation"), (bare, "module")):
        assert rows(found.steps().filter(device="TPU:1"), "step", "source", "ops") == [
            (step, source, 49) for step in range(4)
        ]
        assert found.sql(
            "select step, count(*) from ops where side = 'device' group by step order by step"
        ).rows() == [(step, 4 * 51) for step in range(4)]


def test_kernels_follow_their_launch_and_not_the_clock():
    calls = [event("train", 100 * n, 90, step_num=5 + n) for n in range(2)] + [
        event("launch", 100 * n + 10, 5, correlation_id=n) for n in range(2)
    ]
    found = profile(
        threads(calls),
        gpu([event("late", 150, 100, correlation_id=0), event("later", 250, 30, correlation_id=1)]),
    )
    assert rows(found.steps(), "step", "start_ps", "duration_ps", "period_ps") == [
        (5, 150, 100, 100),
        (6, 250, 30, None),
    ]
    assert lookup(found.events.filter(device="GPU:0"), "name", "step") == {"late": 5, "later": 6}


def test_modules_follow_their_run_id():
    calls = [event("train", 0, 20, step_num=3), event("DoEnqueueProgram", 5, 5, run_id=8, device_ordinal=0)]
    found = profile(
        threads(calls),
        tpu(op("a", 110, 10), lines={"XLA Modules": [event("m(1)", 100, 50, run_id=Unsigned(8))]}),
    )
    assert rows(found.steps(), "step", "source", "duration_ps", "compute_ps") == [(3, "annotation", 50, 10)]


def test_gpu_steps_with_no_markers():
    found = xf.read(synthetic_other.gpu_profile(steps=5, step_markers=False))
    for each in (found, xf.from_events(found.events.filter(plane_kind="device"))):
        assert rows(each.steps().filter(device="GPU:1"), "step", "source", "ops") == [
            (step, "module", 10) for step in range(5)
        ]


def test_warm_up_and_cut_off_steps():
    lengths, counts = [300, 200, 100, 100, 200, 100, 100, 40], [4, 4, 4, 4, 4, 4, 4, 1]
    ops = [op("a", 1000 * n + k, 1) for n, count in enumerate(counts) for k in range(count)]
    found = profile(
        tpu(*ops, lines={"Steps": [event(str(n), 1000 * n, length) for n, length in enumerate(lengths)]})
    )
    assert [found.steps().filter(flag)["step"].to_list() for flag in ("is_warmup", "is_cut_off")] == [
        [0, 1],
        [7],
    ]
    assert "median 1.00 ns, p90 1.00 ns over 5 steady of 8" in found.summary()
    assert "device time 100 ps" in found.summary()


def test_calls():
    inner = {"tf_op": "f/layer/x/add:"}
    ops = [
        each
        for n in range(3)
        for each in (
            op("a.1", 100 * n, 10 + n, meta=inner),
            op("b.1", 100 * n + 20, 5, meta={"tf_op": "f/layer/mul:"}),
        )
    ]
    found = profile(
        tpu(*ops, lines={"XLA Modules": [event("jit_f(1)", 100 * n, 30 + 10 * n) for n in range(3)]})
    )
    columns = ["kind", "name", "count", "median_ps", "p90_ps", "min_ps", "max_ps"]
    assert rows(found.calls(r"^a\."), *columns) == [("op", "a.1", 3, 11, 11, 10, 12)]
    assert rows(found.calls("jit"), *columns) == [("module", "jit_f", 3, 40, 48, 30, 50)]
    assert rows(found.calls("layer", each=True), "name", "start_ps", "time_ps") == [
        ("f/layer", 100 * n, 15 + n) for n in range(3)
    ]
    assert rows(xf.example("synthetic_gpu").calls("xmma"), "count") == [(2 * 8 * 4,)]
    with pytest.raises(xf.UsageError, match=r"not a regular expression.*Available ops: a.1, b.1"):
        found.calls("*(")


def test_idle_gaps():
    modules = [event("m(1)", 0, 50), event("m(1)", 200, 50)]
    host = threads([event("main", 0, 300), event("load batch", 60, 120), event("blip", 124, 2)])
    found = profile(
        tpu(op("a", 0, 10), op("b", 15, 35), op("a", 200, 10), lines={"XLA Modules": modules}), host
    )
    columns = ["start_ps", "duration_ps", "op_before", "op_after", "inside_module", "host_activity"]
    assert rows(found.idle_gaps(), *columns) == [
        (50, 150, "b", "a", False, "load batch"),
        (10, 5, "a", "b", True, "main"),
    ]
    assert found.idle_gaps(min_duration_ps=6).height == 1


def test_kernels():
    details = [
        "regs:12 static_shared:3 dynamic_shared:4 grid:5,6,7 block:8,9,10 occ_pct:62.5",
        " grid:1,2,3 block:64,1,1 private_mem:0 group_mem:16 occ_pct:0",
    ]
    found = profile(
        gpu(
            [
                event("k", 0, 9, kernel_details=details[0]),
                event("k", 10, 5, kernel_details=details[0]),
                event("r", 20, 2, kernel_details=details[1]),
                event("copy", 30, 1),
            ]
        )
    )
    assert [row[3:-2] for row in found.kernels().rows()] == [
        (2, 14, 7, 5, 9, 5, 6, 7, 8, 9, 10, 12, 3, 4, 0.625),
        (1, 2, 2, 2, 2, 1, 2, 3, 64, 1, 1, None, 16, None, None),
    ]


def test_a_kernel_with_impossible_registers_has_no_resources():
    details = "regs:2000000000 static_shared:32000 dynamic_shared:0 grid:5,1,1 block:64,1,1 occ_pct:0"
    found = profile(gpu([event("k", 0, 9, kernel_details=details)])).kernels()
    assert rows(found, "registers", "static_shared_bytes", "dynamic_shared_bytes", "grid_x") == [
        (None, None, None, 5)
    ]


def test_roofline_by_op_is_one_table_however_it_is_spelled():
    found = profile(tpu(op("dense", 0, 2000, meta={"flops": 1000})))
    assert rows(found.roofline(["op"]), "name", "category") == [("dense", "fusion")]
    assert found.roofline(["op"]).equals(found.roofline())


def test_roofline():
    ops = [
        op("dense", 0, 2000, meta={"flops": 1000, "bytes_accessed": 10}),
        op("thin", 3000, 1000, meta={"flops": 10, "bytes_accessed": 80}),
    ]
    found = profile(tpu(*ops, peak_teraflops_per_second=1.0, peak_hbm_bw_gigabytes_per_second=100.0))
    assert rows(found.roofline(), "name", "bound") == [("dense", "compute"), ("thin", "memory")]
    assert rows(found.roofline(), "intensity", "peak_share") == [
        pytest.approx((100, 0.5)),
        pytest.approx((0.125, 0.8)),
    ]
    assert rows(found.roofline(peak_bytes_per_s=5e9).head(1), "bound", "peak_share") == [
        ("memory", pytest.approx(1))
    ]
    assert rows(profile(tpu(*ops)).roofline("category"), "category", "bound", "peak_share") == [
        ("fusion", None, None)
    ]


def test_memory():
    changes = [
        ("MemoryAllocation", 30, 30),
        ("MemoryAllocation", 20, 50),
        ("MemoryDeallocation", 30, 20),
        ("MemoryAllocation", 30, 50),
    ]
    found = profile(
        threads(
            [
                event(name, n, 0, allocator_name="bfc", allocation_bytes=size, bytes_allocated=used)
                for n, (name, size, used) in enumerate(changes)
            ]
        )
    )
    assert rows(found.memory(), "change_bytes", "is_peak", "peak_bytes") == [
        (30, False, 50),
        (20, True, 50),
        (-30, False, 50),
        (30, False, 50),
    ]


def test_binned_timelines_keep_the_time():
    found = synthetic(Job(steps=20))
    binned = (
        found.timeline(bins=37)
        .group_by("device", "activity")
        .agg(time=(pl.col("share") * (pl.col("end_ps") - pl.col("start_ps"))).sum())
    )
    assert lookup(binned.filter(activity="collective"), "device", "time") == pytest.approx(
        lookup(main_cores(found.overlap()), "device", "exposed_collective_ps")
    )
    assert rows(profile(tpu(*STEP)).timeline(72, 80), "name", "start_ps", "end_ps") == [
        ("while", 72, 80),
        ("all-reduce.1", 75, 80),
    ]


def test_a_trend_is_per_step_so_lengths_do_not_matter():
    runs = [
        ("a", Job(steps=40, noise=0)),
        ("b", Job(steps=80, noise=0)),
        ("c", Job(steps=80, noise=0, slow={"optimizer": 2})),
    ]
    found = xf.Profile([host for run, job in runs for host in synthetic(job, run)._hosts])
    assert found.trend(by="scope").filter(pl.col("name").str.ends_with("adam"))[
        "relative_change"
    ].to_list() == [None, pytest.approx(0, abs=0.004), pytest.approx(1)]
    assert found.trend("device_time_ps")["value"].diff().to_list() == [None, 0, 140 * US]
    assert found.trend("step_time_ps")["value"].diff()[2] == 140 * US
    assert found.trend("occurrences", per="run")["value"].to_list() == [
        49 * 4 * steps for steps in (40, 80, 80)
    ]


def test_a_trend_counts_neither_a_host_without_devices_nor_all_of_a_cut_off_step():
    ops = [op(f"a{k}", 100 * n + 10 * k, 10) for n, count in enumerate([4, 4, 4, 1]) for k in range(count)]
    worker = space(tpu(*ops, lines={"Steps": [event(str(n), 100 * n, 50) for n in range(4)]}))
    coordinator = space(threads([event("train", 100 * n, 90, step_num=n) for n in range(4)]))
    found = xf.read([worker, coordinator])
    assert [found.trend(metric)["value"].item() for metric in ("self_time_ps", "step_time_ps")] == [40, 100]
    assert "median 100 ps" in found.summary()
    assert rows(xf.diff(found, found, "category"), "base_time_ps", "per") == [(40, "step")]


def test_answers_group_alike():
    facts = [{"source": f"{name}.py:7", "tf_op": f"top/{name}/x:", "flops": 1} for name in "ab"]
    found = profile(tpu(op("a", 0, 50, meta=facts[0]), op("b", 50, 10, meta=facts[1])))
    assert rows(found.trend(by="source_line"), "name", "value") == [("a.py:7", 50), ("b.py:7", 10)]
    assert rows(found.trend(by=["scope", "category"], depth=1), "name", "value") == [("top:fusion", 60)]
    assert rows(found.roofline("scope", depth=1), "scope", "self_time_ps") == [("top", 60)]


def test_calls_take_anchored_scopes_and_keep_programs_apart():
    found = profile(
        tpu(
            op("dot", 0, 5, meta={"tf_op": "f/mlp/up/x:"}),
            op("dot", 10, 7, program=2, meta={"tf_op": "f/mlp2/x:"}),
        )
    )
    assert rows(found.calls("f/mlp$"), "kind", "name", "total_ps") == [("scope", "f/mlp", 5)]
    assert rows(found.calls("(?x) dot # any"), "program_id", "median_ps") == [(2, 7), (1, 5)]


def test_cpu_executions_that_start_each_other_are_not_one_step():
    markers = [event("train", 10 * n, 5, step_num=n, _p=n, _pt=1) for n in range(3)]
    ops = [event("dot", 100 * n + 2, 90, hlo_op="dot", hlo_module="m", run_id=n) for n in range(3)]
    found = profile(threads(markers, [event("task", 1, 400, _c=0, _ct=1), *ops]))
    assert rows(found.steps(), "step", "duration_ps", "source") == [(n, 90, "module") for n in range(3)]


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.idle_gaps(min_duration_ps=50e-6),
        lambda p: p.timeline(1e-3),
        lambda p: p.normalize_timestamps(1.5),
        lambda p: p.filter(lambda event: True),
        lambda p: p.anonymize("/home"),
        lambda p: p.calls(7),
        lambda p: p.op_metrics(None),
        lambda p: p.op_metrics(pl.col("name")),
        lambda p: xf.read(b"", limits={"stat_columns": 1}),
        lambda p: xf.convert(b"", "store", tags=["a"]),
        lambda p: xf.map_profiles(len, b"", executor=4),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call):
    with pytest.raises(xf.UsageError, match=r"must be .*, not \w+$"):
        call(xf.example())


def test_the_summary_names_the_planted_trouble():
    text = synthetic(Job(late_chip={2: 400 * US})).summary()
    assert re.search(r"TPU:2 is (3[6-9]|4[0-3])\d µs late per step", text)
    assert "Exposed collectives cost" in text
    assert repr(text) == text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.op_metrics("nothing"), "Available: op, source"),
        (lambda p: p.op_metrics(side="both"), "Available: device, host"),
        (lambda p: p.op_metrics(depth=2), "goes with by='scope'"),
        (lambda p: p.filter(run="nothing"), "Available: synthetic_tpu"),
        (lambda p: p.filter(pl.col("devce") == "x"), "did you mean 'device'"),
        (lambda p: p.filter(pl.col("step")), "true or false"),
        (lambda p: p.stragglers("chip"), "Available: device, host"),
        (lambda p: p.trend("speed"), "Available: self_time_ps"),
        (lambda p: p.trend("step_time_ps", depth=2), "goes with by='scope'"),
        (lambda p: p.calls(kind=""), "Available: op, module, scope"),
        (lambda p: p.timeline(bins=2.5), "bins must be a whole number"),
        (lambda p: p.timeline(end_ps=2**63), "must fit in 64 bits"),
        (lambda p: p.peak_memory("scope", depth="2"), "depth must be a whole number"),
        (lambda p: p.roofline(peak_flops_per_s=float("inf")), "finite"),
        (lambda p: p.peek("op"), "did you mean 'ops'"),
        (lambda p: p.timeline(5, 5), "end after its start"),
    ],
)
def test_bad_arguments_list_what_is_available(call, message):
    with pytest.raises(xf.UsageError, match=message):
        call(xf.example())
