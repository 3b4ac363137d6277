"""Excel workbooks. A sheet is read as the CSV file that it would be, titles and all."""

import csv
import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from tpuflow.core.errors import suggest
from tpuflow.data.formats import delimited
from tpuflow.data.formats.contract import BadFile, Batch, ByteRange, Opened

MAX_BYTES = 2**31  # once it is unpacked


def batches(opened: Opened) -> Iterator[Batch]:
    import openpyxl  # which few runs need

    if sum(member.file_size for member in zipfile.ZipFile(opened.file).infolist()) > MAX_BYTES:
        raise BadFile(f"it unpacks to over {MAX_BYTES >> 30} GiB (save it as CSV)")
    text = io.StringIO()
    text.write("sep=,\n")
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other things not read
            book = openpyxl.load_workbook(opened.file, read_only=True, data_only=True)
            csv.writer(text, lineterminator="\n").writerows(_rows(_sheet(book, opened)))
    except (KeyError, ValueError, TypeError, IndexError, SyntaxError) as error:
        raise BadFile(f"it is no whole Excel workbook ({error!s:.200})") from None
    content = io.BytesIO(text.getvalue().encode(errors="replace"))
    return delimited.batches(Opened(content, "utf-8", None, opened.columns))


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    return iter(())


def _sheet(book: Any, opened: Opened) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # which some programs state wrongly
    if named := [it for name, it in sheets.items() if name.casefold() == opened.sheet.casefold()]:
        return named[0]
    filled = [n for n, it in sheets.items() if it.sheet_state == "visible" and any(_filled(it))]
    if opened.sheet and not (opened.may_lack_sheet and len(filled) == 1):
        hint = suggest(opened.sheet, list(sheets))
        raise BadFile(f"it has no sheet {opened.sheet!r:.40} (data.sheet). {hint:.300}")
    if len(filled) > 1:
        raise BadFile(f"it has the sheets {', '.join(filled):.300} (name one in data.sheet)")
    return sheets[filled[0]] if filled else book.worksheets[0]


def _filled(sheet: Any) -> Iterator[list[str]]:
    for row in sheet.iter_rows():
        if any(cells := list(map(_spelled, row))):
            yield cells[: max(at for at, cell in enumerate(cells) if cell) + 1]


def _rows(sheet: Any) -> Iterator[list[str]]:
    """A workbook leaves out the empty cells at a row's end."""
    rows = list(_filled(sheet))
    width = max(map(len, rows), default=0)
    return (row + [""] * (width - len(row)) for row in rows)


def _spelled(cell: Any) -> str:
    if type(value := cell.value) is int and set(cell.number_format) == {"0"}:  # a code, as 00042
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    text = "" if value is None else str(value)
    # So that 1.125 cannot be taken for a number with thousands.
    return text + "0" * (isinstance(value, float) and text[-4:-3] == "." and "e" not in text)
