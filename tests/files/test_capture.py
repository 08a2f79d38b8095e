"""Where `xf.capture` keeps what it captured."""

import time

import jax
import pytest

import xprof_frames as xf
from tests.spaces import ignore_warnings, needs_new_jax
from xprof_frames.files import captures
from xprof_frames.files.locations import Location


def test_captures_that_overlap_make_one_run(tmp_path):
    def keep(host, started, ended, process=0):
        file = Location.of(tmp_path / "scratch" / f"2030_01_01_00_00_{ended:02}" / f"{host}.xplane.pb")
        file.write(b"")
        start = time.struct_time((2030, 1, 1, 0, 0, started, 0, 0, 0))
        (copy,) = captures.keep([file], Location.of(tmp_path / "logs"), start, process)
        return "/".join(copy.parts[-2:]).removeprefix("2030_01_01_00_00_")

    assert keep("a", 0, 5) == "05/a.xplane.pb"
    assert keep("b", 0, 5) == "05/b.xplane.pb"
    assert keep("c", 0, 7) == "05/c.xplane.pb"
    assert keep("a", 0, 5, process=1) == "05/a-process1.xplane.pb"
    assert keep("a", 5, 5) == "05-2/a.xplane.pb"
    assert keep("b", 5, 6) == "05-2/b.xplane.pb"
    assert keep("d", 8, 9) == "09/d.xplane.pb"


def test_two_processes_share_a_run_and_each_reads_its_own_host(tmp_path, monkeypatch):
    square, x = jax.jit(lambda x: x @ x), jax.numpy.eye(64)
    started = time.localtime()
    monkeypatch.setattr(time, "localtime", lambda *_: started)
    for process in range(2):
        monkeypatch.setattr(jax, "process_index", lambda process=process: process)
        with xf.capture(tmp_path) as found:
            square(x).block_until_ready()
        assert len(found.runs["hosts"].item()) == 1
    assert [len(hosts) for hosts in xf.read(tmp_path).runs["hosts"]] == [2]


@pytest.mark.parametrize("is_kept", [True, False])
@needs_new_jax
def test_an_exception_does_not_lose_the_capture(tmp_path, is_kept):
    square, x = jax.jit(lambda x: x @ x), jax.numpy.eye(64)
    with pytest.raises(KeyboardInterrupt), xf.capture(tmp_path if is_kept else None) as found:
        square(x).block_until_ready()
        raise KeyboardInterrupt
    for each in [found, xf.read(tmp_path)] if is_kept else [found]:
        assert each.calls("lambda", kind="module")["count"].to_list() == [1]


@ignore_warnings
def test_a_profiler_that_cannot_start_says_so(tmp_path):
    with xf.capture(), pytest.raises(RuntimeError, match="already been started"), xf.capture(tmp_path):
        pass
