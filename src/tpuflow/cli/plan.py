"""`tpuflow plan`."""

import contextlib
import sys
from typing import Annotated

import typer

from tpuflow.cli import options
from tpuflow.config import targets
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.progress import printable
from tpuflow.planner import text
from tpuflow.runs.plan import Plan, PredictPlan


def plan_command(
    config: options.Config,
    pipeline: Annotated[str, typer.Option(metavar="train|predict", help="The pipeline.")] = "train",
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Have the compiler check the alternatives too.")
    ] = False,
    read_bucket: Annotated[
        bool, typer.Option("--read-bucket", help="Go by the finished runs in a bucket too.")
    ] = False,
    target: options.Target = "",
    date: options.Date = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Work out a run's memory, time and cost, with no chips."""
    settings = options.opened(config, assignments, reads_sources=True)
    if pipeline not in ("train", "predict"):
        raise InputError(f"--pipeline: {pipeline!r:.80} has no plan. Choose train or predict.")
    if (confirm or read_bucket) and pipeline == "predict":
        flag = "--confirm" if confirm else "--read-bucket"
        raise InputError(f"{flag}: is for the train pipeline. Remove it.")
    from tpuflow.planner.planner import make_plan  # which imports JAX
    from tpuflow.planner.predicting import plan_prediction
    from tpuflow.preflight.sketching import sketch_prediction, sketch_run

    if target := target or targets.implied_target(settings):
        targets.check_target(target)
    plan: Plan | PredictPlan
    with contextlib.redirect_stdout(sys.stderr):  # where TFDS would print
        if pipeline == "predict":
            plan = plan_prediction(*sketch_prediction(settings, date))
        else:
            here, spec = sketch_run(settings, date)
            there = here.model_copy(update={"storage": settings.storage})
            reads = read_bucket or storage.is_local(settings.storage)
            plan = make_plan(
                there, spec, target, confirms_all=confirm, cache=here.storage, reads_timings=reads
            )
    result = plan.model_dump(mode="json")
    if not plan.refusal:
        options.show(result, f"{text.as_text(plan)}\n\n{text.headline(plan)}", as_json)
        return
    options.show(result | {"error": text.refusal(plan)}, text.as_text(plan), as_json)
    typer.echo(f"\nError: {printable(text.refusal(plan))}", err=True)
    raise typer.Exit(InputError.exit_status)
