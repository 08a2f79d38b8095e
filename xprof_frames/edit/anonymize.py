"""Scrubbing host names and source paths from a profile and from its programs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from xprof_frames.errors import expect, warn
from xprof_frames.files.naming import UNNAMED_HOST
from xprof_frames.formats.space import Stats
from xprof_frames.hlo.module import is_hlo_proto
from xprof_frames.model.history import machine_names
from xprof_frames.model.host import Host
from xprof_frames.model.shard import Shard
from xprof_frames.proto.hlo_pb2 import HloProto

# A prefix starts a path, also in `file:///a` and `-I/a`. A host name stands alone: "vm" is not in "vmem".
_PATH_START = r"(?:(?<![\w./-])|(?<=://)|(?<=-[A-Z]))"
_NAME_START, _NAME_END = r"(?<![\w-])", r"(?![\w-])"
_PLANE_KIND = r"^/(?:host|device):\w+"  # stays, even for a host that is called "CPU"


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"


class _Scrubber:
    def __init__(self, hostnames: Mapping[str, str], prefixes: Mapping[str, str]) -> None:
        self.prefixes = [old for old in prefixes if old]
        self.secrets = [*self.prefixes, *(old for old, new in hostnames.items() if old != new)]
        self.replacements = {"path": prefixes, "host": hostnames}
        self.pattern = re.compile(
            f"{_PLANE_KIND}|{_PATH_START}(?P<path>{_any_of(prefixes)})"
            f"|{_NAME_START}(?P<host>{_any_of(hostnames)}){_NAME_END}"
        )
        self.leftovers = 0  # how many texts and programs still hold a prefix
        self._done: dict[int, pl.Series] = {}  # scrubbed pools of values, by the id of the original

    def _replacement(self, match: re.Match[str]) -> str:
        return self.replacements[match.lastgroup][match[0]] if match.lastgroup else match[0]

    def _count_leftovers(self, data: bytes) -> None:
        self.leftovers += any(len(prefix) > 3 and prefix.encode() in data for prefix in self.prefixes)

    def texts(self, texts: pl.Series) -> pl.Series:
        """The texts with host names and prefixes replaced in one pass, so that nothing is replaced twice."""
        suspects = self.secrets and texts.filter(texts.str.contains_any(self.secrets)).unique().to_list()
        if not suspects:
            return texts
        for text in suspects:
            self._count_leftovers(self.pattern.sub("\0", text).encode())
        return texts.replace(suspects, [self.pattern.sub(self._replacement, text) for text in suspects])

    def strings(self, strings: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.texts(pl.Series(list(strings), dtype=pl.String)))

    def blob(self, data: bytes | None) -> bytes | None:
        """An HLO proto is rewritten. Other bytes are emptied if they hold a host name or a prefix."""
        if data is None or not any(secret.encode() in data for secret in self.secrets):
            return data
        if not is_hlo_proto(data):
            has_name = any(
                re.search(rb"(?<![A-Za-z])" + re.escape(secret.encode()) + rb"(?![a-z])", data)
                for secret in self.secrets
            )
            return b"" if has_name or any(prefix.encode() in data for prefix in self.prefixes) else data
        proto = HloProto.FromString(data)
        files = proto.hlo_module.stack_frame_index.file_names
        files[:] = self.strings(files)
        inline: list[Any] = [
            each.metadata
            for part in proto.hlo_module.computations
            for each in part.instructions
            if each.metadata.source_file
        ]
        for metadata, file in zip(inline, self.strings([each.source_file for each in inline]), strict=True):
            metadata.source_file = file
        result = proto.SerializeToString()
        self._count_leftovers(result)
        return result

    def blobs(self, blobs: pl.Series) -> pl.Series:
        return pl.Series(blobs.name, list(map(self.blob, blobs)), pl.Binary) if blobs.count() else blobs

    def stats(self, stats: Stats) -> Stats:
        for stat in stats.values():  # many stats share a pool
            for pool, scrub in ((stat.texts, self.texts), (stat.blobs, self.blobs)):
                if id(pool) not in self._done:
                    self._done[id(pool)] = scrub(pool)
        return {
            name: replace(stat, texts=self._done[id(stat.texts)], blobs=self._done[id(stat.blobs)])
            for name, stat in stats.items()
        }

    def names(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(
            self.texts(frame[name]) for name in ("name", "display_name") if name in frame.columns
        )


def anonymize(hosts: Sequence[Host], known_names: Iterable[str], prefixes: Mapping[str, str]) -> list[Host]:
    """The hosts of one run as `host0`, `host1` and so on. Other known hosts take the next numbers."""
    for prefix in (*prefixes, *prefixes.values()):
        expect("a source prefix", prefix, str, "text")
    aliases = {host: f"host{number}" for number, host in enumerate(hosts)}
    recorded = {name: aliases[host] for host in hosts for name in machine_names(host)}
    others = sorted(set(known_names) - set(recorded))
    recorded |= {name: f"host{number}" for number, name in enumerate(others, len(hosts))}
    recorded.pop(UNNAMED_HOST, None)
    result = []
    for host in hosts:
        space, scrubber = Shard.of(host).space, _Scrubber(recorded, prefixes)
        plane_stats, metadata_stats, event_stats = map(
            scrubber.stats, (space.plane_stats, space.metadata_stats, space.event_stats)
        )
        scrubbed = replace(
            space,
            planes=scrubber.names(space.planes),
            lines=scrubber.names(space.lines),
            metadata=scrubber.names(space.metadata).with_columns(scrubber.blobs(space.metadata["payload"])),
            declared_stats=space.declared_stats.with_columns(
                scrubber.texts(space.declared_stats["description"])
            ),
            plane_stats=plane_stats,
            metadata_stats=metadata_stats,
            event_stats=event_stats,
            hostnames=(aliases[host],),
            errors=scrubber.strings(space.errors),
            warnings=scrubber.strings(space.warnings),
        )
        if scrubber.leftovers:
            warn(
                f"{scrubber.leftovers} texts or programs of {host.name} still hold a source prefix, within a "
                "longer path or in a field that cannot be rewritten"
            )
        result.append(host.edited(scrubbed, name=aliases[host], file=None))
    return result
