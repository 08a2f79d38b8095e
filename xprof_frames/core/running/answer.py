"""The declaration of an answer, which gives it its SQL table, its subcommand and its docs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from xprof_frames.core import lazy
from xprof_frames.core.host import by_run, constants_of, tag_schema
from xprof_frames.core.running.runner import Plan, run
from xprof_frames.core.schema import Table
from xprof_frames.core.shard import Shards
from xprof_frames.support.arrays import INT64_MAX
from xprof_frames.support.errors import listing, warn


class Flag(NamedTuple):
    """An argument of the answer's method, as an option. `kind` names how `cli.subcommands` reads it."""

    help: str
    kind: str | tuple[str, ...] = "text"  # a tuple lists the choices
    default: Any = None


BY = Flag(
    "op (default), category, module, scope, framework_op, source_line, device, host, or any columns of ops",
    "names",
    "op",
)
DEPTH = Flag("with --by scope or layer, how many of its parts to keep", "count")


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A table with the plan that fills it, and the flags and columns of its subcommand."""

    table: Table
    plan: Callable[..., Plan]  # takes the arguments of the Profile's method
    unit: str | None = "host"  # what can be left out without changing other rows: a host, a run or nothing
    is_in_order_of_runs: bool = True  # if so, a query with a limit can stop after the first hosts or runs
    takes_unread: bool = False  # whether the plan first takes the diagnostics of the files that were skipped
    flags: Mapping[str, Flag] = field(default_factory=dict)
    shown: str = ""  # the columns of the command's table
    shown_for_by: Callable[[Sequence[str]], Sequence[str]] | None = None  # those that --by puts before them
    shown_rows: int | None = 20  # None shows all
    shows_each_run: bool = False  # whether those rows count per run
    why_empty: str = ""  # what the command says when there are no rows

    def frame(self, shards: Shards, *arguments: Any) -> pl.DataFrame:
        """The answer, with its runs' tags."""
        frame: pl.DataFrame = run(shards, self.plan(*arguments))
        _warn_of_saturated_sums(frame)
        if not tag_schema(shards.hosts):
            return frame
        of_runs = constants_of(shards.hosts).drop("host").unique("run")
        return frame.join(of_runs, on="run", how="left", maintain_order="left")

    def lazy(self, shards: Shards, *arguments: Any) -> pl.LazyFrame:
        """The answer as a table for SQL. It is computed when a query runs, for the hosts that it needs."""

        def parts(chosen: Shards, is_limited: bool) -> Iterator[lazy.Part]:
            is_divisible = is_limited and self.unit and self.is_in_order_of_runs
            batches = _growing_batches(chosen, self.unit == "host") if is_divisible else [chosen]
            for some in batches:
                yield lazy.part_of(self.frame(some, *arguments))

        return lazy.scan(shards, self.table.schema, parts, self.unit)


def _warn_of_saturated_sums(frame: pl.DataFrame) -> None:
    sums = (column for column in frame if column.name.endswith(("_ps", "bytes_accessed", "occurrences")))
    if full := [column.name for column in sums if column.dtype == pl.Int64 and column.max() == INT64_MAX]:
        warn(f"sums in {listing(full)} pass 64 bits, and stop at the largest Int64")


def _growing_batches(shards: Shards, by_host: bool) -> Iterator[Shards]:
    """The first host or run, then the next four, sixteen and so on."""
    units = [[host] for host in shards.hosts] if by_host else list(by_run(shards.hosts).values())
    count = 1
    while units:
        yield shards.narrowed(host for members in units[:count] for host in members)
        units, count = units[count:], 4 * count
