"""A small TensorFlow training loop with tf.data and some eager ops: python -m tools.tensorflow_program LOGDIR"""

import sys

import tensorflow as tf

weights = tf.Variable(tf.random.stateless_normal((128, 128), (0, 0)))


@tf.function
def train_step(batch):
    with tf.GradientTape() as tape, tf.name_scope("dense"):
        loss = tf.reduce_mean(tf.nn.relu(batch @ weights) ** 2)
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


if __name__ == "__main__":
    batches = iter(tf.data.Dataset.range(1000).map(lambda n: tf.fill((128,), tf.cast(n, "float32"))).batch(8))
    train_step(next(batches))
    with tf.profiler.experimental.Profile(sys.argv[1]):
        for step in range(5):
            with tf.profiler.experimental.Trace("train", step_num=step, _r=1):
                tf.sqrt(train_step(next(batches)))
