"""One step of one device as a timeline: the host's launches and waits, and below them the layers."""

from typing import Any

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import names
from xprof_frames.plot import base
from xprof_frames.plot.base import BLUE, GREEN, GREY, ORANGE, RED, Chart
from xprof_frames.profile import Profile
from xprof_frames.support.units import shorten, time_text

_BINS, _MOST_ROWS = 600, 14
_COLOURS = {
    "forward": BLUE,
    "backward": ORANGE,
    "recompute": RED,
    "other": "#79706e",
    "collective": "#b279a2",
    "copy": GREEN,
    "launch": "#1d2228",
    "wait": GREY,
    "code": "#9ecae9",
}
_OF_ROLE = {
    **dict.fromkeys(["call", "execute", "upload", "compile"], ("host: launches", "launch")),
    **dict.fromkeys(["wait", "fetch", "queue", "next_element", "peers"], ("host: waits", "wait")),
    **dict.fromkeys(
        ["function", "annotation", "garbage_collection", "save", "sleep"], ("host: own code", "code")
    ),
}
_START, _END = pl.col("start_ps"), pl.col("end_ps")


def _of_device(profile: Profile, step: dict[str, Any], during: pl.Expr) -> pl.DataFrame:
    own = profile.ops.filter(
        pl.col("self_time_ps") == pl.col("duration_ps"), during, host=step["host"], device=step["device"]
    )
    ran = own.select("start_ps", "end_ps", "layer", "category", "phase", "activity", what="family").collect()
    # The first part of a layer's path may be the whole model.
    depth = next(
        (
            n
            for n in (1, 2, 3)
            if ran.select(names.scope_to_depth(pl.col("layer"), n).drop_nulls().n_unique()).item() > 1
        ),
        1,
    )
    row = (
        names.scope_to_depth(pl.col("layer"), depth).fill_null("(no layer)")
        if ran["layer"].count()
        else pl.col("category")
    )
    time = (_END - _START).sum().over("row")
    return ran.with_columns(row=row.fill_null("(unknown)")).select(
        "start_ps",
        "end_ps",
        "what",
        row=pl.when(pl.struct(-time, "row").rank("dense") <= _MOST_ROWS)
        .then("row")
        .otherwise(pl.lit("(others)")),
        colour=pl.when(activity="compute").then("phase").otherwise("activity").fill_null("other"),
    )


def _of_host(profile: Profile, step: dict[str, Any], during: pl.Expr) -> pl.DataFrame:
    offset = profile.clocks().filter(host=step["host"], device=step["device"])["offset_ps"].max() or 0
    role = pl.col("role").cast(pl.String)
    events = (
        profile.host_events.filter(role.is_in(list(_OF_ROLE)), host=step["host"])
        .with_columns(pl.col("start_ps", "end_ps") - offset)
        .select(
            "start_ps",
            "end_ps",
            "role",
            what="label",
            row=role.replace_strict({name: each[0] for name, each in _OF_ROLE.items()}),
            colour=role.replace_strict({name: each[1] for name, each in _OF_ROLE.items()}),
        )
    )
    # Code around a launch is the loop or the step itself.
    own = events.collect().with_columns(all=0)
    own = intervals.covered(own, own.filter(role="call"), "all")
    is_named = (pl.col("covered_ps") == 0) & ~pl.col("what").str.ends_with(">")
    return intervals.outermost(own.filter((pl.col("colour") != "code") | is_named, during), "row")


def step_timeline(profile: Profile, step: dict[str, Any]) -> Chart | None:
    """`step` is a row of `steps` that has a period."""
    first, length = step["start_ps"], step["period_ps"]
    profile = profile._narrowed([host for host in profile._hosts if host.name == step["host"]])
    during = (first < _END) & (first + length > _START)
    spans = pl.concat(
        [_of_host(profile, step, during).sort("row"), _of_device(profile, step, during).sort("start_ps")],
        how="diagonal",
    )
    if not spans.height:
        return None
    start, end, key = pl.col("start"), pl.col("end"), ["row", "colour"]
    size, unit = base.scaled(pl.Series([length]))
    # Spans that touch within a pixel become one mark, which keeps the page small.
    marks = (
        spans.with_columns(
            start=((_START - first) / length * _BINS).floor().clip(0, _BINS - 1),
            end=((_END - first) / length * _BINS).ceil().clip(1, _BINS),
        )
        .with_columns(mark=(start > end.cum_max().shift()).fill_null(True).cum_sum().over(key))
        .group_by(*key, "mark", maintain_order=True)
        .agg(
            start.min() * length / _BINS / size,
            end.max() * length / _BINS / size,
            pl.col("what").get((_END - _START).arg_max()),
        )
    )
    alt = base.altair()
    title = f"Step {step['step']} on {shorten(step['host'], 30)} {step['device']}: {time_text(length)}"
    rows = marks.select("start", "end", "colour", "what", label=base.legend_labels(marks["row"]))
    drawn: Chart = (
        base.chart(rows, title, width=680)
        .mark_bar()
        .encode(
            x=alt.X(
                "start:Q",
                title=unit,
                scale=alt.Scale(domain=[0, length / size], nice=False),
                axis=alt.Axis(tickCount=10),
            ),
            x2="end:Q",
            y=base.rows(),
            color=base.colours(
                "colour", {name: each for name, each in _COLOURS.items() if name in marks["colour"]}
            ),
            description="what:N",
        )
    )
    return drawn
