"""What prepared rows look like, and what a model must know to read them."""

import math
from typing import Literal

from tpuflow.core.manifests import Record

# Every shard has these columns, and one more for each input.
ID, LABEL, ERROR = "id", "label", "error"


class Column(Record):
    """An input with one shape in every row. Images are uint8 (height, width, channels)."""

    kind: Literal["image", "numbers"]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return "uint8" if self.kind == "image" else "float32"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * (1 if self.kind == "image" else 4)


class Schema(Record):
    inputs: dict[str, Column]

    def describe(self) -> str:
        return ", ".join(
            f"{name} ({'x'.join(map(str, column.shape)) or 1} {column.kind})"
            for name, column in self.inputs.items()
        )


class Scale(Record):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


class Preprocessing(Record):
    """Travels with a model, so that inference takes the same raw data as training did."""

    row: Schema
    classes: tuple[str, ...]
    scales: dict[str, Scale] = {}  # of each `numbers` input, on the train split alone


def input_column(name: str) -> str:
    """The prefix keeps an input called `id` or `label` apart from the columns of those names."""
    return f"input.{name}"
