"""Carries an error from the process that met it to the one that shows it."""

import errno
import tempfile
import traceback
from typing import Self

from tpuflow.core.errors import InputError, TpuflowError, causes
from tpuflow.core.manifests import Manifest

NO_SPACE = (
    "No space left on the disk of {}. Make room, as with `tpuflow clean`, and run again with the "
    "same run id."
)


class Failure(Manifest):
    FORMAT = "failure"

    message: str
    exit_status: int

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, TpuflowError):
            return cls(message=str(error), exit_status=error.exit_status)
        if full := next((cause for cause in causes(error) if _is_full(cause)), None):
            place = getattr(full, "filename", None) or f"storage or {tempfile.gettempdir()}"
            return cls(message=NO_SPACE.format(place), exit_status=1)
        if isinstance(error, OSError) and error.errno:
            return cls(message=str(error), exit_status=1)
        # Nobody foresaw this one, so where it happened is part of the message.
        trace = "".join(traceback.format_exception(error))
        return cls(message=f"{type(error).__name__}: {error}\n\n{trace}".strip(), exit_status=1)

    def error(self) -> TpuflowError:
        kind = InputError if self.exit_status == InputError.exit_status else TpuflowError
        return kind(self.message)


def _is_full(error: BaseException) -> bool:
    codes = errno.ENOSPC, errno.EDQUOT
    return getattr(error, "errno", None) in codes or "No space left on device" in str(error)
