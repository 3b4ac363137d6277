"""A model that stays on this machine's first device, for `load_model` and for the server."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from tpuflow.config import locations, overrides
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import load_settings, settings_from
from tpuflow.core import ownership, storage
from tpuflow.core.errors import InputError
from tpuflow.data.prediction_rows import generates, row_to_predict
from tpuflow.data.processors import processor_named
from tpuflow.inference.predictor import Predictor
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import Calibration
from tpuflow.parallel.sharding import make_mesh
from tpuflow.preflight import checks, generation, inheritance
from tpuflow.preflight.resolution import locate_model
from tpuflow.runs.artifacts import Exported
from tpuflow.runs.registry import Model, open_model

_THRESHOLD = "task_options.threshold"
_OF_TRAINING = ("task", "model", "evaluate", "promote")


class Place(NamedTuple):
    """Where a model is looked for, and the settings that it is to predict with."""

    wanted: str
    changes: dict[str, Any]
    settings: Settings | None = None  # of the file that named it

    @classmethod
    def of(cls, location: str, assignments: Sequence[str] = ()) -> "Place":
        if location.endswith((".yaml", ".yml")):
            found = load_settings(location, assignments)
            given = {
                "data": found.data.model_dump(),
                "predict": found.predict.model_dump(exclude={"incremental", "format", "mesh"}),
            }
            of_training = (it for it in overrides.parse(assignments) if _is_settled(it[0]))
            return cls(found.predict.model, given | dict(of_training), found)
        if storage.is_local(location) and not location.endswith(".json"):
            # An artifact's file says where the model is.
            location = Exported.read(location).uri if ownership.is_record(location) else location
        if not location.startswith(locations.HUB):
            location = locations.absolute(location, Path.cwd())
        return cls(location, dict(overrides.parse(assignments)))

    def located(self) -> str:
        """With a settings file, the folder that `predict.model` stands for now."""
        if not self.settings:
            return self.wanted
        return locate_model(self.settings, self.wanted, "predict.model")


class Resident:
    def __init__(self, location: str, changes: Mapping[str, Any], key: str) -> None:
        """All is checked here, and the weights are left to `predictor`."""
        self._folder = tempfile.TemporaryDirectory(prefix="tpuflow-")
        place = {"name": "loaded", "storage": self._folder.name}
        settings = settings_from(place, {"train.precision": "float32", **changes}.items())
        for name in (it for it in changes if _is_settled(it) and it != _THRESHOLD):
            raise InputError(f"{name}: is settled when a model is trained. Remove it.")
        if settings.predict.format == "openai":
            raise InputError("predict.format: is that of files, and this gives a table. Remove it.")
        self.uri = locate_model(settings, location, key)
        settings, _, self.tokenizer, _ = inheritance.for_predicting(settings, self.uri)
        self.settings = generation.settled(settings, self.tokenizer, has_source=True)
        checks.check_quantize(self.settings, trains=False)
        checks.check_methods(self.settings, has_source=True)
        self.model = _at_threshold(open_model(self.uri), settings.task_options.threshold)
        self.row = row_to_predict(settings.predict, self.model.spec)
        self.generates = generates(settings.predict, self.model.spec, self.row)
        self.processor = processor_named(self.model.spec.processor)
        self.main_field = self.processor.main_field(settings.data, self.row)
        self.reads_images = any(column.kind == "image" for column in self.row.inputs.values())

    def predictor(self) -> Predictor:
        mesh = make_mesh({"data": 1, "fsdp": 1, "tensor": 1}, jax.local_devices()[:1])
        return Predictor(self.settings, self.model, self.row, mesh)


def _is_settled(key: str) -> bool:
    return key.startswith(_OF_TRAINING)


def _at_threshold(model: Model, threshold: float | None) -> Model:
    if not threshold:
        return model
    learnt, changes = model.spec.preprocessing, dict[str, Any](threshold=threshold)
    if not task_entry(model.spec.task).learns_tags:
        if len(learnt.classes) != 2:
            raise InputError(f"{_THRESHOLD}: is for two classes, and for tags. Remove it.")
        positive = learnt.positive or learnt.classes[-1]
        changes["boosts"] = [
            1 - threshold if it == positive else threshold for it in learnt.classes
        ]
    calibration = (model.spec.calibration or Calibration()).model_copy(update=changes)
    return model.model_copy(
        update={"spec": model.spec.model_copy(update={"calibration": calibration})}
    )
