"""A program is known by what it is."""

import subprocess
import sys

import polars as pl
import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import event, gpu, h100, lookup, programs, rows, space
from tools.builder import hlo_proto
from xprof_frames.core import shard
from xprof_frames.proto.hlo_pb2 import BufferAssignmentProto, HloProto

CACHED_JOB = """
import sys, jax, numpy as np
jax.config.update("jax_compilation_cache_dir", sys.argv[1] + "/cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", 0)
def small(x): return x @ x
def large(x): return x @ x
functions = [small, large] if sys.argv[3] == "named" else [lambda x: x @ x] * 2
calls = list(zip(map(jax.jit, functions), (np.ones((n, n), "f4") for n in (64, 1024))))
calls = calls[::-1] if sys.argv[2] == "again" else calls
for function, x in calls: function(x).block_until_ready()
with jax.profiler.trace(f"{sys.argv[1]}/{sys.argv[2]}"):
    for function, x in calls * 3: function(x).block_until_ready()
"""


def negating(size):
    return f"HloModule m\n ENTRY e {{ ROOT neg = f32[{size}] negate(f32[{size}] parameter(0)) }}"


def host(name, sizes):
    kernels = [event("k", 10 * number, 5, hlo_op="neg", program_id=number) for number in sizes]
    return space(
        gpu(kernels), programs({number: negating(size) for number, size in sizes.items()}), hostnames=[name]
    )


def test_each_collective_of_a_real_job_is_listed_once_with_the_users_axis():
    found = xf.read(h100("nccl_fsdp_tensor_late"))
    assert found.events.drop_nulls("program_id").select(pl.col("program_id").n_unique()).collect().item() > 1
    listed = found.collectives()
    assert (listed["name"].is_unique().all(), set(listed["occurrences"])) == (True, {4 * 8})
    assert set(rows(listed, "group_shape", "mesh_axis")) == {("2x2", "model"), ("2x2 stride 2", "data")}
    assert found.op_metrics()["name"].is_unique().all()


@pytest.mark.parametrize("shard_size", [shard.SHARD_SIZE, 2])
def test_hosts_agree_on_a_program_whatever_its_ids(shard_size, monkeypatch, tmp_path):
    monkeypatch.setattr(shard, "SHARD_SIZE", shard_size)
    hosts = [host("a", {1: 4, 2: 8}), host("b", {1: 16, 2: 4, 3: 8})]
    xf.convert(hosts, tmp_path, as_run="job")
    for found in (xf.read(hosts, as_run="job"), xf.scan(tmp_path)):
        metrics = found.op_metrics()
        assert sorted(rows(metrics, "flops", "occurrences")) == [(8, 2), (16, 1), (16, 2)]
        sizes = lookup(found.hlo.filter(name="neg"), "program_id", "flops")
        assert sizes == lookup(
            metrics.with_columns(pl.col("flops") / pl.col("occurrences")), "program_id", "flops"
        )
        assert {each.hlo_module_id for each in found.op_metrics_db(complete=False).metrics_db} == {0, 1, 2, 3}


@spaces.needs_new_jax
@pytest.mark.slow
@pytest.mark.parametrize("functions", ["named", "lambdas"])
def test_programs_from_the_persistent_cache_keep_their_own_costs(functions, tmp_path):
    for run in ("first", "again"):
        subprocess.run([sys.executable, "-c", CACHED_JOB, tmp_path, run, functions], check=True)
        products = xf.read(tmp_path / run).op_metrics("program_id").sort("self_time_ps")
        assert products["flops"].to_list() == [3 * 2 * 64**3, 3 * 2 * 1024**3]


@pytest.mark.parametrize(
    ("times_us", "flops"),
    [((10, 5000), [4, 4096]), ((5000, 10), [4096, 4]), ((10, 12), [None, None])],
    ids=["slower is larger", "the other way round", "cannot be told"],
)
def test_an_id_from_another_process_is_not_trusted(times_us, flops):
    def with_buffers(size):
        proto = HloProto.FromString(hlo_proto(negating(size)))
        proto.buffer_assignment = BufferAssignmentProto(
            buffer_allocations=[{"size": 4 * size, "maybe_live_out": True}]
        ).SerializeToString()
        return proto.SerializeToString()

    ran = [
        event("neg", 10**10 * n, time * 10**6, hlo_op="neg", hlo_module="m", program_id=number)
        for n, (number, time) in enumerate(zip((0, 3), times_us, strict=True))
    ]
    found = spaces.profile(spaces.threads(ran), programs({1: with_buffers(4096), 3: with_buffers(4)}))
    assert found.ops.collect()["flops"].to_list() == flops
