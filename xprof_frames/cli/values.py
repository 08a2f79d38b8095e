"""The values of flags, from text as people type it."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

_QUOTES = "'\"\u2018\u2019\u201c\u201d"


def bare(text: str) -> str:
    """The text without the spaces around it, and the quotes that a shell did not take for its own."""
    return text.strip().strip(_QUOTES).strip()


def name(text: str) -> str:
    """One of the package's own columns, which are in lower case but for the names of tags."""
    typed = bare(text)
    return typed if typed.startswith("tag_") else typed.lower()


def names(text: str) -> list[str]:
    return [name(each) for each in text.rstrip(", ").split(",")]


def columns(text: str) -> str:
    """The value of --columns. Names keep their case, since a query or a stat may have chosen it."""
    return "all" if name(text) == "all" else ",".join(map(bare, text.rstrip(", ").split(",")))


def one_of(choices: Sequence[str]) -> dict[str, Any]:
    """Settings for argparse that take these choices in any case, with hyphens, underscores or spaces."""

    def spelling(text: str) -> str:
        return re.sub(r"[\s_]+", "-", name(text))

    known = {spelling(choice): choice for choice in choices}
    return {"choices": choices, "type": lambda text: known.get(spelling(text), text)}


def percentage(text: str) -> str:
    """The number, with its `%` if it had one: `diff` explains a bare number that looks like a fraction."""
    if not (parts := re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)\s*(%?)", bare(text))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 5%")
    return parts[1] + parts[2]


def duration(text: str) -> int:
    from xprof_frames.support.units import picoseconds  # This loads Polars, which --help must not.

    try:
        length = picoseconds(bare(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if length < 0:
        raise argparse.ArgumentTypeError(f"{text!r} is negative")
    return length


def count(text: str) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", bare(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(bare(text))


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return key, value


def tag(text: str) -> tuple[str, str]:
    key, value = pair(text)
    return key.strip(), value.strip()


def limit(text: str) -> tuple[str, str]:
    key, value = pair(text)
    return name(key), bare(value)


def factor(text: str) -> float:
    return float(name(text).removesuffix("x").removesuffix("\u00d7"))


def instruction(text: str) -> str:
    return bare(text).removeprefix("%")
