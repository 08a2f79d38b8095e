"""The `host_events` table: what the hosts' threads did, and what that meant for the devices."""

import numpy as np
import polars as pl

from xprof_frames import intervals
from xprof_frames.core import event_data, layout, roles
from xprof_frames.core.schema import Table, shared, text
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import Array
from xprof_frames.support.frames import computed

HOST_EVENTS = Table(
    "host_events",
    "event on a host's thread, other than an op of a CPU device",
    "run",
    "host",
    "line",
    "event_id",
    name=text("Its name, as recorded."),
    role=text("What it does for the device: one of the [roles](idle.md#roles), or null."),
    label=text("The function, annotation or jitted function, without the file and the line."),
    **shared("start_ps", "end_ps", "duration_ps"),
)
WAITS = ["fetch", "wait"]
_ROLE = pl.col("role")


def rows(shard: Shard) -> Array:
    """The events of the table, whatever the filter."""
    on_threads = layout.events_of(shard, "HOST", "thread")
    ops = np.concatenate([each.host_events(shard) for each in layout.backends(shard)])
    return np.setdiff1d(on_threads, ops, assume_unique=True) if len(ops) else on_threads


@remembered
def with_roles(shard: Shard) -> pl.DataFrame:
    """The `roles.spans` of the events that have a role."""
    events = roles.spans(shard, *roles.ROLES)
    # While it runs or compiles a program, the runtime records events that are named for its parts.
    busy = events.filter(_ROLE.is_in(["execute", "compile"]))
    is_inside = intervals.containing(events, busy[["line", "start_ps", "end_ps"]], "line")["start_ps_right"]
    ids = events["event_id"].to_numpy()
    is_of_op = np.isin(
        ids, np.append(*(event_data.on_threads(shard, each) for each in ("hlo_op", "correlation_id")))
    )
    return events.filter((_ROLE != "annotation") | (pl.lit(is_inside).is_null() & ~pl.Series(is_of_op)))


@remembered
def calls(shard: Shard) -> pl.DataFrame:
    """The outermost calls that launch programs: the framework's, or on a host with none, the runtime's."""
    events = roles.spans(shard, "call", "execute")
    return intervals.outermost(
        events.filter((_ROLE == "call") | (_ROLE != "call").all().over("host_key")), "line"
    )


def labels(shard: Shard, entries: pl.Series) -> pl.Series:
    """The name to show for each of these metadata entries."""
    names = shard.space.metadata[["name"]][entries].lazy()
    known = names.unique().with_columns(label=roles.LABEL)
    return computed(names.join(known, on="name", how="left", maintain_order="left"))["label"]


def table_rows(shard: Shard) -> pl.DataFrame:
    kept = shard.kept_of(rows(shard))
    events = event_data.spans(shard, kept).with_columns(
        event_data.stored_names(shard, kept),
        layout.lines(shard)["line"][shard.space.line_of(kept)],
        labels(shard, pl.Series(shard.space.events.metadata[kept])),
        duration_ps=pl.col("end_ps") - pl.col("start_ps"),
    )
    known = with_roles(shard)[["event_id", "role"]]
    return shard.labelled(events.join(known, on="event_id", how="left", maintain_order="left"))
