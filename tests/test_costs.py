"""The cost model against arithmetic and XProf."""

import itertools
import json
import math
import re

import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, gpu, profile, programs, rows

HELPERS = """HloModule m
add { a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT s = f32[] add(a, b) }
twice { t = f32[4,6] parameter(0)
  u = f32[4,6] add(t, t)
  ROOT v = f32[4,6] multiply(u, u) }
always { w = f32[4,6] parameter(0)
  ROOT yes = pred[] constant(true) }
piece { whole = f32[4,6] parameter(0)
  part = f32[1,6] slice(whole), slice={[0:1], [0:6]}
  ROOT minus = f32[1,6] negate(part) }
update { target = f32[4,6] parameter(0)
  new = f32[1,6] parameter(1)
  at = s32[] constant(0)
  ROOT put = f32[4,6] dynamic-update-slice(target, new, at, at) }
"""
GEMM = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": {"lhs_contracting_dimensions": ["1"]}}})


def cost(text, *operands, columns=("flops", "bytes_accessed")):
    parameters = "".join(
        f"{name} = {shape} parameter({n})\n"
        for n, (name, shape) in enumerate(zip("xyz", operands, strict=False))
    )
    found = profile(gpu([event("k")]), programs({1: f"{HELPERS}ENTRY e {{ {parameters} ROOT it = {text} }}"}))
    return rows(found.hlo.filter(name="it"), *columns)[0]


@pytest.mark.parametrize(
    ("text", "second", "expected"),
    [
        ("f32[4,6] add(x, y)", "f32[4,6]", (24, 3 * 96)),
        ("f32[4,6] tanh(x)", None, (0, 2 * 96)),
        (
            "f32[4,5] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
            "f32[6,5]",
            (2 * 4 * 5 * 6, 96 + 120 + 80),
        ),
        ("f32[4] reduce(x, y), dimensions={1}, to_apply=add", "f32[]", (4 * 5, 96 + 4 + 16)),
        (
            "f32[2,3] reduce-window(x, y), window={size=2x2 stride=2x2}, to_apply=add",
            "f32[]",
            (6 * 3, 96 + 4 + 24),
        ),
        ("f32[6,4] transpose(x), dimensions={1,0}", None, (0, 2 * 96)),
        ("f32[1,6] slice(x), slice={[0:1], [0:6]}", None, (0, 2 * 24)),
        ("f32[24] bitcast(x)", None, (0, 0)),
        ("f32[4,6] fusion(x), kind=kLoop, calls=twice", None, (48, 2 * 96)),
        ("f32[1,6] fusion(x), kind=kLoop, calls=piece", None, (6, 2 * 24)),
        ("f32[4,6] fusion(x, y), kind=kLoop, calls=update", "f32[1,6]", (0, 2 * 24)),
        (
            'f32[4,6] while(x), condition=always, body=twice, backend_config={"known_trip_count":{"n":"5"}}',
            None,
            (5 * 48, 5 * 6 * 96),
        ),
        ("f32[4,6] while(x), condition=always, body=twice", None, (None, None)),
        ('f32[4,6] custom-call(x), custom_call_target="mine"', None, (None, None)),
        ('f32[4,5] custom-call(x, y), custom_call_target="__cublas$gemm"', "f32[6,5]", (None, None)),
        *(
            (
                f'(f32[4,5], s8[999]) custom-call(x, y), custom_call_target="{target}", backend_config={GEMM}',
                "f32[6,5]",
                (240, 296),
            )
            for target in ("__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8")
        ),
        ('f32[4,5] custom-call(x, y), custom_call_target="__onednn$matmul"', "f32[6,5]", (240, 296)),
    ],
)
def test_flops_and_bytes(text, second, expected):
    assert cost(text, "f32[4,6]", *filter(None, [second])) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f32[4,6] all-reduce(x), replica_groups={{0,1,2},{3,4,5}}, to_apply=add", (96, 3)),
        ("f32[4,6] all-reduce(x), replica_groups={}, to_apply=add", (96, None)),
        ("f32[16,6] all-gather(x), replica_groups=[2,4]<=[8], dimensions={0}", (384, 4)),
        ("(f32[4,6], f32[8,6]) all-gather-start(x), replica_groups={{0,1}}, dimensions={0}", (192, 2)),
        ("f32[2,6] reduce-scatter(x), replica_groups={{0,1}}, dimensions={0}, to_apply=add", (96, 2)),
        ("f32[4,6] collective-permute(x), source_target_pairs={{0,1}}", (96, 2)),
    ],
)
def test_collectives(text, expected):
    assert cost(text, "f32[4,6]", columns=("payload_bytes", "group_size")) == expected


@pytest.mark.parametrize(
    ("stride", "pad", "holes", "spread"), list(itertools.product([1, 2], [0, 2], [1, 3], [1, 2]))
)
def test_convolutions_count_each_product_with_the_image(stride, pad, holes, spread):
    length = (8 * holes + 1 + 2 * pad - 2 * spread - 1) // stride + 1
    places = [out * stride + tap * spread - pad for out in range(length) for tap in range(3)]
    expected = 2 * 2 * 4 * 5 * sum(0 <= place <= 8 * holes and place % holes == 0 for place in places)
    image, kernel, output = "f32[2,9,4]", "f32[3,4,5]", f"f32[2,{length},5]"
    window = f"window={{size=3 stride={stride} pad={pad}_{pad} lhs_dilate={holes} rhs_dilate={spread}}}, dim_labels=b0f_0io->b0f"
    assert cost(f"{output} convolution(x, y), {window}", image, kernel)[0] == expected
    for name, result, operands in [
        ("Forward", output, (image, kernel)),
        ("BackwardInput", image, (output, kernel)),
        ("BackwardFilter", kernel, (image, output)),
    ]:
        assert (
            cost(
                f'({result}, u8[7]) custom-call(x, y), {window}, custom_call_target="__cudnn$conv{name}"',
                *operands,
            )[0]
            == expected
        )


def test_a_onednn_convolution():
    config = json.dumps(
        {"onednn_conv_config": {"kernel": {"filter": {"input_feature_dim": "1", "output_feature_dim": "2"}}}}
    )
    text = f'f32[2,7,5] custom-call(x, y), custom_call_target="__onednn$convolution", backend_config={config}'
    assert cost(text, "f32[2,9,4]", "f32[3,4,5]")[0] == 2 * (2 * 7 * 5) * 3 * 4


def test_library_gemms_of_a_real_profile():
    path = spaces.real("rocm_jax_attention")
    gemms = xf.read(path).op_metrics().filter(pl.col("long_name").str.contains("__cublas"))
    theirs = {
        (op.hlo_module_id, op.name): op.flops for op in oracle.op_stats(path).device_op_metrics_db.metrics_db
    }
    assert gemms.height == 4
    for program, name, text, flops, count in rows(
        gemms, "program_id", "name", "long_name", "flops", "occurrences"
    ):
        out, left, right = (
            [int(size) for size in dims.split(",")] for dims in re.findall(r"bf16\[([\d,]+)\]", text)
        )
        batch = math.prod(out[:-2])
        # The three sizes are bMN, bMK and bKN, so their product is b times the square of bMNK.
        assert flops == count * 2 * math.isqrt(math.prod(out + left + right) // batch)
        assert theirs[program, name] == 0


def test_dot_fusions_equal_xprofs():
    path = spaces.real("rocm_jax_attention")
    theirs = {
        (op.hlo_module_id, op.name): op.flops
        for op in oracle.op_stats(path).device_op_metrics_db.metrics_db
        if op.name.startswith("gemm_fusion")
    }
    ours = {
        (op.hlo_module_id, op.name): op.flops
        for op in xf.read(path).op_metrics_db().metrics_db
        if op.name.startswith("gemm_fusion")
    }
    assert ours == theirs != {}
