"""The command pipeline: the user's own program, on every host of a slice."""

from collections.abc import Callable, Mapping
from typing import Any

from tpuflow.components.library import Components
from tpuflow.config.settings import Settings
from tpuflow.pipelines import outputs


def graph(
    use: Components, settings: Settings, form: Mapping[str, Any]
) -> Callable[..., outputs.Commanded]:
    def command(
        command: str = form["command"],
        data_source: str = form["data_source"],
        accelerator: str = form["accelerator"],
        storage: str = form["storage"],
        run_id: str = "",
        run_date: str = "",
        overrides: str = "",
    ) -> outputs.Commanded:
        """Runs a shell command on every host of an accelerator, again if that is preempted.

        Args:
            command: Such as: python train.py --out $TPUFLOW_OUTPUT
            data_source: What the command finds in TPUFLOW_DATA.
            accelerator: Such as v5e-16, h100-8 or cpu-2x1.
            storage: TPUFLOW_OUTPUT is a folder in it.
            run_id: Empty starts a new run. The id of an earlier run gives the same folder.
            run_date: As in 2026-12-31. Empty takes the scheduled date, or today.
            overrides: Further settings, as in: launch.capacity=spot
        """
        run = use.resolve(
            pipeline="command",
            command=command,
            data_source=data_source,
            accelerator=accelerator,
            storage=storage,
            run_id=run_id,
            run_date=run_date,
            overrides=overrides,
        ).output
        return outputs.Commanded(use.command(run=run).output)

    return command
