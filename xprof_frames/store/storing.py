"""What a worker does for `convert`: compare inputs with the store, and write the ones that differ."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from xprof_frames import backends  # noqa: F401 (a worker process needs them enlisted too)
from xprof_frames.core import reading
from xprof_frames.core.host import Host, Memory
from xprof_frames.files import naming, sources
from xprof_frames.files.locations import Location
from xprof_frames.files.sources import Input
from xprof_frames.store import duplicates, parts
from xprof_frames.store.manifests import Entry, Store, digest_of
from xprof_frames.store.planning import Task
from xprof_frames.support.errors import FileError
from xprof_frames.support.limits import Limits

_BATCH_FILES, _BATCH_BYTES = 64, 16 << 20
_USUAL_ZIP_RATIO = 8


class Result(NamedTuple):
    status: str
    entry: Entry


def batches(tasks: Sequence[Task], has_workers: bool) -> list[list[int]]:
    """The positions of the tasks, with consecutive small files together.

    Each batch runs the same queries, which hold the GIL. So only workers gain from more and smaller batches.
    """
    most = min(len(tasks) // pl.thread_pool_size(), _BATCH_FILES) if has_workers else _BATCH_FILES
    groups: list[list[int]] = []
    room = 0
    for position, task in enumerate(tasks):
        size = _weight(task.source)
        if size > room or len(groups[-1]) >= most:
            groups.append([])
            room = _BATCH_BYTES
        groups[-1].append(position)
        room -= size
    return groups


def _weight(source: Input) -> int:
    """How many bytes of a batch the input takes. One that is not small takes them all."""
    if not source.size or not source.is_small:
        return _BATCH_BYTES
    return source.size * _USUAL_ZIP_RATIO if source.label.endswith(".gz") else source.size


def store_batch(
    store: Store, limits: Limits, on_error: str, tasks: Sequence[Task]
) -> list[Result | FileError]:
    """Store a batch, and give a result per task.

    An error in writing the store is returned, since a raised one would count as the input's failure.
    """
    results: dict[int, Result | FileError] = {}
    small: dict[int, tuple[Result, memoryview]] = {}
    for number, task in enumerate(tasks):
        result, content = _examine(store, task, limits)
        if content is None:
            results[number] = result
        elif len(content) < sources.SMALL_BYTES:  # measured once unzipped
            small[number] = result, content
        else:
            host = reading.read_host(task.source, limits, on_error, content)
            del content  # frees memory for the writing
            (results[number],) = _written(store, [host], [result])
    if small:
        examined, contents = zip(*small.values(), strict=True)
        inputs = [tasks[number].source for number in small]
        together = reading.read_together(inputs, contents, limits)
        hosts = [
            host or reading.read_host(source, limits, on_error, content)
            for host, source, content in zip(together, inputs, contents, strict=True)
        ]
        results.update(zip(small, _written(store, hosts, examined), strict=True))
    return [results[number] for number in range(len(tasks))]


def _written(store: Store, hosts: Sequence[Host], results: Sequence[Result]) -> Sequence[Result | FileError]:
    """Write the hosts' parts, and give the results with the facts in their entries."""
    programs = Memory()
    named = [
        replace(host, name=entry.host, parsed_programs=programs)
        for host, (_, entry) in zip(hosts, results, strict=True)
    ]
    try:
        facts = parts.write(named, [store.part_folder(entry.run, entry.part) for _, entry in results])
    except FileError as error:
        return [error] * len(results)
    return [
        Result(status, replace(entry, facts=own)) for (status, entry), own in zip(results, facts, strict=True)
    ]


def _examine(store: Store, task: Task, limits: Limits) -> tuple[Result, memoryview | None]:
    """What becomes of the input, and its content if that must be stored."""
    source, old, version = task.source, task.old, _version(task.source)
    whole = old if old and not store.part(old).damage() else None
    if whole and version and (version, task.origin) == (whole.version, whole.origin):
        return Result("unchanged", whole), None
    if whole and naming.is_poorer(task.origin, whole.origin):
        return Result("duplicate", whole), None
    data = source.read()
    digest = digest_of(data)
    if whole and digest == whole.digest:
        return Result("unchanged", replace(whole, version=version, origin=task.origin)), None
    content = duplicates.unzipped(data, limits)
    content_digest = digest if content is data else digest_of(content)
    entry = Entry(
        run=source.run,
        host=task.host,
        # The same input always gets the same folder, so a rerun or a rival writes the same files there.
        part=digest_of(digest.encode(), task.host.encode())[:20],
        file=source.label,
        origin=task.origin,
        folder=list(source.folder),
        version=version,
        digest=digest,
        facts={},
        replaces=[old.part] if old else [],
        content_digest=content_digest,
    )
    if old and digest == old.digest:
        return Result("repaired", replace(entry, copies=old.copies)), content
    twin = task.namesake
    if not twin or not {digest, content_digest} & {twin.digest, twin.content_digest}:
        return Result("replaced" if old else "converted", entry), content
    status = "duplicate"
    if _has_moved(twin, source):
        status, twin = "unchanged", replace(twin, file=source.label, origin=task.origin, version=version)
    if store.part(twin).damage():
        return Result("repaired", replace(twin, content_digest=content_digest)), content
    return Result(status, twin), None


def _version(source: Input) -> str | None:
    """The file's size and time. None if it has no time, so that only its content tells whether it changed."""
    if not isinstance(source.content, Location):
        return None
    version = source.content.version()
    return None if version.endswith(("-None", "-0")) else version


def _has_moved(entry: Entry, source: Input) -> bool:
    """Whether a local input takes the place of the stored host's file, which is gone."""
    is_local = isinstance(source.content, Location) and not source.content.filesystem
    return is_local and os.path.isabs(entry.origin) and not os.path.exists(entry.origin)
