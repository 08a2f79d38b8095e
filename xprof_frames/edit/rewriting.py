"""Rewriting every text of a profile, in its programs too. What is encoded, and so cannot be, is removed."""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from xprof_frames.formats.space import Space, Stats
from xprof_frames.hlo.syntax.module import is_hlo_proto
from xprof_frames.proto.hlo_pb2 import HloProto

# Mosaic keeps a kernel as base64, and Triton as a string with escaped bytes. Both hold its source locations.
_BASE64 = re.compile(r"(?<![\w+/])[A-Za-z0-9+/]{100,}={0,2}(?![\w+/])")
_ESCAPED_BYTES = re.compile(r'(?<== ")(?=(?:[^"\\]*\\[0-9A-F]{2}){3})(?:[^"\\]|\\.)*+')
_PACKED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda", b"ML\xefR")
_KEPT_FIELDS = ("literal", "shape", "buffer_assignment", "schedule")  # numbers, or names of instructions


def _without_kernels(text: str) -> str:
    def unless_packed(run: re.Match[str]) -> str:
        decoded = base64.b64decode(run[0].rstrip("=")[: len(run[0].rstrip("=")) // 4 * 4])
        return "" if decoded.startswith(_PACKED) or re.search(rb"/\w+/\w", decoded) else run[0]

    return _BASE64.sub(unless_packed, _ESCAPED_BYTES.sub("", text)) if len(text) > 40 else text


@dataclass
class Rewriter:
    """Applies `change` to each text. Only texts that hold a slash or one of the `words` can change."""

    change: Callable[[str], str]
    words: Sequence[str] = ()
    _pools: dict[int, pl.Series] = field(default_factory=dict)  # by the id of the original
    _texts: dict[str, str] = field(default_factory=dict)
    _blobs: dict[bytes, bytes] = field(default_factory=dict)

    def text(self, text: str) -> str:
        if text not in self._texts:
            self._texts[text] = self.change(_without_kernels(text))
        return self._texts[text]

    def _op_name(self, name: str) -> str:
        """Older JAX starts an op's scopes with a slash, which makes no path."""
        return "/" + self.text(name[1:]) if name.startswith("/") else self.text(name)

    def _column(self, texts: pl.Series) -> pl.Series:
        suspects = texts.filter(texts.str.contains_any(["/", "\\", "TUzvU", *self.words])).unique().to_list()
        return texts.replace(suspects, list(map(self.text, suspects))) if suspects else texts

    def _is_telling(self, data: bytes) -> bool:
        """Whether bytes that cannot be rewritten may hold a path or one of the words."""
        runs = (run.decode() for run in re.findall(rb"[ -~]{2,}", data))
        # The byte before a string is its length, which may look like a letter.
        return data.startswith(_PACKED) or any(
            self.change(run[n:]) != run[n:] for run in runs for n in (0, 1)
        )

    def _config(self, data: bytes) -> bytes:
        try:
            return self.text(data.decode()).encode()
        except UnicodeDecodeError:
            return b""

    def _message(self, message: Any) -> None:
        unknown = UnknownFieldSet(message)
        if any(
            isinstance(data := unknown[n].data, bytes) and self._is_telling(data) for n in range(len(unknown))
        ):
            known = {each.name: getattr(message, each.name) for each, _ in message.ListFields()}
            message.CopyFrom(type(message)(**known))
        for declared, value in message.ListFields():
            name, is_map = declared.name, hasattr(value, "items")
            if name in _KEPT_FIELDS or (
                name in ("name", "opcode") and message.DESCRIPTOR.name != "HloModuleProto"
            ):
                continue
            if is_map:
                value.update({key: self.text(each) for key, each in value.items() if isinstance(each, str)})
            elif declared.message_type:
                for each in [value] if isinstance(value, Message) else value:
                    self._message(each)
            elif declared.type in (declared.TYPE_STRING, declared.TYPE_BYTES):
                as_text = self._op_name if name == "op_name" else self.text
                rewrite: Any = self._config if declared.type == declared.TYPE_BYTES else as_text
                if isinstance(value, str | bytes):
                    setattr(message, name, rewrite(value))
                else:
                    value[:] = list(map(rewrite, value))

    def _blob(self, data: bytes | None) -> bytes | None:
        if data and data not in self._blobs:
            if is_hlo_proto(data):
                self._message(proto := HloProto.FromString(data))
                self._blobs[data] = proto.SerializeToString()
            else:
                self._blobs[data] = b"" if self._is_telling(data) else data
        return data and self._blobs[data]

    def _binary_column(self, blobs: pl.Series) -> pl.Series:
        return pl.Series(blobs.name, list(map(self._blob, blobs)), pl.Binary) if blobs.count() else blobs

    def _stats(self, stats: Stats) -> Stats:
        for stat in stats.values():  # many stats share a pool
            for pool, rewrite in ((stat.texts, self._column), (stat.blobs, self._binary_column)):
                if id(pool) not in self._pools:
                    self._pools[id(pool)] = rewrite(pool)
        return {
            self.text(name): replace(
                stat, texts=self._pools[id(stat.texts)], blobs=self._pools[id(stat.blobs)]
            )
            for name, stat in stats.items()
        }

    def _frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(
            *map(self._column, frame.select(pl.col(pl.String))),
            *map(self._binary_column, frame.select(pl.col(pl.Binary))),
        )

    def space(self, space: Space) -> Space:
        self._pools.clear()
        return replace(
            space,
            planes=self._frame(space.planes),
            lines=self._frame(space.lines),
            metadata=self._frame(space.metadata),
            declared_stats=self._frame(space.declared_stats),
            plane_stats=self._stats(space.plane_stats),
            metadata_stats=self._stats(space.metadata_stats),
            event_stats=self._stats(space.event_stats),
            errors=tuple(map(self.text, space.errors)),
            warnings=tuple(map(self.text, space.warnings)),
            problems=tuple(replace(each, message=self.text(each.message)) for each in space.problems),
        )
