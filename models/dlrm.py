"""DLRM (Naumov et al., 2019). The product of a user's vector and an item's also ranks items."""

import itertools
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Positive, Share
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.schema import IDS
from tpuflow.models.contracts import ModelConfig, Signature
from tpuflow.models.layers.embedding_table import new_table
from tpuflow.models.runtime import Runtime
from tpuflow.parallel.embedding_tables import Ranking

DEVIATION = 0.05
MAX_TOWER_ROWS = 2**15  # of one feature. Beyond it, categories share rows
TOWER_GAIN = 4  # so that Adam moves a tower about as fast as Adagrad moves the tables
MAX_ROWS = 2**31 - 2**24  # so that 32 bits can number them, with a batch's worth to spare


class DlrmConfig(ModelConfig):
    width: Annotated[int, Field(ge=2, le=4096)] = 32
    hidden: Count = 64
    depth: Annotated[int, Field(ge=0, le=64)] = 1
    dropout: Share = 0.3
    rows: dict[str, Annotated[Count, Field(le=MAX_ROWS)]] = {}  # the least, by column
    table_rate: Positive = 0.2
    table_decay: Annotated[float, Field(ge=0)] = 0.02

    @property
    def adagrad_rate(self) -> float:
        return self.table_rate

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def fit(self, signature: Signature) -> Self:
        names = signature.inputs[IDS].names
        if unknown := [name for name in self.rows if name not in names]:
            raise InputError(
                f"model.options.rows: there is no column of ids {unknown[0]!r:.80}. "
                f"{suggest(unknown[0], names)}"
            )
        counts = zip(names, signature.id_counts, strict=True)
        return self.model_copy(
            update={"rows": {n: max(c + 1, self.rows.get(n, 0)) for n, c in counts}}
        )


class Tower(nnx.Module):
    """A vector from the features of a user or of an item, which is added to that of its id."""

    def __init__(self, counts: tuple[int, ...], features: int, width: int, rngs: nnx.Rngs) -> None:
        def drawn(rows: int) -> nnx.Param:
            return nnx.Param(0.2 * DEVIATION * jax.random.normal(rngs.params(), (rows, width)))

        self.categories = nnx.List([drawn(min(count + 1, MAX_TOWER_ROWS)) for count in counts])
        self.numbers = nnx.List([drawn(features)] if features else [])

    def __call__(self, categories: jax.Array, numbers: jax.Array | None) -> Any:
        each = [it[...][categories[:, n] % len(it[...])] for n, it in enumerate(self.categories)]
        return TOWER_GAIN * sum(each + [numbers @ it[...] for it in self.numbers])


class Dlrm(nnx.Module):
    """The first table holds the users, and the second the items."""

    Config = DlrmConfig
    uses_runtime = True
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {},
        "base": {"width": 64, "hidden": 256, "depth": 3},
        "large": {"width": 128, "hidden": 1024, "depth": 4},
    }

    def __init__(
        self,
        config: DlrmConfig,
        signature: Signature,
        *,
        dtype: Any,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.dtype, self.runtime = config, dtype, runtime
        names, width, layer = (
            signature.inputs[IDS].names,
            config.width,
            {"dtype": dtype, "rngs": rngs},
        )
        self.tables = nnx.List([new_table(config.rows[n], width, DEVIATION, rngs) for n in names])
        self.towers = nnx.List([Tower(*side, width, rngs) for side in signature.sides])
        if not signature.outputs:
            return
        if signature.features:
            shapes = (signature.features, config.hidden), (config.hidden, width)
            self.bottom = nnx.List([nnx.Linear(*shape, **layer) for shape in shapes])
        count = len(names) + bool(signature.features)
        widths = [count * width + count * (count - 1) // 2] + [config.hidden] * config.depth
        self.top = nnx.List([nnx.Linear(*shape, **layer) for shape in itertools.pairwise(widths)])
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], signature.outputs, **layer)

    def __call__(self, vectors: list[jax.Array], numbers: jax.Array | None = None) -> jax.Array:
        """Return the label, from a vector for each table and from the numbers."""
        vectors = [vector.astype(self.dtype) for vector in vectors]
        if numbers is not None:
            vectors.append(self.bottom[1](nnx.relu(self.bottom[0](numbers))))
        stacked = jnp.stack(vectors, 1)
        products = jnp.einsum("riw,rjw->rij", stacked, stacked)[
            :, *np.triu_indices(len(vectors), 1)
        ]
        x = jnp.concatenate([*vectors, products], -1)
        for layer in self.top:
            x = self.runtime.rematerialized(_hidden, nnx.remat)(layer, self.dropout(x))
        return self.head(x)

    def embedding(self, vectors: list[jax.Array]) -> jax.Array:
        """A user's query. Its last number is 1, so that an item's last is its general appeal."""
        return vectors[0].at[:, -1].set(1)

    def described(self, side: int, categories: jax.Array, numbers: jax.Array | None) -> Any:
        return self.towers[side](categories, numbers)

    def best_items(
        self,
        vectors: list[jax.Array],
        count: int,
        known: range,
        barred: jax.Array,
        described: tuple[int, jax.Array] | None = None,
    ) -> Ranking:
        """`described` has the number of items in train, and what features say of all of them."""
        items = self.tables[1][...]
        if described:
            trained, added = described
            own = jnp.pad(items[: len(added)], ((0, max(0, len(added) - len(items))), (0, 0)))
            items = added + jnp.where(jnp.arange(len(added))[:, None] <= trained, own, items[0])
        return self.runtime.best_rows(items, self.embedding(vectors), count, known, barred)

    def penalty(self, vectors: list[jax.Array]) -> Any:
        """Weight decay for each row's vectors, since the other rows of a table are not touched."""
        return self.config.table_decay * sum((vector**2).sum(-1) for vector in vectors)


def _hidden(layer: nnx.Linear, x: jax.Array) -> jax.Array:
    return nnx.relu(layer(x))
