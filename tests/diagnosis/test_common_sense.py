"""What must hold on every real file, whatever it shows."""

import re

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import REAL, ROOT, SAMPLES, ignore_warnings

TRACES = [
    each
    for name in ("nvidia_pax_4hosts", "*.xplane.pb*")
    for each in (ROOT.parent / "shared" / "traces").glob(name)
]
PARTS = ["compute_ps", "exposed_collective_ps", "exposed_copy_ps", "idle_ps"]
pytestmark = ignore_warnings


@pytest.fixture(
    scope="module", params=[*SAMPLES, *REAL, *TRACES], ids=lambda path: f"{path.parent.name}/{path.name}"
)
def found(request):
    return xf.read(request.param)


@pytest.mark.slow
def test_nearly_all_op_time_of_a_loop_lies_in_steps(found):
    looping = found.steps().group_by("host", "device").len().filter(pl.col("len") > 1)
    times = found.ops.collect().join(looping, on=["host", "device"])
    assert times.drop_nulls("step")["self_time_ps"].sum() >= 0.95 * times["self_time_ps"].sum()


@pytest.mark.slow
def test_the_summarys_shares_agree_with_steps(found):
    steps = found.steps().filter("is_steady", ~pl.col("device").str.contains("SparseCore"))
    if steps["step"].n_unique() < 2:
        pytest.skip("no loop")
    parts = [steps[name].sum() for name in PARTS]
    parts[-1] += steps["gap_ps"].mean() * steps.height
    shown = re.findall(r"([\d.]+)%", re.search(r"^Time .*", found.summary(), re.MULTILINE)[0])
    assert list(map(float, shown)) == pytest.approx([100 * part / sum(parts) for part in parts], abs=1)
