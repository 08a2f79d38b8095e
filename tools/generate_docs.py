"""Write the pages that come from the code: python -m tools.generate_docs"""

import argparse
from pathlib import Path

import polars as pl

from xprof_frames import catalog
from xprof_frames.cli import parser

DOCS = Path(__file__).parent.parent / "docs"
_NOTICE = "<!-- Generated from the code by `make docs`. -->"
_TABLES = """Tables are `pl.LazyFrame` properties of a Profile, and answers are methods that give a `pl.DataFrame`.
Both are tables in SQL, under the same names. The last five are not in SQL: `single_calls` is `calls(each=True)`,
`diff` and `memory_diff` come from `xf.diff`, `conversion` from `xf.convert`, and `store_check` from `xf.check_store`.

Times are picoseconds from the start of the run, and a missing value is null. In a store, each tag of a run is a further
column, `tag_<name>`. [Definitions](definitions.md) says how the numbers are computed."""
_COMMANDS = """`SOURCE` is a file, run folder, logdir, glob, URL, store or XLA dump. There may be several, unless it is a store.

```console
$ xprof-frames summary --example
$ xprof-frames ops --example --by scope --depth 3 --where "step > 0"
$ xprof-frames sql --example "select device, idle_share from idle" --format json
$ xprof-frames export --example --where "step = 3" -o step3.pftrace
```

| exit status | meaning |
|---|---|
| 0 | An answer, possibly empty. Standard error says why it is empty. |
| 1 | `diff --fail-above` or `findings --fail-on` found something, `convert` failed on some files, or `check-store` found damage. |
| 2 | Bad input or arguments, or a `--where` that selects nothing. One line on standard error names the file and the cause. |
| 130 | Ctrl-C stopped it. |

Times take a unit, as in `--min-duration 50us` and `--where "duration_ps > 5ms"`. Choices may be in any case.

Tables have readable units and a choice of columns. The other formats have all rows and columns, in picoseconds.

| format | suffix | notes |
|---|---|---|
| `csv` | `.csv` | Text that a spreadsheet would run as a formula gets a leading `'`. |
| `json` | `.json` | One array of objects. Decimals are numbers, NaN and infinity are `null`, and bytes are hex. |
| `jsonl` | `.jsonl`, `.ndjson` | The same objects, one per line. |
| `parquet` | `.parquet` | Every column keeps its type. |

`sql` writes rows as they are computed, so a result may be larger than memory. A sort, a join, `--engine duckdb` and a
file for a bucket still hold their rows. A file appears under its name only once it is whole: after an error or
Ctrl-C, an older one is still there. A pipe keeps the rows that it got, so check the exit status."""


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _type(dtype):
    if isinstance(dtype, pl.List):
        return f"list of {_type(dtype.inner)}"
    if isinstance(dtype, pl.Struct):
        return "{" + ", ".join(field.name for field in dtype.fields) + "}"
    return dtype.base_type().__name__


def tables_page():
    parts = [
        _NOTICE,
        "# Tables and columns",
        _TABLES,
        " · ".join(f"[{name}](#{name})" for name in catalog.EVERYTHING),
    ]
    for table in catalog.EVERYTHING.values():
        rows = [(f"`{name}`", _type(dtype), meaning) for name, (dtype, meaning) in table.columns.items()]
        parts += [f"## {table.name}", f"One row per {table.row}. {table.more}".strip()]
        parts.append(_table(["column", "type", "meaning"], rows))
    return "\n\n".join(parts) + "\n"


def _flags(actions):
    rows = []
    for action in actions:
        value = action.metavar or "|".join(action.choices or ())
        rows.append(
            (f"`{' '.join([', '.join(action.option_strings), value]).strip()}`", action.help % vars(action))
        )
    return _table(["option", "meaning"], rows)


def command_line_page():
    (commands,) = (
        each.choices for each in parser.build()._actions if isinstance(each, argparse._SubParsersAction)
    )
    groups = {
        name: {group.title: group._group_actions for group in each._action_groups}
        for name, each in commands.items()
    }
    parts = [_NOTICE, "# Command line", _COMMANDS]
    parts += [
        "## Input options",
        "`convert` takes only the last five, and skips bad files. `check-store`, `remove-run` and `clean-store` take none.",
        _flags(groups["ops"]["input"]),
    ]
    parts += [
        "## Output options",
        "For all commands but `export`, `report`, `remove-run` and `clean-store`.",
        _flags(groups["ops"]["output"]),
    ]
    for name, command in commands.items():
        parts += [f"## {name}", f"`{command.usage}`: {command.description}."]
        if own := [action for action in groups[name]["options"] if action.dest != "help"]:
            parts.append(_flags(own))
    return "\n\n".join(parts) + "\n"


PAGES = {"tables.md": tables_page, "command-line.md": command_line_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
