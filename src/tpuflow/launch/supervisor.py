"""Sees a child job through: adopts or creates it, waits, and restarts it after preemption."""

import contextlib
import signal
import time
from collections.abc import Iterator

from tpuflow.core import progress, storage
from tpuflow.core.errors import GaveUp, InputError, Stopped, TpuflowError
from tpuflow.core.service_calls import ServiceError
from tpuflow.launch import heartbeat, log_relay
from tpuflow.launch.platforms import RUNNING, WAITING, Child, JobStatus
from tpuflow.launch.restarts import Restarts
from tpuflow.runs import progress_watchdog
from tpuflow.runs.job import ATTEMPT_FOLDER, JOIN_SECONDS, PROGRESS_FILE, RESTARTED_FILE, Job

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.5, 15
OUTAGE_SECONDS = 1800  # the workers go on while a control plane is upgraded
REMINDER_SECONDS = 600
FIRST_STOCKOUT_SECONDS, LAST_STOCKOUT_SECONDS = 30, 900


def supervise(job: Job, child: Child, knows_last_end: bool) -> None:
    seen = child.look()
    if seen and not seen.active and knows_last_end:
        seen = None
    if seen and seen.active and seen.work != job.work and heartbeat.is_beating(job):
        raise InputError(
            f"The run {job.run.run_id} is still going with other settings, as the job "
            f"{job.child_name}. Cancel it, or use a new run id."
        )
    with heartbeat.beating(job), _cancelling_on_sigterm(child):
        try:
            if seen and _is_mine(job, seen):
                progress.note(f"Adopting the job {job.child_name}")
            else:
                _start(job, child)
            _see_through(job, child)
        except ServiceError:
            raise  # the job may be well, and a retried step adopts it
        except TpuflowError:
            _tidy(job, child)
            raise
        _tidy(job, child)


def _is_mine(job: Job, seen: JobStatus) -> bool:
    """An ended job counts only if this execution made it, and so has yet to learn how it ended."""
    return seen.work == job.work and (seen.active or seen.execution == job.run.execution)


def _start(job: Job, child: Child) -> None:
    child.remove()
    job.store()
    child.create()
    progress.note(f"Created the job {job.child_name} on {job.run.settings.accelerator}")


def _tidy(job: Job, child: Child) -> None:
    try:
        child.remove()
        log_relay.relay(job, log_relay.LAST_PASS_SECONDS)
        job.remove(PROGRESS_FILE)
    except (ServiceError, OSError) as error:
        progress.note(f"The job was not removed, and will end by itself. {error}")


def _see_through(job: Job, child: Child) -> None:
    restarts, waiting_since, pause = Restarts(job), time.monotonic(), FIRST_STOCKOUT_SECONDS
    while (ended := _wait(job, child, waiting_since)).phase != "succeeded":
        if ended.phase == "failed":
            raise TpuflowError(f"The job {job.child_name} failed.\n{ended.detail}")
        if ended.phase == "stockout":
            progress.note(f"{WAITING}{ended.detail} The next try is in {pause:g} s.")
            time.sleep(min(pause, _patience(job, waiting_since, ended)))
            _patience(job, waiting_since, ended)
            pause = min(LAST_STOCKOUT_SECONDS, 2 * pause)
        else:
            restarts.count(ended.detail)
            waiting_since, pause = time.monotonic(), FIRST_STOCKOUT_SECONDS
        _start(job, child)


def _patience(job: Job, waiting_since: float, seen: JobStatus) -> float:
    """Return how many more seconds the job may wait, or give up."""
    settings = job.run.settings
    if (left := waiting_since + settings.launch.wait_hours * 3600 - time.monotonic()) <= 0:
        raise GaveUp(
            f"Gave up waiting for {settings.accelerator} after {settings.launch.wait_hours:g} "
            f"hours: {seen.detail}\nRaise launch.wait_hours, or choose other capacity."
        )
    return left


def _wait(job: Job, child: Child, waiting_since: float) -> JobStatus:
    said, said_at, watchdog = "", time.monotonic(), None
    for seen in _statuses(job, child):
        now = time.monotonic()
        if not seen.active:
            return seen
        if seen.phase == "running":
            waiting_since, watchdog = now, watchdog or progress_watchdog.Watchdog(job, JOIN_SECONDS)
            if stall := watchdog.finding():
                return JobStatus("lost", stall)
        else:
            _patience(job, waiting_since, seen)
        text = f"{WAITING}{seen.detail}" if seen.phase == "waiting" else RUNNING
        if text != said or (seen.phase == "waiting" and now - said_at > REMINDER_SECONDS):
            progress.note(text)
            said, said_at = text, now
    raise AssertionError("sightings never end")


def _statuses(job: Job, child: Child) -> Iterator[JobStatus]:
    delay, answered = FIRST_POLL_SECONDS, time.monotonic()
    while True:
        try:
            seen = child.look()
            child.renew()
            log_relay.relay(job)
            failure = job.first_failure()
            is_stale = storage.is_file(job.uri(ATTEMPT_FOLDER, RESTARTED_FILE))
        except (ServiceError, OSError) as error:
            lasting = isinstance(error, ServiceError) and not error.may_pass
            if lasting or time.monotonic() - answered > OUTAGE_SECONDS:
                raise
        else:
            if failure and not (seen and seen.preempted):  # which may well be what it met
                raise failure.error()
            answered = time.monotonic()
            if seen and is_stale:
                seen = JobStatus("lost", "The platform restarted a worker without its peers.")
            yield seen or JobStatus("failed", "It was deleted or cancelled.")
        time.sleep(delay)
        delay = min(LAST_POLL_SECONDS, delay * 1.1)


@contextlib.contextmanager
def _cancelling_on_sigterm(child: Child) -> Iterator[None]:
    def cancel(*_: object) -> None:
        raise Stopped("The step was cancelled, and so was its job.")

    if not child.CANCEL_ON_SIGTERM:
        yield
        return
    before = signal.signal(signal.SIGTERM, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
