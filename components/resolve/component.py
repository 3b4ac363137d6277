"""The KFP face of the resolve step."""

from kfp.dsl import Artifact, Output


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
    """
    fields = dict(locals())
    from tpuflow.components.step import step

    with step("resolve"):
        from tpuflow.components.resolve.as_typed import as_typed
        from tpuflow.config import run_form
        from tpuflow.preflight import checks, resolution

        checks.check_pipeline(pipeline)
        fields = as_typed(fields)
        merged = run_form.merge(settings, pipeline, fields, fields["overrides"])
        chosen = run_form.run_id_for(run_id, default_run_id, run_name or run_form.scheduled_name())
        resolution.resolve(merged, pipeline, chosen).write(run.path)
        run.metadata.update(run_id=chosen)
