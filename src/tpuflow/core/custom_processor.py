"""Finds a user's processor, and tells whether it is still the one that a model was trained with."""

from typing import Any

from tpuflow.core import user_code
from tpuflow.core.class_source import class_fingerprint
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema

KEY = "processor"


def opened(reference: str) -> Any:
    kind = _class_of(reference)
    with user_code.blamed(KEY, f"building {reference}"):
        return kind()


def code_of(reference: str) -> str:
    return class_fingerprint(_class_of(reference))


def checked(row: Schema) -> Any:
    if code_of(row.processor) != row.processor_code:
        raise InputError(
            f"{KEY}: the code of {row.processor} has changed since the model was trained, so it "
            "might give other inputs. Restore that code, and give the changed class another name."
        )
    return opened(row.processor)


def _class_of(reference: str) -> type:
    kind = user_code.find(reference, KEY)
    if not isinstance(kind, type) or not hasattr(kind, "encode"):
        raise InputError(f"{KEY}: {reference} should be a class with a method encode(self, row).")
    return kind
