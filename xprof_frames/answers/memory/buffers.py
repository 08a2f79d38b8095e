"""The `buffers` table, and how answers on memory get their rows: once for each distinct program."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import polars as pl

from xprof_frames.core import lazy, names
from xprof_frames.core.running.runner import Combined, PerShard, Plan, distinct, run, stacked
from xprof_frames.core.schema import Table, flag, integer, shared, text
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.hlo import programs, terms
from xprof_frames.hlo.buffers import Buffer, Detail, Usage
from xprof_frames.tables.ops import totals

PROGRAM = {
    "host": text("The first host that carries the program."),
    **shared("module", "program_id"),
    "memory_space": integer("0 is the device's main memory. On a TPU, 1 is VMEM and 5 the host's memory."),
}
RAN = flag("Whether the program ran in this trace.")
BUFFERS = Table(
    "buffers",
    "logical buffer of each distinct program in a run",
    "run",
    **PROGRAM,
    buffer_id=integer("Its id in the program; null for a block of temporaries that has no heap trace."),
    name=text("The instruction that makes it: a `name` of `hlo`."),
    shape_index=text("Its place in that instruction's result, such as `{1}`, if that is a tuple."),
    opcode=text("That instruction's opcode."),
    shape=text("Its shape, as HLO text."),
    size_bytes=integer("Its size on one device, with padding."),
    padding_bytes=integer("The part of that which holds no element."),
    allocation=integer("The number of the block of memory that it lies in."),
    kind=text("What its storage is for: `argument`, `output`, `constant` or `temporary`."),
    argument=text("An argument's name, such as `params['w']`, or else that of its instruction."),
    is_donated=flag("Whether it is an argument whose storage an output takes over."),
    could_donate=flag("Whether it is an argument whose storage an output of its shape could take over."),
    shares_storage=flag("Whether it takes over another buffer's storage, or hands on its own."),
    start_position=integer("The `position` of `memory_timeline` at which it comes; null if unrecorded."),
    end_position=integer("The first position at which it is gone."),
    is_live_at_peak=flag("Whether it counts at the peak. Of buffers that share storage, one does."),
    bytes_at_peak=integer("The size of its storage if it does, and else 0. These add up to the peak."),
    **shared("framework_op", "scope"),
    **terms.COLUMNS,
    **shared("source_file", "source_line"),
    ran=RAN,
    **shared("user_file", "user_line"),
    grows_with_batch=flag("Whether its size follows the batch; null if no argument looks like a batch."),
)
_RECORDED = pl.Schema({name: BUFFERS.schema.get(name, pl.String) for name in Buffer._fields})
_PROVENANCE = pl.col("framework_op") + ":" + pl.col("op_type")
DERIVED = {
    "scope": terms.once_each(names.scope, pl.col("framework_op")),
    "phase": terms.once_each(terms.phase, _PROVENANCE),
    "layer": terms.once_each(terms.layer, _PROVENANCE),
}
# One id may mean another program on another host. `variant` tells those apart by their use of memory,
# since the bytes of one program differ between hosts too.
_IDENTITY = ["run", "program_id", "module", "variant"]
_CARRIERS = {
    name: BUFFERS.schema.get(name, pl.Int64)
    for name in ("run", "host", "program_id", "module", "variant", "usage")
}
# Makes rows from a list of usages. Their column `usage` is a position in that list.
RowsOfUsages = Callable[..., pl.DataFrame]


def frame_of(lists: Sequence[Sequence[tuple[Any, ...]]], schema: pl.Schema) -> pl.DataFrame:
    """The rows of all lists, with the number of their list as `usage`."""
    rows = [row for each in lists for row in each]
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    owners = pl.Series("usage", [number for number, each in enumerate(lists) for _ in each], pl.Int64)
    fields = (pl.Series(name, values, schema[name]) for name, values in zip(schema, columns, strict=True))
    return pl.DataFrame([owners, *fields])


def recorded(usages: Sequence[Usage]) -> pl.DataFrame:
    """The buffers of these usages, without the `DERIVED` columns."""
    return frame_of([each.buffers for each in usages], _RECORDED)


def _of_shard(
    shard: Shard, detail: Detail, batch_scale: float, rows: RowsOfUsages, *arguments: Any
) -> pl.DataFrame:
    """The rows of each program, under the first host of each run that carries it in this shard."""
    numbers: dict[Usage, int] = {}
    carriers: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    for (key, program_id), program in sorted(programs.programs(shard).items()):
        host = shard.hosts[key]
        if isinstance(usage := programs.usage(host, program, detail, batch_scale), Usage):
            identity = program_id, usage.module, hash(tuple(usage.peaks))
            if (host.run, identity) not in carriers:
                number = numbers.setdefault(usage, len(numbers))
                carriers[host.run, identity] = host.run, host.name, *identity, number
    return (
        pl.DataFrame(list(carriers.values()), _CARRIERS, orient="row")
        .join(rows(list(numbers), *arguments), on="usage", maintain_order="left_right")
        .drop("usage")
    )


def _of_first_hosts(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """A `fold` that keeps each program only under the first host that carries it."""
    return stacked(parts).filter(pl.col("host") == pl.col("host").first().over(_IDENTITY))


def _ran(shard: Shard) -> pl.DataFrame:
    return totals.totals(shard, "device", ["program_id"]).select("run", "program_id").unique()


def _with_ran(rows: pl.DataFrame, ran: pl.DataFrame) -> pl.DataFrame:
    marked = rows.join(
        ran.with_columns(ran=True), on=["run", "program_id"], how="left", maintain_order="left"
    )
    return marked.with_columns(pl.col("ran").fill_null(False))


def per_program(rows: RowsOfUsages, *arguments: Any, detail: Detail = "peak", batch_scale: float = 1) -> Plan:
    """`rows(usages, *arguments)` for each program of each run, with `ran` and the columns that name it."""
    per_shard = PerShard(_of_shard, (detail, batch_scale, rows, *arguments), _of_first_hosts)
    return Combined(_with_ran, per_shard, PerShard(_ran, fold=distinct))


def _described(usages: Sequence[Usage]) -> pl.DataFrame:
    return recorded(usages).with_columns(**DERIVED)


def _parts(shards: Shards, is_limited: bool) -> Iterator[lazy.Part]:
    yield lazy.part_of(run(shards, per_program(_described, detail="buffers")))


def table(shards: Shards) -> pl.LazyFrame:
    return lazy.scan(shards, BUFFERS.schema, _parts, "run")
