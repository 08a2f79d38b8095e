"""The critical path and predictions, on loops whose dependencies are planted. Times are milliseconds."""

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.answers.test_idle_causes import FETCH, MS, at, call, ran
from tests.spaces import done, event, lookup, op, plane, profile, rows, threads, tpu
from tools.synthetic_communication import Loop
from tools.synthetic_tpu import Job
from xprof_frames import cli

STEPS, US = 6, 10**6


def predicted(found, *conditions, **change):
    result = found.what_if(*conditions, **change)
    assert result["replayed_step_time_ps"].equals(result["step_time_ps"], check_names=False)
    return result["predicted_step_time_ps"].item() / MS


def on_path(found, by, *keys):
    """Per step."""
    steps = found.critical_path().filter("is_steady")["step"].n_unique()
    return {
        key: time / MS / steps
        for key, time in lookup(found.critical_path(by), *(keys or [by]), "time_ps").items()
    }


def kernels(period, *streams, number=0):
    """A GPU that runs each stream's `(name, start, end)` in every step."""

    def of_stream(stream):
        return [
            at(
                name,
                step * period + start,
                step * period + end,
                hlo_op=name,
                hlo_module="jit_step",
                program_id=1,
                correlation_id=step,
                run_id=step + 1,
            )
            for step in range(STEPS)
            for name, start, end in stream
        ]

    marks = [at(str(step), step * period, step * period + period) for step in range(STEPS)]
    lines = {f"Stream #{n}": of_stream(stream) for n, stream in enumerate(streams)} | {"Steps": marks}
    return plane(f"/device:GPU:{number}", lines, id=number)


def test_work_beside_the_path_gains_nothing():
    found = profile(kernels(100, [("long", 0, 100)], [("short", 10, 70)]))
    assert predicted(found, name="short") == 100
    assert predicted(found, name="long", speedup=1.25) == 80
    assert predicted(found, name="long", speedup=10) == 60
    assert predicted(found, "name = 'long'", speedup=0.5) == 200


def two_gpus():
    """GPU:0 works for 60 and GPU:1 for 40. Their all-reduce then takes 10."""
    return profile(
        *(
            kernels(70, [(name, 0, time), ("all-reduce.1", time, 70)], number=n)
            for n, (name, time) in enumerate([("slow", 60), ("fast", 40)])
        )
    )


def test_the_path_moves_to_another_device():
    found = two_gpus()
    assert on_path(found, "op", "name") == {"slow": 60, "all-reduce.1": 10}
    assert rows(found.critical_path().filter(step=2, cause="compute"), "device", "duration_ps") == [
        ("GPU:0", 60 * MS)
    ]
    assert predicted(found, name="fast") == 70
    assert [predicted(found, name="slow", speedup=each) for each in (1.2, 2, 10)] == [60, 50, 50]
    assert predicted(found, device="GPU:0", activity="compute") == 50
    assert predicted(found, activity="collective") == 65


def test_changes_combine():
    found = two_gpus()
    assert [predicted(found, without=each) for each in ("stragglers", "collectives", "copies", "host")] == [
        50,
        60,
        70,
        70,
    ]
    assert predicted(found, without=["stragglers", "collectives"]) == 40
    assert predicted(found, activity="compute", without="collectives") == 30


@pytest.mark.parametrize(("name", "without"), [("all-gather.1", "collectives"), ("MemcpyH2D", "copies")])
def test_what_is_hidden_becomes_exposed(name, without):
    found = profile(kernels(120, [("first", 0, 100), ("second", 100, 120)], [(name, 0, 60)]))
    assert predicted(found, without=without) == 120
    assert [predicted(found, name="first", speedup=each) for each in (1.25, 2)] == [100, 80]
    assert predicted(found, name="first", without=without) == 70


def async_loop(compute, wait, shown=None):
    """A TPU starts an all-gather, computes, and then waits for it."""
    ops, period = [], 1 + compute + wait
    for start in range(0, STEPS * period, period):
        ops += [
            op("all-gather-start.1", start * MS, MS, "all-gather-start"),
            op("work", (start + 1) * MS, compute * MS),
            done("all-gather-done.1", (start + 1 + compute) * MS, wait * MS, of="all-gather-start.1"),
        ]
    starts = range(0, STEPS * period, period)
    lines = {"XLA Modules": [at("jit_f(1)", start, start + period) for start in starts]}
    if shown:
        lines["Async XLA Ops"] = [
            op("all-gather-start.1", start * MS, shown * MS, "all-gather-start") for start in starts
        ]
    return profile(tpu(*ops, lines=lines))


def test_a_done_op_waits_for_its_start():
    assert predicted(async_loop(99, 20), name="work") == 120
    assert predicted(async_loop(99, 20), without="collectives") == 99
    assert predicted(async_loop(100, 1, shown=80), name="work") == 81
    assert predicted(async_loop(100, 1), name="work") == 52  # nothing tells when it ended


@pytest.mark.parametrize("hosts", [1, 2])
def test_groups_do_not_wait_for_each_other(hosts):
    job = Loop(members=((0, 1), (2, 3)), hosts=hosts, late={1: 400}, clock_ahead={1: 70})
    found = xf.read(job.profiles(), as_run="job")
    last = found.runs["hosts"][0][-1]
    other_group = {"host": last} if hosts == 2 else {"device": ["GPU:2", "GPU:3"]}
    # Two of the four devices gain 250 µs, so the median step gains half of that.
    assert predicted(found, activity="compute", **other_group) == 2 - 0.125


@pytest.mark.parametrize(
    "kind", [{}, {"is_tpu": True}, {"is_tpu": True, "has_barrier": True}], ids=["GPU", "TPU", "barrier"]
)
def test_the_path_goes_through_a_late_device(kind):
    found = xf.read(Loop(late={2: 400}, **kind).profiles(), as_run="job")
    assert predicted(found, without="stragglers") == 1.6
    waiting = found.critical_path().filter(cause="unknown", step=5)
    assert waiting["device"].str.tail(1).unique().to_list() == ["2"]


def host_loop(loader, waits, is_named=True):
    """The loader takes so long and the CPU 50. Unless the host waits for each result, the two overlap."""
    main, device, period = [], [], loader + 50 if waits else max(loader, 50)
    for step in range(STEPS):
        start = 1 + step * period
        main += [call(start - 1, start), *([at(FETCH, start, start + 50)] if waits else [])]
        main += [at("load_batch", start + period - loader, start + period - 1)] if is_named else []
        device.append(ran(start, start + 50, step + 1))
    return profile(threads(main, device))


def test_a_host_that_waits_adds_its_time_and_one_that_runs_ahead_sets_the_pace():
    waiting, ahead = host_loop(80, waits=True), host_loop(80, waits=False)
    assert [predicted(each, name="dot") for each in (waiting, ahead)] == [105, 80]
    assert [predicted(each, without="host") for each in (waiting, ahead)] == [50, 50]
    assert rows(ahead.critical_path().filter(step=2), "cause", "name", "duration_ps") == [
        ("host", "load_batch", 80 * MS)
    ]


def test_a_speedup_with_no_condition_holds_for_all_ops():
    found = host_loop(80, waits=True)
    assert [predicted(found), predicted(found, speedup=2), predicted(found, speedup=5)] == [130, 105, 90]


def test_a_gain_in_some_steps_only_is_noted():
    starts = [1 + 51 * step + 300 * (step // 4) for step in range(10)]
    main = [call(start - 1, start) for start in starts]
    main += [at(FETCH, start, start + 50) for start in starts]
    main += [at("save", starts[step] + 50, starts[step + 1] - 1) for step in (3, 7)]
    device = [ran(start, start + 50, number + 1) for number, start in enumerate(starts)]
    stalling = profile(threads(main, device)).what_if(without="host")
    assert stalling["speedup"].item() < 1.1
    assert "only some steps gain" in stalling["note"].item()
    assert host_loop(80, waits=True).what_if(without="host")["note"].item() is None


def test_a_host_with_no_events_sets_the_pace_if_it_launches_evenly():
    times = [50, 40, 56, 44, 53, 47, 50, 41]
    main = [call(80 * step, 80 * step + 1) for step in range(len(times))]
    device = [ran(80 * step + 1, 80 * step + 1 + time, step + 1) for step, time in enumerate(times)]
    assert predicted(profile(threads(main, device)), name="dot") == 80


def test_a_faster_device_catches_up_with_its_launches():
    launches = [at("cuLaunchKernel", 30 * step, 30 * step + 1, correlation_id=step) for step in range(STEPS)]
    found = profile(kernels(50, [("work", 0, 50)]), threads(launches))
    assert [predicted(found, name="work", speedup=each) for each in (1.25, 5)] == [40, 30]


def test_a_host_that_keeps_its_lead_is_held_back():
    launches = [
        at("cuLaunchKernel", 50 * step - 9, 50 * step - 8, correlation_id=step) for step in range(1, STEPS)
    ]
    assert predicted(profile(kernels(50, [("work", 0, 50)]), threads(launches)), name="work") == 25


def test_an_offload_counts_as_far_as_the_core_waits_for_it():
    found = spaces.synthetic(Job(chips=1, noise=0))
    wait = found.steps().filter("is_steady", device="TPU:0")["offload_wait_ps"].median()
    gain = found.what_if(core_type="SPARSE_CORE", speedup=2)["mean_gain_ps"].item()
    assert gain == pytest.approx(found.offloads()["sparsecore_time_ps"].median() / 2, abs=10) and gain < wait
    assert lookup(found.critical_path("cause"), "cause", "time_ps")["offload"] > 0


@spaces.ignore_warnings
@spaces.every_profile
def test_the_stretches_of_a_step_have_no_holes_and_add_up(path):
    found = xf.read(path)
    stretches, steps = found.critical_path(), found.steps().drop_nulls("device")
    assert (stretches["start_ps"].shift(-1) == stretches["end_ps"]).all()
    periods = steps.group_by("step").agg(least=pl.min("period_ps"), most=pl.max("period_ps")).drop_nulls()
    sums = stretches.group_by("step").agg(pl.sum("duration_ps")).join(periods, on="step")
    assert sums.height == periods.height
    assert sums["duration_ps"].is_between(sums["least"], sums["most"]).all()
    assert found.critical_path(["step", "op"])["time_ps"].sum() == stretches["duration_ps"].sum()


@pytest.mark.slow
def test_a_real_job_of_four_hosts():
    found = xf.read(spaces.shared("traces/nvidia_pax_4hosts"))
    ((measured, replayed),) = rows(found.what_if(), "step_time_ps", "replayed_step_time_ps")
    assert replayed == pytest.approx(measured, rel=0.01)
    longest = found.critical_path().filter(step=0).top_k(1, by="duration_ps")
    assert rows(longest, "host", "cause") == [("rank0", "late_start")]


def test_a_finding_has_the_predicted_time():
    """A host that launches every 90 ms leaves only 10 of the 40 exposed ms to gain."""
    exposed = profile(kernels(100, [("work", 0, 60), ("all-reduce.1", 60, 100)]))
    launches = [at("cuLaunchKernel", 90 * step, 90 * step + 1, correlation_id=step) for step in range(STEPS)]
    paced = profile(kernels(100, [("work", 0, 60), ("all-reduce.1", 60, 100)]), threads(launches))
    assert [each.findings("exposed_collective")["time_ps"].item() / MS for each in (exposed, paced)] == [
        40,
        10,
    ]


def test_what_the_trace_lacks_is_said():
    one_host = xf.read(Loop(hosts=2).profiles()[0])
    assert "members of collectives are unknown or missing" in one_host.what_if()["note"].item()
    stepless = profile(tpu(op("a", 0, 10), op("b", 10, 30))).what_if(name="b")
    assert rows(stepless, "step_time_ps", "predicted_step_time_ps") == [(40, 25)]
    assert "the whole trace stands for one step" in stepless["note"].item()
    lost = tpu(
        op("a", 0, 10), op("b", 90, 10), lines={"XLA TraceMe": [event("Trace Buffers Dropped", 10, 80)]}
    )
    assert "lost time" in profile(lost).what_if()["note"].item()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "nothing"}, "selects no op"),
        ({"name": "slow", "speedup": 0}, "above 0"),
        ({"name": "slow", "speedup": float("nan")}, "above 0"),
        ({"without": "straglers"}, "did you mean 'stragglers'"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(xf.UsageError, match=message):
        two_gpus().what_if(**change)


def test_the_commands(tmp_path, capsys):
    (file,) = two_gpus().write_xspace(tmp_path)
    flags = ["--where", "name = 'slow'", "--speedup", "1.2x", "--without", "Collectives"]
    assert cli.main(["what-if", file, *flags, "--columns", "predicted_step_time"]) == 0
    assert capsys.readouterr().out.split()[1:] == ["50.0", "ms"]
    assert cli.main(["critical-path", file, "--by", "op"]) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("slow")


def test_the_path_is_drawn_on_its_devices_row():
    found = two_gpus()
    chart = xf.plot.timeline(found.timeline(70 * MS, 130 * MS), found.critical_path()).to_dict()
    marks = next(each for each in chart["datasets"].values() if "order" in each[0])
    assert [(each["x"], each["y"]) for each in marks] == [(0, 0.5), (60, 0.5)]
