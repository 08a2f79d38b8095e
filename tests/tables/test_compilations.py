import json
import subprocess
import sys

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import ROOT, event, needs_new_jax, op, profile, programs, real, rows, space, threads, tpu
from xprof_frames.hlo import programs as carried

MS = 10**9


def at(name, start, end, **stats):
    return event(name, start * MS, (end - start) * MS, **stats)


def call(function, start, end):
    return [at(f"PjitFunction({function})", start, end)] * 2


def ran(function, start, end):
    return [*call(function, start, end), at("ExecuteReplicated.__call__", end - 1, end)]


def compiled(function, start, name="backend_compile_and_load"):
    """It traces for 2 ms, lowers for 3, compiles for 10 and launches for 1."""
    lowering = at("lower_sharding_computation", start + 2, start + 5)
    return [*ran(function, start, start + 16), lowering, at(name, start + 5, start + 15)]


def compilations(*lines):
    return profile(threads(*lines)).compilations()


def in_ms(found, *others):
    return rows(found, "function", pl.col("duration_ps", "total_ps") // MS, *others)


@pytest.mark.parametrize("name", ["backend_compile_and_load", "backend_compile"])
def test_the_stall_runs_from_the_call_to_the_end_of_compiling(name):
    found = compilations(compiled("f", 0, name), [at("PjRtCpuClient::Compile", 6, 14)])
    assert in_ms(found, "is_recompile", "outcome") == [("f", 10, 15, False, "compiled")]


def test_a_compilation_while_tracing_counts_once():
    outer = [*ran("outer", 0, 50), at("backend_compile", 30, 40)]
    assert in_ms(compilations(outer + compiled("inner", 5))) == [("inner", 10, 15), ("outer", 10, 25)]


def test_running_makes_a_recompile_and_being_traced_does_not():
    earlier = [*ran("f", 0, 2), *call("g", 3, 4)]
    found = compilations(earlier + compiled("f", 10) + compiled("g", 30) + compiled("g", 50))
    assert rows(found, "function", "is_recompile") == [("f", True), ("g", False), ("g", True)]


@pytest.mark.parametrize("name", ["<lambda>", "broadcast_in_dim"])
def test_a_shared_name_proves_no_recompile(name):
    assert compilations(compiled(name, 0) + compiled(name, 20))["is_recompile"].to_list() == [False, None]


def test_a_builtin_that_compiles_in_each_step_recompiles():
    steps = [at("train", 20 * n, 20 * n + 19, step_num=n, _r=1) for n in (0, 1)]
    found = compilations(steps + compiled("add", 1) + compiled("add", 21))
    assert rows(found, "step", "is_builtin", "is_recompile") == [(0, True, False), (1, True, True)]


def test_ahead_of_time_the_pause_after_lowering_is_left_out():
    events = [at("lower_sharding_computation", 0, 3), at("backend_compile", 50, 60), *ran("jit(f)", 70, 72)]
    assert in_ms(compilations(events)) == [("f", 10, 13)]


def test_a_pause_after_lowering_is_a_probable_cache_hit():
    hit = [*ran("f", 0, 8), at("lower_sharding_computation", 2, 5)]
    no_pause = [*ran("g", 10, 16), at("lower_sharding_computation", 12, 15)]
    assert in_ms(compilations(hit + no_pause), "outcome") == [("f", 2, 7, "probable_cache_hit")]


def test_tensorflow_and_pytorch():
    tensorflow = [
        at("step", 0, 1, tf_function_call="notTraced-xla"),
        at("step", 10, 30, tf_function_call="traced-xla"),
        at("__inference_step_31", 13, 29),
        event(
            "CpuCompiler::RunBackend", 15 * MS, 10 * MS, name="a_inference_step_31__XlaMustCompile_true_.9"
        ),
    ]
    pytorch = [at("PjRtComputationClient::Compile", 40, 50), at("TfrtTpuCompiler::Compile", 41, 49)]
    assert in_ms(compilations(tensorflow + pytorch), "is_recompile") == [
        ("step", 12, 15, True),
        (None, 10, 10, None),
    ]


def _two_shapes(*events):
    text = 'HloModule jit_f\nENTRY e {{ ROOT p = f32[{},64] parameter(0), metadata={{op_name="x"}} }}'
    hashes = [2**40 + 1, 2**40]
    metadata = programs({number: text.format(8 + n) for n, number in enumerate(hashes)})
    for entry in metadata.event_metadata.values():
        entry.name = f"jit_f({entry.id})"
    modules = [at(f"jit_f({number})", 16 + 20 * n, 17 + 20 * n) for n, number in enumerate(hashes)]
    return profile(threads(events), tpu(op("a", 16 * MS, MS), lines={"XLA Modules": modules}), metadata)


def test_the_changed_arguments_come_from_both_programs():
    found = _two_shapes(*compiled("f", 20)).compilations()
    assert rows(found, "is_recompile", "program_id", "changed_arguments") == [
        (True, 2**40, "x: f32[8,64] → f32[9,64]")
    ]


def test_no_program_is_parsed_without_a_recompile(monkeypatch):
    found = _two_shapes(*compiled("f", 0))
    monkeypatch.delattr(carried, "model")
    assert rows(found.compilations(), "program_id") == [(2**40 + 1,)]


def test_a_filter_keeps_the_history():
    found = profile(threads(compiled("f", 0) + compiled("f", 20))).filter(pl.col("start_ps") >= 20 * MS)
    assert in_ms(found.compilations(), "is_recompile") == [("f", 10, 15, True)]


def test_each_host_has_its_own_history():
    found = xf.read([space(threads(compiled("f", 0)), hostnames=[name]) for name in "ab"], as_run="job")
    assert in_ms(found.compilations(), "host", "is_recompile") == [
        ("f", 10, 15, name, False) for name in "ab"
    ]


def test_a_real_tpu_profile():
    found = xf.read(real("tpu_v6e_4chips"))
    names = ["convert_element_type", "broadcast_in_dim", "_psum", "f"]
    ids = dict(rows(found.module_runs, "module", "program_id"))
    assert rows(found.compilations(), "function", "program_id", "is_recompile") == [
        (name, ids[f"jit_{name}"], False) for name in names
    ]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    pytest.importorskip("jax")
    folder = tmp_path_factory.mktemp("compiling")
    printed = subprocess.check_output([sys.executable, ROOT / "tools" / "compiling_job.py", folder])
    return folder, json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize(("python_tracer", "hit"), [(0, "probable_cache_hit"), (1, "cache_hit")])
@needs_new_jax
def test_live_compilations_are_those_of_jax_monitoring(live, python_tracer, hit):
    folder, reported = live
    found = xf.read(folder / str(python_tracer)).compilations()
    names, seconds = zip(*reported[python_tracer], strict=True)
    assert [f"jit({name})" for name in found["function"]] == list(names)
    spans = found.with_columns(reported=pl.Series(seconds) * 1e12).filter(outcome="compiled")
    assert 0.5 < spans["duration_ps"].sum() / spans["reported"].sum() <= 1
    assert rows(found.filter("is_recompile"), "function", "changed_arguments") == [
        ("train", "x: f32[7,64] → f32[8,64]"),
        ("train", "x: f32[8,64] → f32[9,64]"),
        ("<lambda>", "y: f32[4] → f32[5]"),
    ]
    assert not found["is_recompile"].has_nulls()
    assert found["step"][:2].to_list() == [1, 3]
    assert rows(found.tail(1), "function", "outcome") == [("cached", hit)]
