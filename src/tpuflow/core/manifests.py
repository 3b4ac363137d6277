"""Small versioned JSON records. A manifest is written last: what has none does not exist."""

import hashlib
import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from tpuflow.core import storage
from tpuflow.core.errors import InputError

_ANY = TypeAdapter[Any](Any)


class Record(BaseModel):
    """Frozen, typed data that refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class DamagedManifest(InputError):
    pass


class Manifest(Record):
    """A record that is stored, with the name and version of its format and a digest of itself."""

    FORMAT: ClassVar[str]
    FORMAT_VERSION: ClassVar[int] = 1

    def to_bytes(self) -> bytes:
        header = {"format": f"tpuflow.{self.FORMAT}", "format_version": self.FORMAT_VERSION}
        fields = header | self.model_dump(mode="json")
        return json.dumps(fields | {"seal": fingerprint(fields)}, indent=1).encode() + b"\n"

    def write(self, uri: str) -> None:
        storage.write(uri, self.to_bytes())

    @classmethod
    def read(cls, uri: str) -> Self:
        damaged = f"{uri} is not a whole tpuflow {cls.FORMAT} manifest. Restore or remove it."
        try:
            fields = json.loads(storage.read(uri))
            # 0.1.0 sealed only a few kinds.
            is_whole = "seal" not in fields or fields.pop("seal") == fingerprint(fields)
            kind, version = fields.pop("format"), fields.pop("format_version")
            if type(version) is not int or version < 1:
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise DamagedManifest(damaged) from None
        if kind != f"tpuflow.{cls.FORMAT}":
            needed = f"where a tpuflow.{cls.FORMAT} is needed"
            raise DamagedManifest(f"{uri} holds a {kind!s:.80}, {needed}.")
        check_version(uri, cls.FORMAT, version, cls.FORMAT_VERSION)  # which may seal otherwise
        if not is_whole:
            raise DamagedManifest(damaged)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            if all(found["type"] == "extra_forbidden" for found in error.errors()):
                key = ".".join(map(str, error.errors()[0]["loc"]))
                raise InputError(
                    f"{uri} has the field {key!r:.80}, of a newer tpuflow. Upgrade tpuflow."
                ) from None
            raise DamagedManifest(damaged) from None

    @classmethod
    def find(cls, uri: str) -> Self | None:
        try:
            return cls.read(uri)
        except FileNotFoundError:
            return None


def check_version(uri: str, kind: str, found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"{uri} has {kind} format {found}, and this tpuflow reads up to {known}. "
            "Upgrade tpuflow."
        )


def resolved(value: Any) -> Any:
    """Return values and records as JSON-like values, with their defaults, and 1.0 as 1."""
    text = json.dumps(_ANY.dump_python(value, mode="json"))
    return json.loads(text, parse_float=lambda n: int(x) if (x := float(n)).is_integer() else x)


def fingerprint(*parts: Any) -> str:
    """Return a 128-bit name for JSON-like values and records, the same on every machine.

    A record's defaults are left out, so that a field that a later version adds changes no name.
    """
    text = json.dumps(_ANY.dump_python(parts, mode="json", exclude_defaults=True), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
