"""Runs a model of text over prompts or passages, in batches of a like length."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.config.settings import Settings
from tpuflow.core.layout import Layout
from tpuflow.core.schema import ID, TEXT, input_column
from tpuflow.data import hashing
from tpuflow.data.blocks import Blocks
from tpuflow.data.text.tokenizer import Tokenizer
from tpuflow.engine import compilations, hosts
from tpuflow.engine.memory import device_room
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import MAX_DEVICE_TOKENS
from tpuflow.engine.placement import Placement
from tpuflow.inference import batching
from tpuflow.inference.generation import Sampling, generate, prefill
from tpuflow.models.calling import call
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import KEYS, MASK, Arrays, embeddings, results, with_nan_errors
from tpuflow.models.generation_config import HONOURED
from tpuflow.models.tasks.inputs import of_tokens
from tpuflow.parallel import sharding

WEIGHTS_SHARE, CACHE_SHARE = 0.4, 0.2  # of a device's memory
CONTEXT_TOKENS = 4


class Prompted:
    def __init__(self, settings: Settings, network: Network) -> None:
        row, predict = network.spec.preprocessing.row, settings.predict
        self._settings, self._network = settings, network
        self._tokenizer = Tokenizer(Layout(settings.storage), row.tokenizer)
        self._embeds = predict.output == "embedding" or not task_entry(network.spec.task).generates
        self._context = CONTEXT_TOKENS if row.inputs[TEXT].kind == "tokens" else 0
        learnt = network.spec.preprocessing
        generation: dict[str, Any] = learnt.generation
        self._how = Sampling(
            predict.max_new_tokens,
            self._tokenizer.end_tokens(learnt) + self._tokenizer.single_tokens(predict.stop),
            row.inputs[TEXT].vocabulary,
            predict.temperature,
            predict.top_p,
            **{name: generation[name] for name in HONOURED[1:] if name in generation},
            follows_prompt=bool(self._context),
        )
        self._traced_bytes = dict[int, float]()
        self._room = device_room(settings, network.mesh)
        self._rows = sharding.distinct_rows_sharding(network.mesh)
        self._compute = jax.jit(self._step, out_shardings=self._rows)

    def traced(self) -> jax.stages.Traced:
        """For a full batch of prompts that are as long as the model's training rows."""
        length = batching.padded_length(self._network.task.signature.length)
        empty = _padded([], np.zeros((0, 2), np.uint32), 0, length)
        size = (
            self._rows_each(length, self._settings.inference_batch_size) * self._network.mesh.size
        )
        batch = {
            name: jax.ShapeDtypeStruct((size, *like.shape[1:]), like.dtype, sharding=self._rows)
            for name, like in empty.items()
        }
        return self._compute.trace(self._at_hand(), batch)

    def take(self, weights: Weights, may_replace: bool = True) -> None:
        """Replacing them by what generates faster frees the old ones."""
        for name, shapes in self._at_hand().items() if may_replace else ():
            weights[name] = jax.tree.map(
                lambda array, like: jax.device_put(array.astype(like.dtype), like.sharding),
                weights[name],
                shapes,
            )
        self._weights = weights

    def answer(
        self, blocks: Blocks, start: int, stop: int, longest: int, advance: Callable[[int], None]
    ) -> Iterator[tuple[pa.Table, pa.Table]]:
        rows = next(blocks.batches(start, stop, max(1, stop - start)), None)
        prompts = [p or [] for p in rows[input_column(TEXT)].to_pylist()] if rows else []
        ids = rows[ID].combine_chunks() if rows else pa.array([], pa.string())
        keys = hashing.random_keys(ids, self._settings.predict.seed)
        outputs = self.outputs(prompts, keys, advance)
        if rows:
            rows = with_nan_errors(rows, outputs)
            yield (
                rows,
                embeddings(rows, outputs) if self._embeds else self._texts(rows, prompts, outputs),
            )

    def outputs(
        self, prompts: list[list[int]], keys: np.ndarray, advance: Callable[[int], None]
    ) -> Arrays:
        """For this host's prompts, in their order. Every host must call it."""
        lengths = np.array(list(map(len, prompts)), int)
        order, outputs = np.argsort(-lengths, kind="stable"), dict[str, np.ndarray]()
        mesh = self._network.mesh
        devices = len(mesh.local_devices)

        def size_for(length: int, left: int) -> int:
            return self._rows_each(length, -(-left // devices)) * devices

        # Hosts must run the same shapes in the same order, so each runs as many as any needs.
        needs = hosts.largest(batching.needing(lengths))
        for first, size, length in batching.batches(needs, size_for):
            chosen = order[first : first + size]
            placement = Placement(self._rows, size // devices * mesh.size)
            batch = _padded([prompts[at] for at in chosen], keys[chosen], size, length)
            with compilations.storing():
                found = placement.take(self._compute(self._weights, placement.put(batch)))
            for name, array in found.items():
                if name not in outputs:
                    outputs[name] = np.zeros((len(prompts), *array.shape[1:]), array.dtype)
                outputs[name][chosen] = array[: len(chosen)]
            advance(len(chosen))
        return outputs

    def _step(self, weights: Weights, batch: Arrays) -> Arrays:
        model = self._network.bind(weights)
        return (
            {"vector": call(model.embedding, of_tokens(batch["tokens"], batch["segments"]))}
            if self._embeds
            else generate(model, batch, self._how)
        )

    def _at_hand(self) -> Weights:
        """Each device gets a copy if that fits, or it would gather the model for every token."""
        network, dtype = self._network, jnp.dtype(self._settings.compute_dtype)

        def type_of(name: str, like: jax.ShapeDtypeStruct) -> Any:
            return dtype if name in network.matrices - network.quantized else like.dtype

        shapes = network.shapes_to_predict()
        size = sum(
            like.size * type_of(name, like).itemsize
            for name in shapes
            for like in jax.tree.leaves(shapes[name])
        )
        copied = sharding.replicated(network.mesh) if size < WEIGHTS_SHARE * self._room else None

        def held(name: str, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return like.update(dtype=type_of(name, like), sharding=copied or like.sharding)

        return {name: jax.tree.map(functools.partial(held, name), shapes[name]) for name in shapes}

    def _rows_each(self, length: int, needed: int) -> int:
        """As many as the settings and the cache allow, and not many more than a device needs."""
        mesh, cached = self._network.mesh, self._cache_bytes(length)
        each = min(
            -(-self._settings.inference_batch_size // mesh.size),
            1 << (needed - 1).bit_length(),
            MAX_DEVICE_TOKENS // length,
            int(CACHE_SHARE * self._room / cached),
        )
        enough = self._settings.predict.batch_size or self._network.runtime.kernels.decode_rows
        return max(1, min(each, enough or each))

    def _cache_bytes(self, length: int) -> float:
        """For one row. A model that does not state it is traced."""
        network, more = self._network, self._how.max_new_tokens
        values = network.spec.make_config().cached_values(length, more)
        if values or self._embeds:
            return max(1, values) * jnp.dtype(self._settings.compute_dtype).itemsize
        if length not in self._traced_bytes:
            batch = _padded([], np.zeros((0, 2), np.uint32), network.mesh.size, length)
            _, cache = jax.eval_shape(
                lambda weights: prefill(network.bind(weights), batch, more), network.shapes
            )
            size = sum(like.size * like.dtype.itemsize for like in jax.tree.leaves(cache))
            self._traced_bytes[length] = max(1, size / network.mesh.size)
        return self._traced_bytes[length]

    def _texts(self, rows: pa.Table, prompts: list[list[int]], outputs: Arrays) -> pa.Table:
        texts, tokens, reasons = [], [], []
        for prompt, new, count in zip(prompts, outputs["tokens"], outputs["count"], strict=True):
            tokens.append(new[:count].tolist())
            text = self._tokenizer.text_of(
                tokens[-1], prompt[max(0, len(prompt) - self._context) :]
            )
            text = text.removeprefix(" " * self._network.spec.preprocessing.heals_prompts)
            stops = [text.index(stop) for stop in self._settings.predict.stop if stop in text]
            texts.append(text[: min(stops, default=len(text))])
            reasons.append(
                "stop" if stops or set(tokens[-1][-1:]) & set(self._how.ends) else "length"
            )
        mean = outputs["log_probability"] / np.maximum(outputs["count"], 1)
        answers: dict[str, Any] = {
            "prediction": pa.array(texts, pa.string()),
            "score": pa.array(np.exp(mean), pa.float32()),
            "token_ids": pa.array(tokens, pa.list_(pa.int32())),
            "finish": pa.array(reasons, pa.string()),
        }
        return results(rows, answers)


def _padded(prompts: list[list[int]], keys: np.ndarray, size: int, length: int) -> Arrays:
    tokens, segments = np.zeros((2, size, length), np.int32)
    for row, prompt in enumerate(prompts):
        tokens[row, length - len(prompt) :], segments[row, length - len(prompt) :] = prompt, 1
    keys = np.pad(keys, ((0, size - len(keys)), (0, 0)))
    return {"tokens": tokens, "segments": segments, KEYS: keys, MASK: segments[:, -1]}
