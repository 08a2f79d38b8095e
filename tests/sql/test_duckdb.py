"""The views in DuckDB, and the command's second engine."""

import json
import re
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests.spaces import ROOT
from xprof_frames import catalog, cli
from xprof_frames.core import lazy

COOKBOOK = re.findall(r"^```sql\n(.*?)^```", (ROOT / "docs/sql.md").read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def p():
    return xf.example("synthetic_tpu", "jax_cpu")


@pytest.fixture(scope="module")
def db(p):
    return p.duckdb()


@pytest.fixture
def scans(monkeypatch):
    """For each scan of a table, its runs and the columns that it built."""
    seen, scan = [], lazy.scan

    def watched(shards, schema, parts, unit):
        def watched_parts(chosen, is_limited):
            seen.append(({host.run for host in chosen.hosts}, built := set()))
            for part in parts(chosen, is_limited):
                yield part._replace(
                    column=lambda name, rows, of=part: built.add(name) or of.column(name, rows)
                )

        return scan(shards, schema, watched_parts, unit)

    monkeypatch.setattr(lazy, "scan", watched)
    return seen


@pytest.mark.parametrize("query", COOKBOOK, ids=range(len(COOKBOOK)))
def test_the_cookbook_gives_the_same_rows_in_both_engines(p, db, query):
    query = re.sub(r" limit \d+$", "", query)  # each engine may cut a tie elsewhere
    expected = p.sql(query)
    assert_frame_equal(db.sql(query).pl().cast(expected.schema), expected, check_row_order=False)


def test_every_view_has_the_rows_of_its_table(p, db):
    for name in catalog.IN_SQL:
        expected = p.sql(f"select * from {name}")
        assert_frame_equal(db.sql(f"from {name}").pl().cast(expected.schema), expected)


def test_nothing_is_computed_until_a_view_is_read(p, scans):
    db = p.duckdb()
    assert {name for (name,) in db.sql("show tables").fetchall()} == set(catalog.IN_SQL)
    db.sql("describe findings").fetchall()
    assert not scans
    for _ in range(2):
        assert db.sql(
            "select count(*) from steps a join steps b using (run, device, step) where run = 'synthetic_tpu' and device = 'TPU:0'"
        ).fetchall() == [(8,)]
    assert scans


@pytest.mark.parametrize("condition", ["run = 'jax_cpu'", "run < 'k'"])
@pytest.mark.parametrize("table", ["ops", "op_metrics"])
def test_a_scan_builds_only_the_runs_and_columns_of_the_query(p, scans, table, condition):
    p.duckdb().sql(f"select name from {table} where {condition}").fetchall()
    assert scans == [({"jax_cpu"}, {"run", "name"})]


@pytest.mark.parametrize(
    "query",
    [
        "from {events} where step is null or step not in (1, 2)",
        "from {events} where device is distinct from 'TPU:0' and duration_ps between 1000000 and 1e8",
        "from {events} where device in ('TPU:0', null) and name like 'fusion%'",
        "from {events} where program_id > 1000 and program_id < 18446744073709551615",
        "from {events} order by step nulls first, run, event_id limit 7",
        "from {events} a join {runs} b using (run) where b.devices = 4",
        "from {runs} where start_time = '2025-10-09 08:53:20+00'",
        "from {runs} where hosts = ['host0']",
    ],
)
def test_a_condition_that_is_pushed_down_keeps_its_meaning(db, query):
    db.execute("create table if not exists all_events as from events")
    db.execute("create table if not exists all_runs as from runs")
    expected = db.sql(query.format(events="all_events", runs="all_runs")).pl()
    assert expected.height
    assert_frame_equal(
        db.sql(query.format(events="events", runs="runs")).pl(), expected, check_row_order=False
    )


def test_no_extension_is_downloaded(db):
    assert db.sql("select current_setting('autoinstall_known_extensions')").fetchall() == [(False,)]


def test_the_missing_extra_is_named(p, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(xf.XprofFramesError, match="pip install duckdb"):
        p.duckdb()


def command(*arguments):
    return cli.main(["sql", "--example", "--engine", "duckdb", *map(str, arguments)])


def test_the_command_understands_times(capsys):
    assert command("select 5 * 1ms as a, 1.5 us + 1 as b, '5ms' as c, 4ms / 1e9 ms", "--format", "json") == 0
    assert json.loads(capsys.readouterr().out) == [{"a": 5 * 10**9, "b": 1_500_001, "c": "5ms", "ms": 4}]


@pytest.mark.parametrize("suffix", ["txt", "csv", "json", "jsonl", "parquet"])
def test_the_command_writes_what_the_other_engine_does(tmp_path, suffix):
    query = "select device, sum(duration_ps) as time_ps from ops where duration_ps > 5us group by device order by device"
    ours, theirs = tmp_path / f"duckdb.{suffix}", tmp_path / f"polars.{suffix}"
    assert command(query, "-o", ours) == cli.main(["sql", "--example", query, "-o", str(theirs)]) == 0
    if suffix == "parquet":
        assert_frame_equal(pl.read_parquet(ours), pl.read_parquet(theirs))
    else:
        assert ours.read_text(encoding="utf-8") == theirs.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("select nope from ops", '"nope" not found'),
        ("from opz", "did you mean 'ops'"),
        ("select from from", "syntax error"),
        ("select interval 1 day", "cast it to text"),
        ("select 5 ms", "may be a time"),
        ("select 5min", "neither a number nor a time"),
        ("select duration_ps * 1s * 1s from ops", "Overflow"),
    ],
)
def test_the_command_fails_in_one_line(query, cause, capsys):
    assert command(query) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
