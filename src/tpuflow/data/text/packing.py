"""Packs documents into rows of one length, each into the open row that it fills best."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tpuflow.core.schema import NO_TARGET, TEXT, Schema
from tpuflow.data.sources.contract import Row
from tpuflow.data.splitting.keys import Key
from tpuflow.data.text.documents import Document
from tpuflow.data.text.pieces import Piece, Pieces

OPEN_ROWS = 64


@dataclass(eq=False)
class _OpenRow:
    planes: dict[str, np.ndarray]
    free: dict[str, int]
    ids: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    members: list[Key] = field(default_factory=list)


class Packer:
    """Gives the rows of one split."""

    def __init__(self, split: str, row: Schema) -> None:
        self._split, self._shapes = split, {name: c.shape for name, c in row.inputs.items()}
        self._open: list[_OpenRow] = []

    def add(self, document: Document, cut: Pieces) -> Iterator[Row]:
        counts = {"documents": 1, "truncated": int(cut.is_truncated)}
        counts |= {"straddles": int(cut.straddles), "unlearnt_turns": document.marked_turns}
        counts["answers"] = int(bool(document.messages))
        counts["chats"] = int(bool(document.messages) and document.joint is None)
        for number, piece in enumerate(cut.pieces):
            row = self._place(f"{document.id}#{number + 1}" if number else document.id, piece)
            row.members.append(document.key)
            if not number:
                row.counts.update(counts)
            if not row.free[TEXT]:
                yield self._close(row)
            elif len(self._open) > OPEN_ROWS:
                yield self._close(min(self._open, key=_room))

    def finish(self) -> Iterator[Row]:
        yield from map(self._close, list(self._open))

    def _place(self, name: str, piece: Piece) -> _OpenRow:
        roomy = self._open
        for key, planes in piece.items():
            size = planes.shape[1]
            is_full = size == self._shapes[key][1]  # and so fits in no row that has been begun
            roomy = [] if is_full else [row for row in roomy if row.free[key] >= size]
        row = min(roomy, key=_room, default=None) or self._begin()
        row.ids.append(name)
        for key, planes in piece.items():
            place = row.planes[key][:, -row.free[key] :][:, : planes.shape[1]]
            place[:-1], place[-1] = planes, len(row.ids)
            row.free[key] -= planes.shape[1]
            row.counts["tokens"] += planes.shape[1]
        return row

    def _begin(self) -> _OpenRow:
        planes = {key: np.zeros(shape, np.int32) for key, shape in self._shapes.items()}
        planes[TEXT][1:-1] = NO_TARGET
        self._open.append(_OpenRow(planes, {key: shape[1] for key, shape in self._shapes.items()}))
        return self._open[-1]

    def _close(self, row: _OpenRow) -> Row:
        self._open.remove(row)
        return Row(
            json.dumps(row.ids),
            None,
            inputs=row.planes,
            split=self._split,
            members=row.members,
            counts=row.counts,
        )


def _room(row: _OpenRow) -> int:
    return row.free[TEXT]
