import json
import shutil
import ssl
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from support import builders
from support.command import ROOT, result_of, sets, tpuflow, write_config
from support.launcher import as_launched
from tpuflow.core.offline import offline_environment


def test_the_lock_meets_every_dependency():
    lines = (ROOT / "src/tpuflow/image/cpu.txt").read_text().split()
    pinned = dict(line.split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        assert pinned.get(needed.name, "0") in needed.specifier, f"run .ci/lock for {needed}"


@pytest.mark.parametrize(
    ("image", "message"), [("", "is needed"), ("--privileged", "cannot build")]
)
def test_an_image_needs_a_proper_name(photos, tmp_path, image, message):
    done = tpuflow("image", write_config(tmp_path, photos, f"image={image}"))
    assert done.returncode == 2 and message in done.stderr


def buildah(*arguments):
    done = subprocess.run(["buildah", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A base from Debian's packages, so that the test needs no image registry."""
    store = tmp_path / "containers"
    config = f'[storage]\ndriver = "vfs"\ngraphroot = "{store}/graph"\nrunroot = "{store}/run"\n'
    (tmp_path / "storage.conf").write_text(config)
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(tmp_path / "storage.conf"))
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    subprocess.run(
        ["debootstrap", "--variant=minbase", "trixie", store / "root"],
        check=True,
        capture_output=True,
    )
    shutil.copy(ssl.get_default_verify_paths().cafile, store / "root/etc/host-authorities.pem")
    buildah("from", "--name=base", "scratch")
    buildah("add", "base", store / "root", "/")
    variables = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "PIP_CERT=/etc/host-authorities.pem"]
    variables += ["PIP_COMPILE=0"]  # bytecode would double the files, for three short steps
    buildah("config", *(f"--env={variable}" for variable in variables), "base")
    buildah("commit", "--rm", "base", "localhost/base")
    yield "localhost/base"
    shutil.rmtree(store)


@pytest.mark.parametrize(
    "variant",
    [pytest.param("cpu", marks=pytest.mark.full), pytest.param("tpu", marks=pytest.mark.compiler)],
)
def test_the_steps_own_commands_run_in_the_image(base, tmp_path, variant):
    (tmp_path / "code").mkdir()
    shutil.copy(builders.__file__, tmp_path / "code/mine.py")
    changes = sets("image=localhost/flow:1", "storage=/home/tpuflow/storage")
    config = write_config(tmp_path, "tfds:mine:Measurements")
    options = ("--builder=buildah", f"--base={base}", "--code", tmp_path / "code", "--no-push")
    result_of("image", config, f"--variant={variant}", *options, *changes, timeout=1500)
    result_of("compile", config, "--out", tmp_path, *changes)
    spec = yaml.safe_load((tmp_path / "kubeflow/train.yaml").read_text())
    buildah("from", "--name=pod", "localhost/flow:1")
    assert buildah("run", "pod", "id", "-u").strip() == "1000"
    # PyTorch/XLA loads Python's shared library.
    library = "import ctypes, sysconfig; ctypes.CDLL(sysconfig.get_config_var('INSTSONAME'))"
    buildah("run", "pod", "--", "python3", "-c", library)

    def run_step(name, parameters, inputs, output):
        def artifact(file):
            return {
                "artifacts": [{"uri": f"/tmp/{file}", "type": {"schemaTitle": "system.Artifact"}}]
            }

        given = {
            "inputs": {
                "parameterValues": parameters,
                "artifacts": {i: artifact(i) for i in inputs},
            },
            "outputs": {"artifacts": {output: artifact(output)}, "outputFile": "/tmp/outputs.json"},
        }
        container = spec["deploymentSpec"]["executors"][f"exec-{name}"]["container"]
        arguments = [
            json.dumps(as_launched(given)) if word == "{{$}}" else word
            for word in container["args"]
        ]
        flags = [f"--env={key}={value}" for key, value in offline_environment().items()]
        return buildah("run", *flags, "pod", "--", *container["command"], *arguments)

    settings = spec["root"]["dag"]["tasks"]["resolve"]["inputs"]["parameters"]["settings"]
    parameters = {"settings": settings["runtimeValue"]["constant"]}
    run_step("resolve", parameters, [], "run")
    run_step("prepare", {}, ["run"], "dataset")
    run_step("train", {}, ["run", "dataset"], "training")
    assert json.loads(buildah("run", "pod", "cat", "/tmp/training"))["steps"] == 12
