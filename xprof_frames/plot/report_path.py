"""The report's path from a finding to its ops, and from each op to its line."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any

import polars as pl

from xprof_frames.diagnosis import explain, screen
from xprof_frames.files.locations import PathLike
from xprof_frames.plot import page
from xprof_frames.support.errors import FileError
from xprof_frames.support.units import bytes_text, place_text, shorten, time_text

_OPS_PER_FINDING, _TOP_OPS, _MOST_LINES, _CONTEXT = 4, 10, 12, 2
_LARGEST_SOURCE_BYTES = 4 << 20
_OP, _LINE = ["program_id", "name"], ["user_file", "user_line"]


def shown_ops(ops: pl.DataFrame, findings: pl.DataFrame) -> pl.DataFrame:
    """The largest ops of the run and of each finding, from the rows of `claims`. Each gets an `anchor`."""
    time, rule = pl.col("self_time_ps"), pl.col("rule")
    ordered = ops.sort("share", time, descending=True, maintain_order=True, nulls_last=True)
    sums = ordered.group_by(_OP, maintain_order=True).agg(pl.first("rule", "family", *_LINE), pl.sum("share"))
    rank = pl.int_range(pl.len())
    is_told = rule.is_in(findings["rule"].implode()) & (rank.over(rule) < _OPS_PER_FINDING)
    return sums.filter((rank < _TOP_OPS) | is_told).with_columns(anchor=pl.format("op-{}", rank))


def lines(ops: pl.DataFrame, buffers: pl.DataFrame, named: pl.DataFrame) -> pl.DataFrame:
    """The user's lines with most time or memory, and those that are `named`. Each gets an `anchor`."""
    times = ops.drop_nulls(_LINE).group_by(_LINE).agg(pl.sum("share"))
    sizes = buffers.drop_nulls(_LINE).group_by(_LINE).agg(pl.sum("peak_bytes"))
    named = named.select(*_LINE, is_named=True).drop_nulls().unique()
    both = times.join(sizes, on=_LINE, how="full", coalesce=True).join(
        named, on=_LINE, how="full", coalesce=True
    )
    weight = pl.max_horizontal(0, "share", pl.col("peak_bytes") / pl.sum("peak_bytes"))
    is_shown = pl.col("is_named") | ((weight >= 0.01) & (weight.rank("min", descending=True) <= _MOST_LINES))
    return both.filter(is_shown).sort(_LINE).with_columns(anchor=pl.format("line-{}", pl.int_range(pl.len())))


def line_link(row: dict[str, Any], places: pl.DataFrame) -> str:
    """A link to the user's line of a finding or an op, if it has one."""
    if row["user_file"] is None or row["user_line"] is None:
        return ""
    anchor = places.filter(user_file=row["user_file"], user_line=row["user_line"])["anchor"][0]
    return page.link(anchor, place_text(row["user_file"], row["user_line"]))


def op_links(rule: str, shown: pl.DataFrame, span_ps: float) -> str:
    own = shown.filter(rule=rule).head(_OPS_PER_FINDING)["anchor", "name", "family", "share"].rows()
    items = (
        f"<li>{page.link(anchor, shorten(name or 'unnamed', 50))} {time_text(share * span_ps)}, "
        f"{page.text(shorten(family or '', 70))}</li>"
        for anchor, name, family, share in own
    )
    return f"<ul>{''.join(items)}</ul>" if own else ""


def explained_ops(
    shown: pl.DataFrame, places: pl.DataFrame, answers: dict[str, Any], run: dict[str, Any]
) -> list[str]:
    """A folded entry for each op, which a link to it opens."""
    entries = []
    for op in shown.iter_rows(named=True):
        own = answers["ops"].filter(*(pl.col(name).eq_missing(op[name]) for name in _OP))
        text = screen.as_text(
            screen.frame(explain.lines_of(own, answers["hlo"], run, answers["findings"].clear()))
        )
        time = (
            time_text(op["share"] * span)
            if (span := run["mean_step_time_ps"] or run["total_time_ps"])
            else ""
        )
        title = f"{time}  {shorten(op['name'] or 'unnamed', 50)}: {shorten(op['family'] or '', 70)}"
        body = f'<div id="{op["anchor"]}">{line_link(op, places)}{page.block(text)}</div>'
        entries.append(f"<details><summary>{page.text(title)}</summary>{body}</details>")
    return entries


def _source(root: Path, recorded: str) -> list[str]:
    """The lines of the Python file under `root` whose path ends most like the recorded one."""
    parts = [part for part in PureWindowsPath(recorded).parts if part.isprintable()]  # takes either slash
    for first in range(len(parts) if recorded.endswith(".py") else 0):
        file = Path(os.path.realpath(root.joinpath(*parts[first:])))
        if (
            file.is_relative_to(root)
            and os.path.isfile(file)
            and file.stat().st_size <= _LARGEST_SOURCE_BYTES
        ):
            return file.read_text("utf-8-sig", "replace").split("\n")
    return []


def source(places: pl.DataFrame, span_ps: float, root: PathLike | None) -> list[str]:
    """Time and memory per line, beside the source where `root` has it."""
    if root is not None and not os.path.isdir(root):
        raise FileError(str(root), "is no folder, and so no source root")
    parts = []
    for (file,), own in places.group_by("user_file", maintain_order=True):
        code = _source(Path(os.path.realpath(root)), file) if root is not None else []
        costs = {row["user_line"]: row for row in own.iter_rows(named=True)}
        around = {
            n for line in costs for n in range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(code)) + 1)
        }
        rows = []
        for number in sorted({*costs, *around}):
            cost = costs.get(number, {})
            cells = [
                time_text(cost["share"] * span_ps) if cost.get("share") else "",
                bytes_text(cost["peak_bytes"]) if cost.get("peak_bytes") else "",
                str(number),
            ]
            line = shorten(code[number - 1].expandtabs(4), 160) if 0 < number <= len(code) else ""
            opening = f'<tr id="{cost["anchor"]}" class="hot">' if cost else "<tr>"
            numbers = "".join(f'<td class="number">{each}</td>' for each in cells)
            rows.append(f'{opening}{numbers}<td class="code">{page.text(line)}</td></tr>')
        header = "".join(f'<th class="number">{each}</th>' for each in ("time", "at the peak", "line"))
        missing = page.note("The source root has no such file.") if root is not None and not code else ""
        parts.append(
            f"<h3>{page.text(shorten(file, 200))}</h3>{missing}"
            f"<table><tr>{header}<th></th></tr>{''.join(rows)}</table>"
        )
    return (
        [*parts, page.note("With --source-root, the source stands beside its lines.")]
        if parts and root is None
        else parts
    )
