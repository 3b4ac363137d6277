"""The end of what a process has printed, for the message of its failure."""

import os
from typing import IO


def tail_of(log: IO[bytes], size: int) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - size))
    return log.read().decode(errors="replace")
