"""The dependencies within each host, as edges between points in time.

All work between two points of a core is one edge, so the graph grows with programs and transfers, not ops.

    host    LAUNCH ─────────────────────────────────── JOIN ──── LAUNCH
               │                                         │          │
    core     START ─ STEP ─ ISSUE ──────────── NEED ─── IDLE ···· START
                              │                  │
    beside it               BEGIN ─ MEETING ─ FINISH

A point is reached once all its edges allow it. An edge allows it `length_ps` after its source.
"""

from enum import IntEnum, auto

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.idle import idle_stretches
from xprof_frames.answers.replay import waits
from xprof_frames.answers.replay.side_work import side_work
from xprof_frames.core import devices
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.cutoffs import NOISE
from xprof_frames.tables.ops import transfers
from xprof_frames.tables.timeline import states, step_windows


class Kind(IntEnum):
    """The kinds of points. At equal times an earlier kind comes first, so edges always point forward."""

    FINISH = auto()  # side work is complete
    NEED = auto()  # its core goes on with the result
    IDLE = auto()  # a core runs out of work
    JOIN = auto()  # the devices that a host waits for have all run out
    LAUNCH = auto()  # the host launches a program
    START = auto()  # the core starts that program
    STEP = auto()  # a step starts, or the core's trace starts or ends
    ISSUE = auto()  # the core asks for side work
    BEGIN = auto()  # that work begins
    MEETING = auto()  # the last member of a collective has begun


_START, _END = pl.col("start_ps"), pl.col("end_ps")
_ROWS = 2**40  # A point's number is its kind times this, plus its row among that kind.
EDGES = pl.Schema(
    {
        "device_key": pl.UInt32,
        **dict.fromkeys(
            ["source", "target", "start_ps", "end_ps", "length_ps", "step", "unknown_ps"], pl.Int64
        ),
        **dict.fromkeys(["lane", "cause", "name"], pl.String),  # the lane is `core`, `host` or `side`
        **dict.fromkeys(["collective_ps", "copy_ps"], pl.Int64),  # a core's time in such ops
        "event_id": pl.UInt32,
    }
)


def point(kind: Kind, row: pl.Expr | str = "row") -> pl.Expr:
    return int(kind) * _ROWS + (pl.col(row) if isinstance(row, str) else row).cast(pl.Int64)


def is_kind(kind: Kind, column: str = "target") -> pl.Expr:
    return pl.col(column) // _ROWS == int(kind)


def _edges(
    rows: pl.DataFrame, source: tuple[pl.Expr, str], target: tuple[pl.Expr, str], **more: pl.Expr | str
) -> pl.LazyFrame:
    """An edge for each row that has both ends. An end is a point and the column of its time.

    `more` gives further columns of `EDGES`. Without `length_ps` among them, the length is 0.
    """
    ends: dict[str, pl.Expr | str] = {
        "source": source[0],
        "start_ps": source[1],
        "target": target[0],
        "end_ps": target[1],
    }
    return rows.lazy().select("device_key", **{"length_ps": pl.lit(0), **ends, **more}).drop_nulls(list(ends))


def _steps(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """When each step's work starts. Rows with no `step` are the two ends of a core's trace."""
    cores = waits.main_cores(shard)
    marks = step_windows.windows(shard).join(cores, on="device_key", how="semi", maintain_order="left")
    in_gap = intervals.containing(
        marks.select("device_key", "start_ps", end_ps=_START + 1), gaps, "device_key"
    )
    marks = marks.select("device_key", "step", at=in_gap["end_ps_right"].fill_null(marks["start_ps"]))
    bounds = cores.select("device_key", "start_ps", "end_ps")
    marks = marks.join(bounds, on="device_key").select("device_key", "step", pl.col("at").clip(_START, _END))
    first, last = (cores.select("device_key", at=each) for each in ("start_ps", "end_ps"))
    marks = marks.sort("device_key", "at", "step")
    return pl.concat([first, marks, last], how="diagonal").with_row_index("row")


def _along_cores(shard: Shard, starts: pl.DataFrame, gaps: pl.DataFrame, side: pl.DataFrame) -> pl.LazyFrame:
    """An edge from each point of a core to its next. The length leaves out the time that the core waited."""
    awaited = side.drop_nulls("end_ps")
    points = pl.concat(
        [
            _steps(shard, gaps).select("device_key", "at", "step", target=point(Kind.STEP)),
            starts.select("device_key", at="end_ps", target=point(Kind.START)),
            starts.drop_nulls("start_ps").select("device_key", at="start_ps", target=point(Kind.IDLE)),
            side.select("device_key", at="start_ps", target=point(Kind.ISSUE)),
            awaited.select("device_key", at="needed_ps", target=point(Kind.NEED)),
        ],
        how="diagonal",
    ).sort("device_key", "at", "target")
    edges = points.with_columns(
        source=pl.col("target").shift().fill_null(-1).over("device_key"),
        start_ps=pl.col("at").shift().fill_null(pl.col("at")).over("device_key"),
        end_ps="at",
    )
    blocked = awaited.select("device_key", start_ps="blocked_ps", end_ps="needed_ps")
    waiting = pl.concat([gaps.select(blocked.columns), blocked])
    # The start and done ops of a transfer take the core's own time.
    moving = intervals.subtract(transfers.moving_ops(shard, True), waiting, "device_key")
    for activity in ("collective", "copy"):
        own = intervals.intersect(moving, states.state(shard, activity), "device_key")
        edges = intervals.covered(edges, own, "device_key").rename({"covered_ps": f"{activity}_ps"})
    edges = intervals.covered(edges, waiting, "device_key")
    return edges.lazy().with_columns(
        length_ps=_END - _START - pl.col("covered_ps"), lane=pl.lit("core"), cause=pl.lit("compute")
    )


def _beside_cores(side: pl.DataFrame) -> list[pl.LazyFrame]:
    """The edges of side work: from its ISSUE to its BEGIN and FINISH, and back to the core's NEED."""
    begin, finish = (point(Kind.BEGIN), "start_ps"), (point(Kind.FINISH), "end_ps")
    # Collectives that did not overlap are taken to share a stream.
    queue = side.filter(cause="collective").drop_nulls("end_ps")
    queue = queue.with_columns(pl.col("row", "end_ps").shift().over("device_key").name.prefix("last_"))
    work: dict[str, pl.Expr | str] = {
        "lane": pl.lit("side"),
        "cause": "cause",
        "name": "name",
        "event_id": "event_id",
        "step": "step",
    }
    return [
        _edges(side, (point(Kind.ISSUE), "start_ps"), begin, cause="cause", event_id="event_id", step="step"),
        _edges(
            queue.filter(pl.col("last_end_ps") <= _START),
            (point(Kind.FINISH, "last_row"), "last_end_ps"),
            begin,
        ),
        _edges(side, begin, finish, length_ps=_END - _START, **work),
        _edges(side, finish, (point(Kind.NEED), "needed_ps")),
    ]


def _starts(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """The programs whose `launch_ps` is known. Each starts at `end_ps`.

    One that ends a gap was launched then, and has the gap's columns. One that was launched while its core
    was still busy has a null `start_ps`.
    """
    launched = waits.launches(shard).select("device_key", "start_ps", "launch_ps", end_ps=_START)
    queued = intervals.containing(
        launched, gaps.select("device_key", "start_ps", end_ps=_END + 1, in_gap=True), "device_key"
    )
    queued = queued.filter(pl.col("in_gap").is_null()).select(
        "device_key", "end_ps", pl.col("launch_ps").clip(upper_bound=_END)
    )
    first_points = pl.concat([gaps.with_columns(launch_ps=_END), queued], how="diagonal").sort(
        "device_key", "launch_ps", "end_ps"
    )
    return devices.described(shard, first_points, "host_key").with_row_index("row")


def _with_host_time(shard: Shard, starts: pl.DataFrame) -> pl.DataFrame:
    """Add the device's previous launch, `last_row` and `last_launch_ps`, and the host's `busy_ps` since."""
    cores = starts.select("device_key").join(
        waits.main_cores(shard), on="device_key", how="left", maintain_order="left"
    )
    starts = starts.with_columns(
        cores["lead"],
        pl.col("shift").fill_null(cores["shift"]),
        pl.col("row", "launch_ps").shift().over("device_key").name.prefix("last_"),
    )
    between = starts.select(
        "host_key",
        start_ps=pl.coalesce("last_launch_ps", "launch_ps") + pl.col("shift"),
        end_ps=pl.col("launch_ps") + pl.col("shift"),
    )
    waited = waits.host_waits(shard)
    unblocked = _END - _START - intervals.covered(between, waited, "host_key")["covered_ps"]
    visible_work = intervals.subtract(waits.host_work(shard), waited, "host_key")
    worked = intervals.covered(between, visible_work, "host_key")["covered_ps"]
    # A host that only keeps its lead on a busy core is held back unseen, so just its visible work counts.
    pace, core_pace = (pl.col(name).diff().median().over("device_key") for name in ("launch_ps", "end_ps"))
    # A host that launches no faster than its core works gains no lead.
    is_held_back = starts.select(_START.is_null() & (pace > (1 - NOISE) * core_pace)).to_series()
    busy = between.select(busy_ps=pl.when(is_held_back).then(worked).otherwise(unblocked))
    return starts.with_columns(
        busy.to_series(), pl.col("cause").backward_fill().over("device_key").fill_null("host")
    )


def _synced(shard: Shard, starts: pl.DataFrame) -> pl.DataFrame:
    """The launches that follow a wait, with the row of that `join` and when it ended, `joined_ps`.

    A host with events waits for all of its devices whose gaps overlap. Of any other host that is not known,
    so each of its devices has joins of its own.
    """
    idle, resumed = _START + pl.col("lead"), _END + pl.col("lead")  # by the clock that the devices share
    follows_all = (resumed.cum_max().shift() <= idle).fill_null(True)
    is_apart = (~idle_stretches.has_host_events(shard) | follows_all).over("host_key")
    synced = starts.filter("is_sync").sort("host_key", idle, "row").with_columns(turn=is_apart.cum_sum())
    is_joined = (idle.max() <= resumed.min()).over("turn")
    return synced.with_columns(
        joined_ps=pl.when(is_joined).then(idle.max().over("turn") - pl.col("lead")).otherwise(_START),
        join=pl.when(is_joined).then(pl.col("row").last().over("turn")).otherwise("row"),
    )


def _along_hosts(shard: Shard, starts: pl.DataFrame) -> list[pl.LazyFrame]:
    """The edges into each LAUNCH, from the one before and from any JOIN, and on to its START."""
    starts = _with_host_time(shard, starts)
    synced = _synced(shard, starts)
    launch, join = (point(Kind.LAUNCH), "launch_ps"), (point(Kind.JOIN, "join"), "joined_ps")
    work: dict[str, pl.Expr | str] = {"lane": pl.lit("host"), "cause": "cause", "name": "name"}
    chained = starts.filter((pl.col("shows_wait") | ~pl.col("is_sync")).fill_null(True))
    last_launch = point(Kind.LAUNCH, "last_row"), "last_launch_ps"
    return [
        _edges(chained, last_launch, launch, length_ps="busy_ps", **work),
        _edges(synced, (point(Kind.IDLE), "start_ps"), join),
        _edges(synced, join, launch, length_ps=pl.col("launch_ps") - pl.col("joined_ps"), **work),
        _edges(starts, launch, (point(Kind.START), "end_ps"), unknown_ps="unknown_ps"),
    ]


@remembered
def edges(shard: Shard) -> pl.DataFrame:
    """The shard's edges, as `EDGES`, on the ops' clock. A core's first edge has the source -1."""
    gaps, side = waits.gaps(shard), side_work(shard).with_row_index("row")
    starts = _starts(shard, gaps)
    parts = [_along_cores(shard, starts, gaps, side), *_beside_cores(side), *_along_hosts(shard, starts)]
    all_edges = pl.concat([pl.LazyFrame(schema=EDGES), *parts], how="diagonal_relaxed").select(list(EDGES))
    return all_edges.cast(EDGES).collect(engine="in-memory")
