"""The settings that say where a champion is served."""

import shlex
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tpuflow.config.platform_settings import matching
from tpuflow.core.manifests import Record

MAX_NAME = 40  # KServe adds `-predictor-<namespace>`, and a host's label has 63 characters at most
_NAME = rf"([a-z]([a-z0-9-]{{0,{MAX_NAME - 2}}}[a-z0-9])?)?"


def _arguments(value: Any) -> Any:
    if isinstance(value, list):
        return [str(it) if type(it) in (int, float) else it for it in value]
    return shlex.split(value) if isinstance(value, str) else value


class DeploySettings(Record):
    to: Literal["", "kserve", "vertex"] = ""
    """Each champion is then served by an InferenceService, or on an endpoint of Vertex AI."""
    name: Annotated[
        str, matching(_NAME, f"up to {MAX_NAME} of a-z and 0-9 and hyphens with a letter first")
    ] = ""
    """Of that service or endpoint. By default from `name`."""
    cpus: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Of each replica. By default 2, and for vLLM 2 to 8 for each chip."""
    memory_gb: Annotated[int, Field(ge=1, le=16384)] | None = None
    """Of each replica. By default [from the model's size](deploying.md#resources)."""
    accelerator: str = ""
    """For a language model, the one host of each replica, such as `l4-1` or `v6e-4`."""
    vllm_image: str = ""
    """For a language model, vLLM's image for that kind of chip."""
    vllm_args: Annotated[tuple[str, ...], BeforeValidator(_arguments, str | list[str | float])] = ()
    """Further arguments of `vllm serve`, which come after tpuflow's."""
