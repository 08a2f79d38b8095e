"""Rules about compute that could be less, or faster. `claims` decides which ops each rule has."""

from collections.abc import Callable, Iterator

import polars as pl

from xprof_frames.diagnosis.described import LEAST_SHARE
from xprof_frames.diagnosis.evidence import (
    SHARE,
    Finding,
    Row,
    at_line,
    led_by,
    line_of,
    literal,
    op_times,
    rows_of,
)
from xprof_frames.hlo.patterns import search
from xprof_frames.hlo.patterns.products import NARROW
from xprof_frames.support.frames import computed
from xprof_frames.support.units import bytes_text, shorten

_MOST_NAMES = 20  # of ops in a query
_LEAST_WEIGHT = 0.02  # of a program's nominal time, for a pattern to be told with no trace
_SHARE, _GAIN = pl.col("share"), pl.col("gain")
# What each rule without a pattern says, and what to try.
_TEXTS = {
    "wide_matmul": (
        "32-bit matrix products{traffic} take {taken:.0%} of the time{led_by}{at}; 16 bits would gain {gain}",
        NARROW + "{precision}",
    ),
    "float64": (
        "Ops in 64 bits take {taken:.0%} of the time{led_by}{at}; 32 bits would gain about {gain}",
        "If that precision is not meant, turn off jax_enable_x64, or cast NumPy inputs and constants to "
        "float32.",
    ),
    "recompute": (
        "Recomputing takes {gain} of the time{led_by}{at}",
        "If memory allows, checkpoint fewer layers, or use a policy that keeps matrix products.",
    ),
    "layout_copies": (
        "Transposes and changes of layout take {gain} of the time{led_by}{at}",
        "Order dimensions as the next product or kernel takes them, and avoid reshaping the last two.",
    ),
    "small_batch": (
        "The update of the weights takes {taken:.0%} of the time{at}; twice the batch would gain {gain} "
        "per example",
        "Its time does not grow with the batch. Use a larger one, accumulate gradients over several, or keep "
        "the optimizer's state in 16 bits.",
    ),
    "low_utilization": (
        "{family} takes {own:.0%} of the time, at {peak_share:.0%} of the peak {peak}{at}{others}; "
        "60% of the peak would gain {gain}",
        "No known pattern explains it. See its shapes and kernel with explain({subject!r}).",
    ),
}


def claimed(ops: pl.DataFrame, rule: str, place: pl.Expr) -> Iterator[Row]:
    """For each run in which the rule's ops are notable, the op that leads the `place` that gains most.

    It has the `total` gain, the share that is `taken`, that of its `own` place, and the `names` of the ops.
    """
    if float(ops["share"].filter(ops["rule"] == rule).sum()) < LEAST_SHARE:
        return iter(())
    stake, least = pl.coalesce(_GAIN, _SHARE), pl.max_horizontal("flops_ps", "bytes_ps") / pl.col("whole_ps")
    rows = (
        ops.lazy()
        .filter(rule=rule)
        .with_columns(place=place)
        .filter(stake.sum().over("run") >= LEAST_SHARE)
        .with_columns(
            own=_SHARE.sum().over("run", "place"),
            peak_share=(least.sum() / _SHARE.sum()).over("run", "place"),
        )
        .sort(
            pl.col("operand_dtype").is_not_null() & (rule == "wide_matmul"),
            stake.sum().over("run", "place").round(12),
            stake.round(12),
            descending=True,
            maintain_order=True,
        )
        .group_by("run", maintain_order=True)
        .agg(
            pl.all().first(),
            total=pl.when(_GAIN.count() > 0).then(_GAIN.sum()),
            taken=_SHARE.sum(),
            freed=pl.col("freed_bytes").filter(pl.col("name").is_first_distinct()).sum(),
            names=pl.col("name").drop_nulls().unique(maintain_order=True).head(_MOST_NAMES),
            has_traffic=pl.col("operand_dtype").is_null().any(),
            has_passes=(pl.col("flops_ps") > 2.5 * pl.col("model_ps")).any(),
        )
    )
    return computed(rows).iter_rows(named=True)


def _plain(rule: str, ops: pl.DataFrame) -> Iterator[Finding]:
    place = pl.col("family") if rule == "low_utilization" else pl.coalesce("layer", "family")
    for row in claimed(ops, rule, place):
        fields = row | {
            "gain": SHARE,
            "subject": row["place"],
            "family": shorten(row["place"] or "An op", 40),
            "led_by": led_by(row["place"]),
            "at": at_line(row["user_file"], row["user_line"]),
            "peak": "FLOP/s" if (row["flops_ps"] or 0) > (row["bytes_ps"] or 0) else "bandwidth",
            "others": ", and others are slow too" if row["taken"] > 1.5 * row["own"] else "",
            "traffic": ", and the traffic of their results," if row["has_traffic"] else "",
            "precision": " Drop precision='highest' too." if row["has_passes"] else "",
        }
        message, advice = (text.format_map(fields) for text in _TEXTS[rule])
        yield Finding(
            row["run"],
            row["place"],
            row["total"],
            message,
            advice,
            op_times(row, row["names"]),
            **line_of(row),
        )


def _of_pattern(row: Row, share: float | None, end: str, query: str) -> Finding:
    if freed := row["freed"] or None:
        end += f"; such arrays hold {bytes_text(freed)} at the peak"
    message = f"{row['seen']}{at_line(row['at_file'], row['at_line'])}{end}"
    subject = row.get("layer") or row["name"]
    return Finding(
        row["run"], subject, share, message, row["advice"], query, None, freed, row["at_file"], row["at_line"]
    )


def _untraced(rule: str, patterns: pl.DataFrame) -> Iterator[Finding]:
    """What the programs alone tell. It has no time."""
    weight = pl.col("weight")
    seen = patterns.lazy().filter(
        weight.sum().over("run", "program_id", "pattern") >= _LEAST_WEIGHT, pattern=rule
    )
    worst = seen.sort(weight.sum().over("run", "seen"), weight, descending=True, maintain_order=True)
    for row in computed(
        worst.group_by("run", maintain_order=True).agg(pl.all().first(), freed=pl.sum("freed_bytes"))
    ).iter_rows(named=True):
        yield _of_pattern(row, None, "", rows_of("hlo", row, f"name = {literal(row['name'])}"))


def _rule(name: str) -> Callable[..., Iterator[Finding]]:
    def rule(ops: pl.DataFrame, patterns: pl.DataFrame) -> Iterator[Finding]:
        if name in search.PATTERNS and patterns["weight"].count():
            yield from _untraced(name, patterns)
        if name in _TEXTS:
            yield from _plain(name, ops)
            return
        for row in claimed(ops, name, pl.concat_str("seen", "at_file", "at_line", ignore_nulls=True)):
            end = (
                f"; it takes {row['taken']:.0%} of the time"
                if row["total"] is None
                else f"; mending it would gain {SHARE}"
            )
            yield _of_pattern(row, row["total"], end, op_times(row, row["names"]))

    return rule


RULES = {name: _rule(name) for name in (*search.PATTERNS, *_TEXTS)}
