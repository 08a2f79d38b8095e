"""Every table and answer by name."""

from xprof_frames.answers.communication import transfers
from xprof_frames.answers.compare import diff, diff_memory
from xprof_frames.answers.costs import calls
from xprof_frames.answers.memory import buffers
from xprof_frames.core import checks
from xprof_frames.directory import ANSWERS, answer_named
from xprof_frames.hlo.edges import HLO_EDGES
from xprof_frames.hlo.instructions import HLO
from xprof_frames.store.statuses import CONVERSION, STORE_CHECK
from xprof_frames.tables.host import host_events, launches
from xprof_frames.tables.ops import ops
from xprof_frames.tables.raw import events, structure
from xprof_frames.tables.timeline import counters, timeline_tables

TABLES = [
    events.EVENTS,
    ops.OPS,
    timeline_tables.MODULE_RUNS,
    host_events.HOST_EVENTS,
    launches.LAUNCHES,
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
_IN_SQL = {table.name: table for table in (*TABLES, *(answer_named(name).table for name in sorted(ANSWERS)))}
IN_SQL = list(_IN_SQL)
EVERYTHING = _IN_SQL | {
    table.name: table
    for table in (calls.SINGLE_CALLS, diff.DIFF, diff_memory.MEMORY_DIFF, CONVERSION, STORE_CHECK)
}
