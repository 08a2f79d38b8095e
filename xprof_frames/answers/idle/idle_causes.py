"""Why the devices were idle."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.idle import idle_stretches
from xprof_frames.core import devices
from xprof_frames.core.running.answer import Answer, Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan, summed
from xprof_frames.core.schema import Table, integer, real, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum
from xprof_frames.support.errors import require
from xprof_frames.tables.timeline import states

IDLE_CAUSES = Table(
    "idle_causes",
    "cause and subject of the main cores' idle time, most time first in each run",
    "run",
    cause=text(", ".join(f"`{each}`" for each in idle_stretches.CAUSES) + ". See [idle time](idle.md)."),
    subject=text("The user's annotation or function; for `compile`, the compiled function."),
    time_ps=integer("Summed over devices. A device's causes add up to its `idle_ps` in `overlap`."),
    share=real("That over the total time of the run's devices, or of those of the row's host or device."),
    gaps=integer("The number of gaps that have a part in it."),
    note=text("What to turn on, where the trace cannot tell the cause or the subject."),
)
_KEYS = ("host", "device", "step", "cause", "subject")
_NO_HOST_EVENTS = "the trace has no host events: capture with host_tracer_level=2"
_NO_SUBJECT = "to name the code, wrap it in a TraceAnnotation; functions show with python_tracer_level=1"
_SUMS = [exact_sum("time_ps"), pl.col("gaps").sum(), pl.col("note").min()]


def _times(shard: Shard, keys: tuple[str, ...]) -> pl.DataFrame:
    """The idle time, the number of gaps and the note, by run and these keys."""
    cause = pl.col("cause")
    own_keys = [key for key in keys if key in ("step", "cause", "subject")]
    stretches = devices.described(shard, idle_stretches.stretches(shard), "host_key")
    is_nameless = cause.is_in(["input", "sync", "host"]) & pl.col("subject").is_null()
    note = (
        pl.when(cause == "unknown", ~idle_stretches.has_host_events(shard))
        .then(pl.lit(_NO_HOST_EVENTS))
        .when(is_nameless, pl.lit("subject" in keys))
        .then(pl.lit(_NO_SUBJECT))
    )
    per_device = (
        stretches.lazy()
        .with_columns(time_ps=pl.col("end_ps") - pl.col("start_ps"), note=note)
        .group_by("device_key", *own_keys)
        .agg(pl.col("time_ps").sum(), pl.col("note").min(), gaps=pl.col("gap").n_unique().cast(pl.Int64))
        .collect()
    )
    return devices.labelled(shard, per_device).group_by("run", *keys).agg(_SUMS)


def _totals(shard: Shard) -> pl.DataFrame:
    main = states.spans_of_main_cores(shard)
    return main.select("run", "host", "device", total=pl.col("duration_ps").cast(pl.Float64))


def _with_shares(times: pl.DataFrame, totals: pl.DataFrame, keys: tuple[str, ...]) -> pl.DataFrame:
    place = ["run", *(key for key in keys if key in ("host", "device"))]
    return (
        times.join(totals.group_by(place).agg(pl.col("total").sum()), on=place)
        .sort("run", -pl.col("time_ps"), *keys, nulls_last=True)
        .select("run", *keys, "time_ps", (pl.col("time_ps") / pl.col("total")).alias("share"), "gaps", "note")
    )


def plan(by: str | Sequence[str] = ("cause", "subject")) -> Plan:
    wanted = [by] if isinstance(by, str) else list(by)
    for key in wanted:
        require("key", key, _KEYS)
    keys = tuple(dict.fromkeys(wanted))
    times = PerShard(_times, (keys,), summed("run", *keys, sums=_SUMS))
    return Combined(_with_shares, times, PerShard(_totals), keys)


ANSWER = Answer(
    table=IDLE_CAUSES,
    plan=plan,
    unit="run",
    flags={"by": Flag("any of cause, subject, host, device and step", "names", ("cause", "subject"))},
    shown="host device step cause subject time_ps share gaps note",
    why_empty="no device was idle between its ops",
)
