"""The FLOPs of fused attention, from the configuration of a call of Transformer Engine or cuDNN."""

import json
import re
from typing import NamedTuple

from xprof_frames.core.names import CUDNN_ATTENTION, FUSED_ATTENTION
from xprof_frames.hlo.syntax.module import Instruction

_INTEGER_ATTRIBUTE = re.compile(rb"(\w+) = (-?\d+) : [su]?i\d+")
# Transformer Engine's numbers for its masks.
_CAUSAL_FROM_FIRST_KEY, _CAUSAL_TO_LAST_KEY = (2, 3), (4, 5)


class Flops(NamedTuple):
    spent: float
    of_model: float  # without the scores that the backward pass computes again


def is_attention(instruction: Instruction) -> bool:
    return instruction.proto.custom_call_target.startswith(FUSED_ATTENTION)


def flops(call: Instruction, config: bytes) -> Flops | None:
    """The FLOPs of a call; None if its configuration lacks a size, or only the data has the lengths."""
    target = call.proto.custom_call_target
    try:
        sizes = _of_cudnn(call, config) if target.startswith(CUDNN_ATTENTION) else _of_engine(config)
    except (LookupError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError):
        return None
    if sizes is None or min(sizes) < 0:
        return None
    pairs, key_size, value_size = sizes
    scores, values = 2 * pairs * key_size, 2 * pairs * value_size
    if "backward" in target.lower():
        return Flops(3 * scores + 2 * values, 2 * scores + 2 * values)
    return Flops(scores + values, scores + values)


def _pairs(queries: int, keys: int, first: int | None, last: int | None) -> float:
    """The area of the score matrix between two diagonals, so that a causal mask leaves exactly half.

    A diagonal is a key's position minus its query's. `first` or `last` is None where there is no limit.
    """

    def left_of(diagonal: int) -> float:
        def swept(row: int) -> float:
            return (max(row + diagonal, 0) ** 2 - max(row + diagonal - keys, 0) ** 2) / 2

        return swept(queries) - swept(0)

    return left_of(keys if last is None else last) - left_of(-queries if first is None else first)


def _of_engine(config: bytes) -> tuple[float, float, float] | None:
    """For Transformer Engine, the query-key pairs over all heads, and the sizes of a key and of a value."""
    given = {name.decode(): int(value) for name, value in _INTEGER_ATTRIBUTE.findall(config)}
    if given.get("max_segments_per_seq", 1) > 1:
        return None
    queries, keys, mask = given["q_max_seqlen"], given["kv_max_seqlen"], given["mask_type"]
    diagonal = keys - queries if mask in _CAUSAL_TO_LAST_KEY else 0
    before, after = given.get("window_size_left", -1), given.get("window_size_right", -1)
    if mask in (*_CAUSAL_FROM_FIRST_KEY, *_CAUSAL_TO_LAST_KEY):
        after = 0
    first = diagonal - before - 1 if before >= 0 else None  # the window also holds the query's own key
    pairs = _pairs(queries, keys, first, diagonal + after if after >= 0 else None)
    key_size = given.get("qk_head_dim") or given["head_dim"]
    value_size = given.get("v_head_dim", key_size)
    return given["input_batch"] * given["attn_heads"] * pairs, float(key_size), float(value_size)


def _of_cudnn(call: Instruction, config: bytes) -> tuple[float, float, float] | None:
    """What `_of_engine` gives, for cuDNN."""
    given = json.loads(config)
    given = given.get("cudnn_fmha_backend_config", given)
    if int(given.get("max_seg_per_batch", 1)) > 1 or given.get("is_paged_attention"):
        return None
    batch, heads, queries, keys = map(int, given["intermediate_tensor_shape"]["dimensions"])
    window = int(given.get("sliding_window_length", 0))
    is_causal = window > 0 or "CAUSAL" in given.get("mask_type", "") or given.get("is_causal_mask")
    pairs = _pairs(queries, keys, -window if window > 0 else None, 0 if is_causal else None)
    query, _, value = (each.shape for each in call.operands[:3])
    return batch * heads * pairs, query.dims[-1], value.dims[-1]
