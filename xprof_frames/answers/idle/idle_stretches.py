"""Why each main core was idle, stretch by stretch.

A gap between programs is moved to the host's clock, and laid against the thread that launches the next
program. Each kind of evidence covers some of the gap. Where several do, the first in `_evidence` wins.
"""

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.idle import host_activity
from xprof_frames.core import devices, event_data, layout
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.hlo.terms import IS_CALLBACK
from xprof_frames.support.arrays import flagged
from xprof_frames.support.cutoffs import LATENCY_PS
from xprof_frames.support.frames import computed, having
from xprof_frames.tables.host import clocks, host_events, launches, module_runs, pairing
from xprof_frames.tables.host.host_events import WAITS
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.timeline import states

CAUSES = (
    "input",
    "compile",
    "sync",
    "transfer",
    "dispatch",
    "host",
    "other_devices",
    "unknown",
    "in_program",
    "callback",
    "garbage_collection",
)
_STARTING_PS = 4 * LATENCY_PS  # the most that counts as dispatch once a program's call has returned
_START, _END, _ROLE = pl.col("start_ps"), pl.col("end_ps"), pl.col("role")
_SPAN = ["start_ps", "end_ps"]
_COLUMNS = ["device_key", *_SPAN, "cause", "subject", "frame", "detail", "step", "op", "shift"]


def has_host_events(shard: Shard) -> pl.Expr:
    """Whether the host of a row's `host_key` has a thread that can explain its devices' gaps."""
    return pl.col("host_key").is_in(host_activity.main_lines(shard)["host_key"].to_list())


@per_filter
def _gaps(shard: Shard) -> pl.DataFrame:
    """The idle stretches of main cores, each with the `op` and the `module_run` that end it."""
    is_main = devices.devices(shard).select(pl.col("device").is_not_null() & ~pl.col("is_helper")).to_series()
    idle = flagged(states.state(shard, "idle"), "device_key", is_main.to_numpy())
    gaps = idle.hstack(ops.starting_at(shard, idle["device_key"], idle["end_ps"]))
    # A gap that ends in lost time, or in a transfer, has no op after it.
    lead: pl.Expr = pl.when(pl.col("event_id").is_not_null()).then(pl.col("lead") - _END)
    if gaps["event_id"].has_nulls():
        lead = lead.forward_fill().backward_fill().over("device_key").fill_null(0)
    gaps = having(gaps, lead=event_data.recorded_starts(shard, gaps["event_id"].fill_null(0))).with_columns(
        lead=lead
    )
    resumed = gaps["end_ps"] + gaps["lead"]
    instants = having(gaps[["device_key"]], start_ps=resumed, end_ps=resumed)
    runs = module_runs.module_runs(shard)[["device_key", *_SPAN, "module_run"]]
    run = intervals.containing(instants, runs, "device_key")
    is_in_program = (gaps["start_ps"] + gaps["lead"] >= run["start_ps_right"]).fill_null(False)
    # A GPU copies a callback's arguments to the host, and then waits for it to return.
    is_callback = pl.lit(False)
    if (calls := _callbacks(shard)).height:
        is_callback = pl.struct("device_key", "start_ps").is_in(calls.drop("subject").to_struct().implode())
    gaps = having(gaps, run["module_run"], is_in_program=is_in_program)
    return gaps.with_columns(is_callback=pl.col("is_in_program") & is_callback)


@per_filter
def _callbacks(shard: Shard) -> pl.DataFrame:
    calls = ops.timed_where(shard, IS_CALLBACK, pl.col("name"))
    return calls.select("device_key", start_ps="end_ps", subject="name").unique(["device_key", "start_ps"])


def _placed(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """Add the `step` that ends each gap, and the `shift` from the ops' clock to the host's."""
    step = step_marks.step_column(shard, gaps["event_id"].fill_null(0))
    offsets = clocks.offsets(shard)["offset_ps"][gaps["device_key"]]
    return devices.described(shard, gaps, "host_key").with_columns(
        offsets,
        step=pl.when(pl.col("event_id").is_not_null()).then(step),
        shift=pl.col("lead") + offsets.fill_null(0),
    )


def _with_launches(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """Add the `line` that launches the next program, and when its call `returned_ps`.

    Where `launches` does not know the call, it is the latest of that function, or else of any.
    """
    known = launches.launches(shard)[["module", "line", "call_end_ps", "launch_ps"]][gaps["module_run"]]
    calls = host_events.calls(shard)
    latest = (
        calls.lazy()
        .select("host_key", pairing.functions(shard, calls), "line", "end_ps", at="start_ps")
        .sort("at")
    )
    joined = (
        gaps.hstack([*known, *ops.facts(shard, "activity")[gaps["op"]]])
        .lazy()
        .with_columns(function=pairing.bare_name(pl.col("module")), at=pl.coalesce("launch_ps", "end_ps"))
        .sort("at")
    )
    for by, suffix in ((["host_key", "function"], "_named"), (["host_key"], "_any")):
        joined = joined.join_asof(latest, on="at", by=by, suffix=suffix, check_sortedness=False)
    # Where the clocks may be apart, only a link can tell that the program was launched already.
    is_placed = pl.col("offset_ps").is_not_null() | pl.col("launch_ps").is_not_null()
    # A copy outside any program is what the thread asks for now, and no call has queued it.
    is_queued = is_placed & (pl.col("module_run").is_not_null() | pl.col("activity").ne_missing("copy"))
    return computed(
        joined.join(host_activity.main_lines(shard).lazy(), on="host_key", how="left", suffix="_main").select(
            *("gap", "device_key", "host_key", *_SPAN),
            line=pl.coalesce("line", "line_named", "line_any", "line_main", -1),
            returned_ps=pl.when(is_queued).then(
                pl.coalesce("call_end_ps", "end_ps_named", "end_ps_any", "launch_ps")
            ),
        )
    )


def _barriers(shard: Shard) -> pl.DataFrame:
    """When TPUs waited for each other, by the host's clock."""
    waits = pl.concat(each.barriers(shard) for each in layout.backends(shard))
    return having(clocks.on_host(shard, waits["event_id"]), devices.keys_of(shard, waits))


def _in_gaps(gaps: pl.DataFrame, events: pl.DataFrame, by: str) -> pl.LazyFrame:
    """The events that share `by` with a gap, cut to that gap."""
    pairs = intervals.overlapping(gaps, events, by).lazy()
    return pairs.with_columns(
        start_ps=pl.max_horizontal(_START, "start_ps_right"), end_ps=pl.min_horizontal(_END, "end_ps_right")
    )


def _other_stages(shard: Shard, gaps: pl.DataFrame) -> list[pl.LazyFrame]:
    """When devices of the same host ran other programs than the idle one does, as in a pipeline."""
    roles = module_runs.main_programs(shard)
    if roles["main_program"].n_unique() < 2:
        return []
    runs = module_runs.module_runs(shard).join(roles, on="device_key")
    moved = pl.col(_SPAN) + pl.lit(clocks.offsets(shard)["offset_ps"][runs["device_key"]]).fill_null(0)
    others = _in_gaps(
        gaps.join(roles, on="device_key"), runs.select("host_key", moved, other="main_program"), "host_key"
    )
    others = others.filter(pl.col("other") != pl.col("main_program"))
    return [others.with_columns(cause=pl.lit("other_devices"), detail=pl.lit("stage"))]


def _evidence(shard: Shard, gaps: pl.DataFrame) -> list[pl.LazyFrame]:
    """Spans within gaps, with the `cause` that each shows. Earlier frames outrank later ones."""
    lines, returned = gaps["line"].unique(), pl.col("returned_ps")
    thread = _in_gaps(gaps, host_activity.causes(shard, lines), "line")
    elsewhere = _in_gaps(gaps, host_activity.on_any_thread(shard), "host_key")
    stages = _other_stages(shard, gaps)
    whole = gaps.lazy().with_columns(cause=pl.lit("unknown"))
    # Once its call has returned, the program is in a queue, and the thread is not at fault.
    is_queued, queued = returned.is_not_null(), pl.max_horizontal(returned, _START).alias("start_ps")
    started = pl.min_horizontal(queued + _STARTING_PS, _END)
    for_others = thread.filter(_ROLE.is_in(WAITS), pl.col("done_device") != pl.col("device_key"))
    return [
        _in_gaps(gaps, _barriers(shard), "device_key").with_columns(cause=pl.lit("other_devices")),
        elsewhere.filter(is_queued).with_columns(queued),
        *(each.filter(is_queued).with_columns(queued) for each in stages),
        whole.filter(is_queued).with_columns(queued, end_ps=started, cause=pl.lit("dispatch")),
        whole.filter(is_queued).with_columns(queued),
        _in_gaps(gaps, host_activity.collections(shard), "host_key").with_columns(
            cause=pl.lit("garbage_collection")
        ),
        thread.filter(cause="compile"),
        for_others.with_columns(end_ps=pl.min_horizontal(_END, "done_ps"), cause=pl.lit("other_devices")),
        thread.filter(_ROLE.is_null() | ~_ROLE.is_in(["call", "execute", *WAITS, "function", "annotation"])),
        elsewhere,
        thread,
        *stages,
        whole,
    ]


def _between_programs(shard: Shard, gaps: pl.DataFrame) -> pl.LazyFrame:
    """These gaps as stretches of one `cause` and `subject` each."""
    gaps = gaps.with_row_index("gap")
    on_host = _with_launches(shard, gaps.with_columns(pl.col(_SPAN) + pl.col("shift")))
    causes = pl.concat(_evidence(shard, on_host), how="diagonal").select(
        "gap", *_SPAN, "cause", "called", "detail"
    )
    code = _in_gaps(on_host, host_activity.subjects(shard, on_host), "line").sort("order")
    # What the thread does once the program is queued is no reason for the gap.
    code = code.select(
        "gap", "start_ps", "entry", end_ps=pl.min_horizontal(_END, "returned_ps"), of_code="detail"
    )
    reads = _in_gaps(on_host, host_activity.reads(shard), "line").select("gap", *_SPAN, is_read=True)
    is_read = (pl.col("cause") == "dispatch") & pl.col("is_read") & pl.col("detail").is_null()
    merged = computed(
        intervals.topmost("gap", causes, code, reads)
        .with_columns(
            cause=pl.when(is_read).then(pl.lit("sync")).otherwise("cause"),
            entry=pl.when((pl.col("cause") == "compile") | (pl.col("detail") == "pytree"))
            .then("called")
            .otherwise("entry"),
            detail=pl.coalesce("detail", "of_code"),
        )
        .group_by(pl.struct("gap", "cause", "entry", "detail").rle_id().alias("stretch"))
        .agg(pl.col("gap", "start_ps", "cause", "entry", "detail").first(), _END.last())
    )
    merged = merged.hstack(gaps[["device_key", "step", "op", "shift"]][merged["gap"]])
    return merged.lazy().with_columns(
        pl.col(_SPAN) - pl.col("shift"),
        subject=host_events.labels(shard, merged["entry"]),
        frame=shard.space.metadata["name"][merged["entry"]],
    )


def _within_programs(shard: Shard) -> pl.LazyFrame:
    """The gaps whose cause is `in_program`, with the `op` that ends each. A GPU's trace has millions."""
    return _gaps(shard).lazy().filter("is_in_program", ~pl.col("is_callback"))


def _numbered(*parts: pl.LazyFrame) -> pl.DataFrame:
    device = pl.col("device_key")
    opens_gap = _START.ne_missing(_END.shift()) | device.ne_missing(device.shift())
    ordered = pl.concat(parts, how="diagonal").select(_COLUMNS).sort("device_key", "start_ps")
    return computed(ordered.with_columns(gap=opens_gap.cum_sum()))


@per_filter
def explained(shard: Shard) -> pl.DataFrame:
    """The `stretches` that have another cause than `in_program`."""
    gaps = _gaps(shard)
    gaps = _placed(shard, gaps.filter(~gaps["is_in_program"] | gaps["is_callback"]))
    nothing = dict.fromkeys(["frame", "detail"], pl.lit(None, pl.String))
    waits = gaps.lazy().filter("is_callback").join(_callbacks(shard).lazy(), on=["device_key", "start_ps"])
    between = gaps.filter(~pl.col("is_in_program"))
    parts = [waits.with_columns(cause=pl.lit("callback"), **nothing)]
    parts += [_between_programs(shard, between)] if between.height else []
    return _numbered(*(each.select(_COLUMNS) for each in parts))


@per_filter
def stretches(shard: Shard) -> pl.DataFrame:
    """The idle time of main cores in disjoint stretches, by device and start, on the clock of the ops.

    Each has a `cause`, a `subject`, the number of its `gap`, and the `op` and `step` that end that gap.
    `frame` is the subject's whole name, and a `detail` is `pytree`, `queue`, `save` or `stage`.
    """
    inside = _placed(shard, computed(_within_programs(shard))).lazy()
    return _numbered(explained(shard).lazy(), inside.with_columns(cause=pl.lit("in_program")))


def times(shard: Shard, windows: pl.DataFrame) -> pl.DataFrame:
    """The `time_ps` of `stretches` in these windows: between programs by `step`, and within them by `op`."""
    is_between, time = pl.col("cause") != "callback", pl.sum("covered_ps").alias("time_ps")
    keys = [pl.when(is_between).then("step"), pl.when(~is_between).then("op")]
    between, inside = (
        intervals.covered(each, windows, "device_key").lazy().filter(pl.col("covered_ps") > 0)
        for each in (explained(shard), computed(_within_programs(shard).select("device_key", *_SPAN, "op")))
    )
    sums = [
        between.group_by("device_key", "cause", "subject", "frame", "detail", *keys, maintain_order=True).agg(
            time
        ),
        inside.group_by("device_key", "op", maintain_order=True).agg(time, cause=pl.lit("in_program")),
    ]
    return computed(pl.concat(sums, how="diagonal"))
