"""The KFP face of the exit handler."""


# `status` is declared as the final status where a platform gives one: see library.py.
def notify(
    settings: str,
    job_id: str = "",
    pipeline: str = "train",
    storage: str = "",
    overrides: str = "",
    status: dict = {},  # noqa: B006, for Kubeflow cannot pass None
) -> None:
    """Tells notify.webhook of failure, promotion and drift. It is the task of an exit handler.

    Args:
        settings: As resolve was given them, like pipeline, storage and overrides.
        job_id: What resolve was given as default_run_id.
    """
    fields = dict(locals())
    from tpuflow.components.step import step

    with step("notify"):
        from tpuflow.components.notify import work

        work.handle_exit(fields)
