"""The grammar of names in a profile, as Polars expressions."""

import re
from collections.abc import Iterable

import polars as pl

_TENSORFLOW_OP = r"^[A-Za-z0-9.][A-Za-z0-9_./>-]*:[A-Z_][A-Za-z0-9_]*$"
_JAX_TYPE = r"^[a-z_][a-z0-9_]*(\[.*\])?$"
_COMBINED = r"(^|/)\([^:]*:.*\)(;.*)?$"  # the end of `model/(a/x:b/y)`
_COPY_TYPES = {f"memcpy{way.lower()}": f"Memcpy{way}" for way in ("HToD", "DToH", "DToD", "HToH")}

ON_SPARSE_CORE = pl.col("device").str.contains("SparseCore").fill_null(False)
COPY_KERNEL = r"(?i)^(memcpy|Copy(Host|Device)To|__amd_rocclr_copy)"
FILL_KERNEL = r"(?i)^(memset|__amd_rocclr_fill)"
# How the targets of custom calls start that are fused attention, of cuDNN or of Transformer Engine.
CUDNN_ATTENTION = "__cudnn$fmha"
FUSED_ATTENTION = (CUDNN_ATTENTION, "te_fused_attn_forward", "te_fused_attn_backward")

# A name comes before the shorter ones that it holds, so that the first match is the right one.
OTHER, POINT_TO_POINT = "other", "send-recv"  # kinds of collectives, beside `COLLECTIVES`
SLICES = ("copy", "slice", "dynamic-slice", "dynamic-update-slice")  # run async, these are DMAs
COLLECTIVES = (
    "ragged-all-to-all",
    "all-to-all",
    "all-reduce-scatter",
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "collective-permute",
    "collective-broadcast",
    "collective-reduce",
)


def parse_framework_ops(texts: pl.Series) -> pl.DataFrame:
    """Split `name:type` texts as XProf does, into `op_name`, `op_type` and `parses`.

    A text that does not parse is its own name, and has no type.
    """
    text, name, tail = pl.col("text"), pl.col("name"), pl.col("tail")
    last_part = name.str.split("/").list.last().str.replace(r"(^|_)[+-]?\d+$", "")
    kind = pl.when(tail == "").then(last_part).otherwise(tail)
    is_split = (name != "Iterator") & (
        text.str.contains(_TENSORFLOW_OP) | (tail == "") | tail.str.contains(_JAX_TYPE)
    )
    op_type = (
        pl.when(tail.is_null())
        .then(text.str.head(10).str.to_lowercase().replace_strict(_COPY_TYPES, default=None))
        .when(name == "Iterator")
        .then(pl.lit("Dataset"))
        .when(pl.col("is_split") & pl.col("kind").str.contains(_JAX_TYPE))
        .then(pl.col("kind").str.split("[").list.first())
        .when(pl.col("is_split"))
        .then(pl.col("kind"))
    )
    parts = texts.str.splitn(":", 2).struct.rename_fields(["name", "tail"]).struct.unnest()
    return (
        parts.with_columns(text=texts)
        .with_columns(kind=kind, is_split=is_split)
        .select(op_name=pl.when("is_split").then(name).otherwise(text), op_type=op_type)
        .with_columns(op_type=none_if_empty(pl.col("op_type")), parses=pl.col("op_type").is_not_null())
    )


def is_pattern(text: str) -> bool:
    """Whether Polars takes the text as a regular expression."""
    try:
        pl.Series([""]).str.contains(text)
    except pl.exceptions.PolarsError:
        return False
    return True


def in_ascii(pattern: str) -> str:
    """The pattern with only ASCII letters and digits in its classes. Those of Unicode are slow to compile."""
    return pattern.replace(r"\w", "[[:word:]]").replace(r"\d", "[0-9]")


def none_if_empty(text: pl.Expr) -> pl.Expr:
    return pl.when(text != "").then(text)


def framework_op(provenance: pl.Expr) -> pl.Expr:
    """`model/dense/dot_general` of `model/dense/dot_general:Type`."""
    return none_if_empty(provenance.str.replace(r":[^:/]*$", ""))


def scope(op: pl.Expr) -> pl.Expr:
    """`model/dense` of `model/dense/dot_general`.

    Of a fused `a/x;b/y`, the first counts. Of a combined `model/(a/x:b/y)`, the shared part does.
    """
    first = op.str.replace(_COMBINED, "$1").str.split_exact(";", 0).struct[0]
    path = first.str.split_exact("[", 0).struct[0]  # a primitive's parameters may hold slashes
    return pl.when(path.str.contains("/", literal=True)).then(none_if_empty(path.str.replace("/[^/]*$", "")))


def scope_to_depth(path: pl.Expr, depth: int) -> pl.Expr:
    """`a/b` of `a/b/c`, at depth 2."""
    return path.str.split("/").list.head(depth).list.join("/")


def module_name(name: pl.Expr) -> pl.Expr:
    """`jit_f` of `jit_f(123)`."""
    return name.str.replace(r"\(-?\d+\)$", "")


def module_program_id(name: pl.Expr) -> pl.Expr:
    """123 of `jit_f(123)`. A negative id gives the unsigned number with the same 64 bits."""
    digits = name.str.extract(r"\((-?\d+)\)$")
    signed = digits.cast(pl.Int64, strict=False).reinterpret(signed=False)
    return digits.cast(pl.UInt64, strict=False).fill_null(signed)


def without_number(name: pl.Expr) -> pl.Expr:
    """`fusion` of `fusion.12`: what stays when a program is compiled again."""
    return name.str.replace_all(r"\.\d+|\.clone|_\d+$", "")


# A path of an installed package.
LIBRARY = r"(?:site|dist)-packages[/\\]|[/\\]lib[/\\]python\d|^<(frozen|embedded) "


def user_frame(frames: Iterable[tuple[str, int]]) -> tuple[str | None, int | None]:
    """The file and line of the first frame outside installed packages."""
    return next(
        ((file, line) for file, line in frames if file and not re.search(LIBRARY, file)), (None, None)
    )


def user_place() -> dict[str, pl.Expr]:
    """`user_file` and `user_line`, from the columns `source_stack`, `source_file` and `source_line`."""
    stack = pl.coalesce("source_stack", pl.format("{}:{}", "source_file", "source_line"))
    own = stack.str.replace_all(rf"(?m)^.*(?:{LIBRARY}).*\n?", "")
    frame = r"^(.+?):(\d{1,9})(?::-?\d+)?(?:\n|$)"
    return {"user_file": own.str.extract(frame, 1), "user_line": own.str.extract(frame, 2).cast(pl.Int64)}
