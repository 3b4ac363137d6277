"""Every setting, with its type and default. `reference.py` reads the text under each."""

import json
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
)

from tpuflow.config import hardware, sources
from tpuflow.config.chips import CHIPS
from tpuflow.config.deploy_settings import DeploySettings
from tpuflow.config.lora import LoraSettings
from tpuflow.config.operations import MlflowSettings, NotifySettings
from tpuflow.config.pipeline_kinds import kind_of
from tpuflow.config.platform_settings import (
    KubeflowSettings,
    LaunchSettings,
    VertexSettings,
    listed,
)
from tpuflow.config.values import Count, Names, Positive, Share, Source, split_names
from tpuflow.config.yaml_text import typed
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Record

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
MAX_IMAGE_SIDE = 4096
MAX_LENGTH = 2**20
MAX_TRIALS = 500
USUAL_STEPS, USUAL_BATCH, USUAL_INTERVAL = 1000, 128, 200
AUGMENTATIONS = ("crop", "flip", "colour", "mixup")
_PRESETS = {"none": (), "standard": ("crop", "colour"), "flips": ("crop", "flip", "colour")}
NEW_MODEL_RATE, FINE_TUNING_RATE, LORA_RATE = 1e-3, 5e-5, 3e-4


def _spellings(value: Any) -> Any:
    """YAML takes a bare `null` in a list for no text at all."""
    names = split_names(value)
    return ["null" if it is None else it for it in names] if isinstance(names, list) else names


def _shell_line(value: Any) -> Any:
    """Accept a list of words, which the shell then leaves as they are."""
    return shlex.join(map(str, value)) if isinstance(value, list) else value


def _label_text(value: Any) -> Any:
    """A list is held as JSON, as one of sources is."""
    if not isinstance(value, list | tuple) or not all(isinstance(it, str) for it in value):
        return value
    return json.dumps(value, ensure_ascii=False) if value[1:] else "".join(value)


def _class_weights(value: Any) -> Any:
    if value in ("none", "balanced"):
        return value
    weights = {str(k): typed(v) for k, v in value.items()} if isinstance(value, dict) else {"": 0}
    if not all(type(it) in (int, float) and 0 < it < 1e9 for it in weights.values()):
        raise ValueError("should be balanced or weights above 0 as in {fraud: 10}")
    return weights or "none"


def _levels(value: Any) -> Any:
    return split_names(value) if isinstance(value, str | list | tuple) else [value]


def _augmentations(value: Any) -> Any:
    if not isinstance(value, str | list) or value in ("auto", *_PRESETS):
        return value
    names = {str(name).replace("color", "colour") for name in split_names(value)}
    if not names <= set(AUGMENTATIONS):
        raise ValueError(f"should be auto or none or a list of {' and '.join(AUGMENTATIONS)}")
    return ", ".join(name for name in AUGMENTATIONS if name in names) or "none"


def _known_encoding(name: str) -> str:
    try:
        "".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError("should be an encoding such as cp1251 or shift_jis") from None
    return name


Quantize = Literal["none", "int8"]


class SplitSettings(Record):
    train: str = ""
    """A TFDS split or slice, or the name of a folder or a file. By default, found by name."""
    validation: str = ""
    """The same, or [a file, folder or glob anywhere](data.md#held-out-files)."""
    test: str = ""
    """The same for test."""

    @property
    def elsewhere(self) -> dict[str, str]:
        """The places of those that are named by a path, and not by a name within the source."""
        held_out = {"validation": self.validation, "test": self.test}
        return {split: it for split, it in held_out.items() if "/" in it}


class MixtureEntry(Record):
    source: Annotated[Source, Field(min_length=1)]
    weight: Annotated[float, Field(gt=0, le=1e12)] = 1


class DataSettings(Record):
    source: Source = ""
    """Files, folders or globs, [by date](dates.md); `tfds:NAME`; `synthetic`; `module:Class`."""
    mixture: Annotated[tuple[MixtureEntry, ...], Field(max_length=256), BeforeValidator(typed)] = ()
    """In place of that, [a list](fine-tuning.md#mixtures) of `{source, weight}`."""
    input: Names = ()
    """The columns or TFDS features to learn from. By default, all that are fit."""
    ignore: Names = ()
    """Columns of a table to leave out."""
    categories: Names = ()
    """Columns of numbers to read as categories."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = ""
    """Of text that is not Unicode. Without it, Windows-1252 is recognised."""
    columns: Names = ()
    """The names of the columns, for a CSV file with no header."""
    sheet: str = ""
    """Of an Excel workbook that has several."""
    missing: (
        Annotated[tuple[str, ...], BeforeValidator(_spellings, str | list[str | None])] | None
    ) = None
    """How a missing value is spelled, if not empty. By default [the usual](data.md#tables)."""
    text: str = ""
    """The column or field with the text or the prompt."""
    label: Annotated[str, BeforeValidator(_label_text, str | list[str])] = ""
    """The column, field or TFDS feature to learn, or [several](tasks.md). Usual names are found."""
    id: str = ""
    """The one that names each row. By default, a row is named by its place."""
    group: str = ""
    """Rows with one value in this column, such as a patient's, share a split."""
    time: str = ""
    """A column or partition. The newest rows are then test, and the next validation."""
    window_days: Annotated[int, Field(ge=1, le=3660)] | None = None
    """How many days to train on, up to and including [the run's date](dates.md)."""
    drift: Literal["auto", "warn", "stop", "ignore"] = "auto"
    """What [shifted data](data-checks.md) does. `auto` stops the run only for a gross shift."""
    weight: str = ""
    """Each row's weight, in the loss and the metrics. A `sample_weight` is found."""
    user: str = ""
    """A recommender's column of users. The usual names are found."""
    item: str = ""
    """Its column of items."""
    splits: SplitSettings = SplitSettings()
    validation_share: Share = 0.1
    """Cut from train where the source has no such split."""
    test_share: Share = 0.1
    """The same for test."""
    image_size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)] | None = None
    """The side of the square that images are resized to. By default, from the images."""
    tokenizer: str = ""
    """`bytes`, `protein`, `hf:OWNER/NAME`, a file or a folder. By default the model's."""
    chat_template: str = ""
    """In place of the tokenizer's: a Jinja file, `chatml`, or that of `hf:OWNER/NAME`."""
    chat_template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(typed)] = {}
    """Its variables, for rows that do not set them, such as `{enable_thinking: false}`."""
    turns: Literal["all", "last"] = "all"
    """Which of the assistant's turns in a chat are learnt."""
    length: Annotated[int, Field(ge=2, le=MAX_LENGTH)] | None = None
    """Tokens in a row, or a molecule's atoms. By default, [from the data](models.md#defaults)."""
    target_length: Annotated[int, Field(ge=2, le=MAX_LENGTH)] | None = None
    """Tokens of T5's responses in a row. By default 128, or more if they need it."""
    manual_dir: str = ""
    """Files that TFDS would otherwise download."""
    max_rejected_share: Annotated[float, Field(ge=0, le=1)] = 0.01
    """More unreadable rows than this stop the run."""

    @property
    def all_sources(self) -> str:
        """`source`, or those of the mixture as one list."""
        places = (place for it in self.mixture for place in sources.entries(it.source))
        return sources.joined(places) or self.source

    @property
    def labels(self) -> tuple[str, ...]:
        if re.fullmatch(r'\["([^"\\]|\\.)*"(, "([^"\\]|\\.)*")+\]', self.label):
            return tuple(json.loads(self.label))
        return (self.label,) if self.label else ()


class TaskOptions(Record):
    class_weights: Annotated[
        Literal["none", "balanced"] | dict[str, float], BeforeValidator(_class_weights)
    ] = "none"
    """For `classify`, what a mistake on each class costs: `balanced`, or as in `{fraud: 10}`."""
    positive: str = ""
    """Of two classes, the one that the metrics are about. By default a rare one, else the last."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The probability from which that class, or a tag, is predicted. By default from validation."""
    separator: str = ""
    """For `tag`, what stands between tags. By default a comma, a semicolon or a bar."""
    loss: Literal["auto", "squared", "gamma", "poisson", "quantile"] = "auto"
    """For `regress`. `gamma` and `poisson` predict only positive numbers, and suit skewed ones."""
    quantiles: Annotated[
        tuple[Annotated[float, Field(gt=0, lt=1)], ...],
        Field(max_length=99),
        BeforeValidator(_levels, float | str | list[float]),
    ] = ()
    """Those that the loss `quantile` learns. By default 0.1, 0.5 and 0.9."""
    liked_above: float | None = None
    """For `recommend`, the label above which a user likes an item. By default, from the labels."""
    k: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The length of the lists that a recommender's metrics judge. By default 10."""


class ModelSettings(Record):
    name: str = ""
    """`mlp`, `cnn`, `resnet`, `vit`, `decoder`, `bert`, `t5`, `dlrm`, `gnn` or `module:Class`."""
    size: str = ""
    """A named shape, such as `llama3-8b`."""
    options: Annotated[dict[str, JsonValue], BeforeValidator(typed)] = {}
    """The model's own, such as `{width: 256}`."""
    init_from: str = ""
    """Trained weights: `hf:OWNER/NAME`, a folder (PEFT's and Orbax's too), or from the registry."""
    lora: LoraSettings = LoraSettings()


class MeshSettings(Record):
    """An axis that is left out is worked out: `fsdp` takes the devices that remain."""

    data: Count | None = None
    """Copies of the model. With no plan, one for each slice."""
    fsdp: Count | None = None
    """Ways that weights and the batch are split. With no plan, the devices that remain."""
    tensor: Count | None = None
    """Ways that each layer is split. With no plan, 1."""

    @property
    def is_auto(self) -> bool:
        return not (self.data or self.fsdp or self.tensor)

    def shape_on(self, slice_: hardware.Accelerator, key: str, rest: str) -> dict[str, int]:
        """The size of each axis. If neither is set, `rest` says which of the first two is large."""
        tensor = self.tensor or 1
        left, fsdp = max(1, slice_.devices // tensor), self.fsdp or (rest == "data")
        data = self.data or (max(1, left // fsdp) if fsdp else slice_.slices)
        fsdp = self.fsdp or max(1, left // data)
        if data * fsdp * tensor != slice_.devices:
            raise InputError(
                f"{key}: data {data} x fsdp {fsdp} x tensor {tensor} must multiply to "
                f"the {slice_.devices} devices of {slice_.name}. Change it, or use auto."
            )
        if data % slice_.slices:
            raise InputError(
                f"{key}: only the data axis crosses slices, so make it a multiple of "
                f"{slice_.slices}."
            )
        return {"data": data, "fsdp": fsdp, "tensor": tensor}


class PredictMesh(MeshSettings):
    """By default, [the smallest replicas with room for the KV cache](generation.md#meshes)."""

    data: Count | None = None
    """Copies of the model. To generate, the devices that remain."""
    fsdp: Count | None = None
    """Ways that weights are split. To generate 1, and else the devices that remain."""
    tensor: Count | None = None
    """Ways that each layer and the KV cache are split."""


def _auto_mesh(value: Any) -> Any:
    return {} if value == "auto" else value


def _schema_text(value: Any) -> Any:
    """As text, so that it keeps its nulls and the order of its properties."""
    return json.dumps(value, default=str) if isinstance(value, dict) else value


class TrainSettings(Record):
    steps: Count | None = None
    """Warm-up and decay follow it. By default, [from the data](models.md#defaults)."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """In place of that, how often the train rows are read."""
    patience: Count | None = None
    """Training [stops early](tasks.md#early-stopping) after so many validations with no gain."""
    batch_size: Count | None = None
    """Over all devices. It must divide over the `data` and `fsdp` axes. By default 128 at most."""
    learning_rate: Positive | None = None
    """The peak of the schedule. By default [by the model](models.md#defaults)."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """[How the rate falls](fine-tuning.md#length-schedule-and-optimizer) after the warm-up."""
    decay_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """For `wsd`, the share of the steps over which it falls. By default 0.2."""
    final_rate_share: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of the peak that it falls to. By default 0.01."""
    optimizer: str = "adamw"
    """Or one of Optax's, as in `optax:lion`, or your own as `module:function`."""
    optimizer_options: Annotated[dict[str, JsonValue], BeforeValidator(typed)] = {}
    """Its further arguments, such as `{b2: 0.999, eps: 1e-6}`."""
    warmup_share: Share = 0.05
    """The share of the steps over which the rate rises."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.05
    """Not applied to biases and scales."""
    clip_norm: Positive = 1.0
    """The limit on the gradient's global norm."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the first weights, dropout and the order of rows."""
    log_every: Count = 10
    """The first and last steps are always logged."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of computing. `auto` is bfloat16, and on CPUs float32. Trained weights are float32."""
    quantize: Quantize = "none"
    """Of the layers' matrix products, for `decoder`, `bert` and `t5`."""
    mesh: Annotated[MeshSettings, BeforeValidator(_auto_mesh, MeshSettings | Literal["auto"])] = (
        MeshSettings()
    )
    remat: Literal["auto", "none", "projections", "qkv", "attention", "full", "offload"] = "auto"
    """[What each layer keeps](language.md#memory) for the backward pass."""
    accumulation: Count | None = None
    """Parts to do each batch in. By default `auto`."""
    augment: Annotated[str, BeforeValidator(_augmentations, str | list[str])] = "auto"
    """[How images are varied](data.md#augmentation): `none`, or a list such as `[crop, flip]`."""
    profile: str = ""
    """Steps to profile, such as `10-12`."""

    @field_validator("accumulation", mode="before", json_schema_input_type=Count | Literal["auto"])
    @classmethod
    def _auto_accumulation(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @field_validator("profile", mode="before", json_schema_input_type=str | int)
    @classmethod
    def _span(cls, value: Any) -> str:
        text = str(value).replace(" ", "")
        if text and not (re.fullmatch(r"[1-9]\d{0,9}(-\d{1,10})?", text) and _steps_in(text)):
            raise ValueError("should be a step or a span of steps such as 10-12")
        return text

    @property
    def total_steps(self) -> int:
        """The usual number stands in until the data has been seen."""
        return self.steps or USUAL_STEPS

    def has_waited(self, validations: int) -> bool:
        """Whether so many with no gain end the training."""
        return 0 < (self.patience or 0) <= validations

    @property
    def global_batch(self) -> int:
        return self.batch_size or USUAL_BATCH

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or NEW_MODEL_RATE

    @property
    def rows_at_once(self) -> int:
        return max(1, self.global_batch // (self.accumulation or 1))

    @property
    def profiled_steps(self) -> range:
        return _steps_in(self.profile) if self.profile else range(0)


def augmentations_in(augment: str) -> tuple[str, ...]:
    return _PRESETS.get("standard" if augment == "auto" else augment, tuple(augment.split(", ")))


def _steps_in(span: str) -> range:
    first, _, last = span.partition("-")
    return range(int(first), int(last or first) + 1)


class CheckpointSettings(Record):
    every_steps: Count | None = None
    """These are also measured on validation, and so may be the best. By default 25 to 200."""
    every_minutes: Positive = 30
    """The longest time between two."""
    keep: Count = 3
    """The latest that are kept. The best is kept too."""

    @property
    def interval(self) -> int:
        return self.every_steps or USUAL_INTERVAL


class EvaluateSettings(Record):
    metrics: Annotated[Names, Field(max_length=32)] = ()
    """Of [generated answers](fine-tuning.md#evidence), as `exact_match` or `module:function`."""
    max_documents: Count = 2000
    """Of the test split, about so many at most are answered for those."""
    by: Annotated[Names, Field(max_length=8)] = ()
    """Columns by whose values [the metrics are also given](tasks.md#where-a-model-fails)."""
    accelerator: str = ""
    """A smaller one for that work, in a job of its own."""


class PromoteSettings(Record):
    metric: str = ""
    """By default [one that suits the data](tasks.md). It also picks the best checkpoint."""
    threshold: float | None = None
    """What the metric must reach on test. If none is named, that is the task's first."""
    mode: Literal["auto", "manual"] = "auto"
    """`manual` leaves a model that has won as a candidate, for a person to promote."""
    by: Annotated[str, Field(max_length=200)] = ""
    """Who is recorded as having promoted. By default, the user who started the run."""


class PredictSettings(Record):
    source: Source = ""
    """The data to predict, written as `data.source` is. By default the test split."""
    split: str = ""
    """A TFDS split, or a top folder of `predict.source`."""
    model: str = "champion"
    """Or a version in the registry, a model's folder or `hf:OWNER/NAME`."""
    batch_size: Count | None = None
    """Also for the test split. By default as in training, or more for tables and prompts."""
    accelerator: str = ""
    """A smaller one for that work, in a job of its own."""
    mesh: Annotated[PredictMesh, BeforeValidator(_auto_mesh, PredictMesh | Literal["auto"])] = (
        PredictMesh()
    )
    output: Literal["auto", "embedding", "score"] = "auto"
    """`embedding` gives vectors. `score` rates documents, or pairs of a user and an item."""
    quantize: Quantize = "none"
    """Of the layers' weights, for `decoder`, `bert` and `t5`."""
    format: Literal["parquet", "jsonl", "openai"] = "parquet"
    """Of the results. `openai` is that of [its batch API](generation.md#openais-batch-files)."""
    columns: Names = ()
    """Of the source, to pass through to the results."""
    incremental: bool = False
    """Whether to predict only the files that this model has not."""
    shard_rows: Count | None = None
    """Rows in each file of results, which is what a kill can cost a host."""
    top_k: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Items for each user, by default 10. For text, sample from so many tokens at most."""
    max_new_tokens: Annotated[int, Field(ge=1, le=MAX_LENGTH)] = 128
    """A prompt that leaves no room for them gets an `error`."""
    temperature: Annotated[float, Field(ge=0)] = 0
    """0 takes the likeliest token. A model's own defaults for sampling are not used."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample from the likeliest tokens that reach this share together."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """With the row's id, it decides the samples, whatever the batch or host."""
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed, str | list[str])
    ] = ()
    """Texts that end an answer."""
    samples: Annotated[int, Field(ge=1, le=1024)] = 1
    """Answers to each prompt."""
    logprobs: Annotated[int, Field(ge=0, le=64)] | None = None
    """Give each token's log-probability, and those of so many of the likeliest in its place."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """Above 1, tokens that have occurred are less likely. By default the model's own."""
    json_schema: Annotated[str, BeforeValidator(_schema_text, str | dict[str, Any])] = ""
    """[A schema](generation.md#json) that every answer keeps to, or its file."""

    @property
    def listed_items(self) -> int:
        return self.top_k or 10


class SweepSettings(Record):
    space: dict[str, JsonValue] = {}
    """For each setting, a list of values, or `{min, max, log}`."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    """By default the whole grid, or 10 draws where there is a range."""
    parallel: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 2
    """Trials at once. It is fixed when the pipeline is compiled."""


class Price(Record):
    """In US dollars for a chip and an hour."""

    on_demand: Positive | None = None
    spot: Positive | None = None
    flex_start: Positive | None = None


def _on_demand(value: Any) -> Any:
    return value if isinstance(value, dict | Price) else {"on_demand": value}


def _known_chip(name: str) -> str:
    if name not in CHIPS:
        raise ValueError(f"should be one of the chips {', '.join(CHIPS)}")
    return name


Prices = dict[
    Annotated[str, AfterValidator(_known_chip)],
    Annotated[Price, BeforeValidator(_on_demand, Price | Positive)],
]


class Settings(Record):
    name: str
    """Names the model in the registry. Letters, digits, `.`, `-` and `_`."""
    storage: str = "tpuflow-storage"
    """A folder, `gs://` or `s3://`, for data, checkpoints, models and predictions."""
    accelerator: str = "cpu-1"
    """Such as `v5e-16`, `cpu-8` or `auto`. By default `run` takes the machine's TPU, if any."""
    max_cost_usd: Positive | None = None
    """A run whose [cautious cost](plan.md#limits) is higher does not start."""
    deadline_hours: Positive | None = None
    """What `accelerator: auto` must [cautiously](plan.md#limits) meet. A named one only warns."""
    prices: Prices = {}
    """Dollars for a chip and an hour, as in `{v5e: 0.9, v6e: {on_demand: 2, spot: 0.5}}`."""
    timezone: str = "UTC"
    """Of [the run's date](dates.md), and of schedules."""
    task: str = ""
    """One of the model's tasks, or your own as `module:Class`. By default the model's first."""
    task_options: TaskOptions = TaskOptions()
    """See [tasks](tasks.md)."""
    command: Annotated[str, BeforeValidator(_shell_line, str | list[str | float])] = ""
    """What the command pipeline runs on each host: a line for sh, or a list of words."""
    data: DataSettings = DataSettings()
    """What to learn from. See [data](data.md), and for text [language models](language.md#text)."""
    model: ModelSettings = ModelSettings()
    """See [model families](families.md)."""
    train: TrainSettings = TrainSettings()
    """[The plan](plan.md#what-it-chooses) chooses what is `auto`."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """See [checkpoints](checkpoints.md)."""
    evaluate: EvaluateSettings = EvaluateSettings()
    """Scoring on the test split."""
    promote: PromoteSettings = PromoteSettings()
    """See [promotion](models.md#promotion)."""
    deploy: DeploySettings = DeploySettings()
    """See [deploying](deploying.md)."""
    predict: PredictSettings = PredictSettings()
    """See [predictions](predictions.md)."""
    sweep: SweepSettings = SweepSettings()
    """See [sweeps](models.md#sweeps)."""
    notify: NotifySettings = NotifySettings()
    """See [notifications](operations.md#notifications). They are fixed when compiling."""
    mlflow: MlflowSettings = MlflowSettings()
    """See [tracking](operations.md#tracking-in-mlflow)."""
    launch: LaunchSettings = LaunchSettings()
    """How workers get their chips, [on a platform](platforms.md) or [through SSH](tpu-vms.md)."""
    kubeflow: KubeflowSettings = KubeflowSettings()
    """See [Kubeflow](kubeflow.md)."""
    vertex: VertexSettings = VertexSettings()
    """See [Vertex AI](vertex.md)."""
    image: str = ""
    """The container image of steps and TPU workers."""
    gpu_image: str = ""
    """That of GPU workers."""

    def with_derived_defaults(self, usual: float = NEW_MODEL_RATE) -> Self:
        """The rate for a new model would wipe out what a trained one knows."""
        gentle = LORA_RATE if self.model.lora.is_on else FINE_TUNING_RATE
        rate = self.train.learning_rate or (gentle if self.model.init_from else usual)
        train = self.train.model_copy(update={"learning_rate": rate})
        return self.model_copy(update={"train": train})

    @property
    def hardware(self) -> hardware.Accelerator:
        return hardware.accelerator(self.accelerator, self.launch.chips_per_host)

    @property
    def is_open(self) -> bool:
        """Whether the plan step has yet to choose the accelerator."""
        return bool(hardware.left_open(self.accelerator))

    @property
    def on_cpu(self) -> bool:
        return not self.is_open and self.hardware.platform == "cpu"

    @property
    def worker_image(self) -> str:
        return self.gpu_image if self.hardware.platform == "gpu" else self.image

    def for_job(self, kind: str) -> Self:
        """Return the settings with the accelerator that one kind of job runs on."""
        accelerator = {
            "evaluate": self.evaluate.accelerator,
            "predict": self.predict.accelerator,
        }.get(kind)
        if not accelerator:
            return self
        train = self.train.model_copy(update={"mesh": MeshSettings()})
        hosts = self.launch.hosts if accelerator == self.accelerator else ()
        launch = self.launch.model_copy(update={"hosts": hosts})
        return self.model_copy(
            update={"accelerator": accelerator, "train": train, "launch": launch}
        )

    def for_pipeline(self, pipeline: str) -> Self:
        """Return the settings as a pipeline reads them: in predict, `accelerator` alone decides."""
        if kind_of(pipeline).jobs[0] != "predict":
            return self
        return self.model_copy(
            update={
                "accelerator": self.predict.accelerator or self.accelerator,
                "train": self.train.model_copy(update={"mesh": MeshSettings()}),
                "launch": self.for_job("predict").launch,
                "predict": self.predict.model_copy(update={"accelerator": ""}),
            }
        )

    @property
    def inference_batch_size(self) -> int:
        return self.predict.batch_size or self.train.rows_at_once

    @property
    def compute_dtype(self) -> str:
        if self.train.precision != "auto":
            return self.train.precision
        return "float32" if self.on_cpu else "bfloat16"

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The size of each mesh axis: data parallel across slices and FSDP within, unless set."""
        return self.train.mesh.shape_on(self.hardware, "train.mesh", "fsdp")
