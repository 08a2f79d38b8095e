"""The innermost loop that holds each instruction."""

from typing import NamedTuple

import polars as pl

from xprof_frames.core.shard import Shard
from xprof_frames.hlo import programs
from xprof_frames.hlo.syntax.module import Computation, Module

_SCHEMA = pl.Schema({"loop": pl.String, "trips": pl.Int64, "is_nested": pl.Boolean, "in_branch": pl.Boolean})
_BODY = "while/body/"


class _Place(NamedTuple):
    """A row of `Backend.loops`. The defaults are those outside any loop."""

    loop: str | None = None
    trips: int | None = None
    is_nested: bool = False
    in_branch: bool = False


def _places(module: Module) -> dict[str, _Place]:
    """The place of each instruction, by name. A loop's condition counts as in no loop."""
    places: dict[Computation, _Place] = {}
    for computation in reversed(module.callees_first):
        here = places.setdefault(computation, _Place())
        for each in computation.instructions:
            if each.opcode == "while" and each.calls:
                places[each.calls[0]] = _Place(each.name, module.trip_count(each) or None, bool(here.loop))
            else:
                inside = here._replace(in_branch=True) if each.opcode == "conditional" else here
                places.update(dict.fromkeys(each.calls, inside))
    return {each.name: places[each.computation] for each in module.instructions()}


def _from_scope(provenance: str) -> _Place:
    """The place that the scope of a JAX op tells, such as `jit(f)/while/body/add`."""
    outside, body, inside = provenance.rpartition(_BODY)
    return _Place(outside + body, None, _BODY in outside, "cond/" in inside) if body else _Place()


def loops(shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame:
    """`Backend.loops` for ops of XLA. An op whose program is missing is placed by its scope."""
    of_module: dict[Module, dict[str, _Place]] = {}
    places = []
    ops = definitions.select("host_key", "program_id", "name", "provenance")
    for host, number, name, provenance in ops.rows():
        if (name or "").startswith("command_buffer"):  # the kernels of many instructions
            places.append(_Place())
        elif model := programs.model(shard, host, number):
            if model.module not in of_module:
                of_module[model.module] = _places(model.module)
            places.append(of_module[model.module].get(name, _Place()))
        else:
            places.append(_from_scope(provenance or ""))
    return pl.DataFrame(places, _SCHEMA, orient="row")
