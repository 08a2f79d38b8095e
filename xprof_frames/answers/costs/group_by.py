"""What answers with groups share: the arguments `by` and `depth`, and the values that describe a group."""

from collections.abc import Collection, Iterable, Sequence
from numbers import Integral

import polars as pl

from xprof_frames.support.errors import UsageError, expect, require

PATHS = ("scope", "layer")  # the columns that `depth` shortens
_SOURCE = ["source_file", "source_line"]
_ALIASES = {
    "op": ["program_id", "name"],
    "source": _SOURCE,
    "source_line": _SOURCE,
    "user_line": ["user_file", "user_line"],
}


def group_names(by: str | Sequence[str]) -> list[str]:
    """The names in `by`, which is one name or several."""
    expect("by", by, Iterable, "the name of a column, or a list of them")
    listed = [by] if isinstance(by, str) else list(by)
    for name in listed:
        expect("each of by", name, str, "the name of a column")
    return listed


def key_columns(by: str | Sequence[str], available: Iterable[str], sums: Collection[str] = ()) -> list[str]:
    """The distinct columns that `by` stands for. It may name only what is `available`.

    A key that is also among the answer's `sums` becomes `by_<name>`, so that a row can hold both.
    """
    allowed, keys = dict.fromkeys(available), []
    for name in group_names(by):
        require("column", name, allowed)
        keys += _ALIASES.get(name, [f"by_{name}" if name in sums else name])
    return list(dict.fromkeys(keys))


def check_depth(keys: Sequence[str], depth: int | None) -> None:
    expect("depth", depth, Integral | None, "a whole number")
    if depth is not None and (set(PATHS).isdisjoint(keys) or depth < 1):
        raise UsageError("depth must be 1 or more, and goes with by='scope' or by='layer'")


def if_alike(values: pl.Expr) -> pl.Expr:
    """The value that all rows of a group have, or null if they differ."""
    return pl.when(values.n_unique() == 1).then(values.first())
