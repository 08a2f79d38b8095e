import csv
import io
import json
import os
import subprocess
import sys

import polars as pl
import pytest
from google.protobuf import json_format, text_format
from xprof.protobuf import op_metrics_pb2

import xprof_frames as xf
from tests import oracle, spaces
from tests.files.test_reading import BAD, put
from tests.spaces import op, space, tpu
from xprof_frames.cli import main, subcommands

JAX, GPU, TPU, SLOWER, TENSORFLOW = spaces.SAMPLES

WHY_EMPTY = {
    name: answer.why_empty for name in subcommands.PURPOSES if (answer := subcommands.named(name).answer)
} | {"hlo": "no instruction matches"}


@pytest.fixture
def run(capsys):
    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    xf.convert(spaces.SAMPLES, folder)
    return folder


def test_ops_prints_a_table_with_units(run, tmp_path):
    path = put(
        tmp_path / "a.xplane.pb",
        space(tpu(op("dot", 0, 3_000_000, meta={"flops": 6000}), op("add", 4_000_000, 1_000_000))),
    )
    assert run("ops", path) == (
        0,
        "name  category  occurrences  self_time  share  mean_time   flops_per_s\n"
        "dot   fusion              1    3.00 µs  75.0%    3.00 µs  2.00 GFLOP/s\n"
        "add   fusion              1    1.00 µs  25.0%    1.00 µs\n",
        "",
    )


@pytest.mark.parametrize("command", ["ops", "copies", "critical-path"])
def test_a_table_shows_the_column_that_it_is_grouped_by(run, command):
    assert run(command, GPU, "--by", "device")[1].split()[0] == "device"


def test_a_tag_without_its_prefix_gets_a_hint(run, tmp_path):
    xf.convert(TPU, tmp_path, tags={"v": "new"})
    assert "did you mean 'tag_v'?" in run("ops", tmp_path, "--where", "v = 'new'")[2]


def test_a_table_that_shows_only_the_first_run_names_it(run, tmp_path):
    for name in ("first", "second"):
        put(tmp_path / name / "a.xplane.pb", space(tpu(op(name, 0, 1000))))
    header, row, more = run("idle", tmp_path, "--top", 1)[1].splitlines()
    assert (header.split()[0], row.split()[0], more[:8]) == ("run", "first", "… 1 more")


@pytest.mark.parametrize(
    "arguments",
    [
        "idle -o idle.xlsx",
        "idle --format csv -o idle.json",
        "export --format xspace -o base.json",
        "export --format binary -o base.json",
        "export --format perfetto -o base.xplane.pb",
        "export --gzip -o base.xplane.pb",
        "export -o base.csv",
        "report -o report.pdf",
    ],
)
def test_a_suffix_that_names_another_format_is_refused(run, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, error = run(*arguments.split(), "--example")
    assert status == 2 and "is named as" in error and not list(tmp_path.iterdir())
    assert run("idle", "--example", "-o", "idle.txt") == (0, "", "")


@pytest.mark.parametrize(
    ("command", "condition", "column", "values"),
    [
        ("hlo", "name = 'input_reduce_fusion.10'", "name", {"input_reduce_fusion.10"}),
        ("hlo", "duration_ps > 1ms", "ran", {True}),
        ("buffers", "kind = 'argument'", "kind", {"argument"}),
        ("peak-memory", "peak_bytes > 9e9", "module", {"jit_train_step"}),
        ("memory-timeline", "position = 0", "position", {0}),
    ],
)
def test_a_condition_chooses_the_rows_that_are_shown(run, command, condition, column, values):
    printed = run(command, spaces.H100_SAMPLE, "--where", condition, "--format", "json")[1]
    assert {row[column] for row in json.loads(printed)} == values


def test_peaks_may_have_units(run):
    plain = run("roofline", "--example", "--peak-flops-per-s", "989e12", "--peak-bytes-per-s", "3.35e12")
    for flops, size in (("989T", "3.35TB/s"), ("989 TFLOP/s", "3350 GB/s"), ("989 TFLOPS", "3.35t")):
        assert run("roofline", "--example", "--peak-flops-per-s", flops, "--peak-bytes-per-s", size) == plain
    assert "not a rate" in run("roofline", "--example", "--peak-flops-per-s", "3TB/s")[2]


def test_csv_is_utf8_under_any_locale(tmp_path):
    file = put(tmp_path / "a.xplane.pb", space(tpu(op("größe→", 0, 5))))
    command = [sys.executable, "-m", "xprof_frames", "ops", file, "--format", "csv"]
    printed = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, capture_output=True)
    assert "größe→".encode() in printed.stdout


def test_no_arguments_list_the_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "idle-causes" in capsys.readouterr().err


def test_the_top_op_of_a_real_profile(run):
    path = spaces.real("tpu_v6e_torchxla")
    top = max(oracle.op_stats(path).device_op_metrics_db.metrics_db, key=lambda each: each.self_time_ps)
    assert run("ops", path)[1].splitlines()[1].split()[0] == top.name


@pytest.mark.parametrize("command", WHY_EMPTY)
@pytest.mark.slow
def test_each_answer_prints_rows_or_says_why_not(command, run, store):
    pattern = ["fusion"] * (command == "calls")
    for path in (TPU, GPU, TENSORFLOW):
        status, out, err = run(command, path, *pattern)
        assert status == 0
        assert len(out.splitlines()) > 1 if out else WHY_EMPTY[command] in err
        assert run(command, store, *pattern, "--run", path.parent.name) == (status, out, err)
    assert run(command, "--example", *pattern)[0] == 0


def test_formats_hold_every_row_and_column(run, tmp_path):
    expected = xf.example().steps()
    assert pl.read_csv(
        io.StringIO(run("steps", "--example", "--format", "csv")[1]), schema=expected.schema
    ).equals(expected)
    assert json.loads(run("steps", "--format", "json", "--example")[1]) == expected.to_dicts()
    run("steps", "--example", "-o", tmp_path / "a.parquet")
    assert pl.read_parquet(tmp_path / "a.parquet").equals(expected)
    for command in (
        ["hlo"],
        ["summary"],
        ["tables"],
        ["sql", "select * from planes"],
        ["sql", "select * from runs"],
    ):
        assert all(run(*command, "--example", "--format", kind)[1] for kind in ("csv", "json", "table"))


def test_names_stay_text(run, tmp_path):
    names = ["=cmd|'/c calc'!A1", "+1", "@x", "\x1b]0;title\x07red\x1b[31m", "a'); drop table ops; --"]
    path = put(
        tmp_path / "a.xplane.pb", space(tpu(*(op(name, 100 * n, 50 - n) for n, name in enumerate(names))))
    )
    cells = [row["name"] for row in csv.DictReader(io.StringIO(run("ops", path, "--format", "csv")[1]))]
    assert cells == [*(f"'{name}" for name in names[:3]), "\ufffd]0;title\ufffdred\ufffd[31m", names[4]]
    assert all(
        "\x1b" not in "".join(run(*command, path)[1:])
        for command in (["ops"], ["summary"], ["ops", "--format", "json"], ["export"], ["calls", "nothing"])
    )
    assert [row["name"] for row in json.loads(run("ops", path, "--format", "json")[1])] == names


def test_sql_from_anywhere(run, tmp_path, monkeypatch):
    query, answer = "select count(*) as n -- é\r\nfrom steps;", (0, " n\n32\n", "")
    assert run("sql", TPU, query) == run("sql", query, TPU) == run("sql", "--example", query) == answer
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
        assert run("sql", TPU, "--file", put(tmp_path / "q.sql", query.encode(encoding))) == answer
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(query.encode())))
    assert run("sql", TPU, "-") == answer


def test_tables(run):
    assert "op_metrics" in run("tables")[1]
    assert "hlo_category" not in run("tables", "events")[1]
    assert "hlo_category" in run("tables", "events", "--example")[1]


def test_export_of_a_database(run, tmp_path):
    run("export", TPU, "-o", tmp_path / "db.pb")
    parsed = [
        op_metrics_pb2.OpMetricsDb.FromString((tmp_path / "db.pb").read_bytes()),
        text_format.Parse(run("export", TPU)[1], op_metrics_pb2.OpMetricsDb()),
        json_format.Parse(run("export", TPU, "--format", "json")[1], op_metrics_pb2.OpMetricsDb()),
    ]
    assert [oracle.differences(db, oracle.op_stats(TPU).device_op_metrics_db) for db in parsed] == [{}] * 3


def test_export_of_a_selection(run, store, tmp_path):
    where = ["--run", "synthetic_tpu", "--where", "device = 'TPU:2' and step = 3"]
    for target in (
        ["-o", tmp_path / "a.xplane.pb.gz"],
        ["-o", tmp_path / "a.pftrace"],
        ["--format", "hlo", "-o", tmp_path / "hlo"],
    ):
        assert run("export", store, *where, "--anonymize", "--merge", *target)[0] == 0
    assert spaces.rows(xf.read(tmp_path).steps(), "device", "step") == [("TPU:2", 3)]
    assert len(list(tmp_path.rglob("*.*"))) == 3


def test_diff_fails_above_a_limit(run, store):
    assert [
        run("diff", TPU, other, "--fail-above", limit)[0]
        for other, limit in [(SLOWER, "5%"), (SLOWER, "10%"), (TPU, "0%")]
    ] == [1, 0, 0]
    assert run("diff", store, "--base-run", "synthetic_tpu", "--run", "synthetic_tpu_slower") == run(
        "diff", "--example"
    )


@pytest.mark.parametrize(
    ("command", "typed", "clean"),
    [
        ("diff", ["--fail-above", "5 %"], ["--fail-above", "5%"]),
        ("diff", ["--gate", "Step time", "--by", "Category"], ["--gate", "step-time", "--by", "category"]),
        ("ops", ["--format", "CSV", "--top", "1_0"], ["--format", "csv", "--top", "10"]),
        ("ops", ["--by", "\u201cCategory, device\u201d"], ["--by", "category,device"]),
        ("ops", ["--columns", "name, self_time"], ["--columns", "name,self_time"]),
        ("ops", ["--limit", "stat_columns = 50_000"], []),
        (
            "ops",
            ["--where", "step = 1", "--where", "duration_ps > 1ms"],
            ["--where", "step = 1 and duration_ps > 1000000000"],
        ),
        ("idle-gaps", ["--min-duration", "0.05 MS"], ["--min-duration", "50us"]),
        ("idle-gaps", ["--min-duration", "50\u03bcs"], ["--min-duration", "50_000ns"]),
    ],
)
def test_flags_as_people_type_them(command, typed, clean, run):
    expected = run(command, "--example", *clean)
    assert expected[1]
    assert run(command, "--example", *typed) == expected


@pytest.mark.parametrize("time", ["50", "-5us", "1,000us", "5min"])
def test_a_flag_refuses_what_is_no_duration(time, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("idle-gaps", "--example", f"--min-duration={time}")
    assert f"--min-duration: {time!r} is " in capsys.readouterr().err


def test_diff_says_which_limit_it_understood(run):
    assert "--fail-above 0.05 means 0.05%, not 5%" in run("diff", TPU, TPU, "--fail-above", "0.05")[2]
    assert run("diff", TPU, TPU, "--fail-above", "0.05%")[2].endswith("within the limit of 0.05%\n")


def test_convert_exits_non_zero_after_doing_the_rest(run, tmp_path):
    bad = put(tmp_path / "bad.xplane.pb", b"")
    status, _, err = run("convert", bad, TPU, tmp_path / "store", "--tag", "commit = 3f")
    assert (status, f"{bad}: is empty" in err) == (1, True)
    assert spaces.rows(xf.scan(tmp_path / "store").runs, "run", "tag_commit") == [("synthetic_tpu", "3f")]


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_one_line(name, run, tmp_path):
    status, out, err = run("summary", put(tmp_path / "bad.xplane.pb", BAD[name][0]))
    assert (status, out, err.count("\n"), "bad.xplane.pb: " in err) == (2, "", 1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ops"], "give a SOURCE or --example"),
        (["ops", "--example", "--by", "catgory"], "did you mean 'category'"),
        (["ops", "--example", "--run", "x"], "Available: synthetic_tpu"),
        (["ops", "--example", "--where", "stp = 1"], "did you mean 'step'"),
        (["ops", "--example", "--where", "step = 99"], "no event passes"),
        (["ops", "--example", "--where", "step = = 1"], "error"),
        (["ops", "--example", "--where", "step = 1 step"], "unexpected 'step'"),
        (["sql", "--example", "select duration_ps * duration_ps from ops"], "cast an operand"),
        (["ops", "--example", "--columns", "nam"], "did you mean 'name'"),
        (["ops", TPU, "--limit", "stat_columns=3"], "past the limit stat_columns=3"),
        (["ops", TPU, "-o", TPU], "is an input"),
        (["calls", "--example", "("], "not a regular expression"),
        (["calls", TPU], "and a PATTERN"),
        (["hlo", "--example", "--name", "("], "not a regular expression"),
        (["tables", "evnts"], "did you mean 'events'"),
        (["export", TPU, GPU], "Runs: synthetic_gpu, synthetic_tpu"),
        (["export", "--example", "--format", "perfetto"], "needs --output"),
        (["diff", TPU], "give BASE and NEW"),
    ],
)
def test_bad_arguments_are_one_line(arguments, message, run):
    status, _, err = run(*arguments)
    assert (status, err.count("\n"), message in err) == (2, 1, True), err


def test_help_imports_no_polars():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "xprof_frames", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "summary" in result.stdout
    assert not any(name in result.stderr for name in ("polars", "numpy", "pyarrow"))


def test_a_closed_pipe_gives_no_traceback():
    command = [
        sys.executable,
        "-m",
        "xprof_frames",
        "sql",
        "--example",
        "select * from events",
        "--format",
        "csv",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_closed_pipe_does_not_hide_a_regression():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "xprof_frames", "diff", "--example", "--fail-above", "1%"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, "above the limit" in result.stderr) == (1, True)


def test_a_diff_of_sparse_cores_alone(run):
    status, _, errors = run("diff", TPU, TPU, "--where", "core_type = 'SPARSE_CORE'")
    assert (status, "op time +0.0%" in errors) == (0, True)


def test_namesakes_show_their_program_and_columns_go_by_their_header(run, tmp_path):
    file = put(
        tmp_path / "a.xplane.pb",
        space(tpu(op("dot", 0, 999_700, program=41), op("dot", 10**6, 5, program=42))),
    )
    assert all(program in run("ops", file)[1] for program in ("41", "42"))
    assert run("ops", file, "--columns", "self_time")[1].split() == ["self_time", "1.00", "µs", "5", "ps"]


def test_a_store_stands_alone(run, store):
    for extra in ([TPU], ["--as-run", "x"]):
        status, _, errors = run("ops", store, *extra)
        assert (status, "is a store" in errors) == (2, True)


def test_time_per_step_comes_first_and_programs_that_ran_lead(capsys):
    def first_row(*arguments):
        assert main([*arguments, str(spaces.H100_SAMPLE)]) == 0
        return capsys.readouterr().out.splitlines()[:2]

    header, row = first_row("ops", "--by", "phase")
    assert header.split()[:2] == ["phase", "per_step"] and 13 < float(row.split()[1]) < 17
    for command in ("hlo", "buffers", "peak-memory"):
        assert first_row(command, "--columns", "module")[1] == "jit_train_step"
