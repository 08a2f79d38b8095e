"""Which kernels make up one execution of an instruction, such as fills and barriers around the real work.

    kernels of a stream   gelu │ fill fill attention │ fill fill attention │ gelu
    stretches             ──── │ ───────────────────────────────────────── │ ────
    executions            ──── │ ─────────────────── │ ─────────────────── │ ────

A stretch ends where another op is launched. It is cut further where its kernels repeat, unless the ids or
the program show that the op cannot have run again.
"""

import numpy as np
import polars as pl

from xprof_frames.backends import xla
from xprof_frames.backends.base.executions import Ops, execution_column
from xprof_frames.core import event_data
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import Array, first_alike, sort_order

ESTIMATES = ("estimated_flops", "estimated_model_flops", "estimated_read_bytes", "estimated_written_bytes")
_PROGRAM = ["plane_row", "module", "program_id"]


def grouped(shard: Shard, definitions: pl.DataFrame, ran: pl.DataFrame, launches: pl.Series) -> Ops:
    """Give the kernels their `execution_id`, and leave each execution's estimates on its longest kernel.

    The definitions are those of `xla.describe`, with the flags `in_program` and `in_graph`. Kernels of graphs
    have their executions already, so only the first of each launch counts here: the rows in `launches`.
    """
    keys = _keys(definitions)
    index = launches.filter(definitions["in_program"][ran["op"][launches]]).alias("index")
    kernels = ran["event_id", "op", "start_ps", "duration_ps"][index].hstack([index])
    rows = kernels["event_id"].to_numpy()
    kernels = kernels.with_columns(launch=event_data.stat(shard, "correlation_id", rows))
    if not _has_suspects(kernels, keys):
        return Ops.of(definitions, ran)
    kernels = kernels.hstack(keys[kernels["op"]]).with_columns(
        is_aggregated=shard.space.events.aggregated[rows], line=shard.space.line_of(rows)
    )
    ids = _execution_ids(shard, kernels.filter(~pl.col("is_aggregated")))
    minor = pl.concat([ids.filter("is_minor")["index"], _minor_aggregated(kernels)]).sort()
    if minor.is_empty():
        return Ops.of(definitions, ran)
    # Costs stand on definitions, so minor kernels get copies of theirs that cost nothing.
    minor_ops, ids = ran["op"].gather(minor), ids.sort("index")
    copies = definitions[minor_ops.unique().sort()].with_columns(pl.col(ESTIMATES) * 0, is_minor_kernel=True)
    return Ops.of(
        pl.concat([definitions, copies], how="diagonal"),
        ran.with_columns(
            op=ran["op"].clone().scatter(minor, minor_ops.rank("dense") - 1 + definitions.height),
            execution_id=ran.select(execution_column(ran, "execution_id"))
            .to_series()
            .clone()
            .scatter(ids["index"], ids["execution_id"]),
        ),
    )


def _minor_aggregated(kernels: pl.DataFrame) -> pl.Series:
    """The `index` of the aggregated kernels that carry no cost: all but each op's with most time."""
    totals = kernels.filter("is_aggregated", ~pl.col("in_graph")).with_columns(
        pl.col("duration_ps").sum().over("kernel")
    )
    main_kernel = pl.col("kernel").get(pl.col("duration_ps").arg_max()).over("name")
    return totals.filter(pl.col("kernel") != main_kernel)["index"]


def _keys(definitions: pl.DataFrame) -> pl.DataFrame:
    """Per definition, numbers in place of its names, and flags.

    An op `is_varied` if it has several kernels, and `is_alone` if no other op of its computation ran.
    """
    # Without its program, an op may be the whole body of a loop.
    named = definitions.with_columns(pl.col("computation").fill_null("%" + pl.col("name")))
    name = ["name", "in_graph"]
    keys = {"program": [], "computation": ["computation"], "name": name, "kernel": [*name, "kernel"]}
    return named.select(
        "in_program",
        "in_graph",
        pl.col("is_entry").fill_null(False),
        is_alone=pl.col("name").n_unique().over(*_PROGRAM, "computation") == 1,
        is_varied=pl.col("kernel").filter(~pl.col("in_graph")).n_unique().over(*_PROGRAM, *name) > 1,
        **{key: first_alike(named.select(*_PROGRAM, *more)) for key, more in keys.items()},
    )


def _has_suspects(kernels: pl.DataFrame, keys: pl.DataFrame) -> bool:
    """Whether `_suspects` may find any. This is cheaper, and spares most profiles the rest."""
    if (keys["is_varied"] & keys["in_program"]).any():
        return True
    kernels = kernels.hstack(keys["program", "name", "in_graph"][kernels["op"]])
    launched = kernels["name", "in_graph"][_order(kernels, "program", "launch")]
    return not launched.filter(~_changes("name"), ~pl.col("in_graph")).is_empty()


def _changes(*columns: str) -> pl.Expr:
    """Whether any of these columns differs from the row before."""
    return pl.any_horizontal(pl.col(each).ne_missing(pl.col(each).shift()) for each in columns)


def _follows(position: str) -> pl.Expr:
    """Whether a row is at the very next position after the row before."""
    return (pl.col(position) == pl.col(position).shift() + 1).fill_null(False)


def _order(kernels: pl.DataFrame, *keys: str) -> Array:
    """The rows in order of these integer columns, and then of their start."""
    order = sort_order(*(kernels[key].fill_null(0).to_numpy() for key in (*keys, "start_ps")))
    return np.arange(kernels.height) if order is None else order


def _positions(order: Array) -> Array:
    """Each row's position in this order."""
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    return positions


def _rounds(kernels: pl.DataFrame) -> pl.Series:
    """Number the rounds of computations. One starts when its first op comes again after another."""
    order = _order(kernels, "computation")
    comes_round = _changes("name") & (pl.col("name") == pl.col("name").first().over("computation"))
    rounds = kernels["computation", "name"][order].select(comes_round.cum_sum())
    return rounds.to_series().gather(_positions(order))


def _suspects(kernels: pl.DataFrame) -> pl.DataFrame:
    """The kernels of ops that have several, or that are launched twice in a row; by op and launch.

    They gain their `round`, and their positions `in_launches` and `in_stream` among all kernels.
    """
    by_launch = _order(kernels, "program", "launch")
    launched = kernels["name", "is_varied", "in_graph"][by_launch]
    names = launched.filter(~_changes("name") | pl.col("is_varied"), ~pl.col("in_graph"))["name"].unique()
    kernels = kernels.with_columns(
        in_launches=_positions(by_launch),
        in_stream=_positions(_order(kernels, "line")),
        round=_rounds(kernels),
    )
    kernels = kernels.filter(pl.col("name").is_in(names.implode()))
    return kernels[_order(kernels, "name", "in_launches")]


def _execution_ids(shard: Shard, kernels: pl.DataFrame) -> pl.DataFrame:
    """`index`, `execution_id` and `is_minor` of the kernels that may share an execution."""
    kernels = _suspects(kernels)
    rows = kernels["event_id"].cast(pl.Int64).to_numpy()
    # XLA opens a scope range for each execution.
    scopes = event_data.stat(shard, "scope_range_id", rows, pl.String)
    kernels = kernels.with_columns(run=xla.run_ids(shard, rows), scope=scopes)
    is_next, in_same_round = _follows("in_launches"), ~_changes("round")
    is_new_run = (pl.col("run") != pl.col("run").forward_fill().shift()).fill_null(False)
    goes_on = (is_next | (_follows("in_stream") & in_same_round)) & ~_changes("name", "scope") & ~is_new_run
    runs_once = pl.col("scope").is_not_null() | (pl.col("is_entry") & pl.col("run").is_not_null())
    was_interrupted = ~is_next & pl.col("launch").is_not_null()
    may_run_again = ~runs_once & (pl.col("is_alone") | was_interrupted | ~in_same_round)
    kernels = _with_repeats(kernels.with_columns(stretch=(~goes_on).cum_sum()))
    execution = (_changes("stretch") | (pl.col("repeats") & may_run_again)).cum_sum()
    return kernels.with_columns(execution=execution).select(
        "index",
        execution_id=pl.col("event_id").get(pl.col("start_ps").arg_min()).over("execution"),
        is_minor=pl.col("index") != pl.col("index").get(pl.col("duration_ps").arg_max()).over("execution"),
    )


def _with_repeats(kernels: pl.DataFrame) -> pl.DataFrame:
    """Add `repeats`, which is true where a stretch starts over.

    The stretch's rarest kernel is taken to run once per execution. If that kernel ends the stretch, it ends
    each execution. Otherwise it is always equally far from the execution's start.
    """
    kernels = kernels.with_columns(at=pl.int_range(pl.len()), count=pl.len().over("stretch", "kernel"))
    kernel, rarest = pl.col("kernel"), pl.col("count").arg_min()
    anchors = kernels.with_columns(anchor=kernel.get(rarest).over("stretch"), lead=rarest.over("stretch"))
    is_last = kernel == kernel.last().over("stretch")
    starts = pl.when(is_last).then(pl.col("at") + 1).otherwise(pl.col("at") - pl.col("lead"))
    repeats = anchors.select(starts.filter(kernel == pl.col("anchor"))).to_series()
    return kernels.with_columns(repeats=pl.col("at").is_in(repeats.implode()))
