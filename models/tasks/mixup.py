"""Mixup (Zhang et al., 2018): blends each image with its neighbour, and their losses too."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from tpuflow.models.contracts import Arrays

SHARE, _PARTNER = "mixup share", "partner's "
ALPHA = 0.2


def mixed(batch: Arrays, images: Sequence[str], key: jax.Array) -> Arrays:
    partner = {name: jnp.roll(array, 1, 0) for name, array in batch.items()}
    drawn = jax.random.beta(key, ALPHA, ALPHA, (len(batch[images[0]]),))
    share = jnp.maximum(drawn, 1 - drawn)
    own = share[:, None, None, None]
    blends = {name: own * batch[name] + (1 - own) * partner.pop(name) for name in images}
    return batch | blends | {_PARTNER + name: it for name, it in partner.items()} | {SHARE: share}


def losses(
    of_batch: Callable[[Arrays], tuple[Arrays, jax.Array]], batch: Arrays
) -> tuple[Arrays, jax.Array]:
    own = {name: it for name, it in batch.items() if name != SHARE}
    partner = {n.removeprefix(_PARTNER): it for n, it in batch.items() if n.startswith(_PARTNER)}
    (ours, our_weights), (theirs, their_weights) = of_batch(own), of_batch(own | partner)
    weights = batch[SHARE] * our_weights + (1 - batch[SHARE]) * their_weights
    share = batch[SHARE] * our_weights / jnp.where(weights > 0, weights, 1)
    return {name: share * ours[name] + (1 - share) * theirs[name] for name in ours}, weights
