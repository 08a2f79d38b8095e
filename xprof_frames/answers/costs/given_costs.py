"""Costs that users give for their own kernels, by pattern."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import polars as pl

from xprof_frames.backends.base.executions import DEFINITIONS
from xprof_frames.core.names import is_pattern
from xprof_frames.core.running.answer import Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan, summed
from xprof_frames.core.shard import Shard
from xprof_frames.sql import tokenizer
from xprof_frames.support.arrays import nulls
from xprof_frames.support.errors import UsageError, expect, explained, listing, require
from xprof_frames.tables.ops import ops, totals

Amount = float | str | pl.Expr
Costs = Mapping[str, Amount | Mapping[str, Amount]] | Sequence[str] | None
COSTS = Flag(
    "FLOPs of one execution of the ops whose name, kernel or call target matches: a number or SQL, "
    "or flops=...,bytes=...; may be repeated",
    "costs",
)
_KINDS = ("flops", "bytes")
_KIND_LABEL = re.compile(r"(?:^|[,;])\s*(flops|bytes)\s*[=:]", re.IGNORECASE)
_MATCHED = ("name", "kernel", "long_name", "is_minor_kernel")
_OP_NAMES = pl.col("name"), pl.col("long_name").str.extract(r'custom_call_target="([^"]*)"')


def _dims(shapes: pl.Expr) -> pl.Expr:
    """The dimensions of each array in the text, as floats, so that their products cannot overflow."""
    numbers = pl.element().str.extract_all(r"\d+").cast(pl.List(pl.Float64))
    return shapes.str.extract_all(r"\[[^\]]*\]").list.eval(numbers)


_OPERANDS = _dims(pl.col("long_name").str.extract(r" = .*? [\w-]+\((.*?%[^\s,]+)\)"))
# A column each, since Polars' SQL cannot index a list of lists.
_OF_OPERANDS = {f"operand{n + 1}_dims": _OPERANDS.list.get(n, null_on_oob=True) for n in range(16)}
_COMPUTED = {
    **ops.DERIVED,
    "dims": _dims(pl.coalesce("shape", pl.col("long_name").str.extract(r" = (.*?) [\w-]+\("))).list.first(),
    **_OF_OPERANDS,
}
_COLUMNS = [name for name in ops.OPS.columns if name in DEFINITIONS or name in ops.DERIVED]
_COLUMNS += ["dims", *_OF_OPERANDS]


class Given(NamedTuple):
    """One amount of one pattern. The expression is serialized, since a plan's arguments must hash."""

    pattern: str
    kind: str
    serialized: bytes

    @property
    def amount(self) -> pl.Expr:
        return pl.Expr.deserialize(io.BytesIO(self.serialized))


def _from_sql(text: str) -> pl.Expr:
    tokens = tokenizer.tokens_of(text)
    for position, token in enumerate(tokens):
        neighbours = {each.text for each in tokens[max(position - 1, 0) : position + 2]}
        # Products of whole numbers would overflow, and their quotients round.
        if token.kind == "number" and (neighbours & {"*", "/"} or not token.text.isdecimal()):
            tokens[position] = token._replace(text=f"cast('{token.text}' as double)")
    return pl.sql_expr(f"({tokenizer.text_of(tokens)})")


def _expression(pattern: str, amount: object) -> pl.Expr:
    what = f"the cost of {pattern!r}"
    expect(what, amount, Real | str | pl.Expr, "a number, a Polars expression or SQL")
    try:
        parts = _from_sql(amount) if isinstance(amount, str) else amount
    except (pl.exceptions.PolarsError, ValueError) as error:
        raise UsageError(f"{what}, {amount!r}, is neither a number nor SQL: {error}") from None
    if not isinstance(parts, pl.Expr):
        return pl.lit(float(parts))  # type: ignore[arg-type]
    for name in parts.meta.root_names():
        require(f"column in {what}:", name, _COLUMNS)
    return parts


def _from_flag(text: str) -> tuple[str, Mapping[str, Amount]]:
    """The pattern and amounts of a `--cost`, such as `my_kernel=flops=2e9,bytes=1e6`."""
    expect("each of costs", text, str, "text such as 'my_kernel=2e9'")
    pattern, _, amounts = text.partition("=")
    if not amounts.strip():
        raise UsageError(f"a cost is PATTERN=FLOPS or PATTERN=flops=FLOPS,bytes=BYTES, not {text!r}")
    unlabelled, *labelled = _KIND_LABEL.split(amounts)
    parts = dict(zip(map(str.lower, labelled[::2]), labelled[1::2], strict=True))
    return pattern.strip(), {"flops": unlabelled, **parts} if unlabelled.strip() else parts


def parsed(costs: Costs) -> tuple[Given, ...]:
    """Each amount of the `costs` argument, checked and in order."""
    expect("costs", costs, Mapping | list | tuple | None, "a dict from patterns to costs")
    parts = []
    for pattern, cost in costs.items() if isinstance(costs, Mapping) else map(_from_flag, costs or ()):
        expect("a pattern of costs", pattern, str, "text")
        amounts = cost if isinstance(cost, Mapping) else {"flops": cost}
        if not pattern or not amounts:
            raise UsageError("each cost needs a pattern, and flops or bytes")
        if not is_pattern(pattern):
            raise UsageError(f"the cost pattern {pattern!r} is no regular expression")
        for kind, amount in amounts.items():
            require("kind of cost", kind, _KINDS)
            parts.append(Given(pattern, kind, _expression(pattern, amount).meta.serialize()))
    return tuple(parts)


def _inputs(costs: Sequence[Given]) -> dict[str, pl.Expr]:
    used = (name for cost in costs for name in cost.amount.meta.root_names())
    return {name: _COMPUTED.get(name, pl.col(name)) for name in (*_MATCHED, *used)}


def columns(costs: Sequence[Given]) -> list[str]:
    """What `applied` needs of the definitions."""
    needed = (name for each in _inputs(costs).values() for name in each.meta.root_names())
    return list(dict.fromkeys(needed)) if costs else []


def _matches(pattern: str, *texts: pl.Expr) -> pl.Expr:
    """Whether any text matches. A name that is pasted whole does too, whatever signs it holds."""
    matches = (each.str.contains(pattern) | (each == pattern) for each in texts)
    return pl.any_horizontal(matches).fill_null(False)


def _amounts(definitions: pl.DataFrame, cost: Given) -> pl.Series:
    """The cost of one occurrence of each definition, or null where the pattern does not match."""
    matching = definitions.with_row_index().filter(_matches(cost.pattern, *_OP_NAMES, pl.col("kernel")))
    # An execution of an op costs once, however many kernels it has.
    is_free = pl.col("is_minor_kernel") & _matches(cost.pattern, *_OP_NAMES)
    amount = pl.when(is_free).then(0.0).otherwise(cost.amount.cast(pl.Float64))
    try:
        parts = matching.with_columns(amount=amount)["amount"]
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"the cost of {cost.pattern!r}: {explained(error, _COLUMNS)}") from None
    if not parts.is_between(0, math.inf, closed="left").all():
        raise UsageError(f"the cost of {cost.pattern!r} must be finite, and 0 or more")
    return nulls(pl.Float64, len(definitions)).scatter(matching["index"], parts)


def applied(rows: pl.DataFrame, costs: Sequence[Given]) -> pl.DataFrame:
    """The rows, with the given costs in place of their own. The first pattern that matches wins.

    The rows need `columns(costs)`, `memories.COLUMNS`, their `occurrences` and the costs of all of those.
    """
    if not costs or rows.is_empty():
        return rows
    definitions = rows.select(**_inputs(costs))
    flops, size = (
        pl.coalesce(*(pl.lit(_amounts(definitions, each)) for each in costs if each.kind == kind), None)
        * pl.col("occurrences")
        for kind in _KINDS
    )
    return rows.with_columns(
        flops=pl.coalesce(flops, "flops"),
        model_flops=pl.coalesce(flops, "model_flops"),
        bytes_accessed=pl.coalesce(size, pl.col("bytes_accessed").cast(pl.Float64)),
        memory_breakdown=pl.when(size.is_null()).then("memory_breakdown"),
    )


def _candidates(shard: Shard, patterns: tuple[str, ...]) -> pl.DataFrame:
    """Per name without its number: the time that has no FLOPs, and how often each pattern matches."""
    rows = totals.totals(shard, "device", [*_MATCHED, "flops", "self_time_ps"])
    return rows.group_by(pl.col("name").str.replace(r"(\.\d+)+$", "")).agg(
        *(
            _matches(pattern, *_OP_NAMES, pl.col("kernel")).sum().alias(str(number))
            for number, pattern in enumerate(patterns)
        ),
        uncosted_ps=pl.col("self_time_ps").cast(pl.Float64).filter(pl.col("flops").is_null()).sum(),
    )


def _if_all_match(answer: pl.DataFrame, candidates: pl.DataFrame, patterns: Sequence[str]) -> pl.DataFrame:
    for number, pattern in enumerate(patterns):
        if not candidates[str(number)].sum():
            names = candidates.sort(-pl.col("uncosted_ps"), "name")["name"].drop_nulls()
            raise UsageError(
                f"the cost pattern {pattern!r} matches no op's name, kernel or call target. "
                f"Available, those without FLOPs first: {listing(names)}"
            )
    return answer


def checked(plan: Plan, costs: Sequence[Given]) -> Plan:
    """The same plan, which fails if a pattern matches nothing on any host."""
    if not (patterns := tuple(dict.fromkeys(each.pattern for each in costs))):
        return plan
    return Combined(_if_all_match, plan, PerShard(_candidates, (patterns,), summed("name")), patterns)
