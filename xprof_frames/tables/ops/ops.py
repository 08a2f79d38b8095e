"""The `ops` table: the same columns for every backend."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from xprof_frames.backends.base import activity, costs
from xprof_frames.backends.base.costs import COSTS
from xprof_frames.backends.base.executions import (
    DEFINITIONS,
    EXECUTIONS,
    OPTIONAL,
    Ops,
    by_host,
    execution_column,
    on_side,
)
from xprof_frames.core import devices, layout, lazy, links, names
from xprof_frames.core.cache import figures
from xprof_frames.core.schema import Table, flag, integer, real, shared, text
from xprof_frames.core.shard import Shard, Shards, per_filter, remembered
from xprof_frames.hlo import terms
from xprof_frames.support.arrays import (
    chunks,
    first_alike,
    flagged,
    nullable,
    number_distinct,
    run_starts,
    saturate,
    sort_order,
)
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import iterations
from xprof_frames.tables.raw import events
from xprof_frames.tables.steps import step_marks

SIDES = ("device", "host")

OPS = Table(
    "ops",
    "execution of an op, or GPU kernel of it. `self_time_ps` can be summed within a `side` and `core_type`",
    "run",
    "host",
    side=text("`device` or `host`."),
    **shared("device", "core_type", "line", "event_id"),
    execution_id=integer("What the kernels of one execution share: the `event_id` of the first."),
    **shared("program_id", "module", "name", "category"),
    activity=text("`compute`, `collective` or `copy`."),
    **shared("scope", "step", "start_ps", "end_ps", "duration_ps", "self_time_ps"),
    occurrences=integer("1, or the count of an aggregated event."),
    **shared("flops"),
    model_flops=real("FLOPs of the model, as opposed to those that the device spent."),
    **shared("bytes_accessed", "cost_source", "source_file", "source_line", "source_stack"),
    **shared("provenance", "framework_op", "deduplicated_name"),
    long_name=text("The HLO expression."),
    shape=text("The shape of the result."),
    kernel=text("The name of the GPU kernel."),
    launch_op=text("For a SparseCore op, the TensorCore op that launched it."),
    launch_event_id=integer("The `event_id` of that launch."),
    is_eager=flag("Whether TensorFlow ran it outside a function."),
    normalized_time_ps=integer("The duration at the nominal clock rate."),
    dma_stall_ps=integer("Time stalled on DMA, where recorded."),
    vdd_energy_j=real("Energy in joules, where recorded."),
    **terms.COLUMNS,
    iteration=integer("The turn of the innermost loop around it, from 0. Null outside loops."),
    dtype=text("The element type of its result, such as `bf16`; of a tuple, that of the largest array."),
    operand_dtype=text(
        "The type that a matrix product multiplies; on a TPU, the narrowest matrix of its op."
    ),
    family=text("What alike instructions share: their kind and work, without their numbers."),
    is_unplaced=flag("Whether it is a kernel of a graph whose instruction is unknown; null off GPUs."),
    **shared("user_file", "user_line"),
)


_FRAMEWORK_OP = names.framework_op(pl.col("provenance"))
DERIVED = {  # from the columns of a definition
    "side": pl.when(pl.col("core_type") == "HOST").then(pl.lit("host")).otherwise(pl.lit("device")),
    "framework_op": _FRAMEWORK_OP,
    "scope": names.scope(_FRAMEWORK_OP),
    **activity.DERIVED,
    **costs.DERIVED,
    **terms.DERIVED,
    **names.user_place(),
}


ON_DEVICE = pl.col("core_type") != "HOST"


@remembered
def _all_ops(shard: Shard, side: str) -> Ops:
    if side in SIDES:
        return on_side(shard, side)
    on_device = _all_ops(shard, "device")
    if side == "with_trials":
        return by_host(shard, [on_device, *(each.trials(shard) for each in layout.backends(shard))])
    with_devices = definitions(shard, on_device, "host_key").to_series().unique()
    if side == "main" and len(with_devices) == len(shard.hosts):
        return on_device
    on_host = _all_ops(shard, "host")
    if side == "main":
        hosts = column(shard, on_host, on_host.executions, "host_key")
        on_host = replace(on_host, executions=on_host.executions.filter(~hosts.is_in(with_devices.implode())))
    return by_host(shard, [on_device, on_host])


@per_filter
def ops_of(shard: Shard, side: str) -> Ops:
    """The ops that the filter left on the `device`, on the `host`, on `both`, or on each host's `main` side.

    The main side is the device, except on a host that has no device ops. `with_trials` adds the autotuner's
    kernels to the device's ops.
    """
    side_ops = _all_ops(shard, side)
    return replace(side_ops, executions=shard.visible(side_ops.executions))


def _derived(own: pl.DataFrame, wanted: dict[str, pl.Expr]) -> pl.DataFrame:
    """The wanted columns of the definitions. Terms are slow to parse, so equal ops share the work."""
    if terms.DERIVED.keys().isdisjoint(wanted):
        return own.lazy().select(**wanted).collect(engine="in-memory")
    inputs = own[list({name for each in wanted.values() for name in each.meta.root_names()})]
    numbers, firsts = number_distinct(first_alike(inputs))
    return inputs[firsts].lazy().select(**wanted).collect(engine="in-memory")[numbers]


def definitions(shard: Shard, side_ops: Ops, *columns: str) -> pl.DataFrame:
    """Columns of the definitions: their own, those of `DERIVED`, and those that say where they ran."""
    own = side_ops.definitions
    if not {*activity.COLUMNS, *activity.DERIVED}.isdisjoint(columns):
        if "moves" not in side_ops.derived:
            side_ops.derived["moves"] = activity.moves(shard, own)
        own = having(own, side_ops.derived["moves"])
    missing = [name for name in columns if name not in own.columns and name not in side_ops.derived]
    if wanted := {name: DERIVED[name] for name in missing if name in DERIVED}:
        side_ops.derived.update(_derived(own, wanted).to_dict())
    for name in missing:
        if name == "device_key":
            side_ops.derived[name] = devices.keys_of(
                shard, definitions(shard, side_ops, "host_key", "device")
            )
        elif name not in DERIVED:
            side_ops.derived[name] = layout.planes(shard)[name][own["plane_row"]]
    return pl.DataFrame(
        {name: side_ops.derived[name] if name in side_ops.derived else own[name] for name in columns}
    )


@remembered
def _iterations(shard: Shard) -> pl.Series:
    side_ops = _all_ops(shard, "device")
    return iterations.iterations(shard, definitions(shard, side_ops, *iterations.NEEDED), side_ops.executions)


def column(shard: Shard, side_ops: Ops, executions: pl.DataFrame, name: str) -> pl.Series:
    """Any column of `ops`, or of a definition, for some of the executions."""
    if name in (*DERIVED, *DEFINITIONS, "run", "host", "host_key", "device_key"):
        values = definitions(shard, side_ops, name).to_series()[executions["op"]]
        if name not in COSTS or "occurrences" not in executions.columns:
            return values
        count, unit = execution_column(executions, "occurrences"), pl.lit(values)
        total = saturate(unit.cast(pl.Int128) * count) if name == "bytes_accessed" else unit * count
        return executions.select(total).to_series()
    if name in (*EXECUTIONS, *OPTIONAL, "end_ps"):
        values = executions.with_columns(execution_column(executions, name))[name]
        if name.endswith("_id"):
            hosts = column(shard, side_ops, executions, "host_key")
            return shard.labelled(hosts.to_frame().with_columns(event_id=values.cast(pl.Int64)))[
                "event_id"
            ].alias(name)
        return values
    rows = executions["event_id"].cast(pl.Int64).to_numpy()
    if name == "iteration":
        return _iterations(shard).gather(rows)
    if name == "is_eager":
        return pl.Series(links.eager_events(shard)[rows])
    return events.core_column(shard, name, rows)


def _narrow(shard: Shard, *, is_aggregated: bool) -> pl.DataFrame:
    side_ops = ops_of(shard, "main")
    ran = side_ops.executions
    if "occurrences" in ran.columns:
        ran = ran.filter(shard.space.events.aggregated[ran["event_id"].to_numpy()] == is_aggregated)
    elif is_aggregated:
        ran = ran.clear()
    further = [execution_column(ran, name) for name in ("end_ps", "execution_id")]
    keys = definitions(shard, side_ops, "device_key").to_series()
    # Piece by piece, since Polars would copy all columns to line a new one up with them.
    return pl.concat((part.with_columns(keys[part["op"]], *further) for part in chunks(ran)), rechunk=False)


@per_filter
def timed(shard: Shard) -> pl.DataFrame:
    """The main side's executions that have a place in time. Most answers start from this narrow frame."""
    if shard.is_filtered:
        return shard.visible(timed(shard.whole))
    columns = [
        "event_id",
        "execution_id",
        "op",
        "device_key",
        "start_ps",
        "end_ps",
        "duration_ps",
        "self_time_ps",
    ]
    return _narrow(shard, is_aggregated=False)[columns]


@per_filter
def aggregated(shard: Shard) -> pl.DataFrame:
    """The main side's aggregated executions, which have no place in time, with their `step`."""
    ran = _narrow(shard, is_aggregated=True)
    return ran.with_columns(
        execution_column(ran, "occurrences"), step_marks.step_column(shard, ran["event_id"])
    )


@per_filter
def extents(shard: Shard) -> pl.DataFrame:
    """Per device of `timed`, the first `start_ps` and the last `end_ps`."""

    def of_runs(part: pl.DataFrame) -> pl.DataFrame:
        keys, starts, ends = (part[name].to_numpy() for name in ("device_key", "start_ps", "end_ps"))
        first = run_starts(keys)
        spans = {"start_ps": np.minimum.reduceat(starts, first), "end_ps": np.maximum.reduceat(ends, first)}
        return pl.DataFrame({"device_key": keys[first], **spans})

    return computed(
        pl.concat(map(of_runs, chunks(timed(shard))))
        .lazy()
        .group_by("device_key")
        .agg(SPAN)
        .sort("device_key")
    )


@figures(first_op_ps=pl.Int64, last_op_ps=pl.Int64)
def local_extents(shard: Shard) -> pl.DataFrame:
    """Each host's first and last op time, from its own start, since added hosts move it in the run."""
    spans = devices.described(shard, extents(shard), "host_key")
    spans = spans.with_columns(pl.col("start_ps", "end_ps") - shard.shifts_ps.gather(spans["host_key"]))
    return spans.group_by("host_key").agg(
        first_op_ps=pl.col("start_ps").min(), last_op_ps=pl.col("end_ps").max()
    )


def facts(shard: Shard, *columns: str) -> pl.DataFrame:
    """Columns of the definitions that `timed` refers to."""
    return definitions(shard, ops_of(shard, "main"), *columns)


def timed_where(shard: Shard, condition: pl.Expr, *columns: pl.Expr) -> pl.DataFrame:
    """The rows of `timed` whose definition passes, with these expressions of it as further columns."""
    needed = dict.fromkeys(name for each in (condition, *columns) for name in each.meta.root_names())
    known = facts(shard, *needed).select(*columns, passes=condition.fill_null(False))
    ran = timed(shard)
    ran = flagged(ran, "op", known["passes"].to_numpy()).rechunk() if known["passes"].any() else ran.clear()
    return ran.hstack(known[known.columns[:-1]][ran["op"]]) if columns else ran


def starting_at(shard: Shard, device_keys: pl.Series, times: pl.Series) -> pl.DataFrame:
    """The `event_id` and `op` of the first op that starts at each of these moments, which are in order."""
    keys = device_keys.to_numpy()
    wanted = times.to_numpy()
    first = np.full((2, len(times)), 2**32 - 1, np.uint32)
    for part in reversed(list(chunks(timed(shard)))):
        own, starts, ids, numbers = (
            part[name].to_numpy() for name in ("device_key", "start_ps", "event_id", "op")
        )
        for begin, end in reversed(list(pairwise([*run_starts(own), len(own)]))):
            low, high = np.searchsorted(keys, own[begin]), np.searchsorted(keys, own[begin], "right")
            order = sort_order(starts[begin:end])
            places = np.searchsorted(starts[begin:end], wanted[low:high], sorter=order).clip(
                0, end - begin - 1
            )
            places = begin + (places if order is None else order[places])
            is_hit = starts[places] == wanted[low:high]
            for column, values in zip(first, (ids, numbers), strict=True):
                np.copyto(column[low:high], values[places], where=is_hit)
    return pl.DataFrame(
        {name: nullable(each, each < 2**32 - 1) for name, each in zip(("event_id", "op"), first, strict=True)}
    )


def table(shards: Shards) -> pl.LazyFrame:
    def part(shard: Shard) -> lazy.Part:
        side_ops = ops_of(shard, "both")
        return lazy.Part(
            slice(0, side_ops.executions.height),
            lambda name, rows: column(shard, side_ops, side_ops.executions[rows], name),
        )

    return lazy.of_shards(shards, OPS.schema, part)
