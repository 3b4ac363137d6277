"""The evaluate step."""

from tpuflow.inference.verdict import baselines
from tpuflow.launch.scoring import scores_on_test
from tpuflow.models.catalogue import judged_metric
from tpuflow.runs import tracking
from tpuflow.runs.artifacts import Evaluated, Exported, Prepared, Run, status
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.model_card import write_card
from tpuflow.runs.registry import ModelManifest, Registry
from tpuflow.runs.warnings import keep_warnings


def evaluate(run: Run, prepared: Prepared, exported: Exported) -> Evaluated:
    score, start, *_ = scores_on_test(run, prepared, exported.uri)
    assert score
    Registry.of(run.settings).note_metrics(exported.uri, score.measures.metrics)
    name, baseline = next(iter(baselines(score, start, "").items()))
    measured = {"test": score.measures.metrics, "validation": exported.validation}
    tracking.log_results(run.with_defaults(prepared.chosen), measured)
    keep_warnings(run)
    evaluated = Evaluated(
        status=status(score.execution == run.execution),
        measures=score.measures,
        baseline=baseline.measures.metrics,
        baseline_name=name,
        metric=judged_metric(run.settings, score.metric)[0],
        diagnosis=score.diagnosis,
        first_answers=start.diagnosis.answers if start else (),
    )
    manifest = ModelManifest.of(exported.uri)
    write_card(exported.uri, manifest, Dataset.read(prepared.dataset), evaluated)
    return evaluated
