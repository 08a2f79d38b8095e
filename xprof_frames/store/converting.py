"""Bringing a store up to date with some profiles."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import polars as pl

from xprof_frames.errors import FileError, UsageError
from xprof_frames.io import sources
from xprof_frames.io.locations import Location
from xprof_frames.io.sources import Input
from xprof_frames.limits import Limits
from xprof_frames.store import parts
from xprof_frames.store.manifests import Entry, Store, digest_of
from xprof_frames.tables import reading
from xprof_frames.tables.schema import Table, text
from xprof_frames.workers import run_all

CONVERSION = Table(
    "conversion",
    "input of `convert`",
    "run",
    "host",
    file=text("The input."),
    status=text("`converted`, `replaced`, `unchanged` or `failed`."),
    cause=text("Why it failed."),
    copy_of=text("The run and host that hold the very same bytes."),
)


@dataclass(frozen=True)
class _Task:
    store: Store
    source: Input
    host: str
    origin: str
    old: Entry | None
    limits: Limits
    on_error: str


def _convert_one(task: _Task) -> Entry:
    source, old = task.source, task.old
    version = source.content.version() if isinstance(source.content, Location) else None
    if old and version and version == old.version:
        return old
    data = source.read()
    digest = digest_of(data)
    if old and digest == old.digest:
        return replace(old, version=version)
    host = replace(reading.read_host(source, task.limits, task.on_error, data), name=task.host)
    del data
    # The same input always gets the same folder, so a rerun or a rival overwrites it with the same.
    part = digest_of(digest.encode(), task.host.encode())[:20]
    facts = parts.write(host, task.store.part_folder(source.run, part))
    replaces = [old.part] if old else []
    return Entry(
        source.run,
        task.host,
        part,
        source.label,
        task.origin,
        list(source.folder),
        version,
        digest,
        facts,
        replaces=replaces,
    )


def _keep_stored_names(inputs: Sequence[Input], stored: Sequence[Entry]) -> list[Input]:
    """A folder that is stored keeps its run's name. A new one whose name is taken uses more of its path."""
    names = {tuple(entry.folder): entry.run for entry in stored if entry.folder}
    taken, wanted = {entry.run for entry in stored}, {source.run for source in inputs}
    for source in inputs:
        if source.folder and source.folder not in names:
            longer = (
                "/".join(source.folder[-depth:])
                for depth in range(source.run.count("/") + 2, len(source.folder) + 1)
            )
            options = [source.run, *(name for name in longer if name not in wanted)]
            free = next((name for name in options if name not in taken), None)
            names[source.folder] = free or sources.distinct_names([*taken, options[-1]])[-1]
            taken.add(names[source.folder])
    return [replace(source, run=names.get(source.folder, source.run)) for source in inputs]


def _plan(
    store: Store, inputs: Sequence[Input], stored: Sequence[Entry], limits: Limits, on_error: str
) -> list[_Task]:
    known = {(entry.run, entry.origin): entry for entry in stored}
    names: dict[str, list[str]] = defaultdict(list)
    for entry in stored:
        names[entry.run].append(entry.host)
    tasks, seen = [], Counter[tuple[str, str]]()
    for source in inputs:
        origin = source.origin or digest_of(source.read())
        seen[source.run, origin] += 1
        origin += f"#{seen[source.run, origin]}" * (seen[source.run, origin] > 1)
        if old := known.get((source.run, origin)):
            name = old.host
        else:
            name = sources.distinct_names(
                [*names[source.run], source.stem or _recorded_name(source, limits)]
            )[-1]
            names[source.run].append(name)
        tasks.append(_Task(store, source, name, origin, old, limits, on_error))
    return tasks


def _recorded_name(source: Input, limits: Limits) -> str:
    try:
        return reading.read_host(source, limits).name
    except FileError:
        return "host"  # its task reports the cause


def _commit(store: Store, run: str, done: Sequence[Entry], tags: Mapping[str, str]) -> None:
    current = store.entries(run)  # once more: a rival may have added hosts
    merged = {entry.origin: entry for entry in (*current, *done)}
    all_tags = {name: value for entry in current for name, value in entry.tags.items()} | dict(tags)
    entries = sorted(
        (replace(entry, tags=all_tags) for entry in merged.values()), key=lambda entry: entry.host
    )
    if entries != current:
        store.commit(entries)
    elif entries:
        store.tidy(entries)


def convert(
    inputs: Sequence[Input],
    root: Location,
    *,
    is_named: bool,
    tags: Mapping[str, object],
    executor: Executor | None,
    limits: Limits,
    on_error: str,
) -> pl.DataFrame:
    if bad := [name for name in tags if not re.fullmatch(r"\w+", str(name))]:
        raise UsageError(f"a tag's name becomes a column, so use letters, digits and _, not {bad[0]!r}")
    Store(root).create()
    store = Store(root.absolute)
    stored = store.entries()
    tasks = _plan(store, inputs if is_named else _keep_stored_names(inputs, stored), stored, limits, on_error)
    open_tasks, done = Counter(task.source.run for task in tasks), defaultdict[str, list[Entry]](list)
    outcomes: dict[int, tuple[str | None, str | None]] = {}  # the digest, or the cause of failure
    for position, entry, cause in run_all("converting", _convert_one, tasks, executor):
        run = tasks[position].source.run
        outcomes[position] = entry and entry.digest, cause
        done[run] += [entry] if entry else []
        open_tasks[run] -= 1
        if not open_tasks[run] and (entries := done.pop(run)):
            _commit(store, run, entries, {name: str(value) for name, value in tags.items()})

    redone = {
        (task.source.run, task.host)
        for position, task in enumerate(tasks)
        if task.old and outcomes[position][0] not in (None, task.old.digest)
    }
    holders = {
        entry.digest: f"{entry.run}/{entry.host}"
        for entry in reversed(stored)
        if (entry.run, entry.host) not in redone
    }
    rows = []
    for position, task in enumerate(tasks):
        (digest, cause), place = outcomes[position], f"{task.source.run}/{task.host}"
        status = (
            "failed"
            if not digest
            else "converted"
            if not task.old
            else "unchanged"
            if digest == task.old.digest
            else "replaced"
        )
        holder = holders.setdefault(digest, place) if digest else place
        rows.append(
            (
                task.source.run,
                task.host,
                task.source.label,
                status,
                cause,
                holder if holder != place else None,
            )
        )
    return pl.DataFrame(rows, CONVERSION.schema, orient="row")
