"""Continuous batching over a paged KV cache, for the built-in decoder.

Prefill works ahead on whole steps of chunks, a page each, from any number of prompts. So a decode
step finds a sequence ready for each slot that has become free.
"""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network, Weights, shardings_of
from tpuflow.inference.batching import padded_length
from tpuflow.inference.generation.pages import Pages
from tpuflow.inference.generation.runner import Runner, Step
from tpuflow.inference.generation.sequences import Backlog, Extent, Sequence
from tpuflow.inference.layout import token_bytes
from tpuflow.parallel.paged_attention import SPARE_PAGE, Heads, KVCache, cache_shapes

WORTH_COMPILING = 32  # steps that may be left, for which a smaller batch gets a program


class PagedRunner(Runner):
    def __init__(self, network: Network, most_rows: int, room: float) -> None:
        super().__init__(network, most_rows, room)
        self._paging, config = network.runtime.kernels.paging, network.spec.make_config()
        self._heads: Heads = config.paged_heads
        self._chunks_at_once = self._paging.prefill_tokens // self._paging.page
        self._width = self._count = 0  # of pages: in a row's table, and in the cache
        self._extent, self._cache = Extent(), None

        def prefill(weights: Weights, cache: KVCache, rows: tuple[jax.Array, ...]) -> KVCache:
            return network.bind(weights).paged_step(*rows, cache)[1]

        def decode(weights: Weights, cache: KVCache, rows: tuple[jax.Array, ...]) -> Any:
            logits, cache = network.bind(weights).paged_step(*rows, cache)
            return logits.whole()[:, 0], cache

        placed = shardings_of(self._cache_shapes())
        self._prefill = network.jit(prefill, donate_argnums=1, out_shardings=placed)
        self._decode = network.jit(decode, donate_argnums=1, out_shardings=(None, placed))
        self.clear()

    def step(self, weights: Weights, backlog: Backlog) -> Step | None:
        while True:
            while len(self._ready) < self._slots(backlog) and self._prefill_more(weights, backlog):
                progress.mark("reading prompts")
            if not self._ready:
                return None
            size = self._batch_size(self._slots(backlog))
            if not backlog.waiting:  # the last ones end soonest if those go first that lag
                self._ready.sort(key=lambda it: -it.steps_left)
            if rows := self._with_room(self._ready[:size], backlog):
                break
        rows.sort(key=lambda it: -it.length)  # so that a tile of attention has rows of one length
        chunks = (((it.new or it.request.prompt)[-1:], it.length - 1, it) for it in rows)
        logits, self._cache = self._run(self._decode, weights, self._arrays(chunks, size, 1))
        return Step([*rows, *[None] * (size - len(rows))], logits)

    def release(self, sequence: Sequence) -> None:
        self._ready.remove(sequence)
        self._pages.release(self._tables.pop(sequence))

    def clear(self) -> None:
        self._cache, self._pages = None, Pages(self._count, self._paging.page)
        self._tables: dict[Sequence, list[int]] = {}
        self._ready: list[Sequence] = []
        # A sequence is ready once prefill has come to its entry that has no tokens.
        self._chunks = collections.deque[tuple[list[int], int, Sequence]]()

    def traced(self, rows: int, length: int, new_tokens: int) -> dict[str, jax.stages.Traced]:
        self._provide(Extent(rows, length, new_tokens))
        given = self.network.shapes_to_predict(), self._cache_shapes()
        chunks = self._arrays((), self._chunks_at_once, self._paging.page)
        return {
            "prefill": self._prefill.trace(*given, chunks),
            "decode": self._decode.trace(*given, self._arrays((), min(rows, self.most_rows), 1)),
        }

    def _slots(self, backlog: Backlog) -> int:
        return min(self.most_rows, 1 << max(0, backlog.extent.rows - 1).bit_length())

    def _prefill_more(self, weights: Weights, backlog: Backlog) -> bool:
        """Return whether there was anything to do."""
        while len(self._chunks) < 2 * self._chunks_at_once and self._admit(backlog):
            pass
        is_little = 2 * len(self._chunks) < self._chunks_at_once and backlog.waiting
        if not self._chunks or (is_little and 8 * len(self._ready) > 7 * len(self._tables)):
            return False
        chunks: list[tuple[list[int], int, Sequence]] = []
        while self._chunks and (len(chunks) < self._chunks_at_once or not self._chunks[0][0]):
            if (chunk := self._chunks.popleft())[0]:
                chunks.append(chunk)
            else:
                self._ready.append(chunk[2])
        if chunks:
            size, page = self._chunks_at_once, self._paging.page
            if 4 * len(chunks) <= size and self._shapes(size, page) not in self.programs.known:
                size //= 4
            self._cache = self._run(self._prefill, weights, self._arrays(chunks, size, page))
        return True

    def _admit(self, backlog: Backlog) -> bool:
        slots = self._slots(backlog)
        if len(self._tables) >= slots + -(-slots // 4) or not (sequence := backlog.first()):
            return False
        if backlog.extent != self._extent:
            held = list(self._tables)
            if self._provide(backlog.extent):
                backlog.waiting.extendleft(reversed(held))
                return True
        tokens, page = sequence.request.prompt + sequence.new, self._paging.page
        if not (found := self._pages.for_prompt(tokens, spare=len(self._tables))):
            return False
        self._tables[backlog.waiting.popleft()], shared = found
        starts = range(shared * page, len(tokens) - 1, page)
        self._chunks.extend((tokens[at : at + page], at, sequence) for at in starts)
        self._chunks.append(([], 0, sequence))
        self.counts.update(prompt_tokens=len(tokens), shared_tokens=shared * page)
        return True

    def _provide(self, extent: Extent) -> bool:
        """Make the cache as large as this work can use. Return whether that has emptied it."""
        paging = self._paging
        page_bytes = paging.page * token_bytes(self.network, self.network.mesh.shape)
        each, most = -(-extent.length // paging.page), int(self.room // page_bytes)
        if each >= most:
            tokens = max(0, most - 1) * paging.page
            raise InputError(
                f"accelerator: beside the weights it has room for {tokens:,} "
                f"tokens of KV cache, and one prompt with its answer may take {extent.length:,}. "
                "Lower predict.max_new_tokens, raise predict.mesh.tensor, or choose a larger one."
            )
        width = max(self._width, 1 << (each - 1).bit_length(), paging.block // paging.page)
        count = min(most, padded_length(1 + each * min(extent.rows, self.most_rows)))
        self._extent, self._width = extent, width
        if has_grown := count > self._count:
            self._count = count
            self.clear()
        return has_grown

    def _batch_size(self, slots: int) -> int:
        """A power of two near the number that are ready. Those that it leaves out wait a step."""
        ready, known = len(self._ready), self.programs.known
        sizes = [it for it in (slots, *(1 << n for n in range(slots.bit_length()))) if it <= slots]
        sizes = sorted(it for it in sizes if it >= min(slots, self._paging.fewest_rows))
        size = next((it for it in sizes if self._paging.overflow * it >= ready), slots)
        if self._shapes(size, 1) in known:
            return size
        if max(it.steps_left for it in self._ready) < WORTH_COMPILING:
            size = next((it for it in sizes if it > size and self._shapes(it, 1) in known), size)
        return size

    def _with_room(self, rows: list[Sequence], backlog: Backlog) -> list[Sequence]:
        """Where pages run out, the newest sequence gives up its own, and is read again later."""
        for sequence in rows:
            table = self._tables.get(sequence)
            if table and sequence.length > len(table) * self._paging.page:
                while not self._pages.free and sequence in self._tables:
                    self.release(newest := max(self._ready, key=lambda it: it.steps_left))
                    backlog.waiting.appendleft(newest)
                    self.counts.update(preempted=1)
                if sequence in self._tables:
                    table.append(self._pages.take())
        return [it for it in rows if it in self._tables]

    def _arrays(
        self, chunks: Iterable[tuple[list[int], int, Sequence]], size: int, length: int
    ) -> tuple[np.ndarray, ...]:
        tokens, starts = np.zeros((size, length), np.int32), np.zeros(size, np.int32)
        tables = np.full((size, self._width), SPARE_PAGE, np.int32)
        for row, (chunk, starts[row], sequence) in enumerate(chunks):
            table = self._tables[sequence]
            tokens[row, : len(chunk)], tables[row, : len(table)] = chunk, table
        return tokens, starts, tables

    def _run(self, program: Any, weights: Weights, rows: tuple[np.ndarray, ...]) -> Any:
        if self._cache is None:
            self._cache = jax.tree.map(
                lambda it: jnp.zeros(it.shape, it.dtype, device=it.sharding), self._cache_shapes()
            )
        return self.programs.run(self._shapes(*rows[0].shape), program, weights, self._cache, rows)

    def _shapes(self, rows: int, length: int) -> tuple[int, ...]:
        return rows, length, self._width, self._count

    def _cache_shapes(self) -> KVCache:
        mesh, dtype = self.network.mesh, self.network.dtype
        return cache_shapes(mesh, self._heads, self._count, self._paging.page, dtype)
