import json
import subprocess
import sys

import pytest
import yaml
from kfp import compiler, components, dsl

from support.command import ROOT, result_of, sets, tpuflow, write_config
from support.runs import settings_for
from tpuflow import components as tpuflow_components
from tpuflow import pipelines
from tpuflow.components.library import STEPS
from tpuflow.config.run_form import unshield
from tpuflow.pipelines.compiler import compile_pipeline


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.yaml")}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    command = [sys.executable, "-X", "importtime", ROOT / "compile.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return folder / "compiled", done.stderr


def test_no_arguments_write_everything_that_kfp_can_load(compiled):
    names = ["train", "predict", "sweep", "command", *(f"components/{step}" for step in STEPS)]
    names += ["nested/train", "nested/predict", "nested/sweep"]
    expected = {f"{target}/{name}.yaml" for target in ("kubeflow", "vertex") for name in names}
    assert set(files_in(compiled[0])) == expected
    for name in expected:
        assert components.load_component_from_file(str(compiled[0] / name)).name
    assert "placeholder" in compiled[1]


def test_compiling_imports_no_jax(compiled):
    imported = {line.rpartition("|")[2].strip() for line in compiled[1].splitlines()}
    assert "kfp" in imported
    assert not imported & {"jax", "flax", "tensorflow_datasets"}


def test_the_same_bytes_twice(compiled, tmp_path):
    result_of("compile", "--out", tmp_path)
    assert files_in(tmp_path) == files_in(compiled[0])


def test_the_run_form_is_flat_with_the_files_values(tmp_path):
    options = ("--target", "vertex", "--image", "example.com/flow:1", "--out", tmp_path)
    result_of("compile", ROOT / "examples/digits.yaml", *options, *sets("storage=/data"))
    spec = yaml.safe_load((tmp_path / "vertex/train.yaml").read_text())
    fields = spec["root"]["inputDefinitions"]["parameters"]
    assert {name: field["defaultValue"] for name, field in fields.items()} == {
        "data_source": "tfds:tpuflow.datasets.digits:Digits",
        "model": "cnn",
        "accelerator": "cpu-8",
        "steps": 1000,
        "batch_size": 64,
        "learning_rate": 0.005,
        "seed": 0,
        "storage": "/data",
        "run_id": "",
        "run_date": "",
        "overrides": "",
    }
    containers = [found["container"] for found in spec["deploymentSpec"]["executors"].values()]
    assert {container["image"] for container in containers} == {"example.com/flow:1"}
    assert "pip install" not in str(containers)
    kinds = {
        artifact["artifactType"]["schemaTitle"]
        for component in spec["components"].values()
        for artifact in component.get("outputDefinitions", {}).get("artifacts", {}).values()
    }
    assert {"system.Dataset", "system.Model", "system.Metrics"} <= kinds
    assert not (tmp_path / "kubeflow").exists()


def test_a_mistake_is_found_when_compiling(tmp_path):
    done = tpuflow("compile", "--out", tmp_path, *sets("accelerator=v9-8"))
    assert done.returncode == 2 and "accelerator" in done.stderr
    assert not files_in(tmp_path)


def test_each_components_file_can_be_called_in_a_pipeline(compiled):
    loaded = [
        components.load_component_from_file(str(file))
        for file in compiled[0].glob("*/components/*.yaml")
    ]
    assert len(loaded) == 32

    def something_of(kind):
        if kind == "String":
            return "text"
        return dsl.importer("gs://bucket/a", getattr(dsl, kind[7:].partition("@")[0])).output

    @dsl.pipeline
    def every_step():
        for component in (found for found in loaded if found.name != "notify"):
            ports = component.component_spec.inputs.items()
            needed = {name: port.type for name, port in ports if not port.optional}
            component(**{name: something_of(kind) for name, kind in needed.items()})

    assert len(every_step.pipeline_spec.root.dag.tasks) > 30


def tasks_of(file):
    spec = next(yaml.safe_load_all(file.read_text()))
    graphs = (found.get("dag", {}) for found in (spec["root"], *spec["components"].values()))
    return spec, [task for graph in graphs for task in graph.get("tasks", {}).values()]


def test_a_stranger_can_read_the_graph(compiled):
    spec, tasks = tasks_of(compiled[0] / "kubeflow/sweep.yaml")
    assert {task["taskInfo"]["name"] for task in tasks} == {
        *("resolve", "find-unprepared-data", "prepare-in-parallel", "prepare-share", "prepare"),
        *("list-trials", "train-each-trial", "train-trial", "pick-best-trial"),
        *("evaluate", "promote", "report"),
    }
    for pipeline in ("train", "predict", "sweep"):
        spec, _ = tasks_of(compiled[0] / f"kubeflow/{pipeline}.yaml")
        outputs = (found.get("outputDefinitions", {}) for found in spec["components"].values())
        names = [name for found in outputs for name in found.get("artifacts", ())]
        assert "report" in names and len(names) == len(set(names))


@pytest.mark.parametrize(("target", "window"), [("kubeflow", "2592000s"), ("vertex", None)])
def test_only_kubeflow_is_given_a_window_for_retries(compiled, target, window):
    """Vertex would read it as the longest delay."""
    for pipeline in ("train", "predict", "sweep", "command"):
        _, tasks = tasks_of(compiled[0] / f"{target}/{pipeline}.yaml")
        policies = [task["retryPolicy"] for task in tasks if "retryPolicy" in task]
        assert {policy.get("backoffMaxDuration") for policy in policies} == {window}
        assert not any("policy" in policy for policy in policies)  # which KFP 2.17.0 refuses


def test_secrets_use_no_field_that_kfp_2_14_lacks(tmp_path):
    secrets = sets("kubeflow.secrets.s3=KEY", "kubeflow.secret_files.login=/login")
    result_of("compile", "--target=kubeflow", "--out", tmp_path, *secrets)
    _, platform = yaml.safe_load_all((tmp_path / "kubeflow/train.yaml").read_text())
    for executor in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        [secret] = executor["secretAsEnv"]
        assert "optional" not in secret and "KEY" in json.dumps(secret)


def test_the_handler_is_there_only_with_a_notification(compiled, tmp_path):
    def handlers(file):
        tasks = tasks_of(file)[1]
        last = [task for task in tasks if "strategy" in task.get("triggerPolicy", {})]
        return {task["taskInfo"]["name"]: "taskFinalStatus" in str(task) for task in last}

    notifying = ("notify.webhook=projects/p/secrets/s", "notify.email=team@example.com")
    settings = settings_for("a", "/s", *notifying)
    for target in ("kubeflow", "vertex"):
        assert not handlers(compiled[0] / target / "train.yaml")
        compile_pipeline(settings, "train", target, tmp_path / f"{target}.yaml")
    # KFP before 2.14 fails a task that asks for the final status.
    assert handlers(tmp_path / "kubeflow.yaml") == {"notify": False}
    assert handlers(tmp_path / "vertex.yaml") == {
        "notify": True,
        "vertex-pipelines-notification-email": True,
    }


@pytest.mark.parametrize("target", ["kubeflow", "vertex"])
def test_loaded_components_come_as_the_pipelines_own_do(compiled, tmp_path, target):
    config = write_config(tmp_path, "a")
    steps = tpuflow_components.load(target=target, config=config)

    @dsl.pipeline
    def own():
        run = steps.resolve().output
        dataset = steps.prepare(run=run).output
        model = steps.checkpoint(
            run=run, training=steps.train(run=run, dataset=dataset).output
        ).output
        evaluated = steps.evaluate(run=run, dataset=dataset, model=model).outputs
        with dsl.If(evaluated["metric"] > 0.9):
            steps.promote(run=run, dataset=dataset, model=model, metrics=evaluated["metrics"])
        pipelines.load(config, "predict", target)(data=dataset)
        assert "predictions" in pipelines.load(config, "predict", target)().outputs

    compiler.Compiler().compile(own, str(tmp_path / "own.yaml"))
    ours, theirs = (
        tasks_of(file)[0] for file in (tmp_path / "own.yaml", compiled[0] / target / "train.yaml")
    )
    for name in ("resolve", "prepare", "train", "evaluate"):
        one, other = (spec["root"]["dag"]["tasks"][name] for spec in (ours, theirs))
        assert one.get("retryPolicy", {}).get("maxRetryCount") == other.get("retryPolicy", {}).get(
            "maxRetryCount"
        )
        assert one["cachingOptions"] == other["cachingOptions"]
        one, other = (
            spec["deploymentSpec"]["executors"][f"exec-{name}"] for spec in (ours, theirs)
        )
        assert one["container"]["resources"] == other["container"]["resources"]


def test_a_command_of_several_lines_compiles_and_arrives_whole(tmp_path):
    command = "echo 100%\ncomponents:\n  echo b"
    settings = settings_for("a", "/s").model_copy(update={"command": command})
    compile_pipeline(settings, "command", "vertex", tmp_path / "command.yaml")
    fields = tasks_of(tmp_path / "command.yaml")[0]["root"]["inputDefinitions"]["parameters"]
    assert unshield(fields["command"]["defaultValue"]) == command
