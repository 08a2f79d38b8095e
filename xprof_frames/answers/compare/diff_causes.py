"""Where the change in step time went: compute, communication, and idle time by cause."""

import polars as pl

from xprof_frames.answers.compare import diff_pairs
from xprof_frames.answers.compare.diff import DIFF
from xprof_frames.answers.idle.idle_stretches import CAUSES
from xprof_frames.support.errors import UsageError

_NAMES = {
    "compute_share": "compute",
    "exposed_collective_share": "exposed collective",
    "exposed_copy_share": "exposed copy",
    **{f"idle_{cause}_share": f"idle: {cause}" for cause in CAUSES},
}


def has_step_time(split: pl.DataFrame) -> bool:
    return split.drop_nulls(["mean_step_time_ps", "total_time_ps"]).height > 0


def _parts(title: str, split: pl.DataFrame) -> pl.Series:
    """The time per step of each of `_NAMES`."""
    if not has_step_time(split):
        raise UsageError(f"by='cause' needs two steady steps in a row, and {title} has none; see steps()")
    return split.select(pl.col(list(_NAMES)) * pl.col("mean_step_time_ps")).transpose().to_series().round()


def diff(base: tuple[str, pl.DataFrame], new: tuple[str, pl.DataFrame]) -> pl.DataFrame:
    """The change in each part of the mean step time. A side is a run's name and its `overview.time_split`."""
    before, after = pl.col("base_time_ps"), pl.col("new_time_ps")
    base_parts, new_parts = (_parts(*side) for side in diff_pairs.titled(base, new).items())
    parts = pl.DataFrame(
        {"name": list(_NAMES.values()), "base_time_ps": base_parts, "new_time_ps": new_parts}
    )
    return DIFF.conform(
        parts.filter(before + after > 0)
        .with_columns(
            change_ps=after - before,
            relative_change=diff_pairs.relative_change(before, after),
            impact_share=(after - before) / before.sum(),
            status=diff_pairs.status(before == 0, after == 0),
            per=pl.lit("step"),
            base_run=pl.lit(base[0]),
            run=pl.lit(new[0]),
        )
        .sort(-pl.col("change_ps"), "name")
    )
