"""The `transfers` table."""

import functools
from collections.abc import Callable, Iterator

import polars as pl

from xprof_frames.answers.communication import arrivals, copy_sizes, meetings
from xprof_frames.core import devices, lazy
from xprof_frames.core.running.runner import run
from xprof_frames.core.schema import Table, integer, real, shared, text
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.support.arrays import Rows

GROUP_SHAPE = text("How its op splits the devices: `4x2`, or `4x2 stride 4`, is four groups of two.")
MESH_AXIS = text("The mesh axes that the groups run along, where the HLO names them.")
DIRECTION = text(
    "Of a copy: `to_host`, `to_device` (from the host), `between_devices`, `on_device`, `on_chip`, "
    "`on_host`, or `device_to_device` if it may be within a device or between two; "
    "null where the trace cannot tell."
)
_OF_MEETINGS = {  # these need the other hosts of the run, which are opened only if a query asks
    "group": text(
        "The ids of its replica group, such as `{0,4}`, or `all`; null where the trace cannot tell."
    ),
    "group_shape": GROUP_SHAPE,
    "mesh_axis": MESH_AXIS,
    "meeting_id": integer(
        "Shared within a run by the executions that took place together. It grows with time."
    ),
    "members": integer("How many of those were traced."),
    "wait_ps": integer("The part of its duration before the last member came."),
    "wait_note": text("Why a collective has no `wait_ps`."),
    "barrier_ps": integer(
        "On a TPU, how long the device waited at the barrier before it; no part of its duration."
    ),
}
TRANSFERS = Table(
    "transfers",
    "execution of a collective or copy, from its start to its done",
    "run",
    "host",
    **shared("device", "step", "name"),
    activity=text("`collective` or `copy`."),
    kind=text("`all-reduce`, `all-gather`, `reduce-scatter`, `all-to-all` and so on, or `copy`."),
    **shared("start_ps", "end_ps", "duration_ps"),
    exposed_ps=integer("The part without compute; of a copy, without a collective too."),
    payload_bytes=integer("What a copy moves; of a collective, its whole array, as nccl-tests counts it."),
    group_size=integer("The number of devices in its group; null where the HLO leaves it implicit."),
    **shared("module", "program_id"),
    event_id=integer("The event that starts it."),
    **_OF_MEETINGS,
    direction=DIRECTION,
    bytes_per_s=real("`payload_bytes` over the duration; null if only one end of an async op was traced."),
)
_OF_SIZES = ("direction", "payload_bytes", "bytes_per_s")
_KEYS = ["run", "host", "event_id"]


def _part(shard: Shard, meetings_of: Callable[[frozenset[str]], pl.DataFrame]) -> lazy.Part:
    """A shard's transfers. Sizes and meetings are computed only if a query asks for their columns."""
    moves = devices.labelled(shard, arrivals.measured(shard, True))

    @functools.cache
    def met() -> pl.DataFrame:
        of_runs = meetings_of(frozenset(host.run for host in shard.hosts))
        return moves.select(_KEYS).join(of_runs, on=_KEYS, how="left", maintain_order="left")

    def column(name: str, rows: Rows) -> pl.Series:
        if name in _OF_SIZES:
            return lazy.part_of(copy_sizes.sized(shard, True)).column(name, rows)
        return lazy.part_of(met() if name in _OF_MEETINGS else moves).column(name, rows)

    return lazy.Part(slice(0, moves.height), column)


def table(shards: Shards) -> pl.LazyFrame:
    def parts(chosen: Shards, is_limited: bool) -> Iterator[lazy.Part]:
        @functools.lru_cache(maxsize=1)
        def meetings_of(runs: frozenset[str]) -> pl.DataFrame:
            met: pl.DataFrame = run(
                shards.narrowed(each for each in shards.hosts if each.run in runs), meetings.plan()
            )
            return met.select(*_KEYS, *_OF_MEETINGS)

        return (_part(shard, meetings_of) for shard in chosen)

    return lazy.scan(shards, TRANSFERS.schema, parts, "host")
