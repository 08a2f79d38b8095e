"""Where each copy goes, how large and how fast it is, and how much of it is exposed."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.communication import copy_sizes
from xprof_frames.answers.communication.transfers import DIRECTION, TRANSFERS
from xprof_frames.answers.costs.group_by import if_alike, key_columns
from xprof_frames.core import devices
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan, summed
from xprof_frames.core.schema import Table, conform, integer, real, shared
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum
from xprof_frames.tables.ops.rates import PS_PER_S
from xprof_frames.tables.ops.totals import sum_or_null

COPIES = Table(
    "copies",
    "copy op of a run, or group of them; most exposed time first",
    "run",
    "name",
    direction=DIRECTION,
    payload_bytes=integer("What one execution moves."),
    occurrences=integer("Executions, over all devices."),
    time_ps=integer("Their total time, from start to done."),
    exposed_time_ps=integer("The part of that without compute or a collective."),
    total_bytes=integer("What they move, as far as that is known."),
    bytes_per_s=real("Bytes over time, of the executions for which both are known."),
    **shared("module", "program_id"),
).and_more(
    "What differs within a group is null. `by` may add `host`, `device` or `step`. Copies that are under "
    "way together each count their time."
)
_DESCRIBING = ["name", "direction", "payload_bytes", "module", "program_id"]
_ADDED = ["host", "device", "step"]  # the table has these only if `by` names them
_SUMS = [
    *map(exact_sum, ("occurrences", "time_ps", "exposed_time_ps", "rated_ps", "rated_bytes")),
    sum_or_null("total_bytes", exact_sum("total_bytes")),
]


def _sums(shard: Shard, keys: tuple[str, ...]) -> pl.DataFrame:
    copies = devices.labelled(shard, copy_sizes.sized(shard, True).filter(activity="copy"))
    has_rate = pl.col("bytes_per_s").is_not_null()
    return (
        copies.with_columns(
            occurrences=pl.lit(1, pl.Int64),
            time_ps="duration_ps",
            exposed_time_ps="exposed_ps",
            rated_ps=pl.when(has_rate).then("duration_ps").otherwise(0),
            rated_bytes=pl.when(has_rate).then("payload_bytes").otherwise(0),
            total_bytes="payload_bytes",
        )
        .group_by(keys)
        .agg(_SUMS)
    )


def _copies(sums: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    describing = (if_alike(pl.col(name)) for name in _DESCRIBING if name not in keys)
    time = pl.col("rated_ps")
    copies = (
        sums.group_by("run", *keys)
        .agg(*describing, *_SUMS)
        .with_columns(bytes_per_s=pl.when(time > 0).then(pl.col("rated_bytes") * PS_PER_S / time))
        .sort("run", -pl.col("exposed_time_ps"), *keys)
    )
    first = {name: TRANSFERS.schema[name] for name in ("run", *keys) if name not in _DESCRIBING}
    return conform(copies, pl.Schema({**first, **COPIES.schema}))


def plan(by: str | Sequence[str] = "op") -> Plan:
    keys = key_columns(by, ["op", *_DESCRIBING, *_ADDED])
    # Shards keep unlike copies apart, so that the end can tell what all of a group have in common.
    finest = tuple(dict.fromkeys(["run", *keys, *_DESCRIBING]))
    sums = PerShard(_sums, (finest,), summed(*finest, sums=_SUMS))
    return Combined(_copies, sums, keys)


ANSWER = Answer(
    table=COPIES,
    plan=plan,
    unit="run",
    flags={"by": Flag("op (default), direction, module, host, device or step", "names", "op")},
    shown_for_by=lambda by: [name for name in by if name != "op"],
    shown="name direction payload_bytes occurrences time_ps exposed_time_ps total_bytes bytes_per_s",
    why_empty="no copy ran on a device",
)
