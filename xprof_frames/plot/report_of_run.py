"""The report on one run: its findings, and then where its time and memory go."""

import html
from typing import Any

import polars as pl

from xprof_frames.answers.compare import diff, run_labels
from xprof_frames.answers.costs import op_metrics
from xprof_frames.answers.memory import largest_program, memory
from xprof_frames.answers.timeline import diagnostics
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core.running.runner import PerShard, Plan, run, together
from xprof_frames.diagnosis import evidence, findings, overview, summary
from xprof_frames.diagnosis.described import described
from xprof_frames.diagnosis.op_rules import CHANGES_LAYOUT
from xprof_frames.directory import answer_named
from xprof_frames.plot import bars, base, op_charts, page, run_charts, time_charts
from xprof_frames.plot.base import Chart
from xprof_frames.profile import Profile
from xprof_frames.support import units

_TIMELINE_BINS, _MOST_TIMELINE_ROWS = 120, 16
# The plots that show each rule's finding. The first that the profile has stands beside it.
PLOTS_OF_RULES = {
    "input_bound": ["idle"],
    "recompilation": ["compilations", "steps"],
    "host_sync": ["idle"],
    "launch_bound": ["idle"],
    "host_bound": ["idle"],
    "unexplained_idle": ["idle"],
    "straggler": ["stragglers", "devices"],
    "exposed_collective": ["collectives", "devices"],
    "exposed_copy": ["copies", "devices"],
    "offload_wait": ["devices"],
    "recompute": ["layers"],
    "layout_copies": ["layouts"],
    "wide_matmul": ["dtypes"],
    "low_utilization": ["roofline", "categories"],
    "memory_pressure": ["highest_peak"],
    "padding": ["padding"],
    "undonated": ["donatable"],
    "lost_data": ["timeline"],
}
_Found = dict[str, Any]  # the results of `_plans`


def _plans(profile: Profile, unread: pl.DataFrame) -> dict[str, Plan]:
    return {
        "summary": summary.plan_of_one_run(unread),
        "overview": overview.plan(unread),
        "findings": findings.plan(unread),
        "evidence": evidence.plan(unread),
        "diagnostics": diagnostics.plan(profile._shards),
        "ops": described(op_metrics.plan("op")),
        "layers": described(op_metrics.plan(["family", "category", "layer", "phase"])),
        "timeline": answer_named("timeline").plan(bins=_TIMELINE_BINS),
        "buffers": largest_program.parts(["kind", "layer", "argument", "name", "could_donate"]),
        "allocators": PerShard(memory.device_peaks),
        **{name: answer_named(name).plan() for name in ("runs", "steps", "memory_timeline", "peak_memory")},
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


def _time_charts(found: _Found, span: str) -> dict[str, Chart | None]:
    facts: evidence.Evidence = found["evidence"]
    chosen, late = bars.telling_devices(facts.devices, facts.stragglers), facts.stragglers
    is_again = pl.when("is_recompile").then(pl.lit("again")).otherwise(pl.lit("first"))
    return {
        "steps": time_charts.steps(found["steps"]) if found["steps"].height else None,
        "devices": bars.device_times(chosen, facts.devices.height, span),
        "timeline": _timeline(found["timeline"], chosen),
        "idle": bars.idle_causes(facts.idle, facts.devices, span),
        "compilations": bars.bars(
            facts.compilations, "Compile time, summed over hosts", "function", "duration_ps", is_again
        ),
        "collectives": bars.transfers(facts.collectives, "Collectives", "kind", span),
        "copies": bars.transfers(facts.copies, "Copies", "direction", span),
        "stragglers": bars.bars(
            late,
            f"Time by which a device came last in the {span}",
            base.device_label(late),
            "total_late_ps",
            "verdict",
        ),
    }


def _op_charts(found: _Found, span: str) -> dict[str, Chart | None]:
    facts: evidence.Evidence = found["evidence"]
    if not (ops := found["layers"].filter(~is_helper())).height:
        return {}
    ops = ops.filter(core_type=ops["core_type"][0])
    has_rates = facts.roofline.filter(pl.col("intensity") > 0, pl.col("flops_per_s") > 0).height
    dtype = pl.coalesce("operand_dtype", "dtype")
    moves = facts.op_shares(facts.kinds_of_ops.filter(CHANGES_LAYOUT, activity="compute"))
    return {
        "ops": op_charts.top(found["ops"]),
        "layers": bars.layers(ops, span),
        "icicle": op_charts.icicle(ops),
        "categories": bars.bars(ops, f"Share of op time in the {span}, by category", "category", "share"),
        "roofline": op_charts.roofline(facts.roofline) if has_rates else None,
        "layouts": bars.bars(moves, f"Changes of layout, as a share of the {span}", "family", "share"),
        "dtypes": bars.bars(
            facts.kinds_of_ops,
            "Self time by operand type, summed over devices",
            "family",
            "self_time_ps",
            dtype,
        ),
    }


def _memory_charts(found: _Found) -> dict[str, Chart | None]:
    facts: evidence.Evidence = found["evidence"]
    buffers = found["buffers"]
    usage = found["memory_timeline"].join(
        facts.largest_program, on=["host", "program_id", "memory_space"], how="semi", maintain_order="left"
    )
    name, where = pl.coalesce("argument", "name"), pl.coalesce("argument", "layer", "name")
    charts = {
        "schedule": time_charts.memory(usage) if usage.height > 1 else None,
        "buffers": bars.bars(
            buffers, "The largest program's peak, by argument or layer", where, "peak_bytes", "kind"
        ),
        "allocators": bars.allocators(found["allocators"]),
        "padding": bars.bars(buffers, "Padding at the peak", name, "padding_bytes"),
        "donatable": bars.bars(
            buffers.filter("could_donate"), "Arguments that could be donated", name, "peak_bytes"
        ),
    }
    return charts | {"highest_peak": charts["allocators" if facts.memory["allocator"].count() else "buffers"]}


class _Pictures:
    """Charts by name, each drawn once and only if it is shown."""

    def __init__(self, charts: dict[str, Chart | None]) -> None:
        self._charts = charts
        self._drawn: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._drawn:
            self._drawn[name] = page.picture(self._charts.get(name))
        return self._drawn[name]


def _findings(found: pl.DataFrame, plots: _Pictures) -> list[str]:
    cards = []
    for row in found.iter_rows(named=True):
        plot = next((plots[name] for name in PLOTS_OF_RULES[row["rule"]] if plots[name]), "")
        cards.append(page.finding(row, plot, row["message"]))
    return cards or [page.note("No rule found anything.")]


def _sections(found: _Found, plots: _Pictures, unread: pl.DataFrame) -> dict[str, list[str]]:
    facts: evidence.Evidence = found["evidence"]
    lines = summary.as_text(found["summary"].filter(pl.col("section") != "Findings"))
    return {
        "Summary": [f"<pre>{html.escape(lines)}</pre>"],
        "Steps": [plots["steps"]],
        "Devices": [plots["devices"], plots["timeline"]],
        "Idle time": [plots["idle"]],
        "Layers and phases": [plots["layers"], plots["icicle"]],
        "Communication": [
            plots["collectives"],
            page.table(
                facts.collectives,
                "name kind payload_bytes group_size mean_time_ps exposed_time_ps bus_bytes_per_s",
            ),
            plots["copies"],
            page.table(facts.stragglers, "device verdict compared times_last mean_late_ps total_late_ps", 5),
        ],
        "Memory": [
            plots["schedule"],
            plots["buffers"],
            plots["allocators"],
            page.table(
                found["peak_memory"],
                "module program_id memory_space peak_bytes argument_bytes output_bytes temporary_bytes ran",
                5,
            ),
        ],
        "Ops": [
            page.note(f"Over the {found['overview']['describes'][0]}.") if found["ops"].height else "",
            plots["categories"],
            plots["ops"],
            page.table(found["ops"], "name category scope occurrences self_time_ps share flops_per_s"),
            plots["roofline"],
        ],
        "Diagnostics": [page.table(pl.concat([found["diagnostics"], unread]), "severity kind count message")],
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


def report(profile: Profile, baseline: Profile | None) -> str:
    name, unread = profile._one_run("a report against a baseline"), profile._history.unread
    plans = _plans(profile, summary.unread_of(name, unread))
    found = run(profile._shards, together(**plans, **({"samples": diff.plan()} if baseline else {})))
    figures = found["overview"].row(0, named=True)
    span = figures["describes"]
    plots = _Pictures(_time_charts(found, span) | _op_charts(found, span) | _memory_charts(found))
    sections, titles = {"Findings": _findings(found["findings"], plots)}, run_labels.titles(found["runs"])
    if baseline:
        base_name = baseline._one_run("each side of a diff")
        before = run(baseline._shards, together(samples=diff.plan(), runs=answer_named("runs").plan()))
        changes = diff.diff((base_name, before["samples"]), (name, found["samples"]))
        titles = run_labels.titles(pl.concat([found["runs"], before["runs"]]))
        columns = "name scope base_time_ps new_time_ps change_ps relative_change is_significant status"
        sections[f"Against {titles[1]}"] = [
            page.picture(run_charts.diff(changes)),
            page.table(changes, columns),
        ]
    return page.page(_title(titles[0], figures), sections | _sections(found, plots, unread))
