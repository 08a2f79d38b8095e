"""The seeded profiles that the benchmarks read. Each is made once, alone in its folder under build/."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build" / "benchmark"
# The project's H100 captures, a folder each. Most are too large for the repository.
CAPTURES = Path(os.environ.get("CAPTURES", FOLDER.parents[2] / "shared" / "h100"))
SHAPES = {
    "tpu": "TPU, many events",
    "metadata": "TPU, heavy metadata and HLO",
    "gpu": "GPU, string stats",
    "stacks": "host, deep Python stacks",
}
_LARGE_HOST = {"layers": 713, "trips": 1, "steps": 28}
HOSTS = {
    "64 small": (64, {"steps": 11}),
    "the same in one": (1, {"steps": 64 * 11}),
    "1024 small": (1024, {"steps": 11}),
    "32 large": (32, _LARGE_HOST),
    "96 large": (96, _LARGE_HOST),
}


def profile(shape, scale=1):
    """Made in another process, so that this one stays small and its children's peaks are their own."""
    path = FOLDER / f"{shape}-{scale}" / "host0.xplane.pb"
    if not path.exists():
        subprocess.run([sys.executable, "-m", __name__, shape, str(scale), path], check=True)
    return _alone_and_cached(path)


def _alone_and_cached(path):
    for cache in set(path.parent.iterdir()) - {path}:  # XProf would reuse these
        cache.unlink()
    with path.open("rb") as file:  # into the page cache, so that nobody is timed on the disk
        while file.read(1 << 20):
            pass
    return path


def capture(name, times=1):
    """A real capture, unpacked and repeated so many times."""
    path = FOLDER / f"{name}-{times}" / "host0.xplane.pb"
    if not path.exists():
        subprocess.run([sys.executable, "-m", __name__, name, str(times), path], check=True)
    return _alone_and_cached(path)


def logs_of(name):
    """The folder with the profiles of a run of `HOSTS`."""
    logs = FOLDER / name / "run"
    if len(list(logs.glob("*.xplane.pb"))) < HOSTS[name][0]:
        subprocess.run([sys.executable, "-m", __name__, name, "0", logs], check=True)
    return logs


def store(name):
    """The store of a run of `HOSTS`, and the folder of its profiles."""
    logs, target = logs_of(name), FOLDER / name / "store"
    subprocess.run(
        [sys.executable, "-m", "xprof_frames", "convert", logs, target], check=True, capture_output=True
    )
    return target, logs


def small_runs():
    """The files of "64 small", each alone in a run of its own."""
    logs = FOLDER / "64 small runs"
    for number, file in enumerate(sorted(logs_of("64 small").glob("*.xplane.pb"))):
        _alone(file, logs / f"run{number:02}")
    return logs


def small_hosts():
    """The same as one run, in a folder that is free of the peers' caches."""
    logs = FOLDER / "64 small hosts"
    shutil.rmtree(logs, ignore_errors=True)
    return shutil.copytree(logs_of("64 small"), logs)


def _alone(file, folder):
    shutil.rmtree(folder, ignore_errors=True)  # XProf would reuse what it left there
    folder.mkdir(parents=True)
    shutil.copy(file, folder)


def _hosts(name):
    from tools.synthetic_tpu import Job
    from xprof_frames.proto.xplane_pb2 import XSpace

    count, job = HOSTS[name]
    if not job.get("layers"):
        return Job(hosts=count, **job).profiles()
    (one,) = Job(**job).profiles()
    return (one + XSpace(hostnames=[f"host{number}"]).SerializeToString() for number in range(count))


def _content(shape, scale):
    from tools.builder import metadata_plane, space
    from tools.repeating import repeated
    from tools.synthetic_other import gpu_profile, python_stacks_profile
    from tools.synthetic_tpu import Job

    match shape:
        case "tpu":
            return Job(layers=713, trips=1, steps=150 * scale).profiles()[0]
        case "metadata":
            return Job(layers=7142 * scale, trips=1, steps=2, stack_frames=12).profiles()[0]
        case "gpu":
            return gpu_profile(4, 250 * scale, 250)
        case "stacks":
            return python_stacks_profile(8, 750_000 * scale)
        case "small":
            return Job(seed=scale).profiles()[0]
        case "module":
            lines = [
                f"v{n + 1} = f32[64,64] "
                + (
                    f"add(v{n}, v0)"
                    if n % 4
                    else f"dot(v{n}, v0), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
                )
                + f', metadata={{op_name="jit(f)/layer{n // 100}/op" source_file="model.py" source_line={n + 1}}}'
                for n in range(100_000 * scale - 1)
            ]
            text = "HloModule chain\nENTRY main {\nv0 = f32[64,64] parameter(0)\n" + "\n".join(lines) + "\n}"
            return space([metadata_plane("chain", 1, text)], "host0", 0)
        case _:
            return repeated(gzip.decompress((CAPTURES / shape / "host0.xplane.pb.gz").read_bytes()), scale)


if __name__ == "__main__":
    target = Path(sys.argv[3])
    if sys.argv[1] in HOSTS:
        files = ((target / f"host{n:04}.xplane.pb", data) for n, data in enumerate(_hosts(sys.argv[1])))
    else:
        files = [(target, _content(sys.argv[1], int(sys.argv[2])))]
    for file, data in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".partial").write_bytes(data)
        file.with_suffix(".partial").rename(file)
