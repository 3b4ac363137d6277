"""Decides for a whole column whether `1,125` has decimals or thousands, by its cells."""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.errors import InputError
from tpuflow.core.schema import ColumnSchema
from tpuflow.data.formats.delimited_rows import content_of

MARKS = ".,"
GROUPS = "groups"
_SIGNS = r"[-+(\x{2212}$€£¥%) \x{a0}\x{202f}]*"
_SPACES = r" '\x{a0}\x{202f}\x{2019}"
_PLAIN = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))", re.ASCII)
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
    first = filter(None, text[:_FIRST].to_pylist() if present == ["."] == [mark] else ())
    if usual := next(filter(_PLAIN.fullmatch, first), ""):
        return {f"shows .{separator}": usual[:40]}  # so all are read rightly, whatever others show
    found = {f"shows {each}{separator}": _example(text, _SHOWS[each]) for each in MARKS}
    for each in present:
        if not (each == mark == "." and found[f"shows .{separator}"]):
            found[f"either {each}{separator}"] = _example(text, _EITHER[each])
    found[GROUPS] = _example(text, _GROUPS)
    return {fact: cell for fact, cell in found.items() if cell}


def decide(
    name: str, facts: Mapping[str, str], others: Sequence[Mapping[str, str]], stored: ColumnSchema
) -> tuple[str, InputError | None]:
    """Return a column's decimal mark, if anything tells it, and any doubt about its cells.

    `others` are the facts of the table's other numbers, and `stored` is what a model has learnt.
    """
    either = {fact: cell for fact, cell in sorted(facts.items()) if is_open(fact)}
    if not either:
        return "".join(sorted(_marks("shows", facts), reverse=True)[:1]) or stored.decimal, None
    # Files with another separator come from another program, which may have another convention.
    marks = {_mark_for(kind, facts, others, stored) for kind in {fact[8:] for fact in either}}
    if len(marks) == 1 and (mark := marks.pop()):
        return mark, None
    shown = {fact[6]: cell for fact, cell in sorted(facts.items()) if fact.startswith("shows ")}
    beside = f", beside {' and '.join(reversed(shown.values()))}" if shown else ""
    return "", InputError(
        f"nothing tells whether {next(iter(either.values()))} in the column {name} has decimals or "
        f"thousands{beside}. Save its numbers with a decimal point, and no marks for thousands."
    )


def is_open(fact: str) -> bool:
    """Whether it tells of a cell that may have decimals or thousands."""
    return fact.startswith("either ")


def _mark_for(
    separator: str,
    facts: Mapping[str, str],
    others: Sequence[Mapping[str, str]],
    stored: ColumnSchema,
) -> str:
    used, shown = _marks("either", facts, separator), _marks("shows", facts, separator)
    usual = set[str]().union(*(_marks("shows", other, separator) for other in others))
    # Where commas part the columns they are no decimal marks, and semicolons are used if they are.
    natural = "," if separator == ";" else "."
    if len(shown) == 1:
        # One mistyped 12,5 must not turn every 18.628 into thousands.
        is_backed = GROUPS in facts or shown <= {natural, stored.decimal} or usual == shown
        return "".join(shown) if used == shown or is_backed else ""
    if shown:
        return ""
    is_usual = len(usual) == 1 and (separator, used) != (",", {"."})
    if mark := stored.decimal:
        is_hinted = usual == {mark} or (separator in (",", ";") and natural == mark)
        fits = used == {mark} or stored.has_thousands or is_hinted
        return mark if fits and not (is_usual and usual != {mark}) else ""
    if is_usual:
        return usual.pop()
    if used == {natural} or (separator, used) == (",", {","}):
        return natural
    return "".join(used) if used == _marks("shows", facts) != {natural} and separator != ";" else ""


def _marks(kind: str, facts: Mapping[str, str], separator: str | None = None) -> set[str]:
    marks_of = (fact.removeprefix(f"{kind} ") for fact in facts if fact.startswith(f"{kind} "))
    return {fact[0] for fact in marks_of if separator in (None, fact[1:])}


def has_thousands(facts: Mapping[str, str], mark: str) -> bool:
    return GROUPS in facts or bool(_marks("either", facts) - {mark})


def _example(text: pa.Array, pattern: str) -> str:
    place = pc.index(pc.match_substring_regex(text, pattern), True).as_py()
    return text[place].as_py().strip()[:40] if place >= 0 else ""
