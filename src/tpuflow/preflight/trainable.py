"""What can be found wrong with a training job from its model's shapes, before it is launched."""

from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.models.catalogue import judged_metric, task_entry
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.artifacts import Run


def check_trainable(run: Run, spec: ModelSpec) -> None:
    train, learnt = run.settings.train, spec.preprocessing
    metric = judged_metric(spec.task, run.settings.promote.metric, learnt.metric)[0]
    if metric in (lacks := spec.make_task().lacks):
        others = ", ".join(name for name in task_entry(spec.task).metrics if name not in lacks)
        fix = "Name labels in data.label" if metric == "rmse" else f"Choose from: {others}"
        raise InputError(
            f"promote.metric: there is no {metric} with these labels and options. {fix}."
        )
    are_images = all(column.kind == "image" for column in learnt.row.inputs.values())
    is_varied = are_images or (learnt.row.processor and "mixup" not in train.augment)
    if train.augment not in ("auto", "none") and not is_varied and not checkpoints(run):
        raise InputError(f"train.augment: {train.augment} is for images. Remove it.")
    if "mixup" in train.augment and not spec.make_task().has_row_outputs:
        raise InputError(f"train.augment: mixup blends labels, which {spec.task} lacks. Remove it.")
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
