"""One host's profile, in its place in a run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import polars as pl

from xprof_frames.formats.space import Problem, Space
from xprof_frames.support.arrays import Array
from xprof_frames.support.limits import Limits


class Memory(dict[Any, Any]):
    """Values that can be derived again, and so are left behind by a pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()


class Stored(Protocol):
    """A host in a store. The methods take hosts of that one store, and read them together."""

    @property
    def store(self) -> str:
        """The path or URL of its store."""

    @property
    def facts(self) -> Mapping[str, Any]:
        """What the manifest knows, so that the host need not be opened."""

    @property
    def is_cache_current(self) -> bool:
        """Whether its totals and figures were computed by today's rules."""

    def open(self, hosts: Sequence["Host"]) -> Space:
        """Read the hosts, side by side in one Space."""

    def cached(self, hosts: Sequence["Host"], name: str, schema: pl.Schema) -> pl.DataFrame:
        """Read these columns of the hosts' `totals` or `steps`."""


@dataclass(frozen=True, eq=False)
class Host:
    """One file's Space or its place in a store, with its run, its tags and what a filter left of it."""

    run: str
    name: str
    file: str | None
    content: Space | Stored
    origin: str | None = None  # the whole path of the file, which must not be overwritten
    shift_ps: int = 0  # from the run's start to this host's
    limits: Limits = field(default_factory=Limits)
    tags: Mapping[str, str | None] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()  # met while placing it in the run
    kept: Array | None = None  # per event, whether a filter left it
    parsed_programs: Memory = field(default_factory=Memory)  # shared by the hosts of a Profile
    identity: object = field(default_factory=object)  # the key to what is derived; filtered copies share it

    @property
    def stored(self) -> Stored | None:
        return None if isinstance(self.content, Space) else self.content

    @property
    def event_count(self) -> int:
        if isinstance(self.content, Space):
            return len(self.content.events)
        return int(self.content.facts["overview"]["events"])

    @property
    def size(self) -> int:
        """What it takes in memory once open, counted in events."""
        if isinstance(self.content, Space):
            return self.content.size
        return int(self.content.facts.get("size") or self.event_count)

    @property
    def start_time_ns(self) -> int | None:
        if isinstance(self.content, Space):
            return self.content.start_time_ns
        start: int | None = self.content.facts["overview"]["start_time_ns"]
        return start

    @property
    def constants(self) -> dict[str, str | None]:
        """The columns that are the same in all of this host's rows."""
        tags = {f"tag_{name}": value for name, value in self.tags.items()}
        return {"run": self.run, "host": self.name, **tags}

    def edited(self, space: Space, **changes: Any) -> "Host":
        """A copy with other content, which shares nothing that was derived from this host."""
        return replace(self, content=space, identity=object(), **changes)


def by_run(hosts: Iterable[Host]) -> dict[str, list[Host]]:
    runs: dict[str, list[Host]] = {}
    for host in hosts:
        runs.setdefault(host.run, []).append(host)
    return runs


def tag_schema(hosts: Iterable[Host]) -> pl.Schema:
    return pl.Schema({f"tag_{name}": pl.String for name in sorted({n for host in hosts for n in host.tags})})


def constants_of(hosts: Sequence[Host]) -> pl.DataFrame:
    """`run`, `host` and the tags, with a row per host."""
    schema = dict.fromkeys(["run", "host", *tag_schema(hosts)], pl.String)
    return pl.DataFrame([host.constants for host in hosts], schema)
