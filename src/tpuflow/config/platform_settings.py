"""The settings that say where a run goes, and how its workers get their chips."""

import contextlib
import re
import shlex
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tpuflow.core.manifests import Record


def matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {what}")
        return text

    return AfterValidator(check)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def words(value: Any) -> Any:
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
Name = Annotated[str, matching(_NAME, _KUBERNETES)]
OptionalName = Annotated[str, matching(f"({_NAME})?", _KUBERNETES)]
MountPath = Annotated[str, matching(r"/[^:]+", "an absolute path")]
Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name")]
LabelKey = Annotated[str, matching(r"[a-z][a-z0-9_-]{0,62}", f"{_LABEL} with a letter first")]
LabelValue = Annotated[str, matching(r"[a-z0-9_-]{0,63}", _LABEL)]
GoogleName = Annotated[str, matching(r"[a-z0-9.:-]*", "an id such as my-project or us-central1")]
# An address with a password passes here, to be refused by a check that does not repeat it.
_URL = r"(https?://)?([\w-]+(\.[\w-]+)*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[^\s?#]*)?|.*@.*|"
Address = Annotated[str, matching(_URL, "an address such as https://example.com/pipeline")]
SshHost = Annotated[str, matching(r"\w[\w.@:-]*", "a name or address such as me@10.0.0.2")]
Hours = Annotated[float, Field(gt=0, le=24 * 366)]


class LaunchSettings(Record):
    DEFAULT_PREPARE_TASKS: ClassVar[int] = 16

    capacity: Literal["on-demand", "spot", "flex-start"] = "on-demand"
    """How the chips are rented."""
    reservation: str = ""
    """A reservation to use."""
    chips_per_host: Annotated[int, Field(ge=4, le=8, multiple_of=4)] | None = None
    """4 takes `v5e-8` or `v6e-8` as two hosts. It must match the node pool."""
    wait_hours: Hours = 24
    """The longest wait for capacity, each time."""
    max_hours: Hours = 168
    """The longest that one job may run."""
    max_restarts: Annotated[int, Field(ge=0)] = 10
    """Restarts in a row with no new checkpoint or predictions."""
    heartbeat_minutes: Annotated[float, Field(gt=0)] = 10
    """How long workers go on without their step."""
    stall_minutes: Annotated[float, Field(gt=0, le=60 * 24 * 366)] = 20
    """How long workers may make no progress, before the job is restarted."""
    hosts: Annotated[tuple[SshHost, ...], BeforeValidator(words, str | list[str])] = ()
    """Names or addresses as `ssh` takes them, with no question asked. A platform ignores them."""
    ssh: Annotated[str, AfterValidator(_splittable)] = "ssh"
    """The command, with its options."""
    python: Annotated[str, Field(min_length=1)] = "python3"
    """The Python on those hosts. It must have the same version of tpuflow."""
    prepare_tasks: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many tasks prepare the data. By default, one for each new gigabyte, up to 16."""


class Toleration(Record):
    key: str = ""
    operator: Literal["Equal", "Exists", ""] = ""
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute", ""] = ""


class KubeflowSettings(Record):
    host: Address = ""
    """The API's address, which behind a gateway ends in `/pipeline`."""
    namespace: OptionalName = ""
    """Your profile's namespace on multi-user Kubeflow."""
    experiment: str = ""
    """By default the `name`. `runs list` shows its runs."""
    timezone: str = "UTC"
    """The cluster's zone for schedules."""
    iap_client_id: str = ""
    """The OAuth client of an Identity-Aware Proxy."""
    ca_cert: str = ""
    """A file with the API's certificate authority."""
    service_account: OptionalName = ""
    """For steps and workers. It needs [two roles](kubeflow.md#2-permissions)."""
    queue: OptionalName = ""
    """A Kueue queue. `deploy/kueue.yaml` makes a plain one, and one for `flex-start`."""
    volumes: dict[Name, MountPath] = {}
    """`{claim: /path}`, for steps and workers. A local path must lie on one."""
    secrets: dict[Name, Annotated[list[Variable], BeforeValidator(listed, str | list[str])]] = {}
    """`{secret: [KEY, ...]}`: each key becomes a variable, for steps and workers."""
    secret_files: dict[Name, MountPath] = {}
    """`{secret: /path}`: mounted for steps and workers."""
    image_pull_secrets: Annotated[list[Name], BeforeValidator(listed, str | list[str])] = []
    """Names of secrets."""
    tolerations: Annotated[
        list[Toleration], BeforeValidator(listed, Toleration | list[Toleration])
    ] = []
    """Added for workers."""
    node_selector: dict[str, str] = {}
    """Added for workers. An empty value removes one of GKE's labels."""


class VertexSettings(Record):
    project: GoogleName = ""
    """Needed."""
    region: GoogleName = ""
    """Needed."""
    service_account: str = ""
    """For the run and its child jobs."""
    network: str = ""
    """For the same, by its full resource name."""
    labels: Annotated[dict[LabelKey, LabelValue], Field(max_length=60)] = {}
    """For the same."""
    encryption_key: str = ""
    """For the same, by its full resource name."""
    endpoint: Address = ""
    """Another address for the API, such as a private one."""
    model_id: Annotated[
        str, matching(r"([a-z_][a-z0-9_-]{0,62})?", f"{_LABEL} with a letter first")
    ] = ""
    """Each champion becomes the default version of this model in the Model Registry."""
    serving_image: str = ""
    """A server of your own for that version, in place of `tpuflow serve` in `image`."""

    @property
    def has_registry(self) -> bool:
        """Whether promotions go to Google's own Model Registry."""
        return bool(self.model_id and not self.endpoint)
