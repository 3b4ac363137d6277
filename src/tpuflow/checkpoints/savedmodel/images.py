"""JPEG and PNG files in TensorFlow, as the very pixels that `data/images.py` gives, or an error."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpuflow.checkpoints.savedmodel import image_headers, refusal
from tpuflow.checkpoints.savedmodel.image_headers import UNCLEAR, Header
from tpuflow.checkpoints.savedmodel.resizing import FILTERS, resized
from tpuflow.core.schema import Column, Framing
from tpuflow.data.images import HUGE_PIXELS, MAX_ASPECT, MAX_PIXELS, Depth

Decoded = tuple[tf.Tensor, tf.Tensor]  # pixels, and an error or an empty text
_DRAFT_RATIOS = (1, 2, 4, 8)
_LUMA = (19595, 38470, 7471)  # in 16 bits


def decode_all(files: tf.Tensor, column: Column, depth: Depth) -> Decoded:
    if (resample := (column.framing or Framing()).resample) not in FILTERS:
        raise refusal(f"the image processor's filter (resample: {resample})")
    specs = tf.TensorSpec(column.shape, tf.uint8), tf.TensorSpec([], tf.string)
    return tf.map_fn(_Decoder(column, depth).decode, files, fn_output_signature=specs)


class _Decoder:
    def __init__(self, column: Column, depth: Depth) -> None:
        self._column, self._depth = column, depth

    def decode(self, content: tf.Tensor) -> Decoded:
        is_jpeg = tf.strings.substr(content, 0, 3) == b"\xff\xd8\xff"
        is_png = tf.strings.substr(content, 0, 8) == b"\x89PNG\r\n\x1a\n"
        return self._unless(
            [(content == "", "the file is empty"), (~is_jpeg & ~is_png, "it is no JPEG or PNG")],
            lambda: self._decoded(content, is_jpeg),
        )

    def _unless(self, faults: Sequence[tuple[Any, str]], go_on: Callable[[], Decoded]) -> Decoded:
        error = tf.constant("")
        for is_so, why in reversed(faults):
            error = tf.where(is_so, why, error)
        return tf.cond(error == "", go_on, lambda: (tf.zeros(self._column.shape, tf.uint8), error))

    def _decoded(self, content: tf.Tensor, is_jpeg: tf.Tensor) -> Decoded:
        header = tf.cond(
            is_jpeg, lambda: image_headers.of_jpeg(content), lambda: image_headers.of_png(content)
        )
        sides = tf.stack([header.height, header.width])
        area = tf.reduce_prod(tf.cast(sides, tf.float64))
        # The halvings that Pillow's `draft` lets a JPEG's decoder make.
        room = tf.reduce_min(sides) // (2 * max(self._column.shape[:2]))
        drafts = is_jpeg & ((area > HUGE_PIXELS) | (not self._column.framing))
        halvings = tf.reduce_sum(tf.cast(drafts & (room >= _DRAFT_RATIOS[1:]), tf.int32))
        drafted = -(-sides // 2 ** tf.cast(halvings, tf.int64))
        is_huge = (area > MAX_PIXELS) | (tf.reduce_prod(drafted) > HUGE_PIXELS)

        def jpeg(ratio: int) -> Decoded:
            pixels = tf.io.decode_jpeg(content, 3, ratio, dct_method="INTEGER_ACCURATE")
            return pixels, tf.constant("")

        def framed() -> Decoded:
            each = [functools.partial(jpeg, ratio) for ratio in _DRAFT_RATIOS]
            each += [lambda: _png(content, header), lambda: self._deep_png(content)]  # type: ignore[list-item]
            is_deep = tf.cast((header.bits == 16) & (header.channels == 1), tf.int32)
            chosen = tf.where(is_jpeg, halvings, len(_DRAFT_RATIOS) + is_deep)
            pixels, error = tf.switch_case(chosen, each)
            return self._framed(_upright(pixels, header), error)

        unusual = "it is CMYK, animated or of another rare kind; save it as an RGB JPEG or PNG"
        faults = [
            (area == 0, "damaged image"),
            (header.is_unusual, unusual),
            (header.orientation == UNCLEAR, "its orientation is unclear; save it without EXIF"),
            (is_huge, f"it has over {HUGE_PIXELS:,} pixels"),
        ]
        return self._unless(faults, framed)

    def _deep_png(self, content: tf.Tensor) -> Decoded:
        values = tf.cast(tf.io.decode_png(content, 1, tf.uint16), tf.int32)
        most, spans = tf.reduce_max(values), self._depth.spans
        black, white = map(int, spans.get("int") or (0, 65535))
        error: Any = ""
        if self._depth.fixed_by == "image":
            white = tf.where(most <= 255, 255, white)
        elif "int" in spans:
            error = tf.where(most > white, f"its pixels exceed the model's {white}", "")
        else:
            why = "it has 16 bits but no pixel above 255, and the model knows only 8 bits"
            error = tf.where((most > 0) & (most < 256), why, "")
        grey = tf.clip_by_value((values - black) * 256 // (white - black + 1), 0, 255)
        return tf.tile(tf.cast(grey, tf.uint8), [1, 1, 3]), tf.convert_to_tensor(error)

    def _framed(self, pixels: tf.Tensor, error: tf.Tensor) -> Decoded:
        (height, width, channels), how = self._column.shape, self._column.framing or Framing()
        sides = tf.shape(pixels)[:2]
        size = tf.constant([int(side / how.share + 1e-6) for side in (height, width)])
        faults = [(error != "", error)]
        if how.keeps_aspect:
            is_long = tf.reduce_max(sides) > MAX_ASPECT * tf.reduce_min(sides)
            faults.append((is_long, f"it is over {MAX_ASPECT} times as long as it is wide"))
            size = size[1] * sides // tf.reduce_min(sides)
        if channels == 1:
            luma = tf.reduce_sum(tf.cast(pixels, tf.int32) * _LUMA, 2, keepdims=True)
            pixels = tf.cast((luma + 2**15) // 2**16, tf.uint8)

        def cropped() -> Decoded:
            found = resized(pixels, size, (height, width), FILTERS[how.resample])
            return tf.reshape(found, self._column.shape), error

        return self._unless(faults, cropped)


def _png(content: tf.Tensor, header: Header) -> Decoded:
    """On white, with the rounding of Pillow's `alpha_composite`."""

    def on_white() -> tf.Tensor:
        colours, alpha = tf.split(tf.cast(tf.io.decode_png(content, 4), tf.int32), [3, 1], 2)
        mixed = 128 * (colours * alpha + 255 * (255 - alpha) + 128)
        return tf.cast((mixed // 256 + mixed) // 2**15, tf.uint8)

    # The alpha that TensorFlow adds to a file of under 8 bits is not opaque.
    return tf.cond(header.has_alpha, on_white, lambda: tf.io.decode_png(content, 3)), tf.constant(
        ""
    )


def _upright(pixels: tf.Tensor, header: Header) -> tf.Tensor:
    def is_among(*orientations: int) -> tf.Tensor:
        return tf.reduce_any(header.orientation == orientations)

    turned = tf.cond(is_among(5, 6, 7, 8), lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
    flips = tf.stack([is_among(3, 4, 7, 8), is_among(2, 3, 6, 7)])
    return tf.reverse(turned, tf.where(flips)[:, 0])
