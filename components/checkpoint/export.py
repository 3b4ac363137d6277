"""The checkpoint step: the best checkpoint becomes a self-contained model in the registry."""

from tpuflow.components.checkpoint.catalogue import best_checkpoint
from tpuflow.components.handoffs import Exported, Run, status
from tpuflow.components.registry import MODEL_FILE, ModelManifest, Registry
from tpuflow.core import progress, storage

OPTIMIZER_GROUPS = ("mean/", "variance/")


def export(run: Run) -> Exported:
    best = best_checkpoint(run)
    model = best.model(run)
    uri = Registry.of(run.settings).uri(f"{run.run_id}-{model.identity[:8]}")
    manifest = storage.join(uri, MODEL_FILE)
    if missing := not storage.exists(manifest):
        progress.emit("progress", "copying the weights")
        # As files, so that this needs no accelerator and no memory, however large the model.
        storage.copy_folder(
            model.arrays, storage.join(uri, "arrays"), lambda p: not p.startswith(OPTIMIZER_GROUPS)
        )
        ModelManifest(
            spec=model.spec, checksums=model.checksums, run_id=run.run_id, step=best.step
        ).write(manifest)
    return Exported(status=status(missing), uri=uri, step=best.step)
