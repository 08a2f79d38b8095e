"""Charts along a run: its steps, its timeline, and memory over a schedule."""

import math

import numpy as np
import polars as pl

from xprof_frames.core.names import ON_SPARSE_CORE
from xprof_frames.plot import base
from xprof_frames.plot.base import BLUE, GREEN, GREY, ORANGE, RED, Chart
from xprof_frames.support import units
from xprof_frames.tables.timeline.states import PARTS

_ACTIVITIES = {"compute": BLUE, "collective": ORANGE, "copy": GREEN}
_STEP_PARTS = {
    "compute": BLUE,
    "exposed collective": ORANGE,
    "exposed copy": GREEN,
    "idle": GREY,
    "between steps": RED,
}
_MOST_STEPS = 200


def steps(found: pl.DataFrame) -> Chart:
    """Each step's time up to the next step, from `steps()`. Devices are averaged, SparseCores aside.

    >>> chart = xf.plot.steps(xf.example().steps())
    """
    columns = dict(zip(_STEP_PARTS, [*PARTS, "gap_ps"], strict=True))
    base.need(found, "steps()", "device", "step", *PARTS)
    gaps = pl.col("gap_ps").clip(0).fill_null(0) if "gap_ps" in found.columns else 0
    found = found.with_columns(gap_ps=gaps)
    found = found.filter(~ON_SPARSE_CORE).drop_nulls("compute_ps")
    if not found.height:
        return base.empty("Steps", "No steps")
    alt = base.altair()
    size, unit = base.scaled(found["duration_ps"])
    means = (
        found.group_by("step")
        .agg(**{name: pl.col(column).mean() for name, column in columns.items()})
        .sort("step")
    )
    title = "Steps, mean over devices"
    if means.height > _MOST_STEPS:  # A mean over neighbours would hide a stall.
        stretch = math.ceil(means.height / _MOST_STEPS)
        is_longest = pl.int_range(pl.len()) == pl.sum_horizontal(list(columns)).arg_max()
        means = means.with_columns(stretch=pl.int_range(pl.len()) // stretch)
        means = means.filter(is_longest.over("stretch")).drop("stretch")
        title = f"The longest of every {stretch} steps, mean over devices"
    data = means.unpivot(index="step", variable_name="part", value_name="time_ps")
    data = data.select(
        "step",
        "part",
        value=pl.col("time_ps") / size,
        time=base.texts(data, "time_ps"),
        order=pl.col("part").rle_id(),
    )
    ticks = means["step"].gather_every(means.height // 15 + 1).to_list()
    bars: Chart = (
        base.chart(data, title, height=240)
        .mark_bar()
        .encode(
            x=alt.X(
                "step:O",
                axis=alt.Axis(labelAngle=0, values=ticks),
                scale=alt.Scale(paddingInner=0.1 if means.height < 60 else 0),
            ),
            y=alt.Y("value:Q", title=f"time ({unit})"),
            color=base.colours("part", _STEP_PARTS),
            order="order:Q",
            tooltip=["step:O", "part:N", "time:N"],
        )
    )
    return bars


def _path_marks(path: pl.DataFrame, spans: pl.DataFrame, rows: pl.Series, size: float) -> pl.DataFrame:
    """The two ends of each stretch in the window, on its device's row and by its device's clock."""
    first, last = spans.select(pl.col("start_ps").min(), pl.col("end_ps").max()).row(0)
    places = spans.select("host", "device", "row").unique()
    shown = path.join(places, on=["host", "device"], maintain_order="left").with_row_index("order")
    shown = shown.with_columns((pl.col("start_ps", "end_ps") - pl.col("offset_ps")).clip(first, last))
    shown = shown.filter(pl.col("end_ps") > pl.col("start_ps"))
    y = pl.col("row").replace_strict(rows, range(len(rows)), return_dtype=pl.Float64) + 0.5
    return pl.concat(
        shown.select("name", order=2 * pl.col("order") + side, x=(pl.col(edge) - first) / size, y=y)
        for side, edge in enumerate(("start_ps", "end_ps"))
    ).sort("order")


def timeline(spans: pl.DataFrame, path: pl.DataFrame | None = None) -> Chart:
    """A row per device, each SparseCore under its TensorCore, from `timeline()`.

    In bins, a bar's height is the share of the bin. A line follows the `path` of `critical_path()`.

    >>> p = xf.example()
    >>> chart = xf.plot.timeline(p.timeline(), p.critical_path())
    """
    base.need(spans, "timeline()", "host", "device", "activity", "start_ps", "end_ps", "share", "name")
    if not spans.height:
        return base.empty("Timeline", "No ops in this window")
    alt, is_exact = base.altair(), bool(spans["name"].count())
    first, last = spans.select(pl.col("start_ps").min(), pl.col("end_ps").max()).row(0)
    size, unit = base.scaled(pl.Series([last - first]))
    spans = spans.with_columns(row=base.device_label(spans), length_ps=pl.col("end_ps") - pl.col("start_ps"))
    number = pl.col("device").str.extract(r":(\d{1,9})").cast(pl.Int64)
    rows = spans.sort("host", number, "device")["row"].unique(maintain_order=True)
    bottom = pl.col("row").replace_strict(rows, range(1, len(rows) + 1), return_dtype=pl.Float64) - 0.1
    filled = pl.col("share") if is_exact else pl.col("share").cum_sum().over("row", "start_ps")
    data = spans.select(
        "activity",
        x=((pl.col("start_ps") - first) / size).round(6),
        x2=((pl.col("end_ps") - first) / size).round(6),
        y=(bottom - 0.8 * filled).round(3),
        y2=(bottom - 0.8 * (filled - pl.col("share"))).round(3),
        what=pl.col("name").fill_null("") + " " + base.texts(spans, "length_ps")
        if is_exact
        else base.texts(spans, "share"),
    )
    y = alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[0, len(rows)], reverse=True, nice=False))
    title = "Timeline" if is_exact else f"Timeline, in bins of {units.time_text(spans['length_ps'][0])}"
    outline = {"stroke": "white", "strokeWidth": 0.3} if is_exact and spans.height < 100 * len(rows) else {}
    bars = (
        base.chart(data, title, height=28 * len(rows))
        .mark_rect(**outline)
        .encode(
            x=alt.X(
                "x:Q",
                title=f"{unit} after {units.time_text(first)}",
                scale=alt.Scale(nice=False),
                axis=alt.Axis(grid=False),
            ),
            x2="x2:Q",
            y=y,
            y2="y2:Q",
            color=base.colours("activity", _ACTIVITIES),
            tooltip=["activity:N", "what:N"],
            description="what:N",
        )
    )
    names = pl.DataFrame({"label": base.labels(rows.to_list(), 32), "y": np.arange(len(rows)) + 0.5})
    layered: Chart = bars + base.chart(names).mark_text(align="right", x=-6).encode(y=y, text="label:N")
    if path is None:
        return layered
    base.need(path, "critical_path()", "host", "device", "name", "start_ps", "end_ps", "offset_ps")
    line = base.chart(_path_marks(path, spans, rows, size)).mark_line(color="black", strokeWidth=1.5)
    with_path: Chart = layered + line.encode(x="x:Q", y=y, order="order:Q", tooltip="name:N")
    return with_path


def memory(usage: pl.DataFrame, points: int = 600) -> Chart:
    """Main memory over the schedule of the largest program, from `memory_timeline()`.

    >>> chart = xf.plot.memory(xf.example("jax_cpu").memory_timeline())
    """
    base.need(
        usage, "memory_timeline()", "module", "program_id", "memory_space", "position", "name", "bytes_in_use"
    )
    if not usage.height:
        return base.empty("Memory", "No program has a buffer assignment")
    used, program = pl.col("bytes_in_use"), ["program_id", "memory_space"]
    peak = usage.sort("memory_space", -used, "program_id", "position").head(1)
    rows = usage.join(peak, on=program, how="semi").sort("position")
    # The highest point of each stretch stands for it, so that no peak is lost.
    rows = rows.filter(
        pl.int_range(pl.len()).eq(used.arg_max()).over(pl.int_range(pl.len()) * points // pl.len())
    )
    alt, (size, unit) = base.altair(), base.scaled(rows["bytes_in_use"], units.decimal_scale("B"))
    data = rows.select("position", "name", y=used / size, size=base.texts(rows, "bytes_in_use"))
    top = peak.row(0, named=True)
    module, name = (base.inert(each) for each in base.labels([top["module"], top["name"]], 30))
    title = f"Memory of {module}: {units.bytes_text(top['bytes_in_use'])} at {name}"
    area: Chart = (
        base.chart(data, title, height=220)
        .mark_area(interpolate="step-after", color=BLUE)
        .encode(
            x=alt.X(
                "position:Q",
                title="position in the schedule",
                axis=alt.Axis(tickCount=8),
                scale=alt.Scale(nice=False),
            ),
            y=alt.Y("y:Q", title=unit),
            tooltip=["name:N", "size:N"],
        )
    )
    return area
