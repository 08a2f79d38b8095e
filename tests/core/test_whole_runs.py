"""No host, step or loss goes missing, and none counts twice, through reading, merging and exporting."""

import os

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.files.test_reading import put
from tests.spaces import event, gpu, h100, op, rows, space, threads, tpu
from xprof_frames.formats import xspace_writer


def host(duration):
    return space(tpu(op("a", 0, duration, meta={"flops": 1000}), op("b", 100, duration)))


@pytest.fixture
def logs(tmp_path):
    for number in range(2):
        put(tmp_path / f"logs/job/host{number}.xplane.pb", host(10 + number))
    return tmp_path / "logs"


def test_merged_hosts_keep_their_steps_and_their_straggler(tmp_path):
    apart = xf.read(spaces.h100("nccl_fsdp_tensor_late"))
    merged = xf.read(xf.merge(apart).write_xspace(tmp_path))
    before, after = (
        rows(each.steps().sort("step", "duration_ps"), "step", "duration_ps") for each in (apart, merged)
    )
    assert before == after and len(after) == 4 * 8
    assert merged.stragglers().filter("is_straggler")["device"].to_list() == ["GPU:2"]
    assert merged.op_metrics().height == apart.op_metrics().height


@pytest.mark.parametrize("is_numbered", [True, False])
def test_a_thread_per_device_marks_each_step_once(is_numbered):
    def thread(device):
        for step in range(4):
            yield event("train", 100 * step, 90, **({"step_num": step} if is_numbered else {"_r": 1}))
            yield event("launch", 100 * step + 1, 2, correlation_id=10 * step + device + 1)

    def kernels(device):
        return [event("k", 100 * step + 5, 50, correlation_id=10 * step + device + 1) for step in range(4)]

    found = spaces.profile(threads(thread(0), thread(1)), gpu(kernels(0)), gpu(kernels(1), number=1))
    assert sorted(rows(found.steps(), "device", "step")) == [
        (f"GPU:{n}", step) for n in (0, 1) for step in range(4)
    ]


@pytest.mark.filterwarnings("ignore::xprof_frames.XprofFramesWarning")
@pytest.mark.parametrize(("on_error", "kind"), [("skip", "unreadable"), ("salvage", "salvaged")])
def test_an_export_remembers_what_was_not_read(logs, on_error, kind, tmp_path):
    put(logs / "job/host2.xplane.pb", host(12)[:-9])
    profile = xf.read(logs, on_error=on_error)
    for folder in ("once", "twice"):
        profile = xf.read(profile.anonymize().write_xspace(tmp_path / folder))
        assert set(rows(profile.diagnostics.filter(severity="error"), "kind")) == {(kind,)}
        assert "incomplete" in profile.summary().lower()


@pytest.mark.filterwarnings("ignore::xprof_frames.XprofFramesWarning")
def test_a_cut_remembers_lost_time(tmp_path):
    profile = xf.read(spaces.h100("lm_dropped_events")).filter(pl.col("device").is_not_null())
    assert "launches_without_work" in xf.read(profile.write_xspace(tmp_path)).diagnostics.collect()["kind"]


def test_an_export_that_was_killed_does_not_read_as_whole(logs, tmp_path, monkeypatch):
    serialize, left = xspace_writer.serialize, [1]
    with monkeypatch.context() as patched, pytest.raises(IndexError):
        patched.setattr(xspace_writer, "serialize", lambda space: left.pop() and serialize(space))
        xf.read(logs).write_xspace(tmp_path / "out")
    with pytest.raises(xf.FileError, match="did not finish"):
        xf.read(tmp_path / "out")
    xf.read(logs).write_xspace(tmp_path / "out")
    assert xf.read(tmp_path / "out").runs["devices"].item() == 2


@pytest.mark.parametrize(("edit", "compress"), [(xf.merge, False), (lambda profile: profile, True)])
def test_a_second_export_adds_no_hosts(logs, edit, compress, tmp_path):
    xf.read(logs).write_xspace(tmp_path / "out")
    with pytest.raises(xf.FileError, match="one more host"):
        edit(xf.read(logs)).write_xspace(tmp_path / "out", compress=compress)
    assert xf.read(tmp_path / "out").runs["devices"].item() == 2


def test_a_folder_that_cannot_be_listed_is_skipped(logs, tmp_path, monkeypatch):
    (logs / "lost+found").mkdir()
    scandir = os.scandir

    def closed(path):
        if str(path).endswith("lost+found"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", closed)
    with pytest.raises(xf.FileError, match=r"lost\+found"):
        xf.read(logs)
    with pytest.warns(xf.XprofFramesWarning, match=r"lost\+found"):
        assert rows(xf.read(logs, on_error="skip").runs, "run", "devices") == [("job", 2)]
    statuses = xf.convert(logs, tmp_path / "store")
    assert sorted(rows(statuses, "run", "status")) == [*[("job", "converted")] * 2, ("lost+found", "failed")]


@pytest.mark.parametrize("name", ["host2.xplane (1).pb", "host2.xplane copy.pb", "host2.xplane.pb.1"])
def test_a_download_with_a_number_in_its_name_is_read(logs, name):
    put(logs / "job" / name, host(12))
    assert xf.read(logs).runs["hosts"].to_list() == [["host0", "host1", "host2"]]


@pytest.mark.parametrize(("second", "devices"), [(10, ["TPU:0"]), (11, ["TPU:0", "TPU:1"])])
def test_a_plane_that_is_there_twice_doubles_no_device(second, devices):
    with pytest.warns(xf.XprofFramesWarning, match="TPU:0"):
        found = xf.read(host(10) + host(second))
    assert rows(found.ops.filter(name="a").sort("device"), "device", "flops") == [
        (each, 1000) for each in devices
    ]


def test_merging_hosts_changes_no_finding():
    apart = xf.read(h100("nccl_fsdp_tensor_late"))
    before, after = (dict(rows(each.findings(), "rule", "time_ps")) for each in (apart, xf.merge(apart)))
    assert after == pytest.approx(before, rel=0.05)
