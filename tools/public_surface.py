"""Prints everything that is promised to stay: python -m tools.public_surface > tests/data/public_surface.txt

Lines may be added to that file. None may change or go.
"""

import argparse
import dataclasses
import inspect

import xprof_frames as xf
from xprof_frames import catalog
from xprof_frames.cli import parser
from xprof_frames.core.stat_columns import WELL_KNOWN


def public_objects():
    """Each public name, with the members of classes and modules."""
    for name in xf.__all__:
        value = getattr(xf, name)
        yield name, value
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        elif inspect.isclass(value):
            yield from (
                (f"{name}.{member}", getattr(value, member))
                for member in vars(value)
                if not member.startswith("_")
            )


def surface():
    for name, value in public_objects():
        yield f"name {name}"
        if callable(value) and (inspect.isroutine(value) or dataclasses.is_dataclass(value)):
            for position, each in enumerate(inspect.signature(value).parameters.values()):
                place = position if each.kind <= each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
                yield f"argument {name} {place} {each.name}" + (
                    "" if each.default is each.empty else f"={each.default!r}"
                )
    commands = next(
        action for action in parser.build()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for name, command in commands.choices.items():
        for action in command._actions:
            for flag in action.option_strings:
                yield from (f"flag {name} {flag} {choice}".strip() for choice in action.choices or [""])
    for table in catalog.EVERYTHING.values():
        yield from (f"column {table.name} {name} {dtype}" for name, dtype in table.schema.items())
    yield from (f"stat {name} {dtype}" for name, dtype in WELL_KNOWN.items())


if __name__ == "__main__":
    print("\n".join(surface()))
