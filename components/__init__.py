"""The pipeline steps. `load` gives them as KFP components, for a pipeline of your own."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpuflow.components.library import Components

__all__ = ["load"]


def load(image: str, target: str = "kubeflow") -> "Components":
    """Return the components, to run in `image` on `target`: kubeflow or vertex."""
    from tpuflow.components.library import build  # here, because workers must not import KFP

    return build(image, target)
