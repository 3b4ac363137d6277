"""Reads the serialized examples in TFDS's three file formats, without TensorFlow."""

import itertools
from collections.abc import Callable, Iterator

import pyarrow.parquet as pq

from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.data.formats import tfrecord
from tpuflow.data.formats.contract import BadFile, BadRow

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
        for record in tfrecord.records(file):
            if isinstance(record, BadRow):
                raise ValueError("a record fails its checksum")
            yield record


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
    except (BadFile, ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(
            f"{uri} is missing or damaged: {error}. Copy it again, or generate it as array_record."
        ) from None
