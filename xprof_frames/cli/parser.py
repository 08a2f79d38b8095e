"""The parser of the command line. It builds only the subcommand that is asked for, to start sooner."""

import argparse
from collections.abc import Collection, Sequence

from xprof_frames import __version__
from xprof_frames.cli import subcommands, values

_SOURCE = "SOURCE is a file, run folder, logdir, glob, URL, store or XLA dump."
_SPELLINGS = {"output": ["-o", "--output"], "neighbours": ["--neighbours", "--neighbors"]}


def _input_options(command: argparse.ArgumentParser, *, selects: bool) -> None:
    """With `selects`, also the options that choose among the runs and events of a profile."""
    group = command.add_argument_group("input", _SOURCE)
    if selects:
        group.add_argument(
            "--example", action="store_true", help="use a bundled, synthetic TPU profile in place of a path"
        )
        group.add_argument("--run", metavar="NAME", help="only this run")
        group.add_argument(
            "--where",
            action="append",
            default=[],
            metavar="SQL",
            help="only events that pass, such as \"device = 'TPU:0' and duration_ps > 5ms\"; may be repeated",
        )
        group.add_argument(
            "--steady", action="store_true", help="only steady steps: no warm-up, none cut off"
        )
        group.add_argument("--hlo", metavar="PATH", help="add HLO protos from a file or an XLA dump folder")
    group.add_argument(
        "--as-run", metavar="NAME", help="take all files for one run of this name, whatever their folders"
    )
    choices = ["raise", "skip", "salvage"] if selects else ["skip", "salvage"]
    group.add_argument(
        "--on-error",
        **values.one_of(choices),
        default=choices[0],
        help="what to do with a bad file (default: %(default)s)",
    )
    group.add_argument(
        "--limit",
        type=values.limit,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="raise a limit, such as stat_columns=50000",
    )
    group.add_argument(
        "--workers",
        type=values.count,
        metavar="N",
        help="run on N local processes (convert does so by itself for many files)",
    )
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _output_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("output")
    group.add_argument(
        "--format",
        **values.one_of(["table", "markdown", "csv", "json", "jsonl", "parquet"]),
        help="default: by the suffix of --output, else a table with units",
    )
    group.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")
    group.add_argument(
        "-n",
        "--top",
        type=values.count,
        metavar="N",
        help="only the first N rows; 0 for all (default: 20 in a table, else all)",
    )
    group.add_argument("--columns", type=values.columns, metavar="A,B", help="the columns to show, or 'all'")


def _listing() -> str:
    groups = (
        "\n".join([question, *(f"  {name:<17}{subcommands.PURPOSES[name]}" for name in commands)])
        for question, commands in subcommands.QUESTIONS.items()
    )
    return "\n\n".join([*groups, "Try: xprof-frames summary --example"])


def build(wanted: Collection[str] = subcommands.PURPOSES) -> argparse.ArgumentParser:
    """A parser that knows all subcommands by name, and the flags of those that are wanted."""
    parser = argparse.ArgumentParser(
        prog="xprof-frames",
        description=f"Answers from XLA profiles. {_SOURCE}",
        epilog=_listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="one of those below"
    )
    for name in subcommands.PURPOSES:
        if name not in wanted:
            commands.add_parser(name)
            continue
        declared = subcommands.named(name)
        command = commands.add_parser(
            name,
            description=declared.purpose,
            usage=f"xprof-frames {name} {declared.operands} [options]",
            allow_abbrev=False,
        )
        command.add_argument("operands", nargs="*", help=argparse.SUPPRESS)
        command.set_defaults(parser=command, answer=declared.answer)
        for flag, settings in declared.flags.items():
            command.add_argument(*_SPELLINGS.get(flag, [f"--{flag.replace('_', '-')}"]), **settings)
        if declared.reads:
            _input_options(command, selects=name != "convert")
        if declared.prints:
            _output_options(command)
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = build(arguments[:1])
    if not arguments:
        parser.exit(2, parser.format_help())
    options, rest = parser.parse_known_args(arguments)
    # argparse stops taking operands at the first flag.
    if flags := [each for each in rest if each.startswith("-") and each != "-" and " " not in each]:
        options.parser.error(f"unrecognized arguments: {' '.join(flags)}")
    options.operands += rest
    return options
