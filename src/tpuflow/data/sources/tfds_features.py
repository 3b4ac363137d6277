"""Reads the images and numbers of a TFDS dataset as arrays, and its label."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tpuflow.core.errors import InputError, suggest
from tpuflow.core.schema import Column, Schema
from tpuflow.data import images
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Facts, Request, Row
from tpuflow.data.splitting.keys import Key, hash_of
from tpuflow.data.table.roles import roles_of, told_by


def are_arrays(request: Request, info: Any, wanted: Schema | None) -> bool:
    """Whether the inputs are only images and numbers, which are then read in their own shapes."""
    data, leaves = request.data, dict(leaves_of(info.features))
    if not request.processor.reads_images or request.labels or request.learns_tags:
        return False
    if wanted:
        return not any(column.names for column in wanted.inputs.values())
    if data.categories or data.ignore or data.missing is not None:
        return False
    chosen = _chosen(data.input, names_in((info.supervised_keys or ((), ()))[0]), leaves)
    return bool(chosen) and all(name not in leaves or _usable(leaves[name]) for name in chosen)


def _chosen(named: Sequence[str], supervised: list[str], leaves: Mapping[str, Any]) -> list[str]:
    pictures = [name for name, found in leaves.items() if isinstance(found, tfds.features.Image)]
    return spelled_out(named or supervised or (pictures if len(pictures) == 1 else []), leaves)


def spelled_out(names: Sequence[str], leaves: Collection[str]) -> list[str]:
    """The name of a group stands for all that is in it."""
    return [
        n for name in names for n in [it for it in leaves if it.startswith(f"{name}/")] or [name]
    ]


class Features:
    def __init__(self, request: Request, info: Any, wanted: Schema | None) -> None:
        self._request = request
        self._all = dict(leaves_of(info.features))
        supervised = info.supervised_keys or ((), ())
        self._label = self._choose_label(names_in(supervised[1]))
        self._inputs = self._choose_inputs(names_in(supervised[0]), wanted)
        self._id = request.data.id and self._scalar("data.id", request.data.id)
        names = {plain_name(name): name for name in self._all}
        self.roles = roles_of(request, names)
        self._told = {name: self._scalar("data", names[name]) for name in self.roles.columns}
        used = {*self._inputs, self._label, self._id, *self._told.values()} - {""}
        specs = {name: self._all[name].get_serialized_info() for name in used}
        self._parser = tfds.core.example_parser.ExampleParserNp(specs)

    @property
    def choice(self) -> tuple[Any, ...]:
        return self._inputs, self._label, self._id, self.roles

    @property
    def classes(self) -> tuple[str, ...]:
        feature = self._all.get(self._label)
        declared = isinstance(feature, tfds.features.ClassLabel) and feature.num_classes
        return tuple(self._all[self._label].names) if declared else ()

    def schema(self, sample: list[bytes], wanted: Schema | None) -> Schema:
        found = Schema(inputs={name: self._column(name, sample) for name in self._inputs})
        if wanted and _form(found) != _form(wanted):
            raise InputError(
                f"{self._request.key}: holds {found.describe()}, but the model reads "
                f"{wanted.describe()}. Give it data like that it was trained on."
            )
        return wanted or found

    def row(self, example: bytes, position: str, schema: Schema, depth: images.Depth) -> Row:
        values = self._parser.parse_example(example)
        row_id = _spell(values[self._id]) if self._id else position
        label = self._read_label(values[self._label]) if self._label else None
        identity, inputs, facts = hashlib.sha256(), {}, Facts()
        for feature, (name, column) in zip(self._inputs, schema.inputs.items(), strict=True):
            if column.kind == "image":
                identity.update(values[feature])
                try:
                    inputs[name] = images.decode(values[feature], column, depth, facts)[0]
                except images.BadImage as error:
                    return Row(row_id, label, error=str(error))
            else:
                decoded = self._all[feature].decode_example_np(values[feature])
                inputs[name] = np.asarray(decoded, np.float32).reshape(column.shape)
                identity.update(inputs[name].tobytes())
        (group, time, weight), errors = (0, math.nan, 1.0), dict[int, str]()
        if self._told:
            record = {name: _spell(values[feature]) for name, feature in self._told.items()}
            [(group, time, weight)] = told_by(self.roles, [record], errors, facts)
        content = hash_of(identity.digest())
        key = Key(group or (hash_of(row_id.encode()) if self._id else content), content, time)
        return Row(row_id, label, key, inputs, errors.get(0), weight=weight, facts=facts)

    def _read_label(self, value: Any) -> str | None:
        feature = self._all[self._label]
        if isinstance(feature, tfds.features.ClassLabel):
            return class_name(feature, int(value))
        return _spell(value) or None

    def _known(self, key: str, name: str) -> str:
        if name not in self._all:
            raise InputError(f"{key}: the dataset has no {name!r:.80}. {suggest(name, self._all)}")
        return name

    def _scalar(self, key: str, name: str) -> str:
        feature = self._all[self._known(key, name)]
        if not isinstance(feature, tfds.features.Tensor) or feature.shape != ():
            raise InputError(f"{key}: {name!r} is not one value a row. Name a feature that is.")
        return name

    def _choose_label(self, supervised: list[str]) -> str:
        named, predicting = self._request.data.label, self._request.predicting
        if named and (named in self._all or not predicting):
            return self._scalar("data.label", named)
        labels = supervised or [
            name for name, found in self._all.items() if isinstance(found, tfds.features.ClassLabel)
        ]
        if len(labels) == 1:
            return self._scalar("data.label", labels[0])
        if predicting or not self._request.has_labels:
            return ""
        raise InputError(f"data.label: name the feature to learn, of {', '.join(self._all)}.")

    def _choose_inputs(self, supervised: list[str], wanted: Schema | None) -> list[str]:
        if wanted and set(wanted.inputs) <= set(self._all):
            return list(wanted.inputs)
        chosen = _chosen(self._request.data.input, supervised, self._all)
        if not chosen:
            raise InputError(f"data.input: name the features to read, of {', '.join(self._all)}.")
        inputs = [self._known("data.input", name) for name in chosen]
        if self._label in inputs:
            raise InputError(f"data.input: {self._label!r} is the label. Leave it out.")
        if unusable := [name for name in inputs if not _usable(self._all[name])]:
            usable = [n for n, found in self._all.items() if _usable(found) and n != self._label]
            raise InputError(
                f"data.input: {unusable[0]!r} is neither an image nor numbers of a fixed shape. "
                f"Name the features to read, with commas, of: {', '.join(usable) or '(none)'}."
            )
        return sorted(set(inputs))

    def _column(self, name: str, sample: list[bytes]) -> Column:
        feature = self._all[name]
        if not isinstance(feature, tfds.features.Image):
            return Column(kind="numbers", shape=feature.shape)
        side = self._request.data.image_size
        contents = (self._parser.parse_example(record)[name] for record in sample)
        size = (side, side) if side else images.usual_size(contents)
        return images.column_for(self._request, (*size, 1 if feature.shape[-1] == 1 else 3))


def _usable(feature: Any) -> bool:
    if isinstance(feature, tfds.features.Image):
        return True
    return (
        isinstance(feature, tfds.features.Tensor)
        and not isinstance(feature, tfds.features.ClassLabel)
        and None not in feature.shape
        and np.dtype(feature.np_dtype).kind in "biuf"
    )


def _form(row: Schema) -> list[Any]:
    """Images are resized to suit, but numbers must be as many. A lone input may have any name."""
    return [
        (len(row.inputs) == 1 or name, column.kind == "image" or str(math.prod(column.shape)))
        for name, column in row.inputs.items()
    ]


def leaves_of(feature: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(feature, tfds.features.FeaturesDict):
        yield path, feature
        return
    for name in sorted(feature.keys()):
        yield from leaves_of(feature[name], f"{path}/{name}".lstrip("/"))


def names_in(keys: Any) -> list[str]:
    """Flatten one side of `supervised_keys`, which may be nested."""
    if isinstance(keys, str):
        return [keys]
    inner = keys.values() if isinstance(keys, Mapping) else keys or ()
    return [name for key in inner for name in names_in(key)]


def class_name(feature: Any, index: int) -> str | None:
    """TFDS gives -1 to a row with no label."""
    return None if index < 0 else feature.int2str(index) if feature.num_classes else str(index)


def _spell(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(np.asarray(value).item())
