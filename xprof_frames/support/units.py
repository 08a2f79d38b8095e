"""Numbers and names as a person reads and types them."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import overload

import polars as pl

from xprof_frames.support.errors import UsageError, expect_times
from xprof_frames.support.shortening import shorten_apart

Scale = Sequence[tuple[float, str]]  # the size and name of each unit, smallest first

TIME: Scale = [(1, "ps"), (1e3, "ns"), (1e6, "µs"), (1e9, "ms"), (1e12, "s")]
_DIGITS = "[0-9]+(?:_[0-9]+)*"
NUMBER = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?[0-9]{{1,3}})?"
TIME_UNIT = "[pnu\u00b5\u03bcm]?s"  # The micro sign and the Greek letter look the same.
_POWERS_OF_TEN = {"ps": 0, "ns": 3, "us": 6, "\u03bcs": 6, "ms": 9, "s": 12}
_PREFIXES = ["", "k", "M", "G", "T", "P", "E"]
_SHARE_SUFFIXES = ("share", "coverage", "mfu", "hfu", "duty_cycle")  # of columns that show in percent
_NARROWEST = 24  # No text column is shortened below this width.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def decimal_scale(unit: str) -> Scale:
    return [(1000.0**power, prefix + unit) for power, prefix in enumerate(_PREFIXES)]


def best_unit(value: float, scale: Scale) -> tuple[float, str]:
    """The largest unit that is no larger than the value."""
    return next((step for step in reversed(scale) if abs(value) >= step[0]), scale[0])


def in_units(value: float, scale: Scale) -> str:
    """The value with three digits and its unit, such as `1.25 ms`."""
    size, unit = best_unit(value / 0.9995, scale)  # What would round to 1000 takes the next unit.
    number = value / size
    digits = 1 if abs(number) >= 10 else 2
    if abs(number) >= 100 or (size == 1 and number == int(number)):
        digits = 0
    return f"{number:.{digits}f} {unit}".rstrip()


def time_text(picoseconds: float) -> str:
    return in_units(picoseconds, TIME)


def exact_picoseconds(number: str, unit: str) -> Decimal:
    return Decimal(number).scaleb(_POWERS_OF_TEN[unit.casefold()]).normalize()


def picoseconds(text: str) -> int:
    """A time such as `0.2 ms`, to the nearest picosecond. Only zero needs no unit."""
    if text.strip() == "0":
        return 0
    if not (parts := re.fullmatch(rf"\s*(-?{NUMBER})\s*({TIME_UNIT})\s*", text, re.IGNORECASE)):
        raise UsageError(f"{text!r} is not a time with a unit (ps, ns, us, ms or s), such as 50us or 0.2 ms")
    if abs(value := round(exact_picoseconds(parts[1], parts[2]))) >= 2**63:
        raise UsageError(f"{text!r} is too long a time: 64 bits of picoseconds hold 106 days")
    return value


@overload
def time_argument(name: str, value: int | str) -> int: ...
@overload
def time_argument(name: str, value: None) -> None: ...
def time_argument(name: str, value: int | str | None) -> int | None:
    """An argument that is whole picoseconds, or text with a unit."""
    if isinstance(value, str):
        return picoseconds(value)
    expect_times(**{name: value})
    return value


def rate_argument(name: str, value: float | str | None) -> float | None:
    """An amount per second: a number, or text such as `989T`, `989 TFLOP/s` or `3.35TB/s`."""
    if not isinstance(value, str):
        return value
    unit = "B" if "bytes" in name else "FLOPS?"
    if not (parts := re.fullmatch(rf"\s*({NUMBER})\s*([kMGTPE]?)(i?)(?:{unit}(?:/s|ps)?)?\s*", value, re.I)):
        raise UsageError(f"{name}: {value!r} is not a rate, such as {'3.35TB/s' if unit == 'B' else '989T'}")
    power = [each.upper() for each in _PREFIXES].index(parts[2].upper())
    return float(Decimal(parts[1]) * (1024 if parts[3] else 1000) ** power)


def count_text(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def place_text(file: str, line: int | None) -> str:
    """A line of source, without its folder: `model.py:42`."""
    name = shorten(re.split(r"[/\\]", file)[-1], 40)
    return name if line is None else f"{name}:{line}"


def bytes_text(size: float) -> str:
    return in_units(size, decimal_scale("B"))


def scale_of(column: str) -> Scale | None:
    """The unit that a column's name implies."""
    if column.endswith("_ps"):
        return TIME
    if column.endswith("flops_per_s"):
        return decimal_scale("FLOP/s")
    if column.endswith("bytes_per_s"):
        return decimal_scale("B/s")
    if column.endswith("flops"):
        return decimal_scale("FLOP")
    if column.endswith("_bytes") or column.startswith("bytes_"):
        return decimal_scale("B")
    return None


def cell_text(column: str, value: object) -> str:
    """A value as a table shows it, in the unit that its column's name implies."""
    if value is None:
        return ""
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not math.isfinite(value):
            return str(value)
        if scale := scale_of(column):
            return in_units(value, scale)
        if column.endswith(_SHARE_SUFFIXES):
            return f"{value:.1%}"
        if column.endswith("relative_change"):
            return f"{value:+.1%}"
        if isinstance(value, float):
            return f"{value:.4g}"
    return str(value)


def readable(frame: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame:
    """A small frame with its times, sizes, rates and shares as text with units. For display only.

    >>> xf.readable(pl.DataFrame({"time_ps": [1_250_000], "share": [0.5]})).to_dict(as_series=False)
    {'time': ['1.25 µs'], 'share': ['50.0%']}
    """
    frame, columns = frame.lazy().collect(), []
    for column in frame:
        name = column.name
        has_unit = scale_of(name) or name.endswith((*_SHARE_SUFFIXES, "relative_change"))
        if has_unit and column.dtype.is_numeric():
            short = name.removesuffix("_ps")
            texts = [None if value is None else cell_text(name, value) for value in column]
            column = pl.Series(name if short in frame.columns else short, texts, pl.String)
        columns.append(column)
    return pl.DataFrame(columns)


def printable(text: str) -> str:
    """Text whose control characters are spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, width: int) -> str:
    """The text in at most `width` letters. The middle goes, since names and scopes differ at both ends."""
    if len(text) <= width:
        return text
    head = (width - 1) // 2
    return f"{text[:head]}…{text[len(text) - (width - 1 - head) :]}"


def _header_and_cells(column: pl.Series) -> list[str]:
    texts = [column.name.removesuffix("_ps"), *(cell_text(column.name, value) for value in column.to_list())]
    return list(map(printable, texts))


def text_table(frame: pl.DataFrame, width: int = 120) -> str:
    """Aligned columns with units. Text columns are shortened until the table fits `width`."""
    texts = [_header_and_cells(column) for column in frame]
    numeric = [dtype.is_numeric() for dtype in frame.dtypes]
    widths = [max(map(len, cells)) for cells in texts]
    for cap in range(min(max(widths, default=0), width), _NARROWEST - 1, -1):
        widths = [each if number else min(each, cap) for each, number in zip(widths, numeric, strict=True)]
        if sum(widths) + 2 * (len(widths) - 1) <= width:
            break
    padded = [
        [
            cell.rjust(size) if number else cell.ljust(size)
            for cell in [shorten(header, size), *shorten_apart(cells, size)]
        ]
        for (header, *cells), size, number in zip(texts, widths, numeric, strict=True)
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
