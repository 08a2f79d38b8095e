"""Peak memory in diffs, trends, findings and the summary, on programs whose sizes are plain."""

import pytest

import xprof_frames as xf
from tests.spaces import event, lookup, plane, programs, rows, space, threads
from tools.builder import hlo_proto
from xprof_frames import cli
from xprof_frames.proto.hlo_pb2 import BufferAssignmentProto, HloProto

MB = 10**6


def program(temporaries, weights=1, padding=0, is_donated=True, name="step"):
    """`temporaries` are live together, each as layer, source line and megabytes. The output is like the weights."""
    lines = [f'w = s8[{weights * MB}] parameter(0), metadata={{op_name="weights"}}', "c = s8[] constant(1)"]
    for number, (layer, line, size) in enumerate(temporaries):
        origin = f'op_name="jit(f)/{layer}/mul" source_file="model.py" source_line={line}'
        lines.append(f"t{number} = s8[{size * MB}] broadcast(c), metadata={{{origin}}}")
    lines.append(f"ROOT out = s8[{weights * MB}] negate(w)")
    proto = HloProto.FromString(hlo_proto(f"HloModule {name}\nENTRY e {{\n" + "\n".join(lines) + "\n}"))
    ids = {each.name: each.id for each in proto.hlo_module.computations[0].instructions}
    sizes = {"w": weights, "out": weights} | {
        f"t{n}": each[2] + padding for n, each in enumerate(temporaries)
    }
    assignment, keys = BufferAssignmentProto(), range(2, len(sizes))
    for key, (made_by, size) in enumerate(sizes.items()):
        assignment.logical_buffers.add(id=key, size=size * MB, defined_at={"instruction_id": ids[made_by]})

    def allocate(members, size, **traits):
        assigned = [{"logical_buffer_id": key} for key in members]
        index = len(assignment.buffer_allocations)
        assignment.buffer_allocations.add(index=index, size=size * MB, assigned=assigned, **traits)

    allocate(
        [0, 1] if is_donated else [0], weights, is_entry_computation_parameter=True, maybe_live_out=is_donated
    )
    if not is_donated:
        allocate([1], weights, maybe_live_out=True)
    allocate(keys, sum(sizes.values()) - 2 * weights)
    assignment.heap_simulator_traces.add(
        events=[{"kind": kind, "buffer_id": key} for kind in (0, 1) for key in keys]
    )
    proto.buffer_assignment = assignment.SerializeToString()
    return proto.SerializeToString()


# The edit adds 30 MB on a new line, which moves the lines, and the names, of all that follows.
BASE = program([("attention", 10, 5), ("mlp", 20, 100)])
GROWN = program([("attention", 10, 5), ("attention", 11, 30), ("mlp", 21, 100)])


def test_a_diff_finds_the_new_buffer_though_the_others_moved():
    by_line = xf.diff(BASE, GROWN, "source_line", metric="peak_bytes")
    assert lookup(by_line, "name", "change_bytes") == {
        "model.py:11": 30 * MB,
        "model.py:10": 0,
        "model.py:21": 0,
        None: 0,
    }
    assert rows(by_line, "source_line", "layer", "status")[0] == (11, "attention", "added")
    by_layer = xf.diff(BASE, GROWN, "layer", metric="peak_bytes")
    assert rows(by_layer, "name", "base_bytes", "new_bytes", "impact_share")[0] == (
        "attention",
        5 * MB,
        35 * MB,
        30 / 106,
    )
    assert rows(xf.diff(GROWN, BASE, metric="peak_bytes"), "name", "status")[-1] == ("t1", "removed")


def test_programs_are_compared_by_name():
    other = program([("init", 1, 500)], name="init")
    changes = xf.diff([BASE, other], [GROWN, other], "module", metric="peak_bytes")
    assert rows(changes, "name", "change_bytes") == [("step", 30 * MB), ("init", 0)]


@pytest.fixture
def runs(tmp_path):
    for name, proto in (("a", BASE), ("b", GROWN)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "host.xplane.pb").write_bytes(
            space(programs({1: proto}), threads([event("work", 0, 1)]))
        )
    return tmp_path


def test_the_sentence_on_a_peak_adds_up(runs, capsys):
    shifted = program([("attention", 10, 45), ("mlp", 20, 70)])
    (runs / "b/host.xplane.pb").write_bytes(space(programs({1: shifted}), threads([event("work", 0, 1)])))
    assert cli.main(["diff", str(runs / "a"), str(runs / "b"), "--metric", "peak-bytes"]) == 0
    sentence = "grew by 10.0 MB (+9.4%), in attention (40.0 MB), while other parts fell by 30.0 MB"
    assert sentence in capsys.readouterr().err


def test_the_gate(runs, capsys):
    def status(limit, *sides):
        return cli.main(
            ["diff", *(str(runs / each) for each in sides), "--metric", "peak-bytes", "--fail-above", limit]
        )

    assert status("25%", "a", "b") == 1
    assert "the peak grew by 30.0 MB (+28.3%), in attention (30.0 MB); above" in capsys.readouterr().err
    assert [status("30%", "a", "b"), status("0%", "b", "a"), status("0%", "a", "a")] == [0, 0, 0]


def test_a_trend(runs):
    found = xf.read(runs)
    assert rows(found.trend("peak_bytes"), "run", "value", "per") == [
        ("a", 106 * MB, "run"),
        ("b", 136 * MB, "run"),
    ]
    assert found.trend("peak_bytes", "layer").filter(name="attention")["relative_change"].to_list() == [
        None,
        6,
    ]
    assert found.overview()["peak_bytes"].to_list() == [106 * MB, 136 * MB]


def test_a_trend_follows_a_program_through_a_recompile(tmp_path):
    for run, name, size in (("a", "step.1", 9), ("b", "step.7", 19)):
        (tmp_path / run).mkdir()
        (tmp_path / run / "h.xplane.pb").write_bytes(
            space(programs({1: program([("mlp", 1, size)], name=name)}))
        )
    assert rows(xf.read(tmp_path).trend("peak_bytes", "module"), "name", "value", "relative_change") == [
        ("step", 10 * MB, None),
        ("step", 20 * MB, 1),
    ]


def test_a_run_without_an_assignment_is_named():
    with pytest.raises(xf.UsageError, match="'tensorflow_cpu' has no program with a buffer assignment"):
        xf.diff(BASE, xf.example("tensorflow_cpu"), metric="peak_bytes")


def on_gpu(proto, megabytes=1000):
    gpu = plane("/device:GPU:0", {"Stream #1": [event("kernel", 0, 1)]}, memory_size=megabytes * MB)
    return xf.read(space(gpu, programs({1: proto})))


@pytest.mark.parametrize(
    ("rule", "firing", "size", "quiet"),
    [
        ("memory_pressure", program([("mlp", 1, 949)]), 50, program([("mlp", 1, 880)])),
        ("padding", program([("mlp", 1, 100)], padding=20), 20, program([("mlp", 1, 100)], padding=3)),
        ("undonated", program([("mlp", 1, 100)], 40, is_donated=False), 40, program([("mlp", 1, 100)], 40)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_findings_have_bytes_at_stake(rule, firing, size, quiet):
    found = on_gpu(firing)
    ((name, at_stake, time, query),) = rows(found.findings(), "rule", "bytes_at_stake", "time_ps", "query")
    assert (name, at_stake, time) == (rule, size * MB, None)
    assert found.sql(query).height == 1
    assert on_gpu(quiet).findings().height == 0


@pytest.mark.parametrize(("allocator", "rules"), [("GPU_0_bfc", ["memory_pressure"]), ("gpu_host_bfc", [])])
def test_a_full_allocator_of_a_device(allocator, rules):
    full = event(
        "MemoryAllocation", allocator_name=allocator, bytes_allocated=95 * MB, bytes_available=5 * MB
    )
    assert xf.read(space(threads([full]))).findings()["rule"].to_list() == rules


def test_the_advice_on_full_memory_points_to_what_fills_it():
    full = event("MemoryAllocation", allocator_name="HBM", bytes_allocated=950 * MB, bytes_available=50 * MB)
    beside_arrays = xf.read(space(threads([full]), programs({1: BASE})))
    assert "other live arrays" in beside_arrays.findings()["advice"].item()
    assert "peak_memory(" in on_gpu(program([("mlp", 1, 949)])).findings()["advice"].item()


def test_donation_is_no_advice_for_an_empty_device():
    assert on_gpu(program([("mlp", 1, 100)], 40, is_donated=False), 10_000).findings().height == 0


def test_the_summary_has_a_line_on_memory():
    line = next(each for each in on_gpu(BASE).summary().splitlines() if each.startswith("Memory"))
    assert "peak 106 MB, 11% of the device; " in line and line.endswith("has 1.00 MB of arguments")
    assert "peak 106 MB; step has" in xf.read(BASE).summary()


def test_the_plot_keeps_the_peak():
    usage = xf.read(program([("mlp", line, 1) for line in range(50)])).memory_timeline()
    (points,) = xf.plot.memory(usage, points=7).to_dict()["datasets"].values()
    assert len(points) == 7 and max(each["y"] for each in points) == 51
