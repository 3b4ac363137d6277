"""JAX primitives as core TensorFlow operations.

`jax2tf` would give one `XlaCallModule`, which needs XLA and a recent StableHLO where it is served,
and compiles again for each batch size. BigQuery ML promises only core operations.

Each tensor here has the shape that its array has for one row, after an axis of rows. A constant
has one row.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from tpuflow.checkpoints.savedmodel.program import Step, Value

Rule = Callable[..., Any]  # takes the step, and its operands as tensors


class Unsupported(Exception):
    """The message names the operation."""


def reshaped(x: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.reshape(x, [-1, *shape])


def _transposed(x: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    return x if list(order) == sorted(order) else tf.transpose(x, [0, *_after_rows(order)])


def _after_rows(axes: Sequence[int]) -> list[int]:
    return [int(axis) + 1 for axis in axes]


def _spread(x: tf.Tensor, axes: Sequence[int], rank: int) -> tf.Tensor:
    """Put its axes at these places, among others of size 1."""
    sizes = dict(zip(axes, x.shape[1:], strict=True))
    return reshaped(x, [sizes.get(axis, 1) for axis in range(rank)])


def _with_all_rows(step: Step, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    varies = [isinstance(it, Value) for it in step.operands]
    rows = tf.shape(tensors[varies.index(True)])[0]
    return [
        x if has_rows else tf.broadcast_to(x, [rows, *x.shape[1:]])
        for x, has_rows in zip(tensors, varies, strict=True)
    ]


def _elementwise(function: Callable[..., tf.Tensor]) -> Rule:
    def rule(step: Step, *operands: tf.Tensor) -> tf.Tensor:
        ones = [1] * len(step.results[0].shape)
        return function(*(reshaped(x, ones) if x.shape.rank == 1 else x for x in operands))

    return rule


def _by_type(on_truths: Callable[..., tf.Tensor], on_numbers: Callable[..., tf.Tensor]) -> Any:
    return lambda *xs: (on_truths if xs[0].dtype == tf.bool else on_numbers)(*xs)


def _select(which: tf.Tensor, chosen: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    for number, other in enumerate(others, 1):
        chosen = tf.where(which if which.dtype == tf.bool else which == number, other, chosen)
    return chosen


def _reduction(function: Callable[..., tf.Tensor]) -> Rule:
    return lambda step, x: function(x, _after_rows(step.params["axes"]))


def _place_of(function: Callable[..., tf.Tensor]) -> Rule:
    return lambda step, x: function(x, step.params["axes"][0] + 1, step.results[0].dtype)


def _running(function: Callable[..., tf.Tensor]) -> Rule:
    return lambda step, x: function(x, step.params["axis"] + 1, reverse=step.params["reverse"])


def _reshape(step: Step, x: tf.Tensor) -> tf.Tensor:
    return reshaped(_transposed(x, step.params["dimensions"] or ()), step.results[0].shape)


def _broadcast(step: Step, x: tf.Tensor) -> tf.Tensor:
    shape = step.results[0].shape
    x = _spread(x, step.params["broadcast_dimensions"], len(shape))
    return x if x.shape[1:] == shape else tf.broadcast_to(x, [tf.shape(x)[0], *shape])


def _slice(step: Step, x: tf.Tensor) -> tf.Tensor:
    starts, stops = step.params["start_indices"], step.params["limit_indices"]
    return x[:, *map(slice, starts, stops, step.params["strides"] or [1] * len(starts))]


def _padded(x: tf.Tensor, edges: Sequence[Sequence[int]], value: Any = 0) -> tf.Tensor:
    """A negative edge is cut off."""
    if np.any(edges := np.array(edges, int).reshape(-1, 2).tolist()):
        x = tf.pad(x, np.maximum([[0, 0], *edges], 0), constant_values=value)
        x = x[:, *(slice(max(-low, 0), min(high, 0) or None) for low, high in edges)]
    return x


def _dilated(x: tf.Tensor, factors: Sequence[int], value: Any = 0) -> tf.Tensor:
    """Put `factor - 1` values between neighbours."""
    for axis, factor in enumerate(factors, 1):
        if factor > 1:
            shape = x.shape.as_list()
            x = tf.stack([x, *[tf.zeros_like(x) + value] * (factor - 1)], axis + 1)
            x = reshaped(x, [*shape[1:axis], shape[axis] * factor, *shape[axis + 1 :]])
            x = x[*[slice(None)] * axis, : 1 - factor]
    return x


def _pad(step: Step, x: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    if isinstance(step.operands[1], Value):
        raise Unsupported("pad, with a value that depends on the row")
    config = step.params["padding_config"]
    x = _dilated(x, [between + 1 for *_, between in config], value[0])
    return _padded(x, [it[:2] for it in config], value[0])


def _dot(step: Step, *pair: tf.Tensor) -> tf.Tensor:
    summed, shared = step.params["dimension_numbers"]
    letters = iter(string.ascii_letters)
    left, right = ([next(letters) for _ in x.shape[1:]] for x in pair)
    for one, other in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
        right[other] = left[one]
    result = [left[axis] for axis in shared[0]]
    result += [it for it in left + right if (it in left) != (it in right)]
    terms, tensors = [], []
    for axes, x, operand in zip((left, right), pair, step.operands, strict=True):
        terms.append("Z" * isinstance(operand, Value) + "".join(axes))
        x = x if isinstance(operand, Value) else tf.squeeze(x, 0)
        tensors.append(tf.cast(x, step.results[0].dtype))
    return tf.einsum(f"{','.join(terms)}->Z{''.join(result)}", *tensors)


def _convolution(step: Step, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    params = step.params
    of_x, of_kernel, of_result = params["dimension_numbers"]
    if isinstance(step.operands[1], Value) or params["batch_group_count"] > 1 or len(of_x) > 4:
        raise Unsupported("conv_general_dilated, in three dimensions or with a computed kernel")
    x = _transposed(x, [of_x[0], *of_x[2:], of_x[1]])
    x = _dilated(x, [1, *params["lhs_dilation"], 1])
    x = _padded(x, [(0, 0), *params["padding"], (0, 0)])
    kernel = _transposed(kernel, [*of_kernel[2:], of_kernel[1], of_kernel[0]])
    kernel = _dilated(kernel, params["rhs_dilation"])
    line = [1] * (4 - len(of_x))  # one dimension is an image of height 1
    x, kernel = reshaped(x, line + x.shape[2:]), tf.reshape(kernel, line + kernel.shape[1:])
    strides, groups = [1, *line, *params["window_strides"], 1], params["feature_group_count"]
    if groups == 1:
        found = tf.nn.conv2d(x, kernel, strides, "VALID")
    elif groups == x.shape[3] and strides[1] == strides[2]:
        kernel = tf.reshape(kernel, [*kernel.shape[:2], groups, -1])
        found = tf.nn.depthwise_conv2d(x, kernel, strides, "VALID")
    else:
        each = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3), strict=True)
        found = tf.concat([tf.nn.conv2d(*pair, strides, "VALID") for pair in each], 3)
    order = [of_result[0], *of_result[2:], of_result[1]]
    found = reshaped(found, [step.results[0].shape[axis] for axis in order])
    return _transposed(found, np.argsort(order).tolist())


def _pooling(join: Callable[..., tf.Tensor], neutral: float) -> Rule:
    """One axis after another, which works for any number of them."""

    def rule(step: Step, x: tf.Tensor) -> tf.Tensor:
        params = step.params
        if neutral and not x.dtype.is_floating:
            raise Unsupported(f"{step.primitive}, on whole numbers")
        value = tf.cast(neutral, x.dtype)
        x = _padded(_dilated(x, params["base_dilation"], value), params["padding"], value)
        windows = params["window_dimensions"], params["window_strides"], params["window_dilation"]
        for axis, (size, stride, gap) in enumerate(zip(*windows, strict=True), 1):
            span = x.shape[axis] - gap * (size - 1)
            starts = range(0, size * gap, gap)
            x, *others = (x[*[slice(None)] * axis, at : at + span : stride] for at in starts)
            for other in others:
                x = join(x, other)
        return x

    return rule


def _places(step: Step) -> np.ndarray:
    """Number the elements of its first operand."""
    return np.arange(math.prod(shape := step.operands[0].shape), dtype=np.int32).reshape(shape)


def _taken(step: Step, x: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    flat = reshaped(x, [math.prod(x.shape[1:])])
    if not isinstance(step.operands[0], Value):
        return tf.gather(tf.squeeze(flat, 0), places)
    places = tf.broadcast_to(places, [tf.shape(x)[0], *step.results[0].shape])
    return tf.gather(flat, places, batch_dims=1)


def _shifts(
    step: Step, starts: tf.Tensor, axes: Sequence[int], sizes: Sequence[int]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return how many elements into the operand each slice begins, and whether it fits there."""
    shape, starts = step.operands[0].shape, tf.cast(starts, tf.int32)
    clipped = tf.minimum(tf.maximum(starts, 0), [shape[axis] - sizes[axis] for axis in axes])
    strides = [math.prod(shape[axis + 1 :]) for axis in axes]
    return tf.reduce_sum(clipped * strides, -1), tf.reduce_all(clipped == starts, -1)


def _gather(step: Step, x: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
    zeros = np.zeros(step.operands[1].shape, np.int32)
    first = np.asarray(jax.lax.gather(_places(step), zeros, numbers, sizes))
    axes = [axis for axis in range(first.ndim) if axis not in numbers.offset_dims]
    shifts, fits = (
        _spread(it, axes, first.ndim)
        for it in _shifts(step, starts, numbers.start_index_map, sizes)
    )
    found = _taken(step, x, shifts + first)
    if step.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return tf.where(fits, found, np.array(step.params["fill_value"], step.results[0].dtype))


def _dynamic_slice(step: Step, x: tf.Tensor, *starts: tf.Tensor) -> tf.Tensor:
    sizes, together = (
        step.params["slice_sizes"],
        tf.stack(_with_all_rows(step, [x, *starts])[1:], 1),
    )
    shifts, _ = _shifts(step, together, range(len(sizes)), sizes)
    return _taken(step, x, _spread(shifts, (), len(sizes)) + _places(step)[*map(slice, sizes)])


def _sort(step: Step, x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    if others:
        raise Unsupported("sort, of several arrays")
    return tf.sort(x, step.params["dimension"] + 1)


def _top_k(step: Step, x: tf.Tensor) -> Sequence[tf.Tensor]:
    if step.params.get("axis", -1) not in (-1, x.shape.rank - 2):
        raise Unsupported("top_k, along another axis than the last")
    return tuple(tf.math.top_k(x, step.params["k"]))


def _round(step: Step, x: tf.Tensor) -> tf.Tensor:
    if step.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return tf.round(x)
    return tf.sign(x) * tf.floor(tf.abs(x) + 0.5)


_SAME_NAME = (
    "abs acos acosh add asin asinh atan atan2 atanh ceil cos cosh digamma erf erfc exp expm1 floor "
    "lgamma log log1p pow rsqrt sign sin sinh sqrt square tan tanh is_finite"
)
_ELEMENTWISE = {name: getattr(tf.math, name) for name in _SAME_NAME.split()} | {
    "add_any": tf.add,
    "sub": tf.subtract,
    "mul": tf.multiply,
    "div": lambda x, y: x / y if x.dtype.is_floating else tf.truncatediv(x, y),
    "rem": tf.truncatemod,
    "neg": tf.negative,
    "max": _by_type(tf.logical_or, tf.maximum),
    "min": _by_type(tf.logical_and, tf.minimum),
    "clamp": lambda low, x, high: tf.minimum(tf.maximum(x, low), high),
    "logistic": tf.sigmoid,
    "exp2": lambda x: 2.0**x,
    "erf_inv": tf.math.erfinv,
    "eq": tf.equal,
    "ne": tf.not_equal,
    "lt": tf.less,
    "le": tf.less_equal,
    "gt": tf.greater,
    "ge": tf.greater_equal,
    "and": _by_type(tf.logical_and, tf.bitwise.bitwise_and),
    "or": _by_type(tf.logical_or, tf.bitwise.bitwise_or),
    "xor": _by_type(tf.not_equal, tf.bitwise.bitwise_xor),
    "not": _by_type(tf.logical_not, tf.bitwise.invert),
    "select_n": _select,
}
_HINTS = ("copy", "name", "stop_gradient", "optimization_barrier", "sharding_constraint")
RULES: dict[str, Any] = {
    "integer_pow": lambda step, x: x ** step.params["y"],
    "round": _round,
    "convert_element_type": lambda step, x: tf.cast(x, step.results[0].dtype),
    "reduce_sum": _reduction(tf.reduce_sum),
    "reduce_prod": _reduction(tf.reduce_prod),
    "reduce_max": _reduction(_by_type(tf.reduce_any, tf.reduce_max)),
    "reduce_min": _reduction(_by_type(tf.reduce_all, tf.reduce_min)),
    "reduce_or": _reduction(tf.reduce_any),
    "reduce_and": _reduction(tf.reduce_all),
    "argmax": _place_of(tf.argmax),
    "argmin": _place_of(tf.argmin),
    "cumsum": _running(tf.cumsum),
    "cumprod": _running(tf.math.cumprod),
    "reshape": _reshape,
    "squeeze": lambda step, x: reshaped(x, step.results[0].shape),
    "broadcast_in_dim": _broadcast,
    "transpose": lambda step, x: _transposed(x, step.params["permutation"]),
    "rev": lambda step, x: tf.reverse(x, _after_rows(step.params["dimensions"])),
    "tile": lambda step, x: tf.tile(x, [1, *step.params["reps"]]),
    "concatenate": lambda step, *xs: tf.concat(
        _with_all_rows(step, xs), step.params["dimension"] + 1
    ),
    "stack": lambda step, *xs: tf.stack(_with_all_rows(step, xs), step.params["axis"] + 1),
    "unstack": lambda step, x: tf.unstack(x, axis=step.params["axis"] + 1),
    "split": lambda step, x: tf.split(
        x, [*map(int, step.params["sizes"])], step.params["axis"] + 1
    ),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _pooling(tf.add, 0),
    "reduce_window_max": _pooling(tf.maximum, -math.inf),
    "reduce_window_min": _pooling(tf.minimum, math.inf),
}
RULES |= {name: _elementwise(function) for name, function in _ELEMENTWISE.items()}
RULES |= dict.fromkeys(_HINTS, lambda _, *operands: operands)
