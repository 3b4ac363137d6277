"""Protein chains, with the places of their residues to train on, or without them to predict."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import PLACES, TEXT, Schema
from tpuflow.data import file_parts, formats
from tpuflow.data.file_parts import FileSplit
from tpuflow.data.file_splits import by_split
from tpuflow.data.formats.contract import BadRow, Opened
from tpuflow.data.formats.fasta import residues_in
from tpuflow.data.sources.contract import Contents, Part, Request, Row
from tpuflow.data.splitting.keys import Key, hash_of
from tpuflow.data.text.layouts import row_for
from tpuflow.data.text.tokenizer import Tokenizer
from tpuflow.runs.listing import Listed

WORD = 8  # residues


def contents(request: Request, files: Sequence[Listed], wanted: Schema | None) -> Contents:
    request.refuse_roles("names a column, and structures have none. Remove it, or give the splits.")
    if not request.predicting:
        files = [file for file in files if formats.format_name(file.path) != formats.FASTA]
        if not files:
            raise InputError(
                f"{request.key}: contacts are learnt from PDB or mmCIF files. Add some."
            )
    splits, row = by_split(request, files), wanted or row_for(request)
    parts = [
        Part(
            fingerprint(
                [file_split.identity for file_split in part], request.data.encoding, request.data.id
            ),
            split,
            sum(file_split.size for file_split in part),
            functools.partial(_read, request, part, row),
        )
        for split, found in splits.items()
        for part in file_parts.divide(request, split, found)
    ]
    return Contents(row, parts, files=sum(map(len, splits.values())), key_kind="family")


def _read(request: Request, part: list[FileSplit], row: Schema) -> Iterator[Row]:
    tokenizer = Tokenizer(request.layout, row.tokenizer)

    def rows(file_split: FileSplit, opened: Opened) -> Iterator[Row]:
        for batch in file_parts.batches(request, file_split, opened):
            for at, record in enumerate(batch.records()):
                record = record if isinstance(record, dict) else {}
                name = f"{file_split.name}:{record.get('chain') or batch.first + at}"
                name = str(record.get(request.data.id) or name)
                try:
                    if at in batch.errors or not isinstance(record.get("sequence"), str):
                        raise BadRow(batch.errors.get(at, "it has no sequence"))
                    record["sequence"] = residues_in(record["sequence"])
                    if request.predicting and len(record["sequence"]) > row.length - 2:
                        raise BadRow(
                            f"it has {len(record['sequence']):,} residues, and the model was "
                            f"trained with room for {row.length - 2:,} (cut it into domains)"
                        )
                    yield from _windows(name, record, tokenizer, row.length)
                except BadRow as error:
                    yield Row(name, None, error=str(error))

    for file_split in part:
        yield from file_parts.read(request, file_split, functools.partial(rows, file_split))


def _windows(name: str, record: dict[str, Any], tokenizer: Tokenizer, length: int) -> Iterator[Row]:
    """A long chain is cut into pieces of a like size, which all fall in one split."""
    sequence, [(before, residues, after)] = (
        record["sequence"],
        tokenizer.framed([record["sequence"]]),
    )
    if (len(before), len(residues), len(after)) != (1, len(sequence), 1):
        raise InputError("data.tokenizer: contacts need a token for each residue. Use protein.")
    known = np.array(record.get("places") or np.full((len(sequence), 3), np.nan))
    pieces = np.array_split(np.arange(len(sequence)), -(-len(sequence) // max(1, length - 2)))
    family = hash_of(_family(sequence))
    for number, piece in enumerate(pieces, 1):
        tokens, places = np.zeros((2, length), np.int32), np.full((length, 3), np.nan)
        tokens[0, : len(piece) + 2] = [*before, *residues[piece], *after]
        tokens[1, : len(piece) + 2], places[1 : len(piece) + 1] = 1, known[piece]
        window_id = f"{name}#{number}" if number > 1 else name
        key = Key(family, hash_of(sequence[piece[0] : piece[-1] + 1].encode()))
        yield Row(window_id, None, key, {TEXT: tokens, PLACES: places})


def _family(sequence: str) -> bytes:
    """The least hash of its words, which a mutant mostly shares. Distant relatives do not."""
    words = {sequence[at : at + WORD] for at in range(max(1, len(sequence) - WORD + 1))}
    seen = [word for word in words if "X" not in word and "HHHH" not in word] or [sequence]
    return min(hashlib.blake2b(word.encode(), digest_size=8).digest() for word in seen)
