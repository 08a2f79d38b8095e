"""Which rule each stretch of idle time belongs to, with the waiting that it causes on other hosts."""

import polars as pl

from xprof_frames.answers.communication import meetings
from xprof_frames.answers.costs.op_costs import OP
from xprof_frames.core.running.runner import Combined, PerShard, Plan
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import claims, described
from xprof_frames.diagnosis.described import DEVICE, IS_BETWEEN_PROGRAMS
from xprof_frames.support.frames import computed

_RULE_OF_CAUSE = {
    "input": "input_bound",
    "compile": "recompilation",
    "sync": "host_sync",
    "transfer": "exposed_copy",
    "dispatch": "launch_bound",
    "host": "host_bound",
    "unknown": "unexplained_idle",
    "callback": "host_callback",
    "garbage_collection": "garbage_collection",
}
_SHARE, _CAUSE = pl.col("share"), pl.col("cause")
_HOST = ["run", "host"]


def filtered_hosts(shard: Shard) -> pl.DataFrame:
    """The hosts whose events a filter has been at."""
    return shard.names.filter(pl.Series([host.kept is not None for host in shard.hosts], dtype=pl.Boolean))


def _with_waiting(idle: pl.LazyFrame, devices: pl.DataFrame, met: pl.DataFrame) -> pl.LazyFrame:
    """Add `waiting`: in each step, all wait at their collectives for the device that was idle longest."""
    if not met.height or devices.n_unique(_HOST) == devices["run"].n_unique():
        return idle.with_columns(waiting=0.0)
    is_pause = IS_BETWEEN_PROGRAMS & (_CAUSE != "other_devices") & pl.col("step").is_not_null()
    step, pause = ["run", "step"], pl.col("pause")
    waited = pl.min_horizontal("wait_ps", "exposed_ps") + pl.col("barrier_ps").fill_null(0)
    most = met.lazy().group_by("run").agg(most_ps=waited.cast(pl.Float64).sum())
    longest = (
        idle.filter(is_pause)
        .group_by(*DEVICE, "step", "whole_ps", maintain_order=True)
        .agg(pause=_SHARE.sum())
        .join(devices.lazy().group_by("run").len(), on="run", maintain_order="left")
        .with_columns(lost=(pl.col("len") * pause.max() - pause.sum()).over(step))
        .filter((pl.int_range(pl.len()) == pause.arg_max()).over(step))
        .join(most, on="run")
    )
    possible = (pl.col("most_ps") / pl.col("whole_ps") / pl.sum("lost").over("run")).clip(0, 1)
    factors = longest.select(*DEVICE, "step", factor=(pl.col("lost") * possible / pause).fill_nan(0))
    joined = idle.join(factors, on=[*DEVICE, "step"], how="left", maintain_order="left")
    return joined.with_columns(waiting=pl.when(is_pause).then(_SHARE * pl.col("factor")).fill_null(0))


def _waits(
    idle: pl.DataFrame,
    devices: pl.DataFrame,
    ops: pl.DataFrame,
    late: pl.DataFrame,
    met: pl.DataFrame,
    filtered: pl.DataFrame,
) -> pl.DataFrame:
    late_hosts = late.lazy().filter("is_straggler").select(*_HOST).unique()
    has_others = devices.lazy().join(late_hosts, on=_HOST, how="anti")
    # On a host with no other beside it, a late device's idle time is its own if the others idle far less.
    idling, is_late = pl.col("idle_ps"), pl.col("is_straggler").fill_null(False)
    alone = (
        devices.lazy()
        .join(late.lazy(), on=DEVICE, how="left")
        .filter(is_late, idling > 2 * idling.filter(~is_late).median().over("run"))
    )
    flags = [
        (alone.select(*DEVICE, is_alone=True), DEVICE),
        (late_hosts.join(has_others, on="run", how="semi").with_columns(is_late=True), _HOST),
        (filtered.lazy().select(*_HOST, is_filtered=True), _HOST),
        (ops.lazy().filter(rule="launch_bound").select(*OP, is_in_loop=True).unique(), OP),
    ]
    rows = _with_waiting(idle.lazy(), devices, met)
    for flagged, keys in flags:
        rows = rows.join(flagged, on=keys, how="left", maintain_order="left")
    # A wait leaves no event if the result is ready, so the same code can show as `sync` and as `host`.
    of_sync, of_host = (
        _SHARE.filter(_CAUSE.eq(each)).sum().over("run", "subject") for each in ("sync", "host")
    )
    rule = (
        # The time of ops that a filter removed is idle for no cause, and a small loop counts its own gaps.
        pl.when(pl.col("is_in_loop") | (pl.col("is_filtered") & _CAUSE.is_in(["unknown", "in_program"])))
        .then(None)
        .when(pl.col("is_late") | pl.col("is_alone"))
        .then(pl.lit("straggler"))
        .when(_CAUSE == "host", 4 * of_sync >= of_host)
        .then(pl.lit("host_sync"))
        # A GPU's host launches each kernel.
        .when(_CAUSE == "in_program", pl.col("device").str.starts_with("GPU"))
        .then(pl.lit("launch_bound"))
        .when(detail="stage")
        .then(pl.lit("pipeline_bubble"))
        .otherwise(_CAUSE.replace_strict(_RULE_OF_CAUSE, default=None))
    )
    return computed(
        rows.group_by(
            "run", "host", rule.alias("rule"), "cause", "subject", "frame", "detail", maintain_order=True
        ).agg((_SHARE + pl.col("waiting")).sum(), pl.sum("waiting"))
    )


def plan() -> Plan:
    """The `share` of idle time by host, `rule`, `cause`, `subject` and `detail`, with `waiting`."""
    late, met = described.late(), described.steady_rows(meetings.plan())
    idle, devices = described.untraced_idle(), described.devices()
    return Combined(_waits, idle, devices, claims.plan(), late, met, PerShard(filtered_hosts))
