"""The variables that tell the user's program where it runs, in each framework's own terms."""

import importlib.util
import json
import os
import sys
from pathlib import Path

from tpuflow.config.hardware import Accelerator
from tpuflow.launch.addresses import with_port
from tpuflow.launch.command.rendezvous import Host, Meeting
from tpuflow.runs.artifacts import Run
from tpuflow.runs.job import OUTPUT_FOLDER


def environment_for(run: Run, meeting: Meeting) -> dict[str, str]:
    slice_ = run.settings.hardware
    platform = slice_.platform if os.environ["JAX_PLATFORMS"] != "cpu" else "cpu"  # if rehearsed
    variables = {
        "TPUFLOW_RUN_ID": run.run_id,
        "TPUFLOW_STORAGE": run.settings.storage,
        "TPUFLOW_OUTPUT": run.uri(OUTPUT_FOLDER),
        "TPUFLOW_DATA": run.settings.data.source,
        "TPUFLOW_DATE": str(run.date or ""),
        "TPUFLOW_HOST": meeting.own,
        "TPUFLOW_HOSTS": len(meeting.hosts),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "PYTHONUNBUFFERED": 1,
    }
    for framework in (_jax, _pytorch, _tensorflow):
        variables |= framework(slice_, platform, meeting)
    inner = ("TPUFLOW_", "PYTHONSAFEPATH")  # which would keep a script from its neighbours
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(inner)}
    return inherited | {name: str(value) for name, value in variables.items()}


def _jax(slice_: Accelerator, platform: str, meeting: Meeting) -> dict[str, object]:
    """On a TPU, JAX finds its peers by itself."""
    if platform == "tpu":
        return {}
    devices = {"JAX_NUM_CPU_DEVICES": slice_.devices_per_host} if platform == "cpu" else {}
    return {"JAX_COORDINATOR_ADDRESS": _at(meeting.hosts[0], 1), **devices}


def _pytorch(slice_: Accelerator, platform: str, meeting: Meeting) -> dict[str, object]:
    """For `torch.distributed`, `torchrun`, PyTorch/XLA and Accelerate."""
    first, count = meeting.hosts[0], len(meeting.hosts)
    master = {"MASTER_ADDR": first.address, "MASTER_PORT": first.ports[0]}
    if platform == "tpu":  # where `torch_xla.launch` starts a process for each chip, and ranks them
        return {"PJRT_DEVICE": "TPU"}
    each = slice_.devices_per_host if platform == "gpu" else 1
    torchrun = master | {"NNODES": count, "NODE_RANK": meeting.own, "NPROC_PER_NODE": each}
    ranks = {"RANK": meeting.own, "WORLD_SIZE": count, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    on_cpu = {"PJRT_DEVICE": "CPU", "ACCELERATE_USE_CPU": "true"} if platform == "cpu" else {}
    return {**master, **ranks, **on_cpu, **{f"PET_{name}": v for name, v in torchrun.items()}}


def _tensorflow(slice_: Accelerator, platform: str, meeting: Meeting) -> dict[str, object]:
    cluster = {"worker": [_at(host, 2) for host in meeting.hosts]}
    if platform != "tpu":
        return {
            "TF_CONFIG": json.dumps(
                {"cluster": cluster, "task": {"type": "worker", "index": meeting.own}}
            )
        }
    found = importlib.util.find_spec("libtpu")
    library = str(Path(found.origin).with_name("libtpu.so")) if found and found.origin else ""
    plugin = {
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": library,
    }
    return {**(plugin if library else {}), **({"TPU_NAME": "local"} if slice_.hosts == 1 else {})}


def _at(host: Host, port: int) -> str:
    return with_port(host.address, host.ports[port])
