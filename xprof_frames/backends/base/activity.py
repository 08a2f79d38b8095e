"""Whether an op computes, is a collective or copies."""

import polars as pl

from xprof_frames.backends.base import chains
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.names import COLLECTIVES, OTHER, POINT_TO_POINT, SLICES
from xprof_frames.core.schema import DType
from xprof_frames.core.shard import Shard
from xprof_frames.support.frames import computed

# The column that this adds to definitions. It is filled only when asked for, since that may parse a program.
COLUMNS: dict[str, DType] = {"moves": pl.String}
MAY_WRAP = "^async-|^custom fusion$|(send|recv)(-done)?$"  # categories that leave open what an op does

_NAME, _CATEGORY, _TEXT, _KERNEL, _WRAPS = map(pl.col, ("name", "category", "long_name", "kernel", "wraps"))
# The kind of each spelling, once that is in lower case and has no dashes or underscores.
_KINDS = {kind.replace("-", ""): kind for kind in COLLECTIVES} | {
    "allreducescatter": "reduce-scatter",
    "psum": "all-reduce",
    "ppermute": "collective-permute",
    "onetoone": "collective-permute",
}
_KNOWN = "|".join(kind.replace("-", "[-_]?") for kind in COLLECTIVES)
_PHASE = "-(?:start|update|done)"
# The type of a Megascale transfer between TPU slices; null for any other op.
ACROSS_SLICES = _TEXT.str.extract(r'_xla_megascale_transfer_type="?([A-Z_]+)')


def _kind(spelling: pl.Expr) -> pl.Expr:
    squeezed = spelling.str.to_lowercase().str.replace_all("[-_]", "")
    return pl.when(spelling.is_not_null()).then(
        squeezed.replace_strict(_KINDS, default=OTHER, return_dtype=pl.String)
    )


def _collective() -> pl.Expr:
    """An op's kind of collective, such as `all-reduce`, or null.

    Its name counts last, and only if neither its text nor its category says what it is.
    """
    says_what_it_is = _TEXT.is_not_null() | _CATEGORY.str.contains(" fusion$|^custom-call$|^data formatting$")
    name = pl.when(_CATEGORY.str.starts_with("async-") | ~says_what_it_is.fill_null(False)).then(_NAME)
    sends = _TEXT.str.contains(r" (send|recv)(-done)?\(") & ~_TEXT.str.contains("is_host_transfer=true")
    library = pl.coalesce(_KERNEL, name)
    spelling = pl.coalesce(
        _CATEGORY.str.extract(f"^({_KNOWN})"),
        _TEXT.str.extract(rf" ({_KNOWN})(?:{_PHASE})?\("),
        ACROSS_SLICES,
        pl.when(~_WRAPS.is_in(["copy", OTHER])).then(_WRAPS),
        library.str.extract(f"(?i)^(?:[nr]ccl.*?|Collective|.*stream_executor::gpu::)({_KNOWN})"),
        name.str.extract(rf"(?i)^({_KNOWN}|psum|ppermute)(?:_invariant)?(?:{_PHASE})?(?:$|\.|_[0-9])"),
    )
    is_other = (
        (_WRAPS == OTHER)
        | library.str.contains("^(?i:[nr]ccl|mscclKernel)")
        | _NAME.str.contains(f"^async-collective{_PHASE}")
    )
    is_point_to_point = sends & ~_CATEGORY.str.starts_with("host").fill_null(False)
    otherwise = pl.when(is_point_to_point).then(pl.lit(POINT_TO_POINT)).when(is_other).then(pl.lit(OTHER))
    return pl.coalesce(_kind(spelling), otherwise)


def _is_copy() -> pl.Expr:
    """Whether an op moves data between memories or hosts. A change of layout is compute."""
    slices = "|".join(SLICES)
    moving = rf"(?i)^(({slices}){_PHASE}|async-copy|(in|out)feed|(host )?(send|recv)(-done)?|mem(cpy|set).*)$"
    # `S(5)` marks an array in host memory. An op that has one is a copy, unless it also computes.
    with_host_memory = pl.when(_TEXT.str.contains("S(5)", literal=True)).then(_TEXT)
    also_computes = with_host_memory.str.contains('async_execution_thread="host"|kind=kOutput')
    return pl.any_horizontal(
        _WRAPS == "copy",
        _CATEGORY.str.contains(moving),
        _NAME.str.contains(rf"^({slices}){_PHASE}($|\.)"),
        _KERNEL.str.contains("^(?i:mem(cpy|set))"),
        with_host_memory.str.contains(rf" ({slices}|fusion|async-start)\(") & ~also_computes,
    )


_MOVES = pl.coalesce(_collective(), pl.when(_is_copy()).then(pl.lit("copy")))


def moves(shard: Shard, definitions: pl.DataFrame) -> pl.Series:
    """Per definition, its kind of collective, `copy`, or null if it computes."""
    if not definitions.height:
        return definitions["moves"]
    place = ["plane_row", "program_id"]
    described = definitions[[*place, "core_type", "name", "category", "long_name", "kernel"]].with_row_index(
        "op"
    )
    parts = described.partition_by("core_type", as_dict=True).items()
    wrapped = pl.concat(BACKENDS[name].wrapped(shard, part) for (name,), part in parts)
    joined = described.lazy().join(wrapped.lazy(), on="op", how="left", maintain_order="left")
    # Every device of a job has the same ops, so each text is read once.
    texts = ["name", "category", "long_name", "kernel", "wraps"]
    read = joined.select(texts).unique().with_columns(moves=_MOVES).drop_nulls("moves")
    described = computed(joined.join(read, on=texts, how="left", nulls_equal=True, maintain_order="left"))
    links = described.filter(_CATEGORY.str.contains(MAY_WRAP))
    if not links["moves"].count():
        return described["moves"]
    # An async start, its updates and its done do one thing, so all take the most exact kind among them.
    vagueness = pl.col("moves").replace_strict({OTHER: 1, "copy": 2, None: 3}, default=0)
    links = links.with_columns(chains.start_names(links, place)).sort(vagueness, "op")
    of_chains = links.select(pl.col("moves").first().over(*place, "start_name")).to_series()
    return described["moves"].scatter(links["op"], of_chains)


DERIVED = {  # from the columns of a definition
    "collective": pl.when(pl.col("moves") != "copy").then("moves"),
    "activity": pl.col("moves").replace_strict({None: "compute", "copy": "copy"}, default="collective"),
}
