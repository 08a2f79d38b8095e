"""A store that is damaged, given duplicates, or looked after."""

import fcntl
import gzip
import json
import os
import random
import shutil
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import sleep

import fsspec
import polars as pl
import pyarrow.fs
import pytest

import xprof_frames as xf
from tests import spaces
from tests.files.test_reading import put
from tests.spaces import event, ignore_warnings, rows, space, threads
from tests.store.test_store import small
from xprof_frames import cli
from xprof_frames.files.locations import Location
from xprof_frames.store import checksums, manifests, parquet

pytestmark = ignore_warnings
OLD_INPUTS = spaces.DATA / "store_v1_inputs"
TIMES = [("one", 1 + 2), ("two", 3)]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    for number, name in enumerate(["one/a", "one/b", "two/a"], 1):
        put(folder / f"logs/{name}.xplane.pb", small(number))
    xf.convert(folder / "logs", folder / "store")
    return folder


@pytest.fixture
def logs(converted):
    return converted / "logs"


@pytest.fixture
def store(converted, tmp_path):
    return shutil.copytree(converted / "store", tmp_path / "store")


@pytest.fixture
def old_store(tmp_path):
    return shutil.copytree(spaces.DATA / "store_v1", tmp_path / "old")


def times(store, **options):
    return rows(xf.scan(store, **options).op_metrics(), "run", "time_ps")


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def flip(file, bit=100):
    file.write_bytes(flipped(file.read_bytes(), bit))
    return file


def one(store, pattern):
    return min(store.glob(pattern))


def duplicates(store):
    return xf.scan(store).diagnostics.filter(kind="duplicate").collect()["message"].to_list()


# Checksums


@pytest.mark.parametrize("flips", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_a_flipped_bit_gives_the_right_result_or_names_its_file(flips, tmp_path):
    def everything():
        stored = xf.scan(tmp_path)
        return [
            stored.op_metrics(),
            stored.trend("step_time_ps"),
            stored.events.collect(),
            stored.stats.collect(),
        ]

    xf.convert(OLD_INPUTS / "tpu/host0.xplane.pb.gz", tmp_path)
    truth, files = (
        everything(),
        sorted(file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size),
    )
    assert len(files) == 9
    for file in files:
        whole, errors = file.read_bytes(), 0
        for bit in random.Random(file.name).sample(range(8 * len(whole)), flips):
            file.write_bytes(flipped(whole, bit))
            try:
                assert all(map(pl.DataFrame.equals, everything(), truth))
            except xf.FileError as error:
                assert error.file == str(file) or "upgrade" in error.cause
                errors += 1
        assert errors == flips or file.suffix == ".json"
        file.write_bytes(whole)


@pytest.mark.parametrize("filesystem", [None, pyarrow.fs.LocalFileSystem()], ids=["local", "remote"])
def test_a_large_file_is_verified_by_column(filesystem, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_SMALL_BYTES", 64)
    frame = pl.DataFrame({"a": range(50), "a.b": [0.5] * 50, "list": [[1, 2]] * 50})
    folder = Location.of(tmp_path / "key/part", filesystem)
    parquet.write_table(folder, "t", [frame[:20], frame[20:]])
    file, path = parquet.File(folder / "t.parquet", "key/part/t"), tmp_path / "key/part/t.parquet"
    whole, spared = path.read_bytes(), 0
    for byte in range(0, len(whole), 7):
        path.write_bytes(flipped(whole, 8 * byte + byte % 8))
        with pytest.raises(xf.FileError, match="is damaged"):
            parquet.read(file)
        try:
            assert parquet.read(file, ["a.b", "list"]).equals(frame.drop("a"))
            spared += 1
        except xf.FileError:
            pass
    assert spared


def test_hosts_that_are_read_together_are_verified(store):
    file = one(store, "data/one-*/*/totals.parquet")
    flip(file, 8 * file.read_bytes().index(b"parquet-cpp"))  # the writer's name, which decodes all the same
    with pytest.raises(xf.FileError, match=f"{file}: is damaged"):
        times(store)


def test_a_file_of_another_host_is_damage(store):
    shutil.copy(*store.glob("data/one-*/*/totals.parquet"))
    with pytest.raises(xf.FileError, match=r"is damaged \(it was written as one-"):
        times(store)


def test_map_profiles_names_the_damaged_files(store):
    files = [flip(one(store, "runs/two-*")), flip(one(store, "data/one-*/*/totals.parquet"))]
    frame, failures = xf.map_profiles(xf.Profile.op_metrics, store)
    assert frame.height == 1
    assert failures["file"][0] == str(files[0]) and str(files[1]) in failures["cause"][1]


# Repair


@pytest.mark.parametrize("harm", [flip, os.remove])
@pytest.mark.parametrize("table", ["events", "steps"])
def test_convert_repairs_a_part(harm, table, logs, store):
    file = one(store, f"data/two-*/*/{table}.parquet")
    harm(file)
    assert rows(xf.check_store(store).filter(status="damaged"), "run", "file") == [("two", str(file))]
    assert xf.convert(logs, store)["status"].to_list() == ["unchanged", "unchanged", "repaired"]
    assert xf.check_store(store)["status"].to_list() == ["ok"] * 3
    assert times(store) == TIMES


@pytest.mark.parametrize("harm", [flip, os.remove])
def test_convert_repairs_the_marker(harm, logs, store):
    harm(store / "xprof_frames_store.json")
    assert set(xf.convert(logs, store)["status"]) == {"unchanged"}
    assert times(store) == TIMES


@pytest.mark.parametrize(("name", "status"), [("a", "repaired"), ("renamed", "converted")])
def test_a_copy_repairs_its_original(name, status, store, tmp_path):
    shutil.rmtree(one(store, "data/two-*"))
    copy = put(tmp_path / f"{name}.xplane.pb.gz", gzip.compress(small(3)))
    assert xf.convert(copy, store, as_run="two")["status"].to_list() == [status]
    assert times(store) == TIMES


@pytest.mark.parametrize("harm", [flip, lambda file: file.write_bytes(b"")], ids=["flipped", "empty"])
def test_a_bad_manifest_costs_only_its_run(harm, logs, store):
    harm(manifest := one(store, "runs/one-*"))
    with pytest.warns(xf.XprofFramesWarning, match=manifest.name):
        stored = xf.scan(store)
    assert rows(stored.diagnostics, "run", "severity", "file") == [("one", "error", str(manifest))]
    assert times(store) == TIMES[1:] and "INCOMPLETE" not in stored.summary()
    assert xf.clean_store(store) == []
    with pytest.warns(xf.XprofFramesWarning, match="only the files and tags that were given"):
        xf.convert(logs, store)
    assert times(store) == TIMES


def test_a_bad_manifest_of_format_1_leaves_the_other_runs(old_store):
    manifest = one(old_store, "runs/odd-*")
    whole = manifest.read_bytes()
    for bit in random.Random(0).sample(range(8 * len(whole)), 150):
        manifest.write_bytes(flipped(whole, bit))
        assert {"gpu", "tpu"} <= {host.run for host in xf.scan(old_store)._hosts}


def test_the_files_of_macos_cost_nothing(logs, store, tmp_path):
    for path in list(store.rglob("*")):
        put(path.with_name(f"._{path.name}"), b"\0\5\26\7")
    with warnings.catch_warnings(action="error"):
        assert times(store) == TIMES
        assert set(xf.convert(logs, store)["status"]) == {"unchanged"}
        assert set(xf.check_store(store)["status"]) == {"ok"}
    put(tmp_path / "new/.DS_Store", b"\0")
    xf.convert(small(4), tmp_path / "new", as_run="._x")
    assert times(tmp_path / "new") == [("._x", 4)]


def test_without_a_modification_time_the_content_decides(tmp_path):
    memory, path = fsspec.filesystem("memory"), f"{tmp_path}/run/a.xplane.pb"
    for time, status in [(5, "converted"), (5, "unchanged"), (6, "replaced")]:
        memory.pipe(path, small(time))
        assert xf.convert(path, tmp_path / "store", filesystem=memory)["status"].item() == status
        assert times(tmp_path / "store") == [("run", time)]


@pytest.mark.parametrize("folder", ["data", "runs"])
def test_a_store_that_cannot_be_written_is_named(folder, logs, store):
    shutil.rmtree(store / folder)
    put(store / folder, b"")
    with pytest.raises(xf.FileError, match=r"cannot be written|Not a directory") as caught:
        xf.convert(logs, store)
    assert caught.value.file.startswith(str(store)) and str(logs) not in str(caught.value)


# Duplicates


@pytest.mark.parametrize("name", ["a.xplane.pb", "a.xplane.pb.gz", "0.xplane.pb.gz"])
def test_a_copy_from_another_path_counts_once(name, store, tmp_path):
    copy = put(tmp_path / name, gzip.compress(small(1)) if name.endswith("gz") else small(1))
    for _ in range(2):
        result = xf.convert(copy, store, as_run="one")
        assert rows(result, "host", "status", "copy_of") == [("a", "duplicate", "one/a")]
        assert duplicates(store) == [f"{copy} is a copy of this capture, and was left out"]
    assert times(store) == TIMES and len(list(store.glob("data/*/*"))) == 3
    put(copy, small(100))
    assert xf.convert(copy, store, as_run="one")["status"].item() == "converted"
    assert times(store)[0] == ("one", 103) and not duplicates(store)


def test_copies_in_one_folder_count_once_until_they_differ(tmp_path):
    logs, store = tmp_path / "run", tmp_path / "store"
    put(logs / "a (1).xplane.pb", small(5))
    put(logs / "a.xplane.pb.gz", gzip.compress(small(5)))
    assert rows(xf.convert(logs, store), "host", "status") == [("a", "duplicate"), ("a", "converted")]
    assert times(store) == [("run", 5)]
    put(logs / "a.xplane.pb.gz", gzip.compress(small(700)))
    assert xf.convert(logs, store)["status"].to_list() == ["converted", "replaced"]
    assert times(store) == [("run", 705)] and not duplicates(store)


def test_map_profiles_counts_a_copy_once(tmp_path):
    put(tmp_path / "a.xplane.pb", small(5))
    copy = put(tmp_path / "a.xplane.pb.gz", gzip.compress(small(5)))
    put(tmp_path / "b.xplane.pb", small(6))
    with pytest.warns(xf.XprofFramesWarning, match=f"{copy} is a copy"):
        assert rows(xf.map_profiles(xf.Profile.op_metrics, tmp_path).frame, "host", "time_ps") == [
            ("a", 5),
            ("b", 6),
        ]


def test_a_file_that_has_moved_is_still_its_host(tmp_path):
    store = tmp_path / "store"
    xf.convert(put(tmp_path / "here/a.xplane.pb", small(5)), store, as_run="x")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert xf.convert(moved, store, as_run="x")["status"].item() == "unchanged"
    put(moved / "a.xplane.pb", small(600))
    assert xf.convert(moved, store, as_run="x")["status"].item() == "replaced"
    assert times(store) == [("x", 600)]


def test_hosts_that_differ_in_one_stat_both_count(tmp_path):
    xf.convert([small(5, size=1), small(5, size=2)], tmp_path, as_run="x")
    assert times(tmp_path) == [("x", 10)]


def test_a_copied_manifest_counts_once(logs, store):
    manifest = one(store, "runs/one-*")
    copy = shutil.copy(manifest, manifest.with_stem(f"{manifest.stem} (1)"))
    assert times(store) == TIMES
    assert duplicates(store) == [f"{copy} is a copy of the run's manifest, and was left out"]
    assert "INCOMPLETE" not in xf.scan(store).filter(run="one").summary()
    manifest.unlink()
    assert times(store) == TIMES and not duplicates(store)
    xf.convert(small(40), store, as_run="one")
    assert times(store)[0] == ("one", 43)


def test_format_1_knows_a_copy_of_its_gzip_input(old_store, tmp_path):
    content = gzip.decompress((OLD_INPUTS / "tpu/host0.xplane.pb.gz").read_bytes())
    result = xf.convert(put(tmp_path / "copy.xplane.pb", content), old_store, as_run="tpu")
    assert rows(result, "status", "copy_of") == [("duplicate", "tpu/host0")]
    assert xf.scan(old_store).runs["hosts"][-1].to_list() == ["host0", "host1"]


def test_a_capture_that_format_1_holds_twice_counts_once(old_store):
    store = manifests.Store(Location.of(old_store))
    (entry,) = store.index().runs["gpu"]
    store.commit([entry, replace(entry, host="host0-2", origin="elsewhere", file="elsewhere")])
    assert xf.scan(old_store).filter(run="gpu").runs["hosts"].to_list() == [["host0"]]
    assert duplicates(old_store) == ["elsewhere is a copy of this capture, and was left out"]


def test_format_1_takes_new_runs_and_is_repaired(old_store):
    assert set(xf.check_store(old_store)["status"]) == {"readable"}
    one(old_store, "data/gpu-*/*/lines.parquet").write_bytes(b"junk")
    xf.convert(space(threads([event("a:A", 0, 9)])), old_store, as_run="new")
    assert xf.convert(OLD_INPUTS / "gpu", old_store, as_run="gpu")["status"].item() == "repaired"
    assert xf.check_store(old_store)["status"].to_list() == ["ok", "ok", *["readable"] * 3]
    assert json.loads((old_store / "xprof_frames_store.json").read_text()) == {"format_version": 2}
    earlier = xf.scan(old_store).filter(run=["gpu", "odd", "tpu"])
    spaces.assert_same(earlier, xf.read(OLD_INPUTS), ["events", "op_metrics"], ["tag_commit"])


# Upkeep


@pytest.mark.parametrize(
    "harm", [flip, lambda file: shutil.copy(file, file.with_stem("copy"))], ids=["bad", "copied"]
)
def test_a_run_is_removed_whole(harm, store):
    harm(one(store, "runs/one-*"))
    xf.remove_run(store, "one")
    assert rows(xf.check_store(store), "run", "status") == [("two", "ok")]
    with pytest.raises(xf.UsageError, match=r"unknown run 'one'\. Available: two"):
        xf.remove_run(store, "one")


def test_cleaning_takes_only_what_nothing_names(store):
    one(store, "runs/two-*").unlink()
    notes = put(store / "data/notes/mine.txt", b"")
    unused = [str(one(store, "data/two-*/*")), str(put(store / f"runs/.{'0' * 32}.partial", b""))]
    assert xf.check_store(store).filter(status="unused")["file"].to_list() == unused
    assert xf.clean_store(store) == unused
    assert notes.exists() and not any(map(os.path.exists, unused)) and times(store) == TIMES[:1]


def test_without_a_lock_cleaning_spares_what_is_recent(store):
    remote = {"filesystem": pyarrow.fs.LocalFileSystem()}
    one(store, "runs/one-*").unlink()
    old, recent = sorted(store.glob("data/one-*/*"))
    for file in old.iterdir():
        os.utime(file, (1e9, 1e9))
    with pytest.warns(xf.XprofFramesWarning, match="kept 1 "):
        assert xf.clean_store(store, **remote) == [str(old)]
    assert xf.clean_store(store, force=True, **remote) == [str(recent)]
    assert times(store, **remote) == TIMES[1:]


def test_nothing_is_deleted_under_a_running_convert(store, monkeypatch):
    commit, refusals = manifests.Store.commit, []

    def late_commit(*arguments):
        for delete in (xf.clean_store, lambda path: xf.remove_run(path, "one")):
            with pytest.raises(xf.FileError, match="a convert is running") as caught:
                delete(store)
            refusals.append(caught.value.file)
        commit(*arguments)

    monkeypatch.setattr(manifests.Store, "commit", late_commit)
    xf.convert(small(4), store, as_run="z")
    assert refusals == [str(store)] * 2 and times(store) == [*TIMES, ("z", 4)]


def test_locks_are_on_files_that_are_open_for_writing(store, monkeypatch):
    """NFS shares no other lock between machines."""
    flock, locked = fcntl.flock, []

    def on_nfs(handle, mode):
        locked.append(
            (stat.S_ISREG(os.fstat(handle).st_mode), fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE)
        )
        flock(handle, mode)

    monkeypatch.setattr(fcntl, "flock", on_nfs)
    xf.convert(small(4), store, as_run="z")
    xf.clean_store(store)
    assert set(locked) == {(True, os.O_RDWR)}


@pytest.mark.slow
def test_two_converts_of_one_run_to_a_bucket_keep_all_hosts(tmp_path, monkeypatch):
    commit, remote = manifests.Store.commit, {"store_filesystem": pyarrow.fs.LocalFileSystem()}
    files = [put(tmp_path / f"job/host{n}.xplane.pb", small(n + 1)) for n in range(3)]
    xf.convert(files[0], tmp_path / "bucket", **remote)
    pauses = iter([2])

    monkeypatch.setattr(
        manifests.Store, "commit", lambda *arguments: sleep(next(pauses, 0)) or commit(*arguments)
    )
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda file: xf.convert(file, tmp_path / "bucket", **remote), files[1:]))
    assert xf.scan(tmp_path / "bucket").runs["hosts"].to_list() == [["host0", "host1", "host2"]]


def test_the_subcommands(store, capsys):
    assert cli.main(["check-store", str(store)]) == 0
    file = flip(one(store, "data/two-*/*/lines.parquet"))
    assert cli.main(["check-store", str(store)]) == 1
    assert f"error: {file}: is damaged" in capsys.readouterr().err
    assert cli.main(["remove-run", str(store)]) == 2
    assert cli.main(["remove-run", str(store), "two"]) == 0
    half = put(store / f".{'0' * 32}.partial", b"")
    assert cli.main(["clean-store", str(store)]) == 0
    assert not half.exists() and times(store) == TIMES[:1]
