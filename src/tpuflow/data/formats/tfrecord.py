"""TFRecord files of `tf.train.Example`, read without TensorFlow."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from tpuflow.core.crc import masked_crc
from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import (
    MAX_RECORD_BYTES,
    BadFile,
    BadRow,
    Batch,
    ByteRange,
    Opened,
    gathered,
)


def batches(opened: Opened) -> Iterator[Batch]:
    from tensorflow_datasets.proto import tf_example_pb2

    def parsed(record: bytes | BadRow) -> tuple[Any, int]:
        if isinstance(record, BadRow):
            return record, 0
        try:
            features = tf_example_pb2.Example.FromString(record).features.feature
        except DecodeError:
            return BadRow("it is no tf.train.Example"), 0
        return {name: _value(feature) for name, feature in features.items()}, len(record)

    return gathered(map(parsed, records(unpacking.unpacked(opened.file))), 1)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    return iter(())


def records(file: Any) -> Iterator[bytes | BadRow]:
    while header := file.read(8):
        if file.read(4) != masked_crc(header):
            raise BadFile("it is damaged, or is no TFRecord file")
        if (size := int.from_bytes(header, "little")) > MAX_RECORD_BYTES:
            raise BadFile(f"it has a record of over {MAX_RECORD_BYTES >> 20} MB")
        content, checksum = file.read(size), file.read(4)
        if len(checksum) < 4:
            raise BadFile("it is cut short")
        yield content if checksum == masked_crc(content) else BadRow("it fails its checksum")


def _value(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    values = list(getattr(feature, kind).value) if kind else []
    if kind == "bytes_list":
        values = list(map(_text_or_bytes, values))
    return values if len(values) > 1 else values[0] if values else None


def _text_or_bytes(value: bytes) -> str | bytes:
    try:
        return value if b"\0" in value else value.decode()
    except UnicodeDecodeError:
        return value
