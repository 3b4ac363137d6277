"""One version of a model, ready to answer: from a request's instances to their results."""

import base64
import binascii
import dataclasses
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tpuflow.config import locations
from tpuflow.core.errors import InputError
from tpuflow.core.schema import CATEGORIES, ERROR, KEPT, Column, Preprocessing
from tpuflow.data.formats.contract import BadFile, Batch, plain_name
from tpuflow.data.sources.contract import Request
from tpuflow.data.table.fitting import table_of
from tpuflow.data.table.online import fields_read
from tpuflow.inference.predictor import with_kept
from tpuflow.models.catalogue import task_entry
from tpuflow.runs.registry import ModelManifest, open_model
from tpuflow.serving.pixels import as_stored
from tpuflow.serving.refusal import Refusal
from tpuflow.serving.resident import Resident
from tpuflow.serving.unusual import Unusual

MAX_ROWS, MAX_DECODED_BYTES = 10_000, 2**27  # of one request
MAX_CELLS = 2**23  # rows times the fields that any of them has


class Version:
    def __init__(self, location: str, changes: Mapping[str, Any]) -> None:
        resident = self._resident = Resident(location, changes, "--model")
        if resident.generates:
            raise InputError(
                "A model that generates text is not served by tpuflow. Give `tpuflow export` of it "
                "to vLLM, as docs/deploying.md shows, or set predict.output to embedding."
            )
        self.name, self.row = _name_of(location, resident), resident.row
        request = dataclasses.replace(
            Request.to_predict(resident.settings, resident.tokenizer),
            key="request",
            location="it",
            kept=(),
            is_for_a_model=True,
            table=table_of(resident.model.spec.preprocessing),
        )
        self._read = resident.processor.online(request, self.row)
        self.table, self.unusual = request.table, Unusual(resident.model.spec.preprocessing)
        self.fields = _fields(resident)
        self._images = {name for name, column in self.fields.items() if column.kind == "image"}
        self._scalars = _scalars(self.fields, resident.model.spec.preprocessing)
        self.max_rows = max(1, min(MAX_ROWS, MAX_DECODED_BYTES // self.row.row_bytes))
        # Else a row's result would depend on the other requests in its batch.
        self.shares_batches = not task_entry(resident.model.spec.task).couples_rows
        self._predictor = resident.predictor()
        self.batch_rows = self._predictor.warm_up()
        blank = self._read(Batch(1, [dict.fromkeys(self.fields)]))
        self.example = with_kept(self._kept({}, 1), self.answer(blank))

    def read(self, instances: Sequence[Any]) -> tuple[pa.Table, pa.Table]:
        """Return the rows for the model, and the columns to pass through."""
        self.check_rows(len(instances))
        records = [self._record(it, number) for number, it in enumerate(instances, 1)]
        if len(records) * len({name for record in records for name in record}) > MAX_CELLS:
            raise Refusal(413, f"Rows times fields are over {MAX_CELLS:,}. Send fewer rows.")
        try:
            rows = self._read(batch := Batch(1, records))
            kept = batch.columns() if self._resident.settings.predict.columns else {}
        except BadFile as error:
            raise InputError(f"request: {error}.") from None
        if not rows[ERROR].null_count:
            raise InputError(f"No row can be used. Row 1: {str(rows[ERROR][0]).rstrip('.')}.")
        return rows, self._kept(kept, len(rows))

    def check_rows(self, count: int) -> None:
        if count > self.max_rows:
            raise Refusal(413, f"It has {count:,} rows. Send {self.max_rows:,} at most.")
        if not count:
            raise InputError("It has no row. Send one or more.")

    def answer(self, rows: pa.Table) -> pa.Table:
        return self._predictor.results_now(rows)

    @property
    def takes_bare_values(self) -> bool:
        return len(self.fields.keys() - set(self.row.optional)) == 1

    def _kept(self, given: Mapping[str, pa.Array], count: int) -> pa.Table:
        names, nothing = self._resident.settings.predict.columns, pa.nulls(count, pa.string())
        return pa.table({KEPT + name: given.get(plain_name(name), nothing) for name in names})

    def _record(self, instance: Any, number: int) -> dict[str, Any]:
        if not isinstance(instance, dict) or instance.keys() == {"b64"}:
            [main, *_] = self.fields.values()
            is_list = isinstance(instance, list) and main.names and not self.row.processor
            if is_list or not self.takes_bare_values:
                raise InputError(
                    f"Row {number} is no object. Give each value under its column's name: "
                    f"{', '.join(self.fields):.1000}."
                )
            instance = {self._resident.main_field: instance}
        for name in (name for name, it in instance.items() if isinstance(it, list)):
            if plain_name(name) in self._scalars:
                raise InputError(f"Row {number} has a list for {name!r:.80}. Give one value.")
        try:
            return {name: self._value(name, value) for name, value in instance.items()}
        except (InputError, ValueError, TypeError) as error:
            why = "it is not base64" if isinstance(error, binascii.Error) else error
            raise InputError(
                f"Row {number} has a file or image that cannot be read: {why}"
            ) from None

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"b64"}:
            value = _unwrapped(value["b64"])
            return value if self._images or self.row.processor else value.decode()
        if self._images and plain_name(name) in self._images:
            if isinstance(value, str):
                return _unwrapped(value.partition(";base64,")[2] or value)
            if isinstance(value, list | np.ndarray):
                return as_stored(_pixels(np.array(value)), True)
        if isinstance(value, bytes) and not (self._images or self.row.processor):
            raise InputError(f"{name!r:.80} is not UTF-8 text")
        return value.tolist() if isinstance(value, np.ndarray) else value


def _unwrapped(text: Any) -> bytes:
    """Line breaks and the URL-safe alphabet are usual."""
    if not isinstance(text, str):
        raise binascii.Error
    return base64.b64decode("".join(text.split()), altchars=b"-_", validate=True)


def _pixels(array: np.ndarray) -> np.ndarray:
    if array.ndim not in (2, 3) or array.dtype.kind not in "iuf" or not array.size:
        raise InputError("Give pixels as numbers of (height, width, channels).")
    return array[..., None] if array.ndim == 2 else array


def _fields(resident: Resident) -> dict[str, Column]:
    if resident.row.processor or not resident.processor.is_tabular:
        return {resident.main_field: next(iter(resident.row.inputs.values()))}
    return fields_read(resident.row)


def _scalars(fields: Mapping[str, Column], learnt: Preprocessing) -> set[str]:
    """The fields in which a list would pass for a text, or for a category that is new."""
    names = learnt.row.inputs[CATEGORIES].names if CATEGORIES in learnt.row.inputs else ()
    pairs = zip(names, learnt.vocabularies, strict=False)
    listed = {name for name, known in pairs if any(it.startswith("[") for it in known)}
    kinds = ("categories", "sentence", "ids", "name")
    return {name for name, column in fields.items() if column.kind in kinds} - listed


def _name_of(location: str, resident: Resident) -> str:
    """A folder that was copied, as Vertex AI does, has lost the version's name."""
    if location.startswith(locations.HUB) or resident.model.is_safetensors:
        return location
    run_id = ModelManifest.of(resident.uri).run_id
    name = posixpath.basename(resident.uri)
    if name.rpartition("-")[0] == run_id:
        return name
    return f"{run_id}-{open_model(resident.uri).identity[:8]}"
