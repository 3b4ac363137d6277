"""The small manifests that steps hand to each other as artifacts. Bulk data stays in storage."""

from typing import Literal

from pydantic import JsonValue

from tpuflow.components.plan.result import Plan
from tpuflow.core.dataset import Card
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, Record
from tpuflow.core.settings import Settings
from tpuflow.models.contracts import Measures

Status = Literal["ran", "reused", "skipped"]


def status(ran: bool) -> Status:
    return "ran" if ran else "reused"


class Origin(Record):
    """What `model.init_from` turned out to be."""

    format: Literal["hf", "tpuflow"]
    location: str  # a folder, or a name on the Hub with its commit
    model: str
    options: dict[str, JsonValue]
    content: str = ""  # the fingerprint of its weights
    task: str = ""  # that a Hugging Face model's head is for, with its classes
    classes: tuple[str, ...] = ()


class Run(Manifest):
    FORMAT = "run"

    run_id: str
    execution: str  # differs each time that the run is started
    pipeline: str
    settings: Settings
    data_snapshot: str = ""
    predict_snapshot: str = ""
    model: str = ""  # the URI of the stored model that predicts, where that is settled
    origin: Origin | None = None
    tokenizer: str = ""  # its fingerprint, where the task reads text
    code: str = ""  # the fingerprint of tpuflow and of its libraries
    own_code: dict[str, str] = {}  # those of the user's, by setting
    plan: Plan | None = None  # whose choices the settings then hold
    unplanned: Settings | None = None  # the settings before that

    @property
    def layout(self) -> Layout:
        return Layout(self.settings.storage)

    def uri(self, *path: str) -> str:
        return self.layout.run(self.run_id, *path)


class Outcome(Manifest):
    status: Status


class Prepared(Outcome):
    FORMAT = "prepared"

    dataset: str = ""  # URIs of dataset manifests
    to_predict: str = ""
    rows: dict[str, int]
    ignored_files: int
    inputs: str
    tokens: dict[str, int] = {}
    card: Card = Card()


class Exported(Outcome):
    FORMAT = "exported"

    uri: str
    step: int
    validation: dict[str, float] = {}


class Trained(Outcome):
    FORMAT = "trained"

    execution: str
    steps: int
    resumed_from_step: int
    weights_sha256: str = ""  # taken from the last checkpoint, once the chips are free
    model: Exported | None = None  # that another run has made, where this one trained nothing


class Evaluated(Outcome):
    FORMAT = "evaluated"

    measures: Measures


class Verdict(Outcome):
    FORMAT = "verdict"

    promoted: bool
    reason: str


class Predicted(Outcome):
    FORMAT = "predicted"

    uri: str
    model: str
    rows: int


class Trial(Record):
    number: int
    run_id: str
    settings: dict[str, JsonValue]
    validation: dict[str, float]
    model: str
    error: str


class Swept(Outcome):
    FORMAT = "swept"

    trials: tuple[Trial, ...]
    best: int
