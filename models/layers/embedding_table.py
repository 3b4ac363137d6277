"""A weight that is too large to gather, or to update whole."""

import jax
from flax import nnx

from tpuflow.parallel.sharding import ROWS

# A table's length is a multiple of one of these, so that it divides over every usual slice.
SMALL_MULTIPLE, LARGE_MULTIPLE, LARGE_ROWS = 192, 12_288, 2**17


class Table(nnx.Variable):
    """The engine looks up the rows that the task asks for, and trains only those."""


def padded(rows: int) -> int:
    multiple = LARGE_MULTIPLE if rows >= LARGE_ROWS else SMALL_MULTIPLE
    return multiple * -(-rows // multiple)


def new_table(rows: int, width: int, deviation: float, rngs: nnx.Rngs) -> Table:
    values = deviation * jax.random.normal(rngs.params(), (padded(rows), width))
    return Table(values, axes=(ROWS, None))
