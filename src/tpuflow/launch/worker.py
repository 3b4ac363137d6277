"""The one entry point of every worker: `python -m tpuflow.launch.worker JOB_URI`."""

import contextlib
import gc
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from tpuflow.config.hardware import Accelerator
from tpuflow.core import lifeline, progress
from tpuflow.core.errors import InputError, Interrupted
from tpuflow.core.failure import Failure
from tpuflow.core.outages import is_loss
from tpuflow.core.version import check_version
from tpuflow.launch import heartbeat, log_relay
from tpuflow.launch.peers import Peers, find_peers
from tpuflow.launch.reaper import SAVE_SECONDS
from tpuflow.runs import progress_watchdog
from tpuflow.runs.job import (
    CHILD_FLAG,
    COMMAND,
    JAX_PLATFORMS,
    Job,
    join_seconds,
)

JOBS = {
    "train": "tpuflow.training.job:work",
    "evaluate": "tpuflow.inference.evaluate_job:work",
    "predict": "tpuflow.inference.predict_job:work",
}
COMMAND_JOB = "tpuflow.launch.command.job:work"  # which leaves the chips to its program
_before_exit: list[Callable[[], None]] = []


def main(job_uri: str, is_child: bool) -> NoReturn:
    lifeline.follow()
    try:
        job = Job.read(job_uri)
    except FileNotFoundError:
        sys.exit(f"This host does not see {job_uri}. Set storage to a bucket or a shared folder.")
    except OSError as error:
        print(f"Cannot read the job: {error}", file=sys.stderr)
        sys.exit(Interrupted.exit_status if is_loss(error) else 1)
    # As a container's first process, a worker would otherwise be deaf to it.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(Interrupted.exit_status))
    try:
        check_version(job.version)
        slice_ = job.run.settings.hardware
        os.environ.setdefault("JAX_PLATFORMS", JAX_PLATFORMS[slice_.platform])
        peers = find_peers(slice_)
        if is_child:
            _report_to_launcher(job, str(peers.host) if peers else socket.gethostname())
        if job.kind == COMMAND:
            pkgutil.resolve_name(COMMAND_JOB)(job, peers, is_child)
        else:
            _work(job, peers, is_child)
    except Exception as error:
        _fail(job, error)
    _say_the_rest()
    sys.exit(0)


def _report_to_launcher(job: Job, host: str) -> None:
    gone = Interrupted("The step that launched this job is gone, so the job ends.")
    _before_exit.append(log_relay.Sender(job, host).send)
    if not heartbeat.is_fresh(job):  # cancelled while it queued
        raise gone

    def leave() -> None:
        from tpuflow.engine import interruption

        if job.kind == COMMAND or interruption.is_watched():
            print(gone, file=sys.stderr)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(SAVE_SECONDS)
        _fail(job, gone)

    heartbeat.watch(job, leave)


def _work(job: Job, peers: Peers | None, is_child: bool) -> None:
    gc.disable()  # for imports, which make many objects and no garbage
    import jax

    from tpuflow.engine import compilations, hosts
    from tpuflow.parallel.sharding import make_mesh

    settings = job.run.settings
    slice_ = settings.hardware
    if os.environ["JAX_PLATFORMS"] == "cpu":
        jax.config.update("jax_num_cpu_devices", slice_.devices_per_host)
    if slice_.hosts > 1:
        # A program holds the Python stack that first called it. Hosts that come to it by different
        # paths, as an idle one does, would run different programs, whose collectives never meet.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        _join(job, slice_, peers)
    if not hosts.is_leader():
        progress.mute()
    progress_watchdog.start(job, hosts.is_leader(), is_child)
    devices = jax.devices()
    if len(devices) < slice_.devices:
        raise InputError(
            f"accelerator: {slice_.name} has {slice_.devices} devices, but the workers found "
            f"{len(devices)} of the kind {devices[0].device_kind}. Name the one that they run on."
        )
    mesh = make_mesh(settings.mesh_shape, devices[: slice_.devices], slice_.slices)
    work = pkgutil.resolve_name(JOBS[job.kind])
    gc.freeze()
    gc.enable()
    with compilations.cached(job.run):
        work(job, mesh)
    hosts.barrier("done")


def _join(job: Job, slice_: Accelerator, peers: Peers | None) -> None:
    import jax

    seconds = join_seconds()
    late = Interrupted(
        f"{slice_.name} has {slice_.hosts} hosts, but they had not all started after {seconds} s. "
        "Look for a worker that failed or found no node."
    )
    # JAX ends the process without a word that we could pass on, so we give up before it does.
    alarm = threading.Timer(seconds, _fail, (job, late))
    alarm.daemon = True
    alarm.start()
    if peers:
        on_loopback = peers.coordinator.startswith("127.")
        jax.distributed.initialize(
            peers.coordinator,
            slice_.hosts,
            peers.host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=peers.coordinator if on_loopback else None,
            initialization_timeout=seconds + 60,
        )
    else:
        jax.distributed.initialize(initialization_timeout=seconds + 60)
    alarm.cancel()


def _fail(job: Job, error: Exception) -> NoReturn:
    """Leave a failure for the launcher, unless starting the job again may help."""
    if not isinstance(error, Interrupted) and is_loss(error):
        error = Interrupted(f"Lost touch with another host or with storage: {error}")
    failure = Failure.of(error)
    try:
        with contextlib.suppress(OSError):  # the log's disk may be full
            print(failure.message, file=sys.stderr, flush=True)
            _say_the_rest()
        if not isinstance(error, Interrupted):
            failure.write(job.uri("failures", f"{time.time_ns()}-{os.getpid()}.json"))
    finally:
        os._exit(failure.exit_status)  # a normal exit would wait for the other hosts


def _say_the_rest() -> None:
    for action in _before_exit:
        action()


if __name__ == "__main__":
    main(sys.argv[1], CHILD_FLAG in sys.argv[2:])
