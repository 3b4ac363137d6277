import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpuflow.data.batch_order import BatchOrder

blocks = st.lists(st.integers(1, 40), min_size=1, max_size=12).map(np.array)


def rows_at(order, step, slots):
    return list(zip(*(part.tolist() for part in order.locate(step, slots)), strict=True))


@given(blocks, st.sampled_from([1, 7, 16, 128, 257]), st.integers(0, 2**32 - 1))
def test_every_row_comes_equally_often(sizes, batch_size, seed):
    order, slots = BatchOrder(sizes, batch_size, seed), np.arange(batch_size)
    seen = [row for step in range(sizes.sum()) for row in rows_at(order, step, slots)]
    every = [(block, row) for block, size in enumerate(sizes) for row in range(size)]
    assert sorted(seen) == sorted(every * batch_size)


@given(blocks, st.integers(0, 2**31 - 1))
def test_hosts_together_read_the_batch_of_one_host(sizes, step):
    shares = [rows_at(BatchOrder(sizes, 128, 0), step, s) for s in np.split(np.arange(128), 4)]
    assert [row for share in shares for row in share] == rows_at(
        BatchOrder(sizes, 128, 0), step, np.arange(128)
    )


def test_each_seed_and_each_epoch_has_its_own_order():
    def epoch(seed, number):
        return tuple(rows_at(BatchOrder(np.array([32, 32]), 64, seed), number, np.arange(64)))

    assert len({epoch(0, 0), epoch(0, 1), epoch(1, 0), epoch(1, 1)}) == 4


def test_one_of_64_hosts_reads_its_own_share_of_a_billion_rows():
    order, slots = BatchOrder(np.full(1_000_000, 1000), 4096, 0), np.arange(64)
    touched = {block for step in range(1000, 1200) for block, _ in rows_at(order, step, slots)}
    assert len(touched) <= 200 * 64 / 1000 + 2
