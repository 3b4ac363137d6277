"""The small manifests that steps hand to each other as artifacts. Bulk data stays in storage."""

import datetime
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import ConfigDict, Field, JsonValue

from tpuflow.config.dates import Window
from tpuflow.config.pipeline_kinds import PipelineKind, kind_of
from tpuflow.config.settings import Settings
from tpuflow.core import ownership
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, Record, fingerprint
from tpuflow.core.ownership import Owned
from tpuflow.core.schema import Framing
from tpuflow.models.contracts import Measures
from tpuflow.runs.dataset import Card
from tpuflow.runs.diagnosis import Diagnosis, ShownAnswer
from tpuflow.runs.plan import Plan, PredictPlan
from tpuflow.runs.statistics import Shift

Status = Literal["ran", "reused", "skipped"]


def status(ran: bool) -> Status:
    return "ran" if ran else "reused"


class Adapter(Record):
    """One that PEFT has saved."""

    location: str  # as a pretrained model's
    content: str
    options: dict[str, JsonValue]  # those of the model that start with `lora_`
    has_tokenizer: bool = False


class Pretrained(Record):
    """What `model.init_from` turned out to be."""

    format: Literal["hf", "orbax", "tpuflow"]
    location: str  # a folder, or a name on the Hub with its commit
    model: str
    options: dict[str, JsonValue]
    content: str = ""  # the fingerprint of its weights
    task: str = ""  # that a Hugging Face model's head is for, with its classes
    classes: tuple[str, ...] = ()
    unusable_head: str = ""  # the name of one that it has, and tpuflow lacks
    unpooled: bool = False  # whether it has a way to make embeddings that tpuflow lacks
    length: int = 0  # at which its own libraries cut a text
    has_prompt: bool = False  # that sentence-transformers puts before each text
    generation: dict[str, JsonValue] = {}
    framing: Framing | None = None
    dtype: str = ""  # that its weights were published in
    adapter: Adapter | None = None

    @property
    def tokenizer(self) -> str:
        """Where it is. An adapter's comes first, for that may have another template."""
        if self.adapter and self.adapter.has_tokenizer:
            return self.adapter.location
        return f"{self.location}/tokenizer" if self.format == "tpuflow" else self.location

    @property
    def identity(self) -> str:
        return fingerprint(self.content, self.adapter.content) if self.adapter else self.content


class Occasion(Record):
    """How a run came to be started."""

    job_id: str = ""  # of the pipeline's run on its platform, which may hold several of ours
    platform: str = ""
    by: str = ""
    time: str = ""  # in ISO 8601
    experiment: tuple[str, ...] = ()  # the settings that its form changed, which bar promotion
    artifact: str = ""  # the URI of the Dataset that is its source


class Run(Manifest):
    FORMAT = "run"
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    run_id: str
    execution: str  # differs each time that the run is started
    pipeline: str
    settings: Settings
    date: datetime.date | None = None  # None in a run of 0.1.0
    is_dated: bool = False  # whether its data follows that
    window: Window | None = None  # of `data.time`
    occasion: Occasion = Occasion()
    data_snapshot: str = ""
    predict_snapshot: str = ""
    model: str = ""  # the URI of the stored model that predicts, where that is settled
    pretrained: Pretrained | None = Field(
        default=None, validation_alias="origin", serialization_alias="origin"
    )
    tokenizer: str = ""  # its fingerprint, where the task reads text
    longest: int = 0  # the tokens that rows may grow to, where data.length was left to the data
    had_rare_class: bool = False  # whether the champion was trained so, when the run began
    code: str = ""  # the fingerprint of tpuflow and of its libraries
    own_code: dict[str, str] = {}  # those of the user's, by setting
    plan: Plan | None = None  # whose choices the settings then hold
    unplanned: Settings | None = None  # the settings before that
    predict_plan: PredictPlan | None = None  # in the predict pipeline
    snapshots: str = ""  # the folder of its sources' listings
    edition: str = ""  # such as `@2000`, where a finished run has trained on, to predict anew
    is_rehearsal: bool = False  # which keeps all that it makes in its own folder

    @property
    def kind(self) -> PipelineKind:
        return kind_of(self.pipeline)

    @property
    def layout(self) -> Layout:
        return Layout(self.settings.storage, self.snapshots)

    @property
    def folder(self) -> Owned:
        return Owned(ownership.RUN, self.uri())

    @property
    def predictions(self) -> Owned:
        shared = self.layout.predictions(self.run_id)
        uri = self.uri("predictions") if self.is_rehearsal else shared
        return Owned(ownership.PREDICTIONS, uri + self.edition)

    def with_defaults(self, chosen: Mapping[str, int]) -> Self:
        """Fill in the settings that were left to the data."""
        sections = dict[str, Record]()
        for key, value in chosen.items():
            name, field = key.split(".")
            section = sections.get(name, getattr(self.settings, name))
            sections[name] = section.model_copy(update={field: getattr(section, field) or value})
        return self.model_copy(update={"settings": self.settings.model_copy(update=sections)})

    def model_uri(self, version: str) -> str:
        shared = self.layout.models(self.settings.name, version)
        return self.uri("models", version) if self.is_rehearsal else shared

    def result(self, kind: str, key: str) -> str:
        """Where to look for what has been worked out before, and to leave it for later runs."""
        shared = self.layout.result(kind, name := f"{key}.json")
        return self.uri("results", kind, name) if self.is_rehearsal else shared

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
    chosen: dict[str, int] = {}  # for `Run.with_defaults`
    defaults: dict[str, str] = {}  # all that has followed from the data, to show
    epochs: float = 0
    scores_start: bool = False  # whether the starting model is a baseline
    span: str = ""  # as its dataset has it
    drift: tuple[Shift, ...] = ()


class Contest(Record):
    """The test rows on which a new model meets the champion."""

    champion: str
    ours: str = ""  # URIs of dataset manifests, with those rows as each model reads them
    theirs: str = ""
    rows: int = 0
    seen_rows: int = 0  # that are left out, since the champion was trained on them
    other_columns: tuple[str, ...] = ()  # that the champion reads, and the new model does not
    is_known: bool = True  # whether there is a record of all that it was trained on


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
    chosen: dict[str, int] = {}
    dataset: str = ""  # its name
    span: str = ""


class Evaluated(Outcome):
    FORMAT = "evaluated"

    measures: Measures
    baseline: dict[str, float] = {}
    baseline_name: str = ""
    metric: str = ""  # that it is judged by
    diagnosis: Diagnosis = Diagnosis()
    first_answers: tuple[ShownAnswer, ...] = ()  # of the starting model


class Verdict(Outcome):
    FORMAT = "verdict"

    promoted: bool
    reason: str
    is_candidate: bool = False  # which has won, and waits for a person

    @property
    def outcome(self) -> str:
        return "promoted" if self.promoted else "candidate" if self.is_candidate else "rejected"


class Predicted(Outcome):
    FORMAT = "predicted"

    uri: str
    model: str
    rows: int
    drift: tuple[Shift, ...] = ()  # that the prepare step could not yet see


class Trial(Record):
    number: int
    run_id: str
    settings: dict[str, JsonValue]
    validation: dict[str, float]
    model: str
    error: str
    step: int = 0  # of its best checkpoint


class Swept(Outcome):
    FORMAT = "swept"

    trials: tuple[Trial, ...]
    best: int
