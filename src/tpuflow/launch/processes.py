"""Runs a job's workers as processes on this machine, one for each host."""

import contextlib
import glob
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO

from tpuflow.config.hardware import Accelerator
from tpuflow.config.targets import REHEARSE_VARIABLE, current_target
from tpuflow.core import progress
from tpuflow.core.errors import InputError, Interrupted, StartAgain, Stopped, TpuflowError
from tpuflow.core.failure import NO_SPACE
from tpuflow.core.lifeline import Lifeline
from tpuflow.launch import peers
from tpuflow.launch.addresses import free_ports, with_port
from tpuflow.launch.restarts import Restarts
from tpuflow.launch.tails import tail_of
from tpuflow.runs import job as protocol
from tpuflow.runs import progress_watchdog
from tpuflow.runs.job import Job
from tpuflow.runs.lock import still_going

MAX_PROCESSES = 64
LOOPBACK = "127.0.0.1"
JOIN_SECONDS = 300
# On a CPU, each step maps its memory anew. In huge pages that takes far fewer faults.
CPU_VARIABLES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_DEVICE_FILES = {"tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"), "gpu": ("/dev/nvidia[0-9]*",)}


def platform_here(slice_: Accelerator, rehearse: bool) -> str:
    """Return what the workers will run on, or refuse an accelerator that this machine lacks."""
    if slice_.platform == "cpu" or rehearse:
        if slice_.hosts > MAX_PROCESSES:
            raise InputError(
                f"accelerator: {slice_.name} would take {slice_.hosts} processes here, and the "
                f"limit is {MAX_PROCESSES}. Choose a smaller one."
            )
        return "cpu"
    chips = max(len(glob.glob(pattern)) for pattern in _DEVICE_FILES[slice_.platform])
    if slice_.hosts > 1 or chips < slice_.chips:
        raise InputError(
            f"accelerator: this machine has no {slice_.name}. Add --rehearse to play it with CPU "
            "processes, name the hosts of one in launch.hosts, or choose one such as cpu-8."
        )
    if slice_.platform == "tpu" and not importlib.util.find_spec("libtpu"):
        raise InputError(
            "accelerator: using this machine's TPU takes tpuflow's extra `tpu`. Install it, "
            "or set cpu-1."
        )
    return slice_.platform


def launch(job: Job) -> None:
    if progress_watchdog.child_is_alive(job):
        raise still_going(job.run)
    # On a platform nobody is at hand to run it again, so the step restarts workers that it loses.
    restarts, asked_to_stop = Restarts(job) if current_target() else None, threading.Event()
    while True:
        try:
            return _launch_once(job, asked_to_stop)
        except StartAgain:
            continue
        except Interrupted as loss:
            if not restarts or asked_to_stop.is_set():
                raise
            restarts.count(str(loss))


def _launch_once(job: Job, asked_to_stop: threading.Event) -> None:
    slice_ = job.run.settings.hardware
    platform = platform_here(slice_, REHEARSE_VARIABLE in os.environ)
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-P", "-m", protocol.WORKER_MODULE, job.store()]
        environment = {
            protocol.JOIN_SECONDS_VARIABLE: str(JOIN_SECONDS),
            **(CPU_VARIABLES if platform == "cpu" else {}),
            **os.environ,
            **stack.enter_context(Lifeline()).environment,
            "JAX_PLATFORMS": protocol.JAX_PLATFORMS[platform],
            peers.COORDINATOR_VARIABLE: with_port(LOOPBACK, *free_ports(LOOPBACK, 1)),
        }
        # In a pod, the workers' output is the step's log. Locally it is kept for a crash.
        log = None
        if progress.EVENTS_VARIABLE in os.environ:
            log = stack.enter_context(tempfile.TemporaryFile())
        workers = []
        for host in range(slice_.hosts):
            variables = environment | {peers.HOST_VARIABLE: str(host)}
            workers.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].kill)

        def pass_on(*_: object) -> None:
            """A step that is told to stop lets its workers save first."""
            asked_to_stop.set()
            for worker in workers:
                worker.terminate()

        before = signal.signal(signal.SIGTERM, pass_on)
        stack.callback(signal.signal, signal.SIGTERM, before)
        watchdog = progress_watchdog.Watchdog(job, JOIN_SECONDS)
        while (codes := [worker.poll() for worker in workers]) != [0] * len(workers):
            if StartAgain.exit_status in codes:
                raise StartAgain
            if job.kind == protocol.COMMAND and Stopped.exit_status in codes:
                pass_on()  # one host may save for all, and its process reaper limits how long
                for worker in workers:
                    worker.wait()
            if code := next(filter(None, codes), None):
                raise _explain(job, codes.index(code), code, log)
            if stall := watchdog.finding():
                raise Interrupted(f"{stall} {_again(job)}\n{_tail(log)}".strip())
            time.sleep(0.05)


def _explain(job: Job, host: int, code: int, log: IO[bytes] | None) -> TpuflowError:
    if failure := job.first_failure():
        return failure.error()
    if "No space left" in _tail(log):  # so the worker could not write its failure down
        return TpuflowError(NO_SPACE.format(job.run.settings.storage))
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    if code == -signal.SIGKILL:
        how += ", which often means that memory ran out"
    kind = TpuflowError if protocol.is_fault(code) else Interrupted
    kind = Stopped if code == Stopped.exit_status else kind
    return kind(f"Worker {host} {how}. {_again(job)}\n{_tail(log)}".strip())


def _again(job: Job) -> str:
    return "" if current_target() else f"Run again with the run id {job.run.run_id} to go on."


def _tail(log: IO[bytes] | None) -> str:
    return tail_of(log, 4000) if log else ""
