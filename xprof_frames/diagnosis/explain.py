"""All that is known of an op, or of a family, a layer or a line of the user's."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import polars as pl

from xprof_frames.core import names
from xprof_frames.core.running.runner import After, Combined, PerShard, Plan, distinct, together
from xprof_frames.core.shard import Shard
from xprof_frames.diagnosis import claims, findings, overview, screen
from xprof_frames.diagnosis.screen import Lines
from xprof_frames.hlo import programs
from xprof_frames.hlo.buffers import Usage
from xprof_frames.hlo.costs import CostModel
from xprof_frames.hlo.syntax import flow
from xprof_frames.hlo.syntax.module import Instruction, stack_frames
from xprof_frames.support.errors import unknown
from xprof_frames.support.units import bytes_text, cell_text, count_text, place_text, shorten, time_text

_MOST_LISTED = 6
Row = dict[str, Any]


def _listed(texts: Iterable[str]) -> list[str]:
    shown = [shorten(each, 150) for each in texts]
    more = len(shown) - _MOST_LISTED
    return [*shown[:_MOST_LISTED], f"and {more:,} more"] if more > 1 else shown


def _users(instruction: Instruction) -> list[Instruction]:
    """The instructions that take its result, past those that only rename it."""
    direct = [each for each in instruction.computation.instructions if instruction in each.operands]
    return [
        user for each in direct for user in (_users(each) if each.opcode == "get-tuple-element" else [each])
    ]


def _of_instruction(model: CostModel, op: Instruction, usage: object) -> Lines:
    frames = stack_frames(model.module.proto.stack_frame_index, op.proto.metadata.stack_frame_id)
    fused = Counter(
        each.opcode for each in flow.within(op)[1:] if each.opcode not in ("parameter", "constant")
    )
    buffers = (each for each in (usage.buffers if isinstance(usage, Usage) else ()) if each.name == op.name)
    sections = {
        "Stack": (f"{file}:{line}" for file, line, _ in frames if not re.search(names.LIBRARY, file)),
        "Result": map(str, op.shape.arrays),
        "Fused": [", ".join(f"{count} {opcode}" for opcode, count in fused.most_common())] if fused else [],
        "Producers": (f"{each.name}: {each.shape}" for each in op.operands),
        "Users": (f"{each.name}: {each.shape}" for each in dict.fromkeys(_users(op))),
        "Buffers": (
            f"{bytes_text(each.size_bytes)}, "
            f"{each.kind}{', live at the peak' if each.is_live_at_peak else ''}"
            for each in buffers
        ),
    }
    return ((section, text) for section, texts in sections.items() for text in _listed(texts))


def _of_shard(shard: Shard, wanted: tuple[tuple[int | None, str], ...]) -> pl.DataFrame:
    rows, waiting = [], set(wanted)
    for (key, number), program in sorted(programs.programs(shard).items()):
        own = sorted(name for program_id, name in waiting if program_id == number)
        if own and (model := programs.model(shard, key, number)):
            usage = programs.usage(shard.hosts[key], program)
            for name in filter(model.module.by_name.__contains__, own):
                lines = _of_instruction(model, model.module.by_name[name], usage)
                rows += [(number, name, *each, position) for position, each in enumerate(lines)]
                waiting.remove((number, name))
    texts = dict.fromkeys(["name", "section", "text"], pl.String)
    return pl.DataFrame(rows, {"program_id": pl.UInt64, **texts, "position": pl.Int64}, orient="row")


def instructions(ops: pl.DataFrame) -> Plan:
    """The `section` and `text` of what HLO tells about these ops, by `program_id` and `name`."""
    return PerShard(_of_shard, (tuple(ops["program_id", "name"].rows()),), distinct)


def _roofline(ops: pl.DataFrame) -> Lines:
    time, flops, for_flops, for_bytes = ops["self_time_ps", "flops", "flops_ps", "bytes_ps"].sum().row(0)
    if time and (for_flops or for_bytes):
        rate = cell_text("flops_per_s", flops * 1e12 / time)
        bound = "compute" if for_flops >= for_bytes else "memory"
        yield (
            "Roofline",
            f"{rate}: {for_flops / time:.0%} of the peak, and {for_bytes / time:.0%} of the bandwidth; "
            f"bound by {bound}",
        )


def lines_of(ops: pl.DataFrame, hlo: pl.DataFrame, run: Row, diagnosed: pl.DataFrame) -> Lines:
    """The lines on some rows of `claims`, largest first. `run` is a row of `time_split`, if there is one."""
    op, span = ops.row(0, named=True), run.get("mean_step_time_ps") or run.get("total_time_ps")
    count = ops.n_unique(["program_id", "name"])
    if span and ops["share"].count():
        share, per = float(ops["share"].sum()), "step" if run["mean_step_time_ps"] else "trace"
        exposed = " exposed" if op["activity"] != "compute" else ""
        yield (
            "Time",
            f"{time_text(share * span)}{exposed} per {per}, {share:.1%} of it, in {count_text(count, 'op')}",
        )
    else:
        yield "Time", f"{time_text(float(ops['self_time_ps'].sum()))} in all, in {count_text(count, 'op')}"
    yield from _roofline(ops)
    if count > 1:
        each_op = ops.group_by("name", maintain_order=True).agg(pl.first("family"), pl.sum("self_time_ps"))
        parts = each_op.with_columns(pl.col("self_time_ps") / pl.sum("self_time_ps")).rows()
        yield from (
            ("Ops", text)
            for text in _listed(f"{part:4.0%}  {name}: {family}" for name, family, part in parts)
        )
    facts = filter(None, (op["category"], op["layer"], op["phase"] != "other" and op["phase"], op["module"]))
    yield "Largest op" if count > 1 else "Op", f"{shorten(op['name'] or 'unnamed', 80)}: {', '.join(facts)}"
    own = ops.filter(pl.col("name").eq_missing(op["name"]), pl.col("program_id").eq_missing(op["program_id"]))
    yield from (("Kernels", text) for text in _listed(dict.fromkeys(own["kernels"].explode().drop_nulls())))
    told = hlo.join(own, on=["program_id", "name"], how="semi").sort("position")
    if "Stack" not in told["section"] and (file := op["user_file"] or op["source_file"]):
        yield "Stack", f"{file}:{op['user_line' if op['user_file'] else 'source_line']}"
    if not told.height and op["shape"]:
        yield "Result", op["shape"]
    yield from told["section", "text"].rows()
    for finding in diagnosed.filter(pl.col("rule").is_in(ops["rule"].drop_nulls().to_list())).iter_rows(
        named=True
    ):
        yield from (("Findings", finding[name]) for name in ("message", "advice"))


def _chosen(ops: pl.DataFrame, name: str) -> pl.DataFrame:
    """The rows for the name's first meaning: an op, a family, a line, or a layer with all in it."""
    file, _, line = name.strip().rpartition(":")
    at_line = (
        ("/" + pl.col(f"{each}_file").str.replace_all("\\", "/", literal=True)).str.ends_with(
            "/" + file.replace("\\", "/").removeprefix("./")
        )
        & (pl.col(f"{each}_line").cast(pl.String) == line)
        for each in ("user", "source")
    )
    bare = name.strip().removeprefix("%")
    for condition in (
        pl.col("name") == bare,
        pl.col("family") == bare,
        *at_line,
        (pl.col("layer") + "/").str.starts_with(f"{bare}/"),
    ):
        if (rows := ops.filter(condition)).height:
            return rows.sort("self_time_ps", descending=True, maintain_order=True)
    ordered = ops.sort("self_time_ps", descending=True, maintain_order=True)
    places = [place_text(*each) for each in ordered["user_file", "user_line"].drop_nulls().rows()]
    known = [*ordered["name"], *ordered["family"], *ordered["layer"], *places]
    raise unknown("op, family, layer or line that ran", name, list(dict.fromkeys(filter(None, known))))


def _explained(answers: dict[str, pl.DataFrame], hlo: pl.DataFrame) -> pl.DataFrame:
    run = next(answers["split"].iter_rows(named=True), {})
    return screen.frame(lines_of(answers["ops"], hlo, run, answers["findings"]))


def plan(name: str, unread: pl.DataFrame) -> Plan:
    ops = Combined(_chosen, claims.plan(), name)
    first = together(ops=ops, split=overview.time_split(), findings=findings.plan(unread))
    return After(first, lambda answers: Combined(_explained, answers, instructions(answers["ops"].head(1))))
