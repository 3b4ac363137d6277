"""A user's own files: one, a folder or a glob. What they are decides who reads them."""

import dataclasses
import functools
import posixpath
import re

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema
from tpuflow.data import folder_formats, formats, images
from tpuflow.data.sources import image_folder, structures, tables, text_files
from tpuflow.data.sources.contract import Contents, Request
from tpuflow.data.sources.labels_table import find_labels
from tpuflow.models.catalogue import STRUCTURES, TABLE
from tpuflow.runs import listing


def snapshot(request: Request) -> str:
    alone = request.is_one_file
    # A glob that says more of the name than `*` means what it matches, whatever the suffix.
    is_named = alone or bool(re.search(r"[*?][^/]*\.\w+$", request.location))
    is_prefixed = bool(re.search(r"[^/*?][*?][^/]*$", request.location))
    unread = set[str]()

    def is_data(path: str) -> bool:
        if alone and not images.has_suffix(path):
            return True
        if not alone and (listing.is_hidden(path) or "_temporary" in path.split("/")):
            return False
        if images.has_suffix(path):
            return request.form == TABLE
        name = formats.format_name(path)
        if name not in (formats.PLAIN, formats.STRUCTURE) and folder_formats.is_bookkeeping(path):
            return False
        if kind := folder_formats.UNREAD_FORMATS.get(path.rpartition(".")[2].lower()):
            unread.add(kind)
        is_bare = "." not in posixpath.basename(path) and is_prefixed
        is_piece = (is_bare or folder_formats.is_piece(path)) and request.form != STRUCTURES
        return is_named or is_piece or formats.suits(name, request.form)

    folder_formats.check_above(request.key, request.folder)
    check = functools.partial(folder_formats.check_path, request.key, request.folder)
    name, found = listing.take_listing(request.location, request.layout, is_data, check)
    if unread:
        raise InputError(
            f"{request.key}: {request.location} holds files in the format {min(unread)}, which "
            "tpuflow does not read. Save them as Parquet, or name the other files with a glob."
        )
    if not found and not request.allows_none:
        if request.form == STRUCTURES:
            raise InputError(
                f"{request.key}: there is no data in {request.location}. Give structures (.pdb, "
                ".ent, .cif), or to predict, sequences (.fasta)."
            )
        kinds = "text (.txt, .md, .rst, .fasta)" if request.form.packs else "images"
        raise InputError(
            f"{request.key}: there is no data in {request.location}. Give {kinds}, or files that "
            "end in .csv, .tsv, .jsonl, .json, .parquet, .tfrecord or .tar. For a prepared TFDS "
            "dataset, write tfds: before the path."
        )
    return name


def contents(request: Request, snapshot: str, wanted: Schema | None) -> Contents:
    listed = listing.read_listing(request.layout, snapshot)
    pictures = [file for file in listed if file.digest and images.has_suffix(file.path)]
    others = [file for file in listed if file.digest and not images.has_suffix(file.path)]
    if request.form.packs:
        found = text_files.contents(request, others, wanted)
    elif request.form == STRUCTURES:
        found = structures.contents(request, others, wanted)
    elif pictures and (labels := find_labels(request, others, pictures)):
        found = image_folder.contents(request, pictures, wanted, labels)
    elif pictures and (not others or _wants_images(request, wanted, len(pictures) > len(others))):
        found = image_folder.contents(request, pictures, wanted, None)
    else:
        found = tables.contents(request, others, wanted)
    return dataclasses.replace(found, ignored=0 if request.seen else len(listed) - found.files)


def _wants_images(request: Request, wanted: Schema | None, are_most: bool) -> bool:
    """Where images lie beside tables that do not name them, such as plots of those."""
    if wanted:
        return are_most and any(column.kind == "image" for column in wanted.inputs.values())
    return are_most and not request.data.label
