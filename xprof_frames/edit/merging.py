"""Merging planes, and whole hosts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from xprof_frames.backends import xla
from xprof_frames.core import event_data, layout, links
from xprof_frames.core.host import Host
from xprof_frames.core.shard import Shard
from xprof_frames.core.stat_columns import owners_of, stat_from
from xprof_frames.edit.edits import cut, set_stat, shifted
from xprof_frames.formats import reshape
from xprof_frames.formats.space import Kind, Space, Stat
from xprof_frames.proto.xplane_pb2 import CoreDetails
from xprof_frames.support.errors import BadDataError, UsageError, require


def _merged(space: Space) -> Space:
    try:
        return reshape.merge_planes_by_name(space)
    except BadDataError as error:
        raise UsageError(str(error)) from None


def merge_planes(shards: Sequence[Shard], names: Sequence[str], into: str) -> list[Host]:
    known = dict.fromkeys(name for shard in shards for name in shard.space.planes["name"].drop_nulls())
    for name in names:
        require("plane", name, known)
    return [_merge_planes(shard, names, into) for shard in shards]


def _merge_planes(shard: Shard, names: Sequence[str], into: str) -> Host:
    space, name = shifted(cut(shard), 0), pl.col("name")
    # Planes merge by name, and others may share a name too. So meanwhile those are named by their position.
    key = (
        pl.when(name.is_in([*names, into])).then(pl.lit("")).otherwise(pl.int_range(pl.len()).cast(pl.String))
    )
    keyed = space.planes.with_columns(name=key)
    final_names = dict(zip(keyed["name"], space.planes["name"], strict=True)) | {"": into}
    space = _merged(replace(space, planes=keyed))
    planes = space.planes.with_columns(name.replace_strict(final_names, return_dtype=pl.String))
    return shard.host.edited(replace(space, planes=planes), kept=None)


def merge_hosts(hosts: Sequence[Host], ahead_ps: Sequence[int], name: str) -> Host:
    """One host with the devices of all, numbered on, and their threads in one plane, by the latest clock."""
    spaces, next_chips, next_cpu, used_lines = [], {"TPU": 0, "GPU": 0}, 0, set[int]()
    for rank, shard in enumerate(map(Shard.of, hosts)):
        numbered, next_cpu = _with_cpus_from(_with_chips_from(shard, next_chips), next_cpu)
        space = shifted(cut(numbered), (shard.host.shift_ps + max(ahead_ps) - ahead_ps[rank]) // 1000)
        planes, next_chips = _planes_from(space.planes, next_chips)
        lines = _own_threads(space, shard.host.name if len(hosts) > 1 else None, used_lines)
        spaces.append(_own_ids(replace(space, planes=planes, lines=lines), rank))
    space = _merged(reshape.concatenate(spaces))

    # XProf tells devices apart by plane id, and cores that share a chip id from each other by core_details.
    planes = space.planes.with_columns(id=pl.int_range(pl.len()))
    stats = {key: stat for key, stat in space.plane_stats.items() if key != "core_details"}
    stats |= _chip_details(space)
    if recorded := stats.get("profile_start_time"):
        start = min((each.start_time_ns for each in spaces if each.start_time_ns), default=0)
        starts = stat_from(pl.Series([start] * len(recorded.owners), dtype=pl.UInt64), recorded.owners)
        stats["profile_start_time"] = starts
    space = replace(space, planes=planes, hostnames=(name,), plane_stats=dict(sorted(stats.items())))
    return hosts[0].edited(space, name=name, file=None, kept=None, shift_ps=0, problems=())


def _planes_from(planes: pl.DataFrame, firsts: dict[str, int]) -> tuple[pl.DataFrame, dict[str, int]]:
    """The planes with each kind of chip numbered from its `firsts` on, and the next free numbers."""
    kind, number, rest = (
        planes["name"].str.extract_groups(r"^/device:([TG]PU):(\d{1,9})(.*)$").struct.unnest()
    )
    number = number.cast(pl.Int64) + kind.replace_strict(firsts, default=None, return_dtype=pl.Int64)
    names = "/device:" + kind + ":" + number.cast(pl.String) + rest
    nexts = {key: max(number.filter(kind == key), default=first - 1) + 1 for key, first in firsts.items()}
    return planes.with_columns(name=names.fill_null(planes["name"])), nexts


def _with_chips_from(shard: Shard, firsts: dict[str, int]) -> Shard:
    """The host with its events naming its chips by the numbers that they will have."""
    chips = layout.planes(shard)["chip"]
    first = max((number for kind, number in firsts.items() if chips.str.starts_with(kind).any()), default=0)
    rows = np.setdiff1d(owners_of(shard.space.event_stats, "device_ordinal"), xla.cpu_ops(shard))
    if not first or not len(rows):
        return shard
    ordinals = event_data.own_stat(shard, "device_ordinal", rows) + first
    return Shard.of(set_stat(shard, "device_ordinal", rows, ordinals))


def _with_cpus_from(shard: Shard, first: int) -> tuple[Shard, int]:
    """The host with its XLA:CPU devices numbered on, and the next free number."""
    rows = xla.cpu_ops(shard)
    if not len(rows):
        return shard, first
    ordinals = event_data.stat(shard, "device_ordinal", rows).fill_null(0) + first
    numbered = Shard.of(set_stat(shard, "device_ordinal", rows, ordinals)) if first else shard
    return numbered, int(ordinals.to_numpy().max()) + 1


def _chip_details(space: Space) -> dict[str, Stat]:
    """The stat `core_details`, if there is one, with the chip numbers that the planes' names have."""
    if not (stat := space.plane_stats.get("core_details")) or stat.kinds_used != {Kind.BYTES}:
        return {}
    chips = space.planes["name"].gather(stat.owners).str.extract(r"TPU:(\d{1,9})").cast(pl.Int64).fill_null(0)
    # A field that is appended overrides the earlier one.
    details = [
        old + CoreDetails(local_chip_id=chip).SerializeToString()
        for old, chip in zip(stat.blobs.gather(stat.bits), chips, strict=True)
    ]
    return {"core_details": stat_from(pl.Series(details, dtype=pl.Binary), stat.owners)}


def _own_threads(space: Space, label: str | None, used: set[int]) -> pl.DataFrame:
    """The lines, with `label` before each thread's name. In planes that merge, ids avoid and join `used`."""
    planes = space.planes["name"].gather(space.lines["plane"])
    ids, fresh = space.lines["id"].to_list(), (number for number in range(1, 2**31) if number not in used)
    merging = (~planes.str.contains(r"^/device:[TG]PU:\d")).fill_null(True).arg_true().to_list()
    clashing = [row for row in merging if ids[row] in used]
    used.update(ids[row] for row in merging)
    for row in clashing:
        ids[row] = next(fresh)
        used.add(ids[row])
    is_thread = pl.lit(planes == layout.HOST_PLANE) & (label is not None)
    return space.lines.with_columns(
        *(
            pl.when(is_thread).then(pl.lit(f"{label}/") + pl.col(name)).otherwise(name).alias(name)
            for name in ("name", "display_name")
        ),
        id=pl.Series(ids, dtype=pl.Int64),
        display_id=pl.when(is_thread).then(0).otherwise("display_id"),
    )


def _own_ids(space: Space, rank: int) -> Space:
    """The Space with the rank in each id that links events. Those ids count from 1 on every host."""
    stats = dict(space.event_stats)
    # Only the low bits of a run id count, so there the rank goes into the highest of those.
    marks = {"run_id": int(f"{rank:0{links.RUN_ID_BITS}b}"[::-1], 2)}
    for name in ("correlation_id", "_p", "_c", "run_id", "flow", "tc_offload_start_id"):
        if rank and (stat := stats.get(name)) and stat.kinds_used <= {Kind.INT64, Kind.UINT64}:
            stats[name] = replace(stat, bits=stat.bits ^ np.uint64(marks.get(name, rank << 44)))
    return replace(space, event_stats=stats)
