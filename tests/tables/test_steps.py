"""Steps: their time, what they cover, their numbers across a run, and which are steady."""

import pickle

import polars as pl
import pytest

import xprof_frames as xf
from tests.loops import chip, loop
from tests.spaces import Unsigned, event, gpu, op, profile, real, rows, shared, space, threads, tpu
from xprof_frames import cli
from xprof_frames.core import shard

FORWARD, BACKWARD, UPDATE = ("jit_forward", 1, 30), ("jit_backward", 2, 60), ("jit_update", 3, 10)
UNEVEN = [1000, 1040, 980, 1010, 1060, 990, 1030, 970]


def spans(found):
    return rows(found.steps(), "step", "start_ps", "duration_ps")


@pytest.fixture
def stalled(tmp_path):
    for name, pause in (("base", 0), ("stalled", 50)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "h.xplane.pb").write_bytes(space(chip(loop([100] * 8, pause))))
    return tmp_path


def test_step_time_runs_from_start_to_start(stalled):
    found = xf.read(stalled)
    assert found.trend("step_time_ps")["value"].to_list() == [100, 150]
    assert found.trend("device_time_ps")["value"].to_list() == [100, 100]
    slow = found.filter(run="stalled")
    assert slow.steps()["gap_ps"].to_list() == [*[50] * 7, None]
    assert "median 150 ps" in slow.summary()
    assert "device time 100 ps" in slow.summary()
    bars = pl.DataFrame(xf.plot.steps(slow.steps()).to_dict()["datasets"].popitem()[1])
    assert bars.filter(step=0)["value"].sum() == 150


@pytest.mark.parametrize(
    ("gate", "status"), [([], 1), (["--gate", "step-time"], 1), (["--gate", "op-time"], 0)]
)
def test_the_gate_sees_a_stall(stalled, gate, status, capsys):
    assert cli.main(["diff", f"{stalled}/base", f"{stalled}/stalled", "--fail-above", "5%", *gate]) == status
    assert "op time +0.0%, step time +50.0%, device time +0.0%" in capsys.readouterr().err


def test_one_step_has_no_step_time(tmp_path, capsys):
    (file,) = profile(chip(loop([100]))).write_xspace(tmp_path)
    assert rows(xf.read(file).trend("step_time_ps"), "value", "note") == [(None, "too few steady steps")]
    assert "too few for a step time" in xf.read(file).summary()
    assert cli.main(["diff", file, file, "--fail-above", "5%", "--gate", "step-time"]) == 2
    assert "needs two steady steps" in capsys.readouterr().err


def test_a_trend_per_step_says_when_warm_up_weighs_on_it():
    slow_start = profile(chip(loop([600, 100, 100, 100, 100])))
    assert rows(slow_start.trend(), "value", "note") == [
        (200, "includes warm-up, which adds 100% to the mean step")
    ]
    assert rows(slow_start.trend(per="run"), "value", "note") == [(1000, None)]
    assert rows(profile(chip(loop([140, 100, 100, 100, 100]))).trend(), "value", "note") == [(108, None)]


def test_the_summary_gives_the_mean_where_stalls_are_rare():
    sequence = [*loop([100] * 3), 400] * 3
    assert "mean step time 200 ps" in profile(chip(sequence)).summary()


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ([FORWARD, BACKWARD, UPDATE, 25] * 4, [(n, 125 * n, 100) for n in range(4)]),
        ([FORWARD, BACKWARD, UPDATE] * 4, [(n, 100 * n, 100) for n in range(4)]),
        (([FORWARD, BACKWARD, UPDATE, 25] * 5)[2:-3], [(n, 35 + 125 * n, 100) for n in range(3)]),
        ([("jit_step", 1 + n // 3, 100) for n in range(9)], [(n, 100 * n, 100) for n in range(9)]),
        ([(f"Graph.{n}", n, 100) for n in (1, 2, 2, 3, 2, 3)], [(n, 100 * n, 100) for n in range(6)]),
        ([("Graph.1", 1, 40), ("Graph.2", 2, 60)] * 3, [(n, 100 * n, 100) for n in range(3)]),
        ([*[("Graph.1", 1, 100)] * 3, ("Graph.2", 2, 1), ("Graph.1", 1, 100)], [(0, 0, 100), (1, 100, 100), (2, 200, 100), (3, 301, 100)]),
        ([("jit_init", 9, 900), *loop([100] * 3)], [(n, 900 + 100 * n, 100) for n in range(3)]),
        ([("dot", 1, 20), ("dot", 1, 20), ("exp", 2, 15), ("dot", 3, 30), ("add", 4, 15)] * 3, [(n, 100 * n, 100) for n in range(3)]),
        ([("jit_init", 9, 5), 995, FORWARD, BACKWARD, UPDATE], [(0, 1000, 100)]),
        ([each for n, name in enumerate("abcde") for each in (("dot", 10 + n, 50), (name, n, 10))], []),
    ],
    ids=["several programs", "with no pause", "cut at both ends", "recompiles", "numbered graphs", "graphs in turn",
         "a tiny graph", "a long start", "eager", "one turn", "no loop"],
)  # fmt: skip
def test_steps_cover_the_loop(sequence, expected):
    assert spans(profile(chip(sequence))) == expected


def test_work_that_names_no_program_joins_its_step():
    named = {"hlo_module": "m", "program_id": 1}
    kernels = [
        each
        for at in range(0, 300, 100)
        for each in (
            event("MemcpyH2D", at, 5),
            event("a", at + 10, 10, hlo_op="a", **named),
            event("library", at + 20, 10),
            event("b", at + 30, 10, hlo_op="b", **named),
        )
    ]
    assert rows(profile(gpu(kernels)).steps(), "start_ps", "duration_ps", "ops") == [
        (100 * n, 40, 4) for n in range(3)
    ]


def test_a_recompile_to_fewer_ops_cuts_nothing_off():
    counts = [4, 4, 4, 2, 2]
    ops = [op("a", 100 * n + k, 1) for n, count in enumerate(counts) for k in range(count)]
    found = profile(tpu(*ops, lines={"Steps": [event(str(n), 100 * n, 50) for n in range(5)]}))
    assert found.steps()["is_steady"].all()


def test_a_cut_off_module_ends_with_its_ops():
    ops = [op(f"a{k}", 100 * n + 25 * k, 25) for n, count in enumerate([4, 4, 4, 1]) for k in range(count)]
    modules = [event("m(1)", 100 * n, 100 if n < 3 else 900) for n in range(4)]
    assert spans(profile(tpu(*ops, lines={"XLA Modules": modules})))[-1] == (3, 300, 25)


def annotations(count, first=0):
    return [event("train", 100 * n, 95, step_num=70 + n) for n in range(first, count)]


@pytest.mark.parametrize("count", [4, 6], ids=["in order", "by time"])
def test_steps_with_no_links_take_their_annotations_numbers(count):
    found = profile(threads(annotations(count)), chip(loop([80] * 4, 20), start=5 if count == 6 else 250))
    assert found.steps()["step"].to_list() == found.ops.collect()["step"].to_list() == [70, 71, 72, 73]


def test_a_steps_line_takes_the_numbers_of_the_annotations_that_launched_it():
    """The device is a step behind, and the first step that it shows was launched before the capture."""
    launches = [event("DoEnqueueProgram", 100 * n + 1, 5, run_id=n + 1, device_ordinal=0) for n in range(4)]
    lines = {
        "Steps": [event(str(n), 100 * n, 100) for n in range(4)],
        "XLA Modules": [event("m(1)", 100 * n, 100, run_id=Unsigned(n)) for n in range(4)],
    }
    found = profile(
        threads(annotations(4) + launches), tpu(*(op("a", 100 * n, 90) for n in range(4)), lines=lines)
    )
    assert found.steps()["step"].to_list() == found.ops.collect()["step"].to_list() == [69, 70, 71, 72]


def test_ops_follow_their_run_id_where_jax_runs_ahead():
    python = [event("train", 10 * n, 5, step_num=70 + n, _p=n, _pt=1) for n in range(3)]
    python += [event("Execute", 10 * n + 1, 2, run_id=n) for n in range(3)]
    pool = [event("task", 1, 400, _c=0, _ct=1)]
    pool += [event("Thunks", 100 * n + 1, 95, run_id=n) for n in range(3)]
    pool += [event("dot", 100 * n + 2, 90, hlo_op="dot", hlo_module="m", run_id=n) for n in range(3)]
    found = profile(threads(python, pool))
    assert rows(found.steps(), "step", "source") == [(70 + n, "annotation") for n in range(3)]
    assert rows(found.events.filter(name="Thunks"), "step") == [(70,), (71,), (72,)]


def accumulating(queued=0, recorded=9, first_is_inline=False):
    """Three steps of two `grad` and one `apply`, all called at once, behind `queued` earlier runs.

    All runs are linked to the first call, as with a JAX whose launches have no run id.
    """
    functions = ["grad", "grad", "apply"] * 3
    python = [event("train", 30 * n + 20, 30, step_num=70 + n) for n in range(3)]
    python += [event(f"PjitFunction({name})", 10 * n + 21, 5) for n, name in enumerate(functions)]
    python += [event("Execute", 22, 2, _p=1, _pt=1, **({"run_id": queued} if first_is_inline else {}))]
    begin = 0 if queued else 30
    pool = [event("task", begin, 2000, _c=1, _ct=1)]
    for n, name in enumerate(["grad"] * queued + functions[:recorded]):
        pool.append(event(name, begin + 100 * n + 1, 90, hlo_op=name, hlo_module=f"jit_{name}", run_id=n))
    return profile(threads(python, pool))


@pytest.mark.parametrize("shape", [{}, {"first_is_inline": True}, {"queued": 2}], ids=str)
def test_ops_follow_the_order_of_calls_where_jax_runs_ahead(shape):
    found = accumulating(**shape)
    assert rows(found.steps(), "step", "source", "ops") == [(70 + n, "annotation", 3) for n in range(3)]
    steps = found.ops.sort("start_ps").collect()["step"].to_list()
    assert steps == [None] * shape.get("queued", 0) + [70] * 3 + [71] * 3 + [72] * 3


@pytest.mark.parametrize("first_is_inline", [False, True])
def test_calls_whose_runs_were_not_recorded_pair_with_none(first_is_inline):
    steps = accumulating(recorded=8, first_is_inline=first_is_inline).steps()
    assert set(steps["source"]) == {"module"}


def test_a_device_that_missed_a_step_counts_like_the_others():
    found = profile(chip(loop(UNEVEN)), chip(loop(UNEVEN[1:]), number=1, start=UNEVEN[0]))
    assert found.steps().filter(device="TPU:1")["step"].to_list() == list(range(1, 8))


def late_capture():
    """Host b begins to record two steps after host a, whose first step is slow."""
    times = [3000, *UNEVEN]
    return [
        space(chip(loop(times[:-1])), hostnames=["a"]),
        space(chip(loop(times[2:]), start=sum(times[:2])), hostnames=["b"]),
    ]


@pytest.fixture(params=["one shard", "a shard each", "a store", "one host of it", "pickled"])
def opened(request, tmp_path, monkeypatch):
    """A way to open two hosts, of which the second is looked at."""
    if request.param != "one shard":
        monkeypatch.setattr(shard, "SHARD_SIZE", shard._LEAST_HOST_SIZE)

    def open_hosts(hosts):
        if request.param == "a store":
            xf.convert(hosts, tmp_path, as_run="job")
            return xf.scan(tmp_path)
        found = xf.read(hosts, as_run="job")
        found = found.filter(host="b") if request.param in ("one host of it", "pickled") else found
        return pickle.loads(pickle.dumps(found)) if request.param == "pickled" else found

    return open_hosts


def test_hosts_share_one_numbering(opened):
    found = opened(late_capture())
    assert found.steps().filter(host="b")["step"].to_list() == list(range(2, 9))
    assert found.ops.filter(host="b").collect()["step"].to_list() == list(range(2, 9))


def test_clocks_that_differ_by_a_step_change_no_number():
    found = xf.read([space(chip(loop(UNEVEN), start=start)) for start in (0, 1020)], as_run="job")
    assert found.steps()["step"].to_list() == list(range(8)) * 2


def test_replicas_that_run_at_their_own_pace_keep_their_numbers():
    steps = xf.read(shared("job_cases/independent_replicas")).steps()
    assert steps.group_by("host").agg(pl.min("step"))["step"].to_list() == [0] * 4


def test_a_step_is_warm_up_on_all_hosts_or_none(opened):
    early, late = chip(loop([5000, 100, 100, 100])), chip(loop([100] * 4), start=4900)
    found = opened([space(early, hostnames=["a"]), space(late, hostnames=["b"])])
    assert found.steps().filter(host="b")["is_warmup"].to_list() == [True, False, False, False]
    assert "3 steady of 4" in found.summary()


def test_a_long_wait_after_the_first_step_is_warm_up():
    assert profile(chip([*loop([100], 900), *loop([100] * 4)])).steps().filter("is_warmup")[
        "step"
    ].to_list() == [0]


def test_answers_and_the_summary_can_keep_to_steady_steps(tmp_path, capsys):
    ops = [op("all-reduce", 0, 900, "all-reduce"), op("fusion", 900, 100)]
    for at in range(1000, 1400, 100):
        ops += [op("all-reduce", at, 10, "all-reduce"), op("fusion", at + 10, 70), op("between", at + 85, 5)]
    steps = [event("0", 0, 1000), *(event(str(n), 900 + 100 * n, 80) for n in range(1, 5))]
    found = profile(tpu(*ops, lines={"Steps": steps}))
    expected = [("fusion", 280), ("all-reduce", 40), ("between", 15)]
    assert rows(found.steady().op_metrics(), "name", "self_time_ps") == expected
    assert f"exposed collective {40 / 400:.1%}" in found.summary()
    assert "describe the steady steps" in found.summary()
    cli.main(
        ["ops", *found.write_xspace(tmp_path), "--steady", "--format", "csv", "--columns", "self_time_ps"]
    )
    assert capsys.readouterr().out.split() == ["self_time_ps", "280", "40", "15"]
    with pytest.raises(xf.UsageError, match="no steady steps: profile"):
        profile(tpu(op("a", 0, 1))).steady()


def test_the_cases():
    gap = shared("cases/gap_between_steps")
    assert cli.main(["diff", f"{gap}/base", f"{gap}/stalled", "--fail-above", "5%"]) == 1
    assert xf.read(gap).trend("step_time_ps")["value"].to_list() == [100e6, 150e6]
    several = xf.read(shared("cases/steps_in_several_programs")).steps()
    assert several["period_ps"].to_list() == [*[100 * 10**6] * 5, None]


@pytest.mark.slow
def test_real_loops():
    pax = xf.read(shared("traces/nvidia_pax_4hosts"))
    assert "exposed collective 3.9%" in pax.summary()
    assert rows(pax.steps(), "step", "is_warmup") == [(n, n == 0) for n in range(5)] * 4
    assert xf.read(real("rocm_jax_attention")).steps()["ops"].to_list() == [35] * 3
    assert xf.read(real("tpu_v6e_torchxla")).steps()["duration_ps"].max() < 21 * 10**9
