"""Which hosts of a run hold the same capture."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from xprof_frames.formats.decoding import GZIP_MAGIC, gunzip
from xprof_frames.store import parquet, parts
from xprof_frames.store.manifests import Entry, Store, digest_of
from xprof_frames.support.errors import BadDataError, FileError
from xprof_frames.support.limits import Limits


def unzipped(data: memoryview, limits: Limits) -> memoryview:
    """The content of a gzip file. Any other file stays as it is, and reading it explains its faults."""
    try:
        content = memoryview(gunzip(data, limits)) if data[:2] == GZIP_MAGIC else data
    except BadDataError:
        return data
    return data if content[:2] == GZIP_MAGIC else content


def _outline(entry: Entry) -> Hashable:
    """Values in which any two copies of a capture agree, whichever format of the store holds them."""
    overview = entry.facts["overview"]
    return (
        overview["start_time_ns"],
        overview["events"],
        entry.facts["total_duration"],
        *entry.facts["hostnames"],
    )


def _digest_of_tables(store: Store, entry: Entry) -> str:
    """A digest of what the host's files hold, without its names and what follows from rules."""
    part = store.part(entry)
    try:
        frames = (parquet.read(part.file(name)) for name in part.tables)
        rows = (frame.drop("run", "host", *parts.DERIVED, strict=False).hash_rows() for frame in frames)
        return digest_of(*(each.to_numpy().tobytes() for each in rows))
    except FileError:
        return entry.digest


def _same_captures(store: Store, entries: Sequence[Entry]) -> list[list[Entry]]:
    """Group the hosts by the capture that they hold."""
    alike, same = defaultdict(list), defaultdict(list)
    for entry in entries:
        alike[_outline(entry)].append(entry)
    for outline, members in alike.items():
        # Format 1 knows a gzip file only by the digest of its zipped bytes, so its tables must tell.
        by_tables = len(members) > 1 and not all(each.content_digest for each in members)
        for each in members:
            digest = _digest_of_tables(store, each) if by_tables else each.content_digest or each.digest
            same[outline, digest].append(each)
    return list(same.values())


def once_each(store: Store, entries: Sequence[Entry], settled: Collection[str] = ()) -> list[Entry]:
    """One host for each capture of a run, sorted by name. The others' files are listed in its `copies`.

    An undamaged host is preferred, then one of the `settled` parts, then the one with the shortest name.
    """

    def rank(entry: Entry) -> tuple[bool, bool, int, str]:
        return bool(store.part(entry).damage()), entry.part not in settled, len(entry.host), entry.host

    kept = []
    for members in _same_captures(store, entries):
        first, *others = sorted(members, key=rank) if len(members) > 1 else members
        for other in others:
            first = replace(first, copies=first.copies | other.copies | {other.origin: other.file})
        kept.append(first)
    return sorted(kept, key=lambda entry: entry.host)
