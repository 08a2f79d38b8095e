import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import event, op, profile, real, rows, synthetic, threads, tpu
from tools.synthetic_tpu import Job

US = 10**6
BASE = synthetic(Job(steps=12))
SLOWER = synthetic(Job(steps=30, chips=2, seed=1, first_number=3, program_id=5, slow={"layer1/mlp/up": 1.5}))


def test_a_slow_op_in_a_renumbered_longer_run_on_fewer_chips():
    changes = xf.diff(BASE, SLOWER)
    (first,) = changes.filter("is_significant").rows(named=True)
    assert first == changes.row(0, named=True)
    assert (first["name"], first["base_name"], first["matched_by"], first["per"]) == (
        "fusion.14",
        "fusion.12",
        "scope, shape and source",
        "step",
    )
    assert (first["change_ps"], first["relative_change"]) == pytest.approx((2 * 215 * US / 2, 0.5), rel=0.02)
    assert set(changes["status"]) == {"matched"}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"by": "category"}, "convolution fusion"),
        ({"by": "module"}, "jit_train_step"),
        ({"by": "scope"}, "jit(train_step)/model/layer1/mlp/up"),
        ({"by": "scope", "depth": 3}, "jit(train_step)/model/layer1"),
    ],
)
def test_groups(options, name):
    assert rows(xf.diff(BASE, SLOWER, **options).head(1), "name", "change_ps") == [
        (name, pytest.approx(215 * US, rel=0.1))
    ]


def test_another_seed_is_all_noise():
    assert not xf.diff(BASE, synthetic(Job(steps=12, seed=7)))["is_significant"].any()


def made(*ops):
    facts = [
        (name, {"tf_op": scope and f"{scope}/x:", "shape_with_layout": shape, "source": source}, time)
        for name, scope, shape, source, time in ops
    ]
    return profile(
        tpu(
            *(
                op(name, 100 * n, time, meta={k: v for k, v in meta.items() if v})
                for n, (name, meta, time) in enumerate(facts)
            )
        )
    )


def test_how_ops_are_matched_with_no_steps():
    base = made(
        ("fusion.1", "same", "f32[1]", "a:1", 10),
        ("fusion.2", "twins", "f32[1]", "a:2", 10),
        ("fusion.3", "twins", "f32[1]", "a:2", 20),
        ("fusion.4", "moved", "f32[1]", "a:3", 10),
        ("fusion.5", "wider", "f32[1]", "a:4", 10),
        ("fusion.6", "both", "f32[1]", "a:5", 10),
        ("fusion.7", "gone", "f32[1]", "a:6", 10),
        ("copy", None, "f32[1]", None, 10),
    )
    new = made(
        ("fusion.1", "same", "f32[1]", "a:1", 10),
        ("fusion.3", "twins", "f32[1]", "a:2", 10),
        ("fusion.4", "twins", "f32[1]", "a:2", 20),
        ("fusion.5", "moved", "f32[1]", "a:9", 10),
        ("fusion.6", "wider", "f32[2]", "a:4", 40),
        ("fusion.8", "both", "f32[2]", "a:8", 10),
        ("fusion.7", "fresh", "f32[1]", "a:6", 5),
        ("copy", None, "f32[2]", None, 10),
    )
    changes = xf.diff(base, new)
    assert rows(changes, "base_name", "name", "matched_by", "status", "change_ps") == [
        ("fusion.5", "fusion.6", "scope and source", "matched", 30),
        (None, "fusion.7", None, "added", 5),
        ("copy", "copy", "name", "matched", 0),
        ("fusion.1", "fusion.1", "name", "matched", 0),
        ("fusion.2", "fusion.3", "scope, shape and source", "matched", 0),
        ("fusion.3", "fusion.4", "scope, shape and source", "matched", 0),
        ("fusion.4", "fusion.5", "scope and shape", "matched", 0),
        ("fusion.6", "fusion.8", "scope", "matched", 0),
        ("fusion.7", "fusion.7", None, "removed", -10),
    ]
    assert rows(
        changes, pl.col("per").unique(), pl.col("is_significant").count(), pl.col("impact_share").sum()
    ) == [("call", 0, pytest.approx(25 / 90))]
    with pytest.raises(xf.UsageError, match="no steady steps"):
        xf.diff(base, new, per="step")


def test_profiles_that_cannot_be_compared():
    with pytest.raises(xf.UsageError, match=r"no op in common. The base has: .*fusion.* The new one has: "):
        xf.diff(BASE, xf.example("tensorflow_cpu"))
    with pytest.raises(xf.UsageError, match="Runs: jax_cpu, synthetic_tpu"):
        xf.diff(BASE, xf.example("synthetic_tpu", "jax_cpu"))
    with pytest.raises(xf.UsageError, match="Available: op, category"):
        xf.diff(BASE, BASE, "kernel")


def modules(*executions):
    """Each is a module's number and its time, which two ops share 1 to 3. They run one after another."""
    ops, marks, now = [], [], 0
    for number, time in executions:
        marks.append(event(f"m{number}({number})", now, time))
        ops += [
            op(f"a{number}", now, time // 4, program=number),
            op(f"b{number}", now + time // 4, 3 * time // 4, program=number),
        ]
        now += time + 1
    return profile(tpu(*ops, lines={"XLA Modules": marks}))


def test_what_runs_between_steps_counts():
    base, new = (modules(*[(1, 400), (2, update)] * 5) for update in (40, 360))
    assert rows(xf.diff(base, new, "module"), "name", "base_time_ps", "new_time_ps", "per") == [
        ("m2", 40, 360, "step"),
        ("m1", 400, 400, "step"),
    ]


@pytest.mark.parametrize(
    ("executions", "per"),
    [
        (lambda time: [(1, 400)] * 5 + [(2, time // 2)] * 5, "step"),
        (lambda time: [(1, 400), (2, time)] * 5, "call"),
    ],
    ids=["in phases", "with another dominant module"],
)
def test_guessed_steps_compare_by_kind_or_else_give_way_to_calls(executions, per):
    changes = xf.diff(modules(*executions(200)), modules(*executions(600)), "module")
    assert rows(changes, "name", "relative_change", "is_significant", "per") == [
        ("m2", 2, True, per),
        ("m1", 0, False, per),
    ]
    assert changes["base_time_ps"][1] == (400 if per == "call" else 200)  # Half of the steps run it.


def test_a_name_without_a_number_outlasts_its_scope():
    base, new = (
        made(("transpose_fusion", scope, "f32[1]", None, time)) for scope, time in (("f/main", 9), ("f", 7))
    )
    assert rows(xf.diff(base, new), "matched_by", "change_ps") == [("name", -2)]


def test_an_op_outlasts_the_scope_that_older_jax_adds():
    base = made(("cudnn-conv.1.0", "jit(f)/jit(main)/net", "f32[1]", "old.py:7", 9))
    new = made(("cudnn-conv.1", "jit(f)/net", "f32[1]", "new.py:2", 7))
    assert rows(xf.diff(base, new), "matched_by", "change_ps") == [("scope and shape", -2)]


def test_names_match_where_only_one_side_has_its_programs():
    known, bare = made(("fusion.1", "net", "f32[1]", "a:1", 9)), made(("fusion.1", None, None, None, 7))
    assert rows(xf.diff(known, bare), "matched_by", "change_ps") == [("name", -2)]
    assert rows(xf.diff(bare, known), "matched_by", "change_ps") == [("name", 2)]
    with pytest.raises(xf.UsageError, match="no op in common"):
        xf.diff(bare, made(("fusion.1", "net", None, None, 7)))


def test_real_runs_of_one_job_on_two_versions_of_jax():
    changes = xf.diff(real("rocm_jax_conv_older"), real("rocm_jax_conv_8gpus"))
    assert rows(changes.filter(name="cudnn-conv.1"), "base_name", "is_significant") == [
        ("cudnn-conv.1.0", False)
    ]


def test_an_error_says_which_side_it_means():
    full, empty = made(("fusion.1", "net", None, None, 7)), profile(threads([event("no op", 0, 5)]))
    with pytest.raises(xf.UsageError, match=r"^the new run '.*' has no ops"):
        xf.diff(full, empty)
    with pytest.raises(xf.UsageError, match=r"^the base run '.*' has no ops"):
        xf.diff(empty, full, per="step")


@pytest.mark.parametrize(("new_us", "is_significant"), [(18, False), (30, True)])
def test_a_small_op_on_a_cpu_drifts_between_processes(new_us, is_significant):
    def run(micros):
        stats = {"hlo_op": "add", "hlo_module": "jit_f"}
        ops = [spaces.event("add", n * 10**9, micros * 10**6, run_id=n, **stats) for n in range(6)]
        return spaces.profile(spaces.threads(ops))

    assert xf.diff(run(5), run(new_us))["is_significant"].to_list() == [is_significant]
