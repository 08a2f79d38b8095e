"""Which program an op on a CPU is of, where JAX loaded programs from its persistent cache.

Such an op keeps the id from the process that compiled it, while the metadata plane has new ids. The same
number may then mean another program. So a program must have the op's module name and instructions.
"""

import contextlib
import itertools
from collections import defaultdict
from typing import NamedTuple

import polars as pl

from xprof_frames.core import carried
from xprof_frames.core.carried import Program
from xprof_frames.core.shard import Shard
from xprof_frames.support.cutoffs import CLEARLY, LATENCY_PS
from xprof_frames.support.errors import BadDataError

_UNKNOWN = 1 << 32  # added to an id that is another program's


class _Candidate(NamedTuple):
    id: int
    fingerprint: int
    instructions: frozenset[str]
    size_bytes: int  # of its buffers
    is_cached: bool | None  # The cache drops the heap trace. None if it has no temporaries to trace.


class _Ran(NamedTuple):
    id: int
    instructions: frozenset[str]
    time_ps: int


def _candidate(program: Program) -> _Candidate:
    from google.protobuf.message import DecodeError

    from xprof_frames.proto.hlo_pb2 import BufferAssignmentProto, HloProto

    try:
        proto = HloProto.FromString(program.data or b"")
        buffers = BufferAssignmentProto.FromString(proto.buffer_assignment)
    except DecodeError:
        raise BadDataError("corrupt") from None
    names = frozenset(each.name for part in proto.hlo_module.computations for each in part.instructions[:])
    blocks = buffers.buffer_allocations
    has_temporaries = any(
        not (
            each.is_entry_computation_parameter
            or each.maybe_live_out
            or each.is_constant
            or each.is_thread_local
        )
        for each in blocks
    )
    is_cached = not buffers.heap_simulator_traces if has_temporaries else None
    return _Candidate(program.id, program.fingerprint, names, sum(each.size for each in blocks), is_cached)


def _by_size(ran: list[_Ran], candidates: list[_Candidate]) -> dict[int, int]:
    """Pairs of recorded and carried ids, where the slower of some namesakes is clearly the larger."""
    ran = sorted(ran, key=lambda each: each.time_ps)
    candidates = sorted(candidates, key=lambda each: each.size_bytes)
    is_clear = (
        len(ran) == len(candidates)
        and all(max(CLEARLY * a.time_ps, LATENCY_PS) <= b.time_ps for a, b in itertools.pairwise(ran))
        and all(CLEARLY * a.size_bytes <= b.size_bytes for a, b in itertools.pairwise(candidates))
    )
    return {one.id: other.id for one, other in zip(ran, candidates, strict=True)} if is_clear else {}


def _paired(ran: list[_Ran], namesakes: list[_Candidate], ids_hold: bool) -> dict[int, int]:
    """The carried id of each program of one name that ran, where that can be told."""
    pairs, fitting = {}, defaultdict[tuple[_Candidate, ...], list[_Ran]](list)
    for one in ran:
        fits = [each for each in namesakes if one.instructions <= each.instructions]
        if any(each.id == one.id and each.is_cached is False for each in fits):
            pairs[one.id] = one.id
        else:
            fitting[tuple(each for each in fits if each.is_cached is not False)].append(one)
    for candidates, members in fitting.items():
        ids = [each.id for each in candidates]
        if len({each.fingerprint for each in candidates}) == 1 and len(members) <= len(ids):
            pairs |= {one.id: one.id if one.id in ids else ids[0] for one in members}
        else:
            by_id = {one.id: one.id for one in members if ids_hold and one.id in ids}
            pairs |= _by_size(members, list(candidates)) or by_id
    return pairs


def carried_ids(shard: Shard, ops: pl.DataFrame) -> pl.DataFrame:
    """The `carried_id` of each `host_key`, `module` and `program_id`, given ops' `name` and `duration_ps`."""
    program = ["host_key", "module", "program_id"]
    shortest = ops.drop_nulls().group_by(*program, "name").agg(pl.col("duration_ps").min())
    ran = defaultdict[tuple[int, str], list[_Ran]](list)
    for host, module, number, names, time in (
        shortest.group_by(program).agg("name", pl.sum("duration_ps")).rows()
    ):
        ran[host, module].append(_Ran(number, frozenset(names), time))
    programs, namesakes = carried.by_own_id(shard), defaultdict[tuple[int, str | None], list[Program]](list)
    for (host, _), each in programs.items():
        namesakes[host, each.name] += [each] if each.data else []
    # An id that its host does not carry under that name shows that the cache was used.
    shaken = {
        host
        for (host, module), members in ran.items()
        if namesakes[host, module]
        and {each.id for each in members} - {each.id for each in namesakes[host, module]}
    }
    rows = []
    for (host, module), members in ran.items():
        own = namesakes[host, module]
        pairs = {each.id: each.id for each in own}
        if len(own) > 1 or (own and host in shaken):
            with contextlib.suppress(BadDataError):  # `diagnostics` reports a corrupt program
                candidates = list(map(_candidate, own))
                pairs = _paired(
                    members, candidates, host not in shaken and not any(each.is_cached for each in candidates)
                )
        for one in members:
            rows.append(
                (host, module, one.id, pairs.get(one.id, one.id + _UNKNOWN * ((host, one.id) in programs)))
            )
    return pl.DataFrame(rows, {**shortest.select(program).schema, "carried_id": pl.UInt64}, orient="row")
