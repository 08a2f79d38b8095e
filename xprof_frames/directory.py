"""Where each answer lives, so that using one imports no other."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xprof_frames.core.running.answer import Answer

# An answer's file is named as its table.
_FOLDERS = {
    "answers.costs": "runs op_metrics kernels calls roofline utilization",
    "answers.timeline": "steps step_kinds overlap timeline clocks compilations",
    "answers.idle": "idle idle_gaps idle_causes",
    "answers.communication": "collectives copies offloads stragglers",
    "answers.memory": "memory peak_memory memory_timeline recomputing",
    "answers.replay": "critical_path what_if",
    "answers.compare": "trend",
    "diagnosis": "overview budget findings",
}
ANSWERS = {
    name: f"xprof_frames.{folder}.{name}" for folder, names in _FOLDERS.items() for name in names.split()
}


def answer_named(name: str) -> "Answer":
    answer: Answer = importlib.import_module(ANSWERS[name]).ANSWER
    return answer
