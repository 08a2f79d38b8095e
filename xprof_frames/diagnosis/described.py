"""The part of a run that its headline figures describe: its steady steps, or else all of it."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.idle import idle_causes
from xprof_frames.answers.timeline import overlap, steps
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, through
from xprof_frames.tables.timeline import steady, step_windows
from xprof_frames.tables.timeline.states import PARTS

DEVICE = ["run", "host", "device"]
# Where steps are only runs of a module, a single one is no sign that the rest of the trace matters less.
_LEAST_STEADY_STEPS = pl.when(source="module").then(2).otherwise(1)
HAS_STEADY_LOOP = (pl.col("steady_steps") >= _LEAST_STEADY_STEPS).fill_null(False)
TIMES = ["total_time_ps", *PARTS, "offload_wait_ps"]


def described(plan: Plan) -> Plan:
    """The plan, on the steady steps of each run that has a loop, and on all of any other run."""

    def on_steady_steps(of_steps: pl.DataFrame) -> Plan:
        looping = frozenset(of_steps.filter(HAS_STEADY_LOOP)["run"])
        viewed: Plan = through(steady.View(looping), plan) if looping else plan
        return viewed

    return After(steps.per_run(), on_steady_steps)


def _devices(times: pl.DataFrame, of_steps: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """Where a run has a loop, only the devices that take part in it count."""
    main = times.filter(~pl.col("is_helper")).select(*DEVICE, pl.col(TIMES).cast(pl.Float64))
    looping = of_steps.filter(HAS_STEADY_LOOP)
    return pl.concat(
        [
            main.join(looping, on="run", how="anti"),
            main.join(looping, on="run", how="semi").join(windows, on=DEVICE, how="semi"),
        ]
    ).sort(DEVICE)


def devices() -> Plan:
    """The `TIMES` of each device that stands for its run."""
    times = described(PerShard(overlap.of_devices))
    return Combined(_devices, times, steps.per_run(), PerShard(step_windows.in_brief))


def _on_devices(rows: pl.DataFrame, counted: pl.DataFrame) -> pl.DataFrame:
    return rows.join(counted, on=DEVICE, how="semi", maintain_order="left")


def idle_by_cause() -> Plan:
    """The idle `time_ps` of the devices that stand for their run, by `cause` and `subject`."""
    return Combined(
        _on_devices, described(idle_causes.plan(["host", "device", "cause", "subject"])), devices()
    )


def shares(times: pl.DataFrame, counted: pl.DataFrame, keys: Sequence[str] = ()) -> pl.DataFrame:
    """The `time_ps` of each run and group, as a `share` of the time of the run's counted devices."""
    totals = counted.group_by("run").agg(pl.col("total_time_ps").sum())
    return (
        times.group_by("run", *keys, maintain_order=True)
        .agg(pl.col("time_ps").cast(pl.Float64).sum())
        .join(totals.filter(pl.col("total_time_ps") > 0), on="run", maintain_order="left")
        .select("run", *keys, share=pl.col("time_ps") / pl.col("total_time_ps"))
    )
