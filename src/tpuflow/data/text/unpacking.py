"""From packed rows back to their documents, with the spans of each that are learnt."""

import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuflow.core.columns import to_numpy
from tpuflow.core.schema import ID, NO_TARGET, TARGET, TEXT, Schema
from tpuflow.data.text.tokenizer import Tokenizer


class Unpacked(NamedTuple):
    id: str
    row: int
    number: int  # in its row, from 1
    tokens: list[int]  # for an encoder and a decoder, those of one and then of the other
    weights: list[float]  # of each token's loss
    fills_row: bool  # so that it may be cut short

    def spans(self) -> Iterator[tuple[int, int, float]]:
        """Yield the start, the stop and the weight of each run of tokens that weigh alike."""
        start = 0
        for weight, run in itertools.groupby(self.weights):
            yield start, (start := start + len(list(run))), weight

    def pieces(self, tokenizer: Tokenizer) -> list[tuple[str, float]]:
        """The text of those. Whether a token starts with a space can depend on those before it."""
        spans = list(self.spans())
        texts = ["", *(tokenizer.spelled(self.tokens[:stop]) for _, stop, _ in spans)]
        # A character's bytes may lie on both sides of a border.
        ends = [len(text.rstrip("\ufffd")) for text in texts[:-1]] + [len(texts[-1])]
        borders = itertools.pairwise(ends)
        return [(texts[-1][a:b], it[2]) for (a, b), it in zip(borders, spans, strict=True)]


def unpacked(rows: pa.Table, row: Schema) -> Iterator[Unpacked]:
    arrays = {name: to_numpy(rows, name, column) for name, column in row.inputs.items()}
    for at, ids in enumerate(rows[ID].to_pylist()):
        for number, name in enumerate(json.loads(ids), 1):
            own = {key: it[at][:, it[at][-1] == number] for key, it in arrays.items()}
            tokens, weights = _weighed(own, row.inputs[TEXT].kind)
            last = TARGET if TARGET in own else TEXT
            fills_row = own[last].shape[1] == arrays[last].shape[-1]
            yield Unpacked(name, at, number, tokens.tolist(), weights.tolist(), fills_row)


def _weighed(planes: dict[str, np.ndarray], kind: str) -> tuple[np.ndarray, np.ndarray]:
    tokens, targets, *bits = planes[TEXT]
    if TARGET in planes:
        whole = np.append(tokens, planes[TARGET][0])
        return whole, (np.arange(len(whole)) >= len(tokens)).astype(float)
    weights = (targets != NO_TARGET) * (bits[0].view(np.float32) if bits[1:] else np.float32(1))
    if kind == "maskable":
        return tokens, weights
    count = len(tokens) + bool(weights[-1])  # the last token is only ever a target
    return np.append(tokens, targets[-1:])[:count], np.append(np.float32(0), weights)[:count]
