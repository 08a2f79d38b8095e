"""The chain of stretches that sets the time of each step."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.costs.group_by import PATHS, check_depth, key_columns
from xprof_frames.answers.replay import dependencies, waits
from xprof_frames.answers.replay.dependencies import DEVICE
from xprof_frames.answers.timeline import steps
from xprof_frames.backends.base.executions import DEFINITIONS
from xprof_frames.core import devices, names
from xprof_frames.core.running.answer import DEPTH, Answer, Flag
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, through
from xprof_frames.core.schema import Table, conform, flag, integer, shared, text
from xprof_frames.core.shard import Shard, unfiltered
from xprof_frames.support.arrays import exact_sum
from xprof_frames.tables.host import module_runs
from xprof_frames.tables.ops import ops

CRITICAL_PATH = Table(
    "critical_path",
    "stretch of the path, in order of time. Those of a step add up to its time",
    "run",
    step=integer(
        "The step, from its earliest start on any device to the next one's; null in a run without steps."
    ),
    host=text("Where the stretch lies."),
    device=text("The device that works, or whose launch the host prepares."),
    name=text("The program, the transfer, or the host's function; else the cause."),
    cause=text(
        "`compute`, `collective`, `copy`, `offload`, `late_start`, or a cause of [idle time](idle.md)."
    ),
    start_ps=integer("The start, by the clock of the run's first host."),
    **shared("end_ps", "duration_ps"),
    is_steady=flag("Whether its step is."),
    offset_ps=integer("What was added to the times of that device's ops."),
).and_more("With `by`, a row is a group, with its `time_ps` on the path and its `share` of the path.")
_START, _END = pl.col("start_ps"), pl.col("end_ps")
_OF_PATH = ("step", "host", "device", "cause")
_OF_OPS = [name for name in ops.OPS.columns if name in (*DEFINITIONS, *ops.DERIVED) and name not in _OF_PATH]


def _walked(edges: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """The edges of the path: back from each run's last point, along the edge that allowed each point last."""
    binding = edges.sort(_START + pl.col("length_ps"), "from_point").unique("to_point", keep="last")
    sources = dict(zip(binding["to_point"], binding["from_point"], strict=True))
    passed = []
    on_cores = dependencies.on_stepping_devices(edges.filter(lane="core"), windows)
    for point in on_cores.group_by("run").agg(pl.col("to_point").max())["to_point"]:
        while point in sources:
            passed.append(point)
            point = sources[point]
    return binding.filter(pl.col("to_point").is_in(passed)).sort("to_point")


def _step_spans(edges: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """Each step from its earliest start on any device to the next one's. A run without steps is one span."""
    ends = edges.filter(lane="core").group_by("run").agg(_START.min(), _END.max())
    shifts = edges.select(*DEVICE, "shift").unique(DEVICE)
    stretches = (
        windows.join(shifts, on=DEVICE)
        .with_columns(pl.col("start_ps", "end_ps") + pl.col("shift"))
        .group_by("run", "step")
        .agg(
            _START.min(),
            _END.max(),
            pl.col("is_steady").all(),
            (_START + pl.col("period_ps")).min().alias("next"),
        )
        .sort("run", "start_ps")
        .with_columns(end_ps=pl.coalesce("next", _END))
    )
    return pl.concat([stretches.drop("next"), ends.join(stretches, on="run", how="anti")], how="diagonal")


def _programs(shard: Shard) -> pl.DataFrame:
    """When each `module` began on a main core, by the ops' clock."""
    runs = module_runs.module_runs(shard).join(
        waits.main_cores(shard).select("device_key", "lead"), on="device_key"
    )
    return devices.labelled(shard, runs).select(*DEVICE, "module", began_ps=_START - pl.col("lead"))


def _path(edges: pl.DataFrame, windows: pl.DataFrame, programs: pl.DataFrame) -> pl.DataFrame:
    """The path as rows: its edges, cut at steps and merged while their name and cause stay the same."""
    spans, path = _step_spans(edges, windows), _walked(edges, windows).drop("step")
    bounds = spans.group_by("run").agg(first=_START.min(), last=_END.max())
    # Before the path begins, the others wait for its device. After it ends, the host finishes the last step.
    before = path.unique("run", keep="first").join(bounds, on="run")
    after = path.unique("run", keep="last").join(bounds, on="run")
    margins = [
        before.with_columns(start_ps="first", end_ps=_START, cause=pl.lit("late_start")),
        after.with_columns(start_ps=_END, end_ps="last", cause=pl.lit("host")),
    ]
    path = pl.concat([path, *(each.drop("name") for each in margins)], how="diagonal").filter(_END > _START)
    path = path.with_columns(pl.col("cause").fill_null("dispatch"), at=_END - pl.col("shift") - 1).sort("at")
    path = path.join_asof(
        programs.sort("began_ps"), left_on="at", right_on="began_ps", by=DEVICE, check_sortedness=False
    )
    name = pl.coalesce("name", pl.when(cause="compute").then("module"), "cause")
    keys = [*DEVICE, "step", "name", "cause"]
    return CRITICAL_PATH.conform(
        intervals.overlapping(path.with_columns(name=name), spans, "run")
        .with_columns(
            start_ps=pl.max_horizontal(_START, "start_ps_right"),
            end_ps=pl.min_horizontal(_END, "end_ps_right"),
        )
        .sort("run", "start_ps", "step")
        .group_by(pl.struct(keys).rle_id().alias("stretch"), maintain_order=True)
        .agg(pl.col(*keys, "start_ps", "is_steady").first(), _END.last(), offset_ps=pl.col("shift").first())
        .with_columns(duration_ps=_END - _START)
    )


def _stretches() -> Plan:
    return Combined(
        _path, dependencies.plan(), steps.of_main_cores(), through(unfiltered, PerShard(_programs))
    )


@dataclass(frozen=True, eq=False)
class _Path:
    """A frame as the argument of a query, which must hash."""

    frame: pl.DataFrame


def _op_times(working: pl.DataFrame, ran: pl.DataFrame) -> pl.DataFrame:
    """The `time_ps` of each `op` in each `stretch`. Ops that overlap share the stretch's `covered_ps`."""
    time = pl.col("time_ps")
    times = (
        intervals.overlapping(working, ran, "device_key")
        .group_by("stretch", "op")
        .agg(pl.col("covered_ps").first(), time_ps=pl.col("overlap_ps").sum())
        .sort("stretch", "op")
    )
    # The running sum is rounded, so that the shares add up exactly.
    running = (time.cum_sum() / time.sum() * pl.col("covered_ps")).round().cast(pl.Int64)
    times = times.with_columns(time_ps=running.over("stretch"))
    return times.with_columns((time - time.shift(fill_value=0)).over("stretch"))


def _shared_out(shard: Shard, path: _Path, of_ops: tuple[str, ...]) -> pl.DataFrame:
    """The path's time on these hosts, in rows for ops, for the gaps between them, and for other stretches."""
    cores = waits.main_cores(shard).select(*DEVICE, "device_key")
    mine = path.frame.join(cores, on=DEVICE).with_row_index("stretch")
    mine = mine.with_columns(pl.col("start_ps", "end_ps") - pl.col("offset_ps"))
    ran = ops.timed(shard).filter(pl.col("self_time_ps") == pl.col("duration_ps"))
    ran = ran.select("device_key", "op", "start_ps", "end_ps")
    working = mine.filter(cause="compute").select("stretch", "device_key", "start_ps", "end_ps")
    working = intervals.covered(working, ran, "device_key")
    times = _op_times(working, ran)
    known = ops.facts(shard, *dict.fromkeys([*of_ops, "name", "activity", "device_key"]))
    of_transfers = mine.filter(pl.col("cause") != "compute").join(
        known.unique(["device_key", "name"], keep="first"), on=["device_key", "name"], how="left"
    )
    places = mine.select("stretch", "run", *_OF_PATH)
    between = mine.join(working.select("stretch", "covered_ps"), on="stretch").with_columns(
        duration_ps=pl.col("duration_ps") - pl.col("covered_ps"),
        cause=pl.lit("in_program"),
        name=pl.lit("in_program"),
    )
    parts = [
        times.hstack(known[times["op"]]).join(places, on="stretch").with_columns(cause="activity"),
        *(each.with_columns(time_ps="duration_ps") for each in (of_transfers, between)),
    ]
    return pl.concat(parts, how="diagonal_relaxed").select("run", *_OF_PATH, *of_ops, "time_ps")


def _grouped(times: pl.DataFrame, keys: tuple[str, ...], depth: int | None) -> pl.DataFrame:
    if depth is not None:
        times = times.with_columns(names.scope_to_depth(pl.col(key), depth) for key in keys if key in PATHS)
    time = pl.col("time_ps")
    stretches = times.filter(time > 0).group_by("run", *keys).agg(exact_sum("time_ps"))
    whole = ["run", "step"] if "step" in keys else ["run"]
    stretches = stretches.with_columns(share=time / time.sum().over(whole))
    types = {name: (CRITICAL_PATH.schema | ops.OPS.schema)[name] for name in ("run", *keys)}
    ordered = stretches.sort(*whole, -time, *keys, nulls_last=True)
    return conform(ordered, pl.Schema([*types.items(), ("time_ps", pl.Int64()), ("share", pl.Float64())]))


def group_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    """The columns that `by` stands for. An unknown name is refused."""
    keys = key_columns(by, ["op", *_OF_PATH, *_OF_OPS])
    return tuple(sorted(keys, key=lambda key: key == "program_id"))  # People look for the name first.


def plan(by: str | Sequence[str] | None = None, depth: int | None = None) -> Plan:
    keys = group_keys(by or [])
    check_depth(keys, depth)
    if not keys:
        return _stretches()

    def shared_out(path: pl.DataFrame) -> Plan:
        is_steady = pl.col("is_steady").fill_null(False)
        counted = path if "step" in keys else path.filter(is_steady | ~is_steady.any().over("run"))
        of_ops = tuple(key for key in keys if key not in _OF_PATH)
        times = through(unfiltered, PerShard(_shared_out, (_Path(counted), of_ops)))
        return Combined(_grouped, times, keys, depth)

    return After(_stretches(), shared_out)


ANSWER = Answer(
    table=CRITICAL_PATH,
    plan=plan,
    unit="run",
    flags={
        "by": Flag("op, cause, layer, family, host, device or step (default: the stretches)", "names"),
        "depth": DEPTH,
    },
    shown_for_by=group_keys,
    shown="step device cause name start_ps duration_ps time_ps share",
    why_empty="the profile has no device ops",
)
