"""How close each op comes to the limits of its device."""

import math
from collections.abc import Sequence
from numbers import Real

import polars as pl

from xprof_frames.answers.costs import given_costs, op_metrics
from xprof_frames.answers.costs.given_costs import Costs, Given
from xprof_frames.answers.costs.op_metrics import OP_METRICS
from xprof_frames.backends.base import hardware, memories
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.backends.base.hardware import MEMORY_PEAKS, PEAKS
from xprof_frames.backends.base.memories import MEMORIES, ON_CHIP
from xprof_frames.core.running.answer import BY, DEPTH, Answer, Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan, summed
from xprof_frames.core.schema import Table, conform, real, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import exact_sum
from xprof_frames.support.errors import UsageError, expect
from xprof_frames.support.frames import computed
from xprof_frames.support.units import rate_argument
from xprof_frames.tables.ops import rates

_MEASURES = {
    "self_time_ps": OP_METRICS.columns["self_time_ps"],
    "intensity": real("FLOPs per byte of HBM, the device's main memory."),
    "flops_per_s": OP_METRICS.columns["flops_per_s"],
    "bytes_per_s": real("Bytes of HBM per second, over the time of the ops with known bytes."),
    "bound": text("`compute` or `memory`: the peak that it comes closest to."),
    "peak_share": real("The largest of `flops_share`, `bandwidth_share` and `on_chip_share`."),
    "flops_share": real("FLOP/s over the peak. In a group, each op counts against its own."),
    "bandwidth_share": real("`bytes_per_s` over the peak. An estimate can pass 1 where a cache serves it."),
    "peak_flops_per_s": real("The peak of one device for the op's type; of a group, the highest."),
    "peak_bytes_per_s": real("Its HBM bandwidth."),
}
_CONTEXT = {
    "on_chip_share": real("The highest share of a peak among a TPU's reads and writes of VMEM and CMEM."),
    "bound_by": text(f"`bound` in detail: `compute`, {', '.join(f'`{each}`' for each in MEMORIES)}."),
    "cost_coverage": OP_METRICS.columns["cost_coverage"],
    "note": text("Why it has no `bound`."),
}
ROOFLINE = Table(
    "roofline",
    "op, or group of `by`, with a known cost",
    "run",
    "core_type",
    "name",
    "category",
    **_MEASURES,
    **shared("module", "program_id"),
    **_CONTEXT,
)
_PEAKS_SHOWN = ("peak_flops_per_s", "peak_bytes_per_s")


def _sums(keys: Sequence[str]) -> list[pl.Expr]:
    return [
        exact_sum("self_time_ps"),
        rates.SUMS,
        pl.col("has_cost", "has_rates").any(),
        pl.col(_PEAKS_SHOWN).max(),
        *op_metrics.first_details(keys),
    ]


def with_peaks(
    shard: Shard,
    keys: Sequence[str],
    depth: int | None = None,
    costs: tuple[Given, ...] = (),
    peaks: Sequence[float | None] = (None, None),
    side: str | None = "device",
    further: Sequence[str] = (),
) -> pl.LazyFrame:
    """The totals of ops with their bytes by memory, their types' peaks, and the 16-bit `narrow_peak`."""
    further = [*further, "matmul_unit", "matmul_passes", *memories.COLUMNS, *given_costs.columns(costs)]
    rows = computed(op_metrics.keyed_totals(shard, keys, side, depth, further))
    of_hosts = hardware.hardware(shard.whole).select("run", "host", *PEAKS)
    given_flops, given_bytes = (pl.lit(peak, pl.Float64) for peak in peaks)
    return (
        memories.with_bytes(given_costs.applied(rows, costs))
        .lazy()
        .join(of_hosts.lazy(), on=["run", "host"], how="left", maintain_order="left")
        .with_columns(pl.when(~is_helper()).then(pl.col(PEAKS)).name.keep())
        .with_columns(
            narrow_peak="peak_flops_per_s",
            peak_flops_per_s=pl.when(~is_helper()).then(given_flops.fill_null(hardware.peak_flops())),
            peak_bytes_per_s=pl.when(~is_helper()).then(given_bytes.fill_null(pl.col("peak_bytes_per_s"))),
        )
    )


def _of_shard(
    shard: Shard,
    keys: tuple[str, ...],
    depth: int | None,
    costs: tuple[Given, ...],
    peaks: tuple[float | None, ...],
) -> pl.DataFrame:
    """The sums from which each group's rates follow.

    A cost divided by its peak is the least time that the op could take. That over the time that it took
    is its share of the peak, so shares add up as rates do.
    """
    return (
        with_peaks(shard, keys, depth, costs, peaks)
        .with_columns(
            *rates.parts(
                flops=pl.col("flops"),
                bytes=pl.col("hbm"),
                compute=pl.col("flops") / pl.col("peak_flops_per_s"),
                **{memory: pl.col(memory) / pl.col(peak) for memory, peak in MEMORY_PEAKS.items()},
            ),
            rates.covered_time(),
            has_cost=(pl.col("flops") > 0) | (pl.col("bytes_accessed") > 0),
            has_rates=rates.HAS_RATES,
        )
        .group_by("run", "core_type", *keys)
        .agg(_sums(keys))
        .collect(engine="in-memory")
    )


def _finished(sums: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    shares = {resource: rates.rate(resource) for resource in ("compute", *MEMORIES)}
    peak_share, bound_by = pl.col("peak_share"), pl.col("bound_by")
    is_comparable = shares["compute"].is_not_null() & shares["hbm"].is_not_null()
    closest = pl.coalesce(pl.when(share == peak_share).then(pl.lit(name)) for name, share in shares.items())
    note = (
        pl.when(~pl.col("has_rates"))
        .then(pl.lit("async starts and dones, and ops that hold others, have no rates"))
        .when(pl.any_horizontal(pl.col(_PEAKS_SHOWN).is_null()))
        .then(pl.lit("a peak of this core is unknown"))
        .when(pl.any_horizontal(pl.col("flops_per_s", "bytes_per_s").is_null()))
        .then(pl.lit("its FLOPs, bytes or time are unknown"))
        .otherwise(pl.lit("its cost is all in async ops, or in memories with no known peak"))
    )
    measured = (
        op_metrics.most_time_first(sums.lazy().filter("has_cost"), keys)
        .with_columns(
            flops_per_s=rates.rate("flops"),
            bytes_per_s=rates.rate("bytes"),
            flops_share=shares["compute"],
            bandwidth_share=shares["hbm"],
            on_chip_share=pl.max_horizontal(shares[memory] for memory in ON_CHIP),
            peak_share=pl.max_horizontal(shares.values()),
            cost_coverage=rates.coverage(),
        )
        .with_columns(
            intensity=pl.when(pl.col("bytes_per_s") > 0).then(pl.col("flops_per_s") / pl.col("bytes_per_s")),
            bound_by=pl.when(is_comparable & (peak_share > 0)).then(closest),
        )
        .with_columns(
            bound=bound_by.replace(dict.fromkeys(MEMORIES, "memory")),
            note=pl.when(bound_by.is_null()).then(note),
        )
        .collect(engine="in-memory")
    )
    if keys == op_metrics.checked_keys("op", None):
        return ROOFLINE.conform(measured)
    numbers = {name: column.dtype for name, column in (_MEASURES | _CONTEXT).items()}
    return conform(measured, pl.Schema(op_metrics.key_schema(keys) | numbers))


def checked_peaks(*peaks: float | str | None) -> list[float | None]:
    """The peaks of FLOPs and of bytes that a caller gave, as numbers."""
    numbers = list(map(rate_argument, _PEAKS_SHOWN, peaks))
    for name, peak in zip(_PEAKS_SHOWN, numbers, strict=True):
        expect(name, peak, Real | None, "a number")
        if peak is not None and not 0 < peak < math.inf:
            raise UsageError(f"{name} must be above 0, and finite")
    return numbers


def plan(
    by: str | Sequence[str] = "op",
    depth: int | None = None,
    peak_flops_per_s: float | str | None = None,
    peak_bytes_per_s: float | str | None = None,
    costs: Costs = None,
) -> Plan:
    peaks = tuple(checked_peaks(peak_flops_per_s, peak_bytes_per_s))
    keys, given = op_metrics.checked_keys(by, depth), given_costs.parsed(costs)
    fold = summed("run", "core_type", *keys, sums=_sums(keys))
    sums = PerShard(_of_shard, (keys, depth, given, peaks), fold)
    return given_costs.checked(Combined(_finished, sums, keys), given)


PEAK = Flag("of one device, such as 989T or 3.35TB/s (default: from the trace)", "rate")
ANSWER = Answer(
    table=ROOFLINE,
    plan=plan,
    unit="run",
    flags={
        "by": BY,
        "depth": DEPTH,
        "peak_flops_per_s": PEAK,
        "peak_bytes_per_s": PEAK,
        "costs": given_costs.COSTS,
    },
    shown_for_by=op_metrics.shown_keys,
    shown="self_time_ps intensity flops_per_s bytes_per_s bound_by peak_share cost_coverage",
    why_empty="no device op has FLOPs or bytes, recorded or from HLO",
)
