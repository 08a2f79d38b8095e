"""Stacking frames whose columns differ in type, without loss."""

import json
from collections import defaultdict
from collections.abc import Sequence

import polars as pl


def as_text(column: pl.Series) -> pl.Series:
    """The column as text: bytes become hex, and lists and structs become JSON."""
    if column.dtype.is_nested():
        texts = [None if value is None else json.dumps(value, default=str) for value in column.to_list()]
        return pl.Series(column.name, texts, pl.String)
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    return column.dt.to_string() if column.dtype.is_temporal() else column.cast(pl.String)


def _needs_text(columns: Sequence[pl.Series]) -> bool:
    """Whether these columns have no common type, other than text, that holds all their values."""
    types = {column.dtype for column in columns}
    if len(types) < 2 or all(dtype.is_integer() for dtype in types):
        return False
    if all(dtype.is_numeric() for dtype in types):
        integers = (column.cast(pl.Int128) for column in columns if column.dtype.is_integer())
        return any((each.cast(pl.Float64).cast(pl.Int128) != each).any() for each in integers)
    if len({dtype.base_type() for dtype in types}) > 1:
        return True
    try:
        pl.concat([pl.DataFrame(schema={"column": dtype}) for dtype in types], how="vertical_relaxed")
    except pl.exceptions.PolarsError:
        return True
    return False


def stack(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Stack frames by column name. Types widen as those of stats do: to Float64 if exact, else to text."""
    versions = defaultdict(list)
    for frame in frames:
        for column in frame:
            if column.dtype != pl.Null:
                versions[column.name].append(column)
    if mixed := {name for name, columns in versions.items() if _needs_text(columns)}:
        frames = [
            frame.with_columns(as_text(each) for each in frame if each.name in mixed) for frame in frames
        ]
    return pl.concat(frames, how="diagonal_relaxed")
