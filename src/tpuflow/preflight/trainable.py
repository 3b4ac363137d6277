"""What can be found wrong with a training job from its model's shapes, before it is launched."""

from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.models import answer_metrics
from tpuflow.models.catalogue import judged_metric, task_entry
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.artifacts import Run


def check_trainable(run: Run, spec: ModelSpec) -> None:
    train, learnt, task = run.settings.train, spec.preprocessing, spec.make_task()
    metric, last = judged_metric(run.settings, learnt.metric)[0], checkpoints(run)[-1:]
    if answer_metrics.asked(run.settings) and not learnt.has_answers:
        raise InputError(
            "evaluate.metrics: plain text has no answers to compare with. Give chats, or prompts "
            "with responses, or remove it."
        )
    if metric in (lacks := task.lacks):
        others = ", ".join(name for name in task_entry(spec.task).metrics if name not in lacks)
        fix = "Name labels in data.label" if metric == "rmse" else f"Choose from: {others}"
        raise InputError(
            f"promote.metric: there is no {metric} with these labels and options. {fix}."
        )
    are_images = all(column.kind == "image" for column in learnt.row.inputs.values())
    is_varied = are_images or (learnt.row.processor and "mixup" not in train.augment)
    if train.augment not in ("auto", "none") and not is_varied and not last:
        raise InputError(f"train.augment: {train.augment} is for images. Remove it.")
    if "mixup" in train.augment and not task.has_row_outputs:
        raise InputError(f"train.augment: mixup blends labels, which {spec.task} lacks. Remove it.")
    for saved in last:
        spec.make_config().check_same_weights(saved.spec.make_config(), f"the run {run.run_id}")
    if not user_code.is_reference(train.optimizer) and not train.optimizer_options:
        return
    from tpuflow.checkpoints.migration import holds  # which imports Orbax
    from tpuflow.engine.network import on_one_cpu
    from tpuflow.training.train_step import state_shapes

    state = state_shapes(on_one_cpu(spec), train).get("optimizer", {})
    for saved in last if user_code.is_reference(train.optimizer) else ():
        if not holds(saved.checksums, state):
            raise InputError(
                f"train.optimizer: {train.optimizer} now has another state than the run "
                f"{run.run_id} has stored. Restore its code, or use a new run id."
            )
