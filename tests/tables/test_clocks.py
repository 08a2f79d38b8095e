"""Clock offsets, the links that give them, and what uses them."""

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.edit.test_writing import replay
from tests.spaces import (
    REAL,
    SAMPLES,
    SHARED,
    Unsigned,
    event,
    gpu,
    ignore_warnings,
    op,
    plane,
    profile,
    real,
    rows,
    synthetic,
    threads,
    tpu,
)
from tools.synthetic_clocks import COMPLETION_PS, LAUNCH_PS, Loop

US = 10**6
AHEAD = {"period_ps": 200 * US, "work_ps": 3000 * US}  # the host runs ahead, and the device never waits
TRACES = SHARED.parent / "traces"
EVERY_FILE = [*SAMPLES, *REAL, *sorted(TRACES.glob("**/*.xplane.pb*"))]


def clock(found):
    return found.clocks().row(0, named=True)


def launches(found):
    """Each link from a host to a device, with the start of both."""
    starts = found.events.select("host", "event_id", "start_ps", "plane_kind")
    return (
        found.flows.drop_nulls("to_device")
        .join(starts, left_on=["host", "to_event_id"], right_on=["host", "event_id"])
        .join(starts, left_on=["host", "from_event_id"], right_on=["host", "event_id"], suffix="_of_launch")
        .filter(plane_kind_of_launch="host")
        .sort("to_device", "start_ps")
        .collect()
    )


@pytest.mark.parametrize("first_run_id", [None, 5, 2**40 + 2**27 - 3], ids=["order", "ids", "wide ids"])
@pytest.mark.parametrize("offsets", [(463,), (-3000,), (4200, -700), (90_000,)], ids=str)
@pytest.mark.parametrize("pace", [{}, AHEAD], ids=["waits", "runs ahead"])
def test_a_planted_offset_is_found(first_run_id, offsets, pace):
    found = synthetic(Loop(tuple(each * US for each in offsets), first_run_id=first_run_id, **pace))
    for planted, row in zip(offsets, found.clocks().rows(named=True), strict=True):
        assert row["min_offset_ps"] // US == planted - LAUNCH_PS // US
        assert row["max_offset_ps"] // US == planted + COMPLETION_PS // US
        assert row["min_offset_ps"] <= row["offset_ps"] <= row["max_offset_ps"]
        assert (row["launches"], row["completions"], row["note"]) == (8, 8, None)
        assert row["method"] == ("order" if first_run_id is None else "ids")
    assert found.flows.collect()["aligned_delay_ps"].min() >= 0


@pytest.mark.parametrize(
    "shape",
    [
        {"traced_calls": range(2, 8)},
        {"traced_calls": range(5)},
        {"traced_modules": range(5)},
        {"traced_modules": range(3, 8)},
        {"traced_modules": range(1, 8), "has_completions": False},
        {"traced_calls": range(1, 8), "functions": ("<lambda>", "b"), "period_ps": 1000 * US},
        {"has_completions": False, **AHEAD},
    ],
    ids=str,
)
def test_order_pairs_each_module_with_its_own_call(shape):
    loop = Loop((463 * US,), **shape)
    found = synthetic(loop)
    both = sorted(set(loop.traced_calls or range(8)) & set(loop.traced_modules or range(8)))
    assert rows(launches(found), pl.col("start_ps_of_launch") // US, pl.col("start_ps") // US + 463) == [
        (loop.call_starts[call] // US, loop.module_starts[call] // US) for call in both
    ]
    assert abs(clock(found)["offset_ps"] - 463 * US) <= LAUNCH_PS


@pytest.mark.parametrize(
    "loop",
    [
        # Equal counts, from different calls.
        Loop(traced_calls=range(1, 8), traced_modules=range(7)),
        Loop(traced_calls=range(1, 8), traced_modules=range(7), has_completions=False),
        Loop(
            (0,),
            period_ps=2999 * US,
            work_ps=3000 * US,
            traced_calls=range(2, 8),
            traced_modules=range(6),
            has_completions=False,
        ),
        # An offset of several periods, and a queue of unknown depth.
        Loop(period_ps=1000 * US, traced_modules=range(1, 8)),
        Loop(traced_modules=range(5), **AHEAD),
    ],
)
def test_order_does_not_guess(loop):
    found = synthetic(loop)
    assert launches(found).height == 0
    if loop.has_completions:
        assert clock(found)["offset_ps"] == loop.offsets_ps[0] + COMPLETION_PS
        assert clock(found)["note"] == "only completions bound it"
    else:
        assert (clock(found)["offset_ps"], clock(found)["method"]) == (None, None)
        assert "by id or by order" in clock(found)["note"]


def test_order_needs_the_names_to_agree():
    def paired(*functions):
        calls = [event(f"PjitFunction({name})", n * 10, 5) for n, name in enumerate(functions)]
        modules = [event("jit_a(1)", 100, 5), event("jit_b(2)", 200, 5)]
        return rows(
            profile(tpu(lines={"XLA Modules": modules}), threads(calls)).flows, "from_name", "to_name"
        )

    assert paired("a", "elsewhere", "b") == [("PjitFunction(a)", "jit_a(1)"), ("PjitFunction(b)", "jit_b(2)")]
    assert paired("b", "a") == paired("c", "d") == []


def test_launches_of_other_runs_are_not_paired_by_order():
    host = threads([event("TpuLoadedExecutable::Execute", 0, 9), event("DoEnqueueProgram", 1, 1, run_id=8)])
    assert (
        rows(profile(tpu(lines={"XLA Modules": [event("m(1)", 20, 5, run_id=7)]}), host).flows, "kind") == []
    )


def test_a_completion_is_no_launch():
    module = event("m(1)", 0, 100 * US, run_id=7)
    found = profile(
        tpu(lines={"XLA Modules": [module]}), threads([event("CompleteCallbacks", 120 * US, 1, run_id=7)])
    )
    assert rows(found.flows, "kind", "from_name", "delay_ps") == [("completion", "m(1)", 120 * US)]
    assert rows(found.clocks(), "offset_ps", "min_offset_ps", "max_offset_ps") == [(0, None, 20 * US)]


def test_a_completion_that_shares_its_launchs_context():
    context = {"_c": 3, "_ct": 12}
    host = threads(
        [event("DoEnqueueProgram", 900 * US, 1, _p=3, _pt=12)],
        [event("CompleteCallbacks", 1100 * US, 1, **context)],
    )
    found = profile(tpu(lines={"XLA Modules": [event("m(1)", 0, 100 * US, **context)]}), host)
    assert rows(found.clocks(), "offset_ps", "min_offset_ps", "max_offset_ps") == [
        (950 * US, 900 * US, 1000 * US)
    ]


@pytest.mark.parametrize(("has_launches", "late_end"), [(True, 300), (True, 5000), (False, 50_000)])
def test_an_end_that_is_recorded_late_bounds_nothing(has_launches, late_end):
    ends = [100, 100, late_end, 100]
    modules = [event("m(1)", (n * 10**5 + 30) * US, end * US, run_id=n) for n, end in enumerate(ends)]
    host = [event("CompleteCallbacks", (n * 10**5 + 150) * US, 1, run_id=n) for n in range(4)]
    host += [event("DoEnqueueProgram", n * 10**5 * US, 1, run_id=n) for n in range(4) if has_launches]
    found = profile(tpu(lines={"XLA Modules": modules}), threads(host))
    assert rows(found.clocks(), "offset_ps", "max_offset_ps", "misfits") == [(0, 20 * US, 1)]


def test_a_module_that_was_cut_off_counts_by_its_ops():
    host = [
        event("DoEnqueueProgram", 68_990 * US, 1, run_id=1),
        event("CompleteCallbacks", 69_120 * US, 1, run_id=1),
    ]
    chip = tpu(
        op("a", 69_000 * US, 100 * US), lines={"XLA Modules": [event("m(1)", 0, 160_000 * US, run_id=1)]}
    )
    assert rows(profile(chip, threads(host)).clocks(), "offset_ps", "min_offset_ps", "max_offset_ps") == [
        (0, -10 * US, 20 * US)
    ]


@pytest.mark.parametrize(("delay", "offset"), [(-700, 700 * US), (8, 0), (5000, None)])
def test_launches_alone(delay, offset):
    kernels = [event("k", (1000 + delay) * US, US, correlation_id=1)]
    found = profile(gpu(kernels), gpu(number=1), threads([event("launch", 1000 * US, US, correlation_id=1)]))
    assert rows(found.clocks(), "offset_ps", "min_offset_ps") == [(offset, -delay * US), (None, None)]
    assert ("queue" in clock(found)["note"]) == (offset is None)
    assert found.clocks()["note"][1] == "no work was traced on this device"


def test_cores_without_launches_of_their_own():
    assert rows(xf.example("jax_cpu").clocks(), "device", "offset_ps", "method") == [
        ("CPU:0", 0, "same_clock")
    ]
    found = profile(
        tpu(op("a", 0, 5), lines={"XLA Modules": [event("m(1)", 0, 5, run_id=1)]}),
        plane("/device:TPU:0 SparseCore 0", {"Sparse Core Ops": [op("b", 1, 2)]}),
        threads([event("DoEnqueueProgram", 70, 1, run_id=1)]),
    )
    assert rows(found.clocks(), "offset_ps", "method") == [(70, "ids"), (70, "chip")]
    assert rows(found.filter(device="TPU:0 SparseCore 0").clocks(), "offset_ps", "method") == [(70, "chip")]


@pytest.mark.parametrize("lead", [0, 198_000 * US, -9000 * US])
def test_gaps_are_blamed_by_the_hosts_clock(lead):
    loop = Loop(period_ps=1000 * US, op_clock_lead_ps=lead)
    found = synthetic(loop)
    gaps = found.idle_gaps().sort("start_ps")
    assert gaps["host_activity"].to_list() == ["log_metrics"] * 7
    assert (gaps["host_start_ps"] - (loop.module_starts[:-1] + loop.work_ps)).abs().max() <= LAUNCH_PS
    assert clock(found)["op_clock_distance_ps"] == abs(lead)


@ignore_warnings
def test_lost_time_is_no_gap():
    dropped = {
        "XLA TraceMe": [event("Trace Buffers Dropped", 20, 60), event("Trace Buffers Dropped", 110, 90)]
    }
    host = threads([event("early", 10, 10), event("unseen", 20, 60), event("late", 80, 20)])
    found = profile(
        tpu(op("a", 0, 10), op("b", 100, 10), op("c", 200, 10), op("d", 215, 5), lines=dropped), host
    )
    assert rows(found.idle_gaps(), "start_ps", "end_ps", "op_before", "op_after", "host_activity") == [
        (80, 100, None, "b", "late"),
        (10, 20, "a", None, "early"),
        (210, 215, "c", "d", None),
    ]
    assert found.idle_gaps(min_duration_ps=21).height == 0
    assert found.idle_gaps()["host_start_ps"].null_count() == 3


def test_perfetto_shows_work_after_its_launch(tmp_path):
    loop = Loop()
    slices = replay(synthetic(loop), tmp_path)
    calls = {each.flow_ids[0]: start for each, start, *_ in slices if each.flow_ids and "Pjit" in each.name}
    delays = [start - calls[each.flow_ids[0]] for each, start, *_ in slices if each.name == "jit_step(1)"]
    assert len(delays) == 8
    assert all(0 < delay * 1000 <= 2 * LAUNCH_PS for delay in delays)


def test_steps_follow_links_by_order():
    assert synthetic(Loop()).steps()["step"].to_list() == list(range(100, 108))


@pytest.mark.parametrize(
    ("name", "launch"), [("synthetic_tpu", "DoEnqueueProgram"), ("synthetic_gpu", "cuLaunchKernel")]
)
def test_each_module_run_has_its_launch(name, launch):
    found = xf.example(name)
    launched = found.launches.filter(paired_by="ids").join(
        found.host_events.filter(name=launch), left_on="launch_ps", right_on="start_ps"
    )
    assert (
        launched.unique(["device", "event_id"]).collect().height
        == spaces.main_cores(found.module_runs.collect()).height
    )


@pytest.mark.parametrize("ordinal", [{}, {"device_ordinal": 0}])
def test_merged_hosts_keep_their_own_launches(ordinal):
    def host(offset):
        chip = tpu(lines={"XLA Modules": [event("m(1)", 0, 5, run_id=1)]})
        return profile(chip, threads([event("DoEnqueueProgram", offset, 1, run_id=2**30 + 1, **ordinal)]))

    merged = xf.merge([host(70), host(30), host(50)])
    assert rows(merged.clocks(), "device", "offset_ps") == [("TPU:0", 70), ("TPU:1", 30), ("TPU:2", 50)]


def test_each_process_has_its_own_context_ids():
    def process(number, *events):
        return plane("/host:CPU", {"thread": events}, process_id=Unsigned(number))

    found = profile(
        process(1, event("send 1", 0, 1, _p=5, _pt=1), event("enqueue", 2, 1, _p=5, _pt=12)),
        process(2, event("send 2", 5, 1, _p=5, _pt=1), event("own", 9, 1, _c=5, _ct=1)),
        process(3, event("named", 9, 1, _c=5, _ct=1, _pid=1), event("stranger", 11, 1, _c=5, _ct=1)),
        tpu(lines={"XLA Modules": [event("m(1)", 20, 5, _c=5, _ct=12)]}),
    )
    assert rows(found.flows, "from_name", "to_name") == [
        ("send 2", "own"),
        ("send 1", "named"),
        ("enqueue", "m(1)"),
    ]


def test_a_device_clock_that_is_behind():
    if not (case := SHARED.parent / "cases" / "device_clock_behind").exists():
        pytest.skip("the cases are not at hand")
    found = xf.read(case)
    assert 3930 * US <= clock(found)["offset_ps"] <= 4030 * US
    assert set(found.idle_gaps()["host_activity"]) == {"log_metrics"}


@ignore_warnings
@pytest.mark.parametrize("path", EVERY_FILE, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.slow
def test_no_launch_comes_after_its_work(path):
    found = xf.read(path)
    offsets = found.clocks()
    linked = launches(found).join(offsets, left_on="to_device", right_on="device", how="left")
    assert (linked["start_ps"] + linked["offset_ps"] >= linked["start_ps_of_launch"]).all(ignore_nulls=False)
    assert offsets.filter(pl.col("offset_ps").is_null())["note"].null_count() == 0


def test_real_flows_point_forwards():
    found = xf.read(real("tpu_v6e_torchxla"))
    flows = found.flows.collect()
    assert flows["delay_ps"].min() > 0
    assert rows(flows.filter(kind="completion"), "to_name") == [("CompleteCallbacks",)] * 9
    # The host is 11 runs ahead, so no launch is that of a traced module. Order must not say otherwise.
    assert launches(found).height == launches(_without_ids(found)).height == 0


def _without_ids(found):
    kept = ["plane", "line", "line_id", "name", "start_ps", "duration_ps", "device_ordinal"]
    return xf.from_events(found.events.select(kept))


def test_order_finds_what_real_ids_say():
    found = xf.read(real("tpu_v6e_4chips"))
    by_ids, by_order = launches(found), launches(_without_ids(found))
    assert by_ids.height == 414
    assert rows(by_order, "to_device", "start_ps") == rows(by_ids, "to_device", "start_ps")
    # Each enqueue comes after its own call.
    assert (by_order["start_ps_of_launch"] < by_ids["start_ps_of_launch"]).all()
    assert (
        _without_ids(found).clocks()["offset_ps"].to_list()
        == found.clocks()["offset_ps"].to_list()
        == [0] * 4
    )
    assert found.clocks()["op_clock_distance_ps"].max() // 10**9 == 198
