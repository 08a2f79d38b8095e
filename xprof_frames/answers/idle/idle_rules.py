"""The cause and subject of a piece of idle time, from the host events that `idle_causes` finds around it.

`docs/idle.md` gives the same rules in words.
"""

import polars as pl

from xprof_frames.tables.host.launch_order import LATENCY_PS
from xprof_frames.tables.host.launch_threads import WAITS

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
)
_START, _END, _ROLE = pl.col("start_ps"), pl.col("end_ps"), pl.col("role")
STARTING_PS = 4 * LATENCY_PS  # the most that counts as dispatch once a program's call has returned
_CAUSE_OF_ROLE = {
    **dict.fromkeys(["call", "execute"], "dispatch"),
    **dict.fromkeys(WAITS, "sync"),
    **dict.fromkeys(["iterator", "next_element"], "input"),
    **dict.fromkeys(["upload", "copy"], "transfer"),
    "compile": "compile",
    "peers": "other_devices",
}


def _of_role(role: pl.Expr) -> pl.Expr:
    return role.cast(pl.String).replace_strict(_CAUSE_OF_ROLE, default=None, return_dtype=pl.String)


def _cause_of_pause() -> pl.Expr:
    """The cause of a piece that lies between two visits to the runtime. The first rule that holds decides."""
    has_waited = _ROLE.is_in(WAITS).fill_null(False)
    otherwise = pl.when(has_waited).then(pl.lit("sync")).otherwise(pl.lit("host"))

    def goes_with_next(scope: str) -> pl.Expr:
        """Whether the scope holds the visit after the pause or the one before; null if both or neither."""
        holds_last = pl.col(f"{scope}_start_ps") <= pl.col("visit_start_ps")
        holds_next = pl.col(f"{scope}_end_ps") > pl.col("resumes_ps")
        return pl.when(holds_last != holds_next).then(holds_next)

    is_loading = pl.col("feeds") & pl.coalesce(
        goes_with_next("aside"), goes_with_next("scope"), ~pl.col("is_long_by_wait"), True
    )
    reads_result = has_waited & ~pl.col("feeds") & ~goes_with_next("aside")
    has_evidence = pl.any_horizontal(
        "has_calls", "feeds", has_waited, pl.col("aside_entry", "owner_entry").is_not_null()
    )
    return (
        pl.when("named_says_input", ~reads_result.fill_null(False))
        .then(pl.lit("input"))
        .when(pl.col("framework_entry").is_not_null())
        .then(pl.lit("dispatch"))
        .when(~pl.col("named_says_input"))
        .then(otherwise)
        .when(~has_evidence.fill_null(False))
        .then(_of_role(pl.col("behind_role")).fill_null("unknown"))
        .when("is_brief", ~has_waited)
        .then(pl.lit("dispatch"))
        .when(_ROLE == "compile", pl.col("next_role") == "compile")
        .then(pl.lit("compile"))
        .when(pl.coalesce("scope_says_input", is_loading))
        .then(pl.lit("input"))
        .otherwise(otherwise)
    )


def cause_of_piece() -> pl.Expr:
    """The cause of a piece: in a barrier, with its program queued, in a visit, or else in a pause."""
    returned, is_visiting = pl.col("returned_ps"), pl.col("visit_end_ps") > _START
    is_starting = pl.max_horizontal(returned, "gap_start_ps") + STARTING_PS >= _END
    is_other_device_busy = (pl.col("done_ps") > _START) & (pl.col("done_device") != pl.col("device_key"))
    behind = _of_role(pl.col("behind_role"))
    return (
        pl.when(pl.col("barrier_event_id").is_not_null())
        .then(pl.lit("other_devices"))
        .when(returned <= _START)
        .then(pl.coalesce(behind, pl.when(is_starting).then(pl.lit("dispatch")), pl.lit("unknown")))
        .when(is_visiting, pl.col("compiled_ps") > _START)
        .then(pl.lit("compile"))
        .when(is_visiting, _ROLE.is_in(WAITS), is_other_device_busy)
        .then(pl.lit("other_devices"))
        .when(is_visiting, _ROLE.is_in(["call", "execute"]) | (pl.col("behind_role") == "copy"))
        .then(behind.fill_null("dispatch"))
        .when(is_visiting)
        .then(_of_role(_ROLE))
        .otherwise(_cause_of_pause())
    )


def subject_of_piece() -> pl.Expr:
    """The metadata entry of the code to name, or null. It needs the piece's `cause`."""
    cause = pl.col("cause")
    named = pl.when(pl.col("named_role") != "queue").then("named_entry")
    iterator = pl.when(_ROLE == "iterator", cause == "input").then("entry")
    return (
        pl.when(cause == "compile")
        .then("called")
        .when((pl.col("returned_ps") > _START).fill_null(True), pl.col("barrier_event_id").is_null())
        .then(pl.coalesce("note_entry", named, "aside_entry", "owner_entry", iterator))
    )
