"""The settings that say where a run goes, and how its workers get their chips."""

import contextlib
import re
import shlex
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tpuflow.core.manifests import Record


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {what}")
        return text

    return AfterValidator(check)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _words(value: Any) -> Any:
    """Accept a list as `gcloud` prints one."""
    return re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value


def _splittable(command: str) -> str:
    with contextlib.suppress(ValueError):
        if shlex.split(command):
            return command
    raise ValueError("should be a command such as ssh -i KEY")


_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_KUBERNETES = "a Kubernetes name (lower-case letters and digits with hyphens between)"
_LABEL = "up to 63 lower-case letters or digits or hyphens or underscores"
Name = Annotated[str, _matching(_NAME, _KUBERNETES)]
OptionalName = Annotated[str, _matching(f"({_NAME})?", _KUBERNETES)]
MountPath = Annotated[str, _matching(r"/[^:]+", "an absolute path")]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name")]
LabelKey = Annotated[str, _matching(r"[a-z][a-z0-9_-]{0,62}", f"{_LABEL} with a letter first")]
LabelValue = Annotated[str, _matching(r"[a-z0-9_-]{0,63}", _LABEL)]
GoogleName = Annotated[str, _matching(r"[a-z0-9.:-]*", "an id such as my-project or us-central1")]
# An address with a password passes here, to be refused by a check that does not repeat it.
_URL = r"(https?://)?([\w-]+(\.[\w-]+)*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[^\s?#]*)?|.*@.*|"
Address = Annotated[str, _matching(_URL, "an address such as https://example.com/pipeline")]
SshHost = Annotated[str, _matching(r"\w[\w.@:-]*", "a name or address such as me@10.0.0.2")]
Hours = Annotated[float, Field(gt=0, le=24 * 366)]


class LaunchSettings(Record):
    DEFAULT_PREPARE_TASKS: ClassVar[int] = 16

    capacity: Literal["on-demand", "spot", "flex-start"] = "on-demand"
    reservation: str = ""
    chips_per_host: Annotated[int, Field(ge=4, le=8, multiple_of=4)] | None = None
    wait_hours: Hours = 24
    max_hours: Hours = 168
    max_restarts: Annotated[int, Field(ge=0)] = 10
    heartbeat_minutes: Annotated[float, Field(gt=0)] = 10
    stall_minutes: Annotated[float, Field(gt=0, le=60 * 24 * 366)] = 20
    hosts: Annotated[tuple[SshHost, ...], BeforeValidator(_words)] = ()
    ssh: Annotated[str, AfterValidator(_splittable)] = "ssh"
    python: Annotated[str, Field(min_length=1)] = "python3"
    prepare_tasks: Annotated[int, Field(ge=1, le=256)] | None = None


class Toleration(Record):
    key: str = ""
    operator: Literal["Equal", "Exists", ""] = ""
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute", ""] = ""


class KubeflowSettings(Record):
    host: Address = ""
    namespace: OptionalName = ""
    experiment: str = ""
    timezone: str = "UTC"
    iap_client_id: str = ""
    ca_cert: str = ""
    service_account: OptionalName = ""
    queue: OptionalName = ""
    volumes: dict[Name, MountPath] = {}  # by claim
    secrets: dict[Name, Annotated[list[Variable], BeforeValidator(listed)]] = {}
    secret_files: dict[Name, MountPath] = {}
    image_pull_secrets: Annotated[list[Name], BeforeValidator(listed)] = []
    tolerations: Annotated[list[Toleration], BeforeValidator(listed)] = []
    node_selector: dict[str, str] = {}


class VertexSettings(Record):
    project: GoogleName = ""
    region: GoogleName = ""
    service_account: str = ""
    network: str = ""
    labels: Annotated[dict[LabelKey, LabelValue], Field(max_length=60)] = {}
    encryption_key: str = ""
    endpoint: Address = ""
    model_id: Annotated[
        str, _matching(r"([a-z_][a-z0-9_-]{0,62})?", f"{_LABEL} with a letter first")
    ] = ""
    serving_image: str = ""

    @property
    def has_registry(self) -> bool:
        """Whether promotions go to Google's own Model Registry."""
        return bool(self.model_id and not self.endpoint)
