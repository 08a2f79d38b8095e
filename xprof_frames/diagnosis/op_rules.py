"""Rules about compute that could be less, or faster."""

from collections.abc import Iterator

import polars as pl

from xprof_frames.diagnosis.evidence import Evidence, Finding, largest, led_by, literal, op_times, rows_of
from xprof_frames.support.units import shorten

_LAYOUT_CATEGORIES = ["data formatting", "copy", "transpose", "reshape"]
# Fusions on GPUs and CPUs are named for what they hold.
_LAYOUT_NAME = (
    r"^((wrapped|input|loop|bitcast|reshape)_)*(copy|transpose)(_(copy|transpose|bitcast|reshape|fusion))*\b"
)
CHANGES_LAYOUT = (
    pl.col("category").is_in(_LAYOUT_CATEGORIES) | pl.col("family").str.contains(_LAYOUT_NAME)
).fill_null(False)
_COMPUTES = pl.col("activity") == "compute"
_LOW_PEAK_SHARE, _GOOD_PEAK_SHARE = 0.3, 0.6
_PEAKS = {"compute": "peak FLOP/s", "memory": "peak bandwidth"}


def _by_place(found: Evidence, ops: pl.DataFrame) -> pl.DataFrame:
    """The `share` of these ops by `place`, which is their layer, or their family if they have none."""
    places = ops.group_by("run", place=pl.coalesce("layer", "family"), maintain_order=True)
    return found.op_shares(places.agg(pl.col("self_time_ps").sum()))


def recompute(found: Evidence) -> Iterator[Finding]:
    """The backward pass computes forward values again, to save memory."""
    # A compiler may merge the two passes under the second one's name. What ran only once is not at stake.
    first, again = (
        pl.col("flops").filter(pl.col("phase") == each).sum() for each in ("forward", "recompute")
    )
    repeated = pl.when(again > 0).then((first / again).clip(0, 1)).otherwise(1).over("run")
    ops = found.kinds_of_ops.with_columns(pl.col("self_time_ps") * repeated)
    for row in largest(_by_place(found, ops.filter(_COMPUTES, phase="recompute"))):
        yield Finding(
            row["run"],
            row["place"],
            row["total"],
            f"Recomputing takes {row['total']:.0%} of the time{led_by(row['place'])}",
            "If memory allows, checkpoint fewer layers, or use a policy that keeps matrix products.",
            op_times(row, "layer, family", "phase = 'recompute'"),
        )


def layout_copies(found: Evidence) -> Iterator[Finding]:
    """Ops only move data into another layout."""
    ops = found.kinds_of_ops.filter(_COMPUTES, CHANGES_LAYOUT)
    categories = ", ".join(map(literal, _LAYOUT_CATEGORIES))
    condition = f"activity = 'compute' and (category in ({categories}) or family ~ {literal(_LAYOUT_NAME)})"
    for row in largest(_by_place(found, ops)):
        yield Finding(
            row["run"],
            row["place"],
            row["total"],
            f"Transposes and changes of layout take {row['total']:.0%} of the time{led_by(row['place'])}",
            "Order dimensions as the next product or kernel takes them, and avoid reshaping the last two.",
            op_times(row, "layer, family, source_file, source_line", condition),
        )


def wide_matmul(found: Evidence) -> Iterator[Finding]:
    """A 16-bit model has 32-bit matrix products, which would take about half the time in 16 bits."""
    time, is_wide = pl.col("self_time_ps").cast(pl.Float64), pl.col("operand_dtype").is_in(["f32", "tf32"])
    # A TPU narrows the operands of a 32-bit model by itself, so there only the results tell.
    operands = pl.when(pl.col("core_type") != "TENSOR_CORE").then("operand_dtype")
    narrow = time.filter(pl.coalesce(operands, "dtype").str.contains("^(bf16|f16|f8)")).sum()
    others = time.sum() - time.filter(is_wide).sum()
    is_narrow_model = ((narrow >= others / 2) & (narrow >= time.sum() / 10)).over("run")
    # A CPU widens every product by itself.
    ops = found.kinds_of_ops.filter(_COMPUTES, pl.col("core_type") != "CPU").filter(is_narrow_model, is_wide)
    parts = _by_place(found, ops).with_columns(pl.col("share") / 2)
    for row in largest(parts):
        yield Finding(
            row["run"],
            row["place"],
            row["total"],
            f"32-bit matrix products take {2 * row['total']:.0%} of a 16-bit model's time"
            + led_by(row["place"]),
            "Cast both operands to 16 bits, and accumulate in 32 with preferred_element_type.",
            op_times(row, "layer, family, source_file, source_line", "operand_dtype in ('f32', 'tf32')"),
        )


def low_utilization(found: Evidence) -> Iterator[Finding]:
    """A family of ops is far from both peaks. At stake is what 60% of the nearer one would save."""
    peak_share = pl.col("peak_share")
    slow = found.roofline.drop_nulls("bound").filter(_COMPUTES, ~CHANGES_LAYOUT, peak_share < _LOW_PEAK_SHARE)
    slow = found.op_shares(slow).with_columns(
        taken="share", share=pl.col("share") * pl.col("cost_coverage") * (1 - peak_share / _GOOD_PEAK_SHARE)
    )
    for row in largest(slow):
        others = "; others are slow too" if row["total"] > 1.5 * row["share"] else ""
        names = rows_of("ops", row, f"family = {literal(row['family'] or '')}", "name")
        yield Finding(
            row["run"],
            row["family"],
            row["total"],
            f"{shorten(row['family'] or 'An op', 40)} takes {row['taken']:.0%} of the time, at "
            f"{row['peak_share']:.0%} of the {_PEAKS[row['bound']]}{others}",
            "Use larger shapes in multiples of 128, fuse small ops, or try another kernel.",
            rows_of("roofline", row, f"name in ({names})"),
        )
