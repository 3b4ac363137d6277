"""A user's own files, folders or globs. The processor says which of them are data."""

import dataclasses
import posixpath
import re

from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema
from tpuflow.data import folder_formats, formats, images
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Contents, Request
from tpuflow.runs import listing
from tpuflow.runs.listing import Listed


def snapshot(request: Request) -> str:
    files, empty = dict[str, Listed](), []
    for place in request.places or [request.location]:
        found, prefix = _files_in(request, place), request.prefix_of(place)
        empty += [] if any(file.digest for file in found) else [place]
        for file in found:
            if file.digest or prefix + file.path not in files:
                files[prefix + file.path] = file._replace(path=prefix + file.path)
    if not any(file.digest for file in files.values()) and not request.allows_none:
        if request.window and _has_partitions(request):
            raise InputError(
                f"{request.key}: {request.location} has no data {request.window}. Check the "
                "run's date, data.window_days, and that the partitions have landed."
            )
        raise InputError(
            f"{request.key}: there is no data in {request.location}. Give "
            f"{request.processor.usual_files}. For a prepared TFDS dataset, write tfds: before "
            "the path."
        )
    if request.places and empty and not request.allows_none:
        progress.warn(f"{request.key}: there is no data in {', '.join(empty):.1000}")
    return listing.store_listing(request.layout, sorted(files.values()))


def _has_partitions(request: Request) -> bool:
    names = [*request.folder.split("/"), *storage.children(request.folder)]
    return plain_name(request.data.time) in folder_formats.partitions(names)


def _files_in(request: Request, place: str) -> list[Listed]:
    alone, folder = storage.is_file(place), listing.folder_of(place)
    # A glob that says more of the name than `*` means what it matches, whatever the suffix.
    is_named = alone or bool(re.search(r"[*?][^/]*\.\w+$", place))
    is_prefixed = bool(re.search(r"[^/*?][*?][^/]*$", place))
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

    above, time = folder_formats.partitions_above(folder), plain_name(request.data.time)

    def is_wanted(path: str) -> bool:
        folder_formats.check_path(request.key, folder, path)
        if request.without and storage.join(folder, path) in request.without:
            return False
        if not request.window:
            return True
        given = above | folder_formats.partitions(path.split("/")[:-1])
        return not request.window.lacks(given.get(time))

    folder_formats.check_above(request.key, folder)
    files = listing.list_files(place, request.layout, is_data, is_wanted)
    if unread:
        raise InputError(
            f"{request.key}: {place} holds files in the format {min(unread)}, which "
            "tpuflow does not read. Save them as Parquet, or name the other files with a glob."
        )
    return files


def contents(request: Request, snapshot: str, wanted: Schema | None) -> Contents:
    listed = listing.read_listing(request.layout, snapshot)
    if not any(formats.format_name(file.path) == formats.WORKBOOK for file in listed):
        request.refuse_unused("is for Excel workbooks, and there is none", "sheet")
    found = request.processor.of_files(request, [file for file in listed if file.digest], wanted)
    return dataclasses.replace(found, ignored=0 if request.seen else len(listed) - found.files)
