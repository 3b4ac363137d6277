"""Joins the preprocessing, the model and its results in the signature `serving_default`."""

import re
import unicodedata
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.savedmodel import refusal
from tpuflow.checkpoints.savedmodel.columns import Columns, Tensors
from tpuflow.checkpoints.savedmodel.graph import Graph
from tpuflow.checkpoints.savedmodel.operations import Unsupported
from tpuflow.checkpoints.savedmodel.program import trace
from tpuflow.checkpoints.savedmodel.results import results
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.core.schema import input_column
from tpuflow.engine.network import Network, Weights, on_one_cpu
from tpuflow.models.catalogue import plain_task
from tpuflow.models.contracts import KEYS, Arrays
from tpuflow.models.runtime import Runtime
from tpuflow.runs.registry import Model

CHECKED_ROWS, TOLERANCE = 4, 1e-3  # made-up rows give larger activations than real ones


def save(model: Model, settings: Settings, folder: str) -> dict[str, str]:
    """Return the column that each input stands for."""
    learnt, embeds = model.spec.preprocessing, settings.predict.output == "embedding"
    columns, kind = Columns(learnt, settings.data.missing), plain_task(model.spec.task)
    with jax.default_device(jax.devices("cpu")[0]):
        answer, variables = _translated(model, embeds)
    specs = columns.specs()
    sources = input_names(specs)

    @tf.function(autograph=False)
    def serve(*given: tf.Tensor) -> Tensors:
        batch, errors = columns.encode(dict(zip(specs, given, strict=True)))
        return results(learnt, "embedding" if embeds else kind, answer(batch), errors)

    named = (tf.TensorSpec.from_spec(specs[column], name) for name, column in sources.items())
    signature, root = serve.get_concrete_function(*named), tf.Module()
    root.weights, root.tables = variables, columns.texts.tables
    tf.saved_model.save(root, folder, {"serving_default": signature})
    return sources


def input_names(columns: Iterable[str]) -> dict[str, str]:
    """A tensor's name is ASCII. A column whose name suits keeps it, whatever the others are."""
    columns, found = list(columns), dict[str, str]()
    for column in columns:
        name = column
        if not re.fullmatch("[a-z][a-z0-9_]*", column):
            letters = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode()
            name = base = "_".join(re.findall("[a-z0-9]+", letters.lower()))
            if not base[:1].isalpha():
                name = base = f"column_{base}".rstrip("_")
            number = 1
            while name in found or name in columns:
                name = f"{base}_{(number := number + 1)}"
        found[name] = column
    return found


def _translated(model: Model, embeds: bool) -> tuple[Callable[..., Tensors], list[tf.Variable]]:
    spec, mesh = model.spec, on_one_cpu(model.spec).mesh
    _, weights = load_model(model, mesh, "float32")
    network = Network(spec, mesh, "float32", runtime=Runtime())
    task, names = network.task, list(map(input_column, spec.preprocessing.row.inputs))
    example = task.example(CHECKED_ROWS)

    def answers(weights: Weights, inputs: Arrays) -> Arrays:
        rows, bound = len(inputs[KEYS]), network.bind(weights)
        batch = {name: it[:rows] for name, it in example.items()} | inputs
        if not embeds:
            return task.answers(bound, batch)
        if not hasattr(bound, "embedding"):
            raise InputError("predict.output: the model has no method `embedding`. Add one.")
        return {"vector": task.embedded(bound, batch).astype(jnp.float32)}

    program = trace(answers, weights, {name: example[name][:1] for name in (*names, KEYS)})
    keys = program.inputs.pop(KEYS)
    if any(it is keys for step in program.steps for it in step.operands):
        raise refusal(f"the task {spec.task}, whose forward draws random numbers by each row's id")
    given = {name: np.asarray(example[name]) for name in names}
    specs = {name: tf.TensorSpec([None, *it.shape[1:]], it.dtype) for name, it in given.items()}
    try:
        graph = Graph(program)
        answer = tf.function(graph.__call__, [specs], autograph=False)
        found = answer(given)
    except Unsupported as error:
        raise refusal(f"the JAX operation {error}, which {spec.name} uses") from None
    except (tf.errors.OpError, TypeError, ValueError) as error:
        said = " ".join(str(error).split())[-300:]
        raise refusal(f"{spec.name}, which TensorFlow cannot run ({said})") from error
    for name, right in jax.jit(answers)(weights, given | {KEYS: example[KEYS]}).items():
        is_close = np.allclose(found[name], right, TOLERANCE, TOLERANCE, equal_nan=True)
        if right.dtype.kind == "f" and not is_close:
            raise refusal(
                f"{spec.name}, which gives other outputs for single rows in TensorFlow than for "
                "a batch in JAX. A row's outputs must not depend on other rows"
            )
    return answer, list(graph.variables.values())
