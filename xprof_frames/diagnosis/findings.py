"""Why a run is slow. A rule is a small function over answers, and its name is stable."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import polars as pl

from xprof_frames.answers.costs.group_by import group_names
from xprof_frames.answers.timeline import steps
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, together
from xprof_frames.core.schema import Table, integer, real, shared, text
from xprof_frames.diagnosis import (
    communication_rules,
    evidence,
    host_rules,
    memory_rules,
    op_rules,
    overview,
    predicted,
    trace_rules,
    waiting,
)
from xprof_frames.diagnosis.described import LEAST_SHARE
from xprof_frames.diagnosis.evidence import SHARE, TIME, Finding
from xprof_frames.support.errors import require
from xprof_frames.support.frames import computed, having
from xprof_frames.support.units import time_text

_OWN = [
    *(communication_rules.straggler, communication_rules.exposed_collective),
    *(communication_rules.exposed_copy, communication_rules.offload_wait),
    *(memory_rules.memory_pressure, memory_rules.padding, memory_rules.undonated, trace_rules.lost_data),
]
RULES: dict[str, Callable[..., Iterator[Finding]]] = {
    **host_rules.RULES,
    **op_rules.RULES,
    **{rule.__name__: rule for rule in _OWN},  # type: ignore[misc]
}

FINDINGS = Table(
    "findings",
    "finding; within a run, most time at stake first",
    "run",
    rule=text("The stable name of its [rule](findings.md#rules)."),
    subject=text("Its largest part: a function, device, op, family of ops or layer."),
    time_ps=integer("The time at stake on one device, per step; per trace where the run has no step time."),
    share=real("The time at stake as a part of that step or trace, from 0 to 1."),
    message=text("What was found, in a sentence."),
    advice=text("What to try."),
    query=text("SQL that shows the evidence, over the whole trace."),
    per=text("`step` or `trace`: what `time_ps` counts by."),
    bytes_at_stake=integer("The most that a fix saves on one device. With no time, a finding comes last."),
    **shared("user_file", "user_line"),
)
# The schema of what the rules give.
_GIVEN = {"rule": pl.String} | {
    name: pl.Float64 if name == "time_ps" else FINDINGS.schema[name] for name in Finding._fields
}


def rule_names(rules: str | Sequence[str] | None) -> list[str]:
    """The names, checked and each once. None stands for all rules."""
    names = list(RULES) if rules is None else group_names(rules)
    for name in names:
        require("rule", name, RULES)
    return list(dict.fromkeys(names))


def _given(names: list[str], split: pl.DataFrame, inputs: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """What the rules give, beside the `time_split` of its run."""
    rows = [
        (name, *finding) for name in names for finding in RULES[name](*map(inputs.__getitem__, _inputs(name)))
    ]
    given = pl.DataFrame(rows, _GIVEN, orient="row")
    return given.join(split, on="run", how="left", maintain_order="left")


def _without_times(of_steps: pl.DataFrame) -> pl.DataFrame:
    return of_steps.with_columns(total_time_ps=pl.lit(None, pl.Float64))


def _inputs(rule: str) -> list[str]:
    return list(inspect.signature(RULES[rule]).parameters)


def _findings(given: pl.DataFrame, gains: pl.DataFrame) -> pl.DataFrame:
    share, predicted_share = pl.col("share"), pl.col("gain_ps") / pl.col("mean_step_time_ps")
    timed = computed(
        given.lazy()
        .join(gains.lazy(), on=["run", "rule"], how="left")
        # A gain that the replay denies is no finding.
        .filter((predicted_share >= LEAST_SHARE / 2).fill_null(True))
        .with_columns(
            pl.when(share.is_not_null()).then(pl.min_horizontal(share, predicted_share)).alias("share")
        )
        .with_columns(pl.col("time_ps").fill_null(share * overview.SPAN).round(), overview.PER)
        .sort("run", -pl.col("time_ps"), -pl.col("bytes_at_stake"), "rule", "message", nulls_last=True)
    )
    messages = [
        message.replace(SHARE, f"{part or 0:.0%}", 1).replace(TIME, time_text(time or 0), 1)
        for message, part, time in timed["message", "share", "time_ps"].rows()
    ]
    return FINDINGS.conform(having(timed, message=pl.Series(messages, dtype=pl.String)))


def plan(unread: pl.DataFrame | None = None, rules: str | Sequence[str] | None = None) -> Plan:
    names = rule_names(rules)
    needed = {each: evidence.named(each, unread) for name in names for each in _inputs(name)}
    is_timed = not needed.keys() <= {"memory", "programs", "phases"}
    split = overview.time_split() if is_timed else Combined(_without_times, steps.per_run())
    given = Combined(_given, names, split, together(**needed))
    filtered, early = (
        (PerShard(waiting.filtered_hosts), predicted.ahead()) if "ops" in needed else (None, None)
    )

    def replayed(first: dict[str, Any]) -> Plan:
        return Combined(_findings, first["findings"], predicted.plan(**first))

    return After(
        together(findings=given, ops=needed.get("ops"), filtered=filtered, early=early),
        replayed,
        is_rare=True,
    )


ANSWER = Answer(
    table=FINDINGS,
    plan=plan,
    unit="run",
    takes_unread=True,
    flags={
        "rules": Flag("only these rules (default: all)", "names"),
        "fail_on": Flag(
            "exit with 1 if one of these rules has a finding, or `any`; may be repeated", "more names"
        ),
    },
    shown="rule time_ps share bytes_at_stake message advice",
    shows_each_run=True,
    why_empty="no rule found anything",
)
