"""tpuflow's server on loopback: in a thread of the test's process, or as the command."""

import base64
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pytest
import requests
import uvicorn

from support.command import COMMAND
from support.servers import eventually
from tpuflow.inference import predictor
from tpuflow.serving.app import Server
from tpuflow.serving.champion import Follower
from tpuflow.serving.metrics import Metrics
from tpuflow.serving.resident import Place


class Served:
    def __init__(self, url, name, follower=None):
        self.url, self.name, self.follower = url, name, follower

    def v1(self, instances):
        body = json.dumps({"instances": instances}, default=b64)
        return requests.post(f"{self.url}/v1/models/{self.name}:predict", body)

    def v2(self, *inputs, **more):
        return requests.post(
            f"{self.url}/v2/models/{self.name}/infer", json={"inputs": inputs, **more}
        )

    def predictions(self, instances):
        reply = self.v1(instances)
        assert reply.status_code == 200, reply.text
        return reply.json()["predictions"]


def b64(content):
    return {"b64": base64.b64encode(content).decode()}


@contextlib.contextmanager
def in_thread(location, *assignments, sizes=(1, 4)):
    """With few sizes of batch, since each takes a compile."""
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setattr(predictor, "ONLINE_SIZES", sizes)
        follower = Follower(Place.of(str(location), assignments), metrics := Metrics())
        config = uvicorn.Config(Server("it", follower, metrics).app(), log_level="warning")
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield Served(f"http://127.0.0.1:{listener.getsockname()[1]}", "it", follower)
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def as_command(folder, *arguments, **environment):
    """Yield the server, and its process."""
    log = Path(folder) / "serve.log"
    with log.open("w") as file:
        command = [*COMMAND, "serve", *map(str, arguments)]
        process = subprocess.Popen(command, stderr=file, env=os.environ | environment)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Listening on (\S+)/v1/models/(\S+)\n", log.read_text())

    try:
        yield Served(*eventually(address).groups()), process
    finally:
        process.kill()
        process.wait()


def through_kserve(served, rows):
    """Return what KServe's client gets, which has an environment of its own for its pins."""
    python, script = os.environ.get("TPUFLOW_KSERVE_PYTHON", sys.executable), "kserve_client.py"
    command = [python, "-P", Path(__file__).with_name(script), served.url, served.name]
    done = subprocess.run(command, input=json.dumps(rows, default=b64), **_TEXT)
    assert done.returncode == 0, f"Is kserve in TPUFLOW_KSERVE_PYTHON?\n{done.stderr}"
    return json.loads(done.stdout)


def assert_same(served, batch):
    """Rows of results, but for their ids."""
    rows = batch.to_pylist(maps_as_pydicts="lossy") if isinstance(batch, pa.Table) else batch
    for ours, theirs in zip(served, rows, strict=True):
        assert list(ours) == list(theirs)
        _assert_close(ours | {"id": ""}, theirs | {"id": ""})


def _assert_close(ours, theirs):
    if isinstance(theirs, dict | list):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            _assert_close(ours[key], theirs[key])
    else:
        assert ours == (pytest.approx(theirs, 1e-4, 1e-5) if isinstance(theirs, float) else theirs)


_TEXT = {"capture_output": True, "text": True}
