"""Predicts in the caller's own process, by the same path as the pipeline."""

import io
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tpuflow.config import locations
from tpuflow.config.settings_file import settings_from
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.progress import Progress
from tpuflow.core.storage import memory
from tpuflow.data.blocks import Blocks
from tpuflow.data.preparing import DatasetOrder, prepare_dataset
from tpuflow.data.sources import source_for
from tpuflow.data.sources.contract import Request
from tpuflow.inference.predict_job import unit_rows
from tpuflow.preflight import checks
from tpuflow.runs.dataset import UNSPLIT, Dataset
from tpuflow.serving.pixels import as_stored
from tpuflow.serving.resident import Place, Resident

if TYPE_CHECKING:
    from kfp.dsl import Artifact


class LoadedModel:
    """What `load_model` returns."""

    def __init__(self, location: str, changes: Mapping[str, Any]) -> None:
        self._resident = resident = Resident(location, changes, "load_model")
        self.uri, self._settings, self._tokenizer = (
            resident.uri,
            resident.settings,
            resident.tokenizer,
        )
        self._reads = resident.model.spec.preprocessing.model_copy(update={"row": resident.row})
        # Kept here, so that a prediction reads nothing from the model's folder.
        held = Layout(self._settings.storage).tokenizer(self._tokenizer)
        names = storage.children(held) if self._tokenizer else []
        self._tokenizer_files = {name: storage.read(storage.join(held, name)) for name in names}
        self._predictor = resident.predictor()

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
                "predict.source": _source(rows, folder, self._resident),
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
            meter, size = (
                Progress("predicting rows", blocks.rows),
                unit_rows(settings, self._reads.row),
            )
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
    given = os.fspath(location if isinstance(location, str | os.PathLike) else location.path)
    place = Place.of(given)
    return LoadedModel(place.located(), place.changes | dict(settings or {}))


def _source(rows: Any, folder: str, model: Resident) -> str:
    field, reads_images = model.main_field, model.reads_images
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
            name: [as_stored(record.get(name), reads_images) for record in records]
            for name in names
        }
    try:
        pq.write_table(pa.table(rows), content := io.BytesIO())
    except (TypeError, ValueError, pa.ArrowException) as error:
        if hasattr(rows, "itertuples"):  # pandas holds words among numbers, and Arrow does not
            return _source(
                rows.astype(object).where(rows.notna(), None).to_dict("records"), folder, model
            )
        raise InputError(f"rows: must be a path, a list of rows or a table ({error}).") from None
    storage.write(file := f"{folder}/rows.parquet", content.getvalue())
    return file


def _has_bytes(record: Mapping[str, Any]) -> bool:
    return any(isinstance(value, bytes | Image.Image) for value in record.values())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
