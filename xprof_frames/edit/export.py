"""Writing hosts as XSpace files and as a Perfetto trace, and frames as Arrow tables."""

import gzip
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import polars as pl
import pyarrow as pa

from xprof_frames.core import checks, layout
from xprof_frames.core.history import History
from xprof_frames.core.host import Host, by_run
from xprof_frames.core.shard import Shard
from xprof_frames.core.stat_columns import dictionary
from xprof_frames.edit import edits, perfetto_tracks
from xprof_frames.files import archives, folders, suffixes
from xprof_frames.files.locations import Location, PathLike
from xprof_frames.formats import damage, xspace_writer
from xprof_frames.formats.plain_reader import PROTOBUF_MAX_BYTES
from xprof_frames.formats.space import Problem, Space
from xprof_frames.support import interrupts
from xprof_frames.support.errors import FileError, UsageError
from xprof_frames.support.units import count_text

_UNFINISHED = "unfinished-export.xplane.pb"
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


def _check_alone(targets: Sequence[Location]) -> None:
    """Refuse a run's folder that holds other profiles, which would read as more hosts."""
    for folder in dict.fromkeys(os.path.dirname(each.path) for each in targets):
        own = [each for each in targets if os.path.dirname(each.path) == folder]
        place = replace(own[0], path=folder)
        beside = [each for each in place.files() if each.parts[:-1] == place.parts]
        names = {each.parts[-1] for each in own} | {_UNFINISHED}
        if others := [each for each in folders.chosen(place, [*own, *beside]) if each.parts[-1] not in names]:
            raise FileError(
                others[0], "would be read as one more host of this run; delete it, or choose another folder"
            )


def _with_history(space: Space, host: Host, unread: pl.DataFrame) -> Space:
    """The Space, with what reading its run could not read."""
    originals = [each for each in space.problems if each.kind != "duplicate"]
    if count := unread.filter(run=host.run, severity="error").height:
        originals.append(
            Problem("error", "unreadable", f"{count_text(count, 'file')} of the run could not be read")
        )
    return checks.noted(space, originals)


def write_xspace(
    hosts: Sequence[Host], history: History, path: PathLike, compress: bool | None, overwrite: bool
) -> list[str]:
    base = Location.of(path)
    if not hosts:
        raise UsageError("the filter left no hosts to write")
    is_file = base.path.lower().endswith((".pb", ".gz"))
    compress = base.path.lower().endswith(".gz") if compress is None else compress
    if is_file or base.kind() != "folder":
        suffixes.check(str(base), "gzipped xspace" if compress else "xspace")
    if is_file and len(hosts) > 1:
        raise UsageError(f"a file holds one host, and there are {len(hosts)}: give a folder, or merge() them")
    suffix = ".xplane.pb.gz" if compress else ".xplane.pb"
    targets = [
        base if is_file else base / f"{_run_folder(host.run)}/{safe_name(host.name)}{suffix}"
        for host in hosts
    ]
    for target in targets:
        check_not_input(target, history.origins, overwrite)
    twin = replace(base, path=base.path[:-3] if compress else f"{base.path}.gz")
    if not is_file:
        _check_alone(targets)
    elif twin.path.lower().endswith((".pb", ".pb.gz")) and twin.kind():
        raise FileError(twin, "would be read as one more host of this run; delete it, or choose another name")
    # These make a run unreadable until all its hosts are there.
    markers = {run: base / f"{_run_folder(run)}/{_UNFINISHED}" for run in by_run(hosts) if not is_file}
    for marker in markers.values() if len(hosts) > 1 else ():
        marker.write(damage.UNFINISHED)
    for host, target in zip(hosts, targets, strict=True):
        space = _with_history(edits.cut(Shard.of(host)), host, history.unread)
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
    for marker in markers.values():
        marker.delete()
    return list(map(str, targets))


def write_perfetto(hosts: Sequence[Host], origins: Collection[str], path: PathLike, overwrite: bool) -> str:
    target = Location.of(path)
    check_not_input(target, origins, overwrite)
    suffixes.check(str(target), "perfetto")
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
