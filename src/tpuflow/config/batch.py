"""Whether a batch divides over the mesh, and into its microbatches."""

from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError


def check_batch(settings: Settings) -> None:
    mesh = settings.mesh_shape
    batch, ways = settings.train.global_batch, mesh["data"] * mesh["fsdp"]
    if batch % ways:
        near = [size for size in (batch // ways * ways, -(-batch // ways) * ways) if size]
        raise InputError(
            f"train.batch_size: {batch} does not divide over {ways} devices of "
            f"{settings.accelerator}. Use {' or '.join(map(str, near))}."
        )
    if batch // ways % (microbatches := settings.train.accumulation or 1):
        raise InputError(
            f"train.accumulation: {microbatches} does not divide the {batch // ways} rows that "
            "each device has of a batch. Change it or train.batch_size, or use auto."
        )
