"""The threads that launch programs: their calls into the runtime, and the user's code between those."""

import polars as pl

from xprof_frames import intervals
from xprof_frames.core import layout, stat_columns
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.tables.host import host_roles
from xprof_frames.tables.host.launch_order import LATENCY_PS
from xprof_frames.tables.steps import step_annotations

_START, _END, _ROLE = pl.col("start_ps"), pl.col("end_ps"), pl.col("role")
# The most time from another thread's upload to the call that takes the batch. A long pause allows a quarter
# of itself instead, since a busy host can take milliseconds to wake a thread.
_HANDOVER_PS = 10**9
_PREPARING_PS = 2 * 10**9  # the most from a loader's end to its upload, where small programs come first
# A burst of eager calls has pauses shorter than this, and at least this many different functions.
_EAGER_PAUSE_PS, _EAGER_FUNCTIONS = 3 * 10**9, 5
WAITS = ["fetch", "wait"]
_RUNTIME_ROLES = ["call", "execute", "compile", "peers", *WAITS, "upload", "iterator", "next_element"]


def outermost(events: pl.DataFrame, by: str = "line") -> pl.DataFrame:
    """The events that no other contains, in order. One that overlaps an earlier one starts at its end."""
    reached = _END.cum_max().shift().over(by)
    ordered = events.lazy().sort(
        by, "start_ps", "end_ps", descending=[False, False, True], maintain_order=True
    )
    kept = ordered.with_columns(reached=reached).filter((pl.col("reached") < _END).fill_null(True))
    return kept.with_columns(start_ps=pl.max_horizontal("start_ps", "reached")).drop("reached").collect()


@remembered
def calls(shard: Shard) -> pl.DataFrame:
    """The calls that launch programs: the framework's, or on a host that has none, the runtime's."""
    found = host_roles.with_roles(shard).filter(_ROLE.is_in(["call", "execute"]))
    return outermost(found.filter((_ROLE == "call") | (_ROLE != "call").all().over("host_key")))


def _is_step(shard: Shard) -> pl.Expr:
    return pl.col("event_id").is_in(step_annotations.annotations(shard)["event_id"].implode())


@remembered
def main_lines(shard: Shard) -> pl.DataFrame:
    """Per host, the `line` to follow where no call tells: that of its steps, or else its busiest.

    A host whose threads hold nothing but steps has no row.
    """
    return (
        host_roles.with_roles(shard)
        .lazy()
        .with_columns(is_step=_is_step(shard))
        .group_by("host_key", "line")
        .agg(
            has_steps=pl.col("is_step").any(),
            has_more=~pl.col("is_step").all(),
            has_calls=(_ROLE == "call").any(),
            time=(_END - _START).cast(pl.Float64).sum(),
        )
        .filter(pl.col("has_more").any().over("host_key"))
        .sort("has_steps", "has_calls", "time", "line")
        .unique("host_key", keep="last")
        .select("host_key", "line")
        .collect()
    )


def _count_within(frame: pl.DataFrame, events: pl.DataFrame, by: str) -> pl.Series:
    """For each row, at how many different times some of the events start within it."""
    instants = events.select(by, "start_ps", end_ps=_START + 1)
    return intervals.covered(frame.select(by, "start_ps", "end_ps"), instants, by)["covered_ps"]


def _capture_ends(shard: Shard) -> pl.Series:
    """By `host_key`, when the capture stopped, or null."""
    planes = layout.planes(shard)
    start, stop = (
        stat_columns.column(shard.space.plane_stats, name, slice(0, planes.height), pl.Int64)
        for name in ("profile_start_time", "profile_stop_time")
    )
    lengths = planes.select("host_key", length=(stop - start) * 1000).group_by("host_key").max()
    hosts = shard.names.select("host_key").join(lengths, on="host_key", how="left", maintain_order="left")
    return hosts["length"] + shard.shifts_ps


def _is_long_by_wait(pause: pl.Expr) -> pl.Expr:
    """Whether a long pause between a wait and an upload is work on the result, such as logging.

    It could also be a loader, so the thread's other pauses decide. A loader is slow even with no wait
    before it, as before the first step. Logging is slow even with no upload after it, as after the last
    step; or it is rare, so that most uploads have no wait before them.
    """
    has_waited, feeds = _ROLE.is_in(WAITS).fill_null(False), pl.col("feeds")
    only_feeding = pause.filter(feeds, ~has_waited, _ROLE.ne_missing("upload"))
    only_waited = pause.filter(has_waited, ~feeds)
    is_rare = only_feeding.len() > (feeds & has_waited).sum()
    is_borne_out = (2 * only_waited.max().over("line") > pause) | is_rare.over("line")
    return has_waited & (pause > 2 * only_feeding.max().over("line")) & is_borne_out


def _is_brief(pause: pl.Expr) -> pl.Expr:
    """Whether a pause is only the cost of calling, which is higher in a burst of many eager functions."""
    is_between_calls = (_ROLE == "call") & (pl.col("next_role") == "call")
    is_in_burst = (is_between_calls & (pause < _EAGER_PAUSE_PS)).fill_null(False)
    functions = pl.col("entry").n_unique().over(is_in_burst.rle_id())
    return (pause < LATENCY_PS) | (is_in_burst & (functions >= _EAGER_FUNCTIONS))


def _following(name: str) -> pl.Expr:
    """The column's value in the next row of the same thread."""
    return pl.when(pl.col("line") == pl.col("line").shift(-1)).then(pl.col(name).shift(-1))


def _feeds(shard: Shard, found: pl.DataFrame) -> pl.Series:
    """Whether data goes to the device, from any thread, as the pause after each visit ends."""
    resumes = pl.col("resumes_ps")
    preparing = pl.when(_ROLE.ne_missing("upload")).then(resumes + _PREPARING_PS)
    handovers = found.select(
        "host_key",
        start_ps=pl.max_horizontal(_END, resumes - ((resumes - _END) // 4).clip(_HANDOVER_PS)),
        end_ps=pl.max_horizontal(_END, _following("end_ps"), preparing),
    )
    uploads = host_roles.with_roles(shard).filter(role="upload")
    operations = calls(shard).filter(host_roles.meanings(shard)["is_operation"].gather(calls(shard)["entry"]))
    uploads = uploads.filter(intervals.covered(uploads, operations, "line")["covered_ps"] == 0)
    is_taken = found["next_role"].is_in(["call", "execute", "upload"]).fill_null(False)
    return (intervals.covered(handovers, uploads, "host_key")["covered_ps"] > 0) & is_taken


def visits(shard: Shard, lines: pl.Series) -> pl.DataFrame:
    """The threads' outermost visits to the runtime, each with facts of the pause that follows it.

    `resumes_ps` is the end of the pause, `compiled_ps` the end of the latest compilation, and `called`
    the entry of this call or the next. Each thread opens with a visit of no `role`, as the capture starts.
    """
    mine = host_roles.with_roles(shard).filter(pl.col("line").is_in(lines.implode()))
    openings = mine.group_by("line").agg(pl.col("host_key").first(), _START.min())
    first = pl.min_horizontal(_START - 1, shard.shifts_ps.gather(openings["host_key"]))
    openings = openings.with_columns(start_ps=first, end_ps=first)
    found = outermost(pl.concat([openings, mine.filter(_ROLE.is_in(_RUNTIME_ROLES))], how="diagonal"))
    found = found.with_columns(resumes_ps=_following("start_ps"), next_role=_following("role"))
    compiles = mine.filter(role="compile").select("line", compiled_ps="end_ps").sort("compiled_ps")
    return (
        found.with_columns(feeds=_feeds(shard, found), stop=_capture_ends(shard).gather(found["host_key"]))
        .join_asof(compiles, left_on="end_ps", right_on="compiled_ps", by="line", check_sortedness=False)
        .with_columns(
            has_calls=_ROLE.is_in(["call", "execute"]).any().over("line"),
            is_brief=_is_brief(pl.col("resumes_ps") - _END),
            is_long_by_wait=_is_long_by_wait(pl.coalesce("resumes_ps", "stop") - _END),
            called=pl.when(_ROLE == "call").then("entry").backward_fill().over("line"),
        )
    )


def user_code(shard: Shard, visited: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """The frames and annotations that touch these windows of threads, outside the runtime and framework.

    One that holds no launch `is_aside`: a part of the loop such as its loader or its logging. The
    framework's outermost frames are included too.
    """
    kinds = ["framework", "function", "annotation", "queue"]
    found = host_roles.with_roles(shard).filter(
        _ROLE.is_in(kinds), pl.col("line").is_in(windows["line"].unique().implode())
    )
    found = found.with_columns(
        host_roles.meanings(shard)["says_input"].gather(found["entry"]),
        launches=_count_within(found, calls(shard), "line"),
    )
    # Of a deep stack that neither launches nor has a telling name, only the outermost frame matters.
    is_plain = (_ROLE == "function") & (pl.col("launches") == 0) & pl.col("says_input").is_null()
    found = pl.concat([found.filter(~is_plain), outermost(found.filter(is_plain))])
    found = intervals.covered(found, windows, "line").filter(pl.col("covered_ps") > 0).drop("covered_ps")
    framework = outermost(found.filter(role="framework"))
    closed = pl.concat(each.select("line", "start_ps", "end_ps") for each in (visited, framework))
    own = intervals.covered(found.filter(_ROLE != "framework"), closed, "line")
    own = own.filter(pl.col("covered_ps") < _END - _START).drop("covered_ps")
    held = pl.col("launches")
    totals = calls(shard).group_by("line").agg(all_launches=pl.len())
    own = (
        own.with_columns(is_step=_is_step(shard))
        .join(totals, on="line", how="left")
        .with_columns(
            is_aside=(held == 0) & ~pl.col("is_step"),
            # A loader may launch small programs, but what holds most launches is the loop.
            says_input=pl.when(_ROLE == "queue")
            .then(True)
            .when(
                ~pl.col("is_step"),
                (held == 0) | (2 * held.sum().over("line", "entry") < pl.col("all_launches")),
            )
            .then("says_input"),
        )
    )
    return pl.concat([own, framework], how="diagonal")
