"""A decoder trained with nothing but JAX and Optax: no scan, no rematerialisation, no input."""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

steps, rows, length, width, depth, heads, _, size, hidden, vocabulary = map(int, sys.argv[1:11])
draw = np.random.default_rng(0)


def matrix(*shape):
    return jnp.asarray(draw.normal(0, 0.02, shape), jnp.float32)


def norm(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5) * scale


def rotated(x):
    angles = np.arange(length)[:, None, None] * 1e4 ** -(np.arange(0, size, 2) / size)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def loss(weights, tokens):
    x = weights["embed"][tokens[:, :-1]]
    for w in weights["layers"]:
        y = norm(x, w["first"])
        q, k, v = ((y @ w[name]).reshape(rows, length, heads, size) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += mixed.reshape(rows, length, -1) @ w["out"]
        y = norm(x, w["second"])
        x += (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]
    logits = norm(x, weights["norm"]) @ weights["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def step(weights, state, tokens):
    value, gradients = jax.value_and_grad(loss)(weights, tokens)
    updates, state = optimizer.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, value


def layer():
    shapes = dict.fromkeys("qkv", (width, heads * size)) | {"out": (heads * size, width)}
    shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    scales = {"first": jnp.ones(width), "second": jnp.ones(width)}
    return scales | {name: matrix(*shape) for name, shape in shapes.items()}


weights = {"embed": matrix(vocabulary, width), "head": matrix(width, vocabulary)}
weights |= {"norm": jnp.ones(width), "layers": [layer() for _ in range(depth)]}
optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3))
state, compiled, ends = optimizer.init(weights), jax.jit(step, donate_argnums=(0, 1)), []
batch = jnp.asarray(draw.integers(vocabulary, size=(rows, length + 1)))
for _ in range(steps):
    weights, state, value = compiled(weights, state, batch)
    value.block_until_ready()
    ends.append(time.time())
print(json.dumps({"ends": ends}))
