"""What the processors share that pack documents into rows, and read prompts to predict from."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from tpuflow.config.locations import BYTES
from tpuflow.config.settings import DataSettings, PredictSettings
from tpuflow.core.columns import arrow_schema
from tpuflow.core.errors import InputError
from tpuflow.core.schema import TEXT, Kind, Preprocessing, Schema
from tpuflow.data import formats
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.processors.contract import (
    ROW_FORMATS,
    Declared,
    OnlineReader,
    Prepared,
    Processor,
)
from tpuflow.data.sources.contract import Contents, Divided, Facts, Request
from tpuflow.data.splitting.keys import Place
from tpuflow.data.text import parts
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.documents import Document
from tpuflow.data.text.pieces import Pieces
from tpuflow.data.text.prompts import prompt_rows
from tpuflow.data.text.rows import packed_rows
from tpuflow.models.catalogue import task_entry
from tpuflow.models.generation_config import check_generation
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.dataset import Card

MAX_PROMPT = 2**15  # for a model that states no limit of its own


class Packed(Processor):
    settings: ClassVar[tuple[str, ...]] = ("text", "tokenizer", "length")
    tokenizer, length, packs, can_score = BYTES, 512, True, True
    file_formats = (*ROW_FORMATS, formats.PLAIN, formats.FASTA)
    usual_files = f"text (.txt, .md, .rst, .fasta), or {Processor.usual_files}"
    asks: ClassVar[Kind] = "passage"  # what a row of `predict.source` becomes

    @abc.abstractmethod
    def cut(
        self, batch: Sequence[Document], tokenizer: ChatTokenizer, row: Schema
    ) -> Iterator[Pieces | BadRow]:
        """Yield the pieces of each document, or why it has none."""

    def contents(self, request: Request, divided: Divided, wanted: Schema | None) -> Contents:
        return parts.contents(request, divided, wanted or self.row(request))

    def with_declared(self, data: DataSettings, declared: Declared) -> DataSettings:
        """A label that is another text is the response. A class is not read."""
        texts = [name for name in declared.inputs or declared.texts if name in declared.texts]
        if data.text or data.label or len(texts) != 1:
            return data
        is_answered = declared.label in declared.texts and declared.label != texts[0]
        return data.model_copy(update={"text": texts[0], "label": declared.label * is_answered})

    def packed(
        self, request: Request, row: Schema, found: Iterator[Any], place: Place, facts: Facts
    ) -> Iterator[Any]:
        if not row.is_packed:
            return found
        tokenizer = ChatTokenizer(request.layout, row.tokenizer)
        return packed_rows(found, self.cut, place, tokenizer, row, facts)

    def fit(
        self, request: Request, contents: Contents, prepared: Prepared
    ) -> tuple[Preprocessing, Card]:
        learnt, card = super().fit(request, contents, prepared)
        kinds = {"has_chats": "chats", "has_answers": "answers", "heals_prompts": "straddles"}
        found = {
            key: any(it[kind] for it in prepared.counts.values()) for key, kind in kinds.items()
        }
        return learnt.model_copy(update=found), card

    def row_to_predict(self, predict: PredictSettings, spec: ModelSpec) -> Schema:
        row = spec.preprocessing.row
        if predict.output == "score":
            return row
        room = limit = int(str(spec.options.get("max_length") or MAX_PROMPT))
        goes_on = self.asks == "prompt" and predict.output != "embedding"
        if goes_on and (room := limit - predict.max_new_tokens) < 1:
            raise InputError(
                f"predict.max_new_tokens: the model is made for {limit:,} in all. Lower it."
            )
        if task_entry(spec.task).generates and predict.output != "embedding":
            check_generation(spec.preprocessing.generation, spec.preprocessing.is_published)
        if why := spec.options.get("unpooled"):
            raise InputError(
                f"predict.source: the model's embeddings are not implemented, for {why}."
            )
        cut = int(str(spec.options.get("embedded_length") or 0))
        asked = {"kind": self.asks, "shape": (min(room, cut or room),), "is_cut": bool(cut)}
        asked["heals"] = goes_on and spec.preprocessing.heals_prompts
        return Schema(inputs={TEXT: row.inputs[TEXT].model_copy(update=asked)})

    def online(self, request: Request, row: Schema) -> OnlineReader:
        if row.is_packed:
            raise InputError("predict.output: documents are scored by the predict pipeline alone.")
        how = request.data, ChatTokenizer(request.layout, row.tokenizer), row.inputs[TEXT]
        names, kept = arrow_schema(row).names, pa.schema([])
        return lambda batch: prompt_rows(batch, request.key, *how, kept).table.select(names)

    def main_field(self, data: DataSettings, row: Schema) -> str:
        return data.text or "prompt"
