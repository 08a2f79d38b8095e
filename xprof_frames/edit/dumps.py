"""Programs in files of their own: adding them to a profile, and saving a profile's."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from google.protobuf.message import Message

from xprof_frames.core import layout
from xprof_frames.core.carried import HLO_STATS, Program
from xprof_frames.core.host import Host
from xprof_frames.core.schema import conform
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.core.stat_columns import stat_from
from xprof_frames.edit.edits import with_plane, with_stat
from xprof_frames.edit.export import safe_name
from xprof_frames.files.locations import Location, PathLike
from xprof_frames.files.programs import final_protos
from xprof_frames.formats import lone_programs, wire
from xprof_frames.formats.decoding import GZIP_MAGIC, gunzip
from xprof_frames.formats.space import METADATA
from xprof_frames.hlo import programs
from xprof_frames.hlo.syntax.module import is_hlo_proto, parse_module_proto
from xprof_frames.support.errors import BadDataError, FileError, UsageError, expect
from xprof_frames.support.limits import Limits

HloSource = PathLike | bytes | Message
_SUFFIX = re.compile(r"\.hlo(_proto)?\.pb(\.gz)?$", re.I)


def _dumped(location: Location) -> list[Location]:
    """A file, or a dump folder's programs in the form in which they ran."""
    if location.kind() != "folder":
        return [location]
    if not (files := final_protos(location.files())):
        raise FileError(location, "holds no *.hlo.pb file; dump with --xla_dump_hlo_as_proto")
    return [file for file in files if "before_optimizations" not in file.parts[-1]] or files


def _program(label: str, data: bytes, program_id: int | None) -> Program:
    try:
        if data.startswith(GZIP_MAGIC):
            data = bytes(gunzip(data, Limits()))
    except BadDataError as error:
        raise FileError(label, str(error)) from None
    try:
        module = parse_module_proto(data)
    except BadDataError:
        raise FileError(label, "is not an HLO proto") from None
    if not is_hlo_proto(data):  # A bare module is field 1 of an HloProto.
        data = wire.header(1, len(data)) + data
    if program_id is None:
        program_id = lone_programs.program_id(_SUFFIX.sub("", label), module.id)
    return Program(program_id % 2**64, module.name, data)


def load_programs(source: HloSource, program_id: int | None) -> list[Program]:
    expect("source", source, str | os.PathLike | bytes | Message, "a path, bytes or an HLO message")
    if isinstance(source, bytes | Message):
        data = source if isinstance(source, bytes) else source.SerializeToString()
        return [_program("<bytes>", data, program_id)]
    files = _dumped(Location.of(source))
    if program_id is not None and len(files) > 1:
        raise UsageError(f"program_id goes with one program, and there are {len(files)}")
    return [_program(str(file), bytes(file.read()), program_id) for file in files]


def save_programs(shards: Shards, folder: PathLike) -> list[str]:
    carried: dict[int, Program] = {}
    for program in (each for shard in shards for each in programs.programs(shard).values()):
        carried.setdefault(program.id, program)
    files = []
    for _, program in sorted(carried.items()):
        if program.data:
            files.append(
                Location.of(folder) / f"{safe_name(program.name or 'module')}({program.id}).hlo_proto.pb"
            )
            files[-1].write(program.data)
    return list(map(str, files))


def add_programs(shard: Shard, new: Sequence[Program]) -> Host:
    """The host with these programs. Where an id is used twice, the host's program or else the first stays."""
    present = {program.id for program in programs.programs(shard).values() if program.data}
    new = list({program.id: program for program in reversed(new) if program.id not in present}.values())
    if not new:
        return shard.host
    space = shard.space
    if layout.METADATA_PLANE not in space.planes["name"]:
        space = with_plane(space, layout.METADATA_PLANE)
    plane, entries = space.planes["name"].index_of(layout.METADATA_PLANE), space.metadata
    rows = {
        number: row
        for row, number in entries.with_row_index().filter(plane=plane).select("index", "id").rows()
    }
    owners = []
    for program in new:
        number, name = lone_programs.as_signed(program.id), f"{program.name}({program.id})"
        while number in rows and entries["name"][rows[number]] != name:
            number = (number + 1) % 2**63
        if number not in rows:
            rows[number] = entries.height
            entry = pl.DataFrame({"plane": plane, "id": number, "name": name, "is_missing": False})
            entries = pl.concat([entries, conform(entry, METADATA)])
        owners.append(rows[number])
    order = np.argsort(owners)
    protos = stat_from(
        pl.Series([program.data for program in new], dtype=pl.Binary).gather(order), np.array(owners)[order]
    )
    return shard.host.edited(
        replace(
            space,
            metadata=entries.rechunk(),
            metadata_stats=with_stat(space.metadata_stats, HLO_STATS[0], protos),
        )
    )
