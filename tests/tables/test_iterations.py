"""The turn of the loop in which an op ran, on planted truths."""

import pytest

import xprof_frames as xf
from tests.spaces import event, gpu, op, profile, programs, rows, threads, tpu


def nested(slow=0):
    """A loop of two turns, with a branch in the second and an inner loop in each."""
    test = {"tf_op": "jit(f)/while/cond/lt:"}
    return tpu(
        op("while.1", 0, 100, category="while"),
        op("test", 1, 1, meta=test),
        op("a", 2, 1),
        op("if", 4, 4, category="conditional"),
        op("while.2", 10, 10, category="while"),
        op("b", 11, 1),
        op("b", 13, 1),
        op("test", 30, 1, meta=test),
        op("a", 32, 1),
        op("if", 34, 4, category="conditional"),
        op("rare", 35, 1),
        op("while.2", 40, 10, category="while"),
        op("b", 41, 1),
        op("test", 60, 1, meta=test),
        op("after", 100, 1 + slow),
    )


def turns(found):
    return found.ops.sort("start_ps").collect()["iteration"].to_list()


def test_a_tpu_counts_within_the_event_of_the_innermost_loop():
    assert turns(profile(nested())) == [None, None, 0, 0, 0, 0, 1, None, 1, 1, 1, 1, 0, None, None]


def test_a_filter_does_not_change_turns():
    found = profile(nested())
    assert rows(found.filter("start_ps > 30", name="a").ops, "iteration") == [(1,)]
    assert rows(found.filter(iteration=1, name="b").ops, "start_ps") == [(13,)]


def test_answers_group_by_turn():
    found = profile(nested())
    assert dict(rows(found.op_metrics("iteration"), "iteration", "occurrences")) == {0: 5, 1: 5, None: 5}
    assert dict(rows(found.trend("occurrences", "iteration"), "name", "value")) == {"0": 5, "1": 5, None: 5}
    changes = xf.diff(found, profile(nested(slow=500)), "iteration", per="call")
    assert dict(rows(changes, "name", "change_ps")) == {"(none)": 100, "0": 0, "1": 0}


def program(trips):
    known = f', backend_config={{"known_trip_count":{{"n":"{trips}"}}}}' if trips else ""
    return f"""HloModule m
test1 {{ p = f32[] parameter(0)\n ROOT t = pred[] compare(p, p), direction=LT }}
test2 {{ q = f32[] parameter(0)\n ROOT u = pred[] compare(q, q), direction=LT }}
yes {{ y = f32[] parameter(0)\n ROOT rare = f32[] sine(y) }}
no {{ ROOT n = f32[] parameter(0) }}
inner {{ i = f32[] parameter(0)\n ROOT b = f32[] negate(i) }}
outer {{ o = f32[] parameter(0)\n a = pred[] compare(o, o), direction=LT
  if = f32[] conditional(a, o, o), true_computation=yes, false_computation=no
  ROOT while.2 = f32[] while(if), condition=test2, body=inner{known} }}
ENTRY e {{ x = f32[] parameter(0)\n first = f32[] abs(x)
  ROOT while.1 = f32[] while(first), condition=test1, body=outer }}"""


def launched(*runs, **stats):
    names = [(name, run) for run, text in enumerate(runs) for name in text.split()]
    return [
        event(name, 10 * n, 5, hlo_op=name, hlo_module="m", program_id=1, run_id=run + 1, **stats)
        for n, (name, run) in enumerate(names)
    ]


@pytest.mark.parametrize(("trips", "inner"), [(2, [0, 1]), (None, [None, None])])
def test_a_gpu_counts_within_a_run_of_the_program(trips, inner):
    found = profile(gpu(launched(*["first t a b b a rare b b"] * 2)), programs({1: program(trips)}))
    assert turns(found) == [None, None, 0, *inner, 1, 1, *inner] * 2


def test_a_loop_that_the_trace_began_in_has_no_turns():
    found = profile(gpu(launched("b", "first a b b")), programs({1: program(2)}))
    assert turns(found) == [None, None, 0, 0, 1]


def test_a_cpu_counts_from_the_start_of_the_loops_event_on_any_thread():
    events = launched("first while.1 a while.2 b b b a while.2 b")
    found = profile(threads(events[::2], events[1::2]), programs({1: program(None)}))
    assert turns(found) == [None, None, 0, 0, 0, 1, 2, 1, 1, 0]


def test_without_the_program_the_scope_tells_the_loop():
    assert turns(profile(gpu(launched("a b a b", "a b", name="jit(f)/while/body/mul")))) == [0, 0, 1, 1, 0, 0]
