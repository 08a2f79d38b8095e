"""The subcommands and their own flags. Listing them imports nothing heavy."""

import ast
from argparse import BooleanOptionalAction
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from xprof_frames.cli import values

if TYPE_CHECKING:
    from xprof_frames.answers.answer import Answer

_Settings = dict[str, Any]  # the arguments of `add_argument`


class Subcommand(NamedTuple):
    purpose: str
    operands: str = "SOURCE ..."
    flags: Mapping[str, _Settings] = {}
    reads: bool = True  # whether it takes the input options
    prints: bool = True  # whether it takes the output options
    answer: "Answer | None" = None


def _switch(purpose: str) -> _Settings:
    return {"action": "store_true", "help": purpose}


def _matching(column: str) -> _Settings:
    return {"metavar": "REGEX", "help": f"only where the {column} matches"}


def _choice(choices: str, purpose: str, default: str | None = None) -> _Settings:
    return {**values.one_of(choices.split()), "help": purpose, "default": default}


# The subcommands that no answer declares.
_OWN = {
    "summary": Subcommand("hardware, step time, where the time goes and findings, on one screen"),
    "hlo": Subcommand(
        "list HLO instructions",
        flags={
            "name": _matching("name"),
            "opcode": _matching("opcode"),
            "module": _matching("module"),
            "ran": _switch("only those that ran"),
            "neighbours": {
                "type": values.instruction,
                "metavar": "NAME",
                "help": "list the operands and users of this instruction; the other flags choose among them",
            },
        },
    ),
    "buffers": Subcommand(
        "list buffers, largest first", flags={"at_peak": _switch("only those that are live at the peak")}
    ),
    "diff": Subcommand(
        "what got slower, or larger, between two runs",
        "BASE NEW",
        flags={
            "by": _choice(
                "op category scope module phase layer iteration dtype family cause kind source_line",
                "default: op",
                "op",
            ),
            "metric": _choice(
                "self_time_ps peak_bytes",
                "peak_bytes compares peak memory (default: self_time_ps)",
                "self_time_ps",
            ),
            "per": _choice("step call", "default: step, if the steps of both compare"),
            "depth": {
                "type": values.count,
                "metavar": "N",
                "help": "with --by scope or layer, how many of its parts to keep",
            },
            "base_run": {
                "metavar": "NAME",
                "help": "the run to take from BASE; with it, NEW may be left out and --run names the new run",
            },
            "fail_above": {
                "type": values.percentage,
                "metavar": "5%",
                "help": "exit with 1 if a time or the peak grew by more; a bare number is in percent too",
            },
            "gate": _choice(
                "either step-time op-time", "what --fail-above looks at (default: either)", "either"
            ),
        },
    ),
    "sql": Subcommand(
        "run a query over the tables and answers",
        "SOURCE ... QUERY",
        flags={
            "file": {"metavar": "FILE", "help": "read the query from a file, or - for standard input"},
            "engine": _choice(
                "polars duckdb",
                "whose SQL it is; duckdb needs the extra of that name (default: polars)",
                "polars",
            ),
        },
    ),
    "tables": Subcommand(
        "list the tables, or the columns of one; with a source, its stat columns too", "[SOURCE ...] [TABLE]"
    ),
    "export": Subcommand(
        "write an OpMetricsDb, XSpace files, a Perfetto trace or the HLO protos",
        prints=False,
        flags={
            "format": _choice(
                "binary text json xspace perfetto hlo",
                "the first three are OpMetricsDb (default: by the suffix of --output, else binary in a "
                "file and text without one)",
            ),
            "output": {"metavar": "PATH", "help": "the file, or the folder for xspace and hlo"},
            "side": _choice("device host", "of the OpMetricsDb (default: device)", "device"),
            "complete": {
                "action": BooleanOptionalAction,
                "default": True,
                "help": "with --no-complete, the OpMetricsDb is XProf's own, which leaves ops out",
            },
            "instructions": _switch("name the kernels of CUDA graphs, so that XProf shows their ops"),
            "no_estimates": _switch("leave out costs that are derived from HLO"),
            "merge": _switch("make one host of all"),
            "aggregate": _switch("one event per TPU op and step"),
            "anonymize": _switch("replace the names of runs, hosts and users, and absolute paths"),
            "replace_path": {
                "type": values.pair,
                "action": "append",
                "default": [],
                "metavar": "OLD=NEW",
                "help": "replace a prefix of source paths; implies --anonymize",
            },
            "gzip": _switch("compress XSpace files"),
            "overwrite": _switch("allow replacing an input"),
        },
    ),
    "report": Subcommand(
        "write one self-contained HTML page",
        prints=False,
        flags={
            "output": {"metavar": "FILE", "default": "report.html", "help": "default: report.html"},
            "baseline": {"metavar": "SOURCE", "help": "also show the diff against this run"},
        },
    ),
    "convert": Subcommand(
        "add profiles to a Parquet store",
        "SOURCE ... STORE",
        flags={
            "tag": {
                "type": values.tag,
                "action": "append",
                "default": [],
                "metavar": "NAME=VALUE",
                "help": "tag these runs, such as commit=3f2a",
            }
        },
    ),
    "check-store": Subcommand(
        "verify every file of a store; exit with 1 if one is damaged", "STORE", reads=False
    ),
    "remove-run": Subcommand("delete a run from a store", "STORE RUN", reads=False, prints=False),
    "clean-store": Subcommand(
        "delete the parts of a store that no manifest names",
        "STORE",
        reads=False,
        prints=False,
        flags={
            "force": _switch("in a bucket or on Windows, delete recent parts too; no convert may be running")
        },
    ),
}
# How to read each `kind` of an answer's Flag.
_KINDS: dict[str, _Settings] = {
    "text": {"metavar": "TEXT"},
    "name": {"type": values.name, "metavar": "NAME"},
    "names": {"type": values.names, "metavar": "A,B"},
    "more names": {"type": values.names, "metavar": "A,B", "action": "extend"},
    "count": {"type": values.count, "metavar": "N"},
    "time": {"type": values.duration, "metavar": "TIME"},
    "rate": {"type": values.bare, "metavar": "RATE"},
    "costs": {"action": "append", "metavar": "PATTERN=COST"},
    "factor": {"type": values.factor, "metavar": "N"},
    "switch": {"action": "store_true", "default": False},
}


def _of_answer(answer: "Answer") -> Subcommand:
    flags = {}
    for argument, (purpose, kind, default) in answer.flags.items():
        of_kind = _KINDS[kind] if isinstance(kind, str) else values.one_of(kind)
        # A typed time has its own unit, and each --cost gives one.
        flag = argument.removesuffix("_ps").replace("costs", "cost")
        flags[flag] = {"dest": argument, "help": purpose, "default": default, **of_kind}
    operands = "SOURCE ... PATTERN" if answer.command == "calls" else "SOURCE ..."
    return Subcommand(answer.purpose, operands, flags, answer=answer)


def _answer_sources() -> Iterator[tuple[str, str]]:
    """The name and source text of each module that may declare an answer. Importing all takes a while."""
    package = Path(__file__).parent.parent
    yield "findings", (package / "findings" / "__init__.py").read_text(encoding="utf-8")
    for file in sorted((package / "answers").glob("*.py")):
        yield file.stem, file.read_text(encoding="utf-8")


def named(command: str) -> Subcommand | None:
    """One subcommand, or None if there is no such. It imports no answer but its own."""
    if command in _OWN:
        return _OWN[command]
    for name, source in _answer_sources():
        if f'command="{command}",' in source:
            from xprof_frames.answers.answer import answer_named

            return _of_answer(answer_named(name))
    return None


def _in_order(of_answers: Mapping[str, Subcommand]) -> dict[str, Subcommand]:
    """All subcommands: those to start with, the other answers by name, and then the rest."""
    first = {"summary": _OWN["summary"], "findings": of_answers["findings"], "ops": of_answers["ops"]}
    return first | dict(sorted(of_answers.items())) | _OWN


def for_help() -> dict[str, Subcommand]:
    """All subcommands, with only the purpose of each answer. That comes from its source, without Polars."""
    of_answers = {}
    for _, source in _answer_sources():
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
                given = {each.arg: each.value for each in statement.value.keywords}
                if "command" in given:
                    command, purpose = (ast.literal_eval(given[key]) for key in ("command", "purpose"))
                    of_answers[command] = Subcommand(purpose)
    return _in_order(of_answers)


def everything() -> dict[str, Subcommand]:
    """All subcommands, with all their flags."""
    from xprof_frames.catalog import ANSWERS

    return _in_order({each.command: _of_answer(each) for each in ANSWERS.values() if each.command})
