"""The hlo table, and what ops gain from it."""

import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, gpu, lookup, profile, programs, rows, space
from tools.builder import hlo_proto, xla
from xprof_frames.hlo.syntax import module as parsing
from xprof_frames.proto.hlo_pb2 import HloProto

TEXT = """HloModule m
body { a = f32[2,3]{0,1} parameter(0)
  ROOT neg = f32[2,3]{0,1} negate(a) }
ENTRY main { x = f32[2,3]{0,1} parameter(0)
  fusion.1 = f32[2,3]{0,1} fusion(x), kind=kLoop, calls=body, metadata={op_name="jit(f)/layer/neg" source_file="f.py" source_line=3}
  ROOT pair = (f32[2,3]{0,1}, f32[2,3]{0,1}) tuple(fusion.1, x) }"""
KERNEL = gpu([event("k", 0, 5, hlo_op="fusion.1", program_id=1)])


def changed(change, text=TEXT):
    proto = HloProto.FromString(hlo_proto(text))
    change(proto.hlo_module)
    return proto.SerializeToString()


def test_one_row_per_instruction():
    table = profile(KERNEL, programs({1: TEXT})).hlo.collect()
    assert rows(table, "computation", "name", "opcode", "fusion", "inputs", "is_root", "ran") == [
        ("body", "a", "parameter", "fusion.1", [], False, True),
        ("body", "neg", "negate", "fusion.1", ["a"], True, True),
        ("main", "x", "parameter", None, [], False, False),
        ("main", "fusion.1", "fusion", None, ["x"], False, True),
        ("main", "pair", "tuple", None, ["fusion.1", "x"], True, False),
    ]
    fusion = table.row(3, named=True)
    facts = {
        "shape": "f32[2,3]{0,1}",
        "element_type": "f32",
        "dims": [2, 3],
        "rank": 2,
        "layout": [0, 1],
        "strides": [1, 2],
        "size_bytes": 24,
    }
    assert (
        fusion["outputs"]
        == fusion["operands"]
        == [facts | {"onednn_type": "f32", "transposed": "f32[3,2]{1,0}", "flattened": "f32[6]{0}"}]
    )
    assert fusion["attributes"] == [{"key": "kind", "value": "kLoop"}, {"key": "calls", "value": "%body"}]
    assert [fusion[name] for name in ("module", "category", "scope", "source_file", "source_line")] == [
        "m",
        "loop fusion",
        "jit(f)/layer",
        "f.py",
        3,
    ]
    assert len(table["outputs"][4]) == 2


EXPRESSIONS = """HloModule m
add { a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT s = f32[] add(a, b) }
ge { c = f32[] parameter(0)
  d = f32[] parameter(1)
  ROOT g = pred[] compare(c, d), direction=GE }
ENTRY e { x = f32[4,6] parameter(0), sharding={devices=[2,1]<=[2]}
  i = s32[] constant(3)
  z = f32[] constant(0.1)
  v = f32[2] constant({1.5, -inf})
  h = bf16[] constant(0.3333)
  p = pred[] constant(true)
  n = s32[4,1] iota(), iota_dimension=0
  sl = f32[2,6] slice(x), slice={[0:4:2], [0:6:1]}
  ds = f32[1,2] dynamic-slice(x, i, i), dynamic_slice_sizes={1,2}
  pd = f32[9,6] pad(x, z), padding=1_1_1x0_0_0
  tr = f32[6,4] transpose(x), dimensions={1,0}, control-predecessors={pd}
  dt = f32[4,4] dot(x, tr), lhs_contracting_dims={1}, rhs_contracting_dims={0}, operand_precision={high,highest}
  rd = f32[4] reduce(x, z), dimensions={1}, to_apply=add
  rw = f32[2,3] reduce-window(x, z), window={size=2x2 stride=2x2}, to_apply=add
  ss = f32[4,6] select-and-scatter(x, rw, z), window={size=2x2 stride=2x2}, select=ge, scatter=add
  ga = f32[4,6] gather(x, n), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,6}
  sc = f32[4,6] scatter(x, n, ga), update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, unique_indices=true, to_apply=add
  so = f32[4,6] sort(x), dimensions={1}, is_stable=true, to_apply=ge
  ar = f32[4,6] all-reduce(x), channel_id=1, replica_groups=[2,2]<=[2,2]T(1,0), use_global_device_ids=true, to_apply=add
  ag = f32[8,6] all-gather(x), channel_id=2, replica_groups={{0,1}}, dimensions={0}, use_global_device_ids=true
  rs = f32[2,6] reduce-scatter(x), replica_groups={{0,1}}, dimensions={0}, to_apply=add
  cp = f32[4,6] collective-permute(x), source_target_pairs={{0,1},{1,0}}
  ROOT cc = f32[4,6] custom-call(x), custom_call_target="t", custom_call_has_side_effect=true, output_to_operand_aliasing={{}: (0, {})}, api_version=API_VERSION_TYPED_FFI, frontend_attributes={k="v"} }"""


def test_expressions_are_spelled_as_xla_prints_them():
    options = xla().HloPrintOptions()
    options.print_operand_shape = True
    printed = xla().hlo_module_from_text(EXPRESSIONS).to_string(options).splitlines()
    theirs = {
        line.strip().removeprefix("ROOT ") for line in printed if " = " in line and line.startswith("  ")
    }
    assert set(profile(KERNEL, programs({1: EXPRESSIONS})).hlo.collect()["expression"]) == theirs


def test_an_unknown_opcode_costs_only_its_own_estimate():
    def rename(module):
        module.computations[0].instructions[1].opcode = "frobnicate"

    data = space(KERNEL, programs({1: changed(rename) + b"\xf8\x07\x01"}))
    assert rows(xf.read(data).op_metrics(), "category", "flops", "bytes_accessed") == [
        ("loop fusion", None, 48)
    ]
    assert rows(xf.read(data).hlo.filter(name="neg"), "opcode") == [("frobnicate",)]
    assert [op.name for op in oracle.op_stats(data).device_op_metrics_db.metrics_db] == ["IDLE"]


def cycle(module):
    module.computations[0].instructions[1].called_computation_ids.append(module.computations[1].id)


def dangling(module):
    module.computations[1].instructions[1].operand_ids[0] = 12345


def nested(depth):
    calls = [
        f"call{n} {{ p{n} = f32[] parameter(0)\n ROOT r{n} = f32[] call(p{n}), to_apply=call{n - 1} }}"
        for n in range(1, depth)
    ]
    entry = f"ENTRY e {{ x = f32[] parameter(0)\n ROOT fusion.1 = f32[] call(x), to_apply=call{depth - 1} }}"
    return hlo_proto(
        "\n".join(
            ["HloModule m", "call0 { p = f32[] parameter(0)\n ROOT r = f32[] negate(p) }", *calls, entry]
        )
    )


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (b"", "missing_hlo", "without an HLO"),
        (b"\xff\xff", "bad_hlo", "corrupt"),
        (changed(dangling), "bad_hlo", "undefined id"),
        (changed(cycle), "bad_hlo", "cycle"),
        (nested(300), "bad_hlo", "hlo_nesting"),
    ],
    ids=["missing", "corrupt", "dangling", "cycle", "deep"],
)
def test_bad_hlo_leaves_the_times(data, kind, message):
    found = profile(KERNEL, programs({1: data}))
    assert rows(found.op_metrics(), "name", "time_ps", "category", "flops") == [("fusion.1", 5, None, None)]
    assert rows(found.diagnostics, "kind", pl.col("message").str.contains(message)) == [(kind, True)]
    assert found.hlo.collect().height == 0


def test_the_nesting_limit_can_be_raised():
    found = xf.read(space(KERNEL, programs({1: nested(900)})), limits=xf.Limits(hlo_nesting=1000))
    assert rows(found.op_metrics(), "category", "flops") == [("call", 1)]


NESTED_FUSIONS = """HloModule m
inner { a = f32[4] parameter(0)
  ROOT neg = f32[4] negate(a) }
outer { b = f32[4] parameter(0)
  fusion.2 = f32[4] fusion(b), kind=kLoop, calls=inner
  ROOT sum = f32[4] add(fusion.2, b) }
ENTRY main { x = f32[4] parameter(0)
  ROOT fusion.1 = f32[4] fusion(x), kind=kOutput, calls=outer }"""


def calls_itself(module):
    module.computations[1].instructions[1].called_computation_ids[0] = module.computations[1].id


@pytest.mark.parametrize(
    ("change", "tree"),
    [
        (lambda module: None, {"fusion.2": {"neg": {}}, "sum": {}}),
        (calls_itself, {"fusion.2": {"fusion.2": {}, "sum": {}}, "sum": {}}),
        (dangling, {}),
        (lambda module: module.Clear(), {}),
    ],
    ids=["sound", "cycle", "dangling", "empty"],
)
def test_the_children_of_a_fusion_come_without_indexing_the_program(monkeypatch, change, tree):
    def children(op):
        return {each.name: children(each) for each in op.children.metrics_db}

    core = spaces.tpu(spaces.op("fusion.1", 0, 5, meta={"program_id": 1}))
    found = profile(core, programs({1: changed(change, NESTED_FUSIONS)}))
    monkeypatch.delattr(parsing.Module, "__init__")
    fusion, _idle = found.op_metrics_db().metrics_db
    assert (fusion.time_ps, children(fusion)) == (5, tree)


def test_programs_are_parsed_once_and_only_when_needed(monkeypatch):
    parsed, module = [], parsing.Module
    monkeypatch.setattr(parsing, "Module", lambda *arguments: parsed.append(1) or module(*arguments))
    xf.example().op_metrics()
    assert not parsed
    both = programs({1: TEXT, 2: EXPRESSIONS})
    found = xf.read([space(KERNEL, both, hostnames=[name]) for name in "abc"])
    found.op_metrics()
    assert len(parsed) == 1
    assert found.hlo.filter(program_id=1).collect().height == 5
    assert len(parsed) == 2


def test_a_graph_with_a_kernel_of_no_instruction_keeps_its_names():
    text = """HloModule m
    ENTRY e { x = f32[4] parameter(0)
      add.1 = f32[4] add(x, x)
      neg.1 = f32[4] negate(x)
      neg_1 = f32[4] negate(x)
      abs.1 = f32[4] abs(x), metadata={deduplicated_name="abs.1"}
      ROOT abs.2 = f32[4] abs(x), metadata={deduplicated_name="abs.1"} }"""
    kernels = [
        event(name, 10 * n, 5, hlo_op="command_buffer", program_id=1)
        for n, name in enumerate(["add_1", "neg_1", "abs_1", "other"])
    ]
    found = profile(gpu(kernels), programs({1: text}))
    assert rows(found.ops, "name", "flops") == [(name, None) for name in ("add_1", "neg_1", "abs_1", "other")]


def test_recorded_costs_win():
    kernels = [
        event("k", 0, 5, hlo_op="fusion.1", program_id=1, **costs)
        for costs in ({}, {"flops": 99}, {"flops": 99, "bytes_accessed": 7})
    ]
    assert rows(profile(gpu(kernels), programs({1: TEXT})).ops, "flops", "bytes_accessed", "cost_source") == [
        (6, 48, "estimate"),
        (99, 48, "mixed"),
        (99, 7, "trace"),
    ]


def test_an_op_with_several_kernels_costs_once_per_execution():
    kernels = [
        event(name, 100 * n + start, time, hlo_op="fusion.1", program_id=1)
        for n in range(3)
        for name, start, time in [("fill", 0, 1), ("main", 2, 50)]
    ]
    assert lookup(profile(gpu(kernels), programs({1: TEXT})).op_metrics("kernel"), "kernel", "flops") == {
        "main": 3 * 6,
        "fill": 0,
    }


def test_programs_from_a_dump_and_saving_them(tmp_path):
    module = HloProto.FromString(hlo_proto(TEXT)).hlo_module
    module.id = 1
    (tmp_path / "module_0001.m.before_optimizations.hlo.pb").write_bytes(b"junk")
    (tmp_path / "module_0001.m.sm_9.0_gpu_after_optimizations.hlo.pb").write_bytes(
        HloProto(hlo_module=module).SerializeToString()
    )
    for source in (tmp_path, module, HloProto(hlo_module=module).SerializeToString()):
        completed = profile(KERNEL).with_hlo(source)
        assert rows(completed.op_metrics(), "flops") == [(6,)]
    (saved,) = completed.write_hlo(tmp_path / "out")
    assert rows(profile(KERNEL, programs({1: b""})).with_hlo(saved).op_metrics(), "flops") == [(6,)]
    with pytest.raises(xf.FileError, match="is not an HLO proto"):
        profile(KERNEL).with_hlo(tmp_path / "module_0001.m.before_optimizations.hlo.pb")


def test_a_capture_from_a_newer_jax():
    ops = xf.read(spaces.DATA / "jax_0_12_mlp.xplane.pb.gz").op_metrics()
    assert (
        ops.filter(
            pl.col("scope").str.contains("block2"),
            pl.col("flops") > 10**7,
            source_file="tools/jax_programs.py",
        ).height
        == 6
    )
    assert ops["category"].count() == ops["flops"].count() == ops.height
