"""Every table, answer and writer on real captures at ten times their size, to find the slowest."""

import json
import sys

from benchmarks.files import capture
from benchmarks.measure import header, of_command, row

_CAPTURES = {
    "lm_long": 1,
    "nnx": 10,
    "ode": 10,
    "serve_requests": 10,
    "lm_eager_optimizer": 10,
    "lm_scan": 10,
}
_TIMED = """
import json, sys, tempfile, time, warnings
import xprof_frames as xf
from xprof_frames.catalog import IN_SQL
from xprof_frames.plot.report import report

warnings.simplefilter("ignore")
calls = [f"p.sql('select * from {name}')" for name in IN_SQL] + [
    "p.summary()", "p.op_metrics_db()", "p.what_if(speedup=2)", "xf.diff(p, p)", "report(p)", "p.steady()",
    "p.anonymize()", "p.with_instructions()", "p.sort()", "p.filter('step > 2').op_metrics()",
    "p.write_xspace(folder)", "p.write_perfetto(folder + '/trace')", "xf.convert(sys.argv[1], folder)",
]
report(xf.example())
seconds = {}
for call in calls:
    with tempfile.TemporaryDirectory() as folder:
        p, start = xf.read(sys.argv[1]), time.perf_counter()
        eval(call)
        seconds[call] = time.perf_counter() - start
print(json.dumps(seconds))
"""


def sweep():
    times = []
    for name, copies in _CAPTURES.items():
        seconds = json.loads(of_command(sys.executable, "-c", _TIMED, capture(name, copies))[1])
        times += [(each, call, f"`{name}` × {copies}") for call, each in seconds.items()]
    header("call", "on", "seconds")
    for seconds, call, name in sorted(times, reverse=True)[:10]:
        row(f"`{call}`", name, f"{seconds:.2f}")
