"""A seeded, synthetic TPU training profile. No hardware ran it, and its numbers are invented.

Each step looks up embeddings on a SparseCore, runs transformer layers in a loop with an inner
loop and a hidden all-gather, copies to the host in the background, and ends with an exposed
all-reduce and an optimizer update.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tools.builder import Plane, Unsigned, metadata_plane, space
from xprof_frames.proto.op_metrics_pb2 import MemoryAccessBreakdown

MICROSECOND = 10**6
START_TIME_NS = 1_760_000_000 * 10**9
SHAPE = "bf16[4096,4096]{1,0:T(8,128)}"
TENSOR_BYTES = 2 * 4096 * 4096
MATMUL_FLOPS = 2 * 4096**3
LAUNCH_DELAY_PS = 4 * MICROSECOND
SPARSE_OPS = {"gather_fusion": 110 * MICROSECOND, "reduce_fusion": 45 * MICROSECOND}
TRANSFER_PS = {"all-gather": 160 * MICROSECOND, "all-reduce": 420 * MICROSECOND}
_LAYER = [  # scope and op, whether it is a matmul, microseconds
    ("norm/mul", False, 48),
    ("attention/qkv/dot_general", True, 190),
    ("attention/softmax/exp", False, 62),
    ("attention/out/dot_general", True, 175),
    ("mlp/up/dot_general", True, 215),
    ("mlp/gelu/tanh", False, 52),
    ("mlp/down/dot_general", True, 205),
]


@dataclass
class Op:
    name: str
    category: str
    path: str
    text: str
    time_ps: int = 0
    flops: int = 0
    bytes_accessed: int = 0
    body: list = field(default_factory=list)  # of a loop
    trips: int = 0


@dataclass
class Job:
    hosts: int = 1
    chips: int = 4  # per host
    steps: int = 8
    layers: int = 2
    trips: int = 2  # of the outer loop
    seed: int = 0
    noise: float = 0.01
    first_number: int = 1  # of fusion.N; a recompile changes it
    program_id: int = 1001
    step_markers: bool = True
    stack_frames: int = 2
    slow: dict = field(default_factory=dict)  # part of an op's path -> factor
    late_chip: dict = field(
        default_factory=dict
    )  # chip of the whole job -> picoseconds lost before the all-reduce
    clock_ahead: dict = field(default_factory=dict)  # host -> picoseconds

    def profiles(self):
        """The bytes of each host's XSpace."""
        program = _Program(self)
        schedule = _Schedule(self, program)
        return [_host(self, program, schedule, host) for host in range(self.hosts)]


class _Program:
    def __init__(self, job):
        self.job, self.numbers, self.computations = job, itertools.count(job.first_number), []
        everyone = "{{" + ",".join(map(str, range(job.hosts * job.chips))) + "}}"
        pair, part = f"({SHAPE}, {SHAPE})", f"bf16[{4096 // (job.hosts * job.chips)},4096]{{1,0}}"
        gather = (
            f"({part}, {SHAPE}) all-gather-start({part} %shard), replica_groups={everyone}, dimensions={{0}}"
        )
        layers = [
            self.fusion(f"model/layer{n}/{path}", *rest) for n in range(job.layers) for path, *rest in _LAYER
        ]
        self.launch = self.op(
            "call-start",
            "async-start",
            "embedding/gather",
            f'{pair} custom-call({SHAPE} %x), custom_call_target="start"',
            2,
        )
        self.wait = self.op(
            "call-done",
            "async-done",
            "embedding/gather",
            f'{SHAPE} custom-call({pair} %{self.launch.name}), custom_call_target="done"',
            1,
        )
        start = self.op("all-gather-start", "all-gather-start", "model/weights/all_gather", gather, 3)
        done = self.op(
            "all-gather-done",
            "all-gather-done",
            "model/weights/all_gather",
            f"{SHAPE} all-gather-done(({part}, {SHAPE}) %{start.name})",
            1,
        )
        inner = self.loop("model/router/while", [self.fusion("model/router/while/body/add", False, 45)], 3)
        copy = self.op(
            "copy-start",
            "copy-start",
            "checkpoint/device_put",
            f"({SHAPE}, {SHAPE}, u32[]) copy-start({SHAPE} %x)",
            1,
        )
        self.ops = [
            self.launch,
            self.fusion("inputs/convert_element_type", False, 70),
            self.wait,
            self.loop("model/while", [start, *layers, done, inner], job.trips),
            copy,
            self.op(
                "custom-call",
                "custom-call",
                "loss/pallas_call",
                f'{SHAPE} custom-call({SHAPE} %x), custom_call_target="tpu_custom_call"',
                130,
                2 * 10**10,
                2 * TENSOR_BYTES,
            ),
            self.op(
                "copy-done",
                "copy-done",
                "checkpoint/device_put",
                f"{SHAPE} copy-done(({SHAPE}, {SHAPE}, u32[]) %{copy.name})",
                25,
                0,
                TENSOR_BYTES,
            ),
            self.op(
                "all-reduce",
                "all-reduce",
                "gradients/psum",
                f"{SHAPE} all-reduce({SHAPE} %x), replica_groups={everyone}, to_apply=%add",
                0,
                TENSOR_BYTES // 2,
                2 * TENSOR_BYTES,
            ),
            self.fusion("optimizer/adam/mul", False, 140),
        ]
        self.part = part
        add = "%add { a = bf16[] parameter(0)\n b = bf16[] parameter(1)\n ROOT s = bf16[] add(a, b) }"
        test = f"%test {{ x = {SHAPE} parameter(0)\n ROOT t = pred[] constant(true) }}"
        self.text = "\n".join(
            [
                "HloModule jit_train_step",
                add,
                test,
                *self.computations,
                "ENTRY " + self.computation("main", self.ops),
            ]
        )

    def op(self, kind, category, path, text, microseconds, flops=0, bytes_accessed=0):
        factor = next((factor for part, factor in self.job.slow.items() if part in path), 1)
        name, time_ps = f"{kind}.{next(self.numbers)}", int(microseconds * MICROSECOND * factor)
        return Op(
            name, category, f"jit(train_step)/{path}", f"%{name} = {text}", time_ps, flops, bytes_accessed
        )

    def fusion(self, path, is_matmul, microseconds):
        body = f"fused_computation.{len(self.computations)}"
        work = (
            "dot(p, p), lhs_contracting_dims={1}, rhs_contracting_dims={0}" if is_matmul else "multiply(p, p)"
        )
        self.computations.append(
            f"%{body} {{ p = {SHAPE} parameter(0)\n ROOT work.{len(self.computations)} = {SHAPE} {work} }}"
        )
        text = f"{SHAPE} fusion({SHAPE} %x), kind={'kOutput' if is_matmul else 'kLoop'}, calls=%{body}"
        costs = (MATMUL_FLOPS, 3 * TENSOR_BYTES) if is_matmul else (TENSOR_BYTES // 2, 2 * TENSOR_BYTES)
        return self.op(
            "fusion", "convolution fusion" if is_matmul else "loop fusion", path, text, microseconds, *costs
        )

    def loop(self, path, body, trips):
        name = f"body.{len(self.computations)}"
        self.computations.append(self.computation(name, body))
        op = self.op("while", "while", path, f"{SHAPE} while({SHAPE} %x), condition=%test, body=%{name}", 2)
        op.body, op.trips = body, trips
        return op

    def computation(self, name, ops):
        rows = 4096 // (self.job.hosts * self.job.chips)
        shard = f"%shard = bf16[{rows},4096]{{1,0}} slice(%x), slice={{[0:{rows}], [0:4096]}}"
        lines = [f'{op.text}, metadata={{op_name="{op.path}"}}' for op in ops]
        return f"%{name} {{\n%x = {SHAPE} parameter(0)\n{shard}\n" + "\n".join(lines) + "\n}"


class _Schedule:
    """Every op's start and end, as arrays over chips and steps."""

    def __init__(self, job, program):
        self.job, self.random = job, np.random.default_rng(job.seed)
        self.now = np.zeros((job.hosts * job.chips, job.steps), np.int64)
        self.warm_up = np.append(1.3, np.ones(job.steps - 1))
        self.ran, self.transfers, self.started = [], [], {}
        self.run(program.ops)
        lengths = self.now.max(axis=0) + 30 * MICROSECOND
        host_work = self.random.integers(150, 220, job.steps) * MICROSECOND
        self.lengths, self.ends, self.waits = lengths, self.now, host_work
        self.starts = np.cumsum(lengths + host_work) - lengths + 1000 * MICROSECOND

    def noisy(self, time_ps):
        return (
            time_ps * self.warm_up * (1 + self.job.noise * self.random.standard_normal(self.now.shape))
        ).astype(np.int64)

    def run(self, ops):
        for op in ops:
            start = self.now + 20_000
            self.now = start + self.noisy(op.time_ps)
            for _ in range(op.trips):
                self.run(op.body)
            kind = op.category.removesuffix("-start").removesuffix("-done")
            if op.category.endswith("-start"):
                self.started[kind] = op, start
            if op.category == "async-start":
                self.sparse_start = start + LAUNCH_DELAY_PS
                self.sparse_times = [self.noisy(time_ps) for time_ps in SPARSE_OPS.values()]
                self.sparse_end = self.sparse_start + sum(self.sparse_times) + 2 * MICROSECOND
            elif op.category == "async-done":
                self.now = np.maximum(self.now, self.sparse_end)
            elif op.category == "all-gather-done":
                self.now = np.maximum(self.now, self.started[kind][1].max(axis=0) + TRANSFER_PS[kind])
            elif op.category == "all-reduce":
                start = start + np.array([[self.job.late_chip.get(chip, 0)] for chip in range(len(start))])
                self.now = np.broadcast_to(start.max(axis=0) + TRANSFER_PS[kind], start.shape)
            if op.category in ("all-gather-done", "copy-done"):
                self.transfers.append((*self.started[kind], self.now))
            self.ran.append((op, start, self.now))


def _op_entry(plane, job, op, symbol, display_name=None):
    breakdown = MemoryAccessBreakdown()
    for operation in (1, 2) if op.bytes_accessed else ():
        breakdown.memory_accessed.add(
            operation_type=operation, memory_space=1, bytes_accessed=op.bytes_accessed // 2
        )
    source = f"model.py:{10 + sum(op.path.encode()) % 200}"
    return plane.entry(
        op.text,
        display_name or op.name,
        hlo_category=op.category,
        program_id=Unsigned(job.program_id),
        symbol_id=Unsigned(symbol),
        flops=op.flops,
        model_flops=op.flops,
        bytes_accessed=op.bytes_accessed,
        memory_access_breakdown=breakdown.SerializeToString(),
        source=source,
        source_stack=f"{source}:8\n"
        + "".join(f"train.py:{40 + 7 * n}:4\n" for n in range(job.stack_frames - 1)),
        shape_with_layout=SHAPE,
        tf_op=f"{op.path}:",
    )


def _timed(ids, starts, ends, **stats):
    ids, starts, ends = np.broadcast_arrays(ids, starts, ends)
    device = {
        "device_offset_ps": starts.astype(np.uint64),
        "device_duration_ps": (ends - starts).astype(np.uint64),
    }
    return ids, starts, ends - starts, device | stats


def _host(job, program, schedule, host):
    origin = schedule.starts + job.clock_ahead.get(host, 0)
    steps, planes, enqueues = np.arange(job.steps), [], []
    symbols = {op.name: (op, symbol) for symbol, (op, _, _) in enumerate(schedule.ran, 1)}
    module = f"jit_train_step({job.program_id})"
    for local in range(job.chips):
        chip, details = host * job.chips + local, bytes([0x20, local])
        peaks = {"peak_teraflops_per_second": 918.0, "peak_hbm_bw_gigabytes_per_second": 1640.0}
        plane = Plane(
            f"/device:TPU:{local}", local, core_details=details, device_type_string="synthetic TPU", **peaks
        )
        ids = {name: _op_entry(plane, job, op, symbol) for name, (op, symbol) in symbols.items()}
        context = {"_ct": 12, "_c": steps * 100 + local}
        enqueues.append({"_pt": 12, "_p": context["_c"], "run_id": steps + 1, "device_ordinal": local})
        if job.step_markers:
            names = np.array([plane.entry(str(step)) for step in steps])
            plane.line("Steps", 1, _timed(names, origin, origin + schedule.lengths, group_id=steps))
        run = {"run_id": (steps + 1).astype(np.uint64), **context}
        plane.line("XLA Modules", 2, (plane.entry(module), origin, schedule.ends[chip] + 20_000, run))

        groups = defaultdict(list)
        for op, starts, ends in schedule.ran:
            groups[op is program.launch].append(
                (np.full(job.steps, ids[op.name]), origin + starts[chip], origin + ends[chip])
            )
        key = {
            "offload_core_id": np.uint64(0),
            "tc_offload_start_id": 7000 + chip,
            "offload_execution_index": steps,
        }
        plain, launches = (map(np.array, zip(*groups[is_launch], strict=True)) for is_launch in (False, True))
        plane.line("XLA Ops", 3, _timed(*plain), _timed(*launches, **key))
        names = {op.name: op for op, _, _ in schedule.transfers}
        async_ids = {
            name: _op_entry(plane, job, *symbols[name], "async-" + op.category[:-6])
            for name, op in names.items()
        }
        plane.line(
            "Async XLA Ops",
            4,
            *(
                (async_ids[op.name], origin + starts[chip], (ends - starts)[chip], {})
                for op, starts, ends in schedule.transfers
            ),
        )

        sparse = Plane(f"/device:TPU:{local} SparseCore 0", 100 + local, core_details=details)
        key["tc_offload_start_id"] = np.uint64(7000 + chip)
        start = origin + schedule.sparse_start[chip]
        sparse.line(
            "Sparse Core Modules",
            65,
            _timed(sparse.entry(module), start, origin + schedule.sparse_end[chip], **key),
        )
        work = []
        for symbol, (name, times) in enumerate(zip(SPARSE_OPS, schedule.sparse_times, strict=True), 10**6):
            op = Op(
                name,
                "sparse fusion",
                "jit(train_step)/embedding/gather",
                f"%{name} = {SHAPE} fusion()",
                0,
                10**7,
                TENSOR_BYTES,
            )
            work.append(
                _timed(_op_entry(sparse, job, op, symbol), start + 10**6, start + 10**6 + times[chip])
            )
            start = start + times[chip]
        sparse.line("Sparse Core Ops", 66, *work)
        planes += [plane, sparse]
    threads = _threads(job, origin, schedule.lengths, schedule.waits, enqueues)
    return space(
        [*planes, metadata_plane("jit_train_step", job.program_id, program.text), threads],
        f"host{host}",
        START_TIME_NS,
    )


def _threads(job, origin, lengths, waits, enqueues):
    plane, steps, us = Plane("/host:CPU", 200), np.arange(job.steps), MICROSECOND
    marker = [
        (
            plane.entry("train"),
            origin - waits + 4 * us,
            lengths + waits - 2 * us,
            {"step_num": steps, "_r": 1},
        )
    ]
    enqueue = plane.entry("DoEnqueueProgram")
    allocator = {"allocator_name": plane.references(["HBM"]), "bytes_reserved": 0}
    used = 6 * 2**30 + steps * 2**24
    plane.line(
        "python",
        1,
        *marker * job.step_markers,
        (plane.entry("Iterator::Prefetch"), origin - waits + 6 * us, waits - 49 * us, {}),
        (plane.entry("PjitFunction(train_step)"), origin - 40 * us, 36 * us, {}),
        *(
            (enqueue, origin - (30 - 20 * n // job.chips) * us, us // 2, stats)
            for n, stats in enumerate(enqueues)
        ),
        (
            plane.entry("MemoryAllocation"),
            origin - 35 * us,
            0,
            {
                **allocator,
                "bytes_allocated": used + 2**30,
                "bytes_available": 31 * 2**30 - used,
                "allocation_bytes": 2**30,
            },
        ),
        (
            plane.entry("MemoryDeallocation"),
            origin + lengths,
            0,
            {
                **allocator,
                "bytes_allocated": used,
                "bytes_available": 32 * 2**30 - used,
                "allocation_bytes": 2**30,
            },
        ),
    )
    return plane
