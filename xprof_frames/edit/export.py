"""Writing hosts as XSpace files and as a Perfetto trace, and frames as Arrow tables."""

import gzip
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence

import polars as pl
import pyarrow as pa

from xprof_frames import interrupts
from xprof_frames.edit import edits, perfetto_tracks
from xprof_frames.errors import FileError, UsageError
from xprof_frames.files import archives
from xprof_frames.files.locations import Location, PathLike
from xprof_frames.formats import xspace_writer
from xprof_frames.formats.plain_reader import PROTOBUF_MAX_BYTES
from xprof_frames.model import layout
from xprof_frames.model.host import Host
from xprof_frames.model.shard import Shard
from xprof_frames.model.stat_columns import dictionary

_WRITE_BYTES = 1 << 20
_SMALL_FRAME_BYTES = 1 << 21


def safe_name(name: str) -> str:
    """One part of a path. A name that had to change gets a hash, so that no two become one."""
    safe = re.sub(r"[^\w.+=,@-]|^\.|\.$", "_", name)[:60]
    if name and safe == name:
        return name
    return f"{safe}-{hashlib.blake2b(name.encode(), digest_size=4).hexdigest()}"


def check_not_input(target: Location, origins: Collection[str], overwrite: bool | None) -> None:
    """Refuse to write over a file that was read. `overwrite` is None where the user has no such option."""
    advice = "" if overwrite is None else ", or pass overwrite=True or --overwrite"
    if overwrite or not target.kind():
        return
    for origin in map(archives.file_of, origins):
        is_local = not target.filesystem and os.path.exists(origin)
        if os.path.samefile(origin, target.path) if is_local else origin == str(target):
            raise FileError(target, f"is an input of this profile; choose another name{advice}")


def _run_folder(run: str) -> str:
    """XProf's layout, from which `read` gets the run's name back."""
    *groups, last = map(safe_name, run.split("/"))
    return "/".join([*groups, "plugins/profile", last])


def _in_steps(pieces: Sequence[xspace_writer.Piece]) -> Iterator[xspace_writer.Piece]:
    """The same bytes in small pieces, since Ctrl-C takes effect only between two writes."""
    for piece in pieces:
        yield from (piece[at : at + _WRITE_BYTES] for at in range(0, len(piece), _WRITE_BYTES))


def write_xspace(
    hosts: Sequence[Host], origins: Collection[str], path: PathLike, compress: bool | None, overwrite: bool
) -> list[str]:
    base = Location.of(path)
    if not hosts:
        raise UsageError("the filter left no hosts to write")
    if base.path.lower().endswith((".pb", ".gz")):
        if len(hosts) > 1:
            raise UsageError(
                f"a file holds one host, and there are {len(hosts)}: give a folder, or merge() them"
            )
        targets, compress = [base], base.path.lower().endswith(".gz") if compress is None else compress
    else:
        suffix = ".xplane.pb.gz" if compress else ".xplane.pb"
        targets = [base / f"{_run_folder(host.run)}/{safe_name(host.name)}{suffix}" for host in hosts]
    for target in targets:
        check_not_input(target, origins, overwrite)
    for host, target in zip(hosts, targets, strict=True):
        space = edits.cut(Shard.of(host))
        if not space.planes.height:  # A file with no plane would not be read as a profile.
            space = edits.with_plane(space, layout.HOST_PLANE)
        pieces = xspace_writer.serialize(space)
        if (size := sum(map(len, pieces))) > PROTOBUF_MAX_BYTES:
            raise FileError(
                target,
                f"would be {size:,} bytes, past XProf's 2 GB; filter() or aggregate() first, or use "
                "write_perfetto()",
            )
        with target.writing() as file:
            if compress:
                with gzip.GzipFile("", "wb", 4, file, 0) as packed:
                    packed.writelines(_in_steps(pieces))
            else:
                file.writelines(_in_steps(pieces))
    return list(map(str, targets))


def write_perfetto(hosts: Sequence[Host], origins: Collection[str], path: PathLike, overwrite: bool) -> str:
    target = Location.of(path)
    check_not_input(target, origins, overwrite)
    shift_ps = max((perfetto_tracks.time_before_zero(Shard.of(host)) for host in hosts), default=0)
    has_runs = len({host.run for host in hosts}) > 1
    with target.writing() as file:
        for number, host in enumerate(hosts):
            label = f"{host.name} " if len(hosts) > 1 else ""
            if has_runs:
                label = f"{host.run} {label}"
            first_id = number << perfetto_tracks.HOST_ID_BITS
            for piece in perfetto_tracks.pieces(Shard.of(host), label, first_id, shift_ps):
                file.write(piece.data)
    return str(target)


def to_arrow(frame: pl.DataFrame) -> pa.Table:
    """The frame with its text as dictionaries. Spelled out, a column of long names can take a gigabyte."""
    if frame.estimated_size() < _SMALL_FRAME_BYTES:  # a query per column would cost more than spelling it out
        plain = frame.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
        encoded = [
            each.dictionary_encode() if each.type == pa.large_string() else each for each in plain.columns
        ]
        return pa.Table.from_arrays(encoded, frame.columns)
    arrays = []
    for column in frame:
        interrupts.check()
        if column.dtype == pl.String:
            distinct, codes = dictionary(column)
            arrays.append(
                pa.DictionaryArray.from_arrays(
                    codes.cast(pl.Int32).to_arrow(),
                    distinct.to_arrow(compat_level=pl.CompatLevel.oldest()),
                    safe=False,
                )
            )
        else:
            arrays.append(column.to_arrow(compat_level=pl.CompatLevel.oldest()))
    return pa.Table.from_arrays(arrays, frame.columns)
