"""Frames as CSV, JSON, JSON Lines and Parquet, a few megabytes at a time."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import polars as pl

from xprof_frames.batch.stacking import as_text

_PIECE_BYTES = 2 << 20
_CELL_BYTES = 24  # a number and its punctuation
_ROW_GROUP_CELLS = 1 << 20
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def _pieces(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """The rows in pieces of equal size as text. A frame holds a long name once, but a file repeats it."""
    for batch in batches:
        plain = batch.with_columns(pl.col(pl.Binary).bin.encode("hex"))
        fixed = pl.repeat(sum(len(name) + _CELL_BYTES for name in plain.columns), pl.len(), dtype=pl.Int64)
        sizes = pl.sum_horizontal(fixed, pl.col(pl.String).str.len_bytes())
        counts = plain.select(sizes.cum_sum() // _PIECE_BYTES).to_series().rle().struct.field("len")
        first = 0
        for count in counts.to_list() or [0]:
            yield plain.slice(first, count)
            first += count


def _inert(texts: pl.Series) -> pl.Series:
    """The texts, changed so that no spreadsheet runs one as a formula and no terminal obeys one."""
    distinct = texts.unique()
    unsafe = distinct.filter(distinct.str.contains(f"{_FORMULA}|{_CONTROL}"))
    if unsafe.is_empty():
        return texts
    return texts.replace(unsafe, unsafe.str.replace(_FORMULA, "'${1}").str.replace_all(_CONTROL, "\ufffd"))


def _for_csv(batch: pl.DataFrame) -> pl.DataFrame:
    plain = (as_text(column) if column.dtype.is_nested() else column for column in batch)
    safe = pl.DataFrame([_inert(column) if column.dtype == pl.String else column for column in plain])
    safe.columns = _inert(pl.Series(batch.columns, dtype=pl.String)).to_list()
    return safe


def _csv(batches: Iterable[pl.DataFrame]) -> Iterator[str]:
    for number, piece in enumerate(_pieces(map(_for_csv, batches))):
        yield piece.write_csv(include_header=number == 0)


def _json_type(dtype: pl.DataType) -> pl.DataType:
    """Polars writes a decimal in quotes, so it becomes a float, or an integer if it has no fraction."""
    if isinstance(dtype, pl.Decimal):
        return pl.Float64() if dtype.scale else pl.Int128()
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_json_type(pl.Series(dtype=dtype.inner).dtype))
    if isinstance(dtype, pl.Struct):
        return pl.Struct({name: _json_type(inner) for name, inner in pl.Schema(dtype.to_schema()).items()})
    return dtype


def _json_pieces(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    typed = (pl.DataFrame([column.cast(_json_type(column.dtype)) for column in batch]) for batch in batches)
    return (piece for piece in _pieces(typed) if piece.height)


def _json(batches: Iterable[pl.DataFrame]) -> Iterator[str]:
    before = "["
    for piece in _json_pieces(batches):
        yield before + piece.write_json()[1:-1]
        before = ","
    yield "[]\n" if before == "[" else "]\n"


def _json_lines(batches: Iterable[pl.DataFrame]) -> Iterator[str]:
    return (piece.write_ndjson() for piece in _json_pieces(batches))


# Each takes at least one frame, which may be empty, and gives no text before it has the first.
TEXT_FORMATS: dict[str, Callable[[Iterable[pl.DataFrame]], Iterator[str]]] = {
    "csv": _csv,
    "json": _json,
    "jsonl": _json_lines,
}


class _WatchedFile(io.BytesIO):
    """Keeps the error of a write, since Polars reports a full disk or a closed pipe as bad Parquet."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return self.file.write(data)
        except OSError as error:
            self.error = error
            raise


def write_parquet(query: pl.LazyFrame, file: BinaryIO) -> None:
    watched = _WatchedFile(file)
    try:
        query.sink_parquet(watched, row_group_size=max(_ROW_GROUP_CELLS // len(query.collect_schema()), 1024))
    except (OSError, pl.exceptions.PolarsError) as error:
        raise watched.error or error from None
