"""What can be found wrong with a training job from its model's shapes, before it is launched."""

from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.models.catalogue import judged_metric
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.artifacts import Run


def check_trainable(run: Run, spec: ModelSpec) -> None:
    train, metric = run.settings.train, judged_metric(spec.task, run.settings.promote.metric)[0]
    if metric in spec.make_task().lacks:
        raise InputError(f"promote.metric: {metric} needs labels. Name them in data.label.")
    last = checkpoints(run)[-1:]
    for saved in last:
        spec.make_config().check_same_weights(saved.spec.make_config(), f"the run {run.run_id}")
    if not user_code.is_reference(train.optimizer):
        return
    from tpuflow.checkpoints.migration import holds  # which imports Orbax
    from tpuflow.engine.network import on_one_cpu
    from tpuflow.training.train_step import state_shapes

    state = state_shapes(on_one_cpu(spec), train).get("optimizer", {})
    for saved in last:
        if not holds(saved.checksums, state):
            raise InputError(
                f"train.optimizer: {train.optimizer} now has another state than the run "
                f"{run.run_id} has stored. Restore its code, or use a new run id."
            )
