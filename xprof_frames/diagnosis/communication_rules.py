"""Rules about devices that wait for each other, or for data to move."""

from collections.abc import Iterator

import polars as pl

from xprof_frames.diagnosis.described import shares
from xprof_frames.diagnosis.evidence import Evidence, Finding, largest, led_by, rows_of
from xprof_frames.diagnosis.host_rules import late_hosts
from xprof_frames.support.units import shorten, time_text

_WAYS = {"to_host": " to the host", "to_device": " from the host", "between_devices": " between devices"}
_NOTABLE_SHARE = 0.01


def _worst_stragglers(found: Evidence) -> pl.DataFrame:
    late = found.stragglers.filter("is_straggler").sort("lost_share", descending=True, maintain_order=True)
    return late.unique("run", keep="first", maintain_order=True)


def straggler(found: Evidence) -> Iterator[Finding]:
    """One device or host keeps the others waiting."""
    idle = found.idle.join(late_hosts(found), on=["run", "host"]).drop_nulls("subject")
    reasons = idle.group_by("run", "host").agg(
        pl.col("subject").get(pl.col("time_ps").arg_max()), subject_ps=pl.col("time_ps").max()
    )
    hosts = found.devices.group_by("run").agg(pl.col("total_time_ps").mean(), hosts=pl.col("host").n_unique())
    late = _worst_stragglers(found).join(reasons, on=["run", "host"], how="left").join(hosts, on="run")
    # What the late host did is named only if it took more than half of the lost time.
    explains = pl.col("subject_ps") > pl.col("lost_share") * pl.col("total_time_ps") / 2
    for row in late.with_columns(pl.when(explains).then("subject")).iter_rows(named=True):
        place = f"{row['host']} {row['device']}" if row["hosts"] > 1 else row["device"]
        reason = f", after {shorten(row['subject'], 30)}" if row["subject"] else ""
        yield Finding(
            row["run"],
            place,
            row["lost_share"],
            f"{place} comes last in {row['last_share']:.0%} of {row['basis']}, "
            f"by {time_text(row['mean_late_ps'] or 0)} on average{reason}",
            "Compare its ops and idle causes with the others': uneven shards, a slower loader, "
            "extra work on one process, or throttled hardware.",
            rows_of("stragglers", row),
        )


def _exposed(found: Evidence, part: str, worst: pl.DataFrame) -> pl.DataFrame:
    """The share of a part of each run's time, beside the first row of `worst`."""
    total = shares(found.devices.rename({part: "time_ps"}), found.devices)
    return total.join(worst.unique("run", keep="first"), on="run", how="left", maintain_order="left")


def exposed_collective(found: Evidence) -> Iterator[Finding]:
    """Collectives run while nothing computes. The wait for a straggler is left to the rule `straggler`."""
    late = (
        found.stragglers.filter("is_straggler").group_by("run").agg(pl.col("lost_share").max(), late=pl.len())
    )
    counts = found.devices.group_by("run").len("devices")
    # Every device but the late ones waits.
    waiting = (pl.col("lost_share") * (1 - pl.col("late") / pl.col("devices"))).fill_null(0)
    parts = _exposed(found, "exposed_collective_ps", found.collectives).join(counts, on="run")
    parts = parts.join(late, on="run", how="left").with_columns(share=pl.col("share") - waiting)
    for row in largest(parts):
        kind = f" ({row['kind']})" if row["kind"] and not row["name"].startswith(row["kind"]) else ""
        besides = ", besides the wait for the straggler" if row["late"] else ""
        yield Finding(
            row["run"],
            row["name"],
            row["share"],
            f"Exposed collectives take {row['share']:.0%} of the time{led_by(row['name'])}{kind}{besides}",
            "Overlap them with compute, send less (16-bit gradients, another sharding), "
            "or give each device more work per collective.",
            rows_of("collectives", row),
        )


def exposed_copy(found: Evidence) -> Iterator[Finding]:
    """Copies run while nothing else does, or the host's transfers hold back the next program."""
    on_device = _exposed(found, "exposed_copy_ps", found.copies).with_columns(is_on_host=False)
    on_host = shares(found.idle.filter(cause="transfer"), found.devices).with_columns(is_on_host=True)
    for row in largest(pl.concat([on_device, on_host], how="diagonal")):
        if row["is_on_host"]:
            message = f"Devices wait for the host's transfers {row['share']:.0%} of the time"
            other, query = "exposed copies", rows_of("idle_causes", row, "cause = 'transfer'")
        else:
            way = _WAYS.get(row["direction"], "")
            message = f"Exposed copies take {row['share']:.0%} of the time{led_by(row['name'])}{way}"
            other, query = "the host's transfers", rows_of("copies", row)
        if (rest := row["total"] - row["share"]) >= _NOTABLE_SHARE:
            message += f"; {other} take {rest:.0%} more"
        advice = "Keep the data on the device, or start each copy earlier so that compute hides it."
        yield Finding(row["run"], row["name"], row["total"], message, advice, query)


def offload_wait(found: Evidence) -> Iterator[Finding]:
    """TensorCores wait for SparseCores."""
    waits = found.offloads.group_by("run", name="launch_op").agg(pl.col("tensorcore_wait_ps").sum())
    worst = waits.drop_nulls("name").sort("tensorcore_wait_ps", "name", descending=[True, False])
    for row in largest(_exposed(found, "offload_wait_ps", worst)):
        yield Finding(
            row["run"],
            row["name"],
            row["share"],
            f"TensorCores wait for SparseCores {row['share']:.0%} of the time{led_by(row['name'])}",
            "Launch the offload earlier, such as for the next step, or balance the SparseCores.",
            rows_of("offloads" if row["name"] else "overlap", row),
        )
