"""Where one model is not to be trusted, as its data and its test show. Each is in Markdown."""

import math
import re
from collections.abc import Iterable, Iterator

from tpuflow.core.markdown import code
from tpuflow.core.schema import CATEGORIES, IDS, LOG_LOSSES, TEXT
from tpuflow.models import catalogue
from tpuflow.runs.artifacts import Evaluated
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.registry import ModelManifest

FEW_TEST_ROWS, FEW_CLASS_ROWS, LEAST_SLICE_ROWS, SHOWN = 1000, 50, 10, 8


def limits_of(
    manifest: ModelManifest, dataset: Dataset | None, evaluated: Evaluated | None, is_tested: bool
) -> list[str]:
    return [
        *([] if is_tested else ["Nothing is known of how it does on test rows."]),
        *(_of_test(manifest, evaluated) if evaluated else ()),
        *(_of_data(dataset) if dataset else ()),
        *_of_inputs(manifest),
        *_of_origin(manifest),
    ] or ["Its records show none."]


def _of_test(manifest: ModelManifest, evaluated: Evaluated) -> Iterator[str]:
    measures, name = evaluated.measures, evaluated.metric
    known = catalogue.task_entry(manifest.spec.task).metrics.get(name)
    sign = -1 if known and not known.higher_is_better else 1  # answers' metrics all rise
    overall, baseline = measures.metrics.get(name), evaluated.baseline.get(name)
    if overall is not None and baseline is not None and sign * overall <= sign * baseline:
        yield f"It does not beat its baseline: {code(name)} is {overall:.4g}, to {baseline:.4g}."
    tested = {label: it for label, it in measures.by_label.items() if it.get("support")}
    recalls = {label: it["recall"] for label, it in tested.items() if "recall" in it}
    if recalls and (least := min(recalls.values())) < max(recalls.values()):
        weakest = (label for label, recall in recalls.items() if recall == least)
        yield f"It is weakest on {_some(weakest)}, of whose test rows it finds {least:.0%}."
    if untested := [label for label, it in measures.by_label.items() if it.get("support") == 0]:
        yield f"No test row has {_some(untested)}."
    slices = [it for it in evaluated.diagnosis.slices if it.rows >= LEAST_SLICE_ROWS]
    for column in dict.fromkeys(it.column for it in slices):
        scored = [it for it in slices if it.column == column and name in it.metrics]
        worst = min(scored, key=lambda it: sign * it.metrics[name], default=None)
        if worst and overall is not None and sign * worst.metrics[name] < sign * overall:
            yield (
                f"By {code(column)}, it is weakest on {code(worst.value)}: {code(name)} is "
                f"{worst.metrics[name]:.4g} on those {worst.rows:,} rows, and {overall:.4g} on all."
            )
    if manifest.spec.preprocessing.has_answers and known and not evaluated.diagnosis.answers:
        yield "Its metrics are of next tokens. No answer that it generates was scored."


def _of_data(dataset: Dataset) -> Iterator[str]:
    card = dataset.card
    if 0 < (rows := dataset.source_rows("test")) < FEW_TEST_ROWS:
        # The half-width of a 95% interval is greatest for a share of one half.
        points = 196 * math.sqrt(0.25 / rows)
        yield (
            f"The test split has only {rows:,} rows, so a share of them, such as an accuracy, may "
            f"be {min(points, 100):.0f} points off by chance."
        )
    counts = card.classes.get("train", {})
    if rare := sorted((it for it in counts if counts[it] < FEW_CLASS_ROWS), key=counts.__getitem__):
        yield f"It was trained on under {FEW_CLASS_ROWS} rows of {_some(rare)}."
    if card.left_out:
        reasons = (f"{code(name)} ({code(why)})" for name, why in card.left_out.items())
        yield f"It does not read the columns {_listed(reasons)}."
    if dataset.rejected:
        yield f"{dataset.rejected:,} rows of the source could not be read, and were left out."
    if dataset.span:
        yield f"It has seen only the times {code(dataset.span)}."


def _of_inputs(manifest: ModelManifest) -> Iterator[str]:
    learnt, inputs = manifest.spec.preprocessing, manifest.spec.preprocessing.row.inputs
    schemas = learnt.table.columns if learnt.table else {}
    ranges = []
    for column in inputs.values():
        is_numbers = column.kind == "numbers" and column.names
        for name, edges in zip(column.names, learnt.quantiles, strict=False) if is_numbers else ():
            offset = schemas[name].offset if name in schemas else 0
            low, high = (f"{it + offset:.{15 if offset else 6}g}" for it in (edges[0], edges[-1]))
            ranges.append(f"{code(name)} from {low} to {high}")
        if column.kind == "image":
            yield f"It sees images at {column.shape[1]}x{column.shape[0]}, and no finer detail."
    if ranges:
        if manifest.lineage.init_from:
            yield f"Its scales are its first ancestor's, which had {_listed(ranges)}."
        else:
            yield f"It was fitted on {_listed(ranges)}, and is untested beyond."
    if CATEGORIES in inputs:
        # Of many categories, some would be as personal as a row.
        known = (
            f"{code(name)} ({_some(values) if 0 < len(values) <= SHOWN else f'{len(values):,}'})"
            for name, values in zip(inputs[CATEGORIES].names, learnt.vocabularies, strict=False)
        )
        yield f"It knows only these categories, and others add nothing: {_listed(known)}."
    if IDS in inputs:
        yield "Of a user or an item that train lacked, it has learnt nothing by its id."
    if learnt.classes and not catalogue.task_entry(manifest.spec.task).learns_tags:
        yield f"It always answers one of its {len(learnt.classes):,} classes, whatever the row is."
    if (fitted := manifest.spec.calibration) and fitted.threshold != 0.5:
        yield f"It decides from a probability of {fitted.threshold:.4g}, as do its metrics."
    if learnt.loss in LOG_LOSSES:
        yield "It predicts only positive numbers, up to twice the largest label of train."
    if TEXT in inputs and (length := learnt.row.length):
        yield f"It was trained on rows of {length:,} tokens, and is untested on longer ones."


def _of_origin(manifest: ModelManifest) -> Iterator[str]:
    lineage, is_listed = manifest.lineage, manifest.seen and manifest.seen.is_complete
    # A version lists the rows of all its ancestors but a published one, which leaves its dtype.
    is_version = re.fullmatch(r".*/models/[^/]+/[^/]+-[0-9a-f]{8}", lineage.init_from)
    if lineage.init_from and not (is_version and is_listed and not lineage.dtype):
        yield (
            "What the model that it started from was trained on is unknown, and may include the "
            "test rows. That model's licence and limits apply too."
        )


def _some(names: Iterable[str]) -> str:
    return _listed(map(code, names))


def _listed(items: Iterable[str]) -> str:
    every = list(items)
    rest = f" and {len(every) - SHOWN:,} more" if len(every) > SHOWN else ""
    return ", ".join(every[:SHOWN]) + rest
