"""A pipeline of your own, with a step of its own between two of tpuflow's.

python examples/own_pipeline.py SETTINGS            runs it on this machine
python examples/own_pipeline.py SETTINGS TARGET     writes TARGET.yaml, for kubeflow or vertex
"""

import sys
from pathlib import Path

import yaml
from kfp import compiler, dsl, kubernetes, local

import tpuflow.components


def enough_rows(dataset: dsl.Input[dsl.Dataset], least: int) -> None:
    """Stops the run before it takes any chips, if there is too little to train on."""
    rows = dataset.metadata["train_rows"]
    if rows < least:
        raise SystemExit(f"Only {rows:.0f} rows to train on, and {least} are needed")


def give_access(task: dsl.PipelineTask, kubeflow: dict) -> None:
    """Mount the volumes and secrets that the settings name, as tpuflow's own pipelines do."""
    for claim, path in kubeflow.get("volumes", {}).items():
        kubernetes.mount_pvc(task, claim, path)
    for secret, keys in kubeflow.get("secrets", {}).items():
        names = [keys] if isinstance(keys, str) else keys
        kubernetes.use_secret_as_env(task, secret, {name: name for name in names}, optional=None)
    for secret, path in kubeflow.get("secret_files", {}).items():
        kubernetes.use_secret_as_volume(task, secret, path)
    if logins := kubeflow.get("image_pull_secrets"):
        kubernetes.set_image_pull_secrets(task, [logins] if isinstance(logins, str) else logins)


def make_pipeline(settings: str, image: str, target: str) -> dsl.base_component.BaseComponent:
    steps = tpuflow.components.load(image=image, target=target)
    check = dsl.component(enough_rows, base_image=image, install_kfp_package=False)

    @dsl.pipeline(name="checked-training")
    def pipeline(least_rows: int = 50, run_id: str = "") -> dsl.Metrics:
        # Uncached, so that it looks at the data anew on every run.
        resolved = steps.resolve(settings=settings, run_id=run_id).set_caching_options(False)
        run = resolved.output
        prepared = steps.prepare(run=run)
        dataset = prepared.output
        checked = check(dataset=dataset, least=least_rows)
        planned = steps.plan(run=run, dataset=dataset).after(checked)
        run = planned.outputs["planned"]
        trained = steps.train(run=run, dataset=dataset)
        exported = steps.checkpoint(run=run, training=trained.output)
        evaluated = steps.evaluate(run=run, dataset=dataset, model=exported.output)
        if target == "kubeflow":
            for task in (resolved, prepared, checked, planned, trained, exported, evaluated):
                give_access(task, yaml.safe_load(settings).get("kubeflow", {}))
        return evaluated.outputs["metrics"]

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
