"""Tells the errors that a lost host or a passing outage causes from those of a fault."""

import re

from tpuflow.core.errors import InputError, TpuflowError, causes

_STATUS = re.compile(r"UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED")
_BUSY_BUCKET = re.compile(r"\b(429|50[0234])\b|SlowDown|Service Unavailable")
_DROPPED = {  # of aiohttp and botocore, which are no ConnectionError
    *("ServerDisconnectedError", "ClientOSError", "ClientPayloadError", "ClientConnectorError"),
    *("ConnectionClosedError", "EndpointConnectionError", "ReadTimeoutError"),
}
_COLLECTIVE = re.compile(r"Gloo|NCCL|ICI |SLICE_FAILURE|Connection ")


def is_loss(error: BaseException) -> bool:
    """Whether the same job, started again, may well succeed. Orbax wraps the telling error."""
    return not isinstance(error, InputError) and any(
        isinstance(cause, TimeoutError | ConnectionError)
        or (isinstance(cause, OSError) and _BUSY_BUCKET.search(cause.strerror or ""))
        or type(cause).__name__ in _DROPPED
        or (not isinstance(cause, TpuflowError) and _STATUS.search(str(cause)))
        or (type(cause).__name__ == "JaxRuntimeError" and _COLLECTIVE.search(str(cause)))
        for cause in causes(error)
    )
