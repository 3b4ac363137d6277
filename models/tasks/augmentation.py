"""Varies training images on the device: a random crop, a mirror image, and other light."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

SHIFT_SHARE = 1 / 16  # of a side, in whole pixels
MAX_ZOOM, ZOOMED_SIDE = 0.25, 64  # smaller images would be blurred by it
LIGHT = 0.1


def augmented(images: jax.Array, key: jax.Array, names: Collection[str]) -> jax.Array:
    """Pixels run from 0 to 255, in (rows, height, width, channels)."""
    rows, height, width, _ = images.shape
    zoom, down, across, mirror, contrast, light = jax.random.uniform(key, (6, rows))
    zoom = 1 - MAX_ZOOM * zoom * (min(height, width) >= ZOOMED_SIDE)
    pixels = images.astype(jnp.float32)
    if "crop" in names:
        # As products with matrices, which a TPU does much faster than a gather for each row.
        pixels = jnp.einsum("rij,rjwc->riwc", _resampling(height, zoom, down), pixels)
        pixels = jnp.einsum("rij,rhjc->rhic", _resampling(width, zoom, across), pixels)
    if "flip" in names:
        pixels = jnp.where(mirror[:, None, None, None] < 0.5, pixels[:, :, ::-1], pixels)
    if "colour" not in names:
        return pixels
    contrast, light = (1 + LIGHT * (2 * x[:, None, None, None] - 1) for x in (contrast, light))
    mean = pixels.mean((1, 2, 3), keepdims=True)
    return jnp.clip(light * (mean + contrast * (pixels - mean)), 0, 255)


def _resampling(side: int, zoom: jax.Array, chance: jax.Array) -> jax.Array:
    """For each row, how much each new pixel takes of each old one. Edges are repeated."""
    reach, places = int(side * SHIFT_SHARE), jnp.arange(side)
    start = jnp.floor(chance * (side * (1 - zoom) + 2 * reach + 1)) - reach
    sources = jnp.clip(start[:, None] + zoom[:, None] * places, 0, side - 1)
    return jax.nn.relu(1 - jnp.abs(sources[..., None] - places))
