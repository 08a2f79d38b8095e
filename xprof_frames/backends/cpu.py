"""XLA:CPU ops: host events that name an HLO instruction."""

import polars as pl

from xprof_frames.backends import xla
from xprof_frames.backends.base import executions
from xprof_frames.backends.base.executions import Ops
from xprof_frames.backends.communication import XlaCommunication
from xprof_frames.core import event_data, stat_columns
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import Array


def _devices(shard: Shard, rows: Array) -> pl.Series:
    """The device of each op event, such as `CPU:0`."""
    return "CPU:" + event_data.stat(shard, "device_ordinal", rows).fill_null(0).cast(pl.String)


def _spans(shard: Shard, rows: Array) -> pl.DataFrame:
    return event_data.spans(shard, rows).with_columns(device=_devices(shard, rows))


class Cpu(XlaCommunication):
    core_type, rank = "CPU", 4
    is_serial, shares_host_clock = False, True

    def ops(self, shard: Shard) -> Ops:
        def describe(examples: Array) -> pl.DataFrame:
            return xla.describe(shard, examples).with_columns(
                name=pl.coalesce("name", event_data.names(shard, examples)),
                provenance="hlo_provenance",
                device=_devices(shard, examples),
                core_type=pl.lit(self.core_type),
                is_counted=False,
            )

        rows, stats = xla.cpu_ops(shard), [*xla.STATS, "device_ordinal"]
        return executions.ops_from_events(
            shard,
            [rows] if len(rows) else [],
            describe,
            lambda rows: stat_columns.fingerprints(shard.space.event_stats, stats, rows),
        )

    def is_present(self, shard: Shard) -> bool:
        return len(xla.cpu_ops(shard)) > 0

    def devices(self, shard: Shard) -> pl.LazyFrame:
        counts = _spans(shard, shard.kept_of(xla.cpu_ops(shard))).lazy().group_by("plane_row", "device").len()
        return counts.select("plane_row", "device", chip="device", events="len")

    def loops(self, shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame:
        from xprof_frames.hlo.loops import loops

        return loops(shard, definitions)

    def module_events(self, shard: Shard) -> pl.DataFrame:
        return xla.with_module_runs(shard, _spans(shard, xla.cpu_ops(shard)))

    def xprof_spans(self, shard: Shard, complete: bool) -> pl.DataFrame:
        spans = _spans(shard, shard.kept_of(xla.cpu_ops(shard)))
        return (spans if complete else spans.clear()).select("plane_row", "device", "start_ps", "end_ps")

    def host_events(self, shard: Shard) -> Array:
        return xla.cpu_ops(shard)
