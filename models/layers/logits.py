"""A language model's output, left as two factors because their product is its largest array."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpuflow.models.runtime import Runtime

MAX_PIECE = 4096  # tokens of the vocabulary that are scored at once


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Logits:
    hidden: jax.Array  # (rows, length, width)
    table: jax.Array  # (vocabulary, width)
    runtime: Runtime = field(metadata={"static": True})
    bias: jax.Array | None = None

    def at(self, places: jax.Array) -> "Logits":
        """Keep some places of each row. By a product, which a TPU does faster than a gather."""
        chosen = jax.nn.one_hot(places, self.hidden.shape[1], dtype=self.hidden.dtype)
        return replace(self, hidden=jnp.einsum("rpl,rld->rpd", chosen, self.hidden))

    def whole(self) -> jax.Array:
        logits = self._project(self.hidden, self.table)
        return logits if self.bias is None else logits + self.bias

    def score(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each target's log-probability, and whether no token is more probable.

        The vocabulary is cut, and not the rows, so each piece of the table is gathered once a pass
        and its gradient is never summed over pieces. Piece i holds every token i modulo their
        number, which leaves a table that is sharded by token where it lies.
        """
        vocabulary, width = self.table.shape
        if targets.size * vocabulary <= self.runtime.kernels.whole_logits:
            return self._score_whole(targets)
        count = 1 << ((vocabulary - 1) // MAX_PIECE).bit_length()
        table = jnp.pad(self.table.astype(self.hidden.dtype), ((0, -vocabulary % count), (0, 0)))
        pieces = table.reshape(-1, count, width).swapaxes(0, 1)
        hidden = self.hidden.astype(jnp.float32)  # so that its gradient is summed in float32

        def score_piece(piece: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            first, rows = piece
            tokens = first + count * jnp.arange(len(rows))
            logits = self._project(hidden.astype(rows.dtype), rows)
            if self.bias is not None:
                logits += jnp.pad(self.bias, (0, -vocabulary % count)).reshape(-1, count)[:, first]
            if vocabulary % count:
                logits = jnp.where(tokens < vocabulary, logits, -jnp.inf)
            picked = jnp.where(tokens == targets[..., None], logits, 0).sum(-1)
            return jax.nn.logsumexp(logits, -1), picked, jax.lax.stop_gradient(logits.max(-1))

        scorer = jax.checkpoint(score_piece, prevent_cse=False) if count > 1 else score_piece
        totals, picked, highest = jax.lax.map(scorer, (jnp.arange(count), pieces))
        return picked.sum(0) - jax.nn.logsumexp(totals, 0), picked.sum(0) >= highest.max(0)

    def _score_whole(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = self.runtime.matmul(self.hidden.astype(jnp.float32), self.table, exactly=True)
        return DenseLogits(logits if self.bias is None else logits + self.bias).score(targets)

    def _project(self, hidden: jax.Array, table: jax.Array) -> jax.Array:
        logits = self.runtime.kernels.logits(hidden, table.astype(hidden.dtype))
        return self.runtime.constrain(logits, "batch", None, "vocab")


class DenseLogits(NamedTuple):
    """The same for a model that returns them as one array."""

    values: jax.Array  # (rows, length, vocabulary)

    def at(self, places: jax.Array) -> "DenseLogits":
        return DenseLogits(jnp.take_along_axis(self.values, places[..., None], 1))

    def whole(self) -> jax.Array:
        return self.values.astype(jnp.float32)

    def score(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = self.whole()
        picked = jnp.take_along_axis(logits, targets[..., None], -1, mode="clip")[..., 0]
        return picked - jax.nn.logsumexp(logits, -1), picked >= logits.max(-1)
