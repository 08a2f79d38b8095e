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

from xprof_frames.arrays import Array, bounds_of, in_threads
from xprof_frames.edit.export import to_arrow
from xprof_frames.errors import BadDataError, DamagedFileError, FileError
from xprof_frames.files.locations import Location
from xprof_frames.model.schema import conform
from xprof_frames.store import checksums

_IO_THREADS = 16
_TINY_BYTES = 1 << 16
_PLAIN_BYTES = 1 << 21  # per file. Past this, text goes to Arrow as dictionaries.
_PATH = "\0path"
_UNDECODABLE = (BadDataError, pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException)


class File(NamedTuple):
    """A file of a stored host."""

    location: Location
    place: str | None  # what its seal must say; None in format 1, which has no seals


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
    slices = list(zip(folders, bounds_of(counts).tolist(), counts.tolist(), strict=False))
    if frame.estimated_size() > _PLAIN_BYTES * len(folders):
        for folder, first, count in slices:
            write_table(folder, name, [frame.slice(first, count)], rising)
        return
    whole, options = _spelled_out(frame), _options(frame, rising)
    for folder, first, count in slices:
        _write(folder / f"{name}.parquet", [whole.slice(first, count)], options, place_of(folder, name))


def write(
    location: Location, batches: Iterable[pl.DataFrame], rising: Sequence[str] = (), place: str = ""
) -> None:
    rest = iter(batches)
    first = next(rest)
    _write(location, map(to_arrow, chain([first], rest)), _options(first, rising), place)


def _spelled_out(frame: pl.DataFrame) -> pa.Table:
    return frame.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())


def _options(frame: pl.DataFrame, rising: Sequence[str]) -> dict[str, Any]:
    """What the Parquet writer needs to know about these columns."""
    schema = frame.schema
    return {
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
                # Zstandard takes longer to start, for each column, than to compress a tiny table.
                compression = "snappy" if table.nbytes < _TINY_BYTES else "zstd"
                writer = pq.ParquetWriter(
                    unsealed, table.schema, metadata_collector=metadata, compression=compression, **options
                )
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
    """The file with zeros where other columns lie, so that nothing is downloaded twice or in vain."""
    copy = np.zeros(remote.size(), np.uint8)
    for start, piece in checksums.verified_pieces(remote.read_at, len(copy), place, columns):
        copy.data[start : start + len(piece)] = piece
    return pa.BufferReader(pa.py_buffer(copy))


def read(file: File, columns: Sequence[str] | None = None) -> pl.DataFrame:
    (location, place), wanted = file, None if columns is None else list(columns)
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
        paths = [file.location.path for file in files]
        with contextlib.suppress(OSError, *_UNDECODABLE):  # one by one, the error names its file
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
    frames = in_threads(lambda file: conform(read(file, names), schema), files, _IO_THREADS)
    return pl.concat([pl.DataFrame(schema=schema), *frames], rechunk=True), list(map(len, frames))
