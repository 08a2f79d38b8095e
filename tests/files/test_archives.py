"""Zip and tar files read as the folders that they would unpack to."""

import gzip
import io
import json
import os
import shutil
import stat
import tarfile
import tracemalloc
import zipfile

import fsspec
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests.spaces import ROOT
from xprof_frames import cli
from xprof_frames.core.running.executors import Processes
from xprof_frames.support import limits

PROFILE = gzip.decompress(next(ROOT.glob("xprof_frames/**/synthetic_gpu/**/*.xplane.pb.gz")).read_bytes())
HOST = "a/host.xplane.pb"
both = pytest.mark.parametrize("name", ["logs.zip", "logs.tar.gz"])


def pack(path, members):
    """A member's content is bytes, or text for a link to that path."""
    members = members.items() if isinstance(members, dict) else members
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members:
                info = zipfile.ZipInfo(name)
                info.external_attr = (stat.S_IFLNK if isinstance(data, str) else stat.S_IFREG) << 16
                archive.writestr(info, data, zipfile.ZIP_DEFLATED)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def runs(source, **options):
    return xf.read(source, **options).runs.select("run", "hosts").rows()


def refusal(capsys, *arguments):
    assert cli.main(["summary", *map(str, arguments)]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert str(arguments[0]) in line
    return line


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("zip", "x.ZIP"),
        ("gztar", "x.tar.gz"),
        ("gztar", "x.tgz"),
        ("tar", "x.tar"),
        ("gztar", "x.tar (1).gz"),
    ],
)
def test_an_archive_gives_the_events_of_its_folder(tmp_path, kind, name):
    xf.example("synthetic_gpu", "jax_cpu").write_xspace(tmp_path / "logs")
    os.rename(shutil.make_archive(tmp_path / "made", kind, tmp_path / "logs"), tmp_path / name)
    assert_frame_equal(xf.read(tmp_path / name).events, xf.read(tmp_path / "logs").events)


@both
def test_runs_are_named_as_in_the_unpacked_folder(tmp_path, name):
    members = {
        "top.xplane.pb": PROFILE,
        "job\\plugins\\profile\\t1\\h.xplane.pb.gz": gzip.compress(PROFILE),
        "/../../up/[*] é.xplane.pb": PROFILE,
        "__MACOSX/job/h.xplane.pb": b"junk",
        "job/._h.xplane.pb": b"junk",
        "notes.txt": b"junk",
    }
    assert runs(pack(tmp_path / name, members)) == [("job/t1", ["h"]), ("logs", ["top"]), ("up", ["[*] é"])]
    assert os.listdir(tmp_path) == [name]


@both
def test_json_traces_are_read_where_there_is_nothing_else(tmp_path, name, capsys):
    events = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "/host:CPU"}},
        {"ph": "X", "pid": 1, "tid": 1, "name": "work", "ts": 1, "dur": 2},
    ]
    text = json.dumps({"displayTimeUnit": "ns", "metadata": {"highres-ticks": True}, "traceEvents": events})
    trace = {"a/host.trace.json.gz": gzip.compress(text.encode())}
    assert xf.read(pack(tmp_path / name, trace)).sql("select name from events").item() == "work"
    assert_frame_equal(
        xf.read(pack(tmp_path / name, {HOST: PROFILE, **trace})).lines,
        xf.read(pack(tmp_path / name, {HOST: PROFILE})).lines,
    )
    assert "host.trace.json.gz beside it" in refusal(capsys, pack(tmp_path / name, {HOST: b"", **trace}))


def test_several_archives_keep_their_runs_apart(tmp_path):
    paths = [pack(tmp_path / name, {HOST: PROFILE}) for name in ("one.zip", "two.tgz")]
    assert runs(paths) == runs(tmp_path / "*") == [("one/a", ["host"]), ("two/a", ["host"])]


@both
def test_an_archive_may_lie_on_another_filesystem(tmp_path, name):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"/archives/{name}", pack(tmp_path / name, {HOST: PROFILE}).read_bytes())
    assert runs(f"/archives/{name}", filesystem=memory) == [("a", ["host"])]
    memory.rm("/archives", recursive=True)


@both
def test_links_are_not_followed(tmp_path, name, capsys):
    (tmp_path / "outside.xplane.pb").write_bytes(PROFILE)
    link = {"b/link.xplane.pb": str(tmp_path / "outside.xplane.pb")}
    with pytest.warns(xf.XprofFramesWarning, match="left out: the link 'b/link"):
        assert runs(pack(tmp_path / name, {HOST: PROFILE, **link})) == [("a", ["host"])]
    assert "the link" in refusal(capsys, pack(tmp_path / name, link))


def test_of_two_members_with_one_name_the_later_counts(tmp_path):
    with pytest.warns(xf.XprofFramesWarning, match="an earlier member"):
        assert runs(pack(tmp_path / "logs.tar", [(HOST, b"junk"), (HOST, PROFILE)])) == [("a", ["host"])]


def test_convert_sees_what_changed_in_an_archive(tmp_path):
    path = pack(tmp_path / "logs.tgz", {HOST: PROFILE})
    assert xf.convert(path, tmp_path / "store")["status"].to_list() == ["converted"]
    pack(path, {HOST: PROFILE, "b/h.xplane.pb": b"junk"})
    assert xf.convert(path, tmp_path / "store")["status"].to_list() == ["unchanged", "failed"]
    assert_frame_equal(xf.scan(tmp_path / "store").op_metrics(), xf.read(PROFILE, as_run="a").op_metrics())


def test_workers_get_members_and_a_bad_archive_is_one_failure(tmp_path):
    (tmp_path / "bad.zip").write_bytes(b"PK\3\4")
    with Processes(1) as executor:
        frame, failures = xf.map_profiles(
            xf.Profile.idle,
            [pack(tmp_path / "logs.tgz", {HOST: PROFILE}), tmp_path / "bad.zip"],
            executor=executor,
        )
    assert frame["idle_time_ps"].equals(xf.read(PROFILE).idle()["idle_time_ps"])
    assert failures["file"].to_list() == [str(tmp_path / "bad.zip")]


@pytest.mark.parametrize("name", ["logs.zip", "logs.tar.gz", "logs.tar"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.6])
def test_a_cut_archive_is_refused(tmp_path, name, kept, capsys):
    data = pack(tmp_path / name, {HOST: PROFILE, "b/h.xplane.pb": PROFILE}).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    assert "damaged or cut off" in refusal(capsys, tmp_path / name)


@pytest.mark.parametrize("header", [None, b"x" * 512, bytes(512)], ids=["cut", "garbled", "zeroed"])
def test_a_bad_header_is_not_the_end_of_a_tar(tmp_path, header, capsys):
    path = pack(tmp_path / "logs.tar", {HOST: PROFILE, "b/h.xplane.pb": PROFILE})
    first, mark, rest = path.read_bytes().partition(b"b/h.xplane.pb")
    path.write_bytes(first + header + (mark + rest)[512:] if header else first)
    assert "damaged" in refusal(capsys, path)


def test_checksums_are_compared(tmp_path, capsys):
    data = pack(tmp_path / "logs.tgz", {HOST: PROFILE}).read_bytes()
    (tmp_path / "logs.tgz").write_bytes(data[:-8] + bytes(4) + data[-4:])
    assert "CRC" in refusal(capsys, tmp_path / "logs.tgz")
    data = pack(tmp_path / "logs.zip", {HOST: PROFILE, "b/h.xplane.pb": PROFILE}).read_bytes()
    (tmp_path / "logs.zip").write_bytes(data[:200] + bytes(20) + data[220:])
    assert "damaged in the archive" in refusal(capsys, tmp_path / "logs.zip")
    with pytest.warns(xf.XprofFramesWarning, match="damaged"):
        assert runs(tmp_path / "logs.zip", on_error="skip") == [("b", ["h"])]


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "is encrypted"), (10, 9, "not supported")])
def test_a_zip_that_cannot_be_opened_says_why(tmp_path, offset, value, cause, capsys):
    data = bytearray(pack(tmp_path / "logs.zip", {HOST: PROFILE}).read_bytes())
    data[data.rindex(b"PK\1\2") + offset] = value  # the flags, and the method of compression
    (tmp_path / "logs.zip").write_bytes(data)
    assert cause in refusal(capsys, tmp_path / "logs.zip")


@both
@pytest.mark.parametrize("members", [{}, {"notes.txt": b"hello"}])
def test_an_archive_without_profiles_says_so(tmp_path, name, members, capsys):
    assert "holds no" in refusal(capsys, pack(tmp_path / name, members))


@both
def test_limits_hold(tmp_path, name, monkeypatch, capsys):
    path = pack(tmp_path / name, {HOST: PROFILE})
    assert "unpacked_bytes=1000" in refusal(capsys, path, "--limit", "unpacked_bytes=1000")
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED_BYTES", 1 << 20)
    many = {f"{number}.xplane.pb": bytes(1 << 19) for number in range(8)}
    twice = {f"{number}.xplane.pb.gz": gzip.compress(bytes(1 << 19)) for number in range(8)}
    for members in ({HOST: bytes(4 << 20)}, many, twice):
        assert "compression_ratio=200" in refusal(capsys, pack(path, members))
    assert "compression_ratio" not in refusal(capsys, pack(path, many), "--limit", "compression_ratio=9999")


def zip_with(method, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr(HOST, content)
    return bytearray(file.getvalue())


@pytest.mark.parametrize(("method", "name"), [(zipfile.ZIP_BZIP2, "bzip2"), (zipfile.ZIP_LZMA, "LZMA")])
def test_a_zip_that_unpacks_without_bound_is_refused_by_name(tmp_path, method, name, capsys):
    (tmp_path / "logs.zip").write_bytes(zip_with(method, PROFILE))
    assert name in refusal(capsys, tmp_path / "logs.zip")


def test_a_zip_member_unpacks_to_no_more_than_it_declares(tmp_path, capsys):
    path, method = tmp_path / "logs.zip", zipfile.ZIP_DEFLATED
    path.write_bytes(zip_with(method, PROFILE))
    assert_frame_equal(*(xf.read(each).events.drop("run", "host") for each in (path, PROFILE)))
    data = zip_with(method, bytes(24 << 20))
    size_at = data.rindex(b"PK\1\2") + 24
    data[size_at : size_at + 4] = (1000).to_bytes(4, "little")
    path.write_bytes(data)
    tracemalloc.start()
    try:
        line, (_, peak) = refusal(capsys, path), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "damaged in the archive" in line
    assert peak < 8 << 20


def test_what_a_tar_skips_counts_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED_BYTES", 1 << 20)
    assert "compression_ratio" in refusal(capsys, pack(tmp_path / "logs.tgz", {"zeros": bytes(4 << 20)}))


def test_a_command_does_not_overwrite_its_archive(tmp_path, capsys):
    path = pack(tmp_path / "logs.zip", {HOST: PROFILE})
    assert "is an input" in refusal(capsys, path, "--output", path)
