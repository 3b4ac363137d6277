"""The plan step. For a CPU it does nothing, and imports nothing heavy."""

from tpuflow.config import targets
from tpuflow.config.targets import current_target
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.data.blocks import Blocks
from tpuflow.planner import text
from tpuflow.preflight import checks
from tpuflow.runs.artifacts import Prepared, Run
from tpuflow.runs.dataset import UNSPLIT, Dataset
from tpuflow.runs.plan import Plan, PredictPlan
from tpuflow.runs.registry import open_model
from tpuflow.runs.warnings import keep_warnings

NO_PLAN = "A run on the CPU needs no plan.\n"


def plan(run: Run, prepared: Prepared) -> Run:
    """Return the run with its plan, whose choices its settings then hold."""
    run = run.with_defaults(prepared.chosen)
    if run.settings.on_cpu:
        return run
    if not run.kind.trains:
        return _to_predict(run, prepared)
    from tpuflow.checkpoints.catalogue import steps_done
    from tpuflow.checkpoints.pretrained.staging import spec_of
    from tpuflow.planner.planner import make_plan, settings_for

    dataset = Dataset.read(prepared.dataset)
    places = dataset.rows("train") * dataset.preprocessing.row.length
    made = make_plan(
        run.settings,
        spec_of(run, dataset.preprocessing),
        current_target(),
        predicts=run.kind.predicts,
        filled=prepared.tokens["train"] / places if places else 1,
        steps_done=steps_done(run),
        job_decides=True,
    )
    _record(run, made)
    planned = settings_for(run.settings, made)
    return run.model_copy(update={"plan": made, "settings": planned, "unplanned": run.settings})


def _to_predict(run: Run, prepared: Prepared) -> Run:
    from tpuflow.planner.predicting import Rows, plan_prediction

    dataset = Dataset.read(prepared.to_predict or prepared.dataset)
    shards = dataset.splits.get(UNSPLIT if prepared.to_predict else "test", ())
    row, spec = dataset.preprocessing.row, open_model(run.model).spec
    made = plan_prediction(run.settings, spec, row, Rows.of(Blocks(run.layout, shards), row))
    _record(run, made)
    return run.model_copy(update={"predict_plan": made})


def _record(run: Run, made: Plan | PredictPlan) -> None:
    """Store the plan, with a warning for each limit on time that it may pass."""
    made.write(run.uri("plan.json"))
    if (deadline := run.settings.deadline_hours) and made.ranges["hours"][1] > deadline:
        how = "will probably" if made.hours > deadline else "may"
        progress.warn(f"The run {how} miss deadline_hours, {deadline:g}")
    if overlong := targets.overlong(current_target(), made.ranges["hours"][1]):
        progress.warn(overlong)
    if not run.kind.is_trial:  # whose warnings are the sweep's
        keep_warnings(run)


def go_ahead(run: Run) -> None:
    """Refuse a run that its plan rules out."""
    if made := run.predict_plan:
        if made.refusal:
            raise InputError(made.refusal)
        progress.note(text.headline(made))
    if not run.plan:
        return
    target = current_target()
    if run.plan.refusal and target:
        # A platform keeps no output of a step that fails, apart from its log.
        storage.write(page := run.uri("plan.md"), text.as_markdown(run.plan).encode())
        progress.note(text.as_text(run.plan))
        raise InputError(f"{text.refusal(run.plan)}\nThe whole plan is in the log, and in {page}")
    if run.plan.refusal:
        raise InputError(text.refusal(run.plan))
    run.settings.predict.mesh.shape_on(
        run.settings.for_job("predict").hardware, "predict.mesh", "data"
    )
    if target:
        checks.check_for_target(run.settings, run.pipeline, target)
    for line in filter(None, (text.headline(run.plan), run.plan.basis, *run.plan.advice)):
        progress.note(line)
    if not run.plan.confirmed:
        progress.note(run.plan.method)


def as_markdown(run: Run) -> str:
    return text.as_markdown(made) if (made := run.plan or run.predict_plan) else NO_PLAN
