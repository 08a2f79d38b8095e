"""A host's planes, lines, events and flows as the tracks and slices of a Perfetto trace."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from xprof_frames.arrays import Array, Rows, in_threads, number_distinct, row_numbers
from xprof_frames.formats import perfetto
from xprof_frames.formats.space import UNNAMED
from xprof_frames.model import clocks, event_data, events, layout, stat_columns, structure
from xprof_frames.model.shard import Shard

HOST_ID_BITS = 48  # The ids of one host's tracks and flows fit in these.
_HIDDEN_STATS = re.compile(f"{UNNAMED}|_|device_offset_ps|device_duration_ps|flow$")
# The id in a `flow` stat is cut to these bits and marked, so that it differs from the ids of our own links.
_RECORDED_FLOW_BITS, _RECORDED_FLOW_MARK = np.uint64(2**46 - 1), np.uint64(2**47)


def _host_times(shard: Shard, rows: Rows) -> tuple[Array, Array]:
    """Starts and durations by the host's clock. Perfetto draws a flow from its earlier end to its later."""
    starts, durations = layout.own_times(shard, rows)
    offsets = clocks.line_offsets(shard).fill_null(0).to_numpy()
    return starts + offsets[shard.space.line_of(rows)] if offsets.any() else starts, durations


def time_before_zero(shard: Shard) -> int:
    """How far the first event lies before time 0. Perfetto has no negative times."""
    return -int(_host_times(shard, events.kept_rows(shard))[0].min(initial=0))


def _flow_ends(shard: Shard) -> tuple[Array, Array]:
    """Events, and the id of a flow that each takes part in."""
    pairs = structure.flows(shard)
    causes, effects = pairs["from_event_id"].to_numpy(), pairs["to_event_id"].to_numpy()
    link_ids = (effects + 1).astype(np.uint64)
    recorded = stat_columns.owners_of(shard.space.event_stats, "flow")
    recorded = recorded[~np.isin(recorded, np.append(causes, effects))]
    flows = event_data.own_stat(shard, "flow", recorded).fill_null(0).to_numpy()
    recorded_ids = (flows >> np.uint64(2)) & _RECORDED_FLOW_BITS | _RECORDED_FLOW_MARK
    return np.concatenate([causes, effects, recorded]), np.concatenate([link_ids, link_ids, recorded_ids])


def _positions(rows: Array, wanted: Array) -> Array:
    """Where each wanted row stands among `rows`, or -1."""
    low, high = int(rows.min()), int(rows.max())
    position = np.full(high - low + 2, -1)  # The last place is for what lies outside.
    position[rows - low] = np.arange(len(rows))
    return position[np.where((wanted >= low) & (wanted <= high), wanted - low, -1)]


def pieces(shard: Shard, label: str, first_id: int, shift_ps: int) -> Iterator[Array]:
    """The bytes of one host, in pieces. `label` goes before the names of its planes."""
    space, lines = shard.space, layout.lines(shard)
    first_plane_id = first_id + 1
    first_line_id = first_plane_id + space.planes.height
    shown = np.flatnonzero(layout.kept_per_line(shard))
    planes = np.unique(lines["plane_row"].to_numpy()[shown])
    plane_names = label + space.planes["name"].gather(planes).fill_null("")
    yield perfetto.tracks(first_plane_id + planes, plane_names, np.zeros(len(planes), np.int64))
    flow_events, flow_ids = _flow_ends(shard)
    types = {
        name: dtype
        for name, dtype in events.stat_types(shard.hosts).values()
        if dtype != pl.Binary and not _HIDDEN_STATS.match(name)
    }

    def encode(rows: Rows) -> list[Array]:
        rows = shard.kept_of(row_numbers(rows))
        starts, durations = _host_times(shard, rows)
        order, lanes = perfetto.place(space.line_of(rows), starts, starts + durations)
        rows, starts, ends = rows[order], starts[order] + shift_ps, (starts + durations)[order] + shift_ps

        # A track is one lane of a line, and takes its id from its first event.
        tracks, first = number_distinct(space.line_of(rows), lanes)
        uuids, own_lines = first_line_id + rows[first], lines[space.line_of(rows[first])]
        names = own_lines.select(pl.col("line").fill_null(pl.col("line_id").cast(pl.String))).to_series()
        names += pl.Series([f" ({lane + 1})" if lane else "" for lane in lanes[first].tolist()])

        stats = [
            event_data.own_stat(shard, name, rows, dtype)
            for name, dtype in types.items()
            if stat_columns.locate(space.event_stats.get(name), rows) is not None
        ]
        owners = _positions(rows, flow_events)
        flows = perfetto.flows(flow_ids[owners >= 0] + np.uint64(first_id), owners[owners >= 0], len(rows))
        extras = [*perfetto.annotations(stats), flows]
        return [
            perfetto.tracks(uuids, names, first_plane_id + own_lines["plane_row"].to_numpy()),
            perfetto.slices(uuids[tracks], starts, ends, event_data.names(shard, rows), extras),
        ]

    batches, step = space.batches(shown), pl.thread_pool_size()
    for first in range(0, len(batches), step):
        for encoded in in_threads(encode, batches[first : first + step]):
            yield from encoded
