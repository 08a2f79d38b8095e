"""Choosing events by expression, and their relatives."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.core import event_data, lazy
from xprof_frames.core.host import Host
from xprof_frames.core.schema import conform
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.intervals import sweep
from xprof_frames.sql import overflow, tokenizer
from xprof_frames.support.arrays import Array, take_frame
from xprof_frames.support.errors import UsageError, expect, explained, listing, require
from xprof_frames.support.units import picoseconds
from xprof_frames.tables.ops import ops
from xprof_frames.tables.ops.ops import OPS
from xprof_frames.tables.raw import events

# The columns in which `events` and `ops` always agree.
_SAME_IN_BOTH = ("run", "host", "line", "event_id", "step", "occurrences")
# An op's times may follow its device's clock. Expressions see the events' times, so a window cuts all alike.
_TIMES = ("start_ps", "end_ps", "duration_ps", "self_time_ps")
_OF_OP = "\0"  # Where `events` and `ops` share a column's name, this prefix marks the op's value.
_NO_NAME = "\0"  # a text that no condition asks for


def _of_ops(shard: Shard, columns: list[str]) -> pl.DataFrame:
    """Columns of `ops`, per visible event. For a host op that is also a device op, the device's."""
    parts, position, count = [], np.full(len(shard.space.events), -1), 0
    for side_ops in (ops.ops_of(shard, side) for side in reversed(ops.SIDES)):
        values = {name: ops.column(shard, side_ops, side_ops.executions, name) for name in columns}
        parts.append(conform(pl.DataFrame(values), OPS.empty().select(columns).schema))
        position[side_ops.executions["event_id"].to_numpy()] = count + np.arange(side_ops.executions.height)
        count += side_ops.executions.height
    return take_frame(pl.concat(parts), position[events.kept_rows(shard)])


def _schema(shards: Shards) -> pl.Schema:
    """The columns that an expression may use."""
    times = {_OF_OP + name: OPS.schema[name] for name in _TIMES}
    return pl.Schema({**OPS.schema, **times, **events.table(shards).collect_schema()})


def _with_ops(shards: Shards, expression: pl.Expr, context: Shards) -> tuple[pl.LazyFrame, list[str]]:
    """The events, with their ops' values where they have none; and the columns that both tables have."""
    table, used = events.table(shards, context.hosts), expression.meta.root_names()
    own = table.collect_schema()
    wanted = {name: name for name in OPS.columns if name in used and name not in (*_SAME_IN_BOTH, *_TIMES)}
    wanted |= {_OF_OP + name: name for name in _TIMES if _OF_OP + name in used}
    if not wanted:
        return table, []
    both = [name for name in wanted if name in own]
    of_ops = (
        pl.concat(_of_ops(shard, list(wanted.values())) for shard in shards)
        .select(**wanted)
        .cast({name: own[name] for name in both}, strict=False)
        .rename({name: _OF_OP + name for name in both})
    )
    table = pl.concat([table, of_ops.lazy()], how="horizontal")
    return table.with_columns(pl.coalesce(name, _OF_OP + name) for name in both), both


def _on(table: pl.LazyFrame, expression: pl.Expr) -> pl.Series:
    return table.with_columns(**{"\0value": expression}).select("\0value").collect().to_series()


def _values(shards: Shards, expression: pl.Expr, context: Shards) -> pl.Series:
    return _on(_with_ops(shards, expression, context)[0], expression)


def _passes(shards: Shards, condition: pl.Expr, context: Shards) -> pl.Series:
    """Whether each visible event passes.

    An event may have two values in a column, such as a kernel's name and its op's.
    A condition that asks for a value takes either, and one that rules a value out refuses either.
    """

    def passing(table: pl.LazyFrame) -> pl.Series:
        passes = _on(table, condition)
        if passes.dtype not in (pl.Boolean, pl.Null):
            raise UsageError(f"a condition must be true or false, and this one is {passes.dtype}")
        return passes.cast(pl.Boolean).fill_null(False)

    table, both = _with_ops(shards, condition, context)
    as_event = passing(table)
    if not both:
        return as_event
    as_op = passing(table.with_columns(pl.coalesce(_OF_OP + name, name).alias(name) for name in both))
    if as_op.equals(as_event):
        return as_event
    texts = [name for name in both if table.collect_schema()[name] == pl.String]
    rules_out = passing(table.with_columns(pl.lit(_NO_NAME).alias(name) for name in texts))
    return (as_event & as_op).zip_with(rules_out, as_event | as_op)


def evaluate(
    shards: Shards,
    expression: pl.Expr,
    context: Shards,
    values_of: Callable[[Shards, pl.Expr, Shards], pl.Series] = _values,
) -> Iterator[tuple[Array, pl.Series]]:
    """Per host, its visible events and the expression's value for each.

    An expression that looks at other rows than its own sees all hosts' events at once.
    """
    expect("a value", expression, pl.Expr, "a Polars expression, such as pl.lit(1)")
    try:
        is_separable = expression.meta.is_row_separable(schema=_schema(context))
        for some in (shards.narrowed(shard.hosts) for shard in shards) if is_separable else [shards]:
            values, first = values_of(some, expression, context), 0
            for host in some.hosts:
                rows = np.arange(host.event_count) if host.kept is None else np.flatnonzero(host.kept)
                yield rows, values.slice(first, len(rows))
                first += len(rows)
    except pl.exceptions.PolarsError as error:
        raise explained(error, _schema(context).names()) from None


def _masks(shards: Shards, condition: pl.Expr, context: Shards) -> list[Array]:
    masks = []
    for host, (rows, passes) in zip(shards.hosts, evaluate(shards, condition, context, _passes), strict=True):
        masks.append(np.zeros(host.event_count, bool))
        masks[-1][rows] = passes.to_numpy()
    return masks


def _choices(value: object) -> list[object]:
    if isinstance(value, np.ndarray):
        return list(value.ravel().tolist())
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _equals(name: str, choices: list[object]) -> pl.Expr:
    if name.endswith("_ps"):
        choices = [picoseconds(each) if isinstance(each, str) else each for each in choices]
    try:
        if len(choices) == 1:
            return pl.col(name).eq_missing(pl.lit(choices[0]))
        return pl.col(name).is_in(choices, nulls_equal=True)
    except TypeError:
        raise UsageError(
            f"{name} takes a value, or a list of values of one type, not {listing(map(repr, choices), 5)}"
        ) from None


def _parsed(text: str) -> pl.Expr:
    """A condition in SQL as an expression. Text that is left over is an error."""
    tokens = tokenizer.tokens_of(text)
    plain = tokenizer.text_of(tokens)
    pl.sql_expr(plain)
    try:
        pl.sql_expr(f"({plain})")  # Outside brackets, Polars takes a last word for an alias.
    except pl.exceptions.PolarsError:
        raise UsageError(f"unexpected {tokens[-1].text!r} at the end of the condition {text!r}") from None
    wide, check = overflow.safe_forms(tokens, [])
    condition = pl.sql_expr(wide)
    if check:  # Always true unless it fails, in a form that Polars does not simplify away.
        condition &= pl.sql_expr(check).cast(pl.Int8).fill_null(0) >= 0
    return condition


def condition_of(
    predicates: Sequence[pl.Expr | str | bool], constraints: dict[str, object], hosts: Sequence[Host]
) -> pl.Expr:
    runs = list(dict.fromkeys(host.run for host in hosts))
    choices = {name: _choices(value) for name, value in constraints.items()}
    for run in choices.get("run", ()):
        require("run", run, runs)
    for each in predicates:
        expect("a condition", each, pl.Expr | str | bool, "a Polars expression or SQL")
    try:
        parts = [
            _parsed(each) if isinstance(each, str) else pl.lit(each) if isinstance(each, bool) else each
            for each in predicates
        ]
    except pl.exceptions.PolarsError as error:
        raise explained(error, []) from None
    for name, values in choices.items():
        equals = _equals(name, values)
        parts.append(equals | _equals(_OF_OP + name, values) if name in _TIMES else equals)
    return functools.reduce(operator.and_, parts) if parts else pl.lit(True)


def keep(shards: Shards, condition: pl.Expr) -> list[Host]:
    """The hosts, with the events that pass. A condition on run, host or tags opens no host."""
    try:
        hosts, rest = lazy.split_predicate(shards.hosts, condition, _schema(shards))
    except pl.exceptions.PolarsError as error:
        raise explained(error, _schema(shards).names()) from None
    if rest is None:
        return list(hosts)
    masks = _masks(shards.narrowed(hosts), rest, shards)
    return [replace(host, kept=mask) for host, mask in zip(hosts, masks, strict=True)]


def relatives(shards: Shards, condition: pl.Expr, *, above: bool) -> list[Host]:
    """The hosts, with the ancestors (`above`) or the descendants of the events that pass."""
    masks, result = iter(_masks(shards, condition, shards)), []
    for shard in shards:
        marked = np.concatenate([np.empty(0, bool), *(next(masks) for _ in shard.hosts)])
        parents = event_data.nesting(shard).parents
        if above:
            is_parent = np.zeros(len(parents) + 1, bool)
            is_parent[parents[marked]] = True
            related = sweep.with_ancestors(parents, is_parent[:-1])
        else:
            related = (parents >= 0) & (sweep.nearest_marked(parents, marked)[parents] >= 0)
        kept = np.split(related if shard.kept is None else related & shard.kept, shard.event_bounds[1:])
        result += [replace(host, kept=mask) for host, mask in zip(shard.hosts, kept, strict=False)]
    return result
