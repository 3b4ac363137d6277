"""Makes a source of an upstream step's Dataset artifact.

Only the step that is given an artifact can read it: Kubeflow's default root, minio://, is its
launcher's alone. So it is copied into storage, under a name that follows from its content.
"""

import os
from typing import Any

from tpuflow.core import ownership, storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import DamagedManifest, Manifest, fingerprint
from tpuflow.core.progress import Progress
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Predicted
from tpuflow.runs.reuse import Stamp

MAX_RECORD = 2**22


class Copied(Manifest):
    FORMAT = "input"

    files: dict[str, Stamp]


class Upstream:
    def __init__(self, artifact: Any, root: str) -> None:
        self.name = ""  # of its copy, where it needs one
        self._layout, self._files = Layout(root), dict[str, str]()
        uri, path = artifact.uri.rstrip("/"), artifact.path.rstrip("/")
        scheme = storage.scheme(uri)
        if scheme and scheme == storage.scheme(root) and _is_there(uri):
            self.source = _stood_for(uri) or uri
            return
        if not os.path.exists(path):
            raise InputError(
                f"data: nothing is at {uri}. Have its step write to the output's path."
            )
        if predictions := _stood_for(path):
            self.source = predictions
            return
        top = os.path.basename(path)
        inner = [""] if os.path.isfile(path) else [f"/{file.path}" for file in storage.walk(path)]
        if not inner:
            raise InputError(f"data: {uri} is an empty folder. Have its step write files there.")
        self._files = {f"files/{top}{name}": path + name for name in sorted(inner)}
        self.name = fingerprint({name: Stamp.of(it).sha256 for name, it in self._files.items()})
        self.source = self._layout.inputs(self.name, "files", top)

    def store(self) -> None:
        """Unless the copy is there, and whole."""
        if not self.name:
            return
        record = self._layout.inputs(self.name, "manifest.json")
        uris = {name: self._layout.inputs(self.name, name) for name in self._files}
        known = reuse.find(Copied, record)
        if known and not reuse.changed({uri: known.files.get(name) for name, uri in uris.items()}):
            return
        stamps, meter = {}, Progress("copying the upstream dataset, file", len(uris))
        for name, path in self._files.items():
            with open(path, "rb") as content:
                stamps[name] = Stamp.written(uris[name], content)
            meter.advance()
        Copied(files=stamps).write(record)


def _is_there(uri: str) -> bool:
    try:
        return storage.exists(uri)
    except OSError:  # the launcher may have other credentials than the step
        return False


def _stood_for(uri: str) -> str:
    """The artifact of tpuflow's own predictions only says where they are."""
    if not (
        storage.is_file(uri) and storage.stat(uri).size < MAX_RECORD and ownership.is_record(uri)
    ):
        return ""
    try:
        if location := Predicted.read(uri).uri:
            return location
    except DamagedManifest:
        pass
    raise InputError(
        "data: is an artifact of tpuflow's that holds no rows. Give a Dataset that a step of "
        "yours has written, or predictions."
    )
