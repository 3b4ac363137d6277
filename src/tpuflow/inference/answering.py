"""Has a model answer each learnt turn of a split, and scores that against what the data says."""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from tpuflow.config.settings import PredictSettings
from tpuflow.core import progress
from tpuflow.core.mixing import splitmix
from tpuflow.core.schema import KEY, TARGET
from tpuflow.data.blocks import Blocks
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.unpacking import unpacked
from tpuflow.engine import hosts
from tpuflow.engine.memory import device_room
from tpuflow.engine.network import Network, Weights
from tpuflow.inference import layout
from tpuflow.inference.folds import FOLD, lots
from tpuflow.inference.generation.generator import Generator
from tpuflow.inference.generation.sequences import Request
from tpuflow.inference.generation.vocabulary import Vocabulary
from tpuflow.inference.scores import Scored
from tpuflow.inference.waiting import at_own_pace
from tpuflow.models import answer_metrics
from tpuflow.parallel.sharding import shard_bytes
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.diagnosis import ShownAnswer

SHOWN, SHOWN_CHARACTERS = 12, 600
ROWS_READ = 256
STATE_COPIES = 3  # of a trained weight, with AdamW's moments


class AskedTurn(NamedTuple):
    lot: tuple[float, str, int]  # which orders them alike, however they are packed
    fold: int
    prompt: list[int]
    reference: list[int]


class Answered(NamedTuple):
    values: dict[str, list[tuple[int, float]]]  # by metric, each turn's fold and value
    shown: tuple[ShownAnswer, ...]

    def metrics(self, without: int = -1) -> dict[str, float]:
        kept = {name: [v for fold, v in it if fold != without] for name, it in self.values.items()}
        return {name: float(np.mean(values)) for name, values in kept.items() if values}

    def added_to(self, scored: Scored) -> Scored:
        metrics = scored.measures.metrics | self.metrics()
        return Scored(
            measures=scored.measures.model_copy(update={"metrics": metrics}),
            without={fold: found | self.metrics(fold) for fold, found in scored.without.items()},
        )


class AnswerScorer:
    """Greedily, from the very tokens that come before each turn in the data."""

    def __init__(
        self, run: Run, network: Network, dataset: Dataset, split: str, documents: int
    ) -> None:
        settings, self._run, self._split = run.settings, run, split
        self._tokenizer = ChatTokenizer(run.layout, dataset.preprocessing.row.tokenizer)
        self._ends = set(self._tokenizer.end_tokens(network.spec.preprocessing))
        metrics = answer_metrics.asked(settings).items()
        self._measures = {name: answer_metrics.measure_of(metric) for name, metric in metrics}
        own = list(self._asked(Blocks(run.layout, dataset.splits[split]), dataset, documents))
        each = map(json.loads, hosts.gathered(json.dumps(own).encode()))
        self._questions = [AskedTurn(*turn) for turns in each for turn in turns]
        # With less room, no answer could equal its reference.
        needed = max((len(it.reference) + 1 for it in self._questions), default=0)
        longest = max(settings.predict.max_new_tokens, needed)
        self._options = PredictSettings(max_new_tokens=longest)
        self._settings, self._network = settings, network
        self._vocabulary = Vocabulary(self._tokenizer, network.spec.preprocessing)
        self._generators = functools.cache(self._generator)

    def answered(self, weights: Weights, may_replace: bool) -> Answered:
        """Every host must call it, and gets the results of all. Replacing weights frees them."""
        network, generator = self._generators(may_replace)
        weights, team = weights if may_replace else dict(weights), generator.team
        for name in sorted(weights) if network is not self._network else ():
            weights[name] = jax.block_until_ready(network.to_predict(name, weights[name]))
        questions, tokenizer = self._questions[team.number :: team.among], self._tokenizer
        meter = progress.Progress(f"answering {self._split} turns", len(questions))
        requests = [Request(it.prompt, np.zeros(2, np.uint32), self._options) for it in questions]
        with at_own_pace(self._run):
            [samples] = generator.generate(weights, [requests], meter.advance)
        values, shown = {name: list[tuple[int, float]]() for name in self._measures}, []
        for question, [sequence] in zip(questions, samples, strict=True) if team.is_first else ():
            answer = tokenizer.said(self._ended(sequence.new))
            reference, prompt = (
                tokenizer.said(question.reference),
                tokenizer.spelled(question.prompt),
            )
            for name, measure in self._measures.items():
                if (value := measure(answer, reference, prompt)) is not None:
                    values[name].append((question.fold, float(value)))
            texts = [it.text[:SHOWN_CHARACTERS] for it in (reference, answer)]
            shown.append((question.lot, prompt[-SHOWN_CHARACTERS:], *texts))
        own = json.dumps([values, sorted(shown)[:SHOWN]]).encode()
        each = list(map(json.loads, hosts.gathered(own)))
        values = {name: [pair for found, _ in each for pair in found[name]] for name in values}
        for name in (name for name, found in values.items() if not found):
            progress.warn(f"evaluate.metrics: no turn of the {self._split} split counts for {name}")
        first = sorted(it for _, some in each for it in some)[:SHOWN]
        return Answered(
            values,
            tuple(
                ShownAnswer(id=lot[1], prompt=p, reference=r, answer=a) for lot, p, r, a in first
            ),
        )

    def _generator(self, may_replace: bool) -> tuple[Network, Generator]:
        """Beside training's state there may be no room for a copy. Then its own weights serve."""
        network, settings = self._network, self._settings
        resident: float = sum(
            shard_bytes(like) * (STATE_COPIES if name in network.trainable else 1)
            for name, like in network.shapes.items()
            if not may_replace
        )
        room = device_room(settings, network.mesh) - resident
        shape = layout.shape_to_generate(network, settings.hardware, room)
        if may_replace or layout.cache_room(network, shape, room) > room / 4:
            network = network.on(layout.arranged(network.mesh, shape))
        else:
            resident -= layout.weight_bytes(network, network.mesh.shape)
        return network, Generator(settings, network, self._vocabulary, resident)

    def _asked(self, blocks: Blocks, dataset: Dataset, documents: int) -> Iterator[AskedTurn]:
        """This host's. Of too many documents, the same sample for every model."""
        row, share = dataset.preprocessing.row, documents / dataset.source_rows(self._split)
        if share < 1:
            progress.note(f"Answers are scored on about {documents:,} {self._split} documents")
        each = -(-blocks.rows // jax.process_count())
        start = each * jax.process_index()
        for rows in blocks.batches(start, min(blocks.rows, start + each), ROWS_READ):
            drawn = [
                splitmix(np.array(keys, np.uint64) ^ np.uint64(1)) / 2**64
                for keys in rows[KEY].to_pylist()
            ]
            kept = [at for at, found in enumerate(drawn) if found.min() < share]
            rows, drawn = rows.take(np.array(kept, int)), [drawn[at] for at in kept]
            folds = lots(rows, dataset)[FOLD]
            for found in unpacked(rows, row):
                if (lot := float(drawn[found.row][found.number - 1])) >= share:
                    continue
                for first, stop, weight in found.spans():
                    whole, reference = (
                        found.tokens[first:stop],
                        self._ended(found.tokens[first:stop]),
                    )
                    is_cut = found.fills_row and stop == len(found.tokens) and whole == reference
                    is_text = first == 1 and TARGET not in row.inputs
                    if weight and not is_cut and not is_text:
                        fold = int(folds[found.row, found.number])
                        yield AskedTurn(
                            (lot, found.id, first), fold, found.tokens[:first], reference
                        )

    def _ended(self, tokens: list[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token not in self._ends, tokens))
