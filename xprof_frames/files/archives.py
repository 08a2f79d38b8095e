"""Zip and tar files as folders.

A compressed tar can only be read from its start. So an archive is read once, and the members that may be
profiles wait in memory, packed again with a fast codec. Each can then go to any worker, in any order.
"""

import contextlib
import gzip
import io
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import IO, Any, NamedTuple, Self

from xprof_frames.files.locations import Location
from xprof_frames.support.errors import BadDataError, FileError, listing, warn
from xprof_frames.support.limits import Limits, check_ratio, check_unpacked

_SUFFIX = re.compile(r"(?<=.)\.(zip|tar|tgz|tar( ?\(\d+\))?\.gz)$", re.I)  # browsers save "logs.tar (1).gz"
_MAY_BE_PROFILE = re.compile(r"\.(pb|riegeli|json)(\.gz)?$", re.I)
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, ValueError)
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 16
_ENCRYPTED = 1  # a flag of a zip's member
_UNBOUNDED = {
    zipfile.ZIP_BZIP2: "bzip2",
    zipfile.ZIP_LZMA: "LZMA",
}  # zipfile unpacks all of these in one read


@dataclass(frozen=True)
class Member(Location):
    """A file in an archive, or the archive itself. Its path is a label, and is never opened."""

    archive: Location = field(kw_only=True)
    inside: tuple[str, ...] = ()
    packed: bytes = field(default=b"", repr=False, compare=False)
    size: int = 0
    cause: str | None = None  # why it cannot be read
    siblings: frozenset[str] = frozenset()  # other members' paths, so an empty capture can point to its JSON

    @classmethod
    def at(cls, archive: Location, inside: tuple[str, ...] = ()) -> Self:
        return cls("/".join([archive.path, *inside]), None, archive.scheme, archive=archive, inside=inside)

    @property
    def parts(self) -> tuple[str, ...]:
        """As if `logs.zip` were unpacked into a folder `logs`."""
        *folders, name = self.archive.parts
        return (*folders, _SUFFIX.sub("", name), *self.inside)

    @property
    def absolute(self) -> Self:
        return replace(self, path=self.at(self.archive.absolute, self.inside).path)

    def kind(self) -> str | None:
        return "file" if self.path in self.siblings else None

    def version(self) -> str:
        return ""  # Without a version, a store compares the content.

    def read(self) -> memoryview:
        import pyarrow as pa

        if self.cause:
            raise FileError(self, self.cause)
        return memoryview(pa.decompress(self.packed, self.size, "zstd", asbytes=True) if self.size else b"")


class _Entry(NamedTuple):
    name: str
    size: int
    chunks: Iterable[bytes] | None  # None for a link or a device


class _Budget:
    """Counts the bytes that come out of one archive."""

    def __init__(self, packed: int, limits: Limits) -> None:
        self.packed, self.unpacked, self.limits = packed, 0, limits

    def spend(self, count: int) -> None:
        self.unpacked += count
        check_ratio(self.unpacked, self.packed, self.limits)


class _Counted(NamedTuple):
    """A file whose reads are spent from a budget."""

    file: Any
    budget: _Budget

    def read(self, size: int) -> bytes:
        data: bytes = self.file.read(size)
        self.budget.spend(len(data))
        return data


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a bad or missing header for the end, and would lose the members after it."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def is_archive(location: Location) -> bool:
    return bool(_SUFFIX.search(location.path))


def file_of(path: str) -> str:
    """The archive on this machine in which a member's path lies. Any other path stays as it is."""
    parents = map(str, PurePath(path).parents)
    return next((each for each in parents if _SUFFIX.search(each) and os.path.isfile(each)), path)


def _chunks(file: Any) -> Iterator[bytes]:
    return iter(partial(file.read, _CHUNK_BYTES), b"")


def _tar_entries(file: Any, budget: _Budget) -> Iterator[_Entry]:
    # The stream has a budget of its own, so that headers and skipped members count too.
    stream: Any = _Counted(file, _Budget(budget.packed, budget.limits))
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader, bufsize=_CHUNK_BYTES) as tar:
        for each in tar:
            if not each.isdir():
                yield _Entry(each.name, each.size, _chunks(tar.extractfile(each)) if each.isfile() else None)
        # Reading to the end also makes gzip compare its checksum.
        if any(chunk.strip(b"\0") for chunk in _chunks(tar.fileobj)):
            raise tarfile.ReadError("there is data after its end")


def _zip_chunks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    if method := _UNBOUNDED.get(member.compress_type):
        raise NotImplementedError(method)
    with archive.open(member) as content:
        yield from _chunks(content)


def _zip_entries(file: IO[bytes]) -> Iterator[_Entry]:
    with zipfile.ZipFile(file) as archive:
        for each in archive.infolist():
            if each.flag_bits & _ENCRYPTED and _MAY_BE_PROFILE.search(each.filename):
                raise BadDataError("is encrypted; unpack it with its password, and read the folder")
            if not each.filename.endswith(("/", "\\")):
                is_link = stat.S_ISLNK(each.external_attr >> 16)
                yield _Entry(each.filename, each.file_size, None if is_link else _zip_chunks(archive, each))


def _repacked(chunks: Iterable[bytes], budget: _Budget) -> tuple[bytes, int]:
    """A member's content in zstd, and its plain size."""
    import pyarrow as pa

    sink, size, is_gzip = pa.BufferOutputStream(), 0, False
    with pa.CompressedOutputStream(sink, "zstd") as packing:
        for chunk in chunks:
            is_gzip = is_gzip if size else chunk.startswith(_GZIP_MAGIC)
            size += len(chunk)
            packing.write(chunk)
    packed: bytes = sink.getvalue().to_pybytes()
    if is_gzip and len(packed) < size // 2:
        # A gzip file that shrinks again could pass the limit on the ratio twice, so its content counts too.
        # Any damage in it is reported when the member is read.
        inner = gzip.GzipFile(fileobj=pa.CompressedInputStream(pa.BufferReader(packed), "zstd"))
        with contextlib.suppress(*_DAMAGE):
            for chunk in _chunks(inner):
                budget.spend(len(chunk))
    return packed, size


def _members(archive: Location, file: IO[bytes], limits: Limits) -> tuple[list[Member], list[str]]:
    """The members, and the profiles that are left out, each with the reason."""
    budget = _Budget(file.seek(0, io.SEEK_END), limits)
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    is_zip = magic in (b"PK\3\4", b"PK\5\6")
    stream = gzip.GzipFile(fileobj=file) if magic.startswith(_GZIP_MAGIC) else file
    kept, left_out = dict[tuple[str, ...], Member](), []
    for entry in _zip_entries(file) if is_zip else _tar_entries(stream, budget):
        steps = re.split(r"[/\\]", entry.name.replace("\0", "\ufffd"))
        inside = tuple(step for step in steps if step not in ("", ".", ".."))
        if not inside or "__MACOSX" in inside or inside[-1].startswith("._"):
            continue
        member = Member.at(archive, inside)
        if not _MAY_BE_PROFILE.search(inside[-1]):
            kept[inside] = replace(member, cause="is not named like a profile")
            continue
        if entry.chunks is None:
            left_out.append(f"the link {entry.name!r}")
            continue
        if inside in kept:
            left_out.append(f"an earlier member named {entry.name!r}")
        budget.spend(entry.size)
        try:
            check_unpacked(entry.size, budget.packed, limits)
        except BadDataError as error:
            kept[inside] = replace(member, cause=str(error))
            continue
        try:
            packed, size = _repacked(entry.chunks, budget)
            kept[inside] = replace(member, packed=packed, size=size)
        except _DAMAGE as error:
            if not is_zip:  # only a zip's members stand alone
                raise
            kept[inside] = replace(member, cause=f"is damaged in the archive ({error!s:.200})")
    paths = frozenset(member.absolute.path for member in kept.values() if member.size)
    members = [each if each.size else replace(each, siblings=paths) for each in kept.values()]
    return sorted(members, key=lambda member: member.path), left_out


def profiles(archive: Location, choose: Callable[..., list[Location]], limits: Limits) -> list[Location]:
    """The members that `choose(folder, files)` takes.

    An archive that cannot be read gives one member that says why, so that `on_error` holds for it too.
    """
    with archive.explaining():
        file = io.BytesIO(archive.read()) if archive.filesystem else open(archive.path, "rb")  # noqa: SIM115
    try:
        with file:
            members, left_out = _members(archive, file, limits)
    except BadDataError as error:
        cause = str(error)
    except NotImplementedError as error:
        cause = f"uses a feature of zip that is not supported ({error}); unpack it, and read the folder"
    except MemoryError:
        cause = "does not fit in memory; unpack it, and read the folder"
    except _DAMAGE as error:
        cause = f"is damaged or cut off, or is no zip or tar archive ({str(error) or 'it ends early'})"
    else:
        note = f"left out: {listing(left_out, 3)}"
        try:
            chosen = choose(archive, members)
        except FileError as error:
            raise FileError(archive, f"{error.cause}; {note}" if left_out else error.cause) from None
        if left_out:
            warn(f"{archive}: {note}")
        return chosen
    return [replace(Member.at(archive), inside=archive.parts[-1:], cause=cause)]
