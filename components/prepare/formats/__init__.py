"""The formats of files that hold rows."""

import importlib
import re
from typing import cast

from tpuflow.components.prepare.formats.contract import Format
from tpuflow.models.catalogue import STRUCTURES, Form

PLAIN, DELIMITED, FASTA, STRUCTURE = "plain", "delimited", "fasta", "structure"
# A file's suffix names its module in this package.
FORMATS = {
    r"csv|tsv|tab|psv": DELIMITED,
    r"jsonl|ndjson|json": "json_rows",
    r"parquet|pq": "parquet",
    r"tfrec(ords?)?(-\d+(-of-\d+)?)?": "tfrecord",
    r"tar|tgz": "webdataset",
    r"txt|text|md|rst": PLAIN,
    r"fasta|fas?|faa|mpfa": FASTA,
    r"pdb\d*|ent|cif|mmcif": STRUCTURE,
}
_PACKED = r"(\.(gz|dz|bz2|xz|zstd?|zip))?\s*"
_PATTERNS = {
    re.compile(rf".*\.({suffix}){_PACKED}", re.IGNORECASE | re.DOTALL): name
    for suffix, name in FORMATS.items()
}


def format_name(path: str) -> str:
    return next((name for pattern, name in _PATTERNS.items() if pattern.fullmatch(path)), "")


def suits(name: str, form: Form) -> bool:
    """Whether a folder's files of this format count as its data."""
    if form == STRUCTURES:
        return name in (FASTA, STRUCTURE)
    return {"": False, STRUCTURE: False, PLAIN: form.packs, FASTA: bool(form.tokenizer)}.get(
        name, True
    )


def format_of(path: str, form: Form) -> Format:
    """A file of no known format is what the task needs: Excel saves tables as `.txt` too."""
    name = format_name(path) or PLAIN
    name = DELIMITED if name == PLAIN and not form.packs else name
    return cast(Format, importlib.import_module(f"{__name__}.{name}"))
