"""Rotary position embeddings (Su et al., 2021), and the ways to stretch them to longer contexts."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.config.settings import Count, Positive
from tpuflow.core.manifests import Record

Rotation = tuple[jax.Array, jax.Array]  # cosines and sines, (rows, length, 1, half a head)


class RopeScaling(Record):
    """The keys of `rope_scaling` in a Hugging Face config, with their meanings there."""

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: Positive
    original_max_position_embeddings: Count = 8192
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    attention_factor: Positive | None = None


def rotation(
    positions: jax.Array, size: int, theta: float, scaling: RopeScaling | None
) -> Rotation:
    rates, gain = theta ** -(np.arange(0, size, 2) / size), 1.0
    if scaling:
        kept = _share_kept(rates, theta, scaling)
        rates = rates * (kept + (1 - kept) / scaling.factor)
        if scaling.rope_type == "yarn":
            gain = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
    angles = positions[:, :, None, None] * rates.astype(np.float32)
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(heads: jax.Array, by: Rotation) -> jax.Array:
    (cos, sin), (first, second) = by, jnp.split(heads.astype(jnp.float32), 2, -1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, -1).astype(heads.dtype)


def _share_kept(rates: np.ndarray, theta: float, scaling: RopeScaling) -> np.ndarray:
    """1 for a pair that turns often within the original context, 0 for one that is slowed fully."""
    turns = scaling.original_max_position_embeddings * rates / (2 * math.pi)
    if scaling.rope_type == "linear":
        return np.zeros_like(rates)
    if scaling.rope_type == "llama3":
        return np.interp(turns, (scaling.low_freq_factor, scaling.high_freq_factor), (0, 1))

    def pair_that_turns(times: float) -> float:
        return len(rates) * math.log(turns[0] / times, theta)

    first = max(0, math.floor(pair_that_turns(scaling.beta_fast)))
    last = min(2 * len(rates) - 1, math.ceil(pair_that_turns(scaling.beta_slow)))
    return 1 - np.clip((np.arange(len(rates)) - first) / ((last - first) or 1e-3), 0, 1)
