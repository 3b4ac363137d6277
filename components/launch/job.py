"""What a launcher asks of its workers, and how they answer."""

from tpuflow.components.handoffs import Run
from tpuflow.components.registry import Model
from tpuflow.core import storage
from tpuflow.core.failure import Failure
from tpuflow.core.manifests import Manifest

WORKER_MODULE = "tpuflow.components.launch.worker"
# Set where JAX cannot find its peers by itself.
COORDINATOR_VARIABLE = "TPUFLOW_COORDINATOR"
HOST_VARIABLE = "TPUFLOW_HOST"
JOIN_SECONDS_VARIABLE = "TPUFLOW_JOIN_SECONDS"


class Job(Manifest):
    FORMAT = "job"

    kind: str
    run: Run
    dataset: str
    split: str = "test"
    model: Model | None = None
    to_predict: str = ""
    champion: str = ""

    def uri(self, *path: str) -> str:
        return self.run.uri("jobs", self.kind, *path)

    def store(self) -> str:
        """Write the job down for new workers, and return the URI to give them."""
        storage.remove(self.uri("failures"))
        self.write(self.uri("job.json"))
        return self.uri("job.json")

    def first_failure(self) -> Failure | None:
        """The first is the cause; the other hosts then fail for want of that one."""
        names = [name for name in storage.children(self.uri("failures")) if name[0].isdigit()]
        return Failure.read(self.uri("failures", names[0])) if names else None
