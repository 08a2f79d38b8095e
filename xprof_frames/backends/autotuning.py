"""The kernels that XLA tries out while it compiles. They belong to the compilation, and are no ops."""

import numpy as np
import polars as pl

from xprof_frames import intervals
from xprof_frames.core import carried, event_data, layout, roles
from xprof_frames.core.names import COPY_KERNEL
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import Array


@remembered
def trials(shard: Shard) -> Array:
    """The kernels that were launched during a compilation, by its thread or by its helpers.

    A helper launches at no other time, and more than the copies of a loader. No trial is of a program that
    the trace carries.
    """
    kernels = layout.events_of(shard, "GPU", "ops")
    if not len(kernels) or not (compiling := roles.spans(shard, "compile")).height:
        return np.empty(0, np.int64)

    def described(rows: Array) -> pl.DataFrame:
        trial_kernels = event_data.spans(shard, rows).with_columns(event_data.stored_names(shard, rows))
        return event_data.with_stats(shard, trial_kernels, correlation_id=pl.UInt64, program_id=pl.UInt64)

    rows = event_data.on_threads(shard, "correlation_id")
    launches = described(rows).with_columns(line=shard.space.line_of(rows))
    on_host, on_thread = (
        intervals.containing(launches, compiling, by)["event_id_right"].is_not_null()
        for by in ("host_key", "line")
    )
    launches = launches.with_columns(on_host=on_host, on_thread=on_thread)
    is_helper = pl.col("on_host").all() & ~pl.col("name").str.contains(COPY_KERNEL).all()
    launches = launches.filter(pl.col("on_thread") | is_helper.over("line"))
    programs = carried.identify(shard, carried.entry_rows(shard))
    tried = described(kernels).join(launches, on=["host_key", "correlation_id"], how="semi")
    return tried.join(programs, on=["host_key", "program_id"], how="anti")["event_id"].sort().to_numpy()
