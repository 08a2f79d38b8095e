"""Why each main core was idle, stretch by stretch.

A gap between programs is moved to the host's clock and cut into pieces wherever a host event starts or ends.
Each piece gets the events around it as columns, from which `idle_rules` decides its cause.
"""

import polars as pl

from xprof_frames import intervals
from xprof_frames.answers.idle import idle_rules
from xprof_frames.core import devices, event_data, layout
from xprof_frames.core.shard import Shard, per_filter
from xprof_frames.tables.host import clocks, host_roles, launch_order, launch_threads, module_runs
from xprof_frames.tables.host.launch_order import LATENCY_PS
from xprof_frames.tables.host.launch_threads import WAITS, outermost
from xprof_frames.tables.ops import ops
from xprof_frames.tables.steps import step_marks
from xprof_frames.tables.timeline import states

_START, _END, _ROLE = pl.col("start_ps"), pl.col("end_ps"), pl.col("role")
_SPAN = ["start_ps", "end_ps"]
_COLUMNS = ["device_key", *_SPAN, "cause", "subject", "step"]


def has_host_events(shard: Shard) -> pl.Expr:
    """Whether the host of a row's `host_key` has a thread that can explain its devices' gaps."""
    return pl.col("host_key").is_in(launch_threads.main_lines(shard)["host_key"].implode())


@per_filter
def _gaps(shard: Shard) -> pl.DataFrame:
    """The idle stretches of main cores, each with the op and the module run that end it.

    `lead` takes a time from the ops' clock to that of the device's events, and `shift` to the host's.
    """
    cores = states.spans_of_main_cores(shard).select("device_key", "host_key")
    idle = states.state(shard, "idle").join(cores, on="device_key", maintain_order="left")
    idle = idle.select("device_key", "host_key", *_SPAN)
    resuming = ops.timed(shard).select("device_key", "event_id", end_ps="start_ps")
    resuming = resuming.filter(_END.is_in(idle["end_ps"].implode()))
    resuming = resuming.unique(["device_key", "end_ps"], keep="first")
    gaps = idle.join(resuming, on=["device_key", "end_ps"], how="left", maintain_order="left")
    # A gap that ends in lost time, or in a transfer, has no op after it.
    with_op, after = pl.when(pl.col("event_id").is_not_null()), gaps["event_id"].fill_null(0)
    gaps = gaps.with_columns(
        step=with_op.then(step_marks.step_column(shard, after)),
        lead=with_op.then(event_data.recorded_starts(shard, after) - _END),
    )
    lead = pl.col("lead").forward_fill().backward_fill().over("device_key").fill_null(0)
    gaps = gaps.with_columns(lead, clocks.offsets(shard)["offset_ps"].gather(gaps["device_key"]))
    runs = module_runs.module_runs(shard).select("device_key", *_SPAN, "module_run", "module")
    resumed = _END + pl.col("lead")
    instants = gaps.select("device_key", start_ps=resumed, end_ps=resumed)
    run = intervals.containing(instants, runs, "device_key")
    return gaps.with_columns(
        *run.select("module_run", "module"),
        is_in_program=(_START + pl.col("lead") >= run["start_ps_right"]).fill_null(False),
        shift=pl.col("lead") + pl.col("offset_ps").fill_null(0),
    )


def shifts(shard: Shard) -> pl.DataFrame:
    """The `shift` from the ops' clock to the host's at the `end_ps` of each idle stretch, by time."""
    return _gaps(shard).select("device_key", "end_ps", "shift").sort("end_ps")


def _with_launches(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """Add the `line` that launches the next program, and when its call `returned_ps`."""
    of_op = gaps.select("event_id").join(
        clocks.launches(shard), on="event_id", how="left", maintain_order="left"
    )
    of_run = clocks.launches_of_runs(shard)["launch_event_id"].gather(gaps["module_run"])
    link = of_run.fill_null(of_op["launch_event_id"])
    # An op that a CPU runs inline lies on the thread that called it.
    witness = link.fill_null(gaps["event_id"]).fill_null(0)
    gaps = gaps.with_columns(
        linked_ps=pl.when(link.is_not_null()).then(event_data.recorded_starts(shard, witness)),
        line=pl.when(pl.col("event_id").is_not_null()).then(
            pl.Series(shard.space.line_of(witness.to_numpy())).cast(pl.Int64)
        ),
        function=launch_order.bare_names(gaps["module"]),
    )
    gaps = gaps.with_columns(at=pl.coalesce("linked_ps", "end_ps")).sort("at")
    calls = launch_threads.calls(shard).sort("start_ps")
    calls = calls.select(
        "host_key",
        "line",
        launch_order.functions(shard, calls),
        at="start_ps",
        caller="line",
        returned_ps="end_ps",
    )
    # The latest call on the linked thread, or else of that function, or else of any.
    found = [
        gaps.select("at", *by).join_asof(calls, on="at", by=by, check_sortedness=False)
        for by in (["line"], ["host_key", "function"], ["host_key"])
    ]
    main = gaps.select("host_key").join(
        launch_threads.main_lines(shard), on="host_key", how="left", maintain_order="left"
    )
    # Where the clocks may be apart, only a link can tell that the program was launched already.
    is_placed = pl.col("offset_ps").is_not_null() | pl.col("linked_ps").is_not_null()
    returned = pl.coalesce(*(each["returned_ps"] for each in found), "linked_ps")
    return gaps.with_columns(
        line=pl.coalesce(*(each["caller"] for each in found), main["line"], -1),
        returned_ps=pl.when(is_placed).then(returned),
    )


def _cut(gaps: pl.DataFrame, edges: dict[str, list[pl.DataFrame]], *own: pl.Expr) -> pl.DataFrame:
    """Cut each gap into pieces: at its `own` times, and wherever one of the events in `edges` starts or ends.

    `edges` lists the events under the column that they must share with a gap.
    """
    gaps = gaps.with_row_index("gap")
    cuts = [gaps.select("gap", at=each.clip(_START, _END)) for each in (_START, *own)]
    for by, frames in edges.items():
        points = pl.concat(each.select(by, start_ps=edge, end_ps=edge) for each in frames for edge in _SPAN)
        met = intervals.overlapping(gaps.select("gap", by, *_SPAN), points.unique(), by)
        cuts.append(met.select("gap", at="start_ps_right"))
    starts = pl.concat(cuts).drop_nulls().unique().sort("gap", "at")
    is_last = pl.col("gap").ne_missing(pl.col("gap").shift(-1))
    pieces = gaps[starts["gap"]].with_columns(start_ps=starts["at"], gap_start_ps=_START)
    pieces = pieces.with_columns(end_ps=pl.when(is_last).then(_END).otherwise(_START.shift(-1)))
    return pieces.filter(_END > _START)


def _around(pieces: pl.DataFrame, events: pl.DataFrame, by: str, name: str, *columns: str) -> pl.DataFrame:
    """These columns of the innermost event around each piece, renamed to `{name}_{column}`."""
    outer = events.select(by, *_SPAN, *(pl.col(each).alias(f"{name}_{each}") for each in columns))
    return intervals.containing(pieces.select(by, *_SPAN), outer, by).select(f"^{name}_.*$")


@per_filter
def _barriers(shard: Shard) -> pl.DataFrame:
    """When TPUs waited for each other, by the host's clock."""
    is_barrier = event_data.entry_names(shard)["name"].eq_missing("barrier-cores").to_numpy()
    lines = layout.lines_where(shard, pl.col("device").is_not_null() & (pl.col("line_kind") == "other"))
    rows = shard.space.rows_of(lines)
    found = event_data.spans(shard, rows[is_barrier[shard.space.events.metadata[rows]]])
    moved = clocks.on_host(shard, found["event_id"]).select(_SPAN)
    return moved.with_columns(devices.keys_of(shard, found), found["event_id"])


def _with_work_done(shard: Shard, visits: pl.DataFrame) -> pl.DataFrame:
    """Add to each visit when its host's latest program had ended, `done_ps`, and on which `done_device`."""
    runs = module_runs.module_runs(shard)
    offsets = clocks.offsets(shard)["offset_ps"].gather(runs["device_key"])
    ends = runs.select("host_key", done_device="device_key", done_ps=_END + offsets)
    ends = ends.drop_nulls().sort("done_ps")
    return visits.sort("end_ps").join_asof(
        ends, left_on="end_ps", right_on="done_ps", by="host_key", check_sortedness=False
    )


def _with_evidence(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """The pieces of the gaps, each with its thread's latest visit to the runtime and the events around it.

    The columns of those events start with:
        aside: the outermost of the user's functions and annotations that launch nothing
        note: the outermost of those that is an annotation
        named: the outermost of those whose name says input or other work
        scope: the innermost of the user's functions and annotations that do launch
        owner: the innermost of those that is no step annotation
        framework: JAX's own Python code
        behind: a copy, compilation or tf.data call on any thread of the host
        barrier: the device's wait for other TPUs
    """
    visits = _with_work_done(shard, launch_threads.visits(shard, gaps["line"].unique()))
    code = launch_threads.user_code(shard, visits, gaps)
    asides = code.filter("is_aside")
    named = asides.drop_nulls("says_input")
    asides = asides.filter(_ROLE != "queue")
    scopes = code.filter(~pl.col("is_aside"))
    layers: dict[str, tuple[pl.DataFrame, list[str]]] = {
        "aside": (outermost(asides), ["entry", *_SPAN]),
        "note": (outermost(asides.filter(role="annotation")), ["entry"]),
        "named": (outermost(named), ["entry", "says_input", "role"]),
        "scope": (scopes, ["says_input", *_SPAN]),
        "owner": (scopes.filter(~pl.col("is_step")), ["entry"]),
        "framework": (code.filter(role="framework"), ["entry"]),
    }
    events = host_roles.with_roles(shard)
    is_long_upload = (_ROLE == "upload") & (_END - _START >= LATENCY_PS)
    behind = events.filter(_ROLE.is_in(["next_element", "compile", "copy"]) | is_long_upload)
    behind, barriers = outermost(behind, "host_key"), _barriers(shard)
    compiled = visits.filter(pl.col("compiled_ps") > _START).with_columns(end_ps="compiled_ps")
    awaited = visits.filter(_ROLE.is_in(WAITS), pl.col("done_ps") > _START).with_columns(end_ps="done_ps")
    edges = {
        "line": [visits, compiled, awaited, *(events for events, _ in layers.values())],
        "host_key": [behind],
        "device_key": [barriers],
    }
    returned = pl.col("returned_ps")
    pieces = _cut(gaps, edges, returned, pl.max_horizontal(returned, _START) + idle_rules.STARTING_PS)
    visits = visits.drop("host_key", "event_id").rename(
        {"start_ps": "visit_start_ps", "end_ps": "visit_end_ps"}
    )
    pieces = pieces.sort("start_ps").join_asof(
        visits, left_on="start_ps", right_on="visit_start_ps", by="line", check_sortedness=False
    )
    found = [_around(pieces, events, "line", name, *columns) for name, (events, columns) in layers.items()]
    found.append(_around(pieces, behind, "host_key", "behind", "role"))
    found.append(_around(pieces, barriers, "device_key", "barrier", "event_id"))
    return pl.concat([pieces, *found], how="horizontal")


def _between_programs(shard: Shard, gaps: pl.DataFrame) -> pl.DataFrame:
    """These gaps as stretches of one `cause` and `subject` each."""
    shift = pl.col("shift")
    gaps = _with_launches(shard, gaps.with_columns(pl.col(_SPAN) + shift))
    gaps = gaps.select("device_key", "host_key", "line", *_SPAN, "returned_ps", "shift", "step")
    pieces = _with_evidence(shard, gaps).lazy().with_columns(cause=idle_rules.cause_of_piece())
    is_new = pl.any_horizontal(
        pl.col(name).ne_missing(pl.col(name).shift()) for name in ("gap", "cause", "subject")
    )
    merged = (
        pieces.with_columns(subject=idle_rules.subject_of_piece())
        .sort("gap", "start_ps")
        .group_by(is_new.cum_sum().alias("stretch"))
        .agg(pl.col("device_key", "start_ps", "cause", "subject", "step", "shift").first(), _END.last())
        .collect()
    )
    subjects = host_roles.meanings(shard)["label"].gather(merged["subject"])
    return merged.with_columns(pl.col(_SPAN) - shift, subject=subjects).select(_COLUMNS)


@per_filter
def stretches(shard: Shard) -> pl.DataFrame:
    """The idle time of main cores in disjoint stretches, by device and start, on the clock of the ops.

    Each has a `cause`, a `subject`, the number of its `gap`, and the `step` of the op that ends that gap.
    """
    gaps = _gaps(shard).with_columns(subject=pl.lit(None, pl.String))
    has_barriers = pl.col("device_key").is_in(_barriers(shard)["device_key"].implode())
    is_followed = ~pl.col("is_in_program") & (has_host_events(shard) | has_barriers)
    plain = pl.when("is_in_program").then(pl.lit("in_program")).otherwise(pl.lit("unknown"))
    parts = [gaps.filter(~is_followed).with_columns(cause=plain).select(_COLUMNS)]
    if (followed := gaps.filter(is_followed)).height:
        parts.append(_between_programs(shard, followed))
    device = pl.col("device_key")
    opens_gap = _START.ne_missing(_END.shift()) | device.ne_missing(device.shift())
    return pl.concat(parts).sort("device_key", "start_ps").with_columns(gap=opens_gap.cum_sum())
