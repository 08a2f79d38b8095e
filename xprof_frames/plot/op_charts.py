"""Charts of where the op time goes."""

import numpy as np
import polars as pl

from xprof_frames.plot import base
from xprof_frames.plot.base import WIDTH, Chart
from xprof_frames.support import units
from xprof_frames.support.shortening import shorten_apart


def top(metrics: pl.DataFrame, count: int = 15) -> Chart:
    """Bars of self time, from `op_metrics()` by op, category or any other group.

    >>> chart = xf.plot.top(xf.example().op_metrics(by="category"))
    """
    base.need(metrics, "op_metrics()", "core_type", "occurrences", "self_time_ps", "share")
    if not metrics.height:
        return base.empty("Self time", "No ops")
    alt, rows = base.altair(), metrics.sort("self_time_ps", descending=True, maintain_order=True).head(count)
    size, unit = base.scaled(rows["self_time_ps"])
    rows = rows.with_columns(full=base.group_names(rows, "occurrences"))
    is_op = "category" in rows.columns and "name" in rows.columns
    if {"module", "program_id"} <= set(rows.columns):  # ops of different programs may share a name
        program = pl.format("{}  {}({})", "full", pl.col("module").fill_null(""), "program_id")
        rows = rows.with_columns(
            full=pl.when(pl.col("full").is_duplicated()).then(program).fill_null(pl.col("full"))
        )
    colour = pl.col("category").fill_null("unknown") if is_op else pl.col("core_type")
    data = rows.select(
        name="full",
        label=base.labels(rows["full"].to_list()),
        value=pl.col("self_time_ps") / size,
        group=base.legend_labels(rows.select(colour).to_series()),
        time=base.texts(rows, "self_time_ps"),
        share=base.texts(rows, "share"),
    )
    legend = alt.Legend(title=None, labelLimit=0) if is_op or data["group"].n_unique() > 1 else None
    bars: Chart = (
        base.chart(data, "Self time, summed over devices", width=WIDTH - 160)
        .mark_bar()
        .encode(
            x=alt.X("value:Q", title=f"self time ({unit})"),
            y=base.rows(),
            color=alt.Color("group:N", legend=legend),
            tooltip=["name:N", "time:N", "share:N"],
        )
    )
    return bars


def _levels(leaves: pl.DataFrame) -> list[str]:
    """The columns that an icicle nests, outermost first. One that tells nothing is left out."""
    if "scope" in leaves.columns and "layer" not in leaves.columns:
        return ["scope"]
    given: list[str] = [name for name in ("phase", "layer", "category", "family") if name in leaves.columns]
    telling: list[str] = [name for name in given if (leaves[name].drop_nulls() != "other").any()]
    if {"layer", "category", "family"} <= set(telling):
        telling.remove("category")  # it stands in for layers
    return telling or given[:1]


def _boxes(leaves: pl.DataFrame, levels: list[str], depth: int, size: float) -> pl.DataFrame:
    """The visible boxes of an icicle, with their `level` and edges `x` and `x2` in units of `size`."""
    time = pl.col("self_time_ps").cast(pl.Float64)
    labels = {name: pl.col(name).fill_null(f"(no {name})") for name in levels}
    parts = (label.str.split("/") if name in ("scope", "layer") else label for name, label in labels.items())
    leaves = leaves.select(time, parts=pl.concat_list(parts))
    prefixes = [pl.col("parts").list.head(level + 1).list.join("/") for level in range(depth)]
    # Heaviest first at every level; the leaves of one scope then lie side by side.
    order = [key for prefix in prefixes for key in (-time.sum().over(prefix), prefix)]
    keys = {f"key{number}": key for number, key in enumerate(order)}
    leaves = (
        leaves.with_columns(**keys)
        .sort(list(keys))
        .with_columns(x2=time.cum_sum() / size, x=(time.cum_sum() - time) / size)
    )
    boxes = pl.concat(
        leaves.filter(pl.col("parts").list.len() > level)
        .group_by(scope=prefix, maintain_order=True)
        .agg(
            pl.col("x").min(),
            pl.col("x2").max(),
            time_ps=time.sum(),
            part=pl.col("parts").list.get(level).first(),
        )
        .with_columns(level=level)
        for level, prefix in enumerate(prefixes)
    ).with_columns(pixels=(pl.col("x2") - pl.col("x")) / pl.col("x2").max() * WIDTH)
    return boxes.filter(pl.col("pixels") > 0.5)


def icicle(metrics: pl.DataFrame, depth: int = 6) -> Chart:
    """Nested self time, from `op_metrics` by `scope`, or by any of `phase`, `layer`, `category` and `family`.

    Given all four, categories show only where no op has a layer. SparseCores are left out.

    >>> chart = xf.plot.icicle(xf.example().op_metrics(by=["phase", "layer", "category", "family"]))
    """
    levels = _levels(metrics) or ["scope"]
    base.need(metrics, 'op_metrics(by="scope")', "core_type", *levels, "self_time_ps")
    leaves = metrics.filter(pl.col("core_type") != "SPARSE_CORE", pl.col("self_time_ps") > 0)
    if not leaves.height:
        return base.empty("Time by scope", "No ops")
    alt = base.altair()
    size, unit = base.scaled(leaves.select(pl.col("self_time_ps").cast(pl.Float64).sum()).to_series())
    boxes = _boxes(leaves, levels, depth, size)
    room = (boxes["pixels"] / base.PIXELS_PER_LETTER).cast(pl.Int64) - 1
    captioned = boxes.filter(room >= 8)["part"].unique().to_list()
    captions = [
        shorten_apart([part, *captioned], letters)[0] if letters >= min(len(part), 8) else ""
        for part, letters in zip(boxes["part"], room, strict=True)
    ]
    data = boxes.select(
        "scope", "level", "x", "x2", "part", time=base.texts(boxes, "time_ps"), caption=pl.Series(captions)
    )
    shared = base.chart(
        data, f"Self time by {', '.join(levels)}", height=26 * data["level"].n_unique()
    ).encode(
        x=alt.X("x:Q", title=f"self time ({unit})", scale=alt.Scale(nice=False), axis=alt.Axis(grid=False)),
        y=alt.Y("level:O", axis=None),
        tooltip=["scope:N", "time:N"],
    )
    colour = alt.Color("part:N", legend=None, scale=alt.Scale(scheme="pastel1"))
    rectangles = shared.mark_rect(stroke="white").encode(x2="x2:Q", color=colour)
    words = shared.mark_text(align="left", aria=False, dx=3, fontSize=11).encode(text="caption:N")
    layered: Chart = rectangles + words
    return layered


def _log_axis(values: list[float], title: str) -> dict[str, object]:
    """The settings of an axis that spans the values in whole powers of ten."""
    alt = base.altair()
    low, high = int(np.floor(np.log10(min(values) / 1.2))), int(np.ceil(np.log10(max(values) * 1.2)))
    ticks = [10.0**power for power in range(low, high + 1)]
    return {
        "scale": alt.Scale(type="log", domain=[ticks[0], ticks[-1]]),
        "axis": alt.Axis(values=ticks, format="~g" if low > -4 and high < 5 else "~e"),
        "title": title,
    }


def roofline(points: pl.DataFrame, count: int = 200) -> Chart:
    """Achieved FLOP/s against intensity, under the device's roof, from `roofline()`. Area shows time.

    Ops with no FLOPs, or under 2% of the time of the largest, are left out. The title says how much stays.

    >>> chart = xf.plot.roofline(xf.example().roofline())
    """
    base.need(
        points,
        "roofline()",
        "self_time_ps",
        "intensity",
        "flops_per_s",
        "peak_flops_per_s",
        "peak_bytes_per_s",
    )
    rows = points.filter(
        pl.col("intensity") > 0, pl.col("flops_per_s") > 0, pl.col("core_type") != "SPARSE_CORE"
    )
    # Tiny ops lie decades below the rest, and would squeeze them into a corner.
    rows = rows.filter(pl.col("self_time_ps") >= pl.col("self_time_ps").max() / 50).head(count)
    if not rows.height:
        return base.empty("Roofline", "No op has both FLOPs and bytes")
    alt, (peak, bandwidth) = base.altair(), rows.select("peak_flops_per_s", "peak_bytes_per_s").max().row(0)
    size, unit = base.scaled(rows["flops_per_s"], units.decimal_scale("FLOP/s"))
    group = pl.col("category").fill_null("unknown") if "category" in rows.columns else pl.col("core_type")
    data = rows.select(
        name=base.group_names(rows, "self_time_ps"),
        group=base.legend_labels(rows.select(group).to_series()),
        x="intensity",
        y=pl.col("flops_per_s") / size,
        area="self_time_ps",
        time=base.texts(rows, "self_time_ps"),
        rate=base.texts(rows, "flops_per_s"),
    )

    has_roof = bool(peak and bandwidth)
    xs, ys = data["x"].to_list(), data["y"].to_list()
    if has_roof:  # The axes must reach its corner.
        xs.append(peak / bandwidth)
        ys.append(peak / size)
    x, y = alt.X("x:Q", **_log_axis(xs, "intensity (FLOP/byte)")), alt.Y("y:Q", **_log_axis(ys, unit))
    shown = np.divide(*(each["self_time_ps"].to_numpy().sum(dtype=float) for each in (rows, points)))
    title = f"Roofline of {shown:.0%} of the time" + ("" if has_roof else " (peaks unknown)")
    drawn = (
        base.chart(data, title, height=320)
        .mark_circle(opacity=0.7)
        .encode(
            x=x,
            y=y,
            size=alt.Size("area:Q", legend=None, scale=alt.Scale(range=[25, 500])),
            color=alt.Color("group:N", legend=alt.Legend(labelLimit=0), title=None),
            tooltip=["name:N", "time:N", "rate:N"],
        )
    )
    if has_roof:
        corners = np.array([1e-9, peak / bandwidth, 1e12])
        drawn += (
            base.chart(pl.DataFrame({"x": corners, "y": np.minimum(peak, corners * bandwidth) / size}))
            .mark_line(color="#555", clip=True)
            .encode(x=x, y=y)
        )
    layered: Chart = drawn
    return layered
