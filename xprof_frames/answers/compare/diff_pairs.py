"""What all diffs share: pairing the rows of two runs, and describing how each pair changed."""

from collections.abc import Sequence
from typing import TypeVar

import polars as pl

T = TypeVar("T")


def titled(base: tuple[str, T], new: tuple[str, T]) -> dict[str, T]:
    """Each side's data under a title for messages, which tells even runs of one name apart."""
    (base_run, before), (new_run, after) = base, new
    return {f"the base run {base_run!r}": before, f"the new run {new_run!r}": after}


def paired(base: pl.DataFrame, new: pl.DataFrame, rules: Sequence[Sequence[str]]) -> pl.DataFrame:
    """Pairs of `base_row` and `new_row`, with the number of the `rule` that made them.

    A rule lists the columns that must be equal, and gets the rows that earlier rules left. Rows that tie
    are paired in order. A row with no partner stands beside a null.
    """
    base, new, pairs = base.with_row_index("base_row"), new.with_row_index("new_row"), []
    for number, keys in enumerate(rules):
        turn = pl.int_range(pl.len()).over(keys).alias("turn")
        matches = base.select(*keys, turn, "base_row").join(
            new.select(*keys, turn, "new_row"), on=[*keys, "turn"], nulls_equal=True, maintain_order="left"
        )
        pairs.append(matches.select("base_row", "new_row", rule=number))
        base = base.join(matches, on="base_row", how="anti", maintain_order="left")
        new = new.join(matches, on="new_row", how="anti", maintain_order="left")
    return pl.concat([*pairs, base.select("base_row"), new.select("new_row")], how="diagonal")


def relative_change(before: pl.Expr, after: pl.Expr) -> pl.Expr:
    return pl.when(before > 0).then((after - before) / before)


def status(is_added: pl.Expr, is_removed: pl.Expr) -> pl.Expr:
    return (
        pl.when(is_added)
        .then(pl.lit("added"))
        .when(is_removed)
        .then(pl.lit("removed"))
        .otherwise(pl.lit("matched"))
    )
