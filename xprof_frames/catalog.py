"""Every table and answer by name. Importing an answer's file declares it."""

import importlib
import pkgutil

from xprof_frames import answers, findings  # noqa: F401 (importing it declares its answer)
from xprof_frames.answers import buffers, calls, diff, diff_memory, transfers
from xprof_frames.answers.answer import ANSWERS
from xprof_frames.hlo.edges import HLO_EDGES
from xprof_frames.hlo.instructions import HLO
from xprof_frames.model import checks, counters, events, ops, structure, timeline_tables
from xprof_frames.store.statuses import CONVERSION, STORE_CHECK

__all__ = ["ANSWERS", "EVERYTHING", "IN_SQL", "TABLES"]

for _module in pkgutil.iter_modules(answers.__path__):
    importlib.import_module(f"{answers.__name__}.{_module.name}")

TABLES = [
    events.EVENTS,
    ops.OPS,
    timeline_tables.MODULE_RUNS,
    transfers.TRANSFERS,
    timeline_tables.STATES,
    counters.COUNTERS,
    structure.STATS,
    structure.PLANES,
    structure.LINES,
    HLO,
    HLO_EDGES,
    buffers.BUFFERS,
    structure.FLOWS,
    checks.DIAGNOSTICS,
]
_IN_SQL = {table.name: table for table in (*TABLES, *(ANSWERS[name].table for name in sorted(ANSWERS)))}
IN_SQL = list(_IN_SQL)
EVERYTHING = _IN_SQL | {
    table.name: table
    for table in (calls.SINGLE_CALLS, diff.DIFF, diff_memory.MEMORY_DIFF, CONVERSION, STORE_CHECK)
}
