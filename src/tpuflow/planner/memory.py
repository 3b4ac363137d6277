"""The analytic estimate of a training step's memory on one device."""

from tpuflow.config.settings import Settings
from tpuflow.models.layers import fused_loss
from tpuflow.models.runtime import OFFLOAD
from tpuflow.planner.workload import Choice, MeshShape, Workload

STATE = ("weights", "optimizer")  # the kinds that are known exactly
# Bytes for each trained weight. Not all gradients are in float32 at once.
GRADIENT_BYTES, SUM_BYTES = 3.3, 4
VECTOR_BYTES = 12  # for each value that is looked up: itself, its gradient and their sums


def value_bytes(settings: Settings) -> int:
    return 2 if settings.compute_dtype == "bfloat16" else 4


def memory_by_kind(
    workload: Workload, batch_size: int, size: int, choice: Choice
) -> dict[str, float]:
    """`size` is that of a value in the compute type."""
    cost_model, mesh, rows = workload.cost_model, choice.mesh, choice.rows(batch_size)
    trained, _, frozen_bytes, wide = workload.share(mesh)
    remat = policy(workload, choice.remat)
    converted = (trained + wide) * size if size < 4 else 0
    gathered = size * cost_model.gathered / mesh.tensor if mesh.fsdp > 1 else 0
    working = rows * size * cost_model.working[remat].on_one_of(mesh.tensor)
    gradients = trained * max(size, GRADIENT_BYTES)
    # A fused loss is over before the layers' backward pass, and their gradients, begin.
    working = max(working, fused_loss_bytes(workload, rows, size, mesh) - gathered - gradients)
    tables = workload.table_share(mesh)
    # Every device handles the whole batch's vectors, to find those of its own rows.
    working += VECTOR_BYTES * batch_size * cost_model.looked_up
    return {
        "weights": 4 * (trained + tables) + frozen_bytes,
        "optimizer": workload.optimizer_bytes * trained + 4 * tables,
        "gradients": gradients + trained * SUM_BYTES * (choice.accumulation > 1),
        "activations": rows * size * cost_model.kept[remat].on_one_of(mesh.tensor),
        "temporaries": converted
        + gathered
        + working
        + rows * choice.accumulation * workload.row_bytes,
    }


def fused_loss_bytes(workload: Workload, rows: int, size: int, mesh: MeshShape) -> float:
    """Return 0 where the loss is not fused."""
    if not (head := workload.cost_model.head):
        return 0
    tokens = int(rows * head.height)
    is_fused = fused_loss.has_room(head.width, tokens, mesh.tensor)
    return is_fused * fused_loss.held_bytes(head.width, head.depth, tokens, size)


def offloaded_bytes(workload: Workload, batch_size: int, size: int, choice: Choice) -> float:
    """What one device has in its host's memory at the end of a microbatch's forward pass."""
    values = workload.cost_model.offloaded.on_one_of(choice.mesh.tensor)
    return choice.rows(batch_size) * size * values if choice.remat == OFFLOAD else 0


def policy(workload: Workload, remat: str) -> str:
    """A model that names no activations keeps the least that it can under any policy but `none`."""
    return remat if remat in workload.cost_model.kept else list(workload.cost_model.kept)[-1]
