"""Shards and the runner: what is opened, what is cached, and that neither changes an answer."""

import functools
import gc
import hashlib
import io
import json
import multiprocessing
import pickle
import random
import shutil
import statistics
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, ignore_warnings, op, profile, rows, space, tpu
from tools.synthetic_tpu import Job
from xprof_frames import cli
from xprof_frames.core import cache, shard
from xprof_frames.files.locations import Location
from xprof_frames.plot.report import report
from xprof_frames.store import opening, parquet, parts
from xprof_frames.support import progress
from xprof_frames.tables.ops import totals

RUNS = {"new": 48, "old": 48, "other": 4}  # hosts of each
HOSTS = [(run, f"h{number:02}") for run, count in RUNS.items() for number in range(count)]
HOSTS_PER_SHARD = 12
EVERYTHING = [*spaces.TABLES, "diagnostics", "runs", *spaces.ANSWERS]


def tiny_host(name, fusion_ps):
    """Four steps of 1,000 ps, each with a fusion and an all-reduce of 100 ps."""
    ops = [
        each
        for at in range(0, 4000, 1000)
        for each in (op("fusion", at, fusion_ps), op("all-reduce", at + 800, 100, "all-reduce"))
    ]
    steps = [event(str(number), 1000 * number, 1000) for number in range(4)]
    return space(tpu(*ops, lines={"Steps": steps}), hostnames=[name])


@pytest.fixture(scope="module")
def hundred_hosts(tmp_path_factory):
    """A store in which host n's fusion takes 300 + n ps, and 200 more in the run `new`."""
    store = tmp_path_factory.mktemp("store")
    for run, count in RUNS.items():
        hosts = [tiny_host(f"h{n:02}", 300 + n + 200 * (run == "new")) for n in range(count)]
        xf.convert(hosts, store, as_run=run, tags={"commit": f"of_{run}"})
    return store


@pytest.fixture
def small_shards(monkeypatch):
    """Twelve tiny hosts to a shard, and room for two shards."""
    monkeypatch.setattr(shard, "SHARD_SIZE", HOSTS_PER_SHARD * shard._LEAST_HOST_SIZE)
    monkeypatch.setattr(shard, "OPEN_STORED_SIZE", 2 * shard.SHARD_SIZE)


@pytest.fixture
def opens(monkeypatch):
    """How often each stored host is opened, by run and name."""
    counts, original = Counter(), opening.Part.open

    def counting(part, hosts):
        counts.update((host.run, host.name) for host in hosts)
        return original(part, hosts)

    monkeypatch.setattr(opening.Part, "open", counting)
    return counts


def once_each(*runs):
    return {host: 1 for host in HOSTS if host[0] in runs}


# What is opened


def test_a_summary_opens_each_host_once(hundred_hosts, small_shards, opens):
    summary = xf.scan(hundred_hosts).filter(run="old").summary()
    assert "48 devices on 48 hosts, 576 events" in summary and "median 1.00 ns" in summary
    assert opens == once_each("old")


@pytest.mark.parametrize("answer", ["findings", "overview"])
def test_a_diagnosis_opens_each_host_once(answer, hundred_hosts, small_shards, opens):
    getattr(xf.scan(hundred_hosts), answer)()
    assert opens == once_each(*RUNS)


def test_a_diff_opens_each_host_once(hundred_hosts, small_shards, opens):
    stored = xf.scan(hundred_hosts)
    changes = xf.diff(stored.filter(run="old"), stored.filter(run="new"))
    assert rows(changes, "name", "change_ps") == [("fusion", 200), ("all-reduce", 0)]
    assert opens == once_each("old", "new")


def test_a_report_opens_each_host_once(hundred_hosts, small_shards, opens):
    stored = xf.scan(hundred_hosts)
    assert "Against old" in report(stored.filter(run="new"), stored.filter(run="old"))
    # The step that is drawn, and the programs, come from one host each.
    assert opens.keys() == once_each("old", "new").keys() and sum(count > 1 for count in opens.values()) <= 2


def test_what_is_cached_opens_no_host(hundred_hosts, small_shards, opens):
    stored = xf.scan(hundred_hosts)
    assert "3 runs" in stored.summary()
    assert rows(stored.op_metrics().filter(name="all-reduce"), "run", "time_ps") == [
        (run, 400 * count) for run, count in RUNS.items()
    ]
    assert stored.trend("step_time_ps")["value"].to_list() == [1000] * 3
    assert not opens


@pytest.mark.parametrize("table", ["steps", "states", "collectives"])
@pytest.mark.parametrize("condition", ["run = 'other'", "tag_commit = 'of_other'"])
def test_sql_opens_only_the_run_that_it_names(table, condition, hundred_hosts, small_shards, opens):
    assert set(xf.scan(hundred_hosts).sql(f"select * from {table} where {condition}")["run"]) == {"other"}
    assert opens == once_each("other")


def test_sql_opens_only_the_host_that_it_names(hundred_hosts, small_shards, opens):
    found = xf.scan(hundred_hosts).sql("select * from steps where run = 'old' and host = 'h07' and step > 1")
    assert rows(found, "step", "compute_ps") == [(2, 307), (3, 307)]
    assert opens == {("old", "h07"): 1}


def test_a_condition_on_a_host_leaves_it_those_that_it_is_compared_with(hundred_hosts):
    found = xf.scan(hundred_hosts).sql("select * from stragglers where run = 'other' and host = 'h01'")
    assert rows(found, "host", "compared") == [("h01", 4)]


@pytest.mark.parametrize("table", ["ops", "states", "steps", "idle"])
def test_peek_opens_only_the_first_hosts(table, hundred_hosts, small_shards, opens):
    assert xf.scan(hundred_hosts).peek(table, 5).height == 5
    assert opens and set(opens) <= set(HOSTS[:HOSTS_PER_SHARD])


@pytest.mark.slow
def test_only_a_few_shards_stay_open(hundred_hosts, small_shards, monkeypatch):
    opened, alive, original = [], [], opening.Part.open

    def watching(part, hosts):
        gc.collect()
        found = original(part, hosts)
        opened.append(weakref.ref(found))
        alive.append(sum(each() is not None for each in opened))
        return found

    monkeypatch.setattr(opening.Part, "open", watching)
    assert xf.scan(hundred_hosts).steps().height == 400
    assert len(opened) == 9 and max(alive) == 2


def test_a_store_that_fits_stays_open(hundred_hosts, small_shards, opens):
    stored = xf.scan(hundred_hosts).filter(run="other")
    assert (stored.steps().height, stored.idle().height, stored.filter(step=1).steps().height) == (16, 4, 4)
    assert opens == once_each("other")


# Sharing a shard changes nothing


@functools.cache
def job_files():
    job = Job(hosts=3, chips=2, steps=4, late_chip={3: 80 * 10**6}, clock_ahead={1: 900 * 10**6})
    return job.profiles()


def shifted_job():
    return xf.read(job_files(), as_run="job")


def mixed_samples():
    return xf.example("jax_cpu", "synthetic_gpu", "synthetic_tpu", "tensorflow_cpu")


@pytest.mark.parametrize("condition", [None, "step >= 2 and duration_ps % 3 != 0"])
@pytest.mark.parametrize("make", [mixed_samples, shifted_job])
@pytest.mark.slow
def test_hosts_give_the_same_together_and_alone(make, condition, monkeypatch):
    def results():
        found = make().filter(condition) if condition else make()
        frames = {name: spaces.table(found, name) for name in EVERYTHING}
        frames["single calls"] = found.calls(each=True)
        frames["metrics by step"] = found.op_metrics(["category", "step"])
        last = found.filter(run=frames["runs"]["run"][-1])
        return len(found._shards), frames, last.summary(), last.op_metrics_db(complete=True)

    count, together, summary, db = results()
    assert count == 1
    monkeypatch.setattr(shard, "SHARD_SIZE", 1)
    count, alone, summary_alone, db_alone = results()
    assert count >= 3
    for name, frame in together.items():
        try:
            assert_frame_equal(frame, alone[name], rel_tol=1e-12, abs_tol=0)
        except AssertionError as error:
            raise AssertionError(f"in {name}: {error}") from None
    assert summary == summary_alone and oracle.differences(db, db_alone) == {}


@pytest.mark.parametrize("spread", [3, 10**5, 10**9], ids=["ties", "one bucket", "many buckets"])
def test_quantiles_of_calls_are_exact_over_many_shards(spread, monkeypatch):
    monkeypatch.setattr(shard, "SHARD_SIZE", 1)
    choose = random.Random(spread)
    # Multiples of 10, so that what lies between two of them is whole.
    times = [[10**9 + 10 * choose.randrange(spread) for _ in range(7)] for _ in range(6)]
    hosts = [space(tpu(*(op("a", n * 10**11, time) for n, time in enumerate(own)))) for own in times]
    every = [time for own in times for time in own]
    deciles = statistics.quantiles(every, n=10, method="inclusive")
    assert rows(xf.read(hosts).calls("^a$"), "count", "median_ps", "p90_ps", "min_ps", "total_ps") == [
        (42, deciles[4], deciles[8], min(every), sum(every))
    ]


# Executors and progress


class Counting:
    """Counts the tasks of the executor that it is mixed into."""

    tasks = 0

    def submit(self, *arguments, **named):
        self.tasks += 1
        return super().submit(*arguments, **named)


class Threads(Counting, ThreadPoolExecutor):
    pass


class Processes(Counting, ProcessPoolExecutor):
    pass


@pytest.mark.parametrize(
    "start",
    [lambda: Threads(2), lambda: Processes(2, multiprocessing.get_context("spawn"))],
    ids=["threads", "processes"],
)
@pytest.mark.slow
def test_an_executor_gives_the_local_answers(start, hundred_hosts, monkeypatch):
    local = xf.scan(hundred_hosts).filter(run="other")
    monkeypatch.setattr(shard, "SHARD_SIZE", 2 * shard._LEAST_HOST_SIZE)
    with start() as pool:
        remote = xf.scan(hundred_hosts, executor=pool).filter(run="other")
        assert remote.summary() == local.summary()
        assert pool.tasks >= 2
        spaces.assert_same(remote, local, spaces.ANSWERS)
        assert remote.op_metrics_db() == local.op_metrics_db()
        assert rows(remote.filter(step=2).steps(), "step", "compute_ps") == [(2, 300 + n) for n in range(4)]


def test_the_command_runs_an_answer_on_workers(hundred_hosts, small_shards, opens, tmp_path):
    output = tmp_path / "steps.parquet"
    assert cli.main(["steps", str(hundred_hosts), "--run", "old", "--workers", "2", "-o", str(output)]) == 0
    assert not opens  # not in this process
    assert rows(pl.read_parquet(output), "host", "step", "compute_ps") == [
        (f"h{host:02}", step, 300 + host) for host in range(48) for step in range(4)
    ]


def test_map_profiles_takes_a_store(hundred_hosts):
    frame, failures = xf.map_profiles(lambda p: p.op_metrics().head(1), hundred_hosts)
    assert not failures.height
    assert rows(frame, "run", "host", "tag_commit", "min_time_ps") == [
        (run, host, f"of_{run}", 300 + int(host[1:]) + 200 * (run == "new")) for run, host in HOSTS
    ]
    with pytest.raises(xf.UsageError, match="leave out as_run"):
        xf.map_profiles(xf.Profile.idle, hundred_hosts, as_run="x")


def test_an_answer_shows_its_progress_by_shard(hundred_hosts, small_shards, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    xf.scan(hundred_hosts).op_metrics()
    assert terminal.getvalue().startswith("\rquerying [") and terminal.getvalue().endswith("] 9/9\n")


# The cache of a store

CACHED = ["runs", "op_metrics", "trend", "roofline"]


def spoil_cache(store):
    """Make it hold what other rules might have given: twice the self times, and another step time."""
    changes = {"totals": pl.col("self_time_ps") * 2, "steps": pl.lit(1, pl.Int64).alias("period_ps")}
    for name, change in changes.items():
        for file in store.glob(f"data/*/*/{name}.parquet"):
            parquet.write_table(Location.of(file.parent), name, [pl.read_parquet(file).with_columns(change)])


def fusion_and_step_time(store):
    stored = xf.scan(store)
    return stored.op_metrics()["self_time_ps"][0], stored.trend("step_time_ps")["value"].item()


@ignore_warnings
def test_an_old_store_answers_by_todays_rules_and_convert_refreshes_it(tmp_path, opens):
    store = shutil.copytree(spaces.DATA / "store_v1", tmp_path / "store")
    spoil_cache(store)
    read, ignored = xf.read(spaces.DATA / "store_v1_inputs"), ["tag_commit", "files"]

    def check():
        stored = xf.scan(store).filter(run=["gpu", "odd", "tpu"])
        spaces.assert_same(stored, read, CACHED, ignored)
        assert stored.trend("step_time_ps")["value"].equals(read.trend("step_time_ps")["value"])
        assert set(stored.runs["tag_commit"]) == {"3f2a"}

    check()
    assert len(opens) == 4
    xf.convert(tiny_host("h", 300), store, as_run="unrelated")
    opens.clear()
    check()
    assert not opens


@pytest.mark.parametrize("change", ["rules", "column"])
def test_a_cache_of_other_rules_or_columns_is_computed_again(change, tmp_path, opens, monkeypatch):
    host = tiny_host("h", 300)
    xf.convert(host, tmp_path)
    spoil_cache(tmp_path)
    assert fusion_and_step_time(tmp_path) == (2400, 1) and not opens

    monkeypatch.setattr(parts, "cache_version", parts.cache_version.__wrapped__)
    if change == "rules":
        monkeypatch.setattr(cache, "RULES_VERSION", cache.RULES_VERSION + 1)
    else:
        monkeypatch.setattr(totals, "TOTALS", pl.Schema({**totals.TOTALS, "scope": pl.String}))
    assert fusion_and_step_time(tmp_path) == (1200, 1000) and opens

    assert xf.convert(host, tmp_path)["status"].to_list() == ["unchanged"]
    opens.clear()
    assert fusion_and_step_time(tmp_path) == (1200, 1000) and not opens
    assert ("scope" in pl.read_parquet(next(tmp_path.rglob("totals.parquet")))) == (change == "column")


# Add a line for each new RULES_VERSION. Change one only if the samples were made again.
DIGEST_OF_RULES = {
    1: "31fbdd5a43804618",
    2: "243e62323a4f973d",
    3: "ed43e0c5d2db2ff4",
    4: "ed43e0c5d2db2ff4",
    5: "4b989390458d523d",
    6: "4b989390458d523d",
}


def test_a_changed_rule_comes_with_a_new_version(tmp_path):
    def text(row):
        rounded = {name: f"{value:.9g}" if isinstance(value, float) else value for name, value in row.items()}
        return repr(sorted(rounded.items()))

    xf.convert(spaces.SAMPLES, tmp_path)
    files = [file for name in ("totals", "steps") for file in tmp_path.rglob(f"{name}.parquet")]
    cached = [row for file in files for row in pl.read_parquet(file).to_dicts()]
    for file in tmp_path.glob("runs/*.parquet"):
        records = map(json.loads, pl.read_parquet(file)["record"])
        cached += [{"run": record["run"], **record["facts"]["overview"]} for record in records]
    digest = hashlib.sha256("\n".join(sorted(map(text, cached))).encode()).hexdigest()[:16]
    assert DIGEST_OF_RULES.get(cache.RULES_VERSION) == digest, (
        "The totals or figures that a store caches have changed. If that is meant, raise RULES_VERSION in "
        f"core/cache.py, so that stores compute theirs again, and add {digest!r} to DIGEST_OF_RULES under it."
    )


# Filters and pickles

DURATION = pl.col("duration_ps")


@pytest.mark.parametrize("shard_size", [shard.SHARD_SIZE, 1], ids=["together", "alone"])
@pytest.mark.parametrize(
    "condition",
    [
        DURATION.cum_sum() < 10**11,
        DURATION.rank("ordinal") <= 500,
        DURATION.shift(3).is_null() | (DURATION.shift(3) > 10**9),
    ],
    ids=["cum_sum", "rank", "shift"],
)
def test_a_condition_that_looks_at_other_rows_sees_them_all(condition, shard_size, monkeypatch):
    monkeypatch.setattr(shard, "SHARD_SIZE", shard_size)
    found = xf.example("synthetic_gpu", "synthetic_tpu")
    condition = (pl.col("run") == "synthetic_tpu") & condition
    expected = rows(found.events.collect().filter(condition), "run", "event_id")
    assert expected
    assert rows(found.filter(condition).events, "run", "event_id") == expected
    assert rows(found.events.filter(condition), "run", "event_id") == expected


def test_a_running_sum_goes_on_from_the_run_before():
    found = xf.example("synthetic_gpu", "synthetic_tpu")
    kept = found.filter((pl.col("run") == "synthetic_tpu") & (DURATION.cum_sum() < 10**11))
    assert kept.events.collect().height == 9


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_profile_pickles_after_a_query(is_stored, hundred_hosts):
    found = xf.scan(hundred_hosts).filter(run="other") if is_stored else xf.example()
    for each in (found, found.filter(step=2)):
        assert each.summary() and each.events.collect().height and each.hlo.collect().width
        spaces.assert_same(pickle.loads(pickle.dumps(each)), each, ["events", "steps", "op_metrics"])


def test_a_step_without_ops_stays_as_long_as_its_marker():
    steps = [event(str(number), 100 * number, 100) for number in range(3)]
    found = profile(tpu(op("a", 0, 30), op("b", 200, 30), lines={"Steps": steps}))
    for each in (found, found.filter(True)):
        assert rows(each.steps(), "step", "ops", "idle_ps") == [(0, 1, 70), (1, 0, 100), (2, 1, 70)]
        assert each.trend()["value"].to_list() == [60 / 3]
    assert found.filter(step=1).steps()["step"].to_list() == [1]
    assert found.filter(name="a").steps()["step"].to_list() == [0]
