"""`map_profiles`: a function on each of many hosts, with only a few in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from xprof_frames.batch.stacking import stack
from xprof_frames.core import checks, reading, same_captures
from xprof_frames.core.host import Host
from xprof_frames.core.running.executors import run_all
from xprof_frames.files import naming
from xprof_frames.files.sources import Input
from xprof_frames.formats.space import Space
from xprof_frames.support.errors import FileError, UsageError, XprofFramesError
from xprof_frames.support.limits import Limits

_PLACE = dict.fromkeys(["run", "host"], pl.String)
_FAILURES = dict.fromkeys(["run", "host", "file", "cause"], pl.String)


class BatchResult(NamedTuple):
    """What `map_profiles` gives: the `frame` of all results, and `failures` with `file` and `cause`.

    >>> frame, failures = xf.map_profiles(xf.Profile.idle, [b"not a profile"])
    >>> failures["file"].to_list()
    ['<bytes>']
    """

    frame: pl.DataFrame
    failures: pl.DataFrame


class _Outcome(NamedTuple):
    host: str
    frame: pl.DataFrame
    trouble: list[str]  # the problems to warn of
    likeness: Hashable  # to find copies by. None for a stored host, since a store holds each capture once.


def _apply(function: Callable[[Host], Any], limits: Limits, on_error: str, source: Input | Host) -> _Outcome:
    """What a worker does: read one host, on its own time axis, and call the function on it."""
    if isinstance(source, Host):
        host = replace(source, shift_ps=0, identity=object())
    else:
        host = reading.read_host(source, limits, on_error)
    try:
        result = function(host)
        result = result.collect() if isinstance(result, pl.LazyFrame) else result
    except FileError as error:  # it may be about a store's file, so the cause keeps the name
        raise XprofFramesError(str(error)) from None
    if isinstance(result, Mapping):
        result = pl.DataFrame([result])
    elif not isinstance(result, pl.DataFrame):
        raise UsageError(f"the function must return a frame or a dict, not {type(result).__name__}")
    likeness = same_captures.likeness(host.content) if isinstance(host.content, Space) else None
    return _Outcome(host.name, result, checks.serious([host]), likeness)


def _names(source: Input | Host) -> tuple[str, str | None]:
    """The host's name before it is read, and its file."""
    if isinstance(source, Host):
        return source.name, source.file
    return source.stem or naming.UNNAMED_HOST, source.label


def map_hosts(
    function: Callable[[Host], Any],
    inputs: Sequence[Input | Host],
    executor: Executor | None,
    limits: Limits,
    on_error: str,
) -> BatchResult:
    """Call the function on each host, and stack the results. Copies of a capture count once."""
    results: dict[int, _Outcome] = {}
    causes: dict[int, str] = {}
    work = partial(_apply, function, limits, on_error)
    for position, result, cause in run_all("reading", work, inputs, executor):
        if cause:
            causes[position] = cause
        else:
            results[position] = result
    files = [each for each in inputs if isinstance(each, Input)]  # all inputs, or none of a store's
    likenesses = {at: result.likeness for at, result in sorted(results.items()) if result.likeness}
    copied = same_captures.originals(files, likenesses, limits)
    trouble = [
        f"{files[at].label}: {same_captures.problem(files[copy]).message}" for copy, at in copied.items()
    ]
    kept = {position: source for position, source in enumerate(inputs) if position not in copied}
    wanted = [(each.run, results[at].host if at in results else _names(each)[0]) for at, each in kept.items()]
    frames, failures = [pl.DataFrame(schema=_PLACE)], []
    for (position, source), host in zip(kept.items(), _distinct_in_runs(wanted), strict=True):
        if position in causes:
            failures.append((source.run, host, _names(source)[1], causes[position]))
            continue
        frame = results[position].frame
        trouble += results[position].trouble
        if frame.width:
            frames.append(frame.with_columns(run=pl.lit(source.run), host=pl.lit(host)))
    reading.warn_once(trouble)
    return BatchResult(stack(frames), pl.DataFrame(failures, _FAILURES, orient="row"))


def _distinct_in_runs(hosts: Sequence[tuple[str, str]]) -> list[str]:
    """For pairs of a run and a host's name, the names that `read` would give those hosts."""
    wanted = defaultdict(list)
    for run, name in hosts:
        wanted[run].append(name)
    given = {run: iter(naming.distinct_names(names)) for run, names in wanted.items()}
    return [next(given[run]) for run, _ in hosts]
