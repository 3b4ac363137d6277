"""How long a model's steps took in finished runs, which later plans go by."""

from tpuflow.config.settings import Settings
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, Record, fingerprint
from tpuflow.models.spec import ModelSpec
from tpuflow.runs import reuse

KEPT = 5  # for each chip, so that a faster release or a slower bucket soon shows


class Timing(Record):
    """It holds no estimate, since a later release may estimate the same step otherwise."""

    run_id: str
    chip: str
    accelerator: str
    batch_size: int
    length: int
    mesh: tuple[int, int, int]  # data, fsdp and tensor
    remat: str
    accumulation: int
    step_seconds: float


class Timings(Manifest):
    FORMAT = "timings"

    runs: tuple[Timing, ...]  # oldest first


def timings_of(settings: Settings, spec: ModelSpec) -> tuple[Timing, ...]:
    found = reuse.find(Timings, _uri(settings, spec))
    return found.runs if found else ()


def add_timing(settings: Settings, spec: ModelSpec, timing: Timing) -> None:
    """Of two runs that end at the same moment, one may go unrecorded."""
    earlier = [it for it in timings_of(settings, spec) if it.run_id != timing.run_id]
    same = [it for it in (*earlier, timing) if it.chip == timing.chip]
    others = [it for it in earlier if it.chip != timing.chip]
    Timings(runs=(*others, *same[-KEPT:])).write(_uri(settings, spec))


def _uri(settings: Settings, spec: ModelSpec) -> str:
    row, train = spec.preprocessing.row, settings.train
    # Packed text of another length is the same model, whose estimate allows for that.
    shapes = {} if row.is_packed else {name: it.shape for name, it in row.inputs.items()}
    model = spec.name, spec.task, spec.options, shapes
    name = fingerprint(model, settings.compute_dtype, train.quantize, train.optimizer)
    return Layout(settings.storage).result("timings", f"{name}.json")
