"""A profile on one screen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from xprof_frames.answers.compare import run_labels, trend
from xprof_frames.answers.costs import op_metrics, runs
from xprof_frames.answers.idle import idle
from xprof_frames.answers.idle.idle_stretches import CAUSES
from xprof_frames.answers.memory import largest_program
from xprof_frames.answers.timeline import completeness
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core import checks
from xprof_frames.core.host import Host, by_run
from xprof_frames.core.running.runner import Combined, PerShard, Plan, together
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import findings, overview
from xprof_frames.diagnosis.described import described
from xprof_frames.support.shortening import shorten_apart
from xprof_frames.support.units import (
    bytes_text,
    cell_text,
    count_text,
    printable,
    shorten,
    text_table,
    time_text,
)
from xprof_frames.tables.timeline import states

_WIDTH, _MOST_RUNS, _MOST_OPS, _MOST_FINDINGS = 100, 25, 5, 4
_PARTS = [name.removesuffix("_ps") for name in states.PARTS]
_STEP_SOURCES = {
    "steps_line": "the Steps line",
    "annotation": "host annotations",
    "module": "the pattern of programs",
    "while": "the turns of a loop",
}
_NOTABLE_SHARE, _NOTABLE_SKEW = 0.01, 0.1
_Figures = dict[str, Any]  # a row of `overview`
_Lines = Iterator[tuple[str, str]]  # the section and text of each line


class Text(str):
    """Text that shows as itself in a notebook or at the prompt."""

    def __repr__(self) -> str:
        return str(self)


def _completeness(trouble: pl.Series, untraced: int) -> str:
    more = f", and {len(trouble) - 1} more" if len(trouble) > 1 else ""
    verdict = f"INCOMPLETE: {trouble[0]}{more}" if len(trouble) else "no data is reported lost"
    return f"{verdict}; {count_text(untraced, 'device')} recorded no ops" if untraced else verdict


def _step_lines(run: _Figures) -> Iterator[str]:
    if not run["steps"]:
        yield "none found: no Steps line, no step annotation and no loop of programs"
        return
    counted = f"{run['steady_steps']} steady of {run['steps']}, from {_STEP_SOURCES[run['step_source']]}"
    notes = []
    if run["device_time_ps"] is not None:
        notes.append(f"device time {time_text(run['device_time_ps'])} with its gaps")
    if (median := run["step_time_ps"]) is None:
        yield f"too few for a step time: {counted}"
    else:
        yield f"median {time_text(median)}, p90 {time_text(run['p90_step_time_ps'])} over {counted}"
        if abs(run["mean_step_time_ps"] - median) > _NOTABLE_SKEW * median:
            notes.append(f"mean step time {time_text(run['mean_step_time_ps'])}")
    yield "; ".join([*notes, f"the figures below describe the {run['describes']}"])


def _time_lines(run: _Figures) -> _Lines:
    if run["total_time_ps"] is None:
        return
    yield "Time", ", ".join(f"{part.replace('_', ' ')} {run[f'{part}_share']:.1%}" for part in _PARTS)
    causes = sorted(((run[f"idle_{cause}_share"], cause) for cause in CAUSES), reverse=True)
    if notable := [
        f"{cause.replace('_', ' ')} {share:.0%}" for share, cause in causes if share >= _NOTABLE_SHARE
    ]:
        yield "Idle for", ", ".join(notable)
    if run["mfu"] is not None:
        peak = cell_text("peak_flops_per_s", run["peak_flops_per_s"])
        covered = f"with a cost for {run['coverage']:.0%} of the op time"
        yield "Utilization", f"MFU {run['mfu']:.1%} of a 16-bit peak of {peak}, {covered}"


def _memory_lines(run: _Figures, programs: pl.DataFrame) -> _Lines:
    if run["peak_bytes"] is None:
        return
    peak = bytes_text(run["peak_bytes"])
    parts = [f"peak {peak}"]
    if run["memory_share"] is not None:
        parts[0] += f", {run['memory_share']:.0%} of the device"
    for program in programs.iter_rows(named=True):
        name = shorten(program["module"] or "unnamed", 30)
        needed, arguments = bytes_text(program["peak_bytes"]), bytes_text(program["argument_bytes"])
        if needed == peak:
            parts.append(f"{name} has {arguments} of arguments")
        else:
            parts.append(f"largest program: {name}, {needed} with {arguments} of arguments")
    yield "Memory", "; ".join(parts)


def _top_ops(parts: pl.DataFrame) -> pl.DataFrame:
    """The largest families, each with the layer and phase that hold nearly all of its time, if one does."""
    time = pl.col("self_time_ps")

    def usual(name: str) -> pl.Expr:
        return pl.col(name).filter(pl.col(f"time_of_{name}") >= 0.9 * time.sum()).first()

    return (
        parts.with_columns(
            time.sum().over("family", name).alias(f"time_of_{name}") for name in ("layer", "phase")
        )
        .group_by("family", maintain_order=True)
        .agg(usual("layer"), usual("phase"), time.sum(), pl.col("share").sum())
        .sort(-time, "family")
        .head(_MOST_OPS)
        .with_columns(pl.col("phase").replace("other", None))
    )


def _op_lines(parts: pl.DataFrame) -> _Lines:
    if not parts.height:
        yield "Top ops", "none: the profile has no device ops and no framework ops"
        return
    parts = parts.filter(core_type=parts["core_type"][0])

    def largest(name: str, most: int) -> str:
        shares = parts.group_by(name).agg(pl.col("share").sum()).sort(-pl.col("share"), name).head(most)
        names = shorten_apart([each or "unknown" for each in shares[name]], 22)
        return ", ".join(
            f"{each} {share:.0%}"
            for each, share in zip(names, shares["share"], strict=True)
            if share >= _NOTABLE_SHARE
        )

    yield "Categories", f"{largest('category', 3)} of the op time"
    if unplaced := parts.filter("is_unplaced")["share"].sum():
        yield (
            "Categories",
            f"{unplaced:.1%} is kernels of graphs with no known instruction; see `diagnostics`",
        )
    if (parts["phase"] == "backward").any():
        yield "Phases", largest("phase", 4)
    top = _top_ops(parts)
    for line in text_table(top.select(each.name for each in top if each.count()), _WIDTH - 12).splitlines():
        yield "Top host ops" if parts["core_type"][0] == "HOST" else "Top ops", line


def _of_run(found: dict[str, pl.DataFrame]) -> _Lines:
    run = found["overview"].row(0, named=True)
    yield "Run", run["run"]
    if not run["events"] and found["filtered"].height:
        yield "Trace", "the filter leaves no events"
    elif not run["events"] and found["largest_program"].height:
        yield "Trace", "none: these are compiled programs; see peak_memory, buffers and hlo"
        yield from _memory_lines(run, found["largest_program"])
    else:
        yield from _trace_lines(run, found)
    yield from (("Findings", line) for line in _finding_lines(run, found["findings"]))


def _finding_lines(run: _Figures, found: pl.DataFrame) -> Iterator[str]:
    messages = found.filter(pl.col("rule") != "lost_data")["message"]  # The line "Trace" tells of that.
    yield from messages.head(_MOST_FINDINGS)
    if len(messages) > _MOST_FINDINGS:
        yield f"and {len(messages) - _MOST_FINDINGS} more; see `findings`"
    # Without device time, most rules had nothing to look at.
    if found.is_empty() and run["total_time_ps"] is not None:
        yield "none: no rule found anything"


def _trace_lines(run: _Figures, found: dict[str, pl.DataFrame]) -> _Lines:
    size = f"{count_text(run['devices'], 'device')} on {count_text(run['hosts'], 'host')}"
    yield "Hardware", f"{run['hardware'] or 'unknown'}: {size}, {count_text(run['events'], 'event')}"
    yield "Trace", _completeness(found["trouble"]["message"], found["untraced"].height)
    yield from (("Steps", line) for line in _step_lines(run))
    yield from _time_lines(run)
    yield from _memory_lines(run, found["largest_program"])
    yield from _op_lines(found["ops"].filter(~is_helper()))


def _listed(of_runs: pl.DataFrame) -> pl.DataFrame:
    """The runs, with a `folder` where their names do not tell the logdirs apart."""
    table = run_labels.labelled(of_runs).select(
        run_labels.FOLDER, "run", "hardware", pl.col("hosts").list.len(), "devices", "events"
    )
    return table if (table["folder"] != "").any() else table.drop("folder")


def _of_runs(table: pl.DataFrame, times: pl.DataFrame) -> _Lines:
    table = table.join(times.select("run", step_time_ps="value"), on="run", how="left", maintain_order="left")
    shown = _listed(table).with_columns(table["step_time_ps"])
    yield from (("Runs", line) for line in text_table(shown.tail(_MOST_RUNS), _WIDTH - 12).splitlines())
    count = count_text(table.height, "run")
    if table.height > _MOST_RUNS:
        count = f"these are the last {_MOST_RUNS} of {count}"
    yield "Next", f"{count}; choose one with --run NAME or filter(run=NAME)"


def unread_of(run: str, unread: pl.DataFrame) -> pl.DataFrame:
    """Charge all skipped files to a profile's only run, since any of them may have been part of it."""
    return unread.with_columns(run=pl.lit(run))


def _frame(lines: _Lines) -> pl.DataFrame:
    return pl.DataFrame(list(lines), ["section", "text"], orient="row")


def _filtered_hosts(shard: Shard) -> pl.DataFrame:
    return shard.names.filter(pl.Series([host.kept is not None for host in shard.hosts], dtype=pl.Boolean))


def plan_of_one_run(unread: pl.DataFrame) -> Plan:
    found = together(
        overview=overview.plan(unread),
        findings=findings.plan(unread),
        largest_program=largest_program.plan(),
        trouble=completeness.plan(unread),
        untraced=PerShard(idle.untraced),
        filtered=PerShard(_filtered_hosts),
        ops=described(op_metrics.plan(["family", "category", "layer", "phase", "is_unplaced"])),
    )
    return Combined(_frame, Combined(_of_run, found))


def plan(hosts: Sequence[Host], unread: pl.DataFrame) -> Plan:
    """The lines of the summary, as `section` and `text`. Several runs get one line each."""
    if len(by_run(hosts)) == 1:
        return plan_of_one_run(unread_of(hosts[0].run, unread))
    return Combined(_frame, Combined(_of_runs, runs.ANSWER.plan(), trend.plan("step_time_ps")))


def description(hosts: Sequence[Host], unread: pl.DataFrame, of_runs: pl.DataFrame) -> str:
    """The `repr` of a Profile: its runs, what is wrong with their files, and what to try next."""
    table = _listed(of_runs)
    trouble = checks.serious(replace(host, file=None) for host in hosts)
    if unread.height:
        trouble.append(f"{count_text(unread.height, 'file')} could not be read")
    lines = [f"Profile of {count_text(table.height, 'run')}", text_table(table.head(10), _WIDTH)]
    if table.height > 10:
        lines.append("…")
    lines += [f"Warning: {shorten(printable(text), _WIDTH)}" for text in trouble[:3]]
    if len(trouble) > 3:
        lines.append(f"{len(trouble) - 3} more in .diagnostics")
    first = ".trend()  .filter(run=…)  " if table.height > 1 else ""
    lines.append(f"Next: {first}.summary()  .findings()  .op_metrics()  .peek('events')  .sql('select …')")
    return "\n".join(lines)


def as_text(frame: pl.DataFrame) -> Text:
    """The lines of `plan` as a screen, with each section's name before its first line."""
    shown = frame.with_columns(
        pl.when(pl.col("section").is_first_distinct()).then("section").otherwise(pl.lit(""))
    )
    return Text(
        "\n".join(f"{section:<13}{shorten(printable(text), 2 * _WIDTH)}" for section, text in shown.rows())
    )
