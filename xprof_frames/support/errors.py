"""What this package raises and warns about."""

import difflib
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType, UnionType

_MISSING_COLUMN = re.compile(
    r"""(?:unable to find column|no column named) ["'](.*?)["']"""
    r"""|not found: "?([^"\n]+)|^"?([^"\n]+)"?(?: not found)?$""",
    re.M,
)


class XprofFramesError(Exception):
    """The base of every error that this package raises on purpose.

    >>> try:
    ...     xf.read("no/such/logdir")
    ... except xf.XprofFramesError as error:
    ...     print(error)
    no/such/logdir: no such file or folder
    """


class FileError(XprofFramesError):
    """A file or folder that cannot be read or written. `file` and `cause` hold the two parts.

    >>> try:
    ...     xf.read(b"")
    ... except xf.FileError as error:
    ...     print(error.file)
    <bytes>
    """

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(str(file), cause)
        self.file = str(file)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


class DamagedFileError(FileError):
    """A file of a store that is within reach, and does not hold what was written."""


class UsageError(XprofFramesError, ValueError):
    """An argument, query or frame that makes no sense for this profile.

    >>> try:
    ...     xf.example().op_metrics(by="catgory")
    ... except xf.UsageError as error:
    ...     print(error)
    unknown column 'catgory'; did you mean 'category'? ...
    """


class XprofFramesWarning(UserWarning):
    """Numbers may be unreliable, or reading is slow. `Profile.diagnostics` has the details.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=xf.XprofFramesWarning):
    ...     profile = xf.example()
    """


class BadDataError(XprofFramesError):
    """Why some bytes cannot be used. Becomes a FileError where the file is known."""


def warn(message: str) -> None:
    """Warn from the first line outside this package."""
    package, frame, level = os.path.dirname(os.path.dirname(__file__)), inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, XprofFramesWarning, stacklevel=level)


def listing(names: Iterable[object], most: int = 40) -> str:
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest if texts else "none"


def unknown(what: str, name: object, available: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest ones that do."""
    names = list(available)
    prefixed = [each for each in names if each in (f"tag_{name}", f"stat_{name}")]
    near = prefixed or difflib.get_close_matches(str(name), names, n=3)
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else "."
    return UsageError(f"unknown {what} {name!r}{hint} Available: {listing(names)}")


def require(what: str, name: object, available: Iterable[str]) -> None:
    names = list(available)
    if name not in names:
        raise unknown(what, name, names)


def expect(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be {wanted}, not {type(value).__name__}")


def expect_times(**times: object) -> None:
    for name, value in times.items():
        expect(name, value, Integral | None, "whole picoseconds (a microsecond is 10**6)")


def import_optional(module: str, install: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise XprofFramesError(f"this needs {module}; install it with: pip install {install}") from error


def is_overflow(error: Exception) -> bool:
    """Whether Polars failed on one of the wide types that `sql/overflow.py` computes in."""
    return bool(re.search(r"conversion from `(list\[)?i128\]?` to|overflow in decimal", str(error)))


def explained(error: Exception, columns: list[str]) -> UsageError:
    """Polars' error in one line, with near names for a column that does not exist."""
    if is_overflow(error):
        return UsageError(
            "integer overflow: a result is too large for its type, or negative in an unsigned one; "
            "cast an operand first, as in cast(duration_ps as double) * duration_ps"
        )
    message = str(error).strip()
    is_column = type(error).__name__ == "ColumnNotFoundError" or "no column named" in message
    if is_column and (missing := _MISSING_COLUMN.search(message)):
        public = [name for name in dict.fromkeys(columns) if name.isprintable()]
        return unknown("column", next(filter(None, missing.groups()), ""), public)
    return UsageError(message.split("\n\n")[0].replace("\n", " "))
