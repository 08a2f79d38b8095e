"""Pairing launches and completions with module events by order and name, where no id links them.

The edges of a capture can cut either list, and a pairing that is off by one is off by a whole step. So the
lists are aligned both at their starts and at their ends, and a pairing is kept only if the times confirm
it.
"""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import event_data, layout
from xprof_frames.core.shard import Shard

COMPLETIONS = ("CompleteCallbacks", "tpu::System::Execute=>Done")
LATENCY_PS = 250 * 10**6  # the most that an idle device takes to start, and a host to notice an end
MOST_SKEW_PS = 10 * 10**9  # twice the largest offset seen in real captures
_PAUSE_PS = 50 * 10**6  # a module that was queued follows the one before it sooner than this
_CLEARLY = 4  # of two pairings, one wins if its offset is this many times smaller
_CALL = r"^PjitFunction\(.*\)$"
_EXECUTE = r"^(\w*LoadedExecutable::Execute(Sharded|Portable)?|PJRT_LoadedExecutable_Execute)$"
_PLACE = ["plane_row", "position", "count"]
PAIRS = pl.Schema(dict.fromkeys(["event_id", "call_event_id", "launch_ps", "completion_ps"], pl.Int64))


def bare_names(names: pl.Series) -> pl.Series:
    """`step` of both `PjitFunction(step)` and `jit_step(12)`. Punctuation goes, since XLA replaces it."""
    return names.str.replace_all(r"^PjitFunction|\(-?\d+\)$|[^A-Za-z0-9]", "").str.replace(
        "^(p?jit|pmap)+", ""
    )


def functions(shard: Shard, events: pl.DataFrame) -> pl.Series:
    """The bare name of each call or module event."""
    entries = pl.Series(shard.space.events.metadata[events["event_id"].to_numpy()])
    distinct = entries.unique()
    bare = bare_names(shard.space.metadata["name"].gather(distinct))
    return entries.replace_strict(distinct, bare, return_dtype=pl.String).cast(pl.String).alias("function")


def _matching(shard: Shard, pattern: str) -> pl.DataFrame:
    """The host events whose names match, with their `line` and `device_ordinal`."""
    names = shard.space.metadata["name"]
    found = event_data.thread_events(shard, *names.filter(names.str.contains(pattern)).unique())
    return _with_line(shard, found)


def _with_line(shard: Shard, events: pl.DataFrame) -> pl.DataFrame:
    lines = shard.space.line_of(events["event_id"].to_numpy())
    events = event_data.with_stats(shard, events, device_ordinal=pl.Int64)
    return events.select("host_key", "event_id", "start_ps", "end_ps", "device_ordinal", line=lines)


def _outermost(events: pl.DataFrame, by: str) -> pl.DataFrame:
    return intervals.nest(events, by).filter(depth=0).select(events.columns)


def outermost_calls(shard: Shard) -> pl.DataFrame:
    """The calls of jitted functions that lie in no other, each with its `line` and `function`."""
    calls = _outermost(_matching(shard, _CALL), "line")
    return calls.with_columns(functions(shard, calls))


def _launches(shard: Shard) -> pl.DataFrame:
    """The runtime's Execute events, each with the call that made it. A host with none has only its calls."""
    calls, executes = _matching(shard, _CALL), _outermost(_matching(shard, _EXECUTE), "host_key")
    executes = pl.concat([executes, _outermost(calls, "line").join(executes, on="host_key", how="anti")])
    calls = calls.select("host_key", "line", "start_ps", "end_ps", functions(shard, calls), call="event_id")
    # A plugin records the calling thread on a line of its own.
    near, far = (intervals.containing(executes, calls, by) for by in ("line", "host_key"))
    return executes.select(
        "host_key",
        "device_ordinal",
        launch_ps="start_ps",
        call_event_id=pl.coalesce(near["call"], far["call"], "event_id"),
        function=near["function"].fill_null(far["function"]).fill_null(""),
    )


def _numbered(events: pl.DataFrame, time: str) -> pl.DataFrame:
    """Add each event's `position` in time on its plane, and the plane's `count` of them."""
    return events.sort("plane_row", time, maintain_order=True).with_columns(
        position=pl.int_range(pl.len()).over("plane_row"), count=pl.len().over("plane_row").cast(pl.Int64)
    )


def _per_device(events: pl.DataFrame, modules: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Each host event once for every device that it may concern."""
    places = modules.select("host_key", "plane_row", "ordinal", *keys).unique()
    joined = events.join(places, on=["host_key", *keys], maintain_order="left")
    return joined.filter((pl.col("device_ordinal") == pl.col("ordinal")).fill_null(True))


def _completions(shard: Shard, modules: pl.DataFrame) -> pl.DataFrame:
    found = _outermost(_with_line(shard, event_data.thread_events(shard, *COMPLETIONS)), "line")
    return _numbered(_per_device(found, modules), "start_ps").select(*_PLACE, completion_ps="start_ps")


def _from_both_ends(events: pl.DataFrame) -> pl.DataFrame:
    """Each event twice: with its `position` from the start, and with a negative one from the end."""
    from_end = events.with_columns(pl.col("position") - pl.col("count"), is_from_end=True)
    return pl.concat([events.with_columns(is_from_end=False), from_end])


def _borne_out(candidates: pl.DataFrame) -> pl.DataFrame:
    """The `plane_row` and `is_from_end` of the one pairing that holds, for each device that has one."""
    lead, paused = pl.col("launch_ps") - pl.col("start_ps"), pl.col("follows_pause")
    prompt = (paused & (lead >= lead.max() - 2 * LATENCY_PS)).sum()
    found = candidates.group_by("plane_row", "is_from_end").agg(
        least=lead.max(),
        most=(pl.col("completion_ps") - pl.col("end_ps")).median(),  # some ends are recorded late
        names_agree=(pl.col("function") == pl.col("function_right")).all(),
        counts_agree=(pl.col("count") == pl.col("count_right")).all(),
        # A device that pauses starts each module as its launch comes. One that never does may have a queue.
        keeps_pace=(prompt >= 2) & (2 * prompt > paused.sum()),
        has_no_backlog=paused.any() | (pl.len() == 1) | (lead.max() < pl.col("duration_ps").median()),
    )
    least, most = pl.col("least"), pl.col("most")
    holding = found.filter(
        "names_agree",
        (least <= most + _PAUSE_PS).fill_null(True),
        pl.when("counts_agree")
        .then(
            ~pl.col("is_from_end")
            & (most.is_not_null() | ((least <= MOST_SKEW_PS) & pl.col("has_no_backlog")))
        )
        .otherwise(pl.col("keeps_pace") & (least.abs() <= MOST_SKEW_PS)),
    )
    is_clear = (pl.len() == 1) | (least.abs() * _CLEARLY < least.abs().max())
    return holding.filter(is_clear.over("plane_row")).select("plane_row", "is_from_end")


def _completed_alone(modules: pl.DataFrame) -> pl.DataFrame:
    """The modules of devices whose completions follow their ends at a steady, small distance."""
    lag = pl.col("completion_ps") - pl.col("end_ps")
    is_steady = (lag.median() - lag.min() <= LATENCY_PS) & (lag.min().abs() <= MOST_SKEW_PS)
    return modules.filter(is_steady.over("plane_row"))


def pairs(shard: Shard, rows: pl.Series) -> pl.DataFrame:
    """The columns of `PAIRS` for those of these module events that have a launch or a completion."""
    names = shard.space.metadata["name"]
    if rows.is_empty() or not (names.str.contains(f"{_CALL}|{_EXECUTE}") | names.is_in(COMPLETIONS)).any():
        return pl.DataFrame(schema=PAIRS)
    modules = _numbered(event_data.spans(shard, rows.to_numpy()), "start_ps")
    start, end = pl.col("start_ps"), pl.col("end_ps")
    modules = modules.with_columns(
        functions(shard, modules),
        ordinal=layout.ordinals(shard).gather(modules["plane_row"]),
        duration_ps=end - start,
        follows_pause=(start - end.shift().over("plane_row") > _PAUSE_PS).fill_null(False),
    )
    launches, completions = _launches(shard), _completions(shard, modules)
    modules = modules.join(completions, on=_PLACE, how="left", maintain_order="left")

    # A device takes the launches of its own functions. If none is named so, it takes the nameless ones.
    named = modules.join(launches, on=["host_key", "function"], how="semi")
    nameless = modules.join(named, on="plane_row", how="anti").with_columns(function=pl.lit(""))
    launched = _numbered(pl.concat([named, nameless]), "start_ps")
    launches = _numbered(_per_device(launches, launched, "function"), "launch_ps")
    launches = launches.join(completions, on=_PLACE, how="left")

    candidates = _from_both_ends(launched).join(
        _from_both_ends(launches), on=["plane_row", "position", "is_from_end"]
    )
    candidates = candidates.with_columns(pl.col("completion_ps").fill_null(pl.col("completion_ps_right")))
    paired = candidates.join(_borne_out(candidates), on=["plane_row", "is_from_end"])
    others = _completed_alone(modules.join(paired, on="plane_row", how="anti"))
    return pl.concat([paired, others], how="diagonal").select(PAIRS.names()).cast(PAIRS)
