"""Every setting, with its type and default."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from tpuflow.core import hardware
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Record
from tpuflow.core.platform_settings import KubeflowSettings, LaunchSettings, VertexSettings, listed
from tpuflow.core.yaml_text import typed

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
MAX_IMAGE_SIDE = 4096
MAX_LENGTH = 2**20
MAX_TRIALS = 500
FINE_TUNING_RATE, LORA_RATE = 5e-5, 3e-4


def _whole(value: Any) -> Any:
    """Accept `1e5` as a count, as people write it."""
    return typed(value) if isinstance(value, str) and "e" in value.lower() else value


def _names(value: Any) -> Any:
    """Accept `a, b` as a list."""
    if not isinstance(value, str):
        return value
    return [name.strip() for name in value.split(",") if name.strip()]


def _shell_line(value: Any) -> Any:
    """Accept a list of words, which the shell then leaves as they are."""
    return shlex.join(map(str, value)) if isinstance(value, list) else value


def _known_encoding(name: str) -> str:
    try:
        "".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError("should be an encoding such as cp1251 or shift_jis") from None
    return name


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Quantize = Literal["none", "int8"]


class SplitSettings(Record):
    train: str = ""
    validation: str = ""
    test: str = ""


class DataSettings(Record):
    source: str = ""
    input: Names = ()
    ignore: Names = ()
    categories: Names = ()
    encoding: Annotated[str, AfterValidator(_known_encoding)] = ""
    text: str = ""
    label: str = ""
    id: str = ""
    user: str = ""
    item: str = ""
    splits: SplitSettings = SplitSettings()
    validation_share: Share = 0.1
    test_share: Share = 0.1
    image_size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)] | None = None
    tokenizer: str = ""
    length: Annotated[int, Field(ge=2, le=MAX_LENGTH)] | None = None
    target_length: Annotated[int, Field(ge=2, le=MAX_LENGTH)] | None = None
    manual_dir: str = ""
    max_rejected_share: Annotated[float, Field(ge=0, le=1)] = 0.01


class LoraSettings(Record):
    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    alpha: Positive | None = None


class ModelSettings(Record):
    name: str = ""
    size: str = ""
    options: Annotated[dict[str, JsonValue], BeforeValidator(typed)] = {}
    init_from: str = ""
    lora: LoraSettings = LoraSettings()


class MeshSettings(Record):
    """An axis that is left out is worked out: `fsdp` takes the devices that remain."""

    data: Count | None = None
    fsdp: Count | None = None
    tensor: Count | None = None

    @property
    def is_auto(self) -> bool:
        return not (self.data or self.fsdp or self.tensor)


class TrainSettings(Record):
    steps: Count = 1000
    batch_size: Count = 128
    learning_rate: Positive = 1e-3
    optimizer: str = "adamw"
    warmup_share: Share = 0.05
    weight_decay: Annotated[float, Field(ge=0)] = 0.05
    clip_norm: Positive = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    log_every: Count = 10
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Quantize = "none"
    mesh: MeshSettings = MeshSettings()
    remat: Literal["auto", "none", "projections", "qkv", "attention", "full"] = "auto"
    accumulation: Count | None = None
    augment: Literal["auto", "none", "standard", "flips"] = "auto"
    profile: str = ""

    @field_validator("mesh", mode="before")
    @classmethod
    def _auto_mesh(cls, value: Any) -> Any:
        return {} if value == "auto" else value

    @field_validator("accumulation", mode="before")
    @classmethod
    def _auto_accumulation(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @field_validator("profile", mode="before")
    @classmethod
    def _span(cls, value: Any) -> str:
        text = str(value).replace(" ", "")
        if text and not (re.fullmatch(r"[1-9]\d{0,9}(-\d{1,10})?", text) and _steps_in(text)):
            raise ValueError("should be a step or a span of steps such as 10-12")
        return text

    @property
    def rows_at_once(self) -> int:
        return max(1, self.batch_size // (self.accumulation or 1))

    @property
    def profiled_steps(self) -> range:
        return _steps_in(self.profile) if self.profile else range(0)


def _steps_in(span: str) -> range:
    first, _, last = span.partition("-")
    return range(int(first), int(last or first) + 1)


class CheckpointSettings(Record):
    every_steps: Count = 200
    every_minutes: Positive = 30
    keep: Count = 3


class EvaluateSettings(Record):
    accelerator: str = ""


class PromoteSettings(Record):
    metric: str = ""
    threshold: float | None = None


class PredictSettings(Record):
    source: str = ""
    split: str = ""
    model: str = "champion"
    batch_size: Count | None = None
    accelerator: str = ""
    output: Literal["auto", "embedding", "score"] = "auto"
    quantize: Quantize = "none"
    format: Literal["parquet", "jsonl"] = "parquet"
    columns: Names = ()
    incremental: bool = False
    shard_rows: Count | None = None
    top_k: Annotated[int, Field(ge=1, le=1000)] = 10
    max_new_tokens: Annotated[int, Field(ge=1, le=MAX_LENGTH)] = 128
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()


class SweepSettings(Record):
    space: dict[str, JsonValue] = {}
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    parallel: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 2


class Price(Record):
    """In US dollars for a chip and an hour."""

    on_demand: Positive | None = None
    spot: Positive | None = None
    flex_start: Positive | None = None


def _on_demand(value: Any) -> Any:
    return value if isinstance(value, dict | Price) else {"on_demand": value}


def _known_chip(name: str) -> str:
    if name not in hardware.CHIPS:
        raise ValueError(f"should be one of the chips {', '.join(hardware.CHIPS)}")
    return name


Prices = dict[
    Annotated[str, AfterValidator(_known_chip)], Annotated[Price, BeforeValidator(_on_demand)]
]


class Settings(Record):
    name: str
    storage: str = "tpuflow-storage"
    accelerator: str = "cpu-1"
    max_cost_usd: Positive | None = None
    deadline_hours: Positive | None = None
    prices: Prices = {}
    task: str = ""
    command: Annotated[str, BeforeValidator(_shell_line)] = ""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    promote: PromoteSettings = PromoteSettings()
    predict: PredictSettings = PredictSettings()
    sweep: SweepSettings = SweepSettings()
    launch: LaunchSettings = LaunchSettings()
    kubeflow: KubeflowSettings = KubeflowSettings()
    vertex: VertexSettings = VertexSettings()
    image: str = ""
    gpu_image: str = ""

    @model_validator(mode="after")
    def _gentle_on_trained_weights(self) -> Self:
        """The rate for a new model would wipe out what a trained one knows."""
        if self.model.init_from and "learning_rate" not in self.train.model_fields_set:
            rate = LORA_RATE if self.model.lora.rank else FINE_TUNING_RATE
            object.__setattr__(self, "train", self.train.model_copy(update={"learning_rate": rate}))
        return self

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
        own = {"evaluate": self.evaluate.accelerator, "predict": self.predict.accelerator}.get(kind)
        if not own:
            return self
        train = self.train.model_copy(update={"mesh": MeshSettings()})
        hosts = self.launch.hosts if own == self.accelerator else ()
        launch = self.launch.model_copy(update={"hosts": hosts})
        return self.model_copy(update={"accelerator": own, "train": train, "launch": launch})

    def for_pipeline(self, pipeline: str) -> Self:
        """Return the settings as a pipeline reads them: in predict, `accelerator` alone decides."""
        if pipeline != "predict":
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
        mesh, slice_ = self.train.mesh, self.hardware
        tensor = mesh.tensor or 1
        rest = max(1, slice_.devices // tensor)
        data = mesh.data or (max(1, rest // mesh.fsdp) if mesh.fsdp else slice_.slices)
        fsdp = mesh.fsdp or max(1, rest // data)
        if data * fsdp * tensor != slice_.devices:
            raise InputError(
                f"train.mesh: data {data} x fsdp {fsdp} x tensor {tensor} must multiply to "
                f"the {slice_.devices} devices of {slice_.name}. Change it, or use auto."
            )
        if data % slice_.slices:
            raise InputError(
                f"train.mesh: only the data axis crosses slices, so make it a multiple of "
                f"{slice_.slices}."
            )
        return {"data": data, "fsdp": fsdp, "tensor": tensor}
