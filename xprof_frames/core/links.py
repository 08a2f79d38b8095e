"""Which event caused which, across threads and devices.

Clocks disagree, so events are linked by their ids.
"""

import numpy as np
import polars as pl

from xprof_frames.core import event_data, layout, roles, stat_columns
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.intervals import sweep
from xprof_frames.support.arrays import (
    Array,
    Rows,
    bins,
    filtered,
    in_threads,
    ranges,
    run_starts,
    schema,
    subset,
)
from xprof_frames.support.frames import computed

KIND = pl.Enum(["launch", "context", "run", "order", "completion"])
_SCHEMA = schema({"kind": KIND, "from_event_id": pl.Int64, "to_event_id": pl.Int64})
_REGION_START, _REGION_STOP = "ThreadpoolListener::StartRegion", "ThreadpoolListener::StopRegion"
RUN_ID_BITS = 27  # a device keeps only this many of its host's run id
_TPU_LAUNCH = 12  # the type of context whose ids hold across processes


def _keyed(shard: Shard, rows: Array, **keys: str) -> pl.DataFrame:
    """The `event_id`, `start_ps` and `host_key` of events, with these stats as the keys for `_pair`."""
    columns = {key: event_data.own_stat(shard, stat, rows) for key, stat in keys.items()}
    starts = layout.own_times(shard, rows)[0]
    return pl.DataFrame({"event_id": rows, "start_ps": starts, "host_key": shard.host_of(rows), **columns})


def _pair(kind: str, causes: pl.DataFrame, effects: pl.DataFrame) -> pl.DataFrame:
    """Link each effect to the cause with the same keys. Where ids were reused, it is the latest before it."""
    if not causes.height or not effects.height:
        return pl.DataFrame(schema=_SCHEMA)
    keys = [name for name in causes.columns if name not in ("event_id", "start_ps")]
    named = causes.lazy().drop_nulls().rename({"event_id": "from_event_id"})
    if causes.n_unique(keys) == causes.height:
        pairs = effects.lazy().join(named, on=keys)
    else:
        named = named.sort("start_ps", "from_event_id")
        # By a skewed clock an effect can come before every cause. It then goes to the first.
        first = named.unique(keys, keep="first").with_columns(start_ps=pl.lit(-(2**63), pl.Int64))
        pairs = (
            effects.lazy()
            .sort("start_ps")
            .join_asof(pl.concat([first, named]), on="start_ps", by=keys, check_sortedness=False)
        )
    pairs = pairs.filter(pl.col("from_event_id") != pl.col("event_id"))
    return computed(pairs.select(pl.lit(kind, KIND).alias("kind"), "from_event_id", to_event_id="event_id"))


def _sides(shard: Shard, stat: str) -> tuple[Array, Array]:
    """The events with this stat on hosts, and those elsewhere."""
    rows = stat_columns.owners_of(shard.space.event_stats, stat)
    is_on_host = (layout.lines(shard)["plane_kind"] == "host").to_numpy()
    is_derived = (layout.lines(shard)["line_kind"] == "derived").to_numpy()
    lines = shard.space.line_of(rows)
    return rows[is_on_host[lines]], rows[~(is_on_host | is_derived)[lines]]


def _plane_rows(shard: Shard, rows: Array) -> Array:
    return np.asarray(shard.space.lines["plane"].to_numpy()[shard.space.line_of(rows)])


def _contexts(shard: Shard, stat: str) -> pl.DataFrame:
    """The keys of producers (`_p`) or consumers (`_c`).

    Each process counts its own ids, and a consumer may name its producer's process in `_pid`.
    """
    space = shard.space
    rows = stat_columns.owners_of(space.event_stats, stat, f"{stat}t")
    process = stat_columns.column(space.plane_stats, "process_id", slice(0, space.planes.height), pl.Int64)
    process = process[_plane_rows(shard, rows)]
    if stat == "_c":
        process = event_data.own_stat(shard, "_pid", rows, pl.Int64).fill_null(process)
    return _keyed(shard, rows, id=stat, type=f"{stat}t").with_columns(
        process=pl.when(pl.col("type") != _TPU_LAUNCH).then(process).fill_null(-1)
    )


@remembered
def _with_run_ids(shard: Shard) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Three frames of events that have a run id: the hosts' launches, their completions, and the devices'."""
    on_host, on_device = _sides(shard, "run_id")
    on_host = on_host if len(on_device) else on_host[:0]
    low_bits = pl.col("id") % 2**RUN_ID_BITS
    named = _keyed(shard, on_host, id="run_id", ordinal="device_ordinal").with_columns(low_bits)
    is_done = np.isin(on_host, roles.events_with(shard, "completion"))
    modules = _keyed(shard, on_device, id="run_id").with_columns(
        low_bits, ordinal=layout.ordinals(shard)[_plane_rows(shard, on_device)]
    )
    return filtered(named, ~is_done), filtered(named, is_done), modules


def _by_run_id(shard: Shard) -> list[pl.DataFrame]:
    """Links from the first host event that launches a run to the modules of that run."""
    enqueues, _, modules = _with_run_ids(shard)
    firsts = computed(
        enqueues.lazy().sort("start_ps", "event_id").unique(["host_key", "id", "ordinal"], keep="first")
    )
    if not firsts["ordinal"].has_nulls():
        return [_pair("run", firsts, modules)]
    anywhere = firsts.filter(pl.col("ordinal").is_null()).drop("ordinal")
    return [_pair("run", firsts, modules), _pair("run", anywhere, modules.drop("ordinal"))]


@remembered
def completions(shard: Shard) -> pl.DataFrame:
    """Links from a main core's module to the host event that completes its run."""
    if "run_id" not in shard.space.event_stats or not _with_run_ids(shard)[1].height:
        return _SCHEMA.to_frame()
    _, done, modules = _with_run_ids(shard)
    modules = modules.filter(pl.col("event_id").is_in(pl.Series(_main_modules(shard)).implode()))
    # With no device named, only a run that one device has is certain.
    alone = modules.unique(["host_key", "id"], keep="none").drop("ordinal")
    anywhere = done.filter(pl.col("ordinal").is_null()).drop("ordinal")
    return pl.concat([_pair("completion", modules, done), _pair("completion", alone, anywhere)])


def _main_modules(shard: Shard) -> Array:
    """The module events of main cores, other than aggregated ones."""
    main = [name for name, backend in layout.BACKENDS.items() if not backend.is_helper]
    rows = np.concatenate([layout.events_of(shard, name, "modules") for name in main])
    return np.asarray(rows[~shard.space.events.aggregated[rows]])


@remembered
def _by_correlation(shard: Shard) -> tuple[Array, Array, Array]:
    """Launches, and the first and the number of the kernels that each has in a row, as a graph has."""
    if "correlation_id" not in shard.space.event_stats:
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64)
    launches, kernels = _sides(shard, "correlation_id")
    ids = event_data.own_stat(shard, "correlation_id", kernels).fill_null(0).to_numpy()
    firsts = run_starts(ids, kernels - np.arange(len(kernels)), shard.space.line_of(kernels))
    pairs = _pair(
        "launch", *(_keyed(shard, rows, id="correlation_id") for rows in (launches, kernels[firsts]))
    )
    paired = pairs["to_event_id"].to_numpy()
    counts = np.diff(firsts, append=len(kernels))[np.searchsorted(kernels[firsts], paired)]
    return pairs["from_event_id"].to_numpy(), paired, counts


def numbered_runs(shard: Shard) -> pl.Series:
    """The devices' events that have a run id, on the hosts whose launches have some too."""
    enqueues, _, numbered = _with_run_ids(shard)
    return numbered.join(enqueues, on="host_key", how="semi")["event_id"]


@remembered
def _other_links(shard: Shard) -> pl.DataFrame:
    """The links that are not from a launch to a kernel, the first for each event."""
    stats, parts = shard.space.event_stats, [_SCHEMA.to_frame()]
    if "_c" in stats:
        parts.append(_pair("context", _contexts(shard, "_p"), _contexts(shard, "_c")))
    if "run_id" in stats:
        parts += [*_by_run_id(shard), completions(shard)]
    pairs = pl.concat(parts)
    effects, firsts = np.unique(pairs["to_event_id"].to_numpy(), return_index=True)
    return pairs[firsts[_launch_of(shard, effects) < 0]]


def _launch_of(shard: Shard, rows: Array) -> Array:
    """For each of these events that is a launched kernel, its launch; else -1."""
    launches, firsts, counts = _by_correlation(shard)
    if not len(launches):
        return np.full(len(rows), -1)
    order = np.argsort(firsts)
    before = order[bins(firsts[order], rows)]
    return np.where((firsts[before] <= rows) & (rows < (firsts + counts)[before]), launches[before], -1)


@remembered
def links(shard: Shard, with_all_kernels: bool) -> pl.DataFrame:
    """Every link, as `kind`, `from_event_id` and `to_event_id`. An event has at most one cause.

    Without `with_all_kernels`, only the first of a launch's kernels in a row has one.
    """
    launches, firsts, counts = _by_correlation(shard)
    if not len(launches):
        return _other_links(shard)
    counts = counts if with_all_kernels else np.ones_like(counts)
    kernels = pl.DataFrame(
        {"from_event_id": np.repeat(launches, counts), "to_event_id": ranges(firsts, counts)}
    )
    return pl.concat(
        [kernels.select(pl.lit("launch", KIND).alias("kind"), pl.all()), _other_links(shard)]
    ).sort("to_event_id")


def causes(shard: Shard, rows: Array) -> Array:
    """The event that caused each of these, or -1."""
    others, result = _other_links(shard), _launch_of(shard, rows)
    if others.height:
        effects = others["to_event_id"].to_numpy()
        places = np.searchsorted(effects, rows).clip(0, len(effects) - 1)
        result = np.where(effects[places] == rows, others["from_event_id"].to_numpy()[places], result)
    return result


@remembered
def _thread_parents(shard: Shard, with_frames: bool) -> tuple[Array, Array]:
    """The host events that have a parent, and those parents.

    A thread pool marks only the start and the stop of a task. The start is the parent of what lies between.
    """
    lines = layout.lines_of(shard, "HOST", "thread")

    def parents_of(batch: Rows) -> Array:
        nested = event_data.parents(shard, batch, *layout.own_times(shard, batch))
        return np.where(nested < 0, -1, subset(batch, nested))

    rows, batches = shard.space.rows_of(lines), shard.space.batches(lines)
    if not with_frames:
        rows = rows[~roles.are_frames(shard, rows)]
        batches = [rows] if len(rows) else []
    parents = np.concatenate([rows[:0], *in_threads(parents_of, batches)])
    if len(starts := event_data.named(shard, rows, _REGION_START)):
        marks = event_data.named(shard, rows, _REGION_START, _REGION_STOP)
        roots = np.setdiff1d(rows[parents < 0], marks, assume_unique=True)

        def timed(events: Array) -> pl.DataFrame:
            columns = {
                "event": events,
                "line": shard.space.line_of(events),
                "at": layout.own_times(shard, events)[0],
            }
            return pl.DataFrame(columns).sort("at", "event")

        inside = timed(roots).join_asof(timed(marks), on="at", by="line", check_sortedness=False)
        inside = inside.filter(pl.col("event_right").is_in(pl.Series(starts).implode()))
        parents[np.searchsorted(rows, inside["event"].to_numpy())] = inside["event_right"].to_numpy()
    return rows[parents >= 0], parents[parents >= 0]


def hand_down(shard: Shard, values: Array, marked: Array, *, with_frames: bool = True) -> None:
    """Give each event that stems from a `marked` one the value of the nearest such.

    An event stems from its parent on a thread, and from the cause of its link. Python's frames are
    most of a host's events, and others stem from the same ones without them.
    """
    children, holders = _thread_parents(shard, with_frames)
    causes, effects = (_other_links(shard)[name].to_numpy() for name in ("from_event_id", "to_event_id"))
    # Kernels cause nothing, and other device events mostly have no link. Both are left out of the search.
    launched, firsts, counts = _by_correlation(shard)
    takes_part = np.zeros(len(shard.space.events), bool)
    for others in (children, holders, causes, effects, marked, launched):
        takes_part[others] = True
    rows = np.flatnonzero(takes_part)
    position = np.empty(len(takes_part), np.uint32)  # read only where it is set
    position[rows] = np.arange(len(rows))

    nested = np.full(len(rows), -1)
    nested[position[children]] = position[holders]
    linked = nested.copy()
    linked[position[effects]] = position[causes]
    is_marked = np.zeros(len(rows), bool)
    is_marked[position[marked]] = True
    nearest = sweep.nearest_marked(linked, is_marked)
    # Where an event's link leads to no marked event, its parent on the thread still may.
    for parents in (nested, linked):
        if ((nearest < 0) & (parents >= 0) & (nearest[parents] >= 0)).any():
            via = sweep.nearest_marked(parents, nearest >= 0)
            nearest = np.where(via < 0, -1, nearest[via])
    is_led, origins = nearest >= 0, nearest[position[launched]]
    handed, launches = values[rows[nearest[is_led]]], np.flatnonzero(origins >= 0)
    values[ranges(firsts[launches], counts[launches])] = np.repeat(
        values[rows[origins[launches]]], counts[launches]
    )
    values[rows[is_led]] = handed


def nearest_cause(shard: Shard, marked: Array) -> Array:
    """Per event, the nearest of the `marked` events among itself and what led to it, or -1."""
    result = np.full(len(shard.space.events), -1, np.int32 if len(shard.space.events) < 2**31 else np.int64)
    result[marked] = marked
    hand_down(shard, result, marked, with_frames=False)
    return result


@remembered
def eager_events(shard: Shard) -> Array:
    """Per event, whether TensorFlow ran it op by op: by its stat, or else as XProf derives it."""
    everything = slice(0, len(shard.space.events))
    recorded: Array = event_data.own_stat(shard, "is_eager", everything).fill_null(0).to_numpy() != 0
    executes = event_data.named(shard, layout.events_of(shard, "HOST", "thread"), "EagerExecute")
    executes = executes[~layout.is_grouped(shard)[shard.host_of(executes)]]
    if not len(executes):
        return recorded
    by_op = np.zeros(len(recorded) + 1, bool)  # the last stands for no cause
    by_op[executes] = event_data.own_stat(shard, "is_func", executes, pl.Int64).fill_null(1).to_numpy() == 0
    is_op = shard.space.metadata["name"].str.contains(r"^[^:]+:[A-Z_]\w*$").fill_null(False).to_numpy()
    is_marked = is_op[shard.space.events.metadata]
    for backend in layout.BACKENDS.values():
        if not backend.is_serial:  # its ops are launched one by one
            is_marked[layout.events_of(shard, backend.core_type, "ops")] = True
    is_marked &= np.isin(shard.host_of(everything), shard.host_of(executes))
    return np.where(is_marked, by_op[nearest_cause(shard, executes)], recorded)
