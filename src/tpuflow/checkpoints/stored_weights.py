"""A stored model's weights as an export needs them, a chunk at a time."""

import contextlib
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from tpuflow.checkpoints.chunks import Chunks, open_chunks
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.models import catalogue, hub_mapping
from tpuflow.models.contracts import MASK, Calibration
from tpuflow.models.layers import lora
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.registry import Model


class StoredWeights:
    def __init__(self, spec: ModelSpec, folders: list[Chunks]) -> None:
        self._spec, self._config = spec, spec.make_config()
        self._homes = {name: chunks for chunks in folders for name in chunks.shapes}
        self.shapes = {name: chunks.shapes[name] for name, chunks in self._homes.items()}

    def whole(self, name: str) -> np.ndarray:
        return np.concatenate([values for _, values in self._homes[name].read(name)])

    def merged(self, name: str) -> Iterator[np.ndarray]:
        """In floats, with what LoRA has learnt added in."""
        others = {it: self.whole(it) for it in lora.parts_of(name)[1:] if it in self._homes}
        for span, values in self._homes[name].read(name):
            parts = {name: values} | {part: array[span] for part, array in others.items()}
            yield np.asarray(lora.merged(lora.lora_of(self._config), name, parts))

    def tensor(self, name: str) -> np.ndarray:
        """A small weight, laid out as in PyTorch."""
        terms, values = catalogue.hub_terms(self._spec.name), self.whole(name).astype(np.float32)
        if name in ("head.kernel", "head.bias"):
            scale, shift = _head_changes(self._spec)
            values = values * scale + (shift if name == "head.bias" else 0)
        if hasattr(terms, "exported"):
            row = self._spec.preprocessing.row
            values = np.asarray(terms.exported(self._config, row, name, values))
        shape = hub_mapping.tensor_shape(terms, self._config, name, values.shape)
        if not name.endswith(".kernel"):
            return values.reshape(shape)
        axes = hub_mapping.KERNEL_AXES[len(shape)]
        return values.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())


@contextlib.contextmanager
def open_weights(model: Model) -> Iterator[StoredWeights]:
    with contextlib.ExitStack() as stack:
        opened = (open_chunks(uri, "weights", sums) for uri, sums in model.folders.items())
        yield StoredWeights(model.spec, list(map(stack.enter_context, opened)))


def head_config(spec: ModelSpec) -> dict[str, object]:
    """What `transformers` must know of a head with outputs for each row."""
    learnt, task = spec.preprocessing, catalogue.plain_task(spec.task)
    kinds = {"classify": "single_label_classification", "tag": "multi_label_classification"}
    if not (kind := (kinds | {"regress": "regression"}).get(task)):
        return {}
    if task == "regress" and learnt.loss != "squared":
        raise InputError(
            f"--format: transformers has no head for the loss {learnt.loss}. Use the format "
            "tpuflow, or train with task_options.loss: squared."
        )
    decision = spec.calibration or Calibration()
    if decision.threshold != 0.5 or len(set(decision.boosts)) > 1:
        progress.warn(
            "The export gives the model's probabilities, but transformers knows nothing of its "
            f"decision threshold ({decision.threshold:.3g}) or of weights for its classes"
        )
    names = learnt.classes or learnt.targets or (learnt.row.label or "label",)
    numbers = {name: number for number, name in enumerate(names)}
    return {"problem_type": kind, "id2label": dict(enumerate(names)), "label2id": numbers}


def _head_changes(spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift that make its outputs calibrated logits, or the label itself."""
    if target := spec.preprocessing.target:
        return np.array(target.deviation), np.array(target.mean)
    calibration = spec.calibration or Calibration()
    task, scale = spec.make_task(), np.array(calibration.scale)
    # A task may add to what the model gives, as `tag` does each tag's prior.
    added = task.checked(jnp.zeros((1, task.signature.outputs)), {MASK: np.ones(1)})[0]
    return scale, scale * np.asarray(added) + np.array(calibration.shift)
