"""`convert`: bringing a store up to date with some profiles."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import polars as pl

from xprof_frames.core.running.executors import run_all, run_batches
from xprof_frames.files.locations import Location
from xprof_frames.files.sources import Input
from xprof_frames.store import locks, parts, planning, storing
from xprof_frames.store.committing import Outcome, commit, current_hosts
from xprof_frames.store.manifests import Entry, Index, Store
from xprof_frames.store.statuses import CONVERSION
from xprof_frames.support.errors import FileError, UsageError, warn
from xprof_frames.support.limits import Limits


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
    """Store the inputs, and give a row for each. `is_named` says that the caller chose their run's name."""
    if bad := [name for name in tags if not re.fullmatch(r"\w+", str(name))]:
        raise UsageError(f"a tag's name becomes a column, so use letters, digits and _, not {bad[0]!r}")
    store = Store.create(root)
    texts = {str(name): str(value) for name, value in tags.items()}
    with locks.converting(store.root):
        index = store.index()
        named = inputs if is_named else planning.keep_stored_names(inputs, index.entries)
        tasks = planning.plan(named, index.entries, limits)
        sizes = Counter(task.run for task in tasks)
        outcomes: dict[int, Outcome] = {}
        of_run: dict[str, list[Outcome]] = defaultdict(list)
        runs = dict(index.runs)
        work = partial(storing.store_batch, store, limits, on_error)
        batches = storing.batches(tasks, has_workers=executor is not None)
        for position, result, cause in run_batches("converting", work, tasks, batches, executor):
            if isinstance(result, FileError):
                raise _unwritable(root, result)
            task, run = tasks[position], tasks[position].run
            outcomes[position] = Outcome(task, *result) if result else Outcome(task, "failed", cause=cause)
            of_run[run].append(outcomes[position])
            if len(of_run[run]) == sizes[run]:  # commit at once, so that an interruption keeps this run
                with _changing_manifests(store):
                    current = current_hosts(store, index, run)
                    runs[run] = commit(store, current, of_run.pop(run), texts, may_retag=len(sizes) == 1)
        if not all(store.part(entry).is_cache_current for hosts in runs.values() for entry in hosts):
            _refresh_caches(store, executor, limits)
    _warn_of_lost_runs(store, index, runs)
    _warn_of_kept_tags([runs[run] for run in sizes], texts)
    return _report([outcomes[position] for position in range(len(tasks))], runs)


def _unwritable(root: Location, error: FileError) -> FileError:
    return FileError(root, f"the store cannot be written: {error}")


@contextlib.contextmanager
def _changing_manifests(store: Store) -> Iterator[None]:
    with locks.committing(store.root):
        try:
            yield
        except FileError as error:
            raise _unwritable(store.root, error) from None


def _refreshed(store: Store, limits: Limits, entry: Entry) -> Entry:
    """Write the host's caches anew, and give its entry with their facts."""
    cached = parts.write_cache(store.host_of(entry, limits), store.part_folder(entry.run, entry.part))
    return replace(entry, facts=entry.facts | cached)


def _refresh_caches(store: Store, executor: Executor | None, limits: Limits) -> None:
    """Compute again, from the stored events, the totals and figures that other rules gave."""
    index = store.index()
    stale = [each for each in index.entries if not store.part(each).is_cache_current]
    of_run: dict[str, dict[str, Entry]] = defaultdict(dict)
    for position, entry, cause in run_all("refreshing", partial(_refreshed, store, limits), stale, executor):
        if cause:
            warn(f"{stale[position].run}/{stale[position].host} could not be refreshed: {cause}")
        else:
            of_run[entry.run][entry.part] = entry
    for run, fresh in of_run.items():
        with _changing_manifests(store):
            if current := current_hosts(store, index, run):
                store.commit([replace(each, facts=fresh.get(each.part, each).facts) for each in current])


def _report(outcomes: Sequence[Outcome], runs: Mapping[str, Sequence[Entry]]) -> pl.DataFrame:
    """The table that `convert` returns. `runs` has the hosts as they were committed."""
    entries = [entry for hosts in runs.values() for entry in hosts]
    originals = {(entry.run, origin): entry for entry in entries for origin in entry.copies}
    # Where runs share a capture, `copy_of` names the host that had it first, so fresh hosts sort last.
    fresh = {(each.task.run, each.host) for each in outcomes if each.status in ("converted", "replaced")}
    holders: dict[str, str] = {}
    for entry in sorted(entries, key=lambda entry: (entry.run, entry.host) in fresh):
        holders.setdefault(entry.content_digest or entry.digest, f"{entry.run}/{entry.host}")
    rows = []
    for each in outcomes:
        run, host, status, copy_of = each.task.run, each.host, each.status, None
        if each.entry and (original := originals.get((run, each.task.origin))):
            host, copy_of = original.host, f"{run}/{original.host}"
            status = status if status == "repaired" else "duplicate"
        elif each.entry:
            holder = holders.get(each.entry.content_digest or each.entry.digest)
            copy_of = holder if holder != f"{run}/{host}" else None
        rows.append((run, host, each.task.source.label, status, each.cause, copy_of))
    return pl.DataFrame(rows, CONVERSION.schema, orient="row")


def _warn_of_kept_tags(runs: Sequence[Sequence[Entry]], tags: Mapping[str, str]) -> None:
    if count := sum(any(not tags.items() <= each.tags.items() for each in hosts) for hosts in runs):
        warn(f"{count:,} unchanged runs keep their tags; convert a run alone to change them")


def _warn_of_lost_runs(store: Store, index: Index, rebuilt: Mapping[str, Sequence[Entry]]) -> None:
    for run, file, cause in index.lost:
        if any(hosts and store.manifest(name).parts == file.parts for name, hosts in rebuilt.items()):
            warn(f"{file} was damaged, so {run} has only the files and tags that were given this time")
        else:
            warn(f"{file}: {cause}")
