"""Runs a job: as processes here, through SSH, or as a child job of a step on a platform."""

import contextlib
import os
import time

from tpuflow.config import targets
from tpuflow.core import storage
from tpuflow.core.errors import Interrupted, TpuflowError
from tpuflow.core.failure import Failure
from tpuflow.core.manifests import Manifest
from tpuflow.core.service_calls import ServiceError
from tpuflow.launch import platforms, processes
from tpuflow.launch.ssh.child_job import SshJob
from tpuflow.launch.supervisor import supervise
from tpuflow.runs.artifacts import Run
from tpuflow.runs.job import Job
from tpuflow.runs.lock import hold_run_lock, still_going
from tpuflow.runs.recipe import recipe_of

# Long enough for KFP's own retries. A later one is a person's, who may have mended the cause.
SETTLED_SECONDS = 600


class Settled(Manifest):
    """KFP retries a step whatever went wrong, but a fault must not queue for chips again."""

    FORMAT = "settled"

    failure: Failure
    time: float


def launch(job: Job) -> None:
    run = job.run
    with hold_run_lock(run):
        # Between steps the lock is free, and of two starts with other settings the later wins.
        latest = Run.find(run.uri("run.json")) or run
        if batch := run.settings.train.batch_size:  # which the data may have decided since
            latest = latest.with_defaults({"train.batch_size": batch})
        if (recipe_of(latest), latest.pretrained) != (recipe_of(run), run.pretrained):
            raise still_going(run)
        _launch(job.on_its_accelerator())


def _launch(job: Job) -> None:
    settled = Settled.find(_settled_uri(job))
    if settled and time.time() - settled.time < SETTLED_SECONDS:
        raise settled.failure.error()
    try:
        if child := _child(job):
            supervise(job, child, knows_last_end=bool(settled))
        else:
            processes.launch(job)
    except (ServiceError, Interrupted):
        raise
    except TpuflowError as error:
        with contextlib.suppress(OSError):  # a full disk may be the very fault
            Settled(failure=Failure.of(error), time=time.time()).write(_settled_uri(job))
        raise
    if settled:
        job.remove(_settled_uri(job).removeprefix(job.uri("")))


def is_unfinished(job: Job) -> bool:
    """Whether an earlier attempt at this step left the job going, or saw it fail."""
    job = job.on_its_accelerator()
    child = _child(job)
    seen = child.look() if child else None
    return bool(seen and seen.active) or storage.is_file(_settled_uri(job))


def _settled_uri(job: Job) -> str:
    return job.uri("settled", f"{job.run.execution}-{job.work}.json")


def _child(job: Job) -> platforms.Child | None:
    target = targets.current_target()
    if not target and job.run.settings.launch.hosts and targets.REHEARSE_VARIABLE not in os.environ:
        return SshJob(job)
    if not target or job.run.settings.hardware.platform == "cpu":
        return None
    return platforms.platform(target).child(job)
