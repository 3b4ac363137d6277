"""What a run came to. `tpuflow run --json` prints it."""

from tpuflow.core import progress
from tpuflow.core.manifests import Manifest
from tpuflow.runs import claims, notices, tracking
from tpuflow.runs.artifacts import Run, Status, Trial
from tpuflow.runs.diagnosis import ShownAnswer, Slice
from tpuflow.runs.warnings import warnings_of


class Summary(Manifest):
    FORMAT = "summary"

    run_id: str
    pipeline: str
    date: str = ""
    steps: dict[str, Status]
    rows: dict[str, int] = {}
    metrics: dict[str, float] = {}
    baseline: dict[str, float] = {}
    metric: str = ""  # that it is judged by
    threshold: float | None = None  # from which the positive class, or a tag, is predicted
    by_label: dict[str, dict[str, float]] = {}  # the metrics of each class, tag or target
    slices: tuple[Slice, ...] = ()
    worst: tuple[dict[str, str], ...] = ()
    answers: tuple[ShownAnswer, ...] = ()
    importance: dict[str, float] = {}  # how much `metric` suffers when a column is shuffled
    epochs: float | None = None
    defaults: dict[str, str] = {}  # the settings that followed from the data
    promoted: bool = False
    candidate: bool = False
    reason: str = ""
    drift: dict[str, float] = {}
    resumed_from_step: int = 0
    weights_sha256: str | None = None
    model: str = ""
    predictions: str = ""
    report: str = ""
    output: str = ""  # of the user's own command
    trials: tuple[Trial, ...] = ()
    best_trial: int | None = None
    warnings: tuple[str, ...] = ()


def conclude(run: Run, summary: Summary) -> Summary:
    tracking.finish(run, summary.model_dump(mode="json"))
    summary = summary.model_copy(
        update={"date": str(run.date or ""), "warnings": tuple(warnings_of(run))}
    )
    summary.write(run.uri("summary.json"))
    said = ", ".join(f"{name} {value:.4g}" for name, value in summary.metrics.items())
    notices.post(
        run, "success", said, **summary.model_dump(include={"metrics", "report", "predictions"})
    )
    claims.finish(run)
    progress.emit("summary", summary.model_dump_json())
    return summary
