"""One copy of a model, which takes sequences until none is left, and tells when each ends."""

import math
from collections.abc import Iterator

import numpy as np

from tpuflow.core import progress
from tpuflow.engine.network import Weights
from tpuflow.inference.generation.runner import Runner
from tpuflow.inference.generation.sampling import sample
from tpuflow.inference.generation.sequences import Backlog, Sequence
from tpuflow.inference.generation.vocabulary import Vocabulary
from tpuflow.models.contracts import GIVES_NAN, Arrays


class Replica:
    def __init__(self, runner: Runner, vocabulary: Vocabulary) -> None:
        self.runner, self._vocabulary, self._rules = runner, vocabulary, vocabulary.rules
        self._mask_bytes = 4 * -(-self._rules.vocabulary // 32)
        self._sample = runner.network.jit(
            sample, static_argnums=(2, 3), out_shardings=runner.everywhere
        )

    def steps(self, weights: Weights, backlog: Backlog) -> Iterator[list[Sequence]]:
        """Yield those that each step has ended."""
        runner = self.runner
        while step := runner.step(weights, backlog):
            # The devices are at the logits meanwhile.
            live = [(row, it) for row, it in enumerate(step.rows) if it]
            rows = self._options(live, len(step.rows))
            likeliest = max(it.request.options.logprobs or 0 for _, it in live)
            likeliest = likeliest and 1 << (likeliest - 1).bit_length()
            shapes = len(step.rows), likeliest, *rows
            found = runner.programs.run(
                shapes, self._sample, step.logits, rows, self._rules, likeliest
            )
            lists = {
                name: np.asarray(it.addressable_data(0)).tolist() for name, it in found.items()
            }
            for row, it in live:
                if count := it.request.options.logprobs:
                    it.likeliest.append(
                        (lists["tokens"][row][:count], lists["logprobs"][row][:count])
                    )
                self._add(it, lists["token"][row], lists["logprob"][row])
            ended = [it for _, it in live if it.finish or it.error]
            for it in ended:
                runner.release(it)
                it.met = it.matcher = None
            runner.counts.update(slots=len(step.rows), tokens=len(live))
            progress.mark("generating")
            yield ended

    def _options(self, live: list[tuple[int, Sequence]], size: int) -> Arrays:
        rules, places = self._rules, [row for row, _ in live]
        options, rows = [it.request.options for _, it in live], Arrays()

        def add(name: str, values: list, idle: float, dtype: type) -> None:
            rows[name] = np.full((size, *np.shape(values[0])), idle, dtype)
            rows[name][places] = values

        if any(it.temperature for it in options):
            add("temperature", [it.temperature for it in options], 0, np.float32)
            add("key", [it.key for _, it in live], 0, np.uint32)
            add("step", [len(it.new) for _, it in live], 0, np.int32)
            if any(it.top_k for it in options):
                add("top_k", [it.top_k or 0 for it in options], 0, np.int32)
            if any(it.top_p < 1 for it in options):
                add("top_p", [it.top_p for it in options], 1, np.float32)
        penalties = [it.repetition_penalty or rules.repetition_penalty for it in options]
        if any(it != 1 for it in penalties):
            add("penalty", penalties, 1, np.float32)
            add("met", [self._met(it) for _, it in live], 0, np.uint8)
        if rules.min_new_tokens:  # which a schema overrules, for it may allow nothing but the end
            short = [len(it.new) < rules.min_new_tokens for _, it in live]
            free = [not it.json_schema for it in options]
            add("must_go_on", list(np.logical_and(short, free)), False, bool)
        if any(it.json_schema for it in options):
            add("allowed", [self._allowed(it) for _, it in live], 255, np.uint8)
        return rows

    def _met(self, sequence: Sequence) -> np.ndarray:
        if sequence.met is None:
            flags = np.zeros(8 * self._mask_bytes, bool)
            flags[sequence.request.prompt * self._vocabulary.follows_prompt + sequence.new] = True
            sequence.met = np.packbits(flags, bitorder="little")
        return sequence.met

    def _allowed(self, sequence: Sequence) -> np.ndarray:
        if not (schema := sequence.request.options.json_schema):
            return np.full(self._mask_bytes, 255, np.uint8)
        sequence.matcher = sequence.matcher or self._vocabulary.grammars.matcher(schema)
        return np.frombuffer(sequence.matcher.compute_bitmask(), np.uint8)[: self._mask_bytes]

    def _add(self, sequence: Sequence, token: int, logprob: float) -> None:
        sequence.new.append(token)
        sequence.logprobs.append(logprob)
        if sequence.met is not None:
            sequence.met[token // 8] |= 1 << token % 8
        if math.isnan(logprob):
            sequence.error = GIVES_NAN
        elif (matcher := sequence.matcher) and not matcher.consume_token(token):
            why = matcher.get_error().partition("\n")[0]
            sequence.error = f"its answer cannot be held to the JSON schema ({why:.200})"
        elif self._vocabulary.has_stopped(sequence):
            sequence.finish = "stop"
            if matcher and token not in self._rules.ends:
                sequence.error = "a stop text has cut its JSON short (remove it, or the schema)"
        elif not sequence.steps_left:
            sequence.finish = "length"
