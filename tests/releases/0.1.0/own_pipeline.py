"""A pipeline of your own, with a step of its own between two of tpuflow's.

python examples/own_pipeline.py SETTINGS            runs it on this machine
python examples/own_pipeline.py SETTINGS TARGET     writes TARGET.yaml, for kubeflow or vertex
"""

import sys
from pathlib import Path

import yaml
from kfp import compiler, dsl, local

import tpuflow.components


def enough_rows(dataset: dsl.Input[dsl.Dataset], least: int) -> None:
    """Stops the run before it takes any chips, if there is too little to train on."""
    rows = dataset.metadata["train_rows"]
    if rows < least:
        raise SystemExit(f"Only {rows:.0f} rows to train on, and {least} are needed")


def make_pipeline(settings: str, image: str, target: str) -> dsl.base_component.BaseComponent:
    steps = tpuflow.components.load(image=image, target=target)
    check = dsl.component(enough_rows, base_image=image, install_kfp_package=False)

    @dsl.pipeline(name="checked-training")
    def pipeline(least_rows: int = 50, run_id: str = "") -> dsl.Metrics:
        # Uncached, so that it looks at the data anew on every run.
        resolved = steps.resolve(settings=settings, run_id=run_id).set_caching_options(False)
        run = resolved.output
        dataset = steps.prepare(run=run).output
        checked = check(dataset=dataset, least=least_rows)
        run = steps.plan(run=run, dataset=dataset).after(checked).outputs["planned"]
        training = steps.train(run=run, dataset=dataset).output
        model = steps.checkpoint(run=run, training=training).output
        return steps.evaluate(run=run, dataset=dataset, model=model).outputs["metrics"]

    return pipeline


if __name__ == "__main__":
    settings = Path(sys.argv[1]).read_text()
    image = yaml.safe_load(settings).get("image") or "python"
    if len(sys.argv) > 2:
        compiler.Compiler().compile(
            make_pipeline(settings, image, sys.argv[2]), f"{sys.argv[2]}.yaml"
        )
    else:
        local.init(local.SubprocessRunner(use_venv=False))
        print(make_pipeline(settings, image, "kubeflow")().output.metadata)
