"""The patterns in each program of a shard, as a row for each op that one takes in."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polars as pl

from xprof_frames.core import names
from xprof_frames.core.shard import Shard
from xprof_frames.hlo import programs
from xprof_frames.hlo.buffers import Usage
from xprof_frames.hlo.costs import CostModel
from xprof_frames.hlo.patterns import products, traffic
from xprof_frames.hlo.patterns.match import Match, Program
from xprof_frames.hlo.syntax import flow
from xprof_frames.hlo.syntax.module import Instruction, stack_frames

# An op belongs to the first pattern that takes it in.
_PATTERNS: list[Callable[[Program], Iterator[Match]]] = [
    products.one_hot_matmul,
    products.dense_ragged_dot,
    traffic.unfused_attention,
    traffic.slow_scatter,
    traffic.loop_copies,
    products.misaligned_matmul,
    traffic.large_intermediate,
    products.wide_matmul,
]
PATTERNS = {each.__name__: each for each in _PATTERNS}
ROWS = pl.Schema(
    {
        "run": pl.String,
        "program_id": pl.UInt64,
        **dict.fromkeys(["name", "pattern", "seen", "advice", "at_file"], pl.String),
        "at_line": pl.Int64,
        **dict.fromkeys(["keep", "efficiency"], pl.Float64),
        "freed_bytes": pl.Int64,
        **dict.fromkeys(["loop", "loop_file"], pl.String),
        "loop_line": pl.Int64,
        "weight": pl.Float64,  # with no trace, its part of the program's time on a nominal device
    }
)


def user_place(model: CostModel, instruction: Instruction) -> tuple[str | None, int | None]:
    """The user's own line for an instruction, or else for the op that holds it."""
    for each in (instruction, *reversed(flow.within(flow.outermost(instruction)))):
        metadata = each.proto.metadata
        frames = [
            frame[:2] for frame in stack_frames(model.module.proto.stack_frame_index, metadata.stack_frame_id)
        ]
        if (place := names.user_frame(frames or [(metadata.source_file, metadata.source_line)]))[0]:
            return place
    return None, None


def _rows(model: CostModel, usage: Usage | None, is_traced: bool) -> list[tuple[Any, ...]]:
    """The columns of `ROWS` from `name` on, for the ops that lie in a pattern or in a loop."""
    program, taken = Program(model), dict[Instruction, tuple[Any, ...]]()
    at_peak: dict[str, list[Any]] = {}
    for buffer in usage.buffers if usage else ():
        at_peak.setdefault(buffer.name, []).append(buffer)
    for pattern, find in PATTERNS.items():
        # A trace tells the types of products by itself, and only a trace tells that a scatter is slow.
        for match in find(program) if pattern != ("wide_matmul" if is_traced else "slow_scatter") else ():
            place = user_place(model, match.at)
            for op, after in match.ops.items():
                # Arrays of these sizes have an element of 1, 2 or 4 bytes.
                sizes = [(match.elements or 0) * each for each in (1, 2, 4)]
                freed = sum(
                    each.bytes_at_peak for each in at_peak.get(op.name, ()) if each.size_bytes in sizes
                )
                taken.setdefault(op, (pattern, match.seen, match.advice, *place, *after, freed))
    loops = {loop: (loop.name, *user_place(model, loop)) for loop in program.bodies.values() if loop}
    # A GPU's copy of a loop's test to the host goes by the loop's name.
    places = {op: loops[loop] for op in program.ops if (loop := program.bodies[op.computation])} | loops
    weights = {} if is_traced else program.weights
    return [
        (op.name, *taken.get(op, [None] * 8), *places.get(op, [None] * 3), weights.get(op))
        for op in taken | places
    ]


def rows(shard: Shard, wanted: set[tuple[str, int]] | None = None) -> pl.DataFrame:
    """The `ROWS` of each run's programs, or with a trace of those with the `wanted` runs and ids."""
    of_programs: dict[tuple[str, int], list[tuple[Any, ...]]] = {}
    for (key, number), program in sorted(programs.programs(shard).items()):
        host = shard.hosts[key]
        if (host.run, number) in of_programs or (wanted is not None and (host.run, number) not in wanted):
            continue
        if model := programs.model(shard, key, number):
            usage = programs.usage(host, program)
            search = partial(_rows, model, usage if isinstance(usage, Usage) else None, wanted is not None)
            of_programs[host.run, number] = programs.once(
                host, (program.digest, "patterns", wanted is None), search
            )
    return pl.DataFrame([(*key, *row) for key, own in of_programs.items() for row in own], ROWS, orient="row")
