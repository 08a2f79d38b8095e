"""Ctrl-C, as a terminal sends it: to the command and all its workers."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests import spaces

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")

# Each write stalls once its file is open, in workers too, and says so.
STALLING = """
import contextlib, pathlib, sys, threading
import xprof_frames as xf
from xprof_frames import cli
from xprof_frames.support import interrupts
from xprof_frames.support.arrays import in_threads
from xprof_frames.files.locations import Location

writing = Location.writing

@contextlib.contextmanager
def stalling(location):
    with writing(location) as file:
        if not location.path.endswith(".json"):
            file.write(b"half")
            pathlib.Path("stalled").touch()
            {stall}
        yield file

Location.writing = stalling
if __name__ == "__main__":
    {call}
"""
FOREVER = "threading.Event().wait()"
IN_STEPS = "in_threads(threading.Event().wait, [0.05] * 10_000, 2)"


def interrupted(folder, stall, call, *arguments):
    """The exit status, what was printed, and the files that are left."""
    (folder / "script.py").write_text(STALLING.format(stall=stall, call=call))
    with subprocess.Popen(
        [sys.executable, "script.py", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            deadline = time.monotonic() + 90
            while not (folder / "stalled").exists():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            os.killpg(process.pid, signal.SIGINT)
            _, printed = process.communicate(timeout=60)  # this waits for the workers too
        finally:
            process.kill()
    files = [path for path in (folder / "out").rglob("*") if path.is_file() and path.parent.name != ".locks"]
    return process.returncode, printed, sorted(path.name for path in files)


@pytest.mark.parametrize("workers", [[], ["--workers", 2]], ids=["threads", "processes"])
def test_convert_ends_quietly_and_leaves_no_part_of_a_file(workers, tmp_path):
    found = interrupted(tmp_path, FOREVER, "cli.run_process()", "convert", spaces.SAMPLES[0], "out", *workers)
    assert found == (130, "", ["xprof_frames_store.json"])


@pytest.mark.parametrize(("kind", "name"), [("perfetto", "old.pftrace"), ("xspace", "old.xplane.pb.gz")])
def test_an_export_leaves_the_earlier_file_as_it_was(kind, name, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("earlier")
    arguments = ["export", spaces.SAMPLES[0], "--format", kind, "-o", f"out/{name}"]
    assert interrupted(tmp_path, FOREVER, "cli.run_process()", *arguments) == (130, "", [name])
    assert (tmp_path / "out" / name).read_text() == "earlier"


def test_in_python_the_running_conversion_ends_too(tmp_path):
    _, printed, files = interrupted(tmp_path, IN_STEPS, "xf.convert(sys.argv[1], 'out')", spaces.SAMPLES[0])
    assert printed.endswith("KeyboardInterrupt\n")
    assert files == ["xprof_frames_store.json"]
