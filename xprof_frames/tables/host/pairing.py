"""Pairing program runs with their launches and completions by order and name, where no id links them.

A pairing that is off by one is off by a whole step, so it is kept only if the times confirm it.
"""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import event_data, roles
from xprof_frames.core.shard import Shard
from xprof_frames.support.cutoffs import LATENCY_PS, MOST_SKEW_PS
from xprof_frames.support.frames import computed
from xprof_frames.support.sequences import paired_in_order
from xprof_frames.tables.host import host_events

_PAUSE_PS = 50 * 10**6  # a run that was queued follows the one before it sooner than this
_START, _END, _DEVICE = pl.col("start_ps"), pl.col("end_ps"), "device_key"
_PAIRED = ["module_run", "call_event_id", "launch_ps", "completion_ps"]


def bare_name(name: pl.Expr) -> pl.Expr:
    """`step` of both `PjitFunction(step)` and `jit_step(12)`. Punctuation goes, since XLA replaces it."""
    return name.str.replace_all(r"^PjitFunction|\(-?\d+\)$|[^A-Za-z0-9]", "").str.replace(
        "^(p?jit|pmap)+", ""
    )


def functions(shard: Shard, calls: pl.DataFrame) -> pl.Expr:
    """The bare name of the function of each call; empty where the call does not name it."""
    name = pl.lit(shard.space.metadata["name"][calls["entry"]])
    return (
        pl.when(name.str.starts_with("PjitFunction"))
        .then(bare_name(name))
        .otherwise(pl.lit(""))
        .alias("function")
    )


def _per_device(shard: Shard, events: pl.DataFrame, runs: pl.LazyFrame, *keys: str) -> pl.LazyFrame:
    """Each host event once for every device that it may concern, in order of time."""
    places = runs.select("host_key", _DEVICE, "ordinal", *keys).unique()
    joined = (
        event_data.with_stats(shard, events, device_ordinal=pl.Int64)
        .lazy()
        .join(places, on=["host_key", *keys])
    )
    return joined.filter((pl.col("device_ordinal") == pl.col("ordinal")).fill_null(True)).sort("start_ps")


def _launches(shard: Shard) -> pl.DataFrame:
    """The runtime's Execute events, each with the call that made it. A host with none has only its calls."""
    calls = roles.spans(shard, "call")
    executes = intervals.outermost(roles.spans(shard, "execute"), "host_key")
    executes = pl.concat([executes, host_events.calls(shard).join(executes, on="host_key", how="anti")])
    calls = calls.select("host_key", "line", "start_ps", "end_ps", functions(shard, calls), call="event_id")
    # A plugin records the calling thread on a line of its own.
    near, far = (intervals.containing(executes, calls, by) for by in ("line", "host_key"))
    return executes.with_columns(
        call_event_id=pl.coalesce(near["call"], far["call"], "event_id"),
        function=pl.coalesce(near["function"], far["function"], pl.lit("")),
    )


def _offset_if_possible() -> pl.Expr:
    """How far apart the two clocks must be for one device's pairs to hold; null if they cannot."""
    lead, paused = pl.col("launch_ps") - _START, pl.col("follows_pause")
    completed = pl.coalesce("completion_ps", "completion_ps_right")
    least, most = lead.max(), (completed - _END).median()  # some ends are recorded late
    # A device that pauses starts each run as its launch comes. One that never does may have a queue.
    prompt = (paused & (lead >= least - 2 * LATENCY_PS)).sum()
    keeps_pace = (prompt >= 2) & (2 * prompt > paused.sum()) & (least.abs() <= MOST_SKEW_PS)
    has_no_backlog = paused.any() | (pl.len() == 1) | (least < (_END - _START).median())
    is_bounded = most.is_not_null() | ((least <= MOST_SKEW_PS) & has_no_backlog)
    return pl.when(
        (pl.col("function") == pl.col("function_right")).all(),
        (least <= most + _PAUSE_PS).fill_null(True),
        pl.when((pl.col("count") == pl.col("count_right")).all()).then(is_bounded).otherwise(keeps_pace),
    ).then(least.abs())


def across_clocks(shard: Shard, runs: pl.DataFrame) -> pl.DataFrame:
    """The `_PAIRED` columns for runs whose clock may be off. The runs have their chip's `ordinal`."""
    done = intervals.outermost(roles.spans(shard, "completion"), "line")
    completions = _per_device(shard, done, runs.lazy()).select(_DEVICE, completion_ps="start_ps")

    def completed(rows: pl.LazyFrame, key: str) -> pl.LazyFrame:
        as_many = pl.when((pl.col("count") == pl.col("count_right")).all()).then(0)
        pairs = paired_in_order(rows, completions, [_DEVICE], as_many).select(_DEVICE, key, "completion_ps")
        return rows.join(pairs, on=[_DEVICE, key], how="left", maintain_order="left")

    follows_pause = (_START - _END.shift().over(_DEVICE) > _PAUSE_PS).fill_null(False)
    ended = completed(
        runs.lazy().with_columns(function=bare_name(pl.col("module")), follows_pause=follows_pause),
        "module_run",
    )
    # A device takes the launches of its own functions. If none is named so, it takes the nameless ones.
    launches = _launches(shard)
    named = ended.join(launches.lazy(), on=["host_key", "function"], how="semi")
    nameless = ended.join(named, on=_DEVICE, how="anti").with_columns(function=pl.lit(""))
    launched = pl.concat([named, nameless]).sort("module_run")
    own = _per_device(shard, launches, launched, "function")
    own = completed(
        own.select(_DEVICE, "event_id", "function", "call_event_id", launch_ps="start_ps"), "event_id"
    )
    paired = paired_in_order(launched, own, [_DEVICE], _offset_if_possible())
    paired = paired.with_columns(pl.coalesce("completion_ps", "completion_ps_right"))
    # Without launches, completions count if they follow the ends at a steady, small distance.
    lag = pl.col("completion_ps") - _END
    is_steady = (lag.median() - lag.min() <= LATENCY_PS) & (lag.min().abs() <= MOST_SKEW_PS)
    others = ended.join(paired, on=_DEVICE, how="anti").filter(is_steady.over(_DEVICE))
    return computed(pl.concat([paired, others], how="diagonal").select(_PAIRED))


def on_one_clock(shard: Shard, runs: pl.DataFrame) -> pl.DataFrame:
    """The `_PAIRED` columns for runs on their host's own clock. A host has all its calls paired, or none."""
    calls, by = host_events.calls(shard).sort("start_ps"), [_DEVICE, "function"]
    called = calls.lazy().select(
        "host_key", functions(shard, calls), call_event_id="event_id", launch_ps="start_ps"
    )
    named = runs.lazy().with_columns(function=bare_name(pl.col("module")))
    own = called.join(
        named.select("host_key", *by).unique(), on=["host_key", "function"], maintain_order="left"
    )
    # Runs without a call were launched before the capture, so the last run is that of the last call.
    is_possible = (pl.col("launch_ps") <= _START).all() & (pl.col("count_right") <= pl.col("count")).all()
    is_last = (pl.col("position").min() < 0) | (pl.col("count") == pl.col("count_right")).all()
    pairs = paired_in_order(named, own.drop("host_key"), by, pl.when(is_possible, is_last).then(0))
    is_paired = pl.col("call_event_id").is_not_null()
    were_queued = (_START.filter(~is_paired).max() < _START.filter(is_paired).min()) & (
        _START.min() < pl.col("first_call_ps").first()
    )
    return computed(
        named.join(pairs.select(_PAIRED[:3]), on="module_run", how="left")
        .join(called.group_by("host_key").agg(first_call_ps=pl.min("launch_ps")), on="host_key")
        .filter((is_paired.all() | were_queued).over("host_key"), is_paired)
        .select(_PAIRED[:3])
    )
