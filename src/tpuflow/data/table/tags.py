"""Reads each row's tags: from a list, from separated text, or from columns of yes and no."""

import json
import re
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.errors import InputError
from tpuflow.core.schema import BETWEEN
from tpuflow.data.table.cells import TRUTH_WORDS, Cells
from tpuflow.data.table.roles import Reject

FACTS = "(tags)"  # in place of a column's name, among facts
SEPARATORS, _SPACE, _LIST = ",;|", " ", "list"
# As Python, NumPy, JSON and PostgreSQL write a list.
_BRACKETED = re.compile(r"\[(.*)\]|\{(.*)\}|\((['\"].*|)\)", re.DOTALL)
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|("(?:[^"\\]|\\.)*")|([^,\s][^,]*)""", re.DOTALL)


def tags_in(
    columns: Mapping[str, Cells], separator: str, reject: Reject, facts: dict[str, str]
) -> pa.Array:
    """Return them joined. An empty cell has no tag, and a null or an `NA` no label."""
    if len(columns) > 1:
        return _of_truths(columns, reject)
    [cells] = columns.values()
    if hasattr(cells.values.type, "value_type"):
        facts.setdefault(_LIST, "")
        lists = cells.values.to_pylist()
        return pa.array([None if it is None else _joined(it) for it in lists], pa.string())
    coded = cells.classes.dictionary_encode()
    parsed = [_joined(_parsed(text, separator, facts)) for text in coded.dictionary.to_pylist()]
    is_blank = pc.and_(cells.text.is_null(), cells.values.is_valid())
    return pc.if_else(is_blank, "", pa.array(parsed, pa.string()).take(coded.indices))


def check_separators(facts: Mapping[str, str]) -> None:
    """All of the column has shown these."""
    key, found = "task_options.separator", [facts[mark] for mark in SEPARATORS if mark in facts]
    if sum(mark in facts for mark in SEPARATORS) > 1:
        shown = " and ".join(f"{text!r:.80}" for text in dict.fromkeys(found))
        raise InputError(f"{key}: is needed, for there are labels such as {shown}. Name it.")
    if facts.keys() == {_SPACE}:
        raise InputError(
            f'{key}: is needed, for {facts[_SPACE]!r:.80} may be one tag or several. Set it to " " '
            'if spaces part them, and else to "|".'
        )


def _parsed(text: str, separator: str, facts: dict[str, str]) -> list[str]:
    if (inside := _BRACKETED.fullmatch(text)) and not re.search(r"[\]}]\s*[,;| ]\s*[\[{]", text):
        facts.setdefault(_LIST, "")
        return list(map(_unquoted, _QUOTED.finditer("".join(filter(None, inside.groups())))))
    if separator:
        return text.split(separator)
    for mark in (mark for mark in (*SEPARATORS, _SPACE) if mark in text):
        facts.setdefault(mark, text)
    return re.split(f"[{SEPARATORS}]", text)


def _unquoted(found: re.Match[str]) -> str:
    try:
        return json.loads(found[2]) if found[2] else found[3] or found[1].replace("\\'", "'")
    except ValueError:
        return found[2][1:-1]


def _joined(tags: Iterable[object]) -> str:
    names = (str(tag).replace(BETWEEN, " ").strip() for tag in tags if tag is not None)
    return BETWEEN.join(dict.fromkeys(filter(None, names)))


def _of_truths(columns: Mapping[str, Cells], reject: Reject) -> pa.Array:
    each, is_known = [], True
    for name, cells in columns.items():
        places = pc.index_in(Cells(cells.values).categories, TRUTH_WORDS).fill_null(-1).to_numpy()
        reject(places < 0, cells, f"its {name} is {{}}, and not yes or no, or 1 or 0")
        each.append(pa.array(np.where(places % 2 == 1, name + BETWEEN, "")))
        is_known &= places >= 0
    joined = pc.utf8_rtrim(pc.binary_join_element_wise(*each, ""), BETWEEN)
    return pc.if_else(is_known, joined, None)
