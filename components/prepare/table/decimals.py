"""Decides for a whole column whether `1,125` has decimals or thousands, by its cells."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.components.prepare.formats.delimited_rows import content_of
from tpuflow.core.errors import InputError
from tpuflow.core.schema import ColumnSchema

MARKS = ".,"
GROUPS = "groups"
_SIGNS = r"[-+(\x{2212}$€£¥%) \x{a0}\x{202f}]*"
_SPACES = r" '\x{a0}\x{202f}\x{2019}"
_FIRST = 32  # cells, which are usually enough


def _grouped(mark: str) -> str:
    """With marks for thousands, of which this is the decimal mark."""
    other = MARKS.replace(mark, "")
    some = rf"\d{{1,3}}([{other}{_SPACES}]\d{{2,3}})*[{other}{_SPACES}]\d{{3}}\{mark}\d+"
    return rf"{some}|\d{{1,3}}(\{other}\d{{2,3}})+\{other}\d{{3}}"


def _showing(mark: str) -> str:
    plain = rf"(\d{{4,}}|0\d*|)\{mark}\d+|\d+\{mark}(\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)"
    dollars = r"|[$£] ?\d{1,3},\d{3}" if mark == "." else ""
    return f"^{_SIGNS}({plain}|{_grouped(mark)}{dollars}){_SIGNS}$"


_SHOWS = {mark: _showing(mark) for mark in MARKS}
_EITHER = {mark: rf"^{_SIGNS}[1-9]\d{{0,2}}\{mark}\d{{3}}{_SIGNS}$" for mark in MARKS}
_GROUPS = rf"^{_SIGNS}({_grouped('.')}|{_grouped(',')}){_SIGNS}$"


def facts_in(text: pa.Array, mark: str, separator: str) -> dict[str, str]:
    """Return what some cells, read with `mark`, show of their marks, with an example of each."""
    content = content_of(text).to_pybytes()
    if not (present := [each for each in MARKS if each.encode() in content]):
        return {}
    if present == ["."] == [mark] and (usual := _example(text[:_FIRST], _SHOWS["."])):
        return {"shows .": usual}  # so all of these are read rightly, whatever other cells show
    found = {f"shows {each}": _example(text, _SHOWS[each]) for each in MARKS}
    for each in present:
        if not (each == mark == "." and found["shows ."]):
            found[f"either {each}{separator}"] = _example(text, _EITHER[each])
    return {
        fact: cell for fact, cell in (found | {GROUPS: _example(text, _GROUPS)}).items() if cell
    }


def decide(
    name: str, facts: Mapping[str, str], others: Sequence[Mapping[str, str]], stored: ColumnSchema
) -> tuple[str, InputError | None]:
    """Return a column's decimal mark, if anything tells it, and any doubt about its cells.

    `others` are the facts of the table's other numbers, and `stored` is what a model has learnt.
    """
    either = {
        fact.removeprefix("either "): cell for fact, cell in facts.items() if "either" in fact
    }
    shown = [mark for mark in MARKS if f"shows {mark}" in facts]
    if len(shown) == 1 or not either:
        return "".join(shown[:1]) or stored.decimal, None
    used, separators = {fact[0] for fact in either}, {fact[1:] for fact in either}
    usual = {mark for mark in MARKS if any(f"shows {mark}" in other for other in others)}
    # Where commas part the columns they are no decimal marks, and semicolons are used if they are.
    natural = "," if separators == {";"} else "."
    if shown:
        mark = ""
    elif stored.decimal:
        is_hinted = separators <= {",", ";"} and natural == stored.decimal
        mark = (
            stored.decimal if used == {stored.decimal} or stored.has_thousands or is_hinted else ""
        )
    elif len(usual) == 1 and (separators, used) != ({","}, {"."}):
        mark = usual.pop()
    else:
        mark = natural if used == {natural} or (separators, used) == ({","}, {","}) else ""
    if mark:
        return mark, None
    beside = f", beside both {facts['shows .']} and {facts['shows ,']}" if shown else ""
    return "", InputError(
        f"nothing tells whether {next(iter(either.values()))} in the column {name} has decimals or "
        f"thousands{beside}. Save its numbers with a decimal point, and no marks for thousands."
    )


def has_thousands(facts: Mapping[str, str], mark: str) -> bool:
    return GROUPS in facts or any(f[7] != mark for f in facts if f.startswith("either "))


def _example(text: pa.Array, pattern: str) -> str:
    place = pc.index(pc.match_substring_regex(text, pattern), True).as_py()
    return text[place].as_py().strip()[:40] if place >= 0 else ""
