"""Writes a model of images or tables, with its preprocessing, as a TensorFlow SavedModel."""

import tempfile

from tpuflow.config.settings import Settings
from tpuflow.core import extras, progress, storage
from tpuflow.core.errors import InputError
from tpuflow.models.catalogue import plain_task
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.model_card import copy_card
from tpuflow.runs.registry import Model

TASKS = ("classify", "tag", "regress")
GRAPH_FILE = "saved_model.pb"
BIGQUERY_MB = 450
INSTEAD = "Use the format tpuflow, with `tpuflow serve` or the predict pipeline."


def write_saved_model(model: Model, settings: Settings, target: str) -> dict[str, str]:
    """Return the column that each input stands for."""
    _check(model.spec, settings)
    try:
        extras.imported("tensorflow", "tensorflow", "--format: savedmodel")
    except (AttributeError, ImportError) as error:  # as TensorFlow 2.22 raises with NumPy 2.6
        raise InputError(
            f"--format: TensorFlow fails to load ({error}). Install tpuflow's extra `tensorflow`, "
            "which brings a NumPy that suits it."
        ) from error
    from tpuflow.checkpoints.savedmodel.signature import save

    with tempfile.TemporaryDirectory(prefix="tpuflow-") as folder:
        inputs = save(model, settings, folder)
        if (megabytes := sum(file.size for file in storage.walk(folder)) / 1e6) > BIGQUERY_MB:
            progress.warn(
                f"It has {megabytes:,.0f} MB, and BigQuery ML takes {BIGQUERY_MB} at most"
            )
        copy_card(model.uri, target)
        # The graph comes last, so that half an export does not load.
        storage.copy_folder(folder, target, lambda path: path != GRAPH_FILE)
        storage.copy(storage.join(folder, GRAPH_FILE), storage.join(target, GRAPH_FILE))
    return inputs


def refusal(what: str, fix: str = INSTEAD) -> InputError:
    return InputError(f"--format: a SavedModel cannot hold {what}. {fix}")


def _check(spec: ModelSpec, settings: Settings) -> None:
    if spec.processor != "table":
        raise refusal(
            f"the processor {spec.processor} of the model {spec.name}, but only that of images "
            "and tables"
        )
    if plain_task(spec.task) not in TASKS:
        raise refusal(f"the task {spec.task}, but only {', '.join(TASKS)} and what extends them")
    if settings.predict.output == "score":
        raise refusal("predict.output: score, which is for text and recommenders", "Remove it.")
