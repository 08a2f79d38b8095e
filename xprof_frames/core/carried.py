"""The compiled programs that hosts carry, and one id for each throughout a run.

CPUs and GPUs count their programs, so the hosts of a job give one program different ids, and one id to
different programs. A program goes by its id on the first host that carries it.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from xprof_frames.core import layout, stat_columns
from xprof_frames.core.cache import figures
from xprof_frames.core.names import module_name, module_program_id
from xprof_frames.core.shard import Shard, across_run, remembered
from xprof_frames.support.arrays import Array

HLO_STATS = ("Hlo Proto", "HLO Proto")
_RENAMED = pl.Schema({"run": pl.String, "host": pl.String, "own_id": pl.UInt64, "run_id": pl.UInt64})


@dataclass(frozen=True, eq=False)
class Program:
    """A program as a host carries it. `data` is its serialized HloProto, if that was recorded."""

    id: int
    name: str | None
    data: bytes | None

    @cached_property
    def digest(self) -> bytes:
        return hashlib.blake2b(self.data or b"", digest_size=16).digest()

    @cached_property
    def fingerprint(self) -> int:
        """A hash of its names, opcodes and shapes. Its ids and paths differ between processes."""
        from google.protobuf.message import DecodeError

        from xprof_frames.proto.hlo_pb2 import HloProto

        try:
            module = HloProto.FromString(self.data or b"").hlo_module
        except DecodeError:
            module = HloProto().hlo_module
        instructions = (each for part in module.computations for each in part.instructions[:])
        outline = [
            f"{each.name} {each.opcode}".encode() + each.shape.SerializeToString() for each in instructions
        ]
        content = (
            [module.name.encode(), *outline] if outline else [self.data or f"{self.name} {self.id}".encode()]
        )
        return int.from_bytes(hashlib.blake2b(b"\0".join(content), digest_size=7).digest())


def entry_rows(shard: Shard) -> Array:
    """The rows of the metadata entries that stand for programs."""
    names = shard.space.planes["name"].to_list()
    on_plane = np.array([(name or "").startswith(layout.METADATA_PLANE) for name in names], bool)
    return np.flatnonzero(on_plane[shard.space.metadata["plane"].to_numpy()])


def identify(shard: Shard, rows: Array) -> pl.DataFrame:
    """`host_key`, `program_id` and `module` of metadata entries. The name is more reliable than the id."""
    entries, name = shard.space.metadata[rows], pl.col("name")
    return entries.select(
        host_key=shard.space.host_of_planes[entries["plane"].to_numpy()],
        program_id=module_program_id(name).fill_null(pl.col("id").reinterpret(signed=False)),
        module=module_name(name),
    )


@remembered
def by_own_id(shard: Shard) -> dict[tuple[int, int], Program]:
    """The programs of a shard's hosts, by `host_key` and the id that they have there."""
    rows, carried = entry_rows(shard), dict[tuple[int, int], Program]()
    protos = (stat_columns.column(shard.space.metadata_stats, name, rows, pl.Binary) for name in HLO_STATS)
    for (host, number, name), *data in zip(identify(shard, rows).rows(), *protos, strict=True):
        if (host, number) not in carried or not carried[host, number].data:
            carried[host, number] = Program(number, name, next(filter(None, data), None))
    return carried


@figures(program_ids=pl.List(pl.UInt64), program_fingerprints=pl.List(pl.UInt64))
def _counted_programs(shard: Shard) -> pl.DataFrame:
    """The programs of the hosts that count them. A TPU's ids are hashes, and agree between hosts."""
    hashing = set(layout.planes(shard).filter(pl.col("device").str.starts_with("TPU"))["host_key"])
    programs = sorted(by_own_id(shard).items())
    rows = [(host, number, each.fingerprint) for (host, number), each in programs if host not in hashing]
    schema = {"host_key": pl.UInt32, "program_ids": pl.UInt64, "program_fingerprints": pl.UInt64}
    return pl.DataFrame(rows, schema, orient="row").group_by("host_key").all()


@across_run
def _renamed(shards: Iterable[Shard]) -> pl.DataFrame:
    """The programs whose `run_id` is not their `own_id`. One whose id is taken goes by its fingerprint."""
    ids: dict[tuple[str, int, int], int] = {}  # by run, fingerprint, and how many alike its host has before
    taken, rows = set[tuple[str, int]](), []
    for hosts in (_counted_programs(shard).drop_nulls() for shard in shards if shard.has_peers):
        for run, host, own_ids, prints in hosts.drop("host_key").rows():
            alike = Counter[int]()
            for own_id, fingerprint in zip(own_ids, prints, strict=True):
                key = run, fingerprint, alike[fingerprint]
                if key not in ids:
                    ids[key] = fingerprint + alike[fingerprint] if (run, own_id) in taken else own_id
                    taken.add((run, ids[key]))
                alike[fingerprint] += 1
                if ids[key] != own_id:
                    rows.append((run, host, own_id, ids[key]))
    return pl.DataFrame(rows, _RENAMED, orient="row")


@remembered
def run_ids(shard: Shard) -> dict[tuple[int, int], int]:
    """By `host_key` and a program's own id, its id in the run, where that differs."""
    if (renamed := _renamed(shard)).is_empty():
        return {}
    rows = renamed.join(shard.names, on=["run", "host"]).select("host_key", "own_id", "run_id").rows()
    return {(host, own_id): run_id for host, own_id, run_id in rows}


def with_ids(frame: pl.DataFrame, ids: dict[tuple[int, int], int]) -> pl.DataFrame:
    """The frame with a new `program_id` where `ids` has one for its `host_key` and its present one."""
    if not ids:
        return frame
    schema = pl.Schema({"host_key": frame.schema["host_key"], "program_id": pl.UInt64(), "new": pl.UInt64()})
    changes = pl.DataFrame([(*key, new) for key, new in ids.items()], schema, orient="row")
    joined = frame.join(changes, on=["host_key", "program_id"], how="left", maintain_order="left")
    return joined.with_columns(program_id=pl.coalesce("new", "program_id")).drop("new")
