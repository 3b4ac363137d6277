"""Ends child processes when the one that started them is gone, even by SIGKILL.

The parent holds a lock on a file and each child waits for it. The kernel frees the lock with its
holder, so there is no polling and no process id to be mistaken.
"""

import fcntl
import os
import tempfile
import threading
from typing import Self

_VARIABLE = "TPUFLOW_LIFELINE"


class Lifeline:
    def __enter__(self) -> Self:
        self._file = tempfile.NamedTemporaryFile(prefix="tpuflow-lifeline-")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.environment = {_VARIABLE: self._file.name}
        return self

    def cut(self) -> None:
        self._file.close()

    def __exit__(self, *_: object) -> None:
        self.cut()


def follow() -> None:
    """Exit as soon as the lifeline named in the environment, if any, is cut."""

    def wait(path: str) -> None:
        try:
            with open(path) as file:
                fcntl.flock(file, fcntl.LOCK_SH)
        finally:
            os._exit(1)

    if path := os.environ.get(_VARIABLE):
        threading.Thread(target=wait, args=(path,), daemon=True).start()
