"""The sweep pipeline: trials side by side on data that is prepared once."""

from collections.abc import Callable, Mapping
from typing import Any

from kfp import dsl

from tpuflow.components.library import Components
from tpuflow.config.settings import Settings
from tpuflow.pipelines import outputs
from tpuflow.pipelines.preparing import prepared


def graph(
    use: Components, settings: Settings, form: Mapping[str, Any]
) -> Callable[..., outputs.Swept]:
    def sweep(
        data_source: str = form["data_source"],
        model: str = form["model"],
        accelerator: str = form["accelerator"],
        steps: int = form["steps"],
        storage: str = form["storage"],
        run_id: str = "",
        run_date: str = "",
        overrides: str = "",
    ) -> outputs.Swept:
        """Trains a model for each trial of sweep.space, and promotes the best on validation.

        overrides takes any other settings, as in: sweep.space.train.seed=[1,2,3]

        Args:
            data_source: A file, folder or glob of tables, images or text, or tfds:NAME.
            model: Such as mlp, vit or bert, unless the trials name their own.
            accelerator: For each trial, such as v5e-16 or cpu-1.
            steps: How many batches each trial trains on. -1 follows the data.
            storage: Where data, checkpoints and models are kept.
            run_id: Empty starts a new sweep. The id of an earlier one resumes it.
            run_date: As in 2026-12-31. Empty takes the scheduled date, or today.
            overrides: Further settings, as in: sweep.trials=20
        """
        fields = {"data_source": data_source, "model": model, "accelerator": accelerator}
        run = use.resolve(
            pipeline="sweep",
            run_id=run_id,
            steps=steps,
            storage=storage,
            run_date=run_date,
            overrides=overrides,
            **fields,
        ).output
        numbers = use.trials(run=run, dataset=prepared(use, run, settings)).output
        at_once = settings.sweep.parallel
        with dsl.ParallelFor(numbers, name="train-each-trial", parallelism=at_once) as number:
            trials = use.trial(run=run, number=number)
        picked = use.pick(run=run).after(trials).outputs
        best = {
            "run": picked["best_run"],
            "dataset": picked["best_dataset"],
            "model": picked["model"],
        }
        evaluation = use.evaluate(**best).outputs
        promotion = use.promote(**best, metrics=evaluation["metrics"]).outputs
        report = use.report(
            **best | {"run": run},
            training=picked["training"],
            metrics=evaluation["metrics"],
            verdict=promotion["verdict"],
            trials=picked["table"],
        ).output
        judged = outputs.judged(evaluation, promotion)
        return outputs.Swept(model=picked["model"], report=report, **judged)

    return sweep
