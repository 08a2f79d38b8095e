import random

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import event, op, space, tpu
from xprof_frames.cli import main
from xprof_frames.plot.report import report
from xprof_frames.support.shortening import shorten_apart
from xprof_frames.support.units import text_table

FIRST, SECOND = "2026_08_06_00_49_46", "2026_08_06_01_10_02"


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        ("g43-verifier/results-{}/profiles/2026_08_06_00_49_46", ["baseline", "fused"]),
        ("gradient_tanh_{}_kernel<float>(float const*, float const*, float)", ["rows", "columns"]),
        ("void run_kernel<float>(float const*, {} const*, float const*, float)", ["half", "double"]),
        ("model/encoder/blocks/layer_{}/self_attention/query/dot_general", ["7", "17", "71"]),
    ],
)
def test_a_table_keeps_the_part_that_differs(template, parts):
    lines = text_table(pl.DataFrame({"name": [template.format(part) for part in parts]}), 28).splitlines()
    assert max(map(len, lines)) <= 28 and len(set(lines)) == len(lines)
    assert all(part in line for part, line in zip(parts, lines[1:], strict=True))


def test_a_kernel_keeps_its_name_before_its_arguments():
    (label,) = shorten_apart(["gradient_tanh_backward(float const*, float const*, float)"], 24)
    assert label == "gradient_tanh_backward(…"


def test_labels_fit_and_are_equal_only_for_equal_names():
    draw = random.Random(0)
    for _ in range(100):
        words = ["a", "layer", "1", "/", "_", "(", ", ", ")", "é" * 30]
        stem = draw.choices(words, k=draw.randrange(25))
        names = ["".join(draw.choice(words) if draw.random() < 0.1 else w for w in stem) for _ in range(20)]
        width = draw.randrange(8, 50)
        labels = shorten_apart(names, width)
        assert max(map(len, labels)) <= width
        assert len(set(labels)) == len(set(names)) == len(set(zip(names, labels, strict=True)))
        assert all(label == name for name, label in zip(names, labels, strict=True) if len(name) <= width)


def logdir(folder, run):
    (folder / "plugins/profile" / run).mkdir(parents=True)
    steps = {"Steps": [event(str(n), 100 * n, 90) for n in range(4)]}
    content = space(tpu(*(op("fusion", 100 * n, 80) for n in range(4)), lines=steps))
    (folder / "plugins/profile" / run / "host.xplane.pb").write_bytes(content)
    return str(folder)


def test_two_logdirs_go_by_their_folders(tmp_path, capsys):
    folders = [logdir(tmp_path / "old/logs", FIRST), logdir(tmp_path / "new/logs", SECOND)]
    profile, labels = xf.read(folders), [f"old/logs/{FIRST}", f"new/logs/{SECOND}"]
    assert profile.trend().select("run", "label").rows() == [(FIRST, labels[0]), (SECOND, labels[1])]
    xf.convert(folders, tmp_path / "store")
    assert xf.scan(tmp_path / "store").trend()["label"].to_list() == labels
    assert main(["trend", *folders]) == 0
    table = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert table == [["run", "folder"], [FIRST, "old/logs"], [SECOND, "new/logs"]]
    against = report(*map(xf.read, folders))
    for text in (
        str(xf.plot.trend(profile.trend()).to_dict()),
        report(profile),
        against,
    ):
        assert all(label in text for label in labels)
    assert all(f"{folder}/logs" in profile.summary() for folder in ("old", "new"))


def test_runs_of_one_logdir_keep_their_names(tmp_path):
    for run in (FIRST, SECOND):
        logdir(tmp_path, run)
    assert xf.read(tmp_path).trend()["label"].to_list() == [FIRST, SECOND]
    assert "folder" not in xf.read(tmp_path).summary()
