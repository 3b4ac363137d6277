"""What the processors share whose rows have columns, and perhaps a label."""

import abc
from collections.abc import Sequence
from typing import ClassVar

from tpuflow.config.settings import DataSettings
from tpuflow.core.schema import Column, Preprocessing, Schema
from tpuflow.data import fitting
from tpuflow.data.card import make_card
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.processors.contract import Declared, OnlineReader, Prepared, Processor
from tpuflow.data.sources.contract import Contents, Divided, Request
from tpuflow.data.splitting.keys import KeyKind
from tpuflow.data.table import choice, online, parts
from tpuflow.data.table.encoding import PLAIN_KINDS, ColumnEncoder, Encoder
from tpuflow.data.table.survey import Survey
from tpuflow.runs.dataset import Card


class Tabular(Processor):
    is_tabular = True
    key_kind: ClassVar[KeyKind | None] = None  # where an input decides a row's split
    usual_times: ClassVar[Sequence[str]] = ()  # names of a column that is then split by
    learns_dates: ClassVar[bool] = False
    needs_label: ClassVar[bool] = True  # else a table with none has the label 1 in every row

    @abc.abstractmethod
    def choose(self, request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
        """Return the inputs, and why each other column is left out."""

    def sources(self, request: Request, survey: Survey, row: Schema) -> dict[str, tuple[str, ...]]:
        """Return the columns that make each input."""
        return choice.sources_of(request, survey, row)

    def column_encoder(self, request: Request, column: Column) -> ColumnEncoder:
        """For the kinds of input that it alone has."""
        raise NotImplementedError

    def encoder(self, request: Request, row: Schema) -> Encoder:
        special = {name: it for name, it in row.inputs.items() if it.kind not in PLAIN_KINDS}
        each = {name: self.column_encoder(request, column) for name, column in special.items()}
        return lambda _, cells: {name: encode(cells[name]) for name, encode in each.items()}

    def contents(self, request: Request, divided: Divided, wanted: Schema | None) -> Contents:
        return parts.contents(request, self, divided, wanted)

    def online(self, request: Request, row: Schema) -> OnlineReader:
        return online.Reader(request, self, row)

    def with_declared(self, data: DataSettings, declared: Declared) -> DataSettings:
        named = (data.text, data.label, data.user, data.item, *data.input, *data.categories)
        asked = set(map(plain_name, named))
        unread = [n for n in declared.others if declared.inputs and plain_name(n) not in asked]
        label = data.label or declared.label
        ignored = [*data.ignore, *(name for name in unread if name != label)]
        left_out = {*map(plain_name, (label, data.id, data.group, data.time, *ignored))}
        categories = [name for name in declared.categories if plain_name(name) not in left_out]
        return data.model_copy(
            update={
                "label": label,
                "ignore": (*ignored,),
                "categories": (*data.categories, *categories),
            }
        )

    def fit(
        self, request: Request, contents: Contents, prepared: Prepared
    ) -> tuple[Preprocessing, Card]:
        sample = fitting.train_sample(request, contents.row, prepared.blocks["train"])
        learnt = fitting.learn(request, contents, prepared.labels, sample, prepared.blocks)
        return learnt, make_card(learnt, sample, prepared.labels)
