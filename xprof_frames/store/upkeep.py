"""Checking a store, and deleting from it."""

import contextlib
import re
import time
from concurrent.futures import Executor

import polars as pl

from xprof_frames.core.running.executors import run_all
from xprof_frames.files.locations import Location
from xprof_frames.store import locks
from xprof_frames.store.manifests import Index, Store, read_manifest, run_key
from xprof_frames.store.opening import Part
from xprof_frames.store.statuses import STORE_CHECK
from xprof_frames.support.errors import FileError, require, warn

_PART = re.compile(r"data/(?P<key>[^/]*-[0-9a-f]{12})/(?P<part>[0-9a-f]{20})(?=/)")
_HALF_WRITTEN = re.compile(r"\.[0-9a-f]{32}\.partial$")
_DAY_SECONDS = 24 * 3600


def _unused(store: Store, index: Index) -> dict[str, list[Location]]:
    """The parts that no manifest names and the half-written files, by path in the store, with their files."""
    entries = index.entries
    for _, copy in index.copies:
        with contextlib.suppress(FileError):
            entries += read_manifest(copy)
    named = {(run_key(entry.run), entry.part) for entry in entries}
    unreadable = [file.parts[-1] for _, file, _ in index.lost]  # these may name any part of their runs
    unused: dict[str, list[Location]] = {}
    for file in store.root.files():
        path = "/".join(file.parts[len(store.root.parts) :])
        part = _PART.match(path)
        if part and part.groups() not in named and not any(part["key"] in name for name in unreadable):
            unused.setdefault(part[0], []).append(file)
        elif _HALF_WRITTEN.search(path):
            unused[path] = [file]
    return unused


def check(root: Location, executor: Executor | None) -> pl.DataFrame:
    """Verify every file, and give a row per host and per stray file."""
    store = Store.open(root)
    index = store.index()
    entries = index.entries
    parts = [store.part(entry) for entry in entries]
    rows: list[tuple[str | None, ...]] = [
        (run, None, str(file), "damaged", cause) for run, file, cause in index.lost
    ]
    for position, damage, cause in run_all("checking", Part.damage, parts, executor):
        entry, folder = entries[position], str(parts[position].folder)
        if cause:
            raise FileError(folder, f"could not be checked: {cause}")
        if damage:
            rows.append((entry.run, entry.host, damage.file, "damaged", damage.cause))
        else:
            rows.append((entry.run, entry.host, folder, "ok" if entry.is_sealed else "readable", None))
    rows += [(run, None, str(file), "duplicate", None) for run, file in index.copies]
    rows += [(None, None, str(store.root / path), "unused", None) for path in _unused(store, index)]
    return pl.DataFrame(rows, STORE_CHECK.schema, orient="row").sort("run", "host", "file", nulls_last=True)


def remove_run(root: Location, run: str) -> None:
    """Delete a run's manifests, copies and damaged ones included, and then its parts."""
    store = Store.open(root)
    with locks.deleting(store.root):
        index = store.index()
        manifests = [*index.copies, *index.manifests.items(), *((name, file) for name, file, _ in index.lost)]
        if not store.manifest(run).kind():
            require("run", run, dict.fromkeys(name for name, _ in manifests))
        # The manifests go first, so that a kill leaves only parts that nothing names.
        for file in [*(file for name, file in manifests if name == run), store.manifest(run)]:
            file.delete()
        (store.root / f"data/{run_key(run)}").delete()


def _is_old(file: Location) -> bool:
    """Whether the file is known to be over a day old."""
    modified_ns = file.modified_ns()
    return bool(modified_ns and time.time() - modified_ns / 1e9 > _DAY_SECONDS)


def clean(root: Location, force: bool) -> list[str]:
    """Delete what is unused, and give its paths. Without a lock or `force`, only what is old goes."""
    store = Store.open(root)
    with locks.deleting(store.root) as is_alone:
        unused = _unused(store, store.index())
        doomed = [
            store.root / path
            for path, files in unused.items()
            if is_alone or force or all(map(_is_old, files))
        ]
        for location in doomed:
            location.delete()
    if spared := len(unused) - len(doomed):
        warn(f"kept {spared:,} that a running convert may own; if none runs, pass force=True or --force")
    return list(map(str, doomed))
