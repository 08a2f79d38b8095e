"""The children of TPU ops in an OpMetricsDb: the SparseCore work that they launch, and what they fuse."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import polars as pl

from xprof_frames.backends import offloads, tpu
from xprof_frames.core import event_data, layout
from xprof_frames.core.shard import Shard
from xprof_frames.hlo import programs
from xprof_frames.hlo.syntax import text
from xprof_frames.hlo.syntax.attributes import attributes_of
from xprof_frames.hlo.syntax.fusions import Fusions
from xprof_frames.proto.op_metrics_pb2 import OpMetrics, OpMetricsDb
from xprof_frames.support.arrays import exact_sum
from xprof_frames.xprof import messages, op_sums
from xprof_frames.xprof.op_sums import Key

_MAX_DEPTH = 30  # protobuf parsers refuse messages nested 100 deep


def sparse_core_databases(shard: Shard, rows: pl.DataFrame) -> dict[Key, OpMetricsDb]:
    """Per `offloads.KEY`, a database of the SparseCore ops among these rows of totals."""
    rows = rows.with_columns(layout.planes(shard)["chip"].gather(rows["plane_row"])).drop_nulls(offloads.KEY)
    _, known = op_sums.summed_ops(rows, offloads.KEY)
    add_fused(known, shard, rows, offloads.KEY)

    databases = defaultdict[Key, OpMetricsDb](OpMetricsDb)
    for key, op in known.items():
        databases[key[: len(offloads.KEY)]].metrics_db.append(op)
    executions = shard.visible(offloads.executions(shard))
    spans = executions.group_by(offloads.KEY).agg(span=exact_sum(pl.col("end_ps") - pl.col("start_ps")))
    total_times = {row[:-1]: row[-1] for row in spans.rows()}
    for key, db in databases.items():
        messages.close(db, sum(op.self_time_ps for op in db.metrics_db), total_times.get(key, 0))
    return dict(databases)


def add_offloads(known: Mapping[Key, OpMetrics], shard: Shard, rows: pl.DataFrame) -> None:
    """Put the SparseCore ops of `rows` under the `known` ops that launched them."""
    if not rows.height:
        return
    databases = sparse_core_databases(shard, rows)
    launches = offloads.launches(shard).select("launch_program_id", "launch_op", *offloads.KEY)
    for program, name, *key in launches.unique(maintain_order=True).rows():
        if (program, name) in known and tuple(key) in databases:
            messages.combine(known[program, name].children, databases[tuple(key)], count_cores=False)


def add_listed(known: Mapping[Key, OpMetrics], shard: Shard, rows: pl.DataFrame) -> None:
    """Add the children that older traces list by id in the event metadata, one level deep."""
    entries = shard.space.metadata.with_row_index("entry")
    if not entries["child_ids"].count():
        return
    parents = entries.hstack(event_data.entry_names(shard).select(parent="name")).drop_nulls("child_ids")
    parents = parents.with_columns(
        parent_program=tpu.describe_entries(shard, parents["entry"].to_numpy())["program_id"]
    )
    ran = rows.select(plane="plane_row", parent_program="program_id", parent="name").unique()
    listed = (
        parents.join(ran, on=ran.columns, how="semi", maintain_order="left")
        .select(*ran.columns, id="child_ids")
        .explode("id")
        .join(entries.select("plane", "id", "entry"), on=["plane", "id"], maintain_order="left")
    )
    children = tpu.describe_entries(shard, listed["entry"].to_numpy()).with_columns(
        occurrences=1,
        hlo_module_id="program_id",
        flops="recorded_flops",
        model_flops="recorded_model_flops",
        bytes_accessed="recorded_bytes",
    )
    parent_keys = listed.select("parent_program", "parent").rows()
    databases = defaultdict[Key, OpMetricsDb](OpMetricsDb)
    for key, op in zip(parent_keys, messages.of_rows(children).metrics_db, strict=True):
        databases[key].metrics_db.append(op)
    for key, db in databases.items():
        messages.combine(known[key].children, db, count_cores=True)


def add_fused(
    known: Mapping[Key, OpMetrics], shard: Shard, rows: pl.DataFrame, by: Sequence[str] = ()
) -> None:
    """Add the instructions of each fusion among `rows`. `known` holds their ops, split by `by`."""
    key = [*by, "program_id", "name"]
    first = rows.drop_nulls(key).unique(key, keep="first")
    for (host, program), members in first.group_by("host_key", "program_id"):
        if fusions := programs.fusions(shard, host, program):
            for each in members.select(key).rows():
                op = known[each]
                _add_members(op, fusions, op.num_cores, set(), 0)


def _add_members(op: OpMetrics, fusions: Fusions, cores: int, opened: set[str], depth: int) -> None:
    """Add what a fusion holds, counted once per core. `opened` ends the cycles of a corrupt program."""
    opened.add(op.name)
    for each in fusions.members(op.name):
        if each.opcode not in ("parameter", "tuple"):
            metadata = each.proto.metadata
            child = op.children.metrics_db.add(
                name=each.name,
                category=text.category(each),
                provenance=f"{metadata.op_name}:{metadata.op_type}",
                deduplicated_name=metadata.deduplicated_name,
                long_name=text.expression(each, attributes_of(each, fusions)),
                occurrences=cores,
                num_cores=cores,
            )
            if each.opcode == "fusion" and each.name not in opened and depth + 1 < _MAX_DEPTH:
                _add_members(child, fusions, cores, opened, depth + 1)
