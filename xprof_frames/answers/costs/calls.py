"""Device time per call of a kernel, a module or a named scope."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.costs import op_metrics, quantiles
from xprof_frames.core.names import is_pattern
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, summed
from xprof_frames.core.schema import Table, integer, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum, first_alike, nulls
from xprof_frames.support.errors import UsageError, expect, listing, require
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.timeline import timeline_tables

KINDS = ("op", "module", "scope")
_MOST_SCOPE_LEVELS = 200  # without a limit, an absurdly deep name would take quadratic time
_WHAT = {
    "kind": text("`op`, `module` or `scope`."),
    "name": text("The name that matched; of a scope, up to the part that did."),
}
CALLS = Table(
    "calls",
    "op, module or scope that matches; most time first",
    "run",
    **_WHAT,
    **shared("module", "program_id"),
    count=integer("Calls, over all devices."),
    **{
        f"{name}_ps": integer(f"The {meaning} call.")
        for name, meaning in (
            ("median", "median"),
            ("p90", "90th-percentile"),
            ("min", "shortest"),
            ("max", "longest"),
        )
    },
    total_ps=integer("All calls."),
)
SINGLE_CALLS = Table(
    "single_calls",
    "call, from `calls(each=True)`",
    "run",
    "host",
    "device",
    **_WHAT,
    **shared("module", "program_id", "start_ps", "end_ps"),
    time_ps=integer(
        "The duration of an op or module; the union of an op's kernels, or of a scope's ops within one "
        "execution of its module."
    ),
)
_PLACE = ["run", "host", "device", "module", "program_id"]
_KEYS = ["run", "kind", "name", "module", "program_id"]
_LEVELS = {"median_ps": 0.5, "p90_ps": 0.9}
_SUMS = [pl.col("count").sum(), pl.col("min_ps").min(), pl.col("max_ps").max(), exact_sum("total_ps")]
_LENGTH = pl.col("end_ps") - pl.col("start_ps")
# The labels, which name what was called and where, and the calls, whose `label` is a row of those.
_Found = tuple[pl.DataFrame, pl.DataFrame]


def _ops(shard: Shard, pattern: str) -> _Found:
    """A call is one execution of an op, or one launch where only the kernel's name matches."""
    name, kernel = pl.col("name"), pl.col("kernel")
    label = pl.when(name.str.contains(pattern)).then(name).when(kernel.str.contains(pattern)).then(kernel)
    timed = ops.timed_where(shard, label.is_not_null(), name.str.contains(pattern).alias("is_whole"))
    labels = ops.facts(shard, "name", "kernel", *_PLACE).with_columns(name=label)
    turn = pl.when("is_whole").then("execution_id").otherwise("event_id")
    timed = timed.select("start_ps", "end_ps", "event_id", label="op", turn=turn)
    if (timed["turn"] == timed["event_id"]).all():
        return labels, timed.with_columns(time_ps=_LENGTH)
    return labels, _united(timed.with_columns(label=pl.col("label").first().over("turn")))


def _united(timed: pl.DataFrame) -> pl.DataFrame:
    """A call per `label` and `turn`, whose time is the union of its ops."""
    calls = timed.lazy().group_by("label", "turn").agg(module_runs.SPAN).collect()
    return intervals.covered(calls, timed, ["label", "turn"]).rename({"covered_ps": "time_ps"})


def _modules(shard: Shard, pattern: str) -> _Found:
    runs = timeline_tables.module_run_rows(shard).filter(
        pl.col("module").str.contains(pattern), ~pl.col("is_helper")
    )
    calls = runs.select("start_ps", "end_ps", label=pl.int_range(pl.len(), dtype=pl.UInt32), time_ps=_LENGTH)
    return runs.with_columns(name="module"), calls


def _outermost_matches(scopes: pl.Series, pattern: str) -> pl.Series:
    """Per scope, the shortest of itself and the scopes around it that the pattern matches."""
    distinct = scopes.unique()
    matches, around = nulls(pl.String, len(distinct)), distinct
    for _ in range(_MOST_SCOPE_LEVELS):
        if not around.count():
            break
        matches = around.zip_with(around.str.contains(pattern).fill_null(False), matches)
        around = around.str.extract(r"(?s)^(.*)/")
    return scopes.replace(distinct, matches)


def _scopes(shard: Shard, pattern: str) -> _Found:
    """A call is a scope's ops within one module run; on a device without those, within one step."""
    known = ops.facts(shard, "scope", *_PLACE)
    labels = known.select(*_PLACE, name=_outermost_matches(known["scope"], pattern))
    timed = ops.timed(shard).drop("self_time_ps")
    timed = timed.filter(labels["name"].is_not_null().gather(timed["op"]))
    timed = timed.with_columns(
        module_runs.run_of(shard, timed), label=pl.Series(first_alike(labels)).gather(timed["op"])
    )
    turn = pl.col("module_run").cast(pl.Int64)
    if timed["module_run"].has_nulls():
        has_runs = turn.is_not_null().any().over("device_key")
        turn = pl.when(has_runs).then(turn).otherwise(step_marks.step_column(shard, timed["event_id"]))
    return labels, _united(timed.with_columns(turn=turn))


def _find(shard: Shard, pattern: str, kind: str | None) -> _Found:
    """The calls of this kind, or of all kinds. A label's `group` stands for its row of `CALLS`."""
    finders = {"op": _ops, "module": _modules, "scope": _scopes}
    labels, calls, label_count = [], [], 0
    for each in KINDS if kind is None else [kind]:
        its_labels, its_calls = finders[each](shard, pattern)
        labels.append(its_labels.select("name", *_PLACE, kind=pl.lit(each)))
        calls.append(its_calls.select(pl.col("label") + label_count, "start_ps", "end_ps", "time_ps"))
        label_count += its_labels.height
    return pl.concat(labels).with_columns(group=pl.struct(_KEYS).hash()), pl.concat(calls)


def _single_calls(shard: Shard, pattern: str, kind: str | None) -> pl.DataFrame:
    labels, calls = _find(shard, pattern, kind)
    single = SINGLE_CALLS.conform(labels[calls["label"]].hstack(calls))
    return single.sort("run", "host", "device", "start_ps", "kind", "name")


def _times(shard: Shard, pattern: str, kind: str | None) -> pl.DataFrame:
    labels, calls = _find(shard, pattern, kind)
    return calls.select(labels["group"].gather(calls["label"]), value="time_ps")


def _statistics(shard: Shard, pattern: str, kind: str | None, with_levels: bool) -> pl.DataFrame:
    time = pl.col("value")
    levels = {name: time.quantile(level, "linear") for name, level in _LEVELS.items() if with_levels}
    labels, calls = _find(shard, pattern, kind)
    sums = (
        calls.select(labels["group"].gather(calls["label"]), value="time_ps")
        .group_by("group")
        .agg(
            count=pl.len().cast(pl.Int64),
            min_ps=time.min(),
            max_ps=time.max(),
            total_ps=exact_sum(time),
            **levels,
        )
    )
    return labels.unique("group").select("group", *_KEYS).join(sums, on="group")


def _in_order(statistics: pl.DataFrame) -> pl.DataFrame:
    return CALLS.conform(statistics).sort("run", -pl.col("total_ps"), *_KEYS[1:])


def _refuse(pattern: str, names: str) -> None:
    raise UsageError(f"{pattern!r} is not a regular expression; escape ( ) [ ] * with \\. {names}")


def _one(shard: Shard) -> int:
    return 1


def plan(pattern: str = "", kind: str | None = None, each: bool = False) -> Plan:
    if kind is not None:
        require("kind", kind, KINDS)
    expect("pattern", pattern, str, "text")
    if not is_pattern(pattern):
        return Combined(_refuse, pattern, available())
    if each:
        return PerShard(_single_calls, (pattern, kind))

    def statistics(shard_count: int) -> Plan:
        """One shard gives its quantiles at once. Those of several take further passes."""
        sums = PerShard(_statistics, (pattern, kind, shard_count == 1), summed("group", *_KEYS, sums=_SUMS))
        if shard_count == 1:
            return Combined(_in_order, sums)
        levels = quantiles.plan(_times, (pattern, kind), _LEVELS)
        return Combined(lambda left, right: _in_order(left.join(right, on="group")), sums, levels)

    return After(PerShard(_one, fold=sum), statistics)


def available() -> Plan:
    """A sentence with some names that a pattern could match."""

    def sentence(metrics: pl.DataFrame) -> str:
        names = (
            listing(metrics[name].drop_nulls().unique(maintain_order=True), 6)
            for name in ("name", "module", "scope")
        )
        return "Available ops: {}. Modules: {}. Scopes: {}.".format(*names)

    return Combined(sentence, op_metrics.plan())


ANSWER = Answer(
    table=CALLS,
    plan=plan,
    unit="run",
    flags={"kind": Flag("only this kind", KINDS), "each": Flag("list the single calls", "switch")},
    shown="device kind name module count start_ps time_ps median_ps p90_ps min_ps max_ps total_ps",
    why_empty="nothing matches the pattern",
)
