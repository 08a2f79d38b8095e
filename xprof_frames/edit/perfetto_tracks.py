"""A host's planes, lines, events and flows as the tracks and slices of a Perfetto trace."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.shard import Shard
from xprof_frames.edit import perfetto_model
from xprof_frames.formats import perfetto
from xprof_frames.formats.space import UNNAMED
from xprof_frames.support.arrays import Array, Rows, in_threads, number_distinct, ranges, row_numbers
from xprof_frames.tables.host import clocks
from xprof_frames.tables.raw import events, structure

MODEL_TRACK = "Steps and layers"
HOST_ID_BITS = 48  # The ids of one host's tracks and flows fit in these.
_PACKETS, _THREADS = 1 << 15, 8  # what is encoded at once; a packet with a kernel's name takes kilobytes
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
    batches = shard.space.batches(np.arange(shard.space.lines.height))
    starts = (_host_times(shard, shard.kept_of(row_numbers(each)))[0].min(initial=0) for each in batches)
    return -int(min(starts, default=0))


def _flow_ends(shard: Shard, first_id: int) -> tuple[Array, Array]:
    """Events in order, and the id of a flow that each takes part in."""
    pairs = structure.visible_links(shard)
    causes, effects = pairs["from_event_id"].to_numpy(), pairs["to_event_id"].to_numpy()
    link_ids = (effects + 1).astype(np.uint64)
    recorded = stat_columns.owners_of(shard.space.event_stats, "flow")
    recorded = recorded[~np.isin(recorded, np.append(causes, effects))]
    flows = event_data.own_stat(shard, "flow", recorded).fill_null(0).to_numpy()
    recorded_ids = (flows >> np.uint64(2)) & _RECORDED_FLOW_BITS | _RECORDED_FLOW_MARK
    rows = np.concatenate([causes, effects, recorded])
    ids = np.concatenate([link_ids, link_ids, recorded_ids])
    order = np.argsort(rows, kind="stable")
    return rows[order], ids[order] + np.uint64(first_id)


def pieces(shard: Shard, label: str, first_id: int, shift_ps: int) -> Iterator[Array]:
    """The bytes of one host, in pieces. `label` goes before the names of its planes."""
    space, lines = shard.space, layout.lines(shard)
    first_plane_id = first_id + 1
    first_line_id = first_plane_id + space.planes.height
    shown = np.flatnonzero(layout.kept_per_line(shard))
    planes = np.unique(lines["plane_row"].to_numpy()[shown])
    plane_names = label + space.planes["name"].gather(planes).fill_null("")
    yield perfetto.tracks(first_plane_id + planes, plane_names, np.zeros(len(planes), np.int64))
    flows = _flow_ends(shard, first_id)
    types = {
        name: dtype
        for name, dtype in events.stat_types(shard.hosts).values()
        if dtype != pl.Binary and not _HIDDEN_STATS.match(name)
    }

    def placed(batch: Rows) -> tuple[Array, Array, Array, Array]:
        """The events' tracks, their rows in order, the track of each, and all starts and then ends."""
        rows = shard.kept_of(row_numbers(batch))
        starts, durations = _host_times(shard, rows)
        order, lanes = perfetto.place(space.line_of(rows), starts, starts + durations)
        rows, times = rows[order], np.append(starts[order], (starts + durations)[order]) + shift_ps

        # A track is one lane of a line, and takes its id from its first event.
        tracks, first = number_distinct(space.line_of(rows), lanes)
        uuids, own_lines = first_line_id + rows[first], lines[space.line_of(rows[first])]
        names = own_lines.select(pl.col("line").fill_null(pl.col("line_id").cast(pl.String))).to_series()
        names += pl.Series([f" ({lane + 1})" if lane else "" for lane in lanes[first].tolist()])
        described = perfetto.tracks(uuids, names, first_plane_id + own_lines["plane_row"].to_numpy())
        return described, rows, uuids[tracks], times

    perfetto_model.stats(shard, np.empty(0, np.int64))  # Derive the ops once, before the threads ask.
    for described, rows, uuids, times in map(placed, space.batches(shown)):
        yield described
        packets = perfetto.packet_order(uuids, *np.split(times, 2))
        encode = functools.partial(_slices, shard, types, flows, rows, uuids, times)
        parts = np.split(packets, np.arange(_PACKETS, len(packets), _PACKETS))
        for at in range(0, len(parts), _THREADS):
            yield from in_threads(encode, parts[at : at + _THREADS])
    if (spans := perfetto_model.spans(shard)).height:
        first_model_id = first_line_id + len(space.events.metadata)
        yield from _model_tracks(shard, spans, first_plane_id, first_model_id, shift_ps)


def _model_tracks(
    shard: Shard, spans: pl.DataFrame, first_plane_id: int, first_id: int, shift_ps: int
) -> Iterator[Array]:
    """A track for each device, under its plane, with its steps, phases and layers."""
    firsts = spans.unique("device_key", keep="first", maintain_order=True)
    planes = layout.lines(shard)["plane_row"].to_numpy()[shard.space.line_of(firsts["event_id"].to_numpy())]
    track_ids, uuids = (first_id + each["device_key"].cast(pl.Int64).to_numpy() for each in (firsts, spans))
    yield perfetto.tracks(track_ids, pl.Series([MODEL_TRACK] * firsts.height), first_plane_id + planes)
    times = np.append(spans["start_ps"].to_numpy(), spans["end_ps"].to_numpy()) + shift_ps
    packets = perfetto.packet_order(uuids, *np.split(times, 2))
    for some in np.split(packets, np.arange(_PACKETS, len(packets), _PACKETS)):
        begins = some < spans.height
        yield perfetto.slices(
            uuids[some % spans.height], times[some], begins, spans["name"][some[begins]], []
        )


def _slices(
    shard: Shard,
    types: dict[str, Any],
    flows: tuple[Array, Array],
    rows: Array,
    uuids: Array,
    times: Array,
    packets: Array,
) -> Array:
    """These packets of a batch of events."""
    begins = packets < len(rows)
    begun = rows[packets[begins]]
    stats = [
        event_data.own_stat(shard, name, begun, dtype)
        for name, dtype in types.items()
        if stat_columns.locate(shard.space.event_stats.get(name), begun) is not None
    ]
    recorded = {each.name: each for each in stats}
    stats += [
        each.set(recorded[each.name].is_not_null(), None) if each.name in recorded else each
        for each in perfetto_model.stats(shard, begun)
    ]
    low, high = np.searchsorted(flows[0], begun), np.searchsorted(flows[0], begun, "right")
    owners = np.repeat(np.arange(len(begun)), high - low)
    extras = [
        *perfetto.annotations(stats),
        perfetto.flows(flows[1][ranges(low, high - low)], owners, len(begun)),
    ]
    return perfetto.slices(
        uuids[packets % len(rows)], times[packets], begins, event_data.names(shard, begun), extras
    )
