"""Reading prepared shards: the rows, the number of requests, their overlap and their bound."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.delaying import delaying
from support.servers import eventually
from tpuflow.core import storage
from tpuflow.core.errors import TpuflowError
from tpuflow.core.layout import Layout
from tpuflow.data import batches, prefetch, shard_reader
from tpuflow.data.batch_order import BatchOrder, MixedOrder
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.runs.dataset import Shard

BLOCK_ROWS = 4


class Numbers:
    """A task that learns from each row's number."""

    def encode(self, rows):
        return {"n": rows["n"].to_numpy()}


def write_shards(folder, *counts, width=8):
    """Rows are numbered across the shards. Pyarrow writes them, with its own defaults."""
    (folder / "shards").mkdir()
    shards, first, random = [], 0, np.random.default_rng(0)
    for index, count in enumerate(counts):
        numbers = range(first, first := first + count)
        columns = {
            "n": numbers,
            "input.image": [random.bytes(width) for _ in numbers],
            "input.kinds": [{"a.b": str(n % 3), "c": [n] * (1 + n % 3)} for n in numbers],
        }
        path = folder / f"shards/{index}.parquet"
        pq.write_table(pa.table(columns), path, BLOCK_ROWS, write_page_checksum=True)
        shards.append(Shard(path=path.name, rows=count, block_rows=BLOCK_ROWS))
    return Layout(str(folder)), shards


def whole(layout, shards):
    return pa.concat_tables(pq.read_table(layout.shards(shard.path)) for shard in shards)


@pytest.fixture
def requests(monkeypatch):
    """The start and the length of what each has brought."""
    made, read_range = [], storage.read_range

    def counted(uri, start, stop=None):
        made.append((start, len(content := read_range(uri, start, stop))))
        return content

    monkeypatch.setattr(storage, "read_range", counted)
    return made


def test_any_span_has_the_rows_that_pyarrow_reads(tmp_path):
    stored = write_shards(tmp_path, 9, 1, 8)
    blocks, expected = Blocks(*stored), whole(*stored)
    for start, stop in itertools.combinations_with_replacement((0, 3, 4, 9, 10, 17, 18), 2):
        found = list(blocks.batches(start, stop, 5))
        assert [row for it in found for row in it.to_pylist()] == expected[start:stop].to_pylist()
        assert all(len(batch) == 5 for batch in found[:-1])
    assert not list(Blocks(stored[0], []).batches(0, 0, 5))
    for names in (["input.kinds"], ["n", "input.kinds"]):
        assert pa.concat_tables(blocks.by_shard(names)).equals(expected.select(names))
    assert len(blocks.read(0, [])) == BLOCK_ROWS
    assert blocks.has("input.kinds") and not blocks.has("input")


def test_a_block_takes_one_request_and_a_footer_is_fetched_once(tmp_path, requests):
    blocks = Blocks(*write_shards(tmp_path, 40, 40))
    for _ in range(2):
        assert sum(map(len, blocks.batches(0, 80, 7))) == 80
    assert len(requests) == 2 + 2 * 20
    requests.clear()
    assert len(next(blocks.batches(6, 10, 4))) == 4 and len(requests) == 2  # none past the span


def test_small_columns_are_read_without_the_large_one_between_them(tmp_path, requests):
    stored = write_shards(tmp_path, 8, width=2**17)
    rows = Blocks(*stored).read(1, ["n", "input.kinds"])
    assert rows.equals(whole(*stored)[4:].select(["n", "input.kinds"]))
    assert sum(size for start, size in requests if start >= 0) < 2**12


def test_footers_may_be_long_and_do_not_pile_up(tmp_path, requests, monkeypatch):
    layout, shards = write_shards(tmp_path, 8, 8, 8)
    size = pq.read_metadata(layout.shards(shards[0].path)).serialized_size
    monkeypatch.setattr(shard_reader, "TAIL_BYTES", 64)
    monkeypatch.setattr(shard_reader, "FOOTER_BYTES", 2.5 * size)
    blocks = Blocks(layout, shards)
    for shard, is_cached in ((0, False), (1, False), (0, True), (2, False), (0, True), (1, False)):
        requests.clear()
        assert blocks.read(2 * shard)["n"][0].as_py() == 8 * shard
        assert len(requests) == (1 if is_cached else 3)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:300] + content[301:],
        lambda content: content[:400] + bytes(50) + content[450:],
        lambda content: content[-8 - int.from_bytes(content[-8:-4], "little") :],
    ],
)
def test_a_damaged_shard_is_named(tmp_path, spoil):
    blocks = Blocks(*write_shards(tmp_path, 8, 8, width=200))
    (path := tmp_path / "shards/1.parquet").write_bytes(spoil(path.read_bytes()))
    with pytest.raises(TpuflowError, match=r"prepared shard .*1\.parquet"):
        list(blocks.batches(0, 16, 3))


@pytest.mark.parametrize("reader", ["training", "validation", "sample", "prediction"])
def test_requests_overlap(tmp_path, monkeypatch, reader):
    """None is answered until 16 are waiting. A step has one block, so those are of many steps."""
    blocks, read_range = Blocks(*write_shards(tmp_path, 400)), storage.read_range
    waiting, enough = itertools.count(1), threading.Event()

    def held(uri, start, stop=None):
        if start >= 0 and next(waiting) == 16:
            enough.set()
        assert start < 0 or enough.wait(20)
        return read_range(uri, start, stop)

    monkeypatch.setattr(storage, "read_range", held)
    order, sample = BatchOrder(blocks.sizes, 1, 0), Sample(blocks, 100)
    read = {
        "training": lambda: batches.host_batches(blocks, Numbers(), order, np.arange(1), range(99)),
        "validation": lambda: sample.batches(0, 100, 1),
        "sample": lambda: [sample.whole(None)],
        "prediction": lambda: blocks.batches(0, 400, 1),
    }
    assert len(next(iter(read[reader]()))["n"]) and enough.is_set()


def test_a_reader_that_nobody_takes_from_stops_at_its_bound(tmp_path, requests):
    blocks = Blocks(*write_shards(tmp_path, 2400))
    assert blocks.has("n")  # which fetches the footer
    order = BatchOrder(blocks.sizes, 64, 0)
    training = batches.host_batches(blocks, Numbers(), order, np.arange(64), itertools.count())
    for reader, least, most in (
        (blocks.batches(0, 2400, 1), prefetch.REQUESTS, prefetch.REQUESTS + 1),
        (training, 64 + batches.BLOCKS_AHEAD, 2 * 64 + batches.BLOCKS_AHEAD),
    ):
        requests.clear()
        threads = set(threading.enumerate())
        next(reader)
        eventually(lambda least=least: len(requests) >= least)
        reader.close()
        eventually(lambda threads=threads: set(threading.enumerate()) <= threads)
        assert len(requests) <= most


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_batch_holds_the_rows_that_the_order_names_wherever_reading_began(tmp_path, is_mixed):
    layout, shards = write_shards(tmp_path, 601, 30)
    blocks, slots = Blocks(layout, shards), np.arange(32, 96)
    order = BatchOrder(blocks.sizes, 128, 3)
    if is_mixed:
        order = MixedOrder([Blocks(layout, [it]).sizes for it in shards], [3, 1], 128, 3)
    firsts = np.cumsum(blocks.sizes) - blocks.sizes
    for steps in (range(12), range(7, 12)):
        found = batches.host_batches(blocks, Numbers(), order, slots, steps)
        for step, batch in zip(steps, found, strict=True):
            block_of, row_of = order.locate(step, slots)
            assert batch["n"].tolist() == (firsts[block_of] + row_of).tolist()


@pytest.mark.full
def test_a_real_server_gets_one_request_for_each_block_and_many_at_once(s3, tmp_path):
    _, [shard] = write_shards(tmp_path, 50 * BLOCK_ROWS)
    storage.copy_folder(str(tmp_path), root := f"{s3}/reading")
    seen, enough = [], asyncio.Event()

    async def hold(line):
        """The first is for the footer. Of the rest, none passes until 24 are waiting."""
        seen.append(line)
        if len(seen) > 24:
            enough.set()
        if len(seen) > 1:
            await enough.wait()

    code = f"""
from tpuflow.core.layout import Layout
from tpuflow.data.blocks import Blocks, Shard
blocks = Blocks(Layout({root!r}), [Shard(**{shard.model_dump()})])
print(next(blocks.batches(0, blocks.rows, blocks.rows))["n"].to_pylist())
"""
    with delaying(os.environ["AWS_ENDPOINT_URL"], hold) as url:
        environment = os.environ | {"AWS_ENDPOINT_URL": url}
        said = subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=60)
    assert json.loads(said) == list(range(shard.rows))
    assert [line.split()[0] for line in seen] == ["GET"] * 51
