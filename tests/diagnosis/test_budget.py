"""The budget, `explain`, and whether another batch fits."""

from itertools import accumulate

import polars as pl
import pytest

import xprof_frames as xf
from tests import models
from tests.diagnosis.test_findings import MS, device_loop, host_loop, loading, product
from tests.spaces import event, every_profile, h100, ignore_warnings, needs_new_jax, op, profile, rows, tpu
from xprof_frames import cli


def parts(found, *arguments):
    return {part: time / MS for part, time in rows(found.budget(*arguments), "part", "time_ps")}


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({"flops": 15 * 10**11, "bytes_accessed": 10**9}, {"model_flops": 15, "products_below_peak": 5}),
        (
            {"flops": 10**11, "bytes_accessed": 12 * 10**9},
            {"model_flops": 1, "memory_at_peak": 11, "memory_below_peak": 8},
        ),
        (
            {"flops": 18 * 10**11, "model_flops": 3 * 10**11, "bytes_accessed": 10**9},
            {"model_flops": 3, "wide_types": 15, "products_below_peak": 2},
        ),
    ],
)
def test_an_op_of_20_ms_by_arithmetic(costs, expected):
    """The device does 100 TFLOP/s and 1 TB/s. Its other op has no cost."""
    found = xf.read(device_loop(20, *product("bf16", **costs)))
    assert parts(found) == pytest.approx(expected | {"unknown_cost": 80})


def test_with_no_peak_the_ops_are_one_part():
    expected = {"unknown_cost": 50, "idle_input": 49.89, "idle_dispatch": 0.1, "idle_transfer": 0.01}
    assert parts(xf.read(host_loop(50, loading))) == pytest.approx(expected)


def test_a_warm_up_step_in_mid_run_is_no_idle_time():
    """The first evaluation is slow. The device is never idle, and the steady steps take 100 ps each."""
    names = ["train"] * 4 + ["evaluate", "train", "train"] * 3
    lengths = [100] * 4 + [900] + [100] * 8
    steps = list(zip(names, accumulate(lengths, initial=0), lengths, strict=False))
    lines = {
        "Steps": [event(str(number), *span) for number, (_, *span) in enumerate(steps)],
        "XLA Modules": [
            event(f"jit_{name}({len(name)})", start + offset, length // 2)
            for name, start, length in steps
            for offset in (0, length // 2)
        ],
    }
    found = profile(tpu(*(op(name, *span, program=len(name)) for name, *span in steps), lines=lines))
    assert found.steps().filter("is_warmup")["step"].to_list() == [4]
    assert rows(found.overview(), "total_time_ps", "idle_share") == [(1200, 0)]
    assert rows(found.budget(), "part", "time_ps") == [("unknown_cost", 100)]


def test_a_step_that_is_cut_off_on_one_chip_is_no_idle_time_on_another():
    """In each step of 100 ps, each chip runs four ops of 20 ps. The capture missed three of chip 0's first."""
    ops = [op(f"a{k}", 100 * step + 20 * k, 20) for step in range(6) for k in range(4)]
    lines = {"Steps": [event(str(step), 100 * step, 80) for step in range(6)]}
    found = profile(tpu(*ops[3:], lines=lines), tpu(*ops, lines=lines, number=1))
    assert rows(found.steps().filter("is_cut_off"), "device", "step") == [("TPU:0", 0)]
    assert found.overview()["idle_share"].item() == pytest.approx(0.2)


@ignore_warnings
@every_profile
def test_the_parts_add_up_to_the_step_however_they_are_grouped(path):
    found = xf.read(path)
    (span,) = found.overview().select(pl.coalesce("mean_step_time_ps", "total_time_ps", 0)).row(0)
    for by in (None, ["layer", "phase"], "user_line"):
        assert found.budget(by)["time_ps"].sum() == pytest.approx(span, abs=2)


@pytest.mark.parametrize(
    ("capture", "part", "milliseconds"),
    [
        ("lm_remat", "recompute", 29.0 - 25.9),
        ("lm_one_hot", "wasted_flops", 2 * 2 * 16384 * 50304 * 1024 / 989e9),
        ("lm_slow_loader", "idle_input", 64.3 - 25.9),
    ],
)
def test_a_change_shows_in_its_part(capture, part, milliseconds):
    assert parts(xf.read(h100(capture)))[part] == pytest.approx(milliseconds, rel=0.3)


def test_the_models_part_is_the_mfu():
    found = xf.example("h100_gpt")
    assert found.budget()["share"][0] == pytest.approx(found.utilization()["mfu"].item(), rel=0.01)


def test_the_optimizers_time_goes_to_the_users_line():
    ops = xf.example("h100_gpt").ops.filter(pl.col("source_file").str.contains("optax")).collect()
    assert ops.height and set(ops["user_file"]) == {"/srv/job/lm.py"}


def test_a_healthy_summary_has_a_budget_and_three_opportunities():
    text = xf.example("h100_gpt").summary(tokens_per_step=16384)
    assert "637," in text and "tokens per second" in text and "per step" in text
    assert text.partition("Opportunity")[2].partition("Memory")[0].count(", at lm.py:") == 3


def test_explain_takes_an_op_a_family_a_layer_or_a_line(capsys):
    found = xf.example("h100_gpt_slower")
    op = found.op_metrics(["name", "family", "layer"]).row(0, named=True)
    for name in (op["name"], op["family"], op["layer"], "lm.py:37"):
        text = found.explain(name)
        assert all(
            f"\n{each} " in text for each in ("Roofline", "Kernels", "Stack", "Fused", "Producers", "Users")
        )
        assert (
            "/srv/job/lm.py:37" in text
            and "f32[8,16,2048,2048]{3,2,1,0}" in text
            and "Attention scores" in text
        )
    assert cli.main(["explain", "--example", "all-reduce.26"]) == 0
    assert "exposed per step" in capsys.readouterr().out
    with pytest.raises(xf.UsageError, match=r"lm\.py:37"):
        found.explain("lm.py:377")


@pytest.mark.parametrize(("scale", "peak"), [(1 / 8, 3.01e9), (4, 32.83e9)])
def test_the_peak_of_another_batch_on_an_h100(scale, peak):
    assert xf.example("h100_gpt").peak_memory(batch_scale=scale)["peak_bytes"][0] == pytest.approx(
        peak, rel=0.05
    )


@needs_new_jax
@pytest.mark.parametrize("model", [models.vision_transformer, models.grouped_query_model])
@pytest.mark.slow
def test_the_peak_of_another_batch_is_what_xla_gives_it(model):
    small, large = (xf.read(model(batch=batch)) for batch in (6, 18))
    assert small.peak_memory(batch_scale=3)["peak_bytes"][0] == pytest.approx(
        large.peak_memory()["peak_bytes"][0], rel=0.1
    )


def test_recomputing_every_block_gives_the_peak_and_time_of_doing_so():
    found = xf.example("h100_gpt")
    blocks = found.recomputing(depth=1).filter(pl.col("layer").str.starts_with("layer_"))
    assert found.peak_memory()["peak_bytes"][0] - blocks["saved_bytes"].sum() == pytest.approx(
        7.09e9, rel=0.1
    )
    # It is an upper bound, since no gradient needs a block's last product.
    assert 29.0 - 25.9 <= blocks["cost_ps"].sum() / MS <= 25.9 / 3
