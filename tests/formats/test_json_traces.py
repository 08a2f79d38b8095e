import gzip
import json

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from xprof_frames.formats import json_events, json_trace

OPS = ["device", "module", "name", "start_ps", "duration_ps", "self_time_ps", "step"]


def event(tid, ts, dur, name, pid=3, **args):
    return {"ph": "X", "pid": pid, "tid": tid, "ts": ts, "dur": dur, "name": name} | (
        {"args": args} if args else {}
    )


def label(pid, name, tid=None):
    if tid is None:
        return {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
    return {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}


ALL_REDUCE = "%psum.1 = f32[8]{0} all-reduce(f32[8]{0} %x), replica_groups={{0,1}}"
EVENTS = [
    label(3, "/device:TPU:0"),
    label(3, "XLA Modules", 2),
    label(3, "XLA Ops", 3),
    label(701, "/host:CPU"),
    label(701, "python", 2**32 - 5),
    event(
        2**32 - 5,
        0.5,
        1e-06,
        'é},{"ph":',
        701,
        code="007",
        size="4096",
        ratio="0.5",
        raw="<opaque bytes>",
        no=None,
    ),
    event(3, 10.000001, 2.5, "fusion", hlo_category="loop fusion", model_flops="64", bytes_accessed="8"),
    event(2, 10, 10, "jit_a(7)"),
    event(3, 13, 4, "psum.1", hlo_category="all-reduce", long_name=ALL_REDUCE),
    event(2, 30, 5, f"jit_b({2**64 - 1})"),
    event(3, 31, 3, "fusion", hlo_category="loop fusion", model_flops="32", bytes_accessed="8"),
    {},
]


def text(events=EVENTS, **options):
    document = {"displayTimeUnit": "ns", "traceEvents": events}
    return json.dumps(document, **({"separators": (",", ":")} | options)).encode()


def put(path, data=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = text() if data is None else data
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def device_ops(source):
    return xf.read(source).ops.filter(side="device").select(OPS).sort(OPS).collect()


def kinds(profile):
    return set(profile.diagnostics.collect()["kind"])


def test_tpu_ops_get_their_program_and_their_facts():
    p = xf.read(text())
    columns = ["module", "program_id", "name", "category", "start_ps", "duration_ps", "model_flops"]
    assert p.ops.filter(side="device").sort("start_ps").select(columns).collect().rows() == [
        ("jit_a", 7, "fusion", "loop fusion", 10_000_001, 2_500_000, 64),
        ("jit_a", 7, "psum.1", "all-reduce", 13_000_000, 4_000_000, None),
        ("jit_b", 2**64 - 1, "fusion", "loop fusion", 31_000_000, 3_000_000, 32),
    ]
    assert p.transfers.select("payload_bytes", "group_size").collect().rows() == [(32, 2)]
    assert {each.name for each in p.op_metrics_db().metrics_db} == {"IDLE", "psum.1", "fusion"}
    assert "json_trace" in kinds(p)
    assert p.utilization(peak_flops_per_s=1e9).select("hfu", pl.col("mfu") > 0).rows() == [(None, True)]


def test_args_become_numbers_only_without_loss():
    events = xf.read(text()).events.filter(plane="/host:CPU").collect()
    found = events.select("name", "line_id", "duration_ps", "code", "size", "ratio").rows()
    assert found == [('é},{"ph":', 2**32 - 5, 0, "007", 4096, 0.5)]
    assert "raw" not in events.columns


def test_an_arg_may_change_its_type_between_pieces(monkeypatch):
    monkeypatch.setattr(json_events, "PIECE_BYTES", 2)
    values = [("1", "-1"), ("x", str(2**64 - 1)), (3, "5"), ([1], "6")]
    events = [event(1, at, 1, "a", mixed=mixed, run_id=run) for at, (mixed, run) in enumerate(values)]
    found = xf.read(text([label(3, "/host:CPU"), *events])).events.collect()
    assert found["mixed"].to_list() == ["1", "x", "3", "[1]"]
    assert found["run_id"].to_list() == [2**64 - 1, 2**64 - 1, 5, 6]


def test_an_arg_may_be_named_like_a_pattern():
    data = text([label(3, "/host:CPU"), event(1, 1, 1, "a", **{"*": "1", "^a$": "b"})])
    assert xf.read(data).events.select("stat_*", "stat_^a$").collect().rows() == [(1, "b")]


def test_an_arg_that_first_comes_late_is_kept(monkeypatch):
    monkeypatch.setattr(json_events, "PIECE_BYTES", 2)
    events = [event(1, at, 1, "a", usual='{"a":1}') for at in range(20)]
    events[-2]["args"]["late"] = "x"
    found = xf.read(text([label(3, "/host:CPU"), *events])).events.collect()
    assert found["late"].to_list() == [None] * 18 + ["x", None]
    assert set(found["usual"]) == {'{"a":1}'}


SPELLINGS = {
    "gzip": gzip.compress(text()),
    "spaces": text(separators=(", ", ": ")),
    "pretty": b"\n" + text(indent=2, sort_keys=True).replace(b"\n", b"\r\n") + b"\n",
    "bom": text(ensure_ascii=False).decode().encode("utf-8-sig"),
    "utf-16": text(ensure_ascii=False).decode().encode("utf-16"),
    "bare list": json.dumps(EVENTS).encode(),
    "name first": text([dict(reversed(each.items())) for each in EVENTS]),
    "keys after": json.dumps({"traceEvents": EVENTS, "metadata": {"a": [1]}}).encode(),
}


@pytest.mark.parametrize("piece_bytes", [2, 1 << 20])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_same_events(spelling, piece_bytes, monkeypatch):
    expected = xf.read(text()).events.collect()
    monkeypatch.setattr(json_events, "PIECE_BYTES", piece_bytes)
    assert xf.read(SPELLINGS[spelling]).events.collect().equals(expected)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (text()[:-40], "cut off .*salvage"),
        (text()[:60], "cut off"),
        (text()[:9], "cut off"),
        (text().replace(b'"tid":2,', b'"tid":2,,'), "malformed JSON between bytes"),
        (b'{"loss": [1, 2]}', "no trace"),
        (b'{"traceEvents": [1]}', "no trace"),
        (b"[1, 2]", "no trace"),
        (b"{}", "no trace"),
        (b'[{"loss": 1}]', "no trace"),
        (text([]), "no trace events"),
        (text([{}]), "no trace events"),
        (text([label(1, "python"), event("stream 7", 1, 1, "aten::mm", pid="CPU")]), "another profiler"),
        (text([label(1, "/device:GPU:0/stream:all Compute"), event(0, 1, 1, "MatMul")]), "another profiler"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_names_its_cause(data, cause, tmp_path):
    with pytest.raises(xf.FileError, match=f"a.trace.json: .*{cause}"):
        xf.read(put(tmp_path / "a.trace.json", data))


def test_a_cut_off_trace_can_be_salvaged():
    with pytest.warns(xf.XprofFramesWarning, match="cut off"):
        p = xf.read(text()[:-40], on_error="salvage")
    assert p.ops.filter(side="device").collect()["name"].to_list() == ["fusion", "psum.1"]


def test_what_is_left_out_gives_a_warning(monkeypatch):
    with pytest.warns(xf.XprofFramesWarning, match="not complete events"):
        xf.read(text([*EVENTS, {"ph": "B", "pid": 3, "tid": 3, "ts": 1, "name": "a"}]))
    assert "event_cap" not in kinds(xf.read(text()))
    monkeypatch.setattr(json_trace, "EVENT_CAPS", (600, 6))
    with pytest.warns(xf.XprofFramesWarning, match="has 6 events.*cuts"):
        assert "event_cap" in kinds(xf.read(text()))


@pytest.mark.parametrize("piece_bytes", [2, 1 << 20])
@pytest.mark.parametrize(
    "bad", [{"ts": "nan"}, {"dur": "nan"}, {"dur": "long"}, {"tid": "main"}, {"pid": 2**64 - 1}], ids=str
)
def test_an_event_with_a_bad_number_is_left_out(bad, piece_bytes, monkeypatch):
    monkeypatch.setattr(json_events, "PIECE_BYTES", piece_bytes)
    events = [event(1, 1, 1, "a"), event(1, 3, 1, "bad") | bad, event(1, 5, None, "no duration")]
    with pytest.warns(xf.XprofFramesWarning, match="not complete events"):
        found = xf.read(text([label(3, "/host:CPU"), *events])).events.collect()
    assert found.select("name", "duration_ps").rows() == [("a", 10**6), ("no duration", 0)]


def hosts(profile):
    return profile.events.group_by("host").len().sort("host").collect().rows()


@spaces.ignore_warnings
def test_a_capture_counts_once(tmp_path):
    for name in ("a.trace.json.gz", "a.trace.json", "perfetto_trace.json.gz", "._a.trace.json.gz"):
        put(tmp_path / "run" / name, text(indent=1) if "perfetto" in name else None)
    for source in (tmp_path, tmp_path / "*", tmp_path / "run/*.gz"):
        assert hosts(xf.read(source)) == [("a", 6)]
    assert hosts(xf.read(tmp_path / "run/perfetto_trace.json.gz")) == [("perfetto_trace", 6)]
    xspace = put(tmp_path / "run/a.xplane.pb", spaces.SAMPLES[0].read_bytes())
    for source in (tmp_path, tmp_path / "*", [tmp_path / "run/a.trace.json.gz", xspace]):
        assert hosts(xf.read(source)) == hosts(xf.read(xspace))
    put(tmp_path / "other/b.trace.json.gz")
    put(tmp_path / "run/c.trace.json.gz", text(indent=2))
    assert sorted(host for host, _ in hosts(xf.read(tmp_path))) == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["a.trace.json.gz", "perfetto_trace.json.gz"])
def test_a_store_keeps_the_xspace_of_a_capture(name, tmp_path):
    logs, store = put(tmp_path / "logs" / name).parent, tmp_path / "store"
    xf.convert(logs, store)
    assert xf.scan(store).op_metrics().equals(xf.read(logs).op_metrics())
    xspace = put(logs / "a.xplane.pb", spaces.SAMPLES[0].read_bytes())
    ((_, count),) = hosts(xf.read(xspace))
    assert xf.convert(logs, store)["status"].to_list() == ["replaced"]
    xspace.unlink()
    assert xf.convert(logs, store)["status"].to_list() == ["duplicate"]
    with pytest.warns(xf.XprofFramesWarning, match="json.gz is a copy of this capture"):
        assert [each for _, each in hosts(xf.scan(store))] == [count]


def test_an_empty_capture_points_to_its_json(tmp_path):
    put(tmp_path / "a.xplane.pb", b"")
    with pytest.raises(xf.FileError, match=r"riegeli$"):
        xf.read(tmp_path)
    put(tmp_path / "a.trace.json.gz")
    with pytest.raises(xf.FileError, match=r"0 bytes.*a\.trace\.json\.gz beside it"):
        xf.read(tmp_path)


def test_writing_keeps_the_ops(tmp_path):
    xf.read(text()).write_xspace(tmp_path)
    assert device_ops(tmp_path).equals(device_ops(text()))


@pytest.mark.parametrize(("period", "source"), [(100, "annotation"), (8, "module")])
def test_steps_follow_the_programs_where_the_host_runs_ahead(period, source):
    events = [label(3, "/host:CPU")]
    for step in range(6):
        events.append(event(1, step * period, period, "train", step_num=str(step)))
        events += [
            event(2, step * 100 + at, 40, name, hlo_op=name, hlo_module="jit_a", run_id=str(step))
            for at, name in ((5, "dot"), (50, "tanh"))
        ]
    steps = xf.read(text(events)).steps()
    assert steps.select("source", "ops").rows() == [(source, 2)] * 6


def test_every_answer_runs():
    p = xf.read(text())
    arguments = {"calls": ["fusion"]}
    found = {name: getattr(p, name)(*arguments.get(name, [])) for name in spaces.ANSWERS}
    assert found["collectives"].height
    assert found["memory"].is_empty()


def test_a_live_capture_equals_its_xspace(tmp_path):
    jax = pytest.importorskip("jax")
    step, x = jax.jit(lambda x: jax.numpy.tanh(x @ x)), jax.numpy.ones((64, 64))
    step(x).block_until_ready()
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        for _ in range(3):
            step(x).block_until_ready()
    expected = device_ops(tmp_path)
    if expected.is_empty():
        pytest.skip("this JAX records no ops on a CPU")
    traces = list(tmp_path.rglob("*.json.gz"))
    assert [device_ops(each).equals(expected) for each in traces] == [True, True]


def test_the_gpu_pair():
    trace, xspace = spaces.shared("traces/nvidia_xla_2gpus.trace.json.gz"), spaces.real("nvidia_xla_2gpus")
    # They are two captures of one process, 58 ms apart, so their times differ.
    assert device_ops(trace)[:, :3].equals(device_ops(xspace)[:, :3])
    assert device_ops(trace)["duration_ps"].to_list() == [1_888_000, 1_984_000]  # "dur" in the file
    ours, theirs = (xf.read(each).kernels().select("kernel", "occurrences") for each in (trace, xspace))
    assert ours.equals(theirs)


def test_the_serving_step():
    p = xf.read(spaces.shared("traces/tpu_vllm_2chips.trace.json.gz"))
    sized = p.transfers.filter(pl.col("payload_bytes") > 0, activity="collective")
    assert sized.group_by("device").len().collect()["len"].to_list() == [259, 259]
    assert p.module_runs.group_by("device", "step").len().collect()["len"].to_list() == [4, 4]
    top = p.op_metrics("family").row(0, named=True)
    assert top["family"].startswith("RPA")
    assert round(top["share"], 2) == 0.32
