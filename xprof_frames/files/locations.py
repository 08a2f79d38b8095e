"""A path on this machine or in an object store, with errors that name it."""

import contextlib
import io
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from xprof_frames.support import interrupts, local
from xprof_frames.support.errors import FileError, XprofFramesError

PathLike = str | os.PathLike[str]

# Two letters at least, so that C:\logs and C://logs stay paths.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_DENIED = re.compile(
    r"credential|access token|access.?denied|permission.?denied|unauthenticated|forbidden|\b40[13]\b", re.I
)
_READ_BYTES = 16 << 20
_GOOGLE = ("gs://", "gcs://")
_GOOGLE_RETRY_SECONDS = 10  # Arrow's own limit is 15 minutes, and also holds for missing credentials


@dataclass(frozen=True)
class Location:
    """A file or folder. Its methods raise a FileError that names it."""

    path: str
    filesystem: Any = None  # a pyarrow.fs.FileSystem, or None for this machine
    scheme: str = ""  # such as "s3://", for messages

    @classmethod
    def of(cls, path: PathLike, filesystem: Any = None) -> "Location":
        """The location of a path or URL. `filesystem` may be one of PyArrow or of fsspec."""
        text = os.fspath(path)
        url = _URL.match(text)
        if not url and filesystem is None:
            return cls(os.path.expanduser(text))
        scheme, rest = (url[0], text[url.end() :]) if url else ("", text)
        if filesystem is None and scheme == "file://":
            return cls(rest)
        import pyarrow.fs

        with cls(rest.split("?")[0], None, scheme).explaining():
            if filesystem is None:
                # Only the bucket and the options are a URL: keys may hold any character.
                options = re.search(r"\?\w+=.*$", rest)
                rest = rest[: options.start()] if options else rest
                bucket, slash, key = rest.partition("/")
                filesystem, root = pyarrow.fs.FileSystem.from_uri(
                    scheme + bucket + _with_retry_limit(scheme, options[0] if options else "")
                )
                rest = root.rstrip("/") + slash + key
            elif not isinstance(filesystem, pyarrow.fs.FileSystem):
                filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem))
        return cls(rest.rstrip("/"), filesystem, scheme)

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path}/{name}" if self.filesystem else os.path.join(self.path, name))

    @property
    def parts(self) -> tuple[str, ...]:
        """The folders and the name of the whole path."""
        if self.filesystem:
            return tuple(part for part in self.path.split("/") if part)
        return Path(os.path.abspath(self.path)).parts[1:]

    @property
    def absolute(self) -> "Location":
        return self if self.filesystem else replace(self, path=os.path.abspath(self.path))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the block's errors of input and output into a FileError that names this location."""
        try:
            yield
        except XprofFramesError:
            raise
        except FileNotFoundError:
            raise FileError(self, "no such file or folder") from None
        except (OSError, ValueError) as error:
            cause = " ".join((getattr(error, "strerror", None) or str(error)).split())
            if (self.filesystem or self.scheme) and _DENIED.search(cause):
                remedy = "set them up, or pass filesystem="
                if self.scheme in _GOOGLE:
                    remedy += "; a public bucket needs none as gs://anonymous@BUCKET/PATH"
                cause = f"credentials are missing or were refused; {remedy} ({cause})"
            raise FileError(self, cause) from None

    def kind(self) -> str | None:
        """'file', 'folder', or None where there is nothing."""
        with self.explaining():
            if self.filesystem:
                info = self.filesystem.get_file_info(self.path)
                return {"File": "file", "Directory": "folder"}.get(info.type.name)
            try:
                return "folder" if stat.S_ISDIR(os.stat(self.path).st_mode) else "file"
            except (FileNotFoundError, NotADirectoryError):
                return None

    def version(self) -> str:
        """The file's size and modification time, as a text that changes when the file does."""
        with self.explaining():
            if self.filesystem:
                info = self.filesystem.get_file_info(self.path)
                return f"{info.size}-{info.mtime_ns}"
            status = os.stat(self.path)
            return f"{status.st_size}-{status.st_mtime_ns}"

    def modified_ns(self) -> int | None:
        """When the file was last written, by its storage's clock, if that tells."""
        with self.explaining():
            if self.filesystem:
                return self.filesystem.get_file_info(self.path).mtime_ns  # type: ignore[no-any-return]
            return os.stat(self.path).st_mtime_ns

    def files(self, stand_in: str | None = None) -> list["Location"]:
        """Every file below this folder, in order. Links are followed, each folder once.

        A folder that cannot be listed is an error, or holds one file with the name `stand_in`.
        """
        with self.explaining():
            if self.filesystem:
                import pyarrow.fs

                selector = pyarrow.fs.FileSelector(self.path, allow_not_found=True, recursive=True)
                infos = self.filesystem.get_file_info(selector)
                paths = [info.path for info in infos if info.is_file]
            else:
                paths = list(_walk(self.path, set(), stand_in)) if self.kind() else []
        return [replace(self, path=path) for path in sorted(paths)]

    def read(self) -> memoryview:
        """A copy of the content."""
        with self.explaining():
            if self.filesystem and self.filesystem.type_name == "gcs":
                # As a seekable file, it would hold the GIL through its first request and all its retries.
                with self.filesystem.open_input_stream(self.path, compression=None) as remote:
                    return memoryview(b"".join(iter(lambda: remote.read(_READ_BYTES), b"")))
            if self.filesystem:
                with self.filesystem.open_input_file(self.path) as remote:
                    return memoryview(remote.read())
            with local.opened(self.path) as content:
                return content.read() if isinstance(content, local.LargeFile) else content

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """A file that appears under this name only once it is whole."""
        interrupts.check()
        with self.explaining():
            if self.filesystem:
                with self._writing_remotely() as remote:
                    yield remote
                return
            if os.path.exists(self.path) and not os.path.isfile(self.path):  # a pipe or /dev/stdout
                with open(self.path, "wb") as file:
                    yield file
                return
            target = os.path.realpath(self.path) if os.path.islink(self.path) else self.path
            folder = os.path.dirname(target)
            if not os.path.isdir(folder or "."):
                os.makedirs(folder, exist_ok=True)
            temporary = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
            with interrupts.replacing(target, temporary) as file:
                yield file

    @contextlib.contextmanager
    def _writing_remotely(self) -> Iterator[BinaryIO]:
        """An object appears whole by itself. On other filesystems, a temporary file is renamed."""
        whole = io.BytesIO()  # closing a remote stream commits it, even after an error
        yield whole
        is_object_store = self.filesystem.type_name in ("s3", "gcs", "abfs")
        target = self.path if is_object_store else f"{self.path}.{uuid.uuid4().hex}.partial"
        if not is_object_store:
            self.filesystem.create_dir(self.path.rpartition("/")[0])
        with self.filesystem.open_output_stream(target, compression=None) as remote:
            remote.write(whole.getbuffer())
        if not is_object_store:
            self.filesystem.move(target, self.path)

    def delete(self) -> None:
        """Delete a file or a folder, if it is there. Of a link, only the link goes."""
        with self.explaining():
            if not (kind := self.kind()):
                return
            if self.filesystem:
                (self.filesystem.delete_dir if kind == "folder" else self.filesystem.delete_file)(self.path)
            elif kind == "file" or os.path.islink(self.path):
                os.remove(self.path)
            else:
                shutil.rmtree(self.path)

    def write(self, data: bytes) -> None:
        with self.writing() as file:
            file.write(data)


def _with_retry_limit(scheme: str, options: str) -> str:
    if scheme not in _GOOGLE or re.search("[?&]retry_limit_seconds=", options):
        return options
    return f"{options}{'&' if options else '?'}retry_limit_seconds={_GOOGLE_RETRY_SECONDS}"


def _walk(folder: str, seen: set[str], stand_in: str | None) -> Iterator[str]:
    """The files below a folder. Links come last, so that a folder beside its link keeps its own name."""
    seen.add(os.path.realpath(folder))
    try:
        with Location(folder).explaining(), os.scandir(folder) as entries:
            ordered = sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name))
    except FileError:
        if not stand_in:
            raise
        yield os.path.join(folder, stand_in)
        return
    for entry in ordered:
        if not entry.is_dir():
            yield entry.path
        elif os.path.realpath(entry.path) not in seen:
            yield from _walk(entry.path, seen, stand_in)
