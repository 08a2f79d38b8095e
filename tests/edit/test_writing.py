"""XSpace and Perfetto output."""

import os
import resource
import signal
import subprocess
import sys
from collections import Counter, defaultdict

import polars as pl
import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as perfetto

import xprof_frames as xf
from tests import oracle, spaces
from tests.files.test_reading import put
from tests.spaces import event, every_profile, ignore_warnings, mostly_slow, profile, rows, threads
from xprof_frames.edit import export
from xprof_frames.edit.perfetto_tracks import MODEL_TRACK

pytestmark = ignore_warnings


@every_profile
def test_read_write_read(path, tmp_path):
    found = xf.read(path)
    (written,) = found.write_xspace(tmp_path)
    spaces.assert_same(found, xf.read(tmp_path))
    for side in ("device_op_metrics_db", "host_op_metrics_db"):
        assert (
            oracle.differences(getattr(oracle.op_stats(written), side), getattr(oracle.op_stats(path), side))
            == {}
        )


@pytest.mark.parametrize("seed", mostly_slow(range(25), quick=2))
def test_read_write_read_of_generated_spaces(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("xprof_frames.formats.xspace_writer._BATCH", 50)
    found = xf.read(spaces.random_space(seed))
    again = xf.read(found.write_xspace(tmp_path, compress=bool(seed % 2)))
    spaces.assert_same(found, again)


def test_hostile_names_stay_below_the_folder(tmp_path):
    frame = pl.DataFrame(
        {
            "run": ["../../up", "..", "a/b", "a_b"],
            "host": ["/etc/x", "..", "h", "h"],
            "name": "e",
            "start_ps": 0,
            "duration_ps": 1,
        }
    )
    files = xf.from_events(frame).write_xspace(tmp_path / "out")
    assert sorted(files) == sorted(map(str, tmp_path.glob("out/**/plugins/profile/*/*.xplane.pb")))
    assert len(set(files)) == 4
    assert {"a/b", "a_b"} < set(xf.read(tmp_path / "out").runs["run"])


def test_an_input_is_only_overwritten_on_request(tmp_path):
    (path,) = xf.example().write_xspace(tmp_path)
    (tmp_path / "link.pb").symlink_to(path)
    cut = xf.read(tmp_path).filter(step=1)
    for write in (
        lambda: cut.write_xspace(tmp_path),
        lambda: cut.write_xspace(tmp_path / "link.pb"),
        lambda: cut.write_perfetto(path),
        lambda: xf.merge(cut).write_xspace(path),
    ):
        with pytest.raises(xf.FileError, match="is an input"):
            write()
    cut.write_xspace(path, overwrite=True)
    assert xf.read(path).steps()["step"].unique().to_list() == [1]


def test_an_input_stays_one_after_its_host_is_gone(tmp_path):
    first, second = xf.example("jax_cpu", "synthetic_tpu").write_xspace(tmp_path)
    bad = put(tmp_path / "bad.xplane.pb", b"")
    both = xf.read(tmp_path, on_error="skip")
    for found in (both.filter(run="jax_cpu"), xf.merge(both)):
        for target in (first, second, bad):
            with pytest.raises(xf.FileError, match="is an input"):
                found.write_xspace(target)
    assert "1 file could not be read" in xf.merge(both).summary()


@pytest.mark.parametrize("method", ["write_xspace", "write_perfetto"])
def test_a_full_disk_leaves_the_old_file(method, tmp_path):
    def little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    (tmp_path / "a.pb").write_bytes(b"old")
    code = f"import xprof_frames as xf; xf.example().{method}('a.pb')"
    result = subprocess.run(
        [sys.executable, "-Bc", code], cwd=tmp_path, preexec_fn=little_room, capture_output=True, text=True
    )
    assert "FileError: a.pb: File too large" in result.stderr
    assert (os.listdir(tmp_path), (tmp_path / "a.pb").read_bytes()) == (["a.pb"], b"old")


def test_output_past_xprofs_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "PROTOBUF_MAX_BYTES", 1000)
    with pytest.raises(xf.FileError, match=r"past XProf's 2 GB; filter\(\) or aggregate\(\)"):
        xf.example().write_xspace(tmp_path)
    assert not os.listdir(tmp_path)


def replay(found, folder):
    """The slices of a Perfetto trace, closed as its importer closes them: by time, then by a stack per track."""
    with open(found.write_perfetto(folder / "trace.pftrace"), "rb") as file:
        packets = perfetto.Trace.FromString(file.read()).packet
    descriptors = [each.track_descriptor for each in packets if each.HasField("track_descriptor")]
    tracks, stacks, slices = {each.uuid: each for each in descriptors}, defaultdict(list), []
    assert len(tracks) == len(descriptors)
    for packet in sorted(
        (each for each in packets if each.HasField("track_event")), key=lambda each: each.timestamp
    ):
        uuid = packet.track_event.track_uuid
        if packet.track_event.type == perfetto.TrackEvent.TYPE_SLICE_BEGIN:
            stacks[uuid].append(packet)
        else:
            begin = stacks[uuid].pop()
            slices.append(
                (
                    begin.track_event,
                    begin.timestamp,
                    packet.timestamp,
                    tracks[uuid].name,
                    tracks[tracks[uuid].parent_uuid].name,
                )
            )
    assert not any(stacks.values())
    return slices


def assert_every_slice(found, folder):
    expected = rows(found.events, pl.col("name").fill_null(""), pl.col("start_ps", "end_ps") // 1000)
    slices = (each for each in replay(found, folder) if each[3] != MODEL_TRACK)
    assert Counter((each.name, start, end) for each, start, end, *_ in slices) == Counter(expected)


@every_profile
def test_perfetto_has_every_slice_properly_nested(path, tmp_path):
    assert_every_slice(xf.read(path), tmp_path)


@pytest.mark.parametrize("seed", mostly_slow(range(10), quick=2))
def test_perfetto_of_generated_spaces(seed, tmp_path):
    assert_every_slice(
        xf.read([spaces.random_space(seed), spaces.random_space(seed + 100)]).filter(
            pl.col("event_id") % 5 > 0
        ),
        tmp_path,
    )


def test_perfetto_tracks_stats_and_flows(tmp_path):
    first = [
        event("a", 0, 5000, _p=1, _pt=1, size=-3, note="n", ratio=0.5),
        event("partly", 3000, 5000),
        event("inside", 1000, 1000),
    ]
    slices = {
        each.name: (each, *place)
        for each, _, _, *place in replay(
            profile(threads(first, [event("b", 9000, 1000, _c=1, _ct=1)])), tmp_path
        )
    }
    assert {name: place for name, (_, *place) in slices.items()} == {
        "a": ["thread 0", "/host:CPU"],
        "inside": ["thread 0", "/host:CPU"],
        "partly": ["thread 0 (2)", "/host:CPU"],
        "b": ["thread 1", "/host:CPU"],
    }
    cause, effect = slices["a"][0], slices["b"][0]
    assert list(cause.flow_ids) == list(effect.flow_ids) != []
    assert {each.name: getattr(each, each.WhichOneof("value")) for each in cause.debug_annotations} == {
        "size": -3,
        "note": "n",
        "ratio": 0.5,
    }


def test_perfetto_keeps_threads_of_one_name_apart(tmp_path):
    found = profile(spaces.plane("/host:CPU", {(n, "worker"): [event("a", 0, 5000)] for n in (1, 2)}))
    with open(found.write_perfetto(tmp_path / "trace.pftrace"), "rb") as file:
        tracks = [each.track_descriptor for each in perfetto.Trace.FromString(file.read()).packet]
    if not hasattr(tracks[0], "sibling_merge_behavior"):
        pytest.skip("this Perfetto's proto is older than the field")
    behaviours = [each.sibling_merge_behavior for each in tracks if each.name == "worker"]
    assert behaviours == [perfetto.TrackDescriptor.SIBLING_MERGE_BEHAVIOR_NONE] * 2


def test_perfetto_gives_an_op_its_shape_though_a_host_event_has_a_stat_of_that_name(tmp_path):
    chip = spaces.tpu(spaces.op("a", 0, 5, meta={"shape_with_layout": "f32[8]"}))
    found = profile(chip, spaces.threads([event("allocate", 0, 5, shape="[2]")]))
    shapes = [
        (each.name, stat.string_value)
        for each, *_ in replay(found, tmp_path)
        for stat in each.debug_annotations
        if stat.name == "shape"
    ]
    assert sorted(shapes) == [("a", "f32[8]"), ("allocate", "[2]")]


def test_perfetto_carries_instructions_steps_and_nested_layers(tmp_path):
    found = xf.example("h100_gpt")
    slices = replay(found, tmp_path)
    named = [{each.name: each.string_value for each in event.debug_annotations} for event, *_ in slices]
    kernels = Counter((each["instruction"], each.get("layer")) for each in named if "instruction" in each)
    assert kernels == Counter(rows(found.ops.filter(side="device"), "name", "layer"))
    assert any(
        each.get("user_line") == "/srv/job/lm.py:37" and "shape" in each and "step" in each for each in named
    )
    model = [(event.name, start, end) for event, start, end, track, _ in slices if track == MODEL_TRACK]
    _, first, last = next(each for each in model if each[0] == "attention")
    around = [name for name, start, end in model if start <= first and last <= end]
    assert around == ["attention", "layer_0", "forward", "step 100"]
