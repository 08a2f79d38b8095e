"""Who keeps the others waiting."""

import polars as pl

from xprof_frames.answers.communication import meetings, membership
from xprof_frames.answers.communication.meetings import HOST, OFFSET
from xprof_frames.answers.timeline import steps
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import Combined, Plan
from xprof_frames.core.schema import Table, flag, integer, real, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum
from xprof_frames.support.cutoffs import NOISE, REPEATS
from xprof_frames.support.errors import require
from xprof_frames.support.frames import computed
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.timeline import step_windows

STRAGGLERS = Table(
    "stragglers",
    "device, or host; stragglers first, then most time lost first",
    "run",
    "host",
    "device",
    basis=text("`collectives` (who came last, on a TPU to the barrier) or `steps` (who finished last)."),
    compared=integer("The collectives or steps that it shares with others."),
    times_last=integer("How often it was the last."),
    last_share=real("That over `compared`."),
    mean_late_ps=integer("When last, its mean distance from the median of the others."),
    total_late_ps=integer("The sum of those."),
    clock_offset_ps=integer(
        "How far its host's clock is ahead of the first that collectives link it to; null without any."
    ),
    is_straggler=flag(
        "Late more often than chance, and by enough to matter; null if the trace is too short."
    ),
    verdict=text("`straggler`, `too few to tell`, `within chance` or `too small to matter`."),
    lost_share=real(
        "The share of the time by which it was later than chance explains, without one-offs; null with "
        "under three trials."
    ),
)
FALSE_ALARMS = 0.05  # the chance of naming anybody in a run in which all are alike
_ARRIVALS = ["run", "host", "device", "meeting", "group", "turn", "at", "start", "end", "stalled_ps"]
_STEADY = 1.1  # delays that all lie within this factor are no chance, however few


def _at_collectives(met: pl.DataFrame) -> pl.DataFrame:
    """When each device came, or would have but for a barrier. One barrier may hold several groups."""
    held_ps = pl.col("barrier_ps").fill_null(0)
    met = met.drop_nulls("member").with_columns(
        at=pl.col("came_ps") - held_ps - OFFSET,
        meeting=pl.col("meeting_id").cast(pl.Int64),
    )
    met = met.with_columns(has_barrier=(pl.col("barrier_ps").count() > 0).over("op_key"))
    plain, held = met.filter(~pl.col("has_barrier")), met.filter("has_barrier")
    if held.height:
        held = computed(
            meetings.matched(held.lazy().with_columns(op_group="op_key").drop("turn", "is_in_order"))
        )
        at, released = pl.col("at"), pl.col("came_ps") - OFFSET
        # Groups share a barrier if none left it much before the last device came.
        is_one = (at.max() - released.min() <= (at.max() - at.min()) / 10).over("op_group", "turn")
        barrier = -pl.struct("op_group", "turn").rank("dense").cast(pl.Int64)  # apart from the meeting ids
        held = held.with_columns(
            meeting=pl.when(is_one, pl.col("turn") >= 0).then(barrier).otherwise("meeting")
        )
    members = pl.concat([plain, held.select(plain.columns)]).drop_nulls("meeting")
    return members.with_columns(
        start="at", end=pl.col("left_ps") - OFFSET, stalled_ps=pl.col("exposed_ps") + held_ps
    ).select(_ARRIVALS)


def _at_ends_of_steps(windows: pl.DataFrame, offsets: pl.DataFrame, *, must_wait: bool) -> pl.DataFrame:
    """When each device ended each step. Only those with one main program are compared.

    With `must_wait`, a device is held up only if it starts its next step after all have ended this one.
    """
    ends = windows.lazy().filter(~pl.col("is_cut_off")).join(offsets.lazy(), on=HOST, how="left")
    end, resumed = pl.col("end_ps") - OFFSET, pl.col("start_ps") + pl.col("period_ps") - OFFSET
    ends = ends.with_columns(meeting=pl.struct("step", "main_program").rank("dense").cast(pl.Int64))
    waited = pl.when(resumed >= end.max().over("run", "meeting")).then(resumed - end).otherwise(0)
    stalled = waited if must_wait else pl.lit(None, pl.Int64)
    return computed(
        ends.with_columns(
            turn="step",
            group=pl.lit("all"),
            at=end,
            start=pl.col("start_ps") - OFFSET,
            end=end,
            stalled_ps=stalled,
        ).select(_ARRIVALS)
    )


def _windows(shard: Shard) -> pl.DataFrame:
    return step_windows.windows(shard).join(module_runs.main_programs(shard), on="device_key", how="left")


def _compared(arrivals: pl.DataFrame, who: list[str]) -> pl.DataFrame:
    """A row per meeting and member.

    `late_ps` is the last one's distance from the others. Several may be late together, as the devices of
    a host are: those nearer to the last than to the first, unless they are most. `delay` is their distance
    from the rest, as far as that stalled the rest, and `chance` is their share of the members.
    """
    at, meeting, is_late = pl.col("at"), ["run", "meeting"], pl.col("is_late")
    members = (
        arrivals.lazy()
        .group_by("meeting", *who)
        .agg(pl.col("at", "group", "turn", "end", "stalled_ps").max(), pl.col("start").min())
        .filter(pl.len().over(meeting) > 1)
        .with_columns(pl.col("start").min().over(meeting), at=at - at.max().over(meeting))
        .with_columns(is_late=at > at.min().over(meeting) / 2)
    )
    distance = at.filter(is_late).mean() - at.filter(~is_late).mean()
    stall = pl.col("stalled_ps").filter(~is_late).mean()
    of_meetings = members.group_by(meeting).agg(
        late_ps=-at.filter(at < 0).median().cast(pl.Int64),  # all that tie for last count, unless all tie
        delay=pl.when(is_late.any(), is_late.mean() <= 0.5).then(pl.min_horizontal(distance, stall)),
        chance=is_late.mean(),
    )
    judged = members.join(of_meetings, on=meeting)
    return computed(
        judged.with_columns(pl.when(at == 0).then("late_ps").name.keep(), pl.col("delay").fill_null(0))
    )


def _surprise(share: pl.Expr, chance: pl.Expr) -> pl.Expr:
    """Per trial, minus the log of a bound on the chance of so large a share (Chernoff's)."""
    rest = pl.when(share < 1).then((1 - share) * ((1 - share) / (1 - chance)).log()).otherwise(0)
    return pl.when(share > chance).then(share * (share / chance).log() + rest).otherwise(0)


def _evidence(compared: pl.LazyFrame, who: list[str]) -> pl.LazyFrame:
    """Each member's `share` of the delay, the share that `chance` gives it, and the number of `trials`.

    Each turn is one trial, since the collectives of a step come late together. Long delays weigh more.
    """
    delay, chance, weight = pl.col("delay"), pl.col("chance"), pl.col("weight")
    # The groups of a mesh's axes wait at the same time, so their delays do not add up.
    turns = (
        compared.with_columns(
            of_group=delay.sum().over(*who, "turn", "group"),
            share=delay * pl.col("is_late"),
            chance=delay * chance,
        )
        .group_by(*who, "turn")
        .agg(
            pl.col("start").min(),
            pl.col("end").max(),
            pl.sum("share", "chance", "delay"),
            pl.max("of_group"),
        )
        .with_columns(pl.col("share", "chance") / delay, delay="of_group")
    )
    longest = delay.filter(delay > 0).top_k(REPEATS).min().over(who)  # One-offs count only as much.
    share, chance = ((weight * pl.col(name).fill_nan(0)).sum() / weight.sum() for name in ("share", "chance"))
    time = (pl.col("end").max() - pl.col("start").min()) - (delay - weight).sum()
    return (
        turns.with_columns(weight=pl.min_horizontal(delay, longest))
        .group_by(who)
        .agg(
            share=share.fill_nan(0),
            chance=chance.fill_nan(0),
            trials=(weight.sum() ** 2 / (weight**2).sum()).fill_nan(0),
            turns=pl.len(),
            is_steady=(pl.col("share").fill_nan(0) == 1).all() & (delay.max() <= _STEADY * delay.min()),
            delayed_share=(weight.sum() / pl.max_horizontal(time, weight.sum())).fill_nan(0),
        )
    )


def _verdicts(evidence: pl.LazyFrame) -> pl.LazyFrame:
    """Add the `verdict` and the `lost_share`."""
    share, chance, lost = pl.col("share"), pl.col("chance"), pl.col("lost_share")
    needed = (pl.len().over("run") / FALSE_ALARMS).log()
    may_be_chance = (pl.col("trials") * _surprise(share, chance) < needed) & ~pl.col("is_steady")
    verdict = (
        pl.when(pl.col("turns") < REPEATS)
        .then(pl.lit("too few to tell"))
        .when(may_be_chance, pl.col("turns") * -chance.log() < needed)
        .then(pl.lit("too few to tell"))
        .when(may_be_chance)
        .then(pl.lit("within chance"))
        .when(lost < NOISE)
        .then(pl.lit("too small to matter"))
        .otherwise(pl.lit("straggler"))
    )
    excess = ((share - chance) / (1 - chance)).clip(0)
    # With so few turns, a one-off cannot be told from a habit.
    lost_share = pl.when(pl.col("turns") >= REPEATS).then(excess * pl.col("delayed_share"))
    return evidence.with_columns(lost_share=lost_share).with_columns(verdict=verdict)


def _stragglers(met: pl.DataFrame, windows: pl.DataFrame, by: str, on: str | None) -> pl.DataFrame:
    who, late = membership.DEVICE if by == "device" else HOST, pl.col("late_ps")
    if not met.height and windows.n_unique(who) == windows["run"].n_unique():
        return STRAGGLERS.empty()
    offsets = met.group_by(HOST).agg(pl.col("clock_offset_ps").max())
    parts = []
    if on != "steps":
        parts.append(_compared(_at_collectives(met), who).with_columns(basis=pl.lit("collectives")))
        windows = windows.join(parts[0], on="run", how="anti")
    if on == "steps" or (on is None and windows.height):
        ends = _at_ends_of_steps(windows, offsets, must_wait=on is None)
        parts.append(_compared(ends, who).with_columns(basis=pl.lit("steps")))
    compared = pl.concat(parts, how="vertical_relaxed").lazy()
    return STRAGGLERS.conform(
        computed(
            compared.group_by(*who, "basis")
            .agg(
                compared=pl.len(),
                times_last=late.count(),
                mean_late_ps=late.mean(),
                total_late_ps=exact_sum(late),
            )
            .join(_verdicts(_evidence(compared, who)), on=who, nulls_equal=True)
            .join(offsets.lazy(), on=HOST, how="left")
            .with_columns(
                last_share=pl.col("times_last") / pl.col("compared"),
                is_straggler=pl.col("verdict").replace_strict(
                    {"straggler": True, "too few to tell": None}, default=False
                ),
            )
            .sort("run", pl.col("verdict") != "straggler", -pl.col("total_late_ps"), *who[1:])
        )
    )


def step_ends() -> Plan:
    return steps.of_main_cores(_windows)


def among(met: Plan, ends: Plan, by: str = "device", on: str | None = None) -> Plan:
    """The table, from some rows of `meetings.plan` and of `step_ends`."""
    return Combined(_stragglers, met, ends, by, on)


def plan(by: str = "device", on: str | None = None) -> Plan:
    require("by", by, ["device", "host"])
    require("on", on or "steps", ["collectives", "steps"])
    return among(meetings.plan(), step_ends(), by, on)


ANSWER = Answer(
    table=STRAGGLERS,
    plan=plan,
    unit="run",
    flags={
        "by": Flag("default: device", ("device", "host"), "device"),
        "on": Flag("default: collectives, or steps where there are none", ("collectives", "steps")),
    },
    shown="device verdict basis compared times_last last_share mean_late_ps total_late_ps clock_offset_ps",
    why_empty="no two devices or hosts share a collective or a step",
)
