"""What a command loads, and that loading less changes nothing."""

import subprocess
import sys

from tests.spaces import op, space, tpu


def in_new_process(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_ops_on_a_plain_tpu_file_loads_only_what_it_needs(tmp_path):
    file = tmp_path / "host.xplane.pb"
    file.write_bytes(space(tpu(op("fusion.7", 0, 10), op("copy.1", 10, 5))))
    code = "import sys; from xprof_frames.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    *table, modules = in_new_process(code, "ops", file).splitlines()
    assert "fusion.7" in table[1]
    unneeded = ["catalog", "diagnosis", "store", "edit", "answers.idle"]
    assert not {"pyarrow", "google.protobuf", *(f"xprof_frames.{name}" for name in unneeded)} & {
        *modules.split()
    }


def test_help_groups_every_subcommand_by_question_without_polars():
    code = (
        "import sys; from xprof_frames.cli import parser; print(parser.build([]).format_help(), *sys.modules)"
    )
    printed = in_new_process(code)
    assert "What takes the memory?\n  peak-memory" in printed and "polars" not in printed.split()


def test_a_report_needs_no_earlier_import():
    code = "import xprof_frames as xf; from xprof_frames.plot.report import report; print(report(xf.example('synthetic_gpu'), None))"
    assert "synthetic_gpu" in in_new_process(code)
