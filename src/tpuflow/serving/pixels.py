"""Turns images that are given as pixels into a file's content, which is what processors read."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tpuflow.core.errors import InputError


def as_stored(value: Any, reads_images: bool) -> Any:
    """A Pillow image, or an array of pixels, becomes a file's content."""
    if getattr(value, "ndim", 0) and not reads_images:
        return value.tolist()
    if getattr(value, "ndim", 0) in (2, 3):
        pixels = np.asarray(value)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        is_bytes = pixels.dtype.kind in "iu" and pixels.min() >= 0 and pixels.max() <= 255
        if pixels.ndim == 3 and pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
            pixels, is_bytes = (pixels * 255).round(), True
        if pixels.ndim == 3 and not (is_bytes and pixels.shape[2] <= 4):
            raise InputError(
                f"An image is a {pixels.dtype} array {pixels.shape}. Give (height, width, "
                "channels), of whole numbers from 0 to 255 or of floats from 0 to 1."
            )
        value = Image.fromarray(
            pixels.astype(np.uint8) if is_bytes and value.dtype != np.uint16 else pixels
        )
    if not isinstance(value, Image.Image):
        return value
    image = ImageOps.exif_transpose(value)
    image.save(content := io.BytesIO(), "PNG" if image.mode in ("P", "LA") else "TIFF")
    return content.getvalue()
