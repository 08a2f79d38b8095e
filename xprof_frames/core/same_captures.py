"""Finding the files of a run that are copies of one capture, so that it counts once."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence

from xprof_frames.files.sources import Input
from xprof_frames.formats.decoding import GZIP_MAGIC, gunzip
from xprof_frames.formats.space import Problem, Space
from xprof_frames.support.errors import BadDataError, FileError
from xprof_frames.support.limits import Limits


def likeness(space: Space) -> Hashable:
    """A cheap key that copies share and different hosts seldom do. Only files that share one are hashed."""
    return space.hostnames, space.start_time_ns, len(space.events), int(space.events.offsets[-64:].sum())


def _digest(source: Input, limits: Limits) -> Hashable:
    try:
        data = source.read()
        return hashlib.sha256(gunzip(data, limits) if data[:2] == GZIP_MAGIC else data).digest()
    except (BadDataError, FileError):
        return object()  # A file that is damaged, or gone by now, equals no other.


def originals(inputs: Sequence[Input], likenesses: Mapping[int, Hashable], limits: Limits) -> dict[int, int]:
    """Map the position of each copy among the inputs to that of its original."""
    alike: dict[Hashable, list[int]] = {}
    for position, key in likenesses.items():
        alike.setdefault((inputs[position].run, key), []).append(position)
    firsts = {}
    for positions in alike.values():
        if len(positions) > 1:
            first: dict[Hashable, int] = {}
            # Copies get the longer names, such as "host0 (1)".
            for position in sorted(positions, key=lambda each: len(inputs[each].stem or "")):
                firsts[position] = first.setdefault(_digest(inputs[position], limits), position)
    return {position: original for position, original in firsts.items() if position != original}


def problem(copy: Input) -> Problem:
    """The warning that the original gets."""
    return Problem("warning", "duplicate", f"{copy.label} is a copy of this capture, and was left out")
