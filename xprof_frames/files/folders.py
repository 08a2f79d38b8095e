"""Which of the files in a folder, or that match a pattern, are read."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from xprof_frames.files import programs
from xprof_frames.files.locations import Location
from xprof_frames.files.naming import PERFETTO_STEM, is_profile_name, is_trace_name, stem_of
from xprof_frames.support.errors import FileError

Folder = tuple[str, ...]
STORE_MARKER = "xprof_frames_store.json"
# Stands for the profiles in a folder that cannot be listed. Reading it fails, as `on_error` says.
UNLISTED = "*.xplane.pb"


def is_store(location: Location) -> bool:
    return location.kind() == "folder" and (location / STORE_MARKER).kind() is not None


def chosen(folder: Location, files: Sequence[Location]) -> list[Location]:
    """Of the files below a folder: its XSpaces and JSON traces, or else its programs."""
    profiles = _captures(files)
    if all(file.parts[-1] == UNLISTED for file in profiles):
        profiles += programs.final_protos(files)
    if not profiles:
        raise FileError(folder, _why_no_profiles(files))
    return profiles


def _captures(files: Sequence[Location]) -> list[Location]:
    """The XSpaces, and the JSON traces that are not of the same captures."""
    xspaces, traces = defaultdict[Folder, set[str | None]](set), defaultdict[Folder, set[str | None]](set)
    for *folder, name in (file.parts for file in files):
        if is_profile_name(name) or (is_trace_name(name) and stem_of(name) != PERFETTO_STEM):
            (xspaces if is_profile_name(name) else traces)[tuple(folder)].add(stem_of(name))

    def is_wanted(folder: Folder, name: str) -> bool:
        # An XSpace with no trace of its name may have been renamed, and one of the traces is then its twin.
        has_twin = stem_of(name) in xspaces[folder] or not xspaces[folder] <= traces[folder]
        return is_profile_name(name) or (is_trace_name(name) and not has_twin)

    return [file for file in files if is_wanted(file.parts[:-1], file.parts[-1])]


def _why_no_profiles(files: Sequence[Location]) -> str:
    names = [file.parts[-1] for file in files]
    if STORE_MARKER in names:
        return "holds a store and no profiles; open a store with scan()"
    if any(map(programs.is_dumped, names)):
        return "is an XLA dump with no *.hlo.pb file; add --xla_dump_hlo_as_proto to XLA_FLAGS and dump again"
    return "holds no *.xplane.pb or *.xplane.riegeli file, and no *.trace.json.gz"


def matches(pattern: Location, base: Location) -> list[Location]:
    """The profiles that match or lie in a folder that does; failing those, programs and any other match."""
    if pattern.filesystem:
        every = base.files()
        direct = [file for file in every if _fits(file.parts, pattern.parts)]
        below = [file for file in every if _fits(file.parts, (*pattern.parts, "**"))]
    else:
        matching = [Location(path) for path in sorted(glob.glob(pattern.path, recursive=True))]
        direct = [each for each in matching if each.kind() == "file"]
        below = [
            file
            for each in matching
            for file in (each.files(UNLISTED) if each.kind() == "folder" else [each])
        ]
    if profiles := _captures(below):
        return profiles
    others = [file for file in direct if not programs.is_dumped(file.parts[-1])]
    return [*programs.final_protos(below), *others] or direct


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the parts of a path match those of a glob, in which `**` stands for any number of them."""
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_fits(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])
