"""A user and an item in each row of a table, perhaps with a label and with further columns."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from tpuflow.config.settings import DataSettings, PredictSettings
from tpuflow.core.columns import from_numpy
from tpuflow.core.errors import InputError
from tpuflow.core.schema import CATEGORIES, IDS, ITEM, NUMBERS, Column, Schema
from tpuflow.data import hashing
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.processors.contract import Declared
from tpuflow.data.processors.tabular import Tabular
from tpuflow.data.sources.contract import Contents, Divided, Request
from tpuflow.data.table import choice
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.encoding import ColumnEncoder, Encoded, Encoder
from tpuflow.data.table.sides import sides_of
from tpuflow.data.table.survey import DATES, Survey
from tpuflow.models.spec import ModelSpec

USUAL_NAMES = {"user": ("user", "customer"), "item": ("item", "product", "movie")}
USUAL_LABELS = ("rating", "click", "clicked", *choice.USUAL_LABELS)
_OF_NEITHER = "it describes neither user nor item, and there is no data.label"
TIMES = ("timestamp", "time", "ts")


@dataclasses.dataclass(frozen=True)
class Interactions(Tabular):
    divided: Divided | None = None  # whose rows show what describes a user or an item

    settings, key_kind, can_score, needs_label = ("user", "item"), "family", True, False
    usual_times = ("timestamp", "time", "ts", "datetime", "date", "event_time", "created_at")

    def contents(self, request: Request, divided: Divided, wanted: Schema | None) -> Contents:
        return Tabular.contents(
            dataclasses.replace(self, divided=divided), request, divided, wanted
        )

    def choose(self, request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
        data, columns = request.data, survey.columns
        user, item = (_id_column(key, getattr(data, key), survey) for key in USUAL_NAMES)
        ignored = {choice.known_column("data.ignore", name, columns) for name in data.ignore}
        usual = [name for name in USUAL_LABELS if name in columns and name not in ignored]
        label = (
            choice.known_column("data.label", data.label, columns)
            if data.label
            else [*usual, ""][0]
        )
        if len({user, item, label}) < 3:
            raise InputError("data.item: the user, the item and the label must be three columns.")
        others = [n for n in columns if n not in (user, item, label, plain_name(data.id), *ignored)]
        more, left_out = _further(request, survey, label or user, others)
        read = [name for key in (CATEGORIES, NUMBERS) if key in more for name in more[key].names]
        sides = sides_of(request, self.divided or {}, survey, (user, item), read)
        if not label:
            unread = [name for name in others if name not in sides]
            more = _further(request, survey, user, list(sides))[0]
            left_out = dict.fromkeys(unread, _OF_NEITHER) | left_out
        names = (user, item, *(more[CATEGORIES].names if CATEGORIES in more else ()))
        inputs = {IDS: Column(kind="ids", shape=(len(names),), names=names)}
        inputs |= {ITEM: Column(kind="name", shape=(1,), names=(item,))}
        inputs |= {NUMBERS: more[NUMBERS]} if NUMBERS in more else {}
        of_user, of_item = (tuple(n for n in sides if sides[n] == it) for it in (user, item))
        row = Schema(inputs=inputs, label=label, user_features=of_user, item_features=of_item)
        return row, left_out

    def encoder(self, request: Request, row: Schema) -> Encoder:
        ids, special = 1 + (ITEM in row.inputs), [n for n in (IDS, ITEM) if n in row.inputs]
        each = {name: self._encoder(row.inputs[name], ids) for name in special}
        return lambda _, cells: {name: encode(cells[name]) for name, encode in each.items()}

    def _encoder(self, column: Column, ids: int) -> ColumnEncoder:
        def encode(sources: Sequence[Cells]) -> Encoded:
            # Letter case tells ids apart. A program that knows only floats writes 7 as 7.0.
            spelled = [
                pc.replace_substring_regex(c.classes, r"^(-?\d+)\.0$", r"\1") for c in sources[:ids]
            ]
            if column.kind == "name":
                return Encoded(spelled[0], {})
            hashes = np.stack(
                [hashing.of_values(v) for v in spelled + [c.categories for c in sources[ids:]]], 1
            )
            lacking = zip(*np.nonzero(hashes[:, :ids] == 0), strict=True)
            errors = {int(at): f"it has no {column.names[n]}" for at, n in lacking}
            # By the pair, so that a test row is never one that training has seen already.
            pairs = hashing.splitmix(hashing.of_rows(hashes[:, :ids]))
            return Encoded(from_numpy(hashes, column), errors, pairs, pairs)

        return encode

    def with_declared(self, data: DataSettings, declared: Declared) -> DataSettings:
        """What a source calls its inputs and its label is meant for a classifier."""
        return super().with_declared(data, declared._replace(inputs=(), label=""))

    def row_to_predict(self, predict: PredictSettings, spec: ModelSpec) -> Schema:
        row = spec.preprocessing.row
        if predict.output == "score":
            return row
        features = row.user_features * spec.preprocessing.uses_features
        inputs = dict[str, Column]()
        for key in (key for key in (IDS, NUMBERS) if key in row.inputs):
            column = row.inputs[key]
            names = (*column.names[: key == IDS], *(it for it in column.names if it in features))
            changed = column.model_copy(update={"shape": (len(names),), "names": names})
            inputs |= {key: changed} if names else {}
        return Schema(inputs=inputs, optional=features)


def _id_column(key: str, named: str, survey: Survey) -> str:
    if named:
        return choice.known_column(f"data.{key}", named, survey.columns)
    usual = (word + ending for word in USUAL_NAMES[key] for ending in ("", "_id", "id"))
    if found := next((name for name in usual if name in survey.columns), ""):
        return found
    shown = ", ".join(list(survey.columns)[: choice.MAX_SHOWN])
    raise InputError(f"data.{key}: name the column that holds the {key}, of {shown:.2000}.")


def _further(
    request: Request, survey: Survey, label: str, others: list[str]
) -> tuple[dict[str, Column], dict[str, str]]:
    """Numbers and categories as in any table, but further ids are categories, however many."""
    profiles = {}
    for name in others:
        profile = survey.columns[name]
        if name.endswith("_id"):
            profile = profile.model_copy(update={"kind": "categories", "unfit": ""})
        elif (is_time := name in TIMES or profile.unfit == DATES) or profile.kind in (
            "image",
            "vector",
        ):
            why = "times" if is_time else "not numbers or categories"
            profile = profile.model_copy(update={"kind": "numbers", "unfit": why})
        profiles[name] = profile
    data = request.data
    settled = {
        key: tuple(n for n in getattr(data, key) if plain_name(n) in others)
        for key in ("input", "categories")
    }
    for key in settled:
        for name in getattr(data, key):
            choice.known_column(f"data.{key}", name, survey.columns)
    is_any_fit = any(not profile.unfit for profile in profiles.values()) or settled["categories"]
    if not (settled["input"] if data.input else is_any_fit):
        return {}, {} if data.input else {name: profile.unfit for name, profile in profiles.items()}
    narrowed = survey.model_copy(update={"columns": profiles | {label: survey.columns[label]}})
    data = data.model_copy(update=settled | {"label": label, "ignore": ()})
    row, left_out = choice.choose(dataclasses.replace(request, data=data), narrowed)
    return row.inputs, left_out
