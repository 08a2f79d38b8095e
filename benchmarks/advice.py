"""The first finding on real captures, against what mending the mistake gained by the wall clock."""

import json
import statistics

from benchmarks.files import CAPTURES
from benchmarks.measure import header, row

# By capture: its rule, and the gain in milliseconds.
MISTAKES = {
    "lm_naive_attention": ("unfused_attention", 31.9),
    "lm_f32": ("wide_matmul", 23.2),
    "lm_highest": ("wide_matmul", 184),
    "lm_odd_vocab": ("misaligned_matmul", 17.4),
    "lm_one_hot": ("one_hot_matmul", 6.3),
    "lm_scan": ("loop_copies", 6.3),
    "lm_offload": ("exposed_copy", 18.3),
    "moe": ("slow_scatter", 186),
}
_SLOWED = "nnx ode rnn rnn_no_graphs decode_stream decode_while decode_run_ahead_no_graphs serve_requests lm_eager_optimizer"


def advice():
    import xprof_frames as xf

    header("capture", "first finding", "its gain", "by the wall clock", "error")
    errors = []
    for name, (_, measured) in MISTAKES.items():
        rule, time = xf.read(CAPTURES / name).findings()["rule", "time_ps"].row(0)
        errors.append(time / 1e9 / measured - 1)
        row(f"`{name}`", f"`{rule}`", f"{time / 1e9:.1f} ms", f"{measured} ms", f"{errors[-1]:+.0%}")
    print(f"\nThe median error is {statistics.median(map(abs, errors)):.1%}.")

    facts = json.loads((CAPTURES / "facts.json").read_text())
    header("capture", "slowed by the profiler, estimated", "by the wall clock")
    for name in _SLOWED.split():
        share = xf.read(CAPTURES / name).overview()["profiler_share"].item() or 0
        measured = facts[name]["traced_step_ms"] / facts[name]["untraced_step_ms"]
        row(f"`{name}`", f"{1 / (1 - share):.2f}×", f"{measured:.2f}×")
