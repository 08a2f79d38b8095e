"""What the charts share: units, labels, and the chart of an empty answer."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from xprof_frames.files.naming import distinct_names
from xprof_frames.support import units
from xprof_frames.support.errors import UsageError, import_optional, listing
from xprof_frames.support.shortening import shorten_apart

if TYPE_CHECKING:
    from altair import TopLevelMixin as Chart
else:
    Chart = Any

__all__ = ["Chart"]

WIDTH = 620
PIXELS_PER_LETTER = 6.6
BLUE, ORANGE, GREEN, RED, GREY = "#4c78a8", "#f58518", "#54a24b", "#d6453d", "#c9ccd1"


def altair() -> Any:
    return import_optional("altair", "altair vl-convert-python")


def need(frame: pl.DataFrame, answer: str, *columns: str, one_run: bool = True) -> None:
    """Raise unless Altair is installed and the frame looks like the result of `answer`."""
    altair()
    if not isinstance(frame, pl.DataFrame) or not set(columns) <= set(frame.columns):
        raise UsageError(f"this chart takes the result of {answer}, with the columns {listing(columns)}")
    if one_run and "run" in frame.columns and frame["run"].n_unique() > 1:
        raise UsageError(
            f"this chart shows one run; filter to one of: {listing(frame['run'].unique().sort())}"
        )


def inert(text: str) -> str:
    """Altair puts data in a script element unescaped, so a zero-width space defuses what could end it."""
    return re.sub(r"(?i)<(?=/|!--|script)", "<\u200b", units.printable(text))


def chart(frame: pl.DataFrame, title: str | None = None, **properties: Any) -> Any:
    """A chart of these rows. Keep names from a profile in the rows, and out of fields and expressions."""
    alt = altair()
    rows = [
        {name: inert(value) if isinstance(value, str) else value for name, value in row.items()}
        for row in frame.to_dicts()
    ]
    if title:
        properties["title"] = title
    return alt.Chart({"values": rows}).properties(**{"width": WIDTH} | properties)


def empty(title: str, why: str) -> Chart:
    labelled: Chart = (
        chart(pl.DataFrame({"text": [why]}), title, height=60)
        .mark_text(color="grey", fontSize=13)
        .encode(text="text:N")
    )
    return labelled


def scaled(values: pl.Series, scale: units.Scale = units.TIME) -> tuple[float, str]:
    """The size and name of the unit that suits the largest value."""
    return units.best_unit(float(values.cast(pl.Float64).abs().fill_null(0).to_numpy().max(initial=0)), scale)


def labels(names: Sequence[object], width: int = 44) -> pl.Series:
    """A short label for each name. They are distinct, since two ops with one label would share a bar."""
    whole = [units.printable("(none)" if name is None else str(name)) for name in names]
    return pl.Series(distinct_names(shorten_apart(whole, width)), dtype=pl.String)


def colours(field: str, palette: dict[str, str]) -> object:
    alt = altair()
    return alt.Color(
        f"{field}:N", scale=alt.Scale(domain=list(palette), range=list(palette.values())), title=None
    )


def rows() -> object:
    """The axis of a bar chart that has a row for each `label`, in the order of the data."""
    alt = altair()
    return alt.Y("label:N", sort=None, title=None, axis=alt.Axis(labelLimit=0))


def legend_labels(names: pl.Series) -> pl.Series:
    """`labels` for a column in which names repeat."""
    distinct = names.unique(maintain_order=True)
    return names.replace_strict(distinct, labels(distinct.to_list(), 30))


def texts(frame: pl.DataFrame, column: str) -> pl.Series:
    """A column as text with its unit, for tooltips."""
    return pl.Series([units.cell_text(column, value) for value in frame[column]], dtype=pl.String)


def device_label(frame: pl.DataFrame) -> pl.Expr:
    device = pl.col("device").fill_null("host")
    return pl.col("host") + " " + device if frame["host"].n_unique() > 1 else device


def group_names(frame: pl.DataFrame, first_number: str) -> pl.Expr:
    """The op's name, or else the values of the columns that the answer was grouped by."""
    keys = [
        name
        for name in frame.columns[: frame.columns.index(first_number)]
        if name not in ("run", "core_type")
    ]
    keys = ["name"] if {"name", "category"} <= set(keys) else keys or ["core_type"]
    return pl.concat_str([pl.col(name).cast(pl.String).fill_null("(none)") for name in keys], separator=" ")
