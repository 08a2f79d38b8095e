"""The tables `hlo` and `hlo_edges`: the instructions of each run's programs, and their operands."""

from collections.abc import Iterator, Mapping

import polars as pl

from xprof_frames.core import lazy
from xprof_frames.core.running.runner import PerShard, distinct, run
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.hlo import edges, instructions, programs
from xprof_frames.tables.ops import totals

_PART_INSTRUCTIONS = 20_000  # small programs are described together, since a frame has a fixed cost


def _executed(shard: Shard) -> pl.DataFrame:
    return totals.totals(shard, "device", ["program_id", "name"]).select("run", "program_id", "name").unique()


def _instructions(shards: Shards, is_limited: bool) -> Iterator[lazy.Part]:
    executed = run(shards, PerShard(_executed, fold=distinct)).drop_nulls()
    per_program = executed.group_by("run", "program_id").agg("name")
    ran = {(run_name, program_id): names for run_name, program_id, names in per_program.rows()}
    return (lazy.part_of(instructions.frame_of(batch)) for batch in _batches(shards, ran))


def _edges(shards: Shards, is_limited: bool) -> Iterator[lazy.Part]:
    return (lazy.part_of(edges.frame_of(batch)) for batch in _batches(shards, {}))


def _batches(shards: Shards, ran: Mapping[tuple[str, int], list[str]]) -> Iterator[list[instructions.Listed]]:
    """Each distinct program of each run, in batches. `ran` has the names of the ops that each executed."""
    seen, waiting, count = set(), [], 0
    for shard in shards:
        for (host_key, program_id), program in sorted(programs.programs(shard).items()):
            host = shard.hosts[host_key]
            identity = host.run, program_id, program.digest
            if identity in seen:
                continue
            model = programs.model(shard, host_key, program_id)
            if not model:
                continue
            seen.add(identity)
            executed = ran.get((host.run, program_id), [])
            waiting.append(instructions.Listed(host.run, host.name, program_id, model, executed))
            count += len(model.module.by_name)
            if count >= _PART_INSTRUCTIONS:
                yield waiting
                waiting, count = [], 0
    if waiting:
        yield waiting


def table(shards: Shards) -> pl.LazyFrame:
    return lazy.scan(shards, instructions.HLO.schema, _instructions, "run")


def edge_table(shards: Shards) -> pl.LazyFrame:
    return lazy.scan(shards, edges.HLO_EDGES.schema, _edges, "run")
