"""Sources, names of runs and hosts, the time axis, and bad input."""

import gzip
import io
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from xprof.protobuf import op_stats_pb2

import xprof_frames as xf
from tests import spaces
from tests.spaces import environment, event, ignore_warnings, plane, profile, rows, space, threads
from tools.builder import field, hlo_proto
from xprof_frames.files.locations import Location
from xprof_frames.formats.scanning import scanner
from xprof_frames.proto.xplane_pb2 import XSpace

ONE = space(threads([event("a:A", 0, 10), event("b:B", 20, 10)]), hostnames=["recorded"])
EVENT_COUNTS = {
    "tpu_v6e_4chips": 26_723,
    "tpu_v6e_torchxla": 15_490,
    "nvidia_xla_2gpus": 55,
    "rocm_jax_attention": 4_380,
    "rocm_jax_conv_8gpus": 3_650,
    "rocm_jax_conv_older": 6_024,
    "rocm_jax_fused_attention": 1_992,
    "nvidia_tf_2020": 23_128,
    "nvidia_tf_cupti_failed": 4_489,
    "cpu_xla": 138,
    "cpu_tf_2020": 5_062,
}


def another(number):
    """A capture like ONE, with the same host name and times."""
    return space(threads([event("a:A", 0, 10, n=number), event("b:B", 20, 10)]), hostnames=["recorded"])


def put(path, data=ONE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def names(found):
    return rows(found.runs, "run", "hosts")


@ignore_warnings
@pytest.mark.parametrize("name", EVENT_COUNTS)
def test_event_counts_of_public_profiles(name):
    assert xf.read(spaces.real(name)).events.collect().height == EVENT_COUNTS[name]


def test_sources_in_memory():
    for source in (
        ONE,
        bytearray(ONE),
        memoryview(ONE),
        gzip.compress(ONE),
        io.BytesIO(ONE),
        XSpace.FromString(ONE),
    ):
        assert names(xf.read(source)) == [("profile", ["recorded"])]
    assert names(xf.read(map(another, range(3)))) == [("profile", ["recorded", "recorded-2", "recorded-3"])]


def test_a_logdir_its_folders_globs_and_lists(tmp_path):
    first = put(tmp_path / "exp/plugins/profile/t1/a.xplane.pb")
    put(first.parent / "b.xplane.pb.gz", gzip.compress(another(1)))
    other = put(tmp_path / "other/plugins/profile/t1/a.xplane.pb", another(2))
    for ignored in ("a.trace.json.gz", "a.op_stats.pb", "._a.xplane.pb"):
        put(first.parent / ignored, b"junk")
    both = [("exp/t1", ["a", "b"]), ("other/t1", ["a"])]
    assert names(xf.read(tmp_path)) == both
    assert names(xf.read([tmp_path / "exp", other.parent, first])) == both
    assert names(xf.read(f"{tmp_path}/*/plugins/**/*")) == both
    for folder in (
        tmp_path / "exp",
        tmp_path / "exp/plugins",
        tmp_path / "exp/plugins/profile",
        first.parent,
    ):
        assert names(xf.read(folder)) == [("t1", ["a", "b"])]
    with first.open("rb") as file:
        assert names(xf.read(file)) == [("t1", ["a"])]
    assert names(xf.read(tmp_path, as_run="job")) == [("job", ["a", "a-2", "b"])]


def test_paths_as_people_have_them(tmp_path, monkeypatch):
    folder = tmp_path / "my [best] résumé *"
    put(folder / "UPPER.XPLANE.PB")
    put(folder / "packed.xplane.pb", gzip.compress(another(1)))
    bare = put(folder / "no suffix")
    (folder / "loop").symlink_to(folder)
    (tmp_path / "link").symlink_to(folder)
    folder.chmod(0o555)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert names(xf.read(folder)) == [(folder.name, ["UPPER", "packed"])]
    assert names(xf.read("~/link/")) == [("link", ["UPPER", "packed"])]
    assert names(xf.read(bare)) == [(folder.name, ["no suffix"])]
    assert len(os.listdir(folder)) == 4
    assert names(xf.read(put(tmp_path / os.fsdecode(b"\xff/x.xplane.pb")))) == [("\ufffd", ["x"])]


@pytest.mark.parametrize(
    ("copy", "pack"),
    [("host0.xplane.pb.gz", gzip.compress), ("host0 (1).xplane.pb", bytes), ("old/host0.xplane.pb", bytes)],
)
def test_a_capture_counts_once_in_a_run(tmp_path, copy, pack):
    put(tmp_path / "host0.xplane.pb")
    put(tmp_path / "host1.xplane.pb", another(1))
    put(tmp_path / copy, pack(ONE))
    with pytest.warns(xf.XprofFramesWarning, match="is a copy"):
        found = xf.read(tmp_path, as_run="job")
    assert names(found) == [("job", ["host0", "host1"])]
    assert found.events.collect().height == 4
    ((kind, message),) = rows(found.diagnostics, "kind", "message")
    assert kind == "duplicate" and message.startswith(str(tmp_path / copy))
    with pytest.warns(xf.XprofFramesWarning, match="is a copy"):
        counts, _ = xf.map_profiles(lambda p: p.events.select(pl.len()), tmp_path, as_run="job")
    assert counts.rows() == [("job", "host0", 2), ("job", "host1", 2)]


def test_one_capture_may_stand_in_two_runs(tmp_path):
    put(tmp_path / "a/host0.xplane.pb")
    put(tmp_path / "b/host0.xplane.pb")
    assert names(xf.read(tmp_path)) == [("a", ["host0"]), ("b", ["host0"])]


def test_a_drive_letter_is_no_url():
    assert [Location.of(path).filesystem for path in (r"C:\logs", "C://logs")] == [None, None]


def test_hosts_share_one_time_axis():
    start = 1_700_000_000 * 10**9
    early = space(threads([event("x", 5, 1)], timestamp_ns=2), environment(start), hostnames=["early"])
    late = space(
        spaces.tpu(spaces.op("y", 5, 1, device_offset_ps=7, device_duration_ps=1)),
        environment(start + 30),
        hostnames=["late"],
    )
    unix = space(threads([event("z", 5, 1)], timestamp_ns=start + 100), hostnames=["unix"])
    found = xf.read([late, unix, early])
    assert rows(found.events, "host", "start_ps") == [("early", 2005), ("late", 30_005), ("unix", 100_005)]
    assert rows(found.ops, "start_ps") == [(30_007,)]
    assert rows(found.diagnostics.filter(host="unix"), "kind") == [("unix_timestamps",)]


def test_zeros_between_gzip_members_lose_nothing():
    first, second = (gzip.compress(space(threads([event(name, 0, 1)]))) for name in "ab")
    assert rows(xf.read(first + bytes(5) + second + bytes(3)).events, "name") == [("a",), ("b",)]


def test_a_host_from_another_year_keeps_its_own_axis():
    hosts = [space(threads([event("x", 5, 1)]), environment(year * 3 * 10**16)) for year in (50, 51)]
    with pytest.warns(xf.XprofFramesWarning, match="of another job"):
        found = xf.read(hosts)
    assert "INCOMPLETE" not in found.summary()
    assert rows(found.events, "start_ps") == [(5,), (5,)]
    assert rows(found.diagnostics, "kind") == [("own_time_axis",)]


SAMPLE = gzip.decompress((spaces.ROOT / "xprof_frames/samples/synthetic_tpu/host0.xplane.pb.gz").read_bytes())
OP_STATS = op_stats_pb2.OpStats(
    host_op_metrics_db={"total_time_ps": 5, "metrics_db": [{"name": "x"}]}
).SerializeToString()
BAD = {
    "empty": (b"", "0 bytes.*past 2 GB"),
    "cut": (SAMPLE[:5000], r"cut off at byte 5,000, in a field from byte 4,9\d\d"),
    "cut gzip": (gzip.compress(SAMPLE)[:5000], "gzip stream is cut off at byte 5,000"),
    "corrupt": (SAMPLE[:2000] + b"\xff" * 40 + SAMPLE[2040:], r"corrupt at byte (1,9|2,0)\d\d"),
    "text": (SAMPLE.decode(errors="replace").encode(), "saved as text"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    "json": (gzip.compress(b'{"displayTimeUnit":"ns","traceEvents":[]}'), "JSON"),
    "prose": (b"Hello, this is not a profile.\n" * 5, "not an XSpace"),
    "op stats": (OP_STATS, "not an XSpace"),
    "op metrics": (xf.example().op_metrics_db().SerializeToString(), "not an XSpace"),
    "hlo": (hlo_proto("HloModule m\nENTRY e { ROOT p = f32[] parameter(0) }")[:-9], "HLO proto, but is cut"),
    "hlo text": (b"HloModule m\nENTRY e { ROOT p = f32[] parameter(0) }", "xla_dump_hlo_as_proto"),
    "terabytes": (b"\n\x80\x80\x80\x80\x80\x80\x01abc", "cut off at byte 11"),
}


@pytest.mark.parametrize("reader", ["", "protobuf"])
@pytest.mark.parametrize("name", BAD)
def test_bad_files_name_the_file_and_the_cause(name, reader, tmp_path, monkeypatch):
    monkeypatch.setenv("XPROF_FRAMES_READER", reader)
    data, cause = BAD[name]
    with pytest.raises(xf.FileError, match=f"^[^\n]*bad.xplane.pb: [^\n]*{cause}[^\n]*$"):
        xf.read(put(tmp_path / "bad.xplane.pb", data))


def test_the_public_profile_that_was_saved_as_text():
    with pytest.raises(xf.FileError, match="saved as text"):
        xf.read(spaces.real("cpu_xla").parent.parent / "damaged")


def test_bad_sources(tmp_path):
    put(tmp_path / "json/a.json")
    with put(tmp_path / "a.txt").open() as text:
        for source, message in [
            (tmp_path / "nothing", "nothing: no such file"),
            (tmp_path / "no*thing", "no profile matches"),
            (tmp_path / "json", "json: holds no .*trace.json.gz"),
            ([], "empty"),
            (5, "cannot read a int"),
            (text, "open as text"),
            (op_stats_pb2.OpStats(), "expected an XSpace"),
        ]:
            with pytest.raises(xf.XprofFramesError, match=message):
                xf.read(source)


def test_skipping_records_the_file(tmp_path):
    put(tmp_path / "good.xplane.pb")
    bad = put(tmp_path / "bad.xplane.pb", b"")
    with pytest.warns(xf.XprofFramesWarning, match="bad.xplane.pb: skipped"):
        found = xf.read(tmp_path, on_error="skip")
    assert found.runs["hosts"].to_list() == [["good"]]
    assert rows(found.diagnostics, "severity", "kind", "file") == [("error", "unreadable", str(bad))]
    assert "INCOMPLETE" in found.summary()
    with pytest.raises(xf.FileError, match="0 bytes"):
        xf.read(bad, on_error="skip")


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)[:-9]])
def test_salvage_keeps_every_whole_event(pack):
    second = XSpace(planes=[plane("/device:GPU:0", {"s": [event("k", start, 1) for start in range(1, 6)]})])
    second.planes[0].ClearField("event_metadata")
    with pytest.warns(xf.XprofFramesWarning, match="cut off"):
        found = xf.read(pack(ONE + second.SerializeToString()[:-3]), on_error="salvage")
    assert rows(found.events, "name", "start_ps") == [
        ("a:A", 0),
        ("b:B", 20),
        *((None, start) for start in range(1, 5)),
    ]
    assert "salvaged" in found.diagnostics.collect()["kind"]


def test_trouble_goes_to_diagnostics_with_one_warning():
    message = XSpace(
        planes=[threads([event("XXXX", 0, -5, s=1, r=spaces.Ref("t"))], dropped_traces=7)],
        errors=["no cupti"] * 2,
        warnings=["hm"],
    )
    line = message.planes[0].lines[0]
    line.events.add(metadata_id=44, offset_ps=2**62).stats.add(metadata_id=55, int64_value=1)
    line.events[0].stats[1].ref_value = 66
    with pytest.warns(xf.XprofFramesWarning) as warnings:
        found = xf.read(message.SerializeToString().replace(b"XXXX", b"X\xff\xfeX"))
    assert len(warnings) == 1
    assert warnings[0].filename == __file__
    assert spaces.lookup(found.diagnostics, "kind", "count") == {
        "invalid_utf8": 1,
        "negative_duration": 1,
        "time_out_of_range": 1,
        "capture_error": 2,
        "capture_warning": 1,
        "dropped_traces": 7,
        "dangling_event_metadata": 1,
        "dangling_stat_metadata": 1,
        "dangling_reference": 1,
    }
    assert rows(found.events, "name", "duration_ps", "r") == [("X\ufffd\ufffdX", 0, None), (None, 0, None)]
    assert rows(found.stats.filter(name="#55"), "value") == [("1",)]


def test_a_profile_with_no_events_warns():
    with pytest.warns(xf.XprofFramesWarning, match="no events"):
        assert profile(plane("/host:CPU")).op_metrics().height == 0


PADDING = b"\x7a\x80\x80\x80\x10" + bytes(1 << 25)  # an unknown field, so that the file is large


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
def test_results_survive_the_file(tmp_path, padding):
    path = put(tmp_path / "a.xplane.pb", SAMPLE + padding)
    found = xf.read(path)
    path.write_bytes(b"\xff" * len(SAMPLE))
    path.unlink()
    spaces.assert_same(found, xf.read(SAMPLE), ignore=["run", "host"])


def overwrite(path):
    # With a lease on the file, this would fail and not wait.
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
        file.write(ONE.replace(b"a:A", b"c:C"))


def overwrite_and_set_the_time_back(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def during_the_scan(monkeypatch, act):
    """Runs it between the pass that counts the events and the one that fills them in."""
    allocate = scanner.Events.allocate
    monkeypatch.setattr(scanner.Events, "allocate", lambda count: (count and act(), allocate(count))[1])


@pytest.mark.parametrize("on_error", ["raise", "salvage"])
@pytest.mark.parametrize(
    "change",
    [
        overwrite,
        overwrite_and_set_the_time_back,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 1 << 26),
    ],
    ids=["overwritten", "time set back", "cut", "grown"],
)
def test_a_file_that_changes_during_a_read_is_an_error(tmp_path, monkeypatch, change, on_error):
    path = put(tmp_path / "a.xplane.pb", ONE + PADDING)
    during_the_scan(monkeypatch, lambda: change(path))
    with pytest.raises(xf.FileError, match=r"a\.xplane\.pb: changed while it was read"):
        xf.read(path, on_error=on_error)


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
def test_a_file_that_changes_while_it_is_copied_is_an_error(tmp_path, monkeypatch, padding):
    path, fstat = put(tmp_path / "a.xplane.pb", ONE + padding), os.fstat

    def grow_after(descriptor):
        status = fstat(descriptor)
        os.truncate(path, status.st_size + 2)
        return status

    monkeypatch.setattr(os, "fstat", grow_after)
    with pytest.raises(xf.FileError, match="changed while it was read"):
        Location(str(path)).read()


def test_a_file_that_is_replaced_during_a_read_stays_whole_for_it(tmp_path, monkeypatch):
    path, other = put(tmp_path / "a.xplane.pb", ONE + PADDING), put(tmp_path / "b", SAMPLE)
    during_the_scan(monkeypatch, lambda: other.replace(path))
    assert rows(xf.read(path).events, "name") == [("a:A",), ("b:B",)]
    assert not other.exists()


def test_the_lines_of_a_large_file_are_never_in_memory_whole(tmp_path):
    line = field(3, field(15, bytes(1000)) * 20_000)
    path = put(tmp_path / "a.xplane.pb", ONE + field(1, line))
    xf.read(ONE)  # for the imports
    tracemalloc.start()
    try:
        assert xf.read(path).lines.collect().height == 2
        assert tracemalloc.get_traced_memory()[1] < len(line) / 4
    finally:
        tracemalloc.stop()


def test_a_large_file_that_is_cut_off_is_explained(tmp_path):
    with pytest.raises(xf.FileError, match="cut off"):
        xf.read(put(tmp_path / "a.xplane.pb", SAMPLE + PADDING + SAMPLE[:-99]))


def test_a_file_that_is_open_for_writing_reads(tmp_path):
    path = put(tmp_path / "a.xplane.pb", PADDING + ONE)
    with path.open("ab"):
        assert rows(xf.read(path).events, "name") == [("a:A",), ("b:B",)]


def test_threads_may_share_a_profile():
    shared, names = xf.example(), [*spaces.TABLES, *spaces.ANSWERS] * 2
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda name: spaces.table(shared, name), names))
    alone = xf.example()
    for name, result in zip(names, results, strict=True):
        pl.testing.assert_frame_equal(result, spaces.table(alone, name))
