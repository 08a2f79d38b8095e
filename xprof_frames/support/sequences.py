"""Lining up sequences that no id links. The edges of a capture can cut any of them."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.support.cutoffs import CLEARLY


def paired_in_order(
    left: pl.LazyFrame, right: pl.LazyFrame, by: Sequence[str], misfit: pl.Expr
) -> pl.LazyFrame:
    """Join the nth row of `left` to the nth of `right`, within each group of `by`.

    Where their `count` and `count_right` differ, they are lined up both at their starts and at their ends.
    `misfit` judges all pairs of one such try, and is null if they are impossible. A group has no pairs unless
    one try is clearly the best.
    """

    def from_both_ends(rows: pl.LazyFrame) -> pl.LazyFrame:
        rows = rows.with_columns(
            position=pl.int_range(pl.len()).over(by), count=pl.len().over(by).cast(pl.Int64)
        )
        return pl.concat([rows, rows.with_columns(pl.col("position") - pl.col("count"))])

    is_from_end, judged = pl.col("position") < 0, pl.col("misfit")
    return (
        from_both_ends(left)
        .join(from_both_ends(right), on=[*by, "position"], nulls_equal=True, maintain_order="left")
        .filter(~is_from_end | (pl.col("count") != pl.col("count_right")))
        .with_columns(misfit=misfit.over(*by, is_from_end))
        .drop_nulls("misfit")
        .filter(((is_from_end.n_unique() == 1) | (judged * CLEARLY < judged.max())).over(by))
        .drop("misfit", "position")
    )


def in_common_turns(rows: pl.LazyFrame, group: str, member: str, keeps_order: pl.Expr) -> pl.LazyFrame:
    """Give each member's rows the `turn` of their group's fullest member. The rows are sorted by `at`.

    A member for which `keeps_order` holds keeps its own turns, and `is_in_order`. That expression sees the
    distance to the fullest member's `nearest` row and to its row of the `same` turn, and its columns with the
    suffix `_right`. Any other member takes the nearest turns. Of two rows near one turn, one has null.
    """
    own, at, nearest = [group, member], pl.col("at"), pl.col("nearest")
    rows = rows.with_columns(count=pl.len().over(own))
    is_fullest = pl.col(member) == pl.col(member).sort_by("count", member).last().over(group)
    fullest = rows.filter(is_fullest).drop(member).with_columns(nearest=at)
    distance = 2 * nearest.abs() + (nearest > 0)  # of two as near, the earlier
    return (
        rows.join_asof(fullest, on="at", by=group, strategy="nearest", check_sortedness=False)
        .join(fullest.select(group, "turn", same=at), on=[group, "turn"], how="left", maintain_order="left")
        .with_columns(nearest=at - nearest, same=at - pl.col("same"))
        .with_columns(nearest=pl.when(distance == distance.min().over(*own, "turn_right")).then(nearest))
        .with_columns(is_in_order=keeps_order.over(own))
        .select(
            "is_in_order",
            turn=pl.when("is_in_order").then("turn").when(nearest.is_not_null()).then("turn_right"),
        )
    )
