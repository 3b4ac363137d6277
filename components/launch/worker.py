"""The one entry point of every worker: `python -m tpuflow.components.launch.worker JOB_URI`."""

import os
import pkgutil
import sys
import threading
import time
from typing import NoReturn

from tpuflow.components.launch.job import (
    COORDINATOR_VARIABLE,
    HOST_VARIABLE,
    JOIN_SECONDS_VARIABLE,
    Job,
)
from tpuflow.core import lifeline, progress
from tpuflow.core.errors import InputError, Interrupted, TpuflowError
from tpuflow.core.failure import Failure
from tpuflow.core.hardware import Accelerator

JOBS = {
    "train": "tpuflow.components.train.job:work",
    "evaluate": "tpuflow.components.evaluate.job:work",
    "predict": "tpuflow.components.predict.job:work",
}
JOIN_SECONDS = 1800  # nodes of one slice can come up minutes apart


def main(job_uri: str) -> NoReturn:
    lifeline.follow()
    job = Job.read(job_uri)
    try:
        _work(job)
    except Exception as error:
        _fail(job, error)
    sys.exit(0)


def _work(job: Job) -> None:
    import jax

    from tpuflow.components.engine import hosts
    from tpuflow.core.sharding import make_mesh

    settings = job.run.settings
    slice_ = settings.hardware
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
    if on_cpu:
        jax.config.update("jax_num_cpu_devices", slice_.devices_per_host)
    if slice_.hosts > 1:
        _join(job, slice_)
    if not hosts.is_leader():
        progress.mute()
    devices = jax.devices()
    if len(devices) < slice_.devices:
        raise InputError(
            f"accelerator: {slice_.name} has {slice_.devices} devices, but the workers found "
            f"{len(devices)} of the kind {devices[0].device_kind}. Name the one that they run on."
        )
    mesh = make_mesh(settings.mesh_shape, devices[: slice_.devices], slice_.slices)
    pkgutil.resolve_name(JOBS[job.kind])(job, mesh)
    hosts.barrier("done")


def _join(job: Job, slice_: Accelerator) -> None:
    import jax

    seconds = int(os.environ.get(JOIN_SECONDS_VARIABLE, JOIN_SECONDS))
    late = TpuflowError(
        f"{slice_.name} has {slice_.hosts} hosts, but they had not all started after {seconds} s. "
        "Look for a worker that failed or found no node."
    )
    # JAX ends the process without a word that we could pass on, so we give up before it does.
    alarm = threading.Timer(seconds, _fail, (job, late))
    alarm.daemon = True
    alarm.start()
    if coordinator := os.environ.get(COORDINATOR_VARIABLE):
        jax.distributed.initialize(
            coordinator,
            slice_.hosts,
            int(os.environ[HOST_VARIABLE]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if coordinator.startswith("127.") else None,
            initialization_timeout=seconds + 60,
        )
    else:
        jax.distributed.initialize(initialization_timeout=seconds + 60)
    alarm.cancel()


def _fail(job: Job, error: Exception) -> NoReturn:
    failure = Failure.of(error)
    print(failure.message, file=sys.stderr, flush=True)
    try:
        if not isinstance(error, Interrupted):
            failure.write(job.uri("failures", f"{time.time_ns()}-{os.getpid()}.json"))
    finally:
        os._exit(failure.exit_status)  # a normal exit would wait for the other hosts


if __name__ == "__main__":
    main(sys.argv[1])
