"""MFU, fused attention and given costs, against arithmetic."""

import json

import numpy as np
import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.hlo.test_costs import module_text
from tests.spaces import event, gpu, op, profile, programs, rows, tpu
from xprof_frames.cli import main

PEAK = {"peak_flops_per_s": 1e12}  # one FLOP per picosecond
AGAIN = "jit(f)/transpose(jvp(net))/checkpoint/rematted_computation/dot_general:"
PALLAS = (
    "%mine.1 = bf16[8,128]{1,0:T(8,128)(2,1)} custom-call(bf16[8,64]{1,0} %a, /*index=1*/f32[64,128]{1,0} %b), "
    'custom_call_target="tpu_custom_call"'
)


def costed(name, start, duration, flops, category="fusion", **meta):
    return op(name, start, duration, category, meta={"flops": flops, "bytes_accessed": flops // 10, **meta})


def kernel(start=0, duration=100, text=PALLAS):
    meta = {"hlo_category": "custom-call", "program_id": 1, "symbol_id": 7, "flops": 0, "bytes_accessed": 0}
    return event(text, start, duration, display="mine.1", meta=meta)


def chip(starts=(0, 1000, 2000, 3000), number=0, **stats):
    """Each step is busy for 500 ps: 300 FLOPs in a loop, 100 of recompute, and a kernel with no cost."""
    ran = [
        each
        for at in starts
        for each in (
            costed("while.1", at, 300, 300, "while"),
            costed("dot.1", at, 300, 300, tf_op="jit(f)/jvp(net)/dot_general:"),
            costed("dot.2", at + 300, 100, 100, tf_op=AGAIN),
            kernel(at + 400),
        )
    ]
    steps = [event(str(step), at, 500) for step, at in enumerate(starts)]
    return tpu(*ran, number=number, lines={"Steps": steps}, **stats)


def test_mfu_is_over_step_time_without_recompute_or_a_loops_own_cost():
    found = profile(chip(), chip(number=1)).utilization(**PEAK)
    assert rows(found, "mfu", "hfu", "coverage") == [pytest.approx((0.3, 0.4, 0.8))]
    assert rows(found, "model_flops", "flops", "time_ps", "steps", "devices") == [(1800, 2400, 6000, 3, 2)]
    assert found["note"].item() == "a lower bound: 20% of op time has no FLOPs"


def test_the_peak_comes_from_the_trace_or_is_asked_for():
    assert profile(chip(peak_teraflops_per_second=2.0)).utilization()["mfu"].item() == pytest.approx(0.15)
    unknown = profile(chip()).utilization()
    assert rows(unknown, "mfu", "flops") == [(None, 1200)] and "peak_flops_per_s" in unknown["note"].item()


def test_warm_up_counts_only_in_its_own_row():
    found = profile(chip((0, 3000, 4000, 5000, 6000)))
    assert found.utilization(**PEAK)["mfu"].item() == pytest.approx(0.3)
    steps = found.utilization("step", **PEAK)
    assert steps["mfu"].to_list() == pytest.approx([0.1, 0.3, 0.3, 0.3, 0.3])
    assert "warm-up" in steps["note"][0] and "usual gap" in steps["note"][4]


def test_groups_of_ops_share_the_time_and_devices_have_their_own():
    found = profile(chip(), chip((0, 2000, 4000, 6000), number=1))
    assert rows(found.utilization("device", **PEAK), "mfu") == [pytest.approx((0.3,)), pytest.approx((0.15,))]
    names = found.utilization("name", **PEAK)
    assert spaces.lookup(names, "name", "hfu") == pytest.approx(
        {"dot.1": 0.2, "dot.2": 0.2 / 3, "mine.1": None, "while.1": None}
    )


def test_runs_with_one_step_no_steps_or_no_ops():
    one = profile(chip((0,))).utilization(**PEAK)
    assert rows(one, "time_ps", "steps") == [(500, 1)] and "its duration" in one["note"].item()
    none = profile(tpu(costed("a", 100, 100, 50), costed("b", 500, 100, 50))).utilization(**PEAK)
    assert rows(none, "mfu", "steps") == [pytest.approx((0.2, 0))] and "first op" in none["note"].item()
    empty = profile(spaces.threads([event("work", 0, 5)])).utilization(**PEAK)
    assert rows(empty, "mfu", "note") == [(None, "no ops ran on a device")]
    free = profile(tpu(costed("a", 0, 100, 0))).utilization(**PEAK)
    assert free["mfu"].item() is None and "pass costs" in free["note"].item()


def test_a_group_of_op_metrics_counts_a_loop_once():
    found = profile(chip())
    assert found.op_metrics("device")["flops"].item() == 4 * 400
    assert spaces.lookup(found.op_metrics(), "name", "flops")["while.1"] == 4 * 300


@pytest.mark.parametrize(
    "costs",
    [
        {"mine": 200},
        {"^tpu_custom": {"flops": "2e2"}},
        {"mine": np.int64(200), "min": 7},
        {"mine": "2e9 / 1E7"},
        {"mine": "100000 * 100000 * 2 / 100000000"},
        {"mine": "dims[1] * operand2_dims[1] - 312"},
        {"mine": pl.col("name").str.len_chars() + 194},
        ["mine = 2 * 100"],
        ["mine=bytes=5, flops=greatest(1, 200)"],
    ],
)
def test_given_costs(costs):
    found = profile(chip()).utilization(costs=costs, **PEAK)
    assert rows(found, "mfu", "hfu", "coverage", "note") == [pytest.approx((0.5, 0.6, 1, None))]


def test_given_bytes_reach_both_answers():
    found, given = profile(chip()), {"costs": {"mine": {"flops": 200, "bytes": 60}}, "peak_bytes_per_s": 1e12}
    assert found.utilization(**given)["bandwidth_share"].item() == pytest.approx(0.1)
    assert found.roofline(**given).filter(name="mine.1")["intensity"].item() == pytest.approx(200 / 60)


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"yours": 1}, "'yours' matches no.*first: mine, dot, while"),
        ({"mine(": 1}, "no regular expression"),
        ({"mine": -1}, "0 or more"),
        ({"mine": {"flop": 1}}, "did you mean 'flops'"),
        ({"mine": "2 * rows"}, "'rows'.*operand1_dims"),
        ({"mine": "2 +"}, "neither a number nor SQL"),
        ({"mine": "1,000"}, "the cost of 'mine'"),
        ({"mine": "name"}, "the cost of 'mine'"),
        ({"mine": None}, "must be a number"),
        (["mine"], "PATTERN=FLOPS"),
    ],
)
def test_bad_costs(costs, message):
    with pytest.raises(xf.UsageError, match=message):
        profile(chip()).utilization(costs=costs)


def test_the_command(tmp_path, capsys):
    (file := tmp_path / "a.xplane.pb").write_bytes(spaces.space(chip()))
    main(["utilization", str(file), "--cost", "mine=2*100", "--peak-flops-per-s", "1e12", "--by", "device"])
    assert {"TPU:0", "50.0%", "60.0%"} <= set(capsys.readouterr().out.split())


def test_a_given_cost_counts_once_for_the_kernels_of_an_execution():
    text = module_text('f32[4] custom-call(x), custom_call_target="mine"', "f32[4]")
    named = {"hlo_op": "it", "program_id": 1, "hlo_module": "m"}
    kernels = gpu([event("fill", 0, 10, **named), event("work", 10, 90, **named)])
    found = profile(kernels, programs({1: text}))
    assert rows(found.utilization(costs={"mine": 50}), "flops", "coverage") == [(50, 1)]
    assert rows(found.utilization(costs={"work": 50, "fill": 1}), "flops", "coverage") == [(51, 1)]


def test_a_tpu_kernels_bytes_come_from_its_shapes_and_stay_out_of_the_default_proto():
    found, size = profile(tpu(kernel())), 2 * 8 * 128 + 2 * 8 * 64 + 4 * 64 * 128
    assert rows(found.ops, "flops", "bytes_accessed", "cost_source") == [(None, size, "estimate")]
    assert found.op_metrics_db(complete=False).metrics_db[0].bytes_accessed == 0
    assert found.op_metrics_db(complete=True).metrics_db[0].bytes_accessed == size


@pytest.mark.parametrize(
    "text",
    [
        PALLAS + ", output_to_operand_aliasing={{}: (1, {})}",
        PALLAS.replace("tpu_custom_call", "ConcatBitcast"),
        PALLAS.replace("f32[64", "what[64"),
    ],
)
def test_bytes_that_shapes_do_not_tell(text):
    assert rows(profile(tpu(kernel(text=text))).ops, "bytes_accessed") == [(None,)]


def engine(way, **changed):
    sizes = {
        "input_batch": 2,
        "attn_heads": 8,
        "num_gqa_groups": 2,
        "q_max_seqlen": 512,
        "kv_max_seqlen": 512,
    }
    sizes |= {"qk_head_dim": 64, "v_head_dim": 64, "mask_type": 0, "window_size_left": -1, **changed}
    config = ", ".join(f"{name} = {value} : i64" for name, value in sizes.items())
    return f'custom_call_target="te_fused_attn_{way}_ffi", backend_config="{{{config}}}"'


def cudnn(way, **changed):
    config = {"intermediate_tensor_shape": {"dimensions": ["2", "8", "512", "512"]}, **changed}
    config = json.dumps({"cudnn_fmha_backend_config": config})
    return f'custom_call_target="__cudnn$fmhaSoftmax{way}", backend_config={config}'


def attention(attributes):
    query, shared = "bf16[2,512,8,64]", "bf16[2,512,2,64]"
    return f"({query}, u8[99]) custom-call(x, y, z), {attributes}", query, shared, shared


FULL = 4 * 2 * 8 * 512 * 512 * 64
WINDOW = (128 * 512 - 128**2 / 2) / 512**2


@pytest.mark.parametrize(
    ("attributes", "spent", "of_model"),
    [
        (engine("forward"), 1, 1),
        (engine("forward", mask_type=2), 0.5, 0.5),
        (engine("backward", mask_type=3), 1.25, 1),
        (engine("backward", qk_head_dim=128), 4, 3),
        (engine("forward", mask_type=2, kv_max_seqlen=1024), 0.5, 0.5),
        (engine("forward", mask_type=4, kv_max_seqlen=1024), 1.5, 1.5),
        (engine("forward", mask_type=2, window_size_left=127), WINDOW, WINDOW),
        (engine("forward", max_segments_per_seq=4), None, None),
        (cudnn("", mask_type="NO_MASK"), 1, 1),
        (cudnn("Backward"), 2.5, 2),
        (cudnn("DropoutBackward", mask_type="PADDING_CAUSAL"), 1.25, 1),
        (cudnn("", mask_type="CAUSAL", sliding_window_length=128), WINDOW, WINDOW),
        (cudnn("", is_paged_attention=True), None, None),
        ('custom_call_target="te_fused_attn_forward"', None, None),
    ],
)
def test_attention_equals_the_formula(attributes, spent, of_model):
    text = module_text(*attention(attributes))
    found = profile(gpu([event("k", 0, 9, hlo_op="it", program_id=1)]), programs({1: text}))
    expected = spent and spent * FULL, of_model and of_model * FULL, 2 * 2 * 512 * (8 + 2 + 2 + 8) * 64
    assert rows(found.ops, "flops", "model_flops", "bytes_accessed") == [expected]


def test_real_fused_attention():
    found = xf.read(spaces.real("rocm_jax_fused_attention")).utilization()
    attention_flops = 2 * 3 * (4 * 2 * 16 * 2048 * 2048 * 128 / 2)  # two layers, forward and backward
    product_flops = 6 * 2 * 4096 * 2048 * 6144
    assert found["model_flops"].item() == pytest.approx(3 * (attention_flops + product_flops), rel=0.01)
    assert rows(found, "coverage", "steps") == [(1, 3)]
