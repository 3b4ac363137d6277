"""A version's README.md: its data, settings, metrics, lineage and limits.

It is for people. No digest covers it and nothing is read from it, so they may add to it. It has
no row of the data, and so none of the run's warnings, which may quote one.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

import yaml

from tpuflow.core import storage
from tpuflow.core.manifests import fingerprint
from tpuflow.core.markdown import block, code, table
from tpuflow.runs.artifacts import Evaluated
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.model_limits import limits_of
from tpuflow.runs.registry import CARD_FILE, EVALUATION_FILE, MODEL_FILE, Evaluation, ModelManifest

MAX_LINES = 200  # of a table
_SECRET = re.compile(r"token|secret|passw|credential|api_?key|access_?key|auth", re.IGNORECASE)
_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=\w)\?[\w-]+=\S*")  # a login, or a signed query
_DRAFT = re.compile(r"(.*)<!-- draft ([0-9a-f]{32}) -->\n", re.DOTALL)


def write_card(
    uri: str, manifest: ModelManifest, dataset: Dataset | None, evaluated: Evaluated | None = None
) -> None:
    """A card without the test's results gives way to one with them, unless it has been edited."""
    text, file = card_of(uri, manifest, dataset, evaluated), storage.join(uri, CARD_FILE)
    if not evaluated:
        text += f"<!-- draft {fingerprint(text)} -->\n"
    content = text.encode(errors="backslashreplace")
    if not storage.is_file(file):
        storage.create(file, content)
    elif evaluated:
        draft = _DRAFT.fullmatch(storage.read(file).decode(errors="replace"))
        if draft and fingerprint(draft[1]) == draft[2]:
            storage.write(file, content)


def copy_card(uri: str, target: str) -> None:
    """For an export. A version of an earlier tpuflow gets a card from its own records."""
    if not uri or uri == target:
        return
    if storage.is_file(card := storage.join(uri, CARD_FILE)):
        storage.copy(card, storage.join(target, CARD_FILE))
    elif manifest := ModelManifest.find(storage.join(uri, MODEL_FILE)):
        content = card_of(uri, manifest).encode(errors="backslashreplace")
        storage.write(storage.join(target, CARD_FILE), content)


def card_of(
    uri: str,
    manifest: ModelManifest,
    dataset: Dataset | None = None,
    evaluated: Evaluated | None = None,
) -> str:
    spec = manifest.spec
    noted = Evaluation.find(storage.join(uri, EVALUATION_FILE))
    metrics = evaluated.measures.metrics if evaluated else noted.metrics if noted else {}
    given = yaml.safe_dump(_public(manifest.lineage.settings), allow_unicode=True, sort_keys=False)
    limits = limits_of(manifest, dataset, evaluated, is_tested=bool(metrics))
    parts = [
        f"# {code(posixpath.basename(uri))}",
        f"The model {code(spec.name)} for the task {code(spec.task)}, trained with tpuflow.",
        *("## Data", *_data(manifest, dataset)),
        *("## Settings", "Those that were given, or followed from the data:", block(given, "yaml")),
        *("## Metrics", _metrics(metrics, evaluated)),
        *("## Lineage", _lineage(manifest)),
        *("## Limits", "\n".join(f"- {limit}" for limit in limits)),
    ]
    return "\n\n".join(parts) + "\n"


def _data(manifest: ModelManifest, dataset: Dataset | None) -> Iterator[str]:
    learnt = manifest.spec.preprocessing
    said = [f"The source was {code(_public(manifest.lineage.source))}."]
    said.append(f"The model reads {code(learnt.row.describe())}.")
    if labels := learnt.row.labels or tuple(filter(None, [learnt.row.label])):
        said.append(f"It learns {', '.join(map(code, labels))}.")
    yield " ".join(said)
    if not dataset:
        return
    splits = [split for split in ("train", "validation", "test") if split in dataset.splits]
    counts = [["rows", *(f"{dataset.source_rows(split):,}" for split in splits)]]
    if any("tokens" in it for it in dataset.counts.values()):
        tokens = (dataset.counts.get(split, {}).get("tokens", 0) for split in splits)
        counts.append(["tokens", *(f"{count:,}" for count in tokens)])
    classes = dataset.card.classes
    for name in list(classes.get("train", ()))[:MAX_LINES]:
        counts.append([code(name), *(f"{classes.get(it, {}).get(name, 0):,}" for it in splits)])
    yield table(["", *splits], counts)
    if dataset.card.splits:
        yield f"How it was split: {code(dataset.card.splits)}"
    if columns := list(dataset.card.columns.items()):
        rows = ([code(name), how] for name, how in columns[:MAX_LINES])
        yield table(["Column", "In train"], rows)
    if len(columns) > MAX_LINES:
        yield f"There are {len(columns) - MAX_LINES:,} more columns."


def _metrics(metrics: dict[str, float], evaluated: Evaluated | None) -> str:
    if not metrics:
        return "It has not been scored on the test split."
    if not evaluated:
        return table(["", "Test"], ([code(name), f"{it:.4g}"] for name, it in metrics.items()))
    baseline = {name: f"{value:.4g}" for name, value in evaluated.baseline.items()}
    rows = ([code(name), f"{it:.4g}", baseline.get(name, "")] for name, it in metrics.items())
    scores = table(["", "Test", f"Baseline: {code(evaluated.baseline_name)}"], rows)
    return f"{scores}\n\nIt is judged by {code(evaluated.metric)}."


def _lineage(manifest: ModelManifest) -> str:
    lineage = manifest.lineage
    facts = {
        "Run": manifest.run_id,
        "Step": manifest.step,
        "Made": lineage.created,
        "The run's date": lineage.date,
        "Started from": lineage.init_from,
        "Upstream artifact": lineage.artifact,
        "The data's fingerprint": lineage.data,
        "The code's fingerprint": lineage.code,
    }
    return "\n".join(f"- {name}: {code(_public(it))}" for name, it in facts.items() if it)


def _public(value: Any, key: str = "") -> Any:
    """The options of a user's own code may hold a secret, and a card gets published."""
    if isinstance(value, dict):
        return {name: _public(it, name) for name, it in value.items()}
    if isinstance(value, list):
        return [_public(it, key) for it in value]
    if not isinstance(value, str):
        return value
    return "(hidden)" if _SECRET.search(key) and key != "tokenizer" else _IN_URL.sub("", value)
