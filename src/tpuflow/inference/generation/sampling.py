"""Picks each row's next token on the devices, by that row's own options and random key."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpuflow.models.contracts import Arrays

_ABOVE_ONE = 0x3F800001  # the bits of the next float


class Rules(NamedTuple):
    """What holds for every row. The last three are as a model's generation config has them."""

    ends: tuple[int, ...]
    vocabulary: int  # of the tokenizer, which may be smaller than the model's
    repetition_penalty: float = 1
    suppress_tokens: tuple[int, ...] = ()
    min_new_tokens: int = 0


def sample(logits: jax.Array, rows: Arrays, rules: Rules, likeliest: int) -> Arrays:
    """`rows` has an array for each option that some row uses.

    Log-probabilities are the model's own, before any option has changed them.
    """
    tokens = jnp.arange(logits.shape[1])
    logits = jnp.where(tokens < rules.vocabulary, logits.astype(jnp.float32), -jnp.inf)
    picked, logprobs = _pick(_allowed(logits, rows, rules), rows), jax.nn.log_softmax(logits)
    found = {"token": picked, "logprob": jnp.where(tokens == picked[:, None], logprobs, 0).sum(1)}
    if likeliest:
        found["logprobs"], found["tokens"] = jax.lax.top_k(
            logprobs, min(likeliest, rules.vocabulary)
        )
    return found


def _allowed(logits: jax.Array, rows: Arrays, rules: Rules) -> jax.Array:
    tokens = jnp.arange(logits.shape[1])

    def unpacked(bits: jax.Array) -> jax.Array:
        flags = jnp.unpackbits(bits, 1, rules.vocabulary, "little")
        return jnp.pad(flags, ((0, 0), (0, len(tokens) - rules.vocabulary))) > 0

    if "met" in rows:
        penalty = rows["penalty"][:, None]
        lowered = jnp.where(logits > 0, logits / penalty, logits * penalty)
        logits = jnp.where(unpacked(rows["met"]), lowered, logits)
    if rules.suppress_tokens:
        logits = jnp.where(jnp.isin(tokens, jnp.array(rules.suppress_tokens)), -jnp.inf, logits)
    if "must_go_on" in rows:
        is_end = jnp.isin(tokens, jnp.array(rules.ends))
        logits = jnp.where(rows["must_go_on"][:, None] & is_end, -jnp.inf, logits)
    return jnp.where(unpacked(rows["allowed"]), logits, -jnp.inf) if "allowed" in rows else logits


def _pick(logits: jax.Array, rows: Arrays) -> jax.Array:
    greedy = logits.argmax(-1)
    if "temperature" not in rows:
        return greedy
    is_drawn = rows["temperature"] > 0
    logits = logits - logits.max(-1, keepdims=True)  # or a tiny temperature would overflow
    logits = logits / jnp.where(is_drawn, rows["temperature"], 1)[:, None]
    if "top_k" in rows:
        is_kept = _likeliest(jax.nn.softmax(logits), 1, rows["top_k"])
        logits = jnp.where(is_kept | (rows["top_k"] == 0)[:, None], logits, -jnp.inf)
    if "top_p" in rows:
        is_kept = _likeliest(probabilities := jax.nn.softmax(logits), probabilities, rows["top_p"])
        logits = jnp.where(is_kept | (rows["top_p"] == 1)[:, None], logits, -jnp.inf)
    keys = jax.random.wrap_key_data(rows["key"], impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, rows["step"])
    return jnp.where(is_drawn, jax.vmap(jax.random.categorical)(keys, logits), greedy)


def _likeliest(probabilities: jax.Array, weights: jax.Array | int, wanted: jax.Array) -> jax.Array:
    """The likeliest tokens whose weights reach `wanted` together.

    TPUs sort slowly, so this bisects the floats' bits, which are in the floats' own order.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def narrow(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(bits >= middle[:, None], weights, 0).sum(-1) >= wanted
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    none = jnp.zeros(len(bits), jnp.int32)
    low, _ = jax.lax.fori_loop(0, _ABOVE_ONE.bit_length(), narrow, (none, none + _ABOVE_ONE))
    return bits >= low[:, None]
