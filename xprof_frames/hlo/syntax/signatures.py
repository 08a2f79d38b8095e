"""How the arguments of two programs differ, and whether they come from one lambda."""

from collections.abc import Sequence
from dataclasses import replace

from xprof_frames.hlo.syntax.module import Module

_MOST_LISTED = 8


def _arguments(module: Module) -> dict[str, str]:
    """The shape of each argument, by the name that JAX recorded or else by its position."""
    parameters = [each for each in module.entry.instructions if each.opcode == "parameter"]
    shapes = {}
    for each in sorted(parameters, key=lambda each: each.proto.parameter_number):
        name = each.proto.metadata.op_name.replace("\\'", "'")
        if not name or name in shapes or name == "XLA_Args":
            name = f"argument {each.proto.parameter_number}"
        arrays = (str(replace(array, layout=None, tiling="")) for array in each.shape.arrays)
        shapes[name] = ", ".join(arrays)
    return shapes


def changes(before: Module, after: Module) -> str:
    """The arguments that differ, such as `x: f32[8,64] → f32[9,64]`; empty if none does."""
    old, new = _arguments(before), _arguments(after)
    changed = [
        f"{name}: {old.get(name, 'absent')} → {new.get(name, 'absent')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    if len(changed) > _MOST_LISTED:
        changed[_MOST_LISTED:] = [f"and {len(changed) - _MOST_LISTED} more"]
    return "; ".join(changed)


def telling_shapes(modules: Sequence[Module]) -> list[str | None]:
    """For each program, the shape of the first argument in which they differ; None if none does."""
    arguments = list(map(_arguments, modules))
    differing = (name for name in arguments[0] if len({each.get(name) for each in arguments}) > 1)
    name = next(differing, "")
    return [each.get(name) for each in arguments]


def lambda_places(module: Module) -> frozenset[tuple[str, int, int]]:
    """The file, line and column of each expression of a lambda that led to the program's ops."""
    index = module.proto.stack_frame_index
    functions, files = dict(enumerate(index.function_names, 1)), dict(enumerate(index.file_names, 1))
    return frozenset(
        (files.get(place.file_name_id, ""), place.line, place.column)
        for place in index.file_locations
        if functions.get(place.function_name_id, "").endswith("<lambda>")
    )
