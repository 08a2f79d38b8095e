"""Results as CSV, JSON, JSON Lines and Parquet: their content, their memory, and exports that stop early."""

import contextlib
import csv
import io
import json
import os
import signal
import subprocess
import sys

import polars as pl
import pytest

import xprof_frames as xf
from tests.files.test_reading import put
from tests.spaces import op, space, tpu
from xprof_frames.cli import main, serializing
from xprof_frames.core import lazy

FORMATS = ["csv", "json", "jsonl", "parquet"]
COMMAND = [sys.executable, "-m", "xprof_frames"]
NAMES = ["plain", 'a "b",\nc', "é]", "=1+1", "last", " @sum", "red\x1b[31m"]
# Far more rows than a test could wait for.
ENDLESS = "select a.name, b.start_ps, c.end_ps from events a cross join events b cross join events c"


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def rows_of(kind, data):
    if kind == "parquet":
        return pl.read_parquet(data).to_dicts()
    if kind == "csv":
        return list(csv.DictReader(io.StringIO(data.decode(), newline="")))
    if kind == "json":
        return json.loads(data, parse_constant=refuse)
    return [json.loads(line, parse_constant=refuse) for line in data.splitlines()]


@pytest.fixture
def source(tmp_path):
    return put(
        tmp_path / "a.xplane.pb", space(tpu(*(op(name, 10 * n, n + 1) for n, name in enumerate(NAMES))))
    )


@pytest.fixture
def sql(source, capsysbinary, monkeypatch):
    """Runs a query in batches of three rows, each cut further."""
    monkeypatch.setattr(lazy, "BATCH_ROWS", 3)
    monkeypatch.setattr(serializing, "_PIECE_BYTES", 100)

    def call(query, *flags):
        status = main(["sql", str(source), query, *map(str, flags)])
        output, errors = capsysbinary.readouterr()
        return status, output, errors.decode()

    return call


@pytest.mark.parametrize("kind", FORMATS)
def test_batches_join_into_one_result(sql, tmp_path, kind):
    query, path = "select name, duration_ps from events", tmp_path / f"out.{kind}"
    expected = [{"name": name, "duration_ps": n + 1} for n, name in enumerate(NAMES)]
    if kind == "csv":
        safe = ["plain", 'a "b",\nc', "é]", "'=1+1", "last", "' @sum", "red\ufffd[31m"]
        expected = [{"name": name, "duration_ps": str(n + 1)} for n, name in enumerate(safe)]
    assert sql(query, "-o", path) == (0, b"", "")
    assert rows_of(kind, path.read_bytes()) == rows_of(kind, sql(query, "--format", kind)[1]) == expected
    chosen = sql(query, "--format", kind, "--top", 4, "--columns", "duration")[1]
    assert rows_of(kind, chosen) == [{"duration_ps": row["duration_ps"]} for row in expected[:4]]


@pytest.mark.parametrize("suffix", ["jsonl", "ndjson", "JSONL"])
def test_an_answer_as_json_lines(tmp_path, suffix):
    assert main(["steps", "--example", "-o", str(path := tmp_path / f"steps.{suffix}")]) == 0
    assert rows_of("jsonl", path.read_bytes()) == xf.example().steps().to_dicts()


def test_a_table_counts_the_rows_that_it_leaves_out(sql):
    query = "select event_id from events"
    assert sql(query, "--top", 4)[1].decode().split()[:7] == ["event_id", "0", "1", "2", "3", "…", "3"]
    assert sql(query, "--top", 0)[1].decode().split() == ["event_id", *"0123456"]


def test_no_rows_give_a_valid_file_and_a_note(sql):
    query = 'select name as "=name" from events where duration_ps < 0'
    results = {kind: sql(query, "--format", kind) for kind in FORMATS}
    assert {(status, errors) for status, _, errors in results.values()} == {
        (0, "xprof-frames: the query gives no rows\n")
    }
    assert [results[kind][1] for kind in FORMATS[:3]] == [b"'=name\n", b"[]\n", b""]
    assert pl.read_parquet(results["parquet"][1]).schema == {"=name": pl.String}


@pytest.mark.parametrize("kind", ["json", "jsonl"])
def test_json_has_numbers_for_decimals_and_null_for_what_is_not_finite(sql, kind):
    query = """
        select 100.0 * duration_ps / 8 as share, array_agg(1.5 * duration_ps) as nested,
            cast('12345678901234567890123' as decimal(38, 0)) as whole,
            cast('nan' as double) as nan, cast('-inf' as double) as low
        from events where duration_ps = 3 group by duration_ps"""
    assert rows_of(kind, sql(query, "--format", kind)[1]) == [
        {"share": 37.5, "nested": [4.5], "whole": 12345678901234567890123, "nan": None, "low": None}
    ]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_query_that_fails_late_leaves_the_old_file(sql, source, tmp_path, kind):
    (path := tmp_path / f"out.{kind}").write_text("old")
    status, _, errors = sql("select cast(duration_ps * 20 as tinyint) from events", "-o", path)
    assert (status, errors.count("\n"), "integer overflow" in errors) == (2, 1, True)
    assert (path.read_text(), set(tmp_path.iterdir())) == ("old", {source, path})


def test_an_error_of_the_query_does_not_blame_the_output(sql, tmp_path, monkeypatch):
    def fail(*_):
        raise xf.UsageError("no such thing")

    monkeypatch.setattr("xprof_frames.tables.raw.events.core_column", fail)
    assert (
        sql("select name from events", "-o", tmp_path / "a.csv")[2] == "xprof-frames: error: no such thing\n"
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_full_disk_is_named(capsys, kind):
    assert main(["sql", "--example", "select * from events", "--format", kind, "-o", "/dev/full"]) == 2
    assert capsys.readouterr().err == "xprof-frames: error: /dev/full: No space left on device\n"


def test_the_process_ends_cleanly_while_a_query_still_runs():
    code = """
import polars as pl, xprof_frames.cli as cli

def main():
    from xprof_frames.tables.raw import events
    from xprof_frames import example
    import threading

    def endless(*_):
        started.set()
        while True:
            pl.int_range(10_000, eager=True).to_numpy().argsort()

    started, events.core_column = threading.Event(), endless
    main.batches = example().events.select("name").collect_batches()
    started.wait()
    return 7

cli.main = main
cli.run_process()"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (7, b"")


@contextlib.contextmanager
def endless_export(*flags):
    command = [*COMMAND, "sql", "--example", ENDLESS, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_closed_pipe_ends_the_query(kind):
    with endless_export("--format", kind) as process:
        process.stdout.read(100)
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_ctrl_c_leaves_no_file_and_no_traceback(tmp_path, kind):
    with endless_export("-o", tmp_path / f"out.{kind}") as process:
        while not any(path.stat().st_size for path in tmp_path.iterdir()):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.01)
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read(), list(tmp_path.iterdir())) == (130, b"", [])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("kind", FORMATS)
def test_an_export_takes_less_memory_than_its_text(tmp_path, kind):
    count, name = 20_000, "x" * 30_000
    path = put(tmp_path / "a.xplane.pb", space(tpu(*(op(name, 2 * n, 1) for n in range(count)))))
    code = """import sys; from xprof_frames.cli import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)"""
    command = [sys.executable, "-c", code, "sql", path, "select * from events", "--format", kind]
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    assert int(result.stderr) * 1024 < count * len(name)


@pytest.mark.parametrize("command", ["summary", "findings", "ops --format csv", "steps --format json"])
def test_an_output_that_takes_only_text_gets_the_same_answer(command, capsys):
    arguments = [*command.split(), "--example"]
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    with contextlib.redirect_stdout(io.StringIO()) as notebook:
        assert main(arguments) == 0
    assert printed and notebook.getvalue() == printed


def test_an_output_that_takes_only_text_refuses_a_binary_format(capsys):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["ops", "--example", "--format", "parquet"]) == 2
    assert "give a file with --output" in capsys.readouterr().err
