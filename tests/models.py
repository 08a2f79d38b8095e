"""Small models in plain JAX, each of which can make one mistake. They are compiled, and never run."""

import jax
import jax.numpy as jnp

BATCH, WIDTH, LAYERS = 8, 256, 4


def arrays(dtype=jnp.bfloat16, **shapes):
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def compiled(loss, weights, *batch):
    def step(weights, *batch):
        gradients = jax.grad(loss)(weights, *batch)
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)

    return jax.jit(step, donate_argnums=0).lower(weights, *batch).compile()


def cross_entropy(logits, labels):
    chances = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(chances, labels[..., None], -1).mean()


def mixing(x, weights, kind, groups):
    """Attention with these groups of keys, or else linear attention, which has no scores."""
    batch, length, _ = x.shape
    query = (x @ weights["query"]).reshape(batch, length, groups, -1, 32)
    key, value = ((x @ weights[name]).reshape(batch, length, groups, 32) for name in ("key", "value"))
    if kind == "scores":
        scores = jnp.einsum("bqghd,bkgd->bghqk", query, key).astype(jnp.float32)
        mixed = jnp.einsum("bghqk,bkgd->bqghd", jax.nn.softmax(scores).astype(x.dtype), value)
    else:
        mixed = jnp.einsum("bqghd,bgde->bqghe", query, jnp.einsum("bkgd,bkge->bgde", jax.nn.relu(key), value))
    return mixed.reshape(x.shape)


def blocks(x, stacked, kind, groups, scans):
    def block(x, weights):
        x = x + mixing(x, weights, kind, groups)
        return x + jax.nn.gelu(x @ weights["up"]) @ weights["down"], None

    if scans:
        return jax.lax.scan(block, x, stacked)[0]
    for weights in stacked:
        x, _ = block(x, weights)
    return x


def block_weights(groups, hidden, scans):
    shapes = {"query": (WIDTH, WIDTH), "key": (WIDTH, 32 * groups), "value": (WIDTH, 32 * groups)}
    shapes |= {"up": (WIDTH, hidden), "down": (hidden, WIDTH)}
    if scans:
        return arrays(**{name: (LAYERS, *shape) for name, shape in shapes.items()})
    return [arrays(**shapes) for _ in range(LAYERS)]


def vision_transformer(attention="linear", hidden=768, scans=False, batch=BATCH):
    def loss(weights, images, labels):
        patches = (
            images.reshape(batch, 14, 16, 14, 16, 3).transpose(0, 1, 3, 2, 4, 5).reshape(batch, 196, 768)
        )
        x = blocks(patches @ weights["patch"], weights["blocks"], attention, 8, scans)
        return cross_entropy(x.mean(1) @ weights["head"], labels)

    weights = arrays(patch=(768, WIDTH), head=(WIDTH, 1000)) | {"blocks": block_weights(8, hidden, scans)}
    return compiled(
        loss, weights, *arrays(x=(batch, 224, 224, 3)).values(), *arrays(jnp.int32, y=(batch,)).values()
    )


def grouped_query_model(attention="linear", vocabulary=2048, one_hot=False, batch=BATCH):
    def loss(weights, ids):
        table = weights["table"]
        x = jax.nn.one_hot(ids, vocabulary, dtype=table.dtype) @ table if one_hot else table[ids]
        return cross_entropy(blocks(x, weights["blocks"], attention, 2, False) @ weights["head"], ids)

    weights = arrays(table=(vocabulary, WIDTH), head=(WIDTH, vocabulary))
    return compiled(
        loss,
        weights | {"blocks": block_weights(2, 512, False)},
        *arrays(jnp.int32, ids=(batch, 640)).values(),
    )


def convolutional_net(features=4096, batch=64):
    def loss(weights, images, labels):
        x = images
        for name in ("first", "second"):
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(
                    x, weights[name], (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
                )
            )
        x = jax.nn.relu(x.reshape(batch, -1) @ weights["dense"])
        return cross_entropy(x @ weights["head"], labels)

    weights = arrays(first=(3, 3, 3, 30), second=(3, 3, 30, 64), dense=(4096, features), head=(features, 10))
    return compiled(
        loss, weights, *arrays(x=(batch, 32, 32, 3)).values(), *arrays(jnp.int32, y=(batch,)).values()
    )


def experts(ragged=False):
    def loss(weights, x, sizes):
        if ragged:
            return jax.lax.ragged_dot(x, weights["experts"], sizes).astype(jnp.float32).var()
        return (
            jnp.einsum("etd,edh->eth", x.reshape(8, -1, WIDTH), weights["experts"]).astype(jnp.float32).var()
        )

    return compiled(
        loss,
        arrays(experts=(8, WIDTH, 512)),
        *arrays(x=(4096, WIDTH)).values(),
        *arrays(jnp.int32, n=(8,)).values(),
    )
