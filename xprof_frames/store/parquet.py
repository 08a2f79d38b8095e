"""Reading and writing the store's Parquet files, here or in a bucket."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from xprof_frames.core.schema import conform
from xprof_frames.edit.export import to_arrow
from xprof_frames.files.locations import Location
from xprof_frames.store import checksums
from xprof_frames.support.arrays import Array, bounds_of, in_threads
from xprof_frames.support.errors import BadDataError, DamagedFileError, FileError

_BUCKET_THREADS = 16
_SMALL_TABLE_BYTES = 1 << 21
_PATH = "\0path"  # a column name that no stat can have
_UNDECODABLE = (BadDataError, pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException)


class File(NamedTuple):
    """A file of a stored host."""

    location: Location
    place: str | None  # what its seal must say; None in format 1, which has no seals


def threads_for(location: Location) -> int:
    """How many small files to handle at once. Requests to a bucket mostly wait, and local ones do not."""
    return _BUCKET_THREADS if location.filesystem else 1


def place_of(folder: Location, name: str) -> str:
    """A file's run key, part and name. Its seal holds these, so that it cannot stand in for another."""
    return "/".join([*folder.path.replace(os.sep, "/").rsplit("/", 2)[1:], name])


def write_table(
    folder: Location, name: str, batches: Iterable[pl.DataFrame], rising: Sequence[str] = ()
) -> None:
    """Write a table of a part, with a row group per batch. `rising` columns are stored as differences."""
    write(folder / f"{name}.parquet", batches, rising, place_of(folder, name))


def write_slices(
    folders: Sequence[Location], name: str, frame: pl.DataFrame, counts: Array, rising: Sequence[str] = ()
) -> None:
    """Write a table of several parts, of which each gets the next `counts` rows of the frame."""
    bounds, options = bounds_of(counts).tolist(), _options(frame, rising)
    # One conversion to Arrow serves all slices, unless spelling out its text would take much memory.
    is_small = frame.estimated_size() < _SMALL_TABLE_BYTES * len(folders)
    whole = frame.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()) if is_small else None

    def write_slice(number: int) -> None:
        folder, rows = folders[number], slice(bounds[number], bounds[number + 1])
        table = to_arrow(frame[rows]) if whole is None else whole[rows]
        _write(folder / f"{name}.parquet", [table], options, place_of(folder, name))

    in_threads(write_slice, range(len(folders)), threads_for(folders[0]))


def write(
    location: Location, batches: Iterable[pl.DataFrame], rising: Sequence[str] = (), place: str = ""
) -> None:
    """Write a sealed file from one batch or more, which are made as they are needed."""
    rest = iter(batches)
    first = next(rest)
    options, tables = _options(first, rising), map(to_arrow, chain(iter([first]), rest))
    del first  # so that it is freed once it is written
    _write(location, tables, options, place)


def _options(frame: pl.DataFrame, rising: Sequence[str]) -> dict[str, Any]:
    """The Parquet writer's options for these columns."""
    schema = frame.schema
    return {
        "compression": "zstd",
        "store_schema": False,  # so that dictionaries read back as plain strings
        "use_dictionary": [name for name, dtype in schema.items() if dtype == pl.String or dtype.is_float()],
        "column_encoding": {name: "DELTA_BINARY_PACKED" for name in rising if name in schema},
        "write_statistics": [name for name in ("run", "host", "plane", "line", *rising) if name in schema],
    }


def _write(location: Location, tables: Iterable[pa.Table], options: dict[str, Any], place: str) -> None:
    unsealed, metadata = pa.BufferOutputStream(), list[Any]()
    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            if not writer:
                writer = pq.ParquetWriter(unsealed, table.schema, metadata_collector=metadata, **options)
                stack.enter_context(writer)
            writer.write_table(table)
    data = memoryview(unsealed.getvalue()).cast("B")
    with location.writing() as file:
        file.writelines(checksums.sealed(data, metadata[0], table.schema.names, place))


def damaged(location: Location, why: object) -> DamagedFileError:
    detail = str(why).strip().partition("\n")[0]
    return DamagedFileError(location, f"is damaged ({detail}); convert its run's files again to repair it")


@contextlib.contextmanager
def _explaining(location: Location) -> Iterator[None]:
    """Turn what goes wrong while reading a stored file into a FileError that names it and the remedy."""
    try:
        with location.explaining():
            try:
                yield
            except _UNDECODABLE as error:
                raise damaged(location, error) from None
    except DamagedFileError:
        raise
    except FileError as error:
        advice = "if the store has changed, scan() it again, or else convert its run's files again"
        raise FileError(location, f"{error.cause}; {advice}") from None


def _verify_local(opened: BinaryIO, place: str, columns: Sequence[str] | None) -> None:
    def read_at(count: int, start: int) -> bytes:
        opened.seek(start)
        return opened.read(count)

    checksums.verify(read_at, opened.seek(0, os.SEEK_END), place, columns)


def verify(file: File, columns: Sequence[str] | None = None) -> None:
    """Raise a FileError unless these columns are as written. Without a seal, they only have to decode."""
    location, place = file
    if place is None:
        read(file, columns)
        return
    with _explaining(location):
        if location.filesystem:
            with location.filesystem.open_input_file(location.path) as remote:
                checksums.verify(remote.read_at, remote.size(), place, columns)
        else:
            with open(location.path, "rb", buffering=0) as opened:
                _verify_local(opened, place, columns)


def _verified_copy(remote: Any, place: str, columns: Sequence[str] | None) -> Any:
    """Download and verify these columns, and give them as a file that has zeros where the others lie."""
    copy = np.zeros(remote.size(), np.uint8)
    for start, piece in checksums.verified_pieces(remote.read_at, len(copy), place, columns):
        copy.data[start : start + len(piece)] = piece
    return pa.BufferReader(pa.py_buffer(copy))


def read(file: File, columns: Sequence[str] | None = None) -> pl.DataFrame:
    """Verify and read these columns of a file, or all of them."""
    location, place = file
    wanted = None if columns is None else list(columns)
    with _explaining(location):
        if not location.filesystem:
            with open(location.path, "rb", buffering=0) as opened:
                if place:
                    _verify_local(opened, place, wanted)
                    opened.seek(0)
                return pl.read_parquet(opened, columns=wanted).rechunk()
        with location.filesystem.open_input_file(location.path) as remote:
            source = _verified_copy(remote, place, wanted) if place else remote
            return pl.DataFrame(pq.ParquetFile(source).read(wanted)).rechunk()


def read_many(files: Sequence[File], schema: pl.Schema) -> tuple[pl.DataFrame, list[int]]:
    """These columns of several files in order, and the number of rows of each."""
    names = schema.names()
    if len(files) > 1 and not files[0].location.filesystem:
        for file in files:
            if file.place:
                verify(file, names)
        with contextlib.suppress(OSError, *_UNDECODABLE):  # read one by one below, the error names its file
            return _scan_together([file.location.path for file in files], schema)
    frames = in_threads(lambda file: conform(read(file, names), schema), files, _BUCKET_THREADS)
    return pl.concat([pl.DataFrame(schema=schema), *frames], rechunk=True), list(map(len, frames))


def _scan_together(paths: list[str], schema: pl.Schema) -> tuple[pl.DataFrame, list[int]]:
    whole = pl.scan_parquet(
        paths,
        schema=schema,
        glob=False,
        hive_partitioning=False,
        extra_columns="ignore",
        include_file_paths=_PATH,
    ).collect()
    counts = {path: count for count, path in whole[_PATH].rle().struct.unnest().rows()}
    return whole.drop(_PATH).rechunk(), [counts.get(path, 0) for path in paths]
