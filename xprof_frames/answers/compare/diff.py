"""What got slower between two runs."""

import polars as pl

from xprof_frames.answers.compare import diff_matching, diff_pairs, diff_samples
from xprof_frames.answers.compare.diff_samples import Samples
from xprof_frames.answers.costs.group_by import check_depth
from xprof_frames.core.running.runner import Plan
from xprof_frames.core.schema import Table, flag, integer, real, shared, text
from xprof_frames.support.cutoffs import NOISE, REPEATS
from xprof_frames.support.errors import UsageError, listing, require

DIFF = Table(
    "diff",
    "op, or group of `by`; largest regression first",
    name=text("Its name in the new run, or in the base if it was removed."),
    base_time_ps=integer("Mean self time in the base, per step and device or per call; 0 if it was added."),
    new_time_ps=integer("The same in the new run."),
    change_ps=integer("New less base."),
    relative_change=real("That over the base: 0.1 is 10% slower."),
    is_significant=flag("Whether the change is beyond `noise_ps`; null with under three samples."),
    noise_ps=integer(
        "Three standard deviations of the difference of two samples; at least 2% of the base, "
        "and on a CPU 20 µs."
    ),
    impact_share=real("The change as a part of the base's whole op time. These add up to the total change."),
    status=text("`matched`, `added` or `removed`."),
    matched_by=text("What the two had in common."),
    base_name=text("Its name in the base."),
    **shared("category", "scope", "core_type"),
    per=text("`step` or `call`."),
    base_run=text("The base."),
    run=text("The new run."),
)
GROUPS = (
    "op",
    "category",
    "scope",
    "module",
    "phase",
    "layer",
    "iteration",
    "dtype",
    "family",
    "source_line",
    "user_line",
)
_SPREADS = 3  # standard deviations, for a significant change
# A CPU's op can take this much longer in every step of one process than of the next, as in the suite `noise`.
_CPU_DRIFT_PS = 20 * 10**6


def plan(by: str = "op", per: str | None = None, depth: int | None = None) -> Plan:
    """What `diff` needs of each run."""
    require("by", by, GROUPS)
    require("per", per or "step", ["step", "call"])
    check_depth([by], depth)
    return diff_samples.plan(by, per, depth)


def _changes(pairs: pl.DataFrame) -> pl.DataFrame:
    """Add how much each pair changed, and whether that is more than noise."""
    before, after = pl.col("base_mean").fill_null(0), pl.col("mean").fill_null(0)
    change, weight = after - before, pl.coalesce("base_weight", "weight")
    spread = (pl.col("variance").fill_null(0) + pl.col("base_variance").fill_null(0)).sqrt()
    has_enough_samples = pl.min_horizontal("samples", "base_samples") >= REPEATS
    drift = pl.when(pl.coalesce("core_type", "base_core_type") == "CPU").then(_CPU_DRIFT_PS)
    noise = pl.when(has_enough_samples).then(pl.max_horizontal(_SPREADS * spread, NOISE * before, drift))
    describing = (name for name in ("name", "category", "scope", "core_type") if name in pairs.columns)
    return pairs.with_columns(pl.coalesce(name, f"base_{name}") for name in describing).with_columns(
        base_time_ps=before.round(),
        new_time_ps=after.round(),
        change_ps=after.round() - before.round(),
        relative_change=diff_pairs.relative_change(before, after),
        noise_ps=noise,
        is_significant=change.abs() > noise,
        impact_share=(change * weight / (before * weight).sum().over("core_type")).fill_nan(None),
        status=diff_pairs.status(pl.col("base_row").is_null(), pl.col("new_row").is_null()),
    )


def diff(
    base: tuple[str, Samples], new: tuple[str, Samples], by: str = "op", per: str | None = None
) -> pl.DataFrame:
    """The change in each op's or group's time. A side is a run's name, and the result of `plan` on it."""
    sides = diff_pairs.titled(base, new)
    for title, samples in sides.items():
        if not samples.groups.height:
            raise UsageError(
                f"{title} has no ops, and so no times to compare. For memory, use metric='peak_bytes'"
            )
    per = diff_samples.choose_per(sides, per)
    mix = diff_samples.mix_of_kinds(*sides.values())
    before, after = (diff_samples.measure(samples, per, mix) for samples in sides.values())
    pairs = diff_matching.matched(before, after, by, per)
    if not pairs["matched_by"].count():
        of_base, of_new = (listing(each.sort("mean", descending=True)["name"], 5) for each in (before, after))
        raise UsageError(
            f"the profiles have no {by} in common. The base has: {of_base}. The new one has: {of_new}"
        )
    changes = _changes(pairs).with_columns(per=pl.lit(per), base_run=pl.lit(base[0]), run=pl.lit(new[0]))
    return DIFF.conform(changes.sort(-pl.col("change_ps"), "name", "core_type", "base_name"))
