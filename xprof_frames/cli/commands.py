"""What each subcommand does. A command returns False to make the exit status 1."""

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable

import polars as pl

from xprof_frames.cli import answers, exporting, output, stores
from xprof_frames.cli.opening import chosen_rows, executor, open_profile
from xprof_frames.core.names import is_pattern
from xprof_frames.core.running import runner
from xprof_frames.files import suffixes
from xprof_frames.files.locations import Location
from xprof_frames.profile import Profile
from xprof_frames.support.errors import FileError, UsageError, explained, unknown

_QUERY_START = r"(?i)\s*(select|with|from|show|describe|summarize|pivot)\s"


def _take_operand(options: Namespace, what: str, looks_like: Callable[[str], object]) -> str:
    """The operand that is not a source: the last one, unless only the first looks like it."""
    operands: list[str] = options.operands
    if len(operands) < (1 if options.example else 2):
        raise UsageError(f"give a SOURCE or --example, and {what}")
    return operands.pop(0 if looks_like(operands[0]) and not looks_like(operands[-1]) else -1)


def _answer(options: Namespace) -> bool:
    if options.command == "calls":
        options.pattern = _take_operand(
            options, "a PATTERN", lambda text: not os.path.exists(text) and "://" not in text
        )
    if options.command == "what-if":  # its conditions choose the ops that change, and remove none
        options.conditions, options.where = [each for each in options.where if each], []
    return answers.show(options.answer, options)


def _neighbours(profile: Profile, name: str) -> pl.LazyFrame:
    """The rows of `hlo` for an instruction's operands, itself and its users, in each program that has it."""
    program = ["run", "host", "program_id"]
    instructions = profile.hlo.collect()
    itself = instructions.filter(name=name).select(*program, "computation", "name", relation=pl.lit("itself"))
    if not itself.height and instructions.height:
        raise unknown("instruction", name, instructions["name"].drop_nulls().unique().sort())
    edges, kept = profile.hlo_edges.collect(), [*program, "computation", "operand_index"]
    operands = edges.filter(to_name=name).select(*kept, name="from_name", relation=pl.lit("operand"))
    users = edges.filter(from_name=name).select(*kept, name="to_name", relation=pl.lit("user"))
    return (
        pl.concat([operands, itself, users], how="diagonal")
        .join(instructions, on=[*program, "computation", "name"], maintain_order="left")
        .select(*instructions.columns, "relation", "operand_index")
        .sort(program, maintain_order=True)
        .lazy()
    )


def _hlo(options: Namespace) -> None:
    patterns = {name: pattern for name in ("name", "opcode", "module") if (pattern := getattr(options, name))}
    for name, pattern in patterns.items():
        if not is_pattern(pattern):
            raise UsageError(f"--{name} {pattern!r} is not a regular expression")
    matches = (pl.col(name).str.contains(pattern) for name, pattern in patterns.items())
    name, shown = options.neighbours, "module name opcode shape ran flops bytes_accessed scope"
    if name is not None:
        shown = "module program_id relation operand_index name opcode shape scope"
    frame = chosen_rows(options, lambda p: _instructions(p) if name is None else _neighbours(p, name))
    frame = frame.filter(pl.col("ran") | (not options.ran), *matches)
    frame = frame.sort("run", ~pl.col("ran").any().over("run", "program_id"), maintain_order=True)
    output.show(frame, options, shown.split())
    if not frame.height:
        output.note("no instruction matches, or the profile has no HLO; --hlo adds it from a dump")


def _instructions(profile: Profile) -> pl.LazyFrame:
    """The table `hlo`, or the reason why a profile's programs give no row."""
    if profile.hlo.head(1).collect().is_empty():
        for message in profile.diagnostics.filter(kind="bad_hlo").collect()["message"]:
            raise UsageError(message)
    return profile.hlo


def _buffers(options: Namespace) -> None:
    frame = chosen_rows(options, lambda p: p.buffers).filter(
        pl.col("is_live_at_peak") | (not options.at_peak)
    )
    frame = frame.sort("run", ~pl.col("ran"), -pl.col("size_bytes"), maintain_order=True)
    columns = "module name shape size_bytes memory_space kind argument is_live_at_peak layer"
    output.show(frame, options, columns.split())
    if not frame.height:
        output.note(
            "no buffer matches, or no program has a buffer assignment; --hlo adds programs from a dump"
        )


def _summary(options: Namespace) -> None:
    from xprof_frames.diagnosis import summary

    profile = open_profile(options, options.operands)
    if output.format_of(options) == "markdown":
        page = summary.markdown_plan(profile._hosts, profile._history.unread, options.tokens_per_step)
        output.emit_text(runner.run(profile._shards, page), options.output)
    elif output.format_of(options) == "table" and options.top is None and not options.columns:
        output.emit_text(f"{profile.summary(tokens_per_step=options.tokens_per_step)}\n", options.output)
    else:
        output.show(
            runner.run(
                profile._shards,
                summary.plan(profile._hosts, profile._history.unread, options.tokens_per_step),
            ),
            options,
        )
        output.note("these are the lines of the screen; `overview` and `findings` give the numbers")


def _explain(options: Namespace) -> None:
    name = _take_operand(options, "a NAME", lambda text: not os.path.exists(text) and "://" not in text)
    output.emit_text(f"{open_profile(options, options.operands).explain(name)}\n", options.output)


def _query_text(data: bytes, name: str) -> str:
    """A saved query. Editors and shells write UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise FileError(name, f"is not UTF-8 text, at byte {error.start}") from None


def _sql(options: Namespace) -> None:
    from xprof_frames import catalog
    from xprof_frames.sql import duck

    query = options.file or _take_operand(
        options, "a QUERY", lambda text: text == "-" or re.match(_QUERY_START, text)
    )
    if query == "-":
        query = _query_text(sys.stdin.buffer.read(), "standard input")
    elif options.file:
        query = _query_text(bytes(Location.of(query).read()), query)
    profile = open_profile(options, options.operands)
    if options.engine == "duckdb":
        result = duck.sql(query, catalog.IN_SQL, profile._table).lazy()
    else:
        result = profile.sql(query, lazy=True)
    try:
        has_rows = output.stream(result, options, rows=100)
    except pl.exceptions.PolarsError as error:
        raise explained(error, result.collect_schema().names()) from None
    if not has_rows:
        output.note("the query gives no rows")


def _tables(options: Namespace) -> None:
    from xprof_frames import catalog

    name = next((each for each in options.operands if each in catalog.EVERYTHING), None)
    sources = [each for each in options.operands if each != name]
    if len(sources) == 1 and sources[0].isidentifier() and not os.path.exists(sources[0]):
        raise unknown("table", sources[0], catalog.EVERYTHING)
    profile = open_profile(options, sources) if sources or options.example else None
    if name is None:
        rows = [(each, f"{catalog.EVERYTHING[each].row}.") for each in catalog.IN_SQL]
        output.show(pl.DataFrame(rows, ["table", "one row per"], orient="row"), options, rows=None)
        return
    table = catalog.EVERYTHING[name]
    schema = profile._table(name).collect_schema() if profile and table in catalog.TABLES else table.schema
    described = [
        (column, str(dtype.base_type()), table.columns[column].meaning if column in table.columns else None)
        for column, dtype in schema.items()
    ]
    output.show(
        pl.DataFrame(described, dict.fromkeys(["column", "type", "meaning"], pl.String), orient="row"),
        options,
        rows=None,
    )


def _report(options: Namespace) -> None:
    from xprof_frames.plot.report import report

    suffixes.check(options.output, "html")
    profile = open_profile(options, options.operands)
    baseline = None
    if options.baseline:
        # --example and --run are about the profile alone; the other input options hold for both.
        baseline = open_profile(
            Namespace(**vars(options) | {"example": False, "run": None}), [options.baseline]
        )
    output.emit_text(report(profile, baseline, options.source_root), options.output)
    output.note(f"wrote {options.output}")


def _diff(options: Namespace) -> bool | None:
    from xprof_frames.cli import comparing

    return comparing.compare(options)


_COMMANDS: dict[str, Callable[[Namespace], bool | None]] = {
    "summary": _summary,
    "explain": _explain,
    "hlo": _hlo,
    "buffers": _buffers,
    "sql": _sql,
    "tables": _tables,
    "diff": _diff,
    "export": exporting.export,
    "report": _report,
}


def run(options: Namespace) -> bool:
    if options.command in stores.COMMANDS:
        return stores.COMMANDS[options.command](options) is not False
    with executor(options.scheduler, options.workers) as options.executor:
        return _COMMANDS.get(options.command, _answer)(options) is not False
