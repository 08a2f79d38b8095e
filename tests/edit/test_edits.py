"""Selections and edits. docs/editing.md has one more check for each plane utility."""

import gzip
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import (
    event,
    every_profile,
    gpu,
    ignore_warnings,
    lookup,
    op,
    plane,
    profile,
    programs,
    rows,
    synthetic,
    threads,
    tpu,
)
from tools.builder import hlo_proto
from tools.synthetic_other import gpu_profile
from tools.synthetic_tpu import Job


def written(found, folder):
    return found.write_xspace(folder / "out.xplane.pb")[0]


@pytest.mark.parametrize(
    "condition",
    [
        pl.col("device") == "TPU:1",
        pl.col("step") == 2,
        pl.col("start_ps").is_between(10**10, 2 * 10**10),
        pl.col("hlo_category") == "while",
        pl.col("duration_ps") == pl.col("duration_ps").max(),
    ],
)
def test_a_filter_keeps_what_was_measured_on_the_whole(condition):
    whole = xf.example()
    cut, events = whole.filter(condition), whole.events.filter(condition).collect()
    assert cut.events.collect().equals(events)
    assert cut.ops.collect().equals(
        whole.ops.collect().join(events, on="event_id", how="semi", maintain_order="left")
    )
    assert (
        cut.op_metrics(side="device")["self_time_ps"].sum()
        == cut.sql("select sum(self_time_ps) from ops where side = 'device'").fill_null(0).item()
    )
    assert cut.lines.collect()["events"].sum() == cut.runs["events"].item() == events.height


def test_answers_after_a_filter_equal_their_rows_before_it():
    whole = xf.example("synthetic_gpu")
    cut = whole.filter("plane = '/device:GPU:1'").filter(pl.col("step") >= 0)
    for name in ("steps", "idle", "overlap", "idle_gaps"):
        assert spaces.table(cut, name).equals(spaces.table(whole, name).filter(device="GPU:1"))
    assert cut.planes.collect()["plane"].to_list() == ["/device:GPU:1", "/host:metadata", "Task Environment"]


def test_a_written_cut_is_a_profile_of_its_own(tmp_path):
    cut = profile(tpu(op("while", 0, 100), op("secret", 10, 30))).filter(name="while")
    assert rows(cut.ops, "self_time_ps") == [(70,)]
    assert rows(xf.read(written(cut, tmp_path)).ops, "self_time_ps") == [(100,)]
    assert b"secret" not in (tmp_path / "out.xplane.pb").read_bytes()


def test_ancestors_and_descendants():
    found = profile(
        threads(
            [
                event("a", 0, 100),
                event("b", 10, 50),
                event("c", 20, 10),
                event("d", 22, 1),
                event("e", 70, 5),
            ],
            [event("f", 21, 1)],
        )
    )
    assert [rows(each(name="c").events, "name") for each in (found.ancestors, found.descendants)] == [
        [("a",), ("b",)],
        [("d",)],
    ]


def test_setting_a_stat(tmp_path):
    before = profile(threads([event("a", 0, 1, size=1), event("b", 5, 2, size=2), event("c", 9, 3)]))
    after = before.with_stat("size", pl.when(pl.col("name") != "a").then(pl.col("duration_ps") * 10))
    assert rows(xf.read(written(after, tmp_path)).stats, "value") == [("1",), ("20",), ("30",)]
    assert rows(before.events, "size") == [(1,), (2,), (None,)]
    with pytest.raises(xf.UsageError, match="a stat is a number"):
        before.with_stat("x", pl.concat_list("name"))


def test_sorting():
    lines = {
        (2, "a"): [event("late", 9, 1, n=1), event("short", 1, 1, n=2), event("long", 1, 5, n=3)],
        (1, "b"): [event("x", 0, 1, n=4)],
    }
    found = profile(plane("/host:CPU", lines, id=5), gpu([event("k", 0, 1, n=5)], number=1))
    assert rows(found.sort().events, "name", "n") == [
        ("k", 5),
        ("long", 3),
        ("short", 2),
        ("late", 1),
        ("x", 4),
    ]
    assert rows(found.sort(lines_by="id").lines, "line") == [("Stream #0",), ("b",), ("a",)]


def test_normalizing_moves_both_clocks_and_every_host(tmp_path):
    before = synthetic(Job(hosts=2, chips=1, steps=2, clock_ahead={1: 10**8}))
    after = before.normalize_timestamps(5 * 10**8)
    for found in (after, xf.read(after.write_xspace(tmp_path))):
        for name in ("events", "ops"):
            assert spaces.table(found, name)["start_ps"].equals(
                spaces.table(before, name)["start_ps"] - 5 * 10**8
            )
        assert (
            found.runs["start_time"] - before.runs["start_time"]
        ).dt.total_nanoseconds().item() == 5 * 10**5


def test_merging_planes_remaps_ids_and_offsets(tmp_path):
    first = plane("/host:CPU", {(1, "t"): [event("a", 5, 1, x=1)]}, timestamp_ns=3, kept=1, replaced=1)
    second = plane(
        "/host:other",
        {(1, "t"): [event("b", 7, 1, y=spaces.Ref("r"), meta={"m": 2})], (2, "u"): [event("a", 0, 1)]},
        timestamp_ns=1,
        replaced=2,
    )
    merged = profile(first, second).merge_planes(["/host:other"], into="/host:CPU")
    for found in (merged, xf.read(written(merged, tmp_path))):
        assert rows(found.events, "line", "name", "start_ps", "x", "y", "m") == [
            ("t", "b", 1007, None, "r", 2),
            ("t", "a", 3005, 1, None, None),
            ("u", "a", 1000, None, None, None),
        ]
        assert rows(found.planes, "plane", "kept", "replaced") == [("/host:CPU", 1, 2)]


@pytest.mark.parametrize(
    "ranks",
    [Job(hosts=2, chips=2, steps=3).profiles(), [gpu_profile(seed=seed) for seed in range(2)]],
    ids=["TPU", "GPU"],
)
def test_two_merged_ranks_open_in_xprof_with_all_devices(ranks, tmp_path):
    apart = xf.read(ranks)
    path = written(xf.merge(apart), tmp_path)
    assert (
        oracle.differences(
            oracle.op_stats(path).device_op_metrics_db,
            oracle.op_stats(*ranks).device_op_metrics_db,
            ["compute_32bit_ps"],
        )
        == {}
    )
    shown = {each["args"]["name"] for each in oracle.trace_events(path) if each.get("name") == "process_name"}
    assert all(any(name.endswith(f"PU:{number}") for name in shown) for number in range(4))
    assert xf.read(path).flows.collect()["delay_ps"].sort().equals(apart.flows.collect()["delay_ps"].sort())


def test_a_program_is_added_once_per_id():
    texts = [f"HloModule {name}\nENTRY e {{ ROOT p = f32[] parameter(0) }}" for name in ("first", "second")]
    found = (
        profile(gpu([event("k")]))
        .with_hlo(hlo_proto(texts[0]), program_id=2**63 + 1)
        .with_hlo(hlo_proto(texts[1]), program_id=2**63 + 1)
    )
    assert rows(found.stats, "plane", "owner_name", "name") == [
        ("/host:metadata", f"first({2**63 + 1})", "Hlo Proto")
    ]


def test_programs_are_added_from_the_files_that_read_takes(tmp_path):
    def program(name):
        return hlo_proto(f"HloModule {name}\nENTRY e {{ ROOT p = f32[] parameter(0) }}")

    (tmp_path / "f(12).hlo_proto.pb.gz").write_bytes(gzip.compress(program("packed")))
    (tmp_path / "module_0001.m.before_optimizations.hlo.pb").write_bytes(program("early"))
    (tmp_path / "module_0001.m.cpu_after_optimizations.hlo.pb").write_bytes(program("late"))
    added = profile(gpu([event("k")])).with_hlo(tmp_path).hlo.collect()
    assert sorted(added["module"]) == ["late", "packed"]
    assert rows(added.filter(module="packed"), "program_id") == [(12,)]


@pytest.mark.parametrize("choices", [pl.Series([1, 3]), np.array([1, 3]), {1: 0, 3: 0}.keys()])
def test_any_collection_means_any_of_its_values(choices):
    found = xf.from_events(pl.DataFrame({"name": ["a", "b", "c"], "start_ps": 0, "duration_ps": [1, 2, 3]}))
    assert sorted(rows(found.filter(duration_ps=choices).events, "name")) == [("a",), ("c",)]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p: p.filter(step=[1, "a"]), "values of one type"),
        (lambda p: p.with_stat("x", 1), "must be a Polars expression"),
        (lambda p: p.with_stat(1, pl.lit(1)), "name must be text"),
        (lambda p: p.with_hlo(7), "must be a path, bytes or an HLO message"),
        (lambda p: p.anonymize({"/home": None}), "prefix must be text"),
        (lambda p: p.normalize_timestamps(1_700_000_000 * 10**12), "counts from the run's start"),
        (lambda p: xf.Limits(stat_columns="9"), "stat_columns must be a number"),
    ],
)
def test_a_wrong_argument_says_what_it_must_be(edit, message):
    with pytest.raises(xf.UsageError, match=message):
        edit(profile(gpu([event("k")])))


def test_flows_as_a_table_and_as_arrows_in_xprof(tmp_path):
    calls = [
        event("launch", 10**6, 10**6, correlation_id=spaces.Unsigned(4)),
        event("send", 3 * 10**6, 10**6, _p=9, _pt=1),
    ]
    found = profile(
        threads(calls, [event("receive", 5 * 10**6, 10**6, _c=9, _ct=1), event("other type", _c=9, _ct=2)]),
        gpu([event("k", 0, 10**6, correlation_id=spaces.Unsigned(4))]),
    )
    assert rows(found.flows, "kind", "from_name", "to_name", "delay_ps") == [
        ("context", "send", "receive", 2 * 10**6),
        ("launch", "launch", "k", -(10**6)),
    ]
    flows = lookup(xf.read(written(found.with_flows(), tmp_path)).events.drop_nulls("flow"), "name", "flow")
    # The two lowest bits are the direction: 2 is out, and 1 is in.
    assert [
        (flows[cause] & 3, flows[effect] & 3, flows[cause] >> 2 == flows[effect] >> 2)
        for cause, effect in [("launch", "k"), ("send", "receive")]
    ] == [(2, 1, True)] * 2
    assert flows["launch"] >> 2 != flows["send"] >> 2


def test_fingerprints():
    def chip(number, *modules):
        return tpu(
            op("a", 0, 1),
            number=number,
            lines={"XLA Modules": [event(name) for name in modules]} if modules else None,
        )

    same, reordered, other, none = profile(
        chip(0, "a", "b"), chip(1, "b", "a", "a"), chip(2, "a"), chip(3)
    ).planes.collect()["fingerprint"]
    assert same == reordered != other != none == 0
    code = "import xprof_frames as xf; print(xf.example().planes.collect()['fingerprint'][0])"
    assert (
        int(subprocess.check_output([sys.executable, "-c", code]))
        == xf.example().planes.collect()["fingerprint"][0]
    )


@ignore_warnings
@every_profile
def test_an_aggregated_plane_gives_the_same_op_times(path, tmp_path):
    full = xf.read(path)
    columns = ["name", "occurrences", "time_ps", "self_time_ps", "min_time_ps", "flops", "bytes_accessed"]
    assert rows(xf.read(written(full.aggregate(), tmp_path)).op_metrics(), *columns) == rows(
        full.op_metrics(), *columns
    )


def test_an_aggregated_plane_has_one_event_per_op_and_step():
    full = xf.example()
    found = full.aggregate()
    assert rows(found.lines.filter(device="TPU:0"), "line", "events") == [("Steps", 8), ("XLA Ops", 8 * 27)]
    assert rows(found.op_metrics("step"), "step", "self_time_ps") == rows(
        full.op_metrics("step"), "step", "self_time_ps"
    )
    assert found.idle()["busy_time_ps"].equals(full.idle()["busy_time_ps"])


def test_a_profile_from_its_own_events():
    found = xf.example("synthetic_tpu", "tensorflow_cpu")
    again = xf.from_events(found.events)
    spaces.assert_same(found, again, ["events", "steps", "offloads"])
    assert rows(again.op_metrics(), "name", "self_time_ps", "flops") == rows(
        found.op_metrics(), "name", "self_time_ps", "flops"
    )


def test_a_frame_that_is_not_one_of_events():
    with pytest.raises(
        xf.UsageError,
        match="duration_ps is missing; name is Int64 and must be text; start_ps is Float64 and must be an integer",
    ):
        xf.from_events(pl.DataFrame({"name": [1], "start_ps": [1.5]}))


def test_a_frame_with_odd_names_or_huge_times():
    frame = pl.DataFrame({"name": ["e"], "start_ps": 0, "duration_ps": 1, "^a$": 7})
    assert rows(xf.from_events(frame).stats, "name", "value") == [("^a$", "7")]
    with pytest.raises(xf.UsageError, match="start_ps has values past Int64"):
        xf.from_events(frame.with_columns(start_ps=pl.lit(2**63, pl.UInt64)))


def test_filters_take_the_columns_of_ops_and_lists():
    found = xf.example("synthetic_tpu", "jax_cpu")
    for condition in (pl.col("scope").str.contains("layer1|block2"), pl.col("core_type") == "SPARSE_CORE"):
        expected = found.ops.filter(condition, step=2).collect()
        assert expected.height and found.filter(step=2).filter(condition).ops.collect().equals(expected)
    assert found.filter(device=["TPU:0", "TPU:2"]).runs["devices"].sum() == 2
    with pytest.raises(xf.UsageError, match="did you mean 'category'"):
        found.filter(catgory="x")


def test_an_aggregated_profile_keeps_its_steps_and_invents_no_idle_time():
    full = xf.example()
    found, columns = full.aggregate(), ["device", "step", "duration_ps", "ops", "source"]
    assert rows(found.steps(), *columns) == rows(full.steps(), *columns)
    assert found.filter(device="TPU:0").steps().height == 8
    assert found.trend().equals(full.trend())
    assert found.idle().filter(core_type="SPARSE_CORE")["idle_share"].to_list() == [None] * 4
    assert not xf.diff(found, found)["change_ps"].abs().sum()


def test_merging_keeps_different_programs_with_one_id_apart():
    def ranked(size):
        text = f"HloModule m\nENTRY e {{ p = f32[{size}] parameter(0)\nROOT n = f32[{size}] negate(p) }}"
        return profile(
            gpu([event("k", 0, size, hlo_op="n", hlo_module="m", program_id=1)]), programs({1: text})
        )

    merged = xf.merge([ranked(4), ranked(9), ranked(9), ranked(4)])
    assert rows(merged.op_metrics(), "program_id", "occurrences", "flops") == [(2, 2, 18), (1, 2, 8)]
    other = synthetic(Job(layers=3, steps=2))
    merged = xf.merge([xf.example(), other])
    assert merged.calls("train_step", kind="module")["count"].to_list() == [32, 8]
    assert sorted(merged.op_metrics()["time_ps"]) == sorted(
        [*xf.example().op_metrics()["time_ps"], *other.op_metrics()["time_ps"]]
    )


def test_merging_numbers_cpus_on_and_takes_paths():
    (busy,) = xf.example("jax_cpu").idle()["busy_time_ps"]
    merged = xf.merge([xf.example("jax_cpu"), spaces.SAMPLES[0]])
    assert rows(merged.idle(), "device", "busy_time_ps") == [("CPU:0", busy), ("CPU:1", busy)]
    assert xf.merge(spaces.SAMPLES[2:4]).runs["devices"].item() == 8
