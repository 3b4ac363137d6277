"""What artifacts say of themselves, so that a consumer need not read their files."""

import posixpath
from typing import Any

from tpuflow.core.failure import storable
from tpuflow.runs.artifacts import Exported, Run


def describe(artifact: Any, run: Run, location: str, **more: Any) -> None:
    about = {"name": run.settings.name, "run_id": run.run_id, "date": str(run.date or "")}
    artifact.metadata.update(_storable(about | {"location": location} | more))


def describe_model(artifact: Any, run: Run, exported: Exported) -> None:
    more = {"framework": "flax", "step": exported.step, "validation_metrics": exported.validation}
    describe(artifact, run, exported.uri, version=posixpath.basename(exported.uri), **more)


def _storable(value: Any) -> Any:
    if isinstance(value, dict):
        return {storable(key): _storable(inner) for key, inner in value.items()}
    return storable(value) if isinstance(value, str) else value
