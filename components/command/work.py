"""The command step."""

from tpuflow.core import storage
from tpuflow.launch.launcher import launch
from tpuflow.preflight.checks import check_command
from tpuflow.runs.artifacts import Run, Status
from tpuflow.runs.job import COMMAND, OUTPUT_FOLDER, Job
from tpuflow.runs.summary import Summary, conclude


def command(run: Run) -> Summary:
    """The same run id runs the program again, which may go on from what it has stored."""
    check_command(run.settings)
    job = Job(kind=COMMAND, run=run, dataset="")
    if not storage.is_file(
        done := job.uri("done", run.execution)
    ):  # else the step is being retried
        launch(job)
        storage.write(done, b"")
    steps: dict[str, Status] = {"resolve": "ran", "command": "ran"}
    summary = Summary(
        run_id=run.run_id,
        pipeline=run.pipeline,
        steps=steps,
        output=run.uri(OUTPUT_FOLDER),
    )
    return conclude(run, summary)
