"""Why some bytes are not a profile, and what can be saved of them."""

import re
from dataclasses import dataclass, field
from typing import Any

from xprof_frames.formats import wire
from xprof_frames.formats.plain_reader import PROTOBUF_MAX_BYTES
from xprof_frames.formats.space import Space

EMPTY_FILE = "is empty (0 bytes); a capture past 2 GB ends so: trace less, or write .xplane.riegeli"
UNFINISHED = b"An export into this folder has not finished.\n"
_OTHER_FORMATS = {
    UNFINISHED: "marks an export that did not finish, so hosts are missing; export again",
    b"version https://git-lfs": "is a Git LFS pointer, not the profile; run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive; give it as a path that ends in .zip",
    b"HloModule ": "is HLO text; add --xla_dump_hlo_as_proto to XLA_FLAGS, and read the *.hlo.pb file",
    b"PAR1": "is a Parquet file; open a store by its folder, with scan()",
}


def other_format(data: memoryview) -> str | None:
    """The cause, if the first bytes show that this is no XSpace."""
    if not len(data):
        return EMPTY_FILE
    head = bytes(data[:64])
    return next((cause for magic, cause in _OTHER_FORMATS.items() if head.startswith(magic)), None)


def is_other_protobuf(data: memoryview, space: Space) -> bool:
    """Whether another message parsed as an XSpace by luck: it has no telling names, and has stray fields."""
    names = space.planes["name"]
    is_first_event_named = space.metadata["name"][space.events.metadata[:1]].count()
    if is_first_event_named or names.str.starts_with("/").any():
        return False
    for top in wire.fields(data, 0, len(data)):
        if top.number > 4 or top.wire_type != wire.BYTES:
            return True
        for part in wire.fields(data, top.body, top.end) if top.number == 1 else ():
            if part.number > 6 or part.wire_type != (wire.VARINT if part.number == 1 else wire.BYTES):
                return True
    return not len(names)


@dataclass
class Repair:
    """Walks malformed bytes, and keeps every plane, line, event and entry that decodes."""

    data: memoryview
    first_bad_byte: int | None = None
    is_cut_off: bool = False
    saved: bytes = field(init=False)

    def __post_init__(self) -> None:
        from xprof_frames.proto.xplane_pb2 import XSpace

        self.saved = self._save(XSpace, 0, len(self.data))

    @property
    def cause(self) -> str:
        head = bytes(self.data[:65536])
        if head.count("\ufffd".encode()) > 3 and b"\xc0" not in head and b"\x80\x80" not in head:
            return "was saved as text, which replaced its bytes for good; copy the original again as binary"
        has_signs_of_planes = re.search(rb"/host:|/device:|Task Env|\x1a", head)  # \x1a starts a line
        if not head.startswith(b"\n") or not (self.is_cut_off or has_signs_of_planes):
            return f"is not an XSpace profile (malformed at byte {self.first_bad_byte or 0:,})"
        advice = "on_error='salvage' or --on-error salvage reads what is left"
        if self.is_cut_off:
            place = f"at byte {len(self.data):,}, in a field from byte {self.first_bad_byte:,}"
            return f"is cut off {place}; {advice}"
        return f"is corrupt at byte {self.first_bad_byte or 0:,}; {advice}"

    def _note(self, offset: int, is_cut_off: bool) -> None:
        if self.first_bad_byte is None:
            self.first_bad_byte, self.is_cut_off = offset, is_cut_off

    def _decodes(self, message: Any, part: wire.Field) -> bool:
        from google.protobuf.message import DecodeError

        try:
            return part.end - part.start <= PROTOBUF_MAX_BYTES and bool(
                message().MergeFromString(bytes(self.data[part.start : part.end]))
            )
        except DecodeError:
            return False

    def _save(self, message: Any, start: int, claimed_end: int) -> bytes:
        """The fields of one message that decode. Of a bad plane or line, the parts that do."""
        from xprof_frames.proto.xplane_pb2 import XLine, XPlane, XSpace

        end = min(claimed_end, len(self.data))
        runs_past_file = claimed_end > end or message is XSpace
        # The messages that can be opened up to save some of their parts, and the field that holds those.
        parts: dict[Any, tuple[int, Any]] = {XSpace: (1, XPlane), XPlane: (3, XLine)}
        inner_number, inner = parts.get(message, (None, None))
        saved: list[bytes | memoryview] = []
        try:
            for part in wire.fields(self.data, start, end):
                if part.end <= end and self._decodes(message, part):
                    saved.append(self.data[part.start : part.end])
                elif (part.number, part.wire_type) == (inner_number, wire.BYTES):
                    body = self._save(inner, part.body, part.end if runs_past_file else min(part.end, end))
                    saved += [wire.header(part.number, len(body)), body]
                    if part.end > end:
                        self._note(part.start, runs_past_file)
                else:
                    self._note(part.start, runs_past_file and part.end > end)
        except wire.FramingError as error:
            self._note(error.offset, runs_past_file and error.is_cut_off)
        return b"".join(saved)
