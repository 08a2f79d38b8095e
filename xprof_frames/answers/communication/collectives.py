"""How large and how fast each collective is, how much of it is exposed, and how much is waiting."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.communication import meetings
from xprof_frames.answers.communication.transfers import GROUP_SHAPE, MESH_AXIS, TRANSFERS
from xprof_frames.answers.costs.group_by import if_alike, key_columns
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, conform, integer, real, shared, text
from xprof_frames.support.arrays import exact_sum
from xprof_frames.tables.ops.rates import PS_PER_S
from xprof_frames.tables.ops.totals import sum_or_null

COLLECTIVES = Table(
    "collectives",
    "collective op of a run, or group of them; most exposed time first",
    "run",
    "name",
    kind=text("`all-reduce`, `all-gather`, `reduce-scatter`, `all-to-all` and so on."),
    payload_bytes=integer("The size of the whole array, as nccl-tests counts it."),
    group_size=integer("The number of devices in a group; null where the HLO leaves it implicit."),
    occurrences=integer("Executions, over all devices."),
    time_ps=integer("Their total time, from start to done."),
    mean_time_ps=integer("That per execution."),
    exposed_time_ps=integer("The part of the total without compute."),
    algorithm_bytes_per_s=real("Payload over time, of the executions whose payload is known."),
    bus_bytes_per_s=real(
        "That times 2(n−1)/n for an all-reduce, (n−1)/n for a gather, scatter or all-to-all."
    ),
    **shared("module", "program_id"),
    group_shape=GROUP_SHAPE,
    mesh_axis=MESH_AXIS,
    wait_ps=integer("The part of the total in which members waited for the last one, where that is known."),
    algorithm_without_wait_bytes_per_s=real(
        "`algorithm_bytes_per_s` over the time after the last member came."
    ),
    bus_without_wait_bytes_per_s=real("The same for `bus_bytes_per_s`: what the links achieve."),
    wait_note=text("Why some or all executions have no wait, and so no part in those three."),
).and_more("What differs within a group is null. `by` may add `host`, `device`, `step` or `group`.")
_DESCRIBING = [
    "name",
    "kind",
    "payload_bytes",
    "group_size",
    "module",
    "program_id",
    "group_shape",
    "mesh_axis",
]
_ADDED = ["host", "device", "step", "group"]  # the table has these only if `by` names them


def _rate(moved: pl.Expr, time: pl.Expr) -> pl.Expr:
    """Bytes per second, over the executions whose bytes and time are both known."""
    total = pl.when(moved.is_not_null()).then(time).cast(pl.Float64).sum()
    return pl.when(total > 0).then(pl.when(time.is_not_null()).then(moved).sum() * PS_PER_S / total)


def _describing(keys: Sequence[str]) -> list[pl.Expr]:
    """The columns that describe a group. Within one op, what any host knows holds for all."""
    columns = [pl.col(name) for name in _DESCRIBING if name not in keys]
    return [if_alike(each.drop_nulls() if "name" in keys else each) for each in columns]


def _bus_factor() -> pl.Expr:
    """What each link carries per byte of payload, as nccl-tests counts it."""
    kind, size = pl.col("kind"), pl.col("group_size")
    return (
        pl.when(kind == "all-reduce")
        .then(2 * (size - 1) / size)
        .when(kind.str.contains("gather|scatter|all-to-all"))
        .then((size - 1) / size)
        .otherwise(1)
    )


def _collectives(met: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    payload, time = pl.col("payload_bytes").cast(pl.Float64), pl.col("duration_ps")
    on_bus, without_wait = pl.col("bus_bytes"), time - pl.col("wait_ps")
    sums = (
        met.with_columns(bus_bytes=payload * _bus_factor())
        .group_by("run", *keys)
        .agg(
            *_describing(keys),
            sum_or_null("wait_ps", exact_sum("wait_ps")),
            pl.col("wait_note").min(),
            occurrences=pl.len(),
            time_ps=exact_sum(time),
            exposed_time_ps=exact_sum("exposed_ps"),
            algorithm_bytes_per_s=_rate(payload, time),
            bus_bytes_per_s=_rate(on_bus, time),
            algorithm_without_wait_bytes_per_s=_rate(payload, without_wait),
            bus_without_wait_bytes_per_s=_rate(on_bus, without_wait),
        )
        .with_columns(mean_time_ps=pl.col("time_ps") // pl.col("occurrences"))
        .sort("run", -pl.col("exposed_time_ps"), *keys)
    )
    first = {name: TRANSFERS.schema[name] for name in ("run", *keys) if name not in _DESCRIBING}
    return conform(sums, pl.Schema({**first, **COLLECTIVES.schema}))


def plan(by: str | Sequence[str] = "op") -> Plan:
    return Combined(_collectives, meetings.plan(), key_columns(by, ["op", *_DESCRIBING, *_ADDED]))


ANSWER = Answer(
    table=COLLECTIVES,
    plan=plan,
    unit="run",
    flags={
        "by": Flag(
            "op (default), kind, group_shape, mesh_axis, group, module, host, device or step", "names", "op"
        )
    },
    shown_for_by=lambda by: [name for name in by if name != "op"],
    shown="name kind payload_bytes group_shape occurrences mean_time_ps exposed_time_ps wait_ps "
    "bus_bytes_per_s bus_without_wait_bytes_per_s",
    why_empty="no collective ran on a device",
)
