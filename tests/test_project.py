"""The package's promises: its public surface, its layers, its protos, and its neighbours."""

import ast
import graphlib
import inspect
import subprocess
import sys
from collections import Counter

import pytest
from google.protobuf import descriptor_pb2
from xprof.protobuf import op_metrics_pb2 as theirs

from tests.spaces import DATA, ROOT
from tools import public_surface
from xprof_frames.proto import hlo_pb2, op_metrics_pb2, xplane_pb2

# A folder may import from its own line and from those below it. A name stands for its subfolders too, unless
# they are listed. Among the modules of one line there is still no cycle.
LAYERS = [
    "__main__ cli",
    "plot",
    "api profile catalog directory",
    "batch",
    "diagnosis",
    *(f"answers.{name}" for name in "compare replay memory communication idle timeline costs".split()),
    "store",
    "edit",
    "sql xprof",
    *(f"tables.{name}" for name in "timeline ops raw steps host".split()),
    "tables",
    "backends",
    "backends.base",
    "hlo.patterns",
    "hlo",
    "hlo.syntax",
    "core.running",
    "core",
    "files",
    "formats",
    "intervals",
    "support proto answers",
]
PACKAGE = ROOT / "xprof_frames"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports(node):
    """What a module imports when it runs, at its top or in its functions."""
    if isinstance(node, ast.ImportFrom | ast.Import):
        yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield from (name for child in ast.iter_child_nodes(node) for name in imports(child))


def within(name, known):
    """The longest of the known names that is this one, or holds it."""
    return max((each for each in known if f"{name}.".startswith(f"{each}.")), key=len, default=None)


IMPORTED = {
    module: {
        within(name.removeprefix("xprof_frames."), MODULES)
        for name in imports(tree)
        if "xprof_frames." in name
    }
    - {None, module}
    for module, tree in MODULES.items()
}


def test_the_public_surface_is_the_pinned_one():
    assert list(public_surface.surface()) == (DATA / "public_surface.txt").read_text().splitlines()


def test_each_public_name_has_a_docstring_with_an_example():
    for name, value in public_surface.public_objects():
        if (
            callable(value)
            or inspect.ismodule(value)
            or (name.startswith("Profile.") and isinstance(value, property))
        ):
            assert ">>>" in (value.__doc__ or ""), name


def test_imports_point_down_the_layers():
    levels = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    level = {module: levels[within(module, levels)] for module in MODULES}
    assert "core.shard" in IMPORTED["backends.tpu"]
    assert [(home, each) for home in MODULES for each in IMPORTED[home] if level[each] < level[home]] == []


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTED).static_order())) == len(MODULES)


def test_no_folder_has_over_20_source_files():
    assert max(Counter(path.parent for path in PACKAGE.rglob("*.py")).values()) <= 20


def test_no_answer_imports_numpy():
    """Answers are Polars queries, and reach the array kernels only through `xf.intervals`."""
    imported = {
        name for module, tree in MODULES.items() if module.startswith("answers.") for name in imports(tree)
    }
    assert "polars" in imported and "numpy" not in imported


def test_our_op_metrics_have_all_of_xprofs_fields():
    for name in ("OpMetrics", "OpMetricsDb", "PrecisionStats"):
        mine, expected = (
            {(each.name, each.number, each.type) for each in getattr(module, name).DESCRIPTOR.fields}
            for module in (op_metrics_pb2, theirs)
        )
        assert mine == expected


@pytest.mark.slow
def test_the_generated_classes_match_the_proto_files(tmp_path):
    command = [
        "-m",
        "grpc_tools.protoc",
        "-Ixprof_frames/proto=proto",
        f"-o{tmp_path}/set",
        *map(str, sorted(path.relative_to(ROOT) for path in ROOT.glob("proto/*.proto"))),
    ]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    for compiled, module in zip(
        descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file,
        (hlo_pb2, op_metrics_pb2, xplane_pb2),
        strict=True,
    ):
        generated = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        assert [line for line in str(compiled).splitlines() if "json_name" not in line] == str(
            generated
        ).splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_it_works_beside_xprof_jax_and_tensorflow(order):
    steps = [
        "import xprof_frames as xf; xf.example().op_metrics_db(); xf.example().hlo.collect()",
        "import jax; jax.numpy.ones(2).sum()",
        "from xprof.protobuf import op_metrics_pb2; from xprof.convert import raw_to_tool_data",
        "from tensorflow.tsl.profiler.protobuf import xplane_pb2",
    ]
    check = """
assert op_metrics_pb2.OpMetricsDb.FromString(xf.example().op_metrics_db().SerializeToString()).total_time_ps
assert xf.read(xplane_pb2.XSpace(planes=[{"name": "/host:CPU", "lines": [{"events": [{}]}]}])).runs["events"].item() == 1
"""
    subprocess.run([sys.executable, "-c", "\n".join([*steps[::order], check])], check=True)
