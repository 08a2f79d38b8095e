"""The subcommands that print one answer, as its declaration says."""

from argparse import Namespace

import polars as pl

from xprof_frames.answers.compare import run_labels
from xprof_frames.cli import output
from xprof_frames.cli.opening import chosen_rows, open_profile
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import run
from xprof_frames.profile import Profile
from xprof_frames.support.errors import listing


def _gated_rules(names: list[str] | None) -> list[str]:
    """The rules that --fail-on names."""
    if not names:
        return []
    from xprof_frames.diagnosis import findings

    return findings.rule_names(None if names == ["any"] else names)


def _with_time_per_step(ops: pl.DataFrame, profile: Profile, by: list[str]) -> pl.DataFrame:
    """Add each group's self time per step of one device, which is what a step time compares with."""
    from xprof_frames.answers.timeline import steps

    counts = run(profile._shards, steps.counts())
    # A group of one device or host has only the steps of its own devices.
    own = pl.col("num_cores") / pl.col("devices") if {"host", "device"} & set(by) else 1
    per_step = (pl.col("self_time_ps") / (pl.col("device_steps") * own)).round().cast(pl.Int64, strict=False)
    timed = ops.join(counts, on="run", how="left", maintain_order="left").with_columns(per_step_ps=per_step)
    return timed.drop("device_steps", "devices")


def show(answer: Answer, options: Namespace) -> bool:
    """Print the answer. Gives False if it has a finding of a rule that --fail-on names."""
    name, columns = answer.table.name, answer.shown.split()
    if answer.shown_for_by and options.by:
        columns = [*answer.shown_for_by(options.by), *columns]
    arguments = {flag: getattr(options, flag) for flag in answer.flags}
    if name == "calls":
        arguments["pattern"] = options.pattern
    only_peaks = name == "memory" and not arguments.pop("each")
    gated = _gated_rules(arguments.pop("fail_on", None))
    if gated and arguments["rules"]:
        arguments["rules"] += gated
    if name in ("peak_memory", "memory_timeline"):
        frame = chosen_rows(options, lambda profile: getattr(profile, name)(**arguments).lazy())
    else:
        example = "synthetic_tpu synthetic_tpu_slower" if name == "trend" else "synthetic_tpu"
        profile = open_profile(options, options.operands, example=example)
        frame = getattr(profile, name)(*getattr(options, "conditions", ()), **arguments)
    frame = frame.filter(pl.col("is_peak")) if only_peaks else frame
    if name == "op_metrics" and output.format_of(options) in ("table", "markdown") and "step" not in frame:
        frame = _with_time_per_step(frame, profile, options.by)
        columns.insert(columns.index("occurrences"), "per_step_ps")
    if name == "trend" and output.format_of(options) == "table":  # the metric's name gives the unit
        frame = frame.rename({"value": options.metric})
        columns = [options.metric if each == "value" else each for each in columns]
        if not options.columns:
            frame = frame.with_columns(run_labels.FOLDER.replace("", None))
            columns.insert(0, "folder")
    output.show(frame, options, columns, rows=answer.shown_rows, per_run=answer.shows_each_run)
    if not frame.height and name == "calls":
        from xprof_frames.answers.costs import calls

        output.note(f"{answer.why_empty}. {run(profile._shards, calls.available())}")
    elif not frame.height:
        output.note(answer.why_empty)
    failing = [rule for rule in frame["rule"].unique(maintain_order=True) if rule in gated] if gated else []
    if failing:
        output.note(f"found {listing(failing)}")
    return not failing
