"""Rules about devices that wait for their host."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from xprof_frames.diagnosis.described import shares
from xprof_frames.diagnosis.evidence import (
    LEAST_SHARE,
    Evidence,
    Finding,
    Row,
    largest,
    led_by,
    literal,
    rows_of,
)
from xprof_frames.support.units import shorten, time_text

_USUAL_HOST_PS = 10**9  # what the host of a healthy loop may take per step
_MOST_USUAL_SHARE = 0.45  # the limit on that, as a part of a short step
_NEARLY_ALL = 0.9
# A step may hold gaps between its programs, so its device time can be more than it was busy.
_USUAL_BUSY = pl.min_horizontal("device_time_ps", (1 - pl.col("idle_share")) * pl.col("mean_step_time_ps"))
_TRACER = (
    "Wrap the parts of the loop in jax.profiler.TraceAnnotation, or turn on the Python tracer, to name it."
)


def late_hosts(found: Evidence) -> pl.DataFrame:
    """The hosts with a straggler, in the runs that also have a host without one."""
    late = found.stragglers.filter("is_straggler").select("run", "host").unique()
    others = found.devices.join(late, on=["run", "host"], how="anti")
    return late.join(others, on="run", how="semi")


def _idle(found: Evidence, *causes: str) -> Iterator[Row]:
    """A row for each run that is idle for these causes more than a healthy loop is.

    It has the largest `subject`, the `total` share, a `query`, and `where`, which ends the message.
    Late hosts are left to the rule `straggler`.
    """
    late = late_hosts(found)
    idle, devices = (each.join(late, on=["run", "host"], how="anti") for each in (found.idle, found.devices))
    parts = shares(idle.filter(pl.col("cause").is_in(causes)), devices, ["subject"])
    parts = parts.join(
        found.split.select(
            "run", "mean_step_time_ps", "total_time_ps", usual_wait_ps=pl.col("step_time_ps") - _USUAL_BUSY
        ),
        on="run",
    )
    usual = _USUAL_HOST_PS / pl.coalesce("mean_step_time_ps", "total_time_ps")
    for row in largest(parts, LEAST_SHARE + usual.clip(0, _MOST_USUAL_SHARE)):
        row["query"] = rows_of("idle_causes", row, f"cause in ({', '.join(map(literal, causes))})")
        yield row | {"where": _where(row)}


def _where(row: Row) -> str:
    is_nearly_all = row["subject"] and row["share"] >= _NEARLY_ALL * row["total"]
    where = f", in {shorten(row['subject'], 40)}" if is_nearly_all else led_by(row["subject"])
    # A wait for which the median step has no room happens in fewer than half of the steps.
    usual_wait = row["usual_wait_ps"]
    is_rare = usual_wait is not None and 2 * usual_wait < row["total"] * row["mean_step_time_ps"]
    return f"{where}; only in some steps" if is_rare else where


def _finding(row: Row, message: str, advice: str) -> Finding:
    advice = advice if row["subject"] else f"{advice} {_TRACER}"
    return Finding(row["run"], row["subject"], row["total"], message + row["where"], advice, row["query"])


def input_bound(found: Evidence) -> Iterator[Finding]:
    """Devices wait for the next batch."""
    for row in _idle(found, "input"):
        yield _finding(
            row,
            f"Devices wait for input {row['total']:.0%} of the time",
            "Prepare batches ahead, on other threads or processes, and move each to the device early.",
        )


def _changes(arguments: str | None) -> str:
    """The end of a message that names the first of the `changed_arguments`."""
    if arguments is None:
        return ""
    first, *others = arguments.split("; ")
    return f"; {shorten(first, 60) or 'no shape changed'}" + (f", and {len(others)} more" if others else "")


def _recompiled_functions(found: Evidence) -> pl.DataFrame:
    """The functions that were compiled again on each run's worst host, with their `share` of its time."""
    again = (
        found.compilations.filter("is_recompile")
        .group_by("run", "host", "function", maintain_order=True)
        .agg(
            pl.col("changed_arguments").drop_nulls().first(),
            first_ps=(pl.col("end_ps") - pl.col("total_ps")).min(),
            count=pl.len(),
            time=pl.col("total_ps").sum(),
        )
        .filter(pl.col("host") == pl.col("host").get(pl.col("time").arg_max()).over("run"))
        .join(found.split, on="run", how="left")
        .join(found.hosts, on=["run", "host"])
    )
    # The slow first steps of a trace count as warm-up even where they recompile, so all steps share the cost.
    whole = pl.col("end_ps") - pl.min_horizontal("start_ps", pl.col("first_ps").min().over("run"))
    return again.with_columns(
        share=pl.col("time") / pl.max_horizontal(whole, pl.col("time").sum().over("run")),
        all_time=pl.col("time").sum().over("run"),
        times=pl.col("count").sum().over("run"),
    )


def recompilation(found: Evidence) -> Iterator[Finding]:
    """A function is compiled again, or the steady loop keeps compiling."""
    advice = (
        "Pad inputs to a few fixed shapes, keep dtypes and static arguments the same, "
        "and create jitted functions outside the loop."
    )
    reported = set()
    for row in largest(_recompiled_functions(found)):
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
    looping = set(found.split.filter(pl.col("steady_steps") > 2)["run"]) - reported
    for row in _idle(found, "compile"):
        if row["run"] in looping:
            yield _finding(row, f"Devices wait for compilations {row['total']:.0%} of the time", advice)


def host_sync(found: Evidence) -> Iterator[Finding]:
    """The host waits for a result, and only then gets on with the next step."""
    for row in _idle(found, "sync"):
        row["query"] = rows_of("idle_causes", row, "cause in ('sync', 'host')")
        yield _finding(
            row,
            f"Devices idle {row['total']:.0%} of the time after the host waited for a result",
            "Launch the next step before reading results back, read them less often, "
            "or use them on another thread.",
        )


def launch_bound(found: Evidence) -> Iterator[Finding]:
    """Devices finish their work faster than the host launches it."""
    # Within a program on a GPU, the host launches each kernel.
    is_launch = (pl.col("cause") == "in_program") & pl.col("device").str.starts_with("GPU")
    idle = found.idle.with_columns(cause=pl.when(is_launch).then(pl.lit("dispatch")).otherwise("cause"))
    for row in _idle(replace(found, idle=idle), "dispatch"):
        yield Finding(
            row["run"],
            row["subject"],
            row["total"],
            f"Devices wait for work to be launched {row['total']:.0%} of the time{row['where']}",
            "Launch less often: jit the whole step, scan over several steps, or use a larger batch. "
            "On a GPU, command buffers launch many kernels at once.",
            rows_of("idle_causes", row, "cause in ('dispatch', 'in_program')"),
        )


def host_bound(found: Evidence) -> Iterator[Finding]:
    """Devices wait for other work of the host."""
    for row in _idle(found, "host"):
        yield _finding(
            row,
            f"Devices wait for other work of the host {row['total']:.0%} of the time",
            "Move that work out of the loop or to another thread, or do it less often.",
        )


def unexplained_idle(found: Evidence) -> Iterator[Finding]:
    """Devices are idle, and the trace does not say why."""
    for row in _idle(found, "unknown"):
        yield Finding(
            row["run"],
            None,
            row["total"],
            f"Devices are idle {row['total']:.0%} of the time, and the trace does not say why",
            f"Capture with a host_tracer_level of 1 or more. {_TRACER}",
            row["query"],
        )
