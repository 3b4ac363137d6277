"""Cuts plain text at line ends, so that even a single file gives rows to every split."""

from collections.abc import Iterator

from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import Opened
from tpuflow.data.sources.contract import Row
from tpuflow.data.splitting.keys import Key, hash_of
from tpuflow.data.text.documents import Document

PASSAGE_CHARACTERS = 4096


def passages(opened: Opened, path: str) -> Iterator[Document | Row]:
    text, line = unpacking.text_of(opened), opened.first

    def passage() -> str:
        return text.read(PASSAGE_CHARACTERS) + text.readline(PASSAGE_CHARACTERS)

    following, within = passage(), 0
    while current := following:
        following, name = passage(), f"{path}:{line}" + (f".{within}" if within else "")
        if "\0" in current:
            yield Row(name, None, error="it is not text")
        elif current.strip():
            yield Document(
                name,
                Key(content := hash_of(current.encode()), content),
                current,
                is_cut_short=bool(following),
            )
        breaks = current.count("\n")
        line, within = line + breaks, 0 if breaks else within + 1
