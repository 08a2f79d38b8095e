"""convert and scan."""

import contextlib
import gzip
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import fsspec
import polars as pl
import pyarrow.dataset
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.files.test_reading import put
from tests.spaces import environment, event, ignore_warnings, rows, space, threads
from xprof_frames.core import shard
from xprof_frames.store import manifests, parquet

pytestmark = ignore_warnings
EVERYTHING = [*spaces.TABLES, "diagnostics", "runs", *spaces.ANSWERS]


def small(time=10, **stats):
    return space(threads([event("a:A", 0, time, **stats)]), environment(10**18))


@pytest.fixture
def logs(tmp_path):
    for number, name in enumerate(["one/a", "one/b", "two/a"], 1):
        put(tmp_path / f"logs/{name}.xplane.pb", small(number))
    return tmp_path / "logs"


@pytest.mark.parametrize("files", [spaces.SAMPLES, spaces.REAL], ids=["samples", "public"])
@pytest.mark.slow
def test_scan_equals_read(files, tmp_path, monkeypatch):
    if not files:
        pytest.skip("the public profiles are not at hand")
    monkeypatch.setattr(shard, "SHARD_SIZE", 1 << 15)
    assert set(xf.convert(files, tmp_path)["status"]) == {"converted"}
    stored, read = xf.scan(tmp_path), xf.read(files)
    spaces.assert_same(stored, read, EVERYTHING)
    run = read.runs["run"][-1]
    for side in ("device", "host"):
        assert (
            oracle.differences(*(each.filter(run=run).op_metrics_db(side) for each in (stored, read))) == {}
        )
    assert rows(stored.filter(step=1).op_metrics("device"), "run", "self_time_ps") == rows(
        read.filter(step=1).op_metrics("device"), "run", "self_time_ps"
    )


@pytest.mark.parametrize("seed", range(0, 24, 3))
def test_scan_equals_read_on_generated_spaces(seed, tmp_path):
    sources = [spaces.random_space(seed + n) for n in range(3)]
    assert xf.convert(sources, tmp_path / "store")["cause"].to_list() == [None] * 3
    stored = xf.scan(tmp_path / "store")
    spaces.assert_same(stored, xf.read(sources), [*spaces.TABLES, "diagnostics", "op_metrics"])
    spaces.assert_same(xf.read(stored.write_xspace(tmp_path / "again")), xf.read(sources))


def test_other_readers_open_the_store(tmp_path):
    put(tmp_path / "logs/old/a.xplane.pb", small(3, size=1))
    put(tmp_path / "logs/new/a.xplane.pb", small(4, size=0.5, extra="x"))
    xf.convert(tmp_path / "logs", tmp_path / "s", tags={"commit": "3f"})
    query = f"""select run, tag_commit, duration_ps, size, extra from read_parquet('{tmp_path}/s/data/*/*/events.parquet', union_by_name = true)
        join '{tmp_path}/s/runs/*.parquet' using (run, host) order by run"""
    expected = [("new", "3f", 4, 0.5, "x"), ("old", "3f", 3, 1.0, None)]
    assert duckdb.sql(query).fetchall() == expected
    assert (
        rows(xf.scan(tmp_path / "s").events, "run", "tag_commit", "duration_ps", "size", "extra") == expected
    )
    totals = sorted(map(str, tmp_path.glob("s/data/*/*/totals.parquet")))
    assert (
        pl.read_parquet(totals)["time_ps"].to_list()
        == pyarrow.dataset.dataset(totals).to_table()["time_ps"].to_pylist()
        == [4, 3]
    )


def test_filters_and_columns_are_pushed_down(tmp_path, monkeypatch):
    xf.convert(spaces.SAMPLES[:3], tmp_path)
    stored, opened, read = xf.scan(tmp_path), [], parquet.read
    monkeypatch.setattr(
        parquet,
        "read",
        lambda file, columns=None: opened.append((file.location, columns)) or read(file, columns),
    )
    assert stored.op_metrics().height and stored.trend().height and repr(stored.filter(run="jax_cpu"))
    assert not opened
    stored.sql("select max(correlation_id) from events where run = 'synthetic_gpu' and duration_ps > 0")
    assert all("synthetic_gpu" in file.path for file, _ in opened)
    assert [columns for file, columns in opened if file.path.endswith("events.parquet")][1:] == [
        ["correlation_id"]
    ]


def test_converting_is_incremental(logs, tmp_path):
    store = tmp_path / "store"
    xf.convert(logs, store, tags={"config": "big"})
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*.parquet")}
    assert set(xf.convert(logs, store)["status"]) == {"unchanged"}
    assert before == {path: path.stat().st_mtime_ns for path in store.rglob("*.parquet")}

    put(logs / "one/a.xplane.pb", small(500))
    put(logs / "one/b.xplane.pb", small(2))
    put(logs / "one/c.xplane.pb", small(3))
    result = xf.convert(logs / "one", store, tags={"commit": 7})
    assert rows(result, "host", "status", "copy_of") == [
        ("a", "replaced", None),
        ("b", "unchanged", None),
        ("c", "converted", "two/a"),
    ]
    assert rows(xf.scan(store).op_metrics(), "run", "time_ps", "tag_commit", "tag_config") == [
        ("one", 505, "7", "big"),
        ("two", 3, None, "big"),
    ]
    assert len(list(store.glob("data/*/*"))) == 4
    assert xf.scan(store).filter(tag_commit="7").runs["run"].to_list() == ["one"]


def test_a_stored_run_keeps_its_name(logs, tmp_path):
    xf.convert(logs / "one", tmp_path / "store")
    put(tmp_path / "other/one/a.xplane.pb", small(9))
    assert xf.convert(tmp_path / "other/one", tmp_path / "store")["run"].to_list() == ["other/one"]
    assert rows(xf.convert([tmp_path / "other", logs], tmp_path / "store"), "run", "status") == [
        ("other/one", "unchanged"),
        ("one", "unchanged"),
        ("one", "unchanged"),
        ("two", "converted"),
    ]


def test_a_bad_profile_costs_only_itself(logs, tmp_path):
    bad = put(logs / "one/bad.xplane.pb", b"")
    result = xf.convert(logs, tmp_path / "store")
    assert rows(result.filter(status="failed"), "file", pl.col("cause").str.contains("0 bytes")) == [
        (str(bad), True)
    ]
    assert xf.scan(tmp_path / "store").runs["hosts"].to_list() == [["a", "b"], ["a"]]


def test_names_and_tags_are_data(tmp_path):
    names = ["../../escape", "/abs", "..", "a/../../b", "A", "a", "x" * 500, "*[?]", "nul\0"]
    for name in names:
        xf.convert(
            space(threads([event("a:A", 0, 1)]), hostnames=[name]),
            tmp_path / "deep/store",
            as_run=name,
            tags={"t": name},
        )
    assert [os.listdir(tmp_path), os.listdir(tmp_path / "deep")] == [["deep"], ["store"]]
    assert rows(xf.scan(tmp_path / "deep/store").op_metrics("host"), "run", "host", "tag_t") == [
        (name,) * 3 for name in sorted(names)
    ]
    with pytest.raises(xf.UsageError, match="tag's name"):
        xf.convert(small(), tmp_path / "deep/store", tags={"../x": 1})


def test_what_is_not_a_store(logs, tmp_path):
    store = tmp_path / "store"
    xf.convert(logs, store)
    stored = xf.scan(store)
    for call, message in [
        (lambda: xf.scan(logs), "is not a store"),
        (lambda: xf.scan(tmp_path / "nothing"), "no such file"),
        (lambda: xf.convert(logs, logs), "is not a store, and is not empty"),
        (lambda: xf.read(store), "open a store with scan"),
        (
            lambda: (
                next(store.glob("data/*/*/totals.parquet")).write_bytes(b"junk" * 9) and stored.op_metrics()
            ),
            "totals.parquet: is damaged",
        ),
        (lambda: shutil.rmtree(store / "data") or stored.events.collect(), r"scan\(\) it again"),
        (
            lambda: (
                (store / "xprof_frames_store.json").write_text(json.dumps({"format_version": 3}))
                and xf.scan(store)
            ),
            "format 3.*upgrade",
        ),
        (lambda: xf.convert(logs, store), "format 3.*upgrade"),
    ]:
        with pytest.raises(xf.FileError, match=message):
            call()


def test_a_callers_own_filesystem():
    memory = fsspec.filesystem("memory")
    memory.pipe("/bucket/logs/one/a.xplane.pb", small(5))
    assert rows(xf.read("/bucket/l*/*/*.pb", filesystem=memory).op_metrics(), "run", "time_ps") == [
        ("logs/one", 5)
    ]
    xf.convert("/bucket/logs", "/bucket/store", filesystem=memory, store_filesystem=memory)
    spaces.assert_same(
        xf.scan("/bucket/store", filesystem=memory), xf.read("/bucket/logs", filesystem=memory), EVERYTHING
    )


KILLED_AT_A_RENAME = """
import os, sys, xprof_frames as xf
from concurrent.futures import ThreadPoolExecutor
left, rename = int(sys.argv[1]), os.replace
def dying(*names):
    global left
    left -= 1
    if left == 0: os._exit(9)
    rename(*names)
    if left == 1: os._exit(9)
os.replace = dying
xf.convert(sys.argv[2], sys.argv[3], executor=ThreadPoolExecutor(1))
"""


@pytest.mark.parametrize("renames", [1, 4, 7, 11, 12, 14, 17, 18])
@pytest.mark.slow
def test_a_killed_convert_shows_no_half_written_run(renames, logs, tmp_path):
    store = tmp_path / "store"
    xf.convert(logs, store)
    for number, path in enumerate(sorted(logs.glob("*/*")), 1):
        put(path, small(1000 * number))
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, str(renames), logs, store]).returncode == 9
    )
    times = spaces.lookup(
        xf.scan(store).sql("select run, sum(duration_ps) as time from events group by run"), "run", "time"
    )
    assert times["one"] in (1 + 2, 1000 + 2000) and times["two"] in (3, 3000)
    xf.convert(logs, store)
    spaces.assert_same(xf.scan(store), xf.read(logs))
    assert len(list(store.glob("data/*/*"))) == 3


@pytest.mark.slow
def test_two_converts_at_once(tmp_path):
    for number in range(24):
        put(tmp_path / f"logs/run{number // 2}/h{number}.xplane.pb", small(number))
    command = [
        sys.executable,
        "-m",
        "xprof_frames",
        "convert",
        tmp_path / "logs",
        tmp_path / "store",
        "--workers",
        "1",
    ]
    assert [each.wait() for each in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    spaces.assert_same(xf.scan(tmp_path / "store"), xf.read(tmp_path / "logs"), ["events", "op_metrics"])


def test_two_converts_of_different_hosts_of_one_run(logs, tmp_path, monkeypatch):
    """Each waits for the other between reading the manifest and writing it, which only a lock breaks."""
    meeting, commit = threading.Barrier(2), manifests.Store.commit

    def late_commit(store, entries):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(1)
        commit(store, entries)

    monkeypatch.setattr(manifests.Store, "commit", late_commit)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: xf.convert(logs / f"one/{name}.xplane.pb", tmp_path / "store"), "ab"))
    assert rows(xf.scan(tmp_path / "store").runs, "hosts") == [(["a", "b"],)]


def test_a_host_that_is_zipped_or_linked_later_is_stored_once(logs, tmp_path):
    store, plain = tmp_path / "store", logs / "two/a.xplane.pb"
    xf.convert(logs / "two", store, as_run="x")
    (tmp_path / "link").symlink_to(logs / "two")
    assert rows(xf.convert(tmp_path / "link", store, as_run="x"), "host", "status") == [("a", "unchanged")]
    put(logs / "two/a.xplane.pb.gz", gzip.compress(plain.read_bytes()))
    plain.unlink()
    assert rows(xf.convert(logs / "two", store, as_run="x"), "host", "status") == [("a", "replaced")]
    assert xf.scan(store).op_metrics()["time_ps"].to_list() == [3]


@pytest.mark.parametrize("on_error", ["skip", "salvage"])
def test_a_store_knows_that_a_run_is_incomplete(on_error, logs, tmp_path):
    put(logs / "one/b.xplane.pb", small(2)[:-3])
    xf.convert(logs, tmp_path / "store", on_error=on_error)
    stored, read = xf.scan(tmp_path / "store"), xf.read(logs, on_error=on_error)
    spaces.assert_same(stored, read, ["diagnostics"])
    assert "INCOMPLETE" in stored.filter(run="one").anonymize().summary()
    assert "INCOMPLETE" not in stored.filter(run="two").summary()
    put(logs / "one/b.xplane.pb", small(2))
    xf.convert(logs, tmp_path / "store")
    assert not xf.scan(tmp_path / "store").diagnostics.collect().height


def test_a_new_tag_does_not_rewrite_history(logs, tmp_path):
    def tags_after(source, commit):
        xf.convert(source, tmp_path / "store", tags={"commit": commit})
        return xf.scan(tmp_path / "store").runs["tag_commit"].to_list()

    assert tags_after(logs / "one", "old") == ["old"]
    with pytest.warns(xf.XprofFramesWarning, match="1 unchanged runs keep their tags"):
        assert tags_after(logs, "new") == ["old", "new"]
    assert tags_after(logs / "one", "mended") == ["mended", "new"]


@pytest.mark.parametrize("name", ["store_v1", "store_v2"])
def test_the_stores_of_each_format_open_whole(name):
    """Never make these stores again: they stand for what users have on their disks."""
    stored = xf.scan(spaces.DATA / name)
    assert rows(stored.runs, "run", "hosts", "tag_commit") == [
        ("gpu", ["host0"], "3f2a"),
        ("odd", ["h"], "3f2a"),
        ("tpu", ["host0", "host1"], "3f2a"),
    ]
    sources = xf.read(spaces.DATA / "store_v1_inputs")
    spaces.assert_same(stored, sources, EVERYTHING, ignore=["tag_commit", "file", "files"])
