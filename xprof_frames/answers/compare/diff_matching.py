"""Which op, line or layer of one run is which of the other. They are matched by what they are."""

import polars as pl

from xprof_frames.answers.compare import diff_pairs
from xprof_frames.core import names

_SCOPE, _SOURCE = ["core_type", "framework_op", "category"], ["source_file", "source_line"]
_EXACT = [*_SCOPE, "shape", "module", "stem", "operands"]
_BY_EVERYTHING = "scope, shape and source"
# Each rule is its `matched_by`, and the columns that must be equal. The most trusted come first.
_OP_RULES = [
    (_BY_EVERYTHING, [*_EXACT, *_SOURCE, "namesakes", "neighbours"]),
    (_BY_EVERYTHING, [*_EXACT, *_SOURCE, "namesakes"]),
    (_BY_EVERYTHING, [*_EXACT, *_SOURCE, "name"]),
    (_BY_EVERYTHING, [*_EXACT, *_SOURCE]),
    ("scope and shape", _EXACT),
    ("scope and shape", [*_SCOPE, "shape", "stem"]),
    ("scope and source", [*_SCOPE, *_SOURCE, "unless_scopeless"]),
    ("scope", [*_SCOPE, "unless_scopeless"]),
    ("name", ["core_type", "name", "framework_op"]),
    ("name", ["core_type", "name", "shape", "unless_numbered"]),  # a number may pass to another op
]
# A line that only moved has the same ops. One that was edited in place has the same number.
LINE_RULES = [
    ("name", ["core_type", "name", "ops"]),
    ("its ops", ["core_type", "ops"]),
    ("its layers", ["core_type", "file", "layers"]),
    ("name", ["core_type", "name"]),
]
_NUMBERED = r"(?:^|/)[^/]*\d(/|$)"  # a part of a layer's path, such as `block_3`
_LAYER = pl.col("layer")
_UNNUMBERED = (
    _LAYER.fill_null("(none)").str.replace_all(_NUMBERED, "$1").str.strip_chars("/").replace("", "(none)")
)


def line_keys(file: str, line: str) -> list[pl.Expr]:
    """What `LINE_RULES` compare, from ops with their `framework_op` and `layer`."""
    base_name = pl.col(file).str.extract(r"([^/\\]*)$")
    contents = {
        "ops": pl.col("framework_op").str.extract(r"([^/]*)$") + _LAYER.fill_null(""),
        "layers": _UNNUMBERED,
    }
    return [
        base_name.alias("file"),
        pl.format("{}:{}", base_name, line).alias("name"),
        *(each.unique().hash().sum().over(file, line).alias(name) for name, each in contents.items()),
    ]


def _with_op_keys(ops: pl.DataFrame, side: str) -> pl.DataFrame:
    """The ops with the columns that `_OP_RULES` compare, in order of their numbers.

    An `unless_` column holds the side's name for the ops that a rule must skip, so those equal no others.
    """
    name, framework_op = pl.col("name"), pl.col("framework_op")
    call = pl.col("long_name").str.extract(r" [a-z][\w-]*(\(.*?\))(?:,|$)")
    return (
        ops.with_columns(
            framework_op.str.replace("/jit(main)/", "/", literal=True),  # only older JAX writes this part
            stem=names.without_number(name),
            operands=call.str.replace_all(r"%[\w.-]+", ""),
            neighbours=call.str.replace_all(r"\.\d+", ""),
            unless_numbered=pl.when(names.without_number(name) != name).then(pl.lit(side)),
            unless_scopeless=pl.when(framework_op.is_null()).then(pl.lit(side)),
        )
        .with_columns(namesakes=pl.len().over(*_EXACT, *_SOURCE))
        .sort(name.str.extract(r"\.(\d+)").cast(pl.Int64, strict=False), name, "program_id")
    )


def _folded(sides: list[pl.DataFrame], by: str) -> list[pl.DataFrame]:
    """Where one run has numbered layers and the other a loop over them, add up what they have in common."""
    is_numbered = _LAYER.str.contains(_NUMBERED).fill_null(False)
    sides = [each.with_columns(place=_UNNUMBERED) for each in sides]
    numbered, plain = (
        [set(each.filter(test)["place"]) - {"(none)"} for each in sides]
        for test in (is_numbered, ~is_numbered)
    )
    if not (places := (numbered[0] - numbered[1]) & plain[1] | (numbered[1] - numbered[0]) & plain[0]):
        return sides
    # Its weights are stacked too, so elsewhere one op may do the work of several.
    counts = [dict(each["place"].value_counts().rows()) for each in sides]
    places |= {place for place in plain[0] & plain[1] if counts[0][place] != counts[1][place]}
    is_folded = pl.col("place").is_in(places | {"(none)"} if by == "layer" else places)
    mean = pl.col("mean")
    sums = {
        "mean": mean.sum(),
        "variance": pl.col("variance").sqrt().sum() ** 2,
        "samples": pl.max("samples"),
    }
    more = pl.when(pl.len() > 1).then(pl.format(" and {} more", pl.len() - 1)).fill_null("")
    keys, label = ["core_type", "place"], {"name": pl.first("place")}
    if by == "op":
        # Unlike fusions do the same work on each side, so products stand apart and the rest is one.
        keys += ["phase", "is_product"]
        sides = [each.with_columns(is_product=pl.col("operand_dtype").is_not_null()) for each in sides]
        label = {"name": pl.col("name").get(mean.arg_max()) + more, "scope": pl.first("place")}
        label["framework_op"] = pl.concat_str(pl.first(*keys[1:]), separator=" ")
    groups = (
        each.filter(is_folded).group_by(keys, maintain_order=True).agg(pl.first("weight"), **sums, **label)
        for each in sides
    )
    return [
        pl.concat([each.filter(~is_folded), rows], how="diagonal_relaxed")
        for each, rows in zip(sides, groups, strict=True)
    ]


def side_by_side(base: pl.DataFrame, new: pl.DataFrame, rules: list[tuple[str, list[str]]]) -> pl.DataFrame:
    """A row per pair, with its `matched_by`. The columns of the base start with `base_`."""
    pairs = diff_pairs.paired(base, new, [keys for _, keys in rules])
    label = pl.col("rule").replace_strict(dict(enumerate(label for label, _ in rules)), default=None)
    is_unchanged = (label == _BY_EVERYTHING) & (pl.col("base_name") == pl.col("name"))
    return (
        pairs.hstack(base.select(pl.all().gather(pairs["base_row"]).name.prefix("base_")))
        .hstack(new.select(pl.all().gather(pairs["new_row"])))
        .with_columns(matched_by=pl.when(is_unchanged).then(pl.lit("name")).otherwise(label))
    )


def matched(base: pl.DataFrame, new: pl.DataFrame, by: str, per: str) -> pl.DataFrame:
    """`side_by_side` for two results of `diff_samples.measure`."""
    if by in ("op", "layer") and per == "step":
        base, new = _folded([base, new], by)
    if by != "op":
        return side_by_side(base, new, LINE_RULES if by.endswith("_line") else LINE_RULES[-1:])
    rules = _OP_RULES
    if bool(base["shape"].count()) != bool(new["shape"].count()):
        # One side lacks its programs, and so knows little more than its ops' names.
        rules = [*rules, ("name", ["core_type", "name", "module"])]
    return side_by_side(_with_op_keys(base, "base"), _with_op_keys(new, "new"), rules)
