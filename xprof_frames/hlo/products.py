"""The FLOPs of matrix products and convolutions, as instructions and as calls of libraries."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from xprof_frames.hlo.syntax.module import Instruction
from xprof_frames.hlo.syntax.shape import Shape

_OPCODES = ("dot", "scaled-dot", "ragged-dot", "convolution")
_GEMM_CALLS = ("__cublas$gemm", "__cublas$lt$matmul", "__hipblas", "__rocblas")
_GROUPED_CALL = "__cublas$lt$groupedMatmul"
_BLOCK_SCALED_CALLS = ("__op$block_scaled_dot", "__cudnn$blockScaledDot")
_CONVOLUTION_CALLS = tuple(
    f"__{library}$conv{kind}"
    for library in ("cudnn", "miopen")
    for kind in ("Forward", "Backward", "BiasActivation")
)
_ONEDNN_MATMUL, _ONEDNN_CONVOLUTION = "__onednn$matmul", "__onednn$convolution"
_CALLS = (
    *_GEMM_CALLS,
    _GROUPED_CALL,
    *_BLOCK_SCALED_CALLS,
    *_CONVOLUTION_CALLS,
    _ONEDNN_MATMUL,
    _ONEDNN_CONVOLUTION,
)
_MAX_WINDOW = 1 << 20
_HIGHEST = 2
# By their numbers in PrecisionConfig: the type of the factors, and the passes if there are several.
_ALGORITHMS = ["", *"f8 f8 f16 f16 bf16 bf16 bf16_x3 bf16_x6 tf32 tf32_x3 f32 f64 bf16_x9".split()]


def is_product(instruction: Instruction) -> bool:
    """Whether it is a matrix product or a convolution. Its first two operands are then the factors."""
    if instruction.opcode == "custom-call":
        return instruction.proto.custom_call_target.startswith(_CALLS)
    return instruction.opcode in _OPCODES


def is_library_convolution(instruction: Instruction) -> bool:
    return instruction.proto.custom_call_target.startswith(_CONVOLUTION_CALLS)


def flops(instruction: Instruction) -> int:
    """The FLOPs of a product that is an instruction of its own."""
    proto, result = instruction.proto, instruction.shape
    first, second = (each.shape for each in instruction.operands[:2])
    if instruction.opcode == "convolution":
        return _convolution(proto, first, second, result)
    if instruction.opcode == "ragged-dot":
        ragged = proto.ragged_dot_dimension_numbers
        dot = ragged.dot_dimension_numbers
        axes = [*dot.rhs_batch_dimensions, *dot.rhs_contracting_dimensions, *ragged.rhs_group_dimensions]
        return _ragged(first, second, axes)
    return _dot(first, result, proto.dot_dimension_numbers.lhs_contracting_dimensions)


def flops_of_call(call: Instruction, config: Any, *, with_padding: bool = True) -> int:
    """The FLOPs of a product that a library computes, given the call's parsed `backend_config`.

    cuDNN and MIOpen also multiply the zeros around a convolution's image, which the model does not need.
    """
    proto, target = call.proto, call.proto.custom_call_target
    result = call.shape.arrays[0]  # the rest is workspace
    first, second = (each.shape for each in call.operands[:2])
    if target.startswith(_GEMM_CALLS):
        dot = config.get("gemm_backend_config", config)["dot_dimension_numbers"]
        return _dot(first, result, dot["lhs_contracting_dimensions"])
    if target.startswith(_GROUPED_CALL):
        ragged = config["grouped_gemm_backend_config"]["ragged_dot_dimension_numbers"]
        dot = ragged["dot_dimension_numbers"]
        axes = dot.get("rhs_batch_dimensions", []) + dot["rhs_contracting_dimensions"]
        return _ragged(first, second, axes + ragged.get("rhs_group_dimensions", []))
    if target.startswith(_BLOCK_SCALED_CALLS):
        return _dot(first, result, [-1])
    if target.startswith(_ONEDNN_MATMUL):
        return _dot(first, result, [-2 if config.get("onednn_matmul_config", {}).get("transpose_a") else -1])
    if target.startswith(_ONEDNN_CONVOLUTION):
        output_axis = int(config["onednn_conv_config"]["kernel"]["filter"].get("output_feature_dim", 0))
        return 2 * result.element_count * second.element_count // second.dims[output_axis]
    if "BackwardInput" in target:  # the window and labels are those of the forward pass
        return _convolution(proto, result, second, first, with_padding)
    if "BackwardFilter" in target:
        return _convolution(proto, first, result, second, with_padding)
    return _convolution(proto, first, second, result, with_padding)


def unit(product: Instruction, stored: str, config: bytes) -> tuple[str, int]:
    """The type in which a GPU multiplies factors of the type `stored`, and how many passes that takes."""
    precision = product.proto.precision_config
    named = re.search(rb'"ALG_DOT_(\w+)"', config)  # A library's call has its precision in its configuration.
    numbered = _ALGORITHMS[precision.algorithm] if 0 <= precision.algorithm < len(_ALGORITHMS) else ""
    if algorithm := (named[1].decode() if named else numbered).lower():
        passes = re.search(r"_x(\d)$", algorithm)
        return algorithm.removeprefix("any_").partition("_")[0], int(passes[1]) if passes else 1
    is_highest = _HIGHEST in precision.operand_precision or b'"HIGHEST"' in config
    real = {"c64": "f32", "c128": "f64"}.get(stored, stored)
    return "tf32" if real == "f32" and not is_highest else real, 1


def _size(shape: Shape, axes: Iterable[int | str]) -> int:
    return math.prod(shape.dims[int(axis)] for axis in axes)


def _dot(left: Shape, result: Shape, contracted: Iterable[int | str]) -> int:
    return 2 * result.element_count * _size(left, contracted)


def _ragged(left: Shape, right: Shape, bound_axes: Sequence[int | str]) -> int:
    """The FLOPs of a ragged dot. `bound_axes` are the batch, contracting and group axes of the right.

    Whichever axis is ragged, an element of the left is in one group, and meets each free column once.
    """
    if not bound_axes:
        raise ValueError("no dimension numbers")
    return 2 * left.element_count * right.element_count // _size(right, bound_axes)


def _convolution(proto: Any, image: Shape, kernel: Shape, output: Shape, with_padding: bool = False) -> int:
    """Two FLOPs per product with an element of the image. The holes of dilation are free."""
    numbers = proto.convolution_dimension_numbers
    products = (
        output.dims[numbers.output_batch_dimension]
        * output.dims[numbers.output_feature_dimension]
        * kernel.dims[numbers.kernel_input_feature_dimension]
    )
    axes = zip(
        proto.window.dimensions,
        numbers.input_spatial_dimensions,
        numbers.output_spatial_dimensions,
        strict=True,
    )
    for window, image_axis, output_axis in axes:
        if with_padding and window.base_dilation <= 1:
            products *= window.size * output.dims[output_axis]
        else:
            products *= _meetings(window, image.dims[image_axis], output.dims[output_axis])
    return int(2 * products)


def _meetings(window: Any, image_size: int, output_size: int) -> int:
    """Along one axis, how many pairs of an output and a place in the window meet an element of the image."""
    stride, spacing = max(window.stride, 1), max(window.base_dilation, 1)
    period = spacing // math.gcd(stride, spacing)
    if window.size * period > _MAX_WINDOW * 16 or window.size > _MAX_WINDOW:
        raise ValueError("absurd window")
    # Outputs that are `period` apart meet the image alike, so each such class is counted at once.
    outputs = np.arange(min(period, output_size))[:, None]
    first = outputs * stride + np.arange(window.size) * max(window.window_dilation, 1) - window.padding_low
    step, last = period * stride, (image_size - 1) * spacing
    low = np.maximum(-(first // step), 0)
    high = np.minimum((last - first) // step, (output_size - 1 - outputs) // period)
    return int(np.maximum(high - low + 1, 0)[first % spacing == 0].sum())
