"""Scalars as TensorBoard event files. Storage cannot append, so each batch of them is a file.

An event is four fields of a protocol buffer, which spares every worker TensorBoard's own imports.
"""

import re
import struct
import time
from collections.abc import Mapping

from tpuflow.core import storage
from tpuflow.core.crc import masked_crc
from tpuflow.runs.artifacts import Run

FOLDER = "tensorboard"
_NAME = re.compile(r"events\.out\.tfevents\.\d+\.step-(\d+)(\.\w+)?")


class Events:
    def __init__(self, run: Run, resumed_from: int) -> None:
        """No file holds steps from both sides of a checkpoint, so the later ones can go."""
        self._run, self._held, self._first_step = run, bytearray(), 0
        for name in storage.children(run.uri(FOLDER)):
            if (match := _NAME.fullmatch(name)) and int(match[1]) > resumed_from:
                run.folder.remove(f"{FOLDER}/{name}")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        now = b"\x09" + struct.pack("<d", time.time())
        if not self._held:
            self._first_step = step
            self._held += _record(now + _field(3, b"brain.Event:2"))
        values = b"".join(
            _field(1, _field(1, tag.encode()) + b"\x15" + struct.pack("<f", min(value, 3e38)))
            for tag, value in scalars.items()
        )
        self._held += _record(now + b"\x10" + _varint(step) + _field(5, values))

    def flush(self, suffix: str = "") -> None:
        """`suffix` tells a second file of one step from the first."""
        if self._held:
            name = f"events.out.tfevents.{int(time.time())}.step-{self._first_step:010}{suffix}"
            storage.write(self._run.uri(FOLDER, name), bytes(self._held))
            self._held.clear()


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + masked_crc(length) + event + masked_crc(event)
