"""Seeded, synthetic GPU and host profiles. No hardware ran them, and their numbers are invented."""

import numpy as np
import polars as pl

from tools.builder import Plane, metadata_plane, space
from tools.synthetic_tpu import MICROSECOND, START_TIME_NS

_SHAPE = "bf16[4096,4096]{1,0}"
_GEMM = '{"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}}}'
ALL_REDUCE_PS = 300 * MICROSECOND
HIDDEN_PS = 100 * MICROSECOND  # of each all-reduce, behind the last kernel


def _module(layers, gpus):
    """HLO text, and per op its name, kernel, framework op and microseconds."""
    bodies, lines, ops = [], [], []
    for layer in range(layers):
        path, source = (
            f"jit(train_step)/model/layer{layer}",
            f'source_file="model.py" source_line={20 + layer % 50}',
        )
        bodies.append(
            f"%fused.{layer} {{ p = {_SHAPE} parameter(0)\n ROOT m.{layer} = {_SHAPE} multiply(p, p) }}"
        )
        call = f'({_SHAPE}, s8[1024]{{0}}) custom-call(x, x), custom_call_target="__cublas$gemm", backend_config={_GEMM}'
        lines.append(
            f'%custom-call.{layer} = {call}, metadata={{op_name="{path}/dense/dot_general" {source}}}'
        )
        lines.append(
            f'%loop_fusion.{layer} = {_SHAPE} fusion(x), kind=kLoop, calls=%fused.{layer}, metadata={{op_name="{path}/gelu/mul" {source}}}'
        )
        ops.append(
            (
                f"custom-call.{layer}",
                "sm90_xmma_gemm_bf16bf16_bf16f32_tilesize128x128x64",
                f"{path}/dense",
                230,
            )
        )
        ops.append((f"loop_fusion.{layer}", f"loop_fusion_{layer}", f"{path}/gelu", 110))
    groups = ",".join(map(str, range(gpus)))
    lines.append(
        f'%all-reduce-start = {_SHAPE} all-reduce-start(x), replica_groups={{{{{groups}}}}}, to_apply=%add, metadata={{op_name="jit(train_step)/gradients/psum"}}'
    )
    lines.append(f"%all-reduce-done = {_SHAPE} all-reduce-done(%all-reduce-start)")
    ops.append(
        ("all-reduce-start", "ncclDevKernel_AllReduce_Sum_bf16_RING_LL", "jit(train_step)/gradients", 0)
    )
    add = "%add { a = bf16[] parameter(0)\n b = bf16[] parameter(1)\n ROOT s = bf16[] add(a, b) }"
    return "\n".join(
        ["HloModule jit_train_step", add, *bodies, f"ENTRY main {{ x = {_SHAPE} parameter(0)", *lines, "}"]
    ), ops


def gpu_profile(gpus=2, steps=8, layers=4, seed=0, step_markers=True):
    """Per step: a copy in, layers of GEMMs and fusions, and an all-reduce that is partly hidden."""
    random, (text, ops) = np.random.default_rng(seed), _module(layers, gpus)
    names, kernels, paths, microseconds = zip(*ops, strict=True)
    length = (sum(microseconds) * 1.05 + 5 * len(ops) + 700) * MICROSECOND
    origin = (np.arange(steps) * length).astype(np.int64)[:, None] + 100 * MICROSECOND
    host, planes = Plane("/host:CPU", 100), []
    calls = [
        (host.entry("train"), origin, int(length) - 20 * MICROSECOND, {"step_num": np.arange(steps), "_r": 1})
    ] * step_markers
    for gpu in range(gpus):
        capabilities = {
            "clock_rate": 1_755_000,
            "core_count": 132,
            "memory_bandwidth": 3_350 * 10**9,
            "compute_cap_major": 9,
            "compute_cap_minor": 0,
        }
        plane = Plane(
            f"/device:GPU:{gpu}", gpu, device_vendor="Nvidia", gpu_device_name="synthetic GPU", **capabilities
        )
        times = (
            np.array(microseconds) * MICROSECOND * (1 + 0.01 * random.standard_normal((steps, len(ops))))
        ).astype(np.int64)
        starts = origin + 150 * MICROSECOND + np.cumsum(times + 2 * MICROSECOND, axis=1) - times
        starts[:, -1], times[:, -1] = starts[:, -2] + times[:, -2] - HIDDEN_PS, ALL_REDUCE_PS
        every_id = (np.arange(times.size + steps).reshape(steps, -1) * gpus + gpu + 1).astype(np.uint64)
        copy_ids, ids = every_id[:, 0], every_id[:, 1:]
        entries = {kernel: plane.entry(kernel) for kernel in kernels}

        for stream, name, chosen in ((14, "Compute", slice(0, -1)), (15, "Collective", slice(-1, None))):
            details = [
                f"regs:{168 if 'gemm' in each else 32} static_shared:0 dynamic_shared:{49152 * ('gemm' in each)} grid:132,2,1 block:256,1,1 occ_pct:{25 if 'gemm' in each else 100}"
                for each in kernels[chosen]
            ]
            stats = {
                "correlation_id": ids[:, chosen],
                "context_id": pl.repeat("$$1", ids[:, chosen].size, eager=True),
                "kernel_details": plane.references(details),
                "tf_op": plane.references(["XlaModule:"]),
                "name": pl.Series(paths[chosen]).gather(np.tile(np.arange(len(details)), steps)),
                "hlo_op": plane.references(names[chosen]),
                "hlo_module": plane.references(["jit_train_step"]),
                "program_id": 7,
            }
            plane.line(
                f"Stream #{stream}({name})",
                stream,
                (
                    np.array([entries[each] for each in kernels[chosen]]),
                    starts[:, chosen],
                    times[:, chosen],
                    stats,
                ),
            )
        copy = {
            "correlation_id": copy_ids,
            "memcpy_details": plane.references(
                ["kind_src:pinned kind_dst:device size:4194304 dest:0 async:1"]
            ),
        }
        plane.line(
            "Stream #16(MemcpyH2D)",
            16,
            (plane.entry("MemcpyH2D"), origin + 40 * MICROSECOND, 90 * MICROSECOND, copy),
        )
        planes.append(plane)

        launches = origin + 20 * MICROSECOND + np.arange(len(ops)) * 4 * MICROSECOND
        link = {"_p": np.arange(steps) * gpus + gpu, "_pt": 5}
        calls.append(
            (
                host.entry("cuMemcpyHtoDAsync"),
                origin + (8 + gpu) * MICROSECOND,
                MICROSECOND // 2,
                {"correlation_id": copy_ids},
            )
        )
        calls.append(
            (
                host.entry("PjRtLoadedExecutable::Execute"),
                origin + (2 + gpu) * MICROSECOND,
                MICROSECOND // 2,
                link,
            )
        )
        execute = {"module_name": host.references(["jit_train_step"]), "_c": link["_p"], "_ct": 5}
        host.line(
            f"py_xla_execute/{gpu}",
            10 + gpu,
            (
                host.entry("GpuExecutable::ExecuteThunks"),
                origin + 15 * MICROSECOND,
                (4 * len(ops) + 10) * MICROSECOND,
                execute,
            ),
            (
                host.entry("cuLaunchKernel"),
                launches,
                3 * MICROSECOND,
                {"correlation_id": ids, "device_id": np.uint64(gpu)},
            ),
        )
    host.line("python", 1, *calls)
    return space([*planes, metadata_plane("jit_train_step", 7, text), host], "host0", START_TIME_NS)


def python_stacks_profile(threads=4, events=1000, depth=60, seed=0):
    """Threads of Python calls that rise and fall at random, with a framework op at some leaves."""
    random, plane = np.random.default_rng(seed), Plane("/host:CPU")
    frames = np.array([plane.entry(f"$module{n % 97}.py:{n} function_{n}") for n in range(3000)])
    ops = np.array([plane.entry(f"model/layer{n}/MatMul:MatMul", "MatMul") for n in range(200)])
    for thread in range(threads):
        # A walk that is folded into 0..depth: each rise is a call, and the next fall from its level returns.
        walk = np.cumsum(np.repeat(random.choice([-1, 1], events // 2), 4)) % (2 * depth)
        levels = np.concatenate([[0], np.minimum(walk, 2 * depth - walk)])
        levels = np.concatenate([levels, np.arange(levels[-1] - 1, -1, -1)])
        times, moves = np.cumsum(random.integers(100, 3000, len(levels) - 1)) * 1000, np.diff(levels)
        calls, returns = np.flatnonzero(moves > 0), np.flatnonzero(moves < 0)
        calls, returns = (
            calls[np.argsort(levels[calls + 1], kind="stable")],
            returns[np.argsort(levels[returns], kind="stable")],
        )
        ids = np.where(
            returns == calls + 1, random.choice(ops, len(calls)), random.choice(frames, len(calls))
        )
        plane.line(f"python/{thread}", thread, (ids, times[calls], times[returns] - times[calls], {}))
    return space([plane], "host0", START_TIME_NS)
