"""All that it takes to support a made-up accelerator, whose planes are `/device:NPU:<n>`.

Defining the class enlists it, so tests run this file and never import it.
"""

import polars as pl

from xprof_frames.backends.base import executions
from xprof_frames.backends.base.backend import Backend
from xprof_frames.core import event_data, layout, stat_columns


class Npu(Backend):
    core_type = "NPU"
    plane_pattern = r"/device:(NPU:\d+)$"
    line_kinds = {"Tasks": "ops", "Programs": "modules", "Iterations": "steps"}  # noqa: RUF012

    def ops(self, shard):
        def describe(examples):
            def stat(name, dtype):
                return stat_columns.column(
                    shard.space.metadata_stats, name, shard.space.events.metadata[examples], dtype
                )

            return pl.DataFrame(
                {
                    "name": event_data.names(shard, examples),
                    "category": stat("unit", pl.String),
                    "recorded_flops": 2 * stat("multiply_adds", pl.Int64),
                }
            )

        rows = layout.events_of(shard, self.core_type, "ops")
        return executions.ops_from_events(shard, [rows] if len(rows) else [], describe)
