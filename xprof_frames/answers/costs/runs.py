"""What a profile holds: runs, hosts, files and hardware."""

import polars as pl

from xprof_frames.backends.base import hardware
from xprof_frames.core import devices
from xprof_frames.core.host import Host
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import Combined, PerShard, Plan, distinct
from xprof_frames.core.schema import Column, Table, integer, text
from xprof_frames.core.shard import Shard

RUNS = Table(
    "runs",
    "run",
    "run",
    hosts=Column(pl.List(pl.String), "Its hosts."),
    files=Column(pl.List(pl.String), "The file of each."),
    hardware=text("The kind of device, or `CPU`; null for programs without a trace."),
    devices=integer("Devices that have events, SparseCores aside."),
    events=integer("Events, over all hosts."),
    start_time=Column(pl.Datetime("ns", "UTC"), "When its time axis starts, where the files tell."),
).and_more("`tag_<name>` for each tag of a store. Every other table and answer gets these too.")


def _names(shard: Shard) -> pl.DataFrame:
    return shard.names.select("run").unique(maintain_order=True)


def names() -> Plan:
    """A row with the `run` of each run, for answers that also list the runs in which they find nothing."""
    return PerShard(_names, fold=distinct)


def _axis_start_ns(host: Host) -> int | None:
    if host.start_time_ns is None:
        return None
    return host.start_time_ns - host.shift_ps // 1000


def _hosts(shard: Shard) -> pl.DataFrame:
    return devices.counts(shard).with_columns(
        hardware.hardware(shard.whole)["hardware"],
        file=pl.Series([host.file for host in shard.hosts], dtype=pl.String),
        start_time=pl.Series([_axis_start_ns(host) for host in shard.hosts], dtype=pl.Int64),
    )


def _runs(hosts: pl.DataFrame) -> pl.DataFrame:
    return RUNS.conform(
        hosts.group_by("run", maintain_order=True).agg(
            pl.col("hardware").unique().sort().str.join(", ").replace("", None),
            pl.col("devices", "events").sum(),
            pl.col("start_time").min(),
            hosts="host",
            files="file",
        )
    )


ANSWER = Answer(table=RUNS, plan=lambda: Combined(_runs, PerShard(_hosts)), unit="run")
