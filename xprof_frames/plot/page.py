"""The parts of an HTML page that has no script and asks for nothing. All text is escaped here."""

import html
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import polars as pl

from xprof_frames.plot.base import Chart
from xprof_frames.support import units
from xprof_frames.support.errors import import_optional
from xprof_frames.support.shortening import shorten_apart

ROWS = 15
_LONGEST_TOOLTIP, _LONGEST_SENTENCE = 300, 1000
_PROSE = ("message", "advice")
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ font: 14px/1.45 system-ui, sans-serif; color: #1d2228;
  max-width: 1200px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }}
h1 {{ font-size: 22px }}
h2 {{ border-bottom: 1px solid #d8dce1; margin-top: 1.4em; font-size: 18px }}
summary {{ cursor: pointer; padding: .15em 0 }}
summary h2 {{ display: inline; border: 0 }}
summary:has(h2) {{ margin-top: 1em }}
a {{ color: #1a5fb4 }}
:target {{ outline: 2px solid #f58518; scroll-margin-top: 5em }}
.hot {{ background: #fff3e0 }}
.code {{ font: 12px monospace; white-space: pre }}
.chart {{ overflow-x: auto }}
h3 {{ font-size: 15px; margin: 0 }}
pre {{ background: #f4f6f8; padding: .8em; white-space: pre-wrap; font-size: 12px }}
svg {{ max-width: 100%; min-width: 560px; height: auto; display: block; margin: 1em 0; overflow: visible }}
table {{ border-collapse: collapse; font-size: 13px; display: block; overflow-x: auto; margin: 1em 0 }}
th, td {{ padding: 3px 10px; border-bottom: 1px solid #e6e9ed; text-align: left; white-space: nowrap }}
.number {{ text-align: right; font-variant-numeric: tabular-nums }}
.prose {{ white-space: normal; min-width: 24em }}
.note {{ color: #5b6570 }}
.finding {{ display: flex; flex-wrap: wrap; gap: 0 1em; margin: 1.5em 0;
  border-left: 4px solid #d6453d; padding-left: 1em }}
.finding > div {{ flex: 1 1 300px; min-width: 0 }}
.finding > figure {{ flex: 2 1 700px; margin: 0; min-width: 0 }}
.finding svg {{ margin: 0 }}
</style></head><body><h1>{title}</h1>
{body}
</body></html>
"""
# A browser may lack the font that the labels were measured in, and a wider one needs the room.
_LAYOUT = {"padding": {"left": 70, "right": 35, "top": 8, "bottom": 20}, "background": "transparent"}
_FONT = "Liberation Sans, Arial, Helvetica, sans-serif"
_MARK = re.compile(r'<(path|rect) aria-label="([^"]*)"([^<>]*?)/>')
_ROLES = re.compile(r' (role|aria-roledescription)="[^"]*"')
_SPARE_DIGITS = re.compile(r"(?<=\.\d\d)\d+(?![\de])")


def text(value: str) -> str:
    return html.escape(units.printable(value))


def note(value: str) -> str:
    return f'<p class="note">{text(value)}</p>'


def block(value: str) -> str:
    return "<pre>" + "\n".join(map(text, value.split("\n"))) + "</pre>"


def link(anchor: str, label: str) -> str:
    """A link within the page. The anchor is never text from a profile."""
    return f'<a href="#{anchor}">{text(label)}</a>'


def table(frame: pl.DataFrame, columns: str, rows: int = ROWS) -> str:
    """The first rows, without the columns that are empty in them."""
    if not frame.height:
        return ""
    head, names = frame.head(rows), columns.split()
    if "host" in frame.columns and frame["host"].n_unique() > 1:
        names.insert(0, "host")
    shown = [_column(head[name]) for name in names if head[name].count()]
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in zip(*shown, strict=True))
    more = note(f"The first {rows} of {frame.height:,}.") if frame.height > rows else ""
    return f"<table>{body}</table>{more}"


def _column(values: pl.Series) -> list[str]:
    """The header and the cells. A name that was shortened shows on hover."""
    is_prose = values.name in _PROSE
    style = ' class="number"' if values.dtype.is_numeric() else ' class="prose"' if is_prose else ""
    whole = [units.cell_text(values.name, value) for value in values]
    cells = [f"<th{style}>{values.name.removesuffix('_ps').replace('_', ' ')}</th>"]
    for full, short in zip(whole, shorten_apart(whole, _LONGEST_SENTENCE if is_prose else 40), strict=True):
        hover = f' title="{text(units.shorten(full, _LONGEST_SENTENCE))}"' if short != full else ""
        cells.append(f"<td{style}{hover}>{text(short)}</td>")
    return cells


def _with_tooltip(mark: re.Match[str]) -> str:
    """An SVG mark with its label as a title, which shows on hover without a script.

    Marks are most of a page's size, so it also loses its roles and spare digits.
    """
    tooltip = units.shorten(html.unescape(mark[2]), _LONGEST_TOOLTIP)
    attributes = _SPARE_DIGITS.sub("", _ROLES.sub("", mark[3]))
    return f"<{mark[1]}{attributes}><title>{text(tooltip)}</title></{mark[1]}>"


def picture(chart: Chart | None) -> str:
    """The chart as inline SVG."""
    if chart is None:
        return ""
    drawing = chart.to_dict(validate=False) | _LAYOUT | {"config": {"font": _FONT}}
    svg: str = import_optional("vl_convert", "altair vl-convert-python").vegalite_to_svg(
        drawing, allowed_base_urls=[]
    )
    return f'<div class="chart">{_MARK.sub(_with_tooltip, svg)}</div>'


def finding(row: Mapping[str, Any], plot: str, heading: str, links: str = "") -> str:
    """A row of `findings`, with its `links`, beside the picture that shows it."""
    stake = []
    if row["time_ps"] is not None:
        stake.append(f"{units.time_text(row['time_ps'])} per {row['per']}")
    if row["bytes_at_stake"] is not None:
        stake.append(units.bytes_text(row["bytes_at_stake"]))
    about = f"{row['rule']}: {' and '.join(stake)} at stake" if stake else row["rule"]
    return (
        f'<section class="finding"><div><h3>{text(heading)}</h3>{note(about)}'
        f"<p>{text(row['advice'])}</p>{links}<details><summary>SQL</summary>{block(row['query'])}</details>"
        f"</div>{f'<figure>{plot}</figure>' if plot else ''}</section>"
    )


def page(title: str, sections: Mapping[str, Sequence[str]], folded: Collection[str] = ()) -> str:
    """The whole page, without the sections that have nothing in them."""
    body = []
    for name, parts in sections.items():
        heading, content = f"<h2>{text(name)}</h2>", "\n".join(parts)
        if any(parts):
            body.append(
                f"<details><summary>{heading}</summary>\n{content}</details>"
                if name in folded
                else f"{heading}\n{content}"
            )
    return _PAGE.format(title=text(title), body="\n".join(body))
