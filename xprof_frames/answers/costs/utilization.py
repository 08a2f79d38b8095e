"""`utilization`: the FLOPs of a run's steps, over what its devices could have done in that time."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.costs import given_costs, op_metrics, runs
from xprof_frames.answers.costs.given_costs import Costs, Given
from xprof_frames.answers.costs.group_by import PATHS
from xprof_frames.answers.costs.roofline import PEAK, checked_peaks
from xprof_frames.backends.base import hardware, memories
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.backends.base.costs import COSTS
from xprof_frames.backends.base.executions import DEFINITIONS, execution_column
from xprof_frames.core import devices, names
from xprof_frames.core.running.answer import DEPTH, Answer, Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan, summed
from xprof_frames.core.schema import Table, conform, integer, real, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import saturate
from xprof_frames.support.cutoffs import NEARLY_ALL
from xprof_frames.tables.ops import ops, rates, totals
from xprof_frames.tables.timeline import step_windows

UTILIZATION = Table(
    "utilization",
    "run, or group of `by` in it",
    "run",
    mfu=real("Model FLOPs utilization: `model_flops` over `time_ps` at the peak, from 0 to 1."),
    hfu=real("Hardware FLOPs utilization: the same for `flops`."),
    coverage=real("The part of `self_time_ps` whose FLOPs are known. Below 1, both may be too low."),
    model_flops=real("The model's FLOPs in that time, without recompute."),
    flops=real("The FLOPs that the devices spent in it."),
    time_ps=integer("The time of the steps that count, start to start, summed over the devices."),
    self_time_ps=integer("The time of the ops in them."),
    steps=integer("How many steps count; 0 where the time is from the first op to the last."),
    devices=integer("How many devices count."),
    peak_flops_per_s=real("The 16-bit peak of one device; of unlike devices, the mean over their time."),
    bandwidth_share=real("The known bytes of HBM over `time_ps` at `peak_bytes_per_s`."),
    peak_bytes_per_s=real("The HBM bandwidth of one device."),
    note=text("Why `mfu` is null, or what to know before you rely on it."),
).and_more("With `by`, its columns follow `run`. The `mfu` of groups of ops adds up to the run's.")

# The `basis` of a run's time, best first: steps from start to start, their durations, or the span of its ops.
_PERIODS, _DURATIONS, _SPAN = range(3)
_PLACES = ("host", "device", "step")  # the keys that divide the time, and not only the ops
_STEP = ["device_key", "step"]
_PEAKS = ("peak_flops_per_s", "peak_bytes_per_s")


def _step_times(shard: Shard, each_step: bool) -> pl.DataFrame:
    """The steps that may count, with their `time_ps`, its `basis`, and what to `remark` on them."""
    period, duration = pl.col("period_ps"), pl.col("duration_ps")
    usual_gap = (period - duration).filter("is_steady").median().over("device_key").cast(pl.Int64)
    steps = step_windows.windows(shard).lazy().filter(~pl.col("is_helper"), pl.col("device").is_not_null())
    time: pl.Expr
    remark: pl.Expr
    if each_step:
        basis = pl.lit(_PERIODS)
        time = pl.when(~pl.col("is_cut_off")).then(pl.coalesce(period, duration + usual_gap, duration))
        remark = (
            pl.when("is_cut_off")
            .then(pl.lit("the step is cut off"))
            .when(period.is_null())
            .then(pl.lit("the next start is unknown: over its duration and the usual gap"))
            .when("is_warmup")
            .then(pl.lit("a warm-up step"))
        )
    else:
        steps = steps.filter("is_steady")
        basis = pl.when(period.is_null()).then(_DURATIONS).otherwise(_PERIODS)
        time = pl.coalesce(period, duration)
        remark = pl.when(period.is_null()).then(pl.lit("no steady step has a next one: over its duration"))
    return steps.select(*_STEP, basis=basis, time_ps=time, remark=remark).collect(engine="in-memory")


def _times(shard: Shard, each_step: bool) -> pl.DataFrame:
    """A row per device and step, and one for each device's whole span, with the peaks of its host."""
    spans = devices.described(shard, ops.extents(shard), "is_helper", "device")
    spans = spans.filter(~pl.col("is_helper"), pl.col("device").is_not_null()).select(
        "device_key",
        basis=pl.lit(_SPAN),
        time_ps=pl.col("end_ps") - pl.col("start_ps"),
        remark=pl.lit("no steady steps: over the time from each device's first op to its last"),
    )
    times = devices.labelled(shard, pl.concat([_step_times(shard, each_step), spans], how="diagonal"))
    return times.join(
        hardware.hardware(shard.whole).select("run", "host", *_PEAKS), on=["run", "host"]
    ).select("run", *_PLACES, "basis", "time_ps", "remark", *_PEAKS)


def _per_definition(shard: Shard, split: Sequence[str], each_step: bool) -> pl.DataFrame:
    """The occurrences and times per definition, `basis` and these columns of single executions."""
    device_ops = ops.ops_of(shard, "device")
    ran = device_ops.executions
    bases = _step_times(shard, each_step).group_by(_STEP).agg(pl.col("basis").min())
    if not split:
        return totals.by_class_of_step(shard, bases, "basis", _SPAN)
    keys = {key: key.removeprefix("by_") for key in (*_STEP, *split)}
    return (
        ran.lazy()
        .with_columns(
            execution_column(ran, "occurrences"),
            *(ops.column(shard, device_ops, ran, name).alias(key) for key, name in keys.items()),
        )
        .join(bases.lazy(), on=_STEP, how="left")
        .group_by("op", pl.col("basis").fill_null(_SPAN), *split)
        .agg(pl.col("occurrences", "self_time_ps").sum(), time_ps=pl.col("duration_ps").sum())
        .collect(engine="streaming")
    )


def _work(shard: Shard, keys: tuple[str, ...], depth: int | None, costs: tuple[Given, ...]) -> pl.DataFrame:
    """The FLOPs, bytes of HBM and op time of each run, `basis` and group."""
    of_ops = [key for key in keys if key in ("host", *DEFINITIONS, *ops.DERIVED)]
    sums = _per_definition(shard, [key for key in keys if key not in of_ops], "step" in keys)
    needed = ["run", "core_type", "name", "category", "phase", *COSTS, *rates.COLUMNS, *memories.COLUMNS]
    described = dict.fromkeys([*needed, *of_ops, *given_costs.columns(costs)])
    rows = ops.definitions(shard, ops.ops_of(shard, "device"), *described)[sums["op"]].hstack(sums)
    rows = rows.filter(~is_helper()).with_columns(pl.col(COSTS).cast(pl.Float64) * pl.col("occurrences"))
    rows = memories.with_bytes(given_costs.applied(rows, costs))
    if depth is not None:
        paths = (key for key in keys if key in PATHS)
        rows = rows.with_columns(names.scope_to_depth(pl.col(key), depth).alias(key) for key in paths)
    is_known, is_own = pl.coalesce("flops", "model_flops").is_not_null(), ~rates.HOLDS_OPS
    is_start = pl.any_horizontal(pl.col("name", "category").str.contains("-start", literal=True))
    moves_bytes = ~pl.col("is_async_end") | is_start  # a done repeats the bytes of its start
    return (
        rows.lazy()
        .group_by("run", "basis", *keys)
        .agg(
            pl.col("flops").filter(is_own).sum(),
            pl.col("model_flops").filter(is_own, pl.col("phase").ne_missing("recompute")).sum(),
            pl.col("hbm").filter(is_own, moves_bytes).sum(),
            pl.col("self_time_ps").cast(pl.Int128).sum(),
            covered_ps=pl.col("self_time_ps").cast(pl.Int128).filter(is_known | ~is_own).sum(),
            costed_ops=(is_known & is_own).sum().cast(pl.Int64),
        )
        .collect(engine="in-memory")
    )


def _capacities(times: pl.LazyFrame, places: Sequence[str], peaks: Sequence[float | None]) -> pl.LazyFrame:
    """The time that counts, and the peaks during it. One device that lacks either leaves it unknown."""
    time = pl.col("time_ps").cast(pl.Float64)

    def mean_peak(name: str) -> pl.Expr:
        peak = pl.col(name)
        mean = pl.when(peak.min() == peak.max()).then(peak.min()).otherwise((peak * time).sum() / time.sum())
        return pl.when(peak.null_count() == 0).then(mean.fill_nan(None)).alias(name)

    return (
        times.filter(pl.col("basis") == pl.col("basis").min().over("run"))
        .with_columns(
            pl.lit(peak, pl.Float64).fill_null(pl.col(name)).alias(name)
            for name, peak in zip(_PEAKS, peaks, strict=True)
        )
        .group_by("run", *places)
        .agg(
            *map(mean_peak, _PEAKS),
            pl.col("remark").min(),
            time_ps=pl.when(time.null_count() == 0).then(saturate(pl.col("time_ps").cast(pl.Int128).sum())),
            steps=pl.col("step").drop_nulls().n_unique(),
            devices=pl.struct("host", "device").n_unique(),
        )
    )


def _note() -> pl.Expr:
    uncovered = ((1 - pl.col("coverage")) * 100).round().cast(pl.Int64)
    why_null = (
        pl.when(pl.col("self_time_ps").is_null())
        .then(pl.lit("no ops ran on a device"))
        .when(pl.col("model_flops").is_null())
        .then(pl.lit("no op has FLOPs, recorded or from HLO: pass costs"))
        .when(pl.col("time_ps").fill_null(0) <= 0)
        .then(pl.col("remark").fill_null("its ops have no place in time"))
        .otherwise(pl.lit("the device's peak is unknown: pass peak_flops_per_s"))
    )
    caveats = pl.concat_str(
        "remark",
        pl.when(pl.col("coverage") < NEARLY_ALL).then(
            pl.format("a lower bound: {}% of op time has no FLOPs", uncovered)
        ),
        pl.when(pl.max_horizontal("mfu", "hfu") > 1).then(
            pl.lit("above 1: a cost is too high, or the peak too low for its types")
        ),
        separator="; ",
        ignore_nulls=True,
    )
    return pl.when(pl.col("mfu").is_null()).then(why_null).otherwise(names.none_if_empty(caveats))


def _finished(
    work: pl.DataFrame,
    times: pl.DataFrame,
    all_runs: pl.DataFrame,
    keys: Sequence[str],
    peaks: Sequence[float | None],
) -> pl.DataFrame:
    places = [key for key in keys if key in _PLACES]
    best = times.lazy().group_by("run").agg(best=pl.col("basis").min())
    counted = (
        work.lazy()
        .join(best, on="run", how="left")
        .filter(pl.col("basis") <= pl.col("best").fill_null(_SPAN))
        .group_by("run", *keys)
        .agg(pl.exclude("basis", "best").sum())
    )
    flops = pl.col("flops", "model_flops")
    has_flops = (pl.col("costed_ops") > 0) & (flops.sum().over("run") > 0)
    seconds = pl.when(pl.col("time_ps") > 0).then(pl.col("time_ps") / rates.PS_PER_S)
    self_time = pl.col("self_time_ps").cast(pl.Float64)
    rated = (
        all_runs.lazy()
        .join(counted, on="run", how="left")
        .join(_capacities(times.lazy(), places, peaks), on=["run", *places], how="left", nulls_equal=True)
        .with_columns(pl.when(has_flops).then(flops).name.keep())
        .with_columns(
            mfu=pl.col("model_flops") / seconds / pl.col("peak_flops_per_s"),
            hfu=pl.col("flops") / seconds / pl.col("peak_flops_per_s"),
            bandwidth_share=pl.when(pl.col("hbm").sum().over("run") > 0).then(
                pl.col("hbm") / seconds / pl.col("peak_bytes_per_s")
            ),
            coverage=(pl.col("covered_ps").cast(pl.Float64) / self_time).fill_nan(None),
            self_time_ps=saturate(pl.col("self_time_ps")),
        )
        .with_columns(note=_note())
        .sort("run", *places, -self_time, *(key for key in keys if key not in places), nulls_last=True)
        .collect(engine="in-memory")
    )
    of_keys = {name: dtype for name, dtype in op_metrics.key_schema(keys).items() if name != "core_type"}
    return conform(rated, pl.Schema({**of_keys, **UTILIZATION.schema}))


def _shown_keys(by: Sequence[str]) -> list[str]:
    return [key for key in op_metrics.group_keys(by, tags=by) if key not in ("run", "core_type")]


def plan(
    by: str | Sequence[str] = "run",
    depth: int | None = None,
    costs: Costs = None,
    peak_flops_per_s: float | str | None = None,
    peak_bytes_per_s: float | str | None = None,
) -> Plan:
    peak_flops_per_s, peak_bytes_per_s = checked_peaks(peak_flops_per_s, peak_bytes_per_s)
    keys, given = op_metrics.checked_keys(by, depth), given_costs.parsed(costs)
    work = PerShard(_work, (keys, depth, given), summed("run", "basis", *keys))
    times = PerShard(_times, ("step" in keys,))
    whole = Combined(_finished, work, times, runs.names(), keys, (peak_flops_per_s, peak_bytes_per_s))
    return given_costs.checked(whole, given)


ANSWER = Answer(
    table=UTILIZATION,
    plan=plan,
    unit="run",
    flags={
        "by": Flag("run (default), step, device, layer, phase, or any columns of ops", "names", "run"),
        "depth": DEPTH,
        "costs": given_costs.COSTS,
        "peak_flops_per_s": PEAK,
        "peak_bytes_per_s": PEAK,
    },
    shown_for_by=_shown_keys,
    shown="mfu hfu coverage model_flops time_ps steps devices peak_flops_per_s note",
)
