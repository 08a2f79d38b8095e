"""Mistakes on the device: on real captures against the wall clock, and on the HLO of other models."""

import statistics

import pytest

import xprof_frames as xf
from benchmarks.advice import MISTAKES
from tests import models
from tests.spaces import h100, needs_new_jax, profile, programs, rows
from xprof_frames.hlo.patterns.search import PATTERNS

MS = 10**9


def first_finding(capture):
    return xf.read(h100(capture)).findings().row(0, named=True)


@pytest.mark.parametrize(
    ("capture", "line", "seen"),
    [
        ("lm_naive_attention", 37, "2048 by 2048"),
        ("lm_f32", 64, "traffic"),
        ("lm_highest", 64, "precision='highest'"),
        (
            "lm_odd_vocab",
            64,
            "50,257, which fast kernels cannot take, at lm.py:64; mending it would gain 41% Pad it to 50,304",
        ),
        ("lm_one_hot", 54, "one-hot"),
        ("lm_scan", 56, "bf16[4,8,2048,4096]"),
        ("lm_offload", 56, "537 MB a step go to the host"),
        ("moe", 24, "collide"),
    ],
)
def test_a_real_mistake_comes_first_with_its_line_and_gain(capture, line, seen):
    finding, (rule, gain_ms) = first_finding(capture), MISTAKES[capture]
    assert (finding["rule"], finding["user_line"]) == (rule, line)
    assert seen in f"{finding['message']} {finding['advice']}"
    assert finding["time_ps"] == pytest.approx(gain_ms * MS, rel=0.2)


@pytest.mark.slow
def test_the_median_error_of_the_gains():
    errors = [abs(first_finding(name)["time_ps"] / MS / gain - 1) for name, (_, gain) in MISTAKES.items()]
    assert statistics.median(errors) < 0.1


def test_scores_hold_the_memory_that_fusing_frees():
    assert first_finding("lm_naive_attention")["bytes_at_stake"] == pytest.approx(12.9e9, rel=0.02)


def test_a_scatter_is_slow_only_if_its_ids_collide():
    found = xf.read(h100("moe_uniform_ids")).findings()
    assert found["rule"].to_list() == ["dense_ragged_dot"] and "16 times the FLOPs" in found["message"][0]


@pytest.mark.parametrize(("capture", "passes_ms"), [("lm_base", 4.7), ("lm_bare", 4.7), ("lm_batch32", 18.8)])
def test_a_healthy_model_has_only_its_logits(capture, passes_ms):
    found = xf.read(h100(capture)).findings()
    assert rows(found, "rule", "user_line") == [("large_intermediate", 64)]
    assert found["time_ps"][0] == pytest.approx(passes_ms * MS, rel=0.05)


def test_on_a_tpu_a_dimension_is_judged_by_its_tiles():
    def product(size):
        x, w, y = (
            f"bf16[{dims}]{{1,0:T(8,128)(2,1)}}" for dims in ("512,1024", f"1024,{size}", f"512,{size}")
        )
        body = f"x = {x} parameter(0)\nw = {w} parameter(1)\nROOT y = {y} convolution(x, w), dim_labels=bf_io->bf"
        return profile(programs({1: f"HloModule m\nENTRY e {{\n{body}\n}}"})).findings("misaligned_matmul")

    assert product(256).is_empty() and "Choose 128, or 256" in product(136)["advice"].item()


def test_the_update_dominates_a_small_batch():
    assert first_finding("lm_batch1")["rule"] == "small_batch"


def test_wasted_flops_do_not_raise_the_mfu():
    base, wasteful = (xf.read(h100(name)).overview()["mfu"].item() for name in ("lm_base", "lm_one_hot"))
    assert wasteful == pytest.approx(base * 25.9 / 32.2, rel=0.03)


def test_a_faster_device_gains_nothing_behind_a_slow_loader():
    assert xf.read(h100("lm_slow_loader")).findings()["rule"].to_list() == ["input_bound"]


def test_gradients_are_no_reason_to_donate_weights():
    assert xf.read(h100("lm_accumulation")).findings("undonated").is_empty()


@needs_new_jax
@pytest.mark.parametrize(
    ("model", "mistake", "rule", "seen"),
    [
        (models.vision_transformer, {}, None, None),
        (models.vision_transformer, {"attention": "scores"}, "unfused_attention", "196 by 196"),
        (models.vision_transformer, {"hidden": 1023}, "misaligned_matmul", "1,023"),
        (models.vision_transformer, {"scans": True}, "loop_copies", "stacks"),
        (models.grouped_query_model, {}, None, None),
        (models.grouped_query_model, {"attention": "scores"}, "unfused_attention", "640"),
        (models.grouped_query_model, {"vocabulary": 2051}, "misaligned_matmul", "2,051"),
        (models.grouped_query_model, {"one_hot": True}, "one_hot_matmul", "2,048"),
        (models.convolutional_net, {}, None, None),
        (models.convolutional_net, {"features": 4099}, "misaligned_matmul", "4,099"),
        (models.experts, {}, None, None),
        (models.experts, {"ragged": True}, "dense_ragged_dot", "8 groups"),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
@pytest.mark.slow
def test_a_compiled_program_warns_before_it_runs(model, mistake, rule, seen):
    compiled = xf.read(model(**mistake))
    found = compiled.findings([name for name in PATTERNS if name != "large_intermediate"])
    assert found["rule"].to_list() == ([rule] if rule else [])
    for finding in found.iter_rows(named=True):
        assert seen in finding["message"] and finding["time_ps"] is None
        assert finding["user_file"].endswith("models.py") and compiled.sql(finding["query"]).height
