"""Carries an error from the process that met it to the one that shows it."""

import errno
import re
import tempfile
import traceback
from typing import NamedTuple, Self

from tpuflow.core.errors import GaveUp, InputError, TpuflowError, causes
from tpuflow.core.manifests import Manifest

NO_SPACE = (
    "No space left on the disk of {}. Make room, as with `tpuflow clean`, and run again with the "
    "same run id."
)
_RESUME = "Submit again, with the same settings and run id."
_MEND = "Mend the cause first. Unchanged, the run would fail in the same way."


class Failure(Manifest):
    FORMAT = "failure"

    message: str
    exit_status: int
    may_pass: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, TpuflowError):
            return cls(message=str(error), exit_status=error.exit_status, may_pass=error.may_pass)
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
        return (GaveUp if self.may_pass else kind)(self.message)


class Explanation(NamedTuple):
    """Why a step failed on a platform. A person and `Client` read the same text."""

    step: str
    cause: str
    may_pass: bool

    @property
    def advice(self) -> str:
        return _RESUME if self.may_pass else _MEND

    def text(self) -> str:
        return f"The step {self.step} failed.\n{self.cause}\nTo go on: {self.advice}"

    def brief(self, limit: int) -> str:
        """At most `limit` bytes, all of them storable."""
        cause = storable(self.cause)
        gap = b"\n...\n"
        half = (limit - len(self._replace(cause="").text().encode()) - len(gap)) // 2
        if len(content := cause.encode()) > 2 * half + len(gap):
            cause = (content[:half] + gap + content[-half:]).decode(errors="ignore")
        return self._replace(cause=cause).text()

    @classmethod
    def within(cls, text: str) -> Self | None:
        """Find the last one in a platform's message or in a log."""
        found = re.findall(r"The step ([^\n]+?) failed\.\n(.*?)\nTo go on: ([^\n]*)", text, re.S)
        if not found:
            return None
        step, cause, advice = found[-1]
        return cls(step, cause, advice.startswith(_RESUME))


def storable(text: str) -> str:
    """With escapes for the characters that Kubeflow's database refuses."""
    return re.sub(r"[^\t\n -\ud7ff\ue000-\uffff]", lambda found: ascii(found[0])[1:-1], text)


def _is_full(error: BaseException) -> bool:
    codes = errno.ENOSPC, errno.EDQUOT
    return getattr(error, "errno", None) in codes or "No space left on device" in str(error)
