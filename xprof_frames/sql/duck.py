"""The tables and answers as views in DuckDB."""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import polars as pl

from xprof_frames.sql import tokenizer
from xprof_frames.support.arrays import INT64_MAX
from xprof_frames.support.errors import UsageError, import_optional, unknown

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_INSTALL = "duckdb"


def connect(names: Collection[str], table: Callable[[str], pl.LazyFrame]) -> "DuckDBPyConnection":
    """A connection with a view of each table. A scan computes only the columns and rows that it needs."""
    connection: DuckDBPyConnection = import_optional("duckdb", _INSTALL).connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    )
    connection.execute("set TimeZone = 'UTC'; set python_enable_replacements = false")
    for name in names:
        connection.register(name, table(name))
    return connection


def _widened(token: tokenizer.Token) -> tokenizer.Token:
    """A time as a 64-bit integer. DuckDB would take `1ms` for 32 bits, in which `5 * 1ms` overflows."""
    is_whole = token.kind == "time" and token.text.isdigit() and int(token.text) <= INT64_MAX
    return token._replace(text=f"{token.text}::bigint") if is_whole else token


def _one_line(error: Exception, names: Collection[str]) -> UsageError:
    """DuckDB's error in one line."""
    if missing := re.search(r'Table with name "?(.*?)"? does not exist', str(error)):
        return unknown("table", missing[1], names)
    if "month_day_nano_interval" in str(error):
        return UsageError("an interval cannot be written; cast it to text, or take its epoch()")
    # What follows is the query with a caret under it, or the traceback of a table that failed.
    return UsageError(" ".join(re.split(r"\n\n|\nLINE \d|\. Detail: ", str(error))[0].split()))


def _frame(result: "DuckDBPyRelation") -> pl.DataFrame:
    """The result, with sums of integers as Int64 where they fit. As decimals they would print unitless."""
    frame: pl.DataFrame = result.pl()
    for name, dtype in zip(frame.columns, result.types, strict=True):
        if str(dtype) == "HUGEINT":
            narrow = frame[name].cast(pl.Int64, strict=False)
            if narrow.null_count() == frame[name].null_count():
                frame = frame.with_columns(narrow)
    return frame


def sql(query: str, names: Collection[str], table: Callable[[str], pl.LazyFrame]) -> pl.DataFrame:
    """The result of a query as people type it, with times such as `5ms`."""
    if not (tokens := tokenizer.tokens_of(query)):
        raise UsageError("the query is empty")
    with connect(names, table) as connection:
        connection.execute("set enable_progress_bar = false")  # it would go to standard output
        try:
            result = connection.sql(tokenizer.text_of([_widened(token) for token in tokens]))
            return pl.DataFrame() if result is None else _frame(result)
        except (import_optional("duckdb", _INSTALL).Error, pl.exceptions.PolarsError, OSError) as error:
            raise _one_line(error, names) from None
