"""A language model's output, left as two factors because their product is its largest array."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpuflow.models.layers import fused_loss
from tpuflow.models.runtime import Runtime
from tpuflow.parallel.sharding import platform_of

MAX_PIECE = 4096  # tokens of the vocabulary that are scored at once


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Logits:
    hidden: jax.Array  # (rows, length, width)
    table: jax.Array  # (vocabulary, width)
    runtime: Runtime = field(metadata={"static": True})
    bias: jax.Array | None = None
    is_frozen: bool = field(default=False, metadata={"static": True})  # the table, and the bias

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
        if targets.size * len(self.table) <= self.runtime.kernels.whole_logits:
            return self._score_whole(targets)
        numbers, pieces = self._pieces()
        hidden = self.hidden.astype(jnp.float32)  # so that its gradient is summed in float32

        def score_piece(piece: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            tokens, logits = self._of_piece(hidden, *piece, len(pieces))
            picked = jnp.where(tokens == targets[..., None], logits, 0).sum(-1)
            return jax.nn.logsumexp(logits, -1), picked, jax.lax.stop_gradient(logits.max(-1))

        scorer = jax.checkpoint(score_piece, prevent_cse=False) if len(pieces) > 1 else score_piece
        totals, picked, highest = jax.lax.map(scorer, (numbers, pieces))
        return picked.sum(0) - jax.nn.logsumexp(totals, 0), picked.sum(0) >= highest.max(0)

    def losses(self, targets: jax.Array, weights: jax.Array) -> jax.Array:
        """Each token's, for a step that differentiates their sum with these weights."""
        if not self._fuses(targets):
            return -self.log_probabilities(targets)
        return fused_loss.losses(
            self.runtime, self.hidden, (self.table, self.bias), targets, weights
        )

    def _fuses(self, targets: jax.Array) -> bool:
        """One piece and a frozen table take one pass anyway, and one CPU has kernels for pieces."""
        mesh, vocabulary = self.runtime.mesh, len(self.table)
        if not mesh or self.is_frozen or vocabulary <= MAX_PIECE or len(targets) % mesh.size:
            return False
        if (platform_of(mesh), mesh.size) == ("cpu", 1):
            return False
        return fused_loss.has_room(vocabulary, targets.size // mesh.size, mesh.shape["tensor"])

    def log_probabilities(self, targets: jax.Array) -> jax.Array:
        """For training. With a frozen table, the gradient is found in the same pass over it."""
        if not self.is_frozen:
            return self.score(targets)[0]
        fixed = replace(self, hidden=jax.lax.stop_gradient(self.hidden))
        values, slopes = jax.lax.stop_gradient(fixed._with_slopes(targets))
        return values + ((self.hidden - fixed.hidden) * slopes).sum(
            -1
        )  # adds 0, with that gradient

    def _with_slopes(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The gradient is the target's row less the expected one, which an online softmax sums."""
        numbers, pieces = self._pieces()

        def add_piece(sums: tuple[jax.Array, ...], piece: tuple[jax.Array, jax.Array]) -> Any:
            (before, total, expected), rows = sums, piece[1]
            logits = self._of_piece(self.hidden, *piece, len(pieces))[1]
            highest = jnp.maximum(before, logits.max(-1, keepdims=True))
            shares, fading = jnp.exp(logits - highest), jnp.exp(before - highest)
            more = jnp.matmul(shares.astype(rows.dtype), rows, preferred_element_type=jnp.float32)
            total = fading * total + shares.sum(-1, keepdims=True)
            return (highest, total, self.runtime.constrain(fading * expected + more, "batch")), None

        none = jnp.zeros((*targets.shape, 1))
        first = none - jnp.inf, none, jnp.zeros(self.hidden.shape)
        (highest, total, expected), _ = jax.lax.scan(add_piece, first, (numbers, pieces))
        own = self.table[targets].astype(self.hidden.dtype).astype(jnp.float32)
        own = self.runtime.constrain(own, "batch")
        picked = (own * self.hidden).sum(-1) + (0 if self.bias is None else self.bias[targets])
        return picked - (highest + jnp.log(total))[..., 0], own - expected / total

    def _pieces(self) -> tuple[jax.Array, jax.Array]:
        vocabulary, width = self.table.shape
        count = 1 << ((vocabulary - 1) // MAX_PIECE).bit_length()
        table = jnp.pad(self.table.astype(self.hidden.dtype), ((0, -vocabulary % count), (0, 0)))
        return jnp.arange(count), table.reshape(-1, count, width).swapaxes(0, 1)

    def _of_piece(
        self, hidden: jax.Array, first: jax.Array, rows: jax.Array, count: int
    ) -> tuple[jax.Array, jax.Array]:
        """Return its tokens, and their logits."""
        vocabulary, tokens = len(self.table), first + count * jnp.arange(len(rows))
        logits = self._project(hidden.astype(rows.dtype), rows)
        if self.bias is not None:
            logits += jnp.pad(self.bias, (0, -vocabulary % count)).reshape(-1, count)[:, first]
        return tokens, jnp.where(
            tokens < vocabulary, logits, -jnp.inf
        ) if vocabulary % count else logits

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

    def log_probabilities(self, targets: jax.Array) -> jax.Array:
        return self.score(targets)[0]

    def losses(self, targets: jax.Array, weights: jax.Array) -> jax.Array:
        return -self.log_probabilities(targets)
