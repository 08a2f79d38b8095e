"""Steps where nothing marks them: the pattern in which a device's programs repeat.

One run in each step is its anchor. Programs are compared by their `family`, the name without its number, so
the loop goes on after a recompile. With M for the family that takes most time:

    M s M s M s       each M is an anchor, and s, which comes with most of them, is part of their steps
    P M M P M M M     P is a pass of the model too, such as a prefill, so it is a step of its own kind
    M M M u M M M u   u is an update: it has no matrix products, and closes a step of microbatches
    F F M M F F M M   as many F as M, as in a pipeline: a step ends when M has caught up
"""

import polars as pl

from xprof_frames.core import names
from xprof_frames.core.shard import Shard
from xprof_frames.hlo import programs
from xprof_frames.support.cutoffs import REPEATS
from xprof_frames.support.frames import computed

_DEVICE = "device_key"
_FAMILY, _PROGRAM = [_DEVICE, "family"], [_DEVICE, "module", "program_id"]
_LEAST_SHARE = 0.1  # of the main program's time, for another to matter
_TIME = pl.col("duration_ps").cast(pl.Float64)
_OUTLINES = pl.Schema(
    {"family": pl.String, "host_key": pl.UInt32, "multiplies": pl.Boolean, "reads": pl.Int64}
)


def matters(time: pl.Expr, usual: pl.Expr, group: str) -> pl.Expr:
    """Whether a program takes a notable part of its group's `time`, or runs as long as one that does."""
    is_large = time >= _LEAST_SHARE * time.max()
    return (is_large | (2 * usual >= usual.filter(is_large).min())).over(group)


def _families(runs: pl.LazyFrame) -> pl.LazyFrame:
    """Each device's families. The one that `is_main` takes most time; one that repeats beats a one-off."""
    time, count = pl.col("time"), pl.col("count")
    families = runs.group_by(_FAMILY).agg(
        pl.col("host_key").first(),
        pl.col("program_id").get(_TIME.arg_max()),
        time=_TIME.sum(),
        usual=_TIME.median(),
        count=pl.len().cast(pl.Int64),
    )
    repeats = (time >= _LEAST_SHARE * time.max().over(_DEVICE)) & (count >= REPEATS)
    rank = pl.struct(repeats.alias("repeats"), "time", "family").rank("ordinal", descending=True)
    # A device that does next to nothing, such as one that only gathers metrics, has no loop of its own.
    is_busy = time.max().over(_DEVICE) >= _LEAST_SHARE * time.max().over("host_key")
    return families.with_columns(is_main=rank.over(_DEVICE) == 1).filter(is_busy)


def _with_outlines(shard: Shard, families: pl.DataFrame) -> pl.LazyFrame:
    """Add whether each family `multiplies` matrices, and the bytes that it `reads`; null without its HLO."""
    rows = families.select("family", "host_key", "program_id").unique(["family", "host_key"]).rows()
    models = [(family, host, programs.model(shard, host, number)) for family, host, number in rows]
    known = [
        (family, host, model.multiplies, model.argument_bytes) for family, host, model in models if model
    ]
    outlines = pl.LazyFrame(known, _OUTLINES, orient="row")
    return families.lazy().join(outlines, on=["family", "host_key"], how="left", nulls_equal=True)


def _of_main(name: str) -> pl.Expr:
    return pl.col(name).filter("is_main").first().over(_DEVICE)


def _is_regular(turn: pl.Expr) -> pl.Expr:
    """Whether these positions among the main runs lie at one distance from each other, of two or more."""
    stride = turn.diff()
    are_enough = (turn.len() >= REPEATS) | (turn.first() == stride.min())
    return ((stride.min() == stride.max()) & (stride.min() > 1) & are_enough).fill_null(False)


def _other_anchors(shard: Shard, runs: pl.LazyFrame, families: pl.DataFrame) -> pl.LazyFrame:
    """The `event_id` and `role` of runs that are a `kind` of step, an `update`, or the `end` of a cycle."""
    turn, count, usual, time = pl.col("turn"), pl.col("count"), pl.col("usual"), pl.col("time")
    ordered = runs.join(families.lazy(), on=_FAMILY, nulls_equal=True, maintain_order="left").with_columns(
        turn=pl.col("is_main").cast(pl.Int64).cum_sum().over(_DEVICE),
        nth=pl.int_range(pl.len()).over(_FAMILY),
    )
    # The main runs are furthest ahead of another family when a cycle of both ends.
    lead = turn - pl.col("nth")
    ends = turn.filter(lead == lead.max())
    seen = ordered.group_by(_FAMILY).agg(
        turns=turn.n_unique(), is_regular=_is_regular(turn), ends=ends, is_cyclic=_is_regular(ends)
    )
    turns, main_count = pl.col("turns"), _of_main("turns")
    takes_turns = (2 * turns >= main_count) & (count < REPEATS * turns)
    looks_like_pass = (usual >= _of_main("usual")) | (
        (count >= 2 * turns) & (usual >= _LEAST_SHARE**2 * _of_main("usual"))
    )
    is_pass = pl.when(_of_main("multiplies")).then("multiplies").fill_null(looks_like_pass)
    has_weights = (2 * pl.col("reads") >= _of_main("reads")).fill_null(
        time >= _LEAST_SHARE**2 * _of_main("time")
    )
    role = (
        pl.when("is_main")
        .then(None)
        .when("is_regular", ~is_pass, has_weights)
        .then(pl.lit("update"))
        .when(~matters(time, usual, _DEVICE) | takes_turns)
        .then(None)
        .when("is_cyclic", (count - main_count).abs() * pl.col("ends").list.len() < main_count)
        .then(pl.lit("end"))
        .when(is_pass)
        .then(pl.lit("kind"))
    )
    judged = _with_outlines(shard, families).join(seen, on=_FAMILY, nulls_equal=True).with_columns(role=role)
    # An update outranks a cycle, which outranks kinds. Of several updates or cycles, the longest counts.
    strength = pl.col("role").cast(pl.Enum(["kind", "end", "update"]))
    judged = judged.drop_nulls("role").filter(strength == strength.max().over(_DEVICE))
    judged = judged.filter((pl.col("role") == "kind") | (time == time.max().over(_DEVICE)))
    own = ordered.join(
        judged.filter(pl.col("role") != "end").select(*_FAMILY, "role"), on=_FAMILY, nulls_equal=True
    )
    last = ordered.filter("is_main").join(
        judged.filter(role="end").select(_DEVICE, "role", "ends"), on=_DEVICE
    )
    last = last.filter(pl.col("ends").list.contains(turn) | (turn == turn.max().over(_DEVICE)))
    return pl.concat(each.select(_DEVICE, "event_id", "role") for each in (own, last))


def _main_runs(runs: pl.LazyFrame, families: pl.LazyFrame) -> pl.LazyFrame:
    """The main family's runs, but for tiny ones. Of namesakes that take strict turns, one stands for all."""
    main = runs.join(
        families.filter("is_main"), on=_FAMILY, how="semi", nulls_equal=True, maintain_order="left"
    )
    position, stride, time = pl.col("position"), pl.col("position").diff(), pl.col("time")
    namesakes = (
        main.with_row_index("position")
        .group_by(_PROGRAM)
        .agg(
            time=_TIME.sum(),
            usual=_TIME.median(),
            count=pl.len(),
            first=position.min(),
            last=position.max(),
            takes_turns=(pl.len() >= REPEATS) & (stride.min() == stride.max()) & (stride.min() > 1),
        )
    )
    cycle = (pl.col("first") > pl.col("last").cum_max().shift()).fill_null(True).cum_sum()
    is_head = pl.struct("takes_turns", "time").rank("ordinal", descending=True) == 1
    has_streaks = pl.max("count") >= REPEATS * (pl.sum("count") - pl.max("count"))  # as decodes do
    chosen = (
        namesakes.filter(
            matters(time, pl.col("usual"), _DEVICE)
            | (pl.col("usual") >= _LEAST_SHARE * pl.col("usual").get(time.arg_max()).over(_DEVICE))
        )
        .sort("first")
        .with_columns(cycle=cycle)
        .filter((is_head | ~pl.col("takes_turns").any() | has_streaks).over("cycle"))
    )
    return main.join(chosen, on=_PROGRAM, how="semi", nulls_equal=True).select(_DEVICE, "event_id")


def _anchors(shard: Shard, runs: pl.LazyFrame) -> pl.LazyFrame:
    """The `event_id` of each anchor, and whether it `closes` its step."""
    count = pl.col("count")
    families = computed(_families(runs).filter(pl.col("is_main") | (count > 1)))
    anchors = _main_runs(runs, families.lazy())
    if families["is_main"].all():
        return anchors.select("event_id", closes=False)
    # Of the main family, only the anchors count.
    side = runs.join(families.lazy().filter("is_main"), on=_FAMILY, how="anti", nulls_equal=True)
    counted = pl.concat([side, runs.join(anchors, on="event_id", how="semi")]).sort(
        _DEVICE, "start_ps", "event_id"
    )
    others = computed(_other_anchors(shard, counted, families)).lazy()
    anchors = anchors.join(others.filter(pl.col("role") != "kind"), on=_DEVICE, how="anti")
    return pl.concat([anchors, others], how="diagonal").select(
        "event_id", closes=pl.col("role").eq_missing("update")
    )


def _turns(members: pl.LazyFrame) -> pl.LazyFrame:
    """The `event_id` and `step` of the anchors and of the runs that recur with them.

    A `slot` is an anchor and the runs since the previous one. The `leading` runs just before an anchor
    belong to its step, and the earlier ones to the step before. The partial slots at the capture's edges
    show how many lead, if together they make a whole slot. Otherwise a step starts at the longest pause.
    """
    slot, turns, ahead, size = map(pl.col, ("slot", "turns", "ahead", "size"))
    members = members.with_columns(
        pause=(pl.col("start_ps") - pl.col("end_ps").shift()).over(_DEVICE),
        ahead=(pl.len() - 1 - pl.int_range(pl.len())).over(_DEVICE, "slot"),  # runs until the slot's anchor
        size=pl.len().cast(pl.Int64).over(_DEVICE, "slot"),
        is_inner=slot.is_between(1, turns - 1),
    ).with_columns(
        usual=size.filter("is_inner", "is_anchor").mode().min().over(_DEVICE),
        usual_pause=pl.col("pause").filter("is_inner").median().over(_DEVICE, "ahead"),
    )
    usual, first, last = pl.col("usual"), (slot == 0).sum(), (slot == turns).sum()
    by_pause = ahead.get(pl.when(ahead < usual).then("usual_pause").arg_max())
    by_edges = pl.when(first + last == usual.first()).then(first - 1).otherwise(by_pause)
    leading = pl.when(pl.col("closes").any()).then(usual.first() - 1).otherwise(by_edges).over(_DEVICE)
    in_this_slot = ahead.get(pl.col("pause").fill_null(0).arg_max()).over(_DEVICE, "slot")
    is_ahead = (
        pl.when(slot == turns)
        .then(size - ahead >= usual - leading)
        .otherwise(ahead <= pl.when("is_inner", size != usual).then(in_this_slot).otherwise(leading))
    )
    return members.select("event_id", step=slot - 1 + is_ahead.cast(pl.Int64))


def steps_of(shard: Shard, work: pl.DataFrame) -> pl.DataFrame:
    """The `event_id` and `step` of the runs that have one. Rows with no `module_run` are other work."""
    runs = (
        work.with_columns(family=names.without_number(pl.col("module")))
        .sort(_DEVICE, "start_ps", "event_id")
        .lazy()
    )
    is_anchor, slot, turns, step = map(pl.col, ("is_anchor", "slot", "turns", "step"))
    slots = slot.filter(~is_anchor).n_unique()
    runs = (
        runs.join(
            _anchors(shard, runs.drop_nulls("module_run")), on="event_id", how="left", maintain_order="left"
        )
        .with_columns(is_anchor=pl.col("closes").is_not_null())
        .with_columns(
            slot=is_anchor.cast(pl.Int64).cum_sum().shift(fill_value=0).over(_DEVICE),
            turns=is_anchor.cast(pl.Int64).sum().over(_DEVICE),
        )
        .filter(turns > 0)
        .with_columns(is_member=is_anchor | ((slots >= 2) & (2 * slots >= turns)).over(_DEVICE, "family"))
    )
    # Eager programs can share a name by chance. With strays between most of them, they are no loop.
    is_stray = ~pl.col("is_member") & slot.is_between(1, turns - 1)
    runs = computed(runs.filter((2 * slot.filter(is_stray).n_unique() <= turns.first()).over(_DEVICE))).lazy()
    numbered = _turns(runs.filter("is_member", turns > 1))
    # With a single turn nothing can recur, so the step takes the runs that are close to its anchor.
    pause = pl.col("start_ps") - pl.col("end_ps").shift()
    burst = (pause > _TIME.filter(is_anchor).first()).fill_null(True).cum_sum()
    is_close = (burst == burst.filter(is_anchor).first()).over(_DEVICE)
    return computed(
        runs.join(numbered, on="event_id", how="left", maintain_order="left")
        .with_columns(pl.coalesce(step, pl.when(turns == 1, is_close).then(0)))
        # A run between two runs of one step belongs to that step.
        .with_columns(
            pl.when(step.forward_fill() == step.backward_fill()).then(step.forward_fill()).over(_DEVICE)
        )
        .filter(step.is_between(0, turns - 1))
        .select("event_id", "step")
    )
