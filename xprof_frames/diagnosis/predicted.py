"""Time at stake as `what_if` predicts it. Mending one thing may gain little, if a wait lies behind it."""

from typing import Any

import polars as pl

from xprof_frames.answers.costs import runs
from xprof_frames.answers.replay import dependencies, savings, what_if
from xprof_frames.answers.timeline import steps
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, together
from xprof_frames.diagnosis import op_rules
from xprof_frames.diagnosis.described import LEAST_SHARE
from xprof_frames.support.cutoffs import NEARLY_ALL
from xprof_frames.tables.timeline import step_windows

_WITHOUT = {"exposed_collective": "collectives", "exposed_copy": "copies"}
_GAINS = pl.Schema({"run": pl.String, "rule": pl.String, "gain_ps": pl.Float64})


def _gain(rule: str, own: frozenset[str], edges: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    edges = edges.filter(pl.col("run").is_in(own))
    predicted = what_if.predictions(edges, windows, [_WITHOUT[rule]] if rule in _WITHOUT else [])
    trusted = predicted.filter(~pl.col("has_no_steps"), pl.col("unexplained_share") <= 1 - NEARLY_ALL)
    return trusted.select("run", rule=pl.lit(rule), gain_ps=pl.col("mean_gain_ps").clip(0).cast(pl.Float64))


def _stacked(*gains: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([pl.DataFrame(schema=_GAINS), *gains])


def ahead() -> Plan:
    """The runs of several hosts. They mostly need the replay, so their edges join the first pass."""

    def with_edges(of_runs: pl.DataFrame) -> Plan:
        several = frozenset(of_runs.filter(pl.col("hosts").list.len() > 1)["run"])
        return together(
            runs=Combined(frozenset, several), parts=dependencies.parts(several) if several else None
        )

    return After(runs.ANSWER.plan(), with_edges)


def plan(
    findings: pl.DataFrame,
    ops: pl.DataFrame | None,
    filtered: pl.DataFrame | None,
    early: dict[str, Any] | None,
) -> Plan:
    """The `gain_ps` per mean step, for the findings whose time may overlap with other work.

    Faster ops gain all of their time, unless collectives hide behind them or devices wait for the host.
    """
    if ops is None or filtered is None or early is None or not findings.height:
        return Combined(_stacked)
    between = pl.col("idle_share") - pl.col("idle_in_program_share") - pl.col("idle_callback_share")
    overlaps = pl.col("rule").is_in(list(op_rules.RULES)) & (
        pl.max_horizontal(between, "hidden_share") >= LEAST_SHARE
    )
    # A finding on the host's transfers has no subject. The model does not count those as copies.
    modelled = findings.drop_nulls(["subject", "share", "mean_step_time_ps"]).join(
        filtered, on="run", how="anti"
    )
    modelled = modelled.filter(pl.col("rule").is_in(list(_WITHOUT)) | overlaps)
    # The rule on collectives has left out the wait for a straggler already.
    is_late = pl.col("run").is_in(findings.filter(rule="straggler")["run"].to_list())
    modelled = modelled.filter(~is_late | (pl.col("rule") != "exposed_collective"))
    gains, wanted = [], early["runs"] | frozenset(modelled["run"])
    for (rule,), own in modelled.group_by("rule", maintain_order=True):
        saved = None
        if rule not in _WITHOUT:
            part = (pl.sum("gain") / pl.sum("share")).over("run")
            chosen = (
                ops.filter(rule=rule)
                .join(own, on="run", how="semi")
                .select("run", "program_id", "name", part=part)
            )
            saved = PerShard(savings.of_ops, (tuple(chosen.unique(maintain_order=True).rows()),))
        edges, windows = dependencies.plan(saved, wanted), steps.of_main_cores(step_windows.in_brief)
        gains.append(Combined(_gain, rule, frozenset(own["run"]), edges, windows))
    return Combined(_stacked, *gains)
