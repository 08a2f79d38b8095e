"""An HLO proto with no trace around it, as an XSpace that holds only that program."""

import re

from xprof_frames.formats import wire
from xprof_frames.support.errors import BadDataError

_MODULE = 1  # the field of an HloProto


def _is_module_at(data: memoryview, start: int) -> bool:
    """Whether a module starts here: its field 1 is its name, and that of an XSpace or plane is never text."""
    try:
        name = next(wire.fields(data, start, len(data)), None)
    except wire.FramingError:
        return False
    if not name or (name.number, name.wire_type) != (1, wire.BYTES):
        return False
    is_text = re.fullmatch(rb"[^\0-\x1f]+", data[name.body : name.end])
    return bool(is_text) and bytes(data[name.end : name.end + 1]) in (b"\x12", b"\x1a")


def hlo_proto_in(data: memoryview) -> bytes | None:
    """The HloProto, if the data starts as one does, or as a bare HloModuleProto."""
    if _is_module_at(data, 0):
        return wire.header(_MODULE, len(data)) + data
    size = re.match(rb"\n[\x80-\xff]{0,9}[\0-\x7f]", data)
    return bytes(data) if size and _is_module_at(data, size.end()) else None


def program_id(file_stem: str, module_id: int) -> int:
    """The id in the name of a file that is named as XProf does it, `jit_f(12)`, or else the module's own."""
    in_name = re.search(r"[^ ]\((\d+)\)$", file_stem)  # A browser's copy, `jit_f (1)`, has a space.
    return (int(in_name[1]) if in_name else module_id) % 2**64


def as_signed(unsigned: int) -> int:
    """The same 64 bits. A program's id is unsigned, and that of its metadata entry is signed."""
    return unsigned - (unsigned >> 63 << 64)


def as_xspace(proto: bytes, file_stem: str | None) -> memoryview:
    from google.protobuf.message import DecodeError

    from xprof_frames.proto.hlo_pb2 import HloProto
    from xprof_frames.proto.xplane_pb2 import XSpace

    try:
        module = HloProto.FromString(proto).hlo_module
    except DecodeError:
        raise BadDataError("starts as an HLO proto, but is cut off or corrupt") from None
    if not any(computation.instructions for computation in module.computations):
        raise BadDataError("is a protobuf message, but not an XSpace profile or an HLO proto")
    number = program_id(file_stem or "", module.id)
    space = XSpace()
    plane = space.planes.add(name="/host:metadata")
    plane.stat_metadata[1].id, plane.stat_metadata[1].name = 1, "Hlo Proto"
    entry_id = as_signed(number)
    entry = plane.event_metadata[entry_id]
    entry.id, entry.name = entry_id, f"{module.name}({number})"
    entry.stats.add(metadata_id=1, bytes_value=proto)
    return memoryview(space.SerializeToString())
