"""A user's view of a real Kubeflow Pipelines: tpuflow's commands, and kubectl."""

import contextlib
import io
import json
import subprocess
import time

import kfp
import psutil
import pyarrow.parquet
import pytest

import tpuflow
from support import command
from tpuflow.config.settings_file import load_settings
from tpuflow.core import storage

RUN_SECONDS = 1800


def in_time(check):
    deadline = time.monotonic() + RUN_SECONDS
    while not (found := check()):
        assert time.monotonic() < deadline, f"still not so after {RUN_SECONDS} s"
        time.sleep(1)
    return found


def results_of(uri):
    names = (name for name in storage.children(uri) if name.endswith(".parquet"))
    files = (io.BytesIO(storage.read(storage.join(uri, name))) for name in names)
    rows = (row for file in files for row in pyarrow.parquet.read_table(file).to_pylist())
    return {row["id"]: (row["prediction"], row["score"]) for row in rows}


def assert_same_results(uri, expected):
    """A cluster's processors may round otherwise than this machine's."""
    found = results_of(uri)
    assert len(found) == 50
    assert found == {key: pytest.approx(row, abs=1e-3) for key, row in expected.items()}


class Project:
    def __init__(self, config, changes):
        self.config, self.changes = config, changes
        self.settings = load_settings(config, changes)
        self.client = tpuflow.Client(config, "kubeflow", changes)

    def changed(self, *changes):
        return Project(self.config, [*self.changes, *changes])

    def submit(self, *arguments):
        options = (*arguments, "--wait", *command.sets(*self.changes))
        return command.tpuflow("submit", self.config, *options, timeout=RUN_SECONDS)

    def run(self, run_id, pipeline="train"):
        done = self.submit("--run-id", run_id, "--pipeline", pipeline)
        assert done.returncode == 0, done.stdout + done.stderr

    def summary(self, run_id):
        return json.loads(storage.read(f"{self.settings.storage}/runs/{run_id}/summary.json"))

    def sdk(self):
        return kfp.Client(self.settings.kubeflow.host)

    def kubectl(self, *arguments, given=None):
        line = ["kubectl", "-n", self.settings.kubeflow.namespace or "kubeflow", *arguments]
        return subprocess.run(line, input=given, capture_output=True, text=True, check=True).stdout

    def list(self, kind, selector):
        return json.loads(self.kubectl("get", kind, "-l", selector, "-o", "json"))["items"]

    def pods_of(self, run, step):
        """Return the names of the step's attempts, in order."""
        notes = {
            pod["metadata"]["name"]: pod["metadata"]["annotations"]
            for pod in self.list("pods", f"pipeline/runid={run.id}")
        }
        nodes = {note["workflows.argoproj.io/node-name"]: name for name, note in notes.items()}
        return [name for node, name in sorted(nodes.items()) if is_executor_of(step, node)]

    def log_of(self, pod):
        with contextlib.suppress(subprocess.CalledProcessError):  # it has yet to start
            return self.kubectl("logs", pod, "-c", "main")
        return ""

    def kill_in(self, pod, module):
        """Kill the pod's processes that run a Python module, as the kernel would for memory."""
        script = (
            "import psutil; [p.kill() for p in psutil.process_iter() "
            f"if {module!r} in p.cmdline()[1:4]]"
        )
        try:
            self.kubectl("exec", pod, "-c", "main", "--", "python3", "-c", script)
        except subprocess.CalledProcessError:  # a node without `exec` has to be this machine
            found = psutil.process_iter(["cmdline", "environ"])
            ours = [p for p in found if (p.info["environ"] or {}).get("KFP_POD_NAME") == pod]
            [process] = [p for p in ours if module in p.info["cmdline"][1:4]]
            process.kill()


def is_executor_of(step, node):
    *_, task, last = (part.partition("(")[0] for part in node.split("."))
    return (task, last) == (step, "executor")
