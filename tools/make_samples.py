"""Make the bundled samples again: python -m tools.make_samples [NAME ...]

The captures need jax and tensorflow-cpu. Host names and source paths are replaced.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import xprof_frames as xf
from tools.synthetic_other import gpu_profile
from tools.synthetic_tpu import Job

ROOT = Path(__file__).parent.parent


def capture(*command):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", *command, folder], check=True, cwd=ROOT)
        prefixes = dict.fromkeys([f"{ROOT}/", f"{sys.prefix}/", f"{sys.base_prefix}/", folder], "")
        (path,) = xf.read(folder).anonymize(prefixes).write_xspace(Path(folder, "clean.xplane.pb"))
        return Path(path).read_bytes()


SAMPLES = {
    "synthetic_tpu": lambda: Job(late_chip={2: 150_000_000}).profiles()[0],
    "synthetic_tpu_slower": lambda: Job(
        late_chip={2: 150_000_000}, seed=1, first_number=4, program_id=1002, slow={"layer1/mlp/up": 1.8}
    ).profiles()[0],
    "synthetic_gpu": gpu_profile,
    "jax_cpu": lambda: capture("tools.jax_programs", "mlp"),
    "tensorflow_cpu": lambda: capture("tools.tensorflow_program"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SAMPLES:
        path = ROOT / "xprof_frames" / "samples" / name / "host0.xplane.pb.gz"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(SAMPLES[name](), mtime=0))
