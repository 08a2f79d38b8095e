"""Events, stat columns, laziness, Arrow and SQL."""

import gzip

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import (
    Ref,
    Unsigned,
    event,
    every_profile,
    ignore_warnings,
    op,
    plane,
    profile,
    rows,
    space,
    threads,
    tpu,
)
from xprof_frames import catalog
from xprof_frames.core import event_data
from xprof_frames.proto.xplane_pb2 import XSpace
from xprof_frames.tables.steps import step_marks


def test_core_columns():
    events = [
        event("inner", 12, 3),
        event("long outer", 10, 10, display="outer"),
        event("partly", 18, 5),
        event("total", 0, 9, count=3),
    ]
    found = profile(threads(events, timestamp_ns=1))
    assert rows(
        found.events,
        "event_id",
        "name",
        "long_name",
        "start_ps",
        "end_ps",
        "self_time_ps",
        "depth",
        "parent_event_id",
        "occurrences",
    ) == [
        (0, "inner", None, 1012, 1015, 3, 1, 1, 1),
        (1, "outer", "long outer", 1010, 1020, 7, 0, None, 1),
        (2, "partly", None, 1018, 1023, 5, 0, None, 1),
        (3, "total", None, 1000, 1009, 9, 0, None, 3),
    ]


def test_own_stats_win_over_metadata_and_the_last_over_the_first():
    meta = {"a": [1, 2], "b": Ref("shared")}
    found = profile(threads([event("e", meta=meta), event("e", meta=meta, a=[3, 4], b="own")]))
    assert rows(found.events, "a", "b") == [(2, "shared"), (4, "own")]
    assert rows(found.stats.filter(name="a"), "owner", "kind", "value") == [
        ("metadata", "int64", "1"),
        ("metadata", "int64", "2"),
        ("event", "int64", "3"),
        ("event", "int64", "4"),
    ]


@pytest.mark.parametrize(
    ("name", "stored", "dtype", "values"),
    [
        ("x", [-1, Unsigned(2)], pl.Int64, [-1, 2]),
        ("x", [1, Unsigned(2**63)], pl.UInt64, [1, 2**63]),
        ("x", [-1, Unsigned(2**63)], pl.String, ["-1", str(2**63)]),
        ("x", [2**60, 0.5], pl.Float64, [2.0**60, 0.5]),
        ("x", [2**53 + 1, 0.5], pl.String, [str(2**53 + 1), "0.5"]),
        ("x", [1, "a"], pl.String, ["1", "a"]),
        ("x", [b"\xff", b""], pl.Binary, [b"\xff", b""]),
        ("x", [b"\xff", Ref("a")], pl.String, ["ff", "a"]),
        ("program_id", [-1, Unsigned(2**64 - 1)], pl.UInt64, [2**64 - 1] * 2),
        ("fragmentation", [0, 0], pl.Float64, [0.0, 0.0]),
    ],
)
def test_stats_widen_without_loss(name, stored, dtype, values):
    events = [event("e", **{name: value}) for value in stored]
    for source in (
        space(threads(events)),
        [space(threads([each]), hostnames=[str(n)]) for n, each in enumerate(events)],
    ):
        column = xf.read(source).events.collect()[name]
        assert (column.dtype, column.to_list()) == (dtype, values)


def test_a_value_that_a_well_known_type_cannot_hold_is_reported():
    found = profile(threads([event("e", program_id="seven")]))
    assert rows(found.events, "program_id") == [(None,)]
    assert rows(found.diagnostics, "kind") == [("stat_type",)]
    assert rows(found.stats, "value") == [("seven",)]


def test_awkward_stat_names():
    names = {
        "name": "stat_name",
        "NAME": "stat_NAME",
        "stat_name": "stat_stat_name",
        "tag_a": "stat_tag_a",
        "*": "stat_*",
        "^n.*$": "stat_^n.*$",
        "from": "from",
        "throttle %": "throttle %",
    }
    found = profile(threads([event("e", **{name: number for number, name in enumerate(names)})]))
    assert rows(found.events, *names.values()) == [tuple(range(len(names)))]
    assert found.sql('select name, stat_name, "from", "throttle %" from events').rows() == [("e", 0, 6, 7)]


def test_compressed_strings():
    message = XSpace(planes=[threads([event("e", text=""), event("e", text="")])])
    for each, packed in zip(
        message.planes[0].lines[0].events, [gzip.compress(b"hello"), b"junk"], strict=True
    ):
        each.stats[0].compressed_str_value = packed
    found = xf.read(message)
    assert rows(found.events, "text") == [("hello",), (None,)]
    assert rows(found.diagnostics, "kind") == [("bad_compressed_stat",)]


def test_planes_and_lines():
    found = profile(
        plane(
            "/device:TPU:1 SparseCore 2",
            {"Sparse Core Ops": [event("e")], (-559038730, "XLA Ops"): []},
            id=5,
            cores=2,
        ),
        plane("#Chip0 Misc", {"XLA Ops": [event("e")]}),
        plane("/device:CUSTOM:x"),
    )
    assert rows(found.planes, "plane_id", "plane_kind", "device", "lines", "events", "cores") == [
        (5, "device", "TPU:1 SparseCore 2", 2, 1, 2),
        (0, "device", None, 1, 1, None),
        (0, "custom", None, 0, 0, None),
    ]
    assert rows(found.lines, "line_kind", "events") == [("ops", 1), ("derived", 0), ("other", 1)]


def test_a_query_builds_only_the_columns_and_hosts_that_it_uses(monkeypatch):
    found, built, stat = xf.example("synthetic_tpu", "synthetic_gpu"), set(), event_data.stat
    monkeypatch.setattr(
        event_data,
        "stat",
        lambda shard, name, *rest: built.add((shard.host.run, name)) or stat(shard, name, *rest),
    )
    monkeypatch.setattr(step_marks, "marks", None)
    found.sql("select sum(flops) from events where hlo_category = 'while' and run = 'synthetic_tpu'")
    assert built == {("synthetic_tpu", "flops"), ("synthetic_tpu", "hlo_category")}


@pytest.mark.parametrize("name", ["events", "ops", "stats"])
def test_pushdown_gives_what_a_plain_frame_gives(name, monkeypatch):
    monkeypatch.setattr("xprof_frames.core.lazy.BATCH_ROWS", 97)
    lazy = getattr(xf.example("synthetic_tpu", "synthetic_gpu"), name)
    whole, named = lazy.collect().lazy(), pl.col("name").str.contains("o")
    for query in [
        lambda frame: frame.filter(named).head(300),
        lambda frame: frame.head(300).filter(named),
        lambda frame: frame.slice(250, 300),
        lambda frame: frame.filter(named | (pl.col("run") == "synthetic_gpu")).select(pl.len()),
        lambda frame: frame.filter(named, run="synthetic_gpu").select("host"),
        lambda frame: frame.filter(run="none"),
        lambda frame: frame.tail(3),
    ]:
        assert query(lazy).collect().equals(query(whole).collect())


@ignore_warnings
@every_profile
def test_every_table_and_answer_has_its_declared_columns(path):
    found = xf.read(path)
    for name in catalog.IN_SQL:
        declared, frame = catalog.EVERYTHING[name].schema, spaces.table(found, name)
        assert list(frame.schema.items())[: len(declared)] == list(declared.items()), name
    assert len(found.summary().splitlines()) <= 24


@ignore_warnings
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 25))]
)
@pytest.mark.slow
def test_everything_runs_on_generated_spaces(seed):
    found = xf.read(spaces.random_space(seed))
    for each in (
        found,
        found.filter(pl.col("event_id") % 3 == 0),
        found.filter(pl.lit(False)),
        found.aggregate(),
    ):
        for name in catalog.IN_SQL:
            assert spaces.table(each, name).columns[0] == "run"
        assert each.summary()
        assert each.op_metrics_db(complete=True).total_time_ps >= each.op_metrics_db().total_op_time_ps


def test_a_profile_with_no_hosts_gives_empty_tables():
    nothing = xf.example().filter(host="nobody")
    assert [spaces.table(nothing, name).height for name in catalog.IN_SQL] == [0] * len(catalog.IN_SQL)


def test_arrow_has_dictionaries():
    found = xf.example()
    table = found.to_arrow("events")
    assert pa.types.is_dictionary(table.schema.field("long_name").type)
    assert table.to_pylist() == found.events.collect().to_dicts()


def test_sql():
    found = xf.example("synthetic_tpu", "jax_cpu")
    assert found.sql("select run, count(*) from steps group by run order by run").rows() == [
        ("jax_cpu", 12),
        ("synthetic_tpu", 32),
    ]
    assert isinstance(found.sql("select * from ops", lazy=True), pl.LazyFrame)
    mine = pd.DataFrame({"run": ["jax_cpu"], "owner": ["me"]})
    assert found.sql("select owner from runs join mine using (run)", mine=mine).item() == "me"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select self_time from ops", "unknown column 'self_time'; did you mean 'self_time_ps'"),
        ("select name from ops where categry = 'x'", "did you mean 'category'"),
        ("select o.nme from ops o", "did you mean 'name'"),
        ("select * from opz", "unknown table 'opz'; did you mean 'ops'"),
        ("selec 1", "parser error"),
    ],
)
def test_sql_errors(query, message):
    with pytest.raises(xf.UsageError, match=message):
        xf.example().sql(query)


def test_a_profile_shows_itself():
    with pytest.warns(xf.XprofFramesWarning):
        found = xf.read(space(threads([event("e")]), errors=["<b>\x1b[2J"]), as_run="<i>")
    assert "Warning: host: the capture reported: <b>\\x1b[2J" in repr(found)
    assert "<b>" not in found._repr_html_()
    assert {"events", "op_metrics", "sql"} <= set(dir(found))


def test_plane_kinds_are_those_of_xla():
    kinds = {
        "host": ["/host:CPU", "Host CPUs", "Syscalls", "/host:python-tracer", "/host:CUPTI"],
        "device": ["/device:GPU:0", "#Chip0 Misc", "/device:NEW:0"],
        "custom": ["/device:CUSTOM:Megascale Trace", "/custom:old"],
        "other": ["Task Environment"],
    }
    found = profile(*(plane(name, {"line": [event("a", 0, 5)]}) for each in kinds.values() for name in each))
    assert rows(found.planes, "plane_kind", "plane") == [
        (kind, name) for kind in kinds for name in kinds[kind]
    ]
    assert found.idle()["device"].to_list() == ["GPU:0"]


def test_a_sparsecore_may_have_a_word_before_its_number():
    lines = {"Sparse Core Modules": [event("m(1)", 0, 9)], "Sparse Core Ops": [op("b", 1, 2)]}
    found = profile(tpu(op("a", 0, 5)), plane("/device:TPU:0 SparseCore Tile 3", lines))
    assert rows(found.ops, "name", "core_type") == [("a", "TENSOR_CORE"), ("b", "SPARSE_CORE")]
    assert rows(found.offloads(), "chip", "core") == [("TPU:0", 3)]


@pytest.mark.parametrize(
    ("name", "scope"),
    [
        ("jit(f)/(mlp/dot_general:attention/dot_general:attention/dot_general)", "jit(f)"),
        ("jit(f)/block/(transpose(jvp(a))/dot_general:jvp(b)/reduce_sum[axes=(0,)])", "jit(f)/block"),
        ("jit(f)/(a/mul;jit(f)/b/mul:c/mul);jit(f)/d/mul", "jit(f)"),
        ("(mlp/dot_general:attention/dot_general)", None),
        ("jit(f)/(odd)/jit(g)/mul", "jit(f)/(odd)/jit(g)"),
    ],
)
def test_combined_collectives_have_the_scope_that_they_share(name, scope):
    found = profile(tpu(op("all-reduce.1", 0, 5, meta={"tf_op": f"{name}:"})))
    assert rows(found.ops, "framework_op", "scope") == [(name, scope)]
