"""Small decoders and text for them."""

import json
import tempfile

import jax
import numpy as np

from support.runs import mesh_of, rows_of, settings_for
from tpuflow.core.columns import to_numpy
from tpuflow.core.layout import Layout
from tpuflow.core.schema import TEXT, Column, Preprocessing, Schema
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.tokenizer_files import store_tokenizer
from tpuflow.engine.network import Network
from tpuflow.inference.generation.generator import Generator
from tpuflow.inference.generation.vocabulary import Vocabulary
from tpuflow.models.spec import specify

DECODER = (
    "model.name=decoder",
    "model.options={width: 32, heads: 4, kv_heads: 2, hidden: 64}",
    "data.length=32",
)


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sums(count):
    """Responses of very different lengths, so that rows weigh differently."""
    return [{"prompt": f"{n} dots:", "response": "." * (1 + n % 19)} for n in range(count)]


def network_for(*changes, remat="none"):
    settings = settings_for("synthetic", "unused", *DECODER, *changes)
    column = Column(kind="tokens", shape=(3, settings.data.length), vocabulary=258)
    spec = specify(settings, Preprocessing(row=Schema(inputs={TEXT: column}), classes=()))
    return Network(spec, mesh_of(settings), "float32", remat), settings.train


def generator_for(weights, *changes):
    """With the tokenizer `bytes`. Return it, and the weights on its mesh."""
    network, settings = network_for(*changes)[0], settings_for("synthetic", "unused", *changes)
    with tempfile.TemporaryDirectory() as folder:
        name = store_tokenizer("bytes", Layout(folder))
        vocabulary = Vocabulary(ChatTokenizer(Layout(folder), name), network.spec.preprocessing)
    placed = {name: network.to_predict(name, weight) for name, weight in weights.items()}
    return Generator(settings, network, vocabulary), placed


def logits_of(network, weights, tokens, segments=None):
    inputs = {"tokens": tokens, "segments": np.ones_like(tokens) if segments is None else segments}
    return np.asarray(
        jax.jit(lambda w, x: network.bind(w)(x["tokens"], x["segments"]).whole())(weights, inputs)
    )


def pieces_of(run, dataset, split):
    """Return the tokens and targets of each packed piece, by its id."""
    rows, pieces = rows_of(run, dataset, split), {}
    planes = to_numpy(rows, TEXT, dataset.preprocessing.row.inputs[TEXT])
    for ids, (tokens, targets, segments) in zip(rows["id"].to_pylist(), planes, strict=True):
        assert (targets[segments == 0] == -1).all()
        for number, name in enumerate(json.loads(ids), 1):
            assert name not in pieces
            pieces[name] = tokens[segments == number].tolist(), targets[segments == number].tolist()
    return pieces


def all_pieces(run, dataset):
    return {k: v for split in dataset.splits for k, v in pieces_of(run, dataset, split).items()}
