"""The learning rate at each step: a linear warm-up, and then `train.schedule`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from tpuflow.config.settings import TrainSettings

FINAL_RATE_SHARE, DECAY_SHARE = 0.01, 0.2


def learning_rate(train: TrainSettings, step: Any) -> jax.Array:
    """Steps count from 0, and the first already learns."""
    warmup, peak = int(train.warmup_share * train.total_steps), train.peak_rate
    final = FINAL_RATE_SHARE if train.final_rate_share is None else train.final_rate_share
    rest = train.total_steps - warmup
    falling = min(rest, max(1, round((train.decay_share or DECAY_SHARE) * train.total_steps)))
    schedules = {
        "cosine": optax.cosine_decay_schedule(peak, rest, final),
        "linear": optax.linear_schedule(peak, final * peak, rest),
        "constant": optax.constant_schedule(peak),
        "wsd": optax.linear_schedule(peak, final * peak, falling, rest - falling),
    }
    later = schedules[train.schedule](jnp.maximum(step - warmup, 0))
    return jnp.where(step < warmup, peak * (step + 1) / (warmup + 1), later)
