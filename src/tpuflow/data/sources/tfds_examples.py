"""Reads a TFDS dataset's examples as records, as they would be in a file of JSON lines."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tpuflow.data.formats.contract import BadRow, gathered
from tpuflow.data.processors.contract import Declared
from tpuflow.data.sources.contract import Item, Records, Request, Row
from tpuflow.data.sources.tfds_features import class_name, leaves_of, names_in, spelled_out

features = tfds.features


@dataclass(frozen=True)
class Examples:
    """An input split."""

    name: str
    identity: Any
    size: int
    first: int
    serialized: Callable[[], Iterator[bytes]]
    leaves: dict[str, Any]

    def read(
        self, request: Request, reader: Callable[[Records], Iterable[Item]]
    ) -> Iterator[Item | Row]:
        specs = {name: leaf.get_serialized_info() for name, leaf in self.leaves.items()}
        parser, is_nested = (
            tfds.core.example_parser.ExampleParserNp(specs),
            request.processor.keeps_shapes,
        )

        def record(example: bytes) -> tuple[Any, int]:
            found = parser.parse_example(example)
            try:
                fields = {n: _value(it, found[n], is_nested) for n, it in self.leaves.items()}
            except UnicodeDecodeError:
                return BadRow("it has text that is not UTF-8"), len(example)
            return fields, len(example)

        yield from reader(Records(gathered(map(record, self.serialized()), self.first)))


def readable_leaves(info: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the features that can be read with no TensorFlow, and the names of the others."""
    leaves = dict(leaves_of(info.features))
    readable = {name: leaf for name, leaf in leaves.items() if _is_readable(leaf)}
    return readable, [name for name in leaves if name not in readable]


def declared_in(info: Any, leaves: dict[str, Any]) -> Declared:
    inputs, labels = (
        spelled_out(names_in(it), leaves) for it in (info.supervised_keys or ((), ()))[:2]
    )
    classes = [name for name, leaf in leaves.items() if isinstance(leaf, features.ClassLabel)]
    label = found[0] if len(found := labels or classes) == 1 else ""
    return Declared(
        inputs=[name for name in inputs if name in leaves],
        label=label,
        others=[name for name in leaves if name not in (*inputs, label)],
        texts=[name for name, leaf in leaves.items() if _is_text(leaf)],
        categories=classes,
    )


def _is_readable(feature: Any, is_in_sequence: bool = False) -> bool:
    if type(feature) is features.Sequence:
        return not is_in_sequence and _is_readable(feature.feature, True)
    if isinstance(feature, features.FeaturesDict):
        return all(_is_readable(feature[name], is_in_sequence) for name in feature.keys())  # noqa: SIM118
    return isinstance(feature, features.Tensor | features.Image)


def _is_text(feature: Any) -> bool:
    is_scalar = isinstance(feature, features.Tensor) and feature.shape == ()
    return is_scalar and np.dtype(feature.np_dtype).kind in "OSU"


def _value(feature: Any, parsed: Any, is_nested: bool) -> Any:
    if isinstance(feature, features.Sequence):
        return [_value(feature.feature, each, is_nested) for each in _elements(parsed)]
    if isinstance(feature, features.FeaturesDict):
        return {name: _value(feature[name], each, is_nested) for name, each in parsed.items()}
    if isinstance(feature, features.Image):
        return parsed
    if isinstance(feature, features.ClassLabel):
        return class_name(feature, int(parsed))
    if np.dtype(feature.np_dtype).kind in "OSU":
        return _decoded(parsed.tolist() if isinstance(parsed, np.ndarray) else parsed)
    array = np.asarray(feature.decode_example_np(parsed))
    return (array if is_nested or not array.ndim else array.ravel()).tolist()


def _decoded(text: Any) -> Any:
    return list(map(_decoded, text)) if isinstance(text, list) else text.decode()


def _elements(parsed: Any) -> list[Any]:
    """TFDS stores a list of dicts as a dict of lists."""
    if not isinstance(parsed, dict):
        return list(parsed)
    columns = map(_elements, parsed.values())
    return [dict(zip(parsed, row, strict=True)) for row in zip(*columns, strict=True)]
