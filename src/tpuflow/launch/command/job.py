"""The job that runs the user's command on this host, and passes on what it prints."""

import collections
import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
import time
from typing import IO

from tpuflow.core import progress, storage
from tpuflow.core.errors import Interrupted, TpuflowError
from tpuflow.core.user_code import CODE_PATH_VARIABLE
from tpuflow.launch import reaper
from tpuflow.launch.command.environment import environment_for
from tpuflow.launch.command.rendezvous import meet, part
from tpuflow.launch.peers import Peers
from tpuflow.runs import progress_watchdog
from tpuflow.runs.job import ATTEMPT_FOLDER, OUTPUT_FOLDER, Job

SHOWN_LINES, MAX_LINE = 20, 10_000
BAR_SECONDS = 10


def work(job: Job, peers: Peers | None, is_child: bool) -> None:
    meeting, run = meet(job, peers), job.run
    progress_watchdog.start(job, meeting.own == 0, is_child)
    if storage.is_local(run.uri()):
        os.makedirs(run.uri(OUTPUT_FOLDER), exist_ok=True)
    folder, stopped = os.environ.get(CODE_PATH_VARIABLE, ""), job.uri(ATTEMPT_FOLDER, "stopped")
    program = subprocess.Popen(
        [sys.executable, "-P", "-m", reaper.MODULE, "sh", "-c", run.settings.command],
        env=environment_for(run, meeting),
        cwd=folder if os.path.isdir(folder) else None,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    asked, last = threading.Event(), collections.deque[str](maxlen=SHOWN_LINES)
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    progress.tell_runner("saver", pid=os.getpid())
    speaker = f"[host {meeting.own}] " if len(meeting.hosts) > 1 and not is_child else ""
    reader = threading.Thread(target=_pass_on, args=(program.stdout, speaker, last), daemon=True)
    reader.start()
    while program.poll() is None and not asked.wait(0.1):
        progress.mark("running the command")  # which may rightly be silent for hours
    if asked.is_set():
        with contextlib.suppress(OSError):  # first, so that the others know why they fail
            storage.write(stopped, b"")
        program.terminate()
    status = program.wait()
    reader.join(5)
    if status == Interrupted.exit_status:
        storage.write(stopped, b"")
    progress.tell_runner("saver gone", pid=os.getpid())
    if status and len(meeting.hosts) > 1 and not asked.is_set():
        time.sleep(1)  # for the word of a host that is leaving, which would be the cause
    if asked.is_set() or (status and storage.is_file(stopped)):
        raise Interrupted("The command was stopped before its end.")
    if status:
        how = f"exited with {status}"
        if status - 128 in signal.valid_signals():
            how = f"was ended by signal {status - 128} ({signal.strsignal(status - 128)})"
        raise TpuflowError("\n".join([f"The command {how} on host {meeting.own}.", *last]))
    if is_child and not part(job, meeting, lambda: asked.is_set() or storage.is_file(stopped)):
        raise Interrupted("The command was stopped before its end on another host.")


def _pass_on(output: IO[bytes], speaker: str, last: collections.deque[str]) -> None:
    """A progress bar, which rewrites its line, is shown now and then."""
    text, shown = io.TextIOWrapper(output, "utf-8", "replace", newline=""), 0.0
    while line := text.readline(MAX_LINE):
        if line.endswith("\r"):
            if not line.strip() or time.monotonic() - shown < BAR_SECONDS:
                continue
            shown = time.monotonic()
        last.append(line.rstrip())
        progress.note(speaker + last[-1])
