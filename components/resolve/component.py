"""The KFP face of the resolve step."""

from kfp.dsl import Artifact, Dataset, Input, Output


def resolve(
    settings: str,
    run: Output[Artifact],
    pipeline: str = "train",
    run_id: str = "",
    default_run_id: str = "",
    overrides: str = "",
    data_source: str = "",
    model: str = "",
    accelerator: str = "",
    storage: str = "",
    steps: int = -1,
    batch_size: int = -1,
    learning_rate: float = -1.0,
    seed: int = -1,
    command: str = "",
    run_name: str = "",
    data: Input[Dataset] = None,
    run_date: str = "",
    scheduled_time: str = "",
    from_form: bool = False,
) -> None:
    """Merges and checks the settings, and fingerprints the data.

    The fields after `overrides` are those of the run form. Empty, or -1, keeps the file's value.

    Args:
        settings: The text of a settings file.
        pipeline: What the settings are checked for: train, predict, sweep or command.
        run_id: The run to resume. Empty starts a new one.
        default_run_id: The id of a new run. Empty makes one up.
        overrides: Further settings, as KEY=VALUE with spaces between.
        run_name: The run's name in the UI. A new run's id then starts with it.
        data: An upstream step's rows, in place of the settings' source.
        run_date: The run's date, as 2026-12-31. Empty takes that of scheduled_time, or today.
        scheduled_time: When the platform was to start the run.
        from_form: Whether a person may have changed the fields, which makes the run an experiment.
    """
    fields = dict(locals())
    from tpuflow.components.step import step

    with step("resolve"):
        from tpuflow.components import metadata
        from tpuflow.components.resolve import work
        from tpuflow.config.run_form import as_document

        resolved = work.resolve(fields, data)
        resolved.write(run.path)
        metadata.describe(run, resolved, resolved.uri(), settings=as_document(resolved.settings))
