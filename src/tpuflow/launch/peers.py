"""How a worker learns where the first host is, and which host it is itself."""

import json
import os
from typing import NamedTuple

from tpuflow.config.hardware import Accelerator
from tpuflow.runs.job import COORDINATOR_PORT

COORDINATOR_VARIABLE = "TPUFLOW_COORDINATOR"
HOST_VARIABLE = "TPUFLOW_HOST"  # within its slice
SLICE_VARIABLE = "TPUFLOW_SLICE"


class Peers(NamedTuple):
    coordinator: str
    host: int


def find_peers(slice_: Accelerator) -> Peers | None:
    """Return nothing where it is left to JAX, which asks the TPU VM."""
    given = os.environ
    if COORDINATOR_VARIABLE in given:
        earlier = int(given.get(SLICE_VARIABLE, 0)) * (slice_.hosts // slice_.slices)
        return Peers(given[COORDINATOR_VARIABLE], earlier + int(given[HOST_VARIABLE]))
    if slice_.platform == "tpu" and {"TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID"} <= set(given):
        first = given["TPU_WORKER_HOSTNAMES"].split(",")[0].partition(":")[0]
        return Peers(f"{first}:{COORDINATOR_PORT}", int(given["TPU_WORKER_ID"]))
    if slice_.platform == "gpu" and "CLUSTER_SPEC" in given:  # Vertex, whose first pool is one host
        spec = json.loads(given["CLUSTER_SPEC"])
        earlier = 0 if spec["task"]["type"] == "workerpool0" else 1
        return Peers(spec["cluster"]["workerpool0"][0], earlier + spec["task"]["index"])
    return None
