"""From inputs to hosts in their runs."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl

from xprof_frames.core import checks, layout, same_captures
from xprof_frames.core.host import Host, Memory, by_run
from xprof_frames.files import naming, sources
from xprof_frames.files.sources import Input
from xprof_frames.formats import damage, load
from xprof_frames.formats.space import Space
from xprof_frames.support.errors import BadDataError, FileError, require, warn
from xprof_frames.support.limits import Limits
from xprof_frames.support.units import printable

ON_ERROR = ("raise", "skip", "salvage")
_TOGETHER = 64


def read_host(source: Input, limits: Limits, on_error: str = "raise", data: memoryview | None = None) -> Host:
    """Read one host, on its own time axis. `data` is the input's content, if the caller has it already."""
    try:
        with source.opened() if data is None else contextlib.nullcontext(data) as content:
            space = load.load(content, limits, salvage=on_error == "salvage", stem=source.stem)
    except FileError as error:
        raise FileError(source.label, error.cause) from None
    except BadDataError as error:
        trace = sources.trace_beside(source) if str(error) == damage.EMPTY_FILE else None
        advice = f"; {trace} beside it may hold the start of the capture, so read that" if trace else ""
        raise FileError(source.label, f"{error}{advice}") from None
    except MemoryError:
        raise FileError(source.label, "does not fit in memory") from None
    return _host(source, space, limits)


def read_together(
    inputs: Sequence[Input], contents: Sequence[memoryview], limits: Limits
) -> list[Host | None]:
    """Decode small files in one pass. A file that is not plain and flawless gets None: use `read_host`."""
    spaces = load.load_together(contents, limits)
    return [
        _host(source, space, limits) if space else None for source, space in zip(inputs, spaces, strict=True)
    ]


def _host(source: Input, space: Space, limits: Limits) -> Host:
    name = source.stem or next(filter(None, space.hostnames), naming.UNNAMED_HOST)
    return Host(source.run, name, source.label, space, source.origin, limits=limits)


def arrange(hosts: Sequence[Host]) -> list[Host]:
    """Give the hosts of each run distinct names and one time axis, and all of them one memory of programs."""
    arranged: list[Host] = []
    parsed = Memory()
    for _, members in sorted(by_run(hosts).items()):
        names = naming.distinct_names(host.name for host in members)
        named = [
            replace(host, name=name, parsed_programs=parsed)
            for host, name in zip(members, names, strict=True)
        ]
        arranged += sorted(layout.place_in_run(named), key=lambda host: host.name)
    return arranged


def unread_rows(failures: Iterable[Sequence[str | None]]) -> pl.DataFrame:
    """Rows of `diagnostics` for inputs that could not be read, given as run, host, file and cause."""
    rows = [(run, host, "error", "unreadable", file, 1, cause) for run, host, file, cause in failures]
    return pl.DataFrame(rows, checks.DIAGNOSTICS.schema, orient="row")


def warn_once(trouble: Sequence[str]) -> None:
    """Give one warning for all problems, which states the first and counts the rest."""
    if trouble:
        more = f" (and {len(trouble) - 1} more problems)" if len(trouble) > 1 else ""
        warn(f"{printable(trouble[0])}{more}; see the diagnostics table")


def _read_small(inputs: Sequence[Input], limits: Limits) -> dict[int, Host | None]:
    """What `read_together` gives for the small files among the inputs, by their positions."""
    small = [number for number, each in enumerate(inputs) if each.is_small]
    if len(small) < 2:
        return {}
    read: dict[int, Host | None] = {}
    for first in range(0, len(small), _TOGETHER):
        numbers = small[first : first + _TOGETHER]
        batch = [inputs[number] for number in numbers]
        with contextlib.suppress(FileError):  # reading that file alone will report it
            hosts = read_together(batch, [each.read() for each in batch], limits)
            read.update(zip(numbers, hosts, strict=True))
    return read


def read_hosts(inputs: Sequence[Input], limits: Limits, on_error: str) -> tuple[list[Host], pl.DataFrame]:
    """The hosts, arranged in their runs, and rows of `diagnostics` for the inputs that were skipped."""
    require("on_error", on_error, ON_ERROR)
    hosts, failures, small = {}, [], _read_small(inputs, limits)
    for number, source in enumerate(inputs):
        try:
            hosts[number] = small.get(number) or read_host(source, limits, on_error)
        except FileError as error:
            if on_error == "raise":
                raise
            failures.append((source, error.cause))
    if not hosts:
        others = (
            f" (and none of the other {len(failures) - 1} files can be read)" if len(failures) > 1 else ""
        )
        source, cause = failures[0]
        raise FileError(source.label, cause + others)
    unread = unread_rows((each.run, each.stem, each.label, cause) for each, cause in failures)
    return arrange(_without_copies(inputs, hosts, limits)), unread


def _without_copies(inputs: Sequence[Input], hosts: dict[int, Host], limits: Limits) -> list[Host]:
    """Leave out each copy of a capture, and note it on the original. `hosts` is keyed by input position."""
    likenesses = {
        number: same_captures.likeness(host.content)
        for number, host in hosts.items()
        if isinstance(host.content, Space)
    }
    kept = dict(hosts)
    for copy, original in same_captures.originals(inputs, likenesses, limits).items():
        del kept[copy]
        problems = (*kept[original].problems, same_captures.problem(inputs[copy]))
        kept[original] = replace(kept[original], problems=problems)
    return list(kept.values())
