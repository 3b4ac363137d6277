"""The checkpoint step: the best checkpoint becomes a self-contained model in the registry."""

import datetime

from tpuflow.checkpoints import catalogue, chunks, model_reuse
from tpuflow.checkpoints.damage import DamagedArrays
from tpuflow.core import ownership, progress, storage
from tpuflow.core.errors import TpuflowError
from tpuflow.core.ownership import Owned
from tpuflow.data.drift.profiling import statistics_of
from tpuflow.data.drift.sampling import sample_of
from tpuflow.data.history import seen_in
from tpuflow.data.seen import Seen
from tpuflow.runs import bases, reuse
from tpuflow.runs.artifacts import Exported, Run, Trained, status
from tpuflow.runs.dataset import Dataset, dataset_uri
from tpuflow.runs.model_card import copy_card, write_card
from tpuflow.runs.registry import (
    BASE_FOLDER,
    LOOKUPS_FOLDER,
    MODEL_FILE,
    SEEN_FILE,
    TOKENIZER_FOLDER,
    Lineage,
    Model,
    ModelManifest,
)


def export(run: Run, trained: Trained) -> Exported:
    if trained.model:
        return trained.model
    run = run.with_defaults(trained.chosen)
    exported = export_best(run, trained.dataset)
    model_reuse.offer(run, trained, exported)
    return exported


def export_best(run: Run, dataset: str = "") -> Exported:
    while True:
        best = catalogue.best_checkpoint(run)
        model = best.model(run)
        uri = model.uri
        if storage.exists(storage.join(uri, MODEL_FILE)):
            return Exported(
                status=status(False), uri=uri, step=best.step, validation=best.validation or {}
            )
        try:
            manifest = manifest_of(run, best, dataset)
            tokenizer = run.layout.tokenizer(run.tokenizer)
            rows = reuse.find(Dataset, dataset_uri(run.layout, dataset)) if dataset else None
            write_model(model, tokenizer, uri, manifest, seen_in(run, manifest), rows)
        except DamagedArrays as error:
            Owned(ownership.MODEL, uri, is_proven=True).remove()  # its name is its weights' digest
            if best.base and (damage := catalogue.base_damage(run, best.base)):
                bases.discard(run.layout, best.base.name)
                raise TpuflowError(
                    f"{damage} Run again with this id, to store them anew."
                ) from None
            if not catalogue.damage_of(run, best):  # the copy went wrong, and not the checkpoint
                raise
            catalogue.set_aside(run, best.step, str(error).replace(f"{uri}/arrays", model.arrays))
        else:
            return Exported(
                status=status(True), uri=uri, step=best.step, validation=best.validation or {}
            )


def write_model(
    model: Model,
    tokenizer: str,
    uri: str,
    manifest: ModelManifest,
    seen: Seen,
    dataset: Dataset | None = None,
) -> None:
    """As files, so that this needs no accelerator and little memory, however large the model."""
    arrays = storage.join(uri, "arrays")
    progress.emit("progress", "copying the weights")
    if storage.children(model.arrays):
        storage.copy_folder(
            model.arrays, arrays, lambda p: "/" not in p or p.startswith("weights/")
        )
    chunks.verify(arrays, {"weights": model.checksums})
    if model.base:
        base = storage.join(uri, BASE_FOLDER)
        if storage.children(model.base_arrays):
            storage.copy_folder(model.base_arrays, base, copy=storage.link)
        chunks.verify(base, {"weights": model.base})
    if model.spec.preprocessing.row.tokenizer:
        storage.copy_folder(tokenizer, storage.join(uri, TOKENIZER_FOLDER))
    if model.spec.preprocessing.lookups:
        storage.copy_folder(model.lookups, storage.join(uri, LOOKUPS_FOLDER))
    record = seen.write(storage.join(uri, SEEN_FILE))
    manifest = manifest.model_copy(update={"spec": model.spec, "seen": record})
    copy_card(model.uri, uri)
    write_card(uri, manifest, dataset)  # where there was none to copy
    manifest.write(storage.join(uri, MODEL_FILE))


def manifest_of(run: Run, checkpoint: catalogue.Checkpoint, dataset: str = "") -> ModelManifest:
    sections = {"task", "task_options", "accelerator", "data", "model", "train"}
    rows = reuse.find(Dataset, dataset_uri(run.layout, dataset)) if dataset else None
    lineage = Lineage(
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        source=run.settings.data.all_sources,
        artifact=run.occasion.artifact,
        date=str(run.date or ""),
        span=rows.span if rows else "",
        data=run.data_snapshot,
        code=run.code,
        init_from=run.pretrained.location if run.pretrained else "",
        dataset=dataset,
        dtype=run.pretrained.dtype if run.pretrained else "",
        settings=run.settings.model_dump(mode="json", include=sections, exclude_defaults=True),
    )
    return ModelManifest(
        spec=checkpoint.spec,
        checksums=checkpoint.checksums["weights"],
        base=checkpoint.base.checksums if checkpoint.base else {},
        run_id=run.run_id,
        step=checkpoint.step,
        lineage=lineage,
        probe=checkpoint.probe,
        task_probe=checkpoint.task_probe,
        statistics=statistics_of(sample_of(run.layout, rows, "train")) if rows else {},
    )
