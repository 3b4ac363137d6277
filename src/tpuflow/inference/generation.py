"""Lets a language model go on from prompts, as one loop on the devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpuflow.models.calling import call
from tpuflow.models.contracts import KEYS, MASK, Arrays
from tpuflow.models.tasks.inputs import of_tokens

BISECTIONS = 32


class Sampling(NamedTuple):
    max_new_tokens: int
    ends: Sequence[int]
    vocabulary: int  # of the tokenizer, which may be smaller than the model's
    temperature: float = 0
    top_p: float = 1
    # As a published model's generation config has them.
    repetition_penalty: float = 1
    suppress_tokens: Sequence[int] = ()
    min_new_tokens: int = 0
    follows_prompt: bool = True  # else the prompt is an encoder's, and no token of it is a repeat


def prefill(model: Any, batch: Arrays, max_new_tokens: int) -> tuple[jax.Array, Any]:
    inputs = of_tokens(jnp.asarray(batch["tokens"]), jnp.asarray(batch["segments"]))
    return call(model.prefill, inputs, max_new_tokens=max_new_tokens)


def generate(model: Any, batch: Arrays, how: Sampling) -> Arrays:
    """`batch` has `tokens` and `segments`, padded on the left, and random `keys`.

    Return the new `tokens`, their `count` with the one that ends them, and their `log_probability`.
    """
    keys, rows = jax.random.wrap_key_data(batch[KEYS], impl="threefry2x32"), len(batch[MASK])

    def take(state: Arrays, step: jax.Array, logits: jax.Array) -> Arrays:
        logits = logits.astype(jnp.float32)
        logits = jnp.where(jnp.arange(logits.shape[1]) < how.vocabulary, logits, -jnp.inf)
        allowed = _allowed(logits, step, state.get("is_met"), how)
        tokens = _pick(allowed, jax.vmap(jax.random.fold_in, (0, None))(keys, step), how)
        probabilities = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0]
        going = state["going"]
        met = {
            n: state[n].at[jnp.arange(rows), tokens].set(True) for n in state.keys() & {"is_met"}
        }
        return met | {
            "tokens": state["tokens"].at[:, step].set(tokens),
            "count": state["count"] + going,
            "log_probability": state["log_probability"] + jnp.where(going, probabilities, 0),
            "going": going & ~jnp.isin(tokens, jnp.array(how.ends)),
        }

    def decode_step(carried: tuple[jax.Array, Arrays, Any]) -> tuple[jax.Array, Arrays, Any]:
        step, state, cache = carried
        logits, cache = model.decode_step(state["tokens"][:, step - 1], cache)
        return step + 1, take(state, step, logits), cache

    def is_going(carried: tuple[jax.Array, Arrays, Any]) -> jax.Array:
        return (carried[0] < how.max_new_tokens) & carried[1]["going"].any()

    logits, cache = prefill(model, batch, how.max_new_tokens)
    state = {
        "tokens": jnp.zeros((rows, how.max_new_tokens), jnp.int32),
        "count": jnp.zeros(rows, jnp.int32),
        "log_probability": jnp.zeros(rows),
        "going": batch[MASK] > 0,
    }
    if how.repetition_penalty != 1:
        is_real = (batch["segments"] > 0) & how.follows_prompt
        nothing = jnp.zeros(logits.shape, bool)
        state["is_met"] = nothing.at[jnp.arange(rows)[:, None], batch["tokens"]].max(is_real)
    first = jnp.int32(1), take(state, jnp.int32(0), logits), cache
    last = jax.lax.while_loop(is_going, decode_step, first)[1]
    return {name: array for name, array in last.items() if name != "is_met"}


def _allowed(logits: jax.Array, step: jax.Array, is_met: Any, how: Sampling) -> jax.Array:
    if is_met is not None:
        lowered = logits * jnp.where(logits > 0, 1 / how.repetition_penalty, how.repetition_penalty)
        logits = jnp.where(is_met, lowered, logits)
    if how.suppress_tokens:
        logits = logits.at[:, jnp.array(how.suppress_tokens)].set(-jnp.inf)
    if how.min_new_tokens:
        barred = jnp.where(step < how.min_new_tokens, -jnp.inf, 0)
        logits = logits.at[:, jnp.array(how.ends)].add(barred)
    return logits


def _pick(logits: jax.Array, keys: jax.Array, how: Sampling) -> jax.Array:
    if not how.temperature:
        return logits.argmax(-1)
    logits = logits / how.temperature
    if how.top_p < 1:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), how.top_p), logits, -jnp.inf)
    return jax.vmap(jax.random.categorical)(keys, logits)


def _nucleus(probabilities: jax.Array, share: float) -> jax.Array:
    """The likeliest tokens that reach `share` together. By bisection, for TPUs sort slowly."""

    def narrow(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = (
            jnp.where(probabilities >= middle, probabilities, 0).sum(-1, keepdims=True) >= share
        )
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    highest = probabilities.max(-1, keepdims=True)
    return probabilities >= jax.lax.fori_loop(0, BISECTIONS, narrow, (0 * highest, highest))[0]
