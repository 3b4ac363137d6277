"""What a run came to. `tpuflow run --json` prints it."""

from tpuflow.core import progress
from tpuflow.core.manifests import Manifest
from tpuflow.runs import claims
from tpuflow.runs.artifacts import Run, Status, Trial


class Summary(Manifest):
    FORMAT = "summary"

    run_id: str
    pipeline: str
    steps: dict[str, Status]
    rows: dict[str, int] = {}
    metrics: dict[str, float] = {}
    baseline: dict[str, float] = {}
    epochs: float | None = None
    defaults: dict[str, str] = {}  # the settings that followed from the data
    promoted: bool = False
    reason: str = ""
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
    summary.write(run.uri("summary.json"))
    claims.finish(run)
    progress.emit("summary", summary.model_dump_json())
    return summary
