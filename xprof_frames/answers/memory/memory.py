"""Allocator use over time."""

import polars as pl

from xprof_frames.backends.base.hardware import ALLOCATOR_EVENTS, HOST_ALLOCATOR
from xprof_frames.core import event_data
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import PerShard
from xprof_frames.core.schema import Table, flag, integer, real, shared, text
from xprof_frames.core.shard import Shard

MEMORY = Table(
    "memory",
    "allocation or deallocation, in order of time",
    "run",
    "host",
    allocator=text("The allocator's name, or `TPU:<n>`; both, where devices share a name."),
    **shared("start_ps"),
    change_bytes=integer("The size of this allocation; negative for a deallocation."),
    bytes_allocated=integer("Allocated after it."),
    bytes_reserved=integer("Set aside for programs."),
    bytes_available=integer("Free."),
    fragmentation=real("As the allocator reports it, from 0 to 1."),
    is_peak=flag("The first moment at which `bytes_in_use` is highest in this trace."),
    peak_bytes=integer("That highest value."),
    lifetime_peak_bytes=integer(
        "The allocator's own peak, which may predate the trace, and leaves out what is reserved."
    ),
    **shared("event_id"),
    bytes_in_use=integer("Allocated and reserved."),
    capacity_bytes=integer("What the allocator may hand out: in use and free."),
    capacity_share=real("`bytes_in_use` over that."),
    is_live_at_peak=flag(
        "Whether this is an allocation not yet freed at `is_peak`; null with no address to tell by."
    ),
    address=integer("Where the allocation lies."),
    framework_op=text("The op that asked for it, where recorded."),
    shape=text("Its shape, where recorded."),
)
_STATS = [
    "bytes_allocated",
    "bytes_reserved",
    "bytes_available",
    "allocation_bytes",
    "peak_bytes_in_use",
    "index_on_host",
    "device_ordinal",
    "addr",
]
_TEXTS = ["allocator_name", "tf_op", "shape"]


def _allocator() -> pl.Expr:
    """An allocator's name or else its device, or both where several devices use one name."""
    name, number = pl.col("allocator_name"), pl.coalesce("index_on_host", "device_ordinal")
    device = "TPU:" + number.cast(pl.String)
    is_shared = (number.min() < number.max()).over("host_key", "allocator_name")
    return pl.coalesce(pl.when(is_shared).then(name + " " + device), name, device)


def _recorded(stat: str) -> pl.Expr:
    """The stat's text, or null where it is a placeholder."""
    return pl.when(~pl.col(stat).is_in(["", "(null)"])).then(stat)


def _changes(shard: Shard) -> pl.DataFrame:
    events = event_data.thread_events(shard, *ALLOCATOR_EVENTS)
    stats = {
        **dict.fromkeys(_STATS, pl.Int64),
        "fragmentation": pl.Float64,
        **dict.fromkeys(_TEXTS, pl.String),
    }
    used, allocator = pl.col("bytes_in_use"), ["host_key", "allocator"]
    is_allocation, free = pl.col("name") == "MemoryAllocation", pl.col("bytes_available")
    sign = pl.when(is_allocation).then(1).otherwise(-1)
    # An allocation ends with the next event at its address, even one that a filter hides.
    end = pl.col("position").shift(-1).over(*allocator, "addr")
    peak = pl.col("position").filter("is_peak").first().over(allocator)
    outlasts_peak = pl.when(pl.col("addr").is_not_null()).then((pl.col("end") > peak).fill_null(True))
    return (
        event_data.with_stats(shard, events, **stats)
        .with_columns(
            allocator=_allocator(),
            bytes_in_use=pl.col("bytes_allocated") + pl.col("bytes_reserved").fill_null(0),
            change_bytes=pl.col("allocation_bytes") * sign,
            lifetime_peak_bytes="peak_bytes_in_use",
            address="addr",
            framework_op=_recorded("tf_op"),
            shape=_recorded("shape"),
        )
        .sort(*allocator, "start_ps", "event_id")
        .with_row_index("position")
        .with_columns(end=end, capacity_bytes=pl.when((free > 0).any().over(allocator)).then(used + free))
        .pipe(shard.visible)
        .with_columns(
            peak_bytes=used.max().over(allocator),
            is_peak=(pl.int_range(pl.len()) == (used == used.max()).arg_max())
            .over(allocator)
            .fill_null(False),
        )
        .with_columns(
            is_live_at_peak=is_allocation & (pl.col("position") <= peak) & outlasts_peak,
            capacity_share=used / pl.col("capacity_bytes"),
        )
        .pipe(shard.labelled)
        .pipe(MEMORY.conform)
    )


def device_peaks(shard: Shard) -> pl.DataFrame:
    """The peaks of the allocators that hand out a device's memory."""
    return _changes(shard).filter("is_peak", ~pl.col("allocator").str.contains(HOST_ALLOCATOR))


ANSWER = Answer(
    table=MEMORY,
    plan=lambda: PerShard(_changes),
    flags={"each": Flag("list every allocation", "switch")},
    shown="allocator start_ps change_bytes bytes_in_use bytes_allocated bytes_reserved bytes_available "
    "capacity_share lifetime_peak_bytes",
    why_empty="the profile has no allocator events",
)
