"""Counts a job's restarts, and ends those that lead nowhere."""

from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.core import progress, storage
from tpuflow.core.errors import GaveUp
from tpuflow.runs.job import OUTPUT_FOLDER, Job


class Restarts:
    def __init__(self, job: Job) -> None:
        self._job, self._count, self._achieved = job, 0, _achieved(job)

    def count(self, cause: str) -> None:
        """Announce a restart, or refuse it after too many with no progress between."""
        limit = self._job.run.settings.launch.max_restarts
        before, self._achieved = self._achieved, _achieved(self._job)
        self._count = self._count + 1 if self._achieved == before else 1
        if self._count > limit:
            raise GaveUp(
                f"The job {self._job.child_name} was lost, and launch.max_restarts allows no more "
                f"than {limit} restarts with no progress between. The run id "
                f"{self._job.run.run_id} resumes it.\n{cause}"
            )
        progress.note(f"Restarting the job, which was lost: {cause}")


def _achieved(job: Job) -> object:
    """Half a checkpoint is no progress, or a save that always hangs would be tried for ever."""
    run = job.run
    saved = [found.step for found in checkpoints(run)]
    written = (
        storage.walk(run.uri(OUTPUT_FOLDER)) if storage.children(run.uri(OUTPUT_FOLDER)) else ()
    )
    return saved, storage.children(run.predictions.uri), set(written)
