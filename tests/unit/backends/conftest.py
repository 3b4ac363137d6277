import inspect

import pytest

import tpuflow
from support.kfp_server import KfpServer
from support.vertex_server import VertexServer
from tpuflow.backends import client as client_module
from tpuflow.core import service_calls

CONFIG = """
name: Flowers_2
storage: gs://bucket/tpuflow
accelerator: v5e-16
data: {source: "gs://bucket/photos"}
model: {name: vit}
image: flow:1
"""
SERVERS = {"kubeflow": KfpServer, "vertex": VertexServer}


@pytest.fixture(params=SERVERS)
def target(request):
    return request.param


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-cluster"))
    monkeypatch.setattr(service_calls, "DELAYS", (0.001, 0.002, 0.003, 0.004))
    monkeypatch.setattr(client_module, "FIRST_POLL_SECONDS", 0.01)
    # KFP reads the source of the whole stack, which under pytest is deep, to name one caller.
    monkeypatch.setattr(inspect, "stack", lambda *_: [(None, "", 0, "caller")] * 2)
    (tmp_path / "flowers.yaml").write_text(CONFIG)
    return tmp_path / "flowers.yaml"


@pytest.fixture
def server(target):
    with SERVERS[target]() as started:
        yield started


@pytest.fixture
def connect(config, target, server):
    return lambda *changes: tpuflow.Client(config, target, [*server.settings, *changes])
