"""Runs a job: as processes here, or as a child job where the step runs on a platform."""

from tpuflow.components.launch import platforms, processes
from tpuflow.components.launch.job import Job
from tpuflow.components.launch.supervisor import supervise
from tpuflow.core.errors import Interrupted, TpuflowError
from tpuflow.core.failure import Failure
from tpuflow.core.service_calls import ServiceError


def launch(job: Job) -> None:
    job = job.on_its_accelerator()
    # KFP retries a step whatever went wrong, but a fault must not queue for chips again.
    settled = job.uri("settled", f"{job.run.execution}-{job.work}.json")
    if failure := Failure.find(settled):
        raise failure.error()
    try:
        if child := _child(job):
            supervise(job, child)
        else:
            processes.launch(job)
    except (ServiceError, Interrupted):
        raise
    except TpuflowError as error:
        Failure.of(error).write(settled)
        raise


def is_running(job: Job) -> bool:
    child = _child(job.on_its_accelerator())
    seen = child.look() if child else None
    return bool(seen and seen.active)


def _child(job: Job) -> platforms.Child | None:
    target = platforms.current_target()
    if not target or job.run.settings.hardware.platform == "cpu":
        return None
    return platforms.platform(target).child(job)
