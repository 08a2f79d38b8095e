"""Programs read without a trace: HLO protos, a real XLA dump, and what JAX has compiled."""

import gzip
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import event, needs_new_jax, rows, space, threads
from tools.builder import hlo_proto
from xprof_frames import cli
from xprof_frames.proto.hlo_pb2 import HloProto

pytestmark = pytest.mark.filterwarnings("error::xprof_frames.XprofFramesWarning")

PROTO = hlo_proto("""HloModule m
ENTRY e {
  a = f32[2] parameter(0)
  gathered = f32[4] all-gather(a), dimensions={0}, replica_groups={{0,1}}
  moved = f32[4] copy(gathered)
  square = f32[4] multiply(moved, moved)
  ROOT sum = f32[4] add(square, gathered)
}""")
NAMES = ["a", "gathered", "moved", "square", "sum"]
MATRIX = jax.ShapeDtypeStruct((64, 64), "float32")


def step(weights, batch):
    return jnp.tanh(batch @ weights["up"]) @ batch


def lowered():
    return jax.jit(step).lower({"up": MATRIX}, MATRIX)


def names(found):
    return sorted(found.hlo.collect()["name"])


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    flags = f"--xla_dump_to={folder} --xla_dump_hlo_as_proto --xla_dump_hlo_as_text"
    script = (
        "import jax; jax.jit(lambda x: x @ x @ x).lower(jax.ShapeDtypeStruct((64, 64), 'float32')).compile()"
    )
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "XLA_FLAGS": flags}, check=True)
    return folder


def test_a_proto_in_every_form(tmp_path):
    message = HloProto.FromString(PROTO)
    (tmp_path / "any name").write_bytes(PROTO)
    forms = [PROTO, gzip.compress(PROTO), message, message.hlo_module, tmp_path / "any name"]
    assert [names(xf.read(each)) for each in forms] == [NAMES] * len(forms)
    assert names(xf.read(PROTO, on_error="salvage")) == NAMES


def test_answers_about_time_are_empty():
    found = xf.read(PROTO)
    filled = {name for name in spaces.ANSWERS if found.sql(f"select * from {name}").height}
    of_each_run, of_memory = {"overview", "utilization", "what_if"}, {"peak_memory", "memory_timeline"}
    assert filled == of_each_run | of_memory
    assert rows(found.runs, "hardware", "events") == [(None, 0)]
    assert "CPU" not in f"{found.summary()} {found}"


def test_saved_programs_keep_their_ids_and_convert(tmp_path):
    traced = xf.example("jax_cpu")
    traced.write_hlo(tmp_path / "programs")
    xf.convert(tmp_path / "programs", tmp_path / "store")
    columns = "program_id", "module", "name", "source_line"
    for found in (xf.read(tmp_path / "programs"), xf.scan(tmp_path / "store")):
        assert set(rows(found.hlo, *columns)) == set(rows(traced.hlo, *columns))
    (tmp_path / f"m({2**64 - 2}).hlo_proto.pb.gz").write_bytes(gzip.compress(PROTO))
    assert set(rows(xf.read(tmp_path / "m*").hlo, "program_id")) == {(2**64 - 2,)}


def test_a_compiled_function_keeps_argument_names_and_source_lines():
    found = xf.read(lowered().compile()).hlo.collect()
    arguments = found.filter(opcode="parameter")["framework_op"].drop_nulls()
    assert {each.replace("\\", "") for each in arguments} == {"weights['up']", "batch"}
    assert rows(found.filter(opcode="tanh"), "source_file", "source_line") == [
        (__file__, step.__code__.co_firstlineno + 1)
    ]


def test_what_is_not_compiled_says_so():
    for early in (jax.jit(step), jax.jit(step).trace({"up": MATRIX}, MATRIX), lowered()):
        with pytest.raises(xf.UsageError, match="not compiled yet"):
            xf.read(early)


def test_a_dump_gives_each_module_once(dump):
    [final] = dump.glob("*after_optimizations.hlo.pb")
    for source in (dump, dump / "*", dump / "*.hlo.pb"):
        assert xf.read(source).hlo.collect().drop("run").equals(xf.read(final).hlo.collect().drop("run"))


def test_a_module_that_did_not_compile_is_not_left_out(dump, tmp_path):
    folder = shutil.copytree(dump, tmp_path / "dump")
    (folder / "module_0099.m.before_optimizations.hlo.pb").write_bytes(PROTO)
    assert set(xf.read(folder).hlo.collect()["module"]) == {"jit__lambda", "m"}


def test_a_text_dump_says_what_to_turn_on(dump, tmp_path):
    folder = shutil.copytree(dump, tmp_path / "dump", ignore=shutil.ignore_patterns("*.pb"))
    for source in (folder, next(folder.glob("*after_optimizations.txt"))):
        with pytest.raises(xf.FileError, match="--xla_dump_hlo_as_proto"):
            xf.read(source)


def test_a_folder_with_a_profile_gives_only_that(tmp_path):
    (tmp_path / "m.hlo_proto.pb").write_bytes(PROTO)
    (tmp_path / "a.xplane.pb").write_bytes(space(threads([event("work", 0, 1)])))
    assert rows(xf.read(tmp_path).runs, "hosts", "events") == [(["a"], 1)]


def test_a_real_dumped_train_step():
    found = xf.read(spaces.shared("traces/maxtext_fsdp4_sm90.hlo_proto.pb"))
    inputs = found.hlo.select("name", "inputs").collect().rows()
    assert rows(found.hlo_edges, "to_name", "operand_index", "from_name") == [
        (name, *each) for name, operands in inputs for each in enumerate(operands)
    ]


def test_an_edge_for_each_operand():
    edges = xf.read(PROTO).hlo_edges
    assert rows(edges, "from_name", "to_name", "operand_index") == [
        ("a", "gathered", 0),
        ("gathered", "moved", 0),
        ("moved", "square", 0),
        ("moved", "square", 1),
        ("square", "sum", 0),
        ("gathered", "sum", 1),
    ]
    assert rows(
        edges.head(1), "module", "computation", "from_opcode", "from_shape", "to_opcode", "to_shape"
    ) == [("m", "e", "parameter", "f32[2]{0}", "all-gather", "f32[4]{0}")]


def test_the_cookbook_walks_the_graph():
    section = (spaces.ROOT / "docs/sql.md").read_text(encoding="utf-8").split("## The graph")[1]
    feeds, uses = (xf.read(PROTO).sql(each.split("```")[0]) for each in section.split("```sql")[1:3])
    assert rows(feeds, "from_name", "to_name") == [("gathered", "moved")]
    assert rows(uses, "to_name", "operand_index") == [("moved", 0), ("sum", 1)]


@pytest.mark.parametrize("flag", ["--neighbours=gathered", "--neighbors=%gathered"])
def test_the_command_lists_neighbours(flag, tmp_path, capsys):
    (tmp_path / "m.hlo.pb").write_bytes(PROTO)
    assert cli.main(["hlo", str(tmp_path), flag, "--format=csv", "--columns=relation,name"]) == 0
    assert capsys.readouterr().out.split()[1:] == ["operand,a", "itself,gathered", "user,moved", "user,sum"]
    assert cli.main(["hlo", str(tmp_path), flag[:-1]]) == 2
    assert "did you mean 'gathered'" in capsys.readouterr().err


def blown_up(x, y):
    large = jnp.sort(jnp.outer(x, y))
    return (large @ large).sum(0)


def test_the_memory_of_a_compiled_function_is_what_jax_says():
    vector = jax.ShapeDtypeStruct((512,), "float32")
    for early in (lowered(), jax.jit(blown_up, donate_argnums=0).lower(vector, vector)):
        compiled = early.compile()
        said, found = compiled.memory_analysis(), xf.read(compiled)
        [peak] = found.peak_memory().to_dicts()
        assert peak["argument_bytes"] == said.argument_size_in_bytes
        assert peak["output_bytes"] == said.output_size_in_bytes - said.alias_size_in_bytes
        others = peak["argument_bytes"] + peak["output_bytes"] + peak["constant_bytes"]
        assert peak["total_bytes"] - others == said.temp_size_in_bytes
        assert peak["temporary_bytes"] > 0 and not peak["untraced_bytes"]
    assert set(found.buffers.collect()["argument"].drop_nulls()) == {"x", "y"}
    assert found.peak_memory("source_line")["source_line"][0] - blown_up.__code__.co_firstlineno in (1, 2)


def test_a_dump_and_the_compiled_function_agree(dump):
    compiled = jax.jit(lambda x: x @ x @ x).lower(MATRIX).compile()
    columns = "peak_bytes", "total_bytes", "temporary_bytes"
    assert rows(xf.read(dump).peak_memory(), *columns) == rows(xf.read(compiled).peak_memory(), *columns)
    assert xf.read(dump).peak_memory()["peak_bytes"].item() == 3 * 64 * 64 * 4


@needs_new_jax
def test_inside_a_capture_temporaries_count_as_one_block(tmp_path):
    compiled = lowered().compile()
    with jax.profiler.trace(tmp_path):
        found = xf.read(compiled)
    assert found.peak_memory()["peak_bytes"].item() >= xf.read(compiled).peak_memory()["peak_bytes"].item()
    assert found.peak_memory()["untraced_bytes"].item() == compiled.memory_analysis().temp_size_in_bytes


def test_a_filter_that_leaves_nothing_is_not_taken_for_programs():
    assert "the filter leaves no events" in xf.example("jax_cpu").filter(step=10**6).summary()
