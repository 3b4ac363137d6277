"""The step that watches a job on Vertex, under a clock that the test moves."""

import itertools
import types

import pytest

from support.runs import settings_for
from support.steps import TWO_HOSTS
from support.vertex_server import VertexServer
from tpuflow.core import storage
from tpuflow.core.errors import GaveUp, Interrupted, TpuflowError
from tpuflow.launch import log_relay, supervisor
from tpuflow.launch.command.rendezvous import meet
from tpuflow.launch.peers import Peers
from tpuflow.launch.vertex import child_job
from tpuflow.runs.artifacts import Run
from tpuflow.runs.job import Job

FAILED, SUCCEEDED = {"state": "JOB_STATE_FAILED"}, {"state": "JOB_STATE_SUCCEEDED"}
STOCKOUT = FAILED | {"error": {"code": 8, "message": "Resources are insufficient in region: a."}}


@pytest.fixture
def server():
    with VertexServer() as started:
        yield started


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds
        clock.on_tick()

    clock = types.SimpleNamespace(now=0, sleep=sleep, on_tick=lambda: None)
    clock.time = clock.monotonic = lambda: clock.now
    for module in (supervisor, child_job, log_relay):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def job_with(server, tmp_path):
    def build(*changes):
        settings = settings_for("", tmp_path, *TWO_HOSTS, *server.settings, *changes)
        run = Run(run_id="one", execution="e", pipeline="train", settings=settings)
        return Job(kind="train", run=run, dataset="")

    return build


def watch(job):
    supervisor.supervise(job, child_job.ChildJob(job), knows_last_end=False)


def test_a_stockout_is_a_wait_with_back_off_and_no_restart(server, clock, job_with):
    began = []

    def end_the_job():
        if len(server.jobs) > len(began):
            began.append(clock.now)
            server.jobs[-1] |= STOCKOUT if len(began) < 14 else SUCCEEDED

    clock.on_tick = end_the_job
    watch(job_with("launch.max_restarts=1"))
    pauses = [int(later - earlier) for earlier, later in itertools.pairwise(began)]
    assert pauses == [30, 60, 120, 240, 480, *[900] * 8]


def test_stockouts_count_against_the_hours_of_waiting(server, clock, job_with):
    clock.on_tick = lambda: server.jobs[-1].update(STOCKOUT)
    with pytest.raises(GaveUp, match="after 1 hours: Resources are insufficient"):
        watch(job_with("launch.wait_hours=1"))
    assert clock.now == pytest.approx(3600, abs=1)


@pytest.mark.parametrize(("message", "jobs"), [("Internal error", 2), ("non-zero status of 1", 1)])
def test_a_failed_jobs_error_is_awaited(server, clock, job_with, message, jobs):
    def fail_and_later_say_why():
        server.jobs[0] |= FAILED | ({"error": {"message": message}} if clock.now > 70 else {})
        for job in server.jobs[1:]:
            assert clock.now > 70
            job |= SUCCEEDED

    clock.on_tick = fail_and_later_say_why
    if jobs == 1:
        with pytest.raises(TpuflowError, match=message):
            watch(job_with())
    else:
        watch(job_with())
    assert len(server.jobs) == jobs


def test_a_worker_that_is_restarted_alone_restarts_the_job(server, clock, job_with):
    job, first_host = job_with("accelerator=v5e-4"), Peers("127.0.0.1:1", 0)

    def start_the_worker():
        meet(job, first_host)  # which a new job's worker can, because the stale files are gone
        if len(server.jobs) > 1:
            server.jobs[-1] |= SUCCEEDED
            return
        with pytest.raises(Interrupted, match="restarted alone"):
            meet(job, first_host)

    clock.on_tick = start_the_worker
    watch(job)
    assert [job["state"] for job in server.jobs] == ["JOB_STATE_CANCELLED", "JOB_STATE_SUCCEEDED"]


def test_a_pass_over_the_logs_of_64_hosts_is_bounded_and_loses_no_line(
    clock, job_with, monkeypatch, capsys
):
    job, read = job_with(), storage.read
    lines = [(f"{batch:020}-{host}", host) for batch in range(10) for host in range(64)]
    for name, _ in lines:
        storage.write(job.uri("log", name), name.encode())
    monkeypatch.setattr(storage, "read", lambda uri: clock.sleep(0.1) or read(uri))
    log_relay.relay(job)
    assert clock.now < 10 and storage.children(job.uri("log"))
    log_relay.relay(job, log_relay.LAST_PASS_SECONDS)
    said = capsys.readouterr().err.splitlines()
    assert said == [f"[worker {host}] {name}" for name, host in sorted(lines)]
