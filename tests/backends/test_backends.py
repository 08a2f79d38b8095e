"""A new backend takes one file, and a new answer one file and one method."""

import runpy
import shutil
import subprocess
import sys

import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import ROOT, event, op, plane, profile, rows, space, tpu
from xprof_frames.core.layout import BACKENDS


@pytest.fixture
def made_up_backend():
    before = dict(BACKENDS)
    runpy.run_path(str(ROOT / "tests/made_up_backend.py"))
    yield
    BACKENDS.clear()
    BACKENDS.update(before)


def npu(number, step_line=True):
    """Three steps of 100 ps: a loop of 60 with a matmul of 40 in it, then an all-reduce of 20."""
    starts = [0, 100, 200]
    tasks = [
        task
        for at in starts
        for task in (
            event("loop", at, 60, meta={"unit": "control"}),
            event("matmul", at + 10, 40, meta={"unit": "matrix", "multiply_adds": 500}),
            event("all-reduce.1", at + 70, 20, meta={"unit": "all-reduce"}),
        )
    ]
    lines = {"Tasks": tasks, "Programs": [event("train(7)", at, 90) for at in starts]}
    if step_line:
        lines["Iterations"] = [event(str(at // 100 + 5), at, 100) for at in starts]
    stats = {"device_type_string": "Made-up NPU", "peak_teraflops_per_second": 50.0}
    return plane(f"/device:NPU:{number}", lines, id=number, **stats)


def test_without_its_backend_a_device_is_unknown():
    assert rows(profile(npu(0)).runs, "hardware", "devices") == [("CPU", 0)]


def test_a_made_up_backend_gets_its_hardware_devices_and_steps(made_up_backend):
    found = profile(npu(0), npu(1))
    assert rows(found.runs, "hardware", "devices") == [("Made-up NPU", 2)]
    assert "Made-up NPU: 2 devices on 1 host" in found.summary()
    assert rows(found.idle(), "device", "core_type", "total_time_ps", "busy_time_ps") == [
        (device, "NPU", 290, 3 * 80) for device in ("NPU:0", "NPU:1")
    ]
    parts = ["compute_ps", "exposed_collective_ps", "exposed_copy_ps", "idle_ps"]
    assert rows(found.steps(), "device", "step", "source", *parts) == [
        (device, step, "steps_line", 60, 20, 0, 20) for device in ("NPU:0", "NPU:1") for step in (5, 6, 7)
    ]


def test_a_made_up_backend_gets_steps_from_its_programs(made_up_backend):
    found = profile(npu(0, step_line=False))
    assert rows(found.module_runs, "module", "program_id", "start_ps") == [
        ("train", 7, at) for at in (0, 100, 200)
    ]
    assert rows(found.steps(), "source", "duration_ps", "idle_ps") == [("module", 90, 10)] * 3


def test_a_made_up_backend_gets_op_metrics_and_their_proto(made_up_backend):
    found = profile(npu(0), npu(1))
    expected = {"matmul": (6, 240, 240), "loop": (6, 360, 120), "all-reduce.1": (6, 120, 120)}
    metrics = found.op_metrics()
    assert {
        name: tuple(rest) for name, *rest in rows(metrics, "name", "occurrences", "time_ps", "self_time_ps")
    } == expected
    assert rows(metrics.head(1), "name", "category", "flops", "share") == [("matmul", "matrix", 6000, 0.5)]
    assert found.roofline().filter(name="matmul")["peak_share"].item() == pytest.approx(1000 / 40 / 50)
    db = found.op_metrics_db()
    assert (db.total_time_ps, db.total_op_time_ps) == (600, 480)
    assert {
        each.name: (each.occurrences, each.time_ps, each.self_time_ps) for each in db.metrics_db
    } == expected | {"IDLE": (0, 120, 120)}


def test_a_made_up_backend_works_in_a_store_and_beside_a_tpu(made_up_backend, tmp_path):
    hosts = [space(npu(0), hostnames=["a"]), space(tpu(op("fusion", 0, 7)), hostnames=["b"])]
    xf.convert(hosts, tmp_path, as_run="mixed")
    stored = xf.scan(tmp_path)
    assert spaces.lookup(stored.op_metrics("host"), "core_type", "self_time_ps") == {
        "NPU": 240,
        "TENSOR_CORE": 7,
    }
    spaces.assert_same(stored, xf.read(hosts, as_run="mixed"), ["ops", "states", *spaces.ANSWERS])


NEW_ANSWER = """
import polars as pl

from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import PerShard
from xprof_frames.core import devices
from xprof_frames.tables.ops import ops
from xprof_frames.core.schema import Table, integer

OP_COUNTS = Table("op_counts", "device", "run", "host", "device", ops=integer("How many ops it ran."))


def _counts(shard):
    counts = ops.timed(shard).group_by("device_key").agg(ops=pl.len()).sort("device_key")
    return OP_COUNTS.conform(devices.labelled(shard, counts))


ANSWER = Answer(
    table=OP_COUNTS, plan=lambda: PerShard(_counts), shown="device ops"
)
"""
NEW_METHOD = """
    def op_counts(self):
        return self._answer("op_counts")
"""
USES = """
import xprof_frames as xf
from tools import generate_docs
from xprof_frames import cli

p = xf.read("h.xplane.pb")
assert p.op_counts().select("device", "ops").rows() == [("TPU:0", 2), ("TPU:1", 1)]
assert p.sql("select sum(ops) from op_counts").item() == 3
assert "| `ops` | Int64 | How many ops it ran. |" in generate_docs.tables_page()
assert "ops per device" in generate_docs.command_line_page()
assert "ops per device" in cli.parser.build().format_help()
assert cli.main(["op-counts", "h.xplane.pb", "--format", "csv", "--columns", "device,ops"]) == 0
"""


def test_a_new_answer_gets_its_sql_table_subcommand_and_docs(tmp_path):
    for folder in ("xprof_frames", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "xprof_frames/answers/costs/op_counts.py").write_text(NEW_ANSWER)
    for name, old, new in [
        ("directory.py", '"runs ', '"runs op_counts '),
        ("cli/subcommands.py", '"hlo": None,', '"hlo": None, "op-counts": "ops per device",'),
    ]:
        file = tmp_path / "xprof_frames" / name
        file.write_text(file.read_text().replace(old, new))
    with (tmp_path / "xprof_frames/profile.py").open("a") as file:
        file.write(NEW_METHOD)
    (tmp_path / "h.xplane.pb").write_bytes(
        space(tpu(op("a", 0, 1), op("b", 2, 1)), tpu(op("a", 0, 1), number=1))
    )
    result = subprocess.run([sys.executable, "-c", USES], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["device,ops", "TPU:0,2", "TPU:1,1"], result.stderr
