"""The checksum of TFRecord files, which TensorBoard's event files are too."""

import struct

import google_crc32c


def masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
