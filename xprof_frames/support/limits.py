"""Bounds that keep a hostile or broken file from exhausting the machine."""

from dataclasses import dataclass
from numbers import Real

from xprof_frames.support.errors import BadDataError, expect

# Small inputs may pack as well as they like.
_ALWAYS_UNPACKED_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one profile, each well above real use. Pass higher ones as `limits=`.

    Attributes:
        unpacked_bytes: The size of a gzip file, an archive's member or a Riegeli chunk, once unpacked.
        compression_ratio: Unpacked bytes per packed byte, once 64 MiB have been unpacked.
        stat_columns: Distinct stat names.
        events: Events in one file.
        lines: Lines, or planes, in one file.
        name_bytes: The length of the name of an event, an op or a line.
        hlo_nesting: How deeply HLO computations call each other.

    >>> xf.Limits(stat_columns=50_000).stat_columns
    50000
    """

    unpacked_bytes: int = 32 << 30
    compression_ratio: int = 200
    stat_columns: int = 10_000
    events: int = 100_000_000
    lines: int = 1_000_000
    name_bytes: int = 256 << 10
    hlo_nesting: int = 200

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            expect(name, value, Real, "a number")


def exceeded(what: str, limit: str, limits: Limits) -> BadDataError:
    return BadDataError(
        f"{what}, past the limit {limit}={getattr(limits, limit)}; "
        f"raise it with limits=Limits({limit}=...) or --limit {limit}=..."
    )


def check_unpacked(unpacked: int, packed: int, limits: Limits) -> None:
    if unpacked > limits.unpacked_bytes:
        raise exceeded(f"unpacks to {unpacked:,} bytes or more", "unpacked_bytes", limits)
    check_ratio(unpacked, packed, limits)


def check_ratio(unpacked: int, packed: int, limits: Limits) -> None:
    if unpacked > max(_ALWAYS_UNPACKED_BYTES, packed * limits.compression_ratio):
        raise exceeded(f"{packed:,} bytes unpack to {unpacked:,} or more", "compression_ratio", limits)
