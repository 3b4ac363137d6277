"""Predicts in the caller's own process, by the same path as the pipeline."""

import io
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from tpuflow.config import locations
from tpuflow.config.settings_file import load_settings, settings_from
from tpuflow.core import ownership, progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.progress import Progress
from tpuflow.core.storage import memory
from tpuflow.data.blocks import Blocks
from tpuflow.data.prediction_rows import row_to_predict
from tpuflow.data.preparing import DatasetOrder, prepare_dataset
from tpuflow.data.processors import processor_named
from tpuflow.data.sources import source_for
from tpuflow.data.sources.contract import Request
from tpuflow.inference.predict_job import unit_rows
from tpuflow.inference.predictor import Predictor
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import Calibration
from tpuflow.parallel.sharding import make_mesh
from tpuflow.preflight import checks, generation, inheritance
from tpuflow.preflight.resolution import locate_model
from tpuflow.runs.artifacts import Exported
from tpuflow.runs.dataset import UNSPLIT, Dataset
from tpuflow.runs.registry import Model, open_model

if TYPE_CHECKING:
    from kfp.dsl import Artifact

_KEY, _THRESHOLD = "load_model", "task_options.threshold"
_OF_TRAINING = ("task", "model", "evaluate", "promote")


class LoadedModel:
    """What `load_model` returns."""

    def __init__(self, location: str, changes: Mapping[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tpuflow-")
        place = {"name": "loaded", "storage": self._folder.name}
        settings = settings_from(place, {"train.precision": "float32", **changes}.items())
        for key in (it for it in changes if it.startswith(_OF_TRAINING) and it != _THRESHOLD):
            raise InputError(f"{key}: is settled when a model is trained. Remove it.")
        if settings.predict.format == "openai":
            raise InputError("predict.format: is that of files, and this gives a table. Remove it.")
        self.uri = locate_model(settings, location, _KEY)
        self._settings, _, self._tokenizer, _ = inheritance.for_predicting(settings, self.uri)
        self._settings = generation.settled(self._settings, self._tokenizer, has_source=True)
        checks.check_quantize(self._settings, trains=False)
        checks.check_methods(self._settings, has_source=True)
        model = _at_threshold(open_model(self.uri), settings.task_options.threshold)
        self._row = row_to_predict(settings.predict, model.spec)
        self._reads = model.spec.preprocessing.model_copy(update={"row": self._row})
        processor = processor_named(model.spec.processor)
        self._field = processor.main_field(self._settings.data, self._row)
        self._reads_images = any(column.kind == "image" for column in self._row.inputs.values())
        # Kept here, so that a prediction reads nothing from the model's folder.
        held = Layout(settings.storage).tokenizer(self._tokenizer)
        names = storage.children(held) if self._tokenizer else []
        self._tokenizer_files = {name: storage.read(storage.join(held, name)) for name in names}
        mesh = make_mesh({"data": 1, "fsdp": 1, "tensor": 1}, jax.local_devices()[:1])
        self._predictor = Predictor(self._settings, model, self._row, mesh)

    def predict(self, rows: Any) -> pa.Table:
        """Return a result for each row, with the columns that the predict pipeline writes.

        `rows` is a path, glob or URI; a list of dicts or of texts; or a pandas or Arrow table.
        """
        is_path = isinstance(rows, str | os.PathLike)  # of more rows, it may be, than memory holds
        with (
            tempfile.TemporaryDirectory(prefix="tpuflow-") if is_path else memory.folder() as folder
        ):
            changes = {
                "storage": f"{folder}/storage",
                "predict.source": _source(rows, folder, self._field, self._reads_images),
            }
            settings = settings_from(self._settings.model_dump(), changes.items())
            checks.check_sources(settings, "predict")
            for name, content in self._tokenizer_files.items():
                storage.write(Layout(settings.storage).tokenizer(self._tokenizer, name), content)
            request = replace(Request.to_predict(settings, self._tokenizer), allows_none=True)
            order = DatasetOrder(request, source_for(request).snapshot(request), self._reads)
            prepare_dataset(order)
            for text in Dataset.read(order.uri).card.warnings:
                progress.warn(text)
            progress.take_warnings()  # which no summary is to hold
            if not (shards := Dataset.read(order.uri).splits.get(UNSPLIT)):
                raise InputError("rows: there are none. Give one or more.")
            blocks = Blocks(Layout(settings.storage), shards)
            meter, size = Progress("predicting rows", blocks.rows), unit_rows(settings, self._row)
            spans = [range(blocks.rows)[at : at + size] for at in range(0, blocks.rows, size)]
            found = self._predictor.results(blocks, spans, meter.advance)
            return pa.concat_tables(table for _, tables in found for table in tables)


def load_model(
    location: "str | os.PathLike[str] | Artifact", settings: Mapping[str, Any] | None = None
) -> LoadedModel:
    """Load a model onto this machine's first device.

    `location` is a settings file or `<storage>/models/<name>`, for the champion; a model's folder;
    a Model artifact; or `hf:NAME`.
    `settings` are such as `{"predict.max_new_tokens": 20, "data.id": "customer"}`.
    """
    place = os.fspath(location if isinstance(location, str | os.PathLike) else location.path)
    given = dict[str, Any]()
    if storage.is_local(place) and ownership.is_record(place) and not place.endswith(".json"):
        place = Exported.read(place).uri  # the artifact's file says where the model is
    if place.endswith((".yaml", ".yml")):
        found = load_settings(place)
        place = locate_model(found, found.predict.model, "predict.model")
        given = {
            "data": found.data.model_dump(),
            "predict": found.predict.model_dump(exclude={"incremental", "format", "mesh"}),
        }
    elif not place.startswith(locations.HUB):
        place = locations.absolute(place, Path.cwd())
    return LoadedModel(place, given | dict(settings or {}))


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


def _source(rows: Any, folder: str, field: str, reads_images: bool) -> str:
    """`field` is the column that a bare value stands for."""
    if isinstance(rows, str | os.PathLike):
        path = locations.source_path(
            source := locations.absolute_source(os.fspath(rows), Path.cwd())
        )
        # What is wrong with a bucket is left to `check_sources`, which tells of access too.
        if not path or not storage.is_local(path) or os.path.exists(locations.split_glob(path)[0]):
            return source
        raise InputError(
            f"rows: there is no file {rows!r:.80}. If that is a text, put it in a list."
        )
    if isinstance(rows, list | tuple):
        records = [row if isinstance(row, Mapping) else {field: row} for row in rows]
        if not reads_images and not any(map(_has_bytes, records)):
            lines = (json.dumps(record, default=_plain) + "\n" for record in records)
            storage.write(file := f"{folder}/rows.jsonl", "".join(lines).encode())
            return file
        names = dict.fromkeys(name for record in records for name in record)
        rows = {
            name: [_encoded(record.get(name), reads_images) for record in records] for name in names
        }
    try:
        pq.write_table(pa.table(rows), content := io.BytesIO())
    except (TypeError, ValueError, pa.ArrowException) as error:
        if hasattr(rows, "itertuples"):  # pandas holds words among numbers, and Arrow does not
            return _source(
                rows.astype(object).where(rows.notna(), None).to_dict("records"),
                folder,
                field,
                reads_images,
            )
        raise InputError(f"rows: must be a path, a list of rows or a table ({error}).") from None
    storage.write(file := f"{folder}/rows.parquet", content.getvalue())
    return file


def _has_bytes(record: Mapping[str, Any]) -> bool:
    return any(isinstance(value, bytes | Image.Image) for value in record.values())


def _encoded(value: Any, reads_images: bool) -> Any:
    """A Pillow image, or an array of pixels, becomes a file's content."""
    if getattr(value, "ndim", 0) and not reads_images:
        return value.tolist()
    if getattr(value, "ndim", 0) in (2, 3):
        pixels = np.asarray(value)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        is_bytes = pixels.dtype.kind in "iu" and pixels.min() >= 0 and pixels.max() <= 255
        if pixels.ndim == 3 and pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
            pixels, is_bytes = (pixels * 255).round(), True
        if pixels.ndim == 3 and not (is_bytes and pixels.shape[2] <= 4):
            raise InputError(
                f"rows: an image is a {pixels.dtype} array {pixels.shape}. Give (height, width, "
                "channels), of whole numbers from 0 to 255 or of floats from 0 to 1."
            )
        value = Image.fromarray(
            pixels.astype(np.uint8) if is_bytes and value.dtype != np.uint16 else pixels
        )
    if not isinstance(value, Image.Image):
        return value
    image = ImageOps.exif_transpose(value)
    image.save(content := io.BytesIO(), "PNG" if image.mode in ("P", "LA") else "TIFF")
    return content.getvalue()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
