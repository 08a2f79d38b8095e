"""Small files are converted together, and stored as if each had been alone."""

from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests import spaces
from tests.files.test_reading import put
from tests.store.test_store import small
from xprof_frames.files.sources import Input
from xprof_frames.store import parts, storing
from xprof_frames.store.planning import Task


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of hosts in each batch of several."""
    sizes, write = [], parts.write

    def counting(hosts, folders):
        if len(hosts) > 1:
            sizes.append(len(hosts))
        return write(hosts, folders)

    monkeypatch.setattr(parts, "write", counting)
    return sizes


def contents(store):
    return {file.relative_to(store): file.read_bytes() for file in store.rglob("*.parquet")}


def test_together_they_give_the_files_that_they_give_alone(tmp_path, batch_sizes, monkeypatch):
    xf.convert(spaces.SAMPLES, tmp_path / "together", as_run="all")
    assert batch_sizes == [5]
    monkeypatch.setattr(storing, "_BATCH_FILES", 1)
    xf.convert(spaces.SAMPLES, tmp_path / "alone", as_run="all")
    assert batch_sizes == [5]
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


@pytest.mark.parametrize("row_group", [1 << 19, 1 << 10])
def test_hosts_with_the_same_columns_get_their_own_rows(tmp_path, batch_sizes, monkeypatch, row_group):
    monkeypatch.setattr(parts, "_MOST_GROUP_ROWS", row_group)
    samples = {Path(file).parent.name: Path(file) for file in spaces.SAMPLES}
    tpus = ["synthetic_tpu", "synthetic_tpu_slower"]
    for number, name in enumerate([*tpus, "synthetic_gpu", *tpus]):
        put(tmp_path / f"logs/r{number}/h{number}.xplane.pb.gz", samples[name].read_bytes())
    xf.convert(tmp_path / "logs", tmp_path / "together")
    assert batch_sizes == [5]
    monkeypatch.setattr(storing, "_BATCH_FILES", 1)
    xf.convert(tmp_path / "logs", tmp_path / "alone")
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


@spaces.ignore_warnings
def test_odd_hosts_get_the_files_that_they_get_alone(tmp_path, batch_sizes, monkeypatch):
    no_events = spaces.space(spaces.threads([]))
    # Neighbours with one seed have the same columns, and so are built as one table.
    for number, data in enumerate([*(spaces.random_space(n // 2) for n in range(10)), no_events, no_events]):
        put(tmp_path / f"logs/r{number:02}/h.xplane.pb", data)
    xf.convert(tmp_path / "logs", tmp_path / "together")
    assert batch_sizes == [12]
    monkeypatch.setattr(storing, "_BATCH_FILES", 1)
    xf.convert(tmp_path / "logs", tmp_path / "alone")
    together, alone = contents(tmp_path / "together"), contents(tmp_path / "alone")
    assert together.keys() == alone.keys()
    for file in together:
        if file.name == "totals.parquet":  # its rows have no order of their own
            assert_frame_equal(
                pl.read_parquet(together[file]),
                pl.read_parquet(alone[file]),
                check_row_order=False,
                check_exact=True,
            )
        else:
            assert together[file] == alone[file]
    spaces.assert_same(xf.scan(tmp_path / "together"), xf.scan(tmp_path / "alone"), ["op_metrics"])


@pytest.mark.parametrize(
    ("name", "kilobytes", "has_workers", "expected"),
    [
        ("a.pb", [1] * 100, False, [64, 36]),
        ("a.pb", [1] * 100, True, [25] * 4),
        ("a.pb", [1] * 3, True, [1] * 3),
        ("a.pb", [1, 1, 1024, 1024, 1, 1], False, [2, 1, 1, 2]),
        ("a.pb", [512] * 40, False, [32, 8]),
        ("a.pb.gz", [512] * 6, False, [4, 2]),
    ],
)
def test_a_batch_is_bounded_by_files_and_bytes(name, kilobytes, has_workers, expected, monkeypatch):
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 4)
    inputs = [Input(bytes(size << 10), name) for size in kilobytes]
    batches = storing.batches([Task(each, "host", "", None, None) for each in inputs], has_workers)
    assert list(map(len, batches)) == expected
    assert [position for batch in batches for position in batch] == list(range(len(inputs)))


def test_a_bad_file_costs_only_itself(tmp_path, batch_sizes):
    for number in range(4):
        put(tmp_path / f"logs/r{number}/h.xplane.pb", small(number) if number != 2 else b"\n\x7fcut")
    found = xf.convert(tmp_path / "logs", tmp_path / "store")
    assert found["status"].to_list() == ["converted", "converted", "failed", "converted"]
    assert batch_sizes == [2]
    times = xf.scan(tmp_path / "store").op_metrics().select("run", "time_ps")
    assert times.rows() == [("r0", 0), ("r1", 1), ("r3", 3)]
