"""From the bytes of one file to a Space: unpack, choose a reader, and explain failure."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from xprof_frames.formats import (
    damage,
    json_events,
    json_trace,
    lone_programs,
    plain_reader,
    repairs,
    reshape,
    riegeli,
)
from xprof_frames.formats.decoding import (
    GZIP_MAGIC,
    CutGzipError,
    MalformedError,
    check_counts,
    check_names,
    check_stat_names,
    gunzip,
)
from xprof_frames.formats.space import Problem, Space
from xprof_frames.support.errors import BadDataError, warn
from xprof_frames.support.limits import Limits
from xprof_frames.support.local import LargeFile

Reader = Callable[[memoryview, Limits], Space]
_HEAD_BYTES = 1 << 16  # enough to tell the formats apart


def reader() -> Reader:
    return plain_reader.parse if os.environ.get("XPROF_FRAMES_READER") == "protobuf" else _best_reader()


def is_native() -> bool:
    return reader() is not plain_reader.parse


@functools.cache
def _best_reader() -> Reader:
    try:
        from xprof_frames.formats.scanning.scanner import scan
    except ImportError:
        warn("the C scanner is not built, so reading is much slower; install again with a C compiler")
        return plain_reader.parse
    return scan


def load(
    data: memoryview | LargeFile, limits: Limits, *, salvage: bool = False, stem: str | None = None
) -> Space:
    """Decode an XSpace, a Riegeli file of them, a JSON trace or an HLO proto, plain or in gzip."""
    if isinstance(data, LargeFile):
        return _load_in_pieces(data, limits) or load(data.read(), limits, salvage=salvage, stem=stem)
    losses = []
    if data[:2] == GZIP_MAGIC:
        try:
            data = memoryview(gunzip(data, limits))
        except CutGzipError as error:
            if not salvage or not error.unpacked:
                raise
            data = memoryview(error.unpacked)
            losses.append(str(error))
    if cause := damage.other_format(data):
        raise BadDataError(cause)
    if json_events.is_json(data):
        space = json_trace.parse(data, limits, losses if salvage else None)
    elif program := lone_programs.hlo_proto_in(data):
        space = reader()(lone_programs.as_xspace(program, stem), limits)
    elif data[: len(riegeli.MAGIC)] == riegeli.MAGIC:
        space = _load_records(data, limits, losses if salvage else None)
    else:
        space = _load_message(data, limits, losses if salvage else None)
        if damage.is_other_protobuf(data, space) if not losses else not space.planes.height:
            raise BadDataError(losses[0] if losses else "is a protobuf message, but not an XSpace profile")
    salvaged = [Problem("error", "salvaged", f"{loss.split(';')[0]}; read what decodes") for loss in losses]
    return _checked(replace(space, problems=(*salvaged, *space.problems)), limits)


def _load_in_pieces(file: LargeFile, limits: Limits) -> Space | None:
    """Load a plain, well-formed XSpace without a copy. None for any other file, which takes a copy."""
    head = file.read(_HEAD_BYTES)
    is_plain = head[0] == ord("\n") and not json_events.is_json(head) and not lone_programs.hlo_proto_in(head)
    if not is_plain or not is_native():
        return None
    from xprof_frames.formats.scanning.scanner import scan_file

    space = scan_file(file, limits)
    return _checked(space, limits) if space and space.planes["name"].str.starts_with("/").any() else None


def load_together(files: Sequence[memoryview], limits: Limits) -> Sequence[Space | None]:
    """What `load` gives for each of some plain and flawless files, at less cost; None for the others."""
    if (
        len(files) > 1
        and is_native()
        and all(bytes(each[:1]) == b"\n" for each in files)
        and not any(map(lone_programs.hlo_proto_in, files))
    ):
        from xprof_frames.formats.scanning.scanner import scan_together

        if spaces := scan_together(files, limits):
            pairs = zip(files, spaces, strict=True)
            return [
                None if damage.is_other_protobuf(data, each) else repairs.repaired(each)
                for data, each in pairs
            ]
    return [None] * len(files)


def _load_message(data: memoryview, limits: Limits, losses: list[str] | None) -> Space:
    try:
        return reader()(data, limits)
    except MalformedError:
        repair = damage.Repair(data)
        if losses is None or "salvage" not in repair.cause:
            raise BadDataError(repair.cause) from None
        losses.append(repair.cause)
        return reader()(memoryview(repair.saved), limits)


def _load_records(data: memoryview, limits: Limits, losses: list[str] | None) -> Space:
    parts: list[Space] = []
    try:
        for record in riegeli.records(data, limits, losses):
            if len(record):
                parts.append(repairs.repaired(_load_message(record, limits, losses)))
    except BadDataError as error:
        if losses is None or not parts:
            raise
        losses.append(str(error))
    if not parts:
        raise BadDataError(losses[0] if losses else "is a Riegeli file with no records")
    space = reshape.concatenate(parts)
    check_stat_names([*space.plane_stats, *space.metadata_stats, *space.event_stats], limits)
    return reshape.merge_planes_by_name(repairs.with_distinct_planes(space))


def _checked(space: Space, limits: Limits) -> Space:
    check_counts(limits, events=len(space.events), lines=space.lines.height)
    check_names(space, limits)
    return repairs.repaired(space)
