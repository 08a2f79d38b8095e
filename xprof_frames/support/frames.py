"""Small steps on frames that Polars would run as whole queries, and the pairing of two sequences."""

from collections.abc import Sequence

import polars as pl

_CLEARLY = 4  # Of two pairings, one wins if its misfit is this many times smaller.


def computed(query: pl.LazyFrame) -> pl.DataFrame:
    """Collect a query over frames that are in memory. The streaming engine costs more than most of those."""
    return query.collect(engine="in-memory")


def having(frame: pl.DataFrame, *columns: pl.Series, **named: pl.Series) -> pl.DataFrame:
    """`with_columns`, for columns that are computed already."""
    return pl.DataFrame({**frame.to_dict(), **{each.name: each for each in columns}, **named})


def paired_in_order(
    left: pl.LazyFrame, right: pl.LazyFrame, by: Sequence[str], misfit: pl.Expr
) -> pl.LazyFrame:
    """Join the nth row of `left` to the nth of `right`, within each group of `by`.

    The edges of a capture can cut either sequence, so where their `count` and `count_right` differ they are
    lined up both at their starts and at their ends. `misfit` judges all pairs of one such try, and is null if
    they are impossible. A group has no pairs unless one try is clearly the best.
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
        .filter(((is_from_end.n_unique() == 1) | (judged * _CLEARLY < judged.max())).over(by))
        .drop("misfit", "position")
    )
