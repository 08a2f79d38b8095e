"""Each collective and copy, from its start to its done."""

import polars as pl

from xprof_frames.backends.base import chains
from xprof_frames.backends.base.activity import ACROSS_SLICES
from xprof_frames.backends.base.executions import Ops, combine
from xprof_frames.core import devices, layout
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.names import FILL_KERNEL
from xprof_frames.core.shard import Shard, per_filter, remembered
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops

_PROGRAM = ["device_key", "program_id"]
_OP = [*_PROGRAM, "name"]
_FACTS = [*_OP, "module", "activity", "collective", "long_name", "launch_op"]
_EXECUTION = ["device_key", "execution_id"]
_MOVES = pl.col("activity") != "compute"
_IS_FILL = (pl.col("is_minor_kernel") & pl.col("kernel").str.contains(FILL_KERNEL)).fill_null(False)
# The send and the recv of one collective across slices share this.
_RENDEZVOUS = pl.coalesce(
    pl.when(ACROSS_SLICES.is_not_null()).then("long_name").str.extract(pattern)
    for pattern in (r'_xla_host_transfer_rendezvous="([^"]*)', r"channel_id=(\d+)", "(megascale)")
)
_PAIRS = pl.Schema(
    {"event_id": pl.UInt32, "done_event_id": pl.UInt32, "done_start_ps": pl.Int64, "done_end_ps": pl.Int64}
)
_TRAITS = {"is_done": chains.IS_DONE, "rendezvous": _RENDEZVOUS}


@per_filter
def async_pairs(shard: Shard) -> pl.DataFrame:
    """Per async start that has a done: `event_id`, `done_event_id`, `done_start_ps` and `done_end_ps`."""
    links = ops.facts(shard, *_OP, "category", "long_name", "core_type").with_row_index("op").lazy()
    ends = computed(
        links.filter(chains.IS_LINK, ops.ON_DEVICE).with_columns(pl.col("program_id").fill_null(0))
    )
    if not ends.height:
        return _PAIRS.to_frame()
    links = (
        having(ends, chain=chains.start_names(ends, _PROGRAM))
        .lazy()
        .select(
            "op",
            chain=pl.struct(*_PROGRAM, "chain").rank("dense"),
            is_start=chains.IS_START,
            is_done=chains.IS_DONE,
        )
    )
    ran = ops.timed_where(shard, chains.IS_LINK).lazy().join(links, on="op").sort("start_ps", "event_id")
    starts = ran.filter("is_start", pl.struct(_EXECUTION).is_first_distinct())
    return computed(
        ran.filter("is_done")
        .join_asof(starts, on="start_ps", by="chain", check_sortedness=False)
        .select(
            event_id="event_id_right",
            done_event_id="event_id",
            done_start_ps="start_ps",
            done_end_ps="end_ps",
        )
        .drop_nulls()
        .unique("event_id", keep="first")
    )


@remembered
def _async_ops(shard: Shard) -> Ops:
    return combine([each.async_ops(shard) for each in layout.backends(shard)])


@per_filter
def shown_whole(shard: Shard) -> pl.DataFrame:
    """The transfers on the async line, where one event spans each from its start to its done."""
    async_ops = _async_ops(shard)
    ran = shard.visible(async_ops.executions)
    facts = ops.definitions(shard, async_ops, *_FACTS, "category").with_columns(**_TRAITS)
    spans = having(ran[["event_id", "start_ps"]], end_ps=ran["start_ps"] + ran["duration_ps"])
    return spans.hstack(facts[ran["op"]]).filter(_MOVES)


@per_filter
def moving_spans(shard: Shard) -> pl.DataFrame:
    """The kernels and ops that do not compute, each with its span and whether it `is_collective`."""
    ran = ops.timed_where(shard, _MOVES, (pl.col("activity") == "collective").alias("is_collective"))
    return ran[["device_key", "start_ps", "end_ps", "is_collective"]]


@per_filter
def moving_ops(shard: Shard, with_fills: bool) -> pl.DataFrame:
    """The same with the facts of their definitions. Most are fills that prepare a library's kernel."""
    traits = {**_TRAITS, "is_update": chains.IS_UPDATE, "on_device": ops.ON_DEVICE}
    named = (trait.alias(name) for name, trait in traits.items())
    return ops.timed_where(
        shard, _MOVES if with_fills else _MOVES & ~_IS_FILL, *map(pl.col, _FACTS[1:]), *named
    )


def _as_executions(shard: Shard, ran: pl.DataFrame) -> pl.DataFrame:
    """Merge the kernels of each execution into one row.

    The fills and copies around a computing kernel stay rows of their own, or they would span its compute.
    """
    if ran["execution_id"].n_unique() == ran.height:
        return ran
    computing = ops.timed_where(shard, ~_MOVES).select(_EXECUTION)
    around_compute = ran.filter(activity="copy").join(computing, on=_EXECUTION, how="semi")
    stays_apart = pl.col("event_id").is_in(around_compute["event_id"].implode())
    return (
        ran.sort("start_ps", "event_id")
        .group_by(*_EXECUTION, "activity", apart=pl.when(stays_apart).then("event_id"))
        .agg(*SPAN, pl.exclude(*_EXECUTION, "activity", "start_ps", "end_ps").first())
    )


def _with_recvs_joined(moves: pl.DataFrame) -> pl.DataFrame:
    """Merge each send between slices with its nearest recv, into one collective with the send's name."""
    if not moves["rendezvous"].count():
        return moves
    sends, recvs = (
        moves.drop_nulls("rendezvous")
        .filter(pl.col("long_name").str.contains(rf" {opcode}\("))
        .sort("start_ps")
        for opcode in ("send", "recv")
    )
    pairs = recvs.join_asof(
        sends,
        on="start_ps",
        by=[*_PROGRAM, "rendezvous"],
        strategy="nearest",
        coalesce=False,
        check_sortedness=False,
    )
    distance = (pl.col("start_ps") - pl.col("start_ps_right")).abs()
    pairs = pairs.drop_nulls("event_id_right").sort(distance, "event_id")
    pairs = pairs.unique("event_id_right", keep="first")
    spans = pairs.select("start_ps", "end_ps", event_id="event_id_right")
    return (
        moves.join(pairs, on="event_id", how="anti")
        .join(spans, on="event_id", how="left")
        .with_columns(
            start_ps=pl.min_horizontal("start_ps", "start_ps_right"),
            end_ps=pl.max_horizontal("end_ps", "end_ps_right"),
        )
        .select(moves.columns)
    )


@per_filter
def transfers(shard: Shard, with_fills: bool) -> pl.DataFrame:
    """The transfers by device and start, each with the facts and the `event_id` of the op that starts it."""
    pairs = async_pairs(shard).lazy()
    ran = _as_executions(
        shard, moving_ops(shard, with_fills).filter("on_device", ~pl.col("is_update"))
    ).lazy()
    ran = ran.join(pairs, left_on="event_id", right_on="done_event_id", how="anti")
    ran = ran.join(pairs, on="event_id", how="left")
    paired = ran.filter(pl.col("done_end_ps").is_not_null()).with_columns(end_ps="done_end_ps")
    # The async line tells of transfers whose two ends are not both among the ops.
    whole = shown_whole(shard).lazy().join(paired, on=_OP, how="anti", nulls_equal=True)
    single = ran.filter(pl.col("done_end_ps").is_null()).join(whole, on=_OP, how="anti", nulls_equal=True)
    parts = (
        each.select(*_FACTS, *_TRAITS, "event_id", "start_ps", "end_ps") for each in (paired, single, whole)
    )
    return computed(
        _with_recvs_joined(computed(pl.concat(parts)))
        .lazy()
        .with_columns(duration_ps=pl.col("end_ps") - pl.col("start_ps"))
        .sort("device_key", "start_ps", "name", "event_id")
    )


def described(shard: Shard, moves: pl.DataFrame) -> pl.DataFrame:
    """Add the backends' `COLLECTIVE_FACTS` to rows of `transfers`.

    `groups_key` is a hash of `replica_groups`, whose text is too long to group by.
    """
    keys = ["host_key", "core_type", "module", "program_id", "name", "collective"]
    moves = devices.described(shard, moves, "host_key", "core_type")
    distinct = computed(
        moves.lazy().filter(activity="collective").select(*keys, "long_name").unique(keys, keep="first")
    )
    parts = distinct.partition_by("core_type", as_dict=True) or {("HOST",): distinct}
    facts = pl.concat(BACKENDS[name].collective_facts(shard, part) for (name,), part in parts.items()).lazy()
    facts = facts.drop("long_name").with_columns(groups_key=pl.col("replica_groups").hash())
    joined = moves.lazy().join(facts, on=keys, how="left", nulls_equal=True, maintain_order="left")
    return computed(joined.with_columns(kind=pl.coalesce("kind", "activity")))
