"""The subcommand `diff`, and its gate for CI."""

from argparse import Namespace

import polars as pl

from xprof_frames import api
from xprof_frames.answers.compare import diff_causes
from xprof_frames.answers.timeline import steps
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.cli import output
from xprof_frames.cli.opening import open_profile
from xprof_frames.core.running.runner import run
from xprof_frames.diagnosis import overview
from xprof_frames.profile import Profile
from xprof_frames.support.errors import UsageError
from xprof_frames.support.units import bytes_text, shorten, text_table

_SHOWN = "base_time_ps new_time_ps change_ps relative_change is_significant status matched_by"
_NOTABLE_SHARE = 0.001
_STALLING = 1.25  # a mean step time above this many medians
# The growths that each choice of --gate holds to the limit.
_GATED = {
    "either": ["op time", "step time", "mean step time"],
    "step-time": ["step time", "mean step time"],
    "op-time": ["op time"],
}


def _op_growth(changes: pl.DataFrame) -> dict[str, float]:
    # A SparseCore runs beside the TensorCore, whose waiting counts.
    main = changes.filter(~is_helper() | is_helper().all())
    return {"op time": max(main.group_by("core_type").agg(pl.col("impact_share").sum())["impact_share"])}


def _step_growth(base: Profile, new: Profile) -> dict[str, float]:
    old, now = (run(each._shards, steps.per_run()) for each in (base, new))
    times = {"step time": "step_time_ps", "device time": "device_time_ps"}
    # The median hides stalls that come in only some steps.
    if any((each["mean_step_time_ps"] > _STALLING * each["step_time_ps"]).any() for each in (old, now)):
        times["mean step time"] = "mean_step_time_ps"
    return {
        label: now[name].item() / old[name].item() - 1
        for label, name in times.items()
        if old[name].sum() and now[name].sum()
    }


def _show_causes(base: Profile, new: Profile) -> None:
    """Print where the change in step time went, if both runs have a step time."""
    before, after = ((each._hosts[0].run, run(each._shards, overview.time_split())) for each in (base, new))
    if not diff_causes.has_step_time(before[1]) or not diff_causes.has_step_time(after[1]):
        return
    parts = diff_causes.diff(before, after).select(
        "name", "base_time_ps", "new_time_ps", "change_ps", "impact_share"
    )
    whole = parts.sum().with_columns(name=pl.lit("mean step time"))
    notable = parts.filter(pl.col("impact_share").abs() >= _NOTABLE_SHARE)
    shown = pl.concat([whole, notable.with_columns(name="  " + pl.col("name"))])
    output.emit_text(f"{text_table(shown)}\n\n", None)


def _compare_peaks(base: Profile, new: Profile, options: Namespace) -> tuple[float, str]:
    """Print the changes in peak memory. Gives its relative growth, and a sentence on that."""
    if options.gate != "either":
        raise UsageError("--gate chooses a time, so it does not go with --metric peak_bytes")
    changes = api.diff(base, new, options.by, per=options.per, depth=options.depth, metric=options.metric)
    shown = "name layer source_file source_line" if options.by == "op" else "name"
    output.show(changes, options, f"{shown} base_bytes new_bytes change_bytes relative_change status".split())
    layers = api.diff(base, new, "layer", metric=options.metric)
    change, growth, peak = layers.select("change_bytes", "impact_share", "new_bytes").sum().row(0)
    if not change:
        return 0, f"the peak stays at {bytes_text(peak)}"
    moved = layers.drop_nulls("name").filter(pl.col("change_bytes") / change >= 0.1)
    largest = moved.sort(-pl.col("change_bytes").abs()).head(3).select("name", "change_bytes").rows()
    where = ", ".join(f"{shorten(name, 40)} ({bytes_text(abs(size))})" for name, size in largest)
    sentence = f"the peak {'grew' if change > 0 else 'fell'} by {bytes_text(abs(change))} ({growth:+.1%})"
    if not where:
        return growth, sentence
    opposed = abs(sum(size for size in layers["change_bytes"] if size * change < 0))
    rest = f", while other parts {'fell' if change > 0 else 'grew'} by {bytes_text(opposed)}"
    return growth, f"{sentence}, in {where}{rest if opposed >= 0.1 * abs(change) else ''}"


def _compare_times(base: Profile, new: Profile, options: Namespace) -> tuple[float, str]:
    """Print the changes in time. Gives the largest gated growth, and a sentence on all growths."""
    changes = api.diff(base, new, options.by, per=options.per, depth=options.depth)
    if options.by != "cause" and output.format_of(options) == "table" and not options.output:
        _show_causes(base, new)
    output.show(changes, options, ["name", *(["scope"] if options.by == "op" else []), *_SHOWN.split()])

    of_ops = api.diff(base, new) if options.by == "cause" else changes
    per, growth = of_ops["per"][0], _op_growth(of_ops)
    if per == "step" or options.per or options.gate == "step-time":
        growth |= _step_growth(base, new)
    if not (gated := [growth[name] for name in _GATED[options.gate] if name in growth]):
        raise UsageError("--gate step-time needs two steady steps in a row in both runs; see `steps`")
    parts = [f"per {per}: " + ", ".join(f"{name} {value:+.1%}" for name, value in growth.items())]
    if "step time" not in growth:
        parts.append("no step times to compare")
    return max(gated), "; ".join(parts)


def compare(options: Namespace) -> bool:
    sources = options.operands * 2 if options.base_run and len(options.operands) == 1 else options.operands
    if len(sources) != 2 and not options.example:
        raise UsageError("give BASE and NEW, or one source with --base-run and --run")
    base = open_profile(options, sources[:1], options.base_run)
    new = open_profile(options, sources[1:], example="synthetic_tpu_slower")
    compared = _compare_peaks if options.metric == "peak_bytes" else _compare_times
    growth, sentence = compared(base, new, options)
    is_good, parts = True, [sentence]
    if limit := options.fail_above:
        percent = float(limit.removesuffix("%"))
        is_good = growth <= percent / 100
        parts.append(f"{'within' if is_good else 'above'} the limit of {percent:g}%")
        if 0 < percent < 1 and not limit.endswith("%"):
            parts.append(f"--fail-above {limit} means {percent:g}%, not {percent * 100:g}%")
    output.note("; ".join(parts))
    return is_good
