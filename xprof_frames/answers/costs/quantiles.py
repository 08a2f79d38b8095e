"""Exact quantiles of more values than fit in memory, in two passes over the shards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polars as pl

from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, summed
from xprof_frames.core.shard import Shard

# On a log scale, with 512 buckets to each doubling.
_BUCKET = ((pl.col("value") + 1).log(2) * 512).cast(pl.Int32)
_COUNT = pl.len().cast(pl.Int64)


class _Sent:
    """A frame as the argument of a query. Arguments must hash, which a frame does not."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame


def _histogram(shard: Shard, values: Callable[..., pl.DataFrame], *arguments: Any) -> pl.DataFrame:
    return values(shard, *arguments).group_by("group", bucket=_BUCKET).agg(count=_COUNT)


def _within(
    shard: Shard, wanted: _Sent, values: Callable[..., pl.DataFrame], *arguments: Any
) -> pl.DataFrame:
    """How often each value occurs in the wanted buckets."""
    samples = values(shard, *arguments).with_columns(bucket=_BUCKET)
    return samples.join(wanted.frame, on=["group", "bucket"], how="semi").group_by(pl.all()).agg(count=_COUNT)


def plan(values: Callable[..., pl.DataFrame], arguments: Sequence[Any], levels: Mapping[str, float]) -> Plan:
    """Per `group` of `values(shard, *arguments)`, a column for each level of its `value`s, interpolated.

    The first pass counts values in narrow buckets, and the second fetches the buckets that hold a level.
    """
    count = pl.col("count")
    ranks = {name: (pl.col("total") - 1) * level for name, level in levels.items()}

    def second_pass(histogram: pl.DataFrame) -> Plan:
        buckets = histogram.sort("group", "bucket").select(
            "group",
            "bucket",
            "count",
            total=count.sum().over("group"),
            below=count.cum_sum().over("group") - count,
        )
        holds = (
            (pl.col("below") <= at.ceil()) & (at.floor() < pl.col("below") + count) for at in ranks.values()
        )
        wanted = buckets.filter(pl.any_horizontal(holds)).drop("count")
        fetched = PerShard(_within, (_Sent(wanted), values, *arguments), summed("group", "value", "bucket"))
        return Combined(interpolate, fetched, wanted)

    def interpolate(samples: pl.DataFrame, wanted: pl.DataFrame) -> pl.DataFrame:
        def level(at: pl.Expr) -> pl.Expr:
            low, high = (
                pl.col("value").filter(pl.col("upto") > rank).first() for rank in (at.floor(), at.ceil())
            )
            return low + (high - low) * (at - at.floor()).first()

        samples = samples.join(wanted, on=["group", "bucket"]).sort("group", "value")
        samples = samples.with_columns(upto=pl.col("below") + count.cum_sum().over("group", "bucket"))
        return samples.group_by("group").agg(**{name: level(at) for name, at in ranks.items()})

    return After(PerShard(_histogram, (values, *arguments), summed("group", "bucket")), second_pass)
