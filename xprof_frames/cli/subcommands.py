"""The subcommands and their own flags. Listing them imports nothing heavy."""

from argparse import BooleanOptionalAction
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from xprof_frames.cli import values
from xprof_frames.directory import answer_named

if TYPE_CHECKING:
    from xprof_frames.core.running.answer import Answer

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
    "summary": Subcommand(
        "hardware, step time, where the time goes and findings, on one screen",
        flags={
            "tokens_per_step": {"type": values.count, "metavar": "N", "help": "also give tokens per second"}
        },
    ),
    "explain": Subcommand(
        "all that is known of an op, a family, a layer or a line such as model.py:42",
        "SOURCE ... NAME",
        {"output": {"metavar": "FILE", "help": "default: standard output"}},
        prints=False,
    ),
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
                "op category scope module phase layer iteration dtype family cause kind source_line "
                "user_line",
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
            "source_root": {
                "metavar": "FOLDER",
                "help": "show the costliest lines from the source in this folder",
            },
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


# The subcommands by the question that they answer. Those with a purpose here print the answer of their name.
QUESTIONS: dict[str, dict[str, str | None]] = {
    "Why is it slow?": {
        "summary": None,
        "findings": "the causes, most time at stake first, each with what to try",
        "budget": "where every millisecond of the mean step goes",
        "explain": None,
        "overview": "the summary's figures as numbers, a row per run",
        "report": None,
        "critical-path": "the chain of work that sets each step's time",
        "what-if": "the step time if some ops were faster, or without some waits",
    },
    "What do the ops cost?": {
        "ops": "time, FLOPs and bytes by op or any group",
        "calls": "device time per call of the ops, modules and scopes that match a regular expression",
        "kernels": "GPU kernels and their launch parameters",
        "roofline": "how close ops come to the device's peaks",
        "utilization": "MFU and hardware FLOPs utilization over step time",
        "hlo": None,
    },
    "What does the device wait for?": {
        "steps": "each step, split into compute, exposed collective, exposed copy and idle",
        "step-kinds": "the kinds of steps, such as prefills and decodes, with their times",
        "idle": "busy and idle time per device",
        "idle-causes": "idle time by cause: input, compiling, syncs, dispatch and more",
        "idle-gaps": "gaps between ops, and what the host was doing",
        "compilations": "each compilation, with its function, its time and the arguments that changed",
        "clocks": "each device's clock offset from its host",
    },
    "What does communication cost?": {
        "overlap": "compute, collective and copy time, hidden and exposed",
        "collectives": "size, exposed time and bandwidth of each collective",
        "stragglers": "which device or host comes last",
        "copies": "direction, size, exposed time and rate of each copy",
        "offloads": "SparseCore executions and their launches",
    },
    "What takes the memory?": {
        "peak-memory": "each program's peak memory, and what fills it",
        "buffers": None,
        "recomputing": "what recomputing each layer would save and cost",
        "memory-timeline": "each program's memory over its schedule",
        "memory": "each allocator's peak",
    },
    "What changed?": {"diff": None, "trend": "one metric over many runs"},
    "Your own questions": dict.fromkeys(["sql", "tables", "export"]),
    "Many profiles": dict.fromkeys(["convert", "check-store", "remove-run", "clean-store"]),
}
PURPOSES = {
    command: purpose or _OWN[command].purpose
    for each in QUESTIONS.values()
    for command, purpose in each.items()
}


def named(command: str) -> Subcommand:
    """One subcommand. It imports no answer but its own."""
    if command in _OWN:
        return _OWN[command]
    answer, flags = answer_named("op_metrics" if command == "ops" else command.replace("-", "_")), {}
    for argument, (purpose, kind, default) in answer.flags.items():
        of_kind = _KINDS[kind] if isinstance(kind, str) else values.one_of(kind)
        # A typed time has its own unit, and each --cost gives one.
        flag = argument.removesuffix("_ps").replace("costs", "cost")
        flags[flag] = {"dest": argument, "help": purpose, "default": default, **of_kind}
    operands = "SOURCE ... PATTERN" if command == "calls" else "SOURCE ..."
    return Subcommand(PURPOSES[command], operands, flags, answer=answer)
