"""The train pipeline: from a source to a checked model and its predictions."""

from collections.abc import Callable, Mapping
from typing import Any

from tpuflow.components.library import Components
from tpuflow.config.settings import Settings
from tpuflow.pipelines import outputs
from tpuflow.pipelines.preparing import prepared


def graph(
    use: Components, settings: Settings, form: Mapping[str, Any]
) -> Callable[..., outputs.Trained]:
    def train(
        data_source: str = form["data_source"],
        model: str = form["model"],
        accelerator: str = form["accelerator"],
        steps: int = form["steps"],
        batch_size: int = form["batch_size"],
        learning_rate: float = form["learning_rate"],
        seed: int = form["seed"],
        storage: str = form["storage"],
        run_id: str = "",
        run_date: str = "",
        overrides: str = "",
    ) -> outputs.Trained:
        """Prepares data, trains a Flax model, promotes it if it is good enough, and predicts.

        Leave run_id empty for a new run, or give an earlier one to resume it.
        overrides takes any other settings, as in: promote.threshold=0.9 model.size=base

        Args:
            data_source: A file, folder or glob of tables, images or text, or tfds:NAME.
            model: Such as mlp, vit, bert or package.module:Class. Empty with model.init_from.
            accelerator: Such as v5e-16, v5p-8, h100-8 or cpu-1.
            steps: How many batches to train on. -1 follows the data.
            batch_size: Rows in a batch, over all devices. -1 chooses.
            learning_rate: The highest rate, reached after the warm-up. -1 takes the default.
            seed: Decides the first weights and the order of the rows.
            storage: Where data, checkpoints, models and predictions are kept.
            run_id: Empty starts a new run. The id of an earlier run resumes it.
            run_date: As in 2026-12-31. Empty takes the scheduled date, or today.
            overrides: Further settings, as in: promote.threshold=0.9 model.size=base
        """
        run = use.resolve(
            pipeline="train",
            data_source=data_source,
            model=model,
            accelerator=accelerator,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            storage=storage,
            run_id=run_id,
            run_date=run_date,
            overrides=overrides,
        ).output
        dataset = prepared(use, run, settings)
        run = use.plan(run=run, dataset=dataset).outputs["planned"]
        training = use.train(run=run, dataset=dataset).output
        best = use.checkpoint(run=run, training=training).output
        evaluation = use.evaluate(run=run, dataset=dataset, model=best).outputs
        metrics = evaluation["metrics"]
        promotion = use.promote(run=run, dataset=dataset, model=best, metrics=metrics).outputs
        verdict = promotion["verdict"]
        predictions = use.predict(run=run, dataset=dataset, model=best, verdict=verdict).output
        report = use.report(
            run=run,
            dataset=dataset,
            training=training,
            model=best,
            metrics=metrics,
            verdict=verdict,
            predictions=predictions,
        ).output
        judged = outputs.judged(evaluation, promotion)
        return outputs.Trained(model=best, predictions=predictions, report=report, **judged)

    return train
