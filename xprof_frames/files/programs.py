"""Which files of an XLA dump folder are its programs."""

import re
from collections.abc import Sequence

from xprof_frames.files.locations import Location

_PROTO_SUFFIX = re.compile(r"\.hlo(_proto)?\.pb(\.gz)?$", re.I)
_DUMPED_MODULE = re.compile(r"(.*\.)?module_\d+\.[^.]*")
# The stages at which XLA dumps a module, the most telling first.
_STAGES = ("after_buffer_assignment.", "after_optimizations.", "after_optimizations", "before_optimizations.")


def is_dumped(name: str) -> bool:
    """Whether XLA writes files of this name into a dump folder."""
    return bool(_DUMPED_MODULE.match(name) or _PROTO_SUFFIX.search(name))


def _stage(file: Location) -> int:
    return next((rank for rank, stage in enumerate(_STAGES) if stage in file.parts[-1]), len(_STAGES))


def final_protos(files: Sequence[Location]) -> list[Location]:
    """The HLO protos among these files. Of a dumped module, only the last stage that it reached."""
    stages: dict[tuple[str, ...], list[Location]] = {}
    for file in files:
        *folder, name = file.parts
        if _PROTO_SUFFIX.search(name) and not name.startswith("._"):
            module = _DUMPED_MODULE.match(name)
            stages.setdefault((*folder, module[0] if module else name), []).append(file)
    return [min(each, key=_stage) for each in stages.values()]
