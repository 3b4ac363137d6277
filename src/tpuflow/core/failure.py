"""Carries an error from the process that met it to the one that shows it."""

import traceback
from typing import Self

from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.manifests import Manifest


class Failure(Manifest):
    FORMAT = "failure"

    message: str
    exit_status: int

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, TpuflowError):
            return cls(message=str(error), exit_status=error.exit_status)
        if isinstance(error, OSError) and error.errno:
            return cls(message=str(error), exit_status=1)
        # Nobody foresaw this one, so where it happened is part of the message.
        trace = "".join(traceback.format_exception(error))
        return cls(message=f"{type(error).__name__}: {error}\n\n{trace}".strip(), exit_status=1)

    def error(self) -> TpuflowError:
        kind = InputError if self.exit_status == InputError.exit_status else TpuflowError
        return kind(self.message)
