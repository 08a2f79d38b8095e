"""Why a run is slow. A rule is a small function over answers, and its name is stable."""

from collections.abc import Callable, Iterator, Sequence

import polars as pl

from xprof_frames.answers.costs.group_by import group_names
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, integer, real, text
from xprof_frames.diagnosis import (
    communication_rules,
    evidence,
    host_rules,
    memory_rules,
    op_rules,
    predicted,
    trace_rules,
)
from xprof_frames.diagnosis.evidence import Evidence, Finding
from xprof_frames.support.errors import require

_RULES: list[Callable[[Evidence], Iterator[Finding]]] = [
    host_rules.input_bound,
    host_rules.recompilation,
    host_rules.host_sync,
    host_rules.launch_bound,
    host_rules.host_bound,
    host_rules.unexplained_idle,
    communication_rules.straggler,
    communication_rules.exposed_collective,
    communication_rules.exposed_copy,
    communication_rules.offload_wait,
    op_rules.recompute,
    op_rules.layout_copies,
    op_rules.wide_matmul,
    op_rules.low_utilization,
    memory_rules.memory_pressure,
    memory_rules.padding,
    memory_rules.undonated,
    trace_rules.lost_data,
]
RULES = {rule.__name__: rule for rule in _RULES}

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
    bytes_at_stake=integer("The most that a fix saves on one device. These have no time, and come last."),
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


def _findings(found: Evidence, model: dict[str, pl.DataFrame], names: list[str]) -> pl.DataFrame:
    rows = [(name, *finding) for name in names for finding in RULES[name](found)]
    step_time = pl.col("mean_step_time_ps")
    return FINDINGS.conform(
        predicted.with_gains(pl.DataFrame(rows, _GIVEN, orient="row"), found, model)
        .join(found.split.select("run", step_time, "total_time_ps"), on="run", how="left")
        .with_columns(share=pl.coalesce(pl.col("gain_ps") / step_time, "share"))
        .with_columns(
            pl.col("time_ps").fill_null(pl.col("share") * pl.coalesce(step_time, "total_time_ps")).round(),
            per=pl.when(step_time.is_null()).then(pl.lit("trace")).otherwise(pl.lit("step")),
        )
        .sort("run", -pl.col("time_ps"), -pl.col("bytes_at_stake"), "rule", nulls_last=True)
    )


def plan(unread: pl.DataFrame | None = None, rules: str | Sequence[str] | None = None) -> Plan:
    return Combined(_findings, evidence.plan(unread), predicted.plan(), rule_names(rules))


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
    shown="rule time_ps share bytes_at_stake message",
    shows_each_run=True,
    why_empty="no rule found anything",
)
