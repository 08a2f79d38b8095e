"""What a file's name says about it, and the names that hosts and runs get from their paths."""

import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

UNNAMED_RUN, UNNAMED_HOST = "profile", "host"
_COPY = (
    r"(?: ?\(\d+\)| -? ?copy(?: \(?\d+\)?)?| \d+|[-_]\d+)?"  # what browsers and file managers add to a name
)
_GZIP = rf"{_COPY}(\.gz)?(\.\d+)?$"
_PROFILE_SUFFIX = re.compile(rf"\.xplane{_COPY}\.(pb|riegeli){_GZIP}", re.I)
_TRACE_NAME = re.compile(rf"(^|[._])trace{_COPY}\.json{_GZIP}", re.I)
PERFETTO_STEM = "perfetto_trace"
_ANY_SUFFIX = re.compile(
    rf"(\.trace{_COPY}(?=\.json)|\.xplane{_COPY}|(\.\w*after_optimizations)?\.hlo(_proto)?(?=\.pb))?"
    rf"(\.(pb|riegeli|json){_GZIP}|(\.gz)?$)",
    re.I,
)


def is_profile_name(name: str) -> bool:
    return bool(_PROFILE_SUFFIX.search(name)) and not name.startswith("._")  # macOS leaves such twins


def is_trace_name(name: str) -> bool:
    return bool(_TRACE_NAME.search(name)) and not name.startswith("._")


def is_poorer(origin: str, other: str) -> bool:
    """Whether the first file is a JSON trace and the second an XSpace, which holds more of a capture."""
    return is_trace_name(os.path.basename(origin)) and is_profile_name(os.path.basename(other))


def as_text(name: str) -> str:
    """A file's name as valid UTF-8, which a column needs and a file system does not."""
    return os.fsencode(name).decode(errors="replace")


def stem_of(name: str) -> str | None:
    """The file's name without the suffixes of profiles, if anything is left."""
    return _ANY_SUFFIX.sub("", as_text(name), count=1) or None


def without_plugin_folders(parts: Sequence[str]) -> tuple[str, ...]:
    """A folder's path without the `plugins/profile` that TensorBoard puts into every logdir."""
    path = re.sub(r"/plugins(/profile)?/$|/plugins/profile/", "/", "/".join(["", *map(as_text, parts), ""]))
    return tuple(filter(None, path.split("/")))


def run_names(least_depths: Mapping[tuple[str, ...], int]) -> dict[tuple[str, ...], str]:
    """Name each folder by the last parts of its path: as many as given, or more where names would clash."""
    depths = dict(least_depths)
    while True:
        names = {folder: "/".join(folder[-depth:]) or UNNAMED_RUN for folder, depth in depths.items()}
        uses = Counter(names.values())
        clashing = [folder for folder in depths if uses[names[folder]] > 1 and depths[folder] < len(folder)]
        if not clashing:
            return names
        for folder in clashing:
            depths[folder] += 1


def free_name(wanted: str, taken: Container[str]) -> str:
    """The first of `a`, `a-2`, `a-3` and so on that is not taken."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}-{number}"
    return name


def distinct_names(names: Iterable[str]) -> list[str]:
    """`a`, `a`, `a` become `a`, `a-2`, `a-3`, avoiding names that are in use."""
    wanted = list(names)
    taken, uses = set(wanted), Counter[str]()
    for position, name in enumerate(wanted):
        uses[name] += 1
        if uses[name] > 1:
            while f"{name}-{uses[name]}" in taken:
                uses[name] += 1
            wanted[position] = f"{name}-{uses[name]}"
            taken.add(wanted[position])
    return wanted
