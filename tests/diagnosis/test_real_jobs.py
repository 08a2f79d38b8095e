"""Jobs that are not one loop of one program, and the host's real causes. Times are milliseconds."""

import json
import subprocess
import sys

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import ROOT, h100, needs_new_jax, rows, shared
from xprof_frames import cli

MS = 10**9


def case(name):
    return xf.read(shared(f"job_cases/{name}"))


@pytest.mark.parametrize(
    ("name", "steps", "median", "findings"),
    [
        ("steps_line_per_program", 6, 50, {"host_bound": None}),
        ("decode_between_prefills", 32, 4.3, {}),
        ("gradient_accumulation", 6, 45, {}),
        ("pipeline_stages", 5, 15, {"pipeline_bubble": 0.2}),
        ("independent_replicas", None, None, {}),
        ("pauses_move_between_hosts", None, None, {"host_sync": 0.3}),
        ("callback_on_tpu", None, None, {"host_callback": None}),
        ("tensorflow_ops_change_order", None, None, {"input_bound": 0.9}),
    ],
)
def test_jobs_shaped_after_public_reports(name, steps, median, findings):
    found = case(name)
    if steps:
        assert rows(found.overview(), "steps", "step_time_ps") == [
            (steps, pytest.approx(median * MS, rel=0.01))
        ]
    shares = dict(rows(found.findings(), "rule", "share"))
    assert list(shares) == list(findings)
    assert all(shares[rule] == pytest.approx(share, abs=0.02) for rule, share in findings.items() if share)


def test_a_run_does_not_depend_on_which_op_starts_first():
    runs = case("tensorflow_ops_change_order").module_runs.collect()
    assert runs["duration_ps"].to_list() == pytest.approx([MS] * 12, rel=0.1)


def test_folders_of_one_job_get_a_hint():
    assert "as_run" in case("hosts_in_two_folders").summary()
    assert "as_run" not in xf.example("synthetic_tpu", "synthetic_tpu_slower").summary()
    assert (
        xf.read(shared("job_cases/hosts_in_two_folders"), as_run="job").findings()["rule"][0] == "straggler"
    )


def test_slower_decodes_fail_the_gate(capsys):
    folder = shared("job_cases/slower_decode_passes_gate")
    assert cli.main(["diff", str(folder / "base"), str(folder / "stalled"), "--fail-above", "5%"]) == 1
    assert "from 4.30 ms to 5.30 ms (+23%)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("capture", "kinds"),
    [
        ("lm_accumulation", [5]),
        ("decode_while", [24]),
        ("serve_requests", [36, 3, 3]),
        ("lm_eval", [9, 3]),
    ],
)
def test_the_steps_of_real_jobs(capture, kinds):
    assert xf.read(h100(capture)).step_kinds()["steps"].to_list() == kinds


def test_a_server_shows_its_kinds_and_leads_with_bandwidth():
    found = xf.read(h100("serve_requests"))
    assert not found.steps()["is_warmup"].any()
    assert "prefill s32[4,256]" in found.summary() and "% of the memory's bandwidth; MFU" in found.summary()


@pytest.mark.parametrize(
    ("capture", "rule", "words", "milliseconds"),
    [
        ("lm_slow_loader", "input_bound", "tokenize", 64.3 - 25.9),
        ("lm_sync_logging", "host_sync", "report", 38.1 - 25.9),
        ("lm_callback", "host_callback", "at lm.py:62", 34.9 - 25.9),
        ("lm_checkpoint", "host_sync", "Save asynchronously", 41.7 - 25.9),
        ("lm_garbage_collection", "garbage_collection", "gc.freeze", None),
        ("lm_eager_optimizer", "launch_bound", "apply_update, at lm.py:70", 65.1 - 25.9),
        ("kernels", "host_sync", "in run, at kernels.py:62", None),  # np.asarray of 268 MB in each step
        ("decode_stream", "host_sync", "stream", None),
        ("ode", "launch_bound", "its test goes to the host each turn", None),
        ("rnn", "launch_bound", "rnn.py:12, has 400 turns", 6.2 - 3.0),
        ("nnx", "launch_bound", "Python walks the model", 9.8 - 1.8),
        ("nccl_fsdp_tensor_late", "straggler", "host2 GPU:0 is 100 ms late per step, in time.sleep", 100),
    ],
)
def test_the_hosts_real_cause_comes_first(capture, rule, words, milliseconds):
    found = xf.read(h100(capture)).findings()
    first = found.row(0, named=True)
    assert first["rule"] == rule and words in f"{first['message']} {first['advice']}"
    assert milliseconds is None or first["time_ps"] == pytest.approx(milliseconds * MS, rel=0.25)
    assert found["share"].sum() <= 1
    assert all(
        f"{share:.0%}" in message for share, message in rows(found.drop_nulls("share"), "share", "message")
    )


@pytest.mark.parametrize("capture", ["decode_run_ahead", "rnn_unrolled", "nnx_pure"])
def test_the_fix_ends_the_finding(capture):
    assert xf.read(h100(capture)).findings(["host_sync", "launch_bound"]).is_empty()


@pytest.mark.slow
def test_the_profilers_cost_is_told_where_it_matters():
    judged = 0
    for name, facts in json.loads(shared("h100/facts.json").read_text()).items():
        if facts.get("untraced_step_ms") and facts.get("traced_step_ms"):
            slowdown = facts["traced_step_ms"] / facts["untraced_step_ms"]
            found = xf.read(h100(name))
            is_told = "profiler_overhead" in found.diagnostics.collect()["kind"]
            assert is_told == ("\nProfiler " in found.summary()), name
            if not 1.05 <= slowdown <= 1.35:
                judged += 1
                assert is_told == (slowdown > 1.35), name
    assert judged > 20


@pytest.mark.parametrize(("tick_ns", "slowdown"), [(20, None), (60, "1.4 times")])
def test_the_same_events_cost_a_fast_host_less(tick_ns, slowdown):
    """A thousand events of five ticks each in a millisecond, nearly all of which the device waits for."""
    starts = [0, tick_ns * 1000, *range(2 * 10**6, 10**9, 10**6)]
    calls = [spaces.event("PjitFunction(f)", start, 10**4) for start in starts]
    ran = [
        spaces.event("dot", start, 1000, hlo_op="dot", hlo_module="jit_f", run_id=number)
        for number, start in enumerate([0, 10**9])
    ]
    told = spaces.profile(spaces.threads(calls, ran)).diagnostics.filter(kind="profiler_overhead").collect()
    assert [slowdown in each for each in told["message"]] == ([True] if slowdown else [])


def test_fused_attention_of_any_library_is_not_held_against_the_peak():
    found = xf.read(shared("profiles/rocm_jax_fused_attention.xplane.pb"))
    assert not found.findings()["subject"].str.contains("te_fused_attn").any()
    parts = found.budget()["part"]
    assert "recompute" in parts and "wasted_flops" not in parts  # its backward pass repeats the scores


@pytest.mark.parametrize(
    ("path", "is_told"),
    [
        ("h100/lm_base", True),
        ("h100/rnn", False),  # a thousandth of the memory
        ("h100/kernels", False),  # its largest program is one of nineteen
        ("profiles/tpu_v6e_4chips.xplane.pb", False),  # its arguments lie in the host's memory
    ],
)
def test_the_batch_that_fills_the_device_is_told_only_where_it_means_something(path, is_told):
    assert ("times the batch" in xf.read(shared(path)).summary()) == is_told


def test_narrower_types_are_no_advice_for_kernels_that_are_as_short_as_kernels_get():
    found = xf.read(h100("rnn_unrolled"))
    assert found.ops.filter(side="device").collect()["duration_ps"].median() < 2 * 10**6
    assert "wide_matmul" not in found.findings()["rule"]


JOBS = """
import gc, json, sys, time
import jax, jax.numpy as jnp
import xprof_frames as xf

weights = jnp.ones((700, 700)) / 700
prefill = jax.jit(lambda w, x: jnp.tanh(x @ w) @ w @ w)
def decode(w, x):
    return jnp.tanh(x @ w) @ w
def gradient(w, x):
    return jax.grad(lambda w: (x @ w @ w).sum())(w)
def update(w, g):
    return w - 1e-9 * g
decode, gradient, update = map(jax.jit, (decode, gradient, update))
long, short = jnp.ones((2000, 700)), jnp.ones((300, 700))

def serve():
    for _ in range(4):
        prefill(weights, long).block_until_ready()
        for _ in range(7):
            yield time.perf_counter()
            decode(weights, short).block_until_ready()

def accumulate():
    for _ in range(8):
        yield time.perf_counter()
        for _ in range(5):
            g = gradient(weights, short).block_until_ready()
        update(weights, g).block_until_ready()

def collect():
    garbage = [[] for _ in range(10**6)]
    for _ in range(6):
        decode(weights, short).block_until_ready()
        yield gc.collect()

starts = {}
for job in (serve, accumulate, collect):
    list(job())
    with xf.capture(f"{sys.argv[1]}/{job.__name__}", python_tracer=False):
        starts[job.__name__] = list(job())
print(json.dumps(starts))
"""


@needs_new_jax
@pytest.mark.slow
def test_live_jobs_agree_with_the_wall_clock(tmp_path):
    ran = subprocess.run([sys.executable, "-c", JOBS, tmp_path], capture_output=True, check=True, cwd=ROOT)
    periods = {
        name: pl.Series(each).diff().drop_nulls() * 1e12 for name, each in json.loads(ran.stdout).items()
    }
    kinds = xf.read(tmp_path / "serve").step_kinds().sort("steps")
    assert kinds["steps"].to_list() == [4, 28]
    decodes = periods["serve"].filter(pl.int_range(1, 28, eager=True) % 7 > 0)
    assert kinds["median_ps"][1] == pytest.approx(decodes.median(), rel=0.05)
    steps = xf.read(tmp_path / "accumulate").steps()
    assert (steps.height, steps["period_ps"].mean()) == (
        8,
        pytest.approx(periods["accumulate"].mean(), rel=0.05),
    )
    assert xf.read(tmp_path / "collect").findings()["rule"][0] == "garbage_collection"
