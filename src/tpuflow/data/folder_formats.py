"""What other programs leave in a folder of data: their own files, partitions and logs."""

import itertools
import posixpath
import re
import urllib.parse
from collections.abc import Iterable

from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.data.formats.contract import plain_name

# A log in these says which files hold the table, so reading them all would bring back deleted rows.
LOGGED_TABLES = {
    r"_delta_log/.*": "a Delta Lake table",
    r"metadata/[^/]*\.metadata\.json(\.gz)?": "an Iceberg table",
    r"\.hoodie/.*": "a Hudi table",
    r"snapshot/snapshot-\d+": "a Paimon table",
    r"_versions/\d+\.manifest": "a Lance dataset",
    r"_spark_metadata/\d+.*": "the output of a Spark stream",
}
UNREAD_FORMATS = {"avro": "Avro", "orc": "ORC", "feather": "Feather", "arrow": "Arrow"}
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LOG_FOLDERS = [pattern.partition("/")[0].replace("\\", "") for pattern in LOGGED_TABLES]
_LOGGED = re.compile(
    "(?:.*/)?(?:" + "|".join(f"(?P<t{n}>{p})" for n, p in enumerate(LOGGED_TABLES)) + ")"
)
# As Spark, Hive and BigQuery name the pieces of one table, with no suffix.
_PIECE = re.compile(r"(.*/)?(part-(\w-)?\d{5}[\w-]*|\d{6}_\d+|[\w-]*\d{12})(\.gz)?")


def check_path(key: str, folder: str, path: str) -> None:
    """Refuse a folder that holds this path, if that shows it to be a table with a log."""
    if found := _LOGGED.fullmatch(path):
        kind = next(what for n, what in enumerate(LOGGED_TABLES.values()) if found[f"t{n}"])
        raise InputError(
            f"{key}: {folder} is, holds or lies in {kind}, whose files may hold rows that were "
            "deleted or replaced. Write the table out as plain Parquet, or read it with a source "
            "of your own."
        )


def check_above(key: str, folder: str) -> None:
    """The folder may be one partition of such a table."""
    top = folder = folder.rstrip("/")
    while "=" in (name := posixpath.basename(top)) or name == "data":
        top = posixpath.dirname(top)
    for log in _LOG_FOLDERS if top != folder else ():
        try:
            names = storage.children(storage.join(top, log))
        except OSError:  # this account may see only the partition
            return
        for name in names:
            check_path(key, folder, f"{log}/{name}")


def is_bookkeeping(path: str) -> bool:
    """Spark and Arrow pass over such names, as in `_temporary/`, unless they are partitions."""
    return any(name.startswith("_") and "=" not in name for name in path.split("/"))


def is_piece(path: str) -> bool:
    return bool(_PIECE.fullmatch(path))


def partitions(names: Iterable[str]) -> dict[str, str | None]:
    """Folders such as `country=US` give columns."""
    pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in names if "=" in name)
    return {plain_name(key): None if value == NO_PARTITION else value for key, value in pairs}


def partitions_above(folder: str) -> dict[str, str | None]:
    """Those that a source's own path ends in."""
    return partitions(
        itertools.takewhile(lambda name: "=" in name, folder.rstrip("/").split("/")[::-1])
    )
