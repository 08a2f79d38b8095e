from pathlib import Path

import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import event, programs, rows, space, threads
from tests.test_edits import written
from tests.test_reading import put


def test_anonymizing_leaves_no_trace(tmp_path):
    text = 'HloModule m\nENTRY e { ROOT p = f32[] parameter(0), metadata={source_file="/home/ann/a.py"} }'
    stats = {
        "stack": spaces.Ref("/home/ann/a.py:1\n/home/ann/b.py:2"),
        "peer": "node7:80",
        "other": "node77 /x/home/annex",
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
        ("$src/a.py:3 f", "src/a.py:1\nsrc/b.py:2", "host0:80", "node77 /x/home/annex", b"")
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


def test_a_prefix_that_stays_is_reported():
    with pytest.warns(xf.XprofFramesWarning, match="1 texts or programs of h still hold a source prefix"):
        xf.read(saying("/mnt/home/ann/a.py", "h")).anonymize({"/home/ann/": ""})
