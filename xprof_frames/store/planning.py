"""Which run and host of a store each input of `convert` is, judged by names and paths."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xprof_frames.core import reading
from xprof_frames.files import naming
from xprof_frames.files.sources import Input
from xprof_frames.store.manifests import Entry, digest_of
from xprof_frames.support.errors import FileError
from xprof_frames.support.limits import Limits

_Place = tuple[str, str | None, str]  # run, host and folder


@dataclass(frozen=True)
class Task:
    """An input, and its place in the store."""

    source: Input
    host: str
    origin: str
    old: Entry | None  # the stored host that came from this input
    namesake: Entry | None  # a stored host of that name from another path, of which this may be a copy

    @property
    def run(self) -> str:
        return self.source.run


def keep_stored_names(inputs: Sequence[Input], stored: Sequence[Entry]) -> list[Input]:
    """Give a stored folder its run's name, and a new one whose name is taken more of its path."""
    names = {tuple(entry.folder): entry.run for entry in stored if entry.folder}
    taken, wanted = {entry.run for entry in stored}, {source.run for source in inputs}
    for source in inputs:
        if source.folder and source.folder not in names:
            depths = range(source.run.count("/") + 2, len(source.folder) + 1)
            longer = ("/".join(source.folder[-depth:]) for depth in depths)
            options = [source.run, *(name for name in longer if name not in wanted)]
            free = next((name for name in options if name not in taken), None)
            names[source.folder] = free or naming.free_name(options[-1], taken)
            taken.add(names[source.folder])
    return [replace(source, run=names.get(source.folder, source.run)) for source in inputs]


def plan(inputs: Sequence[Input], stored: Sequence[Entry], limits: Limits) -> list[Task]:
    """A task per input, with the stored host that it updates, or else a name that is free in its run."""
    by_origin = {(entry.run, entry.origin): entry for entry in stored}
    given = {source.origin for source in inputs}
    not_given = [entry for entry in stored if entry.origin not in given]
    by_place = {_place(entry.run, entry.host, entry.origin): entry for entry in not_given}
    by_name = {(entry.run, entry.host): entry for entry in not_given}
    names = defaultdict[str, set[str]](set)
    for entry in stored:
        names[entry.run].add(entry.host)
    tasks = []
    for source, origin in zip(inputs, _origins(inputs), strict=True):
        old = by_origin.get((source.run, origin))
        if not old and source.origin:
            old = _pop_other_form(by_place, _place(source.run, source.stem, origin))
        if old:
            tasks.append(Task(source, old.host, origin, old, None))
            continue
        wanted = source.stem or _recorded_name(source, limits)
        name = naming.free_name(wanted, names[source.run])
        names[source.run].add(name)
        tasks.append(Task(source, name, origin, None, by_name.pop((source.run, wanted), None)))
    # A stored host that has an input of its own here may be about to change, so no copy can count on it.
    claimed = {(task.run, task.host) for task in tasks if task.old}
    return [
        replace(task, namesake=None) if task.namesake and (task.run, task.namesake.host) in claimed else task
        for task in tasks
    ]


def _origins(inputs: Sequence[Input]) -> list[str]:
    """The path of each input, or the digest of one that has none. A repeat within a run gets a number."""
    origins, seen = [], Counter[tuple[str, str]]()
    for source in inputs:
        origin = source.origin or digest_of(source.read())
        seen[source.run, origin] += 1
        count = seen[source.run, origin]
        origins.append(origin if count == 1 else f"{origin}#{count}")
    return origins


def _place(run: str, host: str | None, origin: str) -> _Place:
    return run, host, os.path.realpath(os.path.dirname(origin))


def _pop_other_form(stored: dict[_Place, Entry], place: _Place) -> Entry | None:
    """Take out the stored host whose file is now zipped, reached through a link, or in another format."""
    if place in stored:
        return stored.pop(place)
    # `perfetto_trace.json.gz` names no host, and is the same capture as the file beside it.
    run, host, folder = place
    if host != naming.PERFETTO_STEM:
        return stored.pop((run, naming.PERFETTO_STEM, folder), None)
    beside = [key for key in stored if (key[0], key[2]) == (run, folder)]
    return stored.pop(beside[0]) if beside else None


def _recorded_name(source: Input, limits: Limits) -> str:
    """The host's name within an input that has no file name."""
    try:
        return reading.read_host(source, limits).name
    except FileError:
        return naming.UNNAMED_HOST  # its task reports the cause
