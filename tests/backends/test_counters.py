"""Hardware counters are samples, and no kernels."""

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import event, h100, plane, profile, rows


def test_a_real_capture_with_counters():
    found = xf.read(h100("lm_counters"))
    assert found.idle()["idle_share"].item() < 0.02
    assert found.counters.select(pl.col("counter").n_unique(), pl.len()).collect().row(0) == (4, 4 * 828)
    steps = found.steps()
    assert steps["measured_bytes"].to_list() == pytest.approx([65e9] * 5, rel=0.01)
    assert steps["estimated_bytes"].to_list() == pytest.approx([65e9] * 5, rel=0.1)
    assert steps["tensor_core_share"].to_list() == pytest.approx(
        found.utilization("step")["hfu"].to_list(), rel=0.15
    )


def test_a_step_takes_its_part_of_each_sample():
    def sampled(name, *values):
        return [event(name, 100 * n, 0, **{name: float(value)}) for n, value in enumerate(values)]

    counters = [
        *sampled("dram__bytes_read.sum", 10, 20, 40, 0),
        *sampled("dram__bytes_write.sum", 2, 2, 2, 0),
        *sampled("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed", 90, 30, 0, 0),
    ]
    lines = {
        "Stream #1": [event("k", 50, 150), event("k", 250, 150)],
        "Steps": [event("0", 50, 150), event("1", 250, 150)],
        "_counters_": counters,
    }
    steps = profile(plane("/device:GPU:0", lines)).steps()
    assert rows(steps, "measured_bytes", "tensor_core_share") == [(5 + 20 + 1 + 2, 0.5), (None, None)]
