"""Replacing the names of runs, hosts and users, and absolute paths."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import polars as pl

from xprof_frames.core.history import History, machine_names
from xprof_frames.core.host import Host, by_run
from xprof_frames.core.shard import Shard
from xprof_frames.edit import source_paths
from xprof_frames.edit.rewriting import Rewriter
from xprof_frames.files.naming import UNNAMED_HOST
from xprof_frames.support.errors import expect

_PLANE_KIND = r"^/(?:host|device):\w+"  # stays, even for a host that is called "CPU"
# A name stands alone: "vm" is not in "vmem", and `max.3` is an instruction, also for a user called max.
_NAME_START, _NAME_END = r"(?<![\w-])", r"(?![\w-]|\.\d)"


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"


def _paths_in(hosts: Sequence[Host]) -> set[str]:
    paths, pattern = set[str](), re.compile(f"{source_paths.START}(?:{source_paths.PATTERN})")

    def note(text: str) -> str:
        paths.update(pattern.findall(text))
        return text

    reader = Rewriter(note)
    for host in hosts:
        reader.space(Shard.of(host).space)
    return paths


def _rewriter(names: Mapping[str, str], paths: Mapping[str, str], prefixes: Mapping[str, str]) -> Rewriter:
    """Replaces all in one pass, so that nothing is replaced twice. The caller's prefixes come first."""
    name = re.compile(f"{_NAME_START}(?:{_any_of(names)}){_NAME_END}")
    pattern = re.compile(
        f"{_PLANE_KIND}|{source_paths.START}(?:(?P<prefix>{_any_of(prefixes)})|(?P<path>{source_paths.PATTERN}))"
        f"|(?P<name>{name.pattern})"
    )

    def replacement(match: re.Match[str]) -> str:
        if match.lastgroup == "path":
            path = paths.get(match[0]) or source_paths.relative([match[0]])[match[0]]
            return name.sub(lambda inner: names[inner[0]], path) if path.startswith("src") else path
        return {"prefix": prefixes, "name": names}[match.lastgroup][match[0]] if match.lastgroup else match[0]

    return Rewriter(lambda text: pattern.sub(replacement, text), list(filter(None, [*names, *prefixes])))


def _aliases(hosts: Sequence[Host], known_names: Iterable[str]) -> dict[str, str]:
    """For each name of a machine, that of its host in the run. Other known hosts take the next numbers."""
    recorded = {name: f"host{number}" for number, host in enumerate(hosts) for name in machine_names(host)}
    others = sorted(set(known_names) - set(recorded))
    recorded |= {name: f"host{number}" for number, name in enumerate(others, len(hosts))}
    recorded.pop(UNNAMED_HOST, None)
    return recorded


def anonymize(
    hosts: Sequence[Host], history: History, prefixes: Mapping[str, str]
) -> tuple[list[Host], History]:
    """The runs as `run0`, `run1` and so on, each with its hosts as `host0`, `host1` and so on."""
    for prefix in (*prefixes, *prefixes.values()):
        expect("a source prefix", prefix, str, "text")
    mentioned = _paths_in(hosts)
    paths, users = source_paths.relative(mentioned), dict.fromkeys(source_paths.users(mentioned), "user")
    runs = {run: f"run{number}" for number, run in enumerate(by_run(hosts))}
    result = []
    for run, members in by_run(hosts).items():
        rewriter = _rewriter(users | _aliases(members, history.host_names), paths, prefixes)
        for number, host in enumerate(members):
            name = f"host{number}"
            space = replace(rewriter.space(Shard.of(host).space), hostnames=(name,))
            problems = tuple(replace(each, message=each.kind.replace("_", " ")) for each in host.problems)
            result.append(host.edited(space, run=runs[run], name=name, file=None, problems=problems))

    def nameless(skipped: pl.DataFrame) -> pl.DataFrame:
        return skipped.with_columns(
            pl.lit(None, pl.String).alias(name) for name in ("host", "file")
        ).with_columns(
            pl.col("run").replace_strict(runs, default="skipped"), message=pl.lit("could not be read")
        )

    return result, replace(history, unread=nameless(history.unread), lost_runs=nameless(history.lost_runs))
