"""Kernels of CUDA graphs, on real captures. XLA's own names, in a capture without graphs, are the truth."""

import gzip
import random

import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, gpu, h100, ignore_warnings, lookup, profile, programs, rows
from xprof_frames import cli
from xprof_frames.proto.xplane_pb2 import XSpace

pytestmark = ignore_warnings
TWINS = ["lm_base", "lm_scan", "lm_offload", "decode_run_ahead", "rnn"]
ON_GPU = pl.col("plane_kind") == "device"


def kernels(found):
    return found.ops.filter(side="device").drop_nulls("module").sort("start_ps").collect()


def kinds(found):
    return set(found.diagnostics.collect()["kind"])


def edited(path, edit):
    """The capture after `edit(space, line)`, which gets the stream with most kernels."""
    message = XSpace.FromString(gzip.decompress(next(path.glob("*.gz"), path).read_bytes()))
    device = next(each for each in message.planes if each.name == "/device:GPU:0")
    edit(message, max(device.lines, key=lambda line: len(line.events)))
    return xf.read(message.SerializeToString())


def without(stat):
    def edit(message, line):
        for plane in message.planes:
            for entry in plane.stat_metadata.values():
                entry.name = "unused" if entry.name == stat else entry.name

    return edit


@pytest.mark.parametrize("name", TWINS)
def test_a_graph_has_the_instructions_of_its_twin(name):
    ours, truth = (kernels(xf.read(h100(each))) for each in (name, f"{name}_no_graphs"))
    executions = [each.group_by("name").agg(pl.col("execution_id").n_unique()) for each in (ours, truth)]
    assert dict(executions[0].rows()) == dict(executions[1].rows())
    # Copies run on other streams in a twin, which also has more memsets.
    assert rows(ours.filter(activity="compute"), "name") == rows(truth.filter(activity="compute"), "name")


def test_a_helper_kernel_that_changes_its_stats_gets_no_cost():
    found = xf.example("h100_gpt")
    is_late_fill = ON_GPU & pl.col("name").str.starts_with("Memset") & (pl.col("step") > 100)
    changed = found.with_stat("tf_op", pl.when(is_late_fill).then(pl.lit("other")).otherwise("tf_op"))
    assert changed.op_metrics()["flops"].sum() == found.op_metrics()["flops"].sum()


@pytest.mark.slow
def test_a_long_capture_has_the_flops_of_a_short_one_in_each_step():
    long, short = (xf.read(h100(name)).op_metrics()["flops"].sum() for name in ("lm_long", "lm_base"))
    assert long / 1500 == pytest.approx(short / 10)


@pytest.mark.parametrize("name", ["lm_base_no_graphs", "lm_scan_no_graphs", "kernels"])
@pytest.mark.parametrize("graph", ["a step", "a kernel"])
@pytest.mark.slow
def test_named_kernels_are_found_again_when_their_names_are_hidden(name, graph):
    found = xf.read(h100(name))
    is_hidden = ON_GPU & pl.col("hlo_op").is_not_null()
    hidden = found.with_stat("hlo_op", pl.when(is_hidden).then(pl.lit("command_buffer")))
    if graph == "a step":
        hidden = hidden.with_stat("correlation_id", pl.when(is_hidden).then(pl.col("step") + 10**6))
    pairs = kernels(hidden).with_columns(truth=kernels(found)["name"])
    assert (
        rows(pairs.filter(~pl.col("is_unplaced"), pl.col("name") != pl.col("truth")), "name", "truth") == []
    )
    if graph == "a step":  # Copies on other streams, in a loop, can stay unclear.
        computing = pairs.filter(activity="compute")
        assert computing.filter("is_unplaced")["duration_ps"].sum() < 0.005 * computing["duration_ps"].sum()


@pytest.mark.slow
def test_next_to_no_time_lacks_an_instruction_in_any_capture():
    for path in spaces.shared("h100").glob("*/host0.xplane.pb.gz"):
        ran = kernels(xf.read(path))
        assert (
            ran.filter(pl.col("long_name").is_null())["duration_ps"].sum() < 0.005 * ran["duration_ps"].sum()
        )


@pytest.mark.parametrize("name", ["lm_counters", "nccl_fsdp_tensor_late"])
def test_node_ids_are_not_needed(name):
    expected = edited(h100(name), lambda message, line: None)
    found = edited(h100(name), without("cuda_graph_node_id"))
    assert rows(kernels(found), "name", "execution_id") == rows(kernels(expected), "name", "execution_id")


@pytest.mark.parametrize("has_node_ids", [True, False])
@pytest.mark.parametrize(("first", "last"), [(100, 2780), (7, 200), (20, 45), (270, 290)])
def test_a_trace_that_starts_inside_a_graph_gets_no_wrong_instruction(first, last, has_node_ids):
    def cut(message, line):
        del line.events[last:], line.events[:first]
        if not has_node_ids:
            without("cuda_graph_node_id")(message, line)

    found = edited(h100("lm_base"), cut)
    pairs = kernels(found).with_columns(truth=kernels(xf.example("h100_gpt"))["name"][first:last])
    assert (
        rows(pairs.filter(pl.col("name") != pl.when("is_unplaced").then("kernel").otherwise("truth")), "name")
        == []
    )
    assert kinds(found) & {"cut_graph", "unplaced_kernels"}


def test_a_graph_that_does_not_fit_keeps_its_kernels_names():
    def shuffle(message, line):
        names = [each.metadata_id for each in line.events[:278]]
        random.Random(0).shuffle(names)
        for number, each in enumerate(line.events):
            each.metadata_id = names[number % 278]

    found = edited(h100("lm_base"), shuffle)
    assert rows(kernels(found).filter(pl.col("name") != pl.col("kernel")), "name") == []
    assert "unplaced_kernels" in kinds(found)
    assert "100.0% is kernels of graphs with no known instruction" in found.summary()
    assert not kinds(xf.example("h100_gpt")) & {"cut_graph", "unplaced_kernels"}


def test_graphs_that_look_alike_are_told_apart_by_the_ops_around_them():
    layers = [
        f"""neg.{n} = f32[4] fusion(x), kind=kLoop, calls=body{n}
        sum.{n} = f32[4] all-to-all(x), dimensions={{0}}"""
        for n in range(3)
    ]
    bodies = [f"body{n} {{ ROOT r{n} = f32[4] negate(f32[4] parameter(0)) }}" for n in range(3)]
    text = "\n".join(
        ["HloModule m, is_scheduled=true", *bodies, "ENTRY e { x = f32[4] parameter(0)", *layers, "}"]
    )
    launches = [each for n in (1, 2, 0, 1) for each in (("neg_0", "command_buffer"), ("nccl", f"sum.{n}"))]
    ran = [
        event(name, 10 * n, 5, hlo_op=op, program_id=1, correlation_id=n)
        for n, (name, op) in enumerate(launches)
    ]
    assert rows(profile(gpu(ran), programs({1: text})).ops, "name")[::2] == [
        (f"neg.{n}",) for n in (1, 2, 0, 1)
    ]


def test_a_json_trace_goes_by_kernel_names():
    from_json, from_proto = xf.read(h100("lm_base_json")), xf.example("h100_gpt")
    expected = lookup(from_proto.op_metrics("kernel"), "kernel", "time_ps")
    assert lookup(from_json.op_metrics(), "name", "time_ps") == pytest.approx(expected, rel=1e-3)


def test_a_copy_in_a_graph_has_its_direction_bytes_and_source():
    found = xf.read(h100("lm_offload"))
    copies = found.copies().join(found.op_metrics(), on="name").filter(pl.col("payload_bytes") > 10**6)
    assert sorted(rows(copies, "direction", "payload_bytes", "source_line")) == [
        ("on_device", 8 * 2048 * 1024 * 2, 56),
        ("to_device", 8 * 2048 * 4096 * 2, 56),
        ("to_host", 8 * 2048 * 4096 * 2, 56),
    ]


def test_the_exported_database_holds_every_op(tmp_path):
    cli.main(["export", str(h100("lm_base")), "-o", str(tmp_path / "ops.pb")])
    db = type(oracle.op_stats(h100("lm_base")).device_op_metrics_db).FromString(
        (tmp_path / "ops.pb").read_bytes()
    )
    times = {each.name: each.self_time_ps for each in db.metrics_db}
    assert times.pop("IDLE") < 0.02 * db.total_time_ps
    assert times == lookup(xf.example("h100_gpt").op_metrics(), "name", "self_time_ps")


def test_xprof_shows_the_ops_of_a_repaired_trace(tmp_path):
    cli.main(["export", str(h100("lm_base")), "--instructions", "-o", str(tmp_path / "a.xplane.pb")])
    before, after = (
        {each.name: each.self_time_ps for each in oracle.op_stats(path).device_op_metrics_db.metrics_db}
        for path in (h100("lm_base"), tmp_path / "a.xplane.pb")
    )
    assert list(before) == ["IDLE"]
    del after["IDLE"]
    assert after == lookup(xf.example("h100_gpt").op_metrics().drop_nulls("module"), "name", "self_time_ps")


def test_the_autotuners_kernels_belong_to_the_compilation():
    found = xf.read(h100("lm_recompile"))
    assert set(found.op_metrics()["module"]) == {"jit_train_step", None}
    assert rows(found.op_metrics().filter(pl.col("module").is_null()), "name", "occurrences") == [
        ("MemcpyH2D", 12)
    ]
    on_device = found.events.filter(ON_GPU).select(pl.len()).collect().item()
    assert found.compilations()["trial_kernels"].item() == on_device - found.op_metrics()["occurrences"].sum()
    assert found.overview()["is_complete"].item()


def test_only_launches_of_the_compiler_are_trials():
    launches = {"compiler": (10, 1), "helper": (20, 2), "serving": (30, 3), "MemcpyH2D": (40, 4)}
    lines = [[event(name, start, 1, correlation_id=number)] for name, (start, number) in launches.items()]
    lines[0].insert(0, event("backend_compile_and_load", 0, 100))
    lines[2].append(event("serving", 200, 1, correlation_id=5))
    ran = [
        event(name, start + 2, 1, correlation_id=n)
        for name, (start, n) in [*launches.items(), ("serving", (200, 5))]
    ]
    found = profile(gpu(ran), spaces.threads(*lines))
    assert rows(found.ops, "name") == [("serving",), ("MemcpyH2D",), ("serving",)]
    assert rows(found.compilations(), "trial_kernels", "trial_time_ps") == [(2, 2)]
