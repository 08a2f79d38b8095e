"""Hostile sizes: refused quickly under a memory cap, or handled whole."""

import gzip
import subprocess
import sys
import zlib

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import xprof_frames as xf
from tests import spaces
from tests.formats.test_riegeli import chunk, file_of
from tests.spaces import event, space, threads
from tools.builder import Plane, field
from xprof_frames.cli import main
from xprof_frames.formats import encode
from xprof_frames.proto.xplane_pb2 import XSpace

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
from xprof_frames.cli import main
sys.exit(main(["summary", sys.argv[1]]))
"""


def gzip_bomb():
    packer = zlib.compressobj(wbits=31)
    return (packer.compress(bytes(64 << 20)) + packer.flush()) * 200


def brotli_bomb():
    return file_of(*[chunk([bytes(300 << 20)], "brotli")] * 20)


def stat_bomb():
    message = XSpace(planes=[threads([event("e", text="")])])
    message.planes[0].lines[0].events[0].stats[0].compressed_str_value = gzip_bomb()
    return message.SerializeToString()


def long_kernel_names(size=400_000):
    kernels = [
        event(name, n, 1, kernel_details="grid:1") for n, name in enumerate(["a" * size, "b" * size] * 20_000)
    ]
    return space(spaces.gpu(kernels))


def repeated(wrap, part, count):
    return gzip.compress(field(1, field(2, b"/host:CPU") + wrap(part * count)), 4)


def million_stat_names():
    ids = np.arange(1, 10**6 + 1)
    stats = encode.flat(encode.message(4, encode.number(1, ids))).tobytes()
    names = encode.message(
        5, encode.number(1, ids), encode.message(2, encode.text(2, pl.Series(ids).cast(pl.String)))
    )
    return field(1, field(2, b"/host:CPU") + field(3, field(4, stats)) + encode.flat(names).tobytes())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (gzip_bomb, "compression_ratio"),
        (brotli_bomb, "compression_ratio"),
        (stat_bomb, "compression_ratio"),
        (long_kernel_names, "name_bytes"),
        (lambda: repeated(lambda part: field(3, part), field(4, b""), 120_000_000), "compression_ratio"),
        (lambda: repeated(lambda part: part, field(3, b""), 10_000_000), "limit lines="),
        (million_stat_names, "1,000,000 distinct stat names"),
        (lambda: b"\n\x80\x80\x80\x80\x80\x80\x01\x12\x09/host:CPU", "cut off"),
    ],
)
@pytest.mark.slow
def test_refusal_under_a_2_gb_cap(make, message, tmp_path):
    (tmp_path / "a.pb").write_bytes(make())
    result = subprocess.run([sys.executable, "-c", CAPPED, tmp_path / "a.pb"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), message in result.stderr) == (2, 1, True), (
        result.stderr
    )


def test_limits_can_be_lowered_and_raised():
    data = space(threads([event("e", a=1, b=2)]))
    for source, limits in (
        (data, {"stat_columns": 1}),
        (pa.compress(data, "gzip", asbytes=True), {"unpacked_bytes": 10}),
    ):
        with pytest.raises(xf.FileError, match=f"raise it with limits=Limits\\({next(iter(limits))}"):
            xf.read(source, limits=xf.Limits(**limits))
    wide = space(threads([event("e", **{f"s{n}": n for n in range(10_001)})]))
    assert spaces.rows(xf.read(wide, limits=xf.Limits(stat_columns=20_000)).events, "s10000") == [(10_000,)]


@pytest.mark.slow
def test_a_million_planes(tmp_path):
    found = xf.read(space(spaces.plane("/custom:x", {"line": [event("e", 1, 2, s=3)]})) * 10**6)
    assert found.sql("select count(*), sum(s) from events").row(0) == (10**6, 3 * 10**6)
    assert found.planes.collect().height == 10**6
    assert "1,000,000 events" in found.summary()


def test_many_copies_of_a_device():
    with pytest.warns(xf.XprofFramesWarning, match="holds /device:GPU:0 twice"):
        found = xf.read(space(spaces.plane("/device:GPU:0", {"Stream": [event("k", 1, 2)]})) * 10**5)
    assert found.sql("select count(*) from events").item() == 1
    assert spaces.rows(found.diagnostics, "kind", "count") == [("duplicate", 10**5 - 1)]


@pytest.mark.parametrize("step", [1, 0], ids=["100,000 deep", "identical"])
def test_deep_nesting(step, tmp_path):
    plane, depth = Plane("/host:CPU"), np.arange(100_000)
    plane.line("thread", 1, (plane.entry("a:A"), step * depth, 10**6 - 2 * step * depth, {}))
    found = xf.read(plane.serialize())
    assert found.sql("select max(depth), sum(self_time_ps) from events").row(0) == (99_999, 10**6)
    assert spaces.rows(found.op_metrics(), "self_time_ps") == [(10**6,)]
    assert found.ancestors(depth=99_999).runs["events"].item() == 99_999


def test_events_are_counted_before_they_are_stored():
    with pytest.raises(xf.FileError, match="has 3 events or more, past the limit events=2"):
        xf.read(space(threads([event("e")] * 3)), limits=xf.Limits(events=2))


@pytest.mark.slow
def test_names_just_under_the_limit_fit_in_memory(tmp_path):
    (tmp_path / "a.xplane.pb").write_bytes(long_kernel_names(250_000))
    assert (
        subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, timeout=60).returncode
        == 0
    )


def test_hlo_names_the_limit_that_hides_a_program(capsys):
    assert main(["hlo", str(spaces.SAMPLES[0]), "--limit", "hlo_nesting=0"]) == 2
    assert "hlo_nesting" in capsys.readouterr().err


PERFETTO = """
import resource, sys, xprof_frames as xf
profile = xf.read(sys.argv[1])
loaded = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
profile.write_perfetto("/dev/null")
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - loaded)
"""


@pytest.mark.slow
def test_perfetto_is_written_in_pieces(tmp_path):
    """Two gigabytes of names, on one line."""
    entry = field(4, b"\x08\x01" + field(2, b"\x08\x01" + field(2, b"k" * 2000)))
    line = field(3, field(4, b"\x08\x01") * 10**6)
    (tmp_path / "a.xplane.pb").write_bytes(field(1, field(2, b"/host:CPU") + line + entry))
    grown_kb = subprocess.run(
        [sys.executable, "-c", PERFETTO, tmp_path], capture_output=True, check=True
    ).stdout
    assert int(grown_kb) < 10**6


def test_many_plane_stats_are_written_as_one_column(tmp_path, monkeypatch):
    message = XSpace(planes=[threads([event("e")])])
    for number in range(5000):
        message.planes[0].stats.add(metadata_id=100 + number, int64_value=number)
    calls, number = [], encode.number
    monkeypatch.setattr(encode, "number", lambda *arguments: calls.append(1) or number(*arguments))
    (file,) = xf.read(message).write_xspace(tmp_path)
    assert len(calls) < 100 and xf.read(file).stats.collect().height == 5000
