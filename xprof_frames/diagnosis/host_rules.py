"""Rules about devices that wait for their host. `waiting` decides which idle time each rule has."""

from collections.abc import Callable, Iterator

import polars as pl

from xprof_frames.core import roles
from xprof_frames.diagnosis.claims import LOOP
from xprof_frames.diagnosis.described import LEAST_SHARE
from xprof_frames.diagnosis.evidence import (
    SHARE,
    Finding,
    Row,
    at_line,
    largest,
    led_by,
    line_of,
    literal,
    op_times,
    rows_of,
)
from xprof_frames.support.cutoffs import NEARLY_ALL
from xprof_frames.support.frames import computed
from xprof_frames.support.units import shorten, time_text

# A healthy loop's host may take this long per step, up to `LEAST_SHARE` of a short one.
_USUAL_HOST_PS = 10**9
# A step may hold gaps between its programs, so its device time can be more than it was busy.
_USUAL_BUSY = pl.min_horizontal("device_time_ps", (1 - pl.col("idle_share")) * pl.col("mean_step_time_ps"))
_TRACER = (
    "Wrap the parts of the loop in jax.profiler.TraceAnnotation, or turn on the Python tracer, to name it."
)
_SAVE = (
    "Save asynchronously, as Orbax's AsyncCheckpointer does: start the copy to the host, and write the file "
    "on another thread."
)


def idle_of(waits: pl.DataFrame, split: pl.DataFrame, rule: str) -> Iterator[Row]:
    """A row for each run whose idle time for this rule is more than a healthy loop has.

    It has the largest `subject` and its `detail`, the `total` share, a `query`, and `where` it is.
    """
    if float(waits["share"].filter(waits["rule"] == rule).sum()) < LEAST_SHARE:
        return
    share = pl.col("share")
    parts = (
        waits.lazy()
        .filter(rule=rule)
        .with_columns(
            causes=pl.col("cause").unique().sort().implode().over("run"),
            all_waiting=pl.sum("waiting").over("run"),
            hosts=pl.n_unique("host").over("run"),
        )
        .sort(share.sum().over("run", "subject", "detail"), descending=True, maintain_order=True)
        .group_by("run", "subject", maintain_order=True)
        .agg(share.sum(), pl.first("frame", "detail", "causes", "all_waiting", "hosts"))
        .join(
            split.lazy().with_columns(usual_wait_ps=pl.col("step_time_ps") - _USUAL_BUSY),
            on="run",
            maintain_order="left",
        )
    )
    for row in largest(computed(parts)):
        usual = min(_USUAL_HOST_PS / (row["mean_step_time_ps"] or row["total_time_ps"]), LEAST_SHARE)
        if row["total"] >= LEAST_SHARE + usual:
            query = rows_of("idle_causes", row, f"cause in ({', '.join(map(literal, row['causes']))})")
            file, line = roles.place_of(row["frame"])
            row |= {"user_file": file, "user_line": line}
            yield row | {"where": _where(row), "query": query}


def _where(row: Row) -> str:
    is_nearly_all = row["subject"] and row["share"] >= NEARLY_ALL * row["total"]
    where = f", in {shorten(row['subject'], 40)}" if is_nearly_all else led_by(row["subject"])
    where += at_line(row["user_file"], row["user_line"])
    if 2 * row["all_waiting"] >= row["total"]:
        return f"{where}; hosts pause at different times, and all others wait in their collectives"
    # A wait for which the median step has no room happens in fewer than half of the steps.
    usual_wait = row["usual_wait_ps"]
    is_rare = usual_wait is not None and 2 * usual_wait < row["total"] * row["mean_step_time_ps"]
    return f"{where}; only in some steps" if is_rare else where


def _finding(row: Row, message: str, advice: str, *, needs_subject: bool = True) -> Finding:
    if row["detail"] == "save":
        message, advice = f"Devices wait for a save that blocks {SHARE} of the time", _SAVE
    advice = f"{advice} {_TRACER}" if needs_subject and not row["subject"] else advice
    message += row["where"]
    return Finding(row["run"], row["subject"], row["total"], message, advice, row["query"], **line_of(row))


def _in_tf_data(ops: pl.DataFrame, split: pl.DataFrame) -> Iterator[Finding]:
    """TensorFlow without XLA has no device on a CPU. Its wait for the next batch is an op of the host."""
    time = pl.col("self_time_ps")
    waits = ops.lazy().filter(pl.col("category").str.contains("IteratorGetNext"), core_type="HOST")
    parts = (
        waits.group_by("run").agg(time.sum(), pl.col("name").get(time.arg_max())).join(split.lazy(), on="run")
    )
    share = (time / pl.col("steady_steps") / pl.col("mean_step_time_ps")).clip(0, 1)
    for row in largest(computed(parts.with_columns(share=share))):
        message = f"Steps wait for input {SHARE} of the time, in {shorten(row['name'], 40)}"
        advice = "Give the dataset's map num_parallel_calls, cache what repeats, and end it with prefetch."
        yield Finding(
            row["run"], row["name"], row["total"], message, advice, op_times(row, [row["name"]], "host")
        )


def input_bound(waits: pl.DataFrame, split: pl.DataFrame, ops: pl.DataFrame) -> Iterator[Finding]:
    """Devices wait for the next batch."""
    for row in idle_of(waits, split, "input_bound"):
        if row["detail"] == "queue":
            advice = (
                "The thread that fills the queue is too slow: make its work faster, or share it among "
                "processes."
            )
        else:
            advice = (
                "Prepare batches ahead, on other threads or processes, and move each to the device early."
            )
        yield _finding(row, f"Devices wait for input {SHARE} of the time", advice)
    if (ops["core_type"] == "HOST").any():
        yield from _in_tf_data(ops, split)


def _changes(arguments: str | None) -> str:
    """The end of a message that names the first of the `changed_arguments`."""
    if arguments is None:
        return ""
    first, *others = arguments.split("; ")
    return f"; {shorten(first, 60) or 'no shape changed'}" + (f", and {len(others)} more" if others else "")


def _recompiled_functions(compiled: pl.DataFrame, split: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """The functions that were compiled again on each run's worst host, with their `share` of its time."""
    again = (
        compiled.filter("is_recompile")
        .group_by("run", "host", "function", maintain_order=True)
        .agg(
            pl.col("changed_arguments").drop_nulls().first(),
            first_ps=(pl.col("end_ps") - pl.col("total_ps")).min(),
            count=pl.len(),
            time=pl.col("total_ps").sum(),
        )
        .filter(pl.col("host") == pl.col("host").get(pl.col("time").arg_max()).over("run"))
        .join(split, on="run", how="left")
        .join(spans, on=["run", "host"])
    )
    # The slow first steps of a trace count as warm-up even where they recompile, so all steps share the cost.
    whole = pl.col("end_ps") - pl.min_horizontal("start_ps", pl.col("first_ps").min().over("run"))
    return again.with_columns(
        share=pl.col("time") / pl.max_horizontal(whole, pl.col("time").sum().over("run")),
        all_time=pl.col("time").sum().over("run"),
        times=pl.col("count").sum().over("run"),
    )


def recompilation(
    compiled: pl.DataFrame, split: pl.DataFrame, spans: pl.DataFrame, waits: pl.DataFrame
) -> Iterator[Finding]:
    """A function is compiled again, or the steady loop keeps compiling."""
    advice = (
        "Pad inputs to a few fixed shapes, keep dtypes and static arguments the same, "
        "and create jitted functions outside the loop."
    )
    reported = set()
    for row in (
        largest(_recompiled_functions(compiled, split, spans)) if compiled["is_recompile"].any() else ()
    ):
        reported.add(row["run"])
        how_often = "once" if row["count"] == 1 else f"{row['count']} times"
        others = f", and others {row['times'] - row['count']} times" if row["times"] > row["count"] else ""
        yield Finding(
            row["run"],
            row["function"],
            row["total"],
            f"{shorten(row['function'] or 'A function', 40)} is compiled again {how_often}{others}, "
            f"which takes {time_text(row['all_time'])}{_changes(row['changed_arguments'])}",
            advice,
            rows_of("compilations", row),
            row["all_time"] / (row["steps"] if row["mean_step_time_ps"] else 1),
        )
    for row in idle_of(waits, split, "recompilation"):
        if row["run"] not in reported and (row["steady_steps"] or 0) > 2:
            yield _finding(row, f"Devices wait for compilations {SHARE} of the time", advice)


def host_sync(waits: pl.DataFrame, split: pl.DataFrame) -> Iterator[Finding]:
    """The host waits for a result, and only then gets on with the next step."""
    for row in idle_of(waits, split, "host_sync"):
        yield _finding(
            row,
            f"Devices idle {SHARE} of the time after the host waited for a result",
            "Launch the next step before reading results back, read them less often and all at once with "
            "jax.device_get, or use them on another thread.",
        )


def _small_loops(ops: pl.DataFrame) -> Iterator[Finding]:
    loops = (
        ops.lazy()
        .filter(rule="launch_bound")
        .group_by(LOOP, maintain_order=True)
        .agg(
            pl.first("loop_file", "loop_line", "turns", "turn_ps", "is_tested"),
            "name",
            share=pl.sum("gain") + pl.first("gaps"),
        )
    )
    for row in largest(computed(loops)):
        loop = (
            f"{shorten(row['loop'], 30)}{at_line(row['loop_file'], row['loop_line'])}, has "
            f"{row['turns']:,.0f} turns of {time_text(row['turn_ps'])}"
        )
        if row["is_tested"]:
            loop += ", and its test goes to the host each turn"
            advice = (
                "Give it a fixed count, with scan or fori_loop, or do several turns per test; vmap over "
                "more problems at once."
            )
        else:
            advice = (
                "Unroll it, as with scan(..., unroll=20), so that XLA fuses across turns, or give each "
                "turn more work."
            )
        message = f"The loop {loop}; launching such small work costs {SHARE} of the time"
        yield Finding(
            row["run"],
            row["loop"],
            row["total"],
            message,
            advice,
            op_times(row, row["name"][:20]),
            None,
            None,
            row["loop_file"],
            row["loop_line"],
        )


def launch_bound(waits: pl.DataFrame, split: pl.DataFrame, ops: pl.DataFrame) -> Iterator[Finding]:
    """Devices finish their work faster than the host launches it."""
    for row in idle_of(waits, split, "launch_bound"):
        if row["detail"] == "pytree":
            message = f"Python walks the model or its state on each call, for {SHARE} of the time"
            advice = (
                "Pass jax.jit a pure function and plain arrays. With Flax NNX, call nnx.split once "
                "before the loop, and nnx.merge inside the function."
            )
        else:
            message = f"Devices wait for work to be launched {SHARE} of the time"
            advice = (
                "Launch less often: jit the whole step, scan over several steps, or use a larger batch. "
                "On a GPU, command buffers launch many kernels at once."
            )
        yield _finding(row, message, advice, needs_subject=False)
    if (ops["rule"] == "launch_bound").any():
        yield from _small_loops(ops)


def host_callback(waits: pl.DataFrame, ops: pl.DataFrame) -> Iterator[Finding]:
    """A program calls Python, and waits for it."""
    if not (ops["rule"] == "host_callback").any():
        return
    calls = ops.filter(rule="host_callback").sort("share", descending=True, maintain_order=True)
    calls = calls.group_by("run").agg(
        pl.first("framework_op", "user_file", "user_line"), pl.sum("share"), "name"
    )
    gaps = waits.filter(rule="host_callback").group_by("run").agg(gaps=pl.sum("share"))
    for row in largest(
        calls.join(gaps, on="run", how="left").with_columns(share=pl.sum_horizontal("share", "gaps"))
    ):
        subject = (row["framework_op"] or row["name"][0]).rsplit("/", 1)[-1]
        yield Finding(
            row["run"],
            subject,
            row["total"],
            f"Devices wait for a Python callback {SHARE} of the time, in {shorten(subject, 40)}"
            + at_line(row["user_file"], row["user_line"]),
            "Take the callback or jax.debug.print out of the step: return the values, and use them on "
            "the host afterwards. Or put it under lax.cond, so that it runs in few steps.",
            op_times(row, row["name"][:20]),
            **line_of(row),
        )


def _plain(rule: str, message: str, advice: str) -> Callable[..., Iterator[Finding]]:
    def find(waits: pl.DataFrame, split: pl.DataFrame) -> Iterator[Finding]:
        for row in idle_of(waits, split, rule):
            yield _finding(row, message.format(SHARE), advice, needs_subject=rule == "host_bound")

    return find


# The rules that have one message and one piece of advice.
_PLAIN = {
    "garbage_collection": (
        "Devices wait for Python's garbage collection {} of the time",
        "Call gc.freeze() after the set-up, so that a collection has little to walk. Or turn it off with "
        "gc.disable(), and collect rarely, in the same step on all hosts.",
    ),
    "host_bound": (
        "Devices wait for other work of the host {} of the time",
        "Move that work out of the loop or to another thread, or do it less often.",
    ),
    "pipeline_bubble": (
        "Devices wait for other stages of a pipeline {} of the time",
        "Use more microbatches per step, balance the stages, or give each device several smaller ones.",
    ),
    "unexplained_idle": (
        "Devices are idle {} of the time, and the trace does not say why",
        f"Capture with a host_tracer_level of 1 or more. {_TRACER}",
    ),
}
RULES: dict[str, Callable[..., Iterator[Finding]]] = {
    **{rule.__name__: rule for rule in (input_bound, recompilation, host_sync, launch_bound, host_callback)},
    **{rule: _plain(rule, *texts) for rule, texts in _PLAIN.items()},
}
