import time

import pytest

from support.runs import settings_for
from tpuflow.core.errors import InputError
from tpuflow.launch import processes
from tpuflow.runs import lock, progress_watchdog
from tpuflow.runs.artifacts import Run
from tpuflow.runs.job import PROGRESS_FILE, Job
from tpuflow.runs.lock import hold_run_lock


def run_in(storage, execution, *changes):
    settings = settings_for("synthetic", storage, *changes)
    return Run(run_id="one", execution=execution, pipeline="train", settings=settings)


@pytest.mark.full
def test_a_lease_keeps_a_second_run_out_until_its_holder_is_gone(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.5)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 4)
    first, second = run_in(f"{s3}/leases", "a"), run_in(f"{s3}/leases", "b")
    with hold_run_lock(first), pytest.raises(InputError, match="still going"):
        hold_run_lock(second).__enter__()
    with hold_run_lock(second):
        pass
    lock._lease(first).write(first.uri("leases", "00000003"))  # as a killed holder leaves it
    began, exits = time.monotonic(), []
    monkeypatch.setattr(lock.os, "_exit", exits.append)
    with hold_run_lock(second):
        assert time.monotonic() - began > 3 and not exits
        with hold_run_lock(second):  # a retry of the same step, whose first try must leave
            time.sleep(3)
    assert exits[0] == 2


def test_a_local_run_stays_out_while_a_job_on_a_platform_works(tmp_path):
    job = Job(kind="train", run=run_in(tmp_path, "a"), dataset="")
    progress_watchdog.ProgressRecord(time=time.time(), mark=1, doing="", is_child=True).write(
        job.uri(PROGRESS_FILE)
    )
    with pytest.raises(InputError, match="still going"):
        processes.launch(job)


def test_the_watchdog_goes_by_progress_and_not_by_signs_of_life(tmp_path, monkeypatch):
    job = Job(kind="train", run=run_in(tmp_path, "a", "launch.stall_minutes=5"), dataset="")
    now, findings = [0], []
    monkeypatch.setattr(progress_watchdog.time, "monotonic", lambda: now[0])
    watchdog = progress_watchdog.Watchdog(job, join_seconds=600)
    for minute in range(1, 30):
        now[0] = 60 * minute
        if minute > 12:
            beat = progress_watchdog.ProgressRecord(
                time=minute, mark=min(minute, 20), doing="step 9", is_child=False
            )
            beat.write(job.uri(PROGRESS_FILE))
        findings += [minute] if "after 'step 9'" in watchdog.finding() else []
    assert findings == [26, 27, 28, 29]
