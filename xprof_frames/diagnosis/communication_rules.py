"""Rules about devices that wait for each other, or for data to move."""

from collections.abc import Iterator

import polars as pl

from xprof_frames.diagnosis.described import DEVICE, LEAST_SHARE
from xprof_frames.diagnosis.evidence import (
    SHARE,
    TIME,
    Finding,
    Row,
    at_line,
    largest,
    led_by,
    line_of,
    rows_of,
)
from xprof_frames.support.cutoffs import NOTABLE
from xprof_frames.support.frames import computed
from xprof_frames.support.units import bytes_text, shorten

_WAYS = {"to_host": "to the host", "to_device": "from the host", "between_devices": "between devices"}
_SMALL_BYTES, _MANY = 10**6, 10  # Below a megabyte, latency sets a collective's time.
_SHARE = pl.col("share")


def _lateness(late: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    """Each run's worst straggler, with the share of the time that the others wait for it `in_collectives`."""
    is_late = pl.col("is_straggler").fill_null(False)
    exposed = pl.col("exposed_collective_ps") / pl.col("total_time_ps")
    excess = (exposed.filter(~is_late).median().over("run") - exposed).clip(0)
    return computed(
        devices.lazy()
        .join(late.lazy(), on=DEVICE, how="left")
        .with_columns(
            share="lost_share",
            in_collectives=excess * (1 - is_late.mean().over("run")),
            hosts=pl.n_unique("host").over("run"),
        )
        .filter(is_late)
        .sort(-_SHARE.round(12), *DEVICE)
        .unique("run", keep="first", maintain_order=True)
    )


def straggler(
    late: pl.DataFrame, devices: pl.DataFrame, waits: pl.DataFrame, split: pl.DataFrame
) -> Iterator[Finding]:
    """One device or host keeps the others waiting."""
    if not late["is_straggler"].any():
        return
    idle = (
        waits.filter(rule="straggler")
        .drop_nulls("subject")
        .group_by("run", "host", "subject")
        .agg(of_subject=_SHARE.sum())
    )
    reasons = idle.sort("of_subject", "subject").unique(["run", "host"], keep="last")
    worst = (
        _lateness(late, devices)
        .join(reasons, on=["run", "host"], how="left")
        .join(split.select("run", "mean_step_time_ps"), on="run")
    )
    for row in worst.iter_rows(named=True):
        place = f"{row['host']} {row['device']}" if row["hosts"] > 1 else row["device"]
        if row["mean_step_time_ps"]:
            how = f"is {TIME} late per step"
        else:
            how = f"comes last in {row['last_share']:.0%} of {row['basis']}"
        # What the late host did is named only if it took more than half of the lost time.
        if 2 * (row["of_subject"] or 0) > row["share"]:
            how += f", in {shorten(row['subject'], 30)}"
            advice = (
                "Move that work off this host's loop, to another thread, or make it as fast as on the others."
            )
        else:
            advice = (
                "Compare its ops and idle causes with the others': uneven shards, a slower loader, "
                "extra work on one process, or throttled hardware."
            )
        message = f"{place} {how}, and the others wait for it {SHARE} of the time"
        yield Finding(row["run"], place, row["share"], message, advice, rows_of("stragglers", row))


def _moves(ops: pl.DataFrame, devices: pl.DataFrame, rule: str) -> pl.DataFrame:
    """Each run's most exposed transfer of a rule, with the `share` of all, and their sizes per step."""
    once = pl.struct("program_id", "name").is_first_distinct()
    is_alike = once & pl.col("direction").eq_missing(pl.col("direction").first())
    return computed(
        ops.lazy()
        .filter(rule=rule)
        .sort(-_SHARE.round(12), "name")
        .group_by("run")
        .agg(
            pl.first("name", "kind", "direction", "framework_op", "user_file", "user_line"),
            _SHARE.sum(),
            pl.col("moved_bytes", "transfers").filter(is_alike).sum(),
        )
        .join(devices.lazy().group_by("run").agg(pl.sum("steps")), on="run")
        .with_columns(
            pl.when(pl.col("steps") > 0)
            .then(pl.col("moved_bytes", "transfers") / pl.col("steps"))
            .name.keep()
        )
    )


def _collective_advice(row: Row) -> tuple[str, str]:
    """What is special about these collectives, as the end of a message, and what to try."""
    count, size = row["transfers"] or 0, row["moved_bytes"] or 0
    if count >= _MANY and 0 < size < count * _SMALL_BYTES:
        return (
            f"; a step has {count:,.0f} of {bytes_text(size / count)} on average, "
            "too small for their latency",
            "Combine them: move collectives out of loops, reduce a whole pytree at once, or shard small "
            "arrays less.",
        )
    if row["kind"] == "all-to-all" and "all_to_all" not in (row["framework_op"] or "all_to_all"):
        return (
            "; the compiler added it to change a sharding",
            "Give the array the same sharding where it is made and where it is used, with "
            "with_sharding_constraint.",
        )
    return "", (
        "Overlap them with compute, send less (16-bit gradients, another sharding), "
        "or give each device more work per collective."
    )


def exposed_collective(
    ops: pl.DataFrame, devices: pl.DataFrame, waits: pl.DataFrame, late: pl.DataFrame
) -> Iterator[Finding]:
    """Collectives run while nothing computes. The wait for a straggler or a pause is left to their rules."""
    if float(ops["share"].filter(ops["rule"] == "exposed_collective").sum()) < LEAST_SHARE:
        return
    is_pause = pl.col("rule") != "straggler"
    at_barriers = _SHARE.filter(pl.col("cause") == "other_devices").sum()
    paused = waits.group_by("run").agg(
        paused=(pl.col("waiting").filter(is_pause).sum() - at_barriers).clip(0)
    )
    parts = _moves(ops, devices, "exposed_collective").join(paused, on="run", how="left")
    parts = parts.join(_lateness(late, devices).select("run", "in_collectives"), on="run", how="left")
    for row in largest(parts.with_columns(_SHARE - pl.sum_horizontal("paused", "in_collectives"))):
        kind = f" ({row['kind']})" if row["kind"] and not row["name"].startswith(row["kind"]) else ""
        besides = ", besides the wait for the straggler" if row["in_collectives"] else ""
        special, advice = _collective_advice(row)
        where = f"{led_by(row['name'])}{kind}{at_line(row['user_file'], row['user_line'])}"
        message = f"Exposed collectives cost {SHARE} of the time{besides}{where}{special}"
        yield Finding(
            row["run"],
            row["name"],
            row["share"],
            message,
            advice,
            rows_of("collectives", row),
            **line_of(row),
        )


def exposed_copy(ops: pl.DataFrame, devices: pl.DataFrame, waits: pl.DataFrame) -> Iterator[Finding]:
    """Copies run while nothing else does, or the host's transfers hold back the next program."""
    if sum(each["share"].filter(each["rule"] == "exposed_copy").sum() for each in (ops, waits)) < LEAST_SHARE:
        return
    on_host = waits.filter(rule="exposed_copy").group_by("run").agg(_SHARE.sum())
    for row in largest(pl.concat([_moves(ops, devices, "exposed_copy"), on_host], how="diagonal")):
        advice = "Keep the data on the device, or start each copy earlier so that compute hides it."
        if row["name"] is None:
            where, other, query = "", "exposed copies", rows_of("idle_causes", row, "cause = 'transfer'")
        else:
            where = f"{led_by(row['name'])}{at_line(row['user_file'], row['user_line'])}"
            if way := _WAYS.get(row["direction"]):
                where += (
                    f"; {bytes_text(size)} a step go {way}"
                    if (size := row["moved_bytes"])
                    else f"; it goes {way}"
                )
            other, query = "the host's transfers", rows_of("copies", row)
        if (rest := row["total"] - row["share"]) >= NOTABLE:
            where += f"; {other} are {rest / row['total']:.0%} of that"
        what = "Exposed copies cost" if row["name"] else "Devices wait for the host's transfers"
        yield Finding(
            row["run"],
            row["name"],
            row["total"],
            f"{what} {SHARE} of the time{where}",
            advice,
            query,
            **line_of(row),
        )


def offload_wait(offloaded: pl.DataFrame, split: pl.DataFrame) -> Iterator[Finding]:
    """TensorCores wait for SparseCores."""
    if not (split["offload_wait_share"] >= LEAST_SHARE).any():
        return
    waits = offloaded.group_by("run", name="launch_op").agg(pl.sum("tensorcore_wait_ps")).drop_nulls("name")
    worst = waits.sort(-pl.col("tensorcore_wait_ps"), "name").unique("run", keep="first")
    for row in largest(split.select("run", share="offload_wait_share").join(worst, on="run", how="left")):
        yield Finding(
            row["run"],
            row["name"],
            row["share"],
            f"TensorCores wait for SparseCores {SHARE} of the time{led_by(row['name'])}",
            "Launch the offload earlier, such as for the next step, or balance the SparseCores.",
            rows_of("offloads" if row["name"] else "overlap", row),
        )
