"""The HloProto of a function that JAX has compiled."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xprof_frames.formats import wire
from xprof_frames.support.errors import import_optional

_MODULE, _ASSIGNMENT = 1, 3  # fields of an HloProto
_HEAP_TRACES = 4  # the field of a buffer assignment that has the lives of temporaries


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    """The number and content of each field of a protobuf message."""
    fields = wire.fields(memoryview(message), 0, len(message))
    return [(field.number, message[field.body : field.end]) for field in fields]


def _loaded_programs() -> Iterator[tuple[str, bytes]]:
    """The name and HloProto of each program that JAX holds, from a capture in which nothing runs."""
    from xprof_frames.proto.xplane_pb2 import XSpace

    profiler = import_optional("jax", "jax").profiler
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with profiler.trace(scratch):
                pass
        except RuntimeError:  # another capture is under way
            return
        spaces = [XSpace.FromString(file.read_bytes()) for file in Path(scratch).rglob("*.xplane.pb")]
    for plane in (plane for space in spaces for plane in space.planes if plane.name == "/host:metadata"):
        for entry in plane.event_metadata.values():
            yield from ((entry.name, stat.bytes_value) for stat in entry.stats)


def _with_lives(name: str, assignment: bytes) -> bytes:
    """The buffer assignment with its heap traces, which a compiled function omits and the profiler has."""
    known = _fields(assignment)
    if any(number == _HEAP_TRACES for number, _ in known):
        return assignment
    for loaded, proto in _loaded_programs():
        if loaded.startswith(f"{name}("):
            whole = dict(_fields(proto)).get(_ASSIGNMENT, b"")
            is_same = [each for each in _fields(whole) if each[0] != _HEAP_TRACES] == known
            if is_same and _HEAP_TRACES in dict(_fields(whole)):  # the compilation cache keeps none
                return whole
    return assignment


def program_of(compiled: Any) -> tuple[str, bytes]:
    """The name and HloProto of a `jax.stages.Compiled`."""
    module, memory = compiled.runtime_executable().hlo_modules()[0], compiled.memory_analysis()
    assignment = getattr(memory, "serialized_buffer_assignment_proto", b"")
    if memory and memory.temp_size_in_bytes:
        assignment = _with_lives(module.name, assignment)
    parts = {_MODULE: module.as_serialized_hlo_module_proto(), _ASSIGNMENT: assignment}
    return module.name, b"".join(
        wire.header(field, len(part)) + part for field, part in parts.items() if part
    )
