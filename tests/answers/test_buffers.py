"""Buffers and peak memory: on a program to check by eye, on JAX's own, and against XProf."""

import json
import subprocess
import sys

import polars as pl
import pytest
from xprof.convert import raw_to_tool_data

import xprof_frames as xf
from tests.spaces import (
    REAL,
    ROOT,
    assert_same,
    event,
    ignore_warnings,
    lookup,
    op,
    profile,
    programs,
    rows,
    shared,
    space,
    threads,
    tpu,
)
from tools.builder import hlo_proto
from xprof_frames.hlo import buffers
from xprof_frames.hlo.syntax import module
from xprof_frames.proto.hlo_pb2 import BufferAssignmentProto, HloProto

TEXT = """HloModule m
ENTRY e {
  w = f32[100] parameter(0), metadata={op_name="params['a/w']"}
  x = f32[100] parameter(1), metadata={op_name="x"}
  y = f32[100] parameter(2), metadata={op_name="jit(f)/sub"}
  z = s32[100] parameter(3)
  c = f32[] constant(1)
  a = f32[1000] broadcast(c), metadata={op_name="jit(f)/jvp(net)/up/mul" source_file="/src/m.py" source_line=7}
  b = f32[1000] negate(a), metadata={op_name="jit(f)/transpose(jvp(net))/down/neg" source_file="/src/m.py" source_line=8}
  d = f32[500] slice(b), slice={[0:500]}, metadata={op_name="jit(f)/jvp(net)/cut/slice"}
  new = f32[100] add(w, x)
  out = f32[100] slice(d), slice={[0:100]}
  ROOT all = (f32[100], f32[100]) tuple(new, out)
}"""
NAMES = ["w", "x", "y", "z", "c", "a", "b", "d", "new", "out"]
W, X, Y, Z, C, A, B, D, NEW, OUT = range(10)
ALLOCATE, FREE, SHARE = range(3)
LASTING = 4 * 400 + 4 + 400
HOST = threads([event("work", 0, 1)])


def program(change=lambda assignment: None, text=TEXT):
    """`new` takes over `w`, `b` takes over `a`, and `d` is padded by 48 bytes."""
    proto, assignment = HloProto.FromString(hlo_proto(text)), BufferAssignmentProto()
    ids = {each.name: each.id for each in proto.hlo_module.computations[0].instructions}
    for key, size in enumerate([400, 400, 400, 400, 4, 4000, 4000, 2048, 400, 400]):
        assignment.logical_buffers.add(id=key, size=size, defined_at={"instruction_id": ids[NAMES[key]]})
    argument = {"is_entry_computation_parameter": True}
    for index, (keys, size, traits) in enumerate(
        [
            ([NEW, W], 400, {**argument, "maybe_live_out": True}),
            ([Z], 400, {**argument, "parameter_number": 3}),
            ([Y], 400, {**argument, "parameter_number": 2}),
            ([X], 400, {**argument, "parameter_number": 1}),
            ([C], 4, {"is_constant": True}),
            ([OUT], 400, {"maybe_live_out": True}),
            ([A, B, D], 6144, {}),
            ([], 64, {"is_thread_local": True}),
        ]
    ):
        members = [{"logical_buffer_id": key} for key in keys]
        assignment.buffer_allocations.add(index=index, size=size, assigned=members, **traits)
    trace(assignment, (ALLOCATE, A), (FREE, A), (SHARE, B), (ALLOCATE, D), (FREE, B), (FREE, D))
    change(assignment)
    proto.buffer_assignment = assignment.SerializeToString()
    return proto.SerializeToString()


def trace(assignment, *events):
    assignment.ClearField("heap_simulator_traces")
    assignment.heap_simulator_traces.add(
        events=[{"kind": kind, "buffer_id": key, "share_with_canonical_id": A} for kind, key in events]
    )


def carrying(*protos):
    return profile(programs(dict(enumerate(protos, 1))), HOST)


def test_each_buffer_has_its_kind_and_life():
    found = carrying(program()).buffers
    life = ["kind", "shares_storage", "start_position", "end_position", "is_live_at_peak", "padding_bytes"]
    assert rows(found, "name", *life) == [
        ("w", "argument", True, 0, 6, True, 0),
        ("x", "argument", False, 0, 6, True, 0),
        ("y", "argument", False, 0, 6, True, 0),
        ("z", "argument", False, 0, 6, True, 0),
        ("c", "constant", False, 0, 6, True, 0),
        ("a", "temporary", True, 0, 1, False, 0),
        ("b", "temporary", True, 2, 4, True, 0),
        ("d", "temporary", False, 3, 5, True, 48),
        ("new", "output", True, 0, 6, False, 0),
        ("out", "output", False, 0, 6, True, 0),
    ]
    assert rows(found.filter(kind="argument"), "argument", "is_donated", "could_donate", "layer") == [
        ("params['a/w']", True, False, None),
        ("x", False, True, None),
        ("y", False, False, None),
        ("z", False, False, None),
    ]
    assert rows(found.filter(name="b"), "shape", "layer", "phase", "source_file", "source_line") == [
        ("f32[1000]{0}", "net/down", "backward", "/src/m.py", 8)
    ]


def test_an_output_of_equal_size_and_another_type_takes_no_donation():
    text = TEXT.replace("x = f32", "x = u32").replace("y = f32", "y = u32").replace("add(w, x)", "add(w, w)")
    assert carrying(program(text=text)).peak_memory()["donatable_bytes"].item() == 0


def test_the_peak_and_its_parts():
    found = carrying(program())
    kinds = ["argument", "output", "temporary", "constant", "padding", "donatable", "untraced"]
    assert rows(found.peak_memory(), "peak_bytes", "total_bytes", *(f"{kind}_bytes" for kind in kinds)) == [
        (LASTING + 6048, LASTING + 6144, 1600, 400, 6048, 4, 48, 400, 0)
    ]
    assert rows(found.peak_memory("layer"), "layer", "peak_bytes", "buffers") == [
        ("net/down", 4000, 1),
        ("net/cut", 2048, 1),
        (None, LASTING, 6),
    ]
    assert rows(found.peak_memory("layer", depth=1), "layer", "share")[0] == ("net", 6048 / (LASTING + 6048))
    assert rows(
        found.memory_timeline(), "name", "change_bytes", pl.col("bytes_in_use") - LASTING, "is_peak"
    ) == [
        ("a", 4000, 4000, False),
        ("a", -4000, 0, False),
        ("b", 4000, 4000, False),
        ("d", 2048, 6048, True),
        ("b", -4000, 2048, False),
        ("d", -2048, 0, False),
    ]


def test_any_column_splits_the_whole_peak():
    found = carrying(program())
    for name in found.buffers.collect_schema():
        assert found.peak_memory(name)["peak_bytes"].sum() == LASTING + 6048, name
    with pytest.raises(xf.UsageError, match="layr"):
        found.peak_memory("layr")
    with pytest.raises(xf.UsageError, match="depth"):
        found.peak_memory(depth=1)


def test_shared_storage_counts_once_until_its_last_user_goes():
    events = (ALLOCATE, A), (SHARE, B), (FREE, A), (ALLOCATE, D), (FREE, B)
    found = carrying(program(lambda assignment: trace(assignment, *events)))
    assert found.peak_memory()["temporary_bytes"].item() == 6048
    assert rows(found.buffers.filter(kind="temporary"), "name", "end_position", "bytes_at_peak") == [
        ("a", 4, 4000),
        ("b", 4, 0),
        ("d", 5, 2048),
    ]


def test_temporaries_without_a_trace_are_told_apart():
    found = carrying(program(trace))
    assert rows(found.peak_memory(), "peak_bytes", "untraced_bytes") == [(LASTING + 6144, 6144)]
    assert rows(found.memory_timeline(), "position", "bytes_in_use", "is_peak") == [(0, LASTING + 6144, True)]
    assert rows(found.diagnostics, "kind") == [("untraced_buffers",)]


def test_a_program_without_a_trace_is_compared_by_its_total():
    traced, untraced = carrying(program()), carrying(program(trace))
    for by in ("op", "layer", "module"):
        changes = xf.diff(untraced, traced, by, metric="peak_bytes")
        assert changes["change_bytes"].abs().sum() == 0 and changes["new_bytes"].sum() == LASTING + 6144


def test_older_programs_name_their_instructions():
    def by_name(assignment):
        for each in assignment.logical_buffers:
            each.defined_at.instruction_id, each.defined_at.instruction_name = 0, NAMES[each.id]

    assert carrying(program(by_name)).buffers.collect()["name"].to_list() == NAMES


def with_assignment(data):
    proto = HloProto.FromString(program())
    proto.buffer_assignment = data
    return proto.SerializeToString()


DAMAGE = {
    "no assignment": lambda: with_assignment(b""),
    "corrupt": lambda: with_assignment(b"\x0a\x7f"),
    "undefined id 9": lambda: program(lambda it: it.logical_buffers.pop()),
    "undefined id 77": lambda: program(lambda it: trace(it, (ALLOCATE, A), (FREE, 77))),
    "undefined id 99": lambda: program(
        lambda it: setattr(it.logical_buffers[A].defined_at, "instruction_id", 99)
    ),
    "event 2": lambda: program(lambda it: trace(it, (ALLOCATE, A), (FREE, A), (FREE, A))),
    "event 1": lambda: program(lambda it: trace(it, (ALLOCATE, A), (7, A))),
    "negative": lambda: program(lambda it: setattr(it.logical_buffers[A], "size", -1)),
    "64 bits": lambda: program(lambda it: setattr(it.logical_buffers[A], "size", 2**63 - 1)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_assignment_costs_only_itself(cause):
    found = carrying(DAMAGE[cause](), program())
    ((kind, message),) = rows(found.diagnostics, "kind", "message")
    assert kind == ("missing_buffers" if cause == "no assignment" else "bad_buffers")
    assert message.startswith("m(1)")
    assert cause.replace("no assignment", "no buffer assignment") in message
    for frame in (found.buffers, found.peak_memory(), found.peak_memory("kind"), found.memory_timeline()):
        assert set(rows(frame, "program_id")) == {(2,)}
    assert set(rows(found.hlo, "program_id")) == {(1,), (2,)}


def test_hosts_give_a_program_once_unless_it_differs():
    hosts = [
        space(programs({1: program(), 2: program()}), HOST, hostnames=["a"]),
        space(programs({1: program(text=TEXT.replace("/src", "/b"))}), tpu(op("a", 0, 5)), hostnames=["b"]),
        space(programs({2: program(trace)}), HOST, hostnames=["c"]),
    ]
    assert rows(xf.read(hosts, as_run="job").peak_memory(), "host", "program_id", "peak_bytes", "ran") == [
        ("c", 1, LASTING + 6144, True),
        ("a", 1, LASTING + 6048, True),
        ("a", 2, LASTING + 6048, False),
    ]


def test_edits_keep_the_assignment(tmp_path):
    hosts = [space(programs({1: program()}), HOST, hostnames=[name]) for name in ("one", "two")]
    found = xf.read(hosts, as_run="job")
    hidden = found.anonymize({"/src": "/x"})
    assert set(hidden.peak_memory("source_line")["source_file"]) == {None, "/x/m.py"}
    (file,) = found.write_hlo(tmp_path)
    for edited in (hidden, xf.merge(found), profile(HOST).with_hlo(file)):
        assert edited.peak_memory()["peak_bytes"].to_list() == [LASTING + 6048]


def test_each_question_parses_only_what_it_needs(monkeypatch):
    with monkeypatch.context() as patched:
        patched.delattr(buffers, "BufferAssignmentProto")
        found = xf.example("jax_cpu")
        assert found.op_metrics().height
        assert found.hlo.collect().height
    monkeypatch.delattr(module.Module, "__init__")
    assert carrying(program()).peak_memory().height == 1


def test_a_store_answers(tmp_path):
    xf.convert(ROOT / "xprof_frames" / "samples" / "jax_cpu", tmp_path)
    stored = xf.scan(tmp_path)
    assert stored.peak_memory()["temporary_bytes"][0] > 0
    assert_same(stored, xf.example("jax_cpu"), ["buffers", "peak_memory", "memory_timeline"])


def test_what_the_compiler_made_goes_to_the_op_that_it_serves():
    text = """HloModule m
    ending { p = f32[8] parameter(0)
      n = f32[8] negate(p), metadata={op_name="jit(f)/first/neg"}
      e = f32[8] exponential(n), metadata={op_name="jit(f)/last/exp"}
      ROOT r = bf16[8] convert(e) }
    moving { q = bf16[8] parameter(0)
      ROOT s = bf16[8] copy(q) }
    ENTRY main { x = f32[8] parameter(0), metadata={op_name="x['a/b']"}
      of_argument = f32[8] copy(x)
      fused = bf16[8] fusion(of_argument), kind=kLoop, calls=ending
      copied = bf16[8] copy(fused)
      moved = bf16[8] fusion(copied), kind=kLoop, calls=moving
      ROOT computed = bf16[8] negate(moved) }"""
    assert lookup(carrying(text).buffers, "name", "framework_op") == {
        **dict.fromkeys(["x", "of_argument", "computed"]),
        **dict.fromkeys(["fused", "copied", "moved"], "jit(f)/last/exp"),
    }


def assert_as_xprof(found, folder):
    """Gives the number of programs. XProf lists no buffer under 16 KiB, and arguments only in space 0."""
    files, live = found.write_hlo(folder), found.buffers.filter("is_live_at_peak").collect()
    (folder / "host.xplane.pb").touch()
    peaks = found.peak_memory()
    assert peaks["program_id"].n_unique() == len(files)
    for peak in peaks.iter_rows(named=True):
        (file,) = folder.glob(f"*({peak['program_id']}).hlo_proto.pb")
        options = {
            "module_name": file.name.removesuffix(".hlo_proto.pb"),
            "memory_space": str(peak["memory_space"]),
        }
        text, _ = raw_to_tool_data.xspace_to_tool_data(
            [str(folder / "host.xplane.pb")], "memory_viewer", options
        )
        theirs = json.loads(text)
        assert peak["peak_bytes"] == theirs.get("peakHeapMib", 0) * 2**20
        assert peak["total_bytes"] == theirs.get("totalBufferAllocationMib", 0) * 2**20
        mine = live.filter(program_id=peak["program_id"], memory_space=peak["memory_space"])
        assert mine["size_bytes"].sum() == peak["peak_bytes"]
        listed = mine.filter(
            pl.col("size_bytes") >= 2**14, (pl.col("kind") == "temporary") | (pl.col("memory_space") == 0)
        )
        assert sorted(
            rows(listed, pl.col("name") + pl.col("shape_index").fill_null(""), "size_bytes")
        ) == sorted(
            (each["instructionName"], each["logicalBufferSizeMib"] * 2**20)
            for each in theirs.get("maxHeap", [])
            if "instructionName" in each
        )
    return len(files)


@ignore_warnings
def test_the_public_profiles_against_xprof(tmp_path):
    dump = profile(HOST).with_hlo(shared("traces/maxtext_fsdp4_sm90.hlo_proto.pb"))
    assert assert_as_xprof(dump, tmp_path / "dump") == 1
    with_programs = [path for path in REAL if "_tf_" not in path.name]
    assert sum(assert_as_xprof(xf.read(path), tmp_path / path.name) for path in with_programs) == 65


SCRIPT = """
import json, sys
import jax, jax.numpy as jnp

def step(params, x):
    with jax.named_scope("pairs"):
        pairs = x @ x.T  # planted
    mixed = pairs @ x
    return {"w": params["w"] - mixed.T @ x, "b": params["b"] + mixed.sum(0)}

def looped(params, x):
    def loss(params):
        layer = jax.checkpoint(lambda x, _: (jnp.tanh(x @ params["w"] + params["b"]), None))
        return jax.lax.scan(layer, x, length=5)[0].sum()
    return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params))

analyses = {}
with jax.profiler.trace(sys.argv[1]):
    for function, donated in (step, ()), (looped, 0):
        arguments = {"w": jnp.ones((64, 64)), "b": jnp.ones(64)}, jnp.ones((1024, 64))
        compiled = jax.jit(function, donate_argnums=donated).lower(*arguments).compile()
        jax.block_until_ready(compiled(*arguments))
        found = compiled.memory_analysis()
        kinds = "argument", "output", "alias", "temp"
        analyses[f"jit_{function.__name__}"] = [getattr(found, f"{kind}_size_in_bytes") for kind in kinds]
print(json.dumps(analyses))
"""


def test_a_live_capture(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "job.py", tmp_path / "logs"]
    analyses = json.loads(subprocess.run(command, check=True, capture_output=True, cwd=ROOT).stdout)
    found = xf.read(tmp_path / "logs")
    assert assert_as_xprof(found, tmp_path / "hlo") >= 2
    for name, (argument, output, alias, temporary) in analyses.items():
        peak = found.peak_memory().filter(module=name).row(0, named=True)
        assert peak["total_bytes"] - peak["constant_bytes"] == argument + output - alias + temporary
        assert (peak["argument_bytes"], peak["output_bytes"]) == (argument, output - alias)

    planted = next(number for number, line in enumerate(SCRIPT.splitlines(), 1) if "# planted" in line)
    first = rows(found.peak_memory("source_line"), "source_file", "source_line", "peak_bytes")[0]
    assert first == (str(tmp_path / "job.py"), planted, 1024 * 1024 * 4)
    assert found.peak_memory("layer")["layer"][0] == "pairs"
    arguments, expected = (
        found.buffers.filter(kind="argument"),
        {"params['w']": True, "params['b']": True, "x": False},
    )
    assert lookup(arguments.filter(module="jit_step"), "argument", "could_donate") == expected
    assert lookup(arguments.filter(module="jit_looped"), "argument", "is_donated") == expected
