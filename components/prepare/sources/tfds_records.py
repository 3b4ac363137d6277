"""Reads the serialized examples in TFDS's three file formats, without TensorFlow."""

import itertools
import struct
from collections.abc import Callable, Iterator

import google_crc32c
import pyarrow.parquet as pq

from tpuflow.core import storage
from tpuflow.core.errors import InputError

_RECORDS_AT_ONCE = 64


def _parquet(uri: str) -> Iterator[bytes]:
    with storage.open_file(uri) as file:
        for batch in pq.ParquetFile(file).iter_batches(_RECORDS_AT_ONCE, use_threads=False):
            yield from batch.column("data").to_pylist()


def _array_record(uri: str) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with storage.local_copy(uri) as path:
        reader = ArrayRecordReader(path)
        try:
            count = reader.num_records()
            for start in range(0, count, _RECORDS_AT_ONCE):
                yield from reader.read(start, min(count, start + _RECORDS_AT_ONCE))
        finally:
            reader.close()


def _tfrecord(uri: str) -> Iterator[bytes]:
    with storage.open_file(uri) as file:

        def checked(content: bytes) -> bytes:
            crc = google_crc32c.value(content)
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
            if file.read(4) != struct.pack("<I", masked):
                raise ValueError("a record fails its checksum")
            return content

        while header := file.read(8):
            yield checked(file.read(int.from_bytes(checked(header), "little")))


READERS: dict[str, Callable[[str], Iterator[bytes]]] = {
    "parquet": _parquet,
    "array_record": _array_record,
    "tfrecord": _tfrecord,
}


def read_records(uri: str, file_format: str, skip: int, take: int) -> Iterator[bytes]:
    found = 0
    try:
        for record in itertools.islice(READERS[file_format](uri), skip, skip + take):
            found += 1
            yield record
        if found < take:
            raise ValueError("it ends early")
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(
            f"{uri} is missing or damaged: {error}. Copy it again, or generate it as array_record."
        ) from None
