"""From what a caller names to a list of inputs, each with its run and its host's name."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, Protocol, runtime_checkable

from xprof_frames.files import archives, compiled, folders, naming
from xprof_frames.files.locations import Location, PathLike
from xprof_frames.files.naming import PERFETTO_STEM, is_profile_name, is_trace_name
from xprof_frames.support import local
from xprof_frames.support.errors import FileError, UsageError
from xprof_frames.support.limits import Limits


class _Compiled(Protocol):
    """What `jax.jit(f).lower(...).compile()` gives."""

    def runtime_executable(self) -> Any: ...


@runtime_checkable
class _Message(Protocol):
    """A protobuf message, which is recognized without importing protobuf."""

    DESCRIPTOR: Any

    def SerializeToString(self) -> bytes: ...


_One = PathLike | bytes | bytearray | memoryview | IO[bytes] | _Message | _Compiled
Source = _One | Iterable[_One]

SMALL_BYTES = 1 << 20  # smaller files are decoded together
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Input:
    """One profile, not yet opened."""

    content: Location | bytes | memoryview
    label: str  # what messages call it
    stem: str | None = None  # the file's name without its suffixes
    folder: tuple[str, ...] = ()  # the parts of its folder's path, without `plugins/profile`
    name_depth: int = 1  # how many of the last folders name the run
    run: str = naming.UNNAMED_RUN
    origin: str | None = None  # the whole path

    def read(self) -> memoryview:
        return self.content.read() if isinstance(self.content, Location) else memoryview(self.content)

    @property
    def size(self) -> int | None:
        """Its size in bytes, or None where that would take a request or is unknown."""
        if not isinstance(self.content, Location):
            return len(self.content)
        if isinstance(self.content, archives.Member):
            return self.content.size
        is_plain = not self.content.filesystem and os.path.isfile(self.content.path)
        return os.path.getsize(self.content.path) if is_plain else None

    @property
    def is_small(self) -> bool:
        return 0 < (self.size or 0) < SMALL_BYTES

    @contextlib.contextmanager
    def opened(self) -> Iterator[memoryview | local.LargeFile]:
        """Like `read`, but a large local file is left to be read within the block."""
        if type(self.content) is Location and not self.content.filesystem:
            try:
                with local.opened(self.content.path) as content:
                    yield content
            except OSError:
                with self.content.explaining():  # not around the block, where a ValueError is a bug
                    raise
        else:
            yield self.read()


def as_list(source: Any) -> list[Any]:
    """The items of a collection of sources, or a list of the one source."""
    is_one = isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | _Message)
    is_frame = hasattr(type(source), "columns")  # iterable, and no list of sources
    is_list = isinstance(source, Iterable) and not (is_one or is_frame or hasattr(source, "read"))
    return list(source) if is_list else [source]


def find(
    source: Source, *, run: str | None = None, filesystem: Any = None, limits: Limits | None = None
) -> list[Input]:
    """The inputs that a source stands for, each file once, and all in `run` if that is given."""
    if not (sources := as_list(source)):
        raise UsageError("the list of profiles is empty")
    inputs, seen = [], set()
    for each in (found for one in sources for found in _expand(one, filesystem, limits or Limits())):
        identity = each.origin or object()
        if identity not in seen:
            seen.add(identity)
            inputs.append(each)
    inputs = _without_json_twins(inputs)
    return [replace(each, run=run) for each in inputs] if run else _name_runs(inputs)


def _without_json_twins(inputs: list[Input]) -> list[Input]:
    """Leave out a JSON trace where a richer file of its capture is among the inputs.

    JAX writes one capture as `<host>.xplane.pb`, `<host>.trace.json.gz` and `perfetto_trace.json.gz`.
    """
    places = [os.path.split(each.origin or "") for each in inputs]
    xspaces, of_hosts = set(), set()
    for each, (folder, name) in zip(inputs, places, strict=True):
        if is_profile_name(name):
            xspaces.add((folder, each.stem))
        if is_profile_name(name) or (is_trace_name(name) and each.stem != PERFETTO_STEM):
            of_hosts.add(folder)

    def is_twin(each: Input, folder: str, name: str) -> bool:
        has_original = folder in of_hosts if each.stem == PERFETTO_STEM else (folder, each.stem) in xspaces
        return is_trace_name(name) and has_original

    return [each for each, place in zip(inputs, places, strict=True) if not is_twin(each, *place)]


def _expand(source: Any, filesystem: Any, limits: Limits) -> Iterator[Input]:
    if isinstance(source, str | os.PathLike):
        yield from _expand_path(Location.of(source, filesystem), limits)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield Input(source if isinstance(source, bytes) else bytes(source), "<bytes>")
    elif isinstance(source, _Message):
        if source.DESCRIPTOR.name not in ("XSpace", "HloProto", "HloModuleProto"):
            raise UsageError(f"expected an XSpace or HloProto message, not {source.DESCRIPTOR.full_name}")
        yield Input(source.SerializeToString(), f"<{source.DESCRIPTOR.name}>")
    elif hasattr(source, "runtime_executable"):
        module, proto = compiled.program_of(source)
        yield Input(proto, f"<compiled {module}>", module)
    elif hasattr(source, "compiler_ir") or hasattr(source, "lower"):
        raise UsageError(
            f"this {type(source).__name__} is not compiled yet: give jax.jit(f).lower(...).compile()"
        )
    elif hasattr(source, "read"):
        name = getattr(source, "name", None)
        location = Location(name if isinstance(name, str) and name else "<open file>")
        with location.explaining():
            if hasattr(source, "encoding") or not isinstance(data := source.read(), bytes):
                raise FileError(location, "is open as text; open it with mode 'rb'")
        is_named = os.path.isfile(location.path)
        yield replace(_file(location, None), content=data) if is_named else Input(data, location.path)
    else:
        raise UsageError(
            f"cannot read a {type(source).__name__}: "
            "give a path, bytes, an open file, an XSpace or a compiled JAX function"
        )


def _expand_file(file: Location, source: Location | None, limits: Limits) -> list[Input]:
    if not archives.is_archive(file):
        return [_file(file, source)]
    return [
        _file(each, source or archives.Member.at(file))
        for each in archives.profiles(file, folders.chosen, limits)
    ]


def _expand_path(location: Location, limits: Limits) -> Iterator[Input]:
    kind = location.kind()
    if kind == "file":
        yield from _expand_file(location, None, limits)
    elif kind == "folder":
        yield from (
            _file(file, location) for file in folders.chosen(location, location.files(folders.UNLISTED))
        )
    elif wildcard := _WILDCARD.search(location.path):
        base = replace(location, path=os.path.dirname(location.path[: wildcard.start()]) or ".")
        files = folders.matches(location, base)
        if not files:
            raise FileError(location, "no such file or folder, and no profile matches it as a pattern")
        yield from (each for file in files for each in _expand_file(file, base, limits))
    else:
        raise FileError(location, "no such file or folder")


def trace_beside(source: Input) -> str | None:
    """The name of the JSON trace that JAX wrote with this XSpace, if it is still there."""
    if not isinstance(file := source.content, Location) or not is_profile_name(file.parts[-1]):
        return None
    folder = replace(file, path=os.path.dirname(file.path))
    stems = (f"{source.stem}.trace", PERFETTO_STEM)
    names = (stem + suffix for stem in stems for suffix in (".json.gz", ".json"))
    return next((name for name in names if (folder / name).kind() == "file"), None)


def _file(file: Location, source: Location | None) -> Input:
    """A file as an input. Its path below `source`, the folder that the caller named, will name its run."""
    *parents, name = file.parts
    folder = naming.without_plugin_folders(parents)
    depth = len(folder) - len(naming.without_plugin_folders(source.parts)) if source else 1
    label, whole = naming.as_text(str(file)), file.absolute
    return Input(whole, label, naming.stem_of(name), folder, max(depth, 1), origin=str(whole))


def _name_runs(inputs: list[Input]) -> list[Input]:
    depths: dict[tuple[str, ...], int] = {}
    for each in inputs:
        depths.setdefault(each.folder, each.name_depth)
    names = naming.run_names(depths)
    return [replace(each, run=names[each.folder]) for each in inputs]
