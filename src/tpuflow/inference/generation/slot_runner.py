"""Continuous batching for a model with `prefill` and `decode_step`, whose cache is its own affair.

The model is mapped over slots that each hold the cache of a single row. So a slot can be refilled,
even where the cache counts its places once for all rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.engine.network import Network, Weights
from tpuflow.inference.batching import padded_length
from tpuflow.inference.generation.runner import Runner, Step
from tpuflow.inference.generation.sequences import Backlog, Sequence
from tpuflow.models.calling import call
from tpuflow.models.tasks.inputs import of_tokens

CACHE_COPIES = 3  # that a model may hold while it changes its cache
REFILLED_SHARE = 8  # one prefill is for so small a part of the slots


class SlotRunner(Runner):
    _caches: Any
    _slots: list[Sequence | None]
    _refilled: int  # slots that one prefill fills
    _admitted: int  # sequences, since the slots were made

    def __init__(self, network: Network, most_rows: int, room: float) -> None:
        super().__init__(network, most_rows, room)

        def prefill(weights: Weights, prompts: jax.Array, new_tokens: int) -> Any:
            def of_row(row: jax.Array) -> Any:
                model = network.bind(weights)
                return call(model.prefill, of_tokens(*row[:, None]), max_new_tokens=new_tokens)

            logits, caches = jax.vmap(of_row)(prompts)
            return logits[:, 0], caches

        def decode(weights: Weights, caches: Any, tokens: jax.Array) -> Any:
            step = jax.vmap(lambda *row: network.bind(weights).decode_step(*row))
            logits, caches = step(tokens[:, None], caches)
            return logits[:, 0], caches

        self._prefill = network.jit(prefill, static_argnums=2)
        self._decode = network.jit(decode, donate_argnums=1)
        self._row_bytes: dict[tuple[int, int], int] = {}
        self.clear()

    def step(self, weights: Weights, backlog: Backlog) -> Step | None:
        if not any(self._slots):
            if not (first := backlog.first()):
                return None
            if not self._takes(first):
                self.clear()
                self._provide(backlog.extent.rows, first.length, backlog.extent.new_tokens)
        free = [at for at, held in enumerate(self._slots) if not held]
        new: list[Sequence] = []
        while len(new) < self._refilled <= len(free) and self._takes(backlog.first()):
            new.append(backlog.waiting.popleft())
            self._admitted += 1
        if new:
            return self._refill(weights, new, free)
        tokens = np.array([it.new[-1] if it else 0 for it in self._slots], np.int32)
        logits, self._caches = self.programs.run(
            ("decode", *self._shapes), self._decode, weights, self._caches, tokens
        )
        return Step(list(self._slots), logits)

    def release(self, sequence: Sequence) -> None:
        self._slots[self._slots.index(sequence)] = None

    def clear(self) -> None:
        self._caches, self._slots = None, []
        self._length = self._new_tokens = self._refilled = self._admitted = 0

    def traced(self, rows: int, length: int, new_tokens: int) -> dict[str, jax.stages.Traced]:
        self._provide(rows, length - new_tokens, new_tokens)
        weights, count = self.network.shapes_to_predict(), len(self._slots)
        prefill = self._prefill.trace(weights, self._prompts([]), new_tokens)
        caches = jax.eval_shape(lambda it: _repeated(it, count), prefill.out_info[1])
        decode = self._decode.trace(weights, caches, np.zeros(count, np.int32))
        return {"prefill": prefill, "decode": decode}

    @property
    def _shapes(self) -> tuple[int, ...]:
        return len(self._slots), self._length, self._new_tokens

    def _takes(self, sequence: Sequence | None) -> bool:
        """Shorter prompts fill up the first batch. After it, they wait for slots of their size."""
        if not sequence or sequence.steps_left > self._new_tokens:
            return False
        is_first = self._admitted < len(self._slots)
        return self._length * (not is_first) <= padded_length(sequence.length) <= self._length

    def _provide(self, rows: int, length: int, new_tokens: int) -> None:
        self._length, self._new_tokens = shapes = padded_length(length), new_tokens
        if shapes not in self._row_bytes:
            self._refilled, weights = 1, self.network.shapes_to_predict()
            found = self._prefill.trace(weights, self._prompts([]), new_tokens).out_info
            self._row_bytes[shapes] = sum(
                it.size * it.dtype.itemsize for it in jax.tree.leaves(found)
            )
        fitting = int(self.room // (CACHE_COPIES * self._row_bytes[shapes]))
        count = max(1, min(self.most_rows, 1 << (rows - 1).bit_length(), fitting))
        most = max(1, self.network.runtime.kernels.paging.prefill_tokens // self._length)
        self._slots, self._refilled = [None] * count, min(most, -(-count // REFILLED_SHARE))

    def _refill(self, weights: Weights, new: list[Sequence], free: list[int]) -> Step:
        run, count = self.programs.run, len(self._slots)
        logits, fresh = run(
            ("prefill", *self._shapes), self._prefill, weights, self._prompts(new), self._new_tokens
        )
        if self._caches is None:
            self._caches = _repeated(fresh, count)
        self._caches = _inserted(self._caches, fresh, np.array(free[: self._refilled], np.int32))
        for at, sequence in zip(free, new, strict=False):
            self._slots[at] = sequence
        self.counts.update(prompt_tokens=sum(it.length for it in new))
        return Step([*new, *[None] * (self._refilled - len(new))], logits)

    def _prompts(self, sequences: list[Sequence]) -> np.ndarray:
        """Each row's tokens and segments, padded on the left."""
        rows = np.zeros((self._refilled, 2, self._length), np.int32)
        for row, it in zip(rows, sequences, strict=False):
            row[0, -it.length :], row[1, -it.length :] = it.request.prompt, 1
        return rows


_repeated = jax.jit(
    lambda caches, count: jax.tree.map(lambda it: jnp.repeat(it[:1], count, 0), caches),
    static_argnums=1,
)
_inserted = jax.jit(
    lambda caches, fresh, at: jax.tree.map(lambda old, new: old.at[at].set(new), caches, fresh),
    donate_argnums=0,
)
