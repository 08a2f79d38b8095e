"""The subcommand `diff`, and its gate for CI."""

import json
from argparse import Namespace
from typing import Any, NamedTuple

import polars as pl

from xprof_frames import api
from xprof_frames.answers.compare import diff_kinds
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.cli import output
from xprof_frames.cli.opening import open_profile
from xprof_frames.core.running.runner import run
from xprof_frames.diagnosis import changes, screen
from xprof_frames.profile import Profile
from xprof_frames.support import markdown
from xprof_frames.support.errors import UsageError
from xprof_frames.support.markdown import Sections
from xprof_frames.support.units import bytes_text, shorten

_SHOWN = "base_time_ps new_time_ps change_ps relative_change is_significant status matched_by"


_GATED = {"either": ("op", "step", "mean"), "step-time": ("step", "mean"), "op-time": ("op",)}


class _Compared(NamedTuple):
    rows: pl.DataFrame
    shown: list[str]
    growth: float  # the largest of those that the gate looks at
    sentence: str


def _op_growth(changed: pl.DataFrame) -> dict[str, float]:
    # A SparseCore runs beside the TensorCore, whose waiting counts.
    main = changed.filter(~is_helper() | is_helper().all())
    return {"op time": max(main.group_by("core_type").agg(pl.col("impact_share").sum())["impact_share"])}


def _compare_peaks(base: Profile, new: Profile, options: Namespace) -> _Compared:
    if options.gate != "either":
        raise UsageError("--gate chooses a time, so it does not go with --metric peak_bytes")
    changed = api.diff(base, new, options.by, per=options.per, depth=options.depth, metric=options.metric)
    shown = "name layer source_file source_line" if options.by == "op" else "name"
    rows = changed, f"{shown} base_bytes new_bytes change_bytes relative_change status".split()
    layers = api.diff(base, new, "layer", metric=options.metric)
    change, growth, peak = layers.select("change_bytes", "impact_share", "new_bytes").sum().row(0)
    if not change:
        return _Compared(*rows, 0, f"the peak stays at {bytes_text(peak)}")
    moved = layers.drop_nulls("name").filter(pl.col("change_bytes") / change >= 0.1)
    largest = moved.sort(-pl.col("change_bytes").abs()).head(3).select("name", "change_bytes").rows()
    where = ", ".join(f"{shorten(name, 40)} ({bytes_text(abs(size))})" for name, size in largest)
    sentence = f"the peak {'grew' if change > 0 else 'fell'} by {bytes_text(abs(change))} ({growth:+.1%})"
    if not where:
        return _Compared(*rows, growth, sentence)
    opposed = abs(sum(size for size in layers["change_bytes"] if size * change < 0))
    rest = f", while other parts {'fell' if change > 0 else 'grew'} by {bytes_text(opposed)}"
    return _Compared(*rows, growth, f"{sentence}, in {where}{rest if opposed >= 0.1 * abs(change) else ''}")


def _compare_times(base: Profile, new: Profile, sides: list[changes.Side], options: Namespace) -> _Compared:
    rows = api.diff(base, new, options.by, per=options.per, depth=options.depth)
    of_ops = api.diff(base, new) if options.by == "cause" else rows
    per, growth = of_ops["per"][0], _op_growth(of_ops)
    if per == "step" or options.per or options.gate == "step-time":
        old, now = sides
        growth |= diff_kinds.growth((old["kinds"], now["kinds"]), (old["steps"], now["steps"]))
    if not (gated := [value for name, value in growth.items() if name.startswith(_GATED[options.gate])]):
        raise UsageError("--gate step-time needs two steady steps in a row in both runs; see `steps`")
    parts = [f"per {per}: " + ", ".join(f"{name} {value:+.1%}" for name, value in growth.items())]
    if not any(name.startswith("step") for name in growth):
        parts.append("no step times to compare")
    shown = ["name", *(["scope"] if options.by == "op" else []), *_SHOWN.split()]
    return _Compared(rows, shown, max(gated), "; ".join(parts))


def _verdict(compared: _Compared, obstacles: list[str], limit: str | None) -> dict[str, Any]:
    """Whether the gate `passed`, which is None without a limit, and the reasons as `text`."""
    parts, percent = [compared.sentence], float(limit.removesuffix("%")) if limit else None
    passed = None if percent is None else compared.growth <= percent / 100 and not obstacles
    if obstacles:
        parts.append(f"{'the gate cannot pass' if limit else 'take care'}: {' '.join(obstacles)}")
    elif percent is not None:
        parts.append(f"{'within' if passed else 'above'} the limit of {percent:g}%")
    if limit and percent and percent < 1 and not limit.endswith("%"):
        parts.append(f"--fail-above {limit} means {percent:g}%, not {percent * 100:g}%")
    limit_share = None if percent is None else percent / 100
    return {"passed": passed, "growth": compared.growth, "limit": limit_share, "text": "; ".join(parts)}


def _show(compared: _Compared, sections: Sections, verdict: dict[str, Any], options: Namespace) -> None:
    kind = output.format_of(options)
    if kind == "markdown":
        title = {None: "Gate: none", True: "Gate: passed", False: "Gate: failed"}[verdict["passed"]]
        output.emit_text(markdown.page({**sections, title: [verdict["text"]]}), options.output)
    elif kind == "json":
        explanation = {
            title.lower(): each.to_dicts() if isinstance(each, pl.DataFrame) else each
            for title, each in sections.items()
        }
        rows = json.loads(output.chosen(compared.rows, options).write_json())
        whole = {"verdict": verdict, "explanation": explanation, "rows": rows}
        output.emit_text(json.dumps(whole) + "\n", options.output)
    else:
        if (
            kind == "table"
            and not options.output
            and options.metric != "peak_bytes"
            and options.by != "cause"
        ):
            output.emit_text(f"{screen.of_sections(sections)}\n\n", None)
        output.show(compared.rows, options, compared.shown)


def compare(options: Namespace) -> bool:
    sources = options.operands * 2 if options.base_run and len(options.operands) == 1 else options.operands
    if len(sources) != 2 and not options.example:
        raise UsageError("give BASE and NEW, or one source with --base-run and --run")
    base = open_profile(options, sources[:1], options.base_run)
    new = open_profile(options, sources[1:], example="synthetic_tpu_slower")
    sides = [run(each._shards, each._side_of_diff()) for each in (base, new)]
    if options.metric == "peak_bytes":
        compared = _compare_peaks(base, new, options)
    else:
        compared = _compare_times(base, new, sides, options)
    verdict = _verdict(compared, changes.obstacles(*sides), options.fail_above)
    _show(compared, changes.explained(*sides), verdict, options)
    output.note(verdict["text"])
    return verdict["passed"] is not False
