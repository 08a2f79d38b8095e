"""Many profiles, a few in memory at a time."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from xprof_frames.batch.executors import run_all
from xprof_frames.batch.stacking import stack
from xprof_frames.errors import FileError, UsageError, XprofFramesError
from xprof_frames.files import naming
from xprof_frames.files.sources import Input
from xprof_frames.formats.space import Space
from xprof_frames.limits import Limits
from xprof_frames.model import checks, copies, reading
from xprof_frames.model.host import Host

_PLACE = dict.fromkeys(["run", "host"], pl.String)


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
    trouble: list[str]
    likeness: Hashable  # None for a stored host, since a store holds each capture once


def _apply(function: Callable[[Host], Any], limits: Limits, on_error: str, source: Input | Host) -> _Outcome:
    if isinstance(source, Host):
        host = replace(source, shift_ps=0, identity=object())
    else:
        host = reading.read_host(source, limits, on_error)
    try:
        result = function(host)
        result = result.collect() if isinstance(result, pl.LazyFrame) else result
    except FileError as error:  # such as a store's, which the host's own file must not be blamed for
        raise XprofFramesError(str(error)) from None
    if isinstance(result, Mapping):
        result = pl.DataFrame([result])
    elif not isinstance(result, pl.DataFrame):
        raise UsageError(f"the function must return a frame or a dict, not {type(result).__name__}")
    likeness = copies.likeness(host.content) if isinstance(host.content, Space) else None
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
    work = partial(_apply, function, limits, on_error)
    outcomes = sorted(run_all("reading", work, inputs, executor), key=lambda each: each[0])
    files = [each for each in inputs if isinstance(each, Input)]
    likenesses = {position: result.likeness for position, result, _ in outcomes if result and result.likeness}
    copied = copies.originals(files, likenesses, limits)
    left_out = [f"{files[at].label}: {copies.problem(files[copy]).message}" for copy, at in copied.items()]
    outcomes = [each for each in outcomes if each[0] not in copied]
    inputs = [inputs[position] for position, _, _ in outcomes]
    wanted: dict[str, list[str]] = {}
    for each, (_, result, _) in zip(inputs, outcomes, strict=True):
        wanted.setdefault(each.run, []).append(result.host if result else _names(each)[0])
    names = {run: iter(naming.distinct_names(hosts)) for run, hosts in wanted.items()}
    frames, failures = [pl.DataFrame(schema=_PLACE)], []
    for each, (_, result, cause) in zip(inputs, outcomes, strict=True):
        host = next(names[each.run])
        if cause:
            failures.append((each.run, host, _names(each)[1], cause))
        elif result.frame.width:
            frames.append(result.frame.with_columns(run=pl.lit(each.run), host=pl.lit(host)))
    trouble = [message for _, result, _ in outcomes if result for message in result.trouble]
    reading.warn_once([*left_out, *trouble])
    return BatchResult(
        stack(frames),
        pl.DataFrame(failures, _PLACE | dict.fromkeys(["file", "cause"], pl.String), orient="row"),
    )
