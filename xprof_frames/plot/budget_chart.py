"""The budget of a step as a waterfall."""

import polars as pl

from xprof_frames.diagnosis.budget import LABEL, ORDER
from xprof_frames.plot import base
from xprof_frames.plot.base import BLUE, GREEN, GREY, ORANGE, RED, Chart
from xprof_frames.support.units import time_text

_VISIBLE_SHARE = 0.002
_KINDS = {
    "needed": GREEN,
    "avoidable": RED,
    "slower than the peak": BLUE,
    "transfers": ORANGE,
    "idle or unknown": GREY,
}
_KIND_OF_PART = {
    "model_flops": "needed",
    **dict.fromkeys(["wide_types", "recompute", "wasted_flops"], "avoidable"),
    **dict.fromkeys(["products_below_peak", "memory_at_peak", "memory_below_peak"], "slower than the peak"),
    **dict.fromkeys(["exposed_collective", "exposed_copy"], "transfers"),
}


def budget(parts: pl.DataFrame) -> Chart:
    """The result of `budget`: each part starts where the one before it ends, and the last ends with the step.

    >>> chart = xf.plot.budget(xf.example("h100_gpt").budget())
    """
    base.need(parts, "budget()", "part", "time_ps", "share", "per")
    if not parts.height:
        return base.empty("Budget", "The profile has no device ops.")
    time, alt = pl.col("time_ps"), base.altair()
    sums = parts.group_by("part").agg(pl.sum("time_ps", "share")).sort(ORDER, -time, "part")
    size, unit = base.scaled(sums["time_ps"].cum_sum())
    rows = sums.select(
        label=LABEL,
        kind=pl.col("part").replace_strict(_KIND_OF_PART, default="idle or unknown"),
        start=(time.cum_sum() - time) / size,
        end=time.cum_sum() / size,
        text=pl.format("{}  {}", base.texts(sums, "time_ps"), base.texts(sums, "share")),
    )
    end, rows = rows["end"][-1], rows.filter(sums["share"] >= _VISIBLE_SHARE)
    whole = "a step" if parts["per"][0] == "step" else "the trace"
    title = f"Where the {time_text(float(sums['time_ps'].sum()))} of {whole} go"
    steps = base.chart(rows, title, width=460).encode(y=base.rows())
    scale = alt.Scale(domain=[0, end], nice=False)
    bars = steps.mark_bar().encode(
        x=alt.X("start:Q", title=unit, scale=scale, axis=alt.Axis(tickCount=6)),
        x2="end:Q",
        color=alt.Color(
            "kind:N", scale=alt.Scale(domain=list(_KINDS), range=list(_KINDS.values())), legend=None
        ),
        description="text:N",
    )
    drawn: Chart = bars + steps.mark_text(align="left", dx=6).encode(x=alt.value(460), text="text:N")
    return drawn
