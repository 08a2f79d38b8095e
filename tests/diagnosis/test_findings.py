"""Each rule on a planted problem, and on the same loop without it. Times are milliseconds."""

import json

import polars as pl
import pytest

import xprof_frames as xf
from tests.answers.test_idle_causes import FETCH, MS, UPLOAD, at, call, ran
from tests.spaces import event, every_profile, ignore_warnings, op, profile, rows, space, threads, tpu
from tools import planted_problems
from tools.synthetic_communication import Loop
from xprof_frames import cli
from xprof_frames.diagnosis import findings, summary
from xprof_frames.hlo.patterns import search

STEPS = 40
PEAKS = {"peak_teraflops_per_second": 100.0, "peak_hbm_bw_gigabytes_per_second": 1000.0}


def host_loop(pause, doing=lambda start, end: [], has_calls=True):
    """A CPU computes for 50 ms, and then waits for so long while its host is `doing` something."""
    main, device = [], []
    for step in range(STEPS):
        start = 1 + step * (50 + pause)
        main += [call(start - 0.1, start), at("ExecuteReplicated.__call__", start - 0.05, start)]
        main += doing(start + 50, start + 49.9 + pause) if step < STEPS - 1 else []
        device.append(ran(start, start + 50, step + 1))
    return space(threads(main if has_calls else [], device))


def inside(name):
    return lambda start, end: [at(name, start, end)]


def loading(start, end):
    return [at("load_batch", start, end), at(UPLOAD, end - 0.01, end)]


def compiling(start, end):
    return [call(start, end), at("backend_compile_and_load", start, end)]


def tiny_calls(start, end):
    return [call(start + n / 5, start + n / 5 + 0.1, "tanh") for n in range(int(5 * (end - start)))]


def product(dtype, layer="mlp", wrapped="jvp({})", **costs):
    matrix = f"{dtype}[512,512]"
    text = f"%fusion.{len(layer)} = {matrix} fusion({matrix} %a, {matrix} %b), kind=kOutput"
    return text, "convolution fusion", {"tf_op": f"jit(f)/{wrapped.format(layer)}/dot_general:", **costs}


def device_loop(time, text, category, stats=None, dropped=(), has_modules=True):
    """Steps of 100 ms on a TPU: a 16-bit product, and then one more op for this long."""
    ops, modules = [], []
    for step in range(STEPS):
        modules.append(at("jit_f(1)", 100 * step, 100 * step + 100))
        for start, length, (expression, kind, more) in (
            (0, 100 - time, product("bf16", "attention")),
            (100 - time, time, (text, category, stats or {})),
        ):
            name, *_, keys, _ = op(expression.split()[0][1:], 0, 0, kind, meta=more)
            ops.append(event(expression, (100 * step + start) * MS, length * MS, display=name, meta=keys))
    lost = [at("Trace Buffers Dropped", *span) for span in dropped]
    return space(
        tpu(*ops, lines={"XLA Modules": modules if has_modules else [], "XLA TraceMe": lost}, **PEAKS)
    )


def plain(name, category, **stats):
    return f"%{name} = f32[8] {name.split('.')[0]}(f32[8] %x)", category, stats


def share_of_peak(share):
    return product("bf16", flops=int(share * 100e12 * 0.02), bytes_accessed=1000)


RECOMPUTED = "transpose(jvp(m))/checkpoint/rematted_computation/{}"
# The trace with the problem, its subject and time at stake, and the trace with too little of it.
CASES = {
    "input_bound": (
        host_loop(50, loading),
        "load_batch",
        50,
        host_loop(3, loading),
    ),
    "recompilation": (host_loop(50, compiling), "step", 50, host_loop(1, compiling)),
    "host_sync": (
        host_loop(50, lambda start, end: [at("log", start - 9, end), at(FETCH, start - 9, start)]),
        "log",
        50,
        host_loop(3, lambda start, end: [at("log", start - 9, end), at(FETCH, start - 9, start)]),
    ),
    "launch_bound": (host_loop(20, tiny_calls), None, 20, host_loop(3, tiny_calls)),
    "host_bound": (host_loop(50, inside("plan")), "plan", 50, host_loop(3, inside("plan"))),
    "garbage_collection": (
        host_loop(50, inside("$gc collect")),
        None,
        50,
        host_loop(3, inside("$gc collect")),
    ),
    "unexplained_idle": (host_loop(50, has_calls=False), None, 50, host_loop(3, has_calls=False)),
    **{
        rule: (device_loop(20, *kind), subject, time, device_loop(4, *kind))
        for rule, kind, subject, time in [
            ("exposed_collective", plain("all-reduce.1", "all-reduce"), "all-reduce.1", 20),
            ("exposed_copy", plain("infeed.1", "infeed"), "infeed.1", 20),
            ("offload_wait", plain("call-done.1", "async-done", offload_type="OFFLOAD_GATHER"), None, 20),
            ("recompute", product("bf16", wrapped=RECOMPUTED), "m/mlp", 20),
            ("layout_copies", plain("copy.1", "data formatting", tf_op="jit(f)/head/transpose:"), "head", 20),
            ("wide_matmul", product("f32"), "mlp", 10),
            ("float64", product("f64"), "mlp", 10),
        ]
    },
    "low_utilization": (
        device_loop(20, *share_of_peak(0.15)),
        "convolution fusion mlp/dot_general",
        15,
        device_loop(20, *share_of_peak(0.35)),
    ),
    "lost_data": (
        device_loop(20, *product("bf16"), dropped=[(4000, 5000)]),
        "dropped_buffers",
        20,
        device_loop(20, *product("bf16")),
    ),
}


def test_every_rule_has_a_case():
    """The others are in test_memory_changes.py, test_patterns.py and test_real_jobs.py."""
    others = "straggler memory_pressure padding undonated host_callback pipeline_bubble small_batch"
    assert {*CASES, *search.PATTERNS, *others.split()} == set(findings.RULES)


@pytest.mark.parametrize("rule", CASES)
def test_a_problem_gives_one_finding_with_its_time_and_evidence(rule):
    trace, subject, time, _ = CASES[rule]
    found = xf.read(trace, as_run="it's a \\ run")
    (finding,) = found.findings().rows(named=True)
    assert (finding["rule"], finding["subject"], finding["per"]) == (rule, subject, "step")
    assert finding["time_ps"] == pytest.approx(time * MS, rel=0.03)
    assert found.sql(finding["query"]).height
    assert finding["message"] in found.summary()


@pytest.mark.parametrize("rule", CASES)
def test_too_little_of_it_gives_none(rule):
    assert rows(xf.read(CASES[rule][-1]).findings(), "rule") == []


def test_a_32_bit_model_has_no_wide_products():
    assert "wide_matmul" not in xf.read(device_loop(95, *product("f32"))).findings()["rule"]


def test_a_pass_that_ran_only_once_is_no_recompute():
    """All the FLOPs stand under the recompute's name."""
    merged = product("bf16", wrapped=RECOMPUTED, flops=10**12)
    assert "recompute" not in xf.read(device_loop(20, *merged)).findings()["rule"]


def test_code_that_sometimes_shows_its_wait_gives_one_finding():
    def logging(start, end):
        waits = [at(FETCH, start - 9, start)] if round(start) % 200 < 100 else []
        return [at("log", start - 9, end), *waits]

    assert rows(xf.read(host_loop(50, logging)).findings(), "rule", "subject") == [("host_sync", "log")]


def test_a_filter_makes_up_no_idle_time():
    found = xf.read(device_loop(50, *plain("add.1", "loop fusion"), has_modules=False))
    assert found.filter(name="add.1").findings().height == 0


def test_rare_stalls_are_called_so_and_fail_the_gate(tmp_path, capsys):
    for name, stall in (("base", 1), ("new", 500)):
        main, device, now = [], [], 1
        for step in range(20):
            pause = stall if step % 5 == 2 else 1
            main += [call(now - 0.1, now), at("save", now + 50, now + 49.9 + pause)]
            device.append(ran(now, now + 50, step + 1))
            now += 50 + pause
        (tmp_path / f"{name}.pb").write_bytes(space(threads(main, device)))
    assert xf.read(tmp_path / "new.pb").findings()["message"].item().endswith("in save; only in some steps")
    assert cli.main(["diff", str(tmp_path / "base.pb"), str(tmp_path / "new.pb"), "--fail-above", "50%"]) == 1
    assert "step time +0.0%" in capsys.readouterr().err


def test_a_loader_in_every_step_is_not_rare_beside_a_rare_stall():
    main, device, now = [], [], 1
    for step in range(20):
        stall = 500 if step % 5 == 2 else 0.1
        main += [
            call(now - 0.1, now),
            *loading(now + 50, now + 90),
            at("save", now + 90, now + 89.9 + stall),
        ]
        device.append(ran(now, now + 50, step + 1))
        now += 90 + stall
    messages = dict(rows(profile(threads(main, device)).findings(), "rule", "message"))
    assert {rule: "some steps" in text for rule, text in messages.items()} == {
        "host_bound": True,
        "input_bound": False,
    }


def test_the_hosts_transfers_are_exposed_copies():
    found = xf.read(host_loop(50, inside(UPLOAD)))
    ((rule, query),) = rows(found.findings(), "rule", "query")
    assert (rule, found.sql(query)["cause"].to_list()) == ("exposed_copy", ["transfer"])


def test_a_message_does_not_give_the_whole_wait_to_its_largest_part():
    def planning(start, end):
        return [
            at("plan", start, start + 20),
            at("sort", start + 20, start + 35),
            at("send", start + 35, end),
        ]

    for doing, ending in ((planning, "of the time, led by plan"), (inside("plan"), "of the time, in plan")):
        assert xf.read(host_loop(50, doing)).findings()["message"].item().endswith(ending)


def test_exposed_copies_and_the_hosts_transfers_are_told_apart():
    """In each step of 100 ms, the device computes for 50, copies for 20, and waits 30 for an upload."""
    ops, main = [], []
    for start in range(0, 100 * STEPS, 100):
        ops += [op("dot", start * MS, 50 * MS), op("infeed.1", (start + 50) * MS, 20 * MS, "infeed")]
        main.append(at(UPLOAD, start + 70, start + 100))
    found = profile(tpu(*ops), threads(main)).findings("exposed_copy")
    assert found["message"].item() == (
        "Devices wait for the host's transfers 50% of the time; exposed copies are 41% of that"
    )
    assert found["share"].item() == pytest.approx(0.5, abs=0.005)


def test_ops_without_a_layer_are_named_by_their_family():
    found = xf.read(device_loop(20, *plain("copy.1", "data formatting"))).findings()
    assert rows(found, "subject", "message") == [
        ("copy f32[8]", "Transposes and changes of layout take 20% of the time, led by copy f32[8]")
    ]


def test_the_summary_says_when_there_is_no_finding_and_when_there_are_more(monkeypatch):
    assert xf.read(host_loop(1)).summary().endswith("\nFindings     none: no rule found anything")
    monkeypatch.setattr(summary, "_MOST_FINDINGS", 0)
    assert xf.read(CASES["input_bound"][0]).summary().endswith("and 1 more; see `findings`")


def test_a_straggler_takes_the_wait_from_the_collectives():
    on_time, late = (
        xf.read(Loop(transfer=300, late=late).profiles(), as_run="job").findings() for late in ({}, {1: 400})
    )
    assert "straggler" not in on_time["rule"]
    assert late.filter(rule="straggler")["time_ps"].item() == pytest.approx(400 * 10**6, rel=0.1)
    exposed = [each.filter(rule="exposed_collective")["time_ps"].item() for each in (on_time, late)]
    assert exposed[1] == pytest.approx(exposed[0], rel=0.15)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("findings")
    runs = {rule: case[0] for rule, case in CASES.items()}
    runs |= {"healthy": host_loop(1), "no steps": space(tpu(op("a", 0, MS), op("b", 3 * MS, MS)))}
    for name, trace in runs.items():
        (folder / "logs" / name).mkdir(parents=True)
        (folder / "logs" / name / "host.xplane.pb").write_bytes(trace)
    xf.convert(folder / "logs", folder / "store")
    return folder / "store"


def test_the_runs_of_a_store_keep_their_own_findings(store):
    found = xf.scan(store).sql("select run, rule, per, time_ps from findings")
    assert dict(rows(found, "run", "rule")) == {rule: rule for rule in CASES} | {
        "no steps": "unexplained_idle"
    }
    assert rows(found.filter(run="no steps"), "per", "time_ps") == [("trace", 2 * MS)]


def test_the_gate(store, capsys):
    def status(run, *flags):
        return cli.main(["findings", str(store), "--run", run, *flags])

    assert status("input_bound") == 0
    assert status("input_bound", "--fail-on", "host_sync", "--fail-on", "Input_Bound, straggler") == 1
    assert "found input_bound" in capsys.readouterr().err
    assert status("input_bound", "--fail-on", "input_bound", "--rules", "host_sync") == 1
    assert status("input_bound", "--fail-on", "host_sync") == 0
    assert [status(run, "--fail-on", "any") for run in ("recompute", "healthy")] == [1, 0]
    capsys.readouterr()
    assert status("healthy", "--fail-on", "slow") == 2
    assert "Available: input_bound, recompilation" in capsys.readouterr().err


def test_a_file_that_was_skipped_is_lost_data(tmp_path):
    (tmp_path / "good.xplane.pb").write_bytes(host_loop(1))
    (tmp_path / "bad.xplane.pb").write_bytes(b"")
    with pytest.warns(xf.XprofFramesWarning):
        found = xf.read(tmp_path, on_error="skip")
    assert found.sql("select rule, time_ps, message from findings").rows() == [
        ("lost_data", None, "1 file could not be read")
    ]
    assert found.overview()["is_complete"].to_list() == [False]


def test_the_overview_has_the_summarys_figures(store, capsys):
    assert cli.main(["overview", str(store), "--format", "json"]) == 0
    found = {row["run"]: row for row in json.loads(capsys.readouterr().out)}
    slow = found["input_bound"]
    assert (slow["steps"], slow["step_time_ps"], slow["device_time_ps"]) == (STEPS, 100 * MS, 50 * MS)
    assert slow["compute_share"] == pytest.approx(0.5)
    assert slow["idle_input_share"] == pytest.approx(0.4989)
    assert found["recompilation"]["recompilations"] == STEPS - 1
    assert found["low_utilization"]["mfu"] == pytest.approx(0.15 * 0.2)
    assert [name for name, row in found.items() if not row["is_complete"]] == ["lost_data"]
    assert (found["no steps"]["step_time_ps"], found["no steps"]["describes"]) == (None, "whole trace")


def test_a_diff_starts_with_where_the_step_time_went(store, capsys):
    base, new = (xf.scan(store).filter(run=run) for run in ("healthy", "input_bound"))
    changes = xf.diff(base, new, by="cause")
    assert changes["name"][0] == "idle: input"
    assert changes["change_ps"][0] == pytest.approx(50 * MS, rel=0.02)
    assert changes["change_ps"].sum() == pytest.approx(49 * MS)
    assert cli.main(["diff", str(store), "--base-run", "healthy", "--run", "input_bound"]) == 0
    whole, cause, *_ = capsys.readouterr().out.splitlines()
    assert "from 51.0 ms to 100 ms" in whole and "wait for input 50% of the time, in load_batch" in cause
    with pytest.raises(xf.UsageError, match="the new run 'no steps' has none"):
        xf.diff(base, xf.scan(store).filter(run="no steps"), by="cause")


@ignore_warnings
@every_profile
def test_on_any_profile_the_queries_run_and_the_shares_add_up(path):
    found = xf.read(path)
    for query, share in rows(found.findings(), "query", "share"):
        assert found.sql(query).height
        assert share is None or 0 < share <= 1
    run = found.overview().drop_nulls("total_time_ps")
    assert run.select(pl.sum_horizontal("^idle_.*_share$")).to_series().to_list() == pytest.approx(
        run["idle_share"].to_list()
    )


@pytest.mark.slow
@pytest.mark.parametrize("program", planted_problems.PROGRAMS)
def test_live_programs(program, tmp_path):
    """Only which rules fire is checked here, since times on a busy machine are the benchmark's to judge."""
    problems = {"input_bound", "recompilation", "host_sync", "launch_bound"}
    # A loop that runs ahead hides a loader that is quicker than its step, and a busy machine has long steps.
    for run in planted_problems.capture(tmp_path, program, *problems, loader_seconds=0.25):
        fired = set(xf.read(tmp_path / run, as_run=run).findings()["rule"])
        assert run.split("-")[0] in fired
