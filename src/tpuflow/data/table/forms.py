"""Tables whose inputs are more than numbers, categories and images."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
import pyarrow as pa

from tpuflow.core.schema import Column, Schema
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.survey import Survey

# A form's name gives its module in this package.
MODULES = {"table": "choice", "sentences": "sentences", "molecules": "molecules"}
MODULES |= {"interactions": "interactions"}


class Encoded(NamedTuple):
    values: pa.Array
    errors: Mapping[int, str]  # by the row's place
    keys: np.ndarray | None = None  # where this input decides a row's split
    contents: np.ndarray | None = None  # and where it alone tells copies
    facts: Facts = {}


Encoder = Callable[[Sequence[Cells]], Encoded]  # from the columns that an input names


class TableForm(Protocol):
    """A module with these two functions."""

    def choose(self, request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
        """Return the inputs, and why each other column is left out."""

    def encoder(self, request: Request, column: Column) -> Encoder:
        """For the kinds of input that it alone has, if any."""


def table_form(request: Request) -> TableForm:
    return cast(TableForm, importlib.import_module(f"{__package__}.{MODULES[request.form.name]}"))
