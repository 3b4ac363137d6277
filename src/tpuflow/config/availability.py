"""Which slices `accelerator: auto` may choose among, whatever the model."""

from tpuflow.config import hardware, targets
from tpuflow.config.chips import Chip
from tpuflow.config.settings import MeshSettings, Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError


def choosable(settings: Settings) -> tuple[Chip, ...]:
    """Plain `auto` takes GPUs into account only if there is an image for them."""
    chips = hardware.left_open(settings.accelerator if settings.is_open else "auto")
    return tuple(c for c in chips if c.platform == "tpu" or settings.gpu_image or len(chips) == 1)


def moved(settings: Settings, accelerator: str) -> Settings:
    """A mesh that was given for a named accelerator suits no other."""
    mesh = settings.train.mesh if settings.is_open else MeshSettings()
    train = settings.train.model_copy(update={"mesh": mesh})
    return settings.model_copy(update={"accelerator": accelerator, "train": train})


def obstacle(settings: Settings, target: str) -> str:
    """Say why the slice cannot be had, if it cannot."""
    try:
        _ = settings.mesh_shape
        check_hosts(settings)
        if target:
            targets.offering(target).check(settings)
    except InputError as error:
        return str(error)
    return targets.offering(target).doubt(settings) if target else ""


def check_any_offered(settings: Settings, target: str) -> None:
    if settings.launch.reservation and len(choosable(settings)) > 1:
        raise InputError(
            "accelerator: launch.reservation is for one kind of chip. Name it, as in v6e-auto."
        )
    names = [name for chip in choosable(settings) for name in hardware.sizes(chip)]
    if all(obstacle(moved(settings, name), target) for name in names):
        raise InputError(
            f"accelerator: {settings.accelerator} has no slice to choose. For {names[0]}: "
            f"{obstacle(moved(settings, names[0]), target)} Change that, or name a slice."
        )


def check_hosts(settings: Settings) -> None:
    if settings.hardware.hosts > 1 and not storage.orbax_can_use(settings.storage):
        raise InputError(
            f"storage: the {settings.hardware.hosts} hosts of {settings.accelerator} cannot write "
            f"checkpoints to {storage.scheme(settings.storage)}://. Use gs:// or a shared volume."
        )
