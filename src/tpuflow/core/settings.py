"""Every setting, with its type and default."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator

from tpuflow.core import hardware
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Record
from tpuflow.core.platform_settings import KubeflowSettings, LaunchSettings, VertexSettings
from tpuflow.core.yaml_text import typed

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
MAX_IMAGE_SIDE = 4096


def _whole(value: Any) -> Any:
    """Accept `1e5` as a count, as people write it."""
    return typed(value) if isinstance(value, str) and "e" in value.lower() else value


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, lt=1)]


class SplitSettings(Record):
    train: str = ""
    validation: str = ""
    test: str = ""


class DataSettings(Record):
    source: str = ""
    input: str = ""
    label: str = ""
    id: str = ""
    splits: SplitSettings = SplitSettings()
    validation_share: Share = 0.1
    test_share: Share = 0.1
    image_size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)] | None = None
    manual_dir: str = ""
    max_rejected_share: Annotated[float, Field(ge=0, le=1)] = 0.01


class ModelSettings(Record):
    name: str = ""
    size: str = ""
    options: Annotated[dict[str, JsonValue], BeforeValidator(typed)] = {}


class MeshSettings(Record):
    """An axis that is left out is worked out: `fsdp` takes the devices that remain."""

    data: Count | None = None
    fsdp: Count | None = None
    tensor: Count = 1


class TrainSettings(Record):
    steps: Count = 1000
    batch_size: Count = 128
    learning_rate: Annotated[float, Field(gt=0)] = 1e-3
    warmup_share: Share = 0.05
    weight_decay: Annotated[float, Field(ge=0)] = 0.05
    clip_norm: Annotated[float, Field(gt=0)] = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    log_every: Count = 10
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    mesh: MeshSettings = MeshSettings()

    @field_validator("mesh", mode="before")
    @classmethod
    def _auto_mesh(cls, value: Any) -> Any:
        return {} if value == "auto" else value


class CheckpointSettings(Record):
    every_steps: Count = 200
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


class Settings(Record):
    name: str
    storage: str = "tpuflow-storage"
    accelerator: str = "cpu-1"
    task: str = "classify"
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    promote: PromoteSettings = PromoteSettings()
    predict: PredictSettings = PredictSettings()
    launch: LaunchSettings = LaunchSettings()
    kubeflow: KubeflowSettings = KubeflowSettings()
    vertex: VertexSettings = VertexSettings()
    image: str = ""
    gpu_image: str = ""

    @property
    def hardware(self) -> hardware.Accelerator:
        return hardware.accelerator(self.accelerator, self.launch.chips_per_host)

    @property
    def worker_image(self) -> str:
        return self.gpu_image if self.hardware.platform == "gpu" else self.image

    def for_job(self, kind: str) -> Self:
        """Return the settings with the accelerator that one kind of job runs on."""
        own = {"evaluate": self.evaluate.accelerator, "predict": self.predict.accelerator}.get(kind)
        if not own:
            return self
        train = self.train.model_copy(update={"mesh": MeshSettings()})
        return self.model_copy(update={"accelerator": own, "train": train})

    def for_pipeline(self, pipeline: str) -> Self:
        """Return the settings as a pipeline reads them: in predict, `accelerator` alone decides."""
        if pipeline != "predict":
            return self
        return self.model_copy(
            update={
                "accelerator": self.predict.accelerator or self.accelerator,
                "train": self.train.model_copy(update={"mesh": MeshSettings()}),
                "predict": self.predict.model_copy(update={"accelerator": ""}),
            }
        )

    @property
    def inference_batch_size(self) -> int:
        return self.predict.batch_size or self.train.batch_size

    @property
    def compute_dtype(self) -> str:
        if self.train.precision != "auto":
            return self.train.precision
        return "float32" if self.hardware.platform == "cpu" else "bfloat16"

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The size of each mesh axis: data parallel across slices and FSDP within, unless set."""
        mesh, slice_ = self.train.mesh, self.hardware
        rest = max(1, slice_.devices // mesh.tensor)
        data = mesh.data or (max(1, rest // mesh.fsdp) if mesh.fsdp else slice_.slices)
        fsdp = mesh.fsdp or max(1, rest // data)
        if data * fsdp * mesh.tensor != slice_.devices:
            raise InputError(
                f"train.mesh: data {data} x fsdp {fsdp} x tensor {mesh.tensor} must multiply to "
                f"the {slice_.devices} devices of {slice_.name}. Change it, or use auto."
            )
        if data % slice_.slices:
            raise InputError(
                f"train.mesh: only the data axis crosses slices, so make it a multiple of "
                f"{slice_.slices}."
            )
        return {"data": data, "fsdp": fsdp, "tensor": mesh.tensor}
