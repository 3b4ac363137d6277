"""The settings that say who hears of a run."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tpuflow.config.platform_settings import Address, matching, words
from tpuflow.core.manifests import Record

Event = Literal["failure", "promotion", "drift", "success"]
SECRET_VERSION = r"projects/[\w.:-]+/secrets/[\w-]+(/versions/[\w-]+)?"
_Mailbox = Annotated[str, matching(r"[^@\s]+@[^@\s]+", "an e-mail address")]


class NotifySettings(Record):
    webhook: str = ""
    """Where its URL is kept: a variable's name, or `projects/P/secrets/S` in Secret Manager."""
    events: Annotated[tuple[Event, ...], BeforeValidator(words, str | list[Event])] = (
        "failure",
        "promotion",
        "drift",
    )
    """What the webhook is told of. There is also `success`."""
    email: Annotated[
        tuple[_Mailbox, ...], Field(max_length=3), BeforeValidator(words, str | list[str])
    ] = ()
    """Up to three addresses, to which Vertex writes when a run ends."""


class MlflowSettings(Record):
    uri: Address = ""
    """Of the tracking server."""
    experiment: str = ""
    """By default the `name`."""
