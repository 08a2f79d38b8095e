"""Giving each program one id on all hosts, before those merge."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.core import carried, layout
from xprof_frames.core.carried import Program
from xprof_frames.core.host import Host
from xprof_frames.core.names import module_name, module_program_id
from xprof_frames.core.shard import Shard
from xprof_frames.formats.space import Kind, Stats
from xprof_frames.hlo import programs
from xprof_frames.tables.host import module_runs


def _used(shard: Shard) -> dict[int, Program]:
    """The programs that a host carries, and those that it only names."""
    ran = module_runs.module_runs(shard).select("program_id", "module").drop_nulls("program_id").unique()
    named = {number: Program(number, name, None) for number, name in ran.sort(pl.all()).rows()}
    return named | {program.id: program for program in programs.programs(shard).values()}


def _is_same(one: Program, other: Program) -> bool:
    if one.data and other.data:
        return one.data == other.data or one.fingerprint == other.fingerprint
    return one.id == other.id and (not one.name or not other.name or one.name == other.name)


def with_shared_ids(hosts: Sequence[Host]) -> list[Host]:
    """The hosts, with one id for each program, and one program for each id."""
    used = list(map(_used, map(Shard.of, hosts)))
    taken = {number for each in used for number in each}
    free = (number for number in range(1, 2**63) if number not in taken)
    known: dict[int, Program] = {}  # by the new id
    result = []
    for host, own in zip(hosts, used, strict=True):
        ids: dict[int, int] = {}
        for old, program in sorted(own.items()):
            alike = [
                new for new, other in known.items() if new not in ids.values() and _is_same(program, other)
            ]
            ids[old] = old if old in alike else alike[0] if alike else next(free) if old in known else old
            if program.data or ids[old] not in known:
                known[ids[old]] = program
        changes = {old: new for old, new in ids.items() if old != new}
        result.append(_renumbered(Shard.of(host), changes) if changes else host)
    return result


def _renumbered(shard: Shard, changes: dict[int, int]) -> Host:
    space = shard.space
    old, new = (pl.Series(list(ids), dtype=pl.UInt64) for ids in (changes, changes.values()))

    def with_new_ids(stats: Stats) -> Stats:
        if not (stat := stats.get("program_id")):
            return stats
        is_number = np.isin(stat.kinds, [Kind.INT64, Kind.UINT64])
        bits = np.where(is_number, pl.Series(stat.bits).replace(old, new).to_numpy(), stat.bits)
        return {**stats, "program_id": replace(stat, bits=bits)}

    is_declared, is_module = np.zeros((2, space.metadata.height), bool)
    is_declared[carried.entry_rows(shard)] = True
    modules = space.rows_of(layout.lines_where(shard, pl.col("line_kind") == "modules"))
    is_module[space.events.metadata[modules]] = True
    name = pl.col("name")
    own_id = pl.when(pl.Series(is_declared)).then(pl.col("id").reinterpret(signed=False))
    number = pl.coalesce(module_program_id(name), own_id).replace_strict(old, new, default=None)
    renamed = pl.format("{}({})", module_name(name).fill_null(""), number)
    entries = space.metadata.with_columns(
        name=pl.coalesce(pl.when(pl.Series(is_declared | is_module)).then(renamed), name)
    )
    return shard.host.edited(
        replace(
            space,
            metadata=entries,
            metadata_stats=with_new_ids(space.metadata_stats),
            event_stats=with_new_ids(space.event_stats),
        )
    )
