"""The compiled programs that hosts carry, each parsed on first use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import polars as pl

from xprof_frames.core import carried
from xprof_frames.core.carried import Program
from xprof_frames.core.host import Host
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.formats.space import Problem
from xprof_frames.support.errors import BadDataError

if TYPE_CHECKING:
    from xprof_frames.hlo import buffers
    from xprof_frames.hlo.costs import CostModel
    from xprof_frames.hlo.syntax.fusions import Fusions

_Result = TypeVar("_Result")
_MOST_PARSED = 256  # results that are kept for a store, whose programs need not all fit in memory


@remembered
def programs(shard: Shard) -> dict[tuple[int, int], Program]:
    """The programs of a shard's hosts, by `host_key` and their id in the run."""
    ids = carried.run_ids(shard)
    return {
        (key[0], ids.get(key, each.id)): replace(each, id=ids[key]) if key in ids else each
        for key, each in carried.by_own_id(shard).items()
    }


def once(host: Host, key: object, derive: Callable[[], _Result]) -> _Result:
    """What `derive` gives, computed once per key for all the hosts of a Profile."""
    parsed = host.parsed_programs
    result: _Result | None = parsed.get(key)
    if result is None:
        result = derive()
        if len(parsed) >= _MOST_PARSED and host.stored:
            parsed.clear()
        parsed[key] = result
    return result


def _parse(host: Host, program: Program) -> CostModel | str:
    """The parsed program, or why there is none."""
    from xprof_frames.hlo.costs import CostModel
    from xprof_frames.hlo.syntax.module import Module

    def parsed() -> CostModel | str:
        try:
            return CostModel(Module(program.data, host.limits)) if program.data else "has no HLO proto"
        except BadDataError as error:
            return str(error)

    return once(host, program.digest, parsed)


def usage(
    host: Host, program: Program, detail: buffers.Detail = "peak", batch_scale: float = 1
) -> buffers.Usage | Problem:
    """What the program's buffer assignment says, or why it says nothing."""
    from xprof_frames.hlo import buffers

    def read() -> buffers.Usage | Problem:
        try:
            return buffers.usage(program.data or b"", detail, batch_scale)
        except buffers.NoAssignmentError as error:
            return Problem("info", "missing_buffers", str(error))
        except BadDataError as error:
            return Problem("warning", "bad_buffers", str(error))

    return once(host, (program.digest, detail, batch_scale), read)


def model(shard: Shard, host_key: int, program_id: int | None) -> CostModel | None:
    """The parsed program with its costs; None if it is missing or corrupt."""
    program = programs(shard).get((host_key, program_id)) if program_id is not None else None
    result = _parse(shard.hosts[host_key], program) if program else None
    return None if isinstance(result, str) else result


def meshes(shard: Shard, host_key: int, program_id: int | None) -> list[str]:
    """`collectives.meshes` of a program; none if it is missing or corrupt."""
    from xprof_frames.hlo import collectives
    from xprof_frames.hlo.syntax.module import parse_module_proto

    program = programs(shard).get((host_key, program_id)) if program_id is not None else None
    if not program or not (data := program.data):
        return []
    try:
        key = program.digest, "meshes"
        return once(shard.hosts[host_key], key, lambda: collectives.meshes(parse_module_proto(data)))
    except BadDataError:  # the diagnostics tell of it
        return []


def fusions(shard: Shard, host_key: int, program_id: int) -> Fusions | None:
    """The program's fusions; None if it is missing or corrupt."""
    from xprof_frames.hlo.syntax.fusions import Fusions

    if not (program := programs(shard).get((host_key, program_id))) or not (data := program.data):
        return None
    try:
        return once(shard.hosts[host_key], (program.digest, "fusions"), lambda: Fusions(data))
    except BadDataError:  # the diagnostics tell of it
        return None


def _buffer_problem(outcome: buffers.Usage | Problem) -> Problem | None:
    if isinstance(outcome, Problem):
        return replace(outcome, message=f"{outcome.message}, so `buffers` and `peak_memory` lack it")
    if untraced := sum(peak.untraced_bytes for peak in outcome.peaks):
        message = f"{untraced:,} bytes of temporaries have no heap trace, so they count as one block"
        return Problem("info", "untraced_buffers", message)
    return None


def problems(shard: Shard, ran: pl.DataFrame) -> list[list[Problem]]:
    """Per host, what is wrong with its programs and their buffers, and those of `ran` that have no proto."""
    outcome: list[list[Problem]] = [[] for _ in shard.hosts]
    carried = {key: program for key, program in programs(shard).items() if program.data}
    for (host, number), program in carried.items():
        if isinstance(cause := _parse(shard.hosts[host], program), str):
            message = f"{program.name}({number}): {cause}; its ops have no HLO columns"
            outcome[host].append(Problem("info", "bad_hlo", message))
        elif problem := _buffer_problem(usage(shard.hosts[host], program)):
            outcome[host].append(replace(problem, message=f"{program.name}({number}): {problem.message}"))
    missing = Counter(
        host for host, number in ran.select("host_key", "program_id").rows() if (host, number) not in carried
    )
    for host, count in missing.items():
        message = "programs ran without an HLO proto; with_hlo() supplies them"
        outcome[host].append(Problem("info", "missing_hlo", message, count))
    return outcome
