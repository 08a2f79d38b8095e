"""The compilations on the hosts' threads, and the calls that they held up."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import event_data, layout, roles
from xprof_frames.core.names import in_ascii
from xprof_frames.core.shard import Shard

# Events that start with `$` are frames of JAX's Python tracer.
_COMPILING = {
    "lookup": r"\$\w+\.py:\d+ compile_or_get_cached",
    "backend": r"backend_compile(_and_load)?",
    "xla": r"\w*(Client|TpuCompiler)::Compile(AndLoad)?|\w+Compiler::RunBackend",
    "lowering": r"lower_((sharding|mesh)_computation|(parallel|xla)_callable)",
}
_AROUND = {
    "lowering_frame": r"\$\w+\.py:\d+ (jit_lower|lower_sharding_computation)",
    "graph": r"__inference_.+_\d+",
}
_START, _END, _NAME = pl.col("start_ps"), pl.col("end_ps"), pl.col("name")
_THREAD = ["host_key", "thread"]
_SPAN = ["host_key", "thread", "event_id", "start_ps", "end_ps"]
# A real lowering, and a load from the persistent cache, take at least this. Hits in memory take far less.
_LEAST_LOWERING_PS, _LEAST_LOADING_PS = 2 * 10**8, 5 * 10**8


def function_of(module: pl.Expr) -> pl.Expr:
    """The function that JAX or TensorFlow named a module after."""
    of_jax = module.str.replace("^(p?jit|pmap)_", "").str.replace("^_lambda_?$", "<lambda>")
    return pl.coalesce(module.str.extract(r"^a_inference_(.+?)_\d+_(?:_Xla|_?\.\d|_?$)"), of_jax)


def key_of(function: pl.Expr) -> pl.Expr:
    """A function's name as XLA spells it in a module's name, so that the two can be joined."""
    return function.str.replace_all("[^A-Za-z0-9_.-]", "_").str.strip_chars_end("_")


def _events(shard: Shard, patterns: dict[str, str]) -> pl.DataFrame:
    """The events of threads whose names match, with the `role` of their pattern."""
    names = shard.space.metadata["name"]
    whole = {name: in_ascii(f"^(?:{pattern})$") for name, pattern in patterns.items()}
    wanted = names.filter(names.str.contains("|".join(whole.values()))).unique()
    role = pl.coalesce(pl.when(_NAME.str.contains(each)).then(pl.lit(name)) for name, each in whole.items())
    return _with_threads(shard, event_data.thread_events(shard, *wanted)).with_columns(role=role)


def _launching(shard: Shard) -> pl.DataFrame:
    """JAX's calls and the runtime's launches, in the form of `_events`."""
    rows = roles.events_with(shard, "call", "execute")
    events = _with_threads(
        shard, event_data.spans(shard, rows).with_columns(event_data.stored_names(shard, rows))
    )
    events = events.with_columns(
        role=roles.of_entries(shard)[shard.space.events.metadata[rows]].cast(pl.String)
    )
    return events.filter((pl.col("role") == "execute") | _NAME.str.contains("Function(", literal=True))


def _with_threads(shard: Shard, spans: pl.DataFrame) -> pl.DataFrame:
    lines = pl.Series(shard.space.line_of(spans["event_id"].to_numpy()))
    return spans.with_columns(thread=layout.lines(shard)["line_id"].gather(lines))


def _around(inner: pl.DataFrame, outer: pl.DataFrame, *, any_thread: bool = False) -> pl.DataFrame:
    """Join the innermost event of `outer` around each; its columns end in `_right`."""
    by = ["host_key"] if any_thread else ["host_key", "thread"]
    return intervals.containing(inner, outer.select(*_SPAN, "name"), by)


def _outside(inner: pl.DataFrame, outer: pl.DataFrame, *, any_thread: bool = False) -> pl.DataFrame:
    """The rows of `inner` that no event of `outer` contains."""
    joined = _around(inner, outer, any_thread=any_thread)
    return joined.filter(pl.col("event_id_right").is_null()).select(inner.columns)


def _holds(outer: pl.DataFrame, inner: pl.DataFrame) -> pl.Expr:
    """Whether a row of `outer` is the innermost one around any of `inner`."""
    return pl.col("event_id").is_in(_around(inner, outer)["event_id_right"].drop_nulls().implode())


def _calls(shard: Shard, events: pl.DataFrame) -> pl.DataFrame:
    """The calls of compiled functions, by `name`.

    `has_run` is false for a call that was only traced. `is_of_compiled` marks the call of a function that
    was compiled ahead of time.
    """
    calls, launches = events.filter(role="call"), events.filter(role="execute")
    is_outermost = pl.col("event_id").is_in(intervals.outermost(calls, _THREAD)["event_id"].implode())
    shows_launches = pl.col("host_key").is_in(launches["host_key"].unique().implode())
    of_jax = calls.select(
        *_SPAN,
        name=_NAME.str.extract(r"\((.*)\)").str.replace(r"^jit\((.*)\)$", "${1}"),
        has_run=pl.when(shows_launches).then(_holds(calls, launches)).otherwise(is_outermost),
        is_of_compiled=_NAME.str.contains("(jit(", literal=True),
    )
    rows = event_data.on_threads(shard, "tf_function_call")
    of_tensorflow = _with_threads(shard, event_data.spans(shard, rows)).select(
        *_SPAN,
        name=event_data.stored_names(shard, rows),
        has_run=event_data.stat(shard, "tf_function_call", rows, pl.String) == "notTraced-xla",
        is_of_compiled=False,
    )
    return pl.concat([of_jax, of_tensorflow])


def _recorded(events: pl.DataFrame) -> pl.DataFrame:
    """The outermost event of each compilation, with its `outcome`. XLA's events may be on any thread."""
    lookups, backends = events.filter(role="lookup"), events.filter(role="backend")
    outcome = pl.when(_holds(lookups, backends)).then(pl.lit("compiled")).otherwise(pl.lit("cache_hit"))
    of_jax = pl.concat([lookups, backends])
    of_xla = intervals.outermost(_outside(events.filter(role="xla"), of_jax, any_thread=True), "host_key")
    # TensorFlow has no event around XLA's passes, but they are the first thing that its function's op does.
    of_xla = _around(of_xla, events.filter(role="graph"))
    is_first = pl.col("event_id_right").is_first_distinct() & pl.col("event_id_right").is_not_null()
    of_xla = of_xla.with_columns(start_ps=pl.when(is_first).then("start_ps_right").otherwise(_START))
    compiled = (
        each.select(*_SPAN, outcome=pl.lit("compiled")) for each in (_outside(backends, lookups), of_xla)
    )
    return pl.concat([lookups.select(*_SPAN, outcome=outcome), *compiled])


def _unrecorded(events: pl.DataFrame, calls: pl.DataFrame, recorded: pl.DataFrame) -> pl.DataFrame:
    """The probable hits in the persistent cache: pauses between a lowering and its launch.

    Only the Python tracer records an event for a hit.
    """
    lowerings = events.filter(role="lowering")
    lowerings = lowerings.filter(
        _END - _START >= _LEAST_LOWERING_PS, ~_holds(lowerings, events.filter(role="lowering_frame"))
    )
    following = pl.concat(
        each.select("host_key", "thread", next_ps="start_ps", is_launch=is_launch)
        for each, is_launch in ((events.filter(role="execute"), True), (recorded, False))
    )
    compiled = (
        _around(lowerings, calls)
        .sort("end_ps")
        .join_asof(
            following.sort("next_ps"),
            left_on="end_ps",
            right_on="next_ps",
            by=["host_key", "thread"],
            strategy="forward",
            check_sortedness=False,
        )
        .filter("is_launch", pl.col("next_ps").is_between(_END + _LEAST_LOADING_PS, "end_ps_right"))
        .unique("event_id_right", keep="last")
    )
    compiled = compiled.with_columns(start_ps="end_ps", end_ps="next_ps")
    return compiled.select(*_SPAN, outcome=pl.lit("probable_cache_hit"))


def _with_functions(
    shard: Shard, compiled: pl.DataFrame, events: pl.DataFrame, calls: pl.DataFrame
) -> pl.DataFrame:
    """Add `function`: that of the call, or of the module that XLA's events name, or of the later calls."""
    named = event_data.with_stats(shard, events.filter(role="xla"), name=pl.String).drop_nulls("name")
    named = named.select("host_key", "end_ps", told=function_of(_NAME), told_ps="start_ps").sort("end_ps")
    compiled = compiled.sort("end_ps").join_asof(named, on="end_ps", by="host_key", check_sortedness=False)
    told = pl.when(pl.col("told_ps") >= _START).then("told")
    compiled = compiled.with_columns(function=pl.coalesce("called", told))
    later = (
        compiled.filter(pl.col("function").is_null())
        .filter(pl.len().over("host_key") == 1)
        .join(
            calls.filter("is_of_compiled").group_by("host_key", "name").agg(first=_START.min()), on="host_key"
        )
        .filter(pl.col("first") >= _END)
        .unique("event_id", keep="none")
    )
    compiled = compiled.join(later.select("event_id", later="name"), on="event_id", how="left")
    return compiled.with_columns(function=pl.coalesce("function", "later")).drop("told", "told_ps", "later")


def _totals(compiled: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """The `total_ps` of each `event_id`: how long its call stalled, less the compilations nested in that."""
    compiled = compiled.sort("end_ps")
    # A stall begins with the call, or where the call's previous compilation ended.
    earlier_end = _END.shift().over("host_key", "thread", "call_id")
    since = (
        pl.when(pl.col("call_id").is_null()).then(_START).otherwise(earlier_end.fill_null(pl.col("call_ps")))
    )
    # Ahead of time, lowering is a call of its own, and other work may lie between it and compiling.
    lowerings = events.filter(pl.col("role").is_in(["lowering", "lowering_frame"]))
    lowerings = intervals.outermost(lowerings, _THREAD).sort("end_ps")
    apart = (
        lowerings.select("host_key", "thread", "start_ps", "end_ps")
        .join_asof(
            compiled.select("host_key", "thread", "event_id", "call_id", end_ps="start_ps").sort("end_ps"),
            on="end_ps",
            by=["host_key", "thread"],
            strategy="forward",
            check_sortedness=False,
        )
        .filter(pl.col("call_id").is_null(), pl.col("event_id").is_not_null())
        .unique("event_id", keep="last")
    )
    parts = pl.concat([compiled.with_columns(start_ps=since).select(_SPAN), apart.select(_SPAN)])
    nested = intervals.nest(parts, ["host_key", "thread"])
    return nested.group_by("event_id").agg(total_ps=pl.col("self_time_ps").sum())


def find(shard: Shard) -> tuple[pl.DataFrame, pl.DataFrame] | None:
    """The compilations and the calls, whatever the filter; None if there is no compilation.

    A compilation has `host_key`, `event_id`, its times, `total_ps`, `outcome`, `function`, and `call_ps`,
    the start of its call, which is null ahead of time.
    """
    if not (compiling := _events(shard, _COMPILING)).height:
        return None
    events = pl.concat([compiling, _events(shard, _AROUND), _launching(shard)])
    calls, recorded = _calls(shard, events), _recorded(events)
    if not (compiled := pl.concat([recorded, _unrecorded(events, calls, recorded)])).height:
        return None
    compiled = _around(compiled, calls).select(
        *compiled.columns, called="name", call_id="event_id_right", call_ps="start_ps_right"
    )
    compiled = _with_functions(shard, compiled, events, calls)
    return compiled.join(_totals(compiled, events), on="event_id"), calls
