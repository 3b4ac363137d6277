"""Protein chains, with the places of their residues to train on, or without them to predict."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tpuflow.config.locations import PROTEIN
from tpuflow.config.settings import DataSettings
from tpuflow.core.errors import InputError
from tpuflow.core.schema import PLACES, TEXT, Column, Schema
from tpuflow.data import formats
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.formats.fasta import residues_in
from tpuflow.data.processors.contract import Processor
from tpuflow.data.sources.contract import (
    Contents,
    Divided,
    InputSplit,
    Records,
    Request,
    Row,
    count_files,
    parts_of,
)
from tpuflow.data.splitting.keys import Key, hash_of
from tpuflow.data.text.lengths import length_for
from tpuflow.data.text.tokenizer import Tokenizer
from tpuflow.runs.listing import Listed

WORD = 8  # residues


class Structures(Processor):
    settings, tokenizer, length, keeps_shapes = ("tokenizer", "length"), PROTEIN, 256, True
    file_formats = (formats.FASTA, formats.STRUCTURE)
    usual_files = "structures (.pdb, .ent, .cif), or to predict, sequences (.fasta)"

    def row(self, request: Request) -> Schema:
        tokenizer, length = Tokenizer(request.layout, request.tokenizer), length_for(request)
        places = Column(kind="places", shape=(length, 3))
        return Schema(inputs={TEXT: tokenizer.column("sentence", 2, length), PLACES: places})

    def of_files(
        self, request: Request, files: Sequence[Listed], wanted: Schema | None
    ) -> Contents:
        if not request.predicting:
            files = [file for file in files if formats.format_name(file.path) != formats.FASTA]
            if not files:
                raise InputError(
                    f"{request.key}: contacts are learnt from PDB or mmCIF files. Add some."
                )
        return super().of_files(request, files, wanted)

    def contents(self, request: Request, divided: Divided, wanted: Schema | None) -> Contents:
        request.refuse_roles(
            "names a column, and structures have none. Remove it, or give the splits."
        )
        row, how = wanted or self.row(request), (request.data.encoding, request.data.id)
        parts = parts_of(divided, how, functools.partial(_read, request, row))
        return Contents(row, parts, files=count_files(divided), key_kind="family")

    def main_field(self, data: DataSettings, row: Schema) -> str:
        return "sequence"


def _read(request: Request, row: Schema, part: list[InputSplit]) -> Iterator[Row]:
    tokenizer = Tokenizer(request.layout, row.tokenizer)

    def rows(input_split: InputSplit, records: Records) -> Iterator[Row]:
        for batch in records.batches:
            for at, record in enumerate(batch.records()):
                record = record if isinstance(record, dict) else {}
                name = f"{input_split.name}:{record.get('chain') or batch.first + at}"
                name = str(record.get(request.data.id) or name)
                try:
                    if at in batch.errors or not isinstance(record.get("sequence"), str):
                        raise BadRow(batch.errors.get(at, "it has no sequence"))
                    record["sequence"] = residues_in(record["sequence"])
                    if not request.predicting and not _has_places(record):
                        raise BadRow("it has no `places`, with three numbers for each residue")
                    if request.predicting and len(record["sequence"]) > row.length - 2:
                        raise BadRow(
                            f"it has {len(record['sequence']):,} residues, and the model was "
                            f"trained with room for {row.length - 2:,} (cut it into domains)"
                        )
                    yield from _windows(name, record, tokenizer, row.length)
                except BadRow as error:
                    yield Row(name, None, error=str(error))

    for input_split in part:
        yield from input_split.read(request, functools.partial(rows, input_split))


def _windows(name: str, record: dict[str, Any], tokenizer: Tokenizer, length: int) -> Iterator[Row]:
    """A long chain is cut into pieces of a like size, which all fall in one split."""
    sequence, [(before, residues, after)] = (
        record["sequence"],
        tokenizer.framed([record["sequence"]]),
    )
    if (len(before), len(residues), len(after)) != (1, len(sequence), 1):
        raise InputError("data.tokenizer: contacts need a token for each residue. Use protein.")
    known = np.array(
        record["places"] if _has_places(record) else [[np.nan] * 3] * len(sequence), float
    )
    pieces = np.array_split(np.arange(len(sequence)), -(-len(sequence) // max(1, length - 2)))
    family = hash_of(_family(sequence))
    for number, piece in enumerate(pieces, 1):
        tokens, places = np.zeros((2, length), np.int32), np.full((length, 3), np.nan)
        tokens[0, : len(piece) + 2] = [*before, *residues[piece], *after]
        tokens[1, : len(piece) + 2], places[1 : len(piece) + 1] = 1, known[piece]
        window_id = f"{name}#{number}" if number > 1 else name
        key = Key(family, hash_of(sequence[piece[0] : piece[-1] + 1].encode()))
        yield Row(window_id, None, key, {TEXT: tokens, PLACES: places})


def _has_places(record: dict[str, Any]) -> bool:
    places = record.get("places")
    is_list = isinstance(places, list) and len(places) == len(record["sequence"])
    return is_list and all(isinstance(place, list) and len(place) == 3 for place in places or ())


def _family(sequence: str) -> bytes:
    """The least hash of its words, which a mutant mostly shares. Distant relatives do not."""
    words = {sequence[at : at + WORD] for at in range(max(1, len(sequence) - WORD + 1))}
    seen = [word for word in words if "X" not in word and "HHHH" not in word] or [sequence]
    return min(hashlib.blake2b(word.encode(), digest_size=8).digest() for word in seen)
