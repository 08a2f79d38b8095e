"""Step times by kind. A run with more prefills among its decodes is not slower for it."""

from collections.abc import Collection

import polars as pl

from xprof_frames.answers.compare.diff_pairs import relative_change

_STALLING = 1.25  # a mean step time above this many medians


def shared(base: Collection[str | None], new: Collection[str | None]) -> list[str]:
    """The kinds to compare one by one. None, if the new run calls a function that the base did not."""

    def functions(kinds: Collection[str | None]) -> set[str]:
        return {part.split(" ")[0] for kind in kinds for part in (kind or "").split(" + ")}

    if len({*base, *new}) < 2 or not functions(new) <= functions(base):
        return []
    return sorted(kind for kind in {*base} & {*new} if kind)


def paired(base: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Two runs' `step_kinds` side by side, most time first. The base's columns start with `base_`."""
    before = base.select("kind", pl.col("steps", "steady_steps", "median_ps", "mean_ps").name.prefix("base_"))
    pairs = new.join(before, on="kind", how="full", coalesce=True, maintain_order="left_right")
    return pairs.with_columns(relative_change=relative_change(pl.col("base_median_ps"), pl.col("median_ps")))


def growth(
    kinds: tuple[pl.DataFrame, pl.DataFrame], runs: tuple[pl.DataFrame, pl.DataFrame]
) -> dict[str, float]:
    """By what part each time of a step grew. The pairs are of `step_kinds` and of `steps.per_run`."""
    times: dict[str, list[tuple[float | None, float | None]]] = {}
    if alike := shared(*(each.filter(pl.col("steady_steps") > 0)["kind"].to_list() for each in kinds)):
        for row in paired(*kinds).filter(pl.col("kind").is_in(alike)).iter_rows(named=True):
            if min(row["steady_steps"], row["base_steady_steps"]) > 1:
                times[f" of {row['kind']}"] = [
                    (row[f"{side}median_ps"], row[f"{side}mean_ps"]) for side in ("base_", "")
                ]
    grown = {}
    if not times and all(each.height for each in runs):
        times[""] = [each["step_time_ps", "mean_step_time_ps"].row(0) for each in runs]
        if all(old_and_now := [each["device_time_ps"].item() for each in runs]):
            grown["device time"] = old_and_now[1] / old_and_now[0] - 1
    for suffix, ((old, old_mean), (now, mean)) in times.items():
        if old and now and old_mean and mean:
            grown = {f"step time{suffix}": now / old - 1, **grown}
            # The median hides stalls that come in only some steps.
            if old_mean > _STALLING * old or mean > _STALLING * now:
                grown[f"mean step time{suffix}"] = mean / old_mean - 1
    return grown
