"""Attention worked out with NumPy in float64, and Pallas's interpreter of a TPU."""

import contextlib
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic.interpret import interpret_pallas_call  # races have no public name
from jax.experimental.pallas import tpu as pltpu


def packed_rows(rows, length, heads=4, kv_heads=2, size=64):
    """Return queries, keys, values and the result's gradient, and segments that end in padding."""
    draw = np.random.default_rng(0)
    shapes = [(rows, length, count, size) for count in (heads, kv_heads, kv_heads, heads)]
    segments = (1 + np.cumsum(draw.random((rows, length)) < 3 / length, 1)).astype("i4")
    segments[0, -9:] = 0
    return [draw.normal(size=shape).astype("f4") for shape in shapes], segments


def with_gradients(kernel, arrays, segments, window, causal, jit=jax.jit):
    def results(query, key, value, change, segments):
        mixed, back = jax.vjp(
            lambda *qkv: kernel(*qkv, segments, window, causal), query, key, value
        )
        return mixed, *back(change)

    return [np.asarray(found, "f4") for found in jit(results)(*arrays, segments)]


def by_hand(arrays, segments, window, causal):
    """What `with_gradients` should give."""
    query, key, value, change = (np.asarray(array, "f8").swapaxes(1, 2) for array in arrays)
    rows, heads, length, size = query.shape
    groups = heads // key.shape[1]
    key, value = key.repeat(groups, 1), value.repeat(groups, 1)
    seen = segments[:, None, :, None] == segments[:, None, None]
    if causal:
        seen &= np.tri(length, dtype=bool) & ~np.tri(length, k=-(window or length), dtype=bool)
    shares = np.exp(query @ key.swapaxes(2, 3) / size**0.5) * seen
    shares /= shares.sum(-1, keepdims=True)
    of_shares = change @ value.swapaxes(2, 3)
    of_scores = shares * (of_shares - (shares * of_shares).sum(-1, keepdims=True)) / size**0.5
    shared = of_scores.swapaxes(2, 3) @ query, shares.swapaxes(2, 3) @ change
    summed = (it.reshape(rows, -1, groups, length, size).sum(2) for it in shared)
    return [it.swapaxes(1, 2) for it in (shares @ value, of_scores @ key, *summed)]


@contextlib.contextmanager
def interpreted(cores=1):
    """Run kernels as a TPU would. A read out of bounds raises, and unwritten memory is NaN.

    Yield a list that says, for each kernel that has run, whether its cores or its copies raced.
    """
    raced, clear = [], interpret_pallas_call._clean_up_shared_memory

    def after_a_kernel(*arguments):  # the interpreter forgets its races at the next
        raced.append(interpret_pallas_call.races.races_found)
        return clear(*arguments)

    checks = pltpu.InterpretParams(
        detect_races=True,
        uninitialized_memory="nan",
        out_of_bounds_reads="raise",
        num_cores_or_threads=cores,
        **({"on_race": "warn"} if hasattr(pltpu.InterpretParams, "on_race") else {}),
    )
    try:
        with (
            mock.patch.object(interpret_pallas_call, "_clean_up_shared_memory", after_a_kernel),
            pltpu.force_tpu_interpret_mode(checks),
        ):
            yield raced
    finally:
        pltpu.reset_tpu_interpret_mode_state()
