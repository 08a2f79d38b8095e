"""A large profile is worked on in pieces. Small ones are cut up here, to see that this changes nothing."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests import spaces
from xprof_frames.formats.scanning import line_pieces, scanner
from xprof_frames.formats.space import Space
from xprof_frames.support import arrays


def test_runs_start_where_any_column_changes():
    assert arrays.run_starts(np.array([1, 1, 1, 2, 2]), np.array([5, 6, 6, 6, 6])).tolist() == [0, 1, 3]
    assert arrays.run_starts(np.array([])).tolist() == []


@pytest.mark.parametrize("kept", ["0000000", "1111111", "1100111", "0011100", "1010101"])
def test_slices_keep_what_a_filter_keeps(kept, monkeypatch):
    monkeypatch.setattr(arrays, "_LONG_RUN", 1)
    found = arrays.filtered(pl.DataFrame({"row": range(7)}), np.array([each == "1" for each in kept]))
    assert found["row"].to_list() == [row for row, each in enumerate(kept) if each == "1"]


@pytest.mark.parametrize("sample", ["synthetic_tpu", "synthetic_gpu"])
def test_answers_do_not_depend_on_the_pieces(sample, monkeypatch):
    def results():
        found = xf.example(sample)
        return [found.steps(), found.overlap(), found.idle_causes(), found.overview()]

    whole, batches = results(), Space.batches
    monkeypatch.setattr(arrays, "_LONG_RUN", 1)
    monkeypatch.setattr(Space, "batches", lambda space, lines, size=0: batches(space, lines, 2))
    for expected, found in zip(whole, results(), strict=True):
        assert_frame_equal(found, expected, rel_tol=1e-12)


@pytest.mark.parametrize(
    "decoy", [b"", b"\x22\x02\x08\x01" * 100], ids=["plain", "with a stat that looks like events"]
)
def test_a_long_line_is_scanned_in_pieces(decoy, monkeypatch):
    events = [spaces.event(f"e{n % 7}", 10 * n, 5, n=n, blob=decoy or b"x") for n in range(3000)]
    data = spaces.space(spaces.plane("/host:CPU", {"short": events[:3], "long": events}, timestamp_ns=5))
    whole, cuts = xf.read(data), []
    monkeypatch.setattr(scanner, "_TASK_BYTES", 1)
    monkeypatch.setattr(
        line_pieces, "joined", lambda *given, joined=line_pieces.joined: cuts.append(1) or joined(*given)
    )
    spaces.assert_same(xf.read(data), whole, ["events", "lines", "stats"])
    assert bool(cuts) != bool(decoy)


def test_a_kernel_is_one_op_however_many_pieces_its_line_has(monkeypatch):
    kernels = [spaces.event("kernel", 10 * n, 5, hlo_op="fusion", hlo_module="jit_f") for n in range(3000)]
    monkeypatch.setattr(scanner, "_TASK_BYTES", 1)
    [shard] = spaces.profile(spaces.plane("/device:GPU:0", {"Stream #1": kernels}))._shards
    assert len(set(shard.space.event_stats["hlo_op"].bits.tolist())) == 1
