"""A profile on one screen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import polars as pl

from xprof_frames.answers.compare import run_labels, trend
from xprof_frames.answers.costs import runs
from xprof_frames.answers.idle import idle, overhead
from xprof_frames.answers.idle.idle_stretches import CAUSES
from xprof_frames.answers.memory import largest_program
from xprof_frames.answers.timeline import completeness, step_kinds
from xprof_frames.core import checks
from xprof_frames.core.host import Host, by_run
from xprof_frames.core.running.runner import Combined, PerShard, Plan, together
from xprof_frames.diagnosis import budget, described, findings, overview, screen, waiting
from xprof_frames.diagnosis.evidence import at_line
from xprof_frames.diagnosis.screen import WIDTH, Lines
from xprof_frames.support import markdown
from xprof_frames.support.cutoffs import NEARLY_ALL, NOTABLE, SKEWED
from xprof_frames.support.errors import UsageError, expect
from xprof_frames.support.frames import computed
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

_MOST_RUNS, _MOST_OPS, _MOST_FINDINGS, _MOST_KINDS, _OPPORTUNITIES = 25, 4, 4, 4, 3
_TOGETHER_S = 30  # The hosts of one job start their captures within so many seconds.
_PARTS = [name.removesuffix("_ps") for name in states.PARTS]
_STEP_SOURCES = {
    "steps_line": "the Steps line",
    "annotation": "host annotations",
    "module": "the pattern of programs",
    "while": "the turns of a loop",
}
_FAR_FROM_FULL = 100  # times the batch
_Figures = dict[str, Any]  # a row of `overview`


def _completeness(trouble: pl.Series, untraced: int) -> str:
    more = f", and {len(trouble) - 1} more" if len(trouble) > 1 else ""
    verdict = f"INCOMPLETE: {trouble[0]}{more}" if len(trouble) else "no data is reported lost"
    return f"{verdict}; {count_text(untraced, 'device')} recorded no ops" if untraced else verdict


def _step_lines(run: _Figures, tokens: float | None) -> Iterator[str]:
    if not run["steps"]:
        yield "none found: no pattern of programs repeats; wrap each step in jax.profiler.StepTraceAnnotation"
        return
    counted = f"{run['steady_steps']} steady of {run['steps']}, from {_STEP_SOURCES[run['step_source']]}"
    notes = []
    if run["device_time_ps"] is not None:
        notes.append(f"device time {time_text(run['device_time_ps'])} with its gaps")
    if (median := run["step_time_ps"]) is None:
        yield f"too few for a step time: {counted}"
    else:
        yield f"median {time_text(median)}, p90 {time_text(run['p90_step_time_ps'])} over {counted}"
        if abs(run["mean_step_time_ps"] - median) > SKEWED * median:
            notes.append(f"mean step time {time_text(run['mean_step_time_ps'])}")
        if tokens:
            notes.insert(0, f"{tokens * 1e12 / run['mean_step_time_ps']:,.0f} tokens per second")
    yield "; ".join([*notes, f"the figures below describe the {run['describes']}"])


def _kind_lines(kinds: pl.DataFrame) -> Lines:
    if kinds.height > 1:
        shown = kinds.head(_MOST_KINDS).select("kind", "steps", "median_ps", "p99_ps", "share")
        yield from (("Kinds", line) for line in text_table(shown, WIDTH - 12).splitlines())
    if kinds.height > _MOST_KINDS:
        yield "Kinds", f"and {kinds.height - _MOST_KINDS} more; see `step_kinds`"


def _time_lines(run: _Figures) -> Lines:
    if run["total_time_ps"] is None:
        return
    yield "Time", ", ".join(f"{part.replace('_', ' ')} {run[f'{part}_share']:.1%}" for part in _PARTS)
    causes = sorted(((run[f"idle_{cause}_share"], cause) for cause in CAUSES), reverse=True)
    if notable := [f"{cause.replace('_', ' ')} {share:.0%}" for share, cause in causes if share >= NOTABLE]:
        yield "Idle for", ", ".join(notable)
    if run["mfu"] is not None:
        peak = cell_text("peak_flops_per_s", run["peak_flops_per_s"])
        covered = f"with a cost for {run['coverage']:.0%} of the op time"
        bandwidth = run["bandwidth_share"] or 0
        first = f"{bandwidth:.0%} of the memory's bandwidth; " if bandwidth > 2 * run["mfu"] else ""
        yield "Utilization", f"{first}MFU {run['mfu']:.1%} of a 16-bit peak of {peak}, {covered}"
    if (traced := run["profiler_share"] or 1) < 1:
        yield "Profiler", f"{overhead.slowdown(traced)}; the findings leave that time out"


def _budget_lines(parts: pl.DataFrame) -> Lines:
    """The budget, and its largest parts that are no work of the model, each at one line or family."""
    time, share = pl.col("time_ps"), pl.col("share")
    if not (parts["part"] == "model_flops").any():  # It would only repeat the lines on the time.
        return
    sums = (
        parts.group_by("part").agg(time.sum(), share.sum()).filter(share >= 2 * NOTABLE).sort(-time, "part")
    )
    texts = [f"{label} {time_text(each)}" for label, each in sums.select(budget.LABEL, time).rows()]
    yield from (("Budget", ", ".join(texts[first : first + 3])) for first in range(0, min(len(texts), 6), 3))
    family = pl.when(pl.col("user_file").is_null()).then("family")
    places = (
        parts.lazy()
        .filter(~pl.col("part").is_in(["model_flops", "idle_profiler", "unknown_cost"]))
        .group_by("part", "user_file", "user_line", family, maintain_order=True)
        .agg(time.sum())
        .sort(-time, maintain_order=True)
        .select(time, budget.LABEL, "user_file", "user_line", "family")
    )
    for each, label, file, line, name in computed(places.head(_OPPORTUNITIES)).rows():
        where = at_line(file, line) or (f", in {shorten(name, 50)}" if name else "")
        yield "Opportunity", f"{time_text(each):>8}  {label}{where}"


def _memory_lines(run: _Figures, programs: pl.DataFrame, ops: pl.DataFrame) -> Lines:
    if run["peak_bytes"] is None:
        return
    peak = bytes_text(run["peak_bytes"])
    parts = [f"peak {peak}"]
    if run["memory_share"] is not None:
        parts[0] += f", {run['memory_share']:.0%} of the device"
    for program in programs.iter_rows(named=True):
        name = shorten(program["module"] or "unnamed", 30)
        needed, given = bytes_text(program["peak_bytes"]), program["argument_bytes"]
        arguments = f"{bytes_text(given)} of arguments" if given else "no arguments on the device"
        if needed == peak:
            parts.append(f"{name} has {arguments}")
        else:
            parts.append(f"largest program: {name}, {needed} with {arguments}")
        # The first dimension of a side program's argument is no batch, and a far limit is not worth a word.
        times = ops["self_time_ps"]
        is_main = times.filter(ops["program_id"] == program["program_id"]).sum() >= times.sum() / 10
        if is_main and given and program["batch_bytes"] and run["memory_share"]:
            factor = 1 + run["peak_bytes"] * (1 / run["memory_share"] - 1) / program["batch_bytes"]
            if factor < _FAR_FROM_FULL:
                parts.append(f"{max(factor, 0):.1f} times the batch would fill the device")
    yield "Memory", "; ".join(parts)


def _top_ops(ops: pl.LazyFrame) -> pl.LazyFrame:
    """The largest families, each with the layer and phase that hold nearly all of its time, if one does."""
    share = pl.col("share")

    def usual(name: str) -> pl.Expr:
        return pl.col(name).filter(pl.col(f"share_of_{name}") >= NEARLY_ALL * share.sum()).first()

    return (
        ops.with_columns(
            share.sum().over("family", name).alias(f"share_of_{name}") for name in ("layer", "phase")
        )
        .group_by("family", maintain_order=True)
        .agg(pl.sum("time_ps"), share.sum(), usual("layer"), usual("phase"))
        .sort(-share.round(12), "family")
        .head(_MOST_OPS)
        .select("time_ps", "share", "family", "layer", pl.col("phase").replace("other", None))
    )


def _op_lines(ops: pl.DataFrame, devices: pl.DataFrame) -> Lines:
    if not ops.height:
        yield "Top ops", "none: the profile has no device ops and no framework ops"
        return
    time, steps = pl.col("self_time_ps"), devices["steps"].sum()
    core_type = ops["core_type"][ops["self_time_ps"].arg_max() or 0]
    own = (
        ops.lazy()
        .filter(core_type=core_type)
        .with_columns(share=(time / time.sum()).fill_nan(0), time_ps=time / (steps or 1))
    )
    sums = (
        own.group_by(name).agg(pl.sum("share")).sort(-pl.col("share").round(12), name)
        for name in ("category", "phase", "is_unplaced")
    )
    top, categories, phases, placed = pl.collect_all([_top_ops(own), *sums], engine="in-memory")

    def listed(shares: pl.DataFrame) -> str:
        names = shorten_apart([each or "unknown" for each in shares[:, 0]], 22)
        pairs = zip(names, shares["share"], strict=True)
        return ", ".join(f"{each} {share:.0%}" for each, share in pairs if share >= NOTABLE)

    yield "Categories", f"{listed(categories.head(3))} of the op time"
    if unplaced := dict(placed.rows()).get(True):
        yield (
            "Categories",
            f"{unplaced:.1%} is kernels of graphs with no known instruction; see `diagnostics`",
        )
    if "backward" in phases["phase"]:
        yield "Phases", listed(phases)
    top = top.rename({"time_ps": "per step_ps" if steps else "self_time_ps"})
    for line in text_table(top[[each.name for each in top if each.count()]], WIDTH - 12).splitlines():
        yield "Top host ops" if core_type == "HOST" else "Top ops", line


def _of_run(answers: dict[str, pl.DataFrame], tokens: float | None) -> Lines:
    run = answers["overview"].row(0, named=True)
    yield "Run", run["run"]
    if not run["events"] and answers["filtered"].height:
        yield "Trace", "the filter leaves no events"
    elif not run["events"] and answers["largest_program"].height:
        yield "Trace", "none: these are compiled programs; see peak_memory, buffers and hlo"
        yield from _memory_lines(run, answers["largest_program"], answers["ops"])
    else:
        yield from _trace_lines(run, answers, tokens)
    yield from (("Findings", line) for line in _finding_lines(run, answers["findings"]))


def _finding_lines(run: _Figures, diagnosed: pl.DataFrame) -> Iterator[str]:
    messages = diagnosed.filter(pl.col("rule") != "lost_data")["message"]  # The line "Trace" tells of that.
    yield from messages.head(_MOST_FINDINGS)
    if len(messages) > _MOST_FINDINGS:
        yield f"and {len(messages) - _MOST_FINDINGS} more; see `findings`"
    # Without device time, most rules had nothing to look at.
    if diagnosed.is_empty() and run["total_time_ps"] is not None:
        yield "none: no rule found anything"


def _trace_lines(run: _Figures, answers: dict[str, pl.DataFrame], tokens: float | None) -> Lines:
    size = f"{count_text(run['devices'], 'device')} on {count_text(run['hosts'], 'host')}"
    yield "Hardware", f"{run['hardware'] or 'unknown'}: {size}, {count_text(run['events'], 'event')}"
    yield "Trace", _completeness(answers["trouble"]["message"], answers["untraced"].height)
    yield from (("Steps", line) for line in _step_lines(run, tokens))
    yield from _kind_lines(answers["kinds"])
    yield from _time_lines(run)
    yield from _budget_lines(answers["budget"])
    yield from _memory_lines(run, answers["largest_program"], answers["ops"])
    yield from _op_lines(answers["ops"], answers["devices"])


def _listed(of_runs: pl.DataFrame) -> pl.DataFrame:
    """The runs, with a `folder` where their names do not tell the logdirs apart."""
    table = run_labels.labelled(of_runs).select(
        run_labels.FOLDER, "run", "hardware", pl.col("hosts").list.len(), "devices", "events"
    )
    return table if (table["folder"] != "").any() else table.drop("folder")


def _of_runs(table: pl.DataFrame, times: pl.DataFrame) -> Lines:
    table = table.join(times.select("run", step_time_ps="value"), on="run", how="left", maintain_order="left")
    shown = _listed(table).with_columns(table["step_time_ps"])
    yield from (("Runs", line) for line in text_table(shown.tail(_MOST_RUNS), WIDTH - 12).splitlines())
    count = count_text(table.height, "run")
    if table.height > _MOST_RUNS:
        count = f"these are the last {_MOST_RUNS} of {count}"
    yield "Next", f"{count}; choose one with --run NAME or filter(run=NAME)"
    apart = pl.col("start_time").sort().diff().min().dt.total_seconds()
    hosts = pl.col("hosts").list.explode()
    if table.select((apart <= _TOGETHER_S) & (hosts.n_unique() == hosts.len())).item():
        yield (
            "Next",
            "these began together on different hosts; if they are one job, read them with as_run or --as-run",
        )


def unread_of(run: str, unread: pl.DataFrame) -> pl.DataFrame:
    """Charge all skipped files to a profile's only run, since any of them may have been part of it."""
    return unread.with_columns(run=pl.lit(run))


def plan_of_one_run(unread: pl.DataFrame, tokens: float | None = None) -> Plan:
    answers = together(
        overview=overview.plan(unread),
        findings=findings.plan(unread),
        largest_program=largest_program.plan(),
        trouble=completeness.plan(unread),
        untraced=PerShard(idle.untraced),
        filtered=PerShard(waiting.filtered_hosts),
        ops=described.op_shares(),
        devices=described.devices(),
        kinds=step_kinds.plan(),
        budget=budget.plan(["user_line", "family"]),
    )
    return Combined(screen.frame, Combined(_of_run, answers, tokens))


def plan(hosts: Sequence[Host], unread: pl.DataFrame, tokens: float | None = None) -> Plan:
    """The lines of the summary, as `section` and `text`. Several runs get one line each."""
    expect("tokens_per_step", tokens, Real | None, "a number")
    if tokens is not None and not 0 < tokens < math.inf:
        raise UsageError("tokens_per_step must be above 0")
    if len(by_run(hosts)) == 1:
        return plan_of_one_run(unread_of(hosts[0].run, unread), tokens)
    return Combined(screen.frame, Combined(_of_runs, runs.ANSWER.plan(), trend.plan("step_time_ps")))


def _as_markdown(lines: pl.DataFrame, parts: pl.DataFrame | None, diagnosed: pl.DataFrame | None) -> str:
    if parts is None or diagnosed is None:
        return markdown.fenced(screen.as_text(lines).split("\n")) + "\n"
    figures = lines.filter(
        pl.col("section").is_in(["Hardware", "Trace", "Steps", "Time", "Utilization", "Profiler", "Memory"])
    )
    sections: markdown.Sections = {
        "Summary": figures.group_by("section", maintain_order=True)
        .agg(pl.col("text").str.join("; "))
        .select(pl.format("{}: {}", "section", "text"))
        .to_series()
        .to_list(),
        "Findings": [
            f"{message}. {advice}"
            for message, advice in diagnosed.head(_MOST_FINDINGS)["message", "advice"].rows()
        ],
        "Budget": parts.filter(pl.col("share") >= NOTABLE).select(budget.LABEL, "time_ps", "share"),
        "Opportunities": lines.filter(section="Opportunity")["text"].to_list(),
    }
    kinds = lines.filter(section="Kinds")["text"].to_list()
    return markdown.page(sections) + (f"\n{markdown.fenced(kinds)}\n" if kinds else "")


def markdown_plan(hosts: Sequence[Host], unread: pl.DataFrame, tokens: float | None) -> Plan:
    """The summary as a comment for a pull request."""
    if len(by_run(hosts)) != 1:
        return Combined(_as_markdown, plan(hosts, unread, tokens), None, None)
    return Combined(
        _as_markdown,
        plan(hosts, unread, tokens),
        budget.plan(),
        findings.plan(unread_of(hosts[0].run, unread)),
    )


def description(hosts: Sequence[Host], unread: pl.DataFrame, of_runs: pl.DataFrame) -> str:
    """The `repr` of a Profile: its runs, what is wrong with their files, and what to try next."""
    table = _listed(of_runs)
    trouble = checks.serious(replace(host, file=None) for host in hosts)
    if unread.height:
        trouble.append(f"{count_text(unread.height, 'file')} could not be read")
    lines = [f"Profile of {count_text(table.height, 'run')}", text_table(table.head(10), WIDTH)]
    if table.height > 10:
        lines.append("…")
    lines += [f"Warning: {shorten(printable(text), WIDTH)}" for text in trouble[:3]]
    if len(trouble) > 3:
        lines.append(f"{len(trouble) - 3} more in .diagnostics")
    first = ".trend()  .filter(run=…)  " if table.height > 1 else ""
    lines.append(f"Next: {first}.summary()  .findings()  .op_metrics()  .peek('events')  .sql('select …')")
    return "\n".join(lines)
