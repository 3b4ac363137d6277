"""Finds the model that a run would train, from the settings and as little data as will do."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tpuflow.checkpoints.pretrained.finding import KEY
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.config import locations, sources
from tpuflow.config.settings import USUAL_STEPS, Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core import progress, storage
from tpuflow.core.layout import Layout
from tpuflow.core.schema import Preprocessing, Schema
from tpuflow.data.blocks import Blocks
from tpuflow.data.prediction_rows import row_to_predict
from tpuflow.data.preparing import DatasetOrder, first_parts, sampled, sketch
from tpuflow.data.showing import Shown, first_rows
from tpuflow.data.sources import source_for
from tpuflow.data.sources.contract import Request
from tpuflow.models.spec import ModelSpec
from tpuflow.planner.predicting import Rows
from tpuflow.preflight import adoption, checks, generation, inheritance
from tpuflow.preflight.dating import dated
from tpuflow.preflight.defaults import chosen_for
from tpuflow.preflight.orders import main_order
from tpuflow.preflight.resolution import is_published
from tpuflow.runs.artifacts import Run
from tpuflow.runs.registry import Registry, open_model

USUAL_ROWS = Rows(10_000, tokens=512, longest=2048)


def sketch_run(settings: Settings, date: str = "") -> tuple[Settings, ModelSpec]:
    """Unlabelled text is not read at all, if the settings give the length of training."""
    run = _unrecorded(settings)
    settings, request = run.settings, Request.to_train(run.settings, run.tokenizer)
    is_given = settings.train.steps or settings.data.source == "synthetic"
    if not request.processor.is_tabular and (is_given or not _is_here(settings.data.all_sources)):
        if not is_given:
            progress.note(f"data.source is not here, so the plan is for {USUAL_STEPS:,} steps")
        return settings, spec_of(run, Preprocessing(row=request.processor.row(request), classes=()))
    with _listed(run, date) as run:
        preprocessing, rows = sketch(main_order(run))
        return run.with_defaults(chosen_for(run, rows)).settings, spec_of(run, preprocessing)


def sketch_prediction(
    settings: Settings, date: str = ""
) -> tuple[Settings, ModelSpec, Schema, Rows]:
    """Until there is a champion, the model that the settings would train stands in for it."""
    named, predict = settings.predict.model, settings.predict
    here = _working_here(settings := settings.for_pipeline("predict"))
    is_to_come = settings.model.name or settings.model.init_from
    if is_published(named):
        spec = adoption.described(here, named, "predict.model")[1]
    elif named == "champion" and is_to_come and not Registry.of(settings).champion():
        changes = [
            ("data.source", settings.data.all_sources or "synthetic"),
            ("data.mixture", None),
        ]
        changes += [("accelerator", "cpu-1"), ("predict", None), ("launch.hosts", None)]
        spec = sketch_run(settings_from(settings.model_dump(), changes), date)[1]
    else:
        inheritance.adopt_tokenizer(here, uri := Registry.of(settings).locate(named))
        spec = open_model(uri).spec
    here = settings_from(here.model_dump(), [("task", spec.task), ("model", {"name": spec.name})])
    checks.check_given(here, trains=False)
    checks.check_quantize(here, trains=False)
    row = row_to_predict(predict, spec)
    here = generation.settled(here, row.tokenizer, has_source=True)
    if not predict.source or not _is_here(predict.source):
        progress.note(f"predict.source is not here, so the plan is for {USUAL_ROWS.total:,} rows")
        return here, spec, row, USUAL_ROWS
    run = dated(Run(run_id="", execution="", pipeline="predict", settings=here), None, date, None)
    checks.check_sources(run.settings, "predict")
    with tempfile.TemporaryDirectory() as listings:
        request = Request.to_predict(run.settings, row.tokenizer)
        layout = Layout(here.storage, listings)
        request = dataclasses.replace(request, task=spec.task, layout=layout, date=run.date)
        wanted = spec.preprocessing.model_copy(update={"row": row})
        shards, times = sampled(
            DatasetOrder(request, source_for(request).snapshot(request), wanted)
        )
    return here, spec, row, Rows.of(Blocks(layout, shards), row, times)


def sample_rows(
    settings: Settings, count: int, date: str = ""
) -> tuple[list[Shown], list[tuple[str, str]]]:
    """Return the first rows as the model would get them, and some that are rejected."""
    with _listed(_unrecorded(settings), date) as run:
        row, splits, rejected = first_parts(main_order(run), count)
        return first_rows(run.layout, row, splits, count), rejected


def _unrecorded(settings: Settings) -> Run:
    # A size stands in for trained weights, which may be gated, or not yet made.
    stands_in = settings.model.lora.rank and not settings.model.init_from
    unadapted = [("model.lora", None)] if stands_in else []
    checks.check_settings(settings_from(settings.model_dump(), unadapted), "train")
    inherited = inheritance.for_training(_working_here(settings), None)
    return Run(run_id="", execution="", pipeline="train", **inherited._asdict())


@contextlib.contextmanager
def _listed(run: Run, date: str) -> Iterator[Run]:
    """Give the run a snapshot of its data."""
    settings = run.settings
    unpredicted = settings_from(settings.model_dump(), [("predict.source", "")])
    run = dated(run.model_copy(update={"settings": unpredicted}), None, date, None)
    checks.check_sources(run.settings, "train")
    settings = settings.model_copy(update={"data": run.settings.data})
    with tempfile.TemporaryDirectory() as listings:
        run = run.model_copy(update={"settings": settings, "snapshots": listings})
        request = dataclasses.replace(
            Request.to_train(settings, run.tokenizer),
            layout=run.layout,
            date=run.date,
            window=run.window,
        )
        yield run.model_copy(update={"data_snapshot": source_for(request).snapshot(request)})


def _is_here(source: str) -> bool:
    path = sources.undated_part(locations.source_path(sources.entries(source)[0]))
    return not path or not storage.is_local(path) or os.path.exists(locations.split_glob(path)[0])


def _working_here(settings: Settings) -> Settings:
    """Storage that is a bucket, or a cluster's volume, gives way to this user's cache folder."""
    place = Path(settings.storage)
    if storage.is_local(settings.storage) and os.access(
        place if place.exists() else place.parent, os.W_OK
    ):
        return settings
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    changes = {"storage": str(Path(cache, "tpuflow"))}
    if (named := settings.model.init_from) and not named.startswith(locations.HUB):
        changes[KEY] = Registry.of(settings).locate(named, KEY)
    return settings_from(settings.model_dump(), changes.items())
