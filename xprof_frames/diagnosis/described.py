"""The part of a run that its headline figures describe: its steady steps, or else all of it.

Every `share` in this folder is a part of that time, summed over the devices that stand for the run.
"""

from collections.abc import Callable
from functools import cache

import polars as pl

from xprof_frames.answers.communication import copy_sizes, meetings, stragglers
from xprof_frames.answers.costs import op_costs
from xprof_frames.answers.costs.op_costs import OP
from xprof_frames.answers.idle import idle_stretches, overhead
from xprof_frames.answers.timeline import overlap, steps
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.core import devices as device_keys
from xprof_frames.core.running.runner import After, Combined, Fold, PerShard, Plan, stacked, summed, through
from xprof_frames.core.shard import Shard
from xprof_frames.support.frames import computed
from xprof_frames.tables.ops import ops, transfers
from xprof_frames.tables.timeline import steady, step_windows
from xprof_frames.tables.timeline.states import PARTS

DEVICE = ["run", "host", "device"]
# Where steps are only runs of a module, a single one is no sign that the rest of the trace matters less.
_LEAST_STEADY_STEPS = pl.when(source="module").then(2).otherwise(1)
HAS_STEADY_LOOP = (pl.col("steady_steps") >= _LEAST_STEADY_STEPS).fill_null(False)
TIMES = ["total_time_ps", *PARTS, "offload_wait_ps"]
IS_BETWEEN_PROGRAMS = ~pl.col("cause").is_in(["in_program", "callback"])
LEAST_SHARE = 0.05  # of the time. Less is not worth a word.
_TIME, _TOTAL = pl.col("time_ps"), pl.col("total_time_ps")


def _looping(of_steps: pl.DataFrame) -> frozenset[str]:
    return frozenset(of_steps.filter(HAS_STEADY_LOOP)["run"])


def _looping_runs() -> Plan:
    return Combined(_looping, steps.per_run())


def _given_loops(then: Callable[[frozenset[str]], Plan]) -> Plan:
    """The plan for the runs that have a steady loop."""
    return After(_looping_runs(), then)


def summed_up(plan: Plan) -> Plan:
    """A plan of sums over events, on the described ones."""
    return _given_loops(lambda looping: through(steady.View(looping), plan))


def _steady_rows(rows: pl.DataFrame, windows: pl.DataFrame, looping: frozenset[str]) -> pl.DataFrame:
    unsteady = windows.filter(~pl.col("is_steady"), pl.col("run").is_in(looping))
    return rows.join(unsteady, on=[*DEVICE, "step"], how="anti", nulls_equal=True, maintain_order="left")


def steady_rows(plan: Plan) -> Plan:
    """The plan's rows, without those whose device and `step` are not described."""
    return Combined(_steady_rows, plan, PerShard(step_windows.in_brief), _looping_runs())


@cache
def late() -> Plan:
    return stragglers.among(steady_rows(meetings.plan()), steady_rows(stragglers.step_ends()))


def _times(shard: Shard, looping: frozenset[str]) -> pl.DataFrame:
    return overlap.within(shard, steady.periods(shard, looping))


def _idle_times(shard: Shard, looping: frozenset[str]) -> pl.DataFrame:
    """Idle time between programs by the `step` that ends it, and within them by the op that does."""
    times = idle_stretches.times(shard, steady.periods(shard, looping)).cast({"time_ps": pl.Float64})
    named = times.hstack(ops.facts(shard, "program_id", "name")[times["op"]])
    return device_keys.labelled(shard, named).drop("op", "device_key", "host_key")


def _per_shard(query: Callable[[Shard, frozenset[str]], pl.DataFrame], fold: Fold = stacked) -> Plan:
    return _given_loops(lambda looping: PerShard(query, (looping,), fold))


def _devices(
    times: pl.DataFrame, idle: pl.DataFrame, of_steps: pl.DataFrame, windows: pl.DataFrame
) -> pl.DataFrame:
    """The trace may lack the gap after the last step. That gap is added, as a `stretch` of the others."""
    period, own = pl.col("period_ps").cast(pl.Float64), pl.coalesce("device_time_ps", "duration_ps")
    stepping = (
        steady.on_all_cores(windows)
        .lazy()
        .join(of_steps.lazy().filter(HAS_STEADY_LOOP), on="run", how="semi")
        .group_by(DEVICE)
        .agg(steps=pl.len(), periods_ps=period.fill_null(own + (period - own).mean()).sum())
    )
    gaps = idle.lazy().filter(IS_BETWEEN_PROGRAMS).group_by(DEVICE).agg(gaps_ps=_TIME.sum())
    missing = pl.when(pl.col("gaps_ps") > 0).then((pl.col("periods_ps") - _TOTAL).clip(0)).fill_null(0)
    has_steps = pl.col("steps").is_not_null()
    is_busy = _TOTAL - pl.col("idle_ps") >= LEAST_SHARE * _TOTAL.max().over("run")
    return computed(
        times.lazy()
        .filter(~pl.col("is_helper"))
        .select(*DEVICE, pl.col(*TIMES, "hidden_collective_ps").cast(pl.Float64))
        .join(stepping, on=DEVICE, how="left")
        .filter(has_steps | is_busy | ~has_steps.any().over("run"))
        .join(gaps, on=DEVICE, how="left")
        .with_columns(
            pl.col("total_time_ps", "idle_ps") + missing,
            stretch=1 + missing / pl.col("gaps_ps"),
        )
        .with_columns(whole_ps=_TOTAL.sum().over("run"))
        .sort(DEVICE)
    )


@cache
def devices() -> Plan:
    """The `TIMES` of each device that has steps or is busy, and `whole_ps`: the time of all of them."""
    times, idle = _per_shard(_times), _per_shard(_idle_times)
    return Combined(_devices, times, idle, steps.per_run(), PerShard(step_windows.in_brief))


def _idle(times: pl.DataFrame, counted: pl.DataFrame) -> pl.DataFrame:
    stretch = pl.when(IS_BETWEEN_PROGRAMS).then("stretch").fill_null(1)
    return computed(
        times.lazy()
        .join(
            counted.lazy().select(*DEVICE, "stretch", "total_time_ps", "whole_ps"),
            on=DEVICE,
            maintain_order="left",
        )
        .with_columns(share=_TIME * stretch / pl.col("whole_ps"))
        .drop("time_ps", "stretch")
    )


@cache
def idle() -> Plan:
    """The `share` of idle time by device, `cause`, `subject`, `detail`, and step or op."""
    return Combined(_idle, _per_shard(_idle_times), devices())


def _without_overhead(times: pl.DataFrame, costs: pl.DataFrame) -> pl.DataFrame:
    if not overhead.may_be_notable(costs):
        return times
    share, cost = pl.col("share"), pl.col("cost_share") * _TOTAL / pl.col("whole_ps")
    rank = pl.when(overhead.IS_SLOWED).then(pl.col("cause").replace_strict(overhead.ORDER, default=None))
    of_causes = (
        times.lazy()
        .with_columns(rank=rank)
        .drop_nulls("rank")
        .group_by(*DEVICE, "cause", "rank", "total_time_ps", "whole_ps")
        .agg(share.sum())
        .join(costs.lazy(), on=["run", "host"])
        .sort("rank")
        .with_columns(taken=(cost - (share.cum_sum() - share).over(DEVICE)).clip(0, share))
        .filter(pl.sum("taken").over("run") >= overhead.NOTABLE_SHARE)
        .select(*DEVICE, "cause", part=(pl.col("taken") / share).fill_nan(0))
    )
    split = times.lazy().join(of_causes, on=[*DEVICE, "cause"], how="left", maintain_order="left")
    part = pl.col("part").fill_null(0)
    traced = split.filter(part > 0).with_columns(share * part, cause=pl.lit("profiler"))
    return computed(pl.concat([split.with_columns(share * (1 - part)), traced]).drop("part"))


def tracing_costs() -> Plan:
    return summed_up(PerShard(overhead.costs))


@cache
def untraced_idle() -> Plan:
    """`idle`, in which the profiler's own cost has the cause `profiler`, where that is notable."""
    return Combined(_without_overhead, idle(), tracing_costs())


_MOVED = [
    pl.col("exposed_ps", "moved_bytes", "transfers").sum(),
    pl.col("kind", "direction").first(ignore_nulls=True),
]


def _exposed(shard: Shard, looping: frozenset[str]) -> pl.DataFrame:
    """The exposed time and the bytes of each collective and copy."""
    if not transfers.moving_ops(shard, False).height:
        sums = dict.fromkeys(["exposed_ps", "moved_bytes", "transfers"], pl.Float64)
        texts = dict.fromkeys(["name", "kind", "direction"], pl.String)
        moves = pl.DataFrame(schema={"run": pl.String, "program_id": pl.UInt64, **texts, **sums})
    else:
        moves = steady.View(looping)(shard).visible(copy_sizes.sized(shard, False))
        moves = device_keys.labelled(shard, moves, "is_helper").filter(~pl.col("is_helper"))
        moves = moves.with_columns(
            pl.col("exposed_ps").cast(pl.Float64),
            moved_bytes=pl.col("payload_bytes").cast(pl.Float64),
            transfers=1.0,
        )
    return moves.group_by(OP).agg(_MOVED)


def _op_shares(costs: pl.DataFrame, exposed: pl.DataFrame, counted: pl.DataFrame) -> pl.DataFrame:
    """Ops overlap, so those of each activity are scaled to fit its part of the time."""
    time, activity = pl.col("self_time_ps"), pl.col("activity")
    parts = counted.lazy().group_by("run").agg(pl.col(*PARTS).sum(), pl.first("whole_ps"))
    part = pl.coalesce(
        pl.when(activity=name).then(f"exposed_{name}_ps") for name in ("collective", "copy")
    ).fill_null(pl.col("compute_ps"))
    of_name = (time / time.sum().over(*OP, activity)).fill_nan(1)
    # The fills around a GPU's kernels are not among the transfers.
    exposure = pl.coalesce(pl.col("exposed_ps") * of_name, pl.when(core_type="GPU").then(time), 0)
    weight = pl.when(activity == "compute").then(time).otherwise(exposure)
    return computed(
        costs.lazy()
        .filter(~is_helper(), ops.ON_DEVICE | ~ops.ON_DEVICE.any().over("run"))
        .join(exposed.lazy(), on=OP, how="left", nulls_equal=True, maintain_order="left")
        .join(parts, on="run", how="left", maintain_order="left")
        .with_columns(weight=weight)
        .with_columns(scale=part / pl.sum("weight").over("run", activity) / pl.col("whole_ps"))
        .with_columns(share=(pl.col("weight") * pl.col("scale")).fill_nan(0))
        .drop(*PARTS, "weight", "scale")
    )


@cache
def op_shares() -> Plan:
    """The rows of `op_costs` on main cores, each with its `share`: of a transfer, the exposed part."""
    exposed = _per_shard(_exposed, summed(*OP, sums=_MOVED))
    return Combined(_op_shares, summed_up(op_costs.plan()), exposed, devices())
