"""Stats as typed columns: which type a stat gets, and its value for some rows."""

from collections.abc import Iterable, Mapping
from enum import IntFlag

import numpy as np
import polars as pl

from xprof_frames.core.schema import DType
from xprof_frames.formats.space import UNNAMED, Kind, Stat, Stats, is_text
from xprof_frames.support.arrays import INT64_MAX, Array, Rows, nullable, nulls, row_count, run_starts, take
from xprof_frames.support.errors import UsageError

# These have one type in every file, so that joins across runs hold. Ids are compared as 64-bit
# patterns, since writers disagree on their sign.
WELL_KNOWN: dict[str, DType] = {
    **dict.fromkeys(["program_id", "symbol_id", "correlation_id", "run_id", "flow", "_p", "_c"], pl.UInt64),
    **dict.fromkeys(["offload_core_id", "tc_offload_start_id", "_ipl_stage_id", "addr"], pl.UInt64),
    **dict.fromkeys(
        ["device_offset_ps", "device_duration_ps", "self_duration_ps", "min_duration_ps"], pl.Int64
    ),
    **dict.fromkeys(
        ["dma_stall_duration_ps", "bytes_accessed", "group_id", "step_num", "is_eager"], pl.Int64
    ),
    **dict.fromkeys(["_pt", "_ct", "_r", "device_ordinal", "offload_execution_index"], pl.Int64),
    **dict.fromkeys(
        ["flops", "model_flops", "fragmentation", "vdd_energy_j", "Time Scale Multiplier"], pl.Float64
    ),
    **dict.fromkeys(
        ["tf_op", "hlo_op", "hlo_module", "hlo_category", "kernel_details", "step_name"], pl.String
    ),
}
_INTEGERS = frozenset({Kind.INT64, Kind.UINT64})
_TEXTS = frozenset({Kind.STR, Kind.REF, Kind.COMPRESSED_STR})


class Holds(IntFlag):
    """What a stat's column must be able to hold. Those of several hosts combine by `|`.

    Stores keep these numbers, so they must not change.
    """

    SIGNED = 1
    UNSIGNED = 2
    NEGATIVE = 4
    ABOVE_INT64 = 8
    INEXACT_AS_FLOAT = 16
    FLOAT = 32
    TEXT = 64
    BYTES = 128


_OTHER_HOLDINGS = {
    Kind.NONE: Holds(0),
    Kind.DOUBLE: Holds.FLOAT,
    Kind.BYTES: Holds.BYTES,
    **dict.fromkeys(_TEXTS, Holds.TEXT),
}


def _integer_holdings(numbers: Array) -> Holds:
    low, high = int(numbers.min()), int(numbers.max())
    result = Holds.SIGNED if numbers.dtype == np.int64 else Holds.UNSIGNED
    if low < 0:
        result |= Holds.NEGATIVE
    if high > INT64_MAX:
        result |= Holds.ABOVE_INT64
    if max(high, -low) > 2**53:
        wide = pl.Series(numbers).cast(pl.Int128)
        if (wide.cast(pl.Float64).cast(pl.Int128) != wide).any():
            result |= Holds.INEXACT_AS_FLOAT
    return result


def holdings(stat: Stat) -> int:
    result = Holds(0)
    for kind in stat.kinds_used:
        if kind in _INTEGERS:
            bits = stat.bits if len(stat.kinds_used) == 1 else stat.bits[stat.kinds == kind]
            result |= _integer_holdings(bits.view(np.int64) if kind == Kind.INT64 else bits)
        else:
            result |= _OTHER_HOLDINGS[kind]
    return int(result)


def holdings_of(stats: Stats) -> dict[str, int]:
    return {name: holdings(stat) for name, stat in stats.items() if not name.startswith(UNNAMED)}


def unite(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    united: dict[str, int] = {}
    for part in parts:
        for name, holds in part.items():
            united[name] = united.get(name, 0) | holds
    return dict(sorted(united.items()))


def column_type(name: str, holds: int) -> DType:
    """The narrowest type that loses nothing."""
    if name in WELL_KNOWN:
        return WELL_KNOWN[name]
    if holds == Holds.BYTES:
        return pl.Binary
    if not holds or holds & (Holds.TEXT | Holds.BYTES):
        return pl.String
    if holds & Holds.FLOAT:
        return pl.String if holds & Holds.INEXACT_AS_FLOAT else pl.Float64
    if holds & Holds.ABOVE_INT64 or not holds & Holds.SIGNED:
        return pl.String if holds & Holds.NEGATIVE else pl.UInt64
    return pl.Int64


def is_selector(name: str) -> bool:
    """Whether Polars would take a column's name for a pattern."""
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def column_name(stat: str, core: Iterable[str]) -> str:
    """A stat's own name, or `stat_<name>` where that would clash. No two stats get one name."""
    bare = stat.lower()
    while bare.startswith("stat_"):
        bare = bare.removeprefix("stat_")
    return f"stat_{stat}" if bare in core or bare.startswith("tag_") or is_selector(bare) else stat


def declare(united: Mapping[str, int], core: Iterable[str]) -> dict[str, tuple[str, DType]]:
    """Per column, its stat's name and its type."""
    return {column_name(name, core): (name, column_type(name, holds)) for name, holds in united.items()}


def values(stat: Stat, dtype: DType) -> pl.Series:
    """Every value of a stat, in one type. What cannot be converted is null."""
    kinds = stat.kinds_used
    if kinds <= _INTEGERS and dtype in (pl.Int64, pl.UInt64):
        return pl.Series(stat.bits.view(np.int64) if dtype == pl.Int64 else stat.bits)
    if len(kinds) > 1 and not kinds <= _TEXTS:
        groups = np.where(is_text(stat.kinds), Kind.STR, stat.kinds)
        parts = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        order = np.empty(len(groups), np.int64)
        order[np.concatenate(parts)] = np.arange(len(groups))
        return pl.concat([values(stat.at(part), dtype) for part in parts])[order]
    kind = next(iter(kinds), Kind.NONE)
    if kind == Kind.BYTES and dtype in (pl.Binary, pl.String):
        blobs = stat.blobs[stat.bits]
        return blobs if dtype == pl.Binary else blobs.bin.encode("hex")
    if kind in (Kind.NONE, Kind.BYTES) or dtype == pl.Binary:
        return nulls(dtype, len(stat.bits))
    if kind in _TEXTS:
        stored = stat.texts[stat.bits]
    else:
        stored = pl.Series(
            stat.bits.view({Kind.DOUBLE: np.float64, Kind.INT64: np.int64}.get(kind, np.uint64))
        )
    return stored if stored.dtype == dtype else stored.cast(dtype, strict=False)


def locate(stat: Stat | None, rows: Rows) -> Rows | None:
    """Per row, the position of its last value, or -1. None if no row has one."""
    if stat is None or not (count := row_count(rows)):
        return None
    first, stop = (
        (rows.start, rows.stop) if isinstance(rows, slice) else (int(rows.min()), int(rows.max()) + 1)
    )
    window = stat.between(first, stop)
    owners = stat.owners[window]
    if not len(owners):
        return None
    if len(owners) == stop - first and not stat.repeats:
        if isinstance(rows, slice) or (count == len(owners) and np.all(rows[:-1] < rows[1:])):
            return window
        return np.asarray(np.add(rows, window.start - first, dtype=np.int64))
    if isinstance(rows, slice) or stop - first < 8 * count:
        positions = np.full(stop - first, -1)
        positions[owners - np.uint32(first)] = np.arange(window.start, window.stop)
        return positions if isinstance(rows, slice) else np.asarray(positions[rows - first])
    places = np.searchsorted(owners, rows.astype(np.uint32), "right") - 1
    return np.where(owners[places] == rows, places + window.start, -1)


def column(stats: Stats, name: str, rows: Rows, dtype: DType | None = None) -> pl.Series:
    """One stat of these owners. `dtype` may be left out for a well-known stat."""
    dtype, stat = dtype or WELL_KNOWN[name], stats.get(name)
    positions, label = locate(stat, rows), column_name(name, ())
    if stat is None or positions is None:
        return nulls(dtype, row_count(rows)).alias(label)
    if isinstance(positions, slice) or (present := positions >= 0).all():
        return values(stat.at(positions), dtype).alias(label)
    if stat.kinds_used <= _INTEGERS and dtype in (pl.Int64, pl.UInt64):
        return nullable(
            stat.bits[positions].view(np.int64 if dtype == pl.Int64 else np.uint64), present
        ).alias(label)
    return take(
        values(stat.at(positions[present]), dtype), np.where(present, np.cumsum(present) - 1, -1)
    ).alias(label)


def has(stats: Stats, name: str, rows: Rows) -> Array:
    positions = locate(stats.get(name), rows)
    if positions is None or isinstance(positions, slice):
        return np.full(row_count(rows), positions is not None)
    return positions >= 0


def owners_of(stats: Stats, *names: str) -> Array:
    """The rows that have all of these stats."""
    if any(name not in stats for name in names):
        return np.empty(0, np.int64)
    stat = stats[names[0]]
    rows = (stat.owners[run_starts(stat.owners)] if stat.repeats else stat.owners).astype(np.int64)
    for name in names[1:]:
        rows = rows[has(stats, name, rows)]
    return rows


def fingerprints(stats: Stats, names: Iterable[str], rows: Rows) -> list[Array]:
    """Integer columns such that rows which agree in them have the same values of these stats."""
    result = []
    for name in names:
        if (positions := locate(stats.get(name), rows)) is not None:
            stat = stats[name]
            if isinstance(positions, slice):
                result += [stat.bits[positions], stat.kinds[positions]]
            else:
                result += [stat.bits[positions], np.where(positions < 0, 1, stat.kinds[positions])]
    return result


def dictionary(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The distinct texts, and the row of each text among them."""
    distinct = texts.drop_nulls().unique(maintain_order=True)
    return distinct, texts.cast(pl.Enum(distinct)).to_physical()


def stat_from(column: pl.Series, owners: Array | None = None, kind: Kind | None = None) -> Stat:
    """The values of a column that are not null. Row `n` belongs to `owners[n]`, or else to `n`."""
    rows = column.is_not_null().arg_true().to_numpy()
    values, owners = column.drop_nulls(), (rows if owners is None else owners[rows]).astype(np.uint32)
    dtype, pools = values.dtype, {}
    if dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        pools["texts"], codes = dictionary(values.cast(pl.String))
        usual, bits = Kind.STR, codes.to_numpy().astype(np.uint64)
    elif dtype == pl.Binary:
        pools["blobs"], usual, bits = values, Kind.BYTES, np.arange(len(values), dtype=np.uint64)
    elif dtype.is_float() and kind in (None, Kind.DOUBLE):
        usual, bits = Kind.DOUBLE, values.cast(pl.Float64).to_numpy().view(np.uint64)
    elif dtype.is_unsigned_integer() or (dtype.is_float() and kind == Kind.UINT64):
        usual, bits = Kind.UINT64, values.cast(pl.UInt64).to_numpy()
    elif dtype.is_integer() or dtype.is_float() or dtype == pl.Boolean:
        usual, bits = Kind.INT64, values.cast(pl.Int64).to_numpy().view(np.uint64)
    else:
        raise UsageError(f"column {column.name!r} is {dtype}; a stat is a number, text or bytes")
    return Stat(owners, np.full(len(bits), kind or usual, np.uint8), bits, **pools)
