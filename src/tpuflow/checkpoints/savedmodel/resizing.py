"""Pillow's resize in TensorFlow, to the last bit: two passes of a filter in fixed point."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image
from PIL.Image import Resampling

from tpuflow.checkpoints.savedmodel import refusal

_ONE = 2**22  # in Pillow's fixed point

# Each pass rounds, and Pillow's versions differ in when the vertical one comes first. These take
# the image's height and width, and the new ones.
_ORDERS: tuple[Callable[..., Any], ...] = (
    lambda height, width, high, wide: (height > high) & (height - high > 2 * (width - wide)),
    lambda height, width, high, wide: (height > high) & (height > 100 * width),
    lambda height, width, high, wide: height < 0,
)
_PROBES = [(height, width, 12, 16) for height in (9, 20, 21, 500, 501) for width in (5, 20, 300)]


class Filter(NamedTuple):
    support: int
    weight: Callable[[tf.Tensor], tf.Tensor]  # at a distance under the support


def _cubic(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


def _sinc(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x == 0, tf.ones_like(x), tf.sin(x * math.pi) / (x * math.pi))


FILTERS: dict[int, Filter] = {
    Resampling.BILINEAR: Filter(1, lambda x: 1 - x),
    Resampling.BICUBIC: Filter(2, _cubic),
    Resampling.LANCZOS: Filter(3, lambda x: _sinc(x) * _sinc(x / 3)),
}


def resized(pixels: tf.Tensor, size: tf.Tensor, crop: tuple[int, int], how: Filter) -> tf.Tensor:
    """Bring an image to `size`, and return its middle. Both are a height and a width."""

    def down(image: tf.Tensor) -> tf.Tensor:
        return _first_axis_resized(image, size[0], crop[0], how)

    def across(image: tf.Tensor) -> tf.Tensor:
        turned = _first_axis_resized(tf.transpose(image, [1, 0, 2]), size[1], crop[1], how)
        return tf.transpose(turned, [1, 0, 2])

    starts_down = _installed_order()(*tf.unstack(tf.shape(pixels)[:2]), *tf.unstack(size))
    return tf.cond(starts_down, lambda: across(down(pixels)), lambda: down(across(pixels)))


def _installed_order() -> Callable[..., Any]:
    def is_right(order: Callable[..., Any], height: int, width: int, high: int, wide: int) -> bool:
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        between = (width, high) if order(height, width, high, wide) else (wide, height)
        image = Image.fromarray(noise)
        return image.resize(between).resize((wide, high)) == image.resize((wide, high))

    for order in _ORDERS:
        if all(is_right(order, *sizes) for sizes in _PROBES):
            return order
    raise refusal(f"the resize of Pillow {Image.__version__}", "Export with Pillow 13.0.")


def _first_axis_resized(pixels: tf.Tensor, size: tf.Tensor, kept: int, how: Filter) -> tf.Tensor:
    length = tf.shape(pixels)[0]
    scale = tf.cast(length, tf.float64) / tf.cast(size, tf.float64)
    stretch = tf.maximum(scale, 1)
    centres = (tf.cast((size - kept) // 2 + tf.range(kept), tf.float64) + 0.5) * scale
    first = tf.maximum(tf.cast(centres - how.support * stretch + 0.5, tf.int32), 0)
    taps = 2 * tf.cast(tf.math.ceil(how.support * stretch), tf.int32) + 1
    places = first + tf.range(taps)[:, None]  # (taps, kept)
    distances = tf.abs((tf.cast(places, tf.float64) - centres + 0.5) * (1 / stretch))
    counts = (distances < how.support) & (places < length)
    weights = tf.where(counts, how.weight(distances), tf.zeros_like(distances))
    weights /= tf.cumsum(weights)[-1]  # summed in Pillow's order
    weights = tf.cast(weights * _ONE + 0.5 * tf.sign(weights), tf.int32)[..., None, None]
    places = tf.minimum(places, length - 1)

    def tapped(tap: tf.Tensor) -> tf.Tensor:
        return weights[tap] * tf.cast(tf.gather(pixels, places[tap]), tf.int32)

    # A tap at a time, since all at once would take many times a photo's memory.
    _, total = tf.while_loop(
        lambda tap, _: tap < taps,
        lambda tap, total: (tap + 1, total + tapped(tap)),
        (1, tapped(0) + _ONE // 2),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None] * 3)),
        parallel_iterations=1,
    )
    return tf.cast(tf.clip_by_value(total // _ONE, 0, 255), tf.uint8)
