"""Live JAX captures on the CPU. CI runs this file on the newest JAX too, so it imports no XProf."""

import jax
import polars as pl
import pytest

import xprof_frames as xf
from tools import jax_programs


def captured(function, arguments, logdir):
    jax_programs.capture(function, arguments, logdir)
    return xf.read(logdir)


@pytest.mark.parametrize("name", jax_programs.PROGRAMS)
def test_flops_are_within_one_percent_of_jaxs(name, tmp_path):
    function, arguments = jax_programs.PROGRAMS[name]()
    found = captured(function, arguments, tmp_path)
    ops = found.op_metrics()
    assert ops["flops"].sum() / 12 == pytest.approx(
        function.lower(*arguments).compile().cost_analysis()["flops"], rel=0.01
    )
    assert ops["category"].count() == ops.height
    # XLA drops the metadata of a convolution that it rewrites.
    heavy = ops.filter(
        pl.col("flops") > 0.1 * pl.col("flops").max(),
        pl.col("provenance").is_not_null() | (name != "convolution"),
    )
    assert heavy["scope"].str.contains("block|features|attention").all()
    assert heavy["source_file"].str.ends_with("jax_programs.py").all()
    assert heavy["source_line"].count() == heavy["scope"].count() == heavy.height > 0
    assert found.steps()["step"].to_list() == list(range(12))


def test_a_loop_counts_its_body_once(tmp_path):
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 5, lambda _, y: y @ y, x))
    ops = captured(function, [jax.numpy.eye(256)], tmp_path).op_metrics()
    assert ops["flops"].sum() == pytest.approx(12 * 5 * 2 * 256**3, rel=0.01)


def test_a_wider_layer_comes_first_in_the_diff(tmp_path):
    base, new = (captured(*jax_programs.mlp(width), tmp_path / str(width)) for width in (256, 2048))
    assert "block2" in xf.diff(base, new, "scope")["name"][0]
    first = xf.diff(base, new).row(0, named=True)
    assert ("block2" in first["scope"], first["status"]) == (True, "matched")


def test_capture_keeps_its_logdir_and_reads_only_its_own_run(tmp_path):
    xf.example().write_xspace(tmp_path)
    function, arguments = jax_programs.attention()
    with xf.capture(tmp_path) as found:
        for _ in range(3):
            function(*arguments).block_until_ready()
    assert found.calls("attend", kind="module")["count"].to_list() == [3]
    assert (found.runs.height, xf.read(tmp_path).runs.height) == (1, 2)


def test_a_loop_that_runs_ahead_has_all_its_steps(tmp_path):
    square, x = jax.jit(lambda x: x @ x), jax.numpy.eye(700)
    square(x).block_until_ready()
    for _ in range(2):
        with xf.capture(tmp_path) as found:
            for step in range(6):
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    x = square(x)
            x.block_until_ready()
        assert found.steps()["step"].to_list() == list(range(6))
    assert xf.read(tmp_path).runs.height == 2


def test_a_step_of_several_calls_that_runs_ahead_stays_one_step(tmp_path):
    @jax.jit
    def gradient(weights):
        return jax.numpy.tanh(weights @ weights)

    @jax.jit
    def update(weights, change):
        return weights - 1e-3 * change

    weights = jax.numpy.eye(600)
    update(weights, gradient(weights)).block_until_ready()
    with xf.capture(tmp_path) as found:
        for step in range(5):
            with jax.profiler.StepTraceAnnotation("train", step_num=100 + step):
                weights = update(weights, gradient(gradient(gradient(weights))))
        weights.block_until_ready()
    runs = found.module_runs.collect()
    assert runs["step"].sort().to_list() == [100 + step for step in range(5) for _ in range(4)]
    assert found.steps()["step"].to_list() == list(range(100, 105))
