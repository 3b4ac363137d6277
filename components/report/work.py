"""The report step."""

from typing import Any

from tpuflow.components.report.distribution import distribution
from tpuflow.components.report.page import render
from tpuflow.core import storage
from tpuflow.data.showing import Shown, first_rows
from tpuflow.models.catalogue import judged_metric, task_entry
from tpuflow.models.contracts import Measures
from tpuflow.runs.artifacts import (
    Evaluated,
    Exported,
    Outcome,
    Predicted,
    Prepared,
    Run,
    Swept,
    Trained,
    Verdict,
    status,
)
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.metrics_log import read_metrics, read_validation
from tpuflow.runs.registry import open_model
from tpuflow.runs.statistics import measures
from tpuflow.runs.summary import Summary, conclude
from tpuflow.runs.warnings import warnings_of

EXAMPLES = 3


def report(
    run: Run,
    prepared: Prepared,
    predicted: Predicted | None,
    trained: Trained | None = None,
    exported: Exported | None = None,
    evaluated: Evaluated | None = None,
    verdict: Verdict | None = None,
    swept: Swept | None = None,
) -> Summary:
    run = run.with_defaults(prepared.chosen)
    steps: dict[str, Outcome | None] = {
        "train": trained,
        "checkpoint": exported,
        "evaluate": evaluated,
        "promote": verdict,
        "predict": predicted,
    }
    statuses = {"prepare": prepared.status}
    if not run.kind.has_trials:
        statuses["plan"] = "ran" if run.predict_plan else "skipped"
    if run.plan:
        statuses["plan"] = status(run.plan.compiles > 0 or not run.plan.confirmed)
    statuses |= {name: result.status for name, result in steps.items() if result}
    shifts = [*prepared.drift, *(predicted.drift if predicted else ())]
    summary = Summary(
        run_id=run.run_id,
        pipeline=run.pipeline,
        date=str(run.date or ""),
        steps={"resolve": "ran", **statuses, "report": "ran"},
        rows=prepared.rows
        | ({"predict": predicted.rows} if predicted and run.predict_snapshot else {}),
        metrics=evaluated.measures.metrics if evaluated else {},
        baseline=evaluated.baseline if evaluated else {},
        **(_findings(run, evaluated, exported) if evaluated and exported else {}),
        epochs=prepared.epochs * (trained.steps / run.settings.train.total_steps if trained else 1)
        or None,
        defaults=prepared.defaults,
        promoted=bool(verdict and verdict.promoted),
        candidate=bool(verdict and verdict.is_candidate),
        drift=measures(shifts),
        reason=verdict.reason if verdict else "",
        resumed_from_step=trained.resumed_from_step if trained else 0,
        weights_sha256=trained.weights_sha256 if trained else None,
        model=exported.uri if exported else run.model,
        predictions=predicted.uri if predicted else "",
        trials=swept.trials if swept else (),
        best_trial=swept.best if swept else None,
        report=run.uri("report.html"),
        warnings=tuple(warnings_of(run)),
    )
    measured = evaluated.measures if evaluated else Measures(metrics={})
    shares = []
    if predicted and predicted.rows:
        learnt = open_model(predicted.model).spec.preprocessing
        shares = (
            distribution(predicted.uri, bool(learnt.classes))
            if learnt.classes or learnt.target
            else []
        )
    logs = read_metrics(run), read_validation(run)
    examples = _examples(run, prepared) if trained else []
    page = render(run, summary, prepared, *logs, measured, exported, shifts, shares, examples)
    storage.write(summary.report, page.encode())
    return conclude(run, summary)


def _examples(run: Run, prepared: Prepared) -> list[Shown]:
    dataset = Dataset.read(prepared.dataset)
    row, shards = dataset.preprocessing.row, {"train": dataset.splits["train"]}
    return first_rows(run.layout, row, shards, EXAMPLES, blocks_each=1) if row.is_packed else []


def _findings(run: Run, evaluated: Evaluated, exported: Exported) -> dict[str, Any]:
    name, metric = judged_metric(run.settings, evaluated.metric)
    spec, diagnosis = open_model(exported.uri).spec, evaluated.diagnosis
    has_threshold = len(spec.preprocessing.classes) == 2 or task_entry(spec.task).learns_tags
    harms = {
        column: -metric.sign * it[name] for column, it in diagnosis.shuffled.items() if name in it
    }
    before = {(it.id, it.prompt): it.answer for it in evaluated.first_answers}
    return {
        "answers": tuple(
            it.model_copy(update={"before": before.get((it.id, it.prompt))})
            for it in diagnosis.answers
        ),
        "metric": name,
        "threshold": spec.calibration.threshold if spec.calibration and has_threshold else None,
        "by_label": evaluated.measures.by_label,
        "slices": diagnosis.slices,
        "worst": diagnosis.worst,
        "importance": dict(sorted(harms.items(), key=lambda pair: -pair[1])),
    }
