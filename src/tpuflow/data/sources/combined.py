"""Several sources as one: those of a mixture, and held-out files from elsewhere.

The first decides how rows are read, as an existing model would.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from tpuflow.config import locations, sources
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import ID, Schema
from tpuflow.data.sources import source_for
from tpuflow.data.sources.contract import Contents, Part, Request, Rows
from tpuflow.data.table.roles import NONE
from tpuflow.runs import listing
from tpuflow.runs.dataset import Splitting

_JOINT = "+"


def snapshot(request: Request) -> str:
    """A fingerprint of all, and then the snapshot of each."""
    mixed, held_out = _requests(request)
    apart = [source_for(it).snapshot(it) for it in held_out.values()]
    without = frozenset(
        storage.join(it.folder, file.path)
        for it, name in zip(held_out.values(), apart, strict=True)
        for file in listing.read_listing(request.layout, name)
    )
    each = [*(source_for(it).snapshot(replace(it, without=without)) for it in mixed), *apart]
    about = [(it.partitions, it.is_one_file) for it in (*mixed, *held_out.values())]
    return _JOINT.join([fingerprint(each, about, list(held_out), _prefixes(request)), *each])


def contents(request: Request, snapshot: str, wanted: Schema | None) -> Contents:
    (first, *others), held_out = _requests(request)
    snapshots = iter(snapshot.split(_JOINT)[1:])
    main = source_for(first).contents(first, next(snapshots), wanted)

    def read_alike(other: Request, time: str) -> Contents:
        roles = {"time": time or NONE, "weight": main.weight or NONE}
        like = request.like or Splitting(compared=main.compared)
        other = replace(other, data=other.data.model_copy(update=roles), like=like)
        other = replace(other, is_for_a_model=True, table=main.table)
        found = source_for(other).contents(other, next(snapshots), main.row)
        if found.key_kind != main.key_kind:
            raise InputError(
                f"{other.key}: {other.location} is of another kind than {first.location}, so "
                "their rows cannot be split together. Save them alike."
            )
        return found

    each, parts = [main, *(read_alike(it, main.time) for it in others)], list[Part]()
    replaced = {part.split for found in each for part in found.parts} & held_out.keys()
    for number, (found, prefix) in enumerate(zip(each, _prefixes(request), strict=True)):
        own = (part for part in found.parts if part.split not in held_out)
        parts += [replace(_prefixed(part, prefix), source=number) for part in own]
    for split, other in held_out.items():
        each.append(read_alike(other, request.data.time))
        parts += [replace(part, split=split, source=None) for part in each[-1].parts]
    if len(held_out) == 2:
        request.refuse_idle_time()
    warnings = [text for found in each for text in found.warnings]
    warnings += [
        f"The {split} split of {request.key} is left out, for data.splits.{split} names another"
        for split in sorted(replaced)
    ]
    return replace(
        main,
        parts=parts,
        classes=tuple(dict.fromkeys(name for found in each for name in found.classes)),
        files=sum(found.files for found in each),
        ignored=sum(found.ignored for found in each),
        warnings=warnings,
    )


def _requests(request: Request) -> tuple[list[Request], dict[str, Request]]:
    """Return those of the sources to train on, and by split those of held-out files."""
    data, elsewhere = request.data, request.data.splits.elsewhere
    within = data.splits.model_copy(update=dict.fromkeys(elsewhere, ""))
    alone = replace(request, data=data.model_copy(update={"mixture": (), "splits": within}))
    whole = replace(alone, data=alone.data.model_copy(update={"splits": type(within)()}))
    held_out = {
        split: replace(whole, key=f"data.splits.{split}", is_one_split=True).at(place)
        for split, place in elsewhere.items()
    }
    for it in held_out.values():
        if locations.source_path(it.location) != it.location:
            raise InputError(
                f"{it.key}: can name only files elsewhere. Name a file, folder or glob."
            )
    return [alone.at(it.source) for it in data.mixture] or [alone], held_out


def _prefixes(request: Request) -> list[str]:
    """What keeps the ids of each source's rows apart from those of the others."""
    mixed = _requests(request)[0]
    if request.data.id or len(mixed) == 1:
        return [""] * len(mixed)
    are_files = [locations.source_path(it.location) == it.location for it in mixed]
    folders = [
        it.folder if is_so else it.location for it, is_so in zip(mixed, are_files, strict=True)
    ]
    shared = sources.common_folder([f"{folder}/" for folder in folders])
    return [f"{folder.removeprefix(shared)}/".lstrip("/") for folder in folders]


def _prefixed(part: Part, prefix: str) -> Part:
    if not prefix:
        return part
    read = functools.partial(_renamed, part.read, prefix)
    return replace(part, fingerprint=fingerprint(part.fingerprint, prefix), read=read)


def _renamed(read: Callable[[], Iterator[Any]], prefix: str) -> Iterator[Any]:
    for found in read():
        if isinstance(found, Rows):
            ids = pc.binary_join_element_wise(prefix, found.table[ID], "")
            place = found.table.column_names.index(ID)
            yield found._replace(table=found.table.set_column(place, ID, ids))
        else:
            yield replace(found, id=prefix + found.id)
