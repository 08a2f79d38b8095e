"""What a launching thread was doing at each moment: in the runtime, or in a pause between two such events."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import layout, names, roles, stat_columns
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.cutoffs import LATENCY_PS
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host import clocks, host_events, module_runs
from xprof_frames.tables.host.host_events import WAITS
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_annotations

_START, _END, _ROLE = pl.col("start_ps"), pl.col("end_ps"), pl.col("role")
_CAUSE_OF_ROLE = {
    **dict.fromkeys(["call", "execute"], "dispatch"),
    **dict.fromkeys(WAITS, "sync"),
    **dict.fromkeys(["iterator", "next_element", "queue"], "input"),
    **dict.fromkeys(["compile", "lower"], "compile"),
    "upload": "transfer",
    "peers": "other_devices",
}
_CAUSE = _ROLE.cast(pl.String).replace_strict(_CAUSE_OF_ROLE | {"copy": "transfer"}, default=None)
_IS_OWN = _ROLE.is_in(["function", "annotation"])
_HAS_WAITED = _ROLE.is_in(WAITS).fill_null(False)
_HANDOVER_PS = 2 * 10**9  # the most between making a batch and its upload, as where small programs come first
# Calls of single array operations. What they upload is a scalar or an index, and no batch.
_OPERATION = (
    r"^PjitFunction\((_(threefry|reduce|where|power|mean|normal|uniform|take)\w*|add|subtract|multiply"
    r"|(true|floor)_divide|remainder|power|sqrt|exp|log|m(ax|in)imum|clip|(less|greater|not)(_equal)?|equal"
    r"|dynamic_slice|gather|broadcast_in_dim|convert_element_type)\)$"
)


@remembered
def _events(shard: Shard) -> pl.DataFrame:
    """The host events with a role. One of the user's `is_step` if it marks a step."""
    marks = step_annotations.annotations(shard)["event_id"].implode()
    return host_events.with_roles(shard).with_columns(is_step=pl.col("event_id").is_in(marks))


@remembered
def main_lines(shard: Shard) -> pl.DataFrame:
    """Per host, the `line` to follow where no call tells: that of its steps, or else its busiest.

    A host whose threads hold nothing but steps has no row.
    """
    is_step = pl.col("is_step")
    return computed(
        _events(shard)
        .lazy()
        .group_by("host_key", "line")
        .agg(
            has_steps=is_step.any(),
            has_more=~is_step.all(),
            has_calls=(_ROLE == "call").any(),
            time=(_END - _START).cast(pl.Float64).sum(),
        )
        .filter(pl.col("has_more").any().over("host_key"))
        .sort("has_steps", "has_calls", "time", "line")
        .unique("host_key", keep="last")
        .select("host_key", "line")
    )


def on_any_thread(shard: Shard) -> pl.DataFrame:
    """The copies, compilations and waits of tf.data on any thread, which can hold a program back."""
    is_long_upload = (_ROLE == "upload") & (_END - _START >= LATENCY_PS)
    events = _events(shard).filter(_ROLE.is_in(["next_element", "compile", "lower", "copy"]) | is_long_upload)
    return intervals.outermost(events, "host_key").select("host_key", "start_ps", "end_ps", cause=_CAUSE)


def _in_runtime(events: pl.DataFrame) -> pl.DataFrame:
    return intervals.outermost(events.filter(_ROLE.is_in(list(_CAUSE_OF_ROLE))), "line")


def _batches(shard: Shard) -> pl.DataFrame:
    """The uploads that may be batches."""
    calls = host_events.calls(shard)
    operations = calls.filter(shard.space.metadata["name"][calls["entry"]].str.contains(_OPERATION))
    return intervals.covered(_events(shard).filter(role="upload"), operations, "line").filter(covered_ps=0)


def _capture_ends(shard: Shard) -> pl.Series:
    """By `host_key`, when the capture stopped, or null."""
    planes = layout.planes(shard)
    start, stop = (
        stat_columns.column(shard.space.plane_stats, name, slice(0, planes.height), pl.Int64)
        for name in ("profile_start_time", "profile_stop_time")
    )
    known = (stop - start).is_not_null()
    lengths = pl.repeat(None, len(shard.hosts), dtype=pl.Int64, eager=True)
    return (
        lengths.scatter(planes["host_key"].filter(known), (stop - start).filter(known)) * 1000
        + shard.shifts_ps
    )


def _is_logging() -> pl.Expr:
    """Whether a pause between a wait and an upload is work on the result, by the thread's other pauses.

    A loader is slow even with no wait before it, as before the first step. Logging is slow even with no
    upload after it, as after the last step; or it is rare, so that most uploads follow no wait.
    """
    length = pl.coalesce("next_start_ps", "capture_end_ps") - pl.max_horizontal(_START, "capture_start_ps")
    feeds = pl.col("feeds")
    only_feeding = length.filter(feeds, ~_HAS_WAITED, _ROLE.ne_missing("upload"))
    only_waited = length.filter(_HAS_WAITED, ~feeds)
    is_rare = (only_feeding.len() > (feeds & _HAS_WAITED).sum()).over("line")
    is_borne_out = (2 * only_waited.max().over("line") > length) | is_rare
    return (_HAS_WAITED & (length > 2 * only_feeding.max().over("line")) & is_borne_out).fill_null(False)


def _pauses(shard: Shard, events: pl.DataFrame, runtime: pl.DataFrame) -> pl.LazyFrame:
    """The time after each event of the runtime, and before a thread's first, with its `cause`."""
    openings = events.group_by("line").agg(
        pl.col("host_key").first(), start_ps=pl.lit(-(2**61)), end_ps=pl.lit(-(2**61))
    )
    following = pl.col("start_ps", "end_ps", "role").shift(-1).over("line").name.prefix("next_")
    pauses = (
        pl.concat([openings, runtime], how="diagonal_relaxed")
        .sort("line", "start_ps")
        .with_columns(following)
    )
    pauses = pauses.with_columns(
        last_start_ps=_START, start_ps=_END, end_ps=pl.col("next_start_ps").fill_null(2**61)
    )
    # A batch may be uploaded by the next call, or by a loader's thread late in the pause.
    length = _END - _START
    preparing = pl.when(_ROLE.ne_missing("upload")).then(_END + _HANDOVER_PS)
    handovers = pauses.select(
        "host_key",
        start_ps=pl.max_horizontal(_START, _END - (length // 4).clip(_HANDOVER_PS // 2)),
        end_ps=pl.max_horizontal(_END, "next_end_ps", preparing),
    )
    is_uploading = intervals.covered(handovers, _batches(shard), "host_key")["covered_ps"] > 0
    pauses = pauses.with_columns(
        feeds=pl.lit(is_uploading)
        & pl.col("next_role").is_in(["call", "execute", "upload"]).fill_null(False),
        capture_start_ps=shard.shifts_ps[pauses["host_key"]],
        capture_end_ps=_capture_ends(shard)[pauses["host_key"]],
    )
    # Code that holds the event before a pause, and ends within the pause, works on that event's result.
    edges = pauses.select("line", start_ps="last_start_ps", end_ps=_START)
    own = events.filter(_IS_OWN)
    own_until = intervals.containing(edges, own[["line", "start_ps", "end_ps"]], "line")["end_ps_right"]
    is_compiling = pl.all_horizontal(pl.col("role", "next_role").is_in(["lower", "compile"]))
    has_calls = _ROLE.is_in(["call", "execute"]).any().over("line")
    otherwise = pl.when(_HAS_WAITED).then(pl.lit("sync")).when(has_calls).then(pl.lit("host"))
    cause = (
        pl.when(~_HAS_WAITED, length < LATENCY_PS)
        .then(pl.lit("dispatch"))
        .when(is_compiling)
        .then(pl.lit("compile"))
        .when("feeds", ~_is_logging())
        .then(pl.lit("input"))
        .otherwise(otherwise)
    )
    judged = pauses.lazy().with_columns(cause=cause, finishing=otherwise, until=own_until)
    until = pl.col("until")
    finishing = judged.filter(until <= _END, cause="input").with_columns(end_ps=until, cause="finishing")
    return pl.concat([finishing, judged]).drop_nulls("cause").select("line", "start_ps", "end_ps", "cause")


def _walks(events: pl.DataFrame, runtime: pl.DataFrame, entered: pl.LazyFrame) -> list[pl.LazyFrame]:
    """When Python flattens or rebuilds pytrees, such as a model's, for the function that is `called`."""
    if not (walks := events.filter(role="pytree")).height:
        return []
    starts = events.filter(role="call").select("line", "start_ps", end_ps=_START + 1)
    plain = intervals.covered(walks, starts, "line").filter(covered_ps=0)
    spans = intervals.subtract(plain, runtime.filter(_ROLE != "call"), "line").lazy().sort("end_ps")
    calls = entered.filter(role="call").select("line", "called", "end_ps")
    called = spans.join_asof(calls, on="end_ps", by="line", strategy="forward", check_sortedness=False)
    return [called.with_columns(cause=pl.lit("dispatch"), detail=pl.lit("pytree"))]


def collections(shard: Shard) -> pl.DataFrame:
    """Python's garbage collections, which stop all of a host's threads."""
    return _events(shard).filter(role="garbage_collection")[["host_key", "start_ps", "end_ps"]]


def reads(shard: Shard) -> pl.DataFrame:
    """The short times between two reads of results. What a thread launches then is part of that reading."""
    fetches = intervals.outermost(_events(shard).filter(role="fetch"), "line")
    between = fetches.lazy().select("line", start_ps=_END, end_ps=_START.shift(-1).over("line"))
    return computed(between.filter(_END - _START < _HANDOVER_PS))


def causes(shard: Shard, lines: pl.Series) -> pl.DataFrame:
    """Spans of these threads with the `cause` that each gives a gap. Where they overlap, the first holds.

    An event of the runtime has its `role`, the entry that is `called` by it or next, and when its host's
    latest program had ended, `done_ps`, on which `done_device`.
    """
    events = _events(shard).filter(pl.col("line").is_in(lines.implode()))
    runtime, runs = _in_runtime(events), module_runs.module_runs(shard)
    offsets = clocks.offsets(shard)["offset_ps"][runs["device_key"]]
    done = (
        runs.lazy()
        .select("host_key", done_device="device_key", done_ps=_END + offsets)
        .drop_nulls()
        .sort("done_ps")
    )
    compiled = (
        events.lazy().filter(_CAUSE == "compile").select("line", compiled_ps="end_ps").sort("compiled_ps")
    )
    entered = (
        runtime.lazy()
        .with_columns(
            cause=_CAUSE,
            detail=pl.when(role="queue").then(pl.lit("queue")),
            called=pl.when(role="call").then("entry").backward_fill().over("line"),
        )
        .sort("end_ps")
        .join_asof(done, left_on="end_ps", right_on="done_ps", by="host_key", check_sortedness=False)
        .join_asof(compiled, left_on="end_ps", right_on="compiled_ps", by="line", check_sortedness=False)
        .drop("host_key")
    )
    # A call compiles from its start to the end of its last compilation.
    compiling = entered.filter(pl.col("compiled_ps") > _START).with_columns(
        end_ps="compiled_ps", cause=pl.lit("compile")
    )
    in_framework = intervals.subtract(events.filter(role="framework"), runtime, "line").lazy()
    in_framework = in_framework.with_columns(cause=pl.lit("dispatch"))
    pauses = (
        _pauses(shard, events, runtime)
        .sort("start_ps", maintain_order=True)
        .join_asof(
            entered.select("line", "called", at="start_ps").sort("at"),
            left_on="start_ps",
            right_on="at",
            by="line",
            strategy="forward",
            check_sortedness=False,
        )
    )
    in_own_code = (
        events.lazy()
        .filter(_IS_OWN, ~pl.col("is_step"))
        .select("line", "role", "start_ps", "end_ps", cause=pl.lit("host"))
    )
    return computed(
        pl.concat(
            [compiling, *_walks(events, runtime, entered), entered, in_framework, pauses, in_own_code],
            how="diagonal",
        )
    )


def _fillers(shard: Shard, waits: pl.DataFrame) -> pl.DataFrame:
    """The user's code that ends on other threads during these waits for a queue, on the waiting `line`."""
    own = _events(shard).filter(_IS_OWN).select("host_key", "start_ps", "end_ps", "entry", other="line")
    pairs = intervals.overlapping(waits.drop("entry"), own, "host_key")
    pairs = pairs.filter(pl.col("other") != pl.col("line"), pl.col("end_ps_right") <= _END + LATENCY_PS)
    is_nameless = pl.lit(shard.space.metadata["name"][pairs["entry"]]).str.ends_with(">")
    return pairs.select(
        "line", "start_ps", "end_ps", "entry", rank=is_nameless.cast(pl.Int32) - 2, size=-pl.col("overlap_ps")
    )


def _is_installed(shard: Shard, events: pl.DataFrame) -> pl.Expr:
    """Whether each event is a frame of a file that the stacks of its host's ops show only in packages.

    The Python tracer records a file's name without its folder, while a stack has the whole path.
    """
    if not (events["role"] == "function").any():
        return pl.lit(False)
    path = pl.col("source_stack")
    installed = (
        ops.facts(shard.whole, "host_key", "source_stack")
        .lazy()
        .unique()
        .with_columns(path.str.extract_all(r"(?m)^.+\.py"))
        .explode("source_stack")
        .group_by("host_key", file=path.str.extract(r"([^/\\]+)\.py$"))
        .agg(is_installed=path.str.contains(names.LIBRARY).all())
    )
    frames = having(events[["host_key"]], shard.space.metadata["name"][events["entry"]]).lazy()
    joined = frames.select("host_key", file=roles.FILE).join(
        installed, on=["host_key", "file"], how="left", maintain_order="left"
    )
    return pl.lit(computed(joined)["is_installed"]).fill_null(False)


def subjects(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """The code that touches these gaps, by `line`. Where several cover a moment, the first is named.

    First comes what fills a queue. Then the outermost code that launches nothing: an annotation, a function
    with a name, one without, a sleep or a save. Then the innermost code around a launch, the user's before
    a package's, and a tf.data iterator. Code that launches nothing and holds a save has that as its `detail`.
    """
    events = _events(shard).filter(pl.col("line").is_in(gaps["line"].unique().to_list()))
    named = events.filter((_IS_OWN & ~pl.col("is_step")) | _ROLE.is_in(["iterator", "sleep", "save"]))
    named = intervals.covered(named, gaps, "line").filter(pl.col("covered_ps") > 0)

    def covered_by(*wanted: str, is_start: bool = False) -> pl.Expr:
        others = events.filter(_ROLE.is_in(wanted))
        others = others.with_columns(end_ps=_START + 1) if is_start else others
        return pl.lit(intervals.covered(named, others, "line")["covered_ps"])

    length = _END - _START
    is_nameless = pl.lit(shard.space.metadata["name"][named["entry"]]).str.ends_with(">")
    # What the runtime or the framework calls back is part of them.
    is_called_back = covered_by(*(set(_CAUSE_OF_ROLE) - {"iterator"}), "framework", "pytree") == length
    launches = covered_by("call", is_start=True) > 0
    rank = (
        pl.when(role="iterator")
        .then(6)
        .when(launches)
        .then(4 + _is_installed(shard, named))
        .when(role="annotation")
        .then(0)
        .when(role="function")
        .then(1 + is_nameless)
        .otherwise(3)
    )
    ranked = named.with_columns(
        rank=rank,
        size=pl.when(launches).then(length).otherwise(-length),
        detail=pl.when(~launches, covered_by("save") > 0).then(pl.lit("save")),
        is_called_back=is_called_back,
    ).filter(~pl.col("is_called_back"))
    if (waits := events.filter(role="queue")).height:
        ranked = pl.concat([ranked, _fillers(shard, waits)], how="diagonal_relaxed")
    return ranked.sort("rank", "size").with_row_index("order")[
        ["line", "start_ps", "end_ps", "entry", "detail", "order"]
    ]
