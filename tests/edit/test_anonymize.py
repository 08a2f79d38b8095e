import base64
import gzip
import re
from pathlib import Path

import pytest

import xprof_frames as xf
from tests import spaces
from tests.edit.test_edits import written
from tests.files.test_reading import put
from tests.spaces import event, programs, rows, space, threads
from xprof_frames.proto.xplane_pb2 import XSpace


def test_anonymizing_leaves_no_trace(tmp_path):
    text = 'HloModule m\nENTRY e { ROOT p = f32[] parameter(0), metadata={source_file="/home/ann/a.py"} }'
    stats = {
        "stack": spaces.Ref("/home/ann/a.py:1\n/home/ann/b.py:2"),
        "peer": "node7:80",
        "other": "node77 and/or",
        "blob": b"\n\x05node7",
    }
    data = space(
        threads([event("$/home/ann/a.py:3 f", **stats)]),
        programs({1: text}),
        hostnames=["node7"],
        warnings=["node7: slow"],
    )
    found = xf.read(written(xf.read(data).anonymize({"/home/ann/": "src/"}), tmp_path))
    assert rows(found.events, "name", *stats) == [
        ("$src/a.py:3 f", "src/a.py:1\nsrc/b.py:2", "host0:80", "node77 and/or", b"")
    ]
    assert rows(found.hlo, "source_file") == [("src/a.py",)]
    assert not any(
        secret in (tmp_path / "out.xplane.pb").read_bytes().replace(b"node77", b"")
        for secret in (b"node7", b"/home/ann/")
    )


def saying(text, *hostnames):
    return space(threads([event("e", says=text)]), hostnames=hostnames)


@pytest.mark.parametrize(
    "edit", [lambda p: p, xf.merge, lambda p: p.filter(host="first")], ids=["whole", "merged", "filtered"]
)
def test_no_name_outlasts_an_edit(edit, tmp_path):
    put(tmp_path / "in/first.xplane.pb", saying("secretA,secretA,secretB", "secretA"))
    put(tmp_path / "in/secretB.xplane.pb", saying("secretB"))
    found = edit(xf.read(tmp_path / "in")).anonymize()
    data = b"".join(Path(file).read_bytes() for file in found.write_xspace(tmp_path / "out"))
    assert b"says" in data and b"secret" not in data and b"first" not in data
    assert "secret" not in str(found.runs.rows())


def test_nothing_is_replaced_twice_and_planes_keep_their_kind():
    hosts = [saying(f"{name} /a/x /b/y file:///a/z -I/a/i", name) for name in ("CPU", "host0", "host1")]
    found = xf.read(hosts).anonymize({"/a/": "/b/", "/b/": "/c/"})
    assert rows(found.events, "plane", "says") == [
        ("/host:CPU", f"host{n} /b/x /c/y file:///b/z -I/b/i") for n in range(3)
    ]


def anonymous_bytes(profile, folder):
    return b"".join(Path(file).read_bytes() for file in profile.anonymize().write_xspace(folder))


@pytest.mark.parametrize(
    ("path", "left"),
    [
        ("/mnt/home/ann/proj/a.py:3", "src/a.py:3"),
        ("/home/ann/My Project/a.py", "src/a.py"),
        ("C:\\Users\\ann\\proj\\a.py", "src/a.py"),
        ("/home/ann/.venv/lib/python3.12/site-packages/jax/api.py", "site-packages/jax/api.py"),
        ("gs://ann-bucket/data/a.py", "src/a.py"),
        ("jit(f)/layer/mul", "jit(f)/layer/mul"),
    ],
)
def test_with_no_arguments_paths_lose_their_roots(path, left):
    assert rows(xf.read(saying(path, "h")).anonymize().events, "says") == [(left,)]


def test_a_user_and_the_short_name_of_a_machine_go_too():
    found = xf.read(saying("ann at node7 ran /home/ann/p/a.py", "node7.lab.example")).anonymize()
    assert rows(found.events, "run", "says") == [("run0", "user at host0 ran src/a.py")]


@pytest.mark.parametrize("name", ["traces/rocm_jax_conv_older", "h100/lm_base"])
def test_a_real_profile_keeps_its_lines_and_no_path(name, tmp_path):
    profile = xf.read(spaces.h100("lm_base") if "h100" in name else spaces.shared(name))
    data = anonymous_bytes(profile, tmp_path)
    assert not re.search(rb"/(home|usr|opt|root|tmp|workspace)/", data)
    before, after = (each.op_metrics().sort("program_id", "name") for each in (profile, xf.read(tmp_path)))
    assert after.drop("run", "source_file", "long_name", "source_stack", strict=False).equals(
        before.drop("run", "source_file", "long_name", "source_stack", strict=False)
    )
    assert after["source_file"].n_unique() == before["source_file"].n_unique()
    assert profile.runs["run"].item() not in str(list(tmp_path.rglob("*")))


def test_encoded_kernels_and_packed_stats_tell_nothing(tmp_path):
    bytecode = b"ML\xefR" + bytes(range(90)) + b"/home/ann/kernel.py"
    mosaic = base64.b64encode(bytecode).decode()
    triton = 'ir = "ML\\EFR\\0D\\00\\01/home/ann/kernel.py\\00"'
    text = f'HloModule m\nENTRY e {{ ROOT c = f32[] custom-call(), custom_call_target="t", backend_config={{"body":"{mosaic}"}} }}'
    events = [
        event(f'%c = f32[] custom-call(), backend_config={{"body":"{mosaic}"}}', config=triton, packed="")
    ]
    message = XSpace(planes=[threads(events), programs({1: text})])
    message.planes[0].lines[0].events[0].stats[1].compressed_str_value = gzip.compress(b"/home/ann/a.py")
    data = anonymous_bytes(xf.read(message), tmp_path)
    assert b"custom-call" in data and b"ann" not in data and mosaic[-30:].encode() not in data
    assert rows(xf.read(tmp_path).events, "packed") == [("src/a.py",)]
