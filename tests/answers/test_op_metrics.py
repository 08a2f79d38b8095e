"""Op metrics and the OpMetricsDb on cases that can be checked by eye."""

import polars as pl
import pytest
from google.protobuf import text_format
from xprof.protobuf import op_metrics_pb2

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import (
    Ref,
    Unsigned,
    event,
    gpu,
    lookup,
    op,
    plane,
    profile,
    programs,
    rows,
    space,
    threads,
    tpu,
)
from xprof_frames.core.names import parse_framework_ops
from xprof_frames.xprof import children, database

NS, US = 1000, 10**6


def expected(ops, idle, **totals):
    idle_row = {"name": "IDLE", "category": "IDLE", "time_ps": idle, "self_time_ps": idle}
    return op_metrics_pb2.OpMetricsDb(metrics_db=[*ops, idle_row], **totals)


def row(name, time, occurrences=1, **more):
    return {"name": name, "time_ps": time, "self_time_ps": time, "occurrences": occurrences} | more


def flops(count):
    return dict.fromkeys(["flops", "flops_v2", "model_flops", "model_flops_v2"], count)


def check(db, wanted):
    assert oracle.differences(db, wanted) == {}


def test_host_threads_are_totalled_alone():
    first = event("TfOp1:TfOp1", 100 * US, 8 * US)
    db = profile(threads([first], [first, event("TfOp2:TfOp2", 110 * US, 10 * US)])).op_metrics_db("host")
    ops = [row("TfOp1", 16 * US, 2, category="TfOp1"), row("TfOp2", 10 * US, category="TfOp2")]
    check(db, expected(ops, 2 * US, total_time_ps=28 * US, total_op_time_ps=26 * US))


def test_gpu_kernels_count_under_their_framework_op():
    shared = [
        event("kernel1", 100 * US, 8 * US, tf_op=Ref("TfOp1:TfOp1")),
        event("kernel2", 110 * US, 10 * US, tf_op=Ref("TfOp1:TfOp1")),
    ]
    db = profile(
        gpu(shared, [*shared, event("kernel3", 120 * US, 10 * US, tf_op=Ref("TfOp2:TfOp2"))])
    ).op_metrics_db()
    ops = [
        row(
            f"{name}/{kernel}",
            time * US,
            count,
            category=name,
            provenance=f"{name}:{name}",
            num_cores=1,
            source_info={"line_number": -1},
        )
        for name, kernel, time, count in [
            ("TfOp1", "kernel1", 16, 2),
            ("TfOp1", "kernel2", 20, 2),
            ("TfOp2", "kernel3", 10, 1),
        ]
    ]
    check(db, expected(ops, 0, total_time_ps=46 * US, total_op_time_ps=46 * US))


def test_an_aggregated_tensor_core_op_with_a_time_scale():
    matmul = op(
        "MatMul",
        0,
        10 * NS,
        "MatMul",
        count=2,
        meta={"tf_op": "while:MatMul", "flops": Unsigned(34)},
        **{"Time Scale Multiplier": 2.0},
    )
    db = profile(plane("/device:TPU:0", {"Framework Ops": [matmul]})).op_metrics_db()
    fields = {
        "hlo_module_id": 1,
        "num_cores": 1,
        "category": "MatMul",
        "provenance": "while:MatMul",
        "core_type": "TENSOR_CORE",
    }
    ops = [row("MatMul", 10 * NS, 2, normalized_time_ps=20 * NS, min_time_ps=10 * NS, **flops(68), **fields)]
    check(
        db,
        expected(
            ops, 0, total_time_ps=10 * NS, total_op_time_ps=10 * NS, normalized_total_op_time_ps=20 * NS
        ),
    )


def test_energy():
    found = profile(tpu(op("MatMul", 0, 10 * NS, count=1, vdd_energy_j=42.0)))
    assert found.op_metrics_db().metrics_db[0].vdd_energy_j == 42.0
    assert rows(found.op_metrics(), "vdd_energy_j") == [(42.0,)]


def sparse_core(modules, ops):
    return plane("/device:TPU:0 SparseCore 0", {"Sparse Core Modules": modules, "Sparse Core Ops": ops})


def test_a_ready_made_sparse_core_database_as_children():
    fields = {
        "hlo_module_id": 1,
        "category": "async-start",
        "min_time_ps": 10 * NS,
        "core_type": "SPARSE_CORE",
        **flops(68),
    }
    totals = {"total_time_ps": 10 * NS, "total_op_time_ps": 10 * NS}
    ready = expected(
        [row("fusion", 10 * NS, 2, normalized_time_ps=20 * NS, **fields)],
        0,
        normalized_total_op_time_ps=20 * NS,
        precision_stats={},
        **totals,
    )
    key = {"tc_offload_start_id": 0x8F30A352, "offload_core_id": 0}
    launch = tpu(op("call-start", 0, 10 * NS, "async-start", count=2, meta={"flops": 20}, **key))

    children = xf.to_op_metrics_db(xf.from_op_metrics_db(ready))
    parent = xf.to_op_metrics_db(
        profile(launch).op_metrics().with_columns(children=pl.lit(children.SerializeToString()))
    )
    assert op_metrics_pb2.OpMetricsDb.FromString(parent.metrics_db[0].children.SerializeToString()) == ready

    work = sparse_core(
        [event("Main", 0, 10 * NS, **key)],
        [op("fusion", 0, 10 * NS, "async-start", count=2, meta={"flops": 34})],
    )
    check(
        profile(launch, work).op_metrics_db().metrics_db[0].children,
        expected([row("fusion", 10 * NS, 2, **fields)], 0, **totals),
    )


def test_sparse_core_totals_per_key():
    module = event("Main", 0, 100 * NS, count=1, offload_core_id=0, tc_offload_start_id=123)
    found = profile(
        sparse_core([module], [op("Fusion", 0, 10 * NS, "XlaFusionOp", count=2, meta={"flops": 20})])
    )
    (shard,) = found._shards
    rows_of_ops = database._rows(shard, "device", False, True).filter(core_type="SPARSE_CORE")
    ((key, db),) = children.sparse_core_databases(shard, rows_of_ops).items()
    assert key == (0, "TPU:0", 0, 123)
    ops = [
        row(
            "Fusion",
            10 * NS,
            2,
            **flops(40),
            num_cores=1,
            category="XlaFusionOp",
            hlo_module_id=1,
            min_time_ps=10 * NS,
            core_type="SPARSE_CORE",
        )
    ]
    check(db, expected(ops, 90 * NS, total_time_ps=100 * NS, total_op_time_ps=10 * NS))


def test_host_events_count_under_a_tf_op_that_does_not_parse():
    db = profile(
        threads(
            [
                event("xla_op", 100 * US, 8 * US, tf_op="tf_op"),
                event("xla_op2", 110 * US, 10 * US, tf_op="tf_op2"),
            ]
        )
    ).op_metrics_db("host")
    check(
        db,
        expected(
            [row("tf_op", 8 * US), row("tf_op2", 10 * US)],
            2 * US,
            total_time_ps=20 * US,
            total_op_time_ps=18 * US,
        ),
    )


def test_input_pipeline_stages():
    stages = [
        ("ShuffleMapDataset", 100, 10, 2),
        ("MapMapDataset", 100, 8, 8),
        ("ShuffleMapDataset", 120, 10, 2),
        ("MapMapDataset", 120, 8, 8),
    ]
    events = [
        event(name, start * US, time * US, _ipl_stage_id=n, _ipl_stage_cat="preprocessing")
        for n, (name, start, time, _) in enumerate(stages, 1)
    ]
    ops = [
        row(name, time * US, self_time_ps=own * US, category="preprocessing", hlo_module_id=n)
        for n, (name, _, time, own) in enumerate(stages, 1)
    ]
    check(
        profile(threads(events)).op_metrics_db("host"),
        expected(ops, 10 * US, total_time_ps=30 * US, total_op_time_ps=20 * US),
    )


ADD = gpu([event("Add", 100, 10, hlo_op="xla::op::add.1", program_id=1)])


def test_a_fused_instruction_without_cost_analysis():
    text = """HloModule m
    body { a = f32[3,3] parameter(0)
      ROOT add.1 = f32[3,3] add(a, a) }
    ENTRY e { x = f32[3,3] parameter(0)
      ROOT fusion.1 = f32[3,3] fusion(x), kind=kCustom, calls=body }"""
    found = profile(ADD, programs({1: text}))
    add, idle = found.op_metrics_db(estimate_costs=False).metrics_db
    assert (add.name, add.occurrences, add.time_ps, add.flops, add.flops_v2) == ("add.1", 1, 10, 0, 0)
    assert (idle.name, idle.category) == ("IDLE", "IDLE")
    assert found.op_metrics_db().metrics_db[0].flops == 9


def test_source_info_from_hlo():
    text = """HloModule m
    ENTRY e { x = f32[3,3] parameter(0)
      ROOT add.1 = f32[3,3] add(x, x), metadata={op_type="Add" op_name="add" source_file="models/mnist.py" source_line=42} }"""
    add, _ = profile(ADD, programs({1: text})).op_metrics_db().metrics_db
    assert (add.name, add.occurrences, add.time_ps, add.provenance) == ("add.1", 1, 10, "add:Add")
    assert (add.source_info.file_name, add.source_info.line_number) == ("models/mnist.py", 42)


@pytest.mark.parametrize(
    ("text", "name", "kind"),
    [
        ("a/b:Add", "a/b", "Add"),
        ("a/MatMul_12:", "a/MatMul_12", "MatMul"),
        ("jit(f)/mul:mul", "jit(f)/mul", "mul"),
        ("x:transpose[p=(0, 1)]", "x", "transpose"),
        ("Iterator::Map::Batch", "Iterator::Map::Batch", "Dataset"),
        ("MEMCPYhtod 4", "MEMCPYhtod 4", "MemcpyHToD"),
        ("Executor::Run", "Executor::Run", None),
        ("jit(f):Add", "jit(f):Add", None),
        ("plain", "plain", None),
    ],
)
def test_parsing_framework_ops(text, name, kind):
    assert parse_framework_ops(pl.Series([text])).rows() == [(name, kind, kind is not None)]


def scoped(name, start, duration, path, **meta):
    return op(
        name,
        start,
        duration,
        name.split(".")[0],
        meta={"tf_op": f"{path}:", "source": f"m.py:{len(path)}", **meta},
    )


OPS = [
    scoped("while", 0, 100, "f/while"),
    scoped("dot.1", 10, 20, "f/while/body/dot", flops=1000, bytes_accessed=50),
    scoped("dot.1", 40, 40, "f/while/body/dot", flops=1000, bytes_accessed=50),
    scoped("dot.2", 100, 25, "g/dot"),
]


def test_op_metrics_by_op():
    metrics = profile(tpu(*OPS), tpu(OPS[1], number=1)).op_metrics()
    assert rows(
        metrics,
        "name",
        "occurrences",
        "num_cores",
        "time_ps",
        "self_time_ps",
        "mean_time_ps",
        "min_time_ps",
        "flops",
        "bytes_accessed",
    ) == [
        ("dot.1", 3, 2, 80, 80, 26, 20, 3000.0, 150),
        ("while", 1, 1, 100, 40, 100, 100, None, None),
        ("dot.2", 1, 1, 25, 25, 25, 25, None, None),
    ]
    assert rows(metrics.head(1), "share", "flops_per_s", "bytes_per_s") == [
        pytest.approx((80 / 145, 3000e12 / 80, 150e12 / 80))
    ]


@pytest.mark.parametrize(
    ("arguments", "key", "times"),
    [
        ({"by": "category"}, "category", {"dot": 85, "while": 40}),
        ({"by": "scope"}, "scope", {"f/while/body": 60, "f": 40, "g": 25}),
        ({"by": "scope", "depth": 1}, "scope", {"f": 100, "g": 25}),
        ({"by": "framework_op"}, "framework_op", {"f/while/body/dot": 60, "f/while": 40, "g/dot": 25}),
        ({"by": "source_line"}, "source_line", {16: 60, 7: 40, 5: 25}),
        ({"by": ["host", "device"]}, "device", {"TPU:0": 125}),
        ({"by": "module"}, "module", {"m": 125}),
        ({"by": "step"}, "step", {4: 100, None: 25}),
        ({"by": ["line", "duration_ps"]}, "duration_ps", {100: 40, 40: 40, 25: 25, 20: 20}),
    ],
)
def test_grouping(arguments, key, times):
    found = profile(tpu(*OPS, lines={"Steps": [event("4", 0, 100)], "XLA Modules": [event("m(1)", 0, 125)]}))
    assert lookup(found.op_metrics(**arguments), key, "self_time_ps") == times


@pytest.mark.parametrize("name", [name for name in xf.example().ops.collect_schema() if name != "run"])
def test_any_column_of_ops_can_group(name):
    found = xf.example()
    key = f"by_{name}" if f"by_{name}" in found.op_metrics(name).columns else name
    plain = (
        found.ops.filter(side="device").group_by("core_type", group=name).agg(pl.col("self_time_ps").sum())
    )
    assert set(
        rows(found.op_metrics(name), pl.col("core_type"), pl.col(key).alias("group"), "self_time_ps")
    ) == set(plain.collect().rows())


def test_a_rate_leaves_out_the_time_of_unknown_costs():
    assert rows(profile(tpu(*OPS)).op_metrics("category").head(1), "flops_per_s") == [
        (pytest.approx(2000e12 / 60),)
    ]


def test_runs_stay_apart_and_each_gets_its_side():
    both = xf.example("synthetic_tpu", "tensorflow_cpu")
    assert rows(both.op_metrics("side"), "run", "core_type", "share") == [
        ("synthetic_tpu", "TENSOR_CORE", 1),
        ("synthetic_tpu", "SPARSE_CORE", 1),
        ("tensorflow_cpu", "HOST", 1),
    ]
    for call in (both.op_metrics_db, lambda: xf.to_op_metrics_db(both.op_metrics())):
        with pytest.raises(xf.UsageError, match="synthetic_tpu, tensorflow_cpu"):
            call()


def test_a_database_survives_the_trip_through_a_frame():
    db = oracle.op_stats(spaces.SAMPLES[2]).device_op_metrics_db
    db = op_metrics_pb2.OpMetricsDb.FromString(db.SerializeToString())
    text_format.Merge(
        "fingerprint: 9 autotuned: true stable_op_id: 0 layout { dimensions { size: 3 } }", db.metrics_db[0]
    )
    assert (
        op_metrics_pb2.OpMetricsDb.FromString(
            xf.to_op_metrics_db(xf.from_op_metrics_db(db.SerializeToString())).SerializeToString()
        )
        == db
    )
    with pytest.raises(xf.UsageError, match="expected an OpMetricsDb"):
        xf.from_op_metrics_db(b"\xff")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time_ps": ["long", "short"]}, "does not fit"),
        ({"db_total_time_ps": [-1, -1]}, "does not fit"),
        ({"run": ["a", None]}, "holds one run"),
    ],
)
def test_a_frame_that_is_no_database_is_refused(columns, message):
    with pytest.raises(xf.UsageError, match=message):
        xf.to_op_metrics_db(pl.DataFrame({"name": ["a", "b"], **columns}))


def test_op_metrics_as_a_database():
    db = xf.to_op_metrics_db(profile(tpu(*OPS)).op_metrics(), total_time_ps=130)
    assert [(each.name, each.self_time_ps, each.flops) for each in db.metrics_db] == [
        ("dot.1", 60, 2000),
        ("while", 40, 0),
        ("dot.2", 25, 0),
        ("IDLE", 5, 0),
    ]


def test_sums_past_64_bits_never_wrap():
    host = space(tpu(op("a", 0, 2**60, meta={"flops": 2**62, "bytes_accessed": 2**62})))
    found = xf.read([host + space(hostnames=[f"host{number}"]) for number in range(9)])
    with pytest.warns(xf.XprofFramesWarning, match="pass 64 bits"):
        assert rows(found.op_metrics(), "time_ps", "bytes_accessed", "flops") == [
            (2**63 - 1, 2**63 - 1, 9 * 2.0**62)
        ]
    assert "saturated_sum" in found.diagnostics.collect()["kind"]
    db = found.op_metrics_db()
    assert (db.total_op_time_ps, db.metrics_db[0].flops, db.metrics_db[0].flops_v2) == (
        9 * 2**60,
        2**64 - 1,
        9 * 2.0**62,
    )
    with pytest.warns(xf.XprofFramesWarning, match="pass 64 bits"):
        assert rows(profile(gpu(*[[event("k", 0, 2**60)]] * 9)).op_metrics(), "time_ps") == [(2**63 - 1,)]
