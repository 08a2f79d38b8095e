"""An execution is not a kernel, and a graph is not an op."""

from collections import Counter

import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, gpu, lookup, profile, programs, real, rows, space
from tests.xprof.test_against_xprof import GPU_ESTIMATES
from tools.synthetic_gpu import GEMM_ROWS, Job

US = 10**6
EVIDENCE = {
    "launch order": {},
    "time alone": {"correlation_ids": False},
    "scope ranges": {"scope_ranges": True},
    "host calls": {"host_calls": True},
}
every_job = pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job(graphs=graphs, **options), id=f"{name}{', graphs' * graphs}")
        for name, options in EVIDENCE.items()
        for graphs in (False, True)
    ],
)


def launched(*kernels, **stats):
    """Kernels of program 1, given as `op:kernel`, one after the other."""
    return [
        event(each.split(":")[1], 10 * n, 5, hlo_op=each.split(":")[0], program_id=1, **stats)
        for n, each in enumerate(kernels)
    ]


def ids(found):
    return [each for (each,) in rows(found.ops, "execution_id")]


@every_job
def test_kernels_get_their_instruction_and_execution(job):
    found, planted = (
        xf.read(job.profile()),
        sorted(job.kernels(), key=lambda each: (each.stream, each.start_ps)),
    )
    firsts = {}
    expected = [(each.instruction, firsts.setdefault(each.execution, n)) for n, each in enumerate(planted)]
    assert rows(found.ops, "name", "execution_id") == expected
    assert found.module_runs.collect().height == job.steps


@pytest.mark.parametrize("graphs", [False, True])
def test_calls_and_costs_count_executions(graphs):
    found = xf.read(Job(steps=2, trips=3, graphs=graphs).profile())
    calls = {
        name: rest for name, *rest in rows(found.calls(kind="op", pattern=""), "name", "count", "median_ps")
    }
    assert [calls[name] for name in ("attention.1", "gemm.2", "copies.1", "ragged.1", "solve.1")] == [
        [2, 100 * US],
        [2, 44 * US],
        [2, 12 * US],
        [2, 30 * US],
        [6, 10 * US],
    ]
    assert lookup(xf.diff(found, found, per="call"), "name", "base_time_ps")["attention.1"] == 100 * US
    assert rows(found.calls("^fill$"), "name", "count") == [("fill", 2 * (2 + 3 * 2))]
    metrics = found.op_metrics()
    for name, times in {"gemm.1": 2, "gemm.2": 2, "gemm.3": 6}.items():
        assert lookup(metrics, "name", "flops")[name] == times * 2 * GEMM_ROWS[name] * 64 * 64
    assert rows(metrics.filter(name="copies.1"), "occurrences", "bytes_accessed") == [
        (8, 2 * 2 * 64 * 64 * 4)
    ]
    assert rows(found.ops.filter(name="solve.1").head(3), "flops") == [(0,), (64 * 64,), (0,)]


def test_an_aggregated_profile_keeps_its_costs():
    found = xf.read(Job().profile())
    assert lookup(found.aggregate().op_metrics(), "name", "flops")["solve.1"] == 9 * 64 * 64


def test_ids_count_within_each_host_and_outlast_filters_and_stores(tmp_path):
    hosts = [Job(graphs=True).profile(name) for name in "ab"]
    both, alone = xf.read(hosts, as_run="r"), xf.read(hosts[1])
    assert ids(both) == ids(alone) * 2
    assert rows(alone.filter(kernel="solve").ops, "execution_id") == rows(
        alone.ops.filter(kernel="solve"), "execution_id"
    )
    xf.convert(hosts, tmp_path, as_run="r")
    spaces.assert_same(xf.scan(tmp_path), both, ["ops", "calls", "op_metrics"])


@pytest.mark.parametrize("name", ["synthetic_tpu", "synthetic_gpu", "jax_cpu", "tensorflow_cpu"])
def test_an_op_of_one_event_has_that_id(name):
    assert xf.example(name).sql("select count(*) from ops where execution_id != event_id").item() == 0


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        ("k k k", [0, 1, 2]),
        ("fill fill k fill fill k", [0, 0, 0, 3, 3, 3]),
        ("wait k wait wait k wait", [0, 0, 0, 3, 3, 3]),
        ("fill a fill b fill a fill b", [0, 0, 0, 0, 4, 4, 4, 4]),
        ("fill k fill fill k", [0, 0, 2, 2, 2]),
    ],
)
def test_without_a_program_an_op_runs_again_when_its_kernels_repeat(kernels, expected):
    assert ids(profile(gpu(launched(*(f"op:{each}" for each in kernels.split()))))) == expected


def test_scope_ranges_decide():
    kernels = [
        event(name, 10 * n, 5, hlo_op="op", scope_range_id=scope)
        for n, (name, scope) in enumerate([("k", 1), ("k", 1), ("other", 2)])
    ]
    assert ids(profile(gpu(kernels))) == [0, 0, 2]


def test_one_run_of_a_program_runs_an_op_of_its_entry_once():
    text = "HloModule m\n ENTRY e { ROOT op = f32[4] copy(f32[4] parameter(0)) }"
    kernels = [event("k", 10 * n, 5, hlo_op="op", program_id=1, run_id=n // 2) for n in range(4)]
    assert ids(profile(gpu(kernels), programs({1: text}))) == [0, 0, 2, 2]


def test_a_kernel_whose_run_is_unknown_stays_with_its_neighbours():
    runs = [{"run_id": 1}, {}, {"run_id": 1}, {"run_id": 2}]
    kernels = [event(f"k{n}", 10 * n, 5, hlo_op="op", **run) for n, run in enumerate(runs)]
    assert ids(profile(gpu(kernels))) == [0, 0, 0, 3]


def test_an_execution_on_two_streams_counts_its_overlap_once():
    streams = [
        [event(name, 100 * n + start, 20, hlo_op="op", correlation_id=2 * n + turn) for n in range(2)]
        for turn, (name, start) in enumerate([("left", 0), ("right", 10)])
    ]
    found = profile(gpu(*streams))
    assert ids(found) == [0, 1, 0, 1]
    assert rows(found.calls("op", each=True), "start_ps", "end_ps", "time_ps") == [
        (0, 30, 30),
        (100, 130, 30),
    ]


TWO_GEMMS = """HloModule m, is_scheduled=true
ENTRY e { x = f32[4,4] parameter(0)
  b = f32[4,4] custom-call(x, x), custom_call_target="__cublas$gemm"
  sum = f32[4,4] all-to-all(x), dimensions={0}
  a = f32[4,4] custom-call(x, x), custom_call_target="__cublas$lt$matmul"
  all = f32[8,4] all-gather(x), dimensions={0}
  ROOT neg = f32[4,4] negate(a) }"""


@pytest.mark.parametrize(
    ("kernels", "names"),
    [
        ("G:nvjet G:ncclDevKernel_SendRecv G:nvjet G:ncclDevKernel_AllGather G:neg", "b sum a all neg"),
        ("G:nvjet G:ncclDevKernel_Generic G:nvjet G:ncclDevKernel_Generic", "b sum a all"),
        ("b:nvjet sum:ncclDevKernel_SendRecv G:nvjet", "b sum a"),
        ("G:Memset G:nvjet G:splitKreduce sum:ncclDevKernel_SendRecv", "b b b sum"),
        ("G:nvjet", "nvjet"),
        ("G:unknown G:Memset", "unknown Memset"),
    ],
)
def test_a_kernel_is_placed_only_where_the_schedule_leaves_one_choice(kernels, names):
    found = profile(
        gpu(launched(*kernels.replace("G:", "command_buffer_1:").split())), programs({1: TWO_GEMMS})
    )
    assert [name for (name,) in rows(found.ops, "name")] == names.split()


@pytest.mark.parametrize(
    ("starts", "launches"), [((5, 105), (3, 4)), ((105, 115), (1, 3))], ids=["launched together", "held up"]
)
def test_a_collective_alone_on_its_stream_runs_once_a_round(starts, launches):
    compute = [event("neg", 100 * n, 5, hlo_op="neg", program_id=1, correlation_id=2 * n) for n in range(2)]
    collectives = [
        event(name, start + n, 1, hlo_op="all", program_id=1, correlation_id=launch)
        for start, launch in zip(starts, launches, strict=True)
        for n, name in enumerate(["wait", "gather"])
    ]
    assert ids(profile(gpu(compute, collectives), programs({1: TWO_GEMMS}))) == [0, 1, 2, 2, 4, 4]


def test_the_scope_range_of_a_graph_does_not_join_its_replays():
    kernels = launched("command_buffer:neg", "command_buffer:neg", scope_range_id=1)
    assert ids(profile(gpu(kernels), programs({1: TWO_GEMMS}))) == [0, 1]


def test_aggregated_kernels_cost_once_per_execution():
    kernels = [
        event(name, 0, time, count=count, hlo_op="neg", program_id=1)
        for name, time, count in [("fill", 6, 6), ("main", 90, 3)]
    ]
    assert rows(profile(gpu(kernels), programs({1: TWO_GEMMS})).ops, "flops") == [(0,), (3 * 16,)]


def test_fusions_that_are_alike_share_a_kernel():
    bodies = [f"body{n} {{ ROOT r{n} = f32[4] negate(f32[4] parameter(0)) }}" for n in range(3)]
    fusions = [f"fusion.{n} = f32[4] fusion(x), kind=kLoop, calls=body{n}" for n in range(3)]
    text = "\n".join(
        ["HloModule m, is_scheduled=true", *bodies, "ENTRY e { x = f32[4] parameter(0)", *fusions, "}"]
    )
    kernels = launched(*(f"command_buffer:fusion_{n}" for n in (0, 1, 0)))
    assert rows(profile(gpu(kernels), programs({1: text})).ops, "name") == [
        (f"fusion.{n}",) for n in range(3)
    ]


CALLED = """HloModule m
graph { p = f32[4] parameter(0)
  ROOT neg.1 = f32[4] negate(p), metadata={op_name="f/inner/neg"} }
ENTRY e { x = f32[4] parameter(0)
  command_buffer = f32[4] call(x), to_apply=graph
  ROOT abs.1 = f32[4] abs(command_buffer) }"""


def test_frames_know_more_than_xprofs_proto():
    kernels = launched("command_buffer:neg_1", "abs.1:abs_1", tf_op="XlaModule:", name="f/abs")
    data = space(gpu(kernels), programs({1: CALLED}))
    found = xf.read(data)
    assert rows(found.ops, "name", "scope", "flops") == [
        ("neg.1", "f/inner", 4),
        ("abs.1", "f", 4),
    ]
    theirs = oracle.op_stats(data).device_op_metrics_db
    assert oracle.differences(found.op_metrics_db(complete=False), theirs, GPU_ESTIMATES) == {}
    complete = {each.name: each.provenance for each in found.op_metrics_db(complete=True).metrics_db}
    assert (complete["neg.1"], complete["abs.1"]) == ("f/inner/neg:", "f/abs:")


def test_the_cases():
    calls = xf.read(spaces.shared("cases/op_with_helper_kernels")).calls("te_fused_attn", kind="op")
    assert rows(calls, "count", "median_ps") == [(2, 100 * US)]
    metrics = xf.read(spaces.shared("cases/gemm_in_cuda_graph")).op_metrics()
    assert rows(metrics, "name", "flops") == [("custom-call.1", 2 * 4096**3)]
    assert ids(xf.read(spaces.shared("cases/ragged_all_to_all_kernels"))) == [0, 0, 0]


def test_real_fused_attention_ran_five_times():
    calls = xf.read(real("rocm_jax_fused_attention")).calls(r"^te_fused_attn_backward_ffi\.12$", kind="op")
    assert rows(calls, "count", "median_ps") == [(5, pytest.approx(463 * US, rel=0.01))]


def test_real_kernels_keep_the_scope_of_their_event():
    found = xf.read(real("rocm_jax_attention"))
    named = (
        found.ops.filter(side="device")
        .join(found.events.select("event_id", "stat_name"), on="event_id")
        .drop_nulls("stat_name")
    )
    assert rows(named.filter(pl.col("scope").is_null()), "name") == []
    converts = rows(
        named.filter(pl.col("name").str.contains("^loop_(convert|reduce)")), "framework_op", "stat_name"
    )
    assert len(converts) == 42
    assert all(ours == recorded for ours, recorded in converts)


def test_real_ops_run_once_a_step():
    executions = (
        xf.read(spaces.shared("traces/nvidia_pax_4hosts")).ops.select("host", "name", "execution_id").unique()
    )
    assert set(Counter(rows(executions, "host", "name")).values()) == {5}


@pytest.mark.parametrize(
    ("source", "hidden"),
    [
        (("traces", "nvidia_pax_4hosts"), "^nccl"),
        (("profiles", "rocm_jax_fused_attention.xplane.pb"), "^(Cijk|gemm|loop|input|wrapped)"),
    ],
)
@pytest.mark.slow
def test_real_kernels_are_found_again_when_put_in_a_graph(source, hidden):
    found = xf.read(spaces.shared("/".join(source)))
    is_hidden = pl.col("name").str.contains(hidden) & (pl.col("plane_kind") == "device")
    graphs = found.with_stat("hlo_op", pl.when(is_hidden).then(pl.lit("command_buffer")))
    assert graphs.sql("select count(*) from events where hlo_op = 'command_buffer'").item() >= 80
    # The events of a wrapped collective name the instruction inside its start.
    name = pl.col("name").str.replace("^reduce-scatter.*", "reduce-scatter")
    assert rows(graphs.ops, name, "execution_id", "flops") == rows(found.ops, name, "execution_id", "flops")
