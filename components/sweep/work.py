"""The steps of a sweep: one for each trial, and one that picks the best on validation."""

from tpuflow.checkpoints.model_reuse import take_metrics
from tpuflow.core import progress
from tpuflow.core.errors import InputError, Stopped, TpuflowError
from tpuflow.core.failure import Failure
from tpuflow.core.manifests import Manifest
from tpuflow.core.service_calls import ServiceError
from tpuflow.models.catalogue import judged_metric
from tpuflow.preflight import planning
from tpuflow.runs import sweep_space, tracking
from tpuflow.runs.artifacts import Exported, Prepared, Run, Swept, Trained, Trial
from tpuflow.runs.lock import StillGoing
from tpuflow.runs.registry import open_model
from tpuflow.runs.warnings import keep_warnings


class Ending(Manifest):
    """How a trial ended: with a failure, or with what later steps need."""

    FORMAT = "trial"

    failure: Failure | None = None
    results: tuple[Run, Prepared, Trained, Exported] | None = None


def numbers(sweep: Run) -> list[str]:
    return [str(number) for number in range(1, len(sweep_space.trials(sweep.settings)) + 1)]


def run_trial(sweep: Run, number: int) -> None:
    """Never fails for the trial's sake, because one failed task would fail the whole loop."""
    from tpuflow.checkpoints.export import export
    from tpuflow.launch.training import train
    from tpuflow.preflight.preparation import prepare
    from tpuflow.preflight.resolution import resolve_trial

    changes = sweep_space.trials(sweep.settings)[number - 1]
    progress.speak_as(f"trial {number}")
    progress.note(", ".join(f"{key} {value}" for key, value in changes.items()))
    run = None
    try:
        run = resolve_trial(
            sweep,
            sweep_space.applied(sweep.settings, changes),
            sweep_space.trial_id(sweep.run_id, number),
        )
        prepared = prepare(run)
        planning.go_ahead(run := planning.plan(_with_its_share(run, sweep), prepared))
        trained = train(run, prepared)
        ending = Ending(results=(run, prepared, trained, exported := export(run, trained)))
        results = {"validation": exported.validation, "model": exported.uri}
        tracking.finish(run.with_defaults(prepared.chosen), results)
    except Exception as error:
        # These are of the whole step, and not of this trial.
        is_outage = isinstance(error, ServiceError) and error.may_pass
        if is_outage or isinstance(error, Stopped | StillGoing):
            raise
        ending = Ending(failure=(failure := Failure.of(error)))
        progress.warn(f"It failed: {failure.message}")
        if run:
            tracking.fail(run, failure.message)
    keep_warnings(sweep)
    ending.write(_uri(sweep, number))


def pick(sweep: Run) -> tuple[Swept, Run, Prepared, Trained, Exported]:
    trials, endings = [], dict[int, Ending]()
    for number, changes in enumerate(sweep_space.trials(sweep.settings), 1):
        ending = endings[number] = Ending.read(_uri(sweep, number))
        model = ending.results[3] if ending.results else None
        trials.append(
            Trial(
                number=number,
                run_id=sweep_space.trial_id(sweep.run_id, number),
                settings=changes,
                validation=model.validation if model else {},
                model=model.uri if model else "",
                error=ending.failure.message if ending.failure else "",
                step=model.step if model else 0,
            )
        )
    suited = (open_model(it.model).spec.preprocessing.metric for it in trials if it.model)
    name, metric = judged_metric(sweep.settings, next(suited, ""))
    scored = [trial for trial in trials if name in trial.validation]
    if not scored and any(trial.model for trial in trials):
        raise InputError(f"promote.metric: the validation rows give no {name}. Choose another.")
    if not scored:
        are_mistakes = all(e.failure and e.failure.exit_status == 2 for e in endings.values())
        reasons = "".join(f"\n  {trial.number}: {trial.error:.500}" for trial in trials[:10])
        raise (InputError if are_mistakes else TpuflowError)(f"Every trial failed.{reasons}")
    best = max(scored, key=lambda trial: metric.sign * trial.validation[name])
    progress.note(
        f"Trial {best.number} is the best, with {name} {best.validation[name]:.6g} on validation"
    )
    take_metrics(sweep, best.run_id)
    results = endings[best.number].results
    assert results
    return Swept(status="ran", trials=tuple(trials), best=best.number), *results


def _with_its_share(trial: Run, sweep: Run) -> Run:
    """`max_cost_usd` is for all trials together."""
    if not (limit := trial.settings.max_cost_usd):
        return trial
    share = {"max_cost_usd": limit / len(numbers(sweep))}
    return trial.model_copy(update={"settings": trial.settings.model_copy(update=share)})


def _uri(sweep: Run, number: int) -> str:
    return sweep.uri("trials", f"{number}.json")
