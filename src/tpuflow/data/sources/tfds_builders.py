"""Finds the TFDS builder that a source names, and has it generate its data."""

import contextlib
import hashlib
import importlib.util
import inspect
import pkgutil
import re
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.core.utils import gcs_utils

from tpuflow.config import locations
from tpuflow.core import progress, storage, user_code
from tpuflow.core.errors import InputError, TpuflowError, suggest
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.data.sources.contract import Request
from tpuflow.runs import reuse
from tpuflow.runs.listing import is_hidden, take_listing
from tpuflow.runs.reuse import Stamp

gcs_utils._is_gcs_disabled = True  # else building any dataset first asks Google's bucket about it
downloader.MAX_RETRIES = 6  # with its ten, a machine with no network waits minutes in silence

_MODULE_CLASS = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)")
_INFO_FILE = "dataset_info.json"


class Generated(Manifest):
    FORMAT = "generated"

    folder: str
    stamps: dict[str, Stamp]


def snapshot(request: Request) -> str:
    if folder := _prepared_folder(request):
        return take_listing(folder, request.layout, lambda path: not is_hidden(path))[0]
    manual = _manual_dir(request)
    files = manual and take_listing(manual, request.layout, lambda path: not is_hidden(path))[0]
    with _needing_tensorflow(request):
        kind = _users_class(request)
        code = kind and hashlib.sha256(Path(inspect.getfile(kind)).read_bytes()).hexdigest()
        name = fingerprint(_builder(request, data_dir=None).info.full_name, code, files)
    if not kind or (
        (module := sys.modules[kind.__module__]) and len(user_code.files_of(module)) == 1
    ):
        return name
    return fingerprint(name, user_code.fingerprint_of(module))  # for the modules that it imports


def prepared(request: Request, snapshot: str) -> tuple[Any, str]:
    """Return a dataset's TFDS info and the folder of its files, generating them if need be."""
    folder = _prepared_folder(request) or _generated_folder(request, snapshot)
    if storage.is_local(folder):
        return tfds.builder_from_directory(folder).info, folder
    with tempfile.TemporaryDirectory() as local:
        storage.copy_folder(folder, local, lambda path: path.endswith((".json", ".txt")))
        return tfds.builder_from_directory(local).info, folder


def _generated_folder(request: Request, snapshot: str) -> str:
    root = request.layout.tfds(snapshot)
    with _needing_tensorflow(request), tempfile.TemporaryDirectory() as stage:
        builder = _builder(request, data_dir=None)  # where TFDS itself keeps datasets
        if not _users_class(request) and not _manual_dir(request) and builder.is_prepared():
            return builder.data_dir
        done = storage.join(root, "generated.json")

        def whole() -> str:
            if not (known := reuse.find(Generated, done)):
                return ""
            folder = storage.join(root, known.folder)
            stamps = {storage.join(folder, name): stamp for name, stamp in known.stamps.items()}
            return "" if reuse.changed(stamps) else folder

        if folder := whole():
            return folder
        # Each attempt has a folder of its own. Of runs that generate it at once, the first wins.
        draft = storage.join(root, secrets.token_hex(4))
        builder = _builder(request, draft if storage.is_local(root) else stage)
        _generate(request, builder, stage)
        folder, stamps = storage.join(draft, builder.info.full_name), {}
        if not storage.is_local(root):
            storage.copy_folder(builder.data_dir, folder)
        for file in storage.walk(folder):
            stamps[file.path] = Stamp.of(storage.join(folder, file.path))
        made = Generated(folder=folder.removeprefix(f"{root}/"), stamps=stamps)
        if not storage.create(done, made.to_bytes()) and (first := whole()):
            return first
        made.write(done)
        return folder


def _generate(request: Request, builder: Any, stage: str) -> None:
    if manual := _manual_dir(request):
        if not storage.is_local(manual):
            storage.copy_folder(manual, f"{stage}/manual")
            manual = f"{stage}/manual"
        _check_manual_files(builder, manual)
    progress.note(f"Generating the TFDS dataset {builder.name}")
    config = tfds.download.DownloadConfig(manual_dir=manual or None, try_download_gcs=False)
    try:
        # TFRecord needs TensorFlow, and the Parquet writer of TFDS 4.9.10 drops rows.
        builder.download_and_prepare(download_config=config, file_format="array_record")
    except Exception as error:
        if type(error).__module__.startswith(("requests", "urllib")) or isinstance(
            error, tfds.download.DownloadError
        ):
            raise TpuflowError(
                f"{request.key}: cannot download {builder.name}: {error}\n"
                "Without a network, put its files in a folder and name that in data.manual_dir."
            ) from None
        if "No examples were yielded" in str(error):
            raise InputError(
                f"{request.key}: the builder {builder.name} gave a split no rows. "
                "Check that its data is in place."
            ) from None
        raise


def _manual_dir(request: Request) -> str:
    folder = request.data.manual_dir
    return folder if folder and storage.exists(folder) else ""


def _check_manual_files(builder: Any, folder: str) -> None:
    """TFDS would pass over a file with another checksum, and try to download it."""
    for info in (builder.url_infos or {}).values():
        uri = storage.join(folder, info.filename or "")
        if (
            info.filename
            and storage.is_file(uri)
            and not Stamp(sha256=info.checksum).holds_for(uri)
        ):
            raise InputError(
                f"data.manual_dir: {info.filename} does not have the checksum that TFDS records, "
                "so it may hold other data. Download it again, or write a builder for it."
            )


def _prepared_folder(request: Request) -> str:
    folder = locations.source_path(request.location)
    if not folder or locations.builder_file(request.location):
        return ""
    if storage.is_file(storage.join(folder, _INFO_FILE)):
        return folder
    files = [] if storage.is_file(folder) else [file.path for file in storage.walk(folder)]
    inner = sorted(f.removesuffix(f"/{_INFO_FILE}") for f in files if f.endswith(f"/{_INFO_FILE}"))
    if len(inner) == 1:
        return storage.join(folder, inner[0])
    fix = f"Add one of: {', '.join(inner[:10])}." if inner else f"Name the folder of {_INFO_FILE}."
    raise InputError(f"{request.key}: {folder} is not one prepared TFDS dataset. {fix}")


def _users_class(request: Request) -> Any:
    # Unregistered, so that it may have the name of a dataset in the catalogue.
    with tfds.core.registered.skip_registration():
        if named := locations.builder_file(request.location):
            module, name = user_code.import_file(named[0]), named[1]
        elif match := _MODULE_CLASS.fullmatch(request.location.removeprefix(locations.TFDS)):
            module, name = user_code.import_module(match[1], request.key), match[2]
        else:
            return None
    builders = {
        key: value
        for key, value in vars(module).items()
        if inspect.isclass(value)
        and issubclass(value, tfds.core.DatasetBuilder)
        and not inspect.isabstract(value)
    }
    if not name and len(builders) == 1:
        [name] = builders
    if name not in builders:
        raise InputError(
            f"{request.key}: name a TFDS builder of {module.__file__} after a colon. "
            f"{suggest(name, builders)}"
        )
    return builders[name]


def _builder(request: Request, data_dir: str | None) -> Any:
    if kind := _users_class(request):
        return kind(data_dir=data_dir)
    name = request.location.removeprefix(locations.TFDS)
    base = re.split("[/:]", name)[0]
    known = _catalogue(base)
    try:
        return tfds.builder(name, data_dir=data_dir, try_gcs=False)
    except (tfds.core.registered.DatasetNotFoundError, ValueError, AssertionError) as error:
        if base in known:
            cause = " ".join(str(error.__cause__ or error).split())
            raise InputError(f"{request.key}: {cause:.500}") from None
    hint = suggest(base, known)
    if not hint.startswith("Did"):
        hint = "For a prepared folder, write tfds:./FOLDER."
    if not importlib.util.find_spec("tensorflow"):
        hint += " Some datasets are listed only with tpuflow's `tensorflow` extra."
    raise InputError(f"{request.key}: TFDS has no dataset {base!r:.80}. {hint}")


def _catalogue(wanted: str) -> list[str]:
    """TFDS stops listing at the first family of datasets that needs a missing module."""
    if wanted not in tfds.list_builders(with_community_datasets=False):
        for family in pkgutil.iter_modules(tfds.__path__):
            if family.ispkg and family.name not in ("scripts", "testing"):
                with contextlib.suppress(ImportError):
                    importlib.import_module(f"{tfds.__name__}.{family.name}")
    return tfds.list_builders(with_community_datasets=False)


@contextlib.contextmanager
def _needing_tensorflow(request: Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # TFDS wraps some import errors in others.
        missing = re.search(r"No module named '([\w.]+)'", f"{error} {error.__cause__}")
        if not missing:
            raise
        extra = "tpuflow's `tensorflow` extra" if missing[1] == "tensorflow" else "it"
        raise InputError(
            f"{request.key}: the builder needs the module {missing[1]}. Install {extra}."
        ) from None
