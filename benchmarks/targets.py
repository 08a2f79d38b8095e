"""The ratios that the project holds itself to. Both sides of each take turns in one run."""

import functools
import os
import sys
from pathlib import Path

from benchmarks.files import capture, logs_of, profile
from benchmarks.measure import OURS, REPEATS, Usage, header, medians, of_code, of_command, ratio, row

BIN = Path(sys.executable).parent
_IMPORTS = f"{OURS}; xf.example().summary(); xf.example('h100_gpt').summary()"


def _ours(call, file, cores=None):
    pinned = (
        f"import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}]); " if cores else ""
    )
    return lambda: of_code(f"xf.read(file).{call}", pinned + _IMPORTS, file=file())


def _xprof(file):
    setup = "from xprof.convert import _pywrap_profiler_plugin as plugin"
    return lambda: of_code(
        "assert plugin.xspace_to_tools_data([file], 'hlo_stats', {})[1]", setup, file=file()
    )


def _command(program, name, file):
    return lambda: of_command(BIN / program, name, file())[0]


def targets():
    real, synthetic = functools.partial(capture, "lm_long"), functools.partial(profile, "tpu")
    gigabyte, tenfold = functools.partial(profile, "tpu", 8), functools.partial(capture, "lm_long", 10)
    own = {
        "`lm_long` to `op_metrics()`": ("op_metrics()", real),
        "`lm_long` to `summary()`": ("summary()", real),
        "3M synthetic events to `op_metrics()`": ("op_metrics()", synthetic),
        "the same to `summary()`": ("summary()", synthetic),
    }
    peers = [
        ("XProf's `hlo_stats`", _xprof(real), 0.1),
        ("XProf's `hlo_stats`", _xprof(real), 0.2),
        ("`xprof-rs get_hlo_stats`", _command("xprof-rs", "get_hlo_stats", synthetic), 0.5),
        ("`xprof-rs get_overview`", _command("xprof-rs", "get_overview", synthetic), 1.0),
    ]
    table = [(title, _ours(*work), *peer) for (title, work), peer in zip(own.items(), peers, strict=True)]
    table += [
        (
            "the whole command `ops` on 1 GB",
            _command("xprof-frames", "ops", gigabyte),
            "`xprof-rs get_hlo_stats`",
            _command("xprof-rs", "get_hlo_stats", gigabyte),
            0.7,
        ),
        (
            "64 hosts of 160 KB to `op_metrics()`",
            _ours("op_metrics()", lambda: logs_of("64 small")),
            "the same events in one file",
            _ours("op_metrics()", lambda: logs_of("the same in one")),
            3,
        ),
    ]
    header("work", "ours", "against", "its time", "ratio", "target")
    for title, ours, name, peer, target in table:
        found = medians({"ours": ours, "peer": peer}, 2 * REPEATS + 1)
        row(title, found["ours"], name, found["peer"], ratio(*found.values()), f"{target}×")
    usage, size = medians({0: _ours("summary()", tenfold)})[0], Usage(0, tenfold().stat().st_size, 0)
    row(
        "peak memory of `summary()` on ten times `lm_long`",
        usage,
        "the file",
        "",
        ratio(usage, size, "peak_bytes"),
        "3×",
    )
    usage = medians({0: _command("xprof-frames", "summary", lambda: capture("lm_base"))}, 2 * REPEATS + 1)[0]
    row("the whole command `summary` on `lm_base`", usage, "", "", "", "")

    header("work", "one core", "two cores", "speed-up", "serial share")
    for title, work in own.items() if len(os.sched_getaffinity(0)) > 1 else ():
        one, two = medians({cores: _ours(*work, cores) for cores in (1, 2)}, 2 * REPEATS + 1).values()
        row(title, one, two, ratio(one, two), f"{2 * two.seconds / one.seconds - 1:.0%}")
