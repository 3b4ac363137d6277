"""The predict pipeline: a stored model's predictions for a source."""

from collections.abc import Callable, Mapping
from typing import Any

from tpuflow.components.library import Components
from tpuflow.config.settings import Settings
from tpuflow.pipelines import outputs
from tpuflow.pipelines.preparing import prepared


def graph(
    use: Components, settings: Settings, form: Mapping[str, Any]
) -> Callable[..., outputs.Predicted]:
    def predict(
        data_source: str = form["data_source"],
        model: str = form["model"],
        accelerator: str = form["accelerator"],
        batch_size: int = form["batch_size"],
        storage: str = form["storage"],
        run_id: str = "",
        run_date: str = "",
        overrides: str = "",
    ) -> outputs.Predicted:
        """Predicts every row of a source with a stored model.

        model is champion, a version or a model's folder. Leave run_id empty for a new run.
        overrides takes any other settings, as in: predict.split=validation

        Args:
            data_source: A file, folder or glob, or tfds:NAME.
            model: champion, a version in the registry, a model's folder or hf:NAME.
            accelerator: Such as v5e-4, l4-1 or cpu-1.
            batch_size: Rows in a batch, over all devices. -1 chooses.
            storage: Where the models are, and where the predictions go.
            run_id: Empty starts a new run. The id of an earlier run resumes it.
            run_date: As in 2026-12-31. Empty takes the scheduled date, or today.
            overrides: Further settings, as in: predict.split=validation
        """
        run = use.resolve(
            pipeline="predict",
            data_source=data_source,
            model=model,
            accelerator=accelerator,
            batch_size=batch_size,
            storage=storage,
            run_id=run_id,
            run_date=run_date,
            overrides=overrides,
        ).output
        dataset = prepared(use, run, settings)
        run = use.plan(run=run, dataset=dataset).outputs["planned"]
        predictions = use.predict(run=run, dataset=dataset).output
        report = use.report(run=run, dataset=dataset, predictions=predictions).output
        return outputs.Predicted(predictions, report)

    return predict
