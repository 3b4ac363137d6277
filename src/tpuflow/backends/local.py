"""Executes compiled YAML on this machine with `kfp.local`, and passes on what the steps say."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tpuflow.config import dates, locations, run_form
from tpuflow.config.pipeline_kinds import kind_of
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.config.targets import JOB_VARIABLE, REHEARSE_VARIABLE
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.failure import NO_SPACE, Explanation, Failure
from tpuflow.core.lifeline import Lifeline
from tpuflow.core.offline import offline_environment
from tpuflow.core.progress import EVENTS_VARIABLE
from tpuflow.launch.processes import platform_here
from tpuflow.preflight import checks
from tpuflow.runs import failures
from tpuflow.runs.artifacts import Run
from tpuflow.runs.log_book import LogBook
from tpuflow.runs.summary import Summary

Event = dict[str, Any]
LEAST_FREE_BYTES = 2**20
_RUNNER_MODULE = "tpuflow.backends.kfp_local"


def run(
    settings: Settings,
    pipeline: str,
    run_id: str,
    *,
    date: str,
    rehearse: bool,
    on_event: Callable[[Event], None],
    stop: threading.Event,
) -> Summary:
    """Once `stop` is set, training saves its step, and KeyboardInterrupt is raised.

    It stands in for the exit handler, which a failure here does not wait for.
    """
    book, job_id = LogBook(), secrets.token_hex(8)
    notifies = bool(settings.notify.webhook) and not rehearse
    if notifies:
        checks.check_given(settings, trains=False)
        checks.check_webhook(settings, "")

    def hear(event: Event) -> None:
        if event["kind"] == "recorded":
            return book.open(Run.model_validate_json(event["run"]))
        book.add(event)
        on_event(event)

    def notify(cause: str) -> list[str]:
        from tpuflow.components.notify.work import send_all

        try:
            send_all(
                settings,
                pipeline,
                job_id,
                bool(cause),
                Explanation(book.step, cause, False),
                run_id,
            )
        except (TpuflowError, OSError) as error:
            hear({"kind": "note", "text": f"Warning: {(said := f'Nobody was notified. {error}')}"})
            return [said]
        return []

    with contextlib.closing(book):
        try:
            summary = _run(settings, pipeline, run_id, date, job_id, rehearse, hear, stop)
        except (TpuflowError, OSError, KeyboardInterrupt) as error:
            is_stopped = stop.is_set() or isinstance(error, KeyboardInterrupt)
            said = "Stopped." if is_stopped else Failure.of(error).message
            book.add({"kind": "note", "text": said if is_stopped else f"Error: {said}"})
            if book.run and (is_stopped or not failures.error_of(book.run)):
                failures.keep(book.run, book.step, said, is_stopped)
            if notifies and not is_stopped:
                notify(said)
            raise
        unsent = notify("") if notifies else []
    return summary.model_copy(update={"warnings": (*summary.warnings, *unsent)})


def _run(
    settings: Settings,
    pipeline: str,
    run_id: str,
    date: str,
    job_id: str,
    rehearse: bool,
    on_event: Callable[[Event], None],
    stop: threading.Event,
) -> Summary:
    settings = settings.for_pipeline(pipeline)
    checks.check_settings(settings, pipeline)
    checks.check_name("run id", run_id)
    date = date and str(dates.parse("--date", date, settings.timezone))
    if settings.is_open and not rehearse:
        raise InputError(
            f"accelerator: {settings.accelerator} is chosen among slices that this machine lacks. "
            "Add --rehearse to play the choice with CPU processes, or name one such as cpu-8."
        )
    jobs = map(settings.for_job, kind_of(pipeline).jobs)
    platforms = {_platform(job, rehearse) for job in jobs}
    # One task already takes all of this machine's cores, and one trial its accelerator.
    here = {"launch.prepare_tasks": settings.launch.prepare_tasks or 1}
    here |= {} if platforms == {"cpu"} else {"sweep.parallel": 1}
    settings = settings_from(settings.model_dump(), here.items())
    schemes = locations.schemes(settings)
    if schemes == {""}:
        checks.check_sources(settings, pipeline)
    environment = offline_environment(schemes, "tpu" in platforms, settings.vertex.has_registry)
    environment[JOB_VARIABLE] = job_id
    if rehearse:
        environment[REHEARSE_VARIABLE] = "1"
    from tpuflow.pipelines.compiler import compile_pipeline  # after the checks: KFP loads slowly

    summary = None
    with _temporary(_safe_for_kfp()) as folder, _temporary(None) as scratch:
        environment["TMPDIR"] = scratch  # so that what killed steps leave there goes too
        compiled = Path(folder, "pipeline.yaml")
        # For Vertex, since that has no Kubernetes in it.
        compile_pipeline(settings, pipeline, "vertex", compiled, may_notify=False)
        arguments = {"run_id": run_form.shield(run_id), "run_date": date}
        with contextlib.closing(_execute(compiled, arguments, environment, stop)) as events:
            for event in events:
                if event["kind"] == "summary":
                    summary = Summary.model_validate_json(event["text"])
                else:
                    on_event(event)
        if not summary:
            _check_room(folder)
    assert summary
    return summary


def _temporary(parent: str | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tpuflow-", dir=parent, ignore_cleanup_errors=True)


def _safe_for_kfp() -> str:
    """KFP rewrites some words in its paths, and puts one into a shell command without quotes."""
    usual = tempfile.gettempdir()
    return usual if usual == shlex.quote(usual) == run_form.shield(usual) else "/tmp"


def _platform(job: Settings, rehearse: bool) -> str:
    if job.launch.hosts and not rehearse:
        return "ssh"
    return "cpu" if job.is_open else platform_here(job.hardware, rehearse)


def _execute(
    compiled: Path,
    arguments: Mapping[str, Any],
    environment: Mapping[str, str],
    stop: threading.Event,
) -> Generator[Event, None, None]:
    """Run KFP in a process of its own, which keeps its logging and its exits out of this one."""
    events_file, log_file = compiled.with_name("events"), compiled.with_name("log")
    events_file.touch()
    command = [sys.executable, "-m", _RUNNER_MODULE, str(compiled), json.dumps(arguments)]
    with Lifeline() as lifeline, events_file.open("rb") as events, log_file.open("wb") as log:
        variables = {
            **os.environ,
            **environment,
            **lifeline.environment,
            EVENTS_VARIABLE: str(events_file),
            "PYTHONSAFEPATH": "1",  # so that no file in the user's folder hides a module
            "PYTHONUTF8": "1",
        }
        runner = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches us alone, and the lifeline ends the rest
        )
        try:
            for event in _follow(events, runner, stop):
                if event["kind"] == "failure":
                    raise Failure(message=event["text"], exit_status=event["exit_status"]).error()
                yield event
        finally:
            lifeline.cut()
            runner.wait()
    if runner.returncode:
        _check_room(str(compiled.parent))
        tail = log_file.read_text(errors="replace")[-4000:]
        raise TpuflowError(f"A step ended without saying why. The end of its log:\n{tail}")


def _follow(
    events: BinaryIO, runner: subprocess.Popen[bytes], stop: threading.Event
) -> Iterator[Event]:
    unfinished, savers, asked = b"", set[int](), set[int]()  # workers that save on SIGTERM
    while True:
        ended = runner.poll() is not None
        *lines, unfinished = (unfinished + events.read()).split(b"\n")
        for event in _whole_events(lines):
            if event["kind"] == "saver":
                savers.add(event["pid"])
            elif event["kind"] == "saver gone":
                savers.discard(event["pid"])
            elif event["kind"] != "failure" or not (asked and savers):  # others are still saving
                yield event
        if ended:
            return
        if stop.is_set() and not savers:
            raise KeyboardInterrupt
        if stop.is_set():
            if not asked:
                yield {"kind": "note", "text": "Saving first. Interrupt again to stop at once."}
            for saver in list(savers):
                try:
                    os.kill(saver, 0 if saver in asked else signal.SIGTERM)  # 0 only looks
                except ProcessLookupError:
                    savers.discard(saver)
                asked.add(saver)
        time.sleep(0.05)


def _whole_events(lines: list[bytes]) -> Iterator[Event]:
    for line in lines:
        try:
            event = json.loads(line)
        except ValueError:  # a full disk has cut it short
            continue
        yield event


def _check_room(folder: str) -> None:
    """Where there is none, a step cannot even say so."""
    if shutil.disk_usage(folder).free < LEAST_FREE_BYTES:
        raise TpuflowError(NO_SPACE.format(os.path.dirname(folder)))
