"""The devices of a shard. A `device_key` is a row here, and so stands for a host and a device."""

import polars as pl

from xprof_frames.core import layout
from xprof_frames.core.cache import figures
from xprof_frames.core.shard import Shard, per_filter, remembered
from xprof_frames.support.frames import computed, having

_PLACE = ["host_key", "device"]
_TRAITS = ("is_helper", "is_serial", "shares_host_clock")


@per_filter
def _reported(shard: Shard) -> pl.DataFrame:
    """The devices that the backends report, with their traits and the `events` that the filter left."""
    reported = pl.concat(
        each.devices(shard).with_columns(
            pl.col("events").cast(pl.Int64),
            core_type=pl.lit(each.core_type),
            **{trait: getattr(each, trait) for trait in _TRAITS},
        )
        for each in layout.backends(shard)
    )
    return computed(
        reported.with_columns(host_key=pl.lit(layout.planes(shard)["host_key"]).gather("plane_row"))
    )


@remembered
def devices(shard: Shard) -> pl.DataFrame:
    """Each device with its backend's traits, and a row with no `device` for each host's own threads.

    `leader_key` is the main core of a helper's chip, and else the device itself.
    """
    threads = shard.names.lazy().select("host_key", core_type=pl.lit("HOST"), **dict.fromkeys(_TRAITS, False))
    known = pl.concat([_reported(shard).lazy(), threads], how="diagonal").unique(_PLACE, keep="first")
    known = known.sort(_PLACE).with_row_index("device_key")
    leaders = known.select("host_key", chip="device", leader_key="device_key")
    return computed(
        known.join(leaders, on=["host_key", "chip"], how="left", maintain_order="left").with_columns(
            leader_key=pl.coalesce(pl.when("is_helper").then("leader_key"), "device_key")
        )
    )


def keys_of(shard: Shard, frame: pl.DataFrame) -> pl.Series:
    """The `device_key` of each row of a frame with `host_key` and `device`."""
    known = devices(shard)[[*_PLACE, "device_key"]]
    if not frame.height:
        return known["device_key"].clear()
    return frame[_PLACE].join(known, on=_PLACE, how="left", nulls_equal=True, maintain_order="left")[
        "device_key"
    ]


def described(shard: Shard, frame: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Add these columns of `devices` to a frame with `device_key`."""
    return having(frame, *devices(shard)[list(columns)][frame["device_key"]])


def labelled(shard: Shard, frame: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Add `run`, `host`, `device` and these columns of `devices` to a frame with `device_key`."""
    return shard.labelled(described(shard, frame, *_PLACE, *columns))


@figures(devices=pl.Int64, events=pl.Int64)
def counts(shard: Shard) -> pl.DataFrame:
    """Per host, the number of main cores that have events, and the number of events."""
    active = _reported(shard).lazy().filter(pl.col("events") > 0, ~pl.col("is_helper")).unique(_PLACE)
    lines = layout.lines(shard).lazy().select("host_key", events=layout.kept_per_line(shard))
    parts = [shard.names.lazy().select("host_key"), active.select("host_key", devices=1), lines]
    return computed(pl.concat(parts, how="diagonal").group_by("host_key").sum())
