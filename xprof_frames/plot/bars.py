"""The bar charts of the report. Each is None where there is nothing to show.

`span` is what a title calls the time that is shown: the steady steps, or the whole trace.
"""

import polars as pl

from xprof_frames.plot import base
from xprof_frames.plot.base import BLUE, GREEN, GREY, ORANGE, RED, Chart
from xprof_frames.support import units

MOST_BARS = 10
_PHASES = {"forward": BLUE, "backward": ORANGE, "recompute": RED, "other": GREY}
_DEVICE_PARTS = {
    "compute": BLUE,
    "offload wait": "#b279a2",
    "exposed collective": ORANGE,
    "exposed copy": GREEN,
    "idle": GREY,
}


def _top_of(count: int) -> str:
    """The end of a title that says how many bars are left out, if any are."""
    return f" (top {MOST_BARS} of {count:,})" if count > MOST_BARS else ""


def bars(
    frame: pl.DataFrame,
    title: str,
    name: str | pl.Expr,
    value: str,
    part: str | pl.Expr | None = None,
    palette: dict[str, str] | None = None,
    keeps_order: bool = False,
) -> Chart | None:
    """The sum of `value` for the largest names, stacked by `part`. The name of `value` gives its unit."""
    amount = pl.col(value)
    sums = (
        frame.select(amount.cast(pl.Float64), name=name, part=pl.lit("") if part is None else part)
        .filter(amount > 0)
        .group_by(pl.col("name", "part").fill_null("(none)"), maintain_order=True)
        .agg(amount.sum())
    )
    if not sums.height:
        return None
    totals = sums.group_by("name", maintain_order=True).agg(amount.sum())
    if not keeps_order:
        title += _top_of(totals.height)
        totals = totals.sort(-amount, "name").head(MOST_BARS)
    labels = totals.select("name", label=base.labels(totals["name"].to_list()))
    sums = labels.join(sums, on="name", maintain_order="left_right")
    size, unit = base.scaled(totals[value], units.scale_of(value) or [(0.01, "%")])
    alt = base.altair()
    parts = list(palette or sums["part"].unique().sort())
    data = sums.select(
        "label",
        part=base.legend_labels(sums["part"]),
        order=pl.col("part").replace_strict(parts, range(len(parts))),
        value=amount / size,
        hover=pl.concat_str("name", "part", base.texts(sums, value), separator="  "),
    )
    if part is None:
        colour = alt.value(BLUE)
    elif palette:
        colour = base.colours("part", {key: palette[key] for key in palette if key in sums["part"]})
    else:
        colour = alt.Color("part:N", title=None, legend=alt.Legend(labelLimit=0))
    drawn: Chart = (
        base.chart(data, title, width=400)
        .mark_bar()
        .encode(
            x=alt.X("value:Q", title=unit, axis=alt.Axis(tickCount=6)),
            y=base.rows(),
            color=colour,
            order="order:Q",
            description="hover:N",
        )
    )
    return drawn


def idle_causes(idle: pl.DataFrame, span: str) -> Chart | None:
    shares = idle.group_by("cause", "subject", maintain_order=True).agg(pl.sum("share"))
    cause = pl.col("cause").str.replace("_", " ")
    subject = pl.when(pl.col("share") >= 0.01).then("subject")  # Smaller ones add to their cause's bar.
    name = pl.concat_str(cause, subject, separator=": ", ignore_nulls=True)
    return bars(shares, f"Idle by cause, as a share of the {span}", name, "share", cause)


def transfers(moves: pl.DataFrame, what: str, kind: str, span: str) -> Chart | None:
    """The exposed and hidden time of each op of `collectives` or `copies`, most exposed time first."""
    exposed = pl.col("exposed_time_ps")
    times = (
        moves.group_by(name=pl.coalesce(pl.format("{} ({})", "name", kind), "name"))
        .agg(exposed=exposed.sum(), hidden=(pl.col("time_ps") - exposed).sum())
        .sort(-pl.col("exposed"), -pl.col("hidden"), "name")
    )
    parts = pl.concat(
        times.head(MOST_BARS).select(
            pl.int_range(pl.len()).alias("rank"), "name", part=pl.lit(part), time_ps=part
        )
        for part in ("exposed", "hidden")
    ).sort("rank")
    title = f"{what} in the {span}, summed over devices{_top_of(times.height)}"
    return bars(
        parts, title, "name", "time_ps", "part", {"exposed": ORANGE, "hidden": GREY}, keeps_order=True
    )


def layers(ops: pl.DataFrame, span: str) -> Chart | None:
    """Op time by layer and phase. Categories stand in where no op has a layer."""
    if not ops["layer"].count() and not (ops["phase"] != "other").any():
        return None
    by = "layer" if ops["layer"].count() else "category"
    name, phase = pl.col(by).fill_null(f"(no {by})"), pl.col("phase").fill_null("other")
    return bars(ops, f"Share of op time in the {span}, by {by} and phase", name, "share", phase, _PHASES)


def allocators(peaks: pl.DataFrame) -> Chart | None:
    """The fullest allocators, each with the room that it had left."""
    name = (
        pl.concat_str("host", "allocator", separator=" ")
        if peaks["host"].n_unique() > 1
        else pl.col("allocator")
    )
    used = pl.col("peak_bytes")
    fullest = peaks.sort(-used, "host", "allocator", nulls_last=True).head(MOST_BARS)
    parts = pl.concat(
        fullest.select(name=name, part=pl.lit(part), size_bytes=size)
        for part, size in {"in use": used, "free": pl.col("capacity_bytes") - used}.items()
    )
    title, palette = f"Allocators at their peak{_top_of(peaks.height)}", {"in use": BLUE, "free": GREY}
    return bars(parts, title, "name", "size_bytes", "part", palette, keeps_order=True)


def telling_devices(devices: pl.DataFrame, stragglers: pl.DataFrame) -> pl.DataFrame:
    """The devices to show: all of a few, or else the stragglers, extremes and median, with their `role`."""
    late = stragglers.filter("is_straggler").select("host", "device", role=pl.lit("straggler"))
    devices = devices.with_columns(name=base.device_label(devices))
    if devices.height <= MOST_BARS:
        return devices.join(late, on=["host", "device"], how="left", nulls_equal=True, maintain_order="left")
    roles = [late.head(4)]
    for part, ranks in {
        "compute": {"most": -1, "median": devices.height // 2, "least": 0},
        "exposed_collective": {"most": -1},
        "idle": {"most": -1},
    }.items():
        ordered = devices.sort(f"{part}_ps", maintain_order=True)
        if ordered[f"{part}_ps"][-1]:
            roles += [
                ordered[rank].select("host", "device", role=pl.lit(f"{word} {part.removeprefix('exposed_')}"))
                for word, rank in ranks.items()
            ]
    chosen = pl.concat(roles).group_by("host", "device", maintain_order=True).agg(pl.col("role").first())
    return chosen.join(devices, on=["host", "device"], nulls_equal=True, maintain_order="left")


def device_times(chosen: pl.DataFrame, count: int, span: str) -> Chart | None:
    """How the time splits on the devices that `telling_devices` chose out of `count`."""
    named = chosen.with_row_index().with_columns(
        name=pl.coalesce(pl.format("{} ({})", "name", "role"), "name"),
        compute_ps=pl.col("compute_ps") - pl.col("offload_wait_ps").fill_null(0),
    )
    parts = pl.concat(
        named.select("index", "name", part=pl.lit(part), time_ps=f"{part.replace(' ', '_')}_ps")
        for part in _DEVICE_PARTS
    ).sort("index", maintain_order=True)
    which = "each device" if chosen.height == count else f"{chosen.height} of {count:,} devices"
    title = f"Time of {which} in the {span}"
    return bars(parts, title, "name", "time_ps", "part", _DEVICE_PARTS, keeps_order=True)
