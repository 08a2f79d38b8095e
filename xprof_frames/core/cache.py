"""What a store keeps about each host, so that some questions need not open it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import polars as pl

from xprof_frames.core.host import Host, Stored
from xprof_frames.core.schema import DType, conform
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.formats.space import Space

# Raise this when a rule changes the totals or the figures. Stores then compute theirs again.
RULES_VERSION = 6

_Result = TypeVar("_Result")
_Query = Callable[[Shard], pl.DataFrame]
FACTS: dict[str, Callable[[Host], Any]] = {}
FIGURES: dict[_Query, pl.Schema] = {}


def fact(derive: Callable[[Space], _Result]) -> Callable[[Host], _Result]:
    """Declare a JSON value that follows from the file alone. It is then a function of a host.

    A store keeps it under the function's name, so that name is part of the store's format.
    """
    name = derive.__name__

    def look_up(host: Host) -> _Result:
        if not isinstance(host.content, Space):
            stored: _Result = host.content.facts[name]
            return stored
        if name not in host.content.facts:
            host.content.facts[name] = derive(host.content)
        result: _Result = host.content.facts[name]
        return result

    FACTS[name] = look_up
    return look_up


def current(shard: Shard) -> Stored | None:
    """The shard's store, if its caches may answer for the shard: they are current, and no filter is on."""
    holds = not shard.is_filtered and all(
        host.stored and host.stored.is_cache_current for host in shard.hosts
    )
    return shard.stored if holds else None


def figures(**columns: DType) -> Callable[[_Query], _Query]:
    """Declare a query that gives these columns by `host_key`. It then gives a labelled row for every host.

    Figures follow from rules, so a store's are used only if it has today's `RULES_VERSION`.
    """
    schema = pl.Schema(columns)

    def declare(query: _Query) -> _Query:
        @functools.wraps(query)
        def look_up(shard: Shard) -> pl.DataFrame:
            if current(shard):
                rows = [host.stored.facts["overview"] for host in shard.hosts if host.stored]
                return shard.names.hstack(
                    pl.DataFrame([[row[name] for name in schema] for row in rows], schema, orient="row")
                )
            known = shard.names.join(query(shard), on="host_key", how="left", maintain_order="left")
            return shard.names.hstack(conform(known, schema))

        remembering = per_filter(look_up)
        FIGURES[remembering] = schema
        return remembering

    return declare
