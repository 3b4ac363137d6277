"""Markdown in which other people's text stays text."""

import re
from collections.abc import Iterable, Sequence

MAX_SPAN = 300


def code(value: object) -> str:
    """A code span, on one line."""
    text = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in str(value))
    text = text if len(text) <= MAX_SPAN else f"{text[:MAX_SPAN]}..."
    fence, space = _fence(text, 1), " " * ("`" in text or not text)
    return f"{fence}{space}{text}{space}{fence}"


def block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Its cells are Markdown. A bar would end one, even within a code span."""
    lines = (header, ["---"] * len(header), *rows)
    cells = ((cell.replace("|", "\\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
