"""Scrubbing host names and source paths from a profile and from its programs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from xprof_frames.errors import warn
from xprof_frames.hlo.module import is_hlo_proto
from xprof_frames.io.space import Stats
from xprof_frames.proto.hlo_pb2 import HloProto
from xprof_frames.tables.host import Host


def _longest_first(pairs: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted(pairs.items(), key=lambda pair: -len(pair[0]))


class _Scrubber:
    def __init__(self, hostnames: Mapping[str, str], prefixes: Mapping[str, str]) -> None:
        self.secrets = [old.encode() for old in (*prefixes, *hostnames) if old]
        # A prefix starts a path, and a host name stands alone: "vm" is not in "vmem".
        self.rules = [
            (rf"(^|[^\w./-]){pl.escape_regex(old)}()", new) for old, new in _longest_first(prefixes) if old
        ]
        self.rules += [
            (rf"(^|[^\w-]){pl.escape_regex(old)}($|[^\w-])", new)
            for old, new in _longest_first(hostnames)
            if old
        ]
        self.prefixes = [old.encode() for old in prefixes if old]
        self.leftovers = 0
        self._done: dict[int, pl.Series] = {}

    def texts(self, texts: pl.Series) -> pl.Series:
        for pattern, new in self.rules:
            texts = texts.str.replace_all(pattern, "${1}" + new.replace("$", "$$") + "${2}")
        return texts

    def strings(self, strings: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.texts(pl.Series(list(strings), dtype=pl.String)))

    def blob(self, data: bytes | None) -> bytes | None:
        """An HLO proto is rewritten. Other bytes cannot be, and are emptied if they tell."""
        if data is None or not any(secret in data for secret in self.secrets):
            return data
        if not is_hlo_proto(data):
            tells = any(
                re.search(rb"(?<![A-Za-z])" + re.escape(secret) + rb"(?![a-z])", data)
                for secret in self.secrets
            )
            return b"" if tells or any(prefix in data for prefix in self.prefixes) else data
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
        self.leftovers += any(len(prefix) > 3 and prefix in result for prefix in self.prefixes)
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


def anonymize(hosts: Sequence[Host], prefixes: Mapping[str, str]) -> list[Host]:
    """The hosts of one run as `host0`, `host1` and so on, with source path prefixes replaced."""
    aliases = {host: f"host{number}" for number, host in enumerate(hosts)}
    recorded = {
        name: aliases[host]
        for host in hosts
        for full in host.space.hostnames
        for name in (full, full.rsplit(":", 1)[0])
    }
    result = []
    for host in hosts:
        space, scrubber = host.space, _Scrubber(recorded, prefixes)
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
                f"{scrubber.leftovers} HLO programs of {host.name} still hold a source prefix, in "
                "fields that cannot be rewritten"
            )
        result.append(host.edited(scrubbed, name=aliases[host]))
    return result
