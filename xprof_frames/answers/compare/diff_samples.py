"""The time of ops per step or per call, with its spread: what a diff compares."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from xprof_frames.answers.compare import diff_kinds, diff_matching
from xprof_frames.backends.base.executions import execution_column
from xprof_frames.core import devices, names
from xprof_frames.core.running.runner import Combined, PerShard, Plan, stacked, summed
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.support.arrays import first_alike
from xprof_frames.support.cutoffs import NEARLY_ALL
from xprof_frames.support.errors import UsageError
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_annotations, step_marks
from xprof_frames.tables.timeline import step_windows

_FACTS = [
    *("module", "category", "scope", "framework_op", "shape", "source_file", "source_line"),
    *("long_name", "layer", "phase", "operand_dtype"),
]
_GROUP = ["on_device", "group"]
_SAMPLES = pl.col("samples")


class Samples(NamedTuple):
    """What one pass over a run gives. A `group` is the hash of an op, or of a value of `by`."""

    groups: pl.DataFrame  # what describes each group
    steady: pl.DataFrame  # the steady steps of each device
    per_step: pl.DataFrame  # each group's time in each of those steps
    per_call: pl.DataFrame  # each group's number of calls, and the sums of their times and squares
    guessed: pl.DataFrame  # the modules whose runs stand in for steps, and the op time that those hold

    @property
    def on_device(self) -> bool:
        """Whether device ops are compared. Host ops are only where the run has no others."""
        return self.groups["on_device"].any()


def _iteration_of(shard: Shard, ran: pl.DataFrame) -> pl.DataFrame:
    side_ops = ops.ops_of(shard, "main")
    return pl.DataFrame({name: ops.column(shard, side_ops, ran, name) for name in ("core_type", "iteration")})


@per_filter
def _iterations(shard: Shard) -> pl.DataFrame:
    return _iteration_of(shard, ops.ops_of(shard, "main").executions).unique(maintain_order=True)


def _group_rows(shard: Shard, groups: pl.DataFrame, by: str, ran: pl.DataFrame) -> pl.Series:
    """For each execution, the first row of `groups` that has its group."""
    if by != "iteration":
        return pl.Series(first_alike(groups)).gather(ran["op"])
    turns = _iterations(shard)
    return _iteration_of(shard, ran).join(
        turns.with_row_index(), on=turns.columns, how="left", nulls_equal=True, maintain_order="left"
    )["index"]


def _groups(shard: Shard, by: str, depth: int | None) -> pl.DataFrame:
    """The `group` of each definition, or with `by='iteration'` of each iteration and core type."""
    if by.endswith("_line"):
        place = [by.replace("line", "file"), by]
        known = ops.facts(shard, "core_type", "framework_op", "layer", *place)
        known = known.select("core_type", *place, *diff_matching.line_keys(*place))
        group = pl.struct("core_type", *place).hash()
        return known.with_columns(pl.col("name").fill_null("(none)"), on_device=ops.ON_DEVICE, group=group)
    if by == "iteration":
        known = _iterations(shard).select("core_type", pl.col(by).cast(pl.String))
    else:
        known = ops.facts(shard, "core_type", *(["program_id", "name", *_FACTS] if by == "op" else [by]))
    if by != "op":
        label = (names.scope_to_depth(pl.col(by), depth) if depth else pl.col(by)).fill_null("(none)")
        known = known.select("core_type", label.alias(by), name=label, program_id=0)
    return known.with_columns(
        on_device=ops.ON_DEVICE, group=pl.struct("core_type", "program_id", "name").hash()
    )


def _distinct_groups(shard: Shard, by: str, depth: int | None) -> pl.DataFrame:
    return _first_of_each([_groups(shard, by, depth)])


def _first_of_each(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return stacked(parts).unique("group", keep="first", maintain_order=True)


def _steady(shard: Shard) -> pl.DataFrame:
    return step_windows.windows(shard).filter(step_windows.IS_STEADY, "is_timed", pl.col("ops") > 0)


@per_filter
def _in_steps(shard: Shard) -> pl.DataFrame:
    """The executions with their `step`, and `is_marked` where they lie within it.

    What runs between two steps counts for the first. The last step takes what follows within twice the
    usual gap.
    """
    timed = ops.timed(shard)
    timed = devices.described(shard, timed, "leader_key").with_columns(
        step_marks.step_column(shard, timed["event_id"])
    )
    gap = (
        (pl.col("period_ps") - pl.col("duration_ps"))
        .median()
        .over("device_key")
        .clip(0)
        .fill_null(0)
        .cast(pl.Int64)
    )
    reach = pl.coalesce(pl.col("start_ps") + pl.col("period_ps"), pl.col("end_ps") + 2 * gap)
    steps = step_windows.windows(shard.whole).select(
        "step", "start_ps", end_ps=reach, leader_key="device_key"
    )
    outside = timed["step"].is_null().arg_true()
    outside_steps = step_annotations.steps_at(timed[outside], steps, "leader_key")
    return timed.with_columns(
        timed["step"].clone().scatter(outside, outside_steps), is_marked=pl.col("step").is_not_null()
    )


def _guessed(shard: Shard) -> pl.DataFrame:
    """For each device whose steps are runs of a module: that module, and the op time `inside` steps."""
    by_module = step_marks.marks(shard).windows.filter(source="module")["device_key"].unique()
    time, timed = pl.col("self_time_ps").cast(pl.Float64), _in_steps(shard)
    times = (
        timed.filter(pl.col("device_key").is_in(by_module.implode()))
        .group_by("device_key")
        .agg(
            pl.col("op").filter("is_marked").get(time.filter("is_marked").arg_max(), null_on_oob=True),
            inside=time.filter(pl.col("step").is_not_null()).sum(),
            total=time.sum(),
        )
    )
    return times.with_columns(
        ops.facts(shard, "module").select(names.without_number(pl.col("module")))[times["op"]]
    )


def _per_step(shard: Shard, by: str, depth: int | None) -> pl.DataFrame:
    """Each group's `time` in each steady step, summed over the devices."""
    groups = _groups(shard, by, depth).select(_GROUP)
    steady = _steady(shard).select("step", leader_key="device_key")
    timed = _in_steps(shard)
    cells = (
        timed.lazy()
        .with_columns(op=_group_rows(shard, groups, by, timed))
        .join(steady.lazy(), on=steady.columns, how="semi")
        .group_by("op", "step")
        .agg(time=pl.col("self_time_ps").cast(pl.Float64).sum())
        .collect()
    )
    return groups[cells["op"]].hstack(cells.drop("op"))


def _per_call(shard: Shard, by: str, depth: int | None) -> pl.DataFrame:
    """Sums over each group's samples: the executions of an op, or a group's time in each module run."""
    time, count = pl.col("self_time_ps").cast(pl.Float64), pl.col("occurrences")
    side_ops = ops.ops_of(shard, "main")
    groups, ran = _groups(shard, by, depth).select(_GROUP), side_ops.executions
    calls = ran.select(
        "event_id",
        time,
        execution_column(ran, "occurrences"),
        op=_group_rows(shard, groups, by, ran),
    )
    if by == "op" and "execution_id" in ran.columns:
        executions = ran.select(execution_column(ran, "execution_id"))
        calls = calls.hstack(executions).group_by("op", "execution_id").agg(time.sum(), count.max())
    elif by != "op":
        timed = ops.timed(shard)
        runs = timed.select("event_id", module_runs.run_of(shard, timed)).unique("event_id")
        alone = pl.when(pl.col("module_run").is_null()).then("event_id")
        calls = (
            calls.join(runs, on="event_id", how="left")
            .group_by("op", "module_run", alone=alone)
            .agg(time.sum(), count.max())
        )
    sums = (
        calls.lazy()
        .group_by("op")
        .agg(total=time.sum(), squares=(time * time / count).sum(), samples=count.sum())
        .collect()
    )
    return groups[sums["op"]].hstack(sums.drop("op"))


def plan(by: str, per: str | None, depth: int | None) -> Plan:
    """A run's `Samples`. Without `per` it takes both kinds, since the choice depends on the other run too."""
    steady = Combined(
        step_windows.of_stepping_hosts, PerShard(_steady), PerShard(step_windows.unfiltered_counts)
    )
    return Combined(
        Samples,
        PerShard(_distinct_groups, (by, depth), _first_of_each),
        steady,
        PerShard(_per_step, (by, depth), summed(*_GROUP, "step")) if per != "call" else None,
        PerShard(_per_call, (by, depth), summed(*_GROUP)) if per != "step" else None,
        PerShard(_guessed) if not per else None,
    )


def choose_per(sides: Mapping[str, Samples], per: str | None) -> str:
    """`per` if it is given; else `step` where both runs have steps that mean the same, and else `call`."""
    if stepless := [title for title, samples in sides.items() if not samples.steady.height]:
        if per == "step":
            raise UsageError(f"{stepless[0]} has no steady steps; compare with per='call'")
        return "call"
    if per:
        return per
    guesses = [samples.guessed for samples in sides.values()]
    base_modules, new_modules = (set(each.drop_nulls("op")["module"]) for each in guesses)
    are_alike = base_modules == new_modules or not base_modules or not new_modules
    hold_most = all(each["inside"].sum() >= NEARLY_ALL * float(each["total"].sum()) for each in guesses)
    return "step" if are_alike and hold_most else "call"


def _kinds(samples: Samples) -> pl.DataFrame:
    """Each steady `step` with its `kind`, and the number of `devices` that have it."""
    leading = samples.steady.filter(~pl.col("is_helper"), pl.col("device").is_not_null() == samples.on_device)
    return leading.group_by("step").agg(pl.min("kind"), devices=pl.len())


def mix_of_kinds(base: Samples, new: Samples) -> dict[str, float]:
    """The part of the base's steps that each kind has, for the kinds to compare one by one."""
    before, after = (_kinds(each)["kind"].to_list() for each in (base, new))
    counts = {kind: before.count(kind) for kind in diff_kinds.shared(before, after)}
    return {kind: count / sum(counts.values()) for kind, count in counts.items()}


def measure(samples: Samples, per: str, mix: Mapping[str, float]) -> pl.DataFrame:
    """Per op or group: its facts, and the `mean`, `variance` and number of its `samples`.

    Steps of unlike kinds are no noise, so each kind is measured alone, and they are added in this `mix`.
    """
    mean = pl.col("total") / _SAMPLES
    variance = ((pl.col("squares") - pl.col("total") * mean) / (_SAMPLES - 1)).clip(0)
    if per == "step":
        # A sample is a group's time in one steady step, averaged over the devices that have that step.
        part, time = pl.col("part"), pl.col("time") / pl.col("devices")
        steps = _kinds(samples).with_columns(kind="kind" if mix else pl.lit(""))
        steps = steps.with_columns(
            part=pl.col("kind").replace_strict(mix or {"": 1.0}, default=None), samples=pl.len().over("kind")
        )
        sums = (
            samples.per_step.join(steps.drop_nulls("part"), on="step")
            .group_by(*_GROUP, "kind")
            .agg(pl.first("part", "samples"), total=time.sum(), squares=(time**2).sum())
            .group_by(_GROUP)
            .agg(
                _SAMPLES.sum(),
                mean=(part * mean).sum(),
                variance=(part * variance.fill_nan(0).sqrt()).sum() ** 2,
                weight=1,
            )
        )
    else:
        sums = samples.per_call.with_columns(weight=_SAMPLES, mean=mean, variance=variance)
    return samples.groups.filter(on_device=samples.on_device).join(sums, on=_GROUP, maintain_order="left")
