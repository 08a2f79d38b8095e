"""Why one run differs from another: a few sentences, and small tables that add up to the change."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from xprof_frames.answers.compare import diff_kinds, diff_matching
from xprof_frames.answers.idle import overhead
from xprof_frames.answers.timeline import completeness, step_kinds, steps
from xprof_frames.core import stat_columns
from xprof_frames.core.running.runner import PerShard, Plan, distinct, together
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import budget, described, findings, overview
from xprof_frames.support.cutoffs import NOISE
from xprof_frames.support.markdown import Sections
from xprof_frames.support.units import cell_text, place_text, shorten, time_text

Side = dict[str, pl.DataFrame]  # the result of `plan`
_CAUSE_SHARE = 0.25  # of the change, for a finding to count as its cause
_MOST_ROWS = 5
_BEFORE, _AFTER, _CHANGE = pl.col("before_ps"), pl.col("after_ps"), pl.col("change_ps")


def _versions(shard: Shard) -> pl.DataFrame:
    versions = stat_columns.column(
        shard.space.plane_stats, "jax_version", slice(0, shard.space.planes.height), pl.String
    )
    return versions.drop_nulls().unique().to_frame("jax")


def plan(unread: pl.DataFrame) -> Plan:
    return together(
        overview=overview.plan(unread),
        steps=steps.per_run(),
        kinds=step_kinds.plan(),
        budget=budget.plan(),
        findings=findings.plan(unread),
        ops=described.op_shares(),
        trouble=completeness.plan(unread),
        versions=PerShard(_versions, (), distinct),
    )


def _run(side: Side) -> dict[str, Any]:
    return side["overview"].row(0, named=True)


def obstacles(base: Side, new: Side) -> list[str]:
    """Why the two cannot be compared, or not be trusted."""
    reasons = [
        f"The {name} trace is incomplete: {side['trouble']['message'][0]}."
        for name, side in (("base", base), ("new", new))
        if side["trouble"].height
    ]
    before, after = base["ops"], new["ops"]
    if before.height and after.height:
        modules = [
            set(each["module"].str.replace(r"[.(]\d+\)?$", "").drop_nulls()) for each in (before, after)
        ]
        time = pl.col("self_time_ps")
        alike = after.select(
            time.filter(pl.col("family").is_in(before["family"].implode())).sum() / time.sum()
        )
        if not modules[0] & modules[1] and alike.item() < 0.5:  # A function may only have a new name.
            reasons.append("The runs share no program.")
    return reasons


def _setup(base: Side, new: Side) -> Iterator[str]:
    facts: list[dict[str, Any]] = [
        _run(each) | {"JAX": ", ".join(sorted(each["versions"]["jax"])) or None} for each in (base, new)
    ]
    for name in ("hardware", "devices", "hosts", "JAX"):
        if (before := facts[0][name]) != (after := facts[1][name]):
            yield f"{name[0].upper()}{name[1:]}: {before or 'unknown'} → {after or 'unknown'}"
    for name, run in zip(("base", "new"), facts, strict=True):
        if (run["profiler_share"] or 1) < 1:
            yield f"In the {name} run, {overhead.slowdown(run['profiler_share'])}."


def _with_rest(rows: pl.DataFrame, label: str, step: float) -> pl.DataFrame:
    """The largest changes, and a row for all others."""
    ordered = rows.with_columns(_BEFORE.fill_null(0), _AFTER.fill_null(0)).with_columns(
        change_ps=_AFTER - _BEFORE
    )
    ordered = ordered.sort(-_CHANGE.abs(), label)
    count = min(ordered.filter(_CHANGE.abs() >= NOISE * step / 4).height, _MOST_ROWS)
    rest = ordered[count:].select(pl.lit("all else").alias(label), _BEFORE.sum(), _AFTER.sum(), _CHANGE.sum())
    return pl.concat([ordered[:count], rest], how="diagonal_relaxed") if count else ordered.clear()


def _parts(base: Side, new: Side, step: float) -> pl.DataFrame:
    before, after = (
        each["budget"].select(budget.LABEL, pl.col("time_ps").alias(name))
        for each, name in ((base, "before_ps"), (new, "after_ps"))
    )
    return _with_rest(before.join(after, on="part", how="full", coalesce=True), "part", step)


def _lines(side: Side) -> pl.DataFrame:
    """The time per step at each of the user's lines, or of each family that has none, with its largest op."""
    share, file = pl.col("share"), pl.col("user_file")
    kernel = pl.col("kernels").list.first().str.replace_all(r"^void |[<(].*", "")
    kernel = pl.when("is_attention").then(pl.lit("fused attention")).otherwise(kernel)
    layer = pl.col("layer").str.replace_all(r"\d+(/|$)", "*$1")
    ops = side["ops"].with_columns(
        op=pl.concat_str(
            pl.coalesce(kernel, "category"),
            pl.col("shape").str.extract(r"(\w+\[[\d,]*\])"),
            separator=" ",
            ignore_nulls=True,
        )
    )
    ops = ops.with_columns(*diff_matching.line_keys("user_file", "user_line"), layer)
    without_line = pl.when(file.is_null()).then(pl.col("family").hash())
    lines = (
        ops.with_columns(
            pl.coalesce("name", "family"),
            pl.coalesce(without_line, "ops").alias("ops"),
            pl.coalesce(without_line, "layers").alias("layers"),
        )
        .sort(share, descending=True, maintain_order=True)
        .group_by("user_file", "name", maintain_order=True)
        .agg(
            pl.first("core_type", "file", "ops", "layers", "layer", "op", "user_line"),
            time_ps=share.sum() * _run(side)["mean_step_time_ps"],
        )
    )
    return lines.sort("user_file", "user_line", "name")


def _places(base: Side, new: Side, step: float) -> pl.DataFrame:
    before, after = _lines(base), _lines(new)
    pairs = diff_matching.side_by_side(before, after, diff_matching.LINE_RULES).select(
        place=pl.coalesce("name", "base_name"),
        layer=pl.coalesce("layer", "base_layer"),
        before_ps="base_time_ps",
        after_ps="time_ps",
        was="base_op",
        now="op",
    )
    idle = [
        _run(side)["mean_step_time_ps"] - lines["time_ps"].sum()
        for side, lines in ((base, before), (new, after))
    ]
    rows = pl.concat(
        [pairs, pl.DataFrame({"place": "idle", "before_ps": idle[:1], "after_ps": idle[1:]})],
        how="diagonal_relaxed",
    )
    rows = _with_rest(
        rows.with_columns(pl.col("before_ps", "after_ps").round().cast(pl.Int64)), "place", step
    )
    return rows.select("place", "layer", "before_ps", "after_ps", "change_ps", "was", "now")


def _findings(base: Side, new: Side) -> pl.DataFrame:
    """The findings of either run, with what each rule has at stake before and after."""
    before, after = (
        each["findings"]
        .filter(pl.col("rule") != "lost_data")
        .group_by("rule")
        .agg(pl.first("message", "advice", "user_file", "user_line"), pl.sum("time_ps", "bytes_at_stake"))
        for each in (base, new)
    )
    pairs = after.join(before, on="rule", how="full", coalesce=True, suffix="_before")
    status = (
        pl.when(pl.col("message_before").is_null())
        .then(pl.lit("New"))
        .when(pl.col("message").is_null())
        .then(pl.lit("Gone"))
    )
    return pairs.with_columns(
        status=status, change_ps=pl.col("time_ps").fill_null(0) - pl.col("time_ps_before").fill_null(0)
    ).sort(-_CHANGE.abs(), "rule")


def _headline(before: dict[str, Any], after: dict[str, Any]) -> str:
    clauses = []
    for label, name in (("the mean step", "mean_step_time_ps"), ("the peak", "peak_bytes"), ("MFU", "mfu")):
        old, now = before[name], after[name]
        if old and now and abs(now / old - 1) >= NOISE:
            change = "" if name == "mfu" else f" ({now / old - 1:+.0%})"
            clauses.append(f"{label} went from {cell_text(name, old)} to {cell_text(name, now)}{change}")
        elif old and now:
            clauses.append(f"{label} stays at {cell_text(name, now)}")
    sentence = ", ".join(clauses) or "there are no step times or peaks to compare"
    return f"{sentence[0].upper()}{sentence[1:]}."


def _of_kind(kinds: pl.DataFrame) -> Iterator[str]:
    """The kind of step that changed most, which the mean step may hide."""
    alike = (each for each in kinds.iter_rows(named=True) if abs(each["relative_change"] or 0) >= NOISE)
    if kind := max(alike, key=lambda each: abs(each["relative_change"]), default=None):
        times = f"{time_text(kind['before_ps'])} to {time_text(kind['after_ps'])}"
        yield f"A step of {kind['kind']} went from {times} ({kind['relative_change']:+.0%})."


def _at_place(place: dict[str, Any]) -> str:
    was, now = (shorten(place[name] or "", 60) for name in ("was", "now"))
    what = "" if not now or was == now else f": {was} gave way to {now}" if was else f", led by {now}"
    return (
        f"{place['place']} went from {time_text(place['before_ps'])} to {time_text(place['after_ps'])}{what}."
    )


def _causes(base: Side, new: Side, rules: pl.DataFrame, places: pl.DataFrame) -> Iterator[str]:
    """The one thing that explains most of the change, and how to mend it."""
    old, now = (_run(each)["mean_step_time_ps"] or 0 for each in (base, new))
    change = now - old if old and now and abs(now - old) >= NOISE * old else 0
    flops = [float(each["budget"].filter(part="model_flops")["time_ps"].sum()) for each in (base, new)]
    by_flops = (flops[1] / flops[0] - 1) * old / change if change and all(flops) else 0
    causes = (
        rules.filter(_CHANGE / change >= _CAUSE_SHARE) if change else rules.filter(status="New", time_ps=0)
    )
    cause = next(causes.iter_rows(named=True), None)
    if by_flops > max(2 * _CAUSE_SHARE, cause["change_ps"] / change if cause and change else 0):
        kinds = [set(each["kinds"]["kind"].drop_nulls()) for each in (base, new)]
        added = f"; new among them: {', '.join(sorted(kinds[1] - kinds[0]))}" if kinds[1] - kinds[0] else ""
        yield f"Cause: the steps do {flops[1] / flops[0]:.2f} times the model's FLOPs{added}."
    elif cause:
        side = "" if change >= 0 else "_before"
        line = cause[f"user_file{side}"] and place_text(cause[f"user_file{side}"], cause[f"user_line{side}"])
        rows = (each for each in places.iter_rows(named=True) if each["place"] == line)
        place = next((each for each in rows if each["change_ps"] * change >= _CAUSE_SHARE * change**2), None)
        lead = "Cause" if change >= 0 else "Mended" if cause["status"] else "Less of this"
        yield f"{lead}: {cause[f'message{side}']}.{' ' + _at_place(place) if place else ''}"
        if change >= 0:
            yield f"To mend it: {cause['advice']}"
    elif change and places.height:
        largest = places.head(-1).sort(-_CHANGE * change).row(0, named=True)
        yield f"Cause: {_at_place(largest)}"


def explained(base: Side, new: Side) -> Sections:
    """The sections of the explanation. Those with nothing to say are empty."""
    before, after = _run(base), _run(new)
    parts = places = kinds = pl.DataFrame()
    if (
        (step := before["mean_step_time_ps"])
        and after["mean_step_time_ps"]
        and base["budget"].height
        and new["budget"].height
    ):
        parts, places = _parts(base, new, step), _places(base, new, step)
    if max(base["kinds"].height, new["kinds"].height) > 1:
        kinds = diff_kinds.paired(base["kinds"], new["kinds"]).head(_MOST_ROWS)
        kinds = kinds.select(
            "kind",
            "base_steps",
            "steps",
            before_ps="base_median_ps",
            after_ps="median_ps",
            relative_change="relative_change",
        )
    rules, reasons = _findings(base, new), obstacles(base, new)
    changed = rules.drop_nulls("status").head(_MOST_ROWS)
    return {
        "Change": [
            *reasons,
            _headline(before, after),
            *_of_kind(kinds),
            *([] if reasons else _causes(base, new, rules, places)),
        ],
        "Set-up": list(_setup(base, new)),
        "Kinds": kinds,
        "Budget": parts,
        "Findings": changed.select(pl.format("{}: {}", "status", pl.coalesce("message", "message_before")))
        .to_series()
        .to_list(),
        "Places": places,
    }
