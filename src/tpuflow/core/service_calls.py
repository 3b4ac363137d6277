"""Calls to a server: bounded retries, clear messages, and creating a thing only once."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import urllib3.exceptions as transport

from tpuflow.core import progress
from tpuflow.core.errors import TpuflowError, causes

Result = TypeVar("Result")
DELAYS = (1, 2, 4, 8)
TIMEOUT_SECONDS = 60
# For the generated clients of KFP and Kubernetes, which then give the reply as it came.
UNPARSED = {"_preload_content": False, "_request_timeout": TIMEOUT_SECONDS}
# Beside HTTP statuses: the request never left, or it left and no reply came.
UNREACHABLE, NO_REPLY, BAD_CERTIFICATE = -1, -2, -3
_NOT_DONE = (UNREACHABLE, 429, 503)
_MAYBE_DONE = (NO_REPLY, 500, 502, 504)


class ServiceError(TpuflowError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status, self.may_pass = status, status in _NOT_DONE + _MAYBE_DONE


@dataclass(frozen=True)
class Service:
    name: str
    reply_of: Callable[
        [Exception], tuple[int, str] | None
    ]  # the status and text in a client's error
    fixes: Mapping[int, str]

    def call(self, action: Callable[[], Result]) -> Result:
        """Do something that is safe to repeat."""
        for delay in DELAYS:
            try:
                return self.once(action)
            except ServiceError as error:
                if not error.may_pass:
                    raise
                self._pause(error, delay)
        return self.once(action)

    def find(self, action: Callable[[], Result]) -> Result | None:
        try:
            return self.call(action)
        except ServiceError as error:
            if error.status != 404:
                raise
            return None

    def create(self, send: Callable[[], Result], look: Callable[[], Result | None]) -> Result:
        """Send a request that must not take effect twice. `look` finds what it would have made."""
        unsure: ServiceError | None = None
        for delay in DELAYS:
            try:
                if not unsure:
                    return self.once(send)
            except ServiceError as error:
                if not error.may_pass and error.status != 409:
                    raise
                # The server may still be at work on this one, so it is never sent again.
                unsure = error if error.status not in _NOT_DONE else None
                last = error
            self._pause(last, delay)
            if found := look():
                return found
        if unsure and unsure.status != 409:
            raise ServiceError(
                f"{unsure} The request may yet take effect, so look before you repeat it.",
                unsure.status,
            )
        raise last

    def once(self, action: Callable[[], Result]) -> Result:
        try:
            return action()
        except TpuflowError:
            raise
        except Exception as error:
            if not (reply := _transport_fault(error) or self.reply_of(error)):
                raise
        status, text = reply
        what = {
            UNREACHABLE: "cannot be reached",
            NO_REPLY: "gave no reply",
            BAD_CERTIFICATE: "has a certificate that is not trusted",
        }.get(status, f"answered {status}")
        text = " ".join(text.split())[:600].rstrip(".")
        message = f"{self.name} {what}{f': {text}' if text else ''}. {self.fixes.get(status, '')}"
        raise ServiceError(message.strip(), status)

    def _pause(self, error: ServiceError, delay: float) -> None:
        if delay == DELAYS[0]:
            progress.note(f"Trying again: {str(error).partition(': ')[0]}")
        time.sleep(delay * random.uniform(0.75, 1.25))


def _transport_fault(error: BaseException) -> tuple[int, str] | None:
    chain = list(causes(error))
    for kinds, status in (
        ((transport.SSLError,), BAD_CERTIFICATE),
        ((transport.NewConnectionError, transport.ConnectTimeoutError), UNREACHABLE),
        ((transport.ProxyError,), UNREACHABLE),
        ((transport.ProtocolError, transport.TimeoutError), NO_REPLY),
    ):
        if any(isinstance(cause, kinds) for cause in chain):
            root = chain[-1]
            return status, getattr(root, "strerror", None) or str(root)
    return None
