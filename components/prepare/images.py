"""Decodes images as people save them into arrays of one shape."""

import io
import re
import statistics
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageOps

from tpuflow.core.schema import Column

MAX_PIXELS = 250_000_000
DEFAULT_SIDE = 224
SAMPLE = 64  # images that decide the size
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
SUFFIXES = re.compile(r"jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[bgp]m|avif|jp2|hei[cf]")

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS stands in for it, with a clearer message


class BadImage(Exception):
    """The message says what is wrong with the file."""


def has_suffix(path: str) -> bool:
    return "." in path and bool(SUFFIXES.fullmatch(path.rpartition(".")[2].strip().lower()))


def is_image(content: bytes) -> bool:
    try:
        return bool(_open(content))
    except BadImage:
        return False


def decode(content: bytes, column: Column) -> np.ndarray:
    height, width, channels = column.shape
    image = _open(content)
    try:
        side = max(height, width)
        image.draft(None, (2 * side, 2 * side))  # lets a large JPEG skip detail that would be lost
        image = _flatten(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    except MemoryError:  # which is no fault of the image
        raise
    except Exception as error:  # each of Pillow's decoders raises kinds of its own
        raise BadImage(f"damaged image: {error}") from None
    return np.asarray(image).reshape(column.shape)


def usual_size(contents: Iterable[bytes]) -> tuple[int, int]:
    """Return the height and width that suit a sample: their own if small and alike."""
    sizes = []
    for content in contents:
        try:
            sizes.append(_open(content).size[::-1])
        except BadImage:
            continue
    if len(set(sizes)) == 1 and max(sizes[0]) <= DEFAULT_SIDE:
        return sizes[0]
    side = min(DEFAULT_SIDE, statistics.median_low(map(min, sizes))) if sizes else DEFAULT_SIDE
    return side, side


def _open(content: bytes) -> Image.Image:
    if not content:
        raise BadImage("the file is empty")
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
    except Exception:
        if content[4:11] in (b"ftyphei", b"ftypmif"):
            raise BadImage("HEIC cannot be read; save it as JPEG or PNG") from None
        raise BadImage("not an image, or its start is damaged") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"{image.width}x{image.height} is over {MAX_PIXELS:,} pixels")
    return image


def _flatten(image: Image.Image) -> Image.Image:
    """Scale deep pixels to 8 bits, which `convert` would clip, and put transparency on white."""
    if image.mode.startswith("I"):
        pixels = np.asarray(image).clip(0, 65535)
        return Image.fromarray((pixels if pixels.max() < 256 else pixels >> 8).astype(np.uint8))
    if image.mode == "F":
        pixels = np.nan_to_num(np.asarray(image))
        pixels = pixels * 255 if pixels.max() <= 1 else pixels
        return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
