"""The formats of files that hold rows."""

import importlib
import re
import zipfile
from typing import Any, cast

from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import BadFile, Format

PLAIN, DELIMITED, FASTA, STRUCTURE = "plain", "delimited", "fasta", "structure"
JSON, WORKBOOK = "json_rows", "workbook"
# A file's suffix names its module in this package.
FORMATS = {
    r"csv|tsv|tab|psv": DELIMITED,
    r"jsonl|ndjson|json": JSON,
    r"xls[xm]": WORKBOOK,
    r"parquet|pq": "parquet",
    r"tfrec(ords?)?(-\d+(-of-\d+)?)?": "tfrecord",
    r"tar|tgz": "webdataset",
    r"txt|text|md|rst": PLAIN,
    r"fasta|fas?|faa|mpfa": FASTA,
    r"pdb\d*|ent|cif|mmcif": STRUCTURE,
}
_UNREAD = {b"Obj\x01": "Avro", b"ORC\n": "ORC", b"ARROW1": "Arrow", b"SQLite format": "SQLite"}
_START_BYTES = 4096
_PACKED = r"(\.(gz|dz|bz2|xz|zstd?|zip))?\s*"
_PATTERNS = {
    re.compile(rf".*\.({suffix}){_PACKED}", re.IGNORECASE | re.DOTALL): name
    for suffix, name in FORMATS.items()
}


def format_name(path: str) -> str:
    return next((name for pattern, name in _PATTERNS.items() if pattern.fullmatch(path)), "")


def name_of(path: str, file: Any, is_text: bool, is_named: bool) -> str:
    """The content decides for a file that the user has named, and where the suffix says nothing."""
    if (name := format_name(path)) == WORKBOOK and zipfile.is_zipfile(file):
        return name
    name = "" if name == WORKBOOK else name  # as programs save CSV under that suffix too
    if is_named or not name or (name == PLAIN and not is_text):
        start = unpacking.start_of(file, _START_BYTES)
        if unread := next((it for magic, it in _UNREAD.items() if start.startswith(magic)), ""):
            raise BadFile(f"it is in the format {unread} (save it as Parquet)")
        if found := _by_content(start, may_be_json=not (name == PLAIN and is_text)):
            return found
        if name == JSON and not is_text and not re.search(rb"[{\[]", start):
            return DELIMITED
    # Else it is what the task needs: Excel saves tables as `.txt` too.
    return DELIMITED if name in ("", PLAIN) and not is_text else name or PLAIN


def module_of(name: str) -> Format:
    return cast(Format, importlib.import_module(f"{__name__}.{name}"))


def _by_content(start: bytes, may_be_json: bool) -> str:
    if start.startswith(b"PAR1"):
        return "parquet"
    if start[257:262] == b"ustar":
        return "webdataset"
    if start[5:8] == bytes(3) and b"\n" in start[12:13]:  # a record's length, and then an Example
        return "tfrecord"
    is_json = re.match(rb'\W{0,4}?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', start.replace(b"\0", b""))
    return JSON if is_json and may_be_json else ""
