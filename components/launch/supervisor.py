"""Sees a child job through: adopts or creates it, waits, and restarts it after preemption."""

import contextlib
import signal
import time
from collections.abc import Iterator

from tpuflow.components.checkpoint.catalogue import checkpoints
from tpuflow.components.launch import heartbeat, log_relay, pulse
from tpuflow.components.launch.job import JOIN_SECONDS, OUTPUT_FOLDER, PULSE_FILE, Job
from tpuflow.components.launch.platforms import Child, Sighting
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError, Stopped, TpuflowError
from tpuflow.core.service_calls import ServiceError

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.5, 15
OUTAGE_SECONDS = 1800  # the workers go on while a control plane is upgraded
REMINDER_SECONDS = 600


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


def _is_mine(job: Job, seen: Sighting) -> bool:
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
        storage.remove(job.uri(PULSE_FILE))
    except (ServiceError, OSError) as error:
        progress.note(f"The job was not removed, and will end by itself. {error}")


def _see_through(job: Job, child: Child) -> None:
    limit, restarts, achieved = job.run.settings.launch.max_restarts, 0, _achieved(job)
    again = f"Start again with the run id {job.run.run_id} to go on."
    while (ended := _wait(job, child)).phase != "succeeded":
        if ended.phase == "failed":
            raise TpuflowError(f"The job {job.child_name} failed. {again}\n{ended.detail}")
        before, achieved = achieved, _achieved(job)
        restarts = restarts + 1 if achieved == before else 1
        if restarts > limit:
            raise TpuflowError(
                f"The job {job.child_name} was lost, and launch.max_restarts allows no more than "
                f"{limit} restarts with no progress between. {again}\n{ended.detail}"
            )
        progress.note(f"Restarting the job, which was lost: {ended.detail}")
        _start(job, child)


def _achieved(job: Job) -> object:
    """Half a checkpoint is no progress, or a save that always hangs would be tried for ever."""
    run = job.run
    saved = [found.step for found in checkpoints(run)]
    written = (
        storage.walk(run.uri(OUTPUT_FOLDER)) if storage.children(run.uri(OUTPUT_FOLDER)) else ()
    )
    return saved, storage.children(run.layout.predictions(run.run_id)), set(written)


def _wait(job: Job, child: Child) -> Sighting:
    hours = job.run.settings.launch.wait_hours
    waiting_since = said_at = time.monotonic()
    said, watchdog = "", None
    for seen in _sightings(job, child):
        now = time.monotonic()
        if not seen.active:
            return seen
        if seen.phase == "running":
            waiting_since, watchdog = now, watchdog or pulse.Watchdog(job, JOIN_SECONDS)
            if stall := watchdog.finding():
                return Sighting("lost", stall)
        elif now - waiting_since > hours * 3600:
            raise TpuflowError(
                f"Gave up waiting for {job.run.settings.accelerator} after {hours:g} hours: "
                f"{seen.detail}\nRaise launch.wait_hours, or choose other capacity."
            )
        text = f"Waiting: {seen.detail}" if seen.phase == "waiting" else "The workers are running"
        if text != said or (seen.phase == "waiting" and now - said_at > REMINDER_SECONDS):
            progress.note(text)
            said, said_at = text, now
    raise AssertionError("sightings never end")


def _sightings(job: Job, child: Child) -> Iterator[Sighting]:
    delay, answered = FIRST_POLL_SECONDS, time.monotonic()
    while True:
        try:
            seen = child.look()
            child.renew()
            log_relay.relay(job)
            failure = job.first_failure()
        except (ServiceError, OSError) as error:
            lasting = isinstance(error, ServiceError) and not error.may_pass
            if lasting or time.monotonic() - answered > OUTAGE_SECONDS:
                raise
        else:
            if failure and not (seen and seen.preempted):  # which may well be what it met
                raise failure.error()
            answered = time.monotonic()
            yield seen or Sighting("failed", "It was deleted or cancelled.")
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
