"""Chooses the columns whose cells decide a row's split, where nothing names the rows."""

from collections.abc import Collection

from tpuflow.core import storage
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.data.sources.contract import Request
from tpuflow.data.table.survey import Survey
from tpuflow.runs import reuse


class KeyColumns(Manifest):
    FORMAT = "keyed"

    names: tuple[str, ...]


def key_columns(request: Request, survey: Survey, label: str, others: Collection[str]) -> list[str]:
    """Those that the table had when this storage first saw it, so that a new one moves no row.

    They do not depend on what a model reads, so that all models share the splits.
    """
    folder = request.layout.result("key-columns", fingerprint(label))
    found = (reuse.find(KeyColumns, storage.join(folder, n)) for n in storage.children(folder))
    earlier = [
        record.names for record in found if record and set(record.names) <= survey.columns.keys()
    ]
    if earlier:
        return list(sorted(earlier, key=len)[-1])
    names = sorted(
        name
        for name, profile in survey.columns.items()
        if name not in (label, *others, *request.partitions) and not profile.is_constant
        if not name.startswith(("unnamed:", "_index_level"))
    )
    if names:
        KeyColumns(names=tuple(names)).write(storage.join(folder, f"{fingerprint(names)}.json"))
    return names
