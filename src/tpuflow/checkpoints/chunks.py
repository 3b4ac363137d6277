"""Reads stored arrays a chunk at a time, with no devices and in little memory."""

import contextlib
import hashlib
import math
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
import tensorstore

from tpuflow.checkpoints import checksums, damage
from tpuflow.core import progress, storage

# A read takes whole chunks of the stored array. Past the larger size it takes a part of each, which
# reads them several times but bounds the memory.
READ_ELEMENTS, MAX_READ_ELEMENTS = 2**22, 2**27
INDEX_BYTES = 2**24


class Chunks:
    """One group of an Orbax folder."""

    def __init__(self, folder: str, uri: str, expected: Mapping[str, int]) -> None:
        place = f"{folder}/"
        base = {"driver": "file", "path": place} if storage.is_local(place) else place
        self._uri, self._expected = uri, expected
        context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": INDEX_BYTES}})
        store = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"}

        def spec(name: str) -> dict[str, object]:
            # The arrays never change, so the index need not be fetched again for each chunk.
            settled = {"recheck_cached_data": False, "recheck_cached_metadata": False}
            return {"driver": "zarr3", "kvstore": store | {"path": name}, **settled}

        with damage.reading(uri):
            opening = {n: tensorstore.open(spec(n), read=True, context=context) for n in expected}
            self._arrays = {name: future.result() for name, future in opening.items()}
        self.shapes = {name: tuple(array.shape) for name, array in self._arrays.items()}
        self.dtypes = {name: array.dtype.numpy_dtype for name, array in self._arrays.items()}
        self._meter = progress.Progress("reading values", sum(map(math.prod, self.shapes.values())))

    def read(self, name: str) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield spans of the first axis with their values. Damage is raised before the last."""
        array, total = self._arrays[name], 0
        rows, *rest = self.shapes[name] or (1,)
        chunk = (array.chunk_layout.read_chunk.shape or (1,))[0] or 1
        stride = chunk * max(1, READ_ELEMENTS // (chunk * math.prod(rest)))
        stride = min(stride, max(1, MAX_READ_ELEMENTS // math.prod(rest)))
        for first in range(0, rows, stride):
            span = slice(first, min(rows, first + stride))
            with damage.reading(self._uri):
                values = (array[span] if array.rank else array).read().result()
            total += checksums.of_chunk(values, first * math.prod(rest))
            if span.stop == rows and total % 2**32 != self._expected[name]:
                raise damage.changed(self._uri, name)
            self._meter.advance(values.size)
            yield span, values


@contextlib.contextmanager
def open_chunks(uri: str, group: str, expected: Mapping[str, int]) -> Iterator[Chunks]:
    with tempfile.TemporaryDirectory() as stage:
        folder = storage.join(uri, group)
        if not storage.orbax_can_use(uri):
            storage.copy_folder(folder, stage)
            folder = stage
        yield Chunks(folder, uri, expected)


def verify(uri: str, expected: Mapping[str, Mapping[str, int]]) -> None:
    for group, sums in expected.items():
        with open_chunks(uri, group, sums) as stored:
            for name in sums:
                for _ in stored.read(name):
                    pass


def weights_sha256(uri: str, expected: Mapping[str, int]) -> str:
    """Hash the values, which are the same however they were sharded."""
    digest = hashlib.sha256()
    with open_chunks(uri, "weights", expected) as stored:
        for name in sorted(expected):
            digest.update(f"{name} {stored.dtypes[name]} {stored.shapes[name]}\n".encode())
            for _, values in stored.read(name):
                digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
