"""Time at stake as `what_if` predicts it. Removing one wait may gain little, if another lies behind it."""

import polars as pl

from xprof_frames.answers.costs import runs
from xprof_frames.answers.replay import dependencies, what_if
from xprof_frames.answers.timeline import steps
from xprof_frames.core.running.runner import After, Plan, together
from xprof_frames.diagnosis.evidence import Evidence
from xprof_frames.tables.timeline import step_windows

_WITHOUT = {"straggler": "stragglers", "exposed_collective": "collectives", "exposed_copy": "copies"}
_MOST_UNEXPLAINED = 0.1


def plan() -> Plan:
    """What `with_gains` replays: the `edges` of the dependencies, and the `windows` of the steps."""

    def of_runs(found: pl.DataFrame) -> Plan:
        alone = frozenset(found.filter(pl.col("hosts").list.len() == 1)["run"])
        return together(
            edges=dependencies.plan(may_skip=alone), windows=steps.of_main_cores(step_windows.in_brief)
        )

    return After(runs.ANSWER.plan(), of_runs)


def with_gains(findings: pl.DataFrame, found: Evidence, model: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Add `gain_ps`, per mean step. It is null where the model does not describe what the finding does."""
    # A finding on the host's transfers has no subject. The model does not count those as copies.
    modelled = findings.drop_nulls("subject").join(found.hosts.filter("is_filtered"), on="run", how="anti")
    gains = [findings.clear().select("run", "rule", gain_ps=pl.lit(None, pl.Int64))]
    for rule, without in _WITHOUT.items():
        edges = model["edges"].join(modelled.filter(rule=rule), on="run", how="semi", maintain_order="left")
        if edges.height:
            predicted = what_if.predictions(edges, model["windows"], [without])
            trusted = predicted.filter(
                ~pl.col("has_no_steps"), pl.col("unexplained_share") <= _MOST_UNEXPLAINED
            )
            gains.append(
                trusted.select(
                    "run", rule=pl.lit(rule), gain_ps=pl.col("mean_gain_ps").clip(0).cast(pl.Int64)
                )
            )
    return findings.join(pl.concat(gains), on=["run", "rule"], how="left")
