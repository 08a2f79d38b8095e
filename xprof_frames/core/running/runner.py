"""Running answers. Each is a plan: queries over one shard, and how to combine their small results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import polars as pl

from xprof_frames.core.host import Memory, by_run
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.support.arrays import in_threads
from xprof_frames.support.errors import XprofFramesError, listing
from xprof_frames.support.progress import Progress

_IN_FLIGHT = 256  # tasks that an executor is given at once
_UNFOLDED = 4  # results of one query that may wait to be folded
Fold = Callable[[Sequence[Any]], Any]


class Plan:
    """How to compute something over any hosts."""


def stacked(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The default `fold`, which keeps all rows."""
    return pl.concat(parts, how="vertical_relaxed")


def distinct(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """A `fold` that keeps each row once."""
    return stacked(parts).unique(maintain_order=True)


@dataclass(frozen=True)
class PerShard(Plan):
    """`query(shard, *arguments)` on each shard. Equal ones within a plan run once.

    `fold` makes one result of several, and also takes its own results. One that adds rows up keeps
    the memory from growing with the number of shards.
    """

    query: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    fold: Fold = stacked


class Combined(Plan):
    """`combine(*inputs)`, where inputs that are plans stand for their results.

    Equal ones within a plan run once and share the result, so `combine` must not change its inputs.
    """

    def __init__(self, combine: Callable[..., Any], *inputs: Any) -> None:
        self.combine, self.inputs = combine, inputs


@dataclass(frozen=True)
class After(Plan):
    """The plan `then(result of first)`. It takes a further pass, unless a store has `first` cached."""

    first: Plan
    then: Callable[[Any], Plan | None]
    # Whether the next plan seldom has queries, so that `first` should join the main pass.
    is_rare: bool = False


def together(**plans: Plan | None) -> Plan:
    """Several plans in one pass, with a dict of their results."""
    return Combined(_by_name, tuple(plans), *plans.values())


def _by_name(names: Sequence[str], *results: Any) -> dict[str, Any]:
    return dict(zip(names, results, strict=True))


def through(view: Callable[[Shard], Shard], plan: Any) -> Any:
    """The plan, with each of its queries put to a view of the shard."""
    if isinstance(plan, PerShard):
        return PerShard(_on_view, (view, plan.query, *plan.arguments), plan.fold)
    if isinstance(plan, After):
        return After(through(view, plan.first), lambda result: through(view, plan.then(result)), plan.is_rare)
    if isinstance(plan, Combined):
        return Combined(plan.combine, *(through(view, each) for each in plan.inputs))
    return plan


def _on_view(shard: Shard, view: Callable[[Shard], Shard], query: Callable[..., Any], *arguments: Any) -> Any:
    return query(view(shard), *arguments)


def summed(*keys: str, sums: Sequence[pl.Expr] = ()) -> Fold:
    """A `fold` that adds up rows with equal keys, by these aggregates or else by plain sums."""
    return lambda parts: stacked(parts).group_by(keys, maintain_order=True).agg(sums or pl.all().sum())


def run(shards: Shards, plan: Plan) -> Any:
    """Open each shard once for all of the plan's queries, here or on the executor. An `After` adds a pass."""
    results: dict[Any, Any] = {}
    kept: list[Any] = []  # Keys may hold the ids of these plans' inputs.
    while waiting := list(_afters(plan)):
        _pass(shards, [each.first for each in waiting if not each.is_rare] or [plan], results)
        kept.append(plan)
        plan = _settled(plan, results)
    _pass(shards, [plan], results)
    return _result(plan, results)


def _pass(shards: Shards, plans: Sequence[Plan], results: dict[Any, Any]) -> None:
    """Add the results of the plans' queries that are still missing."""
    queries = {
        _key(each): each.fold for plan in plans for each in _queries(plan) if _key(each) not in results
    }
    if not queries:
        return
    parts: dict[Any, list[Any]] = {key: [] for key in queries}
    work = partial(_ask, list(queries))
    with Progress("querying", len(shards)) as progress:
        for answers in _on_executor(shards, work) if shards.executor else _here(shards, work):
            for (key, fold), answer in zip(queries.items(), answers, strict=True):
                parts[key].append(answer)
                if len(parts[key]) > _UNFOLDED:
                    parts[key] = [fold(parts[key])]
            progress.advance()
    results |= {
        key: queries[key](answered) if len(answered) > 1 else answered[0] for key, answered in parts.items()
    }


def _here(shards: Shards, work: Callable[[Shard], list[Any]]) -> Iterator[list[Any]]:
    """The results of `work` on each shard: on all cores, or one by one for a store, to bound its memory."""
    waiting = iter(shards)
    if any(host.stored for host in shards.hosts):
        yield from map(work, waiting)
    if len(by_run(shards.hosts)) < len(shards.hosts):  # The first settles what a run's hosts share.
        yield from map(work, islice(waiting, 1))
    while some := list(islice(waiting, pl.thread_pool_size())):
        yield from in_threads(work, some)


def _on_executor(shards: Shards, work: Callable[[Shard], list[Any]]) -> Iterator[list[Any]]:
    """The results of `work` on each shard, in order of the shards."""
    from xprof_frames.core.running.processes import WorkerDiedError
    from xprof_frames.core.running.tasks import outcomes

    assert shards.executor
    running = outcomes(shards.executor, partial(_on_copy, work), shards, _IN_FLIGHT, in_order=True)
    with contextlib.closing(running):
        for _, shard, results, error in running:
            if isinstance(error, WorkerDiedError):
                # An answer without some hosts would pass for the whole one.
                hosts = listing((f"{host.run}/{host.name}" for host in shard.hosts), 8)
                raise XprofFramesError(
                    f"the task for {hosts} failed: {error}; give workers more, or filter those hosts out"
                )
            if error:
                raise error
            yield results


def _on_copy(work: Callable[[Shard], list[Any]], shard: Shard) -> list[Any]:
    """Work on a copy of the shard, so that what the task derives is freed with the task."""
    return work(replace(shard, memory=Memory(shard.memory), filtered_memory=Memory()))


def _ask(queries: Sequence[tuple[Callable[..., Any], tuple[Any, ...]]], shard: Shard) -> list[Any]:
    return [query(shard, *arguments) for query, arguments in queries]


def _inputs(plan: Any) -> Sequence[Any]:
    return plan.inputs if isinstance(plan, Combined) else [plan.first] if isinstance(plan, After) else ()


def _afters(plan: Any) -> Iterator[After]:
    """The `After` plans that hold no other."""
    inner = [each for part in _inputs(plan) for each in _afters(part)]
    yield from inner or ([plan] if isinstance(plan, After) else [])


def _settled(plan: Any, results: dict[Any, Any]) -> Any:
    """The plan with each `After` replaced by its next plan, if the results of its queries are there."""
    if isinstance(plan, After):
        if any(_afters(plan.first)):
            return replace(plan, first=_settled(plan.first, results))
        is_ready = all(_key(each) in results for each in _queries(plan.first))
        return _settled(plan.then(_result(plan.first, results)), results) if is_ready else plan
    if isinstance(plan, Combined):
        return Combined(plan.combine, *(_settled(each, results) for each in plan.inputs))
    return plan


def _queries(plan: Any) -> Iterator[PerShard]:
    if isinstance(plan, PerShard):
        yield plan
    for each in _inputs(plan):
        yield from _queries(each)


def _result(plan: Any, results: dict[Any, Any]) -> Any:
    """The plan's result. `results` starts with those of the queries, and gains those of the combinations."""
    if not isinstance(plan, Plan):
        return plan
    key = _key(plan)
    # A generator can be read only once.
    if isinstance(plan, Combined) and (key not in results or isinstance(results[key], Iterator)):
        results[key] = plan.combine(*(_result(each, results) for each in plan.inputs))
    return results[key]


def _key(plan: Any) -> tuple[Any, ...]:
    """A key that is equal for plans with the same result. An input such as a frame equals only itself."""
    if isinstance(plan, PerShard):
        return plan.query, plan.arguments
    if isinstance(plan, Combined):
        return Combined, plan.combine, *map(_key, plan.inputs)
    if isinstance(plan, list | tuple):
        return type(plan), *map(_key, plan)
    return type(plan), plan if isinstance(plan, str | int | frozenset) else id(plan)
