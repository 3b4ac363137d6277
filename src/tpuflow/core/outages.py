"""Tells the errors that a lost host or a passing outage causes from those of a fault."""

import re

from tpuflow.core import user_code
from tpuflow.core.errors import InputError, TpuflowError, causes

# As the errors of XLA, gRPC and TensorStore give it.
_STATUS = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED): ")
_TAKEN = re.compile(r"already in use|Device or resource busy|libtpu multi-process lockfile", re.I)
_BUSY_BUCKET = re.compile(r"\b(429|50[0234])\b|SlowDown|Service Unavailable")
_DROPPED = {  # of aiohttp and botocore, which are no ConnectionError
    *("ServerDisconnectedError", "ClientOSError", "ClientPayloadError", "ClientConnectorError"),
    *("ConnectionClosedError", "EndpointConnectionError", "ReadTimeoutError"),
}
_COLLECTIVE = re.compile(r"Gloo|NCCL|ICI |SLICE_FAILURE|Connection ")


def is_loss(error: BaseException) -> bool:
    """Whether the same job, started again, may well succeed. Orbax wraps the telling error."""
    if isinstance(error, InputError) or any(map(_is_fault, causes(error))):
        return False
    return any(
        isinstance(cause, TimeoutError | ConnectionError)
        or (isinstance(cause, OSError) and _BUSY_BUCKET.search(cause.strerror or ""))
        or type(cause).__name__ in _DROPPED
        or (not isinstance(cause, TpuflowError) and _STATUS.search(str(cause)))
        or (type(cause).__name__ == "JaxRuntimeError" and _COLLECTIVE.search(str(cause)))
        for cause in causes(error)
    )


def _is_fault(error: BaseException) -> bool:
    """JAX's own errors seem to come from the user's code too, since it trims their tracebacks."""
    is_users = user_code.has_raised(error) and type(error).__name__ != "JaxRuntimeError"
    return is_users or bool(_TAKEN.search(str(error)) and "TPU" in str(error).upper())
