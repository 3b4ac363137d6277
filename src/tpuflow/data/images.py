"""Decodes images as people save them into arrays of one shape."""

import contextlib
import io
import math
import re
import statistics
import threading
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tpuflow.core.schema import Column, Framing, Span
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.splitting.keys import hash_of

MAX_PIXELS = 250_000_000
HUGE_PIXELS, STRIP_PIXELS = 2**25, 2**22
DEFAULT_SIDE, MAX_ASPECT = 224, 200
_LAST_SCAN = b"\xff\xda"  # in a JPEG file, pixels alone follow it
_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_PIXELS = "(pixels)"  # in place of a column's name, among facts
_one_at_a_time = threading.Lock()
SAMPLE = 64  # images that decide the size
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
SUFFIXES = re.compile(r"jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[bgp]m|avif|jp2|hei[cf]")

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS stands in for it, with a clearer message


class Depth(NamedTuple):
    """The values of black and white, in images that have more than 8 bits."""

    spans: dict[str, Span]
    # A model that has no spans, of 0.1.0 or from the Hub, takes each image by its own brightest.
    fixed_by: Literal["", "model", "image"]


class BadImage(Exception):
    """The message says what is wrong with the file."""


def has_suffix(path: str) -> bool:
    return "." in path and bool(SUFFIXES.fullmatch(path.rpartition(".")[2].strip().lower()))


def is_image(content: bytes) -> bool:
    try:
        return bool(_open(content))
    except BadImage:
        return False


def column_for(request: Request, shape: tuple[int, ...]) -> Column:
    return Column(kind="image", shape=shape, framing=request.framing)


def decode(content: bytes, column: Column, depth: Depth, facts: Facts) -> tuple[np.ndarray, int]:
    """Return the pixels, and a hash that copies share, at any size and under any metadata.

    What the image shows of the dataset's depth is added to `facts`.
    """
    height, width, channels = column.shape
    image, side = _open(content), max(height, width)
    try:
        is_jpeg = image.format in ("JPEG", "MPO")
        if not column.framing or image.width * image.height > HUGE_PIXELS:
            image.draft(None, (2 * side, 2 * side))  # lets a JPEG skip detail that would be lost
        is_huge = image.width * image.height > HUGE_PIXELS
        with _one_at_a_time if is_huge else contextlib.nullcontext():
            if is_huge:
                image = _shrunk(image, side, lambda strip: _flatten(strip, depth, facts))
            image = _flatten(ImageOps.exif_transpose(image), depth, facts)
        if is_jpeg or is_huge:
            payload = content[max(0, content.rfind(_LAST_SCAN)) * is_jpeg :]
        else:
            payload = image.convert("RGB").tobytes()
        image = _framed(image.convert("L" if channels == 1 else "RGB"), width, height, column)
    except (MemoryError, BadImage):  # the first is no fault of the image
        raise
    except Exception as error:  # each of Pillow's decoders raises kinds of its own
        raise BadImage(f"damaged image: {error}") from None
    return np.asarray(image).reshape(column.shape), hash_of(payload)


def _framed(image: Image.Image, width: int, height: int, column: Column) -> Image.Image:
    """With the roundings of `transformers`."""
    how = column.framing or Framing()
    wide, high = (int(side / how.share + 1e-6) for side in (width, height))
    if how.keeps_aspect:
        if max(image.size) > MAX_ASPECT * (shorter := min(image.size)):
            raise BadImage(f"it is over {MAX_ASPECT} times as long as it is wide")
        wide, high = (int(wide * side / shorter) for side in image.size)
    left, top = (wide - width) // 2, (high - height) // 2
    return image.resize((wide, high), how.resample).crop((left, top, left + width, top + height))


def depths_of(contents: Iterable[bytes | None]) -> Facts:
    """Return what a sample shows of the dataset's depth."""
    facts = Facts()
    for content in contents:
        with contextlib.suppress(Exception):  # the image is reported when its row is read
            image = _open(content or b"")
            if image.mode[0] in "IF" and image.width * image.height <= HUGE_PIXELS:
                _flatten(image, Depth({}, ""), facts)
    return facts


def depth_for(request: Request, sampled: Facts) -> Depth:
    """That of the model which is to read the images, or else the least that holds all of them."""
    if request.is_for_a_model:
        return Depth(request.table.pixels, "model") if request.table else Depth({}, "image")
    ends = [
        fact.split() for facts in (sampled, request.facts or {}) for fact in facts.get(_PIXELS, ())
    ]
    values = {
        kind: [0, *(float(end) for limits, end in ends if limits == kind)]
        for kind, _ in sorted(ends)
    }
    return Depth({kind: (min(limits), max(limits)) for kind, limits in values.items()}, "")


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


def _shrunk(
    image: Image.Image, side: int, flatten: Callable[[Image.Image], Image.Image]
) -> Image.Image:
    """A strip at a time, for every conversion of the whole would copy a gigabyte."""
    factor = max(1, min(image.size) // (4 * side))
    small = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    rows = factor * max(1, STRIP_PIXELS // image.width // factor)
    for top in range(0, image.height, rows):
        strip = flatten(image.crop((0, top, image.width, min(image.height, top + rows))))
        small.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    small.info["exif"] = image.getexif().tobytes()
    image.close()
    return small


def _flatten(image: Image.Image, depth: Depth, facts: Facts) -> Image.Image:
    """Scale deep pixels to 8 bits, which `convert` would clip, and put transparency on white."""
    if image.mode[0] in "IF":
        return Image.fromarray(_scaled(image, depth, facts).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _scaled(image: Image.Image, depth: Depth, facts: Facts) -> np.ndarray:
    kind = "float" if image.mode == "F" else "int"
    pixels = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    least, most = float(pixels.min()), float(pixels.max())
    steps = _WHITES[kind == "int" :]

    def reach(value: float) -> float:
        return next((step for step in steps if value <= step), 0) or 2.0 ** math.ceil(
            math.log2(value)
        )

    ends = [reach(most), *([-reach(-least)] if least < 0 else [])]
    facts.setdefault(_PIXELS, {}).update({f"{kind} {end}": "" for end in ends})
    black, white = depth.spans.get(kind) or (0, 1 if kind == "float" else 65535)
    if depth.fixed_by == "image":
        white = 255 if reach(most) == 255 or (kind == "float" and most > 1) else white
    elif depth.fixed_by == "model" and (least < black or most > white):
        raise BadImage(
            f"its pixels reach {least:g} to {most:g}, and the model's {black:g} to {white:g}"
        )
    elif depth.fixed_by == "model" and kind == "int" and kind not in depth.spans and 0 < most < 256:
        raise BadImage("it has 16 bits but no pixel above 255, and the model knows only 8 bits")
    if kind == "int":
        return (pixels - black) * 256 // (white - black + 1)
    return ((pixels - black) * 255 / (white - black)).round()
