"""The report on several runs: findings by run, and trends."""

from collections.abc import Iterator

import polars as pl

from xprof_frames.answers.compare import run_labels, trend
from xprof_frames.answers.costs import runs
from xprof_frames.core.running.runner import run, together
from xprof_frames.diagnosis import findings, overview
from xprof_frames.plot import bars, page, run_charts
from xprof_frames.profile import Profile
from xprof_frames.support.units import count_text

_MOST_ROWS = 200


def _by_rule(diagnosed: pl.DataFrame, run_count: int) -> Iterator[str]:
    """Each rule's largest finding, beside the runs that have one."""
    ordered = diagnosed.sort("share", "bytes_at_stake", descending=True, nulls_last=True, maintain_order=True)
    for rows in ordered.partition_by("rule"):
        worst = rows.row(0, named=True)
        value, what = (
            ("share", "Share of the time") if rows["share"].count() else ("bytes_at_stake", "Memory")
        )
        plot = page.picture(bars.bars(rows, f"{what} at stake, by run", "label", value))
        heading = f"In {rows['run'].n_unique():,} of {run_count:,} runs. {worst['label']}: {worst['message']}"
        yield page.finding(worst, plot, heading)


def report(profile: Profile) -> str:
    unread = profile._history.unread
    trends = {
        "step_time": trend.plan("step_time_ps"),
        "categories": trend.plan(by="category"),
        "memory": trend.plan("peak_bytes"),
    }
    answers = run(
        profile._shards,
        together(
            runs=runs.ANSWER.plan(), overview=overview.plan(unread), findings=findings.plan(unread), **trends
        ),
    )
    latest_first = run_labels.labelled(answers["runs"]).sort(
        "start_time", "run", descending=True, nulls_last=True
    )
    problems, figures = (
        latest_first.select("run", "label").join(answers[name], on="run", maintain_order="left_right")
        for name in ("findings", "overview")
    )
    count = figures.height
    title = f"{count_text(count, 'run')}, {problems['run'].n_unique():,} with findings"
    if hardware := figures["hardware"].drop_nulls().unique().sort().to_list():
        title += f", on {', '.join(hardware)}"
    sections = {
        "Findings": list(_by_rule(problems, count)) or [page.note("No rule found anything.")],
        "Trends": [
            page.picture(run_charts.trend(answers[name])) for name in trends if answers[name]["value"].count()
        ],
        "Findings by run, latest first": [
            page.table(
                problems.with_columns(run="label"), "run rule share bytes_at_stake message", _MOST_ROWS
            )
        ],
        "Runs, latest first": [
            page.table(
                figures.with_columns(run="label"),
                "run hardware devices step_time_ps compute_share idle_share mfu peak_bytes is_complete",
                _MOST_ROWS,
            )
        ],
        "Diagnostics": [page.table(unread, "severity kind count message")],
    }
    return page.page(title, sections)
