"""SQL over the tables and answers."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import polars as pl

from xprof_frames.sql import overflow, tokenizer
from xprof_frames.support.errors import UsageError, expect, explained, is_overflow, unknown


def _execute(query: str, tables: Mapping[str, pl.LazyFrame]) -> pl.LazyFrame:
    return pl.SQLContext(tables).execute(query, eager=False)


def _raise_on_overflow(check: pl.LazyFrame) -> None:
    """Run the checking form of a query, only to see whether it overflows."""
    try:
        check.select(pl.all().null_count()).collect(engine="streaming")
    except pl.exceptions.PolarsError as error:
        # Any other failure is one of decimals alone, or one that the query itself will report.
        if is_overflow(error):
            raise


def _without_overflow(tokens: list[tokenizer.Token], tables: Mapping[str, pl.LazyFrame]) -> pl.LazyFrame:
    """The query's result, computed in wide integers, in the types that Polars gives it as it stands."""
    as_typed = tokenizer.text_of(tokens)
    empty = {name: pl.LazyFrame(schema=frame.collect_schema()) for name, frame in tables.items()}
    # Polars tells the type of arithmetic on constants only by running it.
    schema = _execute(as_typed, empty).collect().schema

    wide, check = overflow.safe_forms(tokens, (frame.collect_schema() for frame in empty.values()))
    if check:
        _raise_on_overflow(_execute(check, tables))
    narrowed = (pl.nth(n).cast(dtype).alias(name) for n, (name, dtype) in enumerate(schema.items()))
    return _execute(wide, tables) if wide == as_typed else _execute(wide, tables).select(narrowed)


def sql(
    query: str,
    names: Collection[str],
    table: Callable[[str], pl.LazyFrame],
    frames: Mapping[str, Any],
    lazy: bool,
) -> pl.DataFrame | pl.LazyFrame:
    """The result of a query over the tables with these `names`, and over the caller's `frames`."""
    expect("a query", query, str, "text")
    if not (tokens := tokenizer.tokens_of(query)):
        raise UsageError("the query is empty")
    # Each word that names a table is offered as one. They are lazy, so an unused one is never computed.
    words = names if tokens[0].key == "show" else set(re.findall(r"\w+", query))
    known = {word: table(word.lower()) for word in words if word.lower() in names}
    for name, frame in frames.items():
        is_polars = isinstance(frame, pl.DataFrame | pl.LazyFrame)
        known[name] = frame.lazy() if is_polars else pl.DataFrame(frame).lazy()
    try:
        result = _without_overflow(tokens, known)
        return result if lazy else result.collect()
    except pl.exceptions.PolarsError as error:
        if missing := re.search(r"relation '(.*?)' was not found", str(error)):
            raise unknown("table", missing[1], [*names, *frames]) from None
        columns = [name for frame in known.values() for name in frame.collect_schema()]
        raise explained(error, columns) from None
