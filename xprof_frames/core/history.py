"""What a Profile was made from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

from xprof_frames.core.cache import fact
from xprof_frames.core.checks import DIAGNOSTICS
from xprof_frames.core.host import Host
from xprof_frames.formats.space import Space


@dataclass(frozen=True)
class History:
    """The inputs of a Profile, kept through filters and merges.

    Writers refuse to overwrite the `origins`, and `anonymize` must hide all `host_names`.
    """

    origins: frozenset[str]
    host_names: frozenset[str]
    unread: pl.DataFrame  # the rows of `diagnostics` for files that were skipped
    # The rows for a store's unreadable manifests. They are apart, since the other runs are still complete.
    lost_runs: pl.DataFrame = field(default_factory=DIAGNOSTICS.empty)

    @classmethod
    def of(
        cls, hosts: Sequence[Host], unread: pl.DataFrame | None = None, origins: Iterable[str | None] = ()
    ) -> "History":
        return cls(
            frozenset(filter(None, (*origins, *(host.origin for host in hosts)))),
            frozenset(name for host in hosts for name in machine_names(host)),
            DIAGNOSTICS.empty() if unread is None else unread,
        )

    @classmethod
    def of_merge(cls, parts: Sequence["History"], hosts: Sequence[Host]) -> "History":
        """The history of merged hosts. It keeps their names, which merging writes into those of threads."""
        return cls(
            frozenset[str]().union(*(part.origins for part in parts)),
            frozenset(host.name for host in hosts).union(*(part.host_names for part in parts)),
            pl.concat(part.unread for part in parts).with_columns(run=pl.lit(hosts[0].run)),
        )


@fact
def hostnames(space: Space) -> Sequence[str]:
    return space.hostnames


def machine_names(host: Host) -> list[str]:
    """The names that the profile records, with and without port and domain, or else that of its file."""
    names = [name for full in hostnames(host) for name in (full, full.rsplit(":", 1)[0]) if name]
    return [*names, *(name.split(".")[0] for name in names if not name[0].isdigit())] or [host.name]
