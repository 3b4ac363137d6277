"""Reads in TensorFlow what its decoders leave out: a file's size, depth and orientation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

UNCLEAR = -1  # an orientation that Pillow may read otherwise
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_PNG_XMP = b"XML:com.adobe.xmp\0"
_XMP_ORIENTATION = r'^\C*?tiff:Orientation(?:="|>)([0-9])\C*$'
_ORIENTATION, _SHORT = 0x112, 3  # a tag of EXIF, and its type
_APP1, _SCAN = 0xE1, 0xDA
_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive


class Header(NamedTuple):
    height: tf.Tensor  # 0 where the header is damaged
    width: tf.Tensor
    bits: tf.Tensor
    channels: tf.Tensor  # as stored, with 0 for a palette
    has_alpha: tf.Tensor
    orientation: tf.Tensor
    is_unusual: tf.Tensor


class _Bytes:
    """Reads zeros beyond the end, so that a damaged file does not fail its whole batch."""

    def __init__(self, content: tf.Tensor) -> None:
        self._content, self.size = content, tf.cast(tf.strings.length(content), tf.int64)
        self._values = tf.io.decode_raw(content + b"\0", tf.uint8)

    def number(self, at: Any, size: int, is_little: Any = False) -> tf.Tensor:
        places = tf.minimum(tf.cast(at, tf.int64)[..., None] + list(range(size)), self.size)
        powers = 256 ** np.arange(size, dtype=np.int64)
        digits = tf.cast(tf.gather(self._values, places), tf.int64)
        return tf.reduce_sum(digits * tf.where(is_little, powers, powers[::-1]), -1)

    def text(self, at: tf.Tensor, size: Any) -> tf.Tensor:
        sizes = tf.maximum(tf.zeros_like(at) + size, 0)
        return tf.strings.substr(self._content, tf.minimum(at, self.size), sizes)

    def has(self, at: tf.Tensor, start: bytes) -> tf.Tensor:
        return self.text(at, len(start)) == start

    def chain(self, first: int, goes_on: Callable[..., Any], step: Callable[..., Any]) -> tf.Tensor:
        """Return where each of the file's segments begins."""
        [starts] = tf.while_loop(
            lambda found: (found[-1] < self.size) & goes_on(found[-1]),
            lambda found: [tf.concat([found, [found[-1] + step(found[-1])]], 0)],
            [tf.constant([first], tf.int64)],
            shape_invariants=[tf.TensorShape([None])],
        )
        return starts


def of_jpeg(content: tf.Tensor) -> Header:
    file = _Bytes(content)
    starts = file.chain(
        2,
        lambda at: (file.number(at, 1) == 0xFF) & (file.number(at + 1, 1) != _SCAN),
        lambda at: tf.where(file.number(at + 1, 1) != 0xFF, 2 + file.number(at + 2, 2), 1),
    )
    markers, sizes = file.number(starts + 1, 1), file.number(starts + 2, 2) - 2

    def payloads(start: bytes) -> tf.Tensor:
        are_such = (markers == _APP1) & file.has(starts + 4, start)
        return file.text(starts[are_such] + 4 + len(start), sizes[are_such] - len(start))

    frames = starts[tf.reduce_any(markers[:, None] == _FRAMES, 1)]
    frame, is_whole = tf.reduce_sum(frames), file.number(starts[-1], 2) == 0xFF00 + _SCAN
    bits, channels = file.number(frame + 4, 1), file.number(frame + 9, 1)
    return Header(
        height=file.number(frame + 5, 2) * tf.cast(is_whole, tf.int64),
        width=file.number(frame + 7, 2),
        bits=bits,
        channels=channels,
        has_alpha=tf.constant(False),
        orientation=_orientation(tf.strings.reduce_join(payloads(_EXIF)), payloads(_XMP)),
        is_unusual=(tf.size(frames) != 1) | (bits != 8) | ((channels != 1) & (channels != 3)),
    )


def of_png(content: tf.Tensor) -> Header:
    file = _Bytes(content)
    starts = file.chain(
        8, lambda at: ~file.has(at + 4, b"IEND"), lambda at: 12 + file.number(at, 4)
    )
    kinds, sizes = file.text(starts + 4, 4), file.number(starts, 4)

    def payloads(are_such: tf.Tensor) -> tf.Tensor:
        return file.text(starts[are_such] + 8, sizes[are_such])

    is_xmp = (kinds == b"iTXt") & file.has(starts + 8, _PNG_XMP + b"\0")  # and not compressed
    hidden = (_PNG_XMP, b"Raw profile type exif\0", b"exif\0", b"xmp\0")
    is_hidden = tf.reduce_any([file.has(starts + 8, key) & ~is_xmp for key in hidden])
    exifs = payloads(kinds == b"eXIf")
    orientation = _orientation(tf.strings.reduce_join(exifs), payloads(is_xmp))
    is_whole = (kinds[0] == b"IHDR") & (kinds[-1] == b"IEND")
    bits = file.number(24, 1)
    channels = tf.gather(tf.constant([1, 0, 3, 0, 2, 0, 4, 0], tf.int64), file.number(25, 1) % 8)
    has_key = tf.reduce_any(kinds == b"tRNS")
    # Pillow and libpng compare a transparent colour in different depths.
    has_odd_key = has_key & (channels != 0) & (bits != 8)
    return Header(
        height=file.number(20, 4) * tf.cast(is_whole, tf.int64),
        width=file.number(16, 4),
        bits=bits,
        channels=channels,
        has_alpha=has_key | (channels == 2) | (channels == 4),
        orientation=tf.where(is_hidden | (tf.size(exifs) > 1), UNCLEAR, orientation),
        is_unusual=has_odd_key | tf.reduce_any(kinds == b"acTL"),
    )


def _orientation(exif: tf.Tensor, xmps: tf.Tensor) -> tf.Tensor:
    """That of EXIF, or else that of the last XMP."""
    xmp = tf.concat([[""], xmps], 0)[-1]
    digit = tf.strings.regex_replace(xmp, _XMP_ORIENTATION, r"\1")
    digit = tf.where(tf.strings.regex_full_match(xmp, _XMP_ORIENTATION), digit, "1")

    tiff = _Bytes(exif)
    is_little = tiff.number(0, 4) == int.from_bytes(b"II*\0")
    is_tiff = is_little | (tiff.number(0, 4) == int.from_bytes(b"MM\0*"))
    first = tiff.number(4, 4, is_little)
    count = tiff.number(first, 2, is_little)
    entries = first + 2 + 12 * tf.range(count)
    tags, types = (tiff.number(entries + at, 2, is_little) for at in (0, 2))
    counts, offsets = (tiff.number(entries + at, 4, is_little) for at in (4, 8))
    is_it = tags == _ORIENTATION
    # Pillow stops at an entry whose values lie beyond the end.
    widths = tf.constant([0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 0], tf.int64)
    sizes = counts * tf.gather(widths, tf.minimum(types, 17))
    is_cut = tf.cumsum(tf.cast((sizes > 4) & (offsets + sizes > tiff.size), tf.int32)) > 0
    is_odd = tf.reduce_any(is_it & (is_cut | (types != _SHORT) | (counts != 1)))
    values = tf.cast(tiff.number(entries[is_it] + 8, 2, is_little), tf.int32)
    is_clear = is_tiff & (first + 2 + 12 * count <= tiff.size) & ~is_odd
    found = tf.concat([[tf.strings.to_number(digit, tf.int32)], values], 0)[-1]
    return tf.where(is_clear | (tiff.size == 0), found, UNCLEAR)
