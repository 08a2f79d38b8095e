"""Small files are converted together, and stored as if each had been alone."""

from pathlib import Path

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.test_reading import put
from tests.test_store import small
from xprof_frames.store import parts, storing


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of hosts in each batch of several, on a machine with one thread."""
    sizes, write = [], parts.write

    def counting(hosts, folders):
        if len(hosts) > 1:
            sizes.append(len(hosts))
        return write(hosts, folders)

    monkeypatch.setattr(pl, "thread_pool_size", lambda: 1)
    monkeypatch.setattr(parts, "write", counting)
    return sizes


def contents(store):
    return {file.relative_to(store): file.read_bytes() for file in store.rglob("*.parquet")}


def test_together_they_give_the_files_that_they_give_alone(tmp_path, batch_sizes, monkeypatch):
    xf.convert(spaces.SAMPLES, tmp_path / "together", as_run="all")
    assert batch_sizes == [5]
    monkeypatch.setattr(storing, "_TOGETHER", 1)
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
    monkeypatch.setattr(storing, "_TOGETHER", 1)
    xf.convert(tmp_path / "logs", tmp_path / "alone")
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


def test_a_bad_file_costs_only_itself(tmp_path, batch_sizes):
    for number in range(4):
        put(tmp_path / f"logs/r{number}/h.xplane.pb", small(number) if number != 2 else b"\n\x7fcut")
    found = xf.convert(tmp_path / "logs", tmp_path / "store")
    assert found["status"].to_list() == ["converted", "converted", "failed", "converted"]
    assert batch_sizes == [2]
    times = xf.scan(tmp_path / "store").op_metrics().select("run", "time_ps")
    assert times.rows() == [("r0", 0), ("r1", 1), ("r3", 3)]
