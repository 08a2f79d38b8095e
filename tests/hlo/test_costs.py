"""The cost model against arithmetic and XProf."""

import itertools
import json
import math
import re

import jax
import polars as pl
import pytest
from jaxlib import xla_client

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, gpu, profile, programs, rows
from tools.builder import hlo_proto, xla
from xprof_frames.proto.hlo_pb2 import HloProto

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
scattering { flat = f32[600] parameter(0)
  table = f32[100,6] bitcast(flat)
  places = s32[2,1] parameter(1)
  changes = f32[2,6] parameter(2)
  changed = f32[100,6] scatter(table, places, changes), update_window_dims={1}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add
  ROOT flat_again = f32[600] bitcast(changed) }
"""
GEMM = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": {"lhs_contracting_dimensions": ["1"]}}})


def module_text(text, *operands):
    parameters = "".join(
        f"{name} = {shape} parameter({n})\n"
        for n, (name, shape) in enumerate(zip("xyzw", operands, strict=False))
    )
    return f"{HELPERS}ENTRY e {{ {parameters} ROOT it = {text} }}"


def cost(text, *operands, columns=("flops", "bytes_accessed")):
    found = profile(gpu([event("k")]), programs({1: module_text(text, *operands)}))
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
        *(
            (
                f'f32[4,6] while(x), condition=always, body=twice, backend_config={{"known_trip_count":{known}}}',
                None,
                expected,
            )
            for known, expected in [("{}", (0, 0)), ('{"n":"-1"}', (None, None))]
        ),
        ("f32[4,6] while(x), condition=always, body=twice", None, (None, None)),
        ('f32[4,6] custom-call(x), custom_call_target="mine"', None, (None, 2 * 96)),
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
    if holes == 1:  # cuDNN multiplies the padding too
        expected = 2 * 2 * 4 * 5 * len(places)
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


def test_a_filter_reordering_is_no_convolution():
    text = '(s8[8,32,3,3], f32[8]) custom-call(x, y), custom_call_target="__cudnn$convReorderFilterAndBias"'
    assert cost(text, "s8[8,32,3,3]", "f32[8]") == (0, 2 * (8 * 32 * 9 + 32))


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (
            "f32[100,6] scatter(x, y, z), update_window_dims={1}, inserted_window_dims={0}, "
            "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add",
            "f32[100,6]",
        ),
        ("f32[600] fusion(x, y, z), kind=kInput, calls=scattering", "f32[600]"),
    ],
)
def test_a_scatter_moves_only_its_updates(text, target):
    assert cost(text, target, "s32[2,1]", "f32[2,6]") == (12, 3 * 48 + 8)


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ("[8,6] [3,6,5] [8,5]", {"lhs_contracting": 1, "rhs_contracting": 1, "lhs_ragged": 0, "rhs_group": 0}),
        ("[8,6] [6,5] [3,8,5]", {"lhs_contracting": 1, "rhs_contracting": 0, "lhs_ragged": 1}),
        ("[2,4,6] [2,6,5] [2,4,5]", {"lhs_batch": 0, "lhs_contracting": 2, "rhs_batch": 0, "rhs_contracting": 1, "lhs_ragged": 0}),
    ],
    ids=["rows", "contracted", "batch"],
)  # fmt: skip
def test_each_product_of_a_ragged_dot_is_in_one_group(shapes, axes):
    left, right, result = (f"f32{dims}" for dims in shapes.split())
    attributes = ", ".join(f"{name}_dims={{{axis}}}" for name, axis in axes.items())
    flops, printed = cost(
        f"{result} ragged-dot(x, y, z), {attributes}", left, right, "s32[3]", columns=["flops", "expression"]
    )
    assert flops == 2 * 8 * 6 * 5
    assert printed.endswith(attributes)

    numbers = {f"{name}_dimensions": [str(axis)] for name, axis in axes.items()}
    config = json.dumps(
        {
            "grouped_gemm_backend_config": {
                "ragged_dot_dimension_numbers": {**numbers, "dot_dimension_numbers": numbers}
            }
        }
    )
    call = f'({result}, s8[99]) custom-call(x, y, z), custom_call_target="__cublas$lt$groupedMatmul", backend_config={config}'
    assert cost(call, left, right, "s32[3]")[0] == flops


@pytest.mark.parametrize(
    "text",
    [
        "scaled-dot(x, y, z, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}",
        f'custom-call(x, y, z, w), custom_call_target="__cublas$lt$matmul$mx", backend_config={GEMM}',
        'custom-call(x, y, z, w), custom_call_target="__cudnn$blockScaledDot"',
        'custom-call(x, y, z, w), custom_call_target="__op$block_scaled_dot"',
    ],
)
def test_scaled_products(text):
    operands = "f4e2m1fn[4,64]{1,0:E(4)}", "f8e4m3fn[5,64]", "f8e8m0fnu[4,2]", "f8e8m0fnu[5,2]"
    assert cost(f"f32[4,5] {text}", *operands) == (2 * 4 * 5 * 64, 128 + 320 + 8 + 10 + 80)


def xla_cost(text, *operands):
    module = xla().hlo_module_from_text(module_text(text, *operands))
    found = xla_client._xla.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)
    return found["flops"], found["bytes accessed"]


@pytest.mark.parametrize(
    ("text", "operands", "targets"),
    [
        ("c64[3,64] fft(x), fft_type=FFT, fft_length={64}", ["c64[3,64]"], []),
        ("c64[51] fft(x), fft_type=RFFT, fft_length={100}", ["f32[100]"], []),
        ("f32[2,6,6] cholesky(x), lower=true", ["f32[2,6,6]"], ["__cusolver$cholesky", "lapack_spotrf_ffi"]),
        (
            "f32[6,4] triangular-solve(x, y), left_side=true, transpose_a=NO_TRANSPOSE",
            ["f32[6,6]", "f32[6,4]"],
            ["__cublas$triangularSolve", "lapack_strsm_ffi"],
        ),
    ],
)
def test_transforms_and_solvers_cost_what_xla_says(text, operands, targets):
    expected = xla_cost(text, *operands)
    assert cost(text, *operands) == expected
    for target in targets:
        call = re.sub(
            r"(\S+) [\w-]+(\(.*?\)).*", rf'(\1, s32[]) custom-call\2, custom_call_target="{target}"', text
        )
        assert cost(call, *operands) == expected


def test_an_fft_of_two_axes_is_one_along_each():
    along_each = [
        xla_cost(f"c64[{dims}] fft(x), fft_type=FFT, fft_length={{{dims[-2:]}}}", f"c64[{dims}]")[0]
        for dims in ("16,64", "64,16")
    ]
    assert cost("c64[16,64] fft(x), fft_type=FFT, fft_length={16,64}", "c64[16,64]")[0] == sum(along_each)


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


def test_a_fusion_reads_and_computes_only_what_it_slices():
    text = """HloModule m
    body { p = bf16[1000,8] parameter(0)
      wide = f32[1000,8] convert(p)
      top = f32[2,8] slice(wide), slice={[0:2], [0:8]}
      bottom = f32[2,8] slice(wide), slice={[998:1000], [0:8]}
      ROOT sum = f32[2,8] add(top, bottom) }
    ENTRY e { ROOT it = f32[2,8] fusion(bf16[1000,8] parameter(0)), kind=kLoop, calls=body }"""
    found = profile(programs({1: text})).hlo.filter(name="it")
    assert rows(found, "flops", "bytes_accessed") == [(32 + 16, 32 * 2 + 16 * 4)]


@pytest.mark.parametrize(
    ("opcode", "flops"), [("mulhi", 4), ("exp2", 0), ("log2", 0), ("shuffle", 0), ("collective-reduce", 4)]
)
def test_the_newest_opcodes_have_costs(opcode, flops):
    proto = HloProto.FromString(
        hlo_proto("HloModule m\n ENTRY e { ROOT it = u32[4] negate(u32[4] parameter(0)) }")
    )
    proto.hlo_module.computations[0].instructions[-1].opcode = opcode
    found = profile(
        gpu([event("k", 0, 5, hlo_op="it", program_id=1)]), programs({1: proto.SerializeToString()})
    )
    assert rows(found.ops, "flops", "activity") == [(flops, "collective" if "-" in opcode else "compute")]
