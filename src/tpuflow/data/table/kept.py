"""The columns that `predict.columns` and `evaluate.by` pass through to the results."""

from collections.abc import Mapping

import pyarrow as pa

from tpuflow.core.errors import InputError
from tpuflow.core.schema import KEPT
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.choice import known_column
from tpuflow.data.table.survey import Survey

_PRESENT, _ABSENT = "is present", "is absent"
_FRACTIONS, _OTHER = "holds fractions", "holds other kinds"


def kept_schema(request: Request, survey: Survey) -> pa.Schema:
    """Each keeps the type that its files give it, so a cell of a CSV file stays text."""
    types = {}
    for name, key in request.carried.items():
        if survey.has_header:
            known_column(key, name, survey.columns)
        facts = (request.facts or {}).get(KEPT + (plain := plain_name(name)), {})
        if request.facts is not None and survey.columns and _PRESENT not in facts:
            raise InputError(f"{key}: no row has {name!r:.80}. Correct or remove it.")
        sampled = survey.arrow_type(plain) if plain in survey.columns else pa.string()
        widened = pa.float64() if _FRACTIONS in facts else sampled
        types[KEPT + name] = pa.string() if _OTHER in facts else widened
    return pa.schema(types)


def kept_columns(
    schema: pa.Schema, columns: Mapping[str, pa.Array], rows: int, facts: Facts
) -> dict[str, pa.Array]:
    """Values that the sample's type cannot hold add to `facts`, and are then read again."""
    kept = {}
    for field in schema:
        name = plain_name(field.name.removeprefix(KEPT))
        values, column_facts = columns.get(name, pa.nulls(rows)), facts.setdefault(KEPT + name, {})
        column_facts[_PRESENT if name in columns else _ABSENT] = ""
        is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
        try:
            # Arrow would turn the text 007 into 7, and 2 into true.
            if field.type != pa.string() and values.type not in (field.type, pa.null()):
                is_alike = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
                if is_number != is_alike or values.type == pa.string():
                    raise pa.ArrowInvalid
            kept[field.name] = values.cast(field.type)
        except pa.ArrowException:
            if field.type == pa.string():
                kept[field.name] = Cells(values).text
                continue
            column_facts[
                _FRACTIONS if is_number and pa.types.is_integer(field.type) else _OTHER
            ] = ""
            kept[field.name] = pa.nulls(rows, field.type)
    return kept
