"""Tells arrays that are damaged from arrays that cannot be reached just now."""

import contextlib
import re
from collections.abc import Iterator

from tpuflow.core.errors import TpuflowError, causes
from tpuflow.core.outages import is_loss

_DAMAGE = re.compile("DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|ZSTD_decompress|Error decoding")


class DamagedArrays(TpuflowError):
    pass


class UnreadableArrays(DamagedArrays):
    """Unlike a wrong checksum, which every host sees, this may strike one host alone."""


def changed(uri: str, name: str) -> DamagedArrays:
    return DamagedArrays(f"The arrays in {uri} are damaged: {name} has changed.")


@contextlib.contextmanager
def reading(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds
        if is_loss(error):
            raise
        root = list(causes(error))[-1]
        # Only sure signs count, because a checkpoint that is found damaged gets removed.
        is_damage = isinstance(root, FileNotFoundError) or _DAMAGE.search(str(root))
        kind = UnreadableArrays if is_damage else TpuflowError
        raise kind(f"The arrays in {uri} cannot be read: {root!s:.300}") from error
