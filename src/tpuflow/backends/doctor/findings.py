"""What a check can find, and how checks are run: side by side, and for a limited time."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """Only `failed` stops a run."""

    state: Literal["ok", "failed", "warning", "not checked"]
    detail: str
    fix: str = ""

    @classmethod
    def of_refusal(cls, error: Exception) -> "Finding":
        """An error's message gives its cause, and then its fix."""
        cause, stop, fix = str(error).partition(". ")
        return cls("failed", cause + stop.strip(), fix)

    @property
    def text(self) -> str:
        return f"{self.detail} {self.fix}".strip()


Checks = Mapping[str, Callable[[], Finding]]


def examine(checks: Checks, seconds: float) -> dict[str, Finding]:
    late = Finding("not checked", f"There was no answer within {seconds:g} s.")
    findings = dict.fromkeys(checks, late)

    def run(name: str) -> None:
        try:
            findings[name] = checks[name]()
        except Exception as error:  # what keeps a check from being made must not stop a run
            findings[name] = Finding("not checked", " ".join(str(error).split())[:400])

    # Daemons, because a client that waits for a dead host cannot be stopped.
    threads = [threading.Thread(target=run, args=(name,), daemon=True) for name in checks]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(findings)
