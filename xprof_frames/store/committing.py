"""From the outcomes of a run's inputs to its new manifest."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xprof_frames.store import duplicates
from xprof_frames.store.manifests import Entry, Index, Store, read_manifest
from xprof_frames.store.planning import Task
from xprof_frames.support.errors import DamagedFileError


@dataclass(frozen=True)
class Outcome:
    """What became of an input: its status, and its entry unless it failed."""

    task: Task
    status: str
    entry: Entry | None = None
    cause: str | None = None  # why it failed

    @property
    def host(self) -> str:
        return self.entry.host if self.entry else self.task.host


def current_hosts(store: Store, index: Index, run: str) -> list[Entry]:
    """The run's hosts as of now, since a rival may have added some. A damaged manifest has none."""
    if not store.manifest(run).kind():
        return index.runs.get(run, [])  # its manifest may have been renamed
    try:
        return read_manifest(store.manifest(run))
    except DamagedFileError:
        return []


def commit(
    store: Store, current: list[Entry], outcomes: Sequence[Outcome], tags: Mapping[str, str], may_retag: bool
) -> list[Entry]:
    """Commit one run, and give its hosts. Unless `may_retag`, an unchanged run keeps its tags' values."""
    entries = _merged(store, current, outcomes)
    old_tags = current[0].tags if current else {}
    has_new_parts = not {each.part for each in entries} <= {each.part for each in current}
    all_tags = {**old_tags, **tags} if may_retag or has_new_parts else {**tags, **old_tags}
    unread = _unread(current, outcomes)
    entries = [replace(entry, tags=all_tags, unread=unread) for entry in entries]
    if entries != current:
        store.commit(entries)
    if entries:
        written = [each.entry for each in outcomes if each.entry]
        store.tidy(entries, [each.part for each in (*current, *written)])
    return entries


def _merged(store: Store, current: Sequence[Entry], outcomes: Sequence[Outcome]) -> list[Entry]:
    """The hosts of a run after these outcomes, with each capture once."""
    done = [each.entry for each in outcomes if each.entry]
    outdated = {part for entry in done for part in (entry.part, *entry.replaces)}
    by_origin = {entry.origin: entry for entry in current if entry.part not in outdated}
    by_origin |= {entry.origin: entry for entry in done}
    # Whether an input of this convert is a copy is decided anew. Other copies stay listed while they exist.
    seen = {each.task.origin for each in outcomes if each.entry}
    copies = {
        entry.origin: {at: file for at, file in entry.copies.items() if at not in seen and os.path.exists(at)}
        for entry in by_origin.values()
    }
    for each in outcomes:
        if each.entry and each.entry.origin != each.task.origin:
            copies[each.entry.origin][each.task.origin] = each.task.source.label
    entries = [replace(entry, copies=copies[entry.origin]) for entry in by_origin.values()]
    return duplicates.once_each(store, entries, settled={entry.part for entry in current})


def _unread(current: Sequence[Entry], outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    """The run's inputs that failed, now or earlier, and were not deleted since."""
    unread = dict(current[0].unread) if current else {}
    for each in outcomes:
        unread.pop(each.task.origin, None)
        if each.cause:
            unread[each.task.origin] = [each.task.host, each.task.source.label, each.cause]
    return {origin: facts for origin, facts in sorted(unread.items()) if not _is_deleted(origin)}


def _is_deleted(origin: str) -> bool:
    """Whether the file is gone. If its folder is missing too, it may only be out of this machine's reach."""
    return os.path.isdir(os.path.dirname(origin)) and not os.path.exists(origin)
