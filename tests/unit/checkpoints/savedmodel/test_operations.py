"""Layers that users write give in TensorFlow, for all rows at once, what they give in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

pytestmark = [pytest.mark.full, pytest.mark.long]
ACTIVATIONS = "celu elu gelu glu hard_swish leaky_relu log_sigmoid log_softmax mish relu6 selu silu"
ACTIVATIONS += " soft_sign softmax softplus standardize"
FUNCTIONS = "abs arctan ceil cos cosh exp exp2 expm1 floor isnan round sign sin sinh square tanh"


def ids(x):
    return (3 * x[..., 0]).astype(jnp.int32)


def lines(x):
    return x.reshape(len(x), -1, x.shape[-1])


# Each takes (rows, 6, 5, 4).
LAYERS = {
    **{name: getattr(jax.nn, name) for name in ACTIVATIONS.split()},
    **{name: getattr(jnp, name) for name in FUNCTIONS.split()},
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "powers": lambda x: x**3 + (x * x + 1) ** -2 + abs(x) ** 0.3 + x % 0.7,
    "whole numbers": lambda x: ids(x) // 2 + ids(x) % 3 + (ids(x) & 1) + ids(x) ** 2,
    "truths": lambda x: ((x > 0) ^ ~(x < 1)).any(1) | (x > -1).all(1),
    "reductions": lambda x: x.var(1) + x.prod(1) + x.min(1) + x.argmin(1) + x.cumsum(2).max(1),
    "clamp": lambda x: jax.lax.clamp(-0.5, x, 0.2),
    "slices": lambda x: jnp.roll(x[:, ::-2, 1:], 1, 2)[..., 2],
    "stacks": lambda x: jnp.stack([*jnp.unstack(x, axis=2), jnp.ones((len(x), 6, 4))], 3),
    "repeats": lambda x: jnp.tile(x, (1, 2, 1, 1)).repeat(2, 2),
    "pads": lambda x: jax.lax.pad(x, 2.0, [(0, 0, 0), (1, -2, 1), (-1, 2, 0), (0, 0, 2)]),
    "reflects": lambda x: jnp.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], "reflect"),
    "columns": lambda x: x[..., np.array([3, 0])],
    "along an axis": lambda x: jnp.take_along_axis(x, ids(x)[..., None], 3),
    "clipped": lambda x: jnp.arange(5.0)[ids(x)],
    "a window": lambda x: jax.lax.dynamic_slice_in_dim(x[:1], ids(x)[0, 0, 0], 2, 1),
    "sorts": lambda x: x.sort(1)[..., :2] + sum(jax.lax.top_k(x, 2)),
    "resize": lambda x: jax.image.resize(x, (len(x), 9, 3, 4), "linear"),
    "outer": lambda x: jnp.einsum("rhwc,rhvc->rvwh", x, x),
    "embed": lambda x: nn.Embed(3, 2000)(ids(x)),
    "norms": lambda x: nn.GroupNorm(2)(x) + nn.RMSNorm()(x) + nn.LayerNorm()(x),
    "strided": lambda x: nn.Conv(3, (3, 2), (2, 1), kernel_dilation=(1, 2))(x),
    "depthwise": lambda x: nn.Conv(8, (3, 3), feature_group_count=4)(x),
    "grouped": lambda x: nn.Conv(6, (3, 3), feature_group_count=2, padding="CIRCULAR")(x),
    "causal": lambda x: nn.Conv(3, (3,), 2, padding="CAUSAL")(lines(x)),
    "transposed": lambda x: nn.ConvTranspose(3, (3, 3), (2, 2))(x),
    "pools": lambda x: nn.avg_pool(x, (2, 3), (2, 1), "SAME") + nn.max_pool(x, (2, 1), (2, 1)),
    "attention": lambda x: nn.MultiHeadDotProductAttention(2)(lines(x)),
    "lstm": lambda x: nn.RNN(nn.OptimizedLSTMCell(3))(x[:, 0]),
    "remat": lambda x: nn.remat(nn.Dense)(3)(x),
}


class Layer(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, batch):
        return {"y": LAYERS[self.kind](jnp.asarray(batch["x"]))}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    import tensorflow as tf

    from tpuflow.checkpoints.savedmodel.graph import Graph
    from tpuflow.checkpoints.savedmodel.program import trace

    x, layer = np.random.default_rng(0).normal(size=(3, 6, 5, 4)).astype("f4"), Layer(name)
    weights = layer.init(jax.random.key(0), {"x": x[:1]})
    graph = Graph(trace(layer.apply, weights, {"x": x[:1]}))
    run = tf.function(graph.__call__, [{"x": tf.TensorSpec([None, 6, 5, 4])}], autograph=False)
    right = np.concatenate([layer.apply(weights, {"x": row[None]})["y"] for row in x])
    np.testing.assert_allclose(run({"x": x})["y"].numpy(), right, 1e-5, 1e-5, strict=True)


def test_inputs_get_names_that_tensorflow_and_bigquery_take():
    from tpuflow.checkpoints.savedmodel.signature import input_names

    columns = ["price_($)", "price", "größe", "年齢", "性別", "2nd", "a.b", "a-b"]
    names = ["price_2", "price", "groe", "column", "column_2", "column_2nd", "a_b", "a_b_2"]
    assert input_names(columns) == dict(zip(names, columns, strict=True))
