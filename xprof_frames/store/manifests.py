"""The store's index: its format version, and one manifest per run, whose writing commits the run."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from xprof_frames.core import layout
from xprof_frames.core.host import Host
from xprof_frames.edit.export import safe_name
from xprof_frames.files.folders import STORE_MARKER
from xprof_frames.files.locations import Location
from xprof_frames.store import checksums, parquet
from xprof_frames.store.opening import Part
from xprof_frames.support.arrays import in_threads
from xprof_frames.support.errors import BadDataError, DamagedFileError, FileError
from xprof_frames.support.limits import Limits

FORMAT_VERSION = 2
_MARKER_TEXT = json.dumps({"format_version": FORMAT_VERSION})
# Every format's manifests have these.
_FACTS = {"hostnames", "findings", "total_duration", "regular_stats", "has_other_stats", "declared_stats"}


@dataclass
class Entry:
    """One host of a run, as its manifest records it. `unread` and `copies` are keyed by origin."""

    run: str
    host: str
    part: str  # its folder below data/<run>/
    file: str  # its input, as the caller named it
    origin: str  # the whole path of its input, or the digest of bytes
    folder: list[str]  # the path of its input's folder, which keeps this run's name
    version: str | None  # its input's size and modification time
    digest: str  # of its input's bytes
    facts: dict[str, Any]  # what can be said of it without opening its part
    tags: dict[str, str] = field(default_factory=dict)
    replaces: list[str] = field(default_factory=list)  # parts to delete
    unread: dict[str, list[str]] = field(default_factory=dict)  # the run's failures: host, file and cause
    content_digest: str | None = None  # of the input once unzipped; format 1 has none
    copies: dict[str, str] = field(default_factory=dict)  # the other files that hold the same capture

    @property
    def is_sealed(self) -> bool:
        """Whether its part has checksums. Format 2 brought both those and `content_digest`."""
        return self.content_digest is not None


@dataclass
class Index:
    """What the files in runs/ say."""

    runs: dict[str, list[Entry]] = field(default_factory=dict)
    manifests: dict[str, Location] = field(default_factory=dict)  # by run, the one that counts
    copies: list[tuple[str, Location]] = field(default_factory=list)  # the run, and a further manifest of it
    lost: list[tuple[str, Location, str]] = field(default_factory=list)  # run, manifest and cause

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.runs.values() for entry in entries]


def digest_of(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def run_key(run: str) -> str:
    """The run's name in paths. Its hash keeps apart names that differ only in case or punctuation."""
    return f"{safe_name(run)[:40]}-{digest_of(run.encode())[:12]}"


def _run_named_by(manifest: Location) -> str:
    """The run of an unreadable manifest, if the file's name holds all of it. Otherwise that name itself."""
    key = manifest.parts[-1].removesuffix(".parquet")
    name = key.rpartition("-")[0]
    return name if run_key(name) == key else key


def _has_facts(entry: Entry) -> bool:
    overview = entry.facts["overview"]
    return entry.facts.keys() >= _FACTS and overview.keys() >= {"events", "start_time_ns"}


def read_manifest(file: Location) -> list[Entry]:
    """The hosts that a manifest lists. A damaged one raises a DamagedFileError."""
    data = bytes(file.read())
    try:
        if is_sealed := checksums.has_seal(data):
            checksums.verify(lambda count, start: data[start : start + count], len(data), "")
        table = pq.ParquetFile(pa.BufferReader(data)).read(["run", "part", "record"], use_threads=False)
        runs, parts, records = (column.to_pylist() for column in table.columns)
        entries = [Entry(**json.loads(record)) for record in records]
        if not is_sealed and any(entry.is_sealed for entry in entries):
            raise BadDataError("its checksums are missing")
        # Format 1 has no checksums, so see at least that this manifest cannot break the other runs.
        named = [(entry.run, entry.part) for entry in entries if _has_facts(entry) and entry.part.isalnum()]
        if len(set(runs)) != 1 or named != list(zip(runs, parts, strict=True)):
            raise BadDataError("it does not describe the hosts of one run")
    except (BadDataError, pa.ArrowException, OSError, ValueError, TypeError, LookupError) as error:
        raise parquet.damaged(file, error) from None
    return entries


def _entries_or_error(file: Location) -> list[Entry] | FileError:
    try:
        return read_manifest(file)
    except FileError as error:
        return error


def _listed_name(file: Location) -> str:
    """The last folder and the name, since a filesystem may spell the rest of a path in its own way."""
    return "/".join(file.path.replace(os.sep, "/").rsplit("/", 2)[-2:])


def _is_litter(file: Location) -> bool:
    """Whether this is a file that a killed write or macOS leaves behind."""
    return bool(re.fullmatch(r"\._.*|\.DS_Store|.*\.partial", os.path.basename(file.path)))


@dataclass(frozen=True)
class Store:
    """Where a store's files lie, and the reading and writing of its manifests."""

    root: Location

    @classmethod
    def open(cls, root: Location) -> "Store":
        """The store in this folder, which must be one that this release can read."""
        cls(root).format_version()  # before the path is made absolute, so that an error names it as given
        return cls(root.absolute)

    @classmethod
    def create(cls, root: Location) -> "Store":
        """Open a store, or make one of an empty folder. A marker that is missing or damaged is mended."""
        store, marker = cls(root), root / STORE_MARKER
        is_file = root.kind() == "file"
        # The marker is looked for twice, since another convert may be starting right now.
        if is_file or not (marker.kind() or store._may_be_marked() or marker.kind()):
            raise FileError(root, "is not a store, and is not empty; choose a new folder")
        if not marker.kind():
            store._mark()
        try:
            store.format_version()
        except DamagedFileError:
            store._mark()
        return cls(root.absolute)

    def _may_be_marked(self) -> bool:
        """Whether the folder is as good as empty, or a store that has lost its marker."""
        return all(map(_is_litter, self.root.files())) or bool(self.index().runs)

    def format_version(self) -> int:
        """The format that the marker states. A newer one, or a bad marker, raises a FileError."""
        marker = self.root / STORE_MARKER
        if not marker.kind():
            cause = "is not a store; make one with convert(), or open profiles with read()"
            raise FileError(self.root, cause if self.root.kind() else "no such file or folder")
        try:
            version = int(json.loads(bytes(marker.read()))["format_version"])
        except (ValueError, LookupError, TypeError):
            raise DamagedFileError(marker, f"is damaged; it should read {_MARKER_TEXT}") from None
        if version > FORMAT_VERSION:
            raise FileError(
                self.root,
                f"is a store of format {version}, and this version reads up to {FORMAT_VERSION}; "
                "upgrade xprof_frames",
            )
        return version

    def _mark(self) -> None:
        (self.root / STORE_MARKER).write(f"{_MARKER_TEXT}\n".encode())

    def part_folder(self, run: str, part: str) -> Location:
        return self.root / f"data/{run_key(run)}/{part}"

    def part(self, entry: Entry) -> Part:
        return Part(str(self.root), self.part_folder(entry.run, entry.part), entry.facts, entry.is_sealed)

    def manifest(self, run: str) -> Location:
        return self.root / f"runs/{run_key(run)}.parquet"

    def index(self) -> Index:
        """Read all manifests. Of several for a run, the one under its own name counts, or else the first."""
        files = [
            file
            for file in (self.root / "runs").files()
            if file.path.endswith(".parquet") and not _is_litter(file)
        ]
        contents = in_threads(_entries_or_error, files, parquet.threads_for(self.root))
        index, present, unreadable = Index(), set(map(_listed_name, files)), []
        for file, content in zip(files, contents, strict=True):
            if isinstance(content, FileError):
                unreadable.append((file, content.cause))
                continue
            run = content[0].run
            own = f"runs/{run_key(run)}.parquet"
            if _listed_name(file) == own or (own not in present and run not in index.runs):
                index.runs[run], index.manifests[run] = content, file
            else:
                index.copies.append((run, file))
        for file, cause in unreadable:
            if copied := [run for run in index.runs if run_key(run) in file.parts[-1]]:
                index.copies.append((copied[0], file))
            else:
                index.lost.append((_run_named_by(file), file, cause))
        return index

    def commit(self, entries: list[Entry]) -> None:
        """Make these the hosts of their run, by writing its manifest."""
        shifts = layout.shifts_ps([entry.facts["overview"]["start_time_ns"] for entry in entries])
        rows = [
            {"run": each.run, "host": each.host, "part": each.part, "file": each.file, "shift_ps": shift or 0}
            | {f"tag_{name}": value for name, value in each.tags.items()}
            | {"record": json.dumps(vars(each))}
            for each, shift in zip(entries, shifts, strict=True)
        ]
        if self.format_version() < FORMAT_VERSION:
            self._mark()
        parquet.write(self.manifest(entries[0].run), [pl.DataFrame(rows)])

    def tidy(self, entries: list[Entry], unwanted: Iterable[str] = ()) -> None:
        """Delete the parts that these hosts replace, and those of their run that are `unwanted`."""
        replaced = {old for each in entries for old in each.replaces}
        for part in replaced.union(unwanted) - {each.part for each in entries}:
            if part.isalnum():
                with contextlib.suppress(FileError):  # what stays is harmless, and `clean_store` finds it
                    self.part_folder(entries[0].run, part).delete()

    def host_of(self, entry: Entry, limits: Limits) -> Host:
        """The entry as a Host, which is not yet opened nor placed in its run."""
        part = self.part(entry)
        return Host(entry.run, entry.host, entry.file, part, entry.origin, limits=limits, tags=entry.tags)
