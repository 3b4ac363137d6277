"""The pipeline steps. `load` gives them as KFP components, for a pipeline of your own."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpuflow.components.library import Components

__all__ = ["give_access", "load"]


def load(
    image: str = "",
    target: str = "kubeflow",
    config: str | os.PathLike[str] = "",
    overrides: Iterable[str] = (),
) -> "Components":
    """Return the components, to run in `image` on `target`: kubeflow or vertex.

    A settings file in `config` gives them its image, volumes and secrets, and their `settings`.
    """
    # Here, because workers must not import KFP.
    from tpuflow.components import library, tasks
    from tpuflow.config.settings_file import load_settings
    from tpuflow.core.errors import InputError
    from tpuflow.preflight.checks import check_compilable

    settings = load_settings(config, overrides) if config else None
    if settings:
        check_compilable(settings)
    elif overrides or not image:
        raise InputError("components.load: needs a settings file in `config`, or just an `image`.")
    image = image or (settings and settings.image) or library.PLACEHOLDER_IMAGE
    return tasks.configured(library.build(image, target), settings, target)


def give_access(
    task: Any,
    config: str | os.PathLike[str],
    target: str = "kubeflow",
    overrides: Iterable[str] = (),
) -> Any:
    """Give a task of your own the volumes and secrets that the settings name, and return it."""
    from tpuflow.components import local_conditions
    from tpuflow.components.tasks import mount
    from tpuflow.config.settings_file import load_settings
    from tpuflow.config.targets import check_target

    check_target(target)
    local_conditions.mend()
    if target == "kubeflow":  # on Vertex, access comes with the run's account
        mount(task, load_settings(config, overrides))
    return task
