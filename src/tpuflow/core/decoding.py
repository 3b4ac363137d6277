"""Which encoding a text file has. Whoever reads it then decodes strictly."""

import re

import charset_normalizer

_UNICODE = [
    "ascii",
    "utf_8",
    "utf_16",
    "utf_16_be",
    "utf_16_le",
    "utf_32",
    "utf_32_be",
    "utf_32_le",
]
_WESTERN_UTF8 = re.compile(rb"[\xc2\xc3\xc5][\x80-\xbf]|\xe2[\x80-\x82][\x80-\xbf]|\xf0\x9f")


def encoding_of(start: bytes, given: str = "") -> str:
    """`given` is for text that is not Unicode, and `start` must end with a whole character."""
    # UTF-8 with one bad byte is valid Windows-1252 too, but would be read as nonsense.
    others = [] if given or start.isascii() or _WESTERN_UTF8.search(start) else ["cp1252"]
    found = charset_normalizer.from_bytes(
        start, steps=16, cp_isolation=_UNICODE + others, preemptive_behaviour=False
    ).best()
    return found.encoding if found and found.encoding != "ascii" else given or "utf_8"
