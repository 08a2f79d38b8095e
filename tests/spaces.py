"""Tiny XSpaces from literals, and random ones from a seed. Built with protobuf alone."""

import gzip
import random
from importlib.metadata import version
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tools.builder import Unsigned, hlo_proto
from xprof_frames.proto.xplane_pb2 import XPlane, XSpace

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared" / "profiles"
H100_SAMPLE, H100_SLOWER, *SAMPLES = sorted((ROOT / "xprof_frames" / "samples").glob("*/*.gz"))
REAL = sorted(SHARED.glob("*.xplane.pb*"))
TABLES = [
    "events",
    "ops",
    "stats",
    "planes",
    "lines",
    "hlo",
    "hlo_edges",
    "buffers",
    "flows",
    "module_runs",
    "host_events",
    "launches",
    "transfers",
    "states",
    "counters",
]
ANSWERS = [
    "op_metrics",
    "idle",
    "idle_gaps",
    "idle_causes",
    "clocks",
    "offloads",
    "steps",
    "calls",
    "overlap",
    "collectives",
    "copies",
    "compilations",
    "stragglers",
    "kernels",
    "roofline",
    "utilization",
    "memory",
    "peak_memory",
    "memory_timeline",
    "timeline",
    "trend",
    "overview",
    "findings",
    "budget",
    "step_kinds",
    "recomputing",
    "critical_path",
    "what_if",
]


def mostly_slow(cases, quick=1):
    """The first cases run in `make test`, and the others with the slow tests."""
    slow = (
        pytest.param(*each if isinstance(each, tuple) else [each], marks=pytest.mark.slow)
        for each in list(cases)[quick:]
    )
    return [*list(cases)[:quick], *slow]


every_profile = pytest.mark.parametrize(
    "path",
    mostly_slow([H100_SAMPLE, *SAMPLES, *REAL], quick=4),
    ids=lambda path: path.parent.name if path not in REAL else path.name.split(".")[0],
)
# Older ones record no ops on a CPU, and do not know groups over a mesh.
needs_new_jax = pytest.mark.skipif(
    tuple(map(int, version("jax").split(".")[:2])) < (0, 10), reason="needs JAX 0.10"
)
ignore_warnings = pytest.mark.filterwarnings("ignore::xprof_frames.XprofFramesWarning")


def real(name):
    return next(SHARED.glob(f"{name}.xplane.*"), None) or pytest.skip("the public profiles are not at hand")


def shared(path):
    found = SHARED.parent / path
    return found if found.exists() else pytest.skip("the public profiles are not at hand")


def h100(name):
    """A real capture of known truth. A few are in this repository."""
    own = {"lm_base": H100_SAMPLE, "lm_naive_attention": H100_SLOWER}.get(name, DATA / "h100" / name)
    return own if own.exists() else shared(f"h100/{name}")


class Ref(str):
    """Stored as ref_value."""


def event(name, start=0, duration=0, /, *, display=None, count=None, meta=None, **stats):
    return name, start, duration, display, count, meta or {}, stats


def op(name, start, duration, /, category="fusion", program=1, count=None, meta=None, **stats):
    """A TPU op, with a symbol that follows from its name."""
    symbol = int.from_bytes(name.encode()) % 1_000_003 + 1
    keys = {"hlo_category": category, "program_id": Unsigned(program), "symbol_id": Unsigned(symbol)}
    return event(name, start, duration, count=count, meta=keys | (meta or {}), **stats)


def done(name, start, duration, of):
    kind = name.split(".")[0]
    return event(
        f"%{name} = f32[] {kind}(f32[] %{of})",
        start,
        duration,
        display=name,
        meta={"hlo_category": kind, "program_id": 1, "symbol_id": 9},
    )


def plane(name, lines=(), /, *, id=0, timestamp_ns=0, **stats):
    """`lines` maps a name, or an (id, name) pair, to events."""
    message, stat_ids, entry_ids = XPlane(name=name, id=id), {}, {}

    def stat_id(text):
        number = stat_ids.setdefault(text, len(stat_ids) + 1)
        message.stat_metadata[number].id, message.stat_metadata[number].name = number, text
        return number

    def add(owner, values):
        kinds = {Unsigned: "uint64", int: "int64", float: "double", str: "str", bytes: "bytes", Ref: "ref"}
        for key, value in values.items():
            for each in value if isinstance(value, list) else [value]:
                stored = stat_id(each) if isinstance(each, Ref) else each
                owner.stats.add(metadata_id=stat_id(key), **{f"{kinds[type(each)]}_value": stored})

    add(message, stats)
    for position, (key, events) in enumerate(dict(lines).items(), 1):
        line_id, line_name = key if isinstance(key, tuple) else (position, key)
        line = message.lines.add(id=line_id, name=line_name, timestamp_ns=timestamp_ns)
        for event_name, start, duration, display, count, meta, own in events:
            identity = event_name, display, repr(meta)
            if identity not in entry_ids:
                entry = message.event_metadata[entry_ids.setdefault(identity, len(entry_ids) + 1)]
                entry.id, entry.name, entry.display_name = entry_ids[identity], event_name, display or ""
                add(entry, meta)
            when = {"offset_ps": start} if count is None else {"num_occurrences": count}
            add(line.events.add(metadata_id=entry_ids[identity], duration_ps=duration, **when), own)
    return message


def tpu(*ops, number=0, lines=None, **stats):
    return plane(f"/device:TPU:{number}", {"XLA Ops": ops, **(lines or {})}, id=number, **stats)


def gpu(*streams, number=0, **stats):
    return plane(
        f"/device:GPU:{number}",
        {f"Stream #{n}": events for n, events in enumerate(streams)},
        id=number,
        **stats,
    )


def threads(*lines, **stats):
    return plane("/host:CPU", {f"thread {n}": events for n, events in enumerate(lines)}, **stats)


def environment(start_ns):
    return plane("Task Environment", profile_start_time=Unsigned(start_ns))


def programs(texts):
    """A metadata plane from HLO text, or bytes, by program id."""
    message = XPlane(name="/host:metadata")
    message.stat_metadata[1].id, message.stat_metadata[1].name = 1, "Hlo Proto"
    for number, text in texts.items():
        entry = message.event_metadata[number]
        entry.id, entry.name = number, f"m({number})"
        entry.stats.add(metadata_id=1, bytes_value=text if isinstance(text, bytes) else hlo_proto(text))
    return message


def space(*planes, **notes):
    return XSpace(planes=planes, **notes).SerializeToString()


def profile(*planes, **notes):
    return xf.read(space(*planes, **notes))


def rows(frame, *columns):
    return frame.lazy().select(columns).collect().rows()


def table(found, name):
    return found.sql(f"select * from {name}")


def assert_same(left, right, names=TABLES, ignore=()):
    for name in names:
        mine, theirs = (table(each, name).drop(ignore, strict=False) for each in (left, right))
        assert_frame_equal(mine, theirs, rel_tol=1e-12, abs_tol=0)


_EDGES = [0, 1, -1, 127, 128, 2**31, 2**53 + 1, 2**56, 2**63 - 1, -(2**63)]
_PLANE_NAMES = [
    "/device:TPU:0",
    "/device:TPU:0 SparseCore 0",
    "/device:GPU:1",
    "/host:CPU",
    "/host:metadata",
    "#Chip0 Misc",
    "",
]
_LINE_NAMES = [
    "XLA Ops",
    "XLA Modules",
    "Steps",
    "Async XLA Ops",
    "Sparse Core Ops",
    "Sparse Core Modules",
    "Framework Ops",
    "é",
    "",
]
_TEXTS = [
    "",
    "a",
    "a/b:Add",
    "Iterator::x",
    "all-reduce-start.1",
    "all-reduce-done.1",
    "custom-call",
    "m(1)",
    "MemoryAllocation",
    "ü\n\"'",
    "x" * 200,
]
_STAT_NAMES = [
    "name",
    "id",
    "size",
    "*",
    "^a$",
    "stat_name",
    "tag_x",
    "program_id",
    "symbol_id",
    "flops",
    "bytes_accessed",
    "hlo_op",
    "hlo_category",
    "tf_op",
    "device_offset_ps",
    "device_duration_ps",
    "correlation_id",
    "step_num",
    "group_id",
    "_p",
    "_pt",
    "_c",
    "_ct",
    "run_id",
    "offload_core_id",
    "tc_offload_start_id",
    "kernel_details",
    "source",
]


def random_space(seed):
    """Every field and kind of value, with repeats, dangling ids and well-known names in odd types."""
    choose, message = random.Random(seed), XSpace(hostnames=["h"])

    def number():
        return choose.choice(_EDGES) if choose.random() < 0.1 else choose.randrange(4)

    def add_stats(owner):
        for _ in range(choose.randrange(6)):
            values = {
                "int64_value": number(),
                "uint64_value": number() % 2**64,
                "double_value": choose.choice([0.5, -0.0, 1e300, float("inf"), 3.0]),
                "str_value": choose.choice(_TEXTS),
                "bytes_value": choose.randbytes(choose.randrange(4)),
                "ref_value": choose.randrange(1, 45),
                "compressed_str_value": gzip.compress(choose.choice(_TEXTS).encode(), mtime=0),
                None: None,
            }
            kind = choose.choices(list(values), [8, 5, 1, 3, 1, 2, 0.5, 0.5])[0]
            owner.stats.add(
                metadata_id=choose.randrange(1, len(_STAT_NAMES) + 3),
                **({kind: values[kind]} if kind else {}),
            )

    for position in range(choose.randint(1, 4)):
        each = message.planes.add(
            id=number(), name=choose.choice(_PLANE_NAMES[: 4 if position == 0 else None])
        )
        for key, name in enumerate([*_STAT_NAMES, "", *_TEXTS], 1):
            if choose.random() < 0.95:
                each.stat_metadata[key].name = name
        add_stats(each)
        ids = [choose.choice([key, key, key + 70_000, -key]) for key in range(choose.randint(1, 6))]
        for key in ids:
            entry = each.event_metadata[key]
            entry.name, entry.display_name = choose.choice(_TEXTS), choose.choice(["", "", "shown"])
            entry.metadata = choose.randbytes(choose.randrange(2))
            entry.child_id.extend(choose.choices(ids, k=choose.choice([0, 0, 2])))
            add_stats(entry)
        for _ in range(choose.randrange(5)):
            line = each.lines.add(
                id=choose.choice([1, 2, -559038737, number()]),
                name=choose.choice(_LINE_NAMES),
                timestamp_ns=choose.randrange(3),
            )
            for _ in range(choose.choice([0, 1, 5, 60])):
                when = (
                    {"num_occurrences": choose.randrange(3)}
                    if choose.random() < 0.03
                    else {"offset_ps": choose.randrange(5000)}
                )
                add_stats(
                    line.events.add(
                        metadata_id=choose.choice([*ids * 5, 99]),
                        duration_ps=choose.choice([0, 7, 100, 2000]),
                        **when,
                    )
                )
    return message.SerializeToString()


def synthetic(job, run="job"):
    return xf.read(job.profiles(), as_run=run)


def lookup(frame, key, value):
    return dict(rows(frame, key, value))


def main_cores(frame):
    return frame.filter(~pl.col("device").str.contains("SparseCore"))
