"""Ops in the model's terms: phase, layer, type and family, as plain expressions of their names."""

from collections.abc import Callable

import polars as pl

from xprof_frames.core import names
from xprof_frames.core.names import in_ascii
from xprof_frames.core.schema import text

COLUMNS = {
    "phase": text("`forward`, `backward`, `recompute` or `other`."),
    "layer": text("`scope` without transforms and control flow: one name in all phases."),
}

_TENSORFLOW_TYPE = in_ascii(r"^[^(]*:[A-Z_]\w*$")  # the name of a JAX op has a transform, in brackets
_GRADIENT = r"gradient_tape|gradients(?:_\d+)?"
# JAX can record the gradient kernels of Pallas attention under the scope of the recomputed forward kernel.
_GRADIENT_KERNEL = r"\b(?:splash|flash)_m[hq]a_(?:bwd_)?d(?:q|kv)_"
# TensorFlow does not mark its forward pass. These are the scopes that it gives to other work.
_NOT_THE_MODEL = in_ascii(
    r"(?i)(?:^|/)(?:(?:adam|nadam|lamb|lion|sgd|rmsprop|ftrl|lars)(?:w|ax|weightdecay)?|ada(?:delta|grad|factor)"
    r"|(?:\w+_|lossscale)?optimizer|\w*allreduce|clip_by_\w*norm|global_norm|update_step)(?:_\d+)?(?:/|$)"
    r"|^(?:resize|per_image_standardization|convert_image|random_(?:crop|flip\w*)|decode_image|save)(?:_\d+)?(?:/|$)"
)

_CALL = r"\b(?:p?jit|pmap|xla_pmap|xla_computation)\((?:[^()]|\([^()]*\))*\)"  # holds a function's name
_TRANSFORM = (  # holds a part of the scope
    r"\b(?:jvp|vjp|transpose|linearize|vmap|remat|checkpoint|named|shard_map|xmap|custom_[jv][vj]p)"
    r"\(((?:[^()]|\([^()]*\))*)\)"
)
_UP_TO_CALL = r"^.*(?:\bp?jit\([^/]*|/(?:while/body|closed_call|branch_\d+_fun|shard_map))/"
_MOST_TRANSFORMS = 5  # around one part
_JAX_PLUMBING = [
    r"(?:while|scan)(?:/(?:body|cond|body_pred))?",
    r"cond(?:/branch_\d+_fun)?",
    r"(?:closed|core|xla|remat)_call|p?jit|shard_map|shmap_body",
    r"eval_jaxpr|(?:linear|xla_metadata|named)_call|call_(?:exported|hi_primitive\w*)|compute_on|run_(?:scoped|state)",
    r"checkpoint|remat(?:2|_opt)?|rematted_computation",
    r"custom_(?:jvp|vjp|vmap|transpose)_call(?:_jaxpr)?|custom_lin",
    r"einsum(?:_\d+)?|[^/]*(?:->|=)[^/]*",  # also an einsum's subscripts, and a kernel's settings
]
_TENSORFLOW_PLUMBING = [
    _GRADIENT,
    r"(?:while|cond)(?:_\d+)?(?:_grad)?(?:/(?:body|cond|then|else))?",
    r"replica_\d+|tower_\d+|_\d+|Func|(?:Stateful)?PartitionedCall(?:_\d+)?",
]
_PLUMBING = in_ascii(f"(?:^|/)(?:(?:{'|'.join([*_JAX_PLUMBING, *_TENSORFLOW_PLUMBING])}|)(?:/|$))+")
# TensorFlow puts an op's gradient, and the reading of its weights, in a scope with the op's own name.
_OP_AS_SCOPE = (
    r"(?:^|/)(?:[^/]*_grad|(?:(?:Batch)?MatMul(?:V\d)?|BiasAdd|Conv[23]D|convolution|depthwise|Einsum|Tensordot"
    r"|FusedBatchNorm(?:V\d)?|(?:Max|Avg)Pool(?:[23]d)?|Gather(?:V2)?|Cast|Reshape|Mean|Sum|[aA]dd|[mM]ul|[sS]ub"
    r"|truediv|ArithmeticOptimizer)(?:_\d+)?)(?:/.*)?$"
)

_ARRAY = r"\b[a-z][a-z0-9]*\[[^\]]*\]"
_SCRATCH = r"^[su]8\[\d+\]$"  # what a GPU library returns beside its result
_NARROWEST_FIRST = ("f4[a-z0-9]+|[su]4", "f8[a-z0-9]+|[su]8", "bf16|f16", "f32", "f64")
_COPY_NUMBERS = r"\.(?:\d+|clone[d]?|remat[[:word:]]*|sunk|in_megacore_fusion)\b"
_LIBRARY_CALL = r"^(?:custom-call|cublas|cudnn)"


def _is_tensorflow(provenance: pl.Expr) -> pl.Expr:
    return provenance.str.contains(_TENSORFLOW_TYPE)


def phase(provenance: pl.Expr) -> pl.Expr:
    """`forward`, `backward`, `recompute` or `other`, of a framework op as `name:type`."""
    first = provenance.str.split_exact(";", 0).struct[0]
    # In a combined `a/(x:y)`, a mark within the brackets is only one member's, so it does not count.
    is_recomputed = first.str.replace(r"(?:^|/)\(.*", "").str.contains(r"\brematted_computation\b")
    is_model = (
        _is_tensorflow(provenance)
        & first.str.contains(r"/.*[A-Za-z].*:")
        & ~first.str.contains(_NOT_THE_MODEL)
    )
    return (
        pl.when(is_recomputed, ~first.str.contains(_GRADIENT_KERNEL))
        .then(pl.lit("recompute"))
        .when(first.str.contains(rf"\btranspose\(|^(?:[^(]*/)?(?:{_GRADIENT})/"))
        .then(pl.lit("backward"))
        .when(first.str.contains(r"\bjvp\(") | is_model)
        .then(pl.lit("forward"))
        .otherwise(pl.lit("other"))
    )


def _applied(function: Callable[..., pl.Expr], **values: pl.Expr) -> pl.Expr:
    """`function(**values)`, written so that Polars computes each value once and not at each mention."""
    result = function(**{name: pl.field(name) for name in values})
    return (
        pl.struct(value.alias(name) for name, value in values.items())
        .struct.with_fields(result=result)
        .struct.field("result")
    )


def _said_once(path: pl.Expr) -> pl.Expr:
    """The path without the scopes that the backward pass of a checkpoint repeats.

    It repeats them as far back as the last call: `transpose(jvp(a))/b/jvp(a)/b/checkpoint`, or within a
    call `jit(f)/a/b/a/b/checkpoint`.
    """
    before = path.str.extract(r"^(.*?\btranspose\(.*?/)checkpoint(?:/|$)")
    in_call = before.str.replace(_UP_TO_CALL, "")
    end, half = before.str.len_chars(), in_call.str.len_chars() // 2
    return (
        pl.when(in_call.str.head(half) == in_call.str.slice(half))
        .then(path.str.head(end - half) + path.str.slice(end))
        .otherwise(path)
        .str.replace(r"\btranspose\(.*/((?:vmap\()*jvp\()", "$1")
    )


def _without_op(path: pl.Expr, is_tensorflow: pl.Expr) -> pl.Expr:
    return pl.when(is_tensorflow).then(path.str.replace(_OP_AS_SCOPE, "")).otherwise(path)


def layer(provenance: pl.Expr) -> pl.Expr:
    """The place in the model: `model/mlp` of `jit(f)/transpose(jvp(model))/while/body/mlp/dot_general:`."""
    path = _applied(_said_once, path=names.scope(names.framework_op(provenance))).str.replace_all(_CALL, "")
    for _ in range(_MOST_TRANSFORMS):
        path = path.str.replace_all(_TRANSFORM, "$1")
    path = path.str.replace_all(_PLUMBING, "/").str.strip_chars("/")
    return _applied(_without_op, path=path, is_tensorflow=_is_tensorflow(provenance)).replace("", None)


def _main_result(shape: pl.Expr) -> pl.Expr:
    """The array of an op's result that has most elements, such as `bf16[8,128]`."""
    array = pl.element()
    dims = array.str.replace(r"^[^\[]*", "").str.extract_all(r"\d+")
    size = dims.cast(pl.List(pl.Float64)).list.eval(pl.element().log()).list.sum()
    size = pl.when(array.str.contains(_SCRATCH)).then(-1).otherwise(size)
    arrays = shape.str.extract_all(_ARRAY)
    return arrays.list.get(arrays.list.eval(size).list.arg_max(), null_on_oob=True)


def once_each(derive: Callable[[pl.Expr], pl.Expr], texts: pl.Expr) -> pl.Expr:
    """`derive(texts)`, computed once per distinct text. Devices and runs repeat the same few."""

    def of_series(values: pl.Series) -> pl.Series:
        distinct = values.unique().to_frame("text")
        derived = distinct.lazy().select(derive(pl.col("text"))).collect(engine="in-memory").to_series()
        return values.replace_strict(distinct["text"], derived, return_dtype=pl.String)

    return texts.map_batches(of_series, pl.String, is_elementwise=True)


# A host op of TensorFlow may be recorded by its name alone.
_IS_UNTYPED = (pl.col("core_type") == "HOST") & pl.col("category").is_null()
_PROVENANCE = pl.coalesce("provenance", pl.when(_IS_UNTYPED).then(pl.col("name") + ":Op"))
_SHAPE = pl.coalesce("shape", pl.col("long_name").str.extract(r"^[^ ]+ = (.*?) [a-z][a-z0-9-]*\("))
_LAYER, _RESULT = once_each(layer, _PROVENANCE), once_each(_main_result, _SHAPE)


def _words(*parts: pl.Expr) -> pl.Expr:
    """The parts that are not null, joined by spaces."""
    return pl.concat_str(parts, separator=" ", ignore_nulls=True).replace("", None)


def _family(name: pl.Expr, category: pl.Expr, provenance: pl.Expr) -> pl.Expr:
    """A label that like ops share: their kind, then their place in the model or else their result."""
    op = names.framework_op(provenance)
    place = _LAYER.str.extract(r"((?:[^/]+/)?[^/]+)$").str.replace_all(r"\d+(/|$)", "*$1")
    primitive = op.str.replace(r"[\[;].*", "").str.extract("/([[:word:]-]+)$")
    stem = name.str.replace_all(_COPY_NUMBERS, "")
    is_uncompiled = _is_tensorflow(provenance) & name.str.starts_with(op)  # TensorFlow without XLA
    kind = pl.when(is_uncompiled).then(pl.coalesce(category, primitive)).when(stem == "fusion").then(category)
    in_layer = place + pl.when(is_uncompiled).then(pl.lit("")).otherwise(("/" + primitive).fill_null(""))
    in_none = pl.when(is_uncompiled).then(None).otherwise(_words(primitive, _RESULT))
    is_named_kernel = (category == "custom-call") & ~stem.str.contains(_LIBRARY_CALL)
    return (
        pl.when(is_named_kernel)
        .then(stem.str.strip_chars_end("-_"))
        .when(category == "kernel")
        .then(name.str.replace_all(r"^void |\(anonymous namespace\)::|\b[<(].*|\.kd$", ""))
        .otherwise(_words(kind.fill_null(stem), pl.coalesce(in_layer, in_none)))
    )


def _operand_type(category: pl.Expr, expression: pl.Expr) -> pl.Expr:
    """The type that a matrix product multiplies.

    A TPU trace has only the op's expression, so its narrowest matrix stands for both factors.
    """
    operands = pl.when(category.str.contains("^(convolution|dot)")).then(
        expression.str.extract(r" [a-z][a-z0-9-]*\((.*)")
    )
    return pl.coalesce(
        "matmul_type", *(operands.str.extract(rf"\b({kind})\[\d+,") for kind in _NARROWEST_FIRST)
    )


DERIVED = {  # from the columns of a definition
    "phase": once_each(phase, _PROVENANCE),
    "layer": _LAYER,
    "dtype": _RESULT.str.extract("^([a-z0-9]+)"),
    "operand_dtype": _operand_type(pl.col("category"), pl.col("long_name")),
    "family": _family(pl.col("name"), pl.col("category"), _PROVENANCE),
}
# A call of Python from within a program: a custom call, or on a TPU a send and a recv.
IS_CALLBACK = (
    pl.col("long_name").str.contains(r'custom_call_target="xla_(ffi_)?(partitioned_)?python_[a-z]+_callback')
    | pl.col("provenance").str.contains(r"\b((io|pure|debug)_callback|debug_print)(\[.*\])?:[[:word:]]*$")
).fill_null(False)
