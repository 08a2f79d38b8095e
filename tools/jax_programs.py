"""Small JAX programs to capture.

python -m tools.jax_programs mlp LOGDIR [--width 512] [--riegeli-seconds 9]
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np


def _random(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape) / np.sqrt(shape[0]), jnp.float32)


def mlp(width=256):
    """A training step. `width` is that of the scope `block2` alone."""

    def loss(blocks, x):
        for number, (up, down) in enumerate(blocks, 1):
            with jax.named_scope(f"block{number}"):
                x = jax.nn.relu(x @ up) @ down
        return jnp.mean(x**2)

    def train_step(blocks, x):
        gradients = jax.grad(loss)(blocks, x)
        with jax.named_scope("update"):
            return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, blocks, gradients)

    blocks = [(_random(256, size), _random(size, 256)) for size in (256, width, 256)]
    return jax.jit(train_step), (blocks, _random(256, 256))


def convolution(width=32):
    def convolve(image, first, second):
        with jax.named_scope("features"):
            hidden = jax.nn.relu(jax.lax.conv(image, first, (1, 1), "SAME"))
            return jax.lax.conv(hidden, second, (2, 2), "VALID")

    return jax.jit(convolve), (_random(4, 8, 32, 32), _random(width, 8, 3, 3), _random(16, width, 3, 3))


def attention(width=64):
    def attend(query, key, value):
        with jax.named_scope("attention"):
            weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", query, key) / np.sqrt(width))
            return jnp.einsum("bhqk,bhkd->bhqd", weights, value)

    return jax.jit(attend), (_random(2, 4, 128, width),) * 3


PROGRAMS = {program.__name__: program for program in (mlp, convolution, attention)}


def capture(function, arguments, logdir, steps=12, riegeli_seconds=0):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    if riegeli_seconds:
        options.advanced_configuration = {"enable_continuous_profiling": True}
    for _ in range(3):
        jax.block_until_ready(function(*arguments))
    with jax.profiler.trace(str(logdir), profiler_options=options):
        for step in range(steps):
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                jax.block_until_ready(function(*arguments))
            time.sleep(riegeli_seconds / steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("logdir")
    parser.add_argument("--width", type=int)
    parser.add_argument("--riegeli-seconds", type=float, default=0, help="needs JAX 0.11.1 or later")
    options = parser.parse_args()
    function, arguments = PROGRAMS[options.program](*filter(None, [options.width]))
    capture(function, arguments, options.logdir, riegeli_seconds=options.riegeli_seconds)
    print(function.lower(*arguments).compile().cost_analysis()["flops"])
