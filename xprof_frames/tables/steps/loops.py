"""Steps where nothing marks them: the turns of the loop that a host's programs make.

Each run of the main program is the anchor of a turn. Programs are compared by their `family`, the name
without its number, so the loop goes on after a recompile. Other programs that come with most turns are part
of them.
"""

import polars as pl

from xprof_frames.core import names

_DEVICE = "device_key"
_FAMILY = ["host_key", "family"]
_PROGRAM = [_DEVICE, "module", "program_id"]
_LEAST_TURNS = 3
# A loop must take this share of the longest family's time, and an anchor this share of the usual anchor's.
_LEAST_SHARE = 0.1
_TIME = pl.col("duration_ps").cast(pl.Float64)


def _main_family(runs: pl.DataFrame) -> pl.DataFrame:
    """The runs of the family that took most time on its host. One that repeats is preferred to a one-off."""
    families = runs.group_by(_FAMILY).agg(time=_TIME.sum(), turns=pl.col(_DEVICE).unique_counts().max())
    is_notable = pl.col("time") >= _LEAST_SHARE * pl.col("time").max().over("host_key")
    repeats = is_notable & (pl.col("turns") >= _LEAST_TURNS)
    main = families.sort(repeats, "time", "family").unique("host_key", keep="last")
    return runs.join(main, on=_FAMILY, how="semi", nulls_equal=True, maintain_order="left")


def _anchors(runs: pl.DataFrame) -> pl.Series:
    """The `event_id` of each anchor: the main family's runs, but for tiny ones and parts of a cycle."""
    found = _main_family(runs.with_columns(whole=_TIME.sum().over(_DEVICE))).with_row_index("position")
    position, stride, time = pl.col("position"), pl.col("position").diff(), pl.col("time")
    programs = found.group_by(_PROGRAM).agg(
        time=_TIME.sum(),
        usual=_TIME.median(),
        dominates=2 * _TIME.sum() > pl.col("whole").first(),
        first=position.min(),
        last=position.max(),
        takes_turns=(pl.len() >= _LEAST_TURNS) & (stride.min() == stride.max()) & (stride.min() > 1),
    )
    # Namesakes that take strict turns, such as a forward and a backward graph, make one step.
    cycle = (pl.col("first") > pl.col("last").cum_max().shift()).fill_null(True).cum_sum()
    is_head = pl.struct("dominates", "takes_turns", "time").rank("ordinal", descending=True) == 1
    chosen = (
        programs.filter(pl.col("usual") >= _LEAST_SHARE * pl.col("usual").get(time.arg_max()).over(_DEVICE))
        .sort("first")
        .with_columns(cycle=cycle)
        .filter((is_head | ~pl.col("takes_turns").any()).over("cycle"))
    )
    return found.join(chosen, on=_PROGRAM, how="semi", nulls_equal=True)["event_id"]


def _turns(members: pl.DataFrame) -> pl.DataFrame:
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
    leading = pl.when(first + last == usual.first()).then(first - 1).otherwise(by_pause).over(_DEVICE)
    in_this_slot = ahead.get(pl.col("pause").fill_null(0).arg_max()).over(_DEVICE, "slot")
    is_ahead = (
        pl.when(slot == turns)
        .then(size - ahead >= usual - leading)
        .otherwise(ahead <= pl.when("is_inner", size != usual).then(in_this_slot).otherwise(leading))
    )
    return members.select("event_id", step=slot - 1 + is_ahead.cast(pl.Int64))


def steps_of(runs: pl.DataFrame) -> pl.DataFrame:
    """The `event_id` and `step` of the runs that have one. Rows with no `module_run` are other work."""
    runs = runs.with_columns(family=names.without_number(pl.col("module"))).sort(
        _DEVICE, "start_ps", "event_id"
    )
    is_anchor, slot, turns, step = map(pl.col, ("is_anchor", "slot", "turns", "step"))
    slots = slot.filter(~is_anchor).n_unique()
    runs = (
        runs.with_columns(
            is_anchor=pl.col("event_id").is_in(_anchors(runs.drop_nulls("module_run")).implode())
        )
        .with_columns(
            slot=is_anchor.cast(pl.Int64).cum_sum().shift(fill_value=0).over(_DEVICE),
            turns=is_anchor.cast(pl.Int64).sum().over(_DEVICE),
        )
        .filter(turns > 0)
        .with_columns(is_member=is_anchor | ((slots >= 2) & (2 * slots >= turns)).over(_DEVICE, "family"))
    )
    # Eager programs can share a name by chance. With strays between most of them, they are no loop.
    is_stray = ~pl.col("is_member") & slot.is_between(1, turns - 1)
    runs = runs.filter((2 * slot.filter(is_stray).n_unique() <= turns.first()).over(_DEVICE))
    found = _turns(runs.filter("is_member", turns > 1))
    # With a single turn nothing can recur, so the step takes the runs that are close to its anchor.
    pause = pl.col("start_ps") - pl.col("end_ps").shift()
    burst = (pause > _TIME.filter(is_anchor).first()).fill_null(True).cum_sum()
    is_close = (burst == burst.filter(is_anchor).first()).over(_DEVICE)
    return (
        runs.join(found, on="event_id", how="left", maintain_order="left")
        .with_columns(pl.coalesce(step, pl.when(turns == 1, is_close).then(0)))
        # A run between two runs of one step belongs to that step.
        .with_columns(
            pl.when(step.forward_fill() == step.backward_fill()).then(step.forward_fill()).over(_DEVICE)
        )
        .filter(step.is_between(0, turns - 1))
        .select("event_id", "step")
    )
