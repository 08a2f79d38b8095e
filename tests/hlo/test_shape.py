import ml_dtypes
import numpy as np
import pytest

import xprof_frames as xf
from tools.builder import hlo_proto
from xprof_frames.proto.hlo_pb2 import HloProto

Shape = xf.Shape


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("bf16[8,128]{1,0:T(8,128)(2,1)S(1)}", 2048),
        ("f32[]", 4),
        ("u32[]{:T(128)}", 4),
        ("pred[3,0]{0,1}", 0),
        ("s4[5]{0:E(4)}", 3),
        ("s4[5]{0}", 5),
        ("c128[2]{0}", 32),
        ("f8e4m3fn[7]{0}", 7),
        ("f32[<=4,2]{1,0}", 32),
        ("f32[?,2]{1,0}", None),
        ("(f32[2]{0}, (s8[3]{0}, token[]), ())", 11),
        ("(f32[], f32[], f32[], f32[], f32[], /*index=5*/f32[])", 24),
    ],
)
def test_text_and_xlas_own_proto_agree(text, size):
    module = HloProto.FromString(
        hlo_proto(f"HloModule m\nENTRY e {{ ROOT p = {text} parameter(0) }}")
    ).hlo_module
    for shape in (Shape.from_text(text), Shape.from_proto(module.computations[0].instructions[0].shape)):
        assert (str(shape), shape.size_bytes) == (text, size)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_strides_are_numpys(order):
    array = np.zeros((2, 3, 4), np.float32).transpose(order)
    shape = Shape.from_numpy(array)
    for mine, theirs in [
        (shape, array),
        (shape.transposed(), array.swapaxes(-1, -2)),
        (shape.flattened(), array.flatten()),
    ]:
        assert (mine.dims, mine.rank, mine.size_bytes) == (theirs.shape, theirs.ndim, theirs.nbytes)
        assert tuple(4 * stride for stride in mine.strides) == theirs.strides


def test_element_types():
    dtypes = {
        bool: "pred",
        np.int8: "s8",
        np.uint64: "u64",
        np.complex64: "c64",
        ml_dtypes.bfloat16: "bf16",
        ml_dtypes.float8_e5m2: "f8e5m2",
    }
    assert {dtype: Shape.from_numpy(np.zeros(1, dtype)).element_type for dtype in dtypes} == dtypes
    with pytest.raises(xf.UsageError, match="no element type"):
        Shape.from_numpy(np.array(["a"]))


def test_onednn_types_both_ways():
    for name in ("s32", "u8", "s8", "f16", "bf16", "f32", "f64"):
        assert Shape(name).onednn_type == Shape.from_onednn(name).element_type == name
    assert [Shape(name).onednn_type for name in ("s64", "pred", "s4", "f8e5m2")] == [None] * 4
    assert Shape.from_onednn("undef") is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "f32",
        "f33[2]",
        "f32[2,]",
        "f32[-1]",
        "f32[2]{1}",
        "f32[2,3]{0,0}",
        "f32[2] x",
        "(f32[]",
        "(f32[] f32[])",
        "tuple[]",
        "f32[٣]",
        "(" * 5000,
        f"f32[{'9' * 5000}]",
    ],
)
def test_bad_text(text):
    with pytest.raises(xf.UsageError, match="not an HLO shape"):
        Shape.from_text(text)


def test_a_vector_has_no_transpose():
    with pytest.raises(xf.UsageError, match="fewer than two"):
        Shape.from_text("f32[2]").transposed()


def test_a_packed_array_stays_packed_in_its_views():
    shape = xf.Shape.from_text("s4[16,128]{1,0:T(8,128)(8,1)E(4)S(1)}")
    assert [each.size_bytes for each in (shape, shape.transposed(), shape.flattened())] == [16 * 128 // 2] * 3
