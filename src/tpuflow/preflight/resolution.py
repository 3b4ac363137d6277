"""The resolve step: checked settings, and a fingerprint of each source as it is now."""

import dataclasses
import datetime
import os
import secrets
import tempfile

from tpuflow.config import locations
from tpuflow.config.pipeline_kinds import PipelineKind, kind_of
from tpuflow.config.run_form import as_document
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.config.targets import IMAGE_VARIABLE, REHEARSE_VARIABLE, current_target
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest
from tpuflow.data.sources import source_for
from tpuflow.data.sources.contract import Request
from tpuflow.models import answer_metrics
from tpuflow.models.catalogue import plain_task
from tpuflow.preflight import checks, deployment, generation, inheritance, run_ids
from tpuflow.preflight.dating import dated
from tpuflow.runs import claims, notices, sweep_space, tracking
from tpuflow.runs.artifacts import Occasion, Run
from tpuflow.runs.fingerprints import code_fingerprint, custom_fingerprints
from tpuflow.runs.frozen_models import frozen_fingerprints
from tpuflow.runs.lock import hold_run_lock
from tpuflow.runs.registry import ModelManifest, Registry
from tpuflow.runs.warnings import keep_warnings


class StoredSettings(Settings, Manifest):
    FORMAT = "settings"


def resolve(
    settings: Settings,
    pipeline: str,
    run_id: str,
    date: str = "",
    occasion: Occasion | None = None,
) -> Run:
    settings, kind = settings.for_pipeline(pipeline), kind_of(pipeline)
    checks.check_settings(settings, pipeline)
    checks.check_name("run id", run_id)
    settings = sweep_space.with_a_model(settings) if kind.has_trials else settings
    if target := current_target():
        settings = settings.model_copy(
            update={"image": settings.image or os.environ[IMAGE_VARIABLE]}
        )
        checks.check_for_target(settings, pipeline, target)
        progress.note(f"The run id is {run_id}. Start a run with that id to resume this one.")
    checks.check_sources(settings, pipeline)
    run = Run(
        run_id=run_id,
        execution=secrets.token_hex(8),
        pipeline=pipeline,
        settings=settings,
        occasion=occasion or Occasion(),
        is_rehearsal=REHEARSE_VARIABLE in os.environ,
    )
    checks.check_writable(settings)
    moment = datetime.datetime.fromisoformat(run.occasion.time) if run.occasion.time else None
    run = dated(run, run_ids.check_id(run), date, moment)
    if run.settings != settings:
        checks.check_sources(settings := run.settings, pipeline)
    if run.is_dated or date:
        progress.note(f"The run's date is {run.date}")
    if kind.runs_command:
        return _recorded(run)
    given = {
        "train.learning_rate": settings.train.learning_rate,
        "data.length": settings.data.length,
    }
    model = _settled_model(settings, kind)
    if not kind.trains:
        settings, pretrained, tokenizer, longest = inheritance.for_predicting(settings, model)
    else:
        begun = _begun(settings, run_id)
        settings, pretrained, tokenizer, longest = inheritance.for_training(settings, begun)
        checks.check_promotion(settings, settings.task)
        deployment.check_trained(settings, pretrained)
        for metric in answer_metrics.asked(settings).values():
            answer_metrics.measure_of(metric)  # which refuses a function that cannot be called
    checks.check_prediction(settings)
    if kind.predicts:
        settings = generation.settled(settings, tokenizer, bool(settings.predict.source))
    checks.check_quantize(settings, kind.trains)
    sources = checks.sources_read(settings, pipeline)
    if not kind.trains and "predict.source" not in sources:
        progress.note("There is no predict.source, so the test split of data.source is predicted")
    if kind.has_trials:  # whose trials each derive their own default
        settings = settings_from(settings.model_dump(), given.items())

    # Here at first, so that a run that is refused leaves nothing in storage.
    with tempfile.TemporaryDirectory() as listings:

        def snapshot(request: Request) -> str:
            window, layout = (
                None if request.predicting else run.window,
                Layout(settings.storage, listings),
            )
            request = dataclasses.replace(request, layout=layout, date=run.date, window=window)
            return source_for(request).snapshot(request) if request.key in sources else ""

        found = {
            "settings": settings,
            "model": model,
            "pretrained": pretrained,
            "tokenizer": tokenizer,
            "longest": longest,
            "had_rare_class": kind.trains and _had_rare_class(settings, begun),
            "data_snapshot": snapshot(Request.to_train(settings, tokenizer)),
            "predict_snapshot": snapshot(Request.to_predict(settings, tokenizer)),
            "snapshots": run.uri("snapshots", run.execution),
            "code": code_fingerprint(),
            "own_code": custom_fingerprints(settings, kind.trains)
            | (frozen_fingerprints(settings) if kind.trains else {}),
        }
        run = _recorded(run.model_copy(update=found))
        storage.copy_folder(listings, run.snapshots)
    if target:
        progress.note(
            f"The settings, where they are not the defaults:\n{as_document(run.settings)}"
        )
    keep_warnings(run)
    return run


def resolve_trial(sweep: Run, settings: Settings, run_id: str) -> Run:
    """A trial is a run of its own, on the data as the sweep has found it."""
    checks.check_settings(settings, "train")
    if target := current_target():
        checks.check_for_target(settings, "sweep", target)
    begun = _begun(settings, run_id)
    settings, pretrained, tokenizer, longest = inheritance.for_training(settings, begun)
    deployment.check_trained(settings, pretrained)
    if tokenizer != sweep.tokenizer:
        raise InputError(
            "Its tokenizer is not that of the other trials, so their losses differ in kind."
        )
    if Request.to_train(settings).processor != Request.to_train(sweep.settings).processor:
        raise InputError(
            "It reads the data in another way than the other trials, with other splits."
        )
    changes = {
        "run_id": run_id,
        "pipeline": "trial",
        "settings": settings,
        "pretrained": pretrained,
    }
    changes |= {
        "own_code": custom_fingerprints(settings) | frozen_fingerprints(settings),
        "longest": longest,
    }
    return _recorded(sweep.model_copy(update=changes))


def _recorded(run: Run) -> Run:
    run_ids.going_on(run)  # before the lock too, which would leave its trace
    claims.outwait_cleaning(run.layout)
    with hold_run_lock(run):
        run = run_ids.going_on(run)
        claims.begin(run)
        run.write(run.uri("run.json"))
        StoredSettings(**dict(run.settings)).write(run.uri("settings.json"))
    if not run.kind.is_trial:
        progress.tell_runner("recorded", run=run.model_dump_json())
        notices.post(run, "start")
    tracking.begin(run)
    return run


def _begun(settings: Settings, run_id: str) -> Run | None:
    layout = Layout(settings.storage)
    has_saved = storage.children(layout.run(run_id, "checkpoints"))
    begun = Run.find(layout.run(run_id, "run.json")) if has_saved else None
    if (
        begun
        and begun.pretrained
        and begun.pretrained.location.startswith(old := begun.layout.models(""))
    ):
        moved = {"location": layout.models("") + begun.pretrained.location.removeprefix(old)}
        return begun.model_copy(update={"pretrained": begun.pretrained.model_copy(update=moved)})
    return begun


def _had_rare_class(settings: Settings, begun: Run | None) -> bool:
    if begun:
        return begun.had_rare_class
    registry = Registry.of(settings)
    if plain_task(settings.task) != "classify" or not (champion := registry.champion()):
        return False
    spec = ModelManifest.of(registry.uri(champion.version)).spec
    return spec.task == settings.task and bool(spec.preprocessing.metric)


def _settled_model(settings: Settings, kind: PipelineKind) -> str:
    """In a train run, which model is the champion is known only after promotion."""
    predict = settings.predict
    is_open = not predict.source or predict.model == "champion"
    if not kind.predicts or (kind.trains and is_open):
        return ""
    uri = locate_model(settings, predict.model, "predict.model")
    inheritance.adopt_tokenizer(settings, uri)  # which refuses what is no model, too
    return uri


def is_published(named: str) -> bool:
    is_hub = named.startswith(locations.HUB)
    files = (storage.join(named, name) for name in ("config.json", "adapter_config.json"))
    return is_hub or (locations.looks_like_path(named) and any(map(storage.is_file, files)))


def locate_model(settings: Settings, named: str, key: str) -> str:
    if is_published(named):
        from tpuflow.preflight.adoption import adopt  # which imports JAX

        return adopt(settings, named, key)
    return Registry.of(settings).locate(named, key)
