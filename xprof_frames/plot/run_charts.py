"""Charts that compare runs."""

import polars as pl

from xprof_frames.plot import base
from xprof_frames.plot.base import GREEN, GREY, RED, WIDTH, Chart
from xprof_frames.support import units


def diff(changes: pl.DataFrame, count: int = 15) -> Chart:
    """The largest changes, from `diff()`. Those within the noise are grey.

    >>> chart = xf.plot.diff(xf.diff(xf.example(), xf.example("synthetic_tpu_slower")))
    """
    base.need(changes, "diff()", "name", "scope", "change_ps", "relative_change", "is_significant", "per")
    rows = (
        changes.filter(pl.col("change_ps") != 0)
        .sort(-pl.col("change_ps").abs(), maintain_order=True)
        .head(count)
        .sort(-pl.col("change_ps"), maintain_order=True)
    )
    if not rows.height:
        return base.empty("Change", "Nothing changed")
    alt, change = base.altair(), pl.col("change_ps")
    size, unit = base.scaled(rows["change_ps"])
    verdict = (
        pl.when(~pl.col("is_significant"))
        .then(pl.lit("within noise"))
        .when(change > 0)
        .then(pl.lit("slower"))
        .otherwise(pl.lit("faster"))
    )
    last_scopes = pl.col("scope").str.split("/").list.tail(3).list.join("/")
    titles = rows.select(
        pl.when(pl.col("scope") != pl.col("name")).then(pl.col("name") + "  " + last_scopes).otherwise("name")
    ).to_series()
    data = rows.select(
        "name",
        "scope",
        label=base.labels(titles.to_list(), 56),
        value=change / size,
        verdict=verdict,
        change=base.texts(rows, "change_ps"),
        relative=base.texts(rows, "relative_change"),
    )
    bars: Chart = (
        base.chart(data, "Change in self time", width=WIDTH - 200)
        .mark_bar()
        .encode(
            x=alt.X("value:Q", title=f"{unit} per {rows['per'][0]}"),
            y=base.rows(),
            color=base.colours("verdict", {"slower": RED, "faster": GREEN, "within noise": GREY}),
            tooltip=["name:N", "scope:N", "change:N", "relative:N"],
        )
    )
    return bars


def trend(values: pl.DataFrame, count: int = 8) -> Chart:
    """A line over the runs for each of the largest groups, from `trend()`.

    >>> chart = xf.plot.trend(xf.example("synthetic_tpu", "synthetic_tpu_slower").trend(by="category"))
    """
    base.need(values, "trend()", "run", "name", "metric", "per", "value", one_run=False)
    values = values.drop_nulls("value").with_columns(pl.col("name").fill_null("(none)"))
    if not values.height:
        return base.empty("Trend", "No values")
    alt, metric = base.altair(), values["metric"][0]
    largest = (
        values.group_by("name").agg(pl.col("value").max()).sort(-pl.col("value"), "name").head(count)["name"]
    )
    rows = values.filter(pl.col("name").is_in(largest.implode()))
    runs = values["run"].unique(maintain_order=True)
    size, unit = base.scaled(rows["value"], units.scale_of(metric) or [(1, "")])
    named = values.unique("run", maintain_order=True)["label" if "label" in values.columns else "run"]
    run_labels, group_labels = base.labels(named.to_list(), 40), base.labels(largest.to_list(), 30)
    data = rows.select(
        "run",
        "name",
        x=pl.col("run").replace_strict(runs, run_labels),
        order=pl.col("run").replace_strict(runs, range(len(runs))),
        group=pl.col("name").replace_strict(largest, group_labels),
        y=pl.col("value") / size,
        value=base.texts(rows.rename({"value": metric}), metric),
    )
    title = metric.removesuffix("_ps").replace("_", " ") + (
        " per step" if values["per"][0] == "step" and metric != "step_time_ps" else ""
    )
    lines: Chart = (
        base.chart(data, title.capitalize(), height=260)
        .mark_line(point=len(runs) < 100)
        .encode(
            x=alt.X(
                "x:N",
                sort=alt.EncodingSortField("order", op="min"),
                title=None,
                axis=alt.Axis(
                    labelAngle=-30 if len(runs) <= 20 else -90,
                    labelLimit=0,
                    labelOverlap=len(runs) > 20,
                    labelSeparation=2,
                    ticks=len(runs) < 60,
                ),
            ),
            y=alt.Y("y:Q", title=f"{title} ({unit})" if unit else title),
            color=alt.Color("group:N", legend=alt.Legend(labelLimit=0), title=None, sort=None),
            tooltip=["run:N", "name:N", "value:N"],
        )
    )
    return lines
