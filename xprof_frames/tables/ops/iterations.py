"""The turn of the innermost loop in which each op ran.

An op of a loop's body runs once in each turn, so its turn is the number of times that it has run since the
loop began. An op in a branch may skip turns, and takes that of the op before it.
"""

import numpy as np
import polars as pl

from xprof_frames.backends.base.executions import execution_column
from xprof_frames.core import event_data
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.shard import Shard
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import first_alike, take
from xprof_frames.tables.host import module_runs

NEEDED = ("host_key", "device_key", "core_type", "program_id", "name", "category", "provenance")
_TURNS = pl.Schema({"event_id": pl.UInt32, "iteration": pl.Int64})
_IS_LOOP = pl.coalesce("category", pl.col("name").str.replace(r"\..*", "")).eq_missing("while")
# The test of a loop runs once more than its body, and belongs to no turn.
_IS_TEST = pl.col("provenance").str.contains(r"\bwhile/cond/").fill_null(False)


def _by_nesting(shard: Shard, definitions: pl.DataFrame, ran: pl.DataFrame) -> pl.DataFrame:
    """The turns on a device that runs one op at a time, where a loop's event holds its body's events."""
    known = definitions.select(
        is_loop=_IS_LOOP, is_test=_IS_TEST, instruction=first_alike(definitions.select("program_id", "name"))
    )
    loops = ran["event_id"].filter(known["is_loop"].gather(ran["op"]))
    if loops.is_empty():
        return _TURNS.to_frame()
    parents, rows = event_data.nesting(shard).parents, ran["event_id"].to_numpy()
    is_loop = np.zeros(len(parents) + 1, bool)  # the last stands for no parent
    is_loop[loops.to_numpy()] = True
    in_body = is_loop[parents]
    body = ran.select("event_id", "op", "start_ps", loop=parents[rows]).filter(in_body[rows])
    body = body.hstack(known[body["op"]]).filter(~pl.col("is_test"))
    # Two sorts, since a window with a group for each loop and op is several times slower.
    body = body.sort("loop", "start_ps").sort("instruction", maintain_order=True).with_row_index()
    is_new = pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()) for key in ("instruction", "loop"))
    turn = pl.col("index") - pl.when(is_new).then("index").forward_fill()
    turns = np.full(len(parents) + 1, -1)
    turns[body["event_id"].to_numpy()] = body.select(turn).to_series().to_numpy()
    numbered = ran.select("event_id", iteration=turns[sweep.nearest_marked(parents, in_body)[rows]])
    return numbered.filter(pl.col("iteration") >= 0)


def _by_counting(shard: Shard, definitions: pl.DataFrame, ran: pl.DataFrame) -> pl.DataFrame:
    """The turns on other devices, where a loop has no event, or one that ends early.

    The definitions have the columns of `Backend.loops`.
    """
    known = definitions.select(
        "device_key", "name", "loop", "trips", "is_nested", "in_branch", is_loop=_IS_LOOP
    )
    ran = ran.filter((known["loop"].is_not_null() | known["is_loop"]).gather(ran["op"]))
    if ran.is_empty():
        return _TURNS.to_frame()
    ran = ran.select("event_id", "start_ps", execution_column(ran, "execution_id"), *known[ran["op"]])
    ran = ran.with_columns(module_runs.run_of(shard, ran)).drop_nulls("module_run")
    # The event of a loop starts its count again. It is also an op of the loop around it.
    starts = ran.filter("is_loop").with_columns(loop="name", is_start=True)
    members = ran.drop_nulls("loop").with_columns(is_start=False)
    loop, trips = ["module_run", "loop", "entry"], pl.col("trips")
    is_first_kernel = pl.col("event_id") == pl.col("execution_id")
    count, total = is_first_kernel.cum_sum().over(*loop, "name"), is_first_kernel.sum().over(*loop, "name")
    is_entered = pl.col("entry") > 0
    is_first_run = pl.col("start_ps").min().over("module_run") == pl.col("start_ps").min().over("device_key")
    is_cut_off = is_first_run & (total % trips != 0).fill_null(False)  # the trace began inside the loop
    is_countable = is_entered | ((trips.is_not_null() | ~pl.col("is_nested")) & ~is_cut_off)
    turn = pl.when(is_countable, ~pl.col("in_branch")).then(count.cast(pl.Int64) - 1)
    return (
        pl.concat([starts, members])
        .sort("start_ps", maintain_order=True)
        .with_columns(entry=pl.col("is_start").cum_sum().over("module_run", "loop"))
        .filter(~pl.col("is_start"))
        .with_columns(iteration=pl.coalesce(turn % trips, turn))
        .with_columns(
            pl.when("in_branch").then(pl.col("iteration").forward_fill().over(loop)).otherwise("iteration")
        )
        .select(_TURNS.names())
        .drop_nulls()
    )


def iterations(shard: Shard, definitions: pl.DataFrame, ran: pl.DataFrame) -> pl.Series:
    """Per event of the shard, its turn or null. The definitions must have the `NEEDED` columns."""
    ran = ran.filter(~shard.space.events.aggregated[ran["event_id"].to_numpy()])
    parts = [_TURNS.to_frame()]
    for core_type in definitions["core_type"].unique():
        backend = BACKENDS[core_type]
        own = ran.filter((definitions["core_type"] == core_type).gather(ran["op"]))
        if backend.is_serial:
            parts.append(_by_nesting(shard, definitions, own))
        elif (loops := backend.loops(shard, definitions)) is not None:
            parts.append(_by_counting(shard, definitions.hstack(loops), own))
    turns = pl.concat(parts, how="vertical_relaxed")
    positions = np.full(len(shard.space.events), -1)
    positions[turns["event_id"].to_numpy()] = np.arange(turns.height)
    return take(turns["iteration"], positions)
