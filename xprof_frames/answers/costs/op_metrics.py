"""`op_metrics`: where the time goes, by op or by any columns of `ops`."""

from collections.abc import Sequence

import polars as pl

from xprof_frames.answers.costs.group_by import PATHS, check_depth, key_columns
from xprof_frames.backends.base.backend import is_helper
from xprof_frames.backends.base.costs import COSTS
from xprof_frames.backends.base.executions import DEFINITIONS
from xprof_frames.core import names
from xprof_frames.core.running.answer import BY, DEPTH, Answer, Flag
from xprof_frames.core.running.runner import Combined, PerShard, Plan, stacked, summed
from xprof_frames.core.schema import Column, DType, Table, integer, real, shared
from xprof_frames.core.shard import Shard
from xprof_frames.hlo import terms
from xprof_frames.support.errors import require
from xprof_frames.tables.ops import ops, rates, totals
from xprof_frames.tables.ops.ops import DERIVED, OPS, SIDES

_NUMBERS = {
    "occurrences": integer("How often it ran. On a GPU, kernels are counted."),
    "num_cores": integer("On how many devices it ran; 0 on the host."),
    "time_ps": integer("Total time, children included."),
    "self_time_ps": integer("Total time without children. This one can be summed."),
    "share": real("Its part of the self time of this run and core type, from 0 to 1."),
    "mean_time_ps": integer("`time_ps` per occurrence."),
    "min_time_ps": integer("The shortest occurrence."),
    **shared("flops"),
    "model_flops": OPS.columns["model_flops"],
    **shared("bytes_accessed"),
    "flops_per_s": real("FLOPs per second, over the time of the ops with known FLOPs, async ones aside."),
    "bytes_per_s": real("Bytes per second, over the time of the ops with known bytes, async ones aside."),
    **{name: OPS.columns[name] for name in ("normalized_time_ps", "dma_stall_ps", "vdd_energy_j")},
    "cost_coverage": real("The part of its self time that `flops_per_s` describes, from 0 to 1."),
}
_DETAILS = [
    "cost_source",
    "provenance",
    "deduplicated_name",
    "source_file",
    "source_line",
    "source_stack",
    "long_name",
]

OP_METRICS = Table(
    "op_metrics",
    "op, or group of `by`, in each run and core type; most self time first",
    "run",
    "core_type",
    "name",
    "category",
    "module",
    **_NUMBERS,
    **shared("program_id"),
    hlo_module_id=Column(pl.UInt64, "`program_id`, under its name in the proto."),
    **shared("scope"),
    **{name: OPS.columns[name] for name in _DETAILS},
).and_more("With `by`, its columns take the place of those that describe one op.")


def group_keys(by: str | Sequence[str], tags: Sequence[str] = ()) -> list[str]:
    return key_columns(by, ["op", "source", *OPS.columns, *tags], _NUMBERS)


def shown_keys(by: Sequence[str]) -> list[str]:
    """The columns that name a group in the command's table. `by` may name tags."""
    return ["name", "category"] if by == ["op"] else group_keys(by, tags=by)


def _details(keys: Sequence[str]) -> list[str]:
    """The columns that describe an op, if each group is one op; else none."""
    is_per_op = {"program_id", "name"} <= set(keys)
    return [name for name in ("category", "module", *_DETAILS) if is_per_op and name not in keys]


def checked_keys(by: str | Sequence[str], depth: int | None, tags: Sequence[str] = ()) -> tuple[str, ...]:
    """What to group by within a run and core type. `by` may name the `tags`, which follow the run."""
    keys = tuple(key for key in group_keys(by, tags) if key not in ("run", "core_type", *tags))
    check_depth(keys, depth)
    return keys


def key_schema(keys: Sequence[str]) -> dict[str, DType]:
    return {name: OPS.schema[name.removeprefix("by_")] for name in ("run", "core_type", *keys)}


def first_details(keys: Sequence[str]) -> list[pl.Expr]:
    return [pl.col(name).first(ignore_nulls=True) for name in _details(keys)]


def most_time_first(groups: pl.LazyFrame, keys: Sequence[str]) -> pl.LazyFrame:
    order = ["run", is_helper(), -pl.col("self_time_ps"), "core_type", *keys]
    return groups.sort(order, nulls_last=True)


def keyed_totals(
    shard: Shard, keys: Sequence[str], side: str | None, depth: int | None, further: Sequence[str] = ()
) -> pl.LazyFrame:
    """The totals to group, with their keys, details, whole costs and these further columns.

    With no side given: device ops, and host ops in the runs that have none here.
    """
    of_executions = [key.removeprefix("by_") for key in keys if key not in ("host", *DEFINITIONS, *DERIVED)]
    inputs = {
        key: DERIVED.get(key, pl.col(f"by_{key}" if key in of_executions else key))
        for key in (*keys, *_details(keys))
    }
    # These are slow to derive, and the definitions keep them for the next answer.
    kept = [key for key in inputs if key in terms.DERIVED]
    inputs |= {key: pl.col(key) for key in kept}
    if depth is not None:
        inputs |= {key: names.scope_to_depth(inputs[key], depth) for key in PATHS if key in keys}
    costs = [totals.total_cost(name) for name in COSTS]
    needed = {name for expression in (*inputs.values(), *costs) for name in expression.meta.root_names()}
    columns = [name for name in totals.TOTALS if name in {*needed, *totals.SUMS, "device", *further}]
    columns += [*rates.COLUMNS, *kept]
    rows = totals.totals(shard, side or "device", columns, of_executions)
    if side is None and (rest := list({host.run for host in shard.hosts} - set(rows["run"].unique()))):
        rows = stacked(
            [rows, totals.totals(shard, "host", columns, of_executions).filter(pl.col("run").is_in(rest))]
        )
    return rows.lazy().with_columns(*costs, **inputs)


def _sums(keys: Sequence[str]) -> list[pl.Expr]:
    return [*totals.combined_sums(), rates.SUMS, *first_details(keys)]


def _of_shard(shard: Shard, keys: tuple[str, ...], side: str | None, depth: int | None) -> pl.DataFrame:
    rows = keyed_totals(shard, keys, side, depth)
    if not _details(keys):
        rows = rows.with_columns(rates.without_bodies(*COSTS))
    return (
        rows.with_columns(
            *rates.parts(flops=pl.col("flops"), bytes=pl.col("bytes_accessed")),
            rates.covered_time(),
            core=pl.struct("host", "device").hash(),
        )
        .group_by("run", "core_type", *keys)
        .agg(*_sums(keys), num_cores=pl.col("core").n_unique())
        .collect(engine="in-memory")
    )


def _finished(sums: pl.DataFrame, keys: Sequence[str], side: str | None) -> pl.DataFrame:
    self_time, is_per_op = pl.col("self_time_ps").cast(pl.Float64), bool(_details(keys))
    metrics = (
        sums.lazy()
        .filter(pl.lit(True) if side else ops.ON_DEVICE | ~ops.ON_DEVICE.any().over("run"))
        .with_columns(
            num_cores=pl.col("num_cores") * ops.ON_DEVICE,
            share=(self_time / self_time.sum().over("run", "core_type")).fill_nan(None),
            mean_time_ps=pl.col("time_ps") // pl.col("occurrences"),
            flops_per_s=rates.rate("flops"),
            bytes_per_s=rates.rate("bytes"),
            cost_coverage=rates.coverage(),
        )
        .pipe(most_time_first, keys)
    )
    if is_per_op:
        scope = {} if "scope" in keys else {"scope": DERIVED["scope"]}
        metrics = metrics.with_columns(hlo_module_id="program_id", **scope)
    schema = key_schema([key for key in keys if not (is_per_op and key == "program_id")])
    schema |= OP_METRICS.schema if is_per_op else {name: column.dtype for name, column in _NUMBERS.items()}
    return metrics.select(pl.col(name).cast(dtype) for name, dtype in schema.items()).collect(
        engine="in-memory"
    )


def plan(
    by: str | Sequence[str] = "op",
    side: str | None = None,
    depth: int | None = None,
    tags: Sequence[str] = (),
) -> Plan:
    keys = checked_keys(by, depth, tags)
    require("side", side or "device", SIDES)
    fold = summed("run", "core_type", *keys, sums=[*_sums(keys), pl.col("num_cores").sum()])
    return Combined(_finished, PerShard(_of_shard, (keys, side, depth), fold), keys, side)


ANSWER = Answer(
    table=OP_METRICS,
    plan=plan,
    unit="run",
    flags={
        "by": BY,
        "side": Flag("default: device ops, or host ops where there are none", SIDES),
        "depth": DEPTH,
    },
    shown_for_by=shown_keys,
    shown="occurrences self_time_ps share mean_time_ps flops_per_s bytes_per_s",
    shows_each_run=True,
    why_empty="the profile has no ops on this side; `sql` shows its events",
)
