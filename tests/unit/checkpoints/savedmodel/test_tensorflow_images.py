"""TensorFlow gives the very pixels that Pillow does, or an error."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Column, Framing
from tpuflow.data import images

pytestmark = pytest.mark.full
LONG = pytest.mark.long
XMP = b'<x:xmpmeta><rdf:Description \xc3\xa9 tiff:Orientation="6"/></x:xmpmeta>'


def noise(width, height, mode="RGB"):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 4), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def saved(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x10F: "a camera's maker"} | ({0x112: orientation} if orientation else {}))
    return tags.tobytes()


def with_text(key, text, **options):
    (info := PngImagePlugin.PngInfo()).add_itxt(key, text, **options)
    return saved(noise(30, 20), "PNG", pnginfo=info)


def usual_files():
    import tensorflow as tf

    sizes = (
        (16, 12),
        (1, 1),
        (7, 300),
        (2, 500),
        (40, 60),
        (40, 61),
        (63, 64),
        (64, 65),
        (129, 131),
        (257, 300),
        (700, 530),
    )
    for size, kind in itertools.product(sizes, ("JPEG", "PNG")):
        yield saved(noise(*size), kind)
    for subsampling, progressive, side in itertools.product(range(3), (0, 1), (33, 75, 290)):
        yield saved(noise(side, side + 3), "JPEG", subsampling=subsampling, progressive=progressive)
    for turn, kind in itertools.product(range(10), ("JPEG", "PNG")):
        yield saved(noise(90, 71), kind, exif=exif(turn, "<>"[turn % 2]))
    for tags in (b"", exif(0), exif(3)):
        yield saved(noise(30, 20), "JPEG", xmp=XMP, exif=tags)
    yield with_text("XML:com.adobe.xmp", XMP.decode())
    yield saved(noise(150, 140, "L"), "JPEG")
    yield saved(noise(150, 140), "JPEG", keep_rgb=True, comment=b"\xff\xda\xff\xe1")
    yield saved(noise(90, 70), "MPO", save_all=True, append_images=[noise(20, 20)])
    for mode in ("1", "L", "LA", "P", "RGBA"):
        yield saved(noise(16, 12, mode), "PNG")
    yield saved(noise(16, 12).quantize(4), "PNG", bits=2, transparency=1)
    for image in (noise(16, 12, "L"), noise(16, 12)):
        yield saved(image, "PNG", transparency=image.getpixel((3, 3)))
    yield saved(noise(16, 12).quantize(4), "PNG", bits=2)
    for channels in (2, 3, 4):  # which Pillow cannot write in 16 bits
        deep = np.random.default_rng(0).integers(0, 65536, (12, 16, channels), np.uint16)
        yield tf.io.encode_png(deep).numpy()
    for most in (1, 200, 4000, 65536):
        deep = np.random.default_rng(0).integers(0, most, (20, 30), np.uint16)
        yield saved(Image.fromarray(deep), "PNG")


def decoded(files, column, depth):
    import tensorflow as tf

    from tpuflow.checkpoints.savedmodel.images import decode_all

    decode = tf.function(lambda it: decode_all(it, column, depth), autograph=False)
    return [it.numpy() for it in decode(tf.constant(files))]


@pytest.mark.parametrize(
    ("shape", "framing", "depth"),
    [
        ((12, 16, 3), None, images.Depth({}, "model")),
        pytest.param(
            (14, 14, 3),
            Framing(share=0.875, keeps_aspect=True, resample=3),
            ({}, "image"),
            marks=LONG,
        ),
        pytest.param((9, 9, 1), Framing(resample=1), ({"int": (0, 4095)}, "model"), marks=LONG),
        pytest.param((224, 224, 3), Framing(share=0.9), ({}, "model"), marks=LONG),
    ],
)
def test_the_pixels_are_pillows(shape, framing, depth):
    column, depth = Column(kind="image", shape=shape, framing=framing), images.Depth(*depth)
    files = list(usual_files())
    for number, (file, *found) in enumerate(
        zip(files, *decoded(files, column, depth), strict=True)
    ):
        try:
            right = images.decode(file, column, depth, {})[0]
        except images.BadImage:
            assert found[1], number
        else:
            assert not found[1], number
            np.testing.assert_array_equal(found[0], right, str(number))


@LONG
def test_what_would_be_read_otherwise_is_an_error():
    image = noise(40, 30)
    files = [
        (b"", "empty"),
        (b"hi", "no JPEG or PNG"),
        (saved(image, "WEBP"), "no JPEG or PNG"),
        (saved(image.convert("CMYK"), "JPEG"), "CMYK"),
        (saved(image, "PNG", save_all=True, append_images=[image.rotate(9)]), "animated"),
        (saved(image, "JPEG")[:100], "damaged"),
        (saved(image, "PNG")[:300], "damaged"),
        (saved(image, "JPEG", exif=exif(6)[:20]), "orientation"),
        (with_text("XML:com.adobe.xmp", XMP.decode(), zip=True), "orientation"),
        (with_text("Raw profile type exif", f"\nexif\n1\n{exif(6).hex()}"), "orientation"),
        (saved(Image.new("1", (6000, 6000)), "PNG"), "33,554,432 pixels"),
    ]
    column, depth = Column(kind="image", shape=(8, 8, 3)), images.Depth({}, "model")
    _, errors = decoded([file for file, _ in files], column, depth)
    for error, (_, said) in zip(errors, files, strict=True):
        assert said in error.decode()
    with pytest.raises(Exception, match=r"Invalid JPEG|Uncompress failed"):
        decoded([saved(image, "JPEG")[:-200]], column, depth)
    with pytest.raises(InputError, match="resample: 0"):
        decoded([b""], column.model_copy(update={"framing": Framing(resample=0)}), depth)
