"""Finding absolute paths in text, and what may remain of each in a profile that is shared."""

import re
from collections.abc import Iterable

# A path starts a text or a word, or follows `file://` or a flag such as `-I`.
START = r"(?:(?<![\w./)\]}>*\\-])|(?<=file://)|(?<=-[A-Z]))"
_ROOT = r"(?:~?/|[A-Za-z]:[\\/]|\\\\)"
_PLAIN, _SLASH = r"[\w.+@%~=-]+", r"(?:/|\\{1,2})"
_SPACED = rf"{_PLAIN}(?: [\w.+@%~=&()-]+){{0,6}}"  # only a path that ends in a source file may hold spaces
_SOURCE_FILE = r"\.(?:pyx?|ipynb|cc|cpp|cu|h|jl)\b"
PATTERN = (
    rf"{_ROOT}(?:(?:{_SPACED}{_SLASH})*{_SPACED}?{_SOURCE_FILE}|(?:{_PLAIN}{_SLASH})+(?:{_PLAIN})?)"
    rf"|(?:gs|s3)://(?:{_PLAIN}/?)+"
)
_INSTALLED = re.compile(r".*/((?:site|dist)-packages/.*)|.*?/(lib/python3[.\d]*/.*)")
_HOME = re.compile(r"/(?:home|Users)/([^/]+)")
_LEAST_DEPTH = 2  # Folders just below `/` or `/home` may be named for their users.


def _parts(path: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"[\\/]", path)))


def users(paths: Iterable[str]) -> set[str]:
    """The names of the users whose home folders these lie in."""
    return {name for path in paths for name in _HOME.findall("/" + "/".join(_parts(path)))}


def relative(paths: Iterable[str]) -> dict[str, str]:
    """For each path one that tells nothing of the machine. Different files stay different.

    A library keeps its place below `site-packages`. Any other file keeps its place below the topmost folder
    that holds one of the files, which becomes `src`, `src2` and so on.
    """
    shortened, own = {}, {}
    for path in paths:
        if installed := _INSTALLED.fullmatch("/" + "/".join(_parts(path))):
            shortened[path] = installed[1] or installed[2]
        elif re.search(r"\w\.\w+$", path):
            own[path] = _parts(path)
        else:  # a folder, whose own name may be a user's
            own[path] = (*_parts(path), "")
    folders = {parts[:-1] for parts in own.values() if parts[-1]}
    roots: dict[tuple[str, ...], str] = {}
    for path, parts in sorted(own.items(), key=lambda each: (not each[0].endswith(".py"), each[1])):
        above = (parts[:depth] for depth in range(_LEAST_DEPTH, len(parts) - 1))
        root = next(
            (each for each in above if each in folders and each[-1] not in ("home", "Users")), parts[:-1]
        )
        name = roots.setdefault(root, f"src{len(roots) + 1}" if roots else "src")
        shortened[path] = "/".join([name, *parts[len(root) :]])
    return shortened
