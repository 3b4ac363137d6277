"""Stored models, and the numbered promotions that say which of them is the champion."""

import contextlib
import datetime
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pydantic import JsonValue

from tpuflow.config import locations
from tpuflow.config.settings import Settings
from tpuflow.core import ownership, storage
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, Record, fingerprint
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.corrections import corrected
from tpuflow.runs.reuse import Stamp
from tpuflow.runs.statistics import Statistics

MODEL_FILE, TOKENIZER_FOLDER, LOOKUPS_FOLDER = "model.json", "tokenizer", "lookups"
EVALUATION_FILE, SEEN_FILE, CANDIDATE_FILE = "evaluation.json", "seen.parquet", "candidate.json"
BASE_FOLDER, HUB_FOLDER, CARD_FILE = "arrays-base", "huggingface", "README.md"
_VERSION = re.compile(r"[^.].*-[0-9a-f]{8}")


class TaskProbe(Record):
    """What a user's task predicted for fixed inputs, and the fingerprint of its code."""

    code: str
    answers: tuple[float, ...]


class Model(Record):
    """A model whose weights lie in a checkpoint or in the registry."""

    spec: ModelSpec
    checksums: dict[str, int]
    arrays: str  # the URI of the Orbax folder
    is_safetensors: bool = False  # or else of a folder of those
    adapter: str = ""  # the folder of a PEFT adapter that goes with those
    base: dict[str, int] = {}  # the checksums of the weights that LoRA has frozen
    base_arrays: str = ""  # the URI of their own Orbax folder
    lookups: str = ""  # the URI of the folder that its preprocessing names
    uri: str = ""  # of its folder in the registry, which for a checkpoint is yet to be written
    probe: tuple[float, ...] = ()
    task_probe: TaskProbe | None = None

    @property
    def identity(self) -> str:
        # Without the generation config, which a model of 0.1.0 gets only as it is opened.
        bare = self.spec.preprocessing.model_copy(update={"generation": {}})
        spec = self.spec.model_copy(update={"preprocessing": bare})
        return fingerprint(spec, self.checksums | self.base)

    @property
    def folders(self) -> dict[str, dict[str, int]]:
        """Its Orbax folders, with the checksums of the weights in each."""
        return {self.arrays: self.checksums} | ({self.base_arrays: self.base} if self.base else {})


class Lineage(Record):
    created: str = ""  # in ISO 8601
    source: str = ""
    artifact: str = ""  # the URI of the upstream Dataset that the source was
    date: str = ""  # the run's
    span: str = ""  # as its dataset has it
    data: str = ""  # the fingerprints of the source's content, and of the code
    code: str = ""
    init_from: str = ""
    settings: dict[str, JsonValue] = {}
    dataset: str = ""  # the name of the prepared one
    dtype: str = ""  # of the published model that it descends from


class SeenRecord(Record):
    """Describes the file of the rows that a model and its ancestors were trained on."""

    kinds: tuple[str, ...]
    is_filter: bool
    is_complete: bool
    stamp: Stamp


class ModelManifest(Manifest):
    FORMAT = "model"
    FORMAT_VERSION = 2

    spec: ModelSpec
    checksums: dict[str, int]
    run_id: str
    step: int
    lineage: Lineage = Lineage()
    safetensors: str = ""  # the folder of a Hugging Face model's weights: a URI, or a neighbour
    adapter: str = ""  # the same for a PEFT adapter
    base: dict[str, int] = {}  # the checksums of the weights that LoRA has frozen
    probe: tuple[float, ...] = ()  # a user's own model's outputs for fixed inputs
    task_probe: TaskProbe | None = None
    seen: SeenRecord | None = None
    statistics: Statistics = {}

    @classmethod
    def of(cls, folder: str) -> "ModelManifest":
        return cls.read(storage.join(folder, MODEL_FILE))


class Evaluation(Manifest):
    FORMAT = "evaluation"

    metrics: dict[str, float]


class Promotion(Manifest):
    FORMAT = "promotion"

    number: int
    version: str  # empty where the champion was retired
    run_id: str
    metrics: dict[str, float]
    reason: str
    is_rollback: bool = False
    by: str = ""
    time: str = ""  # in ISO 8601


class Candidate(Manifest):
    """A version that has won, and waits for a person."""

    FORMAT = "candidate"

    run_id: str
    reason: str


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def open_model(uri: str) -> Model:
    found = ModelManifest.find(storage.join(uri, MODEL_FILE)) if not storage.is_file(uri) else None
    if not found:
        raise InputError(f"{uri} is not a tpuflow model. Name the folder that holds {MODEL_FILE}.")

    def placed(folder: str) -> str:
        return folder if "/" in folder else folder and storage.join(uri.rpartition("/")[0], folder)

    spec = found.spec
    if found.run_id and not found.seen and found.lineage.init_from:
        with contextlib.suppress(OSError, InputError):  # its source need not be there any more
            spec = corrected(spec, uri, found.lineage.init_from)
    return Model(
        spec=spec,
        checksums=found.checksums,
        arrays=placed(found.safetensors) or storage.join(uri, "arrays"),
        adapter=placed(found.adapter),
        base=found.base,
        base_arrays=storage.join(uri, BASE_FOLDER) if found.base else "",
        is_safetensors=bool(found.safetensors),
        lookups=storage.join(uri, LOOKUPS_FOLDER),
        uri=uri,
        probe=found.probe,
        task_probe=found.task_probe,
    )


@dataclass(frozen=True)
class Registry:
    layout: Layout
    name: str

    @classmethod
    def of(cls, settings: Settings) -> "Registry":
        return cls(Layout(settings.storage), settings.name)

    def uri(self, *path: str) -> str:
        return self.layout.models(self.name, *path)

    def champion(self) -> Promotion | None:
        last = self.last_promotion()
        return last if last and last.version else None

    def last_promotion(self) -> Promotion | None:
        return last_promotion_in(self.uri())

    def promotions(self) -> list[Promotion]:
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(Promotion.read, _records_in(self.uri())))

    def versions(self) -> dict[str, ModelManifest]:
        """Oldest first."""
        names = [name for name in storage.children(self.uri()) if _VERSION.fullmatch(name)]
        with ThreadPoolExecutor(16) as pool:
            manifests = pool.map(ModelManifest.find, (self.uri(n, MODEL_FILE) for n in names))
        found = [(name, each) for name, each in zip(names, manifests, strict=True) if each]
        return dict(sorted(found, key=lambda pair: pair[1].lineage.created))

    def metrics(self, version: str) -> dict[str, float]:
        """On the test split of the run that trained it."""
        found = Evaluation.find(self.uri(version, EVALUATION_FILE))
        return found.metrics if found else {}

    def note_metrics(self, uri: str, metrics: dict[str, float]) -> None:
        storage.create(storage.join(uri, EVALUATION_FILE), Evaluation(metrics=metrics).to_bytes())

    def candidate(self, version: str) -> Candidate | None:
        return Candidate.find(self.uri(version, CANDIDATE_FILE))

    def nominate(self, version: str, candidate: Candidate) -> bool:
        """Return whether it was no candidate before."""
        uri = self.uri(version, CANDIDATE_FILE)
        return not storage.is_file(uri) and storage.create(uri, candidate.to_bytes())

    def add(self, promotion: Promotion) -> bool:
        """Record a promotion, unless another run took its number first."""
        record = self.uri("promotions", f"{promotion.number:08}.json")
        return storage.create(record, promotion.to_bytes())

    def check_free(self) -> None:
        """Refuse a name under which somebody else keeps a champion.json."""
        uri = self.uri("champion.json")
        if storage.is_file(uri) and not ownership.is_record(uri) and not _records_in(self.uri()):
            raise InputError(f"name: {uri} exists, and tpuflow did not write it. Choose another.")

    def publish(self) -> None:
        """Copy the last promotion to champion.json, again if another lands meanwhile."""
        published = None
        while (last := self.last_promotion()) and last != published:
            last.write(self.uri("champion.json"))
            published = last

    def locate(self, wanted: str, key: str = "predict.model") -> str:
        """Return the URI of the model that a setting names."""
        if locations.looks_like_path(wanted):  # a model's folder, or that of another name's models
            if (last := last_promotion_in(wanted)) and not last.version:
                raise InputError(f"{key}: the champion of {wanted} was retired. Name a version.")
            return storage.join(wanted, last.version) if last else wanted
        if wanted.startswith(locations.HUB):
            raise InputError(f"{key}: cannot be on the Hub. Name a model that tpuflow has trained.")
        if wanted == "champion" and (champion := self.champion()):
            return self.uri(champion.version)
        if wanted == "champion":
            raise InputError(
                f"{key}: there is no champion in {self.uri()}. Run the train pipeline first, "
                "promote a candidate, or name a version or a model's folder."
            )
        if not storage.exists(self.uri(wanted, MODEL_FILE)):
            versions = filter(_VERSION.fullmatch, storage.children(self.uri()))
            raise InputError(
                f"{key}: {self.uri()} has no version {wanted!r:.80}. "
                f"{suggest(wanted, ['champion', *sorted(versions)[-20:]])}"
            )
        return self.uri(wanted)


def last_promotion_in(models: str) -> Promotion | None:
    records = [] if storage.is_file(models) else _records_in(models)
    return Promotion.read(records[-1]) if records else None


def _records_in(models: str) -> list[str]:
    folder = storage.join(models, "promotions")
    names = (name for name in storage.children(folder) if re.fullmatch(r"\d{8}\.json", name))
    return [storage.join(folder, name) for name in names]
