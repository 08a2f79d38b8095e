"""What the backends that run XLA programs share: facts from HLO, and the program run of each op."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from xprof_frames.backends import cached_programs
from xprof_frames.core import carried, event_data, layout, links, stat_columns
from xprof_frames.core.names import none_if_empty
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import Array, nullable, number_distinct, take_frame

if TYPE_CHECKING:
    from xprof_frames.hlo.syntax.module import Instruction

STATS = ["hlo_op", "hlo_module", "program_id", "flops", "bytes_accessed"]
_FROM_HLO = {
    **{name: name for name in ("category", "deduplicated_name", "shape")},
    **{name: name for name in ("matmul_type", "matmul_unit", "matmul_passes")},
    **{name: name for name in ("source_file", "source_line", "source_stack")},
    "long_name": "expression",
    "hlo_provenance": "provenance",
    **{f"estimated_{name}": name for name in ("flops", "read_bytes", "written_bytes")},
}
_FURTHER = pl.Schema({"computation": pl.String, "is_entry": pl.Boolean, "estimated_model_flops": pl.Float64})


@remembered
def _callers(shard: Shard) -> Array | None:
    calls = event_data.on_threads(shard, "module_name")
    return links.nearest_cause(shard, calls) if len(calls) else None


@remembered
def cpu_ops(shard: Shard) -> Array:
    """The host events that name an HLO op, but for the launches of GPU kernels, which name theirs too."""
    rows = event_data.on_threads(shard, "hlo_op")
    rows = rows[~stat_columns.has(shard.space.event_stats, "correlation_id", rows)]
    if len(rows) and len(kernels := layout.events_of(shard, "GPU", "ops")):
        # Not every launch has a correlation id, so leave out all events of a program that ran on a GPU.
        mine, on_gpus = (_recorded_programs(shard, each) for each in (rows, kernels))
        others = mine.with_columns(row=rows).join(on_gpus, on=mine.columns, how="anti", maintain_order="left")
        rows = others["row"].to_numpy()
    return rows


def _recorded_programs(shard: Shard, rows: Array) -> pl.DataFrame:
    return pl.DataFrame(
        {"host_key": shard.host_of(rows), "program_id": event_data.stat(shard, "program_id", rows)}
    )


@remembered
def _moved_by_cache(shard: Shard) -> pl.DataFrame:
    """The rows of `cached_programs.carried_ids` for the programs that are not carried under their ops' id."""
    rows = cpu_ops(shard)
    ops = _recorded_programs(shard, rows).with_columns(
        module=event_data.stat(shard, "hlo_module", rows),
        name=event_data.stat(shard, "hlo_op", rows),
        duration_ps=shard.space.events.durations[rows],
    )
    return cached_programs.carried_ids(shard, ops).filter(pl.col("carried_id") != pl.col("program_id"))


def program_ids(shard: Shard, rows: Array) -> pl.Series:
    """For these events, the id that their program has in the run."""
    ids = _recorded_programs(shard, rows)
    if len(cpu_ops(shard)) and (moved := _moved_by_cache(shard)).height:
        ids = ids.with_columns(module=event_data.stat(shard, "hlo_module", rows))
        ids = ids.join(moved, on=ids.columns, how="left", maintain_order="left")
        ids = ids.with_columns(program_id=pl.coalesce("carried_id", "program_id"))
    return carried.with_ids(ids, carried.run_ids(shard))["program_id"]


def run_ids(shard: Shard, rows: Array) -> pl.Series:
    """What the ops of one run of a program share: a run id, the host call that launched them, or null."""
    ids = event_data.stat(shard, "run_id", rows).reinterpret(signed=True)
    ids = ids.replace(-1, None)  # what TensorFlow gives every run on a CPU
    if not ids.has_nulls() or (callers := _callers(shard)) is None:
        return ids
    return ids.zip_with(ids.is_not_null(), nullable(callers[rows], callers[rows] >= 0).cast(pl.Int64))


def _recorded_ops(shard: Shard, rows: Array) -> pl.Series:
    marks = stat_columns.fingerprints(shard.space.event_stats, ["hlo_op"], rows)
    return pl.Series(number_distinct(shard.space.events.metadata[rows], *marks)[0])


def with_module_runs(
    shard: Shard, ops: pl.DataFrame, started: Callable[[Shard, Array], pl.Series] = _recorded_ops
) -> pl.DataFrame:
    """`Backend.module_events` from the spans of ops, on a device that records no event per program.

    Without `run_ids`, a run starts when any op that runs as often as the program's first comes round again.
    `started` numbers the op that each event starts, if any.
    """
    rows = ops["event_id"].to_numpy()
    ops = ops.with_columns(
        module=event_data.stat(shard, "hlo_module", rows),
        program_id=program_ids(shard, rows),
        execution=run_ids(shard, rows),
    )
    is_named = ops["module"].is_not_null() | ops["program_id"].is_not_null()
    if not (is_named & ops["execution"].is_null()).any():
        return ops
    program, op = ["host_key", "device", "module", "program_id"], pl.col("op")
    count = pl.col("count")
    rounds = (
        pl.when(count == count.first(ignore_nulls=True)).then("nth").cum_max().forward_fill().fill_null(0)
    )
    rounds = rounds.over(program, order_by="start_ps").cast(pl.Int64)
    is_known = pl.col("execution").is_not_null().any().over(program)
    counted = ops.with_columns(op=started(shard, rows)).with_columns(
        nth=op.cum_count().over(*program, op, order_by="start_ps"),
        count=pl.when(op.is_not_null()).then(pl.len().over(*program, op)),
    )
    return counted.with_columns(execution=pl.when(is_known).then("execution").otherwise(rounds)).select(
        ops.columns
    )


def recorded(shard: Shard, examples: Array) -> pl.DataFrame:
    """The op name, module, program and costs that these events record in their own stats."""
    return pl.DataFrame({name: event_data.stat(shard, name, examples) for name in STATS}).select(
        program_id=program_ids(shard, examples),
        name=none_if_empty(pl.col("hlo_op")).str.split("::").list.last(),
        module=none_if_empty(pl.col("hlo_module")),
        recorded_flops="flops",
        recorded_bytes="bytes_accessed",
    )


def describe(shard: Shard, examples: Array, matched: pl.Series | None = None) -> pl.DataFrame:
    """Definitions for those events, with their instruction's `computation` and whether that `is_entry`.

    `matched` names an event's instruction where `hlo_op` does not. `has_hlo` says whether the program has
    the recorded `hlo_op`.
    """
    events = recorded(shard, examples)
    names = events["name"]
    hosts, labels = shard.host_of(examples).tolist(), names if matched is None else matched
    keys = list(zip(hosts, events["program_id"], names, labels, strict=True))
    finder = _Finder(shard)
    rows, has_hlo = np.array([finder.find(*key) for key in keys], np.int64).reshape(-1, 2).T
    # Control flow costs what its body does, which must not count twice when the body's ops show.
    shows_body = pl.Series(finder.shows_body(hosts, rows.tolist()), dtype=pl.Boolean)
    facts = take_frame(finder.describer.frame(), rows).with_columns(
        pl.when(~pl.lit(shows_body)).then(pl.col("flops", "read_bytes", "written_bytes")).name.keep()
    )
    further = pl.DataFrame(finder.further, _FURTHER, orient="row")
    return events.hstack(facts.select(**_FROM_HLO)).with_columns(
        *take_frame(further, rows),
        name=pl.coalesce(facts["name"], "name"),
        module=pl.coalesce(
            "module", pl.Series([finder.module_names.get(key[:2]) for key in keys], dtype=pl.String)
        ),
        has_hlo=has_hlo > 0,
    )


class _Finder:
    def __init__(self, shard: Shard) -> None:
        from xprof_frames.hlo.instructions import Describer

        self.shard, self.describer = shard, Describer()
        self.module_names: dict[tuple[int, int], str] = {}
        self._rows: dict[Instruction, int] = {}
        self.further: list[tuple[str, bool, float | None]] = []

    def find(
        self, host: int, program_id: int | None, name: str | None, matched: str | None
    ) -> tuple[int, bool]:
        """The instruction's row, or -1; and whether the module has an instruction called `name`."""
        from xprof_frames.hlo import programs

        model = programs.model(self.shard, host, program_id) if name else None
        if model is None or name is None or program_id is None:
            return -1, False
        self.module_names[host, program_id] = model.module.name
        instruction = model.module.by_name.get(matched or name)
        if instruction is None:
            return -1, False
        if instruction not in self._rows:
            self._rows[instruction] = len(self._rows)
            self.describer.add(model, instruction)
            inside = instruction.computation
            self.further.append((inside.name, inside is model.module.entry, model.model_flops(instruction)))
        return self._rows[instruction], name in model.module.by_name

    def shows_body(self, hosts: list[int], rows: list[int]) -> list[bool]:
        """Per row from `find`, whether it is control flow whose body also has ops on that host."""
        from xprof_frames.hlo.schedule import CONTROL_FLOW

        by_row = list(self._rows)
        placed = [(host, by_row[row] if row >= 0 else None) for host, row in zip(hosts, rows, strict=True)]
        active = {(host, each.computation) for host, each in placed if each}
        return [
            bool(each and each.opcode in CONTROL_FLOW and any((host, body) in active for body in each.calls))
            for host, each in placed
        ]
