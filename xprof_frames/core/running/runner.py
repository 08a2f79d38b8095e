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
_Query = tuple[Callable[..., Any], tuple[Any, ...]]  # a function of a shard, and its further arguments
_WAITING = object()  # stands for a result that needs another pass


class Plan:
    """How to compute something over any hosts. One that many others share is built once, with `cache`."""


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
    evaluation = _Evaluation()
    while (result := evaluation.attempt(plan)) is _WAITING:
        evaluation.results |= _pass(shards, evaluation.first or evaluation.missing)
    return result


class _Evaluation:
    """The results so far, and the queries that the last attempt still needed."""

    def __init__(self) -> None:
        self.results: dict[Any, Any] = {}
        self.missing: dict[_Query, Fold] = {}
        self.first: dict[_Query, Fold] = {}  # those that further plans wait for
        self._next: dict[int, Plan | None] = {}  # by the id of an `After`
        self._seen: dict[tuple[int, bool], tuple[Any, Any]] = {}

    def attempt(self, plan: Plan) -> Any:
        """The plan's result, or `_WAITING`."""
        self.missing, self.first, self._seen = {}, {}, {}
        return self._value(plan, is_first=False)[1]

    def _value(self, plan: Any, is_first: bool) -> tuple[Any, Any]:
        """A key that is equal for plans with the same result, and that result."""
        if not isinstance(plan, Plan):
            return _key(plan), plan
        if (place := (id(plan), is_first)) not in self._seen:
            self._seen[place] = self._evaluated(plan, is_first)
        return self._seen[place]

    def _evaluated(self, plan: Plan, is_first: bool) -> tuple[Any, Any]:
        if isinstance(plan, PerShard):
            if (query := (plan.query, plan.arguments)) not in self.results:
                self.missing[query] = plan.fold
                if is_first:
                    self.first[query] = plan.fold
            return query, self.results.get(query, _WAITING)
        if isinstance(plan, After):
            if id(plan) not in self._next:
                if (first := self._value(plan.first, is_first or not plan.is_rare)[1]) is _WAITING:
                    return None, _WAITING
                self._next[id(plan)] = plan.then(first)
            return self._value(self._next[id(plan)], is_first)
        assert isinstance(plan, Combined)
        inputs = [self._value(each, is_first) for each in plan.inputs]
        if any(value is _WAITING for _, value in inputs):
            return None, _WAITING
        key = Combined, plan.combine, *(key for key, _ in inputs)
        if key not in self.results:
            result = plan.combine(*(value for _, value in inputs))
            self.results[key] = list(result) if isinstance(result, Iterator) else result  # to be read again
        return id(self.results[key]), self.results[key]


def _key(value: Any) -> tuple[Any, ...]:
    """A key for an input that is no plan. One such as a frame equals only itself."""
    if isinstance(value, list | tuple):
        return type(value), *map(_key, value)
    return type(value), value if isinstance(value, str | int | frozenset) else id(value)


def _pass(shards: Shards, queries: dict[_Query, Fold]) -> dict[_Query, Any]:
    """The results of these queries over all shards."""
    parts: dict[_Query, list[Any]] = {key: [] for key in queries}
    work = partial(_ask, list(queries))
    with Progress("querying", len(shards)) as progress:
        for answers in _on_executor(shards, work) if shards.executor else _here(shards, work):
            for (key, fold), answer in zip(queries.items(), answers, strict=True):
                parts[key].append(answer)
                if len(parts[key]) > _UNFOLDED:
                    parts[key] = [fold(parts[key])]
            progress.advance()
    return {key: queries[key](each) if len(each) > 1 else each[0] for key, each in parts.items()}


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


def _ask(queries: Sequence[_Query], shard: Shard) -> list[Any]:
    return [query(shard, *arguments) for query, arguments in queries]
