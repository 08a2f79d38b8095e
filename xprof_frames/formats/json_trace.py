"""From the `trace.json.gz` that JAX writes back to a Space: processes are planes, and args are stats."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from xprof_frames.formats import json_events
from xprof_frames.formats.decoding import check_stat_names
from xprof_frames.formats.json_events import Piece, are_integers
from xprof_frames.formats.space import DECLARED_STATS, LINES, METADATA, Events, Kind, Problem, Space, Stat
from xprof_frames.support.errors import BadDataError
from xprof_frames.support.limits import Limits

EVENT_CAPS = (5_000_000, 1_000_000)  # of today's JAX, and of JAX 0.10
# The stats of a TPU op that XProf and this package look for on its event metadata, not on the event.
TPU_METADATA_STATS = (
    *("hlo_category", "tf_op", "deduplicated_name", "source", "source_stack", "shape_with_layout"),
    *("flops", "model_flops", "bytes_accessed", "raw_bytes_accessed", "program_id", "symbol_id"),
    "memory_access_breakdown",
)
_OP_LINES, _MODULE_LINES = ["XLA Ops", "Sparse Core Ops"], ["XLA Modules", "Sparse Core Modules"]
_XLA_PLANE = r"^(?:\S+ )?(/host:CPU|/device:[A-Z]+:\d+(?: SparseCore.*| \(.*\))?)$"
_NO_VALUE = "<opaque bytes>"  # stands where the XSpace has bytes
_DECIMAL = r"^-?(0|[1-9]\d{0,14})(\.\d+)?(e[+-]\d+)?$"
_LACKS = Problem(
    "info",
    "json_trace",
    "a JSON trace lacks HLO programs (so buffers, and on a GPU or CPU categories, scopes and costs), "
    "hardware peaks, allocator events, async op spans, kernel details, links between events and the "
    "start time; the .xplane.pb file has them",
)


def parse(data: memoryview, limits: Limits, losses: list[str] | None) -> Space:
    pieces = json_events.pieces(data, losses)
    names = pl.concat(each.names for each in pieces)
    events = pl.concat(each.events for each in pieces).with_columns(pl.col("pid", "tid").fill_null(0))
    planes = _planes(names, events)
    lines = _lines(names, events, planes)
    args = _args(pieces)
    check_stat_names(list(args), limits)
    problems = _problems(pieces, events.height)
    del pieces

    events = (
        events.with_row_index("row")
        .join(lines.select("pid", "tid", "plane", "line", "is_tpu", "is_op"), on=["pid", "tid"])
        .sort("line", "row")
        .select("row", "plane", "line", "is_tpu", "is_op", "name", start=_ps("ts"), duration=_ps("dur"))
    )
    new_rows = np.empty(events.height, np.uint32)
    new_rows[events["row"].to_numpy()] = np.arange(events.height)
    args = {
        key: each.with_columns(row=new_rows[each["row"].to_numpy()]).sort("row") for key, each in args.items()
    }
    entry_of_events, entries = _entries(events, lines, args)
    durations = events["duration"].to_numpy()
    counts = np.bincount(events["line"].to_numpy(), minlength=lines.height)
    return Space(
        planes=planes.select(id="pid", name="name"),
        lines=lines.with_columns(events=counts, display_id=0, timestamp_ns=0, duration_ps=0)
        .with_columns(display_name=None)
        .select(list(LINES))
        .cast(LINES),
        metadata=_metadata(entries),
        events=Events(
            entry_of_events,
            events["start"].to_numpy(),
            np.where(durations == 1, 0, durations),  # JAX writes an instant as one picosecond
            np.zeros(events.height, np.bool_),
        ),
        plane_stats={},
        metadata_stats=_stats(
            {
                key: entries.select(value=key).with_row_index("row").drop_nulls()
                for key in TPU_METADATA_STATS
                if key in entries.columns
            }
        ),
        event_stats=_stats(args),
        declared_stats=pl.DataFrame(schema=DECLARED_STATS),
        problems=problems,
    )


def _ps(microseconds: str) -> pl.Expr:
    return (pl.col(microseconds).fill_null(0) * 1e6).round().clip(-(2.0**62), 2.0**62).cast(pl.Int64)


def _problems(pieces: Sequence[Piece], count: int) -> tuple[Problem, ...]:
    cap = min(EVENT_CAPS, key=lambda each: abs(count - each))
    capped = (
        f"the trace has {count:,} events, and JAX cuts its JSON off at about {cap:,}, so the rest of "
        "the capture is probably missing; read the .xplane.pb file, or trace less"
    )
    others = "entries are not complete events (ph X, with numbers for times and ids), and were left out"
    counted = (
        Problem("warning", "event_cap", capped, int(abs(count - cap) <= cap // 100)),
        Problem("warning", "json_entries", others, sum(each.others for each in pieces)),
        Problem("info", "invalid_utf8", "some text is not UTF-8", int(any(p.has_bad_text for p in pieces))),
        _LACKS,
    )
    return tuple(each for each in counted if each.count)


def _planes(names: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    named = names.filter(name="process_name").drop_nulls("pid").unique("pid", keep="last")
    if not named.height and not events.height:
        raise BadDataError("is JSON with no trace events")
    if not named["value"].str.contains(_XLA_PLANE).any():
        raise BadDataError(
            "is a JSON trace from another profiler: it has no process such as /host:CPU or /device:TPU:0"
        )
    name = pl.coalesce(pl.col("value").str.extract(_XLA_PLANE), "value")
    return (
        pl.concat([named["pid"], events["pid"].unique()])
        .unique()
        .to_frame()
        .join(named.select("pid", name=name), on="pid", how="left")
        .sort("pid")
        .with_row_index("plane")
    )


def _lines(names: pl.DataFrame, events: pl.DataFrame, planes: pl.DataFrame) -> pl.DataFrame:
    thread, tid = ["pid", "tid"], pl.col("tid")
    named = names.filter(name="thread_name").with_columns(tid.fill_null(0)).unique(thread, keep="last")
    is_tpu = pl.col("plane_name").str.starts_with("/device:TPU:").fill_null(False)
    # The lines that XProf derives have negative ids, which the JSON holds as 32 unsigned bits.
    is_wrapped = pl.col("plane_name").str.starts_with("/device:") & tid.is_between(2**31, 2**32 - 1)
    return (
        pl.concat([named.select(thread), events.select(thread).unique()])
        .unique()
        .join(named.select(*thread, name=pl.col("value").replace("", None)), on=thread, how="left")
        .join(planes.rename({"name": "plane_name"}), on="pid")
        .sort(thread)
        .with_row_index("line")
        .with_columns(
            id=pl.when(is_wrapped).then(tid - 2**32).otherwise(tid),
            is_tpu=is_tpu,
            is_op=is_tpu & pl.col("name").is_in(_OP_LINES).fill_null(False),
        )
    )


def _args(pieces: Sequence[Piece]) -> dict[str, pl.DataFrame]:
    """Per key, the `row` and `value` over all pieces. An arg whose type differs between them is text."""
    parts, first = defaultdict(list), 0
    for piece in pieces:
        for key, part in piece.args.items():
            parts[key].append(pl.DataFrame([part["row"] + first, part["value"]]))
        first += piece.events.height
    for key, of_key in parts.items():
        if len({each["value"].dtype for each in of_key}) > 1:
            parts[key] = [each.cast({"value": pl.String}) for each in of_key]
    return {key: pl.concat(of_key) for key, of_key in parts.items()}


def _entries(
    events: pl.DataFrame, lines: pl.DataFrame, args: dict[str, pl.DataFrame]
) -> tuple[np.ndarray, pl.DataFrame]:
    """Each event's row in the metadata, and the metadata. Args that move onto the entries leave `args`."""
    keys = events.select("plane", "is_op", "name")
    for key in args.keys() & {"long_name", *TPU_METADATA_STATS}:
        values = args[key]
        moves = events["is_tpu"].gather(values["row"]) | (key == "long_name")
        args[key], moved = values.filter(~moves), values.filter(moves)
        positions = pl.Series(dtype=pl.UInt32).extend_constant(None, events.height)
        positions = positions.scatter(moved["row"], np.arange(moved.height, dtype=np.uint32))
        keys = keys.with_columns(moved["value"].gather(positions).alias(key))
    if "program_id" not in keys.columns and events["is_op"].any():
        keys = keys.with_columns(program_id=_program_ids(events, lines))
    first = keys.with_row_index().select(pl.col("index").first().over(keys.columns)).to_series().to_numpy()
    is_first = first == np.arange(len(first))
    entries = keys.filter(is_first).cast({pl.Categorical: pl.String})
    if "symbol_id" not in entries.columns and entries["is_op"].any():
        symbols = pl.Series(map(_symbol_id, entries["name"]), dtype=pl.Int64)
        entries = entries.with_columns(symbol_id=pl.when("is_op").then(symbols))
    return (np.cumsum(is_first) - 1).astype(np.uint32)[first], entries


def _program_ids(events: pl.DataFrame, lines: pl.DataFrame) -> pl.Series:
    """A TPU op belongs to the program in whose event, named like `jit_step(123)`, it starts."""
    module_lines = lines.filter("is_tpu", pl.col("name").is_in(_MODULE_LINES))["line"]
    modules = events.filter(pl.col("line").is_in(module_lines.implode())).select(
        "plane",
        "start",
        end=pl.col("start") + pl.col("duration"),
        id=pl.col("name").cast(pl.String).str.extract(r"\((-?\d+)\)$").cast(pl.Int128, strict=False),
    )
    modules = modules.with_columns(pl.col("id").cast(pl.UInt64, wrap_numerical=True)).sort("start")
    ops = events.select("plane", "start", "is_op").with_row_index().sort("start")
    in_modules = ops.join_asof(modules, on="start", by="plane", check_sortedness=False).sort("index")
    return in_modules.select(
        pl.when(pl.col("is_op") & (pl.col("start") <= pl.col("end"))).then("id")
    ).to_series()


def _symbol_id(name: str | None) -> int:
    """The id by which XProf tells a program's ops apart. A hash of the name is the same on every chip."""
    return int.from_bytes(hashlib.blake2b((name or "").encode(), digest_size=6).digest(), "big") + 1


def _metadata(entries: pl.DataFrame) -> pl.DataFrame:
    name = pl.col("name").replace("", None)
    long_name = pl.col("long_name") if "long_name" in entries.columns else pl.lit(None)
    long_name = long_name.cast(pl.String).replace("", None)
    return entries.select(
        "plane",
        id=pl.int_range(1, pl.len() + 1),
        name=pl.coalesce(long_name, name),
        display_name=pl.when(long_name.is_not_null()).then(name),
        payload=None,
        child_ids=None,
        is_missing=False,
    ).cast(METADATA)


def _stats(args: dict[str, pl.DataFrame]) -> dict[str, Stat]:
    stats = {key: _stat(args[key]) for key in sorted(args) if key}
    return {key: stat for key, stat in stats.items() if len(stat.owners)}


def _stat(rows: pl.DataFrame) -> Stat:
    """JAX writes every arg as text. The stat is a number if all its values are numbers."""
    if not rows["value"].dtype.is_integer():
        rows = rows.filter(pl.col("value") != _NO_VALUE)
    values, owners = rows["value"], rows["row"].to_numpy()

    def stat(kind: Kind | np.ndarray, bits: np.ndarray, **pools: pl.Series) -> Stat:
        return Stat(owners, np.full(len(owners), kind, np.uint8), bits.view(np.uint64), **pools)

    if values.dtype.is_integer():
        return stat(Kind.INT64 if values.dtype == pl.Int64 else Kind.UINT64, values.to_numpy())
    texts = values.unique(maintain_order=True).cast(pl.String).alias("")
    codes = values.cast(pl.Enum(texts)).to_physical().to_numpy()
    if are_integers(texts, pl.Int128):
        numbers = texts.cast(pl.Int128)
        if numbers.is_between(-(2**63), 2**64 - 1).all():
            kinds = np.where((numbers >= 2**63).to_numpy(), Kind.UINT64, Kind.INT64)
            return stat(kinds[codes], numbers.cast(pl.UInt64, wrap_numerical=True).to_numpy()[codes])
    if texts.str.contains(_DECIMAL).all():
        return stat(Kind.DOUBLE, texts.cast(pl.Float64).to_numpy()[codes])
    return stat(Kind.STR, codes.astype(np.uint64), texts=texts)
