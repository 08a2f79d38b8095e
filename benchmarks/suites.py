"""Each function prints one table. docs/benchmarks.md has those that a user chooses by."""

import functools
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.advice import advice
from benchmarks.diagnosis import diagnosis
from benchmarks.files import FOLDER, SHAPES, profile, small_hosts, small_runs, store
from benchmarks.json_traces import json_traces
from benchmarks.measure import (
    OURS,
    REPEATS,
    FailedError,
    Usage,
    header,
    medians,
    of_code,
    of_command,
    ratio,
    row,
)
from benchmarks.predictions import predictions, replay
from benchmarks.sweep import sweep
from benchmarks.targets import BIN, targets

LOADED = f"{OURS}; p = xf.read(file)"
OP_METRICS = "assert xf.read(file).op_metrics().height"
QUICK = 5 * REPEATS  # what takes under a second is noisier, and cheap to repeat


def _on(code, shape="tpu", scale=1, setup=OURS):
    return lambda: of_code(code, setup, file=profile(shape, scale))


def _xprof(shape):
    return _on(
        "plugin.xspace_to_tools_data([file], 'hlo_stats', {})\nassert list(Path(file).parent.glob('*op_stats*'))",
        shape,
        setup="from pathlib import Path; from xprof.convert import _pywrap_profiler_plugin as plugin",
    )


def _events_db(shape):
    return _on(
        "db.xspace_to_parquet(input_path=file, output_path=folder + '/events.parquet')",
        shape,
        setup="from xprof.convert.events_db.python import pywrap_events_db_c_api as db",
    )


def _xprof_rs(shape):
    return _xprof_rs_on(profile(shape))


def _xprof_rs_on(*sources):
    """One call after another: their whole time, and the largest peak."""
    usages = []
    for source in sources:
        usage, output = of_command(BIN / "xprof-rs", "get_hlo_stats", source)
        if '"op_name"' not in output:
            raise FailedError("it lists no ops")
        usages.append(usage)
    seconds, peaks, user_seconds = zip(*usages, strict=True)
    return Usage(sum(seconds), max(peaks), sum(user_seconds))


def _runs_in(logs):
    return sorted({file.parent for file in logs.rglob("*.xplane.pb")})


def _on_small_files(make_logs):
    """Ours reads all at once. The peers take a run per call."""
    return {
        "ours, `read(logs).op_metrics()`": lambda: of_code(OP_METRICS, file=make_logs()),
        "`xprof-rs get_hlo_stats`": lambda: _xprof_rs_on(*_runs_in(make_logs())),
        "XProf `hlo_stats`": lambda: of_code(
            "for run in {file.parent for file in Path(logs).rglob('*.xplane.pb')}:\n"
            "    assert plugin.xspace_to_tools_data(sorted(map(str, run.glob('*.xplane.pb'))), 'hlo_stats', {})[1]",
            "from pathlib import Path; from xprof.convert import _pywrap_profiler_plugin as plugin",
            logs=make_logs(),
        ),
    }


def _megabytes(*files):
    return f"{sum(file.stat().st_size for file in files) / 1e6:,.0f} MB"


def peers():
    header("profile", "reader", "time, peak memory", "time against ours")
    for shape, title in SHAPES.items():
        ours = "ours, `read(file).op_metrics()`"
        found = medians(
            {ours: _on(OP_METRICS, shape), "`xprof-rs get_hlo_stats`": functools.partial(_xprof_rs, shape)},
            QUICK,
        )
        found |= medians({"XProf `hlo_stats`": _xprof(shape)}, 1)
        for name, usage in found.items():
            row(
                f"{title}, {_megabytes(profile(shape))}" if name == ours else "",
                name,
                usage,
                ratio(usage, found[ours]),
            )
    small_files()


def small_files():
    header("profiles", "reader", "time, peak memory", "time against ours")
    for title, make_logs in {"64 hosts of 160 KB": small_hosts, "64 runs of 160 KB": small_runs}.items():
        found = medians(_on_small_files(make_logs))
        ours = next(iter(found.values()))
        for name, usage in found.items():
            row(title if usage is ours else "", name, usage, ratio(usage, ours))


def command():
    imports = "import numpy, polars"
    contenders = {
        "`xprof-frames ops FILE`, the whole process": lambda: of_command(
            BIN / "xprof-frames", "ops", profile("tpu")
        )[0],
        "a process that imports Polars and NumPy": lambda: of_command(sys.executable, "-c", imports)[0],
        "the same with the command's settings for the garbage collector": lambda: of_command(
            sys.executable, "-c", f"import gc; gc.set_threshold(200_000); {imports}; gc.freeze()"
        )[0],
        "`read(file).op_metrics()`": _on(OP_METRICS),
        "that on a profile of 0.1 MB": _on(OP_METRICS, "small"),
        "a query on two stat columns": _on(
            "xf.read(file).sql('select sum(device_duration_ps), max(flops) from events')"
        ),
    }
    header("what", "time, peak memory")
    for name, usage in medians(contenders, QUICK).items():
        row(name, usage)


def scale():
    header("profile", "file", "time, peak memory", "against the usual size: time", "user time", "memory")
    for shape, times in [*((shape, 10) for shape in SHAPES), ("tpu", 5), ("tpu", 18)]:
        usual, large = medians({size: _on(OP_METRICS, shape, size) for size in (1, times)}).values()
        row(
            f"{SHAPES[shape]} × {times}",
            _megabytes(profile(shape, times)),
            large,
            *(ratio(large, usual, field) for field in ("seconds", "user_seconds", "peak_bytes")),
        )
    fill = functools.partial(of_code, "numpy.ones(int(size), 'u1')", "import numpy")
    usual, large = medians(
        {size: functools.partial(fill, size=size) for size in (3 * 10**8, 3 * 10**9)}
    ).values()
    print(f"\nFilling 300 MB of new memory takes {usual.seconds:.2f} s, and 3 GB {ratio(large, usual)} that.")


def answers():
    calls = ["op_metrics()", "op_metrics('step')", "op_metrics_db()", "idle()", "idle_gaps()", "offloads()", "steps()", "calls('fusion')",
        "overlap()", "collectives()", "stragglers()", "roofline()", "memory()", "timeline()", "summary()",
        "overview()", "findings()"]  # fmt: skip
    cases = {
        **{f"p.{call}": ("tpu", LOADED) for call in calls},
        "p.kernels()": ("gpu", LOADED),
        "xf.diff(p, q)": ("tpu", f"{LOADED}; q = xf.read(file)"),
    }
    header("first call on a loaded profile", "seconds")
    for code, usage in medians(
        {code: _on(code, shape, 1, setup) for code, (shape, setup) in cases.items()}
    ).items():
        row(f"`{code}`", f"{usage.seconds:.2f}")


def hlo():
    code = "assert xf.read(file).hlo.collect().height % 100_000 == 0"
    found = medians({size: _on(code, "module", size) for size in (1, 3)})
    header("instructions into `p.hlo`", "time, peak memory", "time against the first")
    for size, usage in found.items():
        row(f"{size * 100_000:,}", usage, ratio(usage, found[1]))


def buffers():
    header("first call on a loaded profile", "100,000 buffers", "300,000", "time against the first")
    for call in ("buffers.collect()", "peak_memory()", "peak_memory('layer')", "memory_timeline()"):
        code = f"assert p.{call}.height"
        usual, large = medians({size: _on(code, "module", size, LOADED) for size in (1, 3)}).values()
        row(f"`p.{call}`", usual, large, ratio(large, usual))


def writing():
    found = medians(
        {
            "`convert`": _on("xf.convert(file, folder + '/store')"),
            "XProf Events DB export": _events_db("tpu"),
            "`write_xspace`": _on("p.write_xspace(folder)", setup=LOADED),
            "`write_perfetto`": _on("p.write_perfetto(folder + '/trace')", setup=LOADED),
        }
    )
    header("writing the TPU profile", "time, peak memory", "time against `convert`")
    for name, usage in found.items():
        row(name, usage, ratio(usage, found["`convert`"]))
    with tempfile.TemporaryDirectory() as folder:
        of_command(BIN / "xprof-frames", "convert", profile("tpu"), folder)
        print(
            f"\nThe store takes {_megabytes(*Path(folder).rglob('*.parquet'))}, and its input {_megabytes(profile('tpu'))}."
        )
        header("exporting every row", "format", "from the file", "from its store")
        for table in ("events", "ops"):
            for kind in ("csv", "json", "jsonl", "parquet"):
                export = (f"select * from {table}", "--format", kind, "-o", "/dev/null")
                sources = (profile("tpu"), folder)
                row(
                    table,
                    kind,
                    *(of_command(BIN / "xprof-frames", "sql", each, *export)[0] for each in sources),
                )


_CHECKSUM_SHARE = """
import time
from xprof_frames.store import checksums
spent = []
def timed(function):
    def run(*arguments):
        start = time.thread_time()
        result = function(*arguments)
        spent.append(time.thread_time() - start)
        return result
    return run
checksums.sealed, checksums.verify = timed(checksums.sealed), timed(checksums.verify)
start = time.process_time()
{code}
assert spent
print([time.process_time() - start, sum(spent)])
"""


def checksums():
    """CPU time within the two functions that write and verify checksums, which includes their reading."""
    header("work", "CPU time", "of that, checksums", "share")
    with tempfile.TemporaryDirectory() as folder:
        of_command(sys.executable, "-m", "xprof_frames", "convert", profile("tpu"), folder)
        large, small = f"xf.scan({folder!r})", f"xf.scan({str(store('64 small')[0])!r})"
        works = {
            "`convert`": f"import tempfile\nwith tempfile.TemporaryDirectory() as new: xf.convert({str(profile('tpu'))!r}, new)",
            "`scan` and `op_metrics()`": f"{large}.op_metrics()",
            "`scan` and `summary()`": f"{large}.summary()",
            "`scan` and a sum over `events`": f"{large}.sql('select sum(duration_ps) from events')",
            "`scan` and `op_metrics()`, 64 small hosts": f"{small}.op_metrics()",
            "`scan` and `summary()`, 64 small hosts": f"{small}.summary()",
        }
        for title, code in works.items():
            script = f"{OURS}; import xprof_frames.store.updating" + _CHECKSUM_SHARE.format(code=code)
            runs = [json.loads(of_command(sys.executable, "-c", script)[1]) for _ in range(REPEATS)]
            whole, spent = map(statistics.median, zip(*runs, strict=True))
            row(title, f"{whole * 1000:,.0f} ms", f"{spent * 1000:.1f} ms", f"{spent / whole:.1%}")


def many():
    header(
        "small profiles, a run each",
        "`convert`",
        "`scan` and top ops per run",
        "`overview()`",
        "`findings()`",
    )
    for count in (100, 1000):
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            logs, target = Path(scratch, "logs"), Path(scratch, "store")
            for number in range(count):
                shutil.copytree(profile("small").parent, logs / f"run{number}")
            converting = of_code(
                "assert (xf.convert(logs, store)['status'] != 'failed').all()", logs=logs, store=target
            )
            works = [
                f"assert xf.scan(store).op_metrics().group_by('run').head(3).height == {3 * count}",
                f"assert xf.scan(store).overview().height == {count}",
                f"assert xf.scan(store).findings()['run'].n_unique() == {count}",
            ]
            found = medians({code: functools.partial(of_code, code, store=target) for code in works})
            row(f"{count:,}", converting, *found.values())


def hosts():
    header("work", "64 hosts of 160 KB", "the same events in one file", "ratio")
    works = {
        "`read` and `op_metrics()`": ("xf.read(logs).op_metrics()", OURS),
        "`op_metrics()` after `read`": ("p.op_metrics()", f"{OURS}; p = xf.read(logs)"),
        "`scan` and `summary()`": ("xf.scan(store).summary()", OURS),
    }
    places = [
        dict(zip(("store", "logs"), store(name), strict=True)) for name in ("64 small", "the same in one")
    ]
    for title, (code, setup) in works.items():
        many, one = medians(
            {n: functools.partial(of_code, code, setup, **at) for n, at in enumerate(places)}
        ).values()
        row(title, many, one, ratio(many, one))
    summary = functools.partial(of_code, "xf.scan(store).summary()", store=store("1024 small")[0])
    print(f"\nThe summary of a store of 1,024 such hosts takes {medians({0: summary}, 1)[0]}.")


def bounded():
    header("on a store of hosts of 30 MB", "32 hosts", "96 hosts")
    stores = [store(name)[0] for name in ("32 large", "96 large")]
    calls = ["op_metrics()", "op_metrics('step')", "idle()", "idle_gaps()", "offloads()", "steps()", "calls()", "overlap()",
        "collectives()", "stragglers()", "kernels()", "roofline()", "memory()", "timeline()", "trend()", "summary()"]  # fmt: skip
    for code in [*(f"p.{call}" for call in calls), "xf.diff(p, p)"]:
        row(f"`{code}`", *(of_code(code, f"{OURS}; p = xf.scan(store)", store=each) for each in stores))


def noise():
    """Each capture is a process of its own, as two real runs would be."""
    count = 101
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            of_command(sys.executable, "-m", "tools.jax_programs", "mlp", f"{folder}/{number}")
        code = f"""import xprof_frames as xf
found = [xf.diff(f"{folder}/{{n}}", f"{folder}/{{n + 1}}")["is_significant"] for n in range({count - 1})]
print([sum(map(any, found)), sum(map(sum, found)), sum(map(len, found))])"""
        pairs, flagged, ops = json.loads(of_command(sys.executable, "-c", code)[1])
    header("pairs of captures of one program", "pairs with a significant op", "ops called significant")
    row(count - 1, pairs, f"{flagged} of {ops}")


# These take about a quarter of an hour together. The others run only when they are named.
USUAL = (targets, peers, answers, json_traces, buffers, advice)
_OTHERS = (
    diagnosis,
    sweep,
    predictions,
    replay,
    checksums,
    noise,
    command,
    scale,
    hlo,
    writing,
    many,
    hosts,
    bounded,
)
SUITES = {suite.__name__: suite for suite in (*USUAL, *_OTHERS)}
