"""What a model and its ancestors were trained on: hashes of the rows, and never the rows."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import storage
from tpuflow.core.mixing import splitmix
from tpuflow.data.splitting.keys import among
from tpuflow.runs.registry import SeenRecord
from tpuflow.runs.reuse import Stamp

EXACT_ROWS = 2**22  # beyond which a Bloom filter takes the place of their hashes
FILTER_BITS = (
    2**31
)  # 256 MiB. At a billion rows it takes 37% of the unseen for seen, never the reverse


class Seen:
    def __init__(self) -> None:
        self.kinds, self.is_complete = set[str](), True  # which hashes of a row it holds
        self._hashes, self._waiting = np.zeros(0, np.uint64), list[np.ndarray]()
        self._bits: np.ndarray | None = None

    @classmethod
    def read(cls, uri: str, record: SeenRecord) -> "Seen":
        seen = cls()
        if not record.stamp.holds_for(uri):
            seen.is_complete = False
            return seen
        seen.kinds, seen.is_complete = set(record.kinds), record.is_complete
        words = pq.ParquetFile(pa.BufferReader(storage.read(uri))).read()["words"].to_numpy()
        if record.is_filter:
            seen._bits = words.view(np.uint8).copy()
        else:
            seen._hashes = words
        return seen

    def write(self, uri: str) -> SeenRecord:
        self._merge()
        words = self._hashes if self._bits is None else self._bits.view(np.uint64)
        options: Any = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        pq.write_table(pa.table({"words": words}), content := io.BytesIO(), **options)
        return SeenRecord(
            kinds=tuple(sorted(self.kinds)),
            is_filter=self._bits is not None,
            is_complete=self.is_complete,
            stamp=Stamp.written(uri, content),
        )

    def add(self, kind: str, hashes: np.ndarray) -> None:
        if len(hashes):
            self.kinds.add(kind)
            self._waiting.append(hashes)
        if len(self._waiting) > 1024 or sum(map(len, self._waiting)) > EXACT_ROWS:
            self._merge()

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        self._merge()
        if self._bits is None:
            return among(hashes, self._hashes)
        return np.all([self._bits[place] & bit for place, bit in _bits_of(hashes)], 0)

    @property
    def false_share(self) -> float:
        """Of the rows that it has not seen, how many it takes for seen."""
        self._merge()
        if self._bits is None:
            return 0
        return float(np.bitwise_count(self._bits[: 2**20]).mean() / 8) ** 2

    def _merge(self) -> None:
        if not self._waiting:
            return
        hashes, self._waiting = np.concatenate([self._hashes, *self._waiting]), []
        if self._bits is None:
            hashes = np.sort(hashes)
            hashes = hashes[np.append(True, hashes[1:] != hashes[:-1])]
            if len(hashes) <= EXACT_ROWS:
                self._hashes = hashes
                return
            self._bits, self._hashes = np.zeros(FILTER_BITS // 8, np.uint8), hashes[:0].copy()
        for place, bit in _bits_of(hashes):
            np.bitwise_or.at(self._bits, place, bit)


def _bits_of(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    mixed = splitmix(hashes)  # since a key's first bits decide its split
    for half in (mixed % FILTER_BITS, (mixed >> 32) % FILTER_BITS):
        yield (half >> 3).astype(np.intp), (1 << (half & 7)).astype(np.uint8)
