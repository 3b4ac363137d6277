"""A user's own files: one, a folder or a glob. The processor says which of them are data."""

import dataclasses
import functools
import posixpath
import re

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema
from tpuflow.data import folder_formats, formats, images
from tpuflow.data.sources.contract import Contents, Request
from tpuflow.runs import listing


def snapshot(request: Request) -> str:
    alone = request.is_one_file
    # A glob that says more of the name than `*` means what it matches, whatever the suffix.
    is_named = alone or bool(re.search(r"[*?][^/]*\.\w+$", request.location))
    is_prefixed = bool(re.search(r"[^/*?][*?][^/]*$", request.location))
    unread, processor = set[str](), request.processor
    known = processor.file_formats

    def is_data(path: str) -> bool:
        if alone and not images.has_suffix(path):
            return True
        if not alone and (listing.is_hidden(path) or "_temporary" in path.split("/")):
            return False
        if images.has_suffix(path):
            return processor.reads_images
        name = formats.format_name(path)
        if name not in (formats.PLAIN, formats.STRUCTURE) and folder_formats.is_bookkeeping(path):
            return False
        if kind := folder_formats.UNREAD_FORMATS.get(path.rpartition(".")[2].lower()):
            unread.add(kind)
        is_bare = "." not in posixpath.basename(path) and is_prefixed
        is_piece = (is_bare or folder_formats.is_piece(path)) and formats.JSON in known
        return is_named or is_piece or name in known

    folder_formats.check_above(request.key, request.folder)
    check = functools.partial(folder_formats.check_path, request.key, request.folder)
    name, found = listing.take_listing(request.location, request.layout, is_data, check)
    if unread:
        raise InputError(
            f"{request.key}: {request.location} holds files in the format {min(unread)}, which "
            "tpuflow does not read. Save them as Parquet, or name the other files with a glob."
        )
    if not found and not request.allows_none:
        raise InputError(
            f"{request.key}: there is no data in {request.location}. Give {processor.usual_files}. "
            "For a prepared TFDS dataset, write tfds: before the path."
        )
    return name


def contents(request: Request, snapshot: str, wanted: Schema | None) -> Contents:
    listed = listing.read_listing(request.layout, snapshot)
    found = request.processor.of_files(request, [file for file in listed if file.digest], wanted)
    return dataclasses.replace(found, ignored=0 if request.seen else len(listed) - found.files)
