"""Which rule each op's time belongs to, and what mending it would gain. An op has one rule at most."""

from functools import cache

import polars as pl

from xprof_frames.answers.costs.op_costs import OP
from xprof_frames.core.running.runner import Combined, PerShard, Plan, distinct
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import described
from xprof_frames.hlo.patterns import search
from xprof_frames.support.cutoffs import NOTABLE
from xprof_frames.support.frames import computed
from xprof_frames.tables.ops import totals

_LAYOUT_CATEGORIES = ["data formatting", "copy", "transpose", "reshape"]
# Fusions on GPUs and CPUs are named for what they hold.
_LAYOUT_NAME = (
    r"^((wrapped|input|loop|bitcast|reshape)_)*(copy|transpose)(_(copy|transpose|bitcast|reshape|fusion))*\b"
)
_LOW_PEAK_SHARE, _GOOD_PEAK_SHARE = 0.3, 0.6
_KERNEL_PS = 2 * 10**6  # No op is faster, however little it does, as those of `decode_run_ahead` show.
_FLOOR = _KERNEL_PS * pl.col("occurrences") / pl.col("whole_ps")
# `rnn` has 400 turns of 12 µs, and `rnn_unrolled` 20 of 91 µs.
_TINY_TURN_PS, _MANY_TURNS = 100 * 10**6, 50
_OPTIMIZER_SHARE = 0.2  # of the op time. It is 5% in `lm_base`, and 25% in `lm_batch1`.
LOOP = ["run", "program_id", "loop"]
_SHARE, _RULE, _PHASE, _MENDED = pl.col("share"), pl.col("rule"), pl.col("phase"), pl.col("mended")


def _patterns(shard: Shard) -> pl.DataFrame:
    """The patterns of the programs that take 1% of the op time, or of all if there is no trace."""
    if not shard.space.events.metadata.size:
        return search.rows(shard)
    time = pl.col("self_time_ps").cast(pl.Float64)
    times = totals.totals(shard.whole, "device", ["program_id", "self_time_ps"]).lazy()
    ran = times.group_by("run", "program_id").agg(time.sum()).filter(time >= NOTABLE * time.sum().over("run"))
    return search.rows(shard, set(computed(ran.select("run", "program_id")).rows()))


def patterns() -> Plan:
    return PerShard(_patterns, (), distinct)


def _least(*columns: str) -> pl.Expr:
    """The share of the time that an op would take at the peaks."""
    return pl.max_horizontal(columns) / pl.col("whole_ps")


def _loops(ops: pl.LazyFrame, idle: pl.DataFrame, devices: pl.DataFrame) -> pl.LazyFrame:
    """A GPU's loops of many tiny turns, with the `turns` of a step, their length, and the `gaps` in them."""
    inside = ops.filter(core_type="GPU").drop_nulls("loop")
    gaps = idle.lazy().join(inside.select(*OP, "loop").unique(), on=OP).group_by(LOOP)
    steps = devices.lazy().group_by("run").agg(pl.col("steps").fill_null(1).sum())
    is_own = pl.col("cause") == "in_program"
    return (
        inside.group_by(LOOP)
        .agg(
            pl.median("occurrences"),
            pl.first("whole_ps"),
            _SHARE.sum(),
            is_tested=(pl.col("direction") == "to_host").any(),
        )
        .join(gaps.agg(gaps=_SHARE.filter(is_own).sum(), all_gaps=_SHARE.sum()), on=LOOP, how="left")
        .join(steps, on="run")
        .select(
            *LOOP,
            "is_tested",
            pl.col("gaps").fill_null(0),
            turns=pl.col("occurrences") / pl.col("steps"),
            turn_ps=(_SHARE + pl.col("all_gaps").fill_null(0)) * pl.col("whole_ps") / pl.col("occurrences"),
        )
        .filter(pl.col("turn_ps") < _TINY_TURN_PS, pl.col("turns") >= _MANY_TURNS)
    )


def _of_pattern() -> pl.Expr:
    """The gain from mending a pattern. Null where only a peak could tell it, and that is unknown."""
    keep, efficiency = pl.col("keep"), pl.col("efficiency")
    least = pl.when(pattern="slow_scatter").then(_least("bytes_ps")).otherwise(_least("flops_ps", "bytes_ps"))
    at_pace = (
        pl.when(pattern="unfused_attention").then(_least("model_ps")).otherwise(least) * keep / efficiency
    )
    as_now = pl.when((keep < 1) | (pl.col("pattern") == "unfused_attention")).then(_SHARE * keep)
    return _SHARE - pl.coalesce(at_pace, as_now)


def _wide() -> tuple[pl.Expr, pl.Expr]:
    """Whether an op is slow for its 32-bit types, and what 16 bits would gain."""
    time = pl.col("self_time_ps")
    operands = pl.col("operand_dtype")
    is_tpu = pl.col("core_type") == "TENSOR_CORE"
    is_product = operands.is_in(["f32", "tf32"]).fill_null(False)
    wide, all_products = (
        time.filter(each).sum().over("run") for each in (is_product, operands.is_not_null())
    )
    # A TPU narrows a 32-bit model's operands by itself, unless a precision asks for more passes.
    is_narrow = pl.coalesce(pl.when(~is_tpu).then(operands), "dtype").str.contains("^(bf16|f16|f8)")
    narrow, whole = time.filter(is_narrow).sum().over("run"), time.sum().over("run")
    is_mixed = (narrow >= (whole - wide) / 2) & (narrow >= whole / 10)
    speed = (pl.col("model_ps") / pl.when(is_tpu).then("flops_ps").otherwise("typed_ps")).fill_nan(None)
    is_traffic = (
        (2 * wide > all_products) & operands.is_null() & (pl.col("dtype") == "f32") & (_PHASE != "other")
    )
    is_wide = pl.when(is_tpu).then(is_product & (is_mixed | (speed < 0.5))).otherwise(is_product | is_traffic)
    narrowed = _SHARE * pl.min_horizontal(0.5, pl.when(is_product).then(speed))
    # A CPU widens every product by itself.
    return is_wide & (pl.col("core_type") != "CPU"), (_SHARE - pl.max_horizontal(narrowed, _FLOOR)).clip(0)


@cache
def _rules() -> dict[str, tuple[pl.Expr, pl.Expr]]:
    """The condition and the gain of each rule, in the order in which they claim ops."""
    least, time = _least("flops_ps", "bytes_ps"), pl.col("self_time_ps")
    # A compiler may merge the two passes under the second one's name. What ran only once is not at stake.
    first, again = (pl.col("flops").filter(_PHASE.eq(each)).sum() for each in ("forward", "recompute"))
    repeated = pl.when(again > 0).then((first / again).clip(0, 1)).otherwise(1).over("run")
    is_update = (_PHASE == "other") & pl.col("operand_dtype").is_null() & (pl.col("activity") == "compute")
    dominates = (_PHASE == "backward").any() & (time.filter(is_update).sum() >= _OPTIMIZER_SHARE * time.sum())
    is_layout = pl.col("category").is_in(_LAYOUT_CATEGORIES) | pl.col("family").str.contains(_LAYOUT_NAME)
    # Fused attention is as fast as attention gets, and far from the peak.
    is_rated = (least > 0) & ~pl.col("is_attention")
    possible = pl.max_horizontal(least, _FLOOR)
    of_family = (possible.filter(is_rated).sum() / _SHARE.filter(is_rated).sum()).over("run", "family")
    patterns = {name: (pl.col("pattern") == name, _MENDED) for name in search.PATTERNS}
    return {
        "host_callback": (pl.col("is_callback"), _SHARE),
        "launch_bound": (pl.col("turns").is_not_null(), (_SHARE - least.fill_null(0)).clip(0) / 2),
        **{
            name: each for name, each in patterns.items() if name not in ("large_intermediate", "wide_matmul")
        },
        "exposed_collective": (pl.col("activity") == "collective", _SHARE),
        "exposed_copy": (pl.col("activity") == "copy", _SHARE),
        "float64": (pl.coalesce("operand_dtype", "dtype").is_in(["f64", "c128"]), _SHARE / 2),
        "wide_matmul": _wide(),
        "recompute": (_PHASE == "recompute", _SHARE * repeated),
        "large_intermediate": patterns["large_intermediate"],
        "layout_copies": (is_layout, _SHARE),
        "small_batch": (
            is_update & dominates.over("run", "program_id") & (least >= _LOW_PEAK_SHARE * _SHARE),
            _SHARE / 2,
        ),
        "low_utilization": (
            is_rated & (of_family < _LOW_PEAK_SHARE),
            _SHARE * (1 - of_family / _GOOD_PEAK_SHARE),
        ),
    }


def _claims(ops: pl.DataFrame, seen: pl.DataFrame, idle: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    rows = ops.lazy().join(seen.lazy().unique(OP, keep="first"), on=OP, how="left", maintain_order="left")
    rows = rows.join(_loops(rows, idle, devices), on=LOOP, how="left", maintain_order="left")
    rules = _rules()
    # A pattern that already runs at its pace is no mistake, and a CPU has no pace to miss.
    may_gain = (_MENDED > 0).fill_null((pl.col("core_type") != "CPU") & (pl.col("pattern") != "slow_scatter"))
    is_paced = pl.col("pattern").is_in(["slow_scatter", "misaligned_matmul"])
    return computed(
        rows.with_columns(mended=_of_pattern())
        .with_columns(pl.when(may_gain | ~is_paced).then("pattern").name.keep())
        .with_columns(
            rule=pl.coalesce(pl.when(claims).then(pl.lit(name)) for name, (claims, _) in rules.items())
        )
        .with_columns(
            gain=pl.coalesce(pl.when(name == _RULE).then(gain) for name, (_, gain) in rules.items())
        )
    )


@cache
def plan() -> Plan:
    """`described.op_shares` with each op's pattern and loop, its `rule`, and its `gain` as a share."""
    return Combined(
        _claims, described.op_shares(), patterns(), described.untraced_idle(), described.devices()
    )
