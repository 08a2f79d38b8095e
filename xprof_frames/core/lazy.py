"""Lazy tables that build only the hosts, rows and columns that a query needs.

Polars marks `register_io_source` as unstable, so this is the only place that uses it.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from xprof_frames.core.host import Host, constants_of, tag_schema
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.support.arrays import Rows, nulls, row_count, subset

BATCH_ROWS = 1 << 17
_PASSES = "\0passes"
_batch_cells = 1 << 22


@contextlib.contextmanager
def small_batches() -> Iterator[None]:
    """Build smaller batches meanwhile, in all threads, to save memory at some cost in time.

    When a writer is slow, Polars queues several batches per core.
    """
    global _batch_cells
    usual, _batch_cells = _batch_cells, max((1 << 20) // pl.thread_pool_size(), 1 << 17)
    try:
        yield
    finally:
        _batch_cells = usual


class Part(NamedTuple):
    """Some rows of a table, and a function that builds a column for any of them. `scan` adds the tags."""

    rows: Rows
    column: Callable[[str, Rows], pl.Series]


def part_of(frame: pl.DataFrame) -> Part:
    """A finished frame as a Part. The columns that it lacks are null."""

    def column(name: str, rows: Rows) -> pl.Series:
        return frame[name][rows] if name in frame.columns else nulls(pl.Null, row_count(rows))

    return Part(slice(0, frame.height), column)


def of_shards(
    shards: Shards, schema: pl.Schema, part: Callable[[Shard], Part | pl.DataFrame]
) -> pl.LazyFrame:
    """A table of which each shard gives a part, and in which no host's rows depend on another host."""

    def parts(chosen: Shards, is_limited: bool) -> Iterator[Part]:
        return (each if isinstance(each, Part) else part_of(each) for each in map(part, chosen))

    return scan(shards, schema, parts, "host")


def scan(
    shards: Shards, schema: pl.Schema, parts: Callable[[Shards, bool], Iterable[Part]], unit: str | None
) -> pl.LazyFrame:
    """A table from the parts of the hosts that a query leaves.

    `parts` also learns whether only the first rows are wanted. `unit` says what a condition may
    leave out without changing other rows: any `"host"`, a whole `"run"`, or nothing.
    """
    schema = pl.Schema({**schema, **tag_schema(shards.hosts)})
    tags = [name for name in schema if name.startswith("tag_")]
    of_runs = constants_of(shards.hosts).unique("run") if tags else pl.DataFrame()

    def build(part: Part, rows: Rows, names: list[str]) -> pl.DataFrame:
        def column(name: str) -> pl.Series:
            if name not in tags:
                return part.column(name, rows)
            values = of_runs.get_column(name, default=nulls(pl.String, of_runs.height))
            return part.column("run", rows).replace_strict(of_runs["run"], values, default=None)

        return pl.DataFrame([column(name).cast(schema[name]).alias(name) for name in names])

    def source(
        names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: object
    ) -> Iterator[pl.DataFrame]:
        # A frame needs some column to have a height, even if the query only counts rows.
        wanted = list(schema) if names is None else names or ["run"]
        chosen, condition = shards, predicate
        # With a limit too, the predicate applies to the first rows alone, of whichever hosts.
        if predicate is not None and unit and limit is None:
            hosts, condition = split_predicate(shards.hosts, predicate, schema, unit)
            chosen = shards.narrowed(hosts)
        tested = [] if condition is None else list(dict.fromkeys(condition.meta.root_names() or ["run"]))
        size = min(BATCH_ROWS, max(_batch_cells // len(wanted), 1024))
        yield pl.DataFrame(schema={name: schema[name] for name in wanted})
        for part, rows in _pieces(parts(chosen, limit is not None), limit):
            if condition is not None:
                passes = build(part, rows, tested).with_columns(**{_PASSES: condition})
                rows = subset(rows, passes[_PASSES].arg_true().to_numpy().astype(np.int64))
            for batch in _batches(rows, size):
                yield build(part, batch, wanted)

    return register_io_source(source, schema=schema)


def _pieces(parts: Iterable[Part], limit: int | None) -> Iterator[tuple[Part, Rows]]:
    """The parts in batches of rows, up to `limit` rows in all."""
    for part in parts:
        for rows in _batches(part.rows, BATCH_ROWS):
            if limit is not None:
                if limit <= row_count(rows):
                    yield part, subset(rows, np.arange(limit))
                    return
                limit -= row_count(rows)
            yield part, rows


def _batches(rows: Rows, size: int) -> Iterator[Rows]:
    for first in range(0, row_count(rows), size):
        if isinstance(rows, slice):
            yield slice(rows.start + first, min(rows.start + first + size, rows.stop))
        else:
            yield rows[first : first + size]


def split_predicate(
    hosts: Sequence[Host], predicate: pl.Expr, schema: pl.Schema, unit: str = "host"
) -> tuple[Sequence[Host], pl.Expr | None]:
    """The hosts that pass the conditions which read only run, tags and host, and the other conditions.

    Unless `unit` is `"host"`, a condition on the host counts among the others.
    """
    # A window, a running sum or an aggregate must see every row, even those that another condition removes.
    if not predicate.meta.is_row_separable(schema=schema):
        return hosts, predicate
    constants = constants_of(hosts).drop([] if unit == "host" else ["host"])
    on_hosts, on_rows = list[pl.Expr](), list[pl.Expr]()
    for condition in _conjuncts(predicate):
        names = set(condition.meta.root_names())
        (on_hosts if names and names <= set(constants.columns) else on_rows).append(condition)
    if on_hosts:
        hosts = [hosts[index] for index in constants.with_row_index().filter(on_hosts)["index"]]
    return hosts, functools.reduce(operator.and_, on_rows) if on_rows else None


def _conjuncts(predicate: pl.Expr) -> list[pl.Expr]:
    """Split `a & b & c` into its terms. Polars does not show an operator, so each `&` is rebuilt to check."""
    inputs = predicate.meta.pop()
    for pair in (inputs, inputs[::-1]) if len(inputs) == 2 else ():
        if (pair[0] & pair[1]).meta.eq(predicate):
            return [*_conjuncts(pair[0]), *_conjuncts(pair[1])]
    return [predicate]
