"""The checkpoint step: the best checkpoint becomes a self-contained model in the registry."""

from concurrent.futures import ThreadPoolExecutor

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
        _copy_weights(model.arrays, storage.join(uri, "arrays"))
        ModelManifest(
            spec=model.spec, checksums=model.checksums, run_id=run.run_id, step=best.step
        ).write(manifest)
    return Exported(status=status(missing), uri=uri, step=best.step)


def _copy_weights(source: str, target: str) -> None:
    """Copy files, so that this needs no accelerator and no memory, however large the model."""
    paths = [f.path for f in storage.walk(source) if not f.path.startswith(OPTIMIZER_GROUPS)]
    meter = progress.Progress("copying weight files", len(paths))

    def copy(path: str) -> None:
        storage.copy(storage.join(source, path), storage.join(target, path))

    with ThreadPoolExecutor(4) as pool:
        for _ in pool.map(copy, paths):
            meter.advance()
