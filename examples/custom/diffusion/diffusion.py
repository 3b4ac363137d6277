"""A diffusion model of handwritten digits. It reads no label, and predicts new images."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

SAMPLING_STEPS = 32


class Block(nnx.Module):
    def __init__(self, width, dtype, rngs):
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x, time):
        return x + self.down(nnx.silu(self.up(self.norm(x) + time)))


class Denoiser(nnx.Module):
    def __init__(self, input_shape, dtype, rngs, width=128, depth=3):
        pixels = math.prod(input_shape)
        self.embed = nnx.Linear(pixels, width, dtype=dtype, rngs=rngs)
        self.clock = nnx.Linear(16, width, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List([Block(width, dtype, rngs) for _ in range(depth)])
        self.out = nnx.Linear(width, pixels, dtype=dtype, rngs=rngs)

    def __call__(self, images, times):
        time = self.clock(jnp.cos(times[:, None] * jnp.arange(16) * jnp.pi))
        x = self.embed(images.reshape(len(images), -1))
        for block in self.blocks:
            x = block(x, time)
        return self.out(x).reshape(images.shape)


def noise_like(images, keys):
    return jax.vmap(lambda key: jax.random.normal(key, images.shape[1:]))(keys)


class Denoise:
    """Rectified flow (Liu et al., 2023): the model learns the way from an image to its noise."""

    def forward(self, models, batch, keys):
        images, keys = batch["image"], jax.vmap(jax.random.split)(keys)
        noise, times = noise_like(images, keys[:, 0]), jax.vmap(jax.random.uniform)(keys[:, 1])
        noisy = images + times[:, None, None, None] * (noise - images)
        return models["model"](noisy, times) - (noise - images)

    def loss(self, outputs, labels):
        return (outputs**2).mean((1, 2, 3))

    def predict(self, models, batch, keys):
        def step(done, images):
            times = jnp.full(len(images), 1 - done / SAMPLING_STEPS)
            return images - models["model"](images, times) / SAMPLING_STEPS

        images = jax.lax.fori_loop(0, SAMPLING_STEPS, step, noise_like(batch["image"], keys))
        return images.clip(-1, 1)
