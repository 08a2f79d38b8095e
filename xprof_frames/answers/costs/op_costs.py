"""Each distinct op with its time, and the least time that its FLOPs and bytes would take at the peaks."""

import polars as pl

from xprof_frames.answers.costs import roofline
from xprof_frames.backends.base.hardware import MEMORY_PEAKS
from xprof_frames.core.names import FUSED_ATTENTION
from xprof_frames.core.running.runner import PerShard, Plan, summed
from xprof_frames.core.shard import Shard
from xprof_frames.hlo.terms import IS_CALLBACK
from xprof_frames.support.frames import computed
from xprof_frames.tables.ops import rates
from xprof_frames.tables.ops.totals import sum_or_null

OP = ["run", "program_id", "name"]
# Kernels that share a name may differ in these, as they do where a trace has no HLO.
KEYS = (
    *("program_id", "name", "module", "category", "activity", "family", "layer", "phase", "dtype"),
    *("operand_dtype", "framework_op", "source_file", "source_line", "user_file", "user_line", "is_unplaced"),
)
_FLOPS, _MODEL_FLOPS, _PEAK = pl.col("flops"), pl.col("model_flops"), pl.col("peak_flops_per_s")
# The least seconds for each kind of work.
_LEAST = {
    "model_ps": _MODEL_FLOPS / pl.max_horizontal("narrow_peak", _PEAK),  # as if its types had 16 bits
    "typed_ps": _MODEL_FLOPS / _PEAK,
    "flops_ps": _FLOPS / _PEAK,
    "bytes_ps": pl.max_horizontal(pl.col(memory) / pl.col(peak) for memory, peak in MEMORY_PEAKS.items()),
}
_IS_ATTENTION = pl.any_horizontal(
    pl.col("long_name").str.contains(f'custom_call_target="{each}', literal=True) for each in FUSED_ATTENTION
).fill_null(False)
_SUMS = [
    pl.col("occurrences", "self_time_ps").sum(),
    *map(sum_or_null, ["flops", *_LEAST]),
    pl.col("is_callback", "is_attention").any(),
    pl.col("shape").first(ignore_nulls=True),
    pl.col("kernels").list.explode().drop_nulls().unique(maintain_order=True),
]


def _of_shard(shard: Shard) -> pl.DataFrame:
    return computed(
        roofline.with_peaks(shard, KEYS, side=None, further=["kernel", "shape"])
        .with_columns(
            pl.col("self_time_ps").cast(pl.Float64),
            **{
                name: pl.when(rates.HAS_RATES, _FLOPS.is_not_null()).then(each * rates.PS_PER_S)
                for name, each in _LEAST.items()
            },
            is_callback=IS_CALLBACK,
            is_attention=_IS_ATTENTION,
            kernels=pl.concat_list("kernel"),
        )
        .sort("self_time_ps", descending=True, maintain_order=True)  # An op's main kernel comes first.
        .group_by("run", "core_type", *KEYS, maintain_order=True)
        .agg(_SUMS)
    )


def plan() -> Plan:
    """A row per op of a run's devices, or of its hosts if it has none. Times are summed over executions."""
    return PerShard(_of_shard, (), summed("run", "core_type", *KEYS, sums=_SUMS))
