"""Frames on the terminal, and as CSV, JSON, JSON Lines or Parquet."""

import contextlib
import os
import shutil
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, TextIO, TypeGuard

import polars as pl

from xprof_frames.cli.serializing import TEXT_FORMATS, write_parquet
from xprof_frames.core import lazy
from xprof_frames.files import suffixes
from xprof_frames.files.locations import Location
from xprof_frames.support import markdown
from xprof_frames.support.errors import UsageError, require
from xprof_frames.support.units import printable, text_table

_TABLE_ROWS = 20


@contextlib.contextmanager
def _until_closed(stream: TextIO) -> Iterator[None]:
    """A reader may stop early, as `head` does. The command goes on, so that its exit status holds."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(message: str) -> None:
    with _until_closed(sys.stderr):
        print(f"xprof-frames: {printable(message)}", file=sys.stderr)


def _is_file(path: str | None) -> TypeGuard[str]:
    return bool(path) and path != "-"


def _takes_bytes() -> bool:
    """A notebook's standard output takes only text."""
    return hasattr(sys.stdout, "buffer")


@contextlib.contextmanager
def _binary_file(path: str | None, *, is_text: bool = False) -> Iterator[BinaryIO]:
    if _is_file(path):
        with Location.of(path).writing() as file:
            yield file
    elif not is_text and (sys.stdout.isatty() or not _takes_bytes()):
        raise UsageError("this format is binary; give a file with --output")
    else:
        with _until_closed(sys.stdout):
            yield sys.stdout.buffer


def _emit_texts(texts: Iterable[str], path: str | None, encoding: str = "utf-8") -> None:
    if not _is_file(path) and not _takes_bytes():
        sys.stdout.writelines(texts)
        return
    with _binary_file(path, is_text=True) as file:
        for text in texts:
            file.write(text.encode(encoding, "backslashreplace"))


def emit_text(text: str, path: str | None) -> None:
    """Text for a person. On standard output it takes the terminal's encoding, while data is always UTF-8."""
    _emit_texts([text], path, "utf-8" if _is_file(path) else sys.stdout.encoding or "utf-8")


def emit_bytes(data: bytes, path: str | None) -> None:
    with _binary_file(path) as file:
        file.write(data)


def format_of(options: Namespace) -> str:
    """The format that --format names, or else the suffix of --output."""
    by_suffix = (
        each
        for each in suffixes.formats_named(options.output)[:1]
        if each in (*TEXT_FORMATS, "parquet", "markdown")
    )
    kind = str(options.format or next(by_suffix, "table"))
    suffixes.check(options.output, kind)
    return kind


def _named_columns(columns: list[str], options: Namespace) -> list[str]:
    """The columns that --columns names, or else all."""
    if options.columns in (None, "all"):
        return columns
    # A table's header leaves the unit out, so a name may too.
    full = {name.removesuffix("_ps"): name for name in columns} | {name: name for name in columns}
    for name in options.columns.split(","):
        require("column", full.get(name, name), columns)
    return list(dict.fromkeys(full[name] for name in options.columns.split(",")))


def chosen(frame: pl.DataFrame, options: Namespace) -> pl.DataFrame:
    """The rows and columns that --top and --columns ask for."""
    return frame.head(options.top or frame.height).select(_named_columns(frame.columns, options))


def _usual_columns(frame: pl.DataFrame, head: pl.DataFrame, usual: Sequence[str]) -> list[str]:
    """The keys that tell rows apart, and then the `usual` columns that have a value in the `head`."""

    def is_telling(name: str) -> bool:
        if name in ("run", "host"):  # The first rows of one host must not pass for those of all.
            return frame[name].n_unique() > 1
        is_key = name.startswith("tag_") or (name in ("core_type", "module") and "device" not in head.columns)
        return is_key and head[name].n_unique() > 1

    keys = list(filter(is_telling, head.columns))
    if {"name", "program_id"} <= set(head.columns):
        names = [name for name in ("run", "core_type", "kind", "module", "name") if name in head.columns]
        if head.n_unique(names) < head.n_unique([*names, "program_id"]):
            keys.append("program_id")
    filled = [name for name in usual if name in head.columns and head[name].count()]
    return list(dict.fromkeys([*keys, *filled]))


def _with_prose(head: pl.DataFrame, width: int) -> str:
    """A table. Messages and advice stand whole under their rows."""
    prose = [name for name in ("message", "advice") if name in head.columns and head[name].dtype == pl.String]
    if "rule" not in head.columns or not prose:
        return text_table(head, width)
    header, *rows = text_table(head.drop(prose), width).split("\n")
    lines = [header]
    for row, texts in zip(rows, head[prose].rows(), strict=True):
        lines += [
            row,
            *(f"    {line}" for each in texts for line in textwrap.wrap(printable(each or ""), width - 4)),
        ]
    return "\n".join(lines)


def _emit_table(head: pl.DataFrame, height: int, options: Namespace) -> None:
    path = options.output
    if head.height:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() and not path else 200
        more = f"\n… {height - head.height:,} more rows; --top 0 shows all" if head.height < height else ""
        text = f"{markdown.table(head)}\n" if format_of(options) == "markdown" else _with_prose(head, width)
        emit_text(f"{text}{more}\n", path)


def _emit_parquet(query: pl.LazyFrame, path: str | None) -> None:
    with _binary_file(path) as file:
        write_parquet(query, file)


def show(
    frame: pl.DataFrame,
    options: Namespace,
    usual: Sequence[str] = (),
    *,
    rows: int | None = _TABLE_ROWS,
    per_run: bool = False,
) -> None:
    """A table has the `usual` columns, and the first `rows`, in all or `per_run`. Files get everything."""
    kind = format_of(options)
    is_for_people = kind in ("table", "markdown")
    most = rows if options.top is None and is_for_people else options.top
    head = frame
    if most:
        head = frame.filter(pl.int_range(pl.len()).over("run") < most) if per_run else frame.head(most)
    if is_for_people and usual and not options.columns:
        head = head.select(_usual_columns(frame, head, usual))
    else:
        head = head.select(_named_columns(head.columns, options))
    if is_for_people:
        _emit_table(head, frame.height, options)
    elif kind == "parquet":
        _emit_parquet(head.lazy(), options.output)
    else:
        _emit_texts(TEXT_FORMATS[kind]([head]), options.output)


@lazy.small_batches()
def stream(query: pl.LazyFrame, options: Namespace, *, rows: int) -> bool:
    """`show` for a result that may not fit in memory. Gives whether it has any rows."""
    kind, height = format_of(options), 0
    query = query.select(_named_columns(query.collect_schema().names(), options))
    if options.top and kind not in ("table", "markdown"):
        query = query.head(options.top)

    def counted(batch: pl.DataFrame) -> pl.DataFrame:
        nonlocal height
        height += batch.height
        return batch

    def batches() -> Iterator[pl.DataFrame]:
        yield from map(counted, query.collect_batches())
        if not height:
            yield pl.DataFrame(schema=query.collect_schema())

    if kind in ("table", "markdown"):
        most = rows if options.top is None else options.top
        first = [batch for batch in batches() if not most or height - batch.height < most]
        _emit_table(pl.concat(first).head(most or height), height, options)
    elif kind == "parquet":
        _emit_parquet(query.map_batches(counted, streamable=True), options.output)
    else:
        _emit_texts(TEXT_FORMATS[kind](batches()), options.output)
    return height > 0
