"""Keeps compiled programs in storage, so that a restarted job does not compile again.

JAX works on a local copy, because its own cache cannot use every kind of storage, and leaves half a
file for good if it is killed while writing. All hosts must find the same in their copies: one that
loads a program while the others compile it can deadlock with them.
"""

import contextlib
import math
import os
import tempfile
import threading
from collections.abc import Iterator

import jax
import numpy as np

from tpuflow.core import storage
from tpuflow.core.manifests import fingerprint
from tpuflow.engine import hosts
from tpuflow.runs.artifacts import Run

_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_mirrored: dict[str, str] = {}  # the URI behind the local folder, while there is one
_present: list[set[str]] = []  # for each open `storing`, the files that the first of them found
_lock = threading.Lock()


@contextlib.contextmanager
def cached(run: Run) -> Iterator[None]:
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu and jax.process_count() > 1:  # where each process has keys of its own
        jax.config.update("jax_enable_compilation_cache", False)  # even one that the user has set
        yield
        return
    # JAX's keys decide what is reused. These only keep each folder small enough to fetch whole.
    chosen = run.settings.model_dump(include={"accelerator", "model", "train"})
    parts: list[object] = [jax.__version__, chosen, run.settings.data.length]
    parts += [run.data_snapshot, run.model]
    if on_cpu:  # code for one processor can crash another
        parts.append(np.show_config("dicts")["SIMD Extensions"])
    uri = run.layout.compiled(fingerprint(*parts))
    with tempfile.TemporaryDirectory(prefix="tpuflow-compiled-") as folder:
        if storage.children(uri):
            storage.copy_folder(uri, folder, lambda path: not path.startswith("."))
        hosts.barrier("compiled programs fetched")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # they name the folder
        jax.config.update(_THRESHOLD, math.inf)
        _mirrored[folder] = uri
        yield
        del _mirrored[folder]


@contextlib.contextmanager
def storing() -> Iterator[None]:
    """Store what is compiled meanwhile, in any thread, for later jobs. Nothing else is stored."""
    if not _mirrored:
        yield
        return
    [(folder, uri)] = _mirrored.items()
    with _lock:
        _present.append(_present[-1] if _present else set(os.listdir(folder)))
        jax.config.update(_THRESHOLD, 0)
    try:
        yield
    finally:
        with _lock:
            before = _present.pop()
            if not _present:  # so no thread is writing a file
                jax.config.update(_THRESHOLD, math.inf)
                _send(folder, uri, set(os.listdir(folder)) - before)


def _send(folder: str, uri: str, names: set[str]) -> None:
    """On every host, because the one where JAX writes need not be the leader."""
    for name in names:
        with contextlib.suppress(OSError):  # the job can do without
            storage.copy(storage.join(folder, name), storage.join(uri, name))
        if jax.process_count() > 1:
            os.remove(storage.join(folder, name))
