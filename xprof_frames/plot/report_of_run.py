"""The report on one run. It leads from the budget and the findings to their ops and lines."""

from typing import Any

import polars as pl

from xprof_frames.answers.compare import diff, run_labels
from xprof_frames.answers.memory import largest_program, memory
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core.running.runner import PerShard, Plan, run, together
from xprof_frames.diagnosis import (
    changes,
    described,
    diagnostics,
    evidence,
    explain,
    findings,
    host_rules,
    overview,
    screen,
    summary,
)
from xprof_frames.directory import answer_named
from xprof_frames.files.locations import PathLike
from xprof_frames.plot import (
    bars,
    base,
    budget_chart,
    op_charts,
    page,
    report_path,
    run_charts,
    step_chart,
    time_charts,
)
from xprof_frames.plot.base import Chart
from xprof_frames.profile import Profile
from xprof_frames.support import units
from xprof_frames.support.cutoffs import SLOW

_TIMELINE_BINS, _MOST_TIMELINE_ROWS = 120, 16
# The plots that show a rule's finding. The first that the profile has stands beside it. Others list ops.
PLOTS_OF_RULES = {
    **{rule: ["idle"] for rule in host_rules.RULES},
    "recompilation": ["compilations", "steps"],
    "straggler": ["stragglers", "devices"],
    "exposed_collective": ["collectives", "devices"],
    "exposed_copy": ["copies", "devices"],
    "offload_wait": ["devices"],
    "memory_pressure": ["highest_peak"],
    "padding": ["padding"],
    "undonated": ["donatable"],
    "lost_data": ["timeline"],
}
_Answers = dict[str, Any]  # the results of `_plans`


def _plans(profile: Profile, unread: pl.DataFrame) -> dict[str, Plan]:
    return {
        **{
            name: evidence.named(name, unread)
            for name in ("ops", "late", "devices", "compiled", "programs", "memory")
        },
        **{
            name: answer_named(name).plan()
            for name in ("runs", "budget", "steps", "memory_timeline", "peak_memory")
        },
        **{name: described.summed_up(answer_named(name).plan()) for name in ("collectives", "copies")},
        "summary": summary.plan_of_one_run(unread),
        "overview": overview.plan(unread),
        "findings": findings.plan(unread),
        "diagnostics": diagnostics.plan(profile._shards),
        "idle": described.untraced_idle(),
        "roofline": described.summed_up(answer_named("roofline").plan(["family", "category", "activity"])),
        "timeline": answer_named("timeline").plan(bins=_TIMELINE_BINS),
        "buffers": largest_program.parts(["kind", "layer", "argument", "name", "could_donate", "user_line"]),
        "allocators": PerShard(memory.device_peaks),
    }


def _timeline(spans: pl.DataFrame, chosen: pl.DataFrame) -> Chart | None:
    """The timeline of all cores if they are few, or else of the chosen devices."""
    device = ["host", "device"]
    if not spans.height:
        return None
    if (count := spans.n_unique(device)) <= _MOST_TIMELINE_ROWS:
        return time_charts.timeline(spans)
    # Only devices that take part in the steps are chosen. If none does, the first ones stand in.
    shown = chosen if chosen.height else spans.unique(device, maintain_order=True).head(_MOST_TIMELINE_ROWS)
    spans = spans.join(shown, on=device, how="semi", nulls_equal=True, maintain_order="left")
    chart: Any = time_charts.timeline(spans)
    titled: Chart = chart.properties(title=f"Timeline of {spans.n_unique(device)} of {count:,} cores")
    return titled


def _time_charts(answers: _Answers, span: str) -> dict[str, Chart | None]:
    chosen, late = bars.telling_devices(answers["devices"], answers["late"]), answers["late"]
    is_again = pl.when("is_recompile").then(pl.lit("again")).otherwise(pl.lit("first"))
    return {
        "steps": time_charts.steps(answers["steps"]) if answers["steps"].height else None,
        "devices": bars.device_times(chosen, answers["devices"].height, span),
        "timeline": _timeline(answers["timeline"], chosen),
        "idle": bars.idle_causes(answers["idle"], span),
        "compilations": bars.bars(
            answers["compiled"], "Compile time, summed over hosts", "function", "duration_ps", is_again
        ),
        "collectives": bars.transfers(answers["collectives"], "Collectives", "kind", span),
        "copies": bars.transfers(answers["copies"], "Copies", "direction", span),
        "stragglers": bars.bars(
            late,
            f"Time by which a device came last in the {span}",
            base.device_label(late),
            "total_late_ps",
            "verdict",
        ),
    }


def _op_charts(answers: _Answers, span: str) -> dict[str, Chart | None]:
    if not (ops := answers["ops"]).height:
        return {}
    time = pl.col("self_time_ps")
    ops = ops.with_columns(time.cast(pl.Int64), share=time / time.sum())
    rated = answers["roofline"].filter(~is_helper(), pl.col("intensity") > 0, pl.col("flops_per_s") > 0)
    return {
        "layers": bars.layers(ops, span),
        "categories": bars.bars(ops, f"Share of op time in the {span}, by category", "category", "share"),
        "roofline": op_charts.roofline(rated) if rated.height else None,
    }


def _memory_charts(answers: _Answers) -> dict[str, Chart | None]:
    buffers = answers["buffers"]
    usage = answers["memory_timeline"].join(
        answers["programs"], on=["host", "program_id", "memory_space"], how="semi", maintain_order="left"
    )
    name, where = pl.coalesce("argument", "name"), pl.coalesce("argument", "layer", "name")
    charts = {
        "schedule": time_charts.memory(usage) if usage.height > 1 else None,
        "buffers": bars.bars(
            buffers, "The largest program's peak, by argument or layer", where, "peak_bytes", "kind"
        ),
        "allocators": bars.allocators(answers["allocators"]),
        "padding": bars.bars(buffers, "Padding at the peak", name, "padding_bytes"),
        "donatable": bars.bars(
            buffers.filter("could_donate"), "Arguments that could be donated", name, "peak_bytes"
        ),
    }
    return charts | {
        "highest_peak": charts["allocators" if answers["memory"]["allocator"].count() else "buffers"]
    }


class _Pictures:
    """Charts by name, each drawn once and only if it is shown."""

    def __init__(self, charts: dict[str, Chart | None]) -> None:
        self._charts = charts
        self._drawn: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._drawn:
            self._drawn[name] = page.picture(self._charts.get(name))
        return self._drawn[name]


def _findings(
    answers: _Answers, plots: _Pictures, shown: pl.DataFrame, places: pl.DataFrame, span_ps: float
) -> list[str]:
    cards = []
    for row in answers["findings"].iter_rows(named=True):
        ops, line = report_path.op_links(row["rule"], shown, span_ps), report_path.line_link(row, places)
        names = () if ops and row["rule"] in host_rules.RULES else PLOTS_OF_RULES.get(row["rule"], ())
        plot = next((plots[name] for name in names if plots[name]), "")
        cards.append(
            page.finding(row, plot, row["message"], f"<p>Its line: {line}</p>{ops}" if line else ops)
        )
    return cards or [page.note("No rule found anything.")]


def _steps(profile: Profile, answers: _Answers) -> dict[str, list[str]]:
    """The step of median length, and the longest if it stands out in a run that waits for its host."""
    steps = answers["steps"].drop_nulls("period_ps").join(answers["devices"], on=described.DEVICE, how="semi")
    steady = steps.filter("is_steady").sort("period_ps", "host", "device", "step")
    if not steady.height:
        return {}
    # The others only wait for a straggler, so its own step tells more.
    late = steady.join(answers["late"].filter("is_straggler").head(1), on=described.DEVICE, how="semi")
    own = late if late.height else steady
    chosen = {"A typical step": own.row(own.height // 2, named=True)}
    # A step that compiles counts as warm-up if it comes first.
    rules = set(answers["findings"]["rule"]) & set(host_rules.RULES)
    longest = (steps if "recompilation" in rules else steady).sort("period_ps", "idle_ps").row(-1, named=True)
    if rules and longest["period_ps"] > SLOW * chosen["A typical step"]["period_ps"]:
        chosen["A slow step"] = longest
    return {title: [page.picture(step_chart.step_timeline(profile, step))] for title, step in chosen.items()}


def _folded(answers: _Answers, plots: _Pictures, unread: pl.DataFrame) -> dict[str, list[str]]:
    """What a finding's card does not show, for those who look for more."""
    return {
        "Steps": [plots["steps"]],
        "Devices": [plots["devices"], plots["timeline"]],
        "Idle time": [plots["idle"]],
        "Layers and phases": [plots["layers"], plots["categories"], plots["roofline"]],
        "Communication": [
            plots["collectives"],
            page.table(
                answers["collectives"],
                "name kind payload_bytes group_size mean_time_ps exposed_time_ps bus_bytes_per_s",
            ),
            plots["copies"],
            page.table(answers["late"], "device verdict compared times_last mean_late_ps total_late_ps", 5),
        ],
        "Memory": [
            plots["schedule"],
            plots["buffers"],
            plots["allocators"],
            page.table(
                answers["peak_memory"],
                "module program_id memory_space peak_bytes argument_bytes output_bytes temporary_bytes ran",
                5,
            ),
        ],
        "Diagnostics": [
            page.table(pl.concat([answers["diagnostics"], unread]), "severity kind count message")
        ],
    }


def _title(name: str, figures: dict[str, Any]) -> str:
    if not figures["events"]:
        peak = figures["peak_bytes"]
        return f"{name}: no trace" + (f", {units.bytes_text(peak)} of memory at the peak" if peak else "")
    if not figures["devices"]:
        return f"{name}: host events only"
    hardware = f"{units.count_text(figures['devices'], 'device')} ({figures['hardware'] or 'unknown'})"
    if figures["step_time_ps"] is not None:
        return f"{name}: {units.time_text(figures['step_time_ps'])} per step on {hardware}"
    if figures["total_time_ps"] is not None:
        return f"{name}: {units.time_text(figures['total_time_ps'])} on {hardware}"
    return f"{name}: {hardware}"


def _against(baseline: Profile, answers: _Answers) -> tuple[str, dict[str, list[str]]]:
    """The run's title, and the section on its diff."""
    before = run(
        baseline._shards,
        together(side=baseline._side_of_diff(), samples=diff.plan(), runs=answer_named("runs").plan()),
    )
    titles, parts = run_labels.titles(pl.concat([answers["runs"], before["runs"]])), []
    for body in changes.explained(before["side"], answers["side"]).values():
        if isinstance(body, pl.DataFrame):
            parts.append(page.table(body, " ".join(body.columns)))
        else:
            parts += [f"<p>{page.text(each)}</p>" for each in body]
    old, now = ((each["runs"]["run"][0], each["samples"]) for each in (before, answers))
    chart = page.picture(run_charts.diff(diff.diff(old, now)))
    return titles[0], {
        f"Against {titles[1]}": [*parts, f"<details><summary>By op</summary>{chart}</details>"]
    }


def report(profile: Profile, baseline: Profile | None, source_root: PathLike | None) -> str:
    name, unread = profile._one_run("a report against a baseline"), profile._history.unread
    plans = _plans(profile, summary.unread_of(name, unread))
    compared = {"side": profile._side_of_diff(), "samples": diff.plan()} if baseline else {}
    answers = run(profile._shards, together(**plans, **compared))
    figures = answers["overview"].row(0, named=True)
    span, span_ps = figures["describes"], figures["mean_step_time_ps"] or figures["total_time_ps"] or 0
    plots = _Pictures(_time_charts(answers, span) | _op_charts(answers, span) | _memory_charts(answers))
    shown = report_path.shown_ops(answers["ops"], answers["findings"])
    named = pl.concat(each["user_file", "user_line"] for each in (shown, answers["findings"]))
    places = report_path.lines(answers["ops"], answers["buffers"], named)
    answers["hlo"] = run(profile._shards.narrowed(profile._hosts[:1]), explain.instructions(shown))
    title, against = _against(baseline, answers) if baseline else (run_labels.titles(answers["runs"])[0], {})
    lines = answers["summary"].filter(~pl.col("section").is_in(["Findings", "Budget"]))
    sections = {
        "Budget": [page.picture(budget_chart.budget(answers["budget"])) if answers["budget"].height else ""],
        "Findings": _findings(answers, plots, shown, places, span_ps),
        **against,
        **_steps(profile, answers),
        "Ops": report_path.explained_ops(shown, places, answers, figures),
        "Source": report_path.source(places, span_ps, source_root),
        "Summary": [page.block(screen.as_text(lines))],
    }
    folded = _folded(answers, plots, unread)
    return page.page(_title(title, figures), sections | folded, folded)
