"""Reads the blocks of Parquet shards in one request each, once the footer is cached."""

import bisect
import collections
import contextlib
import io
import threading
from collections.abc import Iterator, Sequence
from typing import IO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import parquet_file, storage
from tpuflow.core.errors import TpuflowError

TAIL_BYTES = 2**17  # enough for most footers, so that their length takes no request of its own
FOOTER_BYTES = 2**24  # that are cached, as stored. Parsed, they take about ten times as much
GAP_BYTES = 2**18  # between two wanted columns, which cost less to read than another request
LOCKS = 256


class ShardReader:
    """Any number of threads may share one."""

    def __init__(self) -> None:
        self._footers = collections.OrderedDict[str, pq.FileMetaData]()  # least recent first
        self._cached_bytes, self._lock = 0, threading.Lock()
        # So that threads that begin a shard together fetch its footer once.
        self._fetching = collections.defaultdict[int, threading.Lock](threading.Lock)

    def read(self, uri: str, block: int | None, columns: list[str] | None) -> pa.Table:
        """None stands for all blocks, or all columns."""
        with _explained(uri):
            footer = self._footer(uri)
            groups = range(footer.num_row_groups) if block is None else [block]
            file = _Fetched(uri, _byte_ranges(footer, groups, columns))
            parquet = parquet_file.opened(cast(IO[bytes], file), footer)
            return parquet.read_row_groups(groups, columns, use_threads=False)

    def column_names(self, uri: str) -> list[str]:
        with _explained(uri):
            return self._footer(uri).schema.to_arrow_schema().names

    def _footer(self, uri: str) -> pq.FileMetaData:
        with self._lock:
            fetching = self._fetching[hash(uri) % LOCKS]
        with fetching:
            with self._lock:
                if uri in self._footers:
                    self._footers.move_to_end(uri)
                    return self._footers[uri]
            footer = _fetch_footer(uri)
            with self._lock:
                self._footers[uri] = footer
                self._cached_bytes += footer.serialized_size
                while self._cached_bytes > FOOTER_BYTES and len(self._footers) > 1:
                    self._cached_bytes -= self._footers.popitem(last=False)[1].serialized_size
            return footer


def _fetch_footer(uri: str) -> pq.FileMetaData:
    tail = storage.read_range(uri, -TAIL_BYTES)
    needed = int.from_bytes(tail[-8:-4], "little") + 8  # a file ends with that length and PAR1
    if needed > len(tail) and tail.endswith(b"PAR1"):
        tail = storage.read_range(uri, -needed)
    return parquet_file.opened(io.BytesIO(tail)).metadata


def _byte_ranges(
    footer: pq.FileMetaData, groups: Sequence[int], columns: list[str] | None
) -> list[range]:
    """Where those columns lie, with near ones joined."""
    wanted: Sequence[int] = range(footer.num_columns)
    if columns is not None:
        prefixes = tuple(f"{name}." for name in columns)  # a nested column has several leaves
        wanted = [n for n in wanted if f"{footer.schema.column(n).path}.".startswith(prefixes)]
    ranges: list[range] = []
    for group in map(footer.row_group, groups):
        for chunk in map(group.column, wanted):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            stop = start + chunk.total_compressed_size
            if ranges and start - ranges[-1].stop <= GAP_BYTES:
                start = ranges.pop().start
            ranges.append(range(start, stop))
    return ranges


class _Fetched(io.RawIOBase):
    """Some byte ranges of a file, at their own offsets."""

    def __init__(self, uri: str, ranges: Sequence[range]) -> None:
        self._starts = [it.start for it in ranges]
        self._contents = [memoryview(storage.read_range(uri, it.start, it.stop)) for it in ranges]
        self._size, self._at = ranges[-1].stop if ranges else 0, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> memoryview:
        index = bisect.bisect_right(self._starts, self._at) - 1
        content = self._contents[index][self._at - self._starts[index] :][:size]
        if len(content) < size:
            raise OSError("it is cut short")
        self._at += size
        return content


@contextlib.contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, IndexError, pa.ArrowInvalid) as error:
        raise TpuflowError(
            f"Cannot read the prepared shard {uri}: {error}. If it is damaged, running again "
            "prepares it anew."
        ) from None
