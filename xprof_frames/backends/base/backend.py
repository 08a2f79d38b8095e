"""What a backend tells about one kind of device. The backends themselves are in `backends/`."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import polars as pl

from xprof_frames.backends.base import executions
from xprof_frames.backends.base.executions import Ops
from xprof_frames.core import event_data, layout, names, stat_columns
from xprof_frames.core.layout import BACKENDS
from xprof_frames.core.schema import DType, conform
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.formats.space import Problem
from xprof_frames.support.arrays import Array
from xprof_frames.support.frames import computed, having

COLLECTIVE_FACTS = pl.Schema(
    {"kind": pl.String, "payload_bytes": pl.Int64, "group_size": pl.Int64, "replica_groups": pl.String}
)
_MODULE_EVENTS = pl.Schema(
    {
        **dict.fromkeys(["event_id", "start_ps", "end_ps", "plane_row"], pl.Int64),
        "host_key": pl.UInt32,
        **dict.fromkeys(["device", "module"], pl.String),
        "program_id": pl.UInt64,
        "execution": pl.Int64,
    }
)


@per_filter
def _planes_by_core_type(shard: Shard) -> dict[tuple[str, ...], pl.DataFrame]:
    counts = np.bincount(
        shard.space.lines["plane"].to_numpy(), layout.kept_per_line(shard), shard.space.planes.height
    )
    planes = having(layout.planes(shard), events=pl.Series(counts.astype(np.int64)))
    return planes.filter(pl.col("device").is_not_null()).partition_by("core_type", as_dict=True) | {
        (): planes.clear()
    }


class Backend:
    """Subclass this with a `core_type`, and every table and answer includes its devices.

    The defaults suit a device with a plane of its own, a line of ops and a line of module events.
    """

    core_type: ClassVar[str]
    # Matches the names of its planes. The first group is the device's name, and the second its chip's.
    plane_pattern: ClassVar[str | None] = None
    line_kinds: ClassVar[Mapping[str, str]] = {"XLA Ops": "ops", "XLA Modules": "modules", "Steps": "steps"}
    other_line_kind: ClassVar[str] = "other"
    side: ClassVar[str] = "device"
    is_helper: ClassVar[bool] = False  # works for its chip's main core, and is left out of a run's figures
    is_serial: ClassVar[bool] = True  # runs one program at a time, so an event's time tells its step
    shares_host_clock: ClassVar[bool] = False
    rank: ClassVar[int] = 100  # its ops come after those of lower ranks

    def __init_subclass__(cls) -> None:
        """Register a class that sets its own `core_type`, and keep `BACKENDS` in order of rank."""
        if "core_type" in vars(cls):
            ranked = sorted({**BACKENDS, cls.core_type: cls()}.values(), key=lambda each: each.rank)
            BACKENDS.clear()
            BACKENDS.update({each.core_type: each for each in ranked})

    def is_present(self, shard: Shard) -> bool:
        return self.side == "host" or (self.core_type,) in _planes_by_core_type(shard)

    def ops(self, shard: Shard) -> Ops:
        """The definitions and executions of its ops, whatever the filter."""
        raise NotImplementedError

    def wrapped(self, shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame:
        """For ops that hide a transfer, their `op` and what each `wraps`: a kind of collective, or `copy`."""
        return pl.DataFrame(schema={"op": pl.UInt32, "wraps": pl.String})

    def barriers(self, shard: Shard) -> pl.DataFrame:
        """The `event_data.spans` in which a device waits for the others before it starts a collective."""
        return event_data.spans(shard, np.empty(0, np.int64))

    def global_ids(self, shard: Shard) -> pl.DataFrame:
        """By `plane_row`, the `global_id` that a device has in its job, where the trace records one."""
        return pl.DataFrame(schema={"plane_row": pl.Int64, "global_id": pl.Int64})

    def trials(self, shard: Shard) -> Ops:
        """The kernels that the compiler tried out. Only XProf counts them as ops."""
        return executions.NO_OPS

    def async_ops(self, shard: Shard) -> Ops:
        """The transfers that the trace shows as one event from start to done, on a line of their own."""
        return executions.NO_OPS

    def collective_facts(self, shard: Shard, distinct: pl.DataFrame) -> pl.DataFrame:
        """Add the `COLLECTIVE_FACTS` to a frame of collectives.

        The frame has `host_key`, `program_id`, `name`, `long_name`, and their kind in `collective`.
        """
        return distinct.hstack(conform(distinct.select(kind="collective"), COLLECTIVE_FACTS))

    def devices(self, shard: Shard) -> pl.LazyFrame:
        """Its devices, with `plane_row`, `device`, `chip` and the number of `events` left by the filter."""
        return self.planes(shard).lazy().select("plane_row", "device", "chip", "events")

    def loops(self, shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame | None:
        """Per definition, the `loop` that holds it, its `trips`, `is_nested` and `in_branch`; or None.

        Only a backend that is not serial is asked, since elsewhere a loop's event holds its body's.
        """
        return None

    def module_events(self, shard: Shard) -> pl.DataFrame:
        """The events that make up its module runs.

        The columns are those of `event_data.spans`, then `device`, `module`, `program_id`, and an
        `execution` that the events of one run share. A row may stand for several `events` in a row.
        """
        rows = layout.events_of(shard, self.core_type, "modules")
        if not len(rows):
            return _MODULE_EVENTS.to_frame()
        name = pl.lit(event_data.stored_names(shard, rows))
        return event_data.spans(shard, rows).with_columns(
            module=names.module_name(name), program_id=names.module_program_id(name), execution="event_id"
        )

    def hardware(self, shard: Shard) -> pl.DataFrame:
        """Per `host_key`, the `hardware`, and one device's `peak_flops_per_s` and `peak_bytes_per_s`."""
        stats = self.plane_stats(
            shard,
            device_type_string=pl.String,
            peak_teraflops_per_second=pl.Float64,
            peak_hbm_bw_gigabytes_per_second=pl.Float64,
        )
        return stats.select(
            "host_key",
            hardware=pl.coalesce("device_type_string", pl.col("chip").str.extract("^([^:]*)")),
            peak_flops_per_s=pl.col("peak_teraflops_per_second") * 1e12,
            peak_bytes_per_s=pl.col("peak_hbm_bw_gigabytes_per_second") * 1e9,
        )

    def xprof_spans(self, shard: Shard, complete: bool) -> pl.DataFrame:
        """The `plane_row`, `device`, `start_ps` and `end_ps` of the spans that XProf's total time covers.

        `complete` is the argument of `op_metrics_db`: it adds devices that XProf does not see.
        """
        is_spanned = pl.col("line_kind").is_in(["ops", "steps"]) & (pl.col("core_type") == self.core_type)
        return event_data.extents(shard, is_spanned, layout.device_times)

    def problems(self, shard: Shard) -> list[tuple[int, Problem]]:
        """What keeps its ops from being all that they could be, by `host_key`."""
        return []

    def host_events(self, shard: Shard) -> Array:
        """The events on the hosts' threads that are this backend's ops, and not the host's own work."""
        return np.empty(0, np.int64)

    def planes(self, shard: Shard) -> pl.DataFrame:
        """Its rows of `layout.planes`, with the `events` that the filter left."""
        planes = _planes_by_core_type(shard)
        return planes.get((self.core_type,), planes[()])

    def plane_stats(self, shard: Shard, **types: DType) -> pl.DataFrame:
        """Per host, the first `chip` and the first value of each of these stats on its planes.

        Planes with events come first, since an idle device may be of another kind, such as a display's GPU.
        Floats are rates and counts, so one that is not positive and finite counts as missing.
        """
        planes = self.planes(shard)[["plane_row", "host_key", "chip", "events"]]
        rows, stats = planes["plane_row"].to_numpy(), shard.space.plane_stats
        values = planes.hstack(
            [stat_columns.column(stats, name, rows, dtype) for name, dtype in types.items()]
        )
        floats = pl.col(pl.Float64)
        return computed(
            values.lazy()
            .with_columns(pl.when(floats.is_finite() & (floats > 0)).then(floats))
            .sort(pl.col("events") == 0, maintain_order=True)
            .group_by("host_key")
            .agg(pl.col("chip", *types).first(ignore_nulls=True))
        )


def is_helper(core_type: str = "core_type") -> pl.Expr:
    """Whether a row is of a core, such as a SparseCore, that only works for another one."""
    return pl.col(core_type).is_in([name for name, each in BACKENDS.items() if each.is_helper])
