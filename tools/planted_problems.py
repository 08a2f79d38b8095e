"""Three real JAX training programs on a CPU, each healthy or with one problem planted in it.

python -m tools.planted_problems LOGDIR PROGRAM [PROBLEM ...]

Each capture is a run `<problem>-<on or off>` below LOGDIR, by its Python tracer. The command prints, as
JSON, the mean wall-clock seconds per step of each run.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np

STEPS = 16
PLANTED_SECONDS = 0.04
ALONE = ["healthy", "input_bound", "recompilation", "host_sync", "launch_bound", "recompute"]
ONLY_IF_ASKED = ["slow_op", "healthy_again"]
IN_A_PAIR = ["healthy_pair", "straggler"]


class Mlp:
    """Annotates its steps, and waits for the result of each."""

    rows, is_annotated, waits, has_two_programs = 768, True, True, False

    def weights(self, normal):
        return [normal(384, 384) for _ in range(4)]

    def batch(self, rows):
        return np.ones((rows, 384), np.float32)

    def loss(self, jax, weights, x, wrap):
        def layers(weights, x):
            for number, weight in enumerate(weights):
                with jax.named_scope(f"layer{number}"):
                    x = jax.nn.tanh(x @ weight)
            return x

        return (wrap(layers)(weights, x) ** 2).mean()


class Transformer:
    """Scans over its layers, has no annotations, and runs ahead of the device."""

    rows, is_annotated, waits, has_two_programs = 8, False, False, False

    def weights(self, normal):
        return {"qkv": normal(3, 128, 384), "up": normal(3, 128, 512), "down": normal(3, 512, 128)}

    def batch(self, rows):
        return np.ones((rows, 64, 128), np.float32)

    def loss(self, jax, weights, x, wrap):
        def block(x, weight):
            with jax.named_scope("attention"):
                query, key, value = jax.numpy.split(x @ weight["qkv"], 3, axis=-1)
                x += jax.nn.softmax(query @ key.swapaxes(1, 2)) @ value
            with jax.named_scope("mlp"):
                return x + jax.nn.relu(x @ weight["up"]) @ weight["down"], None

        return (jax.lax.scan(wrap(block), x, weights)[0] ** 2).mean()


class ConvNet:
    """Annotates its steps and its loader, and updates the weights in a second program."""

    rows, is_annotated, waits, has_two_programs = 16, True, False, True

    def weights(self, normal):
        return [normal(3, 3, 32, 32) for _ in range(3)]

    def batch(self, rows):
        return np.ones((rows, 24, 24, 32), np.float32)

    def loss(self, jax, weights, x, wrap):
        def layers(weights, x):
            for number, weight in enumerate(weights):
                with jax.named_scope(f"conv{number}"):
                    order = ("NHWC", "HWIO", "NHWC")
                    x = jax.nn.relu(
                        jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, order)
                    )
            return x

        return (wrap(layers)(weights, x) ** 2).mean()


PROGRAMS = {"mlp": Mlp(), "transformer": Transformer(), "convnet": ConvNet()}


def _loop(jax, program, problem, loader_seconds):
    """The first weights, and a function that takes one step."""
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh, random = Mesh(np.array(jax.devices()), ("data",)), np.random.default_rng(0)
    is_late = problem == "straggler" and jax.process_index() == 1

    def placed(array, *axes):
        if mesh.size == 1:
            return jax.device_put(array)
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__
        )

    def loss(weights, x):
        if problem == "slow_op":
            with jax.named_scope("slow"):
                x = x + 1e-6 * jax.numpy.sort(jax.numpy.sin(x.sum() * jax.numpy.arange(100_000.0)))[7]
        return program.loss(
            jax, weights, x, jax.checkpoint if problem == "recompute" else lambda layers: layers
        )

    def updated(weights, gradients):
        return jax.tree.map(lambda weight, gradient: weight - 1e-4 * gradient, weights, gradients)

    def train_step(weights, x):
        value, gradients = jax.value_and_grad(loss)(weights, x)
        return updated(weights, gradients), value

    gradients_of, update, whole = jax.jit(jax.value_and_grad(loss)), jax.jit(updated), jax.jit(train_step)

    def next_batch(step):
        with (
            jax.profiler.TraceAnnotation("read_images")
            if program.has_two_programs
            else contextlib.nullcontext()
        ):
            if problem == "input_bound":
                time.sleep(loader_seconds)
            more_rows = step // 4 if problem == "recompilation" else 0
            return placed(program.batch((program.rows + more_rows) * mesh.size), "data")

    def write_log(value):
        float(value)
        time.sleep(PLANTED_SECONDS)

    def track_averages(value):
        for _ in range(600):
            value = 0.9 * value + 0.1

    def collect_garbage():
        time.sleep(4 * PLANTED_SECONDS)  # more than a step of a pair, which would hide it

    def take_step(weights, step):
        x = next_batch(step)
        if is_late:
            collect_garbage()
        if program.has_two_programs:
            value, gradients = gradients_of(weights, x)
            weights = update(weights, gradients)
        else:
            weights, value = whole(weights, x)
        if program.waits:
            jax.block_until_ready(weights)
        if problem == "host_sync":
            write_log(value)
        if problem == "launch_bound":
            track_averages(value)
        return weights

    def normal(*shape):
        return placed((random.normal(size=shape) / (3 * shape[-2]) ** 0.5).astype(np.float32))

    return program.weights(normal), take_step


def no_annotation(name, **stats):
    return contextlib.nullcontext()


def _captured(jax, folder, program, problem, has_tracer, loader_seconds):
    weights, take_step = _loop(jax, program, problem, loader_seconds)
    for _ in range(3):
        weights = jax.block_until_ready(take_step(weights, 0))
    annotation = jax.profiler.StepTraceAnnotation if program.is_annotated else no_annotation
    settings = jax.profiler.ProfileOptions()
    settings.python_tracer_level = int(has_tracer)
    with jax.profiler.trace(folder, profiler_options=settings):
        start = time.perf_counter()
        for step in range(STEPS):
            with annotation("train", step_num=step):
                weights = take_step(weights, step)
        jax.block_until_ready(weights)
        return (time.perf_counter() - start) / STEPS


def _work(logdir, program, problems, loader_seconds, rank, port):
    import jax

    if port:
        address = f"127.0.0.1:{port}"
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    seconds = {}
    for problem in problems:
        for tracer in ("off", "on"):
            folder = f"{logdir}/{problem}-{tracer}/rank{rank}"
            seconds[f"{problem}-{tracer}"] = _captured(
                jax, folder, PROGRAMS[program], problem, tracer == "on", loader_seconds
            )
    print(json.dumps(seconds))


def _in_processes(logdir, program, problems, loader_seconds, count):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1] if count > 1 else 0
    job = [str(logdir), program, problems, loader_seconds]
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, "--work", json.dumps([*job, rank, port])],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""},
            stdout=subprocess.PIPE,
        )
        for rank in range(count)
    ]
    try:
        outputs = [each.communicate(timeout=600)[0] for each in processes]
        return json.loads(outputs[0].splitlines()[-1])
    finally:
        for each in processes:
            each.kill()


def capture(logdir, program, *problems, loader_seconds=PLANTED_SECONDS):
    """Capture in new processes. Gives the seconds per step of each run; read one with `as_run`."""
    seconds = {}
    for count, possible in ((1, ALONE + ONLY_IF_ASKED), (2, IN_A_PAIR)):
        if wanted := [each for each in possible if each in (problems or ALONE + IN_A_PAIR)]:
            seconds |= _in_processes(logdir, program, wanted, loader_seconds, count)
    return seconds


if __name__ == "__main__":
    if sys.argv[1] == "--work":
        _work(*json.loads(sys.argv[2]))
    else:
        print(json.dumps(capture(*sys.argv[1:])))
