"""FLOP and byte rates of groups of ops. A rate counts only the time of the ops whose cost is known."""

import polars as pl

PS_PER_S = 1e12
COLUMNS = ("is_async_end", "is_container")  # what these expressions need of the totals, besides their sums
SUMS = pl.col("^rated_.*$").sum()

# The cost of an async start or done belongs to the whole transfer, and a container's time to its children.
HOLDS_OPS = pl.col("is_container") & (pl.col("self_time_ps") < pl.col("time_ps"))
HAS_RATES = ~pl.col("is_async_end") & ~HOLDS_OPS


def without_bodies(*costs: str) -> pl.Expr:
    """These costs, but null for an op that holds others, since a group already has the costs of those."""
    return pl.when(~HOLDS_OPS).then(pl.col(costs)).name.keep()


def parts(**amounts: pl.Expr) -> list[pl.Expr]:
    """Per row of totals, each amount and its time, for `rate`. Add them up with `SUMS`."""
    columns = []
    for name, amount in amounts.items():
        counted = pl.when(HAS_RATES & amount.is_not_null())
        columns.append(counted.then(amount.cast(pl.Float64)).alias(f"rated_{name}"))
        columns.append(counted.then(pl.col("time_ps").cast(pl.Float64)).alias(f"rated_{name}_ps"))
    return columns


def rate(name: str) -> pl.Expr:
    """One of the amounts of `parts` per second, once they are summed."""
    time = pl.col(f"rated_{name}_ps")
    return pl.when(time > 0).then(pl.col(f"rated_{name}") * PS_PER_S / time)


def covered_time() -> pl.Expr:
    """Per row of totals, the self time if it has a FLOP rate, for `coverage`. The rows must have `flops`."""
    is_covered = HAS_RATES & pl.col("flops").is_not_null()
    return pl.when(is_covered).then(pl.col("self_time_ps").cast(pl.Float64)).alias("rated_self_time_ps")


def coverage() -> pl.Expr:
    """The part of a group's self time that its FLOP rate describes."""
    return pl.when(pl.col("self_time_ps") > 0).then(pl.col("rated_self_time_ps") / pl.col("self_time_ps"))
