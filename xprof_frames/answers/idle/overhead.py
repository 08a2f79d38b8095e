"""What the profiler itself costs. It slows the host, and so the step only where devices wait for the host."""

import polars as pl

from xprof_frames.core import devices, event_data, layout, roles
from xprof_frames.core.shard import Shard
from xprof_frames.support.frames import computed
from xprof_frames.tables.host import clocks, host_events
from xprof_frames.tables.host.module_runs import SPAN
from xprof_frames.tables.ops import ops

# What recording one event costs the host, as fitted to the captures in docs/benchmarks.md. Hosts differ
# threefold, and a thread's tick, the shortest time between two of its events, tells how fast one is.
_PYTHON_CALL_TICKS, _RUNTIME_EVENT_TICKS, _LONGEST_TICK_PS = 6.5, 5, 90_000
_DRIVER_CALL_PS, _KERNEL_PS = 400_000, 1_700_000
NOTABLE_SHARE = 0.15  # of the time. Jobs that run within 5% of their untraced time stay below 12%.
# The causes that tracing adds to, most likely first.
ORDER = {cause: rank for rank, cause in enumerate(["dispatch", "in_program", "sync", "host"])}
IS_SLOWED = pl.col("cause").is_in(list(ORDER)) & (
    (pl.col("cause") != "in_program") | pl.col("device").str.starts_with("GPU")
)


def costs(shard: Shard) -> pl.DataFrame:
    """Per host, the `cost_share` of its ops' span that recording its kernels and its busiest thread took."""
    lines = host_events.calls(shard)["line"].unique().sort().to_numpy()
    rows = shard.kept_of(shard.space.rows_of(lines))
    # What the host did before its first op, or after its last, held up none of them.
    spans = devices.described(shard, ops.extents(shard), "host_key")
    starts = layout.own_times(shard, rows)[0]
    offsets = clocks.offsets(shard)["offset_ps"][spans["device_key"]].fill_null(0)
    spans = shard.names.join(
        spans.with_columns(pl.col("start_ps", "end_ps") + offsets).group_by("host_key").agg(SPAN),
        on="host_key",
        how="left",
        maintain_order="left",
    )
    first, last = (
        spans[name].fill_null(0).to_numpy()[shard.host_of(rows)] for name in ("start_ps", "end_ps")
    )
    events = pl.LazyFrame(
        {
            "host_key": shard.host_of(rows),
            "line": shard.space.line_of(rows),
            "start_ps": starts,
            "is_python": roles.are_frames(shard, rows),
            "is_driver": event_data.own_stat(shard, "correlation_id", rows).is_not_null(),
            "delays": (first <= starts) & (starts <= last),
        }
    )
    apart, delays = pl.col("start_ps").sort().diff(), pl.col("delays")
    tick = pl.min_horizontal(apart.filter(apart > 0).min(), _LONGEST_TICK_PS)
    python, driver = ((delays & pl.col(each)).sum().cast(pl.Int64) for each in ("is_python", "is_driver"))
    ticks = _PYTHON_CALL_TICKS * python + _RUNTIME_EVENT_TICKS * (delays.sum() - python - driver)
    threads = (
        events.group_by("host_key", "line")
        .agg(cost_ps=(ticks * tick).cast(pl.Int64) + _DRIVER_CALL_PS * driver)
        .group_by("host_key")
        .agg(pl.max("cost_ps"))
    )
    streams = (
        layout.lines(shard)
        .lazy()
        .with_columns(events=layout.kept_per_line(shard))
        .filter(core_type="GPU", line_kind="ops")
    )
    kernels = (
        streams.group_by("host_key", "device")
        .agg(cost_ps=pl.sum("events") * _KERNEL_PS)
        .group_by("host_key")
        .agg(pl.max("cost_ps"))
    )
    both = pl.concat([threads, kernels]).group_by("host_key").sum()
    share = pl.col("cost_ps") / (pl.col("end_ps") - pl.col("start_ps"))
    return computed(spans.lazy().join(both, on="host_key").select("run", "host", cost_share=share))


def may_be_notable(of_hosts: pl.DataFrame) -> bool:
    return (of_hosts["cost_share"] >= NOTABLE_SHARE).any()


def slowdown(share: float) -> str:
    return f"the profiler slowed it about {1 / (1 - share):.1f} times"
