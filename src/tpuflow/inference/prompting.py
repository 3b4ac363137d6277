"""Turns prepared prompts into requests, and what has been generated into results."""

import collections
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from tpuflow.config.settings import PredictSettings, Settings
from tpuflow.core.layout import Layout
from tpuflow.core.schema import ERROR, ID, REQUEST, TEXT, Schema, input_column
from tpuflow.data import hashing
from tpuflow.data.blocks import Blocks
from tpuflow.data.prefetch import prefetch
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.openai_requests import RowRequest
from tpuflow.engine.network import Network, Weights
from tpuflow.inference import layout, openai_results
from tpuflow.inference.answerer import Advance, Answerer, Answers
from tpuflow.inference.generation.generator import Generator, runner_for
from tpuflow.inference.generation.sequences import Request, Sequence
from tpuflow.inference.generation.vocabulary import Vocabulary
from tpuflow.models.contracts import results

_TOKEN = [("token_id", pa.int32()), ("token", pa.string()), ("logprob", pa.float32())]
_LOGPROBS = pa.list_(pa.struct([*_TOKEN, ("top", pa.list_(pa.struct(_TOKEN)))]))


class Prompted(Answerer):
    def __init__(self, settings: Settings, network: Network, row: Schema, model: str) -> None:
        self._settings, self._network, self._column = settings, network, row.inputs[TEXT]
        self._model = model
        self._options = functools.lru_cache(256)(self._options_in)

    def traced(self) -> jax.stages.Traced:
        return self.programs()["decode"]

    def programs(self) -> dict[str, jax.stages.Traced]:
        """Those of one replica, for a full batch of prompts as long as the training rows."""
        meshes, new = layout.replicas(self._network.mesh), self._settings.predict.max_new_tokens
        runner = runner_for(self._settings, self._network.on(meshes[0]), len(meshes))
        return runner.traced(runner.most_rows, self._network.task.signature.length + new, new)

    def answer(
        self, weights: Weights, blocks: Blocks, spans: list[range], advance: Advance
    ) -> Iterator[tuple[int, Answers]]:
        team, read = self._generator.team, collections.deque[pa.Table]()
        own = range(team.number, len(spans), team.among)

        def groups() -> Iterator[list[Request]]:
            for span in (spans[number] for number in own):
                rows, requests = self._asked(next(blocks.batches(span.start, span.stop, len(span))))
                read.append(rows)
                yield requests

        done = self._generator.generate(
            weights, prefetch(groups()), lambda rows: advance(rows * team.among)
        )
        for samples, number in zip(done, own, strict=True):
            rows = read.popleft()
            if team.is_first:
                yield number, iter([self._results(rows, samples)])

    def summary(self) -> str:
        counts = self._generator.counts
        used = counts["tokens"] / (counts["slots"] or 1)
        return (
            f"Generated {counts['tokens']:,} tokens, in {used:.1%} "
            f"of the decode slots. Of {counts['prompt_tokens']:,} prompt tokens, "
            f"{counts['shared_tokens']:,} were in the KV cache already"
        )

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        learnt = self._network.spec.preprocessing
        return Vocabulary(
            ChatTokenizer(Layout(self._settings.storage), learnt.row.tokenizer), learnt
        )

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self._settings, self._network, self._vocabulary)

    def _options_in(self, request: str | None) -> PredictSettings:
        predict = self._settings.predict
        return RowRequest(**json.loads(request)).applied(predict) if request else predict

    def _asked(self, rows: pa.Table) -> tuple[pa.Table, list[Request]]:
        """Return the rows with any further errors, and a request for each that has none."""
        ids, errors, requests = rows[ID].combine_chunks(), rows[ERROR].to_pylist(), []
        predict, prompts = self._settings.predict, rows[input_column(TEXT)].to_pylist()
        keys = hashing.random_keys(ids, predict.seed)
        for at, options in enumerate(map(self._options, rows[REQUEST].to_pylist())):
            if errors[at] or (error := self._refusal(len(prompts[at]), options)):
                errors[at] = errors[at] or error
                continue
            has_own = options.seed != predict.seed
            key = hashing.random_keys(ids[at : at + 1], options.seed)[0] if has_own else keys[at]
            requests.append(Request(prompts[at], key, options))
        return _with_errors(rows, errors), requests

    def _refusal(self, prompt: int, options: PredictSettings) -> str:
        """What the row's own options ask beyond the settings."""
        predict, room = self._settings.predict, self._column.size
        more = options.max_new_tokens - predict.max_new_tokens
        if self._vocabulary.follows_prompt and prompt + more > room:
            left = max(0, room + predict.max_new_tokens - prompt)
            return (
                f"its max_tokens is {options.max_new_tokens:,}, and the model has room for {left:,}"
            )
        if options.samples > 1 and not options.temperature:
            return (
                "it asks for several samples, which with a temperature of 0 would all be the same"
            )
        if predict.format == "openai":
            return ""
        if options.samples > 1 and predict.samples == 1:
            return "its n needs predict.format openai, or predict.samples"
        if options.logprobs is not None and predict.logprobs is None:
            return "its logprobs need predict.format openai, or predict.logprobs"
        return ""

    def _results(self, rows: pa.Table, samples: list[list[Sequence]]) -> tuple[pa.Table, pa.Table]:
        predict, vocabulary, found = self._settings.predict, self._vocabulary, iter(samples)
        by_row = [[] if error else next(found) for error in rows[ERROR].to_pylist()]
        if predict.format == "openai":
            return rows, openai_results.results(rows, by_row, vocabulary, self._model)
        flat = [(at, n, it) for at, row in enumerate(by_row) for n, it in enumerate(row or [None])]
        rows, sequences = rows.take([at for at, _, _ in flat]), [it for _, _, it in flat]
        errors = zip(rows[ERROR].to_pylist(), sequences, strict=True)
        rows = _with_errors(rows, [it.error or None if it else error for error, it in errors])

        def column(value: Any, kind: pa.DataType) -> pa.Array:
            return pa.array([it and value(it) for it in sequences], kind)

        answers = {
            "prediction": column(vocabulary.answer, pa.string()),
            "score": column(lambda it: math.exp(np.mean(it.logprobs)), pa.float32()),
            "token_ids": column(lambda it: it.new, pa.list_(pa.int32())),
            "finish": column(lambda it: it.finish, pa.string()),
        }
        if predict.logprobs is not None:
            answers["logprobs"] = column(vocabulary.logprobs, _LOGPROBS)
        table = results(rows, answers)
        if predict.samples > 1:
            table = table.add_column(1, "sample", pa.array([n for _, n, _ in flat], pa.int32()))
        return rows, table


def _with_errors(rows: pa.Table, errors: list[str | None]) -> pa.Table:
    return rows.set_column(rows.column_names.index(ERROR), ERROR, pa.array(errors, pa.string()))
