"""Gathers the warnings of a run's steps and workers, for its summary and its report."""

from tpuflow.core import progress, storage
from tpuflow.core.manifests import fingerprint
from tpuflow.runs.artifacts import Run


def keep_warnings(run: Run) -> None:
    """Store those that this process has given."""
    for text in progress.take_warnings():
        content = text.encode(errors="backslashreplace")
        storage.write(run.uri("warnings", run.execution, fingerprint(content.hex())), content)


def warnings_of(run: Run) -> list[str]:
    keep_warnings(run)
    names = storage.children(folder := run.uri("warnings", run.execution))
    files = (storage.join(folder, name) for name in names if len(name) == len(fingerprint()))
    return sorted(storage.read(uri).decode() for uri in files)
