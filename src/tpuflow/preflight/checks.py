"""What can be found wrong with settings without reading data or importing JAX."""

import math
import os
import re

from tpuflow.config import availability, dates, locations, sources, targets
from tpuflow.config.batch import check_batch
from tpuflow.config.operations import SECRET_VERSION
from tpuflow.config.pipeline_kinds import PIPELINES, kind_of
from tpuflow.config.settings import Settings, TrainSettings
from tpuflow.core import ownership, storage, user_code
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.layout import Layout
from tpuflow.data.processors import processor_for
from tpuflow.models import answer_metrics, catalogue
from tpuflow.preflight import deployment
from tpuflow.runs import sweep_space

MAX_NAME = 100
_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME - 1}}}")


def check_name(key: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{key}: {name!r:.80} cannot name a folder. Use up to {MAX_NAME} letters, digits, "
            "dots, hyphens and underscores, starting with a letter or digit."
        )


def check_pipeline(pipeline: str) -> None:
    if pipeline not in PIPELINES:
        raise InputError(f"There is no pipeline {pipeline!r:.80}. {suggest(pipeline, PIPELINES)}")


def check_settings(settings: Settings, pipeline: str) -> None:
    check_pipeline(pipeline)
    if not settings.storage:
        raise InputError("storage: is needed. Name a folder or a bucket.")
    if (kind := kind_of(pipeline)).has_trials:
        return _check_trials(settings)
    if kind.runs_command:
        check_command(settings)
    elif kind.trains and settings.command and not (settings.model.name or settings.model.init_from):
        raise InputError("model.name: is needed. To run `command`, add --pipeline command.")
    elif not kind.trains:
        _ = settings.hardware  # which no plan chooses here
        if not settings.predict.source and not settings.data.all_sources:
            raise InputError("predict.source: is needed. Name the data to predict.")
    elif not settings.data.all_sources:
        raise InputError("data.source: is needed. Name a file, a folder, a glob or tfds:NAME.")
    elif not settings.model.name and not settings.model.init_from:
        raise InputError(f"model.name: is needed. Choose from: {', '.join(catalogue.MODELS)}.")
    check_given(settings, trains=kind.trains)


def check_command(settings: Settings) -> None:
    if not settings.command.strip():
        raise InputError("command: is needed. Write what to run on each host, as in a shell.")
    if settings.data.mixture:
        raise InputError("data.mixture: a command reads its own data. Name it in data.source.")
    if settings.is_open or settings.max_cost_usd:
        key = "accelerator" if settings.is_open else "max_cost_usd"
        raise InputError(f"{key}: a command has no plan. Name a slice, and set launch.max_hours.")


def _check_trials(settings: Settings) -> None:
    """A trial that cannot run fails alone, unless none can."""
    refusals = []
    for changes in sweep_space.trials(settings):
        try:
            return check_settings(sweep_space.applied(settings, changes), "train")
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def check_prediction(settings: Settings) -> None:
    predict, processor = settings.predict, processor_for(settings.model.name, settings.task)
    if predict.incremental and locations.source_path(predict.source) != (predict.source or None):
        raise InputError("predict.incremental: needs files in predict.source. Name some.")
    if predict.output == "score" and not processor.can_score:
        raise InputError(
            "predict.output: score is for language models and recommenders. Remove it."
        )
    check_methods(settings, bool(predict.source))
    if (
        processor.packs
        and not predict.source
        and (predict.columns or predict.output == "embedding")
    ):
        key = "columns" if predict.columns else "output"
        raise InputError(f"predict.{key}: for a language model, needs predict.source. Name one.")


def check_methods(settings: Settings, has_source: bool) -> None:
    """Whether a user's model has those that the predictions need."""
    if not user_code.is_reference(name := settings.model.name):
        return
    from tpuflow.models import custom  # which imports JAX

    output, entry = settings.predict.output, catalogue.task_entry(settings.task)
    answers = has_source and output == "auto"
    if (answers or answer_metrics.asked(settings)) and entry.generates:
        custom.check_generates(name)
        return
    embeds = output == "embedding" or (answers and processor_for(name, settings.task).packs)
    if embeds and not hasattr(custom.module_class(name), "embedding"):
        raise InputError(f"predict.output: {name} has no method `embedding`. Add one.")


def check_quantize(settings: Settings, trains: bool = True) -> None:
    for key in ("train", "predict") if trains else ("predict",):
        how, name = getattr(settings, key).quantize, settings.model.name
        if how != "none" and not catalogue.model_entry(name).quantizes:
            able = ", ".join(name for name, entry in catalogue.MODELS.items() if entry.quantizes)
            raise InputError(f"{key}.quantize: {name} cannot use {how}; {able} can. Remove it.")


def check_compilable(settings: Settings) -> None:
    check_given(settings, trains=bool(settings.model.name or settings.model.init_from))


def check_given(settings: Settings, trains: bool) -> None:
    """Check the settings that have a value. The run form may yet fill in the others."""
    check_name("name", settings.name)
    for key, place in locations.places(settings).items():
        storage.check_scheme(key, place)
    if not storage.is_local(settings.storage) and storage.has_wildcard(settings.storage):
        raise InputError(
            "storage: Orbax cannot write to a bucket's path with *, ? or [. Rename it."
        )
    addresses = {
        "kubeflow.host": settings.kubeflow.host,
        "vertex.endpoint": settings.vertex.endpoint,
        "mlflow.uri": settings.mlflow.uri,
    }
    _check_places_and_dates(settings)
    if not re.fullmatch(rf"([A-Za-z_]\w*|{SECRET_VERSION})?", settings.notify.webhook):
        raise InputError(
            "notify.webhook: the URL is a secret, and would be stored. Name the variable that "
            "holds it, or on Vertex write projects/PROJECT/secrets/NAME."
        )
    if settings.mlflow.experiment and not settings.mlflow.uri:
        raise InputError("mlflow.experiment: needs mlflow.uri. Name the tracking server.")
    for key, address in (locations.places(settings) | addresses).items():
        if re.match(r"\w+://[^/]*@", address) or (key in addresses and "@" in address):
            raise InputError(f"{key}: holds a password, which would be stored. Take it out.")
    if settings.launch.reservation and settings.launch.capacity != "on-demand":
        raise InputError("launch.reservation: goes only with the capacity on-demand. Remove one.")
    if settings.vertex.model_id and not (settings.vertex.project and settings.vertex.region):
        raise InputError("vertex.model_id: needs vertex.project and vertex.region. Set both.")
    if settings.vertex.serving_image and storage.scheme(settings.storage) != "gs":
        raise InputError(
            "vertex.serving_image: Vertex takes models from gs:// alone. Set storage to one."
        )
    if not settings.is_open:
        _ = settings.mesh_shape
    if (hosts := settings.launch.hosts) and (
        settings.is_open or len(hosts) != settings.hardware.hosts
    ):
        raise InputError(
            f"launch.hosts: names {len(hosts)}, which are not the hosts of {settings.accelerator}. "
            "Set accelerator to the slice that they make up, or empty launch.hosts."
        )
    for kind in ("evaluate", "predict"):
        try:
            if getattr(settings, kind).accelerator:
                _ = settings.for_job(kind).hardware
        except InputError as error:
            raise InputError(f"{kind}.{error}") from None
    if not (job := settings.for_job("predict")).is_open:
        settings.predict.mesh.shape_on(job.hardware, "predict.mesh", "data")
    model, task = settings.model, settings.task
    if not user_code.is_reference(task):  # which is left to the resolve step, to import
        task = catalogue.task_for(model.name, task) if trains and model.name else task
        if task:  # else it follows from a stored model
            check_promotion(settings, task)
    if not trains:
        return
    deployment.check_given(settings)
    if (optimizer := settings.train.optimizer) != "adamw" and not user_code.is_reference(optimizer):
        raise InputError(
            f"train.optimizer: {optimizer!r:.80} is unknown. Write adamw, one of Optax's such as "
            "optax:lion, or package.module:function."
        )
    if model.name:
        check_quantize(settings)
    if model.init_from and model.size:
        raise InputError("model.size: the size is that of model.init_from. Remove one of them.")
    if model.lora.is_on and not model.init_from:
        raise InputError("model.lora: adapts a trained model. Name one in model.init_from.")
    _check_schedule(settings.train)
    if settings.train.profiled_steps.start > (settings.train.steps or math.inf):
        raise InputError("train.profile: starts after the last step. Choose earlier steps.")
    if settings.data.test_share + settings.data.validation_share >= 1:
        raise InputError("data.test_share: with data.validation_share, leaves no rows. Lower one.")
    if settings.is_open:
        availability.check_any_offered(settings, "")
    else:
        availability.check_hosts(settings)
        if not may_share_rows(settings):
            check_batch(settings)


def _check_schedule(train: TrainSettings) -> None:
    if train.steps and train.epochs:
        raise InputError(
            "train.epochs: train.steps says how long to train too. Remove one of them."
        )
    if train.decay_share and train.schedule != "wsd":
        raise InputError("train.decay_share: is for train.schedule wsd. Set that, or remove it.")
    if train.final_rate_share is not None and train.schedule == "constant":
        raise InputError("train.final_rate_share: a constant rate does not fall. Remove it.")


def may_share_rows(settings: Settings) -> bool:
    """Whether there are fewer rows than devices, of a model that the plan can split instead."""
    if settings.on_cpu or not settings.train.mesh.is_auto:
        return False
    name, train = settings.model.name, settings.train
    rows, rest = divmod(train.global_batch, train.accumulation or 1)
    can_split = not name or catalogue.model_entry(name).shares_rows
    return can_split and not rest and settings.hardware.devices % rows == 0


def check_unplanned(settings: Settings) -> None:
    """A pipeline of the user's own may have no plan step."""
    if settings.is_open or (settings.max_cost_usd and not settings.on_cpu):
        key = "accelerator" if settings.is_open else "max_cost_usd"
        raise InputError(f"{key}: needs the plan step. Give its output `planned` to later steps.")
    check_batch(settings)


def check_for_target(settings: Settings, pipeline: str, target: str) -> None:
    """Refuse what would work on this machine, but not on the platform."""
    check_places(settings, pipeline, target)
    check_webhook(settings, target)
    if settings.notify.email and target != "vertex":
        raise InputError("notify.email: only Vertex sends e-mail. Use notify.webhook.")
    # These reach Kubeflow's database as they are. All other text is escaped on its way.
    for key in ("experiment", "volumes", "secret_files") if target == "kubeflow" else ():
        if max(str(getattr(settings.kubeflow, key)), default="") > "\uffff":
            raise InputError(f"kubeflow.{key}: Kubeflow cannot store an emoji. Take it out.")
    for job in child_jobs(settings, pipeline):
        if job.is_open:
            availability.check_any_offered(job, target)
        else:
            targets.offering(target).check(job)
            check_image(job)


def check_places(settings: Settings, pipeline: str, target: str) -> None:
    platform = targets.offering(target)
    of_training = {"data.tokenizer", "data.chat_template", "model.init_from", "model.lora.adapter"}
    unread = set() if kind_of(pipeline).trains else of_training
    if not sources_read(settings, pipeline).keys() - {"predict.source"}:
        unread |= {*locations.data_sources(settings), "data.manual_dir"}
    for key, place in locations.places(settings).items():
        if key.partition("[")[0] not in unread:
            platform.check_place(settings, key, place)
    if kind_of(pipeline).trains:
        deployment.check_place(settings, target)


def child_jobs(settings: Settings, pipeline: str) -> list[Settings]:
    """The settings of each accelerator that a pipeline takes."""
    jobs = {job.accelerator: job for job in map(settings.for_job, kind_of(pipeline).jobs[::-1])}
    return [job for job in reversed(jobs.values()) if not job.on_cpu]


def check_image(job: Settings) -> None:
    if not job.worker_image:
        key = "gpu_image" if job.hardware.platform == "gpu" else "image"
        raise InputError(
            f"{key}: is needed for {job.accelerator}. Name one, and build it with `tpuflow image`."
        )


def check_sources(settings: Settings, pipeline: str) -> None:
    """Of a pattern, only the folder before its date is looked for."""
    for key, source in sources_read(settings, pipeline).items():
        is_awaited = key == "predict.source" and settings.predict.incremental
        for entry in sources.entries(source):
            path = sources.undated_part(locations.source_path(entry))
            # In a bucket, a folder that has been emptied is no longer there.
            if path and not (is_awaited and not storage.is_local(path)) and not exists(key, path):
                hint = "Correct the path, or for a TFDS dataset write tfds:NAME."
                if os.path.exists(os.path.basename(path)):
                    hint = "Relative paths start at the settings file's folder."
                elif re.search(r"\d{4}\D?\d\d\D?\d\d", path):
                    hint = "Check the path, the run's date, and that this day's data has landed."
                raise InputError(f"{key}: {path} does not exist. {hint}")


def has_time(settings: Settings) -> bool:
    return settings.data.time.lower() not in ("", "none")


def _check_places_and_dates(settings: Settings) -> None:
    dates.zone_named("timezone", settings.timezone)
    data = settings.data
    read = " ".join((*locations.data_sources(settings).values(), settings.predict.source))
    if data.manual_dir and data.all_sources and locations.TFDS not in read:
        raise InputError("data.manual_dir: is for TFDS datasets, and no source is one. Remove it.")
    if data.mixture and data.source:
        raise InputError("data.mixture: stands in place of data.source. Remove one of them.")
    mixed = [place for it in data.mixture for place in sources.entries(it.source)]
    if len(set(mixed)) < len(mixed):
        raise InputError("data.mixture: names a source twice. Name it once, with a higher weight.")
    named = [("data.source", data.source), *(("data.mixture", it.source) for it in data.mixture)]
    for key, source in (*named, ("predict.source", settings.predict.source)):
        places = sources.entries(source)
        is_several = key != "predict.source" and data.window_days and sources.is_dated(source)
        if places[1:] or is_several:
            if any(locations.source_path(place) != place for place in places):
                raise InputError(f"{key}: only files, folders and globs can be joined. Name those.")
            if not sources.common_folder(places):
                raise InputError(f"{key}: its places must lie in one bucket. Copy them into one.")
    if max(sources.offsets(data.all_sources), default=0) > 0:
        raise InputError("data.source: no day after the run's date is trained on. Remove the +.")
    if (
        data.window_days
        and data.all_sources
        and not (has_time(settings) or sources.is_dated(data.all_sources))
    ):
        raise InputError(
            "data.window_days: needs a column or partition in data.time, or {date} in data.source."
        )


def check_webhook(settings: Settings, target: str) -> None:
    """Whether the step that notifies will find the URL."""
    if not (name := settings.notify.webhook) or re.fullmatch(SECRET_VERSION, name):
        return
    if target == "vertex":
        raise InputError(
            "notify.webhook: steps on Vertex have no variables of yours. Keep the URL in Secret "
            "Manager, and write projects/PROJECT/secrets/NAME."
        )
    if target and not any(name in keys for keys in settings.kubeflow.secrets.values()):
        raise InputError(
            f"notify.webhook: no secret gives {name}. Add one, as in kubeflow.secrets: "
            f"{{alerts: [{name}]}}."
        )
    if not target and not os.environ.get(name):
        raise InputError(
            f"notify.webhook: the variable {name} is not set. Put the URL in it, or run with "
            "--set notify.webhook="
        )


def exists(key: str, path: str) -> bool:
    try:
        return storage.exists(locations.split_glob(path)[0])
    except OSError as error:
        raise InputError(
            f"{key}: cannot read {path}: {error.strerror}. Check this account's access to it."
        ) from None


def check_writable(settings: Settings) -> None:
    try:
        with ownership.passing_file(Layout(settings.storage).runs(), ".probe-{}") as probe:
            storage.create(probe, b"")  # which on a folder takes hard links
    except OSError as error:
        raise InputError(
            f"storage: cannot write to {settings.storage}: {error.strerror or error}. "
            "Name a place that exists and that this account may write to."
        ) from error


def sources_read(settings: Settings, pipeline: str) -> dict[str, str]:
    named, kind = locations.data_sources(settings), kind_of(pipeline)
    if kind.predicts and settings.predict.source:
        named = (named if kind.trains else {}) | {"predict.source": settings.predict.source}
    return {key: source for key, source in named.items() if source}


def check_promotion(settings: Settings, task: str) -> None:
    name, metric = catalogue.judged_metric(settings, task=task)
    threshold = settings.promote.threshold
    if metric.is_share and threshold is not None and 2 <= threshold <= 100:
        raise InputError(
            f"promote.threshold: {name} runs from 0 to 1, so write {threshold / 100:g} "
            f"for {threshold:g}%."
        )
