"""The hosts of a store, none of them opened."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from xprof_frames.core import reading
from xprof_frames.core.host import Host
from xprof_frames.files.locations import Location
from xprof_frames.formats.space import Problem
from xprof_frames.store import duplicates
from xprof_frames.store.manifests import Entry, Index, Store
from xprof_frames.support.errors import FileError
from xprof_frames.support.limits import Limits


def stored_hosts(root: Location, limits: Limits) -> tuple[list[Host], pl.DataFrame, pl.DataFrame]:
    """The hosts, and rows of `diagnostics` for the inputs and for the manifests that could not be read."""
    store = Store.open(root)
    index = store.index()
    if index.lost and not index.runs:
        _, manifest, cause = index.lost[0]
        raise FileError(manifest, cause)
    if not index.runs:
        raise FileError(root, "is a store with no runs yet")
    runs = {run: duplicates.once_each(store, entries) for run, entries in index.runs.items()}
    hosts = reading.arrange([store.host_of(entry, limits) for kept in runs.values() for entry in kept])
    notes = _notes_on_copies(runs, index)
    hosts = [replace(host, problems=(*host.problems, *notes[host.run, host.name])) for host in hosts]
    unread = [(run, *facts) for run in sorted(runs) for facts in runs[run][0].unread.values()]
    lost = [(run, None, str(file), cause) for run, file, cause in index.lost]
    return hosts, reading.unread_rows(unread), reading.unread_rows(lost)


def _notes_on_copies(
    runs: Mapping[str, Sequence[Entry]], index: Index
) -> dict[tuple[str, str], list[Problem]]:
    """A warning for each copy that was left out, by run and host. A manifest's goes to the first host."""
    notes: dict[tuple[str, str], list[Problem]] = defaultdict(list)
    for run, entries in runs.items():
        for entry in entries:
            notes[run, entry.host] += [_left_out(file, "this capture") for file in entry.copies.values()]
    for run, manifest in index.copies:
        if run in runs:
            notes[run, runs[run][0].host].append(_left_out(str(manifest), "the run's manifest"))
    return notes


def _left_out(file: str, original: str) -> Problem:
    return Problem("warning", "duplicate", f"{file} is a copy of {original}, and was left out")
