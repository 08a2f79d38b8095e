"""Every way to install, each into a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.spaces import ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd, **environment):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, with a wheel and an sdist built from it."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=folder)
    run(sys.executable, "-m", "build", "--installer", "uv", cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "no compiler"])
def test_an_install_runs_the_example(way, repository, tmp_path):
    target = (
        f"git+{repository.as_uri()}"
        if way == "git"
        else next(repository.glob("dist/*abi3*.whl" if way == "wheel" else "dist/*.tar.gz"))
    )
    if way == "no compiler":  # under another name, so that no wheel is taken from a cache
        target = shutil.copytree(
            repository, tmp_path / "source", ignore=shutil.ignore_patterns("build", "dist", "*.so")
        )
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "clean", cwd=tmp_path)
    compiler = {"CC": "/no/compiler"} if way == "no compiler" else {}
    run(sys.executable, "-m", "uv", "pip", "install", "--python", "clean", target, cwd=tmp_path, **compiler)
    result = run("clean/bin/xprof-frames", "summary", "--example", cwd=tmp_path)
    assert "synthetic TPU: 4 devices" in result.stdout
    assert result.stderr.count("C scanner is not built") == bool(compiler)
    assert list(tmp_path.glob("clean/lib/*/site-packages/xprof_frames/py.typed"))
