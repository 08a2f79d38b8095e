"""The graphs of all hosts of a run, joined at their meetings and put on one clock."""

from dataclasses import dataclass

import polars as pl

from xprof_frames.answers.communication import meetings
from xprof_frames.answers.replay import graph, waits
from xprof_frames.answers.replay.graph import Kind, is_kind, point
from xprof_frames.core import devices
from xprof_frames.core.running.runner import Combined, PerShard, Plan, through, together
from xprof_frames.core.shard import Shard

DEVICE = ["run", "host", "device"]
_NO_HOSTS = Shard.of()
_START, _END = pl.col("start_ps"), pl.col("end_ps")


@dataclass(frozen=True)
class _Modelled:
    """A view with no filter, since what a filter removed still held up the rest.

    It is empty if it has no host of these runs. None stands for all runs.
    """

    runs: frozenset[str] | None

    def __call__(self, shard: Shard) -> Shard:
        is_wanted = self.runs is None or any(host.run in self.runs for host in shard.hosts)
        return shard.whole if is_wanted else _NO_HOSTS


def _edges(shard: Shard) -> pl.DataFrame:
    joined = graph.edges(shard).join(
        waits.main_cores(shard).select("device_key", "lead"), on="device_key", maintain_order="left"
    )
    return devices.labelled(shard, joined).drop("device_key", "host_key")


def _with_meetings(edges: pl.DataFrame, met: pl.DataFrame) -> pl.DataFrame:
    """Add a MEETING point for each collective and barrier, which its members reach when the last has begun.

    A member's own edge then keeps only the time after that.
    """
    ids = met.drop_nulls("meeting_id").select("run", "host", pl.col("event_id", "meeting_id").cast(pl.Int64))
    begun = edges.filter(is_kind(Kind.BEGIN), is_kind(Kind.ISSUE, "source"))
    begun = begun.with_columns(pl.col("event_id").cast(pl.Int64)).join(
        ids, on=["run", "host", "event_id"], how="left", maintain_order="left"
    )
    # Barriers have no meeting id. The nth of a step meets the nth of that step on every device.
    is_barrier = pl.col("cause") == "other_devices"
    turn = pl.when(is_barrier).then(is_barrier.cum_sum().over(*DEVICE, "step"))
    meeting = pl.struct("run", "meeting_id", "step", turn=turn).rank("dense")
    members = (
        begun.with_columns(meeting=pl.when(is_barrier | pl.col("meeting_id").is_not_null()).then(meeting))
        .drop_nulls("meeting")
        .select(
            *DEVICE,
            "shift",
            begin="target",
            begun_ps=_END,
            meeting=point(Kind.MEETING, "meeting"),
            met_ps=_END.max().over("meeting"),
        )
    )
    joined = edges.join(
        members.drop("shift"),
        left_on=[*DEVICE, "source"],
        right_on=[*DEVICE, "begin"],
        how="left",
        maintain_order="left",
    )
    waited = pl.col("met_ps") < _END
    joined = joined.with_columns(
        length_ps=pl.when(waited).then(_END - pl.col("met_ps")).otherwise("length_ps")
    )
    arriving = members.select(
        *DEVICE,
        "shift",
        source="begin",
        target="meeting",
        start_ps="begun_ps",
        end_ps="met_ps",
        length_ps=pl.lit(0, pl.Int64),
        saved_share=0.0,
    )
    leaving = joined.filter(waited).with_columns(source="meeting", start_ps="met_ps")
    return pl.concat([joined, arriving, leaving], how="diagonal").select(edges.columns)


def _numbered(edges: pl.DataFrame) -> pl.DataFrame:
    """Add and sort by `from_point` and `to_point`, which count the points of all runs in order of time."""
    ends = pl.concat(
        edges.select("run", at=time, kind=name, host=pl.when(~is_kind(Kind.MEETING, name)).then("host"))
        for name, time in (("source", "start_ps"), ("target", "end_ps"))
    )
    numbers = ends.select(pl.struct(pl.all()).rank("dense") - 1).to_series()
    joined = edges.with_columns(from_point=numbers[: edges.height], to_point=numbers[edges.height :])
    return joined.filter(pl.col("from_point") < pl.col("to_point")).sort("to_point", "from_point")


def _joined(given: dict[str, pl.DataFrame], savings: pl.DataFrame | None) -> pl.DataFrame:
    """The edges of all hosts as one graph on one clock, each with its `saved_share`."""
    edges, met = given["edges"], given["met"]
    if savings is None:
        edges = edges.with_columns(saved_share=pl.lit(0.0))
    else:
        keys = [name for name in savings.columns if name != "saved_share"]
        edges = edges.join(savings.unique(keys), on=keys, how="left", nulls_equal=True, maintain_order="left")
    offsets = met.group_by(meetings.HOST).agg(pl.col("clock_offset_ps").max())
    edges = edges.join(offsets, on=meetings.HOST, how="left", maintain_order="left")
    edges = edges.with_columns(pl.col("saved_share").fill_null(0), shift=pl.col("lead") - meetings.OFFSET)
    edges = edges.with_columns(pl.col("start_ps", "end_ps") + pl.col("shift")).drop("lead", "clock_offset_ps")
    return _numbered(_with_meetings(edges, met))


def on_stepping_devices(rows: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """The rows of the devices that have steps, or of all devices in a run without steps."""
    return pl.concat([rows.join(windows, on=DEVICE, how="semi"), rows.join(windows, on="run", how="anti")])


def all_meetings(runs: frozenset[str] | None = None) -> Plan:
    """The meetings of all collectives, whatever the filter."""
    met: Plan = through(_Modelled(runs), meetings.plan())
    return met


def parts(runs: frozenset[str] | None) -> Plan:
    """What `plan` asks of the shards."""
    return together(edges=through(_Modelled(runs), PerShard(_edges)), met=all_meetings(runs))


def plan(savings: pl.DataFrame | Plan | None = None, runs: frozenset[str] | None = None) -> Plan:
    """The edges, each after all that lead to it. `shift` is what was added to the times of a device's ops.

    With `runs`, others may get no edges or only some.
    """
    return Combined(_joined, parts(runs), savings)
